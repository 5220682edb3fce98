//! `bootkube rotate`

use std::path::PathBuf;
use std::time::SystemTime;

use anyhow::{Context, Result};
use clap::ValueEnum;
use clap::builder::{PossibleValue, PossibleValuesParser, TypedValueParser};

use crate::assets::render::sources::OwnFile;
use crate::ops::change::backup::Precaution;
use crate::ops::rotate::{Desk, Rotate, Wish};
use crate::pki::Pair;
use crate::pki::rotation::Subject;
use crate::util::error::refuse;
use crate::util::files::Tree;
use crate::util::span::Span;

#[derive(clap::Args)]
pub struct Args {
    /// Which keys
    #[arg(value_parser = what())]
    what: What,

    /// The cluster's assets, which get the new keys
    #[arg(long, value_name = "DIR", default_value = "assets")]
    asset_dir: PathBuf,

    /// The `secrets-dir` of those assets, if they have one
    #[arg(long, value_name = "DIR")]
    secrets_dir: Option<PathBuf>,

    /// A CA of your own to go to [default: a new one]
    #[arg(long, value_name = "FILE", requires = "ca_private_key_path")]
    ca_certificate_path: Option<PathBuf>,

    /// Its key
    #[arg(long, value_name = "FILE", requires = "ca_certificate_path")]
    ca_private_key_path: Option<PathBuf>,

    /// Wait for no pod or token that still needs an old key, as when that has leaked
    #[arg(long)]
    now: bool,

    /// Go on without these workers, which must then join again
    #[arg(long, value_name = "NAMES", value_delimiter = ',')]
    without: Vec<String>,

    /// Reach the API at this URL [default: the assets' endpoint]
    #[arg(long, value_name = "URL")]
    server: Option<String>,

    #[command(flatten)]
    precaution: Precaution,

    /// Do not ask first
    #[arg(long, short)]
    yes: bool,

    /// How long to wait for each host
    #[arg(long, value_name = "DURATION", default_value = "10m")]
    timeout: Span,
}

/// `None` for all.
#[derive(Clone)]
struct What(Option<Subject>);

fn what() -> impl TypedValueParser<Value = What> {
    let subjects = Subject::value_variants().iter().filter_map(Subject::to_possible_value);
    PossibleValuesParser::new(subjects.chain([PossibleValue::new("all")]))
        .map(|name| What(Subject::from_str(&name, false).ok()))
}

pub async fn run(args: Args) -> Result<()> {
    let wish = Wish { subject: args.what.0, own_ca: args.own_ca()? };
    let Args { asset_dir, secrets_dir, server, now, without, precaution, timeout, yes, .. } = args;
    let desk = Desk::new(asset_dir, secrets_dir, server)?;
    Rotate { desk, wish, now, without, precaution, timeout }.run(yes).await
}

impl Args {
    fn own_ca(&self) -> Result<Option<Pair>> {
        let Some((certificate, key)) =
            self.ca_certificate_path.as_ref().zip(self.ca_private_key_path.as_ref())
        else {
            return Ok(None);
        };
        if let Some(other) = self.what.0.filter(|&it| it != Subject::Ca) {
            refuse!("a CA of your own can only be the cluster's, and not {other}"; "rotate `ca` or `all` with it");
        }
        let read = |flag, path| OwnFile::read(flag, path, "", &Tree::new());
        let (ca, _) = read("ca-certificate-path", certificate)?
            .pair_with(&read("ca-private-key-path", key)?)?;
        let ca = ca.into_authority(SystemTime::now());
        ca.map(Some).with_context(|| format!("--ca-certificate-path {}", certificate.display()))
    }
}
