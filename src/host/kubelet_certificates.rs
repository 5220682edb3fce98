//! Renews the certificates that a kubelet manages itself, as it does not renew them for a new CA.

use std::fs;
use std::path::Path;

use anyhow::{Result, ensure};
use kube::Client;

use super::kubelet::{CLIENT_CERTIFICATE, SERVING_CERTIFICATE};
use crate::k8s::csr::{self, CLIENT, SERVING};
use crate::pki::{Certificate, Key, User};
use crate::util::files::{self, PRIVATE};
use crate::util::text::sha256;

/// Replaces each certificate that `ca` has not signed, and its key. `client` has the kubelet's identity.
pub async fn renew(client: &Client, ca: &Certificate) -> Result<()> {
    for (link, signer) in [(CLIENT_CERTIFICATE, CLIENT), (SERVING_CERTIFICATE, SERVING)] {
        let Some(present) = files::read_if_present(link)? else { continue };
        let old = Certificate::parse_all(&present)?.swap_remove(0);
        if old.is_signed_by(ca) {
            continue;
        }
        let key = Key::generate(old.algorithm)?;
        let node = User { name: old.common_name, groups: vec!["system:nodes".into()], key };
        let new = csr::obtain(client, signer, node.request(&old.names)?, None).await?;
        ensure!(new.is_signed_by(ca), "a controller manager signs with another CA");
        store(link, &(new.pem() + &node.key.pem))?;
    }
    Ok(())
}

/// A kubelet cannot renew a certificate that is not behind a link.
fn store(link: &str, pair: &str) -> Result<()> {
    let file = link.replace("current", &sha256(pair)[..8]);
    let staged = format!("{link}.next");
    files::write(&file, pair, PRIVATE)?;
    files::remove(&staged)?;
    std::os::unix::fs::symlink(file, &staged)?;
    let old = fs::canonicalize(link).ok().filter(|target| target != Path::new(link));
    files::rename(staged, link)?;
    old.map_or(Ok(()), files::remove)
}
