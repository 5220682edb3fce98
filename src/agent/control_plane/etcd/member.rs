//! This host's member as a reader: it must come back with the same data, in a quorum, and take a write.

use std::time::{Duration, SystemTime};

use anyhow::{Context, Result, ensure};
use k8s_openapi::api::core::v1::Pod;
use serde::{Deserialize, Serialize};
use tokio::process::Command;

use crate::agent::control_plane::Plane;
use crate::agent::follow::Goal;
use crate::agent::follow::attempt::{Reader, Writes};
use crate::agent::heartbeat;
use crate::config::flags::ETCD;
use crate::etcd::{self, Etcd, Standing, members};
use crate::fallback::proof::Doubt;
use crate::fallback::{Health, crash};
use crate::host::process::Process;
use crate::host::{self, containers, logs};
use crate::revision::parts::{self, Part};
use crate::util::error::describe;
use crate::util::layout::host::{BEFORE_ETCD_UPGRADE, PROGRAM};
use crate::util::yaml;

pub struct Member<'a>(pub &'a Plane<'a>);

#[derive(Serialize, Deserialize)]
pub struct Before {
    /// `None` if it was down.
    standing: Option<Standing>,
    /// A new label restarts nothing.
    restarts: bool,
}

impl Reader for Member<'_> {
    type Before = Before;
    const NAME: &'static str = ETCD;
    const STEADY: Duration = Duration::from_secs(3);

    fn reads(part: Part) -> bool {
        part == Part::Etcd
    }

    async fn stage(&self, goal: &Goal, _: &Writes) -> Result<Before, Doubt> {
        let host = &self.0.agent.host;
        let next: Pod = yaml::parse(goal.parts.get(parts::ETCD).context("etcd has no pod")?)?;
        let present = etcd::pod::installed(host).map(etcd::pod::portable).unwrap_or_default();
        if present.spec.is_some() && etcd::pod::data_dir(&present) != etcd::pod::data_dir(&next) {
            return Err(Doubt::Failed("etcd's data is in another folder there".into()));
        }
        let client = self.client()?;
        // Asked as its guard asks, so that a member which is well is never taken for one that is down.
        let is_up = self.0.view.borrow().etcd == Some(Health::Ready);
        let standing = if is_up { Some(client.standing().await?) } else { None };
        if is_up {
            members::check_may_rest(&client, host.node.address).await?;
        } else if super::process(self.0).await.is_some() && !self.0.view.borrow().borrows_etcd {
            return Err(Doubt::Open("etcd has no quorum".into()));
        }
        if is_up && etcd::pod::image(&present) != etcd::pod::image(&next) {
            back_up().await.map_err(|error| Doubt::Failed(describe(&error)))?;
        }
        Ok(Before { standing, restarts: present.spec != next.spec })
    }

    async fn make_way(&self, before: &Before) -> Result<()> {
        if let Some(member) = super::process(self.0).await.filter(|_| before.restarts) {
            super::clients::drain(member).await;
            if before.standing.is_some() {
                members::relieve(&self.client()?, self.0.agent.host.node.address).await;
            }
        }
        Ok(())
    }

    /// It is an edit of its pod like any other, but for the back-off after a crash.
    async fn restart(&self, _: &Before, _: SystemTime) -> Result<()> {
        containers::end_back_off(&self.uid()?).await
    }

    async fn prove(&self, before: &Before, since: SystemTime) -> Result<(), Doubt> {
        let run = containers::last_run(&self.uid()?, ETCD).await?;
        if run.is_some_and(|run| run.started() >= since && crash::gave_up_at_once(&run)) {
            let words = logs::last_words("etcd-", ETCD).and_then(|mut it| it.lines.pop());
            return Err(Doubt::Failed(format!(
                "etcd exits; last line: {}",
                words.unwrap_or_default()
            )));
        }
        let started = super::process(self.0).await.and_then(Process::started);
        if before.restarts && started < Some(since) {
            return Err(Doubt::Open("etcd is starting again".into()));
        }
        let now = self.client()?.standing().await?;
        if before
            .standing
            .as_ref()
            .is_some_and(|it| it.cluster != now.cluster || it.revision > now.revision)
        {
            return Err(Doubt::Failed("etcd has come up with other data".into()));
        }
        if self.0.view.borrow().etcd != Some(Health::Ready) {
            return Err(Doubt::Open("etcd is not ready".into()));
        }
        let status = self.0.agent.status.borrow().clone();
        Ok(heartbeat::write(self.0.agent, status).await.context("a write fails")?)
    }

    /// Once the next minor version has served, it may have moved the data on.
    async fn is_final(&self, before: &Before) -> bool {
        let minor = |it: &Standing| it.version.split('.').take(2).collect::<Vec<_>>().join(".");
        let now = async { self.client()?.standing().await }.await.ok();
        before.standing.as_ref().zip(now).is_some_and(|(before, now)| minor(before) != minor(&now))
    }
}

impl Member<'_> {
    fn client(&self) -> Result<Etcd> {
        Etcd::new(&host::read_tls()?, vec![self.0.agent.host.node.address])
    }

    fn uid(&self) -> Result<String> {
        Ok(etcd::pod::installed(&self.0.agent.host)?.metadata.uid.unwrap_or_default())
    }
}

/// In a process of its own, as compressing would hold up the guards.
async fn back_up() -> Result<()> {
    let ran =
        Command::new(PROGRAM).args(["backup", "--output", BEFORE_ETCD_UPGRADE]).output().await?;
    let said = String::from_utf8_lossy(&ran.stderr);
    ensure!(
        ran.status.success(),
        "the backup has failed: {}",
        said.lines().next().unwrap_or_default()
    );
    Ok(())
}
