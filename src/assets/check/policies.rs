//! The assets' NetworkPolicies are enforced, as far as that can be known.

use crate::assets::{Assets, find};
use crate::util::text;

pub fn warning(assets: &Assets) -> Option<String> {
    let has_our_network = assets.facts.network().cni_plugins;
    if !has_our_network || find(&assets.manifests, "DaemonSet", "kube-network-policies").is_some() {
        return None;
    }
    let policies = assets.manifests.iter().filter(|manifest| manifest.kind() == "NetworkPolicy");
    Some(format!(
        "nothing enforces {}; to add what does, set `no-network-policies: false`",
        text::some_of(policies)?
    ))
}
