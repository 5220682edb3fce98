//! The secret assets: keys, certificates, the join token and the kubeconfigs that hold them.

use std::collections::BTreeMap;
use std::time::SystemTime;

use anyhow::{Context, Result};
use kube::ResourceExt;

use super::pinned;
use super::sources::OwnFile;
use crate::assets::pools;
use crate::config::pools::{CONTROL_PLANE_POOL, WORKER_POOL};
use crate::config::token::{TTL_ANNOTATION, Token, USAGE};
use crate::config::{Cluster, Settings};
use crate::k8s::kubeconfig;
use crate::pki::table::{API_SERVER, CA, ETCD_CA, ETCD_CLIENT};
use crate::pki::{
    self, CLUSTER_ID, Certificate, ETCD_TRUST, Encryption, KEYS_APART, Pair, Policy, Renew,
    Subjects,
};
use crate::util::error::refuse;
use crate::util::files::{self, Tree};
use crate::util::layout::{ENCRYPTION, asset};
use crate::util::{say, yaml};

const APART: &str =
    "Each component mounts only its own keys, and the administrator needs a binding.\n";

/// Makes the secret assets, keeping whatever in `present` is still valid.
pub fn make(cluster: &Cluster, present: &Tree, now: SystemTime) -> Result<Tree> {
    let settings = &cluster.settings;
    let services = &cluster.services;
    let mut tls = files::subtree(present, asset::TLS);
    tls.insert(KEYS_APART.into(), APART.into());
    identify(&mut tls)?;
    import_ca(settings, present, &mut tls, now)?;
    import_etcd(settings, present, &mut tls, now)?;

    let mut subjects =
        Subjects { api: cluster.api_names.iter().cloned().collect(), ..Subjects::default() };
    subjects.add_services(&cluster.domain, services.api(), services.etcd());
    let policy =
        Policy { subjects, algorithm: settings.key_algorithm, lifetime: settings.cert_lifetime.0 };
    policy.issue(&mut tls, Renew::Expired, now)?;
    if pki::certificate(&tls, API_SERVER)?.algorithm != settings.key_algorithm {
        say::warning(format_args!(
            "the keys in {} are kept, and are of another kind: --key-algorithm applies to new keys",
            settings.asset_dir.display()
        ));
    }
    if !tls.contains_key(ENCRYPTION) {
        tls.insert(ENCRYPTION.into(), Encryption::generate()?.text()?.into());
    }
    pinned::check(settings, &files::subtree(present, asset::TLS), &tls)?;

    let earlier = present
        .get(asset::JOIN_KUBECONFIG)
        .and_then(|bytes| kubeconfig::summarise(bytes).ok()?.token);
    let token = earlier.map_or_else(Token::generate, Ok)?;
    let mut secrets = vec![token_manifest(&token, WORKER_POOL, settings)?];
    let mut of_pools = BTreeMap::new();
    for pool in
        settings.pools.keys().filter(|&pool| ![CONTROL_PLANE_POOL, WORKER_POOL].contains(&&**pool))
    {
        let token = pools::rendered_token(present, pool).map_or_else(Token::generate, Ok)?;
        secrets.push(token_manifest(&token, pool, settings)?);
        of_pools.insert(pool, token.expose());
    }

    let name = &settings.cluster_name;
    let ca = pki::trust(&tls, CA)?;
    let texts = [
        (asset::ADMIN_KUBECONFIG, kubeconfig::admin(name, &cluster.endpoint, &tls)?),
        (asset::JOIN_KUBECONFIG, kubeconfig::join(name, &cluster.endpoint, ca.as_bytes(), &token)?),
        (asset::TOKEN, secrets.join("---\n")),
    ];
    let of_pools =
        (!of_pools.is_empty()).then_some((asset::POOL_TOKENS, yaml::to_string(&of_pools)?));
    let texts = texts.into_iter().chain(of_pools);
    Ok(files::nested(asset::TLS, tls)
        .chain(texts.map(|(path, text)| (path.into(), text.into())))
        .collect())
}

fn token_manifest(token: &Token, pool: &str, settings: &Settings) -> Result<String> {
    let mut secret = token.secret(pool, "Rendered with the cluster", None);
    secret.annotations_mut().insert(TTL_ANNOTATION.into(), settings.token_ttl.to_string());
    secret.string_data.iter_mut().for_each(|data| drop(data.remove(USAGE)));
    yaml::to_string(&secret)
}

/// Gives a new cluster its id. A cluster that has a CA and no id keeps that CA's hash as its id.
fn identify(tls: &mut Tree) -> Result<()> {
    if tls.contains_key(CLUSTER_ID) {
        return Ok(());
    }
    // A CA that cannot be read is reported, or replaced, by a later step.
    let id = pki::cluster_id(tls).or_else(|_| pki::new_cluster_id())?;
    set_id(tls, &id);
    Ok(())
}

fn set_id(tls: &mut Tree, id: &str) {
    tls.insert(CLUSTER_ID.into(), format!("{id}\n").into());
}

fn import_ca(settings: &Settings, present: &Tree, tls: &mut Tree, now: SystemTime) -> Result<()> {
    let (Some(certificate), Some(key)) =
        (&settings.ca_certificate_path, &settings.ca_private_key_path)
    else {
        return Ok(());
    };
    let source = OwnFile::read("ca-certificate-path", certificate, &format!("{CA}.crt"), present)?;
    let key = OwnFile::read("ca-private-key-path", key, &format!("{CA}.key"), present)?;
    let (ca, chain) = source.pair_with(&key)?;
    let ca = ca
        .into_authority(now)
        .with_context(|| format!("--ca-certificate-path {}", certificate.display()))?;
    let trusted = pki::chain(tls, CA).unwrap_or_default();
    if !chain.iter().skip(1).all(|other| trusted.contains(other)) {
        // Trusting the rest would let anything that they signed into the cluster.
        say::warning(format_args!(
            "of {}, only the certificate that matches the key is used",
            certificate.display()
        ));
    }
    if ca.certificate.not_after < now + settings.cert_lifetime.0 {
        say::warning(format_args!(
            "{} expires before the certificates that it signs",
            certificate.display()
        ));
    }
    if !settings.force
        && pki::certificate(tls, CA).is_ok_and(|earlier| !earlier.belongs_to(&ca.key))
    {
        refuse!(
            "{} holds another CA, not the one in {}", settings.asset_dir.display(), certificate.display();
            "render into a new directory, or give --force to replace that CA and lose its key"
        );
    }
    make_signer(tls, ca, trusted)
}

/// Keeps the rest of a bundle that already has `ca` or its key. Otherwise the cluster gets a new id.
fn make_signer(tls: &mut Tree, ca: Pair, mut trusted: Vec<Certificate>) -> Result<()> {
    let file = format!("{CA}.crt");
    let is_listed = trusted.contains(&ca.certificate);
    if !is_listed && let Some(earlier) = trusted.iter_mut().find(|old| old.belongs_to(&ca.key)) {
        *earlier = ca.certificate;
        tls.insert(file, pki::bundle(&trusted).into());
    } else if !is_listed {
        if !trusted.is_empty() {
            set_id(tls, &pki::new_cluster_id()?);
        }
        tls.insert(file, ca.certificate.pem().into());
    }
    tls.insert(format!("{CA}.key"), ca.key.pem.into());
    Ok(())
}

fn import_etcd(settings: &Settings, present: &Tree, tls: &mut Tree, now: SystemTime) -> Result<()> {
    let (Some(ca), Some(certificate), Some(key)) =
        (&settings.etcd_ca_path, &settings.etcd_certificate_path, &settings.etcd_private_key_path)
    else {
        return Ok(());
    };
    if !settings.force && tls.contains_key(&format!("{ETCD_CA}.key")) {
        refuse!(
            "{} holds the CA of an etcd that bootkube runs", settings.asset_dir.display();
            "render into a new directory, or give --force to remove that CA and lose its key"
        );
    }
    let read = |setting, path, copy: String| OwnFile::read(setting, path, &copy, present);
    let ca = read("etcd-ca-path", ca, format!("{ETCD_TRUST}.crt"))?;
    let source = read("etcd-certificate-path", certificate, format!("{ETCD_CLIENT}.crt"))?;
    let key = read("etcd-private-key-path", key, format!("{ETCD_CLIENT}.key"))?;
    let (client, chain) = source.pair_with(&key)?;
    client
        .certificate
        .check_valid(now)
        .with_context(|| format!("--etcd-certificate-path {}", certificate.display()))?;
    tls.retain(|path, _| !path.starts_with("etcd/"));
    tls.insert(format!("{ETCD_TRUST}.crt"), pki::bundle(&ca.certificates()?).into());
    tls.insert(format!("{ETCD_CLIENT}.crt"), pki::bundle(&chain).into());
    tls.insert(format!("{ETCD_CLIENT}.key"), client.key.pem.into());
    Ok(())
}
