//! Writes a boot config in the format of cloud-init or of Ignition.

use anyhow::Result;
use base64::prelude::{BASE64_STANDARD, Engine};
use serde_json::json;

use super::{Boot, FOLDER, gzip};
use crate::host::systemd::BOOT;
use crate::util::files::PRIVATE;
use crate::util::layout::host::UNITS;
use crate::util::yaml;

#[derive(Clone, Copy, PartialEq, clap::ValueEnum)]
pub enum Format {
    /// For Debian, Ubuntu and most cloud images
    CloudInit,
    /// For Flatcar and Fedora CoreOS
    Ignition,
}

/// A file as a boot config embeds it.
struct Encoded {
    path: String,
    base64: String,
    gzipped: bool,
}

impl Format {
    pub fn write(self, boot: &Boot) -> Result<String> {
        let files = boot.files.iter().map(|(name, bytes)| encode(name, bytes));
        let files = files.collect::<Result<Vec<_>>>()?;
        match self {
            Self::CloudInit => cloud_init(&files, &boot.unit),
            Self::Ignition => Ok(ignition(&files, &boot.unit)),
        }
    }
}

fn encode(name: &str, bytes: &[u8]) -> Result<Encoded> {
    let compressed = gzip(bytes)?;
    let gzipped = compressed.len() < bytes.len();
    let base64 = BASE64_STANDARD.encode(if gzipped { &compressed } else { bytes });
    Ok(Encoded { path: format!("{FOLDER}/{name}"), base64, gzipped })
}

fn cloud_init(files: &[Encoded], unit: &str) -> Result<String> {
    let files = files.iter().map(|file| {
        json!({
            "path": file.path,
            "permissions": format!("0{PRIVATE:o}"),
            "encoding": if file.gzipped { "gz+b64" } else { "b64" },
            "content": file.base64,
        })
    });
    let unit = json!({"path": format!("{UNITS}/{BOOT}"), "content": unit});
    let config = json!({
        "write_files": files.chain([unit]).collect::<Vec<_>>(),
        // cloud-init must not wait: units that this one needs may be waiting for cloud-init.
        "runcmd": [format!("systemctl enable --now --no-block {BOOT}")],
    });
    Ok(format!("#cloud-config\n{}", yaml::to_string(&config)?))
}

fn ignition(files: &[Encoded], unit: &str) -> String {
    let files = files.iter().map(|file| {
        let mut contents = json!({"source": format!("data:;base64,{}", file.base64)});
        if file.gzipped {
            contents["compression"] = "gzip".into();
        }
        json!({"path": file.path, "mode": PRIVATE, "contents": contents})
    });
    let config = json!({
        // The newest version that every supported Flatcar accepts.
        "ignition": {"version": "3.3.0"},
        "storage": {"files": files.collect::<Vec<_>>()},
        "systemd": {"units": [{"name": BOOT, "enabled": true, "contents": unit}]},
    });
    format!("{config}\n")
}
