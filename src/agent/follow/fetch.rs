//! Downloads a kubelet when this host's record asks for that, ahead of its turn.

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
        let asked = cache::only(&agent.record).flatten().and_then(|record| record.spec.fetch);
        if let Some(fetch) = asked.filter(|it| done.replace(it.id.clone()).as_ref() != Some(&it.id))
        {
            let say = |state| {
                let progress = Some(Progress { id: fetch.id.clone(), state });
                control::update(&agent.status, |it| {
                    it.settings.get_or_insert_default().fetch = progress
                });
            };
            say(OrderState::Working("it downloads the kubelet".into()));
            let outcome = next_kubelet::fetch(&fetch.release).await;
            say(outcome
                .map_or_else(|error| OrderState::Failed(describe(&error)), |()| OrderState::Done));
        }
        Ok(None)
    };
    Controller::new("fetch a kubelet")
        .on(&agent.record)
        .taking_at_most(Duration::MAX)
        .run(round)
        .await;
}
