//! Runs the user's `helm`, version 3 or 4, out of sight of the user's cluster.

use std::fs;
use std::io::ErrorKind;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};

use anyhow::{Context, Result};
use serde_json::Value;
use tempfile::TempDir;

use crate::config::Chart;
use crate::util::error::{Hint, refuse};
use crate::util::files::{self, PRIVATE};
use crate::util::{text, yaml};

/// Helm, at work on one release.
pub struct Helm<'a> {
    chart: &'a Chart,
    scratch: TempDir,
}

impl<'a> Helm<'a> {
    pub fn new(chart: &'a Chart) -> Result<Self> {
        let scratch = tempfile::tempdir().hint("set TMPDIR to a folder that you may write to")?;
        Ok(Self { chart, scratch })
    }

    /// The chart as an archive. Helm packs a folder itself, as it alone knows `.helmignore`.
    pub fn fetch(&self) -> Result<PathBuf> {
        let (source, folder) = (Path::new(&self.chart.chart), self.scratch.path().join("chart"));
        fs::create_dir(&folder)?;
        let (mut command, hint) = if !self.chart.is_local() {
            (self.pull(), "check `chart`, `repo` and `version`; with no network, give a .tgz")
        } else if source.is_dir() {
            (self.command("package"), "correct the chart; `helm dependency build` gets subcharts")
        } else if source.is_file() {
            return Ok(source.to_owned());
        } else {
            refuse!(
                "there is no chart at {}", source.display();
                "give a folder or a .tgz relative to the config file, an oci:// reference, or a name with `repo` and `version`"
            );
        };
        run(command.arg("--destination").arg(&folder).arg("--").arg(source)).hint(hint)?;
        let archive = fs::read_dir(&folder)?.next().context("helm left no archive").hint(hint)?;
        Ok(archive?.path())
    }

    /// Chart.yaml as Helm understands it, where `appVersion: 1.10` is text.
    pub fn metadata(&self, archive: &Path) -> Result<Value> {
        let shown = run(self.command("show").args(["chart", "--"]).arg(archive));
        yaml::parse(shown.hint("give a chart's folder, or a .tgz from `helm package`")?.as_bytes())
    }

    pub fn template(&self, archive: &Path, values: &Value, flags: &[String]) -> Result<String> {
        let file = self.scratch.path().join("values.json");
        files::write(&file, values.to_string(), PRIVATE)?;
        let mut command = self.command("template");
        command.args(["--namespace", &self.chart.namespace]).args(flags).arg("--values").arg(file);
        run(command.args(["--", &self.chart.name]).arg(archive))
            .hint("correct the release's values, or the chart")
    }

    fn pull(&self) -> Command {
        let mut command = self.command("pull");
        command.args(self.chart.repo.iter().map(|repo| format!("--repo={repo}")));
        command.args(self.chart.version.iter().map(|version| format!("--version={version}")));
        command
    }

    fn command(&self, verb: &str) -> Command {
        let mut command = Command::new("helm");
        command.arg(verb).stdin(Stdio::null());
        command.env("KUBECONFIG", self.scratch.path().join("no-cluster"));
        // With HELM_DEBUG, an error prints the rendered Secrets.
        command.env_remove("HELM_KUBEAPISERVER").env_remove("HELM_DEBUG");
        command
    }
}

fn run(command: &mut Command) -> Result<String> {
    let output = match command.output() {
        Err(error) if error.kind() == ErrorKind::NotFound => {
            refuse!("charts are rendered by `helm`, which is not in PATH"; "install Helm 3 or 4 on this machine; hosts need none")
        }
        output => output.context("cannot run helm")?,
    };
    if !output.status.success() {
        let said = String::from_utf8_lossy(&output.stderr);
        // Its advice names flags that bootkube does not have.
        let lines = said.lines().filter(|it| !it.is_empty() && !it.starts_with("Use --debug"));
        anyhow::bail!("helm failed: {}", text::join(lines, "\n  ").trim_start_matches("Error: "));
    }
    Ok(text::decode(&output.stdout)?.into_owned())
}
