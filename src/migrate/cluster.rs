//! Converts what earlier releases have left in a running cluster.

use std::time::Duration;

use anyhow::Result;
use k8s_openapi::api::core::v1::{ConfigMap, Secret};
use k8s_openapi::api::flowcontrol::v1::FlowSchema;
use k8s_openapi::api::rbac::v1::{ClusterRoleBinding, Role, RoleBinding};
use kube::api::{ApiResource, DeleteParams, DynamicObject, ListParams};
use kube::{Api, Client, ResourceExt};

use crate::agent::control::{Again, Controller};
use crate::cluster;
use crate::cluster::published::{self, Revision};
use crate::config::timing::PROBE_INTERVAL;
use crate::config::token::{SECRET_TYPE, TTL_ANNOTATION};
use crate::config::{BOOTKUBE, KUBE_SYSTEM};
use crate::host::store::Store;
use crate::host::{self, LocalHost};
use crate::k8s::apply::Applier;
use crate::k8s::cache::{self, Watch};
use crate::k8s::manifest::Manifest;
use crate::k8s::{self, MANAGER, gone};
use crate::pki::KEYS_APART;
use crate::pki::table::ADMIN;
use crate::revision::RevisionData;
use crate::rollout::live::fleet;
use crate::util::span::Span;
use crate::util::wait::Deadline;

/// The ConfigMap from which workers of format 1 joined. It is deleted last, once all else is converted.
const JOIN_SETTINGS: &str = "kubelet";
/// With this binding, Kubernetes itself gives a join token any node's certificate.
const BLANKET_APPROVAL: &str = "bootkube:approve-node-client";
/// Generous, as `files/` may be large.
const CONVERSION_TIMEOUT: Span = Span(Duration::from_secs(120));
const AGENTS_POLL: Duration = Duration::from_secs(5);

/// Never returns.
pub(super) async fn run(here: &LocalHost) {
    let admin = &k8s::renewing(ADMIN, host::certificate_path(ADMIN));
    let converter = Controller::new("convert the cluster").taking_at_most(CONVERSION_TIMEOUT.0);
    tokio::join!(
        converter.run(async || convert(admin, here).await),
        withdraw_blanket_approval(admin),
        withdraw_revived_tokens(admin),
    );
}

async fn convert(admin: &Client, here: &LocalHost) -> Result<Again> {
    // `recover` still needs what the restored cluster has.
    if !LocalHost::load()?.is_some_and(|host| host.finished) {
        return Ok(Some(PROBE_INTERVAL));
    }
    let deadline = Deadline::after(CONVERSION_TIMEOUT);
    bind_administrators(admin, deadline).await?;
    let store = &Store::host();
    if let Some(own) = RevisionData::load(store)?.filter(|own| own.number == 0) {
        cluster::install(admin, deadline).await?;
        if Revision::fetch(admin).await?.is_none() {
            with_endpoint(admin, &own).await?.save(store)?;
            published::publish(admin, &RevisionData::installed(store, here)?, None).await?;
        }
    }
    if config_maps(admin).get_opt(JOIN_SETTINGS).await?.is_none() {
        return Ok(None);
    }
    // An older agent would put its objects back.
    if fleet::list(admin).await?.iter().any(|host| host.on_control_plane && host.is_outdated) {
        return Ok(Some(AGENTS_POLL));
    }
    delete_old_objects(admin).await.map(|()| None)
}

/// Fills in the endpoint of a revision converted from format 1, which kept it only in the cluster.
pub async fn with_endpoint(admin: &Client, revision: &RevisionData) -> Result<RevisionData> {
    let mut revision = revision.clone();
    if revision.number == 0
        && let Some(settings) = config_maps(admin).get_opt(JOIN_SETTINGS).await?
        && let Some(endpoint) = settings.data.unwrap_or_default().remove("endpoint")
    {
        revision.endpoint = endpoint;
    }
    Ok(revision)
}

/// The administrator of format 1 is in `system:masters`, and needs this binding after `rotate ca`.
///
/// The FlowSchema shows that this was done: an operator may delete the binding, to revoke that user.
async fn bind_administrators(admin: &Client, deadline: Deadline) -> Result<()> {
    let schemas = Api::<FlowSchema>::all(admin.clone());
    if host::read_tls()?.contains_key(KEYS_APART)
        || schemas.get_opt("bootkube-admins").await?.is_some()
    {
        return Ok(());
    }
    let text = include_bytes!("../../templates/manifests/admin-rbac.yaml");
    for object in &Manifest::parse("the administrators' binding", text)? {
        Applier::new(admin.clone(), deadline, true).apply([object], MANAGER).await?;
    }
    Ok(())
}

async fn delete_old_objects(admin: &Client) -> Result<()> {
    let now = &DeleteParams::default();
    for name in ["bootkube:agent", "bootkube:join"] {
        gone(Api::<RoleBinding>::namespaced(admin.clone(), BOOTKUBE).delete(name, now).await)?;
        gone(Api::<Role>::namespaced(admin.clone(), BOOTKUBE).delete(name, now).await)?;
    }
    let maps = config_maps(admin);
    let names =
        maps.list_metadata(&ListParams::default()).await?.into_iter().map(|map| map.name_any());
    for name in names.filter(|name| name.starts_with("host.")).chain([JOIN_SETTINGS.into()]) {
        gone(maps.delete(&name, now).await)?;
    }
    Ok(())
}

/// Applying assets of format 1 brings the binding back, so it is watched for good.
async fn withdraw_blanket_approval(admin: &Client) {
    let bindings = Api::<ClusterRoleBinding>::all(admin.clone());
    let binding = Watch::of(bindings.clone()).named(BLANKET_APPROVAL).start();
    let round = async || {
        if let Some(Some(_)) = cache::only(&binding) {
            gone(bindings.delete(BLANKET_APPROVAL, &DeleteParams::default()).await)?;
            tracing::info!("deleted the binding {BLANKET_APPROVAL}, as agents approve each node");
        }
        Ok(None)
    };
    Controller::new("withdraw the blanket approval").on(&binding).run(round).await;
}

/// Deletes rendered tokens that were applied again: only `start` adds an expiry, and format 1 works without.
async fn withdraw_revived_tokens(admin: &Client) {
    let kind = ApiResource::erase::<Secret>(&());
    let secrets = Api::<DynamicObject>::namespaced_with(admin.clone(), KUBE_SYSTEM, &kind);
    let of_type = format!("type={SECRET_TYPE}");
    let tokens =
        Watch::of_kind(secrets.clone(), kind).fields(&of_type).trimmed(cache::name_only).start();
    let is_revived = |token: &&DynamicObject| {
        let writes = token.managed_fields();
        token.annotations().contains_key(TTL_ANNOTATION)
            && !writes.is_empty()
            && writes.iter().all(|write| write.manager.as_deref() != Some(MANAGER))
    };
    let round = async || {
        if cache::all(&tokens).is_some_and(|tokens| !tokens.is_empty()) {
            let all = secrets.list(&ListParams::default().fields(&of_type)).await?;
            for name in all.iter().filter(is_revived).map(ResourceExt::name_any) {
                gone(secrets.delete(&name, &DeleteParams::default()).await)?;
                tracing::info!("deleted {name}, a rendered token that was applied again");
            }
        }
        Ok(None)
    };
    Controller::new("withdraw revived tokens").on(&tokens).run(round).await;
}

fn config_maps(admin: &Client) -> Api<ConfigMap> {
    Api::namespaced(admin.clone(), BOOTKUBE)
}
