//! Downloads a kubelet when the Host object asks for one, ahead of this host's turn.

use std::time::Duration;

use crate::agent::Agent;
use crate::agent::control::{self, Controller};
use crate::cluster::turn::{OrderState, Progress};
use crate::host::prepare::next_kubelet;
use crate::k8s::cache;
use crate::util::error::describe;

pub async fn run(agent: &Agent) {
    let mut done = None;
    let round = async || {
        let asked = cache::only(&agent.record).flatten().and_then(|host| host.spec.fetch);
        if let Some(fetch) = asked.filter(|fetch| done.as_ref() != Some(&fetch.id)) {
            done = Some(fetch.id.clone());
            let say = |state| {
                let progress = Some(Progress { id: fetch.id.clone(), state });
                control::update(&agent.status, |status| {
                    status.settings.get_or_insert_default().fetch = progress
                });
            };
            say(OrderState::Working("it is downloading the kubelet".into()));
            let outcome = next_kubelet::fetch(&fetch.release).await;
            say(outcome
                .map_or_else(|error| OrderState::Failed(describe(&error)), |()| OrderState::Done));
        }
        Ok(None)
    };
    let controller = Controller::new("fetch a kubelet").taking_at_most(Duration::MAX);
    controller.on(&agent.record).run(round).await;
}
