//! Keeps the generated files of the repository current. With `UPDATE=1` it rewrites them.

use std::collections::{BTreeMap, BTreeSet};
use std::fs;
use std::path::Path;

use crate::support::{Run, Sandbox, files};

const REDACTED: &str = "REDACTED";
/// The YAML keys whose values differ from render to render.
const RANDOM: [&str; 7] = [
    "certificate-authority-data: ",
    "client-certificate-data: ",
    "client-key-data: ",
    "token: ",
    "token-id: ",
    "token-secret: ",
    "secret: ",
];

#[test]
fn the_example_assets_are_current() {
    let example = redacted_render();
    assert!(example == redacted_render(), "a secret escapes redaction: add its key to RANDOM");
    let folder = Path::new(env!("CARGO_MANIFEST_DIR")).join("assets-example");
    let present = if folder.exists() { files(&folder) } else { BTreeMap::new() };
    let paths: BTreeSet<_> = example.keys().chain(present.keys()).collect();
    for path in paths {
        keep_current(&format!("assets-example/{path}"), example.get(path));
    }
}

#[test]
fn the_command_reference_is_current() {
    let preface = "# Commands\n\n\
        This page is made from `--help`, by `UPDATE=1 cargo test --test cli generated`. A flag that several\n\
        commands share is explained where it first appears.\n\n\
        Data goes to standard output and progress to standard error. The exit status is 0 for\n\
        success, 1 for a failure and 2 for a wrong call.\n";
    let page = preface.to_owned() + &reference("bootkube", &mut BTreeSet::new());
    keep_current("docs/commands.md", Some(&page));
}

/// `None` is a file that should not be there.
#[track_caller]
fn keep_current(relative: &str, wanted: Option<&String>) {
    let path = Path::new(env!("CARGO_MANIFEST_DIR")).join(relative);
    if fs::read_to_string(&path).ok().as_ref() == wanted {
        return;
    }
    assert!(
        std::env::var("UPDATE").is_ok_and(|value| value == "1"),
        "{relative} is out of date: run `UPDATE=1 cargo test --test cli generated`"
    );
    fs::create_dir_all(path.parent().unwrap()).unwrap();
    wanted.map_or_else(|| fs::remove_file(&path), |text| fs::write(&path, text)).unwrap();
}

fn redacted_render() -> BTreeMap<String, String> {
    let mut files = Sandbox::rendered("").files("assets");
    // It holds checksums of the secrets.
    files.remove(".rendered");
    files.entry("tls/cluster.id".into()).and_modify(|id| *id = REDACTED.into());
    files.into_iter().map(|(path, text)| (path, redact(&text))).collect()
}

fn redact(text: &str) -> String {
    let lines: Vec<_> = text.lines().collect();
    if let [begin, .., end] = lines[..]
        && begin.starts_with("-----BEGIN")
    {
        return format!("{begin}\n{REDACTED}\n{end}\n");
    }
    let redact_line = |line: &str| {
        let mut starts = RANDOM.iter().chain(&["name: bootstrap-token-"]);
        match starts.find(|&start| line.trim_start().starts_with(start)) {
            Some(start) => format!("{}{start}{REDACTED}\n", line.split(start).next().unwrap()),
            None => format!("{line}\n"),
        }
    };
    lines.into_iter().map(redact_line).collect()
}

/// The section of a command, or those of the commands that its help lists.
fn reference(command: &str, explained: &mut BTreeSet<String>) -> String {
    let sandbox = Sandbox::new();
    let arguments = command.split(' ').skip(1).chain(["-h"]);
    let help = Run::of(sandbox.command().env_clear().args(arguments)).ok().stdout;
    let (about, rest) = help.split_once("\n\nUsage: ").unwrap();
    let (usage, lists) = rest.split_once("\n\n").unwrap();
    if let Some(commands) = lists.strip_prefix("Commands:\n") {
        let listed = commands.lines().take_while(|line| !line.is_empty());
        let names = listed.filter_map(|line| line.strip_prefix("  ")?.split(' ').next());
        let names = names.filter(|name| !["", "help"].contains(name));
        return names.map(|name| reference(&format!("{command} {name}"), explained)).collect();
    }
    let (own, shared): (Vec<_>, Vec<_>) =
        flags(lists).into_iter().partition(|flag| explained.insert(format!("{flag:?}")));
    let mut section = format!(
        "\n## {}\n\n{}.\n",
        usage.replace(" [OPTIONS]", "").replace(['<', '>'], ""),
        unwrapped(about)
    );
    if !own.is_empty() {
        section += "\n";
        section.extend(own.iter().map(|(flag, text)| format!("- `{flag}`: {text}\n")));
    }
    if !shared.is_empty() {
        let names: Vec<_> =
            shared.iter().map(|(flag, _)| flag.split(" <").next().unwrap()).collect();
        section += &format!("\nAs above: `{}`.\n", names.join("`, `"));
    }
    section
}

/// Each flag or argument in a command's help, with its text.
fn flags(lists: &str) -> Vec<(String, String)> {
    let entry =
        regex::Regex::new(r"(?m)^ {2,6}([-<\[].*?)(?: {2,}|\n {10})(.*(?:\n {10,}.*)*)").unwrap();
    let all = entry.captures_iter(lists).map(|found| (found[1].to_owned(), unwrapped(&found[2])));
    all.filter(|(flag, _)| flag != "-h, --help").collect()
}

fn unwrapped(text: &str) -> String {
    text.split_whitespace().collect::<Vec<_>>().join(" ")
}
