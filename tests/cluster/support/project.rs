//! A config in git, and the cluster that is made and changed from it, with no login.

use std::fs;

use serde_json::{Value, json};

use super::mirror::KUBELETS;
use super::{Desk, Host, Lab, MIRROR, Outcome, lab_extra_args, version};

pub struct Project<'a> {
    lab: &'a Lab,
    pub desk: Desk,
    pub config: Value,
}

impl<'a> Project<'a> {
    pub fn new(lab: &'a Lab, helm: u8, endpoint: &str) -> Self {
        let config = json!({
            "api-servers": endpoint, "network-provider": "bridge", "kubernetes-version": version(),
            "no-network-policies": true, "secrets-dir": "secrets", "extra-arg": [], "patches": [],
        });
        Self { lab, desk: Desk::new(helm), config }
    }

    #[track_caller]
    pub fn render(&self) {
        self.write_config();
        self.desk.sh("bootkube render --config cluster.yaml");
    }

    pub fn write_config(&self) {
        let mut config = self.config.clone();
        let of_lab = lab_extra_args().into_iter().map(Value::from);
        config.as_object_mut().unwrap().retain(|_, value| !value.is_null());
        config["extra-arg"].as_array_mut().unwrap().extend(of_lab);
        fs::write(self.desk.path("cluster.yaml"), config.to_string()).unwrap();
    }

    /// Gives each host the first day's assets, starts the first, and joins the workers.
    #[track_caller]
    pub fn boot(&self, first: &Host, flags: &str, workers: &[Host]) {
        self.render();
        first.put(&self.desk.path("assets"), "/assets");
        first.sh(&format!("bootkube start {flags}"));
        for worker in workers {
            first.copy_to(worker, "/assets");
            worker.sh("bootkube join --kubeconfig /assets/auth/kubeconfig-kubelet");
        }
        first.sh("kubectl wait --for=condition=Ready nodes --all --timeout=2m; kubectl -n kube-system rollout status deployment/coredns");
        // A test must not take the move of a CoreDNS pod for its own doing.
        if !workers.is_empty() {
            first.until_dns_is_on(2);
        }
    }

    /// `NAME.crt` and `NAME.key` are on the desk.
    pub fn use_ca(&mut self, name: &str) {
        self.config["ca-certificate-path"] = format!("{name}.crt").into();
        self.config["ca-private-key-path"] = format!("{name}.key").into();
    }

    pub fn push(&mut self, key: &str, value: Value) {
        self.config[key].as_array_mut().unwrap().push(value);
    }

    pub fn pop(&mut self, key: &str) {
        self.config[key].as_array_mut().unwrap().pop();
    }

    pub fn run(&self, script: &str) -> Outcome {
        let outcome = self.desk.near(self.lab, script);
        println!("$ {script}\n{}", outcome.stderr);
        outcome
    }

    pub fn apply(&self, flags: &str) -> Outcome {
        self.render();
        let kubelets = if flags.contains("--kubelet-sha256") { "" } else { &KUBELETS };
        self.run(&format!("bootkube apply --yes --mirror {MIRROR} {kubelets} {flags}"))
    }

    /// Starts an apply, and returns once it has said `words`. `$(cat apply.pid)` is its process.
    #[track_caller]
    pub fn apply_until(&self, words: &str) {
        self.render();
        self.run(&format!(
            ": >said; '{}' apply --yes --mirror {MIRROR} {} >said 2>&1 & echo $! >apply.pid
            timeout 900 sh -c 'until grep -q \"{words}\" said; do sleep 0.1; done' || {{ cat said; exit 1; }}",
            super::bootkube(), *KUBELETS
        ))
        .ok();
    }

    #[track_caller]
    pub fn assert_no_difference(&self) {
        self.render();
        assert_eq!(self.run("bootkube diff").ok(), "");
    }
}
