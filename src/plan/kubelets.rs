//! New kubelets: which hosts need one, and all that can be checked before anything changes.

use anyhow::Result;

use crate::config::Version;
use crate::host::prepare::{KubeletRelease, Sources, checksum};
use crate::revision::RevisionData;
use crate::rollout::fleet::FleetHost;
use crate::rollout::{Step, Task};

#[derive(clap::Args, Default)]
#[command(about = None, long_about = None)]
pub struct KubeletSource {
    /// Have hosts download their programs from here, under the paths of the releases [default: for a new kubelet as at the last upgrade, or else as each host was installed]
    #[arg(long, value_name = "URL")]
    mirror: Option<String>,

    /// The new kubelet's checksum [default: the one published beside it]
    #[arg(long, value_name = "HEX", value_parser = checksum)]
    kubelet_sha256: Option<String>,
}

impl KubeletSource {
    pub fn check(&self) -> Result<()> {
        self.for_new_hosts().mirror().map(drop)
    }

    pub fn for_new_hosts(&self) -> Sources {
        let (mirror, kubelet_sha256) = (self.mirror.clone(), self.kubelet_sha256.clone());
        Sources { mirror, kubelet_sha256, ..Sources::default() }
    }

    /// The release that hosts must fetch. `None` if no host needs to be told about `version`.
    pub fn release(
        &self,
        version: &Version,
        current: &RevisionData,
        fleet: &[FleetHost],
    ) -> Option<KubeletRelease> {
        let last = current.kubelet_release.as_ref();
        let same = last.filter(|release| release.version == *version);
        let is_due = |host: &FleetHost| {
            host.owns_kubelet() && host.is_behind(version) && (host.can_change() || same.is_none())
        };
        // The last host may have taken the release just before the command was killed.
        let is_trying = |host: &FleetHost| {
            let turn = host.orders.turn.as_ref();
            let release = turn.and_then(|turn| turn.spec.revision.kubelet_release.as_ref());
            release.is_some_and(|release| release.version == *version && same.is_none())
        };
        fleet.iter().any(|host| is_due(host) || is_trying(host)).then(|| KubeletRelease {
            version: version.clone(),
            mirror: self.mirror.clone().or_else(|| last?.mirror.clone()),
            sha256: self.kubelet_sha256.clone().or_else(|| same?.sha256.clone()),
        })
    }
}

/// A warning for each kubelet that is behind `version`, but that the operator runs.
pub fn left_alone(fleet: &[FleetHost], version: &Version) -> Vec<String> {
    let theirs = fleet
        .iter()
        .filter(|host| host.settings.is_some() && !host.owns_kubelet() && host.is_behind(version));
    theirs.map(|host| format!("the kubelet of {} is older than {version}, and is left alone, as bootkube does not run it", host.name)).collect()
}

/// The steps before any kubelet changes: check the disruption budgets, and download the release.
pub fn preparation(release: &KubeletRelease, fleet: &[FleetHost]) -> [Step<'static>; 2] {
    let drained =
        fleet.iter().filter(|host| host.can_change() && host.needs_drain(&release.version));
    let budgets = Task::CheckBudgets(drained.map(|host| host.name.clone()).collect());
    [Step::Task(budgets), Step::FetchKubelet(release.clone())]
}

pub fn warning(release: &KubeletRelease, fleet: &[FleetHost]) -> Option<String> {
    let behind = fleet.iter().filter(|host| host.is_behind(&release.version));
    let is_over_http = match &release.mirror {
        Some(mirror) => mirror.starts_with("http:"),
        None => behind.flat_map(|host| &host.settings).any(|settings| settings.has_http_mirror),
    };
    (is_over_http && release.sha256.is_none()).then(|| {
        "over http, whoever can change a download can change its published checksum: give --kubelet-sha256".into()
    })
}
