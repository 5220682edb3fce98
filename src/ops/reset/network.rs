//! Removes the routes, links and packet rules of the kubelet, kube-proxy and our pod networks.

use std::collections::BTreeSet;
use std::io::Write;
use std::path::Path;

use anyhow::{Context, Result};
use futures::TryStreamExt;

use crate::agent::bridge;
use crate::host::program::run;
use crate::host::service_routes;
use crate::util::{files, say};

const FLANNEL_CONFIG: &str = "/etc/cni/net.d/10-flannel.conflist";
const FLANNEL_LINKS: [&str; 3] = ["cni0", "flannel.1", "flannel-v6.1"];
const FLANNEL_FILES: [&str; 4] = [
    "/run/flannel",
    "/var/lib/cni/flannel",
    "/var/lib/cni/networks/flannel",
    "/opt/cni/bin/flannel",
];
const NFT_TABLES: [&str; 7] = [
    "inet bootkube",
    "inet bootkube-policies",
    "inet kube-network-policies",
    "ip kube-proxy",
    "ip6 kube-proxy",
    "ip flannel-ipv4",
    "ip6 flannel-ipv6",
];
const CHAIN_PREFIXES: [&str; 4] = ["KUBE-", "FLANNEL-", "CNI-HOSTPORT-", "CNI-DN-"];
/// Every back end is cleaned: kube-proxy picks its own, which may not be the host's default.
const IPTABLES: [&str; 6] = [
    "iptables-nft",
    "ip6tables-nft",
    "iptables-legacy",
    "ip6tables-legacy",
    "iptables",
    "ip6tables",
];

pub async fn remove() -> Result<()> {
    bridge::routes::set(&BTreeSet::new()).await?;
    service_routes::remove().await?;
    remove_link(bridge::LINK).await?;
    files::remove(bridge::CNI_CONFIG)?;
    if Path::new(FLANNEL_CONFIG).exists() {
        for link in FLANNEL_LINKS {
            remove_link(link).await?;
        }
        FLANNEL_FILES.into_iter().chain([FLANNEL_CONFIG]).try_for_each(files::remove)?;
    }
    match run("nft", &["list", "tables"]) {
        Ok(tables) => {
            for table in NFT_TABLES {
                if tables.lines().any(|line| line == format!("table {table}")) {
                    run("nft", &[&format!("delete table {table}")])?;
                }
            }
        }
        Err(_) => {
            say::warning("this host has no nft, so some packet rules may stay until it reboots")
        }
    }
    IPTABLES.into_iter().try_for_each(remove_chains)
}

async fn remove_link(name: &str) -> Result<()> {
    let netlink = crate::host::netlink()?;
    if let Ok(Some(link)) =
        netlink.link().get().match_name(name.to_owned()).execute().try_next().await
    {
        let removed = netlink.link().del(link.header.index).execute().await;
        removed.with_context(|| format!("cannot remove the link {name}"))?;
    }
    Ok(())
}

fn remove_chains(iptables: &str) -> Result<()> {
    let Ok(saved) = run(format!("{iptables}-save"), &[]) else { return Ok(()) };
    let changes = removal(&saved);
    if !changes.is_empty() {
        let mut file = tempfile::NamedTempFile::new()?;
        file.write_all(changes.as_bytes())?;
        run(format!("{iptables}-restore"), &["--noflush", &file.path().to_string_lossy()])?;
    }
    Ok(())
}

/// Input for `iptables-restore --noflush` that removes our chains and the jumps to them.
fn removal(saved: &str) -> String {
    let is_ours = |chain: &str| CHAIN_PREFIXES.iter().any(|prefix| chain.starts_with(prefix));
    let mut script = String::new();
    let mut table = "";
    let mut jumps = String::new();
    let mut chains = Vec::new();
    for line in saved.lines() {
        let words: Vec<&str> = line.split(' ').collect();
        match words[..] {
            [name] if name.starts_with('*') => table = name,
            [name, ..] if name.strip_prefix(':').is_some_and(is_ours) => chains.push(&name[1..]),
            ["-A", from, .., "-j" | "-g", to] if !is_ours(from) && is_ours(to) => {
                jumps += &format!("-D{}\n", &line[2..])
            }
            ["COMMIT"] if !chains.is_empty() => {
                let each = |verb| {
                    chains.iter().map(|chain| format!("{verb} {chain}\n")).collect::<String>()
                };
                script += &format!(
                    "{table}\n{}{}{}COMMIT\n",
                    std::mem::take(&mut jumps),
                    each("-F"),
                    each("-X")
                );
                chains.clear();
            }
            _ => {}
        }
    }
    script
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_our_chains_and_the_jumps_to_them_are_removed() {
        let saved = "*raw\n:OUTPUT ACCEPT [0:0]\nCOMMIT\n*nat\n:OUTPUT ACCEPT [0:0]\n:THEIRS - [0:0]\n:KUBE-A - [0:0]\n\
            -A OUTPUT -j THEIRS\n-A OUTPUT -m comment --comment \"a b\" -j KUBE-A\n-A KUBE-A -j RETURN\nCOMMIT\n";
        assert_eq!(
            removal(saved),
            "*nat\n-D OUTPUT -m comment --comment \"a b\" -j KUBE-A\n-F KUBE-A\n-X KUBE-A\nCOMMIT\n"
        );
    }
}
