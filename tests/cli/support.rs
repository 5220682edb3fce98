//! Runs bootkube in a folder of its own.

use std::collections::BTreeMap;
use std::fs;
use std::path::{Path, PathBuf};

use assert_cmd::Command;
use serde_json::Value;

pub struct Sandbox(tempfile::TempDir);

pub struct Run {
    pub code: Option<i32>,
    pub stdout: String,
    pub stderr: String,
    /// The warning of an end of life, which depends on the day and so is not in `stderr`.
    pub end_of_life: String,
}

impl Sandbox {
    pub fn new() -> Self {
        Self(tempfile::tempdir().unwrap())
    }

    /// One whose `assets` are rendered with these flags.
    #[track_caller]
    pub fn rendered(flags: &str) -> Self {
        let sandbox = Self::new();
        sandbox.run(&format!("render {flags}")).ok();
        sandbox
    }

    pub fn path(&self, relative: &str) -> PathBuf {
        self.0.path().join(relative)
    }

    pub fn command(&self) -> Command {
        let mut command = Command::new(env!("CARGO_BIN_EXE_bootkube"));
        command.current_dir(self.0.path()).env("HOME", self.0.path()).env_remove("KUBECONFIG");
        command
    }

    /// The arguments are split at spaces.
    pub fn run(&self, arguments: &str) -> Run {
        Run::of(self.command().args(arguments.split_whitespace()))
    }

    pub fn write(&self, relative: &str, content: impl AsRef<[u8]>) {
        fs::create_dir_all(self.path(relative).parent().unwrap()).unwrap();
        fs::write(self.path(relative), content).unwrap();
    }

    #[track_caller]
    pub fn read(&self, relative: &str) -> String {
        fs::read_to_string(self.path(relative))
            .unwrap_or_else(|error| panic!("{relative}: {error}"))
    }

    /// Replaces text, which must be there, in a file.
    #[track_caller]
    pub fn edit(&self, relative: &str, from: &str, to: &str) {
        let text = self.read(relative);
        assert_has(&text, &[from]);
        self.write(relative, text.replace(from, to));
    }

    #[track_caller]
    pub fn documents(&self, relative: &str) -> Vec<Value> {
        documents(&self.read(relative))
    }

    pub fn files(&self, relative: &str) -> BTreeMap<String, String> {
        files(&self.path(relative))
    }

    /// The command line of the first container of a rendered DaemonSet or Pod.
    #[track_caller]
    pub fn command_line(&self, relative: &str) -> Vec<String> {
        command_line(&self.documents(relative)[0])
    }

    /// Runs `openssl` here, with the arguments split at spaces.
    pub fn openssl(&self, arguments: &str) -> Run {
        Run::of(
            Command::new("openssl").current_dir(self.path("")).args(arguments.split_whitespace()),
        )
    }
}

impl Run {
    pub fn of(command: &mut Command) -> Self {
        let output = command.output().unwrap();
        let text = |bytes| String::from_utf8_lossy(bytes).into_owned();
        let said = text(&output.stderr);
        let (end_of_life, stderr) =
            said.split_inclusive('\n').partition(|line| line.contains("no security fixes since"));
        Self { code: output.status.code(), stdout: text(&output.stdout), stderr, end_of_life }
    }

    #[track_caller]
    pub fn ok(self) -> Self {
        assert_eq!(self.code, Some(0), "{}", self.stderr);
        self
    }

    /// Asserts exit status 1, a hint, and that each of `words` is on stderr.
    #[track_caller]
    pub fn fails_with(self, words: &[&str]) -> Self {
        assert_eq!(self.code, Some(1), "{}{}", self.stdout, self.stderr);
        assert_has(&self.stderr, &["error: ", "hint: "]);
        assert_has(&self.stderr, words);
        self
    }
}

#[track_caller]
pub fn documents(yaml: &str) -> Vec<Value> {
    serde_saphyr::from_str_multiple(yaml).unwrap()
}

#[track_caller]
pub fn assert_has(text: &str, words: &[&str]) {
    for word in words {
        assert!(text.contains(word), "{word:?} is not in:\n{text}");
    }
}

/// The text of every file under `root`, hidden ones too, by relative path.
pub fn files(root: &Path) -> BTreeMap<String, String> {
    let entries = walkdir::WalkDir::new(root).into_iter().map(Result::unwrap);
    let read = |path: &Path| {
        let relative = path.strip_prefix(root).unwrap().display().to_string();
        (relative, fs::read_to_string(path).unwrap())
    };
    entries.filter(|entry| entry.file_type().is_file()).map(|entry| read(entry.path())).collect()
}

/// The `command` and `args` of the first container of a DaemonSet or Pod.
#[track_caller]
pub fn command_line(object: &Value) -> Vec<String> {
    let pod = object.pointer("/spec/template/spec").unwrap_or(&object["spec"]);
    let words = ["command", "args"].map(|list| pod["containers"][0][list].as_array());
    words.into_iter().flatten().flatten().map(|word| word.as_str().unwrap().to_owned()).collect()
}

#[track_caller]
pub fn assert_flags(command_line: &[String], flags: &[&str]) {
    for flag in flags {
        let name = |word: &str| word.split('=').next().map(str::to_owned);
        let found: Vec<_> = command_line.iter().filter(|word| name(word) == name(flag)).collect();
        assert_eq!(found, [flag], "in {command_line:#?}");
    }
}
