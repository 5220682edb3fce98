//! The one way in which a host gets a program: it is fetched beside the one that runs, switched to, and
//! then kept or put back.

use std::fs::{self, File};
use std::io::{self, Read};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use flate2::read::GzDecoder;
use rustix::fs::{Access, access};
use serde::{Deserialize, Serialize};

use super::download::{Depot, scratch_file};
use crate::config::Version;
use crate::config::programs::{
    HostProgram, ProgramRelease, ProgramSetting, Supply, Versions, this_architecture,
};
use crate::host::runtime::PLUGIN_DIR;
use crate::host::{LocalHost, install, kubelet, program, selinux};
use crate::util::error::Hint;
use crate::util::files::{self, EXECUTABLE, PUBLIC};
use crate::util::wait::off_thread;

/// Holds the files of each release that was fetched, and in `before` those that they replace.
const FETCHED: &str = "/opt/bin/.fetched";
/// This file is there while the fetched programs are the ones to run.
pub const ON_TRIAL: &str = "/opt/bin/.fetched/on-trial";
/// The versions that bootkube has installed. Like the programs, this stays after `reset`.
const RECORD: &str = "/opt/bin/.bootkube-programs.json";

/// A kubelet, and where a host gets it.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct KubeletRelease {
    pub version: Version,
    /// `None` means the mirror that each host was installed with, or else the official site.
    pub mirror: Option<String>,
    /// The user's own checksums, with commas between them.
    pub sha256: Option<String>,
}

impl KubeletRelease {
    pub fn release(&self) -> ProgramRelease {
        ProgramRelease::new(HostProgram::Kubelet, &self.version)
    }

    /// `others`, with this kubelet's mirror and checksums.
    pub fn over(&self, others: &Supply) -> Supply {
        let mut supply =
            Supply { mirror: self.mirror.clone().or(others.mirror.clone()), ..others.clone() };
        let sha256 = self.sha256.iter().flat_map(|all| all.split(',')).map(String::from).collect();
        supply.programs.insert(HostProgram::Kubelet, ProgramSetting { version: None, sha256 });
        supply
    }
}

/// The programs that are bootkube's to upgrade, but for the kubelet.
pub fn installed() -> Result<Versions> {
    let found = files::read_if_present(RECORD)?;
    found.map_or(Ok(Versions::new()), |bytes| serde_json::from_slice(&bytes).context(RECORD))
}

/// Downloads and unpacks a release, and checks that it runs on this host.
pub async fn fetch(depot: &Depot, release: &ProgramRelease, supply: &Supply) -> Result<()> {
    let mut file = scratch_file()?;
    depot.fetch(release, this_architecture(), supply, &mut file).await?;
    let release = release.clone();
    off_thread(move || {
        let (staged, done) = (folder(&release).with_added_extension("part"), folder(&release));
        [&staged, &done].into_iter().try_for_each(files::remove)?;
        let checked =
            unpack(release.program, file, &staged).and_then(|()| check_runs(&release, &staged));
        checked
            .and_then(|()| files::rename(&staged, done))
            .or_else(|error| files::remove(staged).and(Err(error)))
    })
    .await
}

pub fn is_fetched(release: &ProgramRelease) -> bool {
    folder(release).exists()
}

/// Keeps a copy of what `release` will replace. An empty file stands for one that is not there.
pub fn set_aside(host: &mut LocalHost, release: &ProgramRelease) -> Result<()> {
    for name in names_in(&folder(release)) {
        let (present, copy) =
            (home(release.program).join(&name), before(release.program).join(&name));
        claim_if_theirs(host, release.program, &present)?;
        match File::open(&present) {
            Ok(mut file) => write_program(&copy, &mut file)?,
            Err(_) => write_program(&copy, &mut io::empty())?,
        }
    }
    Ok(())
}

/// Puts the fetched files in place. Like the next three, this is safe to repeat.
pub fn switch(release: &ProgramRelease) -> Result<()> {
    copy_all(&folder(release), release.program)
}

pub fn put_back(program: HostProgram) -> Result<()> {
    copy_all(&before(program), program)
}

pub fn keep(releases: &[ProgramRelease]) -> Result<()> {
    let mut versions = installed()?;
    let others = releases.iter().filter(|release| release.program != HostProgram::Kubelet);
    versions.extend(
        others.filter_map(|release| Some((release.program, release.version.parse().ok()?))),
    );
    if versions.is_empty() {
        Ok(())
    } else {
        files::write(RECORD, serde_json::to_vec(&versions)?, PUBLIC).map(drop)
    }
}

pub fn discard() -> Result<()> {
    files::remove(FETCHED)
}

/// For a host on which nothing runs yet. A plugin that it has already stays.
pub fn install_first(host: &mut LocalHost, release: &ProgramRelease) -> Result<()> {
    for name in names_in(&folder(release)) {
        let present = home(release.program).join(&name);
        match release.program {
            HostProgram::CniPlugins if present.exists() => {
                files::remove(folder(release).join(name))?
            }
            program => claim_if_theirs(host, program, &present)?,
        }
    }
    // The record comes first, so that a program that is half installed never passes for the operator's.
    keep(std::slice::from_ref(release))?;
    switch(release)
}

/// The folder of a program's files. SELinux knows programs in /usr/local/bin, but Flatcar's /usr is read-only.
pub fn home(program: HostProgram) -> PathBuf {
    let usual = "/usr/local/bin";
    match program {
        HostProgram::CniPlugins => PLUGIN_DIR,
        _ if access(usual, Access::WRITE_OK).is_ok() => usual,
        _ => "/opt/bin",
    }
    .into()
}

pub(super) fn write_program(path: &Path, content: &mut dyn Read) -> Result<()> {
    files::write_with(path, EXECUTABLE, |file| Ok(io::copy(content, file).map(drop)?))?;
    selinux::restore_label(path);
    Ok(())
}

/// Like packages, these programs stay after `reset`, unless one has replaced or hidden the operator's.
fn claim_if_theirs(host: &mut LocalHost, program: HostProgram, path: &Path) -> Result<()> {
    let is_theirs = match program {
        HostProgram::Kubelet => kubelet::find_program().is_ok(),
        _ => path.exists() && !installed()?.contains_key(&program),
    };
    if is_theirs { install::claim(host, [path]) } else { Ok(()) }
}

fn copy_all(from: &Path, program: HostProgram) -> Result<()> {
    names_in(from).into_iter().try_for_each(|name| {
        let (mut file, to) = (File::open(from.join(&name))?, home(program).join(&name));
        if file.metadata()?.len() == 0 { files::remove(to) } else { write_program(&to, &mut file) }
    })
}

fn unpack(program: HostProgram, mut file: File, to: &Path) -> Result<()> {
    if matches!(program, HostProgram::Kubelet | HostProgram::Runc) {
        return write_program(&to.join(program.to_string()), &mut file);
    }
    for entry in tar::Archive::new(GzDecoder::new(file)).entries()? {
        let mut entry = entry.hint("serve the archive as it is published")?;
        let name = entry.path()?.file_name().unwrap_or_default().to_owned();
        let header = entry.header();
        if header.entry_type().is_file()
            && header.mode()? & 0o100 != 0
            && name != "containerd-stress"
        {
            write_program(&to.join(name), &mut entry)?;
        }
    }
    Ok(())
}

fn check_runs(release: &ProgramRelease, folder: &Path) -> Result<()> {
    let main = folder.join(release.program.to_string());
    selinux::label_as_program(&main);
    let does_not_run = || format!("{release} does not run here");
    match release.program {
        HostProgram::CniPlugins => {
            ensure!(!names_in(folder).is_empty(), "the archive of {release} has no programs")
        }
        HostProgram::Kubelet => {
            let (found, wanted) =
                (kubelet::version(&main).with_context(does_not_run)?, release.version.parse()?);
            ensure!(found.release_is(&wanted), "the kubelet published as {wanted} is {found}");
        }
        _ => {
            let said = program::run(&main, &["--version"]).with_context(does_not_run)?;
            ensure!(
                said.contains(&release.version),
                "what is published as {release} is {}",
                said.lines().next().unwrap_or_default()
            );
        }
    }
    Ok(())
}

fn names_in(folder: &Path) -> Vec<PathBuf> {
    let names = fs::read_dir(folder)
        .into_iter()
        .flatten()
        .flatten()
        .map(|entry| PathBuf::from(entry.file_name()));
    // A name with a dot first is that of a write that was cut short.
    names.filter(|name| !name.to_string_lossy().starts_with('.')).collect()
}

fn folder(release: &ProgramRelease) -> PathBuf {
    format!("{FETCHED}/{}-{}", release.program, release.version).into()
}

fn before(program: HostProgram) -> PathBuf {
    format!("{FETCHED}/before/{program}").into()
}
