//! Checks the config's `hosts` and `pools`, and writes each to its file.

use std::path::Path;

use anyhow::{Context, Result};

use crate::config::hosts::{self, HostList, ListedHost};
use crate::config::{Settings, SourceFile};
use crate::util::error::Hint;
use crate::util::files::{self, Tree};
use crate::util::layout::asset;
use crate::util::yaml;

pub fn files(settings: &Settings) -> Result<Tree> {
    let mut tree = Tree::new();
    for (name, pool) in &settings.pools {
        let place = || settings.source.place(&["pools".into(), name.clone()]);
        pool.check(name).with_context(|| place().unwrap_or("pools".into()))?;
    }
    if !settings.pools.is_empty() {
        tree.insert(asset::POOLS.into(), yaml::to_string(&settings.pools)?.into());
    }
    let (listed, source, key) = match &settings.hosts {
        None => return Ok(tree),
        Some(HostList::Inline(listed)) => (listed.clone(), settings.source.clone(), Some("hosts")),
        Some(HostList::File(path)) => read(path).map(|(listed, source)| (listed, source, None))?,
    };
    hosts::check_all(&listed, &settings.pools, |index| {
        let path = key.map(String::from).into_iter().chain(index.map(|index| index.to_string()));
        source.place(&path.collect::<Vec<_>>()).unwrap_or(source.name.clone())
    })?;
    tree.insert(asset::HOSTS.into(), yaml::to_string(&listed)?.into());
    Ok(tree)
}

fn read(path: &Path) -> Result<(Vec<ListedHost>, SourceFile)> {
    let cure =
        "give `hosts` a file that holds only the list, as `terraform output -json hosts` prints it";
    let bytes = files::read(path).hint(cure)?;
    let parse = || match &yaml::documents(&bytes)?[..] {
        [] => Ok(Vec::new()),
        [only] if !only.is_array() => None.context("it is not a list").hint(cure),
        _ => yaml::parse(&bytes),
    };
    Ok((parse().with_context(|| path.display().to_string())?, SourceFile::new(path, &bytes)))
}
