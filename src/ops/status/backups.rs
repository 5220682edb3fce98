//! Which backups the cluster has. A backup on a host's disk counts only while that host reports it.

use std::time::SystemTime;

use serde::Serialize;

use crate::cluster::backups::{Failure, Folder, Log, Taken};
use crate::util::span::Span;

/// The name of a live control-plane host, and its backup folder if it has reported one.
pub type HostFolder = (String, Option<Folder>);

#[derive(Serialize)]
pub struct Backups {
    pub every: Span,
    pub last: Option<Taken>,
    pub failure: Option<Failure>,
    /// The newest backup on each host. Empty if backups go to a bucket.
    pub on_hosts: Vec<Taken>,
    #[serde(skip)]
    pub problems: Vec<String>,
    #[serde(skip)]
    pub warning: Option<String>,
}

impl Backups {
    pub fn judge(every: Span, log: Log, hosts: Vec<HostFolder>, now: SystemTime) -> Self {
        let reports = |node: &str| hosts.iter().any(|(name, _)| name == node);
        let logged = log.last.clone().filter(|last| last.is_in_bucket() || reports(&last.node));
        let folders: Vec<_> = hosts.into_iter().filter_map(|(_, folder)| folder).collect();
        let on_hosts: Vec<_> = folders.iter().filter_map(|folder| folder.newest.clone()).collect();
        let (last, failure, problems) = if folders.is_empty() {
            (logged, log.failure.clone(), Vec::from_iter(log.problem(every.0, now)))
        } else {
            let failures = folders.iter().filter_map(|folder| folder.failure.clone());
            (
                on_hosts.iter().max_by_key(|taken| taken.at).cloned(),
                failures.max_by_key(|failure| failure.count),
                folders.iter().filter_map(|folder| folder.problem(every.0, now)).collect(),
            )
        };
        let warning =
            log.last.filter(|_| last.is_none()).map(|Taken { node, location, .. }| {
                format!("no host that reports has a backup; the last was {location} on {node}")
            });
        Self { every, last, failure, on_hosts, problems, warning }
    }
}

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use super::*;

    const HOUR: Duration = Duration::from_secs(3600);

    fn taken(node: &str, location: &str, age: Duration) -> Option<Taken> {
        Some(Taken { at: SystemTime::now() - age, node: node.into(), location: location.into() })
    }

    fn judge(logged: Option<Taken>, hosts: Vec<HostFolder>) -> Backups {
        let log = Log { last: logged, ..Log::default() };
        Backups::judge(Span(HOUR), log, hosts, SystemTime::now())
    }

    fn holding(node: &str, newest: Option<Taken>) -> HostFolder {
        (node.into(), Some(Folder { newest, failure: None }))
    }

    #[test]
    fn a_backup_counts_only_in_a_bucket_or_on_a_host_that_reports() {
        let lost = || taken("lost", "/a", Duration::ZERO);
        let kept = judge(lost(), vec![holding("b", taken("b", "/b", HOUR)), holding("c", None)]);
        assert_eq!((kept.last.unwrap().location.as_str(), kept.on_hosts.len()), ("/b", 1));
        assert!(kept.problems.is_empty() && kept.warning.is_none());

        for left in [holding("b", None), ("b".into(), None)] {
            let none = judge(lost(), vec![left]);
            assert!(none.last.is_none() && none.warning.unwrap().ends_with("/a on lost"));
        }
        assert!(judge(lost(), vec![holding("lost", None)]).last.is_none(), "its file is deleted");
        assert!(judge(lost(), vec![("lost".into(), None)]).last.is_some());
        assert!(judge(taken("lost", "s3://b/a", HOUR), vec![("b".into(), None)]).last.is_some());
        assert!(judge(None, vec![holding("b", None)]).warning.is_none());
    }

    #[test]
    fn one_hosts_backups_hide_no_trouble_of_another() {
        let fresh = || taken("a", "/a", Duration::ZERO);
        let failure =
            Failure { at: SystemTime::now(), node: "c".into(), cause: "full".into(), count: 2 };
        let hosts = vec![
            holding("a", fresh()),
            holding("b", taken("b", "/b", 3 * HOUR)),
            ("c".into(), Some(Folder { newest: None, failure: Some(failure) })),
        ];
        assert_eq!(
            judge(fresh(), hosts).problems,
            [
                "No backup was taken on b for 3h, and one is due every 1h.",
                "Backups are failing, 2 times so far. On c: full"
            ]
        );
    }
}
