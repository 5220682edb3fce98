//! Warns or refuses when a render would silently drop settings that the user probably means to keep.

use std::path::{Path, PathBuf};

use anyhow::Result;
use serde_json::{Value, json};

use crate::assets::render::saved;
use crate::config::{Defaults, Settings};
use crate::util::error::refuse;
use crate::util::layout::asset;
use crate::util::{files, say, text, yaml};

/// A render from flags alone starts from the defaults, and not from the last render.
pub fn check_flags_alone(flags: &Settings, given: &[String]) -> Result<()> {
    let path = flags.asset_dir.join(asset::SETTINGS);
    let Ok(earlier) = files::read(&path).and_then(|bytes| yaml::parse::<Value>(&bytes)) else {
        return Ok(());
    };
    let is_partial = saved::is_partial(&earlier);
    let mut dropped = saved::chosen_keys(&earlier);
    if is_partial {
        dropped.push("secrets-dir");
    }
    dropped.retain(|&key| !Defaults::KEYS.contains(&key) && !given.iter().any(|flag| flag == key));

    let needs_config = earlier["from-config"] == json!(true)
        || ["patches", "charts", "secrets-dir"].iter().any(|key| dropped.contains(key));
    let dropped = text::some_of(dropped);
    // The saved settings do not show whether a config with a `secrets-dir` had files or charts.
    let unseen = is_partial.then(|| "any manifests, files and charts".into());
    let dir = flags.asset_dir.display();
    match dropped.clone().or(unseen) {
        Some(keys) if needs_config && !flags.force => refuse!(
            "without --config, this would drop settings that {dir} was rendered with: {keys}";
            "give --config the file of the last render, or give --force to drop them"
        ),
        _ => {}
    }
    if let Some(keys) = dropped {
        say::warning(format_args!(
            "these settings of the last render return to their defaults: {keys}\n  \
             to keep them, give them again; `--config {}` starts from the last render",
            text::shell_quote(&path.to_string_lossy())
        ));
    }
    Ok(())
}

/// An empty config is what a failed template or download leaves behind.
pub fn check_empty_config(config: &Path, settings: &Settings) -> Result<()> {
    let mut folders = settings.secrets_dir.iter().chain([&settings.asset_dir]);
    match folders.find(|folder| folder.join(asset::TLS).exists()) {
        Some(folder) => refuse!(
            "{} is empty, which would return every setting of the cluster in {} to its default",
            config.display(), folder.display();
            "put its content back; to go back to the defaults, leave --config out and give --force"
        ),
        None => Ok(()),
    }
}

/// A list flag looks as if it added to the config file's list, but replaces it.
pub fn warn_of_replaced_lists(file: &Settings, flags: &Settings, path: &Path) {
    // `COMPONENT=--flag` or `DNS=NAME`, without a flag's value, which may be a secret.
    let names = |items: &[String]| -> Vec<String> {
        let name = |item: &String| text::join(item.split([' ', '=']).take(2), "=");
        items.iter().map(name).collect()
    };
    let paths = |items: &[PathBuf]| items.iter().map(|path| path.display().to_string()).collect();
    let lists = |settings: &Settings| {
        [
            ("extra-arg", names(&settings.extra_arg)),
            ("api-server-alt-names", names(&settings.api_server_alt_names)),
            ("stub-domain", names(&settings.stub_domain)),
            ("manifests", paths(&settings.manifests)),
            ("files", paths(&settings.files)),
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
