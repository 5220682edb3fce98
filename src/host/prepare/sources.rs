//! The flags that say which programs hosts get, and from where.

use anyhow::Result;

use crate::config::mirror::Mirror;
use crate::config::programs::{HostProgram, Numbers, ProgramSetting, Supply, checksum};
use crate::host::store::Store;

const MIRROR_RECORD: &str = "mirror";

#[derive(clap::Args, Default)]
#[command(about = None, long_about = None)]
pub struct Sources {
    /// Get programs from here: a URL or a folder with the paths of their releases, or what `bootkube airgap` wrote [default: the config's, or as last time]
    #[arg(long, value_name = "PLACE")]
    pub mirror: Option<String>,
    /// Take only a kubelet with one of these checksums [default: the official one]
    #[arg(long, value_name = "HEX", value_parser = checksum, value_delimiter = ',')]
    pub kubelet_sha256: Vec<String>,
    /// The version of containerd [default: the config's, or the one that this bootkube knows]
    #[arg(long, value_name = "VERSION")]
    pub containerd_version: Option<Numbers>,
    /// The checksums for containerd's archive
    #[arg(long, value_name = "HEX", value_parser = checksum, value_delimiter = ',')]
    pub containerd_sha256: Vec<String>,
    /// The version of runc
    #[arg(long, value_name = "VERSION")]
    pub runc_version: Option<Numbers>,
    /// The checksums for runc
    #[arg(long, value_name = "HEX", value_parser = checksum, value_delimiter = ',')]
    pub runc_sha256: Vec<String>,
    /// The version of the CNI plugins
    #[arg(long, value_name = "VERSION")]
    pub cni_version: Option<Numbers>,
    /// The checksums for the CNI plugins' archive
    #[arg(long, value_name = "HEX", value_parser = checksum, value_delimiter = ',')]
    pub cni_sha256: Vec<String>,
}

impl Sources {
    /// What the flags set, and nothing else. A path is made absolute.
    pub fn supply(&self) -> Result<Supply> {
        let mirror = self.mirror.as_deref().map(|text| Mirror::parse(Some(text))).transpose()?;
        let given = [
            (HostProgram::Kubelet, None, &self.kubelet_sha256),
            (HostProgram::Containerd, self.containerd_version, &self.containerd_sha256),
            (HostProgram::Runc, self.runc_version, &self.runc_sha256),
            (HostProgram::CniPlugins, self.cni_version, &self.cni_sha256),
        ];
        let settings = given.map(|(program, version, sha256)| {
            (program, ProgramSetting { version, sha256: sha256.clone() })
        });
        let programs = settings
            .into_iter()
            .filter(|(_, setting)| *setting != ProgramSetting::default())
            .collect();
        Ok(Supply { mirror: mirror.map(|it| it.to_string()), programs, ..Supply::default() })
    }

    /// The flags from which [`Self::supply`] gives `supply` again.
    pub fn flags(supply: &Supply) -> Vec<String> {
        let mut flags =
            Vec::from_iter(supply.mirror.iter().map(|place| format!("--mirror={place}")));
        for (&program, ProgramSetting { version, sha256 }) in &supply.programs {
            let name = flag_name(program);
            flags.extend(version.map(|version| format!("--{name}-version={version}")));
            flags.extend(
                (!sha256.is_empty()).then(|| format!("--{name}-sha256={}", sha256.join(","))),
            );
        }
        flags
    }
}

/// How the flags about a program begin.
pub fn flag_name(program: HostProgram) -> String {
    if program == HostProgram::CniPlugins { "cni".into() } else { program.to_string() }
}

pub(super) fn remember_mirror(mirror: &str) -> Result<()> {
    Store::host().save(MIRROR_RECORD, &mirror).map(drop)
}

/// The mirror that this host was installed with.
pub fn remembered_mirror() -> Result<Option<String>> {
    Store::host().load(MIRROR_RECORD)
}
