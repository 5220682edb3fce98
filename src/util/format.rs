//! The version of all that bootkube stores: asset directories, host state and backups.

use anyhow::Result;

use crate::util::error::refuse;

pub const FORMAT: u32 = 2;

/// Refuses data in a later release's format. Data that names no format is of format 1.
pub fn check(what: impl std::fmt::Display, format: Option<u64>) -> Result<()> {
    if let Some(format) = format.filter(|&format| format > FORMAT.into()) {
        refuse!("{what} has format {format}, and this bootkube reads format {FORMAT}"; "use a newer bootkube");
    }
    Ok(())
}
