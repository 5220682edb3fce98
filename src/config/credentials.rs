//! A bucket's credentials, under the names that AWS's own tools read.

use std::collections::BTreeMap;

use anyhow::Result;
use ini::{Ini, ParseOption};
use url::Url;

use crate::util::error::{nearest, problem, refuse};
use crate::util::text;

pub const KEY_ID: &str = "access_key_id";
pub const SECRET: &str = "secret_access_key";
pub const TOKEN: &str = "session_token";
pub const ENDPOINT: &str = "endpoint_url";
const REGION: &str = "region";
const NAMES: [&str; 6] = [KEY_ID, SECRET, TOKEN, ENDPOINT, REGION, "default_region"];

/// By their names in lower case, without `aws_`. With no key a client would ask a metadata service.
pub struct Credentials(pub BTreeMap<String, String>);

impl Credentials {
    /// A file of variables, or one profile of `~/.aws/credentials`.
    pub fn parse(bytes: &[u8]) -> Result<Self> {
        let literally = ParseOption { enabled_escape: false, ..ParseOption::default() };
        let file = Ini::load_from_str_opt(&text::decode(bytes)?, literally).map_err(
            |error| problem!("line {} cannot be read", error.line; "write each line as NAME=VALUE"),
        )?;
        let mut values = BTreeMap::new();
        for (name, value) in file.iter().flat_map(|(_, profile)| profile.iter()) {
            let name = short(name.trim_start_matches("export "));
            if !NAMES.contains(&&*name) {
                // A line with no name would be quoted as one.
                let meant = long(nearest(&name, NAMES).unwrap_or_default());
                refuse!("it has a name that is unknown"; "did you mean {meant}? These are known: {}", text::join(NAMES.map(long), ", "));
            }
            if values.insert(name.clone(), value.to_owned()).is_some() {
                refuse!("it has {} twice", long(&name); "keep one profile in it");
            }
        }
        Self::new(values)
    }

    pub fn among(variables: impl Iterator<Item = (String, String)>) -> Result<Self> {
        let ours = variables.filter(|(name, _)| NAMES.map(long).contains(name));
        Self::new(ours.map(|(name, value)| (short(&name), value)).collect())
    }

    fn new(mut values: BTreeMap<String, String>) -> Result<Self> {
        values.retain(|_, value| !value.is_empty());
        if let Some(name) = [KEY_ID, SECRET].into_iter().find(|it| !values.contains_key(*it)) {
            refuse!("{} is missing", long(name); "give a file with a line {}=…", long(name));
        }
        for (name, value) in &values {
            let is_plain = |c: char| c.is_ascii_alphanumeric() || "-_".contains(c);
            let is_url = |it: Url| it.scheme().starts_with("http") && !it.authority().contains('@');
            if !value.chars().all(|c| c.is_ascii_graphic()) {
                refuse!("{} holds a space, or a letter that is not ASCII", long(name); "put nothing after the value, not even a comment");
            } else if name == ENDPOINT && !Url::parse(value).is_ok_and(is_url) {
                refuse!("{} is not a URL", long(name); "give one such as https://s3.example.com, with no password");
            } else if name.ends_with(REGION) && !value.chars().all(is_plain) {
                refuse!("{} is not a region", long(name); "give one such as eu-west-1");
            }
        }
        Ok(Self(values))
    }

    /// As a file of variables.
    pub fn text(&self) -> String {
        self.0.iter().map(|(name, value)| format!("{}={value}\n", long(name))).collect()
    }

    pub fn secrets(&self) -> impl Iterator<Item = &String> {
        [KEY_ID, SECRET, TOKEN].into_iter().filter_map(|name| self.0.get(name))
    }
}

fn short(name: &str) -> String {
    name.trim().to_lowercase().trim_start_matches("aws_").into()
}

fn long(name: &str) -> String {
    format!("AWS_{}", name.to_uppercase())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn variables_and_a_profile_read_the_same_and_no_error_shows_a_secret() {
        for saved in [
            "AWS_ACCESS_KEY_ID=id\nAWS_SECRET_ACCESS_KEY=a/b+c=",
            "\u{feff}# ours\r\nexport AWS_ACCESS_KEY_ID='id' \r\nexport AWS_SECRET_ACCESS_KEY=\"a/b+c=\"\r\n",
            "[default]\naws_access_key_id = id\naws_secret_access_key = a/b+c=\nregion =\n",
        ] {
            let read = Credentials::parse(saved.as_bytes()).unwrap();
            assert_eq!(text::join(read.0.values(), " "), "id a/b+c=");
        }
        for more in [
            "hunter2",
            "hunter2=",
            "[other]\naws_access_key_id=hunter2",
            "AWS_SESSION_TOKEN=hunter2 # new",
            "AWS_ENDPOINT_URL=https://ada:hunter2@b",
            "AWS_ENDPOINT_URL=hunter2:9000",
            "AWS_REGION=hunter2/",
        ] {
            let file = format!("AWS_ACCESS_KEY_ID=a\nAWS_SECRET_ACCESS_KEY=b\n{more}\n");
            let error = Credentials::parse(file.as_bytes()).err().expect(more);
            assert!(
                !format!("{:?}", error.downcast::<crate::util::error::Problem>())
                    .contains("hunter2")
            );
        }
    }
}
