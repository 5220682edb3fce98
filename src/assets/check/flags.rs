//! Checks each program's flags against the table: refuses what cannot work, and warns of the rest.

use std::path::Path;

use anyhow::{Context, Result};

use crate::assets::{Assets, Launch};
use crate::config::flags::{self, Rule};
use crate::config::node;
use crate::util::error::{Problems, refuse};
use crate::util::layout::{asset, host};

pub fn launches(assets: &Assets) -> Vec<Launch> {
    let pods = assets.manifests.iter().chain(&assets.static_pods).filter_map(Launch::of);
    pods.chain([Launch::of_kubelet(&assets.kubelet.unit)]).collect()
}

pub fn check(all: &[Launch], problems: &mut Problems) {
    for launch in all {
        for (pattern, rule) in flags::rules(launch.program) {
            // Without the flag, the data would go to the container's own folder.
            let is_required = matches!(rule, Rule::Stores);
            for flag in if is_required { vec![pattern.into()] } else { launch.given(pattern) } {
                problems.check(can_work(launch, &flag, rule, all));
            }
        }
    }
}

fn can_work(launch: &Launch, flag: &str, rule: Rule, all: &[Launch]) -> Result<()> {
    let Launch { program, file, .. } = launch;
    let items = launch.items(flag);
    // The value of a variable or of a systemd specifier is known only on the host.
    let mut literal =
        items.iter().map(|item| item.trim()).filter(|item| !item.contains(['$', '%']));
    match rule {
        Rule::Replaces(other) if launch.value(other).is_some() => {
            refuse!("{file} has {flag}, which {program} refuses beside {other}"; "remove one of them")
        }
        Rule::Clashes { beside, cure } => {
            let found: Option<Vec<_>> = beside.iter().map(|other| find(launch, other)).collect();
            if let Some([other, ..]) = found.as_deref() {
                refuse!("{file} has {flag}, which {program} refuses beside {other}"; "{cure}");
            }
        }
        Rule::Negates(other) => {
            if let Some(item) = launch.items(other).iter().find(|item| items.contains(item)) {
                refuse!("{file} has {item} in both {flag} and {other}"; "remove it from one of them");
            }
        }
        Rule::Distinct if (1..items.len()).any(|at| items[..at].contains(&items[at])) => refuse!(
            "{flag} in {file} has an item twice, which {program} refuses";
            "name each once: a repeated flag adds to the list"
        ),
        Rule::Runs { names: names @ [name, ..], job, is_vital: true } if !runs(&items, names) => {
            refuse!("{flag} in {file} leaves out {name}, which {job}"; "start the list with `*`, and do not turn {name} off")
        }
        Rule::Listens(url) if launch.omits_called(flag, url, all) => {
            refuse!("{flag} in {file} leaves out {url}, where {program} is called"; "add that URL to the list")
        }
        Rule::Stores | Rule::StoresByRename if !is_persistent(launch, flag, rule) => refuse!(
            "{flag} in {file} names no folder on a writable hostPath volume, so a restart would lose the cluster's data";
            "mount it from the host; `render --extra-arg {program}={flag}=/mnt/ssd/NAME` does so for a folder of its own"
        ),
        Rule::Labels => literal
            .try_for_each(|label| node::label(flag, "NODE", label).map(drop))
            .with_context(|| file.clone())?,
        // Unlike `join`, a kubelet takes a taint without an effect.
        Rule::Taints => literal
            .filter(|taint| taint.contains(':'))
            .try_for_each(|taint| node::taint(flag, taint).map(drop))
            .with_context(|| file.clone())?,
        _ => {}
    }
    Ok(())
}

/// The flag that matches `--name` or `--name=value`.
fn find(launch: &Launch, wanted: &str) -> Option<String> {
    let (pattern, value) = wanted.split_once('=').unwrap_or((wanted, "*"));
    let has_value = |flag: &String| launch.value(flag).is_some_and(|v| flags::matches(value, v));
    launch.given(pattern).into_iter().find(has_value)
}

/// The first mention of a controller decides, and `*` only if there is none.
fn runs(items: &[&str], names: &[&str]) -> bool {
    let mention = items.iter().find(|item| names.contains(&item.trim_start_matches('-')));
    let is_all = || items.iter().any(|item| *item == "*" || item.starts_with("$("));
    mention.map_or_else(is_all, |item| !item.starts_with('-'))
}

fn is_persistent(launch: &Launch, flag: &str, rule: Rule) -> bool {
    let is_set_elsewhere = launch.value("--config-file").is_some()
        || launch
            .value(flag)
            .map_or(launch.container.env_from.is_some(), |path| path.starts_with("$("));
    let mount = launch.store(flag, rule).and_then(|folder| launch.mount_of(folder));
    let Some(mount) = mount.filter(|mount| mount.read_only != Some(true)) else {
        return is_set_elsewhere;
    };
    let mut volumes = launch.pod.volumes.iter().flatten();
    is_set_elsewhere
        || volumes.any(|volume| volume.name == mount.name && volume.host_path.is_some())
}

pub fn warnings(launch: &Launch) -> Vec<String> {
    let mut warnings = Vec::new();
    for (pattern, rule) in flags::rules(launch.program) {
        let flags = match rule {
            // A flag that is not given lacks the item too.
            Rule::Holds(..) if !is_replaced(launch, pattern) => vec![pattern.into()],
            _ => launch.given(pattern),
        };
        for flag in flags {
            if let Some(concern) = concern(launch, &flag, rule) {
                warnings.push(format!("{flag} in {} {concern}", launch.file));
            }
        }
    }
    warnings
}

fn is_replaced(launch: &Launch, flag: &str) -> bool {
    flags::rules(launch.program).any(|(other, rule)| {
        matches!(rule, Rule::Replaces(old) if old == flag) && launch.value(other).is_some()
    })
}

fn concern(launch: &Launch, flag: &str, rule: Rule) -> Option<String> {
    let items = launch.items(flag);
    let has = |pattern: &&str| items.iter().any(|item| flags::matches(pattern, item));
    let paths = items.iter().map(Path::new).filter(|path| path.is_absolute());
    let mut mounts =
        paths.filter(|path| !path.starts_with("/dev")).map(|path| launch.mount_of(path));
    match rule {
        Rule::Catch(catch) => Some(format!("means that {catch}")),
        Rule::Holds(any @ [item, ..], job) if !any.iter().any(has) => {
            Some(format!("leaves out {item}, which {job}"))
        }
        Rule::Spares(item, job) if has(&item) => Some(format!("turns off {item}, which {job}")),
        Rule::Runs { names: names @ [name, ..], job, .. } if !runs(&items, names) => {
            Some(format!("leaves out {name}, which {job}"))
        }
        Rule::Reads if mounts.any(|mount| mount.is_none()) => {
            let cure = match launch.mount_of(host::FILES.as_ref()) {
                Some(_) => format!(
                    "put it in the assets' {}/ and name it as {}/NAME",
                    asset::FILES,
                    host::FILES
                ),
                None => "mount it with a patch".into(),
            };
            Some(format!("names a file outside every mount of the pod; {cure}"))
        }
        Rule::Writes if mounts.any(|mount| mount.is_none_or(|mount| mount.read_only == Some(true))) => {
            Some("names a file outside every writable mount of the pod; mount its folder with a patch".into())
        }
        _ => None,
    }
}
