//! What is wrong with a cluster, from what is known of its hosts. `status --output json` prints the result.

use std::collections::{BTreeMap, BTreeSet};
use std::net::IpAddr;
use std::time::SystemTime;

use serde::Serialize;

use super::backups::Backups;
use super::rollout::Unfinished;
use crate::cluster::record::{EtcdMember, HostStatus, Role};
use crate::config::{CONTROL_PLANE, pools};
use crate::fallback::report::{ComponentReport, Report};
use crate::revision::Rotation;
use crate::util::text::some_of;

/// All that the cluster, or the host itself, tells of one host.
#[derive(Default)]
pub struct Seen {
    /// `None` if there is no Host object.
    pub role: Option<Role>,
    pub pool: Option<String>,
    pub status: Option<HostStatus>,
    pub report: Option<Report>,
    pub kubelet: Option<String>,
    pub has_node: bool,
    pub is_labelled: bool,
    /// The kubelet reports, and so does the agent if there is a Host object.
    pub is_alive: bool,
    /// Its Node is Ready.
    pub is_ready: bool,
    /// A control-plane host's address.
    pub address: Option<IpAddr>,
}

impl Seen {
    /// What the host's agent says is wrong there, such as a full disk.
    fn faults(&self) -> Vec<String> {
        let Some(status) = self.status.as_ref().filter(|_| self.is_alive) else {
            return Vec::new();
        };
        let of_revision = status.settings.as_ref().and_then(|settings| settings.fault.as_ref());
        let of_revision =
            of_revision.map(|fault| format!("it cannot follow the cluster's revision: {fault}"));
        of_revision.iter().chain(status.faults.values()).map(|fault| printable(fault)).collect()
    }

    /// Why a silent worker may be up all the same. `servers` are the control plane's addresses.
    fn has_lost_its_way(&self, servers: &BTreeSet<IpAddr>) -> Option<String> {
        let known = &self.status.as_ref().filter(|_| !self.is_alive)?.upstreams;
        let server = servers.first().filter(|_| !known.is_empty() && known.is_disjoint(servers))?;
        Some(format!(
            "it knows the control plane only at {}, and that has moved; on this worker, run `bootkube renumber --control-plane {server}`",
            some_of(known)?
        ))
    }
}

#[derive(Serialize)]
pub struct Overview {
    pub healthy: bool,
    /// The control-plane hosts.
    pub hosts: Vec<ControlPlaneHost>,
    /// Why the cluster is not healthy, as text for people.
    pub problems: Vec<String>,
    pub workers: Vec<HostSummary>,
    /// `None` if etcd is external, or no agent lists its members.
    pub etcd: Option<EtcdStatus>,
    /// The key rotation that is under way.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub rotation: Option<Rotation>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub rollout: Option<Unfinished>,
    /// `None` if the cluster takes none, or the API is down.
    pub backups: Option<Backups>,
    pub warnings: Vec<String>,
}

#[derive(Serialize)]
pub struct ControlPlaneHost {
    #[serde(flatten)]
    pub host: HostSummary,
    #[serde(flatten, serialize_with = "without_node")]
    pub report: Report,
}

#[derive(Serialize)]
pub struct HostSummary {
    pub node: String,
    /// If false, the other fields are from before the host or its agent stopped reporting.
    pub reachable: bool,
    pub role: Role,
    pub pool: String,
    pub revision: Option<u64>,
    pub kubelet: Option<String>,
    pub agent: Option<String>,
    /// Set only on the host that holds the address.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub virtual_address: Option<IpAddr>,
    pub warnings: Vec<String>,
    /// Why `--wait` waits for this host.
    #[serde(skip)]
    pub trouble: Option<String>,
}

#[derive(Serialize)]
pub struct EtcdStatus {
    pub members: Vec<MemberSummary>,
    pub voters: usize,
    pub healthy_voters: usize,
    pub has_quorum: bool,
}

#[derive(Serialize)]
pub struct MemberSummary {
    #[serde(flatten)]
    pub member: EtcdMember,
    pub has_host: bool,
    pub healthy: bool,
}

impl Overview {
    pub fn all_hosts(&self) -> impl Iterator<Item = &HostSummary> {
        self.hosts.iter().map(|plane| &plane.host).chain(&self.workers)
    }

    /// `api_error` is why the API does not answer. Only the local host is known then.
    pub(super) fn judge(seen: BTreeMap<String, Seen>, api_error: Option<String>) -> Self {
        let listed = members(&seen);
        let servers = seen.values().filter_map(|host| host.address).collect();
        let mut problems: Vec<_> =
            api_error.iter().map(|why| format!("The API does not answer: {why}")).collect();
        let mut hosts = Vec::new();
        let mut workers = Vec::new();
        for (node, seen) in seen {
            // Skip a Host object whose machine is gone.
            if !(seen.has_node
                || seen.is_alive
                || api_error.is_some()
                || listed.iter().any(|member| member.name == node))
            {
                continue;
            }
            let mut host = HostSummary::of(node, &seen);
            match host.role {
                Role::Worker => {
                    host.warnings
                        .extend(seen.faults().into_iter().chain(seen.has_lost_its_way(&servers)));
                    workers.push(host);
                }
                Role::ControlPlane => {
                    problems.extend(
                        seen.faults().iter().map(|fault| format!("{}: {fault}", host.node)),
                    );
                    if seen.is_alive && seen.status.is_some_and(|status| status.leads_etcd_alone) {
                        problems.push(format!(
                            "etcd on {0} takes itself for the only voter, and the others do not get its writes.\n  see docs/troubleshooting.md, and take a backup on each host first",
                            host.node
                        ));
                    }
                    hosts.push(ControlPlaneHost::new(host, seen.report));
                }
            }
        }
        problems.extend(hosts.iter().flat_map(ControlPlaneHost::problems));
        if hosts.is_empty() {
            problems.push(format!("No node has the label {CONTROL_PLANE}."));
        }
        let etcd =
            (!listed.is_empty() && api_error.is_none()).then(|| EtcdStatus::of(listed, &hosts));
        problems.extend(etcd.iter().flat_map(EtcdStatus::problems));
        let all = hosts.iter().map(|plane| &plane.host).chain(&workers);
        let warnings =
            all.flat_map(|host| host.warnings.iter().map(|text| format!("{}: {text}", host.node)));
        let warnings = warnings.collect();
        Self {
            healthy: problems.is_empty(),
            hosts,
            problems,
            workers,
            etcd,
            rotation: None,
            rollout: None,
            backups: None,
            warnings,
        }
    }
}

/// A worker's text is not trusted: with a newline, it could forge a line of the output.
fn printable(text: &str) -> String {
    text.replace(char::is_control, " ")
}

/// etcd's members, according to the live control-plane host with the newest heartbeat.
fn members(seen: &BTreeMap<String, Seen>) -> Vec<EtcdMember> {
    let hosts = seen.values().filter(|host| host.is_alive && host.role == Some(Role::ControlPlane));
    hosts
        .filter_map(|host| host.status.as_ref())
        .filter(|status| !status.etcd_members.is_empty())
        .max_by_key(|status| &status.heartbeat)
        .map(|status| status.etcd_members.clone())
        .unwrap_or_default()
}

impl HostSummary {
    fn of(node: String, seen: &Seen) -> Self {
        let role =
            seen.role.unwrap_or(if seen.is_labelled { Role::ControlPlane } else { Role::Worker });
        let is_worker = role == Role::Worker;
        let ours = [
            (
                is_worker && !seen.is_alive,
                "it does not report: the host, its kubelet or its bootkube-agent is down",
            ),
            (
                seen.is_alive && seen.status.is_none(),
                "no agent reports for it; to change that, run `bootkube agent --install` on it",
            ),
            (
                is_worker && seen.is_labelled,
                "it is labelled as a control-plane host, but is not one; remove the label",
            ),
        ];
        let ours = ours.into_iter().filter(|(holds, _)| *holds).map(|(_, text)| text.to_owned());
        let status = seen.status.as_ref();
        let reported = status.iter().flat_map(|status| status.warnings.values());
        let trouble = match seen.is_alive {
            true => {
                seen.faults().pop().or(status.cloned().unwrap_or_default().trouble(seen.is_ready))
            }
            false => Some("it does not report".into()),
        };
        Self {
            trouble,
            reachable: seen.is_alive && (is_worker || seen.report.is_some()),
            revision: status.map(|status| status.revision).filter(|&number| number > 0),
            virtual_address: status
                .filter(|_| seen.is_alive && !is_worker)
                .and_then(|status| status.virtual_address),
            pool: seen.pool.clone().unwrap_or(pools::of_role(!is_worker).into()),
            kubelet: seen.kubelet.clone(),
            agent: status.map(|status| printable(&status.agent.version)),
            warnings: ours.chain(reported.map(|text| printable(text))).collect(),
            node,
            role,
        }
    }
}

impl ControlPlaneHost {
    fn new(host: HostSummary, report: Option<Report>) -> Self {
        let none = || Report {
            node: host.node.clone(),
            components: Vec::new(),
            etcd: None,
            certificate: None,
        };
        Self { report: report.unwrap_or_else(none), host }
    }

    fn problems(&self) -> Vec<String> {
        let Report { components, etcd, certificate, .. } = &self.report;
        let node = &self.host.node;
        if !self.host.reachable {
            return vec![format!(
                "{node} does not report: the host, its kubelet or its bootkube-agent is down."
            )];
        }
        let mut problems = Vec::new();
        let covered = components.iter().filter(|component| component.is_covered());
        for ComponentReport { name, mode, cause, undo, accept, .. } in covered {
            let commands = [("to undo", undo), ("if you mean it", accept)].into_iter();
            let undo: String = commands
                .filter_map(|(why, how)| Some(format!("\n  {why}: {}", how.as_ref()?)))
                .collect();
            let cause = cause.as_deref().unwrap_or_default();
            problems.push(format!("{name} on {node} is {mode}: {cause}{undo}"));
        }
        let causes = etcd.iter().filter_map(|etcd| etcd.cause.as_ref());
        problems.extend(causes.map(|cause| format!("etcd on {node} is unhealthy: {cause}")));
        let has_passed =
            |date: &str| humantime::parse_rfc3339(date).is_ok_and(|date| date < SystemTime::now());
        if let Some(expired) = certificate.as_ref().filter(|cert| has_passed(&cert.expires)) {
            problems.push(format!("The certificate {} on {node} has expired.", expired.name));
        }
        problems
    }
}

impl EtcdStatus {
    fn of(listed: Vec<EtcdMember>, hosts: &[ControlPlaneHost]) -> Self {
        let status = |member: EtcdMember| {
            let host = hosts.iter().find(|plane| plane.host.node == member.name);
            let reachable = host.filter(|plane| plane.host.reachable);
            let etcd = reachable.and_then(|plane| plane.report.etcd.as_ref());
            let healthy = etcd.is_some_and(|etcd| etcd.healthy);
            MemberSummary { member, has_host: host.is_some(), healthy }
        };
        let members: Vec<_> = listed.into_iter().map(status).collect();
        let voting = || members.iter().filter(|summary| !summary.member.learner);
        let voters = voting().count();
        let healthy_voters = voting().filter(|voter| voter.healthy).count();
        Self { has_quorum: healthy_voters > voters / 2, members, voters, healthy_voters }
    }

    fn problems(&self) -> impl Iterator<Item = String> {
        self.members.iter().filter(|summary| !summary.has_host).map(|summary| {
            let name = &summary.member.name;
            format!("etcd's member {name} has no host.\n  unless it is joining: bootkube reset --node {name}")
        })
    }
}

fn without_node<S: serde::Serializer>(report: &Report, to: S) -> Result<S::Ok, S::Error> {
    let Report { components, etcd, certificate, .. } = report;
    serde_json::json!({"components": components, "etcd": etcd, "certificate": certificate})
        .serialize(to)
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::fallback::report::EtcdReport;

    fn control_plane(members: &[&str]) -> Seen {
        let etcd = Some(EtcdReport { healthy: true, cause: None });
        let member =
            |name: &&str| EtcdMember { name: (*name).into(), address: None, learner: false };
        Seen {
            role: Some(Role::ControlPlane),
            status: Some(HostStatus {
                etcd_members: members.iter().map(member).collect(),
                ..HostStatus::default()
            }),
            report: Some(Report {
                node: String::new(),
                components: Vec::new(),
                etcd,
                certificate: None,
            }),
            is_labelled: true,
            ..worker()
        }
    }

    fn worker() -> Seen {
        let status = Some(HostStatus::default());
        Seen { role: Some(Role::Worker), status, has_node: true, is_alive: true, ..Seen::default() }
    }

    fn judge<const N: usize>(hosts: [(&str, Seen); N]) -> Overview {
        Overview::judge(hosts.into_iter().map(|(name, seen)| (name.into(), seen)).collect(), None)
    }

    #[test]
    fn a_full_disk_is_a_problem_on_the_control_plane_and_a_warning_on_a_worker() {
        let full = |mut seen: Seen| {
            let settings = seen.status.as_mut().unwrap().settings.get_or_insert_default();
            settings.fault = Some("no\nspace".into());
            seen
        };
        let overview = judge([("a", full(control_plane(&["a"]))), ("w", full(worker()))]);
        assert_eq!(overview.problems, ["a: it cannot follow the cluster's revision: no space"]);
        assert_eq!(overview.warnings, ["w: it cannot follow the cluster's revision: no space"]);
    }

    #[test]
    fn a_dead_agent_is_a_problem_on_the_control_plane_and_a_warning_on_a_worker() {
        let dead = |seen| Seen { is_alive: false, ..seen };
        let overview = judge([("a", control_plane(&["a"])), ("w", dead(worker()))]);
        assert!(overview.healthy && overview.warnings[0].starts_with("w: it does not report"));

        let both = ["a", "b"];
        let overview = judge([("a", control_plane(&both)), ("b", dead(control_plane(&both)))]);
        assert!(overview.problems[0].starts_with("b does not report"));
        let etcd = overview.etcd.unwrap();
        assert_eq!((etcd.voters, etcd.healthy_voters, etcd.has_quorum), (2, 1, false));
    }

    #[test]
    fn a_silent_worker_that_knows_no_present_address_is_given_the_cure() {
        let warnings = |knows: [u8; 4]| {
            let moved = Seen { address: Some([192, 0, 2, 9].into()), ..control_plane(&["a"]) };
            let mut silent = Seen { is_alive: false, ..worker() };
            silent.status.as_mut().unwrap().upstreams.insert(knows.into());
            judge([("a", moved), ("w", silent)]).warnings.join("\n")
        };
        assert!(
            warnings([192, 0, 2, 1]).ends_with("`bootkube renumber --control-plane 192.0.2.9`")
        );
        assert!(!warnings([192, 0, 2, 9]).contains("renumber"));
    }

    #[test]
    fn a_member_needs_a_host_and_no_label_or_word_of_a_worker_makes_one() {
        let liar = Seen { role: Some(Role::Worker), ..control_plane(&["a", "forged"]) };
        let overview = judge([("a", control_plane(&["a", "w"])), ("w", liar)]);
        assert_eq!((overview.hosts.len(), overview.workers.len()), (1, 1));
        assert_eq!(overview.problems.len(), 1);
        assert!(overview.problems[0].starts_with("etcd's member w has no host"));
        assert!(overview.warnings[0].contains("remove the label"));
    }

    #[test]
    fn a_record_that_outlived_its_host_is_ignored_and_a_node_without_one_is_named() {
        let plain = Seen { role: None, status: None, ..worker() };
        let gone = Seen { has_node: false, is_alive: false, ..control_plane(&[]) };
        let overview = judge([("a", control_plane(&[])), ("b", gone), ("w", plain)]);
        assert!(overview.healthy && overview.etcd.is_none());
        assert_eq!(
            (overview.hosts.len(), overview.workers.len(), overview.warnings.len()),
            (1, 1, 1)
        );
    }
}
