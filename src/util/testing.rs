//! What unit tests share.

use proptest::test_runner::{Config, RngSeed};

/// The same cases on every run, so that a failure can be repeated.
pub fn seeded(cases: u32) -> Config {
    Config { cases, rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Config::default() }
}

/// A path in the fixtures of a released format. Their keys are throwaways.
pub fn fixture(format: u32, path: &str) -> std::path::PathBuf {
    [env!("CARGO_MANIFEST_DIR"), &format!("tests/fixtures/format-{format}"), path].iter().collect()
}

pub fn format_1(path: &str) -> std::path::PathBuf {
    fixture(1, path)
}
