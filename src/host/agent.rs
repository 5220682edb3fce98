//! The agent's program and units on this host.
//!
//! A new program is on trial while the previous one is kept beside it. If it fails in that time, its
//! unit restores the previous one. That needs neither program to work, and survives a power cut.

use std::fs::{self, File};
use std::io::{self, Seek};
use std::path::Path;

use anyhow::{Context, Result};
use serde::{Deserialize, Serialize};

use super::install::Install;
use super::{LocalHost, selinux, systemd};
use crate::util::files::{self, EXECUTABLE, PUBLIC};
use crate::util::hashing::sha256_of;
use crate::util::layout::host::{PROGRAM, UNITS};

pub const THIS_PROGRAM: &str = "/proc/self/exe";
/// The agent's unit names this file too.
const PREVIOUS: &str = "/opt/bin/.bootkube.previous";
const NEXT: &str = "/opt/bin/.bootkube.next";

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Build {
    /// Ends with the start of the checksum, as two builds may have the same version.
    pub version: String,
    pub sha256: String,
    pub architecture: String,
}

impl Build {
    pub fn this() -> Result<Self> {
        let sha256 = sha256_of(THIS_PROGRAM.as_ref())?;
        Ok(Self {
            version: format!("{}+{}", env!("CARGO_PKG_VERSION"), &sha256[..8]),
            architecture: format!("{}-{}", std::env::consts::OS, std::env::consts::ARCH),
            sha256,
        })
    }

    pub fn is_installed(&self) -> bool {
        sha256_of(PROGRAM.as_ref()).is_ok_and(|installed| installed == self.sha256)
    }
}

pub fn add_units(install: &mut Install) {
    let agent = include_str!("../../templates/host/bootkube-agent.service");
    let door = include_str!("../../templates/host/bootkube-door.service");
    install.add(format!("{UNITS}/{}", systemd::AGENT), agent, PUBLIC);
    install.add(format!("{UNITS}/{}", systemd::DOOR), door, PUBLIC);
}

/// Updates the units to those of this program.
pub fn install_units(host: &mut LocalHost) -> Result<()> {
    let mut install = Install::default();
    add_units(&mut install);
    if install.commit(host)? { systemd::reload() } else { Ok(()) }
}

/// An unnamed temporary file, on the program's disk.
pub fn scratch_file() -> Result<File> {
    Ok(tempfile::tempfile_in(files::folder_of(PROGRAM.as_ref()))?)
}

/// Writes the program that [`switch`] will put on trial.
pub fn stage(program: &mut File) -> Result<()> {
    program.rewind()?;
    files::write_with(NEXT.as_ref(), EXECUTABLE, |file| Ok(io::copy(program, file).map(drop)?))?;
    selinux::label_as_program(NEXT.as_ref());
    Ok(())
}

/// Moves the staged program into place. It runs from the agent's next start.
pub fn switch() -> Result<()> {
    // Never go back to a program that was itself still on trial.
    if !is_on_trial() && Path::new(PROGRAM).exists() {
        fs::hard_link(PROGRAM, PREVIOUS).with_context(|| format!("cannot write {PREVIOUS}"))?;
    }
    files::rename(NEXT, PROGRAM)
}

pub fn is_on_trial() -> bool {
    Path::new(PREVIOUS).exists()
}

/// Keeps the installed program, and deletes the previous and the staged one.
pub fn end_trial() -> Result<()> {
    [NEXT, PREVIOUS].into_iter().try_for_each(files::remove)
}
