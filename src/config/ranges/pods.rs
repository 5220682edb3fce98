//! Pod ranges, and each node's share of them.

use anyhow::Result;
use ipnetwork::IpNetwork;

use super::{Ranges, width, with_host_bits};
use crate::util::error::refuse;
use crate::util::text::join;

/// Pod ranges that can be split among nodes.
#[derive(Clone, Debug)]
pub struct PodRanges {
    pub ranges: Ranges,
    masks: Vec<u8>,
}

impl PodRanges {
    /// In a dual-stack cluster, a mask of up to 32 is for IPv4 and a longer one for IPv6.
    pub fn new(ranges: Ranges, masks: &[u8]) -> Result<Self> {
        let given = join(masks, ",");
        let pods = Self { ranges, masks: masks.to_vec() };
        if pods.ranges.iter().any(|range| pods.given_masks(range).count() > 1) {
            refuse!(
                "--node-cidr-mask-size {given} has two masks for one range of --pod-cidr {}", pods.ranges;
                "give one mask per family, such as 24 for IPv4 and 64 for IPv6"
            );
        }
        for range in pods.ranges.iter() {
            let mask = pods.node_mask(range);
            let narrowest = width(range) - 2;
            if mask > narrowest {
                refuse!(
                    "--node-cidr-mask-size {mask} leaves a node no address for a pod in {range}";
                    "use --node-cidr-mask-size {narrowest} or less"
                );
            }
            if range.prefix() > mask {
                let raise = (range.prefix() <= narrowest).then(|| {
                    format!(", or raise --node-cidr-mask-size to {} or more", range.prefix())
                });
                refuse!(
                    "--pod-cidr {range} is narrower than one node's /{mask}";
                    "use {} or wider{}", with_host_bits(range, width(range) - mask), raise.unwrap_or_default()
                );
            }
            if range.is_ipv6() && mask - range.prefix() > 16 {
                refuse!(
                    "--pod-cidr {range} is too large: Kubernetes splits it into 65536 /{mask}s at most";
                    "use {} or narrower, or lower --node-cidr-mask-size to {}",
                    with_host_bits(range, 128 - (mask - 16)), range.prefix() + 16
                );
            }
        }
        Ok(pods)
    }

    pub fn node_mask(&self, range: IpNetwork) -> u8 {
        self.given_masks(range).next().unwrap_or(if range.is_ipv4() { 24 } else { 64 })
    }

    fn given_masks(&self, range: IpNetwork) -> impl Iterator<Item = u8> {
        let single = self.ranges.secondary.is_none();
        self.masks.iter().copied().filter(move |&mask| single || (mask <= 32) == range.is_ipv4())
    }
}
