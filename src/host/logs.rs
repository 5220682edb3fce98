//! What containers on this host last said, from the files that the runtime writes.

use std::fs::{self, File};
use std::io::{Read, Seek, SeekFrom};
use std::path::{Path, PathBuf};

use crate::layout::host::POD_LOGS;

const LINES: usize = 3;
const LINE_LENGTH: usize = 400;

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

/// The last few lines that are not blank, each cut to a readable length.
pub fn telling_lines(mut lines: Vec<&str>) -> Vec<String> {
    // A Go program's usage text or stack trace would bury the line that matters.
    let is_fatal = |line: &&str| {
        ["Error: ", "panic: ", r#"{"level":"fatal""#].iter().any(|start| line.starts_with(start))
    };
    if let Some(at) = lines.iter().rposition(is_fatal) {
        lines = vec![lines[at]];
    }
    lines.retain(|line| !line.trim().is_empty());
    let last = lines.split_off(lines.len().saturating_sub(LINES));
    last.iter()
        .map(|line| {
            without_header(line)
                .trim()
                .chars()
                .filter(|c| !c.is_control())
                .take(LINE_LENGTH)
                .collect()
        })
        .collect()
}

/// Drops klog's `E0102 15:04:05.000000 1 run.go:72] `, whose time would make each crash look new.
fn without_header(line: &str) -> &str {
    let is_header = |head: &str| head.starts_with(['I', 'W', 'E', 'F']) && head.contains(".go:");
    line.split_once("] ").filter(|(head, _)| is_header(head)).map_or(line, |(_, message)| message)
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
