//! `reboot`: the hosts that are chosen, and whether the cluster can do without each.

use std::collections::BTreeSet;

use anyhow::Result;

use crate::rollout::fleet::FleetHost;
use crate::rollout::journal::Journal;
use crate::rollout::reboot::{Boots, Reboots, check_can_spare};
use crate::rollout::{Plan, Step, Task};
use crate::util::error::refuse;
use crate::util::say;
use crate::util::text::{join, some_of};

/// With neither hosts nor a pool, all hosts are chosen.
#[derive(Clone, Debug, Default)]
pub struct RebootRequest {
    pub hosts: BTreeSet<String>,
    pub pool: Option<String>,
    pub if_required: bool,
    /// The boot of the machine that runs the command.
    pub own_boot: Option<String>,
}

pub struct RebootPlan {
    pub plan: Plan<'static>,
    pub table: String,
    /// The hosts that have yet to go down.
    pub due: Vec<String>,
    pub warnings: Vec<String>,
}

enum BootFate {
    /// This boot of the host is to end, unless it has.
    Ends(String),
    NotRequired,
    Silent,
    NoAgent,
}

impl RebootRequest {
    pub fn command(&self) -> String {
        let pool = self.pool.iter().map(|pool| format!("--pool {pool}"));
        let if_required = self.if_required.then(|| "--if-required".into());
        join(
            ["reboot".into()].into_iter().chain(self.hosts.clone()).chain(pool).chain(if_required),
            " ",
        )
    }

    pub fn plan(&self, fleet: &[FleetHost], journal: &Journal) -> Result<RebootPlan> {
        let earlier = journal.unfinished.iter().flat_map(|rollout| rollout.boots.clone()).collect();
        let (mut boots, mut due, mut rows, mut warnings) =
            (Boots::new(), Vec::new(), Vec::new(), Vec::new());
        for host in self.chosen(fleet)? {
            let name = &host.name;
            let fate = match self.fate(host, &earlier) {
                BootFate::Ends(boot) => {
                    let is_due = boot == host.boot;
                    due.extend(is_due.then_some(host));
                    boots.insert(name.clone(), boot);
                    if is_due { "reboots" } else { "has rebooted" }
                }
                BootFate::NotRequired => "needs no reboot",
                BootFate::Silent if self.hosts.contains(name) => {
                    refuse!("{name} does not report"; "start it, or its bootkube-agent")
                }
                BootFate::Silent => {
                    warnings.push(format!("{name} is left alone: it does not report"));
                    "left alone"
                }
                BootFate::NoAgent if self.hosts.contains(name) || host.agent.is_some() => refuse!(
                    "{name} has no agent that can reboot it";
                    "run `bootkube upgrade --agents`, or on that host `bootkube agent --install`"
                ),
                BootFate::NoAgent => {
                    warnings.push(format!("{name} is left alone: it has no agent"));
                    "left alone"
                }
            };
            rows.push([name.clone(), host.pool().into(), fate.into()]);
        }
        // The step waits for the hosts that an earlier run has sent off, and checks again before each reboot.
        let is_awaited =
            |host: &FleetHost| earlier.contains_key(&host.name) && boots.contains_key(&host.name);
        if !fleet.iter().any(|host| host.on_control_plane && is_awaited(host)) {
            due.iter().try_for_each(|host| check_can_spare(fleet, host))?;
        }
        let members = fleet.iter().filter(|host| host.on_control_plane).count();
        if members < 3 && due.iter().any(|host| host.on_control_plane) {
            warnings.push(
                "with fewer than three control-plane hosts, the API will pause while one reboots"
                    .into(),
            );
        }
        let own_host = due
            .iter()
            .find(|host| Some(&host.boot) == self.own_boot.as_ref())
            .map(|host| host.name.clone());
        warnings.extend(own_host.iter().map(|name| {
            format!(
                "this command ends when {name} reboots, which is last; then run it again to finish"
            )
        }));
        let due: Vec<_> = due.into_iter().map(|host| host.name.clone()).collect();
        let mut plan = Plan::new(self.command());
        if !boots.is_empty() {
            plan.steps
                .extend((fleet.len() > 1).then(|| Step::Task(Task::CheckBudgets(due.clone()))));
            plan.steps.push(Step::Reboot(Reboots { boots, own_host }));
        }
        Ok(RebootPlan { plan, table: say::table(["HOST", "POOL", "PLAN"], rows), due, warnings })
    }

    /// Control-plane hosts come first.
    fn chosen<'a>(&self, fleet: &'a [FleetHost]) -> Result<Vec<&'a FleetHost>> {
        let names = || fleet.iter().map(|host| &host.name);
        if let Some(unknown) =
            some_of(self.hosts.iter().filter(|&name| names().all(|known| known != name)))
        {
            refuse!("the cluster has no host {unknown}"; "name its Node: {}", some_of(names()).unwrap_or_default());
        }
        let pools: BTreeSet<_> = fleet.iter().map(FleetHost::pool).collect();
        if let Some(pool) = self.pool.as_deref().filter(|pool| !pools.contains(pool)) {
            refuse!("no host is in the pool {pool}"; "choose one of {}", join(pools, ", "));
        }
        let takes_all = self.hosts.is_empty() && self.pool.is_none();
        let is_chosen = |host: &&FleetHost| {
            takes_all
                || self.hosts.contains(&host.name)
                || self.pool.as_deref() == Some(host.pool())
        };
        let mut chosen: Vec<_> = fleet.iter().filter(is_chosen).collect();
        chosen.sort_by_key(|host| !host.on_control_plane);
        Ok(chosen)
    }

    /// `earlier` is from a `reboot` that is unfinished.
    fn fate(&self, host: &FleetHost, earlier: &Boots) -> BootFate {
        match earlier.get(&host.name) {
            Some(boot) if !host.needs_reboot => BootFate::Ends(boot.clone()),
            Some(_) => BootFate::Ends(host.boot.clone()),
            None if host.agent.is_some() && !host.agent_reports => BootFate::Silent,
            None if host.boot.is_empty() => BootFate::NoAgent,
            None if self.if_required && !host.needs_reboot => BootFate::NotRequired,
            None => BootFate::Ends(host.boot.clone()),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::util::error::describe;

    /// `a`, `b` and `c` are the control plane. Only `w` needs a reboot.
    fn fleet() -> Vec<FleetHost> {
        let host = |name: &str| FleetHost {
            name: name.into(),
            on_control_plane: name < "w",
            agent: Some(Default::default()),
            agent_reports: true,
            boot: format!("boot of {name}"),
            needs_reboot: name == "w",
            ..FleetHost::default()
        };
        ["a", "b", "c", "w", "x"].map(host).into()
    }

    fn due(request: &RebootRequest, fleet: &[FleetHost]) -> String {
        let planned = request.plan(fleet, &Journal::default());
        planned.map_or_else(|error| describe(&error), |it| [it.due, it.warnings].concat().join(" "))
    }

    #[test]
    fn hosts_are_chosen_by_name_by_pool_and_by_need() {
        let all = RebootRequest::default();
        let named = |name: &str| RebootRequest { hosts: [name.into()].into(), ..all.clone() };
        let pool = |name: &str| RebootRequest { pool: Some(name.into()), ..named("b") };
        assert_eq!(due(&all, &fleet()), "a b c w x");
        assert_eq!(due(&pool("worker"), &fleet()), "b w x");
        assert_eq!(due(&RebootRequest { if_required: true, ..all.clone() }, &fleet()), "w");
        assert_eq!(due(&named("z"), &fleet()), "the cluster has no host z");
        assert_eq!(due(&pool("gpu"), &fleet()), "no host is in the pool gpu");
        assert_eq!(pool("worker").command(), "reboot b --pool worker");
    }

    #[test]
    fn a_host_that_is_off_stops_the_control_plane_but_not_the_workers() {
        let mut fleet = fleet();
        (fleet[2].agent_reports, fleet[4].agent_reports) = (false, false);
        let workers = RebootRequest { pool: Some("worker".into()), ..RebootRequest::default() };
        assert_eq!(
            due(&RebootRequest::default(), &fleet),
            "the control plane cannot spare a, as c is not well"
        );
        assert_eq!(due(&workers, &fleet), "w x is left alone: it does not report");
    }

    #[test]
    fn a_sole_host_is_told_of_the_pause_and_a_command_of_its_own_end() {
        let request =
            RebootRequest { own_boot: Some("boot of a".into()), ..RebootRequest::default() };
        let said = due(&request, &fleet()[..1]);
        assert!(
            said.contains("the API will pause") && said.contains("ends when a reboots"),
            "{said}"
        );
    }
}
