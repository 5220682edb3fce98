//! Merges `render`'s config file with its flags. Flags win.

use std::path::{self, Path, PathBuf};

use anyhow::{Context, Result};
use clap::ArgMatches;
use clap::parser::ValueSource;

use crate::cluster::Settings;
use crate::error::Hint;
use crate::format::{self, FORMAT};
use crate::{files, yaml};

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
    format::check("it", document["format"].as_u64())?;
    let mut settings = Settings { format: FORMAT, ..yaml::parse(bytes)? };
    resolve_paths(&mut settings, files::folder_of(path))?;
    if document.get("asset-dir").is_some() {
        settings.asset_dir = files::folder_of(path).join(settings.asset_dir);
    }
    Ok(settings)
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
