//! What the user asked `render` for, unchecked. One struct is both the flags and the config file.

use std::collections::BTreeMap;
use std::path::PathBuf;

use clap::{Parser, ValueEnum};
use schemars::JsonSchema;
use serde::{Deserialize, Deserializer, Serialize};
use serde_json::Value;

use super::additions::or_empty;
use super::hosts::{self, HostList};
use super::pools::{PoolSetting, values_or_empty};
use super::programs::{HostProgram, ProgramSetting};
use super::registries::RegistrySetting;
use super::releases::DEFAULT_VERSION;
use super::{ChartSetting, Patch, SourceFile};
use crate::util::format::FORMAT;
use crate::util::span::Span;

#[derive(Clone, Debug, Parser, Serialize, Deserialize, JsonSchema)]
#[command(about = None, long_about = None)]
#[serde(default, deny_unknown_fields, rename_all = "kebab-case")]
pub struct Settings {
    /// The format of saved settings; leave it out of your own file
    #[arg(skip = FORMAT)]
    pub format: u32,

    /// In the saved settings: a later render from flags alone would lose those of a config file.
    #[arg(skip)]
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    pub from_config: bool,

    /// Where to write the assets
    #[arg(long, value_name = "DIR", default_value = "assets")]
    pub asset_dir: PathBuf,

    /// Keep every key, certificate and token here too, so that any machine renders the same assets
    #[arg(long, value_name = "DIR")]
    #[serde(skip_serializing_if = "Option::is_none")]
    pub secrets_dir: Option<PathBuf>,

    /// Refuse to make or take any keys but those of this cluster; its id is in tls/cluster.id
    #[arg(long, value_name = "ID")]
    #[serde(skip_serializing_if = "Option::is_none")]
    pub cluster_id: Option<String>,

    /// Overwrite hand edits, drop the settings of an earlier --config, and replace a cluster key that is missing
    #[arg(long)]
    pub force: bool,

    /// A manifest of your own, or a folder of them, to copy into the assets; repeatable
    #[arg(long, value_name = "PATH")]
    #[serde(deserialize_with = "list", skip_serializing_if = "Vec::is_empty")]
    pub manifests: Vec<PathBuf>,

    /// A file for control-plane hosts, or a folder of them, to copy into the assets; repeatable
    #[arg(long, value_name = "PATH")]
    #[serde(deserialize_with = "list", skip_serializing_if = "Vec::is_empty")]
    pub files: Vec<PathBuf>,

    /// The range of pod addresses; an IPv4 and an IPv6 range for dual-stack
    #[arg(
        long,
        value_name = "RANGES",
        value_delimiter = ',',
        default_value = "10.2.0.0/16",
        help_heading = "Network"
    )]
    #[serde(deserialize_with = "comma_list")]
    pub pod_cidr: Vec<String>,

    /// The range of Service addresses; of a dual-stack pair, the first is primary
    #[arg(
        long,
        value_name = "RANGES",
        value_delimiter = ',',
        default_value = "10.3.0.0/24",
        help_heading = "Network"
    )]
    #[serde(deserialize_with = "comma_list")]
    pub service_cidr: Vec<String>,

    /// The prefix length of each node's share of the pod range [default: 24 for IPv4, 64 for IPv6]
    #[arg(long, value_name = "BITS", value_delimiter = ',', help_heading = "Network")]
    #[serde(deserialize_with = "comma_list", skip_serializing_if = "Vec::is_empty")]
    pub node_cidr_mask_size: Vec<String>,

    /// The pod network: flannel, bridge (hosts on one link) or none [default: as last time, or flannel]
    #[arg(long, value_name = "NAME", help_heading = "Network")]
    #[serde(skip_serializing_if = "Option::is_none")]
    pub network_provider: Option<String>,

    /// Leave out the add-on that enforces NetworkPolicies; `=false` adds it [default: as last time, or false]
    #[arg(
        long,
        value_name = "BOOL",
        num_args = 0..=1,
        require_equals = true,
        default_missing_value = "true",
        hide_possible_values = true,
        help_heading = "Network"
    )]
    #[serde(skip_serializing_if = "Option::is_none")]
    pub no_network_policies: Option<bool>,

    /// How kube-proxy programs Services
    #[arg(long, value_name = "MODE", default_value = "iptables", help_heading = "Network")]
    pub proxy_mode: ProxyMode,

    /// Leave --cluster-cidr, and so its masquerade rule, out of kube-proxy
    #[arg(long, help_heading = "Network")]
    pub no_proxy_cluster_cidr: bool,

    /// The DNS domain of Services
    #[arg(long, value_name = "DOMAIN", default_value = "cluster.local", help_heading = "Network")]
    pub cluster_domain: String,

    /// Have these DNS servers answer for a domain; repeatable
    #[arg(long, value_name = "DOMAIN=ADDRESSES", help_heading = "Network")]
    #[serde(deserialize_with = "list", skip_serializing_if = "Vec::is_empty")]
    pub stub_domain: Vec<String>,

    /// URLs of the API; the first is the endpoint
    #[arg(
        long,
        value_name = "URLS",
        value_delimiter = ',',
        default_value = "https://127.0.0.1:6443",
        help_heading = "Cluster"
    )]
    #[serde(deserialize_with = "comma_list")]
    pub api_servers: Vec<String>,

    /// Let a host shut down without stopping its pods in order; `=false` has it do so [default: as last time, or false]
    #[arg(
        long,
        value_name = "BOOL",
        num_args = 0..=1,
        require_equals = true,
        default_missing_value = "true",
        hide_possible_values = true,
        help_heading = "Cluster"
    )]
    #[serde(skip_serializing_if = "Option::is_none")]
    pub no_graceful_shutdown: Option<bool>,

    /// A free address on the hosts' link, for one healthy control-plane host to hold; it is the default endpoint
    #[arg(long, value_name = "IP", help_heading = "Cluster")]
    #[serde(skip_serializing_if = "Option::is_none")]
    pub virtual_address: Option<String>,

    /// The port that API servers listen on [default: the endpoint's]
    #[arg(long, value_name = "PORT", help_heading = "Cluster")]
    #[serde(skip_serializing_if = "Option::is_none")]
    pub api_server_port: Option<u16>,

    /// The cluster's name in kubeconfigs
    #[arg(long, value_name = "NAME", default_value = "bootkube", help_heading = "Cluster")]
    pub cluster_name: String,

    /// The version of the control plane and kube-proxy
    #[arg(
        long,
        value_name = "VERSION",
        help = format!("The version of the control plane and kube-proxy [default: as last time, or {DEFAULT_VERSION}]"),
        help_heading = "Cluster"
    )]
    #[serde(skip_serializing_if = "Option::is_none")]
    pub kubernetes_version: Option<String>,

    /// `external` if a cloud controller manager will initialise the nodes
    #[arg(long, value_name = "NAME", help_heading = "Cluster")]
    #[serde(skip_serializing_if = "Option::is_none")]
    pub cloud_provider: Option<String>,

    /// Pull every image from this registry, under its usual path
    #[arg(long, value_name = "HOST", help_heading = "Cluster")]
    #[serde(skip_serializing_if = "Option::is_none")]
    pub image_registry: Option<String>,

    /// Where hosts get their programs: a URL, a folder, or what `bootkube airgap` wrote
    #[arg(long, value_name = "PLACE", help_heading = "Cluster")]
    #[serde(skip_serializing_if = "Option::is_none")]
    pub mirror: Option<String>,
    /// Add a flag to a component, or replace ours of the same name; a list that we rely on keeps our items; repeatable
    #[arg(long, value_name = "COMPONENT=--FLAG=VALUE", help_heading = "Cluster")]
    #[serde(deserialize_with = "list", skip_serializing_if = "Vec::is_empty")]
    pub extra_arg: Vec<String>,

    /// How long the join token works, counted from the first boot; 0 for ever
    #[arg(long, value_name = "DURATION", default_value = "24h", help_heading = "Cluster")]
    #[schemars(with = "String")]
    pub token_ttl: Span,

    /// More names for the API server's certificate: IP=ADDRESS, DNS=NAME, or either bare
    #[arg(long, value_name = "NAMES", value_delimiter = ',', help_heading = "Certificates")]
    #[serde(deserialize_with = "comma_list", skip_serializing_if = "Vec::is_empty")]
    pub api_server_alt_names: Vec<String>,

    /// The certificate of your own cluster CA [default: a new CA]
    #[arg(long, value_name = "FILE", help_heading = "Certificates")]
    #[serde(skip_serializing_if = "Option::is_none")]
    pub ca_certificate_path: Option<PathBuf>,

    /// The key of your own cluster CA
    #[arg(long, value_name = "FILE", help_heading = "Certificates")]
    #[serde(skip_serializing_if = "Option::is_none")]
    pub ca_private_key_path: Option<PathBuf>,

    /// The kind of new keys
    #[arg(long, value_name = "KIND", default_value = "ecdsa-p256", help_heading = "Certificates")]
    pub key_algorithm: KeyAlgorithm,

    /// How long certificates last; CAs last ten years
    #[arg(long, value_name = "DURATION", default_value = "365d", help_heading = "Certificates")]
    #[schemars(with = "String")]
    pub cert_lifetime: Span,

    /// How often the cluster backs itself up; 0 for never
    #[arg(long, value_name = "DURATION", default_value = "12h", help_heading = "Backups")]
    #[schemars(with = "String")]
    pub backup_every: Span,

    /// How many of those backups to keep
    #[arg(long, value_name = "COUNT", default_value = "5", help_heading = "Backups")]
    pub backup_keep: u16,

    /// A folder of the control-plane hosts, or s3://BUCKET/FOLDER [default: /var/backups/bootkube]
    #[arg(long, value_name = "PLACE", help_heading = "Backups")]
    #[serde(skip_serializing_if = "Option::is_none")]
    pub backup_to: Option<String>,

    /// Public keys of `age` to encrypt them to; a bucket needs one
    #[arg(long, value_name = "KEYS", value_delimiter = ',', help_heading = "Backups")]
    #[serde(deserialize_with = "comma_list", skip_serializing_if = "Vec::is_empty")]
    pub backup_recipient: Vec<String>,

    /// The bucket's AWS_ACCESS_KEY_ID, AWS_SECRET_ACCESS_KEY, AWS_REGION and AWS_ENDPOINT_URL
    #[arg(long, value_name = "FILE", help_heading = "Backups")]
    #[serde(skip_serializing_if = "Option::is_none")]
    pub backup_credentials_path: Option<PathBuf>,

    /// URLs of an etcd of your own [default: bootkube runs etcd]
    #[arg(long, value_name = "URLS", value_delimiter = ',', help_heading = "External etcd")]
    #[serde(deserialize_with = "comma_list", skip_serializing_if = "Vec::is_empty")]
    pub etcd_servers: Vec<String>,

    /// The CA that signed that etcd's certificate
    #[arg(long, value_name = "FILE", help_heading = "External etcd")]
    #[serde(skip_serializing_if = "Option::is_none")]
    pub etcd_ca_path: Option<PathBuf>,

    /// A client certificate for that etcd
    #[arg(long, value_name = "FILE", help_heading = "External etcd")]
    #[serde(skip_serializing_if = "Option::is_none")]
    pub etcd_certificate_path: Option<PathBuf>,

    /// The key of that client certificate
    #[arg(long, value_name = "FILE", help_heading = "External etcd")]
    #[serde(skip_serializing_if = "Option::is_none")]
    pub etcd_private_key_path: Option<PathBuf>,

    /// The hosts that `apply` installs over SSH
    #[arg(skip)]
    #[serde(deserialize_with = "hosts::if_present", skip_serializing_if = "Option::is_none")]
    pub hosts: Option<HostList>,
    /// Labels, taints and kubelet settings for groups of hosts
    #[arg(skip)]
    #[serde(deserialize_with = "values_or_empty", skip_serializing_if = "BTreeMap::is_empty")]
    #[schemars(with = "BTreeMap<String, Option<PoolSetting>>")]
    pub pools: BTreeMap<String, PoolSetting>,
    /// Mirrors, CAs and credentials, by the name of a registry
    #[arg(skip)]
    #[serde(deserialize_with = "values_or_empty", skip_serializing_if = "BTreeMap::is_empty")]
    #[schemars(with = "BTreeMap<String, Option<RegistrySetting>>")]
    pub registries: BTreeMap<String, RegistrySetting>,
    /// Versions and checksums of your own for the hosts' programs
    #[arg(skip)]
    #[serde(deserialize_with = "or_empty", skip_serializing_if = "BTreeMap::is_empty")]
    pub programs: BTreeMap<HostProgram, ProgramSetting>,
    /// Changes to the rendered objects and configuration files, in order
    #[arg(skip)]
    #[serde(deserialize_with = "or_empty", skip_serializing_if = "Vec::is_empty")]
    pub patches: Vec<Patch>,

    /// Helm releases
    #[arg(skip)]
    #[serde(deserialize_with = "or_empty", skip_serializing_if = "Vec::is_empty")]
    pub charts: Vec<ChartSetting>,

    /// The config file, so that an error can name a line of it.
    #[arg(skip)]
    #[serde(skip)]
    pub source: SourceFile,
}

impl Default for Settings {
    fn default() -> Self {
        Self::parse_from(["render"])
    }
}

impl Settings {
    /// Every path that `render` reads, except the path of a chart itself.
    pub fn input_paths(&mut self) -> impl Iterator<Item = &mut PathBuf> {
        let keys = [
            &mut self.secrets_dir,
            &mut self.ca_certificate_path,
            &mut self.ca_private_key_path,
            &mut self.backup_credentials_path,
            &mut self.etcd_ca_path,
            &mut self.etcd_certificate_path,
            &mut self.etcd_private_key_path,
        ];
        let hosts = match &mut self.hosts {
            Some(HostList::File(path)) => Some(path),
            _ => None,
        };
        keys.into_iter()
            .flatten()
            .chain(hosts)
            .chain(
                self.registries
                    .values_mut()
                    .flat_map(|it| it.ca.iter_mut().chain(&mut it.credentials)),
            )
            .chain(&mut self.manifests)
            .chain(&mut self.files)
            .chain(self.charts.iter_mut().flat_map(|chart| &mut chart.values_files))
    }
}

#[derive(Clone, Copy, Debug, PartialEq, ValueEnum, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "lowercase")]
pub enum ProxyMode {
    Iptables,
    Nftables,
    None,
}

#[derive(Clone, Copy, Debug, PartialEq, ValueEnum, Serialize, Deserialize, JsonSchema)]
pub enum KeyAlgorithm {
    #[serde(rename = "ecdsa-p256")]
    EcdsaP256,
    #[value(name = "rsa-2048")]
    #[serde(rename = "rsa-2048")]
    Rsa2048,
    #[value(name = "rsa-4096")]
    #[serde(rename = "rsa-4096")]
    Rsa4096,
}

/// A YAML list, or one value in place of a list of one.
fn list<'de, D: Deserializer<'de>, T: From<String>>(deserializer: D) -> Result<Vec<T>, D::Error> {
    let scalar = |value| match value {
        Value::String(text) => Ok(text.into()),
        Value::Number(number) => Ok(number.to_string().into()),
        _ => Err(serde::de::Error::custom("expected text, or a list of texts")),
    };
    match Value::deserialize(deserializer)? {
        Value::Null => Ok(Vec::new()),
        Value::Array(items) => items.into_iter().map(scalar).collect(),
        value => Ok(vec![scalar(value)?]),
    }
}

/// Like [`list`], but also split at commas, as the flag is.
pub(super) fn comma_list<'de, D: Deserializer<'de>>(
    deserializer: D,
) -> Result<Vec<String>, D::Error> {
    Ok(list::<_, String>(deserializer)?
        .iter()
        .flat_map(|item| item.split(','))
        .map(|item| item.trim().to_owned())
        .collect())
}
