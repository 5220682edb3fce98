//! The kubelet and the CNI plugins.

use std::fs::{self, File};
use std::io::{self, Read};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use flate2::read::GzDecoder;
use rustix::fs::{Access, access};

use super::Sources;
use crate::config::Version;
use crate::host::runtime::{LOOPBACK_PLUGIN, NETWORK_PLUGINS, PACKAGED_PLUGIN_DIRS, PLUGIN_DIR};
use crate::host::{LocalHost, install, kubelet, selinux};
use crate::util::error::{Hint, refuse};
use crate::util::files::{self, EXECUTABLE};
use crate::util::say;

/// The programs that this host lacks, downloaded and checked.
pub struct Programs {
    kubelet: Option<(Version, File)>,
    plugins: Option<Plugins>,
}

enum Plugins {
    Packaged(&'static str),
    Archive(File),
}

impl Programs {
    pub async fn fetch(sources: &Sources, host: &LocalHost, api: &Version) -> Result<Self> {
        let present = kubelet::find_program().and_then(|program| kubelet::version(&program));
        let mut kubelet = None;
        if host.own_kubelet && !present.is_ok_and(|version| version.may_serve_under(api)) {
            let version = sources.kubelet_version.as_ref().unwrap_or(api);
            if !version.may_serve_under(api) {
                refuse!("--kubelet-version {version} may not run under a control plane of {api}"; "give {api}");
            }
            kubelet = Some((version.clone(), sources.kubelet(version)?.fetch().await?));
        }
        let plugins = match PACKAGED_PLUGIN_DIRS.into_iter().find(|dir| has_plugins(dir)) {
            _ if has_plugins(PLUGIN_DIR) => None,
            Some(dir) => Some(Plugins::Packaged(dir)),
            None => Some(Plugins::Archive(sources.plugins()?.fetch().await?)),
        };
        Ok(Self { kubelet, plugins })
    }

    /// Like packages, these programs stay after `reset`, unless one replaced the operator's.
    pub fn install(self, host: &mut LocalHost) -> Result<()> {
        if let Some((version, mut file)) = self.kubelet {
            let path = install_kubelet(host, &mut file)?;
            say::step(format_args!("installed the kubelet {version} as {}", path.display()));
        }
        if let Some(plugins) = self.plugins {
            plugins.install().context("cannot install the CNI plugins")?;
            say::step(format_args!("installed the CNI plugins in {PLUGIN_DIR}"));
        }
        Ok(())
    }
}

impl Plugins {
    fn install(self) -> Result<()> {
        let add = |from: &Path, content: &mut dyn Read| {
            let path = Path::new(PLUGIN_DIR).join(from.file_name().unwrap_or_default());
            if path.exists() { Ok(()) } else { write_program(&path, content) }
        };
        match self {
            Self::Packaged(dir) => {
                let paths = fs::read_dir(dir)?.flatten().map(|entry| entry.path());
                let mut plugins = paths.filter(|path| path.is_file());
                plugins.try_for_each(|path| add(&path, &mut File::open(&path)?))
            }
            Self::Archive(file) => {
                let mut archive = tar::Archive::new(GzDecoder::new(file));
                for entry in archive.entries()? {
                    let mut entry = entry.hint("serve the archive as it is published")?;
                    let header = entry.header();
                    if header.entry_type().is_file() && header.mode()? & 0o100 != 0 {
                        let path = entry.path()?.into_owned();
                        add(&path, &mut entry)?;
                    }
                }
                Ok(())
            }
        }
    }
}

/// Returns the installed path.
pub(super) fn install_kubelet(host: &mut LocalHost, content: &mut dyn Read) -> Result<PathBuf> {
    let path = program_dir().join("kubelet");
    if kubelet::find_program().is_ok() {
        install::claim(host, [path.as_path()])?;
    }
    write_program(&path, content).map(|()| path)
}

fn has_plugins(dir: &str) -> bool {
    NETWORK_PLUGINS.iter().chain([&LOOPBACK_PLUGIN]).all(|name| Path::new(dir).join(name).exists())
}

/// SELinux knows a kubelet in /usr/local/bin, but Flatcar's /usr is read-only.
fn program_dir() -> PathBuf {
    let usual = "/usr/local/bin";
    if access(usual, Access::WRITE_OK).is_ok() { usual } else { "/opt/bin" }.into()
}

pub(super) fn write_program(path: &Path, content: &mut dyn Read) -> Result<()> {
    files::write_with(path, EXECUTABLE, |file| Ok(io::copy(content, file).map(drop)?))?;
    selinux::restore_label(path);
    Ok(())
}
