//! The hosts that bootkube installs over SSH.

use std::collections::BTreeMap;
use std::fmt;
use std::net::IpAddr;
use std::path::PathBuf;

use anyhow::{Context, Result};
use schemars::JsonSchema;
use serde::de::value::SeqAccessDeserializer;
use serde::de::{SeqAccess, Visitor};
use serde::{Deserialize, Deserializer, Serialize};

use super::dns_name;
use super::pools::{self, CONTROL_PLANE_POOL, WORKER_POOL};
use super::settings::comma_list;
use crate::util::error::{Hint, Problems, refuse};

#[derive(Clone, Debug, Serialize, JsonSchema)]
#[serde(untagged)]
pub enum HostList {
    Inline(Vec<ListedHost>),
    /// A YAML or JSON file that holds the list
    File(PathBuf),
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields, rename_all = "kebab-case")]
pub struct ListedHost {
    /// Whatever `ssh` takes: HOST, USER@HOST or ssh://USER@HOST:PORT
    pub ssh: String,
    /// Its pool [default: worker]
    #[serde(skip_serializing_if = "Option::is_none")]
    pub pool: Option<String>,
    /// The node's name [default: the host name]
    #[serde(skip_serializing_if = "Option::is_none")]
    pub name: Option<String>,
    /// The node's address; one of each family for dual-stack [default: that of the default route]
    #[serde(default, deserialize_with = "comma_list", skip_serializing_if = "Vec::is_empty")]
    #[schemars(extend("type" = ["array", "string", "null"]))]
    pub node_ip: Vec<String>,
}

impl ListedHost {
    pub fn pool(&self) -> &str {
        self.pool.as_deref().unwrap_or(WORKER_POOL)
    }

    pub fn on_control_plane(&self) -> bool {
        self.pool() == CONTROL_PLANE_POOL
    }

    /// The target without its user and port. It may be an alias from `ssh_config`.
    pub fn machine(&self) -> &str {
        let target = self.ssh.strip_prefix("ssh://").unwrap_or(&self.ssh);
        let host = target.rsplit('@').next().unwrap_or_default();
        match host.rsplit_once(':').filter(|_| host.parse::<IpAddr>().is_err()) {
            Some((host, _port)) if !host.starts_with('[') || host.ends_with(']') => host,
            _ => host,
        }
        .trim_matches(['[', ']'])
    }

    fn check<T>(&self, pools: &BTreeMap<String, T>) -> Result<()> {
        check_target(&self.ssh)?;
        pools::check_exists(self.pool(), pools)?;
        if let Some(name) = &self.name
            && dns_name("the name", name)? != *name
        {
            refuse!("the name {name:?} is not as Kubernetes writes it"; "use lower case");
        }
        for address in &self.node_ip {
            let parsed = address.parse::<IpAddr>();
            parsed
                .with_context(|| format!("node-ip {address:?}"))
                .hint("give one such as 192.0.2.10")?;
        }
        Ok(())
    }
}

/// `place` says where the host of that index is written, or with `None` the list.
pub fn check_all<T>(
    hosts: &[ListedHost],
    pools: &BTreeMap<String, T>,
    place: impl Fn(Option<usize>) -> String,
) -> Result<()> {
    if hosts.is_empty() {
        refuse!(
            "{}: the list of hosts is empty", place(None);
            "put its hosts back, or leave `hosts` out to have bootkube install and remove none"
        );
    }
    let mut problems = Problems::default();
    for (index, host) in hosts.iter().enumerate() {
        let checked = host.check(pools).and_then(|()| check_is_new(host, &hosts[..index]));
        problems.check(checked.with_context(|| place(Some(index))));
    }
    problems.finish()?;
    if !hosts.iter().any(ListedHost::on_control_plane) {
        refuse!("{}: no host is in the pool {CONTROL_PLANE_POOL}", place(None); "add `pool: {CONTROL_PLANE_POOL}` to one host, or to three");
    }
    Ok(())
}

fn check_is_new(host: &ListedHost, earlier: &[ListedHost]) -> Result<()> {
    if earlier.iter().any(|other| other.ssh == host.ssh) {
        refuse!("{} is listed twice", host.ssh; "keep one entry");
    }
    if let Some(name) = host.name.as_ref().filter(|_| earlier.iter().any(|it| it.name == host.name))
    {
        refuse!("two hosts are named {name}"; "rename one");
    }
    Ok(())
}

/// No error quotes the target, which may hold a password or a whole command line.
pub fn check_target(target: &str) -> Result<()> {
    let is_url = target.starts_with("ssh://");
    let (user, host) = target.trim_start_matches("ssh://").rsplit_once('@').unwrap_or(("", target));
    let is_plain = |c: char| c.is_alphanumeric() || "@.:/_-[]%+=\\".contains(c);
    if host.is_empty()
        || target.starts_with('-')
        || host.starts_with('-')
        || !target.chars().all(is_plain)
    {
        refuse!("`ssh` is not a host to log in to"; "write HOST, USER@HOST or ssh://USER@HOST:PORT, and put options in an ssh_config");
    }
    if user.contains(':') {
        refuse!("`ssh` has a password in it"; "leave it out, and log in with a key or an agent");
    }
    if !is_url && host.matches(':').count() == 1 {
        refuse!("`ssh` has a port, which ssh takes only in a URL"; "write ssh://USER@HOST:PORT");
    }
    Ok(())
}

/// Written by hand, as `untagged` would lose the line and the nearest word of a mistake.
impl<'de> Deserialize<'de> for HostList {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        struct ListOrPath;

        impl<'de> Visitor<'de> for ListOrPath {
            type Value = HostList;

            fn expecting(&self, f: &mut fmt::Formatter) -> fmt::Result {
                f.write_str("a list of hosts, or the path of a file that holds one")
            }

            fn visit_str<E>(self, path: &str) -> Result<HostList, E> {
                Ok(HostList::File(path.into()))
            }

            fn visit_seq<A: SeqAccess<'de>>(self, items: A) -> Result<HostList, A::Error> {
                Vec::deserialize(SeqAccessDeserializer::new(items)).map(HostList::Inline)
            }

            /// All of its items are commented out.
            fn visit_unit<E>(self) -> Result<HostList, E> {
                Ok(HostList::Inline(Vec::new()))
            }
        }

        deserializer.deserialize_any(ListOrPath)
    }
}

/// For an optional key: one that is there but null is an empty list, and not a missing one.
pub(super) fn if_present<'de, D: Deserializer<'de>>(
    given: D,
) -> Result<Option<HostList>, D::Error> {
    HostList::deserialize(given).map(Some)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_target_is_whatever_ssh_takes_and_never_an_option() {
        for (ssh, machine) in [
            ("cp1", "cp1"),
            ("ada@corp.test@192.0.2.1", "192.0.2.1"),
            ("root@fd00::1", "fd00::1"),
            ("ssh://cp3:2222", "cp3"),
            ("ssh://root@[fd00::1]:2222", "fd00::1"),
            ("ssh://[fd00::1]", "fd00::1"),
        ] {
            check_target(ssh).unwrap();
            assert_eq!(ListedHost { ssh: ssh.into(), ..ListedHost::default() }.machine(), machine);
        }
        for wrong in
            ["", "-oProxyCommand=x", "a@-x", "a b", "a;b", "$(id)", "cp1:22", "ssh://a:pw@b"]
        {
            assert!(check_target(wrong).is_err(), "{wrong}");
        }
    }
}
