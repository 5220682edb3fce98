//! Finds where assets contradict each other, or the handover, before any host is touched.

mod addresses;
mod contents;
mod handover;

use anyhow::Result;

use super::Assets;
use crate::error::Problems;

pub fn all(assets: &Assets) -> Result<()> {
    let checks = [
        addresses::ranges_agree,
        addresses::nodes_fit,
        addresses::services_fit,
        addresses::dns_agrees,
        handover::is_possible,
        contents::storage_is_there,
        contents::files_are_there,
        contents::keys_are_there,
        contents::nothing_is_twice,
    ];
    Problems(checks.iter().filter_map(|check| check(assets).err()).collect()).finish()
}
