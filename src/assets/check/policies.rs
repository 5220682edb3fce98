//! Warns if the assets have NetworkPolicies that nothing enforces.

use crate::assets::{Assets, find};
use crate::config::POLICY_ADD_ON;
use crate::util::text;

pub fn warning(assets: &Assets) -> Option<String> {
    let has_our_network = assets.facts.network().cni_plugins;
    if !has_our_network || find(&assets.manifests, "DaemonSet", POLICY_ADD_ON).is_some() {
        return None;
    }
    let policies = assets.manifests.iter().filter(|manifest| manifest.kind() == "NetworkPolicy");
    Some(format!(
        "nothing enforces {}; to add the policy add-on, set `no-network-policies: false`",
        text::some_of(policies)?
    ))
}
