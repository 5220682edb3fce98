//! Which program gets which key.

use crate::config::flags::{API_SERVER, ETCD, MANAGER, SCHEDULER};
use crate::util::layout::host::KEYS;

/// Every key that bootkube makes, with the programs that read it.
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

/// The host's folder that is mounted as `program`'s `tls` folder.
pub fn folder(program: &str) -> String {
    format!("{KEYS}/{program}")
}

/// Whether `program` gets `file`. Every program gets the files that the table lacks, except spare keys.
pub fn is_for(program: &str, file: &str) -> bool {
    let row = READERS.iter().find(|(name, _)| *name == file);
    !file.ends_with("-spare.key") && row.is_none_or(|(_, readers)| readers.contains(&program))
}
