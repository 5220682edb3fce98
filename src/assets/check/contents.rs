//! Checks that what one asset needs of another is there, and only once.

use std::collections::HashMap;

use anyhow::{Context, Result};
use k8s_openapi::api::core::v1::Pod;

use crate::assets::facts::Program;
use crate::assets::{Assets, Launch, etcd};
use crate::config::backups::{CREDENTIALS, SCHEDULE, Schedule};
use crate::config::credentials::BucketCredentials;
use crate::config::{Component, ETCD_CLIENT_PORT, LOCAL};
use crate::k8s::pod::Flags;
use crate::pki::readers;
use crate::pki::table::{CA, ETCD_CA, FRONT_PROXY_CA, SERVICE_ACCOUNT};
use crate::pki::{self, CA_SIGNER, CLUSTER_ID};
use crate::util::error::refuse;
use crate::util::layout::{ENCRYPTION, asset, host};
use crate::util::yaml;

pub fn storage_is_there(assets: &Assets) -> Result<()> {
    let api = Program::of(assets.daemon_set(Component::ApiServer)?)?;
    let file = &api.manifest.file;
    for manifest in &assets.static_pods {
        if manifest.kind() != "Pod" {
            refuse!("{manifest} is no Pod, and a kubelet runs nothing else"; "move it to {}/", asset::MANIFESTS);
        }
        if manifest.typed::<Pod>("")?.spec.is_none() {
            refuse!("{manifest} has no spec"; "add one");
        }
    }
    // An external etcd may be at that address too, but then the assets have no etcd CA of ours.
    let dials_ours = api.container.flag("--etcd-servers")
        == Some(&format!("https://{LOCAL}:{ETCD_CLIENT_PORT}"))
        && assets.tls.contains_key("etcd/ca.crt");
    if dials_ours && etcd(&assets.static_pods).is_none() {
        refuse!("{file} uses this host's etcd, but {}/ has no Pod etcd", asset::STATIC_MANIFESTS; "put etcd.yaml back, or run `bootkube render` again");
    }
    Ok(())
}

pub fn backups_can_be_taken(assets: &Assets) -> Result<()> {
    let place = |file| format!("{}/{file}", asset::FILES);
    let Some(schedule) = assets.files.get(SCHEDULE) else { return Ok(()) };
    let schedule: Schedule = yaml::parse(schedule).with_context(|| place(SCHEDULE))?;
    let credentials =
        assets.files.get(CREDENTIALS).map(|bytes| BucketCredentials::parse(bytes)).transpose();
    let credentials = credentials.with_context(|| place(CREDENTIALS))?;
    schedule.check(credentials.is_some()).with_context(|| place(SCHEDULE))
}

/// Checks only the rendered files: the user may bring a file of their own to the host in another way.
pub fn files_are_there(assets: &Assets) -> Result<()> {
    let api = Program::of(assets.daemon_set(Component::ApiServer)?)?;
    let tls = (host::TLS, asset::TLS, &assets.tls);
    let files = (host::FILES, asset::FILES, &assets.files);
    for (flag, (on_host, folder, tree), name) in [
        ("--encryption-provider-config", tls, ENCRYPTION),
        ("--audit-policy-file", files, "audit-policy.yaml"),
        ("--authentication-config", files, "authentication.yaml"),
    ] {
        if api.container.flag(flag) == Some(&format!("{on_host}/{name}"))
            && !tree.contains_key(name)
        {
            refuse!("{} needs {folder}/{name}, which is missing", api.manifest.file; "put it back, or run `bootkube render` again");
        }
    }
    Ok(())
}

/// A host would fail late without these keys, or make new ones that the assets know nothing of.
pub fn keys_are_there(assets: &Assets) -> Result<()> {
    let tls = &assets.tls;
    for name in [CA, FRONT_PROXY_CA].into_iter().chain(etcd(&assets.static_pods).map(|_| ETCD_CA)) {
        pki::signer(tls, name)?;
    }
    pki::key(tls, SERVICE_ACCOUNT).map(drop)
}

/// The controller manager exits unless its signing file holds exactly one certificate.
pub fn signer_stands_alone(assets: &Assets) -> Result<()> {
    let manager = Launch::of(assets.daemon_set(Component::ControllerManager)?);
    // `keys_are_there` reports a CA that cannot be read.
    let (Some(manager), Ok(trusted)) = (manager, pki::chain(&assets.tls, CA)) else {
        return Ok(());
    };
    let file = &manager.file;
    let bundle = format!("{}/{CA}.crt", host::TLS);
    let signer = format!("{}/{CA_SIGNER}", host::TLS);
    for flag in manager.given("--cluster-signing-*cert-file") {
        let path = manager.value(&flag);
        if path == Some(&bundle) && trusted.len() > 1 {
            refuse!(
                "{flag} in {file} takes one certificate, and tls/{CA}.crt holds {}", trusted.len();
                "set it to {signer}, as `bootkube render` does"
            );
        }
    }
    Ok(())
}

pub fn keys_are_mounted(assets: &Assets) -> Result<()> {
    let prefix = format!("{}/", host::TLS);
    for launch in assets.manifests.iter().chain(&assets.static_pods).filter_map(Launch::of) {
        let folder = readers::folder(launch.program);
        let mut paths =
            launch.pod.volumes.iter().flatten().filter_map(|volume| volume.host_path.as_ref());
        if !paths.any(|source| source.path.starts_with(&folder)) {
            continue;
        }
        for flag in launch.given("--*") {
            let file = launch.value(&flag).and_then(|path| path.strip_prefix(&prefix));
            if let Some(file) = file.filter(|file| !readers::is_for(launch.program, file)) {
                refuse!(
                    "{flag} in {} names tls/{file}, which {} does not get", launch.file, launch.program;
                    "give it a key of its own in files/, or patch its volume tls to mount all of {}", host::TLS
                );
            }
        }
    }
    Ok(())
}

pub fn cluster_has_an_id(assets: &Assets) -> Result<()> {
    // Without the file the id is the CA's hash, and `keys_are_there` checks the CA.
    if assets.tls.contains_key(CLUSTER_ID) {
        pki::cluster_id(&assets.tls)?;
    }
    Ok(())
}

pub fn names_can_be_signed(assets: &Assets) -> Result<()> {
    // A certificate that is missing is reported by whatever needs it.
    assets.pki_policy().map_or(Ok(()), |policy| policy.check_names(&assets.tls))
}

pub fn nothing_is_twice(assets: &Assets) -> Result<()> {
    for manifests in [&assets.manifests, &assets.static_pods] {
        let mut seen = HashMap::new();
        for manifest in manifests {
            if let Some(first) = seen
                .insert(manifest.identity(), manifest)
                .filter(|first| first.object != manifest.object)
            {
                refuse!("{first} is defined again, differently, in {}", manifest.file; "keep one of them");
            }
        }
    }
    Ok(())
}
