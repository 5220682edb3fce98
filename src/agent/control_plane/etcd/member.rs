//! The handler for etcd: the member must come back with the same data, in a quorum, and take a write.

use std::path::{Path, PathBuf};
use std::time::{Duration, SystemTime};

use anyhow::{Context, Result};
use futures::{StreamExt, stream};
use k8s_openapi::ByteString;
use k8s_openapi::api::core::v1::Pod;
use kube::ResourceExt;
use serde::{Deserialize, Serialize};

use crate::agent::control_plane::Plane;
use crate::agent::control_plane::readers::changed_files_of;
use crate::agent::follow::Goal;
use crate::agent::follow::attempt::{Handler, Writes};
use crate::agent::heartbeat;
use crate::config::Component;
use crate::config::flags::ETCD;
use crate::config::timing::PROBE_INTERVAL;
use crate::etcd::{self, Etcd, MemberStatus, members};
use crate::fallback::proof::NotProved;
use crate::fallback::{Health, crash};
use crate::host::process::Process;
use crate::host::{self, backups, containers, logs};
use crate::k8s::cache;
use crate::pki::table::ETCD_CA;
use crate::revision::parts::{self, Part};
use crate::util::error::describe;
use crate::util::layout::host::BEFORE_ETCD_UPGRADE;
use crate::util::wait::within;
use crate::util::{files, yaml};

const MIRROR_POD_TIMEOUT: Duration = Duration::from_secs(30);

pub struct EtcdHandler<'a>(pub &'a Plane<'a>);

#[derive(Serialize, Deserialize)]
pub struct MemberBefore {
    /// `None` if the member was down.
    #[serde(rename = "standing")]
    status: Option<MemberStatus>,
    /// False if only the pod's metadata changes.
    restarts: bool,
    /// New CAs change nothing in the pod, so the handler must restart etcd itself.
    #[serde(default)]
    has_new_cas: bool,
    /// The changed files that etcd reads, for which the same holds.
    #[serde(default)]
    files: Vec<PathBuf>,
}

impl MemberBefore {
    fn new_files(&self) -> impl Iterator<Item = PathBuf> {
        let cas = self.has_new_cas.then(|| host::certificate_path(ETCD_CA));
        self.files.iter().cloned().chain(cas)
    }
}

impl Handler for EtcdHandler<'_> {
    type Before = MemberBefore;
    const NAME: &'static str = ETCD;

    fn min_passing_time(_: &Self::Before) -> Duration {
        Duration::from_secs(3)
    }

    fn reads(part: Part) -> bool {
        part == Part::Etcd
    }

    async fn complete(&self, goal: &Goal, writes: &mut Writes) -> Result<()> {
        // Keep the running uid: as a new pod, etcd would wait a minute for calls about its mirror pod.
        if let Some(Some(file)) = writes.get_mut(&etcd::pod::manifest_path(&self.0.agent.host))
            && self.uid().is_ok_and(|uid| uid.is_empty())
            && let Some(uid) = super::running_uid(self.0).await
        {
            let mut pod: Pod = yaml::parse(&file.0)?;
            pod.metadata.uid = Some(uid);
            file.0 = yaml::to_string(&pod)?.into();
        }
        // etcd reads its own certificates for each connection, but its CAs only when it starts.
        let path = host::certificate_path(ETCD_CA);
        if goal.rekey.has_keys() && self.is_older_than(&path).await {
            writes.insert(path.clone(), Some(ByteString(files::read(path)?)));
        }
        Ok(())
    }

    async fn stage(&self, goal: &Goal, writes: &Writes) -> Result<MemberBefore, NotProved> {
        let host = &self.0.agent.host;
        let next: Pod = yaml::parse(goal.parts.get(parts::ETCD).context("etcd has no pod")?)?;
        let present = etcd::pod::installed(host).map(etcd::pod::portable).unwrap_or_default();
        if present.spec.is_some() && etcd::pod::data_dir(&present) != etcd::pod::data_dir(&next) {
            return Err(NotProved::Failed("etcd's data is in another folder there".into()));
        }
        let client = self.client()?;
        // The health loop's verdict is used, so that a healthy member is never taken for one that is down.
        let is_up = self.0.view.borrow().etcd == Some(Health::Ready);
        let status = if is_up { Some(client.status().await?) } else { None };
        if is_up {
            members::check_may_rest(&client, host.node.address).await?;
        } else if super::process(self.0).await.is_some() && !self.0.view.borrow().borrows_etcd {
            return Err(NotProved::Pending("etcd has no quorum".into()));
        }
        if is_up && etcd::pod::image(&present) != etcd::pod::image(&next) {
            etcd::upgrade::prepare(&client, &present, &next).await?;
            let taken = backups::take(&["--output", BEFORE_ETCD_UPGRADE]).await;
            taken.map_err(|error| {
                NotProved::Failed(format!("the backup has failed: {}", describe(&error)))
            })?;
        }
        let has_new_cas = writes.contains_key(&host::certificate_path(ETCD_CA));
        let files = changed_files_of(&present, goal, writes);
        let restarts = has_new_cas || !files.is_empty() || present.spec != next.spec;
        Ok(MemberBefore { status, restarts, has_new_cas, files })
    }

    async fn make_way(&self, before: &MemberBefore) -> Result<()> {
        let is_done =
            before.new_files().next().is_some() && !self.runs_with_old_files(before).await;
        if let Some(member) = super::process(self.0).await.filter(|_| before.restarts && !is_done) {
            let _ = within(MIRROR_POD_TIMEOUT, self.await_mirror_pods_gone()).await;
            super::lead_away_from(self.0, member).await;
            super::clients::drain(member).await;
            if before.status.is_some() {
                members::relieve(&self.client()?, self.0.agent.host.node.address).await;
            }
        }
        Ok(())
    }

    /// `edits` restarts a changed pod. That leaves new CAs and files, and the kubelet's back-off after a crash.
    async fn restart(&self, before: &MemberBefore, _: SystemTime) -> Result<()> {
        if self.runs_with_old_files(before).await {
            return containers::restart(&self.uid()?).await;
        }
        containers::end_back_off(&self.uid()?).await
    }

    async fn prove(&self, before: &MemberBefore, since: SystemTime) -> Result<(), NotProved> {
        let run = containers::last_run(&self.uid()?, ETCD).await?;
        if run.is_some_and(|run| run.started() >= since && crash::gave_up_at_once(&run)) {
            let words = logs::last_words("etcd-", ETCD).and_then(|mut log| log.lines.pop());
            let last_line = words.unwrap_or_default();
            return Err(NotProved::Failed(format!("etcd exits; last line: {last_line}")));
        }
        let started = super::process(self.0).await.and_then(Process::started);
        if before.restarts && started < Some(since) {
            return Err(NotProved::Pending("etcd is starting again".into()));
        }
        let now = self.client()?.status().await?;
        let old = before.status.as_ref();
        if old.is_some_and(|old| old.cluster != now.cluster || old.revision > now.revision) {
            return Err(NotProved::Failed("etcd has come up with other data".into()));
        }
        if self.0.view.borrow().etcd != Some(Health::Ready) {
            return Err(NotProved::Pending("etcd is not ready".into()));
        }
        let status = self.0.agent.status.borrow().clone();
        Ok(heartbeat::write(self.0.agent, status).await.context("a write fails")?)
    }

    /// Once the next minor version has served, it may have moved the data on.
    async fn is_final(&self, before: &MemberBefore) -> bool {
        let minor =
            |status: &MemberStatus| status.version.split('.').take(2).collect::<Vec<_>>().join(".");
        let now = async { self.client()?.status().await }.await.ok();
        before.status.as_ref().zip(now).is_some_and(|(before, now)| minor(before) != minor(&now))
    }
}

impl EtcdHandler<'_> {
    /// A kubelet starts nothing, etcd included, while it waits for the API to delete the mirror pod of
    /// a copy that has gone.
    async fn await_mirror_pods_gone(&self) -> Result<()> {
        let is_left_over = |pod: &Pod| {
            let mut alone = Component::ALL
                .into_iter()
                .filter(|&component| self.0.view.borrow().alone_for(component).is_some());
            alone.any(|component| pod.name_any().starts_with(&component.temporary_name()))
        };
        while cache::all(&self.0.pods).is_some_and(|pods| pods.iter().any(is_left_over)) {
            tokio::time::sleep(PROBE_INTERVAL / 4).await;
        }
        Ok(())
    }

    async fn runs_with_old_files(&self, before: &MemberBefore) -> bool {
        stream::iter(before.new_files()).any(async |path| self.is_older_than(&path).await).await
    }

    async fn is_older_than(&self, file: &Path) -> bool {
        let written = file.metadata().and_then(|file| file.modified());
        let started = super::process(self.0).await.and_then(Process::started);
        started.is_some_and(|started| written.is_ok_and(|written| started < written))
    }

    fn client(&self) -> Result<Etcd> {
        Etcd::new(&host::read_tls()?, vec![self.0.agent.host.node.address])
    }

    fn uid(&self) -> Result<String> {
        Ok(etcd::pod::installed(&self.0.agent.host)?.metadata.uid.unwrap_or_default())
    }
}
