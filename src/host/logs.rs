//! What containers on this host last said, from the files that the runtime writes.

use std::fs::{self, File};
use std::io::{Read, Seek, SeekFrom};
use std::path::{Path, PathBuf};

use crate::k8s::log::telling_lines;
use crate::util::layout::host::POD_LOGS;

pub struct LastWords {
    /// How often the container was started again.
    pub restarts: u32,
    pub lines: Vec<String>,
}

/// Of the newest pod on this host whose name starts with `pod`, the last run that said anything.
pub fn last_words(pod: &str, container: &str) -> Option<LastWords> {
    let is_pod =
        |path: &PathBuf| name(path).split('_').nth(1).is_some_and(|name| name.starts_with(pod));
    let folders = entries(Path::new(POD_LOGS)).filter(is_pod).map(|path| path.join(container));
    let folder =
        folders.filter_map(|path| Some((path.metadata().ok()?.modified().ok()?, path))).max()?.1;
    let mut runs: Vec<(u32, PathBuf)> = entries(&folder)
        .filter_map(|path| Some((name(&path).strip_suffix(".log")?.parse().ok()?, path)))
        .collect();
    runs.sort();
    let lines = runs
        .iter()
        .rev()
        .map(|(_, path)| read_tail(path).unwrap_or_default())
        .find(|lines| !lines.is_empty());
    Some(LastWords { restarts: runs.last()?.0, lines: lines.unwrap_or_default() })
}

fn read_tail(path: &Path) -> Option<Vec<String>> {
    let (mut file, mut bytes) = (File::open(path).ok()?, Vec::new());
    file.seek(SeekFrom::Start(file.metadata().ok()?.len().saturating_sub(128 << 10))).ok()?;
    file.read_to_end(&mut bytes).ok()?;
    Some(messages(&String::from_utf8_lossy(&bytes)))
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
