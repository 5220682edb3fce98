//! The settings of AWS's tools that we read.

use std::collections::BTreeMap;

/// Settings by name, in lower case and without `aws_`.
pub type Values = BTreeMap<String, String>;

pub const KEY_ID: &str = "access_key_id";
pub const SECRET: &str = "secret_access_key";
pub const TOKEN: &str = "session_token";
pub const ENDPOINT: &str = "endpoint_url";
pub const S3_ENDPOINT: &str = "endpoint_url_s3";
pub const REGION: &str = "region";
pub const CHECKSUMS: &str = "request_checksum_calculation";
pub const CA_FILE: &str = "ca_bundle";
/// bootkube's own setting: the content of `CA_FILE` in base64, for hosts that do not have the file.
pub const CA_DATA: &str = "ca_bundle_data";

/// Each setting and its accepted names. The first name that is set wins.
const SETTINGS: [(&str, &[&str]); 8] = [
    (KEY_ID, &[KEY_ID]),
    (SECRET, &[SECRET]),
    (TOKEN, &[TOKEN, "security_token"]),
    (ENDPOINT, &[S3_ENDPOINT, ENDPOINT]),
    (REGION, &[REGION, "default_region"]),
    (CHECKSUMS, &[CHECKSUMS]),
    (CA_FILE, &[CA_FILE]),
    (CA_DATA, &[CA_DATA]),
];

/// Keeps one value for each setting that has any.
pub fn settle(values: Values) -> Values {
    let value = |name: &&str| values.get(*name).filter(|value| !value.is_empty()).cloned();
    let settled = SETTINGS.iter().map(|(setting, names)| (setting, names.iter().find_map(value)));
    settled.filter_map(|(setting, value)| Some((setting.to_string(), value?))).collect()
}

pub fn is_known(name: &str) -> bool {
    known().any(|known| known == name)
}

/// The known name that `unknown` is a typo of. Ignoring a typo could send backups to AWS.
pub fn meant_by(unknown: &str) -> Option<&'static str> {
    match unknown {
        "endpoint" | "s3_endpoint" | "s3_endpoint_url" => Some(ENDPOINT),
        // The endpoint of another service, such as STS.
        _ if unknown.starts_with("endpoint_url_") => None,
        _ => known().find(|known| strsim::damerau_levenshtein(known, unknown) <= 2),
    }
}

fn known() -> impl Iterator<Item = &'static str> {
    SETTINGS.iter().flat_map(|(_, names)| *names).copied()
}

pub fn short(name: &str) -> String {
    name.trim().to_lowercase().trim_start_matches("aws_").into()
}

pub fn long(name: &str) -> String {
    format!("AWS_{}", name.to_uppercase())
}
