//! Installs packages of the host's distribution.

use std::process::Command;

use anyhow::Result;

use crate::host::program;
use crate::util::error::{Hint, refuse};
use crate::util::say;

const APT_INSTALL: [&str; 6] = [
    "apt-get",
    "install",
    "-qy",
    "--no-install-recommends",
    "-oDpkg::Options::=--force-confold",
    // A first boot's own upgrades may hold the lock.
    "-oDPkg::Lock::Timeout=300",
];
const CHECK_SOURCES: &str = "check this host's package sources";

pub fn install(packages: &[&str]) -> Result<()> {
    if packages.is_empty() {
        return Ok(());
    }
    let names = packages.join(", ");
    say::step(format_args!("installing {names} from this host's package sources"));
    if program::find("apt-get").is_some() {
        // apt refuses to work after an install that a power cut interrupted.
        let _ = program::run("dpkg", &["--force-confold", "--configure", "--pending"]);
        run(&["apt-get", "-q", "update"]).hint(CHECK_SOURCES)?;
        run(&[&APT_INSTALL, packages].concat()).hint(CHECK_SOURCES)
    } else if program::find("dnf").is_some() {
        run(&[&["dnf", "-y", "install"], packages].concat()).hint(CHECK_SOURCES)
    } else {
        refuse!("this host has neither apt-get nor dnf to install {names} with"; "install {names}")
    }
}

fn run(words: &[&str]) -> Result<()> {
    let mut command = Command::new(words[0]);
    command.args(&words[1..]).env("DEBIAN_FRONTEND", "noninteractive");
    program::output(&mut command).map(drop)
}
