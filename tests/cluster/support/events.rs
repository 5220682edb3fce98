//! Things that happen to a control plane. Each returns once the cluster has got over it.

use serde_json::{Value, json};

use super::{Host, assert_has, eventually};

pub const API_SERVER: &str = "kube-apiserver";
pub const CONTROLLER_MANAGER: &str = "kube-controller-manager";
pub const SCHEDULER: &str = "kube-scheduler";

pub enum BadEdit<'a> {
    /// A flag, and words of the line with which it makes the program exit.
    Flag(&'a str, &'a str),
    MissingImage,
}

pub const UNKNOWN_FLAG: BadEdit = BadEdit::Flag("--no-such-flag", "unknown flag: --no-such-flag");

impl Host {
    /// Adds a flag, and waits until the process has it.
    pub fn edit_well(&self, component: &str, flag: &str) {
        self.add_flag(component, flag);
        self.settle();
        self.sh(&format!("pgrep -f '^{component} .*{flag}'"));
    }

    /// Breaks a component, and waits until `status` says how.
    pub fn edit_badly(&self, component: &str, edit: &BadEdit) {
        let cause = match edit {
            BadEdit::Flag(flag, words) => {
                self.add_flag(component, flag);
                words
            }
            BadEdit::MissingImage => {
                // `Never` keeps the runtime from asking any registry for it.
                let set = |field, value| json!({"op": "add", "path": format!("/spec/template/spec/containers/0/{field}"), "value": value});
                self.patch(
                    component,
                    &json!([
                        set("image", "lab.invalid/missing:v1.34.3"),
                        set("imagePullPolicy", "Never")
                    ]),
                );
                &"cannot get its image lab.invalid/missing"
            }
        };
        self.until_blamed(component, cause);
    }

    /// Waits until the copy serves, and `status` gives that cause and a way back.
    pub fn until_blamed(&self, component: &str, cause: &str) {
        eventually(&format!("status blames {cause:?}"), || {
            self.covered(component)
                .iter()
                .any(|it| it["cause"].to_string().contains(cause) && it["undo"].is_string())
        });
        self.run("bootkube status").fails_with(&[component]);
    }

    /// Deletes the component's DaemonSet, and waits until its pod has gone.
    pub fn delete(&self, component: &str) {
        self.kubectl(&format!("-n kube-system delete ds {component}"));
        self.until(&format!("pods=$(kubectl -n kube-system get pods -l k8s-app={component} -o name); test -z \"$pods\""));
    }

    /// Runs the command that `status` gives.
    pub fn undo(&self, component: &str) {
        let command = self.undo_command(component);
        assert_has(&command, &["kubectl", component]);
        self.sh(&command);
        self.settle();
    }

    pub fn undo_command(&self, component: &str) -> String {
        let mut command = None;
        eventually("status gives a command", || {
            command =
                self.covered(component).iter().find_map(|it| it["undo"].as_str().map(String::from));
            command.is_some()
        });
        command.unwrap()
    }

    /// The component's entries in `status`, for the hosts on which its copy serves.
    pub fn covered(&self, component: &str) -> Vec<Value> {
        let status = self.status();
        let components = status["hosts"]
            .as_array()
            .into_iter()
            .flatten()
            .flat_map(|host| host["components"].as_array().unwrap());
        components
            .filter(|it| it["name"] == component && it["mode"] == "temporary")
            .cloned()
            .collect()
    }

    /// Needs the API server, the controller manager, the scheduler and the kubelet.
    pub fn runs_a_new_deployment(&self) {
        self.sh("name=new-$RANDOM; kubectl create deployment $name --image docker.io/lab/busybox:1
            kubectl rollout status deployment/$name --timeout=120s; kubectl delete deployment $name --wait=false");
    }

    /// Kills every process of that name, and waits until it is back and all is well.
    pub fn kill(&self, program: &str) {
        self.replace(program, "KILL");
        self.settle();
    }

    /// Stops every process of that name, and waits until another has taken its place.
    pub fn freeze(&self, program: &str) {
        self.replace(program, "STOP");
    }

    fn replace(&self, program: &str, signal: &str) {
        let hit =
            self.sh(&format!("pids=$(pgrep -f '^{program}'); kill -{signal} $pids; echo $pids"));
        self.until(&format!("pgrep -f '^{program}' | grep -vxF \"$(printf '%s\\n' {hit})\""));
    }

    /// Waits until CoreDNS has two pods and no more, both ready, on that many nodes.
    #[track_caller]
    pub fn until_dns_is_on(&self, nodes: usize) {
        self.until(&format!(
            "# CoreDNS is on {nodes} nodes
            kubectl -n kube-system get pods -l k8s-app=kube-dns --no-headers -o custom-columns=:.spec.nodeName,:.status.containerStatuses[0].ready >/run/dns
            test $(wc -l </run/dns) = 2 -a $(grep -c true /run/dns) = 2 -a $(sort -u /run/dns | wc -l) = {nodes}"
        ));
    }

    /// Waits until the pod `web` finds itself by name.
    pub fn resolves_names(&self) {
        self.call("web", "web");
    }
}
