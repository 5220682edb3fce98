//! Checks the config's `registries`, `programs` and `mirror`, and writes their files.

use std::collections::BTreeMap;
use std::path::Path;

use anyhow::{Context, Result};
use base64::prelude::{BASE64_STANDARD, Engine};
use serde_json::Value;

use crate::config::Settings;
use crate::config::images::registry_name;
use crate::config::mirror::Mirror;
use crate::config::programs::Supply;
use crate::config::registries::{self, ImageRegistry, Logins, Registries, RegistryLogin};
use crate::pki::{self, Certificate};
use crate::util::error::{Hint, refuse};
use crate::util::files::{self, Tree};
use crate::util::layout::asset;
use crate::util::{random, text, yaml};

pub fn files(settings: &Settings, present: &Tree) -> Result<Tree> {
    let mut tree = Tree::new();
    let is_local = matches!(Mirror::parse(settings.mirror.as_deref())?, Mirror::Local(_));
    let mirror = settings.mirror.clone().filter(|_| !is_local);
    let supply = Supply { mirror, programs: settings.programs.clone(), ..Supply::default() };
    supply.check().with_context(|| {
        settings.source.place(&["programs".into()]).unwrap_or("programs".into())
    })?;
    if !supply.is_empty() {
        tree.insert(asset::PROGRAMS.into(), yaml::to_string(&supply)?.into());
    }

    let earlier =
        present.get(asset::LOGINS).and_then(|bytes| serde_json::from_slice::<Logins>(bytes).ok());
    let salt = earlier.map_or_else(random::hex::<16>, |logins| Ok(logins.salt))?;
    let mut logins = Logins { salt, by_registry: BTreeMap::new() };
    let mut all = Registries::new();
    for (name, setting) in &settings.registries {
        if let Some(path) = &setting.credentials {
            logins.by_registry.insert(name.clone(), read_login(path, name)?);
        }
        let ca = setting.ca.as_deref().map(read_ca).transpose()?;
        all.insert(
            name.clone(),
            ImageRegistry { mirrors: setting.mirrors.clone(), ca, login: logins.mark(name) },
        );
    }
    for name in all.keys() {
        let place = || {
            settings
                .source
                .place(&["registries".into(), name.clone()])
                .unwrap_or("registries".into())
        };
        registries::check(name, &all).with_context(place)?;
    }
    if !all.is_empty() {
        tree.insert(asset::REGISTRIES.into(), yaml::to_string(&all)?.into());
    }
    if !logins.by_registry.is_empty() {
        tree.insert(asset::LOGINS.into(), serde_json::to_vec(&logins)?);
    }
    Ok(tree)
}

/// Only certificates are taken, as every host and join token may read this.
fn read_ca(path: &Path) -> Result<String> {
    let bytes = files::read(path).hint("give `ca` the path of a PEM file that you may read")?;
    Ok(pki::bundle(&Certificate::parse_all(&bytes).with_context(|| path.display().to_string())?))
}

/// Only that registry's login is taken from the file. No error quotes any of it.
fn read_login(path: &Path, registry: &str) -> Result<RegistryLogin> {
    let file = path.display();
    let cure = format!(
        "write it with `skopeo login --authfile FILE {registry}`, or with `docker login` and no credential helper"
    );
    let bytes = files::read(path).hint(&cure)?;
    let config =
        serde_json::from_str::<Value>(&text::decode(&bytes).with_context(|| file.to_string())?)
            .ok();
    let config = config.with_context(|| format!("{file} is not JSON")).hint(&cure)?;
    let is_for_it = |key: &str| {
        let host = key.rsplit("://").next().and_then(|rest| rest.split('/').next());
        host.is_some_and(|host| registry_name(&host.to_lowercase()) == registry)
    };
    let entries =
        config["auths"].as_object().into_iter().flatten().filter(|(key, _)| is_for_it(key));
    let mut found: Vec<_> = entries.filter_map(|(_, entry)| login_of(entry)).collect();
    found.dedup();
    match found.pop() {
        Some(login) if found.is_empty() => Ok(login),
        Some(_) => refuse!("{file} has several logins for {registry}"; "keep one"),
        None => refuse!("{file} has no user name and password for {registry}"; "{cure}"),
    }
}

fn login_of(entry: &Value) -> Option<RegistryLogin> {
    let joined = match entry["auth"].as_str().filter(|auth| !auth.is_empty()) {
        Some(auth) => String::from_utf8(BASE64_STANDARD.decode(auth.trim()).ok()?).ok()?,
        None => format!("{}:{}", entry["username"].as_str()?, entry["password"].as_str()?),
    };
    // `echo USER:PASSWORD | base64` adds a newline.
    let (username, password) = joined.trim_end_matches(['\r', '\n']).split_once(':')?;
    (!password.is_empty())
        .then(|| RegistryLogin { username: username.into(), password: password.into() })
}
