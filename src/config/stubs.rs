//! Domains that the cluster's DNS hands to servers of the user's.

use std::net::{IpAddr, SocketAddr};

use anyhow::Result;
use serde::Serialize;

use super::{dns_name, each};
use crate::util::error::{problem, refuse};

const FLAG: &str = "--stub-domain";
/// CoreDNS does not start with more.
const MAX_SERVERS: usize = 15;

#[derive(Debug, Serialize)]
pub struct StubDomain {
    domain: String,
    servers: Vec<SocketAddr>,
}

impl StubDomain {
    pub fn parse_all(given: &[String], cluster_domain: &str) -> Result<Vec<Self>> {
        let stubs = each(given, Self::parse)?;
        for (place, Self { domain, .. }) in stubs.iter().enumerate() {
            if [cluster_domain, &format!("svc.{cluster_domain}")].contains(&domain.as_str()) {
                refuse!("{FLAG} {domain} would hide every Service"; "name a domain outside the cluster's");
            }
            if stubs[..place].iter().any(|earlier| earlier.domain == *domain) {
                refuse!("{FLAG} {domain} is given twice"; "give it once, with commas between its servers");
            }
        }
        Ok(stubs)
    }

    fn parse(text: &str) -> Result<Self> {
        let (domain, servers) = text.split_once('=').unwrap_or((text, ""));
        let servers: Vec<_> = servers.split([',', ' ']).map(String::from).collect();
        let stub =
            Self { domain: dns_name(FLAG, domain.trim())?, servers: each(&servers, server)? };
        if !(1..=MAX_SERVERS).contains(&stub.servers.len()) {
            refuse!(
                "{FLAG} {} has {} servers", stub.domain, stub.servers.len();
                "give from 1 to {MAX_SERVERS}, as in {}=10.0.0.53,10.0.1.53", stub.domain
            );
        }
        Ok(stub)
    }
}

fn server(text: &str) -> Result<SocketAddr> {
    let bare = text.trim_matches(['[', ']']).parse::<IpAddr>();
    let server = bare.map(|address| (address, 53).into()).or_else(|_| text.parse());
    server.map_err(|_| problem!("the server {text:?} of {FLAG} is not an address"; "write it like 10.0.0.53, 10.0.0.53:5353 or [fd00::53]:5353"))
}
