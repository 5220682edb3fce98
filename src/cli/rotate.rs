//! `bootkube rotate`

use std::path::PathBuf;
use std::time::SystemTime;

use anyhow::{Context, Result};
use clap::ValueEnum;
use clap::builder::{PossibleValue, PossibleValuesParser, TypedValueParser};
use kube::Client;

use super::backup_first::BackupFirst;
use crate::assets::render::sources::OwnFile;
use crate::cluster::ClusterKey;
use crate::k8s;
use crate::pki::Pair;
use crate::pki::rotation::{self, Phase, Subject};
use crate::plan::Found;
use crate::plan::rotate::RotateRequest;
use crate::revision::RevisionData;
use crate::rollout::Runner;
use crate::rollout::live::{Credentials, KeyFolders, Live, OldPods};
use crate::util::error::{Hint, describe, hint_of, refuse};
use crate::util::files::Tree;
use crate::util::say;
use crate::util::span::Span;
use crate::util::text::join;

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
    backup_first: BackupFirst,

    /// Do not ask first
    #[arg(long, short)]
    yes: bool,

    /// How long to wait for each host
    #[arg(long, value_name = "DURATION", default_value = "10m")]
    timeout: Span,
}

/// `None` stands for `all`.
#[derive(Clone)]
struct What(Option<Subject>);

fn what() -> impl TypedValueParser<Value = What> {
    let subjects = Subject::value_variants().iter().filter_map(Subject::to_possible_value);
    PossibleValuesParser::new(subjects.chain([PossibleValue::new("all")]))
        .map(|name| What(Subject::from_str(&name, false).ok()))
}

pub async fn run(args: Args) -> Result<()> {
    let request = RotateRequest {
        subject: args.what.0,
        own_ca: args.own_ca()?,
        now: args.now,
        without: args.without.into_iter().collect(),
        backs_up: args.backup_first.backs_up(),
    };
    let folders = &KeyFolders::new(args.asset_dir, args.secrets_dir, args.server)?;
    let client = &k8s::greeted(folders.sign_in().await?).await?;
    let work = async |runner: &Runner<Live>| {
        if let Some(earlier) = runner.finish_undo().await? {
            say::warning(describe(&earlier));
        }
        runner.journal().check_may_begin(&request.command())?;
        let found = Found::in_cluster(client).await?;
        let (current, begun) = open_revisions(client, &found, &folders.tls()?).await?;
        let phases = request.phases(&current, begun)?;
        let plan = request.plan(&found, &current, &phases)?;
        let listed = join(phases.revisions.iter().map(|(phase, _)| format!("  {phase}\n")), "");
        say::data(format!("Rotate {}:\n{listed}", join(&phases.subjects, ", ")))?;
        say::confirm(args.yes, "Whatever the old keys have signed will be refused.").await?;
        let outcome = runner.run_in_history(&plan).await;
        let old_pods = outcome
            .as_ref()
            .err()
            .and_then(|error| Some((error.downcast_ref::<OldPods>()?, hint_of(error)?)));
        match old_pods.filter(|(pods, _)| pods.phase == Phase::End) {
            Some((pods, hint)) => {
                say::note("The keys are rotated, and the old ones are refused.");
                say::warning(format_args!("the last phase waits: {pods}"));
                say::note(hint);
                Ok(())
            }
            None => outcome.map(|()| {
                say::note("The keys are rotated, and the old ones are refused. Take a new backup.")
            }),
        }
    };
    Live::new(client.clone(), Credentials::Ca(folders), args.timeout).hold("rotate", work).await
}

/// Decrypts the cluster's revision, and any turn that an interrupted run left on a control-plane host.
/// `tls` holds the assets' keys, which may be one phase behind the cluster's.
async fn open_revisions(
    client: &Client,
    found: &Found,
    tls: &Tree,
) -> Result<(RevisionData, Option<RevisionData>)> {
    let key = &ClusterKey::of(tls)?;
    let cure = "use the cluster's own: a control-plane host has them in /etc/kubernetes/tls";
    if !found.published.recipients.contains(&key.recipient()) {
        refuse!("the assets have another CA than the cluster"; "{cure}");
    }
    let current = found.published.open(client, key).await.hint("run the command again")?;
    let others = rotation::differences(tls, &current.private()?.tls);
    if !others.is_empty() && current.keys.phase() <= Some(Phase::Begin) {
        refuse!("the assets have other keys than the cluster: {}", join(others, ", "); "{cure}");
    }
    let mut control_plane = found.fleet.iter().filter(|host| host.on_control_plane);
    let begun = match control_plane.find_map(|host| host.orders.turn.as_ref()) {
        Some(turn) => turn.spec.open(client, key).await.ok(),
        None => None,
    };
    Ok((current, begun))
}

impl Args {
    fn own_ca(&self) -> Result<Option<Pair>> {
        let Some((certificate, key)) =
            self.ca_certificate_path.as_ref().zip(self.ca_private_key_path.as_ref())
        else {
            return Ok(None);
        };
        if let Some(other) = self.what.0.filter(|&subject| subject != Subject::Ca) {
            refuse!("a CA of your own can only be the cluster's, and not {other}"; "rotate `ca` or `all` with it");
        }
        let read = |flag, path| OwnFile::read(flag, path, "", &Tree::new());
        let (ca, _) = read("ca-certificate-path", certificate)?
            .pair_with(&read("ca-private-key-path", key)?)?;
        let ca = ca.into_authority(SystemTime::now());
        ca.map(Some).with_context(|| format!("--ca-certificate-path {}", certificate.display()))
    }
}
