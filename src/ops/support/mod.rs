//! `bootkube support`: collects all that it can into one archive, and lists the rest in `missing.txt`.

mod cluster;
mod host;
mod scrub;

use std::collections::BTreeMap;
use std::path::PathBuf;

use anyhow::{Context, Result};
use flate2::Compression;
use flate2::write::GzEncoder;
use serde::Serialize;

use self::scrub::Scrubber;
use super::status::Overview;
use crate::host::LocalHost;
use crate::host::agent::Build;
use crate::k8s::Access;
use crate::util::error::{Hint, describe, refuse};
use crate::util::files::{self, PRIVATE};
use crate::util::{say, yaml};

const LOG_LINES: u16 = 2000;

#[derive(clap::Args)]
pub struct Args {
    /// The file to write, a gzipped tar
    #[arg(long, short, value_name = "FILE")]
    output: PathBuf,

    #[command(flatten)]
    access: Access,
}

#[derive(Default)]
struct SupportBundle {
    files: BTreeMap<String, String>,
    missing: Vec<String>,
    scrubber: Scrubber,
}

pub async fn run(Args { output, access }: Args) -> Result<()> {
    if output.as_os_str() == "-" || (output.exists() && !output.is_file()) {
        refuse!("--output {} is not a file", output.display(); "give a path such as support.tar.gz");
    }
    let mut bundle = SupportBundle::default();
    let here = LocalHost::load().and_then(|host| host.context("it is not part of a cluster"));
    let here = bundle.or_missing("this host", here);
    if let Some(here) = &here {
        host::collect(&mut bundle, here);
    }
    match cluster::collect(&mut bundle, &access).await {
        Err(error) if here.is_none() => {
            return Err(error).hint("run it with sudo on a host, where it needs no API");
        }
        outcome => drop(bundle.or_missing("the cluster", outcome)),
    }
    bundle.add_yaml("status", Overview::gather(&access).await);
    bundle.add_yaml("bootkube", Build::this());
    bundle.files.insert("missing.txt".into(), bundle.missing.concat());
    files::write_with(&output, PRIVATE, |file| bundle.write(file))?;
    say::note(format_args!(
        "Wrote {} files to {}. They name hosts and addresses, so look before you share them.",
        bundle.files.len(),
        output.display()
    ));
    Ok(())
}

impl SupportBundle {
    fn or_missing<T>(&mut self, what: &str, found: Result<T>) -> Option<T> {
        found.map_err(|error| self.missing.push(format!("{what}: {}\n", describe(&error)))).ok()
    }

    fn add(&mut self, name: &str, text: Result<String>) {
        let text = self.or_missing(name, text);
        self.files.extend(text.map(|text| (name.into(), text)));
    }

    fn add_yaml(&mut self, name: &str, value: Result<impl Serialize>) {
        let text = value.and_then(|value| {
            let mut value = serde_json::to_value(value)?;
            self.scrubber.prune(&mut value);
            yaml::to_string(&value)
        });
        self.add(&format!("{name}.yaml"), text);
    }

    /// Scrubs only at the end, as a secret learnt from one file may also appear in an earlier one.
    fn write(&self, file: &mut std::fs::File) -> Result<()> {
        let mut archive = tar::Builder::new(GzEncoder::new(file, Compression::default()));
        let scrub = self.scrubber.finish()?;
        for (name, text) in &self.files {
            let mut header = tar::Header::new_gnu();
            let text = scrub(text);
            header.set_size(text.len() as u64);
            header.set_mode(PRIVATE);
            header.set_mtime(std::time::UNIX_EPOCH.elapsed()?.as_secs());
            let path = format!("bootkube-support/{name}");
            archive.append_data(&mut header, path, text.as_bytes())?;
        }
        Ok(archive.into_inner()?.finish().map(drop)?)
    }
}
