//! One seed's story: a few commands, each among faults, and then a quiet end.

use std::pin::pin;
use std::time::Duration;

use anyhow::Result;
use tokio::time::{sleep, timeout};

use super::commands::{Command, TIMEOUT};
use super::host::{self, SimHost};
use super::operator::{Assets, BAD, Connection, WORKLOADS};
use super::rules;
use super::world::{Shared, World};
use crate::config::Version;
use crate::pki::rotation::Subject;
use crate::revision::parts;
use crate::rollout;
use crate::util::error::describe;

/// Long enough for hosts to catch up, and for the cluster to notice that one is off.
const CATCH_UP_TIME: Duration = Duration::from_secs(12);

struct Story {
    world: Shared,
    /// The last assets that were meant to work.
    assets: Assets,
}

pub async fn tell(seed: u64) -> Result<(), String> {
    let assets = Assets::first();
    let mut story = Story { world: Shared::new(World::new(seed, &assets).into()), assets };
    story.boot_all();
    let commands = 1 + story.roll(|world| world.below(3));
    for _ in 0..commands {
        let command = story.pick_command();
        story.run_among_faults(&command).await;
        if story.roll(|world| world.chance(0.5)) {
            story.settle(&command).await;
        }
    }
    let last = story.pick_command();
    story.settle(&last).await;
    story.end().await;
    // Break the cycle: each agent holds the world, which holds the agent.
    story.roll(|world| world.hosts.iter_mut().for_each(SimHost::cut_power));
    story.roll(|world| world.broken.take()).map_or(Ok(()), Err)
}

impl Story {
    fn roll<T>(&self, roll: impl FnOnce(&mut World) -> T) -> T {
        roll(&mut self.world.borrow_mut())
    }

    fn boot_all(&self) {
        (0..self.roll(|world| world.hosts.len())).for_each(|at| host::boot(&self.world, at));
    }

    fn pick_command(&mut self) -> Command {
        let world = &mut *self.world.borrow_mut();
        self.assets.version = world.version_of(WORKLOADS[0]);
        let next: Version = format!("1.{}.0", self.assets.version.minor + 1).parse().unwrap();
        let fresh = world.next_version();
        let mut assets = self.assets.clone();
        match world.below(12) {
            10 | 11 => return Command::Reboot,
            0 | 1 => return Command::Upgrade { target: next, kubelets: world.chance(0.5) },
            2 => {
                return Command::Rotate {
                    subject: Subject::Encryption,
                    without: Default::default(),
                };
            }
            3 => {
                let worker = world.hosts.last_mut().filter(|host| !host.on_control_plane);
                let without = worker.filter(|_| fresh.len() % 2 == 1).map(|host| {
                    host.is_hostile = true;
                    host.name.clone()
                });
                return Command::Rotate {
                    subject: Subject::Ca,
                    without: without.into_iter().collect(),
                };
            }
            4 => assets.version = next,
            5 | 6 => assets.etcd_minor += 1,
            _ => {}
        }
        let Assets { flags, file, etcd_flag, setting, .. } = &mut assets;
        for value in flags.values_mut().chain([file, etcd_flag, setting]) {
            if world.chance(0.25) {
                value.clone_from(&fresh);
            }
        }
        let earlier = std::mem::replace(&mut self.assets, assets.clone());
        if world.chance(0.3) {
            let Assets { flags, file, etcd_flag, .. } = &mut assets;
            let mut values: Vec<_> = flags.values_mut().chain([file, etcd_flag]).collect();
            let at = world.below(values.len());
            *values[at] = BAD.into();
            // The operator then takes the whole change back, as far as it may go back.
            self.assets = Assets { etcd_minor: assets.etcd_minor, ..earlier };
        }
        Command::Apply(assets)
    }

    async fn run_among_faults(&mut self, command: &Command) {
        let world = &self.world;
        let (fault, when, at) = self.roll(|world| {
            world.has_faults = true;
            (world.below(8), world.some_time(12), world.below(world.hosts.len()))
        });
        let run = command.run(world, Duration::ZERO);
        match fault {
            0 | 1 => {
                let _ = timeout(when, run).await;
                self.roll(|world| world.narrate("the command is killed, unless it has ended"));
            }
            2 | 3 => {
                self.roll(|world| world.hosts[at].fuse = Some(1 + world.below(25)));
                let back = async {
                    sleep(when * 4).await;
                    self.boot_all();
                };
                let _ = tokio::join!(biased; run, back);
            }
            4 => {
                self.roll(|world| world.hosts[at].cut_power());
                self.roll(|world| world.narrate(format_args!("{} is off", world.hosts[at].name)));
                sleep(CATCH_UP_TIME).await;
                let _ = run.await;
            }
            5 => {
                let other =
                    Command::Apply(Assets { setting: "other".into(), ..self.assets.clone() });
                let meanwhile = async { drop(other.run(world, Duration::ZERO).await) };
                let _ = suspended(command.run(world, Duration::from_secs(2)), when / 2, meanwhile)
                    .await;
            }
            6 => {
                let _ = tokio::join!(biased; run, self.join(when));
            }
            _ => {
                let _ = timeout(when, run).await;
                self.recover().await;
            }
        }
        self.roll(|world| world.hosts.iter_mut().for_each(|host| host.fuse = None));
        self.boot_all();
        sleep(CATCH_UP_TIME).await;
    }

    /// A worker takes no lock, and so joins in the middle of anything.
    async fn join(&self, when: Duration) {
        sleep(when).await;
        self.roll(|world| {
            // During an upgrade that may yet be undone, the worker brings the older kubelet.
            let oldest = world.hosts.iter().map(|host| host.kubelet.clone()).min();
            if world.etcd.published.spec.revision.keys.underway.is_none() {
                world.narrate("a worker joins");
                world.add_host(false, oldest.unwrap());
            }
        });
        self.boot_all();
    }

    /// The only control-plane host goes back to its backup from before an upgrade of etcd.
    async fn recover(&mut self) {
        let Some((stored, revision)) =
            self.roll(|world| world.backup.take().filter(|_| world.has_one_member()))
        else {
            return;
        };
        let restored = self.roll(|world| {
            let is_same_cluster = stored.records.len() == world.hosts.len()
                && revision.keys == world.etcd.published.spec.revision.keys
                && stored.workloads == world.etcd.workloads;
            is_same_cluster.then(|| {
                world.narrate("recover");
                world.hosts[0].cut_power();
                world.hosts[0] =
                    SimHost::new("cp0".into(), true, &revision, world.hosts[0].kubelet.clone());
                (world.etcd, world.has_faults) = (stored, false);
                world.hosts[0].etcd_data
            })
        });
        let Some(restored) = restored else { return };
        // The host's agent obeys no order until `recover` has ended.
        let ended = rollout::abandon(&Connection::to(&self.world), TIMEOUT).await;
        self.boot_all();
        sleep(CATCH_UP_TIME).await;
        self.roll(|world| {
            let stays =
                ended.is_ok() && rules::etcd_minor(&world.hosts[0].files[parts::ETCD]) == restored;
            world.require(stays, || {
                "`recover` ends the rollout that its backup holds, but that goes on".into()
            });
        });
    }

    /// With no more faults, running a command again must finish it or undo it.
    async fn settle(&mut self, command: &Command) {
        self.roll(|world| world.has_faults = false);
        self.finish_unfinished().await;
        let mut outcome = command.run(&self.world, Duration::ZERO).await;
        // That run may only have ended an undo, or have come too late for a rotation under way.
        if outcome.is_err() && matches!(command, Command::Upgrade { .. }) {
            outcome = command.run(&self.world, Duration::ZERO).await;
        }
        let said = outcome.as_ref().map_err(describe).err().unwrap_or_default();
        let is_hopeless = matches!(command, Command::Apply(assets) if !assets.is_good())
            || [
                "is under way",
                "would be a downgrade",
                "may not run under",
                "read-only",
                "would lock out",
                "has not caught up",
                "skip a minor",
            ]
            .iter()
            .any(|refusal| said.contains(refusal) && !self.is_hostile_left_out(command));
        self.roll(|world| {
            world.require(outcome.is_ok() || is_hopeless, || {
                format!("running the command again finishes or undoes it, but: {said}")
            });
        });
    }

    /// Whether the command leaves out every hostile worker, in a cluster with no other rotation under way.
    fn is_hostile_left_out(&self, command: &Command) -> bool {
        let Command::Rotate { subject, without } = command else { return false };
        self.roll(|world| {
            let underway = &world.etcd.published.spec.revision.keys.underway;
            world.hosts.iter().all(|host| !host.is_hostile || without.contains(&host.name))
                && underway.as_ref().is_none_or(|rotation| rotation.subjects.contains(subject))
        })
    }

    /// Runs the command that the journal names, if its rollout is unfinished.
    async fn finish_unfinished(&self) {
        let Some(unfinished) = self.roll(|world| world.etcd.journal.unfinished.clone()) else {
            return;
        };
        let words: Vec<_> = unfinished.command.split(' ').collect();
        let command = match words[..] {
            ["upgrade", _, version, ref rest @ ..] => {
                Command::Upgrade { target: version.parse().unwrap(), kubelets: !rest.is_empty() }
            }
            ["reboot"] => Command::Reboot,
            ["rotate", subject] => {
                let subject = if subject == "ca" { Subject::Ca } else { Subject::Encryption };
                Command::Rotate { subject, without: unfinished.left_out }
            }
            _ => Command::Apply(self.current_assets()),
        };
        let _ = command.run(&self.world, Duration::ZERO).await;
    }

    fn current_assets(&self) -> Assets {
        Assets { version: self.roll(|world| world.version_of(WORKLOADS[0])), ..self.assets.clone() }
    }

    /// The operator repairs the hostile workers, and applies the last good assets.
    async fn end(&mut self) {
        self.roll(|world| world.hosts.iter_mut().for_each(|host| host.is_hostile = false));
        self.finish_unfinished().await;
        let underway = self.roll(|world| world.etcd.published.spec.revision.keys.underway.clone());
        let apply = || Command::Apply(self.current_assets());
        let mut outcome: Result<()> = apply().run(&self.world, Duration::ZERO).await;
        if let Some(subject) = underway.and_then(|rotation| rotation.subjects.first().copied()) {
            let rotate = Command::Rotate { subject, without: Default::default() };
            outcome = outcome.and(rotate.run(&self.world, Duration::ZERO).await);
        }
        sleep(CATCH_UP_TIME).await;
        self.roll(|world| {
            let said = outcome.as_ref().map_err(describe).err();
            world.require(said.is_none(), || {
                format!("running the command again finishes or undoes it, but at the end: {said:?}")
            });
            rules::at_the_end(world);
        });
    }
}

/// Runs `work`, but from `when` on leaves it unpolled for as long as `meanwhile` takes, as SIGSTOP does.
async fn suspended<T>(
    work: impl Future<Output = T>,
    when: Duration,
    meanwhile: impl Future<Output = ()>,
) -> T {
    let mut work = pin!(work);
    if let Ok(outcome) = timeout(when, &mut work).await {
        return outcome;
    }
    meanwhile.await;
    work.await
}
