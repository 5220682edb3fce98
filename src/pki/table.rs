//! Every certificate of a cluster. To add one, add a row.

use std::collections::BTreeSet;
use std::net::{IpAddr, Ipv6Addr};

use crate::config::{LOCAL, Name};

pub const CA: &str = "ca";
pub const FRONT_PROXY_CA: &str = "front-proxy-ca";
pub const ETCD_CA: &str = "etcd/ca";
pub const API_SERVER: &str = "apiserver";
pub const CONTROLLER_MANAGER: &str = "controller-manager";
pub const SCHEDULER: &str = "scheduler";
pub const ADMIN: &str = "admin";
pub const AGENT: &str = "agent";
pub const KUBELET: &str = "kubelet";
pub const ETCD_CLIENT: &str = "etcd-client";
pub const ETCD_SERVER: &str = "etcd/server";

/// This group bypasses authorization, so no binding limits it.
pub const MASTERS: &str = "system:masters";

/// A key with no certificate.
pub const SERVICE_ACCOUNT: &str = "service-account";

/// What differs between the certificates of one cluster or host and another.
#[derive(Clone, Debug, Default)]
pub struct Subjects {
    pub api: BTreeSet<Name>,
    /// `None` if etcd is external.
    pub etcd: Option<BTreeSet<Name>>,
    /// `None` in an asset directory, which belongs to no host yet.
    pub node: Option<String>,
}

impl Subjects {
    /// Adds the names that follow from the cluster's domain and Service addresses.
    pub fn add_services(&mut self, domain: &str, api: IpAddr, etcd: Option<IpAddr>) {
        let names = |service: &str, namespace: &str, address: IpAddr| {
            let dns = ["", ".NS", ".NS.svc"]
                .map(|suffix| format!("{service}{}", suffix.replace("NS", namespace)));
            let dns = dns
                .into_iter()
                .chain([format!("{service}.{namespace}.svc.{domain}"), "localhost".into()]);
            dns.map(Name::Dns).chain([address, LOCAL, Ipv6Addr::LOCALHOST.into()].map(Name::Ip))
        };
        self.api.extend(names("kubernetes", "default", api));
        if let Some(address) = etcd {
            self.etcd.get_or_insert_default().extend(names("kube-etcd", "kube-system", address));
        }
    }

    pub fn add_host(&mut self, node: &str, addresses: &[IpAddr]) {
        let names = || addresses.iter().copied().map(Name::Ip).chain([Name::Dns(node.to_owned())]);
        self.api.extend(names());
        self.etcd.iter_mut().for_each(|etcd| etcd.extend(names()));
        self.node = Some(node.to_owned());
    }
}

#[derive(Clone, Copy, PartialEq)]
pub enum Purpose {
    Authority,
    Client,
    Server,
    Both,
}

pub struct Row {
    /// The files are `NAME.crt` and `NAME.key`.
    pub name: &'static str,
    /// An authority is its own issuer.
    pub issuer: &'static str,
    pub purpose: Purpose,
    pub user: String,
    pub group: Option<&'static str>,
    pub names: BTreeSet<Name>,
}

/// The rows, each after its issuer.
#[rustfmt::skip]
pub fn rows(subjects: &Subjects) -> Vec<Row> {
    use Purpose::{Authority, Both, Client, Server};
    let none = &BTreeSet::new();
    let local = &BTreeSet::from([Name::Ip(LOCAL)]);
    let row = |name, issuer, purpose, user: &str, group, names: &BTreeSet<Name>| {
        Row { name, issuer, purpose, user: user.to_owned(), group, names: names.clone() }
    };
    // The assets' administrator needs a binding. Root on a host needs none, and has a name of its own.
    let (admin, admins) = match &subjects.node {
        Some(node) => (format!("bootkube:root:{node}"), MASTERS),
        None => ("admin".into(), "bootkube:admins"),
    };
    let mut rows = vec![
        row(CA,                   CA,             Authority, "kubernetes",                     None, none),
        row(API_SERVER,           CA,             Server,    "kube-apiserver",                 None, &subjects.api),
        row("apiserver-kubelet",  CA,             Client,    "bootkube:apiserver-kubelet",     None, none),
        row(CONTROLLER_MANAGER,   CA,             Both,      "system:kube-controller-manager", None, local),
        row(SCHEDULER,            CA,             Both,      "system:kube-scheduler",          None, local),
        row(ADMIN,                CA,             Client,    &admin,                   Some(admins), none),
        row(FRONT_PROXY_CA,       FRONT_PROXY_CA, Authority, "front-proxy-ca",                 None, none),
        row("front-proxy-client", FRONT_PROXY_CA, Client,    "front-proxy-client",             None, none),
    ];
    if let Some(names) = &subjects.etcd {
        rows.extend([
            row(ETCD_CA,     ETCD_CA, Authority, "etcd-ca",     None, none),
            row(ETCD_SERVER, ETCD_CA, Both,      "etcd-server", None, names),
            row("etcd/peer", ETCD_CA, Both,      "etcd-peer",   None, names),
            row(ETCD_CLIENT, ETCD_CA, Client,    "etcd-client", None, none),
        ]);
    }
    if let Some(node) = &subjects.node {
        rows.extend([
            row(KUBELET, CA, Client, &format!("system:node:{node}"),    Some("system:nodes"),    none),
            row(AGENT,   CA, Client, &format!("bootkube:agent:{node}"), Some("bootkube:agents"), none),
        ]);
    }
    rows
}
