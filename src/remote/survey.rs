//! What a machine is, as far as a shell can tell with nothing installed.

use std::collections::BTreeMap;
use std::time::UNIX_EPOCH;

use anyhow::{Context, Result};
use futures::future::join_all;
use serde_json::Value;

use super::{Machines, errand};
use crate::host::LocalHost;
use crate::util::error::Hint;
use crate::util::layout::host::STATE;
use crate::util::text::{printable, some_of};
use crate::util::wait::telling;

#[derive(Clone, Debug, Default)]
pub struct Survey {
    /// Equal for two logins only if they lead to one machine. Clones may share a machine id, but not this.
    pub identity: String,
    pub hostname: String,
    /// As `uname -m` prints it.
    pub architecture: String,
    /// By how many seconds its clock is ahead of this machine's.
    pub clock_lead: i64,
    /// `None` on a blank machine.
    pub installed: Option<Installed>,
}

/// What an earlier `start` or `join` has left.
#[derive(Clone, Debug, Default)]
pub struct Installed {
    pub cluster: String,
    pub name: String,
    pub on_control_plane: bool,
    pub is_founder: bool,
    /// It has been given the cluster's files, and not only prepared.
    pub has_begun: bool,
    pub is_finished: bool,
}

impl Installed {
    /// Whether it was chosen to run `start`, and has not finished that.
    pub fn is_starting(&self) -> bool {
        self.is_founder && !self.is_finished
    }
}

impl Machines {
    /// By SSH target.
    pub async fn survey_all(&self, targets: Vec<&str>) -> BTreeMap<String, Result<Survey>> {
        let pending = std::cell::RefCell::new(targets.clone());
        let one = async |target: &str| {
            let survey = self.survey(target).await;
            pending.borrow_mut().retain(|&other| other != target);
            (target.to_owned(), survey)
        };
        let line = || {
            let names = some_of(pending.borrow().iter()).unwrap_or_default();
            format!("still waiting for {names}: for the login, or for an earlier run to end there")
        };
        telling(line, join_all(targets.iter().copied().map(one))).await.into_iter().collect()
    }

    /// Waits first for what an earlier run, which was killed, has left running there.
    pub async fn survey(&self, target: &str) -> Result<Survey> {
        let record = |name: &str| format!("$(cat {STATE}/{name}.json 2>/dev/null | tr -d '\\n')");
        let has = |name: &str| format!("$(ls {STATE}/{name}.json 2>/dev/null)");
        let facts = [
            "$(cat /proc/sys/kernel/random/boot_id) $(readlink /proc/1/ns/net)".into(),
            "$(uname -n)".into(),
            "$(uname -m)".into(),
            record("host"),
            has("founder"),
            has("revision"),
            "$(date +%s)".into(),
        ];
        let script =
            format!("{}; printf '%s\\n' \"{}\"", errand::AWAIT_EARLIER, facts.join("\" \""));
        let printed = self.root(target).await?.output(&script, &b""[..]).await?;
        let cure = "check that it runs Linux, and that its records in /var/lib/bootkube are whole";
        parse(&printed).with_context(|| format!("cannot tell what {target} is")).hint(cure)
    }
}

fn parse(printed: &str) -> Result<Survey> {
    let lines: Vec<_> = printed.lines().collect();
    let [identity, hostname, architecture, host, founder, revision, now] = lines[..].try_into()?;
    let installed = || {
        let host: LocalHost =
            serde_json::from_value(serde_json::from_str::<Value>(host)?["data"].take())?;
        anyhow::Ok(Installed {
            cluster: host.cluster,
            name: printable(&host.node.name),
            on_control_plane: host.control_plane.is_some(),
            is_founder: !founder.is_empty(),
            has_begun: !revision.is_empty(),
            is_finished: host.finished,
        })
    };
    Ok(Survey {
        identity: identity.into(),
        hostname: printable(hostname).to_lowercase(),
        architecture: printable(architecture),
        clock_lead: now.parse::<i64>()?.saturating_sub_unsigned(UNIX_EPOCH.elapsed()?.as_secs()),
        installed: (!host.is_empty()).then(installed).transpose()?,
    })
}
