//! Boot configs: a script, a unit that runs it until it succeeds, and the assets of one role.

mod bundle;
mod downloads;
mod format;
pub mod limits;
mod role;
mod worker;

use std::net::IpAddr;
use std::num::NonZero;

use anyhow::Result;
use url::Url;

pub use self::bundle::Bundle;
pub use self::downloads::Downloads;
pub use self::format::Format;
pub use self::role::BootRole;
use crate::util::files::Tree;
use crate::util::text::{join, sha256, shell_quote, unit_quote};

/// The templates name this folder too.
const FOLDER: &str = "/etc/bootkube";

const UNIT_TEMPLATE: &str = include_str!("../../../templates/userdata/bootkube-boot.service");
const BOOT_SCRIPT: &str = include_str!("../../../templates/userdata/boot.sh");

/// What a boot config puts on a host, in either format.
pub struct Boot {
    /// Relative to [`FOLDER`], and for root alone.
    files: Tree,
    unit: String,
}

impl Boot {
    /// `arguments` are those of the bootkube command that the host runs.
    pub fn new(arguments: &[String]) -> Self {
        let arguments = join(arguments.iter().map(|argument| unit_quote(argument)), " ");
        Self {
            files: Tree::from([("boot.sh".into(), without_comments(BOOT_SCRIPT).into())]),
            unit: without_comments(UNIT_TEMPLATE).replace("{{arguments}}", &arguments),
        }
    }

    pub fn carry(&mut self, bundle: &Bundle) {
        self.files.insert("assets.tgz".into(), bundle.bytes().into());
    }

    pub fn fetch(&mut self, bundle: &Bundle, url: &Url) {
        self.set("ASSETS_URL", url.as_str());
        self.set("ASSETS_SHA256", &sha256(bundle.bytes()));
    }

    /// Has the host close those addresses to all but root, before it runs any pod.
    pub fn guard_metadata(&mut self, addresses: &[IpAddr]) {
        self.set("METADATA", &join(addresses, ","));
    }

    /// Sets a variable for the script in a private file. In the unit, every user of the host could read it.
    fn set(&mut self, name: &str, value: &str) {
        let line = format!("{name}={}\n", shell_quote(value));
        self.files.entry("boot.env".into()).or_default().extend(line.bytes());
    }
}

const ZOPFLI_ROUNDS: NonZero<u64> = NonZero::new(3).unwrap();

/// Zopfli's output is a few hundred bytes smaller than zlib's, and AWS's limit leaves none to spare.
pub fn gzip(bytes: &[u8]) -> Result<Vec<u8>> {
    let options = zopfli::Options { iteration_count: ZOPFLI_ROUNDS, ..Default::default() };
    let mut gzipped = Vec::new();
    zopfli::compress(options, zopfli::Format::Gzip, bytes, &mut gzipped)?;
    Ok(gzipped)
}

/// Comments would cost a tenth of what AWS allows. Their lines stay, so line numbers still hold.
fn without_comments(text: &str) -> String {
    let is_comment = |line: &str| line.trim_start().starts_with("# ");
    text.split_inclusive('\n').map(|line| if is_comment(line) { "\n" } else { line }).collect()
}
