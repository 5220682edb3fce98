//! [`ClusterApi`] for a real cluster.

pub mod applied;
mod backup;
mod charts;
mod credentials;
pub mod drain;
pub mod fleet;
mod gates;
mod history;
pub mod images;
mod installer;
pub mod journal;
pub mod members;
mod objects;
mod pods;
mod provisions;
mod secrets;
pub mod workload;

use std::cell::RefCell;
use std::time::Duration;

use anyhow::{Context, Result};
use kube::Client;

pub use self::charts::{ChartChange, Installer, LeftoverRelease};
pub use self::credentials::{Credentials, KeyFolders};
pub use self::gates::OldPods;
pub use self::installer::HostInstaller;
use self::members::Removal;
pub use self::objects::{Difference, Inventory, Leftover, Object, Origin, is_token};
pub use self::provisions::Provisions;
use super::cluster::Sealed;
use super::fleet::FleetHost;
use super::journal::Journal;
use super::workload::{Expectation, Workload, Write};
use super::{ClusterApi, Runner, Task};
use crate::assets::charts::helm::HelmClient;
use crate::cluster::blob::Blob;
use crate::cluster::history::{History, HistorySpec};
use crate::cluster::lock::{LeaseState, LeaseStore, Lock};
use crate::cluster::published::{Revision, RevisionSpec};
use crate::cluster::record::{self, Order};
use crate::k8s;
use crate::revision::RevisionData;
use crate::util::progress;
use crate::util::span::Span;
use crate::util::wait::{Deadline, interruption, within};

const TIDY_TIMEOUT: Duration = Duration::from_secs(3);

pub struct Live<'a> {
    /// Replaced during a rotation, which signs in again as the CA changes.
    client: RefCell<Client>,
    credentials: Credentials<'a>,
    /// Bounds the wait for each host, and for each pod.
    timeout: Span,
    installer: Option<&'a HostInstaller<'a>>,
}

impl<'a> Live<'a> {
    pub fn new(client: Client, credentials: Credentials<'a>, timeout: Span) -> Self {
        Self { client: RefCell::new(client), credentials, timeout, installer: None }
    }

    /// Allows the steps that need SSH.
    pub fn with_installer(self, installer: &'a HostInstaller<'a>) -> Self {
        Self { installer: Some(installer), ..self }
    }

    fn installer(&self) -> Result<&HostInstaller<'_>> {
        self.installer.context("only `apply` installs and removes hosts")
    }

    /// Runs a command's `work` under the lock on changes.
    pub async fn hold<T>(
        &self,
        command: &str,
        work: impl AsyncFnOnce(&Runner<Self>) -> Result<T>,
    ) -> Result<T> {
        let work = async |runner: &Runner<Self>| {
            let outcome = work(runner).await;
            if runner.journal().unfinished.is_none() {
                // If this fails, the next command does it.
                let _ = within(TIDY_TIMEOUT, self.end_history()).await;
            }
            outcome
        };
        super::hold(self, command, self.timeout, interruption(), work).await
    }

    /// Ends whatever rollout a recovered cluster holds from its backup.
    pub async fn abandon(&self) -> Result<()> {
        super::abandon(self, self.timeout).await?;
        self.end_history().await
    }

    async fn end_history(&self) -> Result<()> {
        History::change(&self.client(), HistorySpec::end_unfinished).await
    }

    pub fn client(&self) -> Client {
        self.client.borrow().clone()
    }

    fn helm(&self) -> Result<HelmClient<'_>> {
        self.credentials.kubeconfig().map(HelmClient)
    }

    fn deadline(&self) -> Deadline {
        Deadline::after(self.timeout)
    }
}

impl LeaseStore for Live<'_> {
    async fn lease(&self) -> Result<Option<LeaseState>> {
        Lock::on_changes(&self.client()).lease().await
    }

    async fn set_lease(&self, holder: &str, before: Option<&LeaseState>) -> Result<()> {
        Lock::on_changes(&self.client()).set_lease(holder, before).await
    }

    async fn delete_lease(&self, before: &LeaseState) -> Result<()> {
        Lock::on_changes(&self.client()).delete_lease(before).await
    }
}

impl ClusterApi for Live<'_> {
    async fn journal(&self) -> Result<Journal> {
        journal::load(&self.client()).await
    }

    async fn save_journal(&self, journal: &Journal) -> Result<()> {
        journal::save(&self.client(), journal).await
    }

    async fn hosts(&self) -> Result<Vec<FleetHost>> {
        fleet::list(&self.client()).await
    }

    async fn order(&self, host: &FleetHost, order: &Order) -> Result<()> {
        fleet::order(&self.client(), host, order).await
    }

    async fn withdraw_orders(&self, host: &FleetHost) -> Result<()> {
        fleet::withdraw_orders(&self.client(), host).await
    }

    async fn drain(&self, host: &FleetHost) -> Result<()> {
        drain::run(&self.client(), &host.name).await
    }

    async fn uncordon(&self, host: &FleetHost) -> Result<()> {
        drain::uncordon(&self.client(), host).await
    }

    async fn published(&self) -> Result<Revision> {
        Revision::require(&self.client()).await
    }

    async fn seal(&self, revision: &RevisionData, current: &RevisionSpec) -> Result<Sealed> {
        let client = &self.client();
        let mut sealed = match revision.private_digest == current.revision.private_digest {
            true => Sealed {
                spec: RevisionSpec { revision: revision.public(), ..current.clone() },
                content: None,
            },
            false => {
                let (spec, content) = RevisionSpec::seal(client, revision).await?;
                Sealed { spec, content: Some(content) }
            }
        };
        let next = &mut sealed.spec.revision;
        next.number = current.revision.number;
        if let Some(rotation) = next.keys.lacks_time_of_spread(&current.revision.keys) {
            rotation.spread = Some(record::all(client).await?.1);
            // The API keeps whole seconds, and no pod that is made from now on may seem older.
            tokio::time::sleep(Duration::from_secs(1)).await;
        }
        Ok(sealed)
    }

    async fn publish(&self, next: &RevisionSpec, before: &Revision) -> Result<()> {
        let client = &self.client();
        let next = RevisionSpec { servers: before.spec.servers.clone(), ..next.clone() };
        // The answer to an earlier try may have been lost.
        if next.sealed == before.spec.sealed
            && next.revision.is_alike(&before.spec.revision)
            && next.revision.adopted == before.spec.revision.adopted
        {
            return Ok(());
        }
        next.commit(client, Some(before)).await.map(drop)
    }

    async fn upload(&self, content: &[u8]) -> Result<()> {
        Blob::put(&self.client(), content).await.map(drop)
    }

    async fn discard(&self, blob: &Blob) -> Result<()> {
        blob.delete(&self.client()).await
    }

    async fn version_of(&self, workload: &Workload) -> Result<Option<String>> {
        workload::version_of(&self.client(), workload).await
    }

    async fn write(&self, workload: &Workload, write: &Write, version: Option<&str>) -> Result<()> {
        workload::write(&self.client(), workload, write, version, self.deadline()).await
    }

    async fn await_rollout(&self, workload: &Workload, expected: Expectation<'_>) -> Result<()> {
        pods::await_rollout(&self.client(), workload, expected, self.timeout).await
    }

    async fn perform(&self, task: &Task<'_>) -> Result<()> {
        let (client, deadline) = (&self.client(), self.deadline());
        match task {
            Task::CheckAgents => fleet::check_agents(client).await,
            Task::CheckAdmission(workloads) => workload::check_admission(client, workloads).await,
            Task::CheckBudgets(nodes) => drain::check_budgets(client, nodes).await,
            Task::CheckNodePods(nodes) => drain::check_node_pods(client, nodes).await,
            Task::PullImages(images) => images.pull(client, deadline).await,
            Task::BackUp(purpose) => backup::take(client, *purpose, deadline).await,
            Task::OpenInventory(inventory) => inventory.save(client).await,
            Task::CloseInventory(objects) => objects::note_applied(client, objects, deadline).await,
            Task::Apply(manifests) => objects::apply(client, manifests, deadline).await,
            Task::Prune(leftovers) => objects::prune(client, leftovers, self.timeout).await,
            Task::DefineCharts(new) => Installer::of(client, new.clone(), deadline).define().await,
            Task::InstallCharts { new, order } => {
                charts::install(client, new, order, self.timeout).await
            }
            Task::UpgradeChart(chart) => chart.upgrade(client, &self.helm()?, self.timeout).await,
            Task::UninstallChart(leftover) => {
                leftover.prune(client, &self.helm()?, self.timeout).await
            }
            Task::SendSite(deliveries) => self.installer()?.deliver(deliveries).await,
            Task::Join(newcomers) => {
                let holder = self.journal().await?.holder;
                let joined = self
                    .installer()?
                    .join(client, &Vec::from_iter(*newcomers), Some(&holder))
                    .await;
                progress::end();
                joined
            }
            Task::Remove { leaver, helpers } => {
                let (machines, lock_holder) =
                    (self.installer()?.machines, self.journal().await?.holder);
                Removal { client, machines, lock_holder, timeout: self.timeout }
                    .run(leaver, helpers)
                    .await
            }
            Task::Enrol(all) => members::enrol_all(client, all, deadline).await,
            Task::PassGate(gate) => gates::pass(client, gate, self.timeout).await,
            Task::KeepKeys(revision) => {
                let folders = self.credentials.key_folders()?;
                folders.keep(revision)?;
                self.client.replace(k8s::client(folders.sign_in().await?)?);
                Ok(())
            }
        }
    }
}
