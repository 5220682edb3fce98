//! The git commit that assets were rendered from, and which commits it builds on.

use std::collections::BTreeSet;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};

use anyhow::{Context, Result, ensure};
use serde::{Deserialize, Serialize};

use super::charts;
use crate::config::Settings;
use crate::util::error::describe;
use crate::util::files::{self, PRIVATE, Tree};
use crate::util::layout::asset;
use crate::util::say;
use crate::util::text::sha256;

const MAX_ANCESTORS: usize = 10_000;
const ABBREVIATION: usize = 12;

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Checkout {
    pub commit: String,
    /// No file of the working tree has changed.
    pub is_clean: bool,
    /// The assets hold nothing that the commit lacks.
    pub is_exact: bool,
    pub is_shallow: bool,
    /// Abbreviated. They are listed so that `apply` needs only the assets, and no clone.
    pub ancestors: BTreeSet<String>,
    /// A checksum of the assets as they were rendered.
    pub rendered: String,
}

impl Checkout {
    /// `None` unless git tracks the file `config`.
    pub fn of_config(config: &Path, settings: &Settings) -> Option<Self> {
        let config = config.canonicalize().ok()?;
        in_repository(files::folder_of(&config), |git| {
            if git.run(&["ls-files", "--", &config.to_string_lossy()])?.is_empty() {
                return Ok(None);
            }
            let mut changed = git.changed()?;
            changed.retain(|path| !files::overlap(path, &settings.asset_dir));
            let inputs = inputs(&config, settings.clone());
            let is_input = |path: &PathBuf| inputs.iter().any(|input| files::overlap(path, input));
            let listed = git.run(&["rev-list", &format!("--max-count={MAX_ANCESTORS}"), "HEAD"])?;
            Ok(Some(Self {
                commit: git.head()?,
                is_clean: changed.is_empty(),
                is_exact: !changed.iter().any(is_input),
                is_shallow: git.run(&["rev-parse", "--is-shallow-repository"])? == "true",
                ancestors: listed.lines().map(|commit| abbreviated(commit).into()).collect(),
                rendered: String::new(),
            }))
        })
    }

    /// The commit of the current folder, for a command that has no config.
    pub fn here() -> Option<Self> {
        in_repository(&std::env::current_dir().ok()?, |git| {
            let is_clean = git.changed()?.is_empty();
            Ok(git.head().ok().map(|commit| Self { commit, is_clean, ..Self::default() }))
        })
    }

    /// What [`Self::save`] left in an asset directory, whose files are now `tree`.
    pub fn load(dir: &Path, tree: &Tree) -> Option<Self> {
        let saved = files::read(dir.join(asset::CHECKOUT)).ok()?;
        serde_json::from_slice::<Self>(&saved).ok().map(|saved| saved.with_assets(tree))
    }

    /// With no checkout, removes that of an earlier render.
    pub fn save(checkout: Option<&Self>, dir: &Path) -> Result<()> {
        let path = dir.join(asset::CHECKOUT);
        match checkout {
            Some(checkout) => files::write(path, serde_json::to_vec(checkout)?, PRIVATE).map(drop),
            None => files::remove(path),
        }
    }

    pub fn rendered_to(self, tree: &Tree) -> Self {
        Self { rendered: checksum(tree), ..self }
    }

    /// Assets that were edited or added to by hand are no longer those of the commit.
    pub fn with_assets(self, tree: &Tree) -> Self {
        let is_as_rendered = self.rendered == checksum(tree);
        let (is_clean, is_exact) =
            (self.is_clean && is_as_rendered, self.is_exact && is_as_rendered);
        Self { is_clean, is_exact, ..self }
    }

    /// Whether `commit` is this one, or an ancestor.
    pub fn builds_on(&self, commit: &str) -> bool {
        self.ancestors.contains(abbreviated(commit))
    }
}

/// A repository at its top folder.
struct Git<'a>(&'a Path);

impl Git<'_> {
    fn head(&self) -> Result<String> {
        self.run(&["rev-parse", "--verify", "HEAD"])
    }

    /// The files and folders that are changed, or new and not ignored.
    fn changed(&self) -> Result<Vec<PathBuf>> {
        let flags = ["status", "--porcelain", "-z", "--no-renames", "--untracked-files=normal"];
        let status = self.run(&flags)?;
        let paths = status.split('\0').filter_map(|line| line.get("XY ".len()..));
        Ok(paths.map(|path| self.0.join(path)).collect())
    }

    fn run(&self, arguments: &[&str]) -> Result<String> {
        let mut git = Command::new("git");
        git.args(["--no-optional-locks", "--literal-pathspecs", "-C"]).arg(self.0).args(arguments);
        let output = git.stdin(Stdio::null()).output().context("cannot run git")?;
        let said = String::from_utf8_lossy(&output.stderr);
        ensure!(output.status.success(), "{}", said.lines().next().unwrap_or("git has failed"));
        Ok(String::from_utf8_lossy(&output.stdout).trim_end().into())
    }
}

fn in_repository(
    folder: &Path,
    read: impl FnOnce(&Git) -> Result<Option<Checkout>>,
) -> Option<Checkout> {
    let top = folder.ancestors().find(|folder| folder.join(".git").exists())?;
    read(&Git(top)).unwrap_or_else(|error| {
        say::warning(format_args!(
            "the commit of {} is unknown: {}",
            top.display(),
            describe(&error)
        ));
        None
    })
}

/// What a render reads, except its keys.
fn inputs(config: &Path, mut settings: Settings) -> Vec<PathBuf> {
    settings.secrets_dir = None;
    let mut paths: Vec<_> = settings.input_paths().map(|path| path.clone()).collect();
    let local = settings.charts.iter().filter(|chart| chart.is_local());
    paths.extend(local.map(|chart| PathBuf::from(&chart.chart)).chain([config.into()]));
    paths
}

/// Keys are left out, as `rotate` changes them and no commit needs to.
fn checksum(tree: &Tree) -> String {
    let folders =
        [asset::MANIFESTS, asset::STATIC_MANIFESTS, asset::FILES, "kubelet", charts::FOLDER];
    let counts = |path: &str| match path.split_once('/') {
        Some((top, _)) => folders.contains(&top),
        None => asset::LISTS.contains(&path),
    };
    let counted = tree.iter().filter(|(path, _)| counts(path));
    sha256(counted.map(|(path, bytes)| format!("{} {path}\n", sha256(bytes))).collect::<String>())
}

fn abbreviated(commit: &str) -> &str {
    commit.get(..ABBREVIATION).unwrap_or(commit)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_checkout_is_exact_while_no_input_has_changed_and_knows_its_ancestors() {
        let dir = tempfile::tempdir().unwrap();
        let git = Git(dir.path());
        let write =
            |path: &str, text: &str| files::write(dir.path().join(path), text, PRIVATE).unwrap();
        let commit = || {
            git.run(&["add", "cluster.yaml", "my manifests"]).unwrap();
            let who = ["-c", "user.name=test", "-c", "user.email=test@example.test"];
            git.run(&[&who[..], &["commit", "--no-gpg-sign", "-m", "a"]].concat()).unwrap();
            git.head().unwrap()
        };
        let settings = Settings {
            asset_dir: dir.path().join("assets"),
            manifests: vec![dir.path().join("my manifests")],
            ..Settings::default()
        };
        let checkout = || Checkout::of_config(&dir.path().join("cluster.yaml"), &settings);
        let state = || checkout().map(|it| (it.is_clean, it.is_exact));

        git.run(&["init"]).unwrap();
        ["cluster.yaml", "my manifests/a.yaml", "assets/b"]
            .iter()
            .for_each(|path| _ = write(path, ""));
        assert_eq!(state(), None, "git does not track it");
        let first = commit();
        assert_eq!(state(), Some((true, true)));
        write("notes", "");
        assert_eq!(state(), Some((false, true)));
        write("my manifests/new.yaml", "");
        assert_eq!(state(), Some((false, false)));

        let (old, second) = (checkout().unwrap(), commit());
        let new = checkout().unwrap();
        assert!(new.builds_on(&first) && new.builds_on(&second) && !old.builds_on(&second));

        let tree = Tree::from([("manifests/a.yaml".into(), vec![1])]);
        assert!(new.clone().rendered_to(&tree).with_assets(&tree).is_exact);
        assert!(!new.rendered_to(&tree).with_assets(&Tree::new()).is_exact);
    }
}
