//! Edits with which a component starts and says that it is healthy.

use serde_json::{Value, json};

use super::Host;
use super::events::{API_SERVER, CONTROLLER_MANAGER, SCHEDULER};

/// A component, an edit, and words with which `status` must name it.
#[derive(Debug)]
pub struct Harm(pub &'static str, pub Edit, pub &'static str);

#[derive(Debug)]
pub enum Edit {
    Flag(&'static str),
    /// A field of the container, and its value as JSON.
    Field(&'static str, &'static str),
    /// A flag that names a new file, and that file.
    File(&'static str, &'static str),
    /// The scheduler's kubeconfig, with a copy of its key, which no other component mounts.
    AsScheduler,
}

use Edit::{AsScheduler, Field, File, Flag};

pub const NO_NODE_AUTHORIZER: Harm =
    Harm(API_SERVER, Flag("--authorization-mode=RBAC"), "the kubelet cannot read its Node");
const NO_DAEMON_SETS: Harm = Harm(
    CONTROLLER_MANAGER,
    Flag("--controllers=*,tokencleaner,-daemonset"),
    "acted on no DaemonSet",
);
const WRONG_PROBE: Edit = Field("livenessProbe/httpGet/path", r#""/wrong""#);
const OTHER_NAME: &str = "apiVersion: kubescheduler.config.k8s.io/v1
kind: KubeSchedulerConfiguration
clientConnection: {kubeconfig: /etc/kubernetes/auth/scheduler.kubeconfig}
profiles: [{schedulerName: other}]";

pub const HARMS: [Harm; 17] = [
    Harm(API_SERVER, Flag("--etcd-prefix=/other"), "does not have this cluster's data"),
    Harm(API_SERVER, Flag("--bind-address=$(HOST_IP)"), "its --bind-address is"),
    Harm(API_SERVER, WRONG_PROBE, "its probe of https://127.0.0.3:6443/wrong"),
    Harm(API_SERVER, Field("resources/limits", r#"{"memory": "100Mi"}"#), "memory limit"),
    Harm(API_SERVER, Flag("--api-audiences=other"), "token no longer works"),
    Harm(API_SERVER, Flag("--runtime-config=apps/v1=false"), "does not serve DaemonSets"),
    Harm(
        API_SERVER,
        Flag("--kubelet-certificate-authority=/etc/kubernetes/tls/etcd/ca.crt"),
        "cannot reach the kubelet",
    ),
    NO_NODE_AUTHORIZER,
    NO_DAEMON_SETS,
    Harm(CONTROLLER_MANAGER, WRONG_PROBE, "its probe of"),
    Harm(
        CONTROLLER_MANAGER,
        Flag("--use-service-account-credentials=false"),
        "acted on no DaemonSet",
    ),
    Harm(CONTROLLER_MANAGER, AsScheduler, "system:kube-scheduler"),
    Harm(CONTROLLER_MANAGER, Flag("--master=https://127.0.0.1:1"), "does not take the lease"),
    Harm(SCHEDULER, File("--config", OTHER_NAME), "bound no pod"),
    Harm(SCHEDULER, Field("resources/requests", r#"{"cpu": "999"}"#), "Insufficient cpu"),
    Harm(SCHEDULER, WRONG_PROBE, "its probe of"),
    Harm(SCHEDULER, Flag("--leader-elect-resource-namespace=absent"), "bound no pod"),
];

impl Host {
    /// In the place of any of that name, to which a list would be added.
    pub fn set_flag(&self, component: &str, flag: &str) {
        let path = "/spec/template/spec/containers/0/command";
        let command = self.kubectl(&format!(
            "-n kube-system get ds {component} -o jsonpath='{{..containers[0].command}}'"
        ));
        let mut words: Vec<&str> = serde_json::from_str(&command).unwrap();
        words.retain(|word| word.split('=').next() != flag.split('=').next());
        words.push(flag);
        self.patch(component, &json!([{"op": "add", "path": path, "value": words}]));
    }

    /// Makes the edit, and waits until `status` names it.
    pub fn harm(&self, Harm(component, edit, words): &Harm) {
        println!("== {component}: {edit:?}");
        match edit {
            Flag(flag) => self.set_flag(component, flag),
            Field(path, value) => {
                let path = format!("/spec/template/spec/containers/0/{path}");
                let value = serde_json::from_str::<Value>(value).unwrap();
                self.patch(component, &json!([{"op": "add", "path": path, "value": value}]));
            }
            File(flag, text) => {
                self.write("/etc/kubernetes/files/harm.yaml", text);
                self.add_flag(component, &format!("{flag}=/etc/kubernetes/files/harm.yaml"));
            }
            AsScheduler => {
                self.sh("cd /etc/kubernetes; cp tls/scheduler.key files
                    sed s,tls/scheduler.key,files/scheduler.key, auth/scheduler.kubeconfig >files/other");
                self.set_flag(component, "--kubeconfig=/etc/kubernetes/files/other");
            }
        }
        self.until_blamed(component, words);
    }
}
