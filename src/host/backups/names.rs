//! The names of scheduled backups, which identify the cluster and sort by age.

use std::time::SystemTime;

use anyhow::Result;

use crate::util::error::refuse;
use crate::util::text;

const PLAIN: &str = ".tar.gz";
const ENCRYPTED: &str = ".tar.gz.age";

/// A name such as `bootkube-3f9a01c2d4e5-20270131T120000Z.tar.gz`.
pub fn new(cluster: &str, at: SystemTime, is_encrypted: bool) -> String {
    let date = text::date(at).replace(['-', ':'], "");
    format!("bootkube-{cluster:.12}-{date}{}", if is_encrypted { ENCRYPTED } else { PLAIN })
}

/// The oldest backups of `new`'s cluster, to delete so that `keep` remain, counting `new`.
pub fn surplus<'a>(present: &'a [String], new: &str, keep: u16) -> Vec<&'a String> {
    let is_earlier = |name: &&String| *name != new && cluster_of(name) == cluster_of(new);
    let mut earlier: Vec<_> = present.iter().filter(is_earlier).collect();
    earlier.sort();
    earlier.truncate((earlier.len() + 1).saturating_sub(keep.into()));
    earlier
}

pub fn newest(present: &[String]) -> Result<Option<&String>> {
    let backups = || present.iter().filter(|name| cluster_of(name).is_some());
    let newest = backups().max();
    if let Some(other) = newest
        && let Some(one) = backups().filter(|name| cluster_of(name) != cluster_of(other)).max()
    {
        refuse!("it holds backups of several clusters"; "name one file, such as {one} or {other}");
    }
    Ok(newest)
}

/// When the backup of that name was begun, if it is one of `cluster`.
pub fn date_of(name: &str, cluster: &str) -> Option<SystemTime> {
    let (_, date) = parts(name).filter(|(whose, _)| *whose == format!("{cluster:.12}"))?;
    let [year, month, day_and_hour, minute, second] =
        [0..4, 4..6, 6..11, 11..13, 13..16].map(|part| &date[part]);
    humantime::parse_rfc3339(&format!("{year}-{month}-{day_and_hour}:{minute}:{second}")).ok()
}

fn cluster_of(name: &str) -> Option<&str> {
    parts(name).map(|(cluster, _)| cluster)
}

/// A name's cluster and date. `None` unless [`new`] could have made the name, so a renamed backup is safe.
fn parts(name: &str) -> Option<(&str, &str)> {
    let stem = name.strip_suffix(ENCRYPTED).or(name.strip_suffix(PLAIN))?;
    let (cluster, date) = stem.strip_prefix("bootkube-")?.split_once('-')?;
    let is_date = date.replace(|c: char| c.is_ascii_digit(), "0") == "00000000T000000Z";
    is_date.then_some((cluster, date))
}

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use super::*;

    fn name(cluster: &str, second: u64) -> String {
        new(cluster, SystemTime::UNIX_EPOCH + Duration::from_secs(second), second.is_multiple_of(2))
    }

    #[test]
    fn only_this_clusters_oldest_go_and_never_the_new_one() {
        assert_eq!(
            name("0123456789abcdef", 2),
            "bootkube-0123456789ab-19700101T000002Z.tar.gz.age"
        );
        let mut present = [7, 5, 8, 6].map(|second| name("aa", second)).to_vec();
        present.extend([name("aab", 1), name("aa", 1) + ".keep", "notes.tar.gz".into()]);
        present.push(name("aa", 1).replace("Z.", "Z-before-upgrade."));
        // The second name comes from a host whose clock is behind.
        for new in [name("aa", 9), name("aa", 2)] {
            assert_eq!(surplus(&present, &new, 3), [&name("aa", 5), &name("aa", 6)]);
            assert!(surplus(&present, &new, 5).is_empty());
        }
        assert_eq!(surplus(&present, &name("aa", 8), 1).len(), 3);
    }

    #[test]
    fn a_name_gives_its_date_to_its_own_cluster_alone() {
        let cluster = "0123456789abcdef";
        let at = SystemTime::UNIX_EPOCH + Duration::from_secs(1_801_234_567);
        assert_eq!(date_of(&new(cluster, at, true), cluster), Some(at));
        assert_eq!(date_of(&new("other", at, true), cluster), None);
        assert_eq!(date_of(&(new(cluster, at, true) + ".keep"), cluster), None);
    }

    #[test]
    fn a_folder_stands_for_its_newest_backup_if_all_are_of_one_cluster() {
        let present = [name("aa", 9), name("aa", 10), "z".into(), name("bb", 1)];
        assert_eq!(newest(&present[..3]).unwrap(), Some(&present[1]));
        assert_eq!(newest(&present[2..3]).unwrap(), None);
        assert!(newest(&present).is_err());
    }
}
