//! Host names, addresses and server URLs.

use std::fmt;
use std::net::{IpAddr, Ipv6Addr};

use anyhow::Result;
use url::{Host, Url};

use crate::util::error::refuse;

/// A server's DNS name or address, as in a certificate.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Name {
    Dns(String),
    Ip(IpAddr),
}

impl Name {
    /// Parses `IP=…`, `DNS=…`, or a bare name or address.
    pub fn parse(flag: &str, text: &str) -> Result<Self> {
        let (kind, value) = text.split_once('=').unwrap_or(("", text));
        let value = value.trim();
        match (kind.trim().to_uppercase().as_str(), value.trim_matches(['[', ']']).parse()) {
            ("" | "IP", Ok(address)) => Ok(Self::Ip(address)),
            ("IP", Err(_)) => {
                refuse!("{flag} {text:?} is not an IP address"; "for a name, write DNS={value}")
            }
            ("DNS", Ok(address)) => {
                refuse!("{flag} {text:?} is an address, not a name"; "write IP={address}")
            }
            ("" | "DNS", Err(_)) => Ok(Self::Dns(match value.strip_prefix("*.") {
                Some(parent) => format!("*.{}", dns_name(flag, parent)?),
                None => dns_name(flag, value)?,
            })),
            _ => refuse!("{flag} {text:?} is of an unknown kind"; "write IP=ADDRESS or DNS=NAME"),
        }
    }

    pub fn ip(&self) -> Option<IpAddr> {
        match self {
            Self::Ip(address) => Some(*address),
            Self::Dns(_) => None,
        }
    }

    pub fn is_loopback(&self) -> bool {
        match self {
            Self::Ip(address) => address.is_loopback(),
            Self::Dns(name) => name == "localhost",
        }
    }
}

impl fmt::Display for Name {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Dns(name) => name.fmt(f),
            Self::Ip(address) => address.fmt(f),
        }
    }
}

/// A DNS-1123 name, in lower case and without a final dot.
pub fn dns_name(flag: &str, text: &str) -> Result<String> {
    let name = text.strip_suffix('.').unwrap_or(text).to_ascii_lowercase();
    let is_label = |label: &str| {
        (1..=63).contains(&label.len())
            && label.trim_matches('-') == label
            && label.chars().all(|c| c.is_ascii_alphanumeric() || c == '-')
    };
    let is_mistyped_address =
        name.contains('.') && name.chars().all(|c| c.is_ascii_digit() || c == '.');
    if name.len() > 253 || !name.split('.').all(is_label) || is_mistyped_address {
        refuse!(
            "{flag} {text:?} is not a DNS name";
            "use letters, digits and inner hyphens, in parts of up to 63 characters joined by dots"
        );
    }
    Ok(name)
}

/// An HTTPS server.
#[derive(Clone, Debug, PartialEq)]
pub struct Endpoint {
    pub host: Name,
    pub port: u16,
}

impl Endpoint {
    pub fn local(port: u16) -> Self {
        Self { host: Name::Ip(super::LOCAL), port }
    }

    pub fn parse(flag: &str, text: &str) -> Result<Self> {
        let text = text.trim();
        if text.contains('@') {
            refuse!("{flag} has a URL with a user name or password"; "give only https://HOST:PORT");
        }
        let (scheme, rest) = text.split_once("://").unwrap_or(("", text));
        if let Some(bracketed) = bracket(rest.trim_end_matches('/')) {
            refuse!("{flag} {text} has an IPv6 address without brackets"; "write https://{bracketed}");
        }
        if !scheme.eq_ignore_ascii_case("https") {
            refuse!("{flag} {text:?} is not an https URL"; "write https://{rest}");
        }
        let url = match Url::parse(text) {
            Ok(url) => url,
            Err(error) => {
                refuse!("{flag} {text:?} is not a URL: {error}"; "write https://HOST:PORT")
            }
        };
        let host = match url.host() {
            Some(Host::Ipv4(address)) => Name::Ip(address.into()),
            Some(Host::Ipv6(address)) => Name::Ip(address.into()),
            _ => Name::Dns(dns_name(flag, url.host_str().unwrap_or_default())?),
        };
        let endpoint = Self { host, port: url.port().unwrap_or(443) };
        if url.path() != "/" || url.query().is_some() || url.fragment().is_some() {
            refuse!("{flag} {text} has more than a host and a port"; "write {endpoint}");
        }
        if endpoint.port == 0
            || endpoint.host.ip().is_some_and(|ip| ip.is_unspecified() || ip.is_multicast())
        {
            refuse!("{flag} {text} is nothing that a client can connect to"; "give the server's own address and port");
        }
        Ok(endpoint)
    }

    pub fn check_others_can_join(&self) -> Result<()> {
        if self.host.is_loopback() {
            refuse!(
                "the cluster's endpoint is {self}, which no other host can reach";
                "name a control-plane host with --server https://ADDRESS:{}; `userdata` takes that after --", self.port
            );
        }
        Ok(())
    }
}

/// `HOST:PORT` with brackets, if the host is an IPv6 address that lacks them.
fn bracket(authority: &str) -> Option<String> {
    let is_ipv6 = |text: &str| text.parse::<Ipv6Addr>().is_ok();
    match authority.rsplit_once(':') {
        Some((host, port)) if is_ipv6(host) && port.parse::<u16>().is_ok() => {
            Some(format!("[{host}]:{port}"))
        }
        _ => is_ipv6(authority).then(|| format!("[{authority}]:PORT")),
    }
}

impl fmt::Display for Endpoint {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match &self.host {
            Name::Ip(IpAddr::V6(address)) => write!(f, "https://[{address}]:{}", self.port),
            host => write!(f, "https://{host}:{}", self.port),
        }
    }
}
