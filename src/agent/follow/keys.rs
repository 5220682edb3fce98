//! What a rotation asks of this host. At any other time its keys are left as they are.

use std::collections::BTreeSet;
use std::time::SystemTime;

use anyhow::{Result, ensure};
use k8s_openapi::ByteString;
use kube::Client;

use super::attempt::Writes;
use crate::host::{self, LocalHost, kubelet, kubelet_certificates};
use crate::pki::rotation::{self, Phase};
use crate::pki::table::{CA, KUBELET};
use crate::pki::{Certificate, Policy};
use crate::revision::{Keys, RevisionData};
use crate::util::files::{self, Tree};
use crate::util::layout::host::{TLS, kubeconfig};
use crate::util::text::join;

#[derive(Default)]
pub struct Rekey {
    /// All that a control-plane host is to have in its `tls` folder.
    tls: Option<Tree>,
    /// The CAs that the kubelet is to start again with.
    trust: Option<String>,
    signer: Option<String>,
}

impl Rekey {
    pub fn of(own: &Keys, revision: &RevisionData) -> Result<Self> {
        let keys = &revision.keys;
        let shared = revision.private.as_ref().filter(|_| keys != own || keys.underway.is_some());
        let adopt = |shared: &Tree| {
            let tls = host::read_tls()?;
            Policy::of(&tls)?.adopt(&tls, shared, SystemTime::now())
        };
        Ok(Self {
            tls: shared.map(|private| adopt(&private.tls)).transpose()?,
            trust: (keys.kubelets != own.kubelets).then(|| revision.trust.clone()),
            signer: keys.signer.clone(),
        })
    }

    pub fn is_due(&self) -> bool {
        self.has_keys() || self.restarts_kubelet()
    }

    pub fn has_keys(&self) -> bool {
        self.tls.is_some()
    }

    pub fn restarts_kubelet(&self) -> bool {
        self.trust.is_some()
    }

    /// Adds all changed keys to one attempt, as any renewal in between would bring them into line again.
    pub fn add_keys(&self, writes: &mut Writes) -> Result<()> {
        let Some(wanted) = &self.tls else { return Ok(()) };
        let found = host::read_tls()?;
        for file in found.keys().chain(wanted.keys()).collect::<BTreeSet<_>>() {
            if found.get(file) != wanted.get(file) {
                let content = wanted.get(file).cloned().map(ByteString);
                writes.insert(format!("{TLS}/{file}").into(), content);
            }
        }
        Ok(())
    }

    /// The kubelet reads its new certificates only when it starts again, which these writes bring about.
    pub async fn add_for_kubelet(
        &self,
        host: &LocalHost,
        client: &Client,
        writes: &mut Writes,
    ) -> Result<()> {
        let Some(trust) = self.trust.as_ref().filter(|_| host.own_kubelet) else { return Ok(()) };
        if let Some(signer) = &self.signer {
            let signer = Certificate::parse_all(signer.as_bytes())?.swap_remove(0);
            kubelet_certificates::renew(client, &signer).await?;
        }
        let path = kubeconfig(KUBELET).into();
        let mut config = match writes.remove(&path).flatten() {
            Some(ByteString(changed)) => changed,
            None => files::read(&path)?,
        };
        if host.control_plane.is_none() {
            config = kubelet::kubeconfig_trusting(&config, trust)?.into();
            writes.insert(host::certificate_path(CA), Some(ByteString(trust.clone().into())));
        }
        writes.insert(path, Some(ByteString(config)));
        Ok(())
    }
}

/// A rotation would overwrite a key that only this host has.
pub fn check_no_edit(own: &Keys, revision: &RevisionData) -> Result<()> {
    let begins = revision.keys.phase() == Some(Phase::Begin) && own.phase() <= Some(Phase::Begin);
    if let Some(private) = revision.private.as_ref().filter(|_| begins) {
        let edited = rotation::differences(&host::read_tls()?, &private.tls);
        ensure!(edited.is_empty(), "{TLS} has other keys than the assets: {}", join(edited, ", "));
    }
    Ok(())
}
