//! A config with `hosts`, and the operator's SSH keys and `ssh_config` for them.

use std::fs;

use serde_json::{Value, json};

use super::mirror::PROGRAMS;
use super::{Host, Lab, MIRROR, Outcome, Project, bootkube};

pub const SUDO_PASSWORD: &str = "correct 'horse' $1";

const SSH_CONFIG: &str = "IdentityFile id\nIdentitiesOnly yes\nIdentityAgent none
UserKnownHostsFile known_hosts\nGlobalKnownHostsFile /dev/null\nStrictHostKeyChecking yes\n";

pub struct Site<'a> {
    lab: &'a Lab,
    pub project: Project<'a>,
}

impl<'a> Site<'a> {
    pub fn new(lab: &'a Lab) -> Self {
        let mut project = Project::new(lab, 4, "https://127.0.0.1:6443");
        project.config["hosts"] = json!([]);
        project.config["mirror"] = MIRROR.into();
        project.config["programs"] = PROGRAMS.clone();
        fs::write(project.desk.path("ssh_config"), SSH_CONFIG).unwrap();
        fs::write(project.desk.path("password"), SUDO_PASSWORD).unwrap();
        project.desk.sh("ssh-keygen -q -t ed25519 -N '' -f id
            printf '#!/bin/sh\necho >>asked; cat password\n' >askpass; chmod +x askpass");
        Self { lab, project }
    }

    /// Makes a host that `ssh nodeN` logs in to, as root.
    pub fn machine(&self, number: u8) -> Host {
        let host = self.lab.with_sshd(number);
        host.put(&self.project.desk.path("id.pub"), "/root/.ssh/authorized_keys");
        self.configure(&host, &format!("HostName {}\nUser root", host.address()));
        self.trust(&host);
        host.until("systemctl is-active ssh");
        host
    }

    pub fn trust(&self, host: &Host) {
        let (address, key) = (host.address(), host.sh("cat /etc/ssh/ssh_host_ed25519_key.pub"));
        self.project.desk.sh(&format!("touch known_hosts; sed -i '/^{address} /d' known_hosts; echo '{address} {key}' >>known_hosts"));
    }

    /// Adds lines for that host to the `ssh_config`.
    pub fn configure(&self, host: &Host, lines: &str) {
        self.project.desk.sh(&format!("echo 'Host {}\n{lines}' >>ssh_config", host.name()));
    }

    /// Adds the user ada. `rule` is her line in sudoers.
    pub fn add_user(&self, host: &Host, rule: &str) {
        host.write("/run/password", &format!("ada:{SUDO_PASSWORD}\n"));
        host.sh(&format!(
            "useradd -m -s /bin/bash ada; chpasswd </run/password; cp -r /root/.ssh ~ada; chown -R ada ~ada
            sed -i '1i echo a greeting' ~ada/.bashrc; echo '{rule}' >/etc/sudoers.d/ada"
        ));
    }

    pub fn list(&mut self, hosts: &[(&str, &str)]) {
        let entry = |(ssh, pool): &(&str, &str)| json!({"ssh": ssh, "pool": pool});
        self.project.config["hosts"] = Value::from_iter(hosts.iter().map(entry));
    }

    /// The lab's hosts can run a build that is not static.
    pub fn apply_line(&self, flags: &str) -> String {
        self.project.write_config();
        let program = bootkube();
        format!(
            "env SUDO_ASKPASS=./askpass '{program}' apply --config cluster.yaml --ssh-config ssh_config --yes \
            --bootkube-binary '{program}' {flags}"
        )
    }

    pub fn apply(&self, flags: &str) -> Outcome {
        self.project.run(&self.apply_line(flags))
    }

    pub fn diff(&self) -> Outcome {
        self.project.write_config();
        self.project.run(
            "SUDO_ASKPASS=./askpass bootkube diff --config cluster.yaml --ssh-config ssh_config",
        )
    }

    /// Starts an apply, and runs `harm` once it has said `words`. `$pid` is its process.
    #[track_caller]
    pub fn interrupt(&self, flags: &str, words: &str, harm: &str) {
        self.project.run(&format!(
            ": >said; {} >said 2>&1 & pid=$!
            until grep -qE '{words}' said; do kill -0 $pid || {{ cat said >&2; exit 1; }}; sleep 0.05; done
            {harm}; ! wait $pid; ended=$?; tail -n 4 said >&2; exit $ended",
            self.apply_line(flags)
        )).ok();
    }
}
