//! Lengths of time as users write them.

use std::fmt;
use std::str::FromStr;
use std::time::Duration;

const DAY: u64 = 24 * 60 * 60;

/// Whole seconds, up to 100 years: short enough to add to any date.
#[derive(Clone, Copy, Debug, PartialEq, PartialOrd)]
pub struct Span(pub Duration);

impl Span {
    /// Rounds down to the largest unit that fits at least twice.
    pub fn rounded(length: Duration) -> Self {
        let seconds = length.as_secs();
        let unit = [DAY, 3600, 60].into_iter().find(|unit| seconds >= 2 * unit).unwrap_or(1);
        Self(Duration::from_secs(seconds / unit * unit))
    }
}

impl FromStr for Span {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let length = humantime::parse_duration(text)
            .map_err(|_| "write a duration like 90s, 10m, 24h or 365d")?;
        match length.as_secs() {
            0 if !length.is_zero() => Err("the shortest duration is 1s".into()),
            seconds if seconds > 36_525 * DAY => Err("the longest duration is 100y".into()),
            seconds => Ok(Self(Duration::from_secs(seconds))),
        }
    }
}

impl fmt::Display for Span {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let seconds = self.0.as_secs();
        let exact = [(DAY, "d"), (3600, "h"), (60, "m")]
            .into_iter()
            .find(|(unit, _)| seconds.is_multiple_of(*unit));
        let (unit, letter) = exact.filter(|_| seconds > 0).unwrap_or((1, "s"));
        write!(f, "{}{letter}", seconds / unit)
    }
}

impl serde::Serialize for Span {
    fn serialize<S: serde::Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.collect_str(self)
    }
}

impl<'de> serde::Deserialize<'de> for Span {
    fn deserialize<D: serde::Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        String::deserialize(deserializer)?.parse().map_err(serde::de::Error::custom)
    }
}
