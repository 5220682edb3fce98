//! The labels and taints of a node, and which of them it may give itself.

use anyhow::Result;
use k8s_openapi::api::core::v1::Taint;

use super::dns_name;
use crate::util::error::refuse;

/// The labels under kubernetes.io and k8s.io that a kubelet may set, beside those in [`OPEN_DOMAINS`].
const WELL_KNOWN: [&str; 10] = [
    "kubernetes.io/hostname",
    "kubernetes.io/arch",
    "kubernetes.io/os",
    "beta.kubernetes.io/arch",
    "beta.kubernetes.io/os",
    "beta.kubernetes.io/instance-type",
    "failure-domain.beta.kubernetes.io/region",
    "failure-domain.beta.kubernetes.io/zone",
    "topology.kubernetes.io/region",
    "topology.kubernetes.io/zone",
];
const OPEN_DOMAINS: [&str; 2] = ["kubelet.kubernetes.io", "node.kubernetes.io"];
const EFFECTS: [&str; 3] = ["NoSchedule", "PreferNoSchedule", "NoExecute"];

/// `KEY=VALUE`, if the kubelet of `node` may set it.
pub fn label(flag: &str, node: &str, text: &str) -> Result<String> {
    let (key, value) = pair(flag, text)?;
    let domain = key.split_once('/').map_or("", |(domain, _)| domain);
    let is_under = |parent: &&str| domain == *parent || domain.ends_with(&format!(".{parent}"));
    if ["kubernetes.io", "k8s.io"].iter().any(is_under)
        && !OPEN_DOMAINS.iter().any(is_under)
        && !WELL_KNOWN.contains(&key)
    {
        refuse!(
            "a kubelet may not give itself the label {key}";
            "leave it out, and once the host has joined, run: kubectl label node {node} {key}={value}"
        );
    }
    Ok(format!("{key}={value}"))
}

pub fn taint(flag: &str, text: &str) -> Result<Taint> {
    let Some((rest, effect)) = text.rsplit_once(':').filter(|(_, effect)| EFFECTS.contains(effect))
    else {
        refuse!("{flag} {text:?} has no effect at its end"; "write KEY[=VALUE]:EFFECT, with one of {}", EFFECTS.join(", "));
    };
    let (key, value) = pair(flag, rest)?;
    Ok(Taint {
        key: key.into(),
        value: Some(value.into()),
        effect: effect.into(),
        ..Taint::default()
    })
}

/// `KEY:EFFECT`, which a Node may have only once.
pub fn taint_id(taint: &Taint) -> String {
    format!("{}:{}", taint.key, taint.effect)
}

/// `[DOMAIN/]NAME[=VALUE]`
fn pair<'a>(flag: &str, text: &'a str) -> Result<(&'a str, &'a str)> {
    let (key, value) = text.split_once('=').unwrap_or((text, ""));
    check_label(flag, key, value).map(|()| (key, value))
}

pub fn check_label(flag: &str, key: &str, value: &str) -> Result<()> {
    let is_word = |word: &str| {
        (1..=63).contains(&word.len())
            && word.trim_matches(['-', '_', '.']) == word
            && word.chars().all(|c| c.is_ascii_alphanumeric() || "-_.".contains(c))
    };
    let is_key = match key.split_once('/') {
        Some((domain, name)) => {
            dns_name(flag, domain).is_ok_and(|clean| clean == domain) && is_word(name)
        }
        None => is_word(key),
    };
    if !is_key || !(value.is_empty() || is_word(value)) {
        let text = if value.is_empty() { key.into() } else { format!("{key}={value}") };
        refuse!(
            "{flag} {text:?} is not a key and a value that Kubernetes takes";
            "write [domain/]name=value, each of up to 63 letters, digits and inner `-`, `_` or `.`"
        );
    }
    Ok(())
}
