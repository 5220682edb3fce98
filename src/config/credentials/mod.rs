//! A bucket's credentials and settings, from where AWS's own tools read them.

mod names;
mod profile;

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use base64::prelude::{BASE64_STANDARD, Engine};
use rustls::RootCertStore;
use url::Url;

use self::names::{CA_DATA, CA_FILE, CHECKSUMS, Values, long};
pub use self::names::{ENDPOINT, KEY_ID, REGION, SECRET, TOKEN};
use self::profile::Profiles;
use crate::util::error::{Hint, refuse};
use crate::util::{files, text};

/// Always holds an access key: without one, a client would ask a metadata service.
pub struct BucketCredentials(Values);

/// The variables of the user who runs the command.
pub struct Environment(BTreeMap<String, String>);

impl BucketCredentials {
    /// Parses the file that `render` wrote. An older one may lack the region, which is then us-east-1.
    pub fn parse(bytes: &[u8]) -> Result<Self> {
        Self::new(Profiles::parse(bytes)?.choose(None)?)
    }

    /// Reads a user's file of variables or profiles. Of several profiles, one must be named.
    pub fn read(path: &Path, profile: Option<&str>, environment: &Environment) -> Result<Self> {
        let bytes = files::read(path).hint("give the credentials in a file that you may read")?;
        let read = || Self::of_user(Profiles::parse(&bytes)?.choose(profile)?, environment);
        read().with_context(|| path.display().to_string())
    }

    /// Each setting is from a variable, or else from ~/.aws/credentials, or else from ~/.aws/config.
    pub fn find(environment: &Environment) -> Result<Self> {
        let mut values = environment.settings();
        for (variable, usual) in [
            ("AWS_SHARED_CREDENTIALS_FILE", "~/.aws/credentials"),
            ("AWS_CONFIG_FILE", "~/.aws/config"),
        ] {
            let path = environment.expand(environment.get(variable).unwrap_or(usual));
            let bytes = files::read_if_present(&path)
                .hint(format!("set {variable} to a file that you may read"))?;
            let mut profile = Profiles::parse(&bytes.unwrap_or_default())
                .and_then(|profiles| profiles.get(environment.profile_or_default()))
                .with_context(|| path.display().to_string())?;
            // A key's id, secret and token must all come from the same source.
            if values.contains_key(KEY_ID) {
                profile.retain(|name, _| ![SECRET, TOKEN].contains(&name.as_str()));
            } else {
                values.retain(|name, _| ![SECRET, TOKEN].contains(&name.as_str()));
            }
            profile.extend(values);
            values = profile;
        }
        Self::of_user(values, environment)
    }

    fn of_user(mut values: Values, environment: &Environment) -> Result<Self> {
        if let Some(path) = values.remove(CA_FILE) {
            let bundle = certificates(&environment.expand(&path)).with_context(|| long(CA_FILE))?;
            values.insert(CA_DATA.into(), BASE64_STANDARD.encode(bundle));
        }
        let credentials = Self::new(values)?;
        if credentials.get(REGION).or(credentials.get(ENDPOINT)).is_none() {
            refuse!(
                "{} is missing", long(REGION);
                "give the bucket's region, as in AWS_REGION=us-east-1, or for a server that is not AWS's, {}", long(ENDPOINT)
            );
        }
        Ok(credentials)
    }

    fn new(values: Values) -> Result<Self> {
        if let Some(name) = [KEY_ID, SECRET].into_iter().find(|name| !values.contains_key(*name)) {
            refuse!(
                "{} is missing", long(name);
                "give a file with a line {}=…; for a profile of SSO or of a role, `aws configure export-credentials --format env` prints one", long(name)
            );
        }
        values.iter().try_for_each(|(name, value)| check(name, value))?;
        Ok(Self(values))
    }

    pub fn get(&self, name: &str) -> Option<&str> {
        self.0.get(name).map(String::as_str)
    }

    /// The CAs, as PEM, to trust instead of the system's.
    pub fn ca_bundle(&self) -> Result<Option<Vec<u8>>> {
        self.get(CA_DATA)
            .map(|data| BASE64_STANDARD.decode(data))
            .transpose()
            .context(long(CA_DATA))
    }

    /// Object Lock refuses uploads without a checksum, but servers other than AWS's may not support one.
    pub fn wants_checksums(&self) -> bool {
        let is_of_aws = |endpoint: &str| {
            let host = Url::parse(endpoint).ok().and_then(|url| url.domain().map(String::from));
            host.is_some_and(|host| host.trim_end_matches(".cn").ends_with(".amazonaws.com"))
        };
        match self.get(CHECKSUMS) {
            Some(when) => when.eq_ignore_ascii_case("when_supported"),
            None => self.get(ENDPOINT).is_none_or(is_of_aws),
        }
    }

    /// The settings as a self-contained file of variables.
    pub fn text(&self) -> String {
        self.0.iter().map(|(name, value)| format!("{}={value}\n", long(name))).collect()
    }

    pub fn secrets(&self) -> impl Iterator<Item = &str> {
        [KEY_ID, SECRET, TOKEN].into_iter().filter_map(|name| self.get(name))
    }
}

/// The certificates of a PEM file, without any key that it also holds.
fn certificates(path: &Path) -> Result<String> {
    let bytes =
        files::read(path).hint("correct the path; a relative one starts at the current folder")?;
    let blocks = text::decode(&bytes).ok().and_then(|text| pem::parse_many(&*text).ok());
    let mut blocks = blocks.unwrap_or_default();
    blocks.retain(|block| block.tag() == "CERTIFICATE");
    let is_whole = |block: &pem::Pem| RootCertStore::empty().add(block.contents().into()).is_ok();
    if blocks.is_empty() || !blocks.iter().all(is_whole) {
        refuse!("{} holds no certificate, or a damaged one", path.display(); "give a PEM file with the CA of the bucket's server");
    }
    Ok(pem::encode_many(&blocks))
}

fn check(name: &str, value: &str) -> Result<()> {
    let is_plain = |c: char| c.is_ascii_alphanumeric() || "-_".contains(c);
    let is_url =
        |url: Url| ["http", "https"].contains(&url.scheme()) && !url.authority().contains('@');
    match name {
        CA_FILE => {
            refuse!("{} names a file that hosts do not have", long(name); "give it in the file of `backup-credentials-path`, and render again")
        }
        _ if !value.chars().all(|c| c.is_ascii_graphic()) => {
            refuse!("{} holds a space, or a letter that is not ASCII", long(name); "put nothing after the value, not even a comment")
        }
        ENDPOINT if !Url::parse(value).is_ok_and(is_url) => {
            refuse!("{} is not a URL", long(name); "give one such as https://s3.example.com, with no password")
        }
        REGION if !value.chars().all(is_plain) => {
            refuse!("{} is not a region", long(name); "give one such as eu-west-1")
        }
        CHECKSUMS if !["when_supported", "when_required"].contains(&&*value.to_lowercase()) => {
            refuse!("{} has an unknown value", long(name); "give when_supported to send checksums, or when_required to send none")
        }
        _ => Ok(()),
    }
}

impl Environment {
    pub fn current() -> Self {
        let variables = std::env::vars_os()
            .filter_map(|(name, value)| name.into_string().ok().zip(value.into_string().ok()));
        Self(variables.collect())
    }

    pub fn profile(&self) -> Option<&str> {
        self.get("AWS_PROFILE").or(self.get("AWS_DEFAULT_PROFILE"))
    }

    pub fn profile_or_default(&self) -> &str {
        self.profile().unwrap_or("default")
    }

    fn get(&self, name: &str) -> Option<&str> {
        self.0.get(name).map(String::as_str).filter(|value| !value.is_empty())
    }

    fn settings(&self) -> Values {
        let ours = self.0.iter().filter(|(name, _)| name.starts_with("AWS_"));
        names::settle(ours.map(|(name, value)| (names::short(name), value.clone())).collect())
    }

    /// Expands `~/`, as no shell has done so for a path in a file.
    fn expand(&self, path: &str) -> PathBuf {
        match (path.strip_prefix("~/"), self.get("HOME")) {
            (Some(rest), Some(home)) => Path::new(home).join(rest),
            _ => path.into(),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::util::error::{describe, hint_of};

    const KEY: &str = "AWS_ACCESS_KEY_ID=id\nAWS_SECRET_ACCESS_KEY=a/b+c=\n";

    fn with_key(more: &str) -> Result<BucketCredentials> {
        BucketCredentials::parse(format!("{KEY}{more}\n").as_bytes())
    }

    #[test]
    fn variables_and_a_profile_read_the_same() {
        for saved in [
            KEY,
            "\u{feff}# ours\r\nexport AWS_ACCESS_KEY_ID='id' \r\nexport AWS_SECRET_ACCESS_KEY=\"a/b+c=\"\r\n",
            "[default]\naws_access_key_id = id\naws_secret_access_key = a/b+c=\nregion =\n",
            "[ops]\n  region =\n  # ours\n  aws_access_key_id = id\n  \n  aws_secret_access_key = a/b+c=\n",
            "[profile ops]\noutput = json\ns3 =\n  addressing_style = path\nsqs =\n  endpoint_url = http://a\n\
            aws_access_key_id: id\naws_secret_access_key: a/b+c=\nx_security_token_expires = 2099-01-01T00:00:00Z\n",
            &format!("{KEY}AWS_PAGER=\nAWS_ENDPOINT_URL_STS=http://a\nOTHER=a b\n"),
        ] {
            assert_eq!(BucketCredentials::parse(saved.as_bytes()).expect(saved).text(), KEY);
        }
    }

    #[test]
    fn of_two_names_for_one_setting_the_one_that_aws_prefers_counts() {
        for (more, name, value) in [
            ("AWS_ENDPOINT_URL_S3=http://s3\nAWS_ENDPOINT_URL=http://any", ENDPOINT, "http://s3"),
            ("endpoint_url = http://any\ns3 =\n  endpoint_url = http://s3", ENDPOINT, "http://s3"),
            (
                "services = own\n[services own]\ns3 =\n  endpoint_url = http://s3",
                ENDPOINT,
                "http://s3",
            ),
            ("AWS_REGION=a\nAWS_DEFAULT_REGION=b", REGION, "a"),
            ("AWS_DEFAULT_REGION=b", REGION, "b"),
            ("AWS_SECURITY_TOKEN=old", TOKEN, "old"),
        ] {
            assert_eq!(with_key(more).expect(more).get(name), Some(value), "{more}");
        }
    }

    #[test]
    fn a_mistake_is_named_and_no_error_shows_a_secret() {
        for (more, words) in [
            ("hunter2", "cannot be read"),
            ("hunter2\nAWS_ENDPOINT_URL=http://a", "a line with no name"),
            ("[other]\naws_access_key_id=hunter2", "outside of any"),
            ("aws_access_key_id=hunter2", "twice"),
            ("AWS_SESSION_TOKEN=hunter2 # new", "holds a space"),
            ("AWS_ENDPOINT_URL=https://ada:hunter2@b", "not a URL"),
            ("AWS_ENDPOINT_URL=hunter2:9000", "not a URL"),
            ("AWS_ENDPONT_URL=hunter2", "did you mean AWS_ENDPOINT_URL?"),
            ("AWS_ENDPOINT=hunter2", "did you mean AWS_ENDPOINT_URL?"),
            ("AWS_REGION=hunter2/", "not a region"),
            ("AWS_REQUEST_CHECKSUM_CALCULATION=hunter2", "when_supported"),
            ("AWS_CA_BUNDLE=hunter2", "hosts do not have"),
        ] {
            let error = with_key(more).err().expect(more);
            let said = describe(&error) + hint_of(&error).unwrap();
            assert!(said.contains(words) && !said.contains("hunter2"), "{said}");
        }
    }

    #[test]
    fn a_variable_comes_before_a_profile_and_a_key_is_never_mixed_from_both() {
        let home = tempfile::tempdir().unwrap();
        let write =
            |file, text: &str| files::write(home.path().join(file), text, files::PRIVATE).unwrap();
        write(".aws/config", "[default]\nregion = usual\n[profile ops]\nregion = far\n");
        write(
            ".aws/credentials",
            "[default]\naws_access_key_id = ada\naws_secret_access_key = a\naws_session_token = t\n\
            [ops]\naws_access_key_id = bob\naws_secret_access_key = b\n",
        );
        for (variables, found) in [
            ("", "ada usual a t"),
            ("AWS_PROFILE=ops AWS_SESSION_TOKEN=stale", "bob far b"),
            ("AWS_DEFAULT_REGION=near", "ada near a t"),
            ("AWS_ACCESS_KEY_ID=eve AWS_SECRET_ACCESS_KEY=e", "eve usual e"),
        ] {
            let pairs = variables.split_whitespace().filter_map(|pair| pair.split_once('='));
            let pairs = pairs.chain([("HOME", home.path().to_str().unwrap())]);
            let environment =
                Environment(pairs.map(|(name, value)| (name.into(), value.into())).collect());
            let values = BucketCredentials::find(&environment).unwrap().0;
            assert_eq!(text::join(values.values(), " "), found, "{variables}");
        }
    }

    #[test]
    fn checksums_go_to_aws_and_to_any_server_that_is_said_to_know_them() {
        for (more, expected) in [
            ("", true),
            ("AWS_ENDPOINT_URL=https://s3.eu-west-1.amazonaws.com", true),
            ("AWS_ENDPOINT_URL=https://s3.example.test", false),
            ("AWS_ENDPOINT_URL=http://a\nAWS_REQUEST_CHECKSUM_CALCULATION=WHEN_SUPPORTED", true),
            ("AWS_REQUEST_CHECKSUM_CALCULATION=when_required", false),
        ] {
            assert_eq!(with_key(more).unwrap().wants_checksums(), expected, "{more}");
        }
    }
}
