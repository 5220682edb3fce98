//! Renews a control-plane host's certificates while the programs that use them keep running.

use std::time::{Duration, SystemTime};

use anyhow::Result;

use super::containers::Containers;
use super::process::Process;
use super::{LocalHost, keys_apart, systemd};
use crate::assets;
use crate::config::Component;
use crate::pki::{self, Policy, Renew};
use crate::util::files;
use crate::util::layout::host::TLS;
use crate::util::wait::off_thread;

/// Kubernetes' clients look for a new certificate every five minutes.
const CLIENT_RELOAD_TIME: Duration = Duration::from_secs(6 * 60);

/// Reissues this host's certificates. The keys stay, so no program ever reads a mismatched pair.
pub async fn renew(
    host: &LocalHost,
    renew: Renew,
    adjust: impl FnOnce(&mut Policy),
) -> Result<Vec<&'static str>> {
    let _only_renewal = super::await_lock("renewal").await?;
    let before = super::read_tls()?;
    let mut policy = Policy::of(&before)?;
    adjust(&mut policy);
    let mut tls = before.clone();
    let now = SystemTime::now();
    let issued = policy.issue(&mut tls, renew, now)?;
    tls.retain(|path, bytes| before.get(path) != Some(bytes));
    off_thread(move || {
        // In reverse order, a new key is written before its certificate.
        for (path, bytes) in tls.iter().rev() {
            files::write(format!("{TLS}/{path}"), bytes, assets::mode(path, bytes))?;
        }
        keys_apart::refresh()
    })
    .await?;
    // Servers reload at once. A client's open connections would outlive its old certificate.
    let expires_soon = |name| {
        issued.contains(&name)
            && !pki::certificate(&before, name)
                .is_ok_and(|old| old.not_after > now + CLIENT_RELOAD_TIME)
    };
    for (name, component) in [
        (pki::table::CONTROLLER_MANAGER, Component::ControllerManager),
        (pki::table::SCHEDULER, Component::Scheduler),
    ] {
        if expires_soon(name) {
            // At boot the runtime may not answer yet, and then no controller is running.
            let running = Containers::default().named(component.name()).await;
            running.into_iter().flatten().for_each(Process::kill);
        }
    }
    if expires_soon(pki::table::KUBELET) && host.own_kubelet {
        off_thread(|| systemd::restart_soon(systemd::KUBELET)).await?;
    }
    Ok(issued)
}
