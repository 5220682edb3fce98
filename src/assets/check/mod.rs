//! Finds where assets contradict each other, or the handover, before any host is touched.

mod addresses;
mod contents;
mod flags;
mod handover;
mod policies;

use anyhow::Result;

use super::Assets;
use crate::util::error::Problems;

/// Returns the warnings.
pub fn all(assets: &Assets) -> Result<Vec<String>> {
    let checks = [
        addresses::ranges_agree,
        addresses::nodes_fit,
        addresses::services_fit,
        addresses::dns_agrees,
        handover::is_possible,
        handover::ports_are_apart,
        contents::storage_is_there,
        contents::files_are_there,
        contents::keys_are_there,
        contents::keys_are_mounted,
        contents::signer_stands_alone,
        contents::cluster_has_an_id,
        contents::names_can_be_signed,
        contents::nothing_is_twice,
        contents::backups_can_be_taken,
    ];
    let mut problems = Problems(checks.iter().filter_map(|check| check(assets).err()).collect());
    let launches = flags::launches(assets);
    flags::check(&launches, &mut problems);
    problems.finish()?;
    Ok(launches.iter().flat_map(flags::warnings).chain(policies::warning(assets)).collect())
}
