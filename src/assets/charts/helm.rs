//! Runs the user's `helm`, version 3 or 4.

use std::fs;
use std::io::ErrorKind;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};
use std::time::Duration;

use anyhow::{Context, Result};
use serde_json::{Value, json};
use tempfile::TempDir;

use super::alter::Alterations;
use super::record::BY_US;
use super::{Release, ReleaseName};
use crate::config::ChartSetting;
use crate::k8s::Access;
use crate::k8s::manifest::Manifest;
use crate::k8s::redact::Redactor;
use crate::util::error::{Hint, refuse};
use crate::util::files::{self, PRIVATE};
use crate::util::span::Span;
use crate::util::wait::off_thread;
use crate::util::{text, yaml};

const DRY_RUN_TIMEOUT: Span = Span(Duration::from_secs(60));

/// Runs Helm for one release, with no access to the user's cluster.
pub struct Helm<'a> {
    chart: &'a ChartSetting,
    scratch: TempDir,
}

impl<'a> Helm<'a> {
    pub fn new(chart: &'a ChartSetting) -> Result<Self> {
        Ok(Self { chart, scratch: scratch()? })
    }

    /// Returns the chart as an archive. Helm packs a folder itself, as it alone knows `.helmignore`.
    pub fn fetch(&self) -> Result<PathBuf> {
        let source = Path::new(&self.chart.chart);
        let folder = self.scratch.path().join("chart");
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
        command.args(["--", &self.chart.name]).arg(archive);
        run_redacted(&mut command, &Redactor::default().with_values(values))
            .hint("correct the release's values, or the chart")
    }

    fn pull(&self) -> Command {
        let mut command = self.command("pull");
        command.args(self.chart.repo.iter().map(|repo| format!("--repo={repo}")));
        command.args(self.chart.version.iter().map(|version| format!("--version={version}")));
        command
    }

    fn command(&self, verb: &str) -> Command {
        let mut command = helm(verb);
        command.env("KUBECONFIG", self.scratch.path().join("no-cluster"));
        command
    }
}

/// Runs Helm against a cluster.
pub struct HelmClient<'a>(pub &'a Access);

impl HelmClient<'_> {
    /// Fails if there is no `helm`.
    pub fn is_version_3() -> Result<bool> {
        Ok(run(helm("version").arg("--short"))?.starts_with("v3."))
    }

    pub async fn upgrade(
        &self,
        release: &Release,
        alterations: &Alterations,
        hooks: bool,
        timeout: Span,
    ) -> Result<()> {
        let scratch = scratch()?;
        let put = |name: &str, bytes: &[u8]| put(&scratch, name, bytes);
        let mut command = self.command("upgrade", release.namespace(), timeout);
        command.args((!hooks).then_some("--no-hooks"));
        if !alterations.is_empty() {
            let program = std::env::current_exe()?;
            let file = put("alterations.json", &serde_json::to_vec(alterations)?)?;
            if Self::is_version_3()? {
                command.arg("--post-renderer").arg(program);
                command
                    .args(["--post-renderer-args", "post-render", "--post-renderer-args"])
                    .arg(file);
            } else {
                let call = json!({"command": program, "args": ["post-render", file]});
                let plugin = json!({
                    "apiVersion": "v1", "type": "postrenderer/v1", "name": "bootkube", "version": "1.0.0",
                    "runtime": "subprocess", "runtimeConfig": {"platformCommand": [call]},
                });
                put("plugins/bootkube/plugin.yaml", plugin.to_string().as_bytes())?;
                command
                    .arg("--post-renderer=bootkube")
                    .env("HELM_PLUGINS", scratch.path().join("plugins"));
            }
        }
        upgrade(release, command, &scratch).await.map(drop)
    }

    /// What the chart renders in an upgrade of this cluster, without its hooks. It changes nothing.
    pub async fn try_upgrade(&self, release: &Release) -> Result<String> {
        let mut command = self.command("upgrade", release.namespace(), DRY_RUN_TIMEOUT);
        command.args(["--dry-run=server", "--no-hooks", "--output=json"]);
        let output = upgrade(release, command, &scratch()?).await?;
        let record: Value = serde_json::from_str(&output).ok().context("helm printed no JSON")?;
        Ok(record["manifest"].as_str().unwrap_or_default().into())
    }

    pub async fn roll_back(&self, release: &Release, revision: u64, timeout: Span) -> Result<()> {
        let mut command = self.command("rollback", release.namespace(), timeout);
        command.args(["--", &release.name, &revision.to_string()]);
        run_on(release, command).await.map(drop)
    }

    pub async fn uninstall(
        &self,
        release: &ReleaseName,
        objects: &[Manifest],
        timeout: Span,
    ) -> Result<()> {
        let mut command = self.command("uninstall", &release.namespace, timeout);
        command.args(["--", &release.name]);
        let redactor = Redactor::of(objects);
        off_thread(move || run_redacted(&mut command, &redactor).map(drop)).await
    }

    fn command(&self, verb: &str, namespace: &str, timeout: Span) -> Command {
        let mut command = helm(verb);
        command.args(["--namespace", namespace]).arg(format!("--timeout={}s", timeout.0.as_secs()));
        command.args(
            self.0.file().iter().flat_map(|file| ["--kubeconfig".as_ref(), file.as_os_str()]),
        );
        command.args(self.0.context.iter().map(|name| format!("--kube-context={name}")));
        command.args(self.0.server.iter().map(|url| format!("--kube-apiserver={url}")));
        command
    }
}

/// Gives `helm upgrade` the release's values and chart, and runs it.
async fn upgrade(release: &Release, mut command: Command, scratch: &TempDir) -> Result<String> {
    command.arg("--reset-values").arg(format!("--description=Upgraded {BY_US}"));
    let values = release.origin.values.to_string();
    command.arg("--values").arg(put(scratch, "values.json", values.as_bytes())?);
    command.args(["--", &release.name]).arg(put(scratch, "chart.tgz", release.archive()?)?);
    run_on(release, command).await
}

fn put(scratch: &TempDir, name: &str, bytes: &[u8]) -> Result<PathBuf> {
    let path = scratch.path().join(name);
    files::write(&path, bytes, PRIVATE).map(|_| path)
}

fn scratch() -> Result<TempDir> {
    tempfile::tempdir().hint("set TMPDIR to a folder that you may write to")
}

fn helm(verb: &str) -> Command {
    let mut command = Command::new("helm");
    command.arg(verb).stdin(Stdio::null());
    command.env_remove("HELM_KUBEAPISERVER").env_remove("HELM_KUBECONTEXT");
    // With HELM_DEBUG, an error prints the rendered Secrets.
    command.env_remove("HELM_DEBUG");
    command
}

async fn run_on(release: &Release, mut command: Command) -> Result<String> {
    let redactor = Redactor::of(release.manifests()).with_values(&release.origin.values);
    off_thread(move || run_redacted(&mut command, &redactor)).await
}

fn run(command: &mut Command) -> Result<String> {
    run_redacted(command, &Redactor::default())
}

fn run_redacted(command: &mut Command, redactor: &Redactor) -> Result<String> {
    let output = match command.output() {
        Err(error) if error.kind() == ErrorKind::NotFound => {
            refuse!("charts are rendered and upgraded by `helm`, which is not in PATH"; "install Helm 3 or 4 on this machine; hosts need none")
        }
        output => output.context("cannot run helm")?,
    };
    if !output.status.success() {
        let said = String::from_utf8_lossy(&output.stderr);
        // Skip Helm's warnings: they quote the API and its webhooks in a form that may escape redaction.
        let error = said.find("\nError: ").filter(|_| !said.starts_with("Error: ")).unwrap_or(0);
        let said = redactor.hide(&said[error..]);
        // Helm's advice names flags that bootkube does not have.
        let lines =
            said.lines().filter(|line| !line.is_empty() && !line.starts_with("Use --debug"));
        anyhow::bail!("helm failed: {}", text::join(lines, "\n  ").trim_start_matches("Error: "));
    }
    Ok(text::decode(&output.stdout)?.into_owned())
}
