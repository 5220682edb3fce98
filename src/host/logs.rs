//! The last log lines of this host's containers, from the files that the runtime writes.

use std::fs::{self, File};
use std::io::{Read, Seek, SeekFrom};
use std::path::{Path, PathBuf};

use anyhow::Result;

use crate::k8s::log::telling_lines;
use crate::util::layout::host::POD_LOGS;

pub struct LastWords {
    pub restarts: u32,
    pub lines: Vec<String>,
    /// The log file that `lines` come from.
    pub file: Option<PathBuf>,
}

/// The end of the container's last non-empty log, in the newest pod whose name starts with `pod`.
pub fn last_words(pod: &str, container: &str) -> Option<LastWords> {
    let is_pod =
        |path: &PathBuf| name(path).split('_').nth(1).is_some_and(|name| name.starts_with(pod));
    let folders = entries(Path::new(POD_LOGS)).filter(is_pod).map(|path| path.join(container));
    let folder =
        folders.filter_map(|path| Some((path.metadata().ok()?.modified().ok()?, path))).max()?.1;
    let runs = runs(&folder);
    let read = |(_, path): &(u32, PathBuf)| {
        let lines = messages(&tail(path, usize::MAX).unwrap_or_default());
        (!lines.is_empty()).then(|| (lines, path.clone()))
    };
    let (lines, file) = runs.iter().rev().find_map(read).unzip();
    Some(LastWords { restarts: runs.last()?.0, lines: lines.unwrap_or_default(), file })
}

/// The logs of the last two runs of each container in a namespace, by `POD/CONTAINER/RUN.log`.
pub fn last_runs(namespace: &str) -> impl Iterator<Item = (String, PathBuf)> {
    let in_namespace = move |pod: &PathBuf| name(pod).split('_').next() == Some(namespace);
    let containers =
        entries(Path::new(POD_LOGS)).filter(in_namespace).flat_map(|pod| entries(&pod));
    let logs = containers.flat_map(|folder| runs(&folder).into_iter().rev().take(2));
    logs.filter_map(|(_, log)| Some((log.strip_prefix(POD_LOGS).ok()?.to_str()?.into(), log)))
}

/// The last `lines` whole lines of a file, up to half a megabyte.
pub fn tail(path: &Path, lines: usize) -> Result<String> {
    let mut file = File::open(path)?;
    let mut bytes = Vec::new();
    let start = file.seek(SeekFrom::Start(file.metadata()?.len().saturating_sub(512 << 10)))?;
    file.read_to_end(&mut bytes)?;
    let text = String::from_utf8_lossy(&bytes);
    let all: Vec<_> = text.split_inclusive('\n').skip((start > 0).into()).collect();
    Ok(all[all.len().saturating_sub(lines)..].concat())
}

/// A container's logs, each with the number of its run, the oldest first.
fn runs(folder: &Path) -> Vec<(u32, PathBuf)> {
    let numbered = |path: PathBuf| Some((name(&path).strip_suffix(".log")?.parse().ok()?, path));
    let mut runs: Vec<_> = entries(folder).filter_map(numbered).collect();
    runs.sort();
    runs
}

/// Each line is `TIME STREAM FLAGS MESSAGE`.
fn messages(log: &str) -> Vec<String> {
    telling_lines(log.lines().filter_map(|line| line.splitn(4, ' ').nth(3)).collect())
}

fn entries(folder: &Path) -> impl Iterator<Item = PathBuf> + use<> {
    fs::read_dir(folder).into_iter().flatten().flatten().map(|entry| entry.path())
}

fn name(path: &Path) -> &str {
    path.file_name().and_then(|name| name.to_str()).unwrap_or_default()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_error_is_found_above_a_usage_text() {
        let log = "t stderr F Error: unknown flag: --x\nt stdout F Usage:\nt stdout F   --v int\nt stdout F \n";
        assert_eq!(messages(log), ["Error: unknown flag: --x"]);
        let of_etcd = "t stderr F flag provided but not defined: -x\nt stderr F Usage:\n";
        assert_eq!(messages(of_etcd), ["flag provided but not defined: -x"]);
        assert_eq!(
            messages("t stderr F E0102 15:04:05.000000  1 run.go:72] failed [a] b"),
            ["failed [a] b"]
        );
        assert_eq!(
            messages("t stderr F a\nt stderr F b\nt stderr F c d\nt stderr F e\n"),
            ["b", "c d", "e"]
        );
    }
}
