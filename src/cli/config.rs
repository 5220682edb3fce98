//! Merges `render`'s config file with its flags. Flags win.

use std::path::{self, Path, PathBuf};

use anyhow::{Context, Result};
use clap::ArgMatches;
use clap::parser::ValueSource;
use serde_json::Value;

use crate::cluster::Settings;
use crate::error::{Hint, refuse};
use crate::{FORMAT, files, text, yaml};

#[derive(clap::Args)]
pub struct RenderArgs {
    /// A YAML file whose keys are these flags' names, plus `patches` and `charts`; flags win
    #[arg(long, value_name = "FILE")]
    config: Option<PathBuf>,

    #[command(flatten)]
    flags: Settings,
}

impl RenderArgs {
    /// Its input paths are absolute, so that the saved settings work from any folder.
    pub fn settings(self, matches: &ArgMatches) -> Result<Settings> {
        let mut flags = self.flags;
        resolve_paths(&mut flags, Path::new("."))?;
        let Some(path) = self.config else { return Ok(flags) };

        let bytes = files::read(&path).hint("give --config a YAML file that you may read")?;
        let mut merged =
            serde_json::to_value(read(&bytes, &path).with_context(|| path.display().to_string())?)?;
        let flags = serde_json::to_value(flags)?;
        let given = matches
            .ids()
            .filter(|id| matches.value_source(id.as_str()) == Some(ValueSource::CommandLine));
        for key in given.map(|id| id.as_str().replace('_', "-")) {
            if let Some(value) = flags.get(&key) {
                merged[key] = value.clone();
            }
        }
        Ok(serde_json::from_value(merged)?)
    }
}

fn read(bytes: &[u8], path: &Path) -> Result<Settings> {
    let Some(document) = yaml::documents(bytes)?.into_iter().next() else {
        return Ok(Settings::default());
    };
    if let Some(format) = document["format"].as_u64().filter(|&format| format > FORMAT.into()) {
        refuse!("it has format {format}, and this bootkube reads format {FORMAT}"; "use a newer bootkube");
    }
    let mut settings = Settings {
        format: FORMAT,
        ..yaml::parse(without_empty_lists(bytes, &document)?.as_bytes())?
    };
    resolve_paths(&mut settings, files::folder_of(path))?;
    if document.get("asset-dir").is_some() {
        settings.asset_dir = files::folder_of(path).join(settings.asset_dir);
    }
    Ok(settings)
}

/// A list whose items are all commented out is null. Its key becomes `[]`, and no line moves.
fn without_empty_lists(bytes: &[u8], document: &Value) -> Result<String> {
    let is_empty_list = |key: &&str| {
        ["charts", "patches"].contains(key) && document.get(key).is_some_and(Value::is_null)
    };
    let fill = |line: &str| match line.split(':').next().filter(is_empty_list) {
        Some(key) => format!("{key}: []\n"),
        None => line.to_owned(),
    };
    Ok(text::decode(bytes)?.split_inclusive('\n').map(fill).collect())
}

fn resolve_paths(settings: &mut Settings, base: &Path) -> Result<()> {
    for path in settings.input_paths() {
        *path = path::absolute(base.join(&path))?;
    }
    for chart in settings.charts.iter_mut().filter(|chart| chart.is_local()) {
        chart.chart = path::absolute(base.join(&chart.chart))?.to_string_lossy().into_owned();
    }
    Ok(())
}
