//! New kubelets: which hosts need one, and all that can be checked before anything changes.

use anyhow::Result;

use super::drain;
use super::fleet::{self, Host};
use super::turns::Turns;
use crate::cluster::turn::Fetch;
use crate::config::Version;
use crate::host::prepare::{KubeletRelease, Sources, checksum};
use crate::revision::Revision;
use crate::util::error::Hint;
use crate::util::{random, say};

/// So that the mirror is not swamped.
const DOWNLOADS: usize = 50;

#[derive(clap::Args, Default)]
#[command(about = None, long_about = None)]
pub struct KubeletSource {
    /// Have hosts download a new kubelet from here, under the path of its release [default: as at the last upgrade, or else as each host was installed]
    #[arg(long, value_name = "URL")]
    mirror: Option<String>,

    /// The new kubelet's checksum [default: the one published beside it]
    #[arg(long, value_name = "HEX", value_parser = checksum)]
    kubelet_sha256: Option<String>,
}

impl KubeletSource {
    pub fn check(&self) -> Result<()> {
        Sources { mirror: self.mirror.clone(), ..Sources::default() }.mirror().map(drop)
    }

    /// `None` if no host that could take `version` needs to be told to.
    pub fn release(
        &self,
        version: &Version,
        current: &Revision,
        fleet: &[Host],
    ) -> Option<KubeletRelease> {
        let last = current.kubelet_release.as_ref();
        let same = last.filter(|it| it.version == *version);
        let is_due = |it: &Host| {
            it.owns_kubelet() && it.is_behind(version) && (it.can_change() || same.is_none())
        };
        // The last host may have taken it just before the command was killed.
        let is_trying = |it: &Host| {
            let release =
                it.orders.turn.as_ref().and_then(|it| it.spec.revision.kubelet_release.as_ref());
            release.is_some_and(|it| it.version == *version && same.is_none())
        };
        fleet.iter().any(|it| is_due(it) || is_trying(it)).then(|| KubeletRelease {
            version: version.clone(),
            mirror: self.mirror.clone().or_else(|| last?.mirror.clone()),
            sha256: self.kubelet_sha256.clone().or_else(|| same?.sha256.clone()),
        })
    }
}

/// Of each kubelet that is behind, but is the operator's.
pub fn left_alone(fleet: &[Host], version: &Version) -> Vec<String> {
    let theirs = fleet
        .iter()
        .filter(|it| it.settings.is_some() && !it.owns_kubelet() && it.is_behind(version));
    theirs.map(|it| format!("the kubelet of {} is older than {version}, and is left alone, as bootkube does not run it", it.name)).collect()
}

pub async fn prepare(turns: &Turns<'_>, release: &KubeletRelease, fleet: &[Host]) -> Result<()> {
    let client = turns.client;
    let version = &release.version;
    let behind: Vec<_> = fleet
        .iter()
        .filter(|it| it.can_change() && it.owns_kubelet() && it.is_behind(version))
        .collect();
    let drained = behind.iter().filter(|it| drain::is_needed(it, version)).map(|it| &*it.name);
    drain::check_budgets(client, &drained.collect::<Vec<_>>()).await?;

    let is_over_http = match &release.mirror {
        Some(mirror) => mirror.starts_with("http:"),
        None => behind.iter().flat_map(|host| &host.settings).any(|host| host.has_http_mirror),
    };
    if is_over_http && release.sha256.is_none() {
        say::warning(
            "over http, whoever can change a download can change its published checksum: give --kubelet-sha256",
        );
    }
    say::step(format_args!("downloading the kubelet {version} on {} hosts", behind.len()));
    let fetch = Fetch { id: random::hex::<8>()?, release: release.clone() };
    for hosts in behind.chunks(DOWNLOADS) {
        let ask = async |fetch: Option<&Fetch>| {
            for host in hosts {
                fleet::order(client, &host.name, "fetch", fetch, turns.deadline()).await?;
            }
            anyhow::Ok(())
        };
        ask(Some(&fetch)).await?;
        let outcome = turns.await_answers(hosts, &fetch.id, |it| &it.fetch).await;
        ask(None).await?;
        outcome
            .hint("check --mirror and --kubelet-sha256, and that the hosts reach that server")?;
    }
    Ok(())
}
