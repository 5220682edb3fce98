//! The second rule: this host runs the revision of its turn, or else the cluster's current one.
//!
//! A change is kept only once it has proved itself here. [`rule`] and [`attempt`] see to that, and
//! reach the host only through [`Machine`], so the simulator can stand in for it.

pub mod attempt;
mod edits;
mod fetch;
mod keys;
mod kubelet;
mod machine;
mod registries;
pub mod rule;
mod this_host;
mod unit;

use std::time::Duration;

use kube::Client;

use self::edits::Watched;
pub use self::keys::Rekey;
use self::kubelet::Kubelet;
pub use self::machine::Machine;
use self::rule::Refused;
pub use self::this_host::Handlers;
use self::this_host::ThisHost;
use super::Agent;
use super::control::{Controller, Failures};
use crate::host::prepare::KubeletRelease;
use crate::revision::RevisionData;
use crate::revision::parts::Given;
use crate::util::files::Tree;

/// The poll interval while `start`, `join` or `recover` is at work, or the agent is on trial.
const SET_UP_POLL: Duration = Duration::from_millis(500);

/// A revision, in this host's terms.
pub struct Goal {
    pub order: String,
    pub force: bool,
    pub revision: RevisionData,
    pub parts: Tree,
    /// The kubelet to install, if this host's is older.
    pub kubelet: Option<KubeletRelease>,
    /// The API server for the kubelet, if it now calls another.
    pub server: Option<String>,
    pub rekey: Rekey,
}

/// `as_kubelet` is a client with the kubelet's identity.
pub async fn run(agent: &Agent, as_kubelet: Client, handlers: impl Handlers) {
    let watched = &Watched::default();
    let machine = &ThisHost { agent, kubelet: Kubelet { agent, as_kubelet }, handlers };
    Failures::new("report its settings", Duration::ZERO).note(machine.report(watched));
    let round = async || {
        let may_follow =
            agent.is_set_up()? && !agent.is_on_trial() && Given::load(&agent.store)?.is_some();
        let outcome = if may_follow { rule::round(machine).await } else { rule::report(machine) };
        machine.report(watched)?;
        match outcome {
            Err(error) if error.is::<Refused>() => Ok(Some(Duration::ZERO)),
            outcome => outcome.map(|()| (!may_follow).then_some(SET_UP_POLL)),
        }
    };
    let controller = Controller::new("follow the cluster's revision").taking_at_most(Duration::MAX);
    let controller = controller.on(&agent.published).on(&agent.record).on(&watched.changes());
    let controller = controller.on(&agent.door.subscribe()).on(&agent.mended.subscribe());
    tokio::join!(controller.run(round), watched.run(), fetch::run(agent));
}
