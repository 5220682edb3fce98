//! `upgrade --agents`: every host that can take this program gets it.

use crate::host::agent::Build;
use crate::rollout::fleet::FleetHost;
use crate::rollout::{Plan, Step};
use crate::util::say;

/// Control-plane hosts go first.
pub fn plan<'a>(fleet: &[FleetHost], build: &Build, program: &'a [u8]) -> Plan<'a> {
    let due = in_order(fleet).filter(|host| obstacle(host, build).is_none());
    let hosts: Vec<_> = due.map(|host| host.name.clone()).collect();
    let mut plan = Plan::new("upgrade --agents");
    if !hosts.is_empty() {
        plan.steps.push(Step::Agents { hosts, build: build.clone(), program });
    }
    plan
}

pub fn is_due(fleet: &[FleetHost], build: &Build) -> bool {
    fleet.iter().any(|host| obstacle(host, build).is_none())
}

pub fn table(fleet: &[FleetHost], build: &Build) -> String {
    let row = |host: &FleetHost| {
        let theirs = host
            .agent
            .as_ref()
            .map_or("-".into(), |build| build.version.escape_debug().to_string());
        let fate = obstacle(host, build).unwrap_or_else(|| format!("gets {}", build.version));
        [host.name.clone(), theirs, fate]
    };
    say::table(["HOST", "AGENT", "PLAN"], in_order(fleet).map(row).collect())
}

fn in_order(fleet: &[FleetHost]) -> impl Iterator<Item = &FleetHost> {
    [true, false]
        .into_iter()
        .flat_map(|role| fleet.iter().filter(move |host| host.on_control_plane == role))
}

/// Why this host does not get the build `ours`, or `None` if it does.
fn obstacle(host: &FleetHost, ours: &Build) -> Option<String> {
    Some(match &host.agent {
        Some(theirs) if theirs.sha256 == ours.sha256 && !host.is_on_trial => "has it".into(),
        None => "left alone: run `bootkube agent --install` on it".into(),
        _ if !host.agent_reports => "left alone: it does not report".into(),
        Some(theirs) if theirs.architecture != ours.architecture => {
            let theirs = theirs.architecture.escape_debug();
            format!("left alone: it is {theirs}, and this bootkube is for {}", ours.architecture)
        }
        Some(_) => return None,
    })
}
