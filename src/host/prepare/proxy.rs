//! Hands this command's HTTP proxy on to containerd, which pulls the images. The agent's unit reads it too.

use std::env;

use anyhow::Result;

use crate::host::install::Install;
use crate::host::preflight::Needs;
use crate::host::{LocalHost, program, systemd};
use crate::util::files::{PRIVATE, PUBLIC};
use crate::util::layout::host::UNITS;
use crate::util::say;
use crate::util::text::{join, shell_quote};

/// A proxy's URL may hold a password, and any user can read a unit's own variables.
const VARIABLES: &str = "/etc/containerd/bootkube-proxy.env";

/// Returns whether a file changed.
pub fn pass_on(host: &mut LocalHost, needs: &Needs) -> Result<bool> {
    let proxies = ["HTTP_PROXY", "HTTPS_PROXY"].map(|name| Some((name, variable(name)?)));
    let mut variables: Vec<_> = proxies.into_iter().flatten().collect();
    if variables.is_empty() || containerd_has_proxy()? {
        return Ok(false);
    }
    // CNI plugins inherit these variables, and some call the API at its Service's address.
    let domain = &needs.kubelet.cluster_domain;
    let direct = variable("NO_PROXY")
        .into_iter()
        .chain([format!("localhost,127.0.0.0/8,::1,.svc,.{domain}")])
        .chain([join(&needs.network.ranges, ","), join(host.node.addresses(), ",")]);
    variables.push(("NO_PROXY", join(direct, ",")));

    let lines = variables.iter().map(|(name, value)| format!("{name}={}\n", shell_quote(value)));
    let drop_in = format!("{UNITS}/{}.d/bootkube-proxy.conf", systemd::CONTAINERD);
    let mut install = Install::default();
    install.add(VARIABLES, lines.collect::<String>(), PRIVATE);
    install.add(&drop_in, format!("[Service]\nEnvironmentFile={VARIABLES}\n"), PUBLIC);
    let is_changed = install.commit(host)?;
    if is_changed {
        say::step(format_args!("gave containerd the HTTP proxy, in {drop_in}"));
    }
    Ok(is_changed)
}

fn variable(name: &str) -> Option<String> {
    let spellings = [name.to_owned(), name.to_lowercase()];
    spellings.iter().filter_map(|name| env::var(name).ok()).find(|value| !value.is_empty())
}

fn containerd_has_proxy() -> Result<bool> {
    let environment =
        program::run("systemctl", &["show", "--property=Environment", systemd::CONTAINERD]);
    Ok(environment?.to_uppercase().contains("_PROXY="))
}
