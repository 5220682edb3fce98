//! The files by which containerd knows the registries' mirrors, CAs and logins.
//!
//! containerd reads a registry's `hosts.toml` at each pull. The logins are in its own configuration,
//! the only place from which they also serve mirrors and the pause image, and take a restart.

use std::collections::{BTreeMap, BTreeSet};
use std::fs::{self, Permissions};
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};

use anyhow::Result;
use serde::{Deserialize, Serialize};
use toml_edit::{DocumentMut, Table, value};

use super::containerd_config::{self, Config};
use super::runtime::Runtime;
use super::{LocalHost, install, prepare, preserve};
use crate::config::images::server_of;
use crate::config::registries::{self, Logins, PullSource, Registries};
use crate::util::error::refuse;
use crate::util::files::{self, PRIVATE};

const RECORD: &str = "/etc/containerd/bootkube-registries.json";

/// What was last written, so that it can be taken out again and nothing else is.
#[derive(Default, Serialize, Deserialize)]
struct Written {
    registries: Registries,
    files: BTreeSet<PathBuf>,
}

/// The way from this host's registries to others.
#[derive(Default)]
pub struct RegistryChange {
    /// `None` removes a file.
    pub writes: BTreeMap<PathBuf, Option<Vec<u8>>>,
}

/// The registries that this host was last given.
pub fn current() -> Result<Registries> {
    Ok(written()?.registries)
}

fn written() -> Result<Written> {
    Ok(files::read_if_present(RECORD)?
        .and_then(|bytes| serde_json::from_slice(&bytes).ok())
        .unwrap_or_default())
}

impl RegistryChange {
    pub async fn to(wanted: &Registries, logins: &Logins, socket: &str) -> Result<Self> {
        let before = written()?;
        if before.registries == *wanted {
            return Ok(Self::default());
        }
        let runtime = Runtime::ask(socket).await?;
        if runtime.containerd_version().is_none() {
            refuse!("`registries` is for containerd, and this host runs {}", runtime.name; "take it out of the config, and set that runtime up by hand");
        }
        let mut config = Config::read(&containerd_config::main_path())?;
        let new = hosts_files(wanted, &config.registry_folder(&runtime)?)?;
        for name in before.registries.keys().chain(wanted.keys()).collect::<BTreeSet<_>>() {
            let mark = |all: &Registries| all.get(name).and_then(|registry| registry.login.clone());
            if mark(&before.registries) != mark(wanted) {
                config.set_login(
                    server_of(name),
                    logins.by_registry.get(name).filter(|_| mark(wanted).is_some()),
                    &runtime,
                )?;
            }
        }
        let record = Written { registries: wanted.clone(), files: new.keys().cloned().collect() };
        let mut writes: BTreeMap<_, _> =
            before.files.into_iter().map(|path| (path, None)).collect();
        writes.extend(new.into_iter().map(|(path, text)| (path, Some(text.into()))));
        writes.extend(
            config.changed_files().map(|file| (file.path.clone(), Some(file.text().into()))),
        );
        writes.insert(RECORD.into(), Some(serde_json::to_vec(&record)?));
        Ok(Self { writes })
    }
}

/// The files of containerd's own configuration among `paths`. A change of one takes a restart.
pub fn configs<'a>(paths: impl IntoIterator<Item = &'a PathBuf>) -> Vec<PathBuf> {
    let is_read_at_start = |path: &&PathBuf| {
        *path != Path::new(RECORD)
            && !["hosts.toml", "ca.crt"].iter().any(|name| path.ends_with(name))
    };
    paths.into_iter().filter(is_read_at_start).cloned().collect()
}

/// Call this before a password is written to them.
pub fn make_private(configs: &[PathBuf]) -> Result<()> {
    let mut present = configs.iter().filter(|path| path.exists());
    Ok(present.try_for_each(|path| fs::set_permissions(path, Permissions::from_mode(PRIVATE)))?)
}

/// For a host that is being installed. One that runs gets a change through its agent, with a proof.
pub async fn install(
    host: &mut LocalHost,
    wanted: &Registries,
    logins: &Logins,
    socket: &str,
) -> Result<()> {
    let RegistryChange { mut writes } = RegistryChange::to(wanted, logins, socket).await?;
    let configs = configs(writes.keys());
    writes.keys().try_for_each(|path| install::claim_for_rewrite(host, path))?;
    make_private(&configs)?;
    let record = writes.remove(Path::new(RECORD)).flatten();
    for (path, content) in writes {
        content.map_or_else(
            || files::remove(&path),
            |bytes| preserve::rewrite(&path, bytes, PRIVATE),
        )?;
    }
    if !configs.is_empty() {
        prepare::restart_containerd(socket).await?;
    }
    // The record comes last, so that a run that is cut short is repeated whole.
    record.map_or(Ok(()), |record| files::write(RECORD, record, PRIVATE).map(drop))
}

fn hosts_files(all: &Registries, folder: &Path) -> Result<BTreeMap<PathBuf, String>> {
    let ca_file = |name: &str| all.get(name)?.ca.as_ref().map(|_| folder.join(name).join("ca.crt"));
    let settings = |source: &PullSource| {
        let mut table = Table::new();
        table["capabilities"] = value(toml_edit::Array::from_iter(["pull", "resolve"]));
        if source.url.path() != "/" {
            table["override_path"] = value(true);
        }
        if let Some(file) = ca_file(&source.registry) {
            table["ca"] = value(file.to_string_lossy().as_ref());
        }
        (source.url.as_str().trim_end_matches('/').to_owned(), table)
    };
    let mut files = BTreeMap::new();
    for (name, registry) in all.iter().filter(|(_, it)| it.ca.is_some() || !it.mirrors.is_empty()) {
        let mut sources: Vec<_> = registries::sources(name, all)?.iter().map(settings).collect();
        // containerd tries each `host` and then the `server`, which would otherwise be the registry itself.
        // Its timeout would hide the mirror's error.
        let (server, mut last) = sources.pop().unwrap_or_default();
        last["server"] = value(server);
        let mut hosts = Table::from_iter(
            sources.into_iter().map(|(url, table)| (url, toml_edit::Item::Table(table))),
        );
        // containerd 1.7 refuses a file with no such table, even an empty one.
        hosts.set_implicit(false);
        last["host"] = hosts.into();
        files.insert(folder.join(name).join("hosts.toml"), DocumentMut::from(last).to_string());
        files.extend(ca_file(name).zip(registry.ca.clone()));
    }
    Ok(files)
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn mirrors_are_tried_in_order_with_their_own_cas_and_the_registry_itself_is_not() {
        let all = serde_json::from_value(json!({
            "registry.k8s.io": {"mirrors": ["http://near.test", "https://far.test:5000/v2/k8s/"]},
            "far.test:5000": {"ca": "PEM"},
            "quay.io": {"login": "1"},
        }));
        let files = hosts_files(&all.unwrap(), "/d".as_ref()).unwrap();
        assert_eq!(files.len(), 3);
        assert_eq!(files[Path::new("/d/far.test:5000/ca.crt")], "PEM");
        assert_eq!(
            files[Path::new("/d/registry.k8s.io/hosts.toml")],
            r#"capabilities = ["pull", "resolve"]
override_path = true
ca = "/d/far.test:5000/ca.crt"
server = "https://far.test:5000/v2/k8s"

[host]

[host."http://near.test"]
capabilities = ["pull", "resolve"]
"#
        );
    }
}
