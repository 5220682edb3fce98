//! Which program gets which key.

use crate::config::flags::{API_SERVER, ETCD, MANAGER, SCHEDULER};
use crate::util::layout::host::KEYS;

/// Every key that bootkube makes, with those who read it.
#[rustfmt::skip]
const READERS: [(&str, &[&str]); 16] = [
    ("admin.key",              &[]),
    ("agent.key",              &[]),
    ("apiserver-kubelet.key",  &[API_SERVER]),
    ("apiserver.key",          &[API_SERVER]),
    ("ca.key",                 &[MANAGER]),
    ("controller-manager.key", &[MANAGER]),
    ("encryption.yaml",        &[API_SERVER]),
    ("etcd-client.key",        &[API_SERVER]),
    ("etcd/ca.key",            &[]),
    ("etcd/peer.key",          &[ETCD]),
    ("etcd/server.key",        &[ETCD]),
    ("front-proxy-ca.key",     &[]),
    ("front-proxy-client.key", &[API_SERVER]),
    ("kubelet.key",            &[]),
    ("scheduler.key",          &[SCHEDULER]),
    ("service-account.key",    &[API_SERVER, MANAGER]),
];

/// What a host gives that program for its `tls` folder.
pub fn folder(program: &str) -> String {
    format!("{KEYS}/{program}")
}

/// A file of the operator's own is there for all.
pub fn is_for(program: &str, file: &str) -> bool {
    let readers = READERS.iter().find(|it| it.0 == file);
    !file.ends_with("-spare.key") && readers.is_none_or(|it| it.1.contains(&program))
}
