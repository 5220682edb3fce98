//! Which upgrades of etcd are allowed.

use anyhow::Result;

use crate::config::{image_numbers, split_image};
use crate::util::error::refuse;

/// A minor version, and the patch that each member must have before it takes the next one.
const MINIMUM_PATCHES: [(u32, u32); 2] = [(5, 32), (6, 11)];

/// The major and the minor number, if the image's tag names them.
pub fn minor_of(image: &str) -> Option<(u32, u32)> {
    image_numbers(image).map(|[major, minor, _]| (major, minor))
}

/// Passes if either image's tag names no version, as nothing can be checked.
pub fn check_step(from: &str, to: &str) -> Result<()> {
    let Some((old, new)) = image_numbers(from).zip(image_numbers(to)) else { return Ok(()) };
    let [major, minor, patch] = old;
    let tag = |image| split_image(image).1.unwrap_or_default();
    let from = tag(from);
    let to = tag(to);
    if new < old {
        refuse!("etcd cannot go back from {from} to {to}"; "keep its image, by a patch if need be");
    }
    if new[..2] > [major, minor + 1][..] {
        refuse!("going from etcd {from} to {to} would skip a minor version"; "apply the newest {major}.{} first, by a patch of its image", minor + 1);
    }
    let unmet = MINIMUM_PATCHES.iter().find(|&&(of, least)| of == minor && patch < least);
    if let Some((_, least)) = unmet.filter(|_| new[1] > minor) {
        refuse!("etcd {from} may not go straight to {to}"; "apply {major}.{minor}.{least} or a later {major}.{minor} first, by a patch of its image");
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_member_goes_up_one_minor_version_at_a_time_and_only_from_a_late_patch() {
        for (from, to, refusal) in [
            ("3.5.16-0", "3.5.25-0", None),
            ("3.5.32-0", "v3.6.14", None),
            ("3.6.11-0", "3.7.0-0", None),
            ("3.6.5-0", "latest", None),
            ("3.5.16-0", "3.6.14-0", Some("straight")),
            ("3.6.10-0", "3.7.1-0", Some("straight")),
            ("3.5.32-0", "3.7.0-0", Some("skip")),
            ("3.6.14-0", "3.6.5-0", Some("back")),
        ] {
            let [from, to] = [from, to].map(|tag| format!("mirror.test:5000/etcd:{tag}"));
            let said = check_step(&from, &to).err().map(|error| error.to_string());
            assert_eq!(said.is_some(), refusal.is_some(), "{from} to {to}");
            assert!(said.unwrap_or_default().contains(refusal.unwrap_or_default()));
        }
    }
}
