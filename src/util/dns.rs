//! Looks names up as a kubelet does: in /etc/hosts, and then at the servers of /etc/resolv.conf.
//!
//! The C library is not asked. Linked statically, it crashes on loading the host's NSS modules.

use std::net::{IpAddr, SocketAddr};

use anyhow::{Context, Result};
use hickory_resolver::config::LookupIpStrategy;
use hickory_resolver::proto::op::Query;
use hickory_resolver::proto::rr::{Name, RecordType};
use hickory_resolver::{Hosts, Resolver};

/// The addresses have port 0, for an HTTP client to fill in.
pub async fn resolve(name: String) -> Result<impl Iterator<Item = SocketAddr>> {
    let found = look_up(&name).await.with_context(|| format!("cannot look up {name}"))?;
    Ok(found.into_iter().map(|address| SocketAddr::new(address, 0)))
}

async fn look_up(name: &str) -> Result<Vec<IpAddr>> {
    // A name that the file has in one family only must not wait for DNS to deny the other.
    let listed = listed(&Hosts::from_system().unwrap_or_default(), &Name::from_utf8(name)?);
    if !listed.is_empty() {
        return Ok(listed);
    }
    let mut resolver = Resolver::builder_tokio().context("/etc/resolv.conf")?;
    resolver.options_mut().ip_strategy = LookupIpStrategy::Ipv4AndIpv6;
    Ok(resolver.build()?.lookup_ip(name).await?.iter().collect())
}

fn listed(hosts: &Hosts, name: &Name) -> Vec<IpAddr> {
    let look_up = |kind| hosts.lookup_static_host(&Query::query(name.clone(), kind));
    let found = [RecordType::A, RecordType::AAAA].map(look_up);
    let records = found.iter().flatten().flat_map(|lookup| lookup.answers());
    records.filter_map(|record| record.data.ip_addr()).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_hosts_file_answers_for_any_alias_in_any_case() {
        let mut hosts = Hosts::default();
        let file = "192.0.2.1 lb api.example.test # ours\n2001:db8::1\tlb\n";
        hosts.read_hosts_conf(file.as_bytes()).unwrap();
        let find =
            |name| crate::util::text::join(listed(&hosts, &Name::from_utf8(name).unwrap()), " ");
        assert_eq!(find("lb"), "192.0.2.1 2001:db8::1");
        assert_eq!(find("API.example.test."), "192.0.2.1");
        assert_eq!(find("other"), "");
    }
}
