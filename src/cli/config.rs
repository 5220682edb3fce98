//! Merges `render`'s config file with its flags. Flags win.

use std::path::{self, Path, PathBuf};

use anyhow::{Context, Result};
use clap::ArgMatches;
use clap::parser::ValueSource;
use serde_json::json;

use crate::assets::render::saved;
use crate::config::Settings;
use crate::util::error::{Hint, refuse};
use crate::util::format::{self, FORMAT};
use crate::util::layout::asset;
use crate::util::{files, say, text, yaml};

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
        let given: Vec<_> = matches
            .ids()
            .filter(|id| matches.value_source(id.as_str()) == Some(ValueSource::CommandLine))
            .map(|id| id.as_str().replace('_', "-"))
            .collect();
        let Some(path) = self.config else {
            warn_of_forgotten(&flags.asset_dir.join(asset::SETTINGS), &given);
            return Ok(flags);
        };

        let bytes = files::read(&path).hint("give --config a YAML file that you may read")?;
        let file = read(&bytes, &path).with_context(|| path.display().to_string())?;
        warn_of_dropped(&file, &flags, &path);
        let mut merged = serde_json::to_value(file)?;
        let flags = serde_json::to_value(flags)?;
        for key in given {
            if let Some(value) = flags.get(&key) {
                merged[key] = value.clone();
            }
        }
        Ok(serde_json::from_value(merged)?)
    }
}

/// A second render reads as if it built on the first, which has left its settings at `saved`.
fn warn_of_forgotten(saved: &Path, given: &[String]) {
    let Ok(earlier) = files::read(saved).and_then(|bytes| read(&bytes, saved)) else { return };
    let defaults = json!(Settings::default());
    let earlier = json!(earlier);
    let set = earlier.as_object().into_iter().flatten().filter(|&(key, it)| defaults[key] != *it);
    let forgotten = set.map(|(key, _)| key).filter(|key| !given.contains(key));
    if let Some(keys) = text::some_of(forgotten) {
        say::warning(format_args!(
            "these settings of the last render return to their defaults: {keys}\n  \
             to keep them, give them again; `--config {}` starts from the last render",
            text::shell_quote(&saved.to_string_lossy())
        ));
    }
}

/// These flags read as if they added to the file's list.
fn warn_of_dropped(file: &Settings, flags: &Settings, path: &Path) {
    // `COMPONENT=--flag` or `DNS=NAME`, without a flag's value, which may be a secret.
    let names = |items: &[String]| -> Vec<String> {
        let name = |item: &String| text::join(item.split([' ', '=']).take(2), "=");
        items.iter().map(name).collect()
    };
    let paths = |items: &[PathBuf]| items.iter().map(|it| it.display().to_string()).collect();
    let lists = |it: &Settings| {
        [
            ("extra-arg", names(&it.extra_arg)),
            ("api-server-alt-names", names(&it.api_server_alt_names)),
            ("stub-domain", names(&it.stub_domain)),
            ("manifests", paths(&it.manifests)),
            ("files", paths(&it.files)),
        ]
    };
    for ((key, mut dropped), (_, kept)) in lists(file).into_iter().zip(lists(flags)) {
        dropped.retain(|name| !kept.contains(name));
        if !kept.is_empty() && !dropped.is_empty() {
            say::warning(format_args!(
                "--{key} replaces the whole list in {}, which drops {}; to keep both, add to that list instead",
                path.display(),
                dropped.join(", ")
            ));
        }
    }
}

fn read(bytes: &[u8], path: &Path) -> Result<Settings> {
    let Some(document) = yaml::documents(bytes)?.into_iter().next() else {
        return Ok(Settings::default());
    };
    format::check("it", document["format"].as_u64())?;
    if saved::is_partial(&document) {
        refuse!(
            "it was saved by a render with a `secrets-dir`, and lacks that machine's paths";
            "give --config the file that was given then"
        );
    }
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
