//! Files of variables, and the profiles of `~/.aws/credentials` and `~/.aws/config`.

use std::collections::BTreeMap;

use anyhow::Result;
use ini::{Ini, ParseOption, Properties};

use super::names::{self, ENDPOINT, S3_ENDPOINT, Values, long};
use crate::util::error::{problem, refuse};
use crate::util::text;

/// Profiles by name. The lines before any `[profile]` have the empty name.
pub struct Profiles(BTreeMap<String, Properties>);

impl Profiles {
    pub fn parse(bytes: &[u8]) -> Result<Self> {
        let options = ParseOption {
            enabled_escape: false,
            enabled_preserve_key_leading_whitespace: true,
            ..ParseOption::default()
        };
        let text = text::decode(bytes)?;
        // The parser refuses a comment that is indented.
        let is_ignored = |line: &str| line.trim().is_empty() || line.trim().starts_with(['#', ';']);
        let lines = text.lines().map(|line| if is_ignored(line) { "" } else { line });
        let file = Ini::load_from_str_opt(&text::join(lines, "\n"), options).map_err(
            |error| problem!("line {} cannot be read", error.line; "write each line as NAME=VALUE"),
        )?;
        let mut profiles = BTreeMap::<String, Properties>::new();
        for (section, lines) in &file {
            let name = section.unwrap_or_default().trim_start_matches("profile ").trim();
            for (key, value) in lines.iter() {
                profiles.entry(name.into()).or_default().append(key, value);
            }
        }
        Ok(Self(profiles))
    }

    /// The only profile, whatever its name, or else the `wanted` one.
    pub fn choose(&self, wanted: Option<&str>) -> Result<Values> {
        // Sections such as `[services NAME]` are not profiles.
        let is_profile =
            |name: &&str| !name.starts_with("services ") && !name.starts_with("sso-session ");
        let names: Vec<_> = self.0.keys().map(String::as_str).filter(is_profile).collect();
        match (&names[..], wanted) {
            ([], _) => Ok(Values::new()),
            ([only], _) => self.get(only),
            (["", ..], _) => refuse!("it has lines outside of any [profile]"; "move them into one"),
            (_, Some(name)) if names.contains(&name) => self.get(name),
            _ => {
                refuse!("it has several profiles: {}", names.join(", "); "set AWS_PROFILE to one of them, or keep one in the file")
            }
        }
    }

    /// Empty if there is no such profile.
    pub fn get(&self, name: &str) -> Result<Values> {
        let Some(lines) = self.0.get(name) else { return Ok(Values::new()) };
        let services =
            lines.get("services").and_then(|name| self.0.get(&format!("services {name}")));
        let mut values = values(lines)?;
        values.extend(services.map(self::values).transpose()?.unwrap_or_default());
        Ok(names::settle(values))
    }
}

/// The settings that bootkube uses. Like AWS's tools, it ignores the rest.
fn values(lines: &Properties) -> Result<Values> {
    let mut values = Values::new();
    // Lines that are indented under one such as `s3 =` are for that service alone.
    let mut service: Option<(String, usize)> = None;
    for (key, value) in lines.iter() {
        let indent = key.len() - key.trim_start().len();
        let mut name = names::short(key.trim().trim_start_matches("export "));
        // The parser joins a line with no `=` to the next name. That line may be a secret, so it is not shown.
        if name.contains('\n') {
            refuse!("it has a line with no name"; "write each line as NAME=VALUE");
        }
        match &service {
            Some((service, depth)) if indent > *depth => {
                if service != "s3" || name != ENDPOINT {
                    continue;
                }
                name = S3_ENDPOINT.into();
            }
            _ => service = value.is_empty().then(|| (name.clone(), indent)),
        }
        if names::is_known(&name) {
            if values.insert(name.clone(), value.into()).is_some() {
                refuse!("it has {} twice", long(&name); "keep one of them");
            }
        } else if let Some(meant) = names::meant_by(&name) {
            refuse!("it has the unknown name {}", key.trim(); "did you mean {}?", long(meant));
        }
    }
    Ok(values)
}
