//! Asks and tells a link who has an address: by ARP (RFC 826), or by neighbour discovery (RFC 4861).

use std::fmt;
use std::io::{self, Read};
use std::net::{IpAddr, Ipv6Addr, SocketAddrV6};
use std::os::fd::AsRawFd;

use anyhow::{Context, Result};
use if_addrs::Interface;
use nix::sys::socket::LinkAddr;
use socket2::{Domain, Protocol, Socket, Type};

use crate::util::text::join;

const EVERYONE: Mac = Mac([0xff; 6]);
const ARP: u16 = 0x0806;
/// Ethernet and IPv4, the lengths of their addresses, and "request".
const ARP_REQUEST: [u8; 8] = [0, 1, 8, 0, 6, 4, 0, 1];
const SOLICITATION: u8 = 135;
const ADVERTISEMENT: u8 = 136;
/// "Router" keeps a host that forwards in its neighbours' routes, and "override" replaces the holder.
const ADVERTISEMENT_FLAGS: u8 = 0xa0;
const ALL_NODES: Ipv6Addr = Ipv6Addr::new(0xff02, 0, 0, 0, 0, 0, 0, 1);
/// The most that one `listen` reads, so that a flood cannot keep the agent from renewing the address.
const MAX_PACKETS: usize = 1000;

#[derive(Clone, Copy, Debug, PartialEq, PartialOrd)]
pub struct Mac(pub [u8; 6]);

#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Heard {
    pub anybody: bool,
    /// Another machine that has the virtual address.
    pub holder: Option<Mac>,
}

pub struct Neighbours {
    socket: Socket,
    index: u32,
    pub mac: Mac,
    own: IpAddr,
    watched: IpAddr,
}

impl Neighbours {
    pub fn on(link: &Interface, watched: IpAddr) -> Result<Self> {
        let index = link.index.context("it has no index")?;
        let (hardware, mac) = hardware_of(index)?;
        let socket = match watched {
            IpAddr::V4(_) => {
                let protocol = Protocol::from(i32::from(ARP.to_be()));
                let socket = Socket::new(Domain::PACKET, Type::RAW, Some(protocol))?;
                nix::sys::socket::bind(socket.as_raw_fd(), &hardware)?;
                socket
            }
            IpAddr::V6(watched) => {
                let socket = Socket::new(Domain::IPV6, Type::RAW, Some(Protocol::ICMPV6))?;
                socket.bind_device_by_index_v6(index.try_into().ok())?;
                socket.set_multicast_hops_v6(255)?;
                socket.set_multicast_loop_v6(false)?;
                socket.join_multicast_v6(&group_of(watched), index)?;
                socket
            }
        };
        socket.set_nonblocking(true)?;
        Ok(Self { socket, index, mac, own: link.ip(), watched })
    }

    /// Whether this still speaks on that link, and with its addresses.
    pub fn are_on(&self, link: &Interface) -> bool {
        (link.index, link.ip()) == (Some(self.index), self.own)
            && hardware_of(self.index).is_ok_and(|(_, mac)| mac == self.mac)
    }

    /// Asks who has `target`. Over IPv4, naming the `expected` holder avoids a broadcast.
    pub fn ask(&self, target: IpAddr, expected: Option<Mac>) -> io::Result<()> {
        match target {
            IpAddr::V4(_) => self.send_arp(expected.unwrap_or(EVERYONE), self.own, target),
            IpAddr::V6(target) => self.send_icmp(group_of(target), [SOLICITATION, 0, 1], target),
        }
    }

    pub fn announce(&self) -> io::Result<()> {
        match self.watched {
            IpAddr::V4(_) => self.send_arp(EVERYONE, self.watched, self.watched),
            IpAddr::V6(ip) => {
                self.send_icmp(ALL_NODES, [ADVERTISEMENT, ADVERTISEMENT_FLAGS, 2], ip)
            }
        }
    }

    /// What has come in since the last call.
    pub fn listen(&self) -> Heard {
        let mut heard = Heard::default();
        let mut packet = [0; 64];
        for _ in 0..MAX_PACKETS {
            let Ok(length) = (&self.socket).read(&mut packet) else { break };
            let news = parse_packet(&packet[..length], self.watched);
            heard.anybody |= news.anybody;
            heard.holder = news.holder.filter(|&mac| mac != self.mac).or(heard.holder);
        }
        heard
    }

    fn send_arp(&self, to: Mac, sender: IpAddr, target: IpAddr) -> io::Result<()> {
        self.socket.send(&arp(to, self.mac, sender, target)).map(drop)
    }

    /// The kernel fills the checksum in. `option` is the type of the option with this host's hardware address.
    fn send_icmp(
        &self,
        to: Ipv6Addr,
        [kind, flags, option]: [u8; 3],
        target: Ipv6Addr,
    ) -> io::Result<()> {
        let head = [kind, 0, 0, 0, flags, 0, 0, 0];
        let packet = [&head[..], &target.octets(), &[option, 1], &self.mac.0].concat();
        self.socket.send_to(&packet, &SocketAddrV6::new(to, 0, 0, self.index).into()).map(drop)
    }
}

fn hardware_of(index: u32) -> Result<(LinkAddr, Mac)> {
    let hardware = nix::ifaddrs::getifaddrs()?
        .filter_map(|entry| entry.address?.as_link_addr().copied())
        .find(|addr| addr.ifindex() == index as usize && addr.halen() == 6);
    hardware.and_then(|addr| Some((addr, Mac(addr.addr()?)))).context("it is not Ethernet")
}

fn arp(to: Mac, from: Mac, sender: IpAddr, target: IpAddr) -> Vec<u8> {
    let ethernet = [&to.0[..], &from.0, &ARP.to_be_bytes()].concat();
    let unknown = [0; 6];
    [&ethernet[..], &ARP_REQUEST, &from.0, &octets(sender), &unknown, &octets(target)].concat()
}

fn parse_packet(packet: &[u8], watched: IpAddr) -> Heard {
    let (anybody, is_claim, address, mac) = match (watched, packet.first()) {
        (IpAddr::V4(_), _) => (true, true, 28..32, 22..28),
        (IpAddr::V6(_), Some(&kind)) => {
            ([SOLICITATION, ADVERTISEMENT].contains(&kind), kind == ADVERTISEMENT, 8..24, 26..32)
        }
        (IpAddr::V6(_), None) => return Heard::default(),
    };
    let mac = packet.get(mac).and_then(|bytes| bytes.try_into().ok()).map(Mac);
    let holder = mac.filter(|_| is_claim && packet.get(address) == Some(&octets(watched)));
    Heard { anybody, holder }
}

fn octets(address: IpAddr) -> Vec<u8> {
    match address {
        IpAddr::V4(ip) => ip.octets().into(),
        IpAddr::V6(ip) => ip.octets().into(),
    }
}

/// The solicited-node group.
fn group_of(address: Ipv6Addr) -> Ipv6Addr {
    let prefix = Ipv6Addr::new(0xff02, 0, 0, 0, 0, 1, 0xff00, 0);
    Ipv6Addr::from_bits(prefix.to_bits() | address.to_bits() & 0xff_ffff)
}

impl fmt::Display for Mac {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&join(self.0.map(|byte| format!("{byte:02x}")), ":"))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_machine_that_speaks_as_the_address_holds_it() {
        let mac = Mac([2; 6]);
        let ours = [192, 0, 2, 9].into();
        let other = [192, 0, 2, 1].into();
        let heard = |sender, target| parse_packet(&arp(EVERYONE, mac, sender, target), ours);
        assert_eq!(heard(ours, other), Heard { anybody: true, holder: Some(mac) });
        assert_eq!(heard(other, ours), Heard { anybody: true, holder: None });

        let ours: Ipv6Addr = "2001:db8::abcd:1234".parse().unwrap();
        assert_eq!(group_of(ours).to_string(), "ff02::1:ffcd:1234");
        let packet =
            |kind| [&[kind, 0, 0, 0, 0, 0, 0, 0][..], &ours.octets(), &[2, 1], &mac.0].concat();
        assert_eq!(parse_packet(&packet(ADVERTISEMENT), ours.into()).holder, Some(mac));
        assert_eq!(parse_packet(&packet(SOLICITATION), ours.into()).holder, None);
        assert_eq!(parse_packet(&packet(ADVERTISEMENT)[..30], ours.into()).holder, None);
    }
}
