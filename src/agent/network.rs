//! Brings back the routes and packet rules that a reload of the host's network or firewall has dropped.

use std::collections::BTreeSet;
use std::time::Duration;

use tokio::sync::watch;

use super::control::{self, Controller};
use super::{Agent, policies};
use crate::config::POLICY_ADD_ON;
use crate::config::timing::RULES_POLL;
use crate::host::nftables::Family::{Ip, Ip6};
use crate::host::nftables::{Nftables, Rules};
use crate::host::process::Process;
use crate::host::{containers, service_routes};

/// On a kernel with no nftables, each question has it look for the module.
const POLL_WITHOUT_NFTABLES: Duration = Duration::from_secs(60);

/// Each of these containers writes its rules when it starts, and takes half a minute or for ever to miss them.
const WRITERS: [(&str, Rules); 9] = [
    ("kube-proxy", Rules(Ip, "nat", Some("KUBE-SERVICES"))),
    ("kube-proxy", Rules(Ip6, "nat", Some("KUBE-SERVICES"))),
    ("kube-proxy", Rules(Ip, "filter", Some("KUBE-FORWARD"))),
    ("kube-proxy", Rules(Ip6, "filter", Some("KUBE-FORWARD"))),
    ("kube-proxy", Rules(Ip, "kube-proxy", None)),
    ("kube-proxy", Rules(Ip6, "kube-proxy", None)),
    ("flannel", Rules(Ip, "flannel-ipv4", None)),
    ("flannel", Rules(Ip6, "flannel-ipv6", None)),
    (POLICY_ADD_ON, policies::ADD_ON_RULES),
];

pub async fn run(agent: &Agent, routes: &watch::Receiver<()>) {
    let route = async || {
        service_routes::add_missing(&agent.host).await?;
        service_routes::refuse_untranslated(&agent.host).await.map(|()| None)
    };
    let (present, rule_changes) = watch::channel(Vec::new());
    tokio::join!(
        Controller::new("route the cluster's ranges").on(routes).run(route),
        keep_rules(present),
        policies::run(agent, rule_changes)
    );
}

/// `present` tells which of the [`WRITERS`] have their rules.
async fn keep_rules(present: watch::Sender<Vec<bool>>) {
    // `were_there` follows only once the restarts have worked, so that one that fails is tried again.
    let (mut kernel, mut were_there) = (None, Vec::new());
    let round = async || {
        kernel = kernel.take().or_else(|| Nftables::open().ok());
        let are_there = WRITERS.iter().map(|(_, rules)| kernel.as_ref()?.has(rules).ok());
        let Some(are_there) = are_there.collect::<Option<Vec<_>>>() else {
            return Ok(Some(POLL_WITHOUT_NFTABLES));
        };
        control::update(&present, |present| present.clone_from(&are_there));
        let changes = WRITERS.iter().zip(were_there.iter().zip(&are_there));
        let robbed: BTreeSet<_> =
            changes.filter(|(_, (was, is))| **was && !**is).map(|((name, _), _)| *name).collect();
        if !robbed.is_empty() {
            let is_robbed = |name: &str, process: Process| {
                robbed.contains(name) && process.is_on_host_network()
            };
            for pod in containers::restart_where(is_robbed).await? {
                tracing::info!("restarted {pod}, as its packet rules were flushed");
            }
        }
        were_there = are_there;
        Ok(Some(RULES_POLL))
    };
    Controller::new("bring the packet rules back").run(round).await;
}
