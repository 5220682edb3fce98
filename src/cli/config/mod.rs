//! Merges `render`'s config file with its flags. Flags win.

mod dropped;

use std::path::{self, Path, PathBuf};

use anyhow::{Context, Result};
use clap::ArgMatches;
use clap::parser::ValueSource;
use serde_json::{Value, json};

use crate::assets::Checkout;
use crate::assets::render::saved;
use crate::config::{Settings, SourceFile, mirror};
use crate::util::error::{Hint, refuse};
use crate::util::format::{self, FORMAT};
use crate::util::{files, yaml};

#[derive(clap::Args)]
pub struct RenderArgs {
    /// A YAML file whose keys are these flags' names, plus `hosts`, `pools`, `registries`, `programs`, `patches` and `charts`; flags win
    #[arg(long, value_name = "FILE")]
    config: Option<PathBuf>,

    #[command(flatten)]
    flags: Settings,
}

/// What to render, and the commit that it is from.
pub struct RenderInput {
    pub settings: Settings,
    pub checkout: Option<Checkout>,
}

impl RenderArgs {
    pub fn config(self, matches: &ArgMatches) -> Result<RenderInput> {
        let given = matches
            .ids()
            // A group of flags has an id too, which is the name of its type.
            .filter(|id| id.as_str().starts_with(char::is_lowercase))
            .filter(|id| matches.value_source(id.as_str()) == Some(ValueSource::CommandLine))
            .map(|id| id.as_str().replace('_', "-"));
        self.with_flags(given.collect())
    }

    /// `given` names the flags that are on the command line.
    fn with_flags(self, given: Vec<String>) -> Result<RenderInput> {
        let only_says_where = |flag: &String| {
            ["config", "force"].contains(&&**flag)
                || flag.ends_with("-dir")
                || flag.ends_with("-path")
        };
        let is_all_in_file = given.iter().all(only_says_where);
        let path = self.config.clone();
        let settings = self.settings(given)?;
        let checkout = path.and_then(|path| Checkout::of_config(&path, &settings));
        let checkout =
            checkout.map(|it| Checkout { is_exact: it.is_exact && is_all_in_file, ..it });
        Ok(RenderInput { settings, checkout })
    }

    /// Makes the input paths absolute, so that the saved settings work from any folder.
    fn settings(self, given: Vec<String>) -> Result<Settings> {
        let mut flags = self.flags;
        resolve_paths(&mut flags, Path::new("."))?;
        let Some(path) = self.config else {
            dropped::check_flags_alone(&flags, &given)?;
            return Ok(flags);
        };

        let bytes = files::read(&path).hint("give --config a YAML file that you may read")?;
        let file = read(&bytes, &path).with_context(|| path.display().to_string())?;
        let Some(mut file) = file else {
            dropped::check_empty_config(&path, &flags)?;
            return Ok(flags);
        };
        // Saved settings already record whether they came from a config file.
        file.from_config |= !saved::is_at(&path);
        dropped::warn_of_replaced_lists(&file, &flags, &path);
        let mut merged = serde_json::to_value(file)?;
        let flags = serde_json::to_value(flags)?;
        for key in &given {
            if let Some(value) = flags.get(key) {
                merged[key] = value.clone();
            }
        }
        let source = SourceFile::new(&path, &bytes).overridden_by(given);
        Ok(Settings { source, ..serde_json::from_value(merged)? })
    }
}

impl RenderInput {
    pub fn of_file(path: &Path, asset_dir: Option<PathBuf>) -> Result<Self> {
        let given = asset_dir.iter().map(|_| "asset-dir".into()).collect();
        let mut flags = Settings::default();
        flags.asset_dir = asset_dir.unwrap_or(flags.asset_dir);
        RenderArgs { config: Some(path.into()), flags }.with_flags(given)
    }
}

/// `None` if the file has no key at all.
fn read(bytes: &[u8], path: &Path) -> Result<Option<Settings>> {
    let has_keys = |document: &Value| *document != json!({});
    let Some(document) = yaml::documents(bytes)?.into_iter().find(has_keys) else {
        return Ok(None);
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
    Ok(Some(settings))
}

fn resolve_paths(settings: &mut Settings, base: &Path) -> Result<()> {
    for path in settings.input_paths() {
        *path = path::absolute(base.join(&path))?;
    }
    if let Some(path) = settings.mirror.as_mut().filter(|place| mirror::is_path(place)) {
        *path = path::absolute(base.join(&path))?.to_string_lossy().into_owned();
    }
    for chart in settings.charts.iter_mut().filter(|chart| chart.is_local()) {
        chart.chart = path::absolute(base.join(&chart.chart))?.to_string_lossy().into_owned();
    }
    Ok(())
}
