//! Keeps pods, and users other than root, from the metadata service, which serves this host's user data.
//!
//! The rules are an nftables table that belongs to one socket. The kernel lets nobody else change or
//! flush such a table. systemd keeps the socket open, so no process has to run.

mod table;

use std::fs::File;
use std::io;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};
use std::os::fd::{AsFd, AsRawFd};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use ipnetwork::IpNetwork;
use rtnetlink::sys::Socket;
use rtnetlink::sys::protocols::NETLINK_NETFILTER;
use sd_notify::NotifyState;

use super::agent::THIS_PROGRAM;
use super::{selinux, systemd};
use crate::util::error::refuse;
use crate::util::files::{self, EXECUTABLE, PUBLIC};
use crate::util::layout::host::UNITS;
use crate::util::text::join;

const UNIT: &str = "bootkube-metadata-guard.service";
const UNIT_TEMPLATE: &str = include_str!("../../../templates/host/bootkube-metadata-guard.service");
/// The guard's unit names this file too. It is a separate copy, because `reset` removes the agent's.
const PROGRAM: &str = "/opt/bin/bootkube-metadata-guard";

/// Where clouds serve user data.
const KNOWN_ADDRESSES: [IpAddr; 9] = [
    // Nearly every cloud.
    IpAddr::V4(Ipv4Addr::new(169, 254, 169, 254)),
    // AWS, GCP, OpenStack, Oracle and Linode over IPv6.
    IpAddr::V6(Ipv6Addr::new(0xfd00, 0xec2, 0, 0, 0, 0, 0, 0x254)),
    IpAddr::V6(Ipv6Addr::new(0xfd20, 0xce, 0, 0, 0, 0, 0, 0x254)),
    IpAddr::V6(Ipv6Addr::new(0xfe80, 0, 0, 0, 0, 0, 0xa9fe, 0xa9fe)),
    IpAddr::V6(Ipv6Addr::new(0xfd00, 0xc1, 0, 0, 0, 0, 0xa9fe, 0xa9fe)),
    IpAddr::V6(Ipv6Addr::new(0xfd00, 0xa9fe, 0xa9fe, 0, 0, 0, 0, 1)),
    // Scaleway.
    IpAddr::V4(Ipv4Addr::new(169, 254, 42, 42)),
    IpAddr::V6(Ipv6Addr::new(0xfd00, 0x42, 0, 0, 0, 0, 0, 0x42)),
    // Alibaba.
    IpAddr::V4(Ipv4Addr::new(100, 100, 100, 200)),
];

/// The known addresses and `more`. A known address inside the cluster's own ranges is left out.
pub fn addresses(more: &[IpAddr], cluster: &[IpNetwork]) -> Vec<IpAddr> {
    let is_foreign = |address: &IpAddr| !cluster.iter().any(|range| range.contains(*address));
    let mut all: Vec<_> = KNOWN_ADDRESSES.into_iter().filter(is_foreign).collect();
    all.extend(more.iter().map(IpAddr::to_canonical));
    all.sort();
    all.dedup();
    all
}

/// Guards those addresses now, and from early in every boot.
pub fn install(addresses: &[IpAddr]) -> Result<()> {
    let unit = UNIT_TEMPLATE.replace("{{addresses}}", &join(addresses, ","));
    // A boot config calls this at every try, and a restart of the guard restarts the kubelet.
    if !files::write(unit_path(), unit, PUBLIC)? && holds_its_socket()? {
        return Ok(());
    }
    let copy = |file: &mut File| Ok(io::copy(&mut File::open(THIS_PROGRAM)?, file).map(drop)?);
    files::write_with(PROGRAM.as_ref(), EXECUTABLE, copy)?;
    selinux::label_as_program(PROGRAM.as_ref());
    systemd::reload()?;
    if let Err(error) = systemd::enable(&[UNIT]) {
        let logged = systemd::last_lines(UNIT).join("; ");
        refuse!(
            "the metadata guard does not start: {}", if logged.is_empty() { error.to_string() } else { logged };
            "use Linux 5.12 or newer, with nftables; or make the boot config with --no-metadata-guard"
        );
    }
    if !holds_its_socket()? {
        refuse!("systemd has not kept the metadata guard's socket, so its rules are gone"; "see `journalctl -u {UNIT}`");
    }
    Ok(())
}

pub fn is_installed() -> bool {
    unit_path().exists()
}

pub fn remove() -> Result<()> {
    systemd::disable(UNIT)?;
    [unit_path().as_path(), Path::new(PROGRAM)].into_iter().try_for_each(files::remove)?;
    systemd::reload()
}

/// What the unit runs. At a restart systemd passes the socket back, so the rules change with no gap.
pub fn load(addresses: &[IpAddr]) -> Result<()> {
    if let Some(kept) = sd_notify::listen_fds()?.next() {
        return table::replace(kept, addresses);
    }
    let mut socket = Socket::new(NETLINK_NETFILTER).context("this kernel has no nftables")?;
    socket.bind_auto()?;
    table::replace(socket.as_raw_fd(), addresses)?;
    let keep = [NotifyState::FdStore, NotifyState::Custom("FDPOLL=0")];
    sd_notify::notify_with_fds(&keep, &[socket.as_fd()]).context("cannot hand systemd the socket")
}

fn holds_its_socket() -> Result<bool> {
    Ok(systemd::number(UNIT, "NFileDescriptorStore")? > 0)
}

fn unit_path() -> PathBuf {
    Path::new(UNITS).join(UNIT)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_known_address_is_left_out_if_the_cluster_gives_it_to_pods() {
        let listed = |more: &[&str], ranges: &[&str]| {
            let more: Vec<_> = more.iter().map(|text| text.parse().unwrap()).collect();
            let ranges: Vec<_> = ranges.iter().map(|text| text.parse().unwrap()).collect();
            join(addresses(&more, &ranges), " ")
        };
        assert_eq!(
            listed(&[], &["10.2.0.0/16"]),
            "100.100.100.200 169.254.42.42 169.254.169.254 fd00:42::42 fd00:c1::a9fe:a9fe \
             fd00:ec2::254 fd00:a9fe:a9fe::1 fd20:ce::254 fe80::a9fe:a9fe"
        );
        assert_eq!(
            listed(&["::ffff:192.0.2.1", "169.254.42.42"], &["100.64.0.0/10", "fd00::/8"]),
            "169.254.42.42 169.254.169.254 192.0.2.1 fe80::a9fe:a9fe"
        );
    }
}
