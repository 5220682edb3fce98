//! Which addresses a node should have, as a pure function of those that its host has.

use std::net::IpAddr;

use crate::host::LocalNode;

/// An address of this host.
pub struct OwnAddress {
    pub link: String,
    pub address: IpAddr,
    /// It is the source of the default route.
    pub is_preferred: bool,
    /// It has no network of its own, as is usual for an address that floats between hosts.
    pub is_single: bool,
}

/// The node as it should be, or an address that it has lost and cannot replace.
///
/// Another link is never followed: at a boot, a public one may well be up before the cluster's.
pub fn next(
    node: &LocalNode,
    origin: &[IpAddr],
    present: &[OwnAddress],
) -> Result<LocalNode, IpAddr> {
    let mut next = LocalNode { links: Default::default(), ..node.clone() };
    for address in [&mut next.address].into_iter().chain(&mut next.second_address) {
        let old = *address;
        let link = node.links.get(&old);
        let of_family = || present.iter().filter(|it| it.address.is_ipv4() == old.is_ipv4());
        let on_link = || of_family().filter(|it| Some(&it.link) == link);
        let found = (of_family().find(|it| link.is_some() && origin.contains(&it.address)))
            .or_else(|| of_family().find(|it| it.address == old))
            .or_else(|| on_link().find(|it| it.is_preferred))
            .or_else(|| on_link().find(|it| !it.is_single));
        *address = found.ok_or(old)?.address;
        next.links.extend(link.map(|link| (*address, link.clone())));
    }
    Ok(next)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn ip(number: u8) -> IpAddr {
        [192, 0, 2, number].into()
    }

    /// The node is at 1. An address from 100 up is single, and 9 is preferred.
    fn after(is_followed: bool, origin: &[u8], present: &[(&str, u8)]) -> Result<IpAddr, IpAddr> {
        let mut node = LocalNode::new("a".into(), ip(1));
        node.links.extend(is_followed.then(|| (ip(1), "eth0".into())));
        let one = |&(link, number): &(&str, u8)| OwnAddress {
            link: link.into(),
            address: ip(number),
            is_preferred: number == 9,
            is_single: number >= 100,
        };
        let origin: Vec<_> = origin.iter().copied().map(ip).collect();
        let next = next(&node, &origin, &present.iter().map(one).collect::<Vec<_>>())?;
        assert_eq!(next.links.contains_key(&next.address), is_followed);
        Ok(next.address)
    }

    #[test]
    fn a_node_moves_only_once_its_address_is_gone_and_only_on_its_own_link() {
        assert_eq!(after(true, &[], &[("eth0", 9), ("br0", 1)]), Ok(ip(1)));
        assert_eq!(after(true, &[], &[("eth0", 2), ("eth0", 9)]), Ok(ip(9)));
        assert_eq!(after(true, &[], &[("eth0", 100), ("eth0", 2)]), Ok(ip(2)));
        assert_eq!(after(true, &[], &[("eth1", 9), ("eth0", 100)]), Err(ip(1)));
    }

    #[test]
    fn the_operators_address_is_never_overruled() {
        assert_eq!(after(false, &[], &[("eth0", 9)]), Err(ip(1)));
        assert_eq!(after(false, &[5], &[("eth0", 5), ("eth0", 1)]), Ok(ip(1)));
    }

    #[test]
    fn a_move_that_the_cluster_has_not_heard_of_is_undone_if_the_old_address_returns() {
        assert_eq!(after(true, &[5], &[("eth0", 1), ("eth0", 5)]), Ok(ip(5)));
        assert_eq!(after(true, &[5], &[("eth0", 1)]), Ok(ip(1)));
    }
}
