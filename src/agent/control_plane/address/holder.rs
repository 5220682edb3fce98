//! Runs this host's side of the election, on a thread of its own: the address expires unless renewed in time.

use std::cell::Cell;
use std::net::{IpAddr, SocketAddr};
use std::time::Duration;

use anyhow::{Result, ensure};
use tokio::sync::watch;
use tokio::time::{Instant, sleep};

use super::rule::{Candidacy, Election};
use crate::agent::control;
use crate::config::timing::{PROBE_INTERVAL, SILENCE};
use crate::fallback::{Health, Prober};
use crate::host::virtual_address::{Link, Mac};
use crate::host::{self, addresses};
use crate::util::error::describe;
use crate::util::reach;

const TICK: Duration = Duration::from_millis(200);
/// The address's lifetime in the kernel, in seconds. Long enough to outlast a restart of the agent.
const LIFETIME: u32 = 3;
const RENEWAL_INTERVAL: Duration = Duration::from_millis(700);
/// How long a holder may refuse connections, or answer "not ready", before it is replaced.
const MAX_REFUSING: Duration = Duration::from_secs(1);
const MAX_UNREADY: Duration = Duration::from_secs(5);
#[derive(Clone, PartialEq)]
pub struct Inputs {
    pub address: Option<IpAddr>,
    pub candidacy: Candidacy,
}

pub struct Holder {
    /// This host's API server.
    pub own: SocketAddr,
    pub inputs: watch::Receiver<Inputs>,
    pub holds: watch::Sender<Option<IpAddr>>,
    /// Why this host cannot take part.
    pub trouble: watch::Sender<Option<String>>,
}

impl Holder {
    /// Returns once the sender of `inputs` is dropped. The address then stays until it expires.
    pub async fn run(mut self) {
        while self.inputs.has_changed().is_ok() {
            let Some(address) = self.inputs.borrow_and_update().address else {
                self.tell(&Ok(()));
                let _ = self.inputs.changed().await;
                continue;
            };
            let outcome = self.stand_for(address).await;
            control::update(&self.holds, |held| *held = None);
            self.tell(&outcome);
            if outcome.is_err() {
                sleep(PROBE_INTERVAL).await;
            }
        }
    }

    fn tell(&self, outcome: &Result<()>) {
        control::update(&self.trouble, |trouble| *trouble = outcome.as_ref().err().map(describe));
    }

    /// Also returns if the link was made anew, as its socket then hears nothing.
    async fn stand_for(&self, address: IpAddr) -> Result<()> {
        let link = Link::of(address)?;
        let holder = Cell::new(None);
        let failing = Cell::new(None);
        let mut election = Election::new(link.neighbours.mac, addresses::is_own(address));
        let elect = async {
            let mut renewed = None::<Instant>;
            while self.inputs.has_changed().is_ok() {
                let Inputs { address: wanted, mut candidacy } = self.inputs.borrow().clone();
                if wanted != Some(address) {
                    return link.release().await;
                }
                candidacy.may_hold &= !host::is_locked(host::DEPARTURE);
                // This process was stopped, and another host has the address by now.
                if renewed.take_if(|at| at.elapsed().as_secs() >= LIFETIME.into()).is_some() {
                    election.held = None;
                }
                election.tick(candidacy, link.neighbours.listen(), failing.get());
                holder.set(election.holder());
                if election.held.is_none() {
                    renewed = None;
                    if self.holds.borrow().is_some() {
                        link.release().await?;
                    }
                } else if renewed.is_none_or(|at| at.elapsed() >= RENEWAL_INTERVAL) {
                    link.hold((!candidacy.is_alone).then_some(LIFETIME)).await?;
                    renewed = Some(Instant::now());
                    failing.set(None);
                }
                control::update(&self.holds, |held| *held = election.held.map(|_| address));
                self.tell(&speak(&link, &election, candidacy.is_alone).await);
                sleep(TICK).await;
            }
            Ok(())
        };
        control::update(&self.holds, |held| *held = addresses::is_own(address).then_some(address));
        let judge = self.judge(SocketAddr::new(address, self.own.port()), &holder, &failing);
        let until_remade = async {
            while link.is_as_opened()? {
                sleep(PROBE_INTERVAL).await;
            }
            Ok(())
        };
        tokio::select! { outcome = elect => outcome, outcome = until_remade => outcome, () = judge => Ok(()) }
    }

    /// Sets `failing` to a holder that has not served for too long, while this host's own API was ready.
    async fn judge(
        &self,
        api: SocketAddr,
        holder: &Cell<Option<Mac>>,
        failing: &Cell<Option<Mac>>,
    ) {
        let prober = Prober::new();
        let mut first_failure = None;
        loop {
            sleep(PROBE_INTERVAL).await;
            failing.set(None);
            let Some(holder) = holder.get() else { continue };
            let since = first_failure.take().filter(|&(of, _)| of == holder).map(|(_, at)| at);
            let tolerated = tokio::select! {
                health = prober.api_server(api) => match health {
                    Health::Ready | Health::Stopping => continue,
                    Health::Absent => MAX_REFUSING,
                    Health::Slow => SILENCE,
                    _ => MAX_UNREADY,
                },
                () = unreachable(api) => Duration::ZERO,
            };
            if prober.api_server(self.own).await == Health::Ready {
                let since = since.unwrap_or_else(Instant::now);
                first_failure = Some((holder, since));
                failing.set((since.elapsed() >= tolerated).then_some(holder));
            }
        }
    }
}

async fn speak(link: &Link, election: &Election, is_alone: bool) -> Result<()> {
    if election.must_announce() {
        link.neighbours.announce()?;
    }
    if election.must_ask() {
        link.neighbours.ask(link.address, election.holder())?;
    }
    if let Some(number) = election.witness().filter(|_| !is_alone) {
        link.call_witness(number).await?;
        ensure!(!election.is_cut_off(), "it hears nobody on its link");
    }
    Ok(())
}

/// Returns only if not even the holder's kernel answers, which load cannot explain.
async fn unreachable(api: SocketAddr) {
    sleep(2 * TICK).await;
    if reach::answers(api).await {
        std::future::pending().await
    }
}
