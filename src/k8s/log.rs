//! What is worth quoting of a Kubernetes program's log.

const LINES: usize = 3;
const LINE_LENGTH: usize = 400;
const FATAL: [&str; 5] = [
    "Error: ",
    "panic: ",
    r#"{"level":"fatal""#,
    "flag provided but not defined",
    "invalid value ",
];

/// The last few lines that are not blank, each cut to a readable length.
pub fn telling_lines(mut lines: Vec<&str>) -> Vec<String> {
    // A Go program's usage text or stack trace would bury the line that matters.
    let is_fatal = |line: &&str| FATAL.iter().any(|start| line.starts_with(start));
    if let Some(at) = lines.iter().rposition(is_fatal) {
        lines = vec![lines[at]];
    }
    lines.retain(|line| !line.trim().is_empty());
    let last = lines.split_off(lines.len().saturating_sub(LINES));
    let shorten = |line| {
        without_header(line).trim().chars().filter(|c| !c.is_control()).take(LINE_LENGTH).collect()
    };
    last.into_iter().map(shorten).collect()
}

/// Drops klog's `E0102 15:04:05.000000 1 run.go:72] `, whose time would make each crash look new.
fn without_header(line: &str) -> &str {
    let is_header = |head: &str| head.starts_with(['I', 'W', 'E', 'F']) && head.contains(".go:");
    line.split_once("] ").filter(|(head, _)| is_header(head)).map_or(line, |(_, message)| message)
}
