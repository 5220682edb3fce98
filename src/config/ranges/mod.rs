//! Address ranges as users write them.

mod pods;
mod services;

use std::fmt;
use std::net::IpAddr;

use anyhow::Result;
use ipnetwork::IpNetwork;

pub use self::pods::PodRanges;
pub use self::services::ServiceRanges;
use crate::util::error::{problem, refuse};
use crate::util::text::join;

/// No pod or Service can have an address in these.
const RESERVED: [(&str, &str); 8] = [
    ("0.0.0.0/8", "unspecified"),
    ("127.0.0.0/8", "loopback"),
    ("169.254.0.0/16", "link-local"),
    ("224.0.0.0/4", "multicast"),
    ("::/127", "loopback"),
    ("::ffff:0:0/96", "IPv4-mapped"),
    ("fe80::/10", "link-local"),
    ("ff00::/8", "multicast"),
];

/// One range, or one of each family. The first is the primary.
#[derive(Clone, Debug, PartialEq)]
pub struct Ranges {
    primary: IpNetwork,
    secondary: Option<IpNetwork>,
}

impl Ranges {
    /// Parses the value of `flag`. Host bits are dropped, with a warning.
    pub fn parse(flag: &str, text: &str, warnings: &mut Vec<String>) -> Result<Self> {
        let ranges = text.split(',').map(|part| parse_one(flag, part.trim(), warnings));
        match ranges.collect::<Result<Vec<_>>>()?[..] {
            [primary] => Ok(Self { primary, secondary: None }),
            [primary, other] if primary.is_ipv4() != other.is_ipv4() => {
                Ok(Self { primary, secondary: Some(other) })
            }
            _ => refuse!(
                "{flag} {text} has too many ranges: Kubernetes takes one range per family";
                "use {}, or one IPv4 and one IPv6 range", text.split(',').next().unwrap_or(text)
            ),
        }
    }

    pub fn iter(&self) -> impl Iterator<Item = IpNetwork> + use<> {
        [self.primary].into_iter().chain(self.secondary)
    }

    pub fn of_family(&self, ipv4: bool) -> Option<IpNetwork> {
        self.iter().find(|range| range.is_ipv4() == ipv4)
    }

    pub fn containing(&self, address: IpAddr) -> Option<IpNetwork> {
        self.iter().find(|range| range.contains(address))
    }

    /// The first pair of ranges that share an address.
    pub fn overlap(&self, other: &Self) -> Option<(IpNetwork, IpNetwork)> {
        self.iter()
            .find_map(|ours| Some((ours, other.iter().find(|&theirs| overlaps(ours, theirs))?)))
    }

    /// The same ranges, with that of `other`'s primary family first.
    pub fn ordered_like(self, other: &Self) -> Self {
        match self.secondary {
            Some(secondary) if secondary.is_ipv4() == other.primary.is_ipv4() => {
                Self { primary: secondary, secondary: Some(self.primary) }
            }
            _ => self,
        }
    }
}

impl fmt::Display for Ranges {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&join(self.iter(), ","))
    }
}

/// A private range as large as `range` that is clear of all of `taken`, for a hint.
pub fn alternative(range: IpNetwork, taken: &[IpNetwork]) -> String {
    let bases =
        ["10.3.0.0", "10.96.0.0", "172.16.0.0", "192.168.0.0", "100.64.0.0", "fd00:3::", "fd01::"];
    bases
        .iter()
        .filter_map(|base| IpNetwork::new(base.parse().ok()?, range.prefix()).ok())
        .filter(|other| other.is_ipv4() == range.is_ipv4() && other.ip() == other.network())
        .find(|&other| !taken.iter().any(|&taken| overlaps(other, taken)))
        .map_or_else(|| "a smaller range".to_owned(), |other| other.to_string())
}

pub fn family(ipv4: bool) -> &'static str {
    if ipv4 { "IPv4" } else { "IPv6" }
}

fn parse_one(flag: &str, text: &str, warnings: &mut Vec<String>) -> Result<IpNetwork> {
    let malformed =
        || problem!("{flag} {text:?} is not a range"; "write it like 10.3.0.0/24 or fd00:3::/108");
    let (address, prefix) = text.split_once('/').unwrap_or((text, ""));
    let address: IpAddr = address.parse().map_err(|_| malformed())?;
    if prefix.is_empty() {
        let usual = if address.is_ipv4() { 24 } else { 108 };
        refuse!("{flag} {text} has no prefix length"; "add one, as in {address}/{usual}");
    }
    let given: IpNetwork = text.parse().map_err(|_| malformed())?;
    let range = with_host_bits(given, host_bits(given));
    if prefix.contains('.') {
        refuse!("{flag} {text} has a dotted mask"; "use {range}");
    }
    for (reserved, kind) in RESERVED {
        if overlaps(range, reserved.parse()?) {
            refuse!(
                "{flag} {range} overlaps the {kind} addresses {reserved}";
                "use {}", alternative(range, &[])
            );
        }
    }
    if address != range.ip() {
        warnings.push(format!("{flag} {text} has host bits set; using {range}"));
    }
    Ok(range)
}

fn overlaps(a: IpNetwork, b: IpNetwork) -> bool {
    a.contains(b.network()) || b.contains(a.network())
}

fn width(range: IpNetwork) -> u8 {
    if range.is_ipv4() { 32 } else { 128 }
}

fn host_bits(range: IpNetwork) -> u8 {
    width(range) - range.prefix()
}

fn with_host_bits(range: IpNetwork, bits: u8) -> IpNetwork {
    let prefix = width(range).saturating_sub(bits);
    IpNetwork::new(range.ip(), prefix)
        .and_then(|wide| IpNetwork::new(wide.network(), prefix))
        .unwrap_or(range)
}

#[cfg(test)]
mod tests {
    use std::net::Ipv6Addr;

    use proptest::prelude::*;

    use super::*;
    use crate::util::error::hint_of;

    fn services(text: &str, version: &str) -> Result<ServiceRanges> {
        let ranges = Ranges::parse("--service-cidr", text, &mut Vec::new())?;
        ServiceRanges::new("--service-cidr", ranges, &version.parse()?, true)
    }

    fn pods(text: &str) -> Result<PodRanges> {
        PodRanges::new(Ranges::parse("--pod-cidr", text, &mut Vec::new())?, &[])
    }

    fn private_range() -> impl Strategy<Value = String> {
        prop_oneof![
            (any::<[u8; 3]>(), 8..=32)
                .prop_map(|([b, c, d], prefix)| format!("10.{b}.{c}.{d}/{prefix}")),
            (any::<u128>(), 8..=128).prop_map(|(bits, prefix)| format!(
                "{}/{prefix}",
                Ipv6Addr::from_bits(0xfd << 120 | bits >> 8)
            )),
        ]
    }

    fn suggested(error: &anyhow::Error) -> &str {
        hint_of(error).unwrap().split(' ').nth(1).unwrap()
    }

    proptest! {
        #![proptest_config(crate::util::testing::seeded(2000))]

        #[test]
        fn a_service_range_holds_its_addresses_or_names_one_that_does(
            text in private_range(),
            version in "1\\.3[234]\\.0",
        ) {
            let found = services(&text, &version).or_else(|error| services(suggested(&error), &version)).unwrap();
            let range = found.ranges.primary;
            let derived = [found.api(), found.dns(), found.etcd().unwrap()];
            prop_assert_eq!(derived.map(Some), [1, 10, 15].map(|n| range.iter().nth(n)));
            prop_assert!(range.is_ipv6() || !derived.contains(&range.broadcast()));
        }

        #[test]
        fn a_pod_range_fits_a_node_or_names_one_that_does(text in private_range()) {
            let found = pods(&text).or_else(|error| pods(suggested(&error))).unwrap();
            let range = found.ranges.primary;
            prop_assert!(range.prefix() <= found.node_mask(range));
        }

        #[test]
        fn overlap_agrees_with_comparing_the_ends(a in private_range(), b in private_range()) {
            let [a, b] = [a, b].map(|text| Ranges::parse("", &text, &mut Vec::new()).unwrap());
            let x = a.primary;
            let y = b.primary;
            let expected = x.network() <= y.broadcast() && y.network() <= x.broadcast();
            prop_assert_eq!(a.overlap(&b).is_some(), expected);
        }

        #[test]
        fn any_text_is_a_range_or_has_a_hint(text in "[0-9a-f:./, ]{0,24}|(0.0.0.0|::|255.255.255.255)/[0-9]{1,3}") {
            if let Err(error) = services(&text, "1.34.3") {
                prop_assert!(hint_of(&error).is_some());
            }
        }
    }
}
