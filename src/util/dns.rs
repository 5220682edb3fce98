//! Looks names up as a kubelet does: in /etc/hosts, and then at the servers of /etc/resolv.conf.
//!
//! The C library is not asked. Linked statically, it crashes on loading the host's NSS modules.

use std::fs;
use std::net::{IpAddr, SocketAddr};
use std::time::Duration;

use anyhow::{Context, Result};
use futures::future::select_ok;
use hickory_resolver::config::{
    LookupIpStrategy, NameServerConfig, ResolveHosts, ResolverConfig, ResolverOpts,
};
use hickory_resolver::net::runtime::TokioRuntimeProvider;
use hickory_resolver::proto::op::Query;
use hickory_resolver::proto::rr::{Name, RecordType};
use hickory_resolver::{Hosts, Resolver};

/// How long to wait for one name server before asking the next too. With its whole timeout,
/// a server that is down would make our callers time out first.
const HEAD_START: Duration = Duration::from_secs(1);

/// The addresses have port 0, for an HTTP client to fill in.
pub async fn resolve(name: String) -> Result<impl Iterator<Item = SocketAddr>> {
    let found = look_up(&name).await.with_context(|| format!("cannot look up {name}"))?;
    Ok(found.into_iter().map(|address| SocketAddr::new(address, 0)))
}

async fn look_up(name: &str) -> Result<Vec<IpAddr>> {
    let name = Name::from_str_relaxed(name)?;
    // A name that /etc/hosts lists in one family only must not wait for DNS to deny the other.
    let listed = listed(&fs::read("/etc/hosts").unwrap_or_default(), &name)?;
    if !listed.is_empty() {
        return Ok(listed);
    }
    ResolvConf::parse(&fs::read("/etc/resolv.conf").unwrap_or_default()).ask(&name).await
}

fn listed(file: &[u8], name: &Name) -> Result<Vec<IpAddr>> {
    let mut hosts = Hosts::default();
    // A comment may be in any encoding.
    hosts.read_hosts_conf(String::from_utf8_lossy(file).as_bytes())?;
    let look_up = |kind| hosts.lookup_static_host(&Query::query(name.clone(), kind));
    let found = [RecordType::A, RecordType::AAAA].map(look_up);
    let records = found.iter().flatten().flat_map(|lookup| lookup.answers());
    Ok(records.filter_map(|record| record.data.ip_addr()).collect())
}

struct ResolvConf {
    servers: Vec<NameServerConfig>,
    search: Vec<Name>,
    options: ResolverOpts,
}

impl ResolvConf {
    /// Never fails, like the C library: bad lines are skipped, numbers are clamped, and with no
    /// server listed this host is asked.
    fn parse(file: &[u8]) -> Self {
        let (file, _) =
            resolv_conf::Config::parse_with_errors(String::from_utf8_lossy(file).as_bytes());
        let server =
            if file.use_vc { NameServerConfig::tcp } else { NameServerConfig::udp_and_tcp };
        let servers = file.get_nameservers_or_local().into_iter().take(3);
        let mut search: Vec<_> = file.get_last_search_or_domain().cloned().collect();
        if search.is_empty() {
            search.extend(file.get_system_domain());
        }
        let mut options = ResolverOpts::default();
        options.ndots = file.ndots.min(15) as usize;
        options.timeout = Duration::from_secs(file.timeout.clamp(1, 30).into());
        // resolv.conf counts the first attempt; hickory counts only retries.
        options.attempts = file.attempts.clamp(1, 5) as usize - 1;
        options.edns0 = file.edns0;
        options.use_hosts_file = ResolveHosts::Never;
        options.ip_strategy =
            if file.no_aaaa { LookupIpStrategy::Ipv4Only } else { LookupIpStrategy::Ipv4AndIpv6 };
        Self {
            servers: servers.map(|address| server(address.into())).collect(),
            search: search
                .iter()
                .filter_map(|domain| Name::from_str_relaxed(domain).ok())
                .collect(),
            options,
        }
    }

    /// The servers are asked in order, as a later one is often a public one that knows no private name.
    async fn ask(&self, name: &Name) -> Result<Vec<IpAddr>> {
        let ask_one = async |turn: u32, server: &NameServerConfig| {
            tokio::time::sleep(HEAD_START * turn).await;
            let config =
                ResolverConfig::from_parts(None, self.search.clone(), vec![server.clone()]);
            let mut resolver =
                Resolver::builder_with_config(config, TokioRuntimeProvider::default());
            *resolver.options_mut() = self.options.clone();
            anyhow::Ok(resolver.build()?.lookup_ip(name.clone()).await?.iter().collect())
        };
        let mut questions = Vec::new();
        for (turn, server) in (0..).zip(&self.servers) {
            questions.push(Box::pin(ask_one(turn, server)));
        }
        Ok(select_ok(questions).await?.0)
    }
}

#[cfg(test)]
mod tests {
    use hickory_resolver::proto::op::{Message, ResponseCode};
    use hickory_resolver::proto::rr::{RData, Record};
    use tokio::net::UdpSocket;

    use super::*;
    use crate::util::text::join;

    const API: &str = "api.example.test.";

    /// Starts a name server that knows only `API`. With no `address`, it never answers.
    async fn serve(address: Option<&str>) -> u16 {
        let address: Option<IpAddr> = address.map(|address| address.parse().unwrap());
        let socket = UdpSocket::bind("127.0.0.1:0").await.unwrap();
        let port = socket.local_addr().unwrap().port();
        tokio::spawn(async move {
            let mut packet = [0; 512];
            while let Ok((length, peer)) = socket.recv_from(&mut packet).await {
                let Some(address) = address else { continue };
                let mut reply = Message::from_vec(&packet[..length]).unwrap().into_response();
                let query = reply.queries[0].clone();
                if query.name().to_ascii() != API {
                    reply.metadata.response_code = ResponseCode::NXDomain;
                } else if query.query_type() == RecordType::A {
                    reply.add_answer(Record::from_rdata(
                        query.name().clone(),
                        5,
                        RData::from(address),
                    ));
                }
                socket.send_to(&reply.to_vec().unwrap(), peer).await.unwrap();
            }
        });
        port
    }

    /// Looks `name` up with a resolv.conf of `lines`, and a server at each of the loopback `ports`.
    async fn find(name: &str, lines: &[u8], ports: &[u16]) -> String {
        let servers = "nameserver 127.0.0.1\n".repeat(ports.len());
        let mut file = ResolvConf::parse(&[lines, b"\n", servers.as_bytes()].concat());
        assert_eq!(file.servers.len(), ports.len());
        for (server, port) in file.servers.iter_mut().zip(ports) {
            server.connections.iter_mut().for_each(|connection| connection.port = *port);
        }
        join(file.ask(&Name::from_ascii(name).unwrap()).await.unwrap(), " ")
    }

    #[tokio::test]
    async fn no_odd_line_of_resolv_conf_stops_a_name_from_being_found() {
        let server = [serve(Some("192.0.2.1")).await];
        for (name, lines) in [
            ("api.example.test", &b"domain (none)"[..]),
            ("api.example.test", b"search .\noptions timeout:0 attempts:0 ndots:99 new"),
            ("api.example.test", b"nameserver none\nsearch a..b ~. --"),
            ("api", b"search (none) other.test example.test. # caf\xe9\r"),
            ("api", b"search other.test\ndomain example.test"),
        ] {
            assert_eq!(find(name, lines, &server).await, "192.0.2.1", "{}", lines.escape_ascii());
        }
    }

    #[tokio::test]
    async fn the_first_server_that_is_up_gives_the_answer() {
        let (first, second) = (serve(Some("192.0.2.1")).await, serve(Some("192.0.2.2")).await);
        let down = serve(None).await;
        assert_eq!(find(API, b"", &[first, second]).await, "192.0.2.1");
        assert_eq!(find(API, b"", &[down, down, second]).await, "192.0.2.2");
    }

    #[test]
    fn with_no_server_in_resolv_conf_this_host_is_the_one() {
        let servers = ResolvConf::parse(b"").servers;
        assert_eq!(join(servers.iter().map(|server| server.ip), " "), "127.0.0.1 ::1");
    }

    #[test]
    fn the_hosts_file_answers_for_any_alias_in_any_case() {
        let file = b"# caf\xe9\n192.0.2.1 lb api.example.test # ours\n2001:db8::1\tlb my_lb\n";
        let find = |name| join(listed(file, &Name::from_str_relaxed(name).unwrap()).unwrap(), " ");
        assert_eq!(find("lb"), "192.0.2.1 2001:db8::1");
        assert_eq!(find("API.example.test."), "192.0.2.1");
        assert_eq!(find("my_lb"), "2001:db8::1");
        assert_eq!(find("other"), "");
    }
}
