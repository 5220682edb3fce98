//! Helpers that know nothing of Kubernetes.

pub mod dns;
pub mod error;
pub mod failures;
pub mod files;
pub mod format;
pub mod hashing;
pub mod layout;
pub mod progress;
pub mod random;
pub mod reach;
pub mod say;
pub mod span;
#[cfg(test)]
pub mod testing;
pub mod text;
pub mod wait;
pub mod yaml;
