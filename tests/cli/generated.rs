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
        This page is each command's `--help`. `UPDATE=1 cargo test --test cli generated` rewrites it.\n\n\
        Data goes to standard output and progress to standard error. The exit status is 0 for\n\
        success, 1 for a failure and 2 for a wrong call.\n";
    keep_current("docs/commands.md", Some(&(preface.to_owned() + &reference("bootkube"))));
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

/// The section of a command, and those of the commands that its help lists.
fn reference(command: &str) -> String {
    let sandbox = Sandbox::new();
    // Help shows the values of variables, and wraps at $COLUMNS.
    let help =
        Run::of(sandbox.command().env_clear().args(command.split(' ').skip(1)).arg("--help"));
    let help = help.ok().stdout;
    let listed = help.lines().skip_while(|&line| line != "Commands:").skip(1);
    let names = listed
        .take_while(|line| !line.is_empty())
        .filter_map(|line| line.strip_prefix("  ")?.split(' ').next())
        .filter(|name| !["", "help"].contains(name));
    let below: String = names.map(|name| reference(&format!("{command} {name}"))).collect();
    let text: String = help.lines().map(|line| line.trim_end().to_owned() + "\n").collect();
    format!("\n## {command}\n\n```text\n{text}```\n{below}")
}
