//! `upgrade`: another Kubernetes version with no assets, by changing only images and programs.

use anyhow::Result;
use k8s_openapi::api::core::v1::Container;
use serde_json::{Map, Value, json};

use super::Found;
use super::found::{check_admission, hosts_step};
use super::programs::{self, NextPrograms};
use crate::config::mirror::Mirror;
use crate::config::programs::{HostProgram, Supply};
use crate::config::{Version, image_numbers, split_image};
use crate::etcd;
use crate::revision::RevisionData;
use crate::rollout::fleet::FleetHost;
use crate::rollout::live::images::Images;
use crate::rollout::live::workload::RunningWorkload;
use crate::rollout::workload::Write;
use crate::rollout::{BackupPurpose, Plan, Step, Task, WorkloadChange};
use crate::util::error::{describe, refuse};
use crate::util::say;

/// The images that have Kubernetes' version. The bridge network runs in kube-proxy's.
const VERSIONED: [&str; 4] =
    ["kube-apiserver", "kube-controller-manager", "kube-scheduler", "kube-proxy"];
const COREDNS: &str = "coredns";

pub struct UpgradeRequest<'a> {
    pub target: Version,
    /// If set, etcd, CoreDNS and the hosts' programs are upgraded too. It holds what the flags say.
    pub kubelets: Option<&'a Supply>,
    pub backs_up: bool,
}

pub struct Upgrade {
    pub plan: Plan<'static>,
    /// The text that shows each old and new version.
    pub tables: String,
    pub warnings: Vec<String>,
}

/// A container whose image changes.
struct NewImage<'a> {
    list: &'static str,
    container: &'a str,
    from: &'a String,
    to: String,
}

impl UpgradeRequest<'_> {
    pub fn command(&self) -> String {
        let rest = if self.kubelets.is_some() { " --kubelets" } else { "" };
        format!("upgrade --kubernetes-version {}{rest}", self.target)
    }

    pub fn is_resumed(&self, found: &Found) -> bool {
        found.journal.unfinished.as_ref().is_some_and(|rollout| rollout.command == self.command())
    }

    pub fn plan(&self, found: &Found) -> Result<Upgrade> {
        let (target, fleet) = (&self.target, &found.fleet);
        check_skew(&found.version()?, target, fleet)?;
        let mut warnings = Vec::new();
        let mut images = Images::default();
        let (mut daemon_set_rows, mut program_rows) = (Vec::new(), Vec::new());

        let current = &found.published.revision;
        let mut revision = current.clone();
        let mut changes = Vec::new();
        if let Some([from, to]) = self.new_etcd(current, &mut warnings) {
            images.add_for_control_plane(fleet, &to);
            revision.etcd_image = Some(to.clone());
            changes.push(hosts_step("etcd", current, &revision, false));
            program_rows.push(["etcd".into(), from, to]);
        }
        for running in &found.workloads {
            let new = self.new_images(running);
            let is_dns = running.workload.name == COREDNS;
            if let Some(first) = new.first() {
                let rows = if is_dns { &mut program_rows } else { &mut daemon_set_rows };
                rows.push([running.workload.name.clone(), first.from.clone(), first.to.clone()]);
            }
            if !new.is_empty()
                || (self.is_resumed(found) && found.journal.is_changing(&running.workload))
            {
                images.add(running, new.iter().map(|image| &image.to), &running.pod);
                changes.push(workload_step(running, &new));
            }
        }
        let mut steps = vec![Step::Task(Task::CheckAgents), check_admission(&changes)];
        let backs_up = self.backs_up && !changes.is_empty() && !self.is_resumed(found);
        let hold = Some(target.clone()).filter(|_| self.kubelets.is_none());
        let sets_hold = self.kubelets.is_some() || !changes.is_empty();

        if let Some(flags) = self.kubelets {
            let behind = fleet.iter().filter(|host| host.is_behind(target));
            warnings.extend(
                behind.filter_map(FleetHost::warning).chain(programs::left_alone(fleet, target)),
            );
            // With no assets at hand, the versions that the config holds are known from the revision.
            let mut pins =
                Supply { programs: current.supply.programs.clone(), ..Supply::default() };
            pins.programs.retain(|_, setting| setting.version.is_some());
            let next = NextPrograms::of(&pins.overlaid(flags), Some(target), current, fleet);
            warnings.extend(next.warnings(fleet));
            let has_images =
                Mirror::parse(next.supply.mirror.as_deref())?.is_offline() && !changes.is_empty();
            steps.extend(next.check(fleet));
            steps.extend(
                next.fetching(fleet, |_| has_images).map(|fetching| Step::Fetch(fetching.into())),
            );
            if next.changes(current) {
                let mut upgraded = revision.clone();
                next.apply_to(&mut upgraded);
                changes.push(hosts_step(next.subject(), &revision, &upgraded, false));
            }
            for (host, from, release) in next.rows(fleet) {
                let to = if release.program == HostProgram::Kubelet {
                    target.to_string()
                } else {
                    release.version
                };
                program_rows.push([format!("{} of {}", release.program, host.name), from, to]);
            }
        }
        steps.push(Step::Task(Task::PullImages(images)));
        steps.extend(backs_up.then_some(Step::Task(Task::BackUp(BackupPurpose::BeforeChange))));
        steps.extend(sets_hold.then_some(Step::HoldKubelets(hold)));
        steps.extend(changes);

        let mut tables = match daemon_set_rows.is_empty() {
            true => format!("Every image is at {target} already.\n"),
            false => say::table(["DAEMONSET", "FROM", "TO"], daemon_set_rows),
        };
        if !program_rows.is_empty() {
            tables += &format!("\n{}", say::table(["PROGRAM", "FROM", "TO"], program_rows));
        }
        Ok(Upgrade { plan: found.plan(self.command(), steps), tables, warnings })
    }

    fn new_etcd(&self, current: &RevisionData, warnings: &mut Vec<String>) -> Option<[String; 2]> {
        let from = current.etcd_image.as_ref().filter(|_| self.kubelets.is_some())?;
        let to = newer(from, self.target.release().etcd)?;
        if let Err(refusal) = etcd::version::check_step(from, &to) {
            warnings.push(format!("etcd is left alone: {}", describe(&refusal)));
            return None;
        }
        Some([from.clone(), to])
    }

    /// The operator's sidecars are left alone.
    fn new_images<'a>(&self, running: &'a RunningWorkload) -> Vec<NewImage<'a>> {
        let name = running.workload.name.as_str();
        let new_image = |(list, container): (&'static str, &'a Container)| {
            let from = container.image.as_ref()?;
            let repository = split_image(from).0;
            let is_main = container.name == name;
            let is_versioned = (is_main && VERSIONED.contains(&name))
                || VERSIONED.iter().any(|image| repository.ends_with(&format!("/{image}")));
            let to = if is_versioned && Version::of_image(from)? != self.target {
                format!("{repository}:{}", self.target.tag())
            } else if is_main && name == COREDNS && self.kubelets.is_some() {
                newer(from, self.target.release().coredns)?
            } else {
                return None;
            };
            Some(NewImage { list, container: &container.name, from, to })
        };
        running.containers().filter_map(new_image).collect()
    }
}

pub fn check_skew(current: &Version, target: &Version, fleet: &[FleetHost]) -> Result<()> {
    if target.minor > current.minor.saturating_add(1) {
        refuse!("going from {current} to {target} would skip a minor version"; "upgrade to a v1.{} release first", current.minor + 1);
    }
    if target.minor < current.minor {
        refuse!(
            "Kubernetes cannot go back from {current} to {target}";
            "to return to 1.{}, run `bootkube recover` with a backup from before the upgrade", target.minor
        );
    }
    for host in fleet {
        if let Some(version) = &host.kubelet
            && !version.may_serve_under(target)
        {
            refuse!("the kubelet of {} is {version}, which may not run under {target}", host.name; "upgrade that kubelet first");
        }
    }
    Ok(())
}

fn workload_step<'a>(running: &RunningWorkload, images: &[NewImage]) -> Step<'a> {
    let write = |image_of: fn(&NewImage) -> String| {
        let mut pod = Map::new();
        for image in images {
            if let Value::Array(list) = pod.entry(image.list).or_insert(json!([])) {
                list.push(json!({"name": image.container, "image": image_of(image)}));
            }
        }
        Write::Template(json!({"spec": pod}))
    };
    Step::Workload(WorkloadChange {
        workload: running.workload.clone(),
        write: write(|image| image.to.clone()),
        before: Some(write(|image| image.from.clone())),
        was_well: running.is_well,
    })
}

/// `image` with the tag of the version table, if that is newer.
fn newer(image: &str, in_table: &str) -> Option<String> {
    let to = format!("{}:{}", split_image(image).0, split_image(in_table).1?);
    (image_numbers(image)? < image_numbers(in_table)?).then_some(to)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn one_minor_forward_or_any_patch_is_allowed_if_every_kubelet_may_serve() {
        let allows = |target: &str, kubelet: &str| {
            let host = FleetHost { kubelet: kubelet.parse().ok(), ..FleetHost::default() };
            check_skew(&"1.33.4".parse().unwrap(), &target.parse().unwrap(), &[host]).is_ok()
        };
        assert!(["1.33.1", "1.33.9", "1.34.0"].iter().all(|target| allows(target, "1.31.0")));
        assert!(!allows("1.35.0", "1.33.4") && !allows("1.32.9", "1.32.0"));
        assert!(!allows("1.34.0", "1.30.9"));
    }

    #[test]
    fn an_image_keeps_its_registry_and_never_goes_back() {
        let to = |image| newer(image, "etcd:3.6.14-0");
        assert_eq!(to("mirror.test:5000/etcd:3.6.5-0").unwrap(), "mirror.test:5000/etcd:3.6.14-0");
        assert_eq!(["etcd:3.6.14-1", "etcd:v3.7.0", "etcd:ours"].map(to), [None, None, None]);
    }
}
