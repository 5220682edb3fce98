//! The resolv.conf that a kubelet hands to CoreDNS, which forwards to the name servers in it.

use std::net::IpAddr;
use std::path::Path;

use anyhow::{Result, bail, ensure};

use super::install::Install;
use crate::assets::KubeletConfig;
use crate::util::error::{Hint, refuse};
use crate::util::files;

/// A kubelet's default.
const SYSTEM: &str = "/etc/resolv.conf";
/// The operator's choice for this host.
const OVERRIDE: &str = "/etc/kubernetes/resolv.conf";
/// In order of preference. systemd-resolved, NetworkManager and Debian's dnsmasq put a stub on loopback in
/// [`SYSTEM`], and each lists the real servers in a file of its own.
const CANDIDATES: [&str; 4] = [
    "/run/systemd/resolve/resolv.conf",
    SYSTEM,
    "/run/NetworkManager/no-stub-resolv.conf",
    "/run/dnsmasq/resolv.conf",
];
/// A kubelet ignores any further name servers.
const MAX_SERVERS: usize = 3;

/// The file for a kubelet that bootkube runs, unless the kubelet's default is the right one.
pub fn choose(config: &KubeletConfig) -> Option<&'static str> {
    if Path::new(OVERRIDE).exists() {
        return Some(OVERRIDE);
    }
    Some(best_of(&CANDIDATES, &config.cluster_dns)).filter(|&file| file != SYSTEM)
}

/// Whether no file names any name server.
pub fn has_none() -> bool {
    let is_empty = |file: &&str| {
        let (config, _) =
            resolv_conf::Config::parse_with_errors(&files::read(file).unwrap_or_default());
        config.nameservers.is_empty()
    };
    CANDIDATES.iter().chain([&OVERRIDE]).all(is_empty)
}

/// CoreDNS does not start with no server to forward to, so it gets one that never answers.
pub fn add_stand_in(install: &mut Install) {
    let text = "# This host has no name server. The address is one that is kept for documentation.\nnameserver 192.0.2.53\n";
    install.add(OVERRIDE, text, files::PUBLIC);
}

/// Refuses a host on which CoreDNS would have no server to forward to, or would forward to itself.
pub fn check(config: &KubeletConfig, own_kubelet: bool) -> Result<()> {
    let (file, cure) = match config.resolv_conf.as_deref() {
        Some(file) => (file, "correct that file, or the kubelet's resolvConf".to_owned()),
        None if own_kubelet => (
            choose(config).unwrap_or(SYSTEM),
            format!("write `nameserver ADDRESS` lines that pods can reach to {OVERRIDE}"),
        ),
        None => {
            (SYSTEM, "set the kubelet's resolvConf to a file of servers that pods can reach".into())
        }
    };
    if file.is_empty() {
        refuse!("the kubelet's resolvConf is empty, so CoreDNS would forward to itself"; "name a resolv.conf there, or remove the setting");
    }
    check_file(file, &config.cluster_dns).hint(cure)
}

/// The first usable file. If there is none, as before the network is up, the first that exists.
fn best_of<'a>(candidates: &[&'a str], cluster_dns: &[IpAddr]) -> &'a str {
    let usable = candidates.iter().find(|file| check_file(file, cluster_dns).is_ok());
    usable.or_else(|| candidates.iter().find(|file| Path::new(file).exists())).unwrap_or(&SYSTEM)
}

fn check_file(file: &str, cluster_dns: &[IpAddr]) -> Result<()> {
    // A kubelet also skips the lines that it does not know.
    let (config, _) = resolv_conf::Config::parse_with_errors(&files::read(file)?);
    let mut servers = config.nameservers.iter().take(MAX_SERVERS).map(IpAddr::from).peekable();
    ensure!(servers.peek().is_some(), "{file} has no name server, so CoreDNS would not start");
    let is_coredns_itself = |server: &IpAddr| {
        server.to_canonical().is_loopback()
            || server.is_unspecified()
            || cluster_dns.contains(server)
    };
    match servers.find(is_coredns_itself) {
        Some(server) => bail!(
            "{file} has the name server {server}, which would send CoreDNS's queries back to itself"
        ),
        None => Ok(()),
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::util::yaml;

    fn saved(dir: &Path, name: &str, text: &str) -> String {
        std::fs::write(dir.join(name), text).unwrap();
        dir.join(name).display().to_string()
    }

    #[test]
    fn a_file_that_would_make_coredns_loop_or_fail_is_refused_by_name() {
        let dir = tempfile::tempdir().unwrap();
        let verdict = |text: &str| {
            let file = saved(dir.path(), "resolv.conf", text);
            let config = format!("{{clusterDNS: [10.3.0.10], resolvConf: {file}}}");
            check(&yaml::parse(config.as_bytes()).unwrap(), true).map_err(|error| error.to_string())
        };
        for server in ["127.0.0.1", "127.0.0.53", "::1", "0.0.0.0", "10.3.0.10"] {
            let refusal = verdict(&format!("nameserver 192.0.2.1\nnameserver {server}\n"));
            assert!(
                refusal.unwrap_err().contains(&format!("resolv.conf has the name server {server}"))
            );
        }
        assert!(
            verdict("# nameserver 192.0.2.1\nsearch .\n").unwrap_err().contains("no name server")
        );
        for usable in [
            "; nameserver 127.0.0.1\r\nnameserver\t192.0.2.1\r\n",
            "options trust-ad unheard-of\nlookup file\nsearch a_b .\nnameserver 192.0.2.1 # ours",
            "nameserver 192.0.2.1\nnameserver fe80::1%eth0\nnameserver 192.0.2.3\nnameserver ::1\n",
        ] {
            assert_eq!(verdict(usable), Ok(()), "{usable}");
        }
    }

    #[test]
    fn the_servers_behind_a_local_stub_are_chosen() {
        let dir = tempfile::tempdir().unwrap();
        let empty = saved(dir.path(), "empty", "# No DNS servers known.\n");
        let stub = saved(dir.path(), "stub", "nameserver 127.0.0.1\n");
        let real = saved(dir.path(), "real", "nameserver 192.0.2.1\n");
        let absent = dir.path().join("absent").display().to_string();
        assert_eq!(best_of(&[&absent, &empty, &stub, &real], &[]), real);
        assert_eq!(best_of(&[&absent, &empty, &stub], &[]), empty);
    }
}
