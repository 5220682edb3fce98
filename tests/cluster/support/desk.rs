//! The machine on which an operator renders and applies.

use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

use super::{Lab, Outcome, bootkube, lab_dir, run};

pub const FIXTURES: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/charts");

/// An operator's machine: a copy of the fixtures, and one version of Helm.
pub struct Desk {
    folder: tempfile::TempDir,
    helm: u8,
}

impl Desk {
    pub fn new(helm: u8) -> Self {
        let desk = Self { folder: tempfile::tempdir().unwrap(), helm };
        desk.sh(&format!("cp -r '{FIXTURES}'/. ."));
        desk
    }

    pub fn path(&self, relative: &str) -> PathBuf {
        self.folder.path().join(relative)
    }

    pub fn script(&self, helm: u8, script: &str) -> String {
        let bin = format!("{}/cache/helm-{helm}/bin", lab_dir());
        assert!(Path::new(&bin).is_dir(), "Helm {helm} is not in {bin}: run hack/test");
        format!(
            "cd '{}'; export PATH={bin}:$PATH HOME=$PWD NO_PROXY='*'; bootkube() {{ '{}' \"$@\"; }}\n{script}",
            self.folder.path().display(),
            bootkube()
        )
    }

    pub fn run(&self, script: &str) -> Outcome {
        run(Command::new("bash").args(["-ec", &self.script(self.helm, script)]))
    }

    #[track_caller]
    pub fn sh(&self, script: &str) -> String {
        self.run(script).ok()
    }

    /// It has 20 days left of ten years.
    pub fn make_ca_near_its_end(&self, name: &str) {
        self.sh(&format!("openssl req -new -newkey rsa:2048 -nodes -subj /CN={name} -keyout {name}.key -out csr -addext basicConstraints=critical,CA:TRUE 2>/dev/null
            mkdir ca; : >ca/index; printf '[ca]\\ndefault_ca=c\\n[c]\\ndatabase=ca/index\\nnew_certs_dir=ca\\nrand_serial=yes\\ndefault_md=sha256\\npolicy=p\\ncopy_extensions=copy\\n[p]\\ncommonName=supplied\\n' >ca/config
            openssl ca -batch -notext -selfsign -config ca/config -keyfile {name}.key -in csr -out {name}.crt -startdate $(date -ud '-10 years' +%y%m%d%H%M%SZ) -days 20 2>/dev/null"));
    }

    /// Renders a config file of these releases.
    pub fn render(&self, charts: &str) -> Outcome {
        fs::write(self.path("cluster.yaml"), format!("network-provider: none\ncharts: [{charts}]"))
            .unwrap();
        self.run("bootkube render --config cluster.yaml")
    }

    #[track_caller]
    pub fn objects(&self, release: &str) -> String {
        self.sh(&format!("cat assets/charts/{release}/objects.yaml"))
    }

    /// Runs a script on the hosts' network.
    pub fn near(&self, lab: &Lab, script: &str) -> Outcome {
        lab.outside(&self.script(self.helm, script))
    }

    /// Runs one Helm command against the lab's cluster.
    #[track_caller]
    pub fn helm(&self, lab: &Lab, version: u8, arguments: &str) -> String {
        let command = format!("helm --kubeconfig assets/auth/kubeconfig {arguments}");
        lab.outside(&self.script(version, &command)).ok()
    }
}
