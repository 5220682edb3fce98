//! What bootkube knows of the flags of the programs that it runs. To teach it more, add a row.
//!
//! `render` fixes up pods for the user's flags by these rows, and assets are checked against them.

use super::Component;

pub const API_SERVER: &str = Component::ApiServer.name();
pub const MANAGER: &str = Component::ControllerManager.name();
pub const SCHEDULER: &str = Component::Scheduler.name();
pub const PROXY: &str = "kube-proxy";
pub const ETCD: &str = "etcd";
pub const KUBELET: &str = "kubelet";
pub const PROGRAMS: [&str; 6] = [API_SERVER, MANAGER, SCHEDULER, PROXY, ETCD, KUBELET];

type Text = &'static str;
type Texts = &'static [Text];

#[derive(Clone, Copy)]
pub enum Rule {
    /// The flag replaces the named one, and the program refuses both at once. `render` drops ours.
    Replaces(Text),
    /// Our value of the named flag may not suit this flag, so `render` drops ours.
    Voids(Text),
    /// The program refuses the flag when all of `beside` are set, each `--name` or `--name=value`.
    Clashes { beside: Texts, cure: Text },
    /// The program refuses an item that is also in the named list. `render` drops our item.
    Negates(Text),
    /// The program refuses an item that is given twice.
    Distinct,
    /// The flag works, but draws this warning.
    Catch(Text),
    /// A list that keeps our items beside the user's, unless one is turned off by name.
    Keeps(Form),
    /// Like `Keeps`, but our items come from the named flag, which this one replaces.
    Inherits(Text),
    /// A list that should have one of these items. The text says what the item does.
    Holds(Texts, Text),
    /// A list that should not have this item. The text says what the item does.
    Spares(Text, Text),
    /// A list in which `*` turns this controller on, and `-` before one of its names turns it off.
    Runs { names: Texts, job: Text, is_vital: bool },
    /// A list of URLs, which must include this URL for as long as a probe or the API server calls it.
    Listens(Text),
    /// The port that is probed.
    Port,
    /// A file that the program reads.
    Reads,
    /// A file that the program writes.
    Writes,
    /// A folder that must outlast the pod.
    Stores,
    /// Like `Stores`, but the program renames the folder into place, so it cannot be a mount point.
    StoresByRename,
    /// Labels that a node gives itself.
    Labels,
    /// Taints that a node gives itself.
    Taints,
    /// The flag cannot change in a running cluster, for this reason.
    Fixed(Text),
}

/// How a flag takes several items.
#[derive(Clone, Copy)]
pub enum Form {
    Commas,
    Repeated,
}

const API: Texts = &[API_SERVER];
const CONTROLLERS: Texts = &[MANAGER, SCHEDULER];
const PLANE: Texts = &[API_SERVER, MANAGER, SCHEDULER];
const PODS: Texts = &[API_SERVER, MANAGER, SCHEDULER, PROXY, ETCD];

const BY_PATCH: Text =
    "set it in files/authentication.yaml, by a patch of the kind AuthenticationConfiguration";
const OWN_SIGNERS: Text = "give each of the four signers its files, and empty --cluster-signing-cert-file= and --cluster-signing-key-file=";
const OWN_MASK: Text = "leave it out, and give `bootkube render` its own --node-cidr-mask-size";

/// Each row has programs, a flag and a rule. A `*` in a flag's name or in an item matches any text.
#[rustfmt::skip]
const TABLE: &[(Texts, Text, Rule)] = {
    use {Form::*, Rule::*};
    &[
        (API,          "--authorization-config",             Replaces("--authorization-mode")),
        (API,          "--admission-control",                Replaces("--enable-admission-plugins")),
        (API,          "--service-account-signing-endpoint", Replaces("--service-account-key-file")),
        (API,          "--service-account-signing-endpoint", Replaces("--service-account-signing-key-file")),
        (CONTROLLERS,  "--leader-elect-lease-duration",      Voids("--leader-elect-renew-deadline")),
        (&[SCHEDULER], "--config",                           Voids("--leader-elect-renew-deadline")),
        (&[SCHEDULER], "--config",                           Voids("--leader-elect-lease-duration")),
        (API,          "--disable-admission-plugins",        Negates("--enable-admission-plugins")),
        (API,          "--oidc-*",                           Clashes { beside: &["--authentication-config"], cure: BY_PATCH }),
        (API,          "--anonymous-auth",                   Clashes { beside: &["--authentication-config=/etc/kubernetes/files/authentication.yaml"], cure: BY_PATCH }),
        (API,          "--authorization-webhook-*",          Clashes { beside: &["--authorization-config"], cure: "set the webhook up in that file" }),
        (&[MANAGER],   "--node-cidr-mask-size",              Clashes { beside: &["--node-cidr-mask-size-*", "--allocate-node-cidrs=true"], cure: OWN_MASK }),
        (&[MANAGER],   "--cluster-signing-*-cert-file",      Clashes { beside: &["--cluster-signing-cert-file"], cure: OWN_SIGNERS }),
        (API,          "--admission-control",                Catch("only the plugins that it lists run, so it should list ServiceAccount")),
        (&[SCHEDULER], "--config",                           Catch("--kubeconfig is ignored, so the file must set clientConnection.kubeconfig")),
        (&[PROXY],     "--config",                           Catch("its other flags are ignored, --kubeconfig and --cluster-cidr among them")),
        (&[ETCD],      "--config-file",                      Catch("its other flags are ignored, and so are the name, addresses and peers that each host adds")),
        (&[ETCD],      "--wal-dir",                          Catch("that folder must be emptied by hand before `recover` and after `reset`")),

        (API,          "--enable-admission-plugins",         Keeps(Commas)),
        (API,          "--admission-control",                Inherits("--enable-admission-plugins")),
        (API,          "--authorization-mode",               Keeps(Commas)),
        (API,          "--requestheader-allowed-names",      Keeps(Commas)),
        (API,          "--requestheader-username-headers",   Keeps(Commas)),
        (API,          "--requestheader-group-headers",      Keeps(Commas)),
        (API,          "--requestheader-extra-headers-prefix", Keeps(Commas)),
        (API,          "--service-account-issuer",           Keeps(Repeated)),
        (API,          "--service-account-key-file",         Keeps(Repeated)),
        (&[MANAGER],   "--controllers",                      Keeps(Commas)),

        (API,          "--enable-admission-plugins",         Holds(&["NodeRestriction"], "keeps a kubelet from changing other nodes and their pods")),
        (API,          "--disable-admission-plugins",        Spares("ServiceAccount", "gives kube-proxy, DNS and the pod network their tokens")),
        (API,          "--authorization-mode",               Holds(&["Node"], "authorizes kubelets")),
        (API,          "--authorization-mode",               Holds(&["RBAC"], "authorizes the controllers, the agent and joining hosts")),
        (API,          "--authorization-mode",               Distinct),
        (API,          "--service-account-key-file",         Holds(&["/etc/kubernetes/tls/service-account.pub", "/etc/kubernetes/tls/service-account.key"], "verifies the tokens that the rendered key signs")),
        (API,          "--service-account-issuer",           Holds(&["https://kubernetes.default.svc*"], "keeps the tokens of the rendered issuer valid")),
        (&[MANAGER],   "--controllers",                      Holds(&["tokencleaner", "token-cleaner-controller"], "removes expired join tokens")),
        (&[MANAGER],   "--controllers",                      Runs { names: &["daemonset", "daemonset-controller"], job: "runs the control plane", is_vital: true }),
        (&[MANAGER],   "--controllers",                      Runs { names: &["csrapproving", "certificatesigningrequest-approving-controller"], job: "lets hosts join", is_vital: false }),
        (&[MANAGER],   "--controllers",                      Runs { names: &["csrsigning", "certificatesigningrequest-signing-controller"], job: "signs kubelets' certificates", is_vital: false }),

        (PLANE,        "--secure-port",                      Port),
        (&[ETCD],      "--listen-metrics-urls",              Listens("http://127.0.0.1:2381")),
        (&[ETCD],      "--listen-client-urls",               Listens("https://127.0.0.1:2379")),

        (PODS,         "--*file",                            Reads),
        (PODS,         "--*config",                          Reads),
        (API,          "--kubelet-certificate-authority",    Reads),
        (API,          "--kubelet-client-certificate",       Reads),
        (API,          "--kubelet-client-key",               Reads),
        (API,          "--service-account-signing-endpoint", Reads),
        (PLANE,        "--tls-sni-cert-key",                 Reads),
        (API,          "--audit-log-path",                   Writes),
        (&[ETCD],      "--log-outputs",                      Writes),
        (&[ETCD],      "--data-dir",                         Stores),
        (&[ETCD],      "--wal-dir",                          StoresByRename),

        (&[KUBELET],   "--node-labels",                      Labels),
        (&[KUBELET],   "--register-with-taints",             Taints),

        (API,          "--etcd-servers",                     Fixed("the cluster's data is in the etcd that it has")),
        (API,          "--etcd-servers-overrides",           Fixed("the cluster's data is in the etcd that it has")),
        (API,          "--etcd-prefix",                      Fixed("the API server would find none of its objects")),
        (&[MANAGER],   "--node-cidr-mask-size*",             Fixed("each node keeps the range that it has")),
        (&[ETCD],      "--data-dir",                         Fixed("etcd would start empty")),
        (&[ETCD],      "--wal-dir",                          Fixed("etcd would lose its log")),
        (&[KUBELET],   "--root-dir",                         Fixed("the pods that run have their volumes there")),
    ]
};

/// The flags of `program` that the table knows, each with one rule.
pub fn rules(program: &str) -> impl Iterator<Item = (Text, Rule)> {
    let rows = TABLE.iter().filter(move |(programs, ..)| programs.contains(&program));
    rows.map(|&(_, flag, rule)| (flag, rule))
}

/// Whether `text` is `pattern`, in which one `*` stands for any text.
pub fn matches(pattern: &str, text: &str) -> bool {
    match pattern.split_once('*') {
        Some((start, end)) => text.strip_prefix(start).is_some_and(|rest| rest.ends_with(end)),
        None => pattern == text,
    }
}
