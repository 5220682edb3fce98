//! How much user data each cloud takes.

/// In bytes, before any base64 that the cloud's API asks for.
const LIMITS: [(&str, usize); 6] = [
    ("AWS", 16 << 10),
    ("Hetzner", 32 << 10),
    // 65,535 characters of base64.
    ("OpenStack", 49_149),
    ("Azure", 65_535),
    ("DigitalOcean", 64 << 10),
    ("GCP", 256 << 10),
];

/// The clouds that refuse `size` bytes, each with its limit.
pub fn exceeded_by(size: usize) -> Vec<String> {
    let exceeded = LIMITS.iter().filter(|(_, limit)| size > *limit);
    exceeded.map(|(cloud, limit)| format!("{cloud} ({limit})")).collect()
}

pub fn clouds() -> [&'static str; LIMITS.len()] {
    LIMITS.map(|(cloud, _)| cloud)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_limit_is_the_last_size_that_fits() {
        assert!(exceeded_by(16_384).is_empty());
        assert_eq!(exceeded_by(16_385), ["AWS (16384)"]);
    }
}
