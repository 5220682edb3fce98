//! Random bytes, suitable for secrets.

use anyhow::Result;

pub fn bytes<const N: usize>() -> Result<[u8; N]> {
    let mut bytes = [0; N];
    aws_lc_rs::rand::fill(&mut bytes)?;
    Ok(bytes)
}

/// `N` random bytes, in hex.
pub fn hex<const N: usize>() -> Result<String> {
    bytes::<N>().map(hex::encode)
}
