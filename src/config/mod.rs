//! A cluster's settings, checked. Only `credentials` reads files.

mod additions;
pub mod backups;
mod component;
pub mod credentials;
mod defaults;
mod extra_args;
pub mod flags;
pub mod hosts;
pub mod images;
pub mod mirror;
mod names;
pub mod node;
pub mod pools;
pub mod programs;
pub mod ranges;
pub mod registries;
pub mod releases;
pub mod schema;
mod settings;
mod source;
mod stubs;
pub mod timing;
pub mod token;
mod version;

use std::net::IpAddr;

use anyhow::Result;

pub use self::additions::{ChartSetting, Patch};
pub use self::component::*;
pub use self::defaults::Defaults;
use self::extra_args::ExtraArgs;
pub use self::names::{Endpoint, Name, dns_name};
pub use self::ranges::{PodRanges, Ranges, ServiceRanges};
use self::ranges::{alternative, family};
pub use self::settings::{KeyAlgorithm, ProxyMode, Settings};
pub use self::source::SourceFile;
use self::stubs::StubDomain;
pub use self::version::{Version, image_numbers, split_image};
use crate::util::error::{problem, refuse};

/// The kubelet's health, kube-proxy's metrics and health, flannel's health, and the metrics of policies.
const NODE_HEALTH_PORTS: [u16; 5] = [10248, 10249, 10256, 10267, 10268];

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Network {
    Flannel,
    Bridge,
    None,
}

#[derive(Debug)]
pub struct Cluster {
    pub settings: Settings,
    /// Recorded, so that the next render keeps them.
    pub defaults: Defaults,
    pub version: Version,
    pub pods: PodRanges,
    pub services: ServiceRanges,
    pub domain: String,
    pub stub_domains: Vec<StubDomain>,
    pub endpoint: Endpoint,
    pub virtual_address: Option<IpAddr>,
    /// Where API servers listen, unless a flag of the user's moves them.
    pub api_port: u16,
    /// The hosts of all API URLs, and the alternative names.
    pub api_names: Vec<Name>,
    /// Empty if bootkube runs etcd.
    pub external_etcd: Vec<Endpoint>,
    pub network: Network,
    pub external_cloud: bool,
    pub extra_args: ExtraArgs,
    pub backups: backups::Schedule,
    pub warnings: Vec<String>,
}

impl Cluster {
    /// `recorded` is `None` for a cluster that has not been rendered before.
    pub fn new(mut settings: Settings, recorded: Option<Defaults>) -> Result<Self> {
        let is_new = recorded.is_none();
        let defaults = recorded.unwrap_or_else(Defaults::for_new_cluster).fill_in(&mut settings);
        let mut warnings = Vec::new();
        let version: Version = defaults.kubernetes_version.parse()?;
        warnings.extend(version.check_supported()?);
        if settings.proxy_mode == ProxyMode::Nftables {
            warnings.extend(releases::nft_warning(&version));
        }
        check_plain_values(&settings)?;

        let api_servers = each(&settings.api_servers, |url| Endpoint::parse("--api-servers", url))?;
        let alt_names = each(&settings.api_server_alt_names, |name| {
            Name::parse("--api-server-alt-names", name)
        })?;
        let external_etcd = external_etcd(&settings)?;

        let services =
            Ranges::parse("--service-cidr", &settings.service_cidr.join(","), &mut warnings)?;
        let pods = Ranges::parse("--pod-cidr", &settings.pod_cidr.join(","), &mut warnings)?;
        let masks = each(&settings.node_cidr_mask_size, node_mask)?;
        let virtual_address =
            settings.virtual_address.as_deref().map(virtual_address).transpose()?;
        let mut endpoint = endpoint(&api_servers)?;
        if let Some(address) = virtual_address.filter(|_| endpoint.host.is_loopback()) {
            let port = settings.api_server_port.unwrap_or(endpoint.port);
            endpoint = Endpoint { host: Name::Ip(address), port };
        }
        let domain = dns_name("--cluster-domain", &settings.cluster_domain)?;
        let mut cluster = Self {
            pods: PodRanges::new(pods.ordered_like(&services), &masks)?,
            services: ServiceRanges::new(
                "--service-cidr",
                services,
                &version,
                external_etcd.is_empty(),
            )?,
            stub_domains: StubDomain::parse_all(&settings.stub_domain, &domain)?,
            domain,
            api_port: api_port(settings.api_server_port, &endpoint, virtual_address)?,
            endpoint,
            virtual_address,
            api_names: api_servers
                .iter()
                .map(|server| server.host.clone())
                .chain(alt_names)
                .chain(virtual_address.map(Name::Ip))
                .collect(),
            network: network(&defaults.network_provider)?,
            external_cloud: external_cloud(settings.cloud_provider.as_deref())?,
            extra_args: ExtraArgs::parse(&settings.extra_arg)?,
            backups: backups::Schedule::new(&settings)?,
            external_etcd,
            version,
            settings,
            defaults,
            warnings,
        };
        cluster.check_ranges()?;
        match cluster.services.check_allocator(&cluster.version) {
            // An existing cluster cannot change its range, and must still render in order to upgrade.
            Err(error) if !is_new => cluster.warnings.push(format!("{error}; upgrade Kubernetes")),
            checked => checked?,
        }
        Ok(cluster)
    }

    /// Whether our add-on enforces them. A third-party network must do that itself.
    pub fn enforces_network_policies(&self) -> bool {
        self.network != Network::None && !self.defaults.no_network_policies
    }

    /// The reference of an upstream image, in the user's registry if there is one.
    pub fn image(&self, upstream_registry: &str, path: &str) -> String {
        let registry = self.settings.image_registry.as_deref().unwrap_or(upstream_registry);
        format!("{}/{path}", registry.trim_end_matches('/'))
    }

    fn check_ranges(&self) -> Result<()> {
        let pods = &self.pods.ranges;
        let services = &self.services.ranges;
        if let Some(range) = services.iter().find(|range| pods.of_family(range.is_ipv4()).is_none())
        {
            refuse!(
                "--service-cidr {range} is {}, but --pod-cidr {pods} has no such range", family(range.is_ipv4());
                "give --pod-cidr a range of each family in --service-cidr, such as {}",
                if range.is_ipv4() { "10.2.0.0/16" } else { "fd00:2::/56" }
            );
        }
        let etcd_hosts = self.external_etcd.iter().map(|server| &server.host);
        // The API's Service address is allowed as a name, but not as the endpoint: it needs kube-proxy.
        let names = self.api_names.iter().filter(|name| name.ip() != Some(self.services.api()));
        let given = names.chain(etcd_hosts).chain([&self.endpoint.host]);
        let hosts: Vec<IpAddr> = given.filter_map(Name::ip).collect();
        let taken: Vec<_> =
            pods.iter().chain(services.iter()).chain(hosts.iter().map(|&ip| ip.into())).collect();
        if let Some((pod_range, service_range)) = pods.overlap(services) {
            refuse!(
                "--pod-cidr {pod_range} and --service-cidr {service_range} overlap";
                "move one of them, as with --service-cidr {}", alternative(service_range, &taken)
            );
        }
        for (flag, ranges) in [("--pod-cidr", pods), ("--service-cidr", services)] {
            if let Some((host, range)) =
                hosts.iter().find_map(|&ip| Some((ip, ranges.containing(ip)?)))
            {
                refuse!(
                    "{flag} {range} contains {host}, which is given as the address of a host";
                    "use a range apart from the hosts' network, such as {}", alternative(range, &taken)
                );
            }
        }
        Ok(())
    }
}

fn each<T>(items: &[String], parse: impl Fn(&str) -> Result<T>) -> Result<Vec<T>> {
    items.iter().map(|item| item.trim()).filter(|item| !item.is_empty()).map(parse).collect()
}

fn node_mask(text: &str) -> Result<u8> {
    let mask = text.trim_start_matches('/').parse();
    mask.map_err(|_| problem!("--node-cidr-mask-size {text:?} is not a prefix length"; "give a number such as 24"))
}

fn endpoint(api_servers: &[Endpoint]) -> Result<Endpoint> {
    let Some(endpoint) = api_servers.first() else {
        refuse!("--api-servers is empty"; "give a URL such as https://api.example.com:6443");
    };
    if endpoint.host.ip().is_some_and(|ip| ip.is_ipv4() && ip.is_loopback() && ip != LOCAL) {
        refuse!("--api-servers {endpoint} is a loopback address that the handover does not serve"; "use {LOCAL}");
    }
    Ok(endpoint.clone())
}

pub fn virtual_address(text: &str) -> Result<IpAddr> {
    let cure = "give one free address on the hosts' link, such as 192.0.2.100";
    let Ok(address) = text.trim().trim_matches(['[', ']']).parse::<IpAddr>() else {
        refuse!("--virtual-address {text:?} is not an IP address"; "{cure}");
    };
    let is_reserved = match address.to_canonical() {
        IpAddr::V4(ip) => ip.is_loopback() || ip.is_link_local() || ip.is_broadcast(),
        IpAddr::V6(ip) => ip.is_loopback() || ip.is_unicast_link_local(),
    };
    if is_reserved || address.is_unspecified() || address.is_multicast() {
        refuse!("--virtual-address {address} is nothing that a host can hold for others"; "{cure}");
    }
    Ok(address.to_canonical())
}

fn api_port(given: Option<u16>, endpoint: &Endpoint, virtual_ip: Option<IpAddr>) -> Result<u16> {
    let is_on_a_host =
        endpoint.host.is_loopback() || (virtual_ip.is_some() && endpoint.host.ip() == virtual_ip);
    let controllers =
        [Component::ControllerManager, Component::Scheduler].map(Component::default_port);
    let others = [ETCD_CLIENT_PORT, ETCD_PEER_PORT, ETCD_METRICS_PORT, KUBELET_PORT];
    let is_taken = |port| {
        [&controllers[..], &others, &NODE_HEALTH_PORTS, &[PRE_STOP_PORT, METRICS_PORT]]
            .concat()
            .contains(&port)
    };
    match given {
        None if is_taken(endpoint.port) => {
            refuse!("--api-servers {endpoint} has the port of another component"; "use port 6443")
        }
        Some(port) if port == 0 || is_taken(port) => {
            refuse!("--api-server-port {port} is not free for an API server"; "use port 6443")
        }
        Some(port) if port != endpoint.port && is_on_a_host => refuse!(
            "nothing would forward the endpoint {endpoint} to --api-server-port {port}";
            "give --api-servers your load balancer's URL, or {}", Endpoint { port, ..endpoint.clone() }
        ),
        _ => Ok(given.unwrap_or(endpoint.port)),
    }
}

fn external_etcd(settings: &Settings) -> Result<Vec<Endpoint>> {
    let servers = each(&settings.etcd_servers, |url| Endpoint::parse("--etcd-servers", url))?;
    let files =
        [&settings.etcd_ca_path, &settings.etcd_certificate_path, &settings.etcd_private_key_path];
    let given = files.iter().filter(|path| path.is_some()).count();
    let local = Endpoint::local(ETCD_CLIENT_PORT);
    match (&servers[..], given) {
        // Scripts for v0.14 spell out its default, which is where our own etcd listens.
        ([only], 0) if *only == local => Ok(Vec::new()),
        ([], 0) | ([_, ..], 3) => Ok(servers),
        _ => refuse!(
            "an external etcd needs --etcd-servers, --etcd-ca-path, --etcd-certificate-path and --etcd-private-key-path";
            "give all four, or none to let bootkube run etcd"
        ),
    }
}

fn network(provider: &str) -> Result<Network> {
    match provider {
        "flannel" => Ok(Network::Flannel),
        "bridge" => Ok(Network::Bridge),
        "none" => Ok(Network::None),
        "experimental-calico" | "experimental-canal" | "calico" | "canal" => refuse!(
            "--network-provider {provider} is not built in: Calico is installed from its chart";
            "use --network-provider none, and put this in the --config file (docs/charts.md has the values):\n  \
             charts:\n  - name: calico\n    chart: tigera-operator\n    \
             repo: https://docs.tigera.io/calico/charts\n    version: v3.31.0\n    namespace: tigera-operator"
        ),
        _ => refuse!(
            "--network-provider {provider:?} is unknown";
            "use flannel or bridge, or none with a chart of your own"
        ),
    }
}

fn external_cloud(provider: Option<&str>) -> Result<bool> {
    match provider {
        None | Some("" | "none") => Ok(false),
        Some("external") => Ok(true),
        Some(other) => refuse!(
            "--cloud-provider {other:?} is not part of Kubernetes any more";
            "use --cloud-provider external, and install that cloud's controller manager"
        ),
    }
}

fn check_plain_values(settings: &Settings) -> Result<()> {
    let name = &settings.cluster_name;
    if name.trim().is_empty() || name.contains(char::is_control) {
        refuse!("--cluster-name {name:?} is not a name"; "use one line of text");
    }
    if let Some(registry) = &settings.image_registry {
        let is_allowed = |c: char| c.is_ascii_alphanumeric() || "-._:/[]".contains(c);
        if registry.is_empty() || registry.contains("//") || !registry.chars().all(is_allowed) {
            refuse!("--image-registry is not a registry's name"; "give HOST[:PORT][/PATH], without https:// or a password");
        }
    }
    if settings.cert_lifetime.0.as_secs() < 60 {
        refuse!("--cert-lifetime {} is too short to renew in time", settings.cert_lifetime; "use 1m or more");
    }
    if settings.ca_certificate_path.is_some() != settings.ca_private_key_path.is_some() {
        refuse!(
            "a CA of your own needs --ca-certificate-path and --ca-private-key-path";
            "give both, or neither for a new CA"
        );
    }
    Ok(())
}
