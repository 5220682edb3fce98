//! What most tests do with a cluster.

use serde_json::{Value, json};

use super::events::{API_SERVER, CONTROLLER_MANAGER, SCHEDULER};
use super::{Host, eventually, patience, version};

/// A container host cannot size the conntrack table, and has this machine's cgroup version.
pub fn lab_extra_args() -> Vec<&'static str> {
    let has_cgroup_v2 = std::path::Path::new("/sys/fs/cgroup/cgroup.controllers").exists();
    let cgroups = (!has_cgroup_v2).then_some("kubelet=--fail-cgroupv1=false");
    ["kube-proxy=--conntrack-max-per-core=0"].into_iter().chain(cgroups).collect()
}

/// What a container host forces on `render`. Its kernel may lack nftables' `queue`.
pub fn lab_flags() -> String {
    format!("--no-network-policies --extra-arg {}", lab_extra_args().join(" --extra-arg "))
}

impl Host {
    /// Renders to /assets, with the bridge network and this host as the endpoint unless `flags` differ.
    #[track_caller]
    pub fn render(&self, flags: &str) {
        let unless_given = |flag: &str, value: &str| {
            if flags.contains(flag) { String::new() } else { format!("{flag} {value}") }
        };
        let network = unless_given("--network-provider", "bridge");
        let endpoint = unless_given("--api-servers", &self.url());
        let version = unless_given("--kubernetes-version", &version());
        self.sh(&format!("bootkube render {} {network} {endpoint} {version} {flags}", lab_flags()));
    }

    /// Renders, and starts an untainted cluster.
    #[track_caller]
    pub fn start_cluster(&self, flags: &str) {
        self.render(flags);
        println!("{}", self.sh("bootkube start --no-taint --timeout 2m 2>&1"));
    }

    /// A cluster whose agent has kept all three specs, and whose Services work.
    #[track_caller]
    pub fn steady_cluster(self, flags: &str) -> Self {
        self.start_cluster(flags);
        self.serve("web", &self);
        self.resolves_names();
        for component in [API_SERVER, CONTROLLER_MANAGER, SCHEDULER] {
            self.until_kept(component, "revision");
        }
        self
    }

    /// Waits for one more write of a [`super::Load`].
    #[track_caller]
    pub fn until_written_to(&self) {
        let count = || {
            let listed = self.run("kubectl get leases -o name --request-timeout=5s");
            listed.succeeded().then(|| listed.stdout.lines().count())
        };
        let mut first = None;
        eventually("a client writes", || {
            count().is_some_and(|now| now > *first.get_or_insert(now))
        });
    }

    /// Waits until a script succeeds.
    #[track_caller]
    pub fn until(&self, script: &str) {
        eventually(script, || self.run(script).succeeded());
    }

    #[track_caller]
    pub fn apply(&self, manifests: &str) {
        self.sh(&format!("kubectl apply -f - <<'END'\n{manifests}\nEND"));
    }

    pub fn status(&self) -> Value {
        serde_json::from_str(&self.run("bootkube status --output json").stdout).unwrap_or_default()
    }

    /// Waits until everything is self-hosted and rolled out, and no temporary pod remains.
    #[track_caller]
    pub fn settle(&self) {
        let counts = r#"{range .items[*]}{.metadata.generation}/{.status.desiredNumberScheduled}/{.status.desiredNumberScheduled} {.status.observedGeneration}/{.status.updatedNumberScheduled}/{.status.numberReady}{"\n"}{end}"#;
        let limit = patience(3);
        self.until(&format!(
            "# the control plane has settled
            kubectl -n kube-system get ds kube-apiserver kube-controller-manager kube-scheduler --request-timeout={limit}s -o jsonpath='{counts}' >/run/counts
            awk '$1 != $2 {{ exit 1 }}' /run/counts
            bootkube status
            test -z \"$(kubectl get pods -A -l bootkube.io/temporary -o name)\""
        ));
    }

    /// Waits until the agent has kept a spec of the component that holds `text`.
    #[track_caller]
    pub fn until_kept(&self, component: &str, text: &str) {
        self.until(&format!("grep -qe '{text}' /var/lib/bootkube/specs/{component}.json"));
    }

    /// Applies a JSON patch to a DaemonSet of kube-system.
    #[track_caller]
    pub fn patch(&self, daemon_set: &str, operations: &Value) {
        self.kubectl(&format!(
            "-n kube-system patch ds {daemon_set} --type json -p '{operations}'"
        ));
    }

    #[track_caller]
    pub fn add_flag(&self, component: &str, flag: &str) {
        self.patch(component, &json!([{"op": "add", "path": "/spec/template/spec/containers/0/command/-", "value": flag}]));
    }

    /// Runs a pod on a node, behind a Service of the same name. Port 80 answers with the caller's address.
    #[track_caller]
    pub fn serve(&self, name: &str, node: &Host) {
        let script = "mkdir -p /tmp/cgi-bin; cd /tmp; printf '#!/bin/sh\\necho; echo $REMOTE_ADDR\\n' >cgi-bin/me; chmod +x cgi-bin/me; echo serving; exec httpd -f";
        let container = json!({"name": "web", "image": "docker.io/lab/busybox:1", "command": ["sh", "-c", script],
            "readinessProbe": {"tcpSocket": {"port": 80}, "periodSeconds": 1}});
        let metadata = json!({"name": name, "labels": {"app": name}});
        let pod = json!({"nodeName": node.name(), "terminationGracePeriodSeconds": 0, "containers": [container]});
        let service = json!({"selector": {"app": name}, "ipFamilyPolicy": "PreferDualStack", "ports": [{"port": 80}]});
        self.until("kubectl get serviceaccount default");
        self.apply(
            &json!({"apiVersion": "v1", "kind": "List", "items": [
                {"apiVersion": "v1", "kind": "Pod", "metadata": metadata, "spec": pod},
                {"apiVersion": "v1", "kind": "Service", "metadata": metadata, "spec": service},
            ]})
            .to_string(),
        );
        self.kubectl(&format!(
            "wait --for=condition=Ready pod/{name} --timeout={}s",
            patience(120)
        ));
    }

    /// Waits until `pod` reaches a server of [`Self::serve`], and returns the address that it saw.
    #[track_caller]
    pub fn call(&self, pod: &str, server: &str) -> String {
        let script = format!(
            "kubectl exec {pod} -- timeout {} wget -qO- http://{server}/cgi-bin/me",
            patience(2)
        );
        self.until(&script);
        self.sh(&script).replace("::ffff:", "").replace(['[', ']'], "")
    }

    #[track_caller]
    pub fn pod_addresses(&self, pod: &str) -> Vec<String> {
        self.kubectl(&format!("get pod {pod} -o jsonpath='{{.status.podIPs[*].ip}}'"))
            .split(' ')
            .map(String::from)
            .collect()
    }
}
