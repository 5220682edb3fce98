//! `bootkube certs`

use std::path::{Path, PathBuf};
use std::time::{Duration, SystemTime};

use anyhow::{Context, Result};
use serde::Serialize;
use serde_json::{Map, Value};

use super::Output;
use crate::assets;
use crate::config::Name;
use crate::host::{self, LocalHost, certificates, kubelet};
use crate::pki::{self, Certificate, Policy, Renew};
use crate::util::error::{Hint, refuse};
use crate::util::files::{self, Tree};
use crate::util::layout::asset;
use crate::util::span::Span;
use crate::util::text::{self, join};
use crate::util::{say, yaml};

const DAY: Duration = Duration::from_secs(24 * 60 * 60);

#[derive(clap::Subcommand)]
pub enum Command {
    /// List each certificate with its names and expiry; exits 1 if one is near its end
    Check {
        /// Check an asset directory [default: this host]
        #[arg(long, value_name = "DIR")]
        asset_dir: Option<PathBuf>,

        /// How near its end is too near [default: a tenth of its life, and 30d at most]
        #[arg(long, value_name = "DURATION")]
        within: Option<Span>,

        /// How to print them
        #[arg(long, short, value_name = "FORMAT", default_value = "table")]
        output: Output,
    },
    /// Reissue every certificate but the CAs, with the same keys
    Renew {
        /// Renew an asset directory, or the `secrets-dir` of one [default: this control-plane host]
        #[arg(long, value_name = "DIR")]
        asset_dir: Option<PathBuf>,

        /// Add these to the API server's names: IP=ADDRESS, DNS=NAME, or either bare
        #[arg(long, value_name = "NAMES", value_delimiter = ',')]
        api_server_alt_names: Vec<String>,
    },
}

pub async fn run(command: Command) -> Result<()> {
    match command {
        Command::Check { asset_dir, within, output } => check(asset_dir.as_deref(), within, output),
        Command::Renew { asset_dir, api_server_alt_names } => {
            let names =
                api_server_alt_names.iter().map(|name| Name::parse("--api-server-alt-names", name));
            renew(asset_dir.as_deref(), &names.collect::<Result<Vec<_>>>()?).await
        }
    }
}

#[derive(Serialize)]
struct ListedCertificate {
    name: String,
    subject: String,
    names: Vec<String>,
    expires: String,
    is_ca: bool,
    near_end: bool,
}

fn check(asset_dir: Option<&Path>, within: Option<Span>, output: Output) -> Result<()> {
    let now = SystemTime::now();
    let describe = |(name, cert): (String, Certificate)| ListedCertificate {
        near_end: cert.not_after
            < now + within.map_or((cert.lifetime() / 10).min(30 * DAY), |span| span.0),
        expires: text::date(cert.not_after),
        names: cert.names.iter().map(Name::to_string).collect(),
        subject: cert.common_name,
        is_ca: cert.is_ca,
        name,
    };
    let all: Vec<_> = pki::certificates(&asset_dir.map_or_else(tls_of_host, tls_of_assets)?)?
        .into_iter()
        .map(describe)
        .collect();
    let row = |cert: &ListedCertificate| {
        [cert.name.clone(), cert.expires.clone(), cert.subject.clone(), cert.names.join(",")]
    };
    match output {
        Output::Json => say::json(&all)?,
        Output::Table => say::data(say::table(
            ["CERTIFICATE", "EXPIRES", "SUBJECT", "NAMES"],
            all.iter().map(row).collect(),
        ))?,
    }
    let near: Vec<_> = all.iter().filter(|cert| cert.near_end).map(|cert| &cert.name).collect();
    if !near.is_empty() {
        refuse!("these are at or near their end: {}", join(near, ", "); "run `bootkube certs renew`, or for a CA `bootkube rotate`; docs/security.md says what to do about the rest");
    }
    Ok(())
}

/// Reads `tls/` of an asset directory, or of a `secrets-dir`, which has no manifests.
fn tls_of_assets(dir: &Path) -> Result<Tree> {
    let read =
        if dir.join(asset::TLS).is_dir() { assets::read_secrets } else { assets::read_files };
    Ok(files::subtree(&read(dir)?, asset::TLS))
}

fn tls_of_host() -> Result<Tree> {
    let hint = "to check an asset directory, give --asset-dir";
    LocalHost::load()
        .ok()
        .flatten()
        .context("this is not a host of a cluster, or you are not root")
        .hint(hint)?;
    let mut tls = host::read_tls()?;
    for (name, path) in [
        ("kubelet-serving.crt", kubelet::SERVING_CERTIFICATE),
        ("kubelet.crt", kubelet::CLIENT_CERTIFICATE),
    ] {
        if let Some(bytes) = files::read_if_present(path)? {
            tls.entry(name.into()).or_insert(bytes);
        }
    }
    Ok(tls)
}

async fn renew(asset_dir: Option<&Path>, names: &[Name]) -> Result<()> {
    let issued = match asset_dir {
        Some(dir) => {
            let mut policy = Policy::of(&tls_of_assets(dir)?)?;
            policy.subjects.api.extend(names.iter().cloned());
            let issued = assets::renew(dir, &policy, Renew::All, SystemTime::now())?;
            remember_names(dir, names)?;
            issued
        }
        None => {
            let add_names = |policy: &mut Policy| policy.subjects.api.extend(names.iter().cloned());
            certificates::renew(&LocalHost::load_control_plane()?.0, Renew::All, add_names).await?
        }
    };
    say::note(format_args!("Renewed {}.", issued.join(", ")));
    Ok(())
}

/// Adds the names to the saved settings, so that rendering from those keeps them.
fn remember_names(dir: &Path, names: &[Name]) -> Result<()> {
    let Some(bytes) =
        files::read_if_present(dir.join(asset::SETTINGS))?.filter(|_| !names.is_empty())
    else {
        return Ok(());
    };
    let mut settings: Map<String, Value> = yaml::parse(&bytes).context(asset::SETTINGS)?;
    let known = settings.entry("api-server-alt-names").or_insert(Value::Array(Vec::new()));
    let mut all = known.as_array().cloned().unwrap_or_else(|| vec![known.clone()]);
    for name in names.iter().map(|name| Value::from(name.to_string())) {
        if !all.contains(&name) {
            all.push(name);
        }
    }
    *known = all.into();
    assets::update(dir, [(asset::SETTINGS.to_owned(), yaml::to_string(&settings)?.into())].into())
}
