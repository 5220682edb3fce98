//! Downloads this host's next programs when its Host object asks for that, ahead of its turn.

use std::collections::BTreeSet;
use std::time::Duration;

use anyhow::Result;

use crate::agent::Agent;
use crate::agent::control::{self, Controller};
use crate::cluster::turn::{Fetch, OrderState, Progress};
use crate::config::programs::{self, ProgramRelease, Supply};
use crate::host::prepare::{self, KubeletRelease};
use crate::host::{kubelet, site};
use crate::k8s::cache;
use crate::util::error::describe;
use crate::util::wait::off_thread;

pub async fn run(agent: &Agent) {
    let mut done = None;
    let round = async || {
        let asked = cache::only(&agent.record).flatten().and_then(|host| host.spec.fetch);
        if let Some(fetch) = asked.filter(|fetch| done.as_ref() != Some(&fetch.id)) {
            done = Some(fetch.id.clone());
            let say = |state| {
                control::update(&agent.status, |status| {
                    let settings = status.settings.get_or_insert_default();
                    settings.fetch = Some(Progress { id: fetch.id.clone(), state });
                    settings.site = site::last_imported();
                });
            };
            say(OrderState::Working("it is fetching its programs and images".into()));
            say(obey(agent, &fetch)
                .await
                .map_or_else(|error| OrderState::Failed(describe(&error)), |()| OrderState::Done));
        }
        Ok(None)
    };
    let controller = Controller::new("fetch programs").taking_at_most(Duration::MAX);
    controller.on(&agent.record).run(round).await;
}

async fn obey(agent: &Agent, Fetch { release, supply, .. }: &Fetch) -> Result<()> {
    let host = agent.host.clone();
    let running = off_thread(move || kubelet::own_version(&host)).await?;
    let release =
        release.as_ref().filter(|new| running.is_some_and(|old| old.is_behind(&new.version)));
    fetch(release, supply, &due(release, supply)?).await
}

/// The releases that would replace this host's programs.
pub fn due(kubelet: Option<&KubeletRelease>, supply: &Supply) -> Result<Vec<ProgramRelease>> {
    let others = programs::due(&prepare::programs::installed()?, &supply.upgraded_to);
    Ok(programs::releases(&others).chain(kubelet.map(KubeletRelease::release)).collect())
}

pub async fn fetch(
    kubelet: Option<&KubeletRelease>,
    supply: &Supply,
    releases: &[ProgramRelease],
) -> Result<()> {
    let supply = kubelet.map_or_else(|| supply.clone(), |kubelet| kubelet.over(supply));
    match prepare::fetch(&supply, releases, &BTreeSet::new()).await?.site() {
        Some(file) => site::import(file, &kubelet::runtime_socket()).await,
        None => Ok(()),
    }
}
