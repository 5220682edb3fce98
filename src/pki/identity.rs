//! The cluster's id, which tells one cluster from another and outlives a change of CA.

use anyhow::Result;

use super::table::{API_SERVER, CA};
use super::{Certificate, certificate, chain, parse_file};
use crate::util::error::refuse;
use crate::util::files::Tree;
use crate::util::{random, text};

/// The file that holds the id, in a `tls` folder.
pub const CLUSTER_ID: &str = "cluster.id";

pub fn new_cluster_id() -> Result<String> {
    random::hex::<16>()
}

/// The id in `tls`. For a cluster that was made without one, the hash of its CA's certificate.
pub fn cluster_id(tls: &Tree) -> Result<String> {
    if tls.contains_key(CLUSTER_ID) {
        return parse_file(tls, CLUSTER_ID, parse);
    }
    // Hosts know the CA of the API server's certificate, even if another has just become the signer.
    let api = certificate(tls, API_SERVER).ok();
    let is_in_use = |ca: &Certificate| api.as_ref().is_some_and(|api| api.is_signed_by(ca));
    let ca =
        chain(tls, CA)?.into_iter().find(is_in_use).map_or_else(|| certificate(tls, CA), Ok)?;
    Ok(text::sha256(ca.der))
}

/// Whether a recorded id is this cluster's: its own, or the hash of a CA that it trusts.
pub fn is_cluster(tls: &Tree, id: &str) -> Result<bool> {
    Ok(cluster_id(tls)? == id || chain(tls, CA)?.iter().any(|ca| text::sha256(&ca.der) == id))
}

fn parse(bytes: &[u8]) -> Result<String> {
    let id = text::decode(bytes)?.trim().to_owned();
    if !matches!(hex::decode(&id).map(|bytes| bytes.len()), Ok(16 | 32)) {
        refuse!(
            "it holds no id of 32 or 64 hex digits";
            "put it back: every control-plane host has a copy in /etc/kubernetes/tls"
        );
    }
    Ok(id)
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::util::files;
    use crate::util::testing::format_1;

    #[test]
    fn a_cluster_answers_to_its_id_and_to_the_hash_of_each_trusted_ca() {
        let mut tls = files::read_tree(format_1("assets/tls"), |_| true).unwrap();
        let hash = |name| text::sha256(certificate(&tls, name).unwrap().der);
        let [own, other] = [CA, "etcd/ca"].map(hash);
        assert_eq!(cluster_id(&tls).unwrap(), own);
        assert!(!is_cluster(&tls, &other).unwrap());

        tls.insert("ca.crt".into(), [&tls["etcd/ca.crt"][..], &tls["ca.crt"]].concat());
        tls.insert("ca.key".into(), tls["etcd/ca.key"].clone());
        assert_eq!(cluster_id(&tls).unwrap(), own);

        let id = new_cluster_id().unwrap();
        tls.insert(CLUSTER_ID.into(), format!("{id}\n").into());
        assert_eq!(cluster_id(&tls).unwrap(), id);
        assert!([id, own, other].iter().all(|id| is_cluster(&tls, id).unwrap()));
        assert!(!is_cluster(&tls, &new_cluster_id().unwrap()).unwrap());
    }
}
