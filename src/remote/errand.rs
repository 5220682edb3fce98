//! Runs one bootkube command on a machine, and passes on what it says.
//!
//! The command runs to its end even if the connection is cut, and the next run waits for that.
//!
//! A join that stopped halfway could leave etcd a voter short.

use std::io::Write;

use anyhow::Result;
use serde::{Deserialize, Serialize};

use super::Machines;
use super::binary::UPLOAD;
use crate::assets;
use crate::cluster::lock::LENT_BY;
use crate::config::Version;
use crate::revision::RevisionData;
use crate::util::error::{Problem, Problems};
use crate::util::files::Tree;
use crate::util::layout::host::PROGRAM;
use crate::util::say;
use crate::util::text::{join, shell_quote};

/// The folder is the lock. It is in memory, so no key in it ever reaches a disk.
const FOLDER: &str = "/run/bootkube-errand";
pub const AWAIT_EARLIER: &str = "test ! -d /run/bootkube-errand || flock /run/bootkube-errand true";

#[derive(Default)]
pub struct Errand {
    /// The arguments of `bootkube`.
    pub arguments: Vec<String>,
    /// These are in its working folder for as long as it runs.
    pub files: Tree,
    /// The holder of the lock on changes, in whose name the command works.
    pub lock_holder: Option<String>,
    /// A file that the command writes, and that is then printed and deleted.
    pub result: Option<&'static str>,
}

/// What the hidden command `check-host` is to check a machine for.
#[derive(Serialize, Deserialize)]
pub struct HostCheck {
    /// Only its public part.
    pub revision: RevisionData,
    pub version: Version,
    pub pool: String,
    /// etcd's folder on a control-plane host.
    pub etcd_data: Option<std::path::PathBuf>,
    pub is_founder: bool,
    pub then: Readying,
}

/// What `check-host` does once the checks have passed.
#[derive(Clone, Copy, PartialEq, Serialize, Deserialize)]
pub enum Readying {
    Nothing,
    /// Records that the machine is this cluster's, and whether it is the founder.
    Claim,
    /// Also installs the runtime and the kubelet.
    Prepare,
}

impl Errand {
    pub fn of<T: ToString>(arguments: impl IntoIterator<Item = T>) -> Self {
        Self {
            arguments: arguments.into_iter().map(|word| word.to_string()).collect(),
            ..Self::default()
        }
    }

    fn script(&self, program: &str) -> String {
        let holder = self.lock_holder.iter().map(|holder| format!("{LENT_BY}={holder}"));
        let words = holder.chain([program.into()]).chain(self.arguments.iter().cloned());
        let command = join(words.map(|word| shell_quote(&word)), " ");
        let unpack = if self.files.is_empty() { "" } else { "tar -xmf -; " };
        let (result, print) =
            self.result.map_or(Default::default(), |file| (file, format!("; cat {file}")));
        let locked = format!(
            "tidy() {{ rm -rf {FOLDER}/files {result}; }}; tidy; trap tidy EXIT; trap 'exit 1' HUP INT TERM PIPE; \
            mkdir {FOLDER}/files; cd {FOLDER}/files; {unpack}env {command} </dev/null{print}"
        );
        format!("mkdir -p -m 700 {FOLDER}; exec flock -o {FOLDER} sh -ec {}", shell_quote(&locked))
    }
}

impl Machines {
    /// Runs the program that was sent to the machine, or else the one that is installed there.
    pub async fn run(&self, target: &str, errand: &Errand, output: &mut impl Write) -> Result<()> {
        let root = self.root(target).await?;
        let script = errand.script(if root.has_binary.get() { UPLOAD } else { PROGRAM });
        let input =
            if errand.files.is_empty() { Vec::new() } else { assets::archive(&errand.files)? };
        let mut has_failed = false;
        let keep = |line: &str| {
            has_failed |= line.starts_with("error: ");
            match (line.strip_prefix("warning: "), line.split_once("s] ")) {
                _ if has_failed => {}
                (Some(warning), _) => self.warn_once(target, warning),
                (_, Some((_elapsed, step))) if line.starts_with('[') => say::step_of(target, step),
                _ => return true,
            }
            has_failed
        };
        let ended = root.run(&script, &input[..], output, keep).await?;
        if ended.is_ok { Ok(()) } else { problems(target, &ended.said).finish() }
    }

    /// Several hosts, and several commands on each, would give the same warning.
    fn warn_once(&self, target: &str, warning: &str) {
        if self.warnings.borrow_mut().insert(warning.into()) {
            say::warning(format_args!("{target}: {warning}"));
        }
    }
}

/// Reads back what `say::error` has printed on the machine. There is always at least one problem.
fn problems(target: &str, said: &[String]) -> Problems {
    let said = format!("\n{}", said.join("\n"));
    let mut errors: Vec<_> = said.split("\nerror: ").skip(1).collect();
    if errors.is_empty() {
        errors.push(if said.trim().is_empty() { "bootkube was killed" } else { said.trim() });
    }
    let problem = |error: &str| {
        let (cause, hint) = error
            .split_once("\nhint: ")
            .unwrap_or((error, "correct that, and run the command again"));
        Problem { cause: format!("{target}: {cause}"), hint: hint.into() }.into()
    };
    Problems(errors.into_iter().map(problem).collect())
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::util::error::{describe, hint_of};

    #[test]
    fn each_error_of_a_host_keeps_its_hint() {
        let said =
            ["noise", "error: swap is on", "  at /swap", "hint: turn it off", "error: no systemd"];
        let Problems(found) = problems("cp1", &said.map(String::from));
        assert_eq!(
            found.iter().map(describe).collect::<Vec<_>>(),
            ["cp1: swap is on\n  at /swap", "cp1: no systemd"]
        );
        assert_eq!(hint_of(&found[0]), Some("turn it off"));
        assert_eq!(
            problems("cp1", &["sh: tar: not found".into()]).to_string(),
            "cp1: sh: tar: not found"
        );
    }
}
