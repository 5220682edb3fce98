//! `diff` and `apply`: a plan against what really runs, and its steps in a safe order.

mod difference;
mod ledger;
mod leftover;
mod object;
mod own;
mod plan;
mod refusals;
mod release;
mod settings;

use anyhow::{Context, Result};

pub use self::ledger::Ledger;
use self::leftover::Leftover;
use self::object::Object;
pub use self::object::is_token;
pub use self::plan::Plan;
use self::settings::Stage;
use super::boot::charts::Installer;
use super::change::backup::{self, Precaution};
use super::change::turns::Turns;
use super::change::{fleet, images, kubelets};
use super::upgrade;
use crate::assets::charts::helm::Live;
use crate::k8s::MANAGER;
use crate::k8s::apply::Applier;
use crate::k8s::manifest::Phase;
use crate::util::error::refuse;
use crate::util::say;
use crate::util::text::join;

pub struct Run<'a> {
    pub turns: Turns<'a>,
    pub helm: Live<'a>,
    pub prune: bool,
    pub precaution: Precaution,
}

impl Run<'_> {
    pub async fn carry_out(&self, plan: &Plan<'_>) -> Result<()> {
        let client = self.turns.client;
        let mut ledger = plan.ledger.clone();
        self.prepare(plan).await.context("nothing was changed")?;
        let version = upgrade::current_version(client).await?;
        if version != plan.assets.facts.version || plan.settings.new_etcd_image().is_some() {
            self.precaution.take(client, self.turns.deadline()).await?;
        }

        ledger.save(client).await?;

        // A flag may name a new file, so files go first. An etcd that must wait holds up nothing else.
        let etcd_goes_early = fleet::etcd_may_roll(&plan.fleet);
        self.change_hosts(plan, Stage::Files).await?;
        if etcd_goes_early {
            self.change_hosts(plan, Stage::Etcd).await?;
        }

        let new_releases =
            plan.releases.iter().filter(|it| it.is_new()).map(|it| it.release).collect();
        let installer = || Installer::of(client, Vec::clone(&new_releases), self.turns.deadline());
        let units = own::units(&plan.objects);
        let rest =
            plan.objects.iter().filter(|it| it.differs() && !units.iter().any(|unit| unit.has(it)));
        let (early, late): (Vec<_>, Vec<_>) = rest.partition(|it| it.is_foundation());
        installer().define().await?;
        self.apply(&early, &mut ledger).await?;
        own::roll(&self.turns, units, &mut ledger).await?;
        for release in plan.releases.iter().filter(|it| !it.is_new()) {
            release.upgrade(&self.turns, &self.helm).await?;
        }
        let order = plan.assets.install_order();
        installer().take(&[order.early, order.late].concat()).await?;
        self.apply(&late, &mut ledger).await?;
        ledger.note(plan.objects.iter().map(|it| &it.given));
        ledger.save(client).await?;

        self.change_hosts(plan, Stage::Kubelets).await?;
        if !etcd_goes_early {
            self.change_hosts(plan, Stage::Etcd).await?;
        }
        if self.prune {
            self.prune(&plan.leftovers, &mut ledger).await?;
            self.change_hosts(plan, Stage::Prune).await?;
        }
        self.conclude().await?;
        if plan.settings.changes_backups()? {
            let tried = backup::ask(
                client,
                self.turns.deadline(),
                "correct the backup settings, and apply again",
            )
            .await;
            tried.context("the assets are applied, but a backup by them fails")?;
        }
        Ok(())
    }

    /// All that can fail while nothing has changed.
    async fn prepare(&self, plan: &Plan<'_>) -> Result<()> {
        let client = self.turns.client;
        for release in plan.releases.iter().filter(|it| it.needs_helm()) {
            release.release.archive()?;
            Live::is_version_3()?;
        }
        fleet::check(client, &plan.fleet).await?;
        if let Some(release) = &plan.settings.kubelet {
            kubelets::prepare(&self.turns, release, &plan.fleet).await?;
        }
        let mut wanted = images::Wanted::default();
        for unit in own::units(&plan.objects) {
            unit.add_images(client, &mut wanted).await?;
        }
        if let Some(image) = plan.settings.new_etcd_image() {
            wanted.add_for_control_plane(&plan.fleet, image);
        }
        wanted.pull(client, self.turns.deadline()).await
    }

    async fn change_hosts(&self, plan: &Plan<'_>, stage: Stage) -> Result<()> {
        let current = self.turns.current().await?.spec;
        let open = async || current.open(self.turns.client, &plan.key).await;
        let from = self.turns.deadline().until("the revision", open).await?;
        let to = plan.settings.after(stage, &from)?;
        if to == from {
            return Ok(());
        }
        self.turns.roll(stage.subject(), &to).await
    }

    async fn apply(&self, objects: &[&Object], ledger: &mut Ledger) -> Result<()> {
        if !objects.is_empty() {
            let applier = Applier::new(self.turns.client.clone(), self.turns.deadline(), false);
            let manifests = || objects.iter().map(|it| &it.wanted);
            applier.await_kinds(manifests().filter(|it| Phase::of(it) == Phase::Custom)).await?;
            let record = |manifest: &_, live: &_| ledger.record_applied(manifest, live);
            let rejected = applier.apply_and_tell(manifests(), MANAGER, record).await?;
            let saved = ledger.save(self.turns.client).await;
            rejected.finish().and(saved)?;
            say::step(format_args!("applied {} objects", objects.len()));
        }
        Ok(())
    }

    /// Webhooks first, and accounts last.
    async fn prune(&self, leftovers: &[Leftover], ledger: &mut Ledger) -> Result<()> {
        let mut leftovers: Vec<_> = leftovers.iter().collect();
        leftovers.sort_by_key(|leftover| std::cmp::Reverse(Phase::of(&leftover.object.given)));
        for leftover in leftovers {
            let applier = Applier::new(self.turns.client.clone(), self.turns.deadline(), true);
            leftover.prune(&applier).await?;
            ledger.forget(&leftover.object.given);
        }
        ledger.save(self.turns.client).await
    }

    /// Brings into line a host that no step has had a change for.
    async fn conclude(&self) -> Result<()> {
        self.turns.conclude("the settings").await?;
        let mut edited = self.turns.fleet().await?;
        edited.retain(|it| it.can_change() && it.is_edited());
        if !edited.is_empty() {
            refuse!("{} has a hand edit, which was left as it is", join(edited.iter().map(|it| &it.name), ", "); "see `bootkube diff`");
        }
        Ok(())
    }
}
