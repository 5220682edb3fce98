//! Sends a machine the bootkube that is to be installed there.

use std::fs::File;
use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::{Context, Result};
use elf::endian::AnyEndian;
use elf::{ElfStream, abi};

use super::Machines;
use super::sudo::Root;
use crate::host::agent::THIS_PROGRAM;
use crate::util::error::{Hint, refuse};
use crate::util::say;
use crate::util::wait::within;

/// Hardened hosts run no program from /tmp or /run. The agent runs from /opt in any case.
pub const UPLOAD: &str = "/opt/.bootkube-upload";

const REMOVAL_TIMEOUT: Duration = Duration::from_secs(5);

/// As `uname -m` and as an ELF header name them.
const ARCHITECTURES: [(&str, u16); 5] = [
    ("x86_64", abi::EM_X86_64),
    ("aarch64", abi::EM_AARCH64),
    ("ppc64le", abi::EM_PPC64),
    ("s390x", abi::EM_S390),
    ("riscv64", abi::EM_RISCV),
];

struct Executable {
    machine: u16,
    is_static: bool,
}

impl Executable {
    fn read(path: &Path) -> Result<Self> {
        let elf = ElfStream::<AnyEndian, _>::open_stream(File::open(path)?).ok();
        let elf = elf.context("it is not a program for Linux")?;
        let is_static = elf.segments().iter().all(|segment| segment.p_type != abi::PT_INTERP);
        Ok(Self { machine: elf.ehdr.e_machine, is_static })
    }

    fn runs_on(&self, architecture: &str) -> bool {
        ARCHITECTURES.contains(&(architecture, self.machine))
    }
}

impl Machines {
    /// The user's build for that architecture, or else this program.
    pub fn binary_for(&self, architecture: &str) -> Result<PathBuf> {
        let cure = format!(
            "give --bootkube-binary a static bootkube for {architecture}, as hack/release builds"
        );
        for path in &self.binaries {
            let given =
                Executable::read(path).with_context(|| path.display().to_string()).hint(&cure)?;
            if given.runs_on(architecture) {
                return Ok(path.clone());
            }
        }
        match Executable::read(THIS_PROGRAM.as_ref()) {
            Ok(this) if this.runs_on(architecture) && this.is_static => Ok(THIS_PROGRAM.into()),
            Ok(this) if this.runs_on(architecture) => {
                refuse!("this bootkube is not a static build, and so may not run on the hosts"; "{cure}")
            }
            _ => refuse!("this bootkube does not run on {architecture}"; "{cure}"),
        }
    }

    pub async fn send_binary(&self, target: &str, architecture: &str) -> Result<()> {
        let root = self.root(target).await?;
        if !root.has_binary.get() {
            say::step_of(target, "sending bootkube");
            let file = File::open(self.binary_for(architecture)?)?;
            let size = file.metadata()?.len();
            let script = format!(
                "mkdir -p /opt; new=$(mktemp {UPLOAD}.XXXXXX); trap 'rm -f $new' EXIT; cat >$new; \
                test $(wc -c <$new) = {size}; chmod 700 $new; mv $new {UPLOAD}"
            );
            root.output(&script, tokio::fs::File::from_std(file)).await?;
            root.has_binary.set(true);
        }
        Ok(())
    }
}

pub async fn remove(root: &Root) {
    root.has_binary.set(false);
    let _ = within(REMOVAL_TIMEOUT, root.output(&format!("rm -f {UPLOAD}"), &b""[..])).await;
}
