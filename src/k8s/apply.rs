//! Applies manifests server-side, as concurrently as their order allows.

use std::collections::{BTreeMap, HashMap};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail, ensure};
use futures::{StreamExt, stream};
use k8s_openapi::apimachinery::pkg::apis::meta::v1::APIResource;
use kube::Client;
use kube::api::{DeleteParams, Patch, PatchParams, Preconditions};
use kube::core::Status;
use serde_json::{Map, Value, json};
use tokio::sync::Mutex;

use super::redact::Redactor;
use super::{gone, managers};
use crate::k8s::manifest::{ApplyPhase, Manifest, secret, strategy};
use crate::util::error::{Hint, Problems};
use crate::util::wait::{Deadline, within};

pub const AT_ONCE: usize = 16;
const API_CALL_TIMEOUT: Duration = Duration::from_secs(60);
/// How long "not found" or "forbidden" may mean "not yet": a new API server is still creating its
/// namespaces and accounts, and a new CRD takes a moment to be served.
const NOT_FOUND_GRACE: Duration = Duration::from_secs(10);
/// An API server that has just started may not know the service range yet, and one that was cut off
/// while it made a Service frees that address only after a minute.
const CLUSTER_IP_GRACE: Duration = Duration::from_secs(150);

/// The object that an error of [`Applier::apply`] is about. Ask for it with `downcast_ref`.
#[derive(Debug, thiserror::Error)]
#[error("{kind} {name} in {file} was not applied")]
pub struct Rejected {
    pub file: String,
    pub kind: String,
    pub name: String,
}

impl Rejected {
    fn of(manifest: &Manifest) -> Self {
        Self {
            file: manifest.file.clone(),
            kind: manifest.kind().into(),
            name: manifest.name().into(),
        }
    }
}

#[derive(Debug, thiserror::Error)]
#[error("the API has no kind {kind} in {version}")]
pub struct UnknownKind {
    kind: String,
    version: String,
}

#[derive(Debug, thiserror::Error)]
#[error("its name or namespace cannot be part of a URL")]
struct BadName(#[source] kube::core::request::Error);

pub struct Applier {
    client: Client,
    deadline: Deadline,
    /// Stop at the first rejection.
    strict: bool,
    /// The discovery cache: each API version's resources, and when they were fetched.
    resources: Mutex<HashMap<String, (Instant, Vec<APIResource>)>>,
}

impl Applier {
    pub fn new(client: Client, deadline: Deadline, strict: bool) -> Self {
        Self { client, deadline, strict, resources: Mutex::default() }
    }

    /// Applies as the field manager `manager`. Returns one error for each object that was [`Rejected`].
    pub async fn apply<'a>(
        &self,
        manifests: impl IntoIterator<Item = &'a Manifest>,
        manager: &str,
    ) -> Result<Problems> {
        self.apply_and_tell(manifests, manager, |_, _| {}).await
    }

    /// Like [`Self::apply`], and calls `applied` with each manifest and the live object that it became.
    pub async fn apply_and_tell<'a>(
        &self,
        manifests: impl IntoIterator<Item = &'a Manifest>,
        manager: &str,
        mut applied: impl FnMut(&Manifest, &Value),
    ) -> Result<Problems> {
        let mut phases = BTreeMap::<_, Vec<_>>::new();
        let mut rejected = Problems::default();
        let manifests: Vec<_> = manifests.into_iter().collect();
        let custom: Vec<_> = manifests.iter().filter_map(|crd| crd.defined_group()).collect();
        for manifest in manifests {
            let phase = if custom.contains(&manifest.group()) {
                ApplyPhase::Custom
            } else {
                ApplyPhase::of(manifest)
            };
            phases.entry(phase).or_default().push(manifest);
        }
        for manifests in phases.into_values() {
            let began = Instant::now();
            let mut results = stream::iter(manifests)
                .map(async |manifest| (manifest, self.keep_trying(manifest, manager, began).await))
                .buffer_unordered(AT_ONCE);
            while let Some((manifest, result)) = results.next().await {
                match result {
                    Ok(live) => applied(manifest, &live),
                    Err(error) if self.strict => return Err(error),
                    Err(error) => rejected.0.push(error),
                }
            }
        }
        Ok(rejected)
    }

    async fn keep_trying(
        &self,
        manifest: &Manifest,
        manager: &str,
        began: Instant,
    ) -> Result<Value> {
        let mut pause = Duration::from_millis(50);
        loop {
            let error = match within(API_CALL_TIMEOUT, self.apply_once(manifest, manager)).await {
                Ok(live) => return Ok(live),
                Err(error) => error,
            };
            // A manifest with a `resourceVersion` is a compare-and-swap, so its conflict is final.
            let is_stale = manifest.text("/metadata/resourceVersion").is_some()
                && super::status_of(&error) == Some(409);
            if is_stale || !is_transient(&error, began.elapsed()) || self.deadline.has_passed() {
                return Err(redacted(error, manifest))
                    .context(Rejected::of(manifest))
                    .hint(format_args!("correct {}, and run the command again", manifest.file));
            }
            tokio::time::sleep(pause).await;
            pause = (pause * 2).min(Duration::from_secs(1));
        }
    }

    async fn apply_once(&self, manifest: &Manifest, manager: &str) -> Result<Value> {
        let options = || PatchParams::apply(manager);
        let (mut object, stranded) = self.prepare(manifest, manager).await?;
        if let Some((field, _)) = self.strategy_in_the_way(manifest).await? {
            self.switch_strategy(manifest, field, &mut object).await?;
        }
        if !stranded.is_empty() {
            // The API removes only keys that we own, so we take them first.
            let mut with_stranded = object.clone();
            json_patch::merge(&mut with_stranded, &json!({"data": stranded}));
            self.patch(manifest, &with_stranded, options()).await?;
        }
        self.patch(manifest, &object, options()).await
    }

    /// The object as applying would leave it.
    pub async fn dry_run(&self, manifest: &Manifest, manager: &str) -> Result<Value> {
        let dry_run = async {
            let (mut object, stranded) = self.prepare(manifest, manager).await?;
            let in_the_way = self.strategy_in_the_way(manifest).await?;
            if let Some((field, rolling)) = &in_the_way {
                object["spec"][field] = rolling.clone();
            }
            let mut next =
                self.patch(manifest, &object, PatchParams::apply(manager).dry_run()).await?;
            if let Some((field, _)) = in_the_way {
                next["spec"][field] = manifest.object["spec"][field].clone();
            }
            if !stranded.is_empty() {
                secret::remove_keys(&mut next, stranded.keys());
            }
            anyhow::Ok(next)
        };
        within(API_CALL_TIMEOUT, dry_run).await.map_err(|error| redacted(error, manifest))
    }

    /// Returns the object to send and, for a Secret, its [`secret::stranded_keys`].
    async fn prepare(
        &self,
        manifest: &Manifest,
        manager: &str,
    ) -> Result<(Value, Map<String, Value>)> {
        if !manifest.is_secret() {
            return Ok((manifest.object.clone(), Map::new()));
        }
        let object = secret::as_data(manifest)?;
        let live = self.get(manifest).await?.unwrap_or_default();
        Ok((object, secret::stranded_keys(&live, manifest, manager)))
    }

    /// The field and the value of a live strategy that the manifest's cannot be applied over.
    async fn strategy_in_the_way(
        &self,
        manifest: &Manifest,
    ) -> Result<Option<(&'static str, Value)>> {
        let Some(field) = strategy::other_than_rolling(manifest) else { return Ok(None) };
        let live = self.get(manifest).await?.unwrap_or_default()["spec"][field].clone();
        Ok((live["type"] == "RollingUpdate").then_some((field, live)))
    }

    /// Changes the strategy alone, and leaves it to no manager, so that the apply of `object` owns it.
    async fn switch_strategy(
        &self,
        manifest: &Manifest,
        field: &str,
        object: &mut Value,
    ) -> Result<()> {
        const SWITCHER: &str = "bootkube-strategy";
        let options =
            PatchParams { field_manager: Some(SWITCHER.into()), ..PatchParams::default() };
        let merge = async |patch: Value| {
            let request = self.request(manifest).await?.patch(
                manifest.name(),
                &options,
                &Patch::Merge(patch),
            )?;
            anyhow::Ok(self.client.request::<Value>(request).await?)
        };
        let version =
            object["metadata"].as_object_mut().and_then(|it| it.remove("resourceVersion"));
        let strategy = json!({"type": object["spec"][field]["type"], "rollingUpdate": null});
        let live =
            merge(json!({"metadata": {"resourceVersion": version}, "spec": {field: strategy}}))
                .await?;
        let others: Vec<_> =
            managers::writes(&live).filter(|write| write["manager"] != SWITCHER).collect();
        merge(json!({"metadata": {"managedFields": others}})).await.map(drop)
    }

    async fn patch(
        &self,
        manifest: &Manifest,
        object: &Value,
        options: PatchParams,
    ) -> Result<Value> {
        let options = options.force().validation_strict();
        let patch =
            self.request(manifest).await?.patch(manifest.name(), &options, &Patch::Apply(object));
        let patch =
            patch.map_err(BadName).hint(format_args!("correct the name in {}", manifest.file))?;
        Ok(serde_json::from_str(&self.client.request_text(patch).await?)?)
    }

    /// Like [`Self::get`], but a kind that the API lacks gives `None` instead of an error.
    pub async fn find(&self, manifest: &Manifest) -> Result<Option<Value>> {
        match within(API_CALL_TIMEOUT, self.get(manifest)).await {
            Err(error) if error.is::<UnknownKind>() => Ok(None),
            found => found,
        }
    }

    /// The object as it is in the cluster.
    pub async fn get(&self, manifest: &Manifest) -> Result<Option<Value>> {
        let request = self.request(manifest).await?.get(manifest.name(), &Default::default());
        let request = request.map_err(BadName)?;
        match self.client.request(request).await {
            Err(kube::Error::Api(status)) if status.is_not_found() => Ok(None),
            found => Ok(Some(found?)),
        }
    }

    /// Deletes the object if it is there, and waits until its name is free.
    pub async fn delete(&self, manifest: &Manifest) -> Result<()> {
        let delete = async || {
            // A Job's pods would be left behind by default.
            let options = DeleteParams::background();
            let request = self.request(manifest).await?.delete(manifest.name(), &options)?;
            gone(self.client.request_text(request).await)?;
            ensure!(self.get(manifest).await?.is_none(), "it is still there");
            Ok(())
        };
        self.deadline.until(&format!("the deletion of {manifest}"), delete).await
    }

    /// Deletes the object only if it has this uid, and waits until it is gone.
    pub async fn delete_exactly(&self, manifest: &Manifest, uid: &str) -> Result<()> {
        let same_uid = Preconditions { uid: Some(uid.into()), resource_version: None };
        let options = DeleteParams::background().preconditions(same_uid);
        let delete = async || {
            let answer = async {
                let request = self.request(manifest).await?.delete(manifest.name(), &options)?;
                anyhow::Ok(self.client.request(request).await?)
            };
            let answer = answer.await.map_err(|error| redacted(error, manifest));
            // For an object that lingers, the answer is that object.
            let is_gone = answer.as_ref().is_ok_and(|answer: &Value| answer["kind"] == "Status");
            if !is_gone && self.exists(manifest, uid).await? {
                answer?;
                bail!("it is still there");
            }
            Ok(())
        };
        self.deadline.until(&format!("the deletion of {manifest}"), delete).await
    }

    /// Gives up the fields that `manager` has in the object with this uid. The API removes those
    /// that no other manager has set too.
    pub async fn disown(&self, manifest: &Manifest, uid: &str, manager: &str) -> Result<()> {
        // With the uid set, the API neither recreates the object nor touches another of the same name.
        let mut empty = manifest.name_only();
        empty.object["metadata"]["uid"] = uid.into();
        let disown = async || match self.apply_once(&empty, manager).await {
            Err(error) if self.exists(manifest, uid).await? => Err(redacted(error, manifest)),
            _ => Ok(()),
        };
        self.deadline.until(&format!("giving up the fields of {manifest}"), disown).await
    }

    async fn exists(&self, manifest: &Manifest, uid: &str) -> Result<bool> {
        Ok(self.find(manifest).await?.is_some_and(|live| live["metadata"]["uid"] == uid))
    }

    /// Switches the manifest to an `apiVersion` that the API serves, if its own is not served.
    /// The fields are not converted, so only the result's name can be relied on.
    pub async fn as_served(&self, manifest: Manifest) -> Result<Manifest> {
        let is_served =
            async |manifest: &Manifest| match within(API_CALL_TIMEOUT, self.discover(manifest))
                .await
            {
                Err(error) if error.is::<UnknownKind>() => Ok(false),
                found => found.map(|_| true),
            };
        if !is_served(&manifest).await? {
            let groups = within(API_CALL_TIMEOUT, self.client.list_api_groups()).await?.groups;
            let its_group = groups.into_iter().filter(|group| group.name == manifest.group());
            for version in its_group.flat_map(|group| group.versions) {
                let mut other = manifest.clone();
                other.object["apiVersion"] = version.group_version.into();
                if is_served(&other).await? {
                    return Ok(other);
                }
            }
        }
        Ok(manifest)
    }

    /// Waits until the API serves each manifest's kind, which an operator may define only once it runs.
    pub async fn await_kinds<'a>(
        &self,
        manifests: impl IntoIterator<Item = &'a Manifest>,
    ) -> Result<()> {
        for manifest in manifests {
            let what = format!("the kind of {manifest}");
            self.deadline.until(&what, async || self.discover(manifest).await).await?;
        }
        Ok(())
    }

    /// A builder of requests to the collection that the object belongs in.
    async fn request(&self, manifest: &Manifest) -> Result<kube::core::Request> {
        let resource = self.discover(manifest).await?;
        let root = if manifest.group().is_empty() { "api" } else { "apis" };
        let scope = if resource.namespaced {
            format!("/namespaces/{}", manifest.namespace())
        } else {
            String::new()
        };
        let path = format!("/{root}/{}{scope}/{}", manifest.api_version(), resource.name);
        Ok(kube::core::Request::new(path))
    }

    async fn discover(&self, manifest: &Manifest) -> Result<APIResource> {
        let version = manifest.api_version();
        let kind = manifest.kind();
        let find = |all: &[APIResource]| {
            all.iter().find(|api| api.kind == kind && !api.name.contains('/')).cloned()
        };
        let mut known = self.resources.lock().await;
        // Many objects may be waiting for one CRD, so they share a recent answer.
        let is_current = |(at, all): &(Instant, Vec<_>)| {
            find(all).is_some() || at.elapsed() < Duration::from_millis(50)
        };
        if !known.get(version).is_some_and(is_current) {
            let listed = match manifest.group() {
                "" => self.client.list_core_api_resources(version).await,
                _ => self.client.list_api_group_resources(version).await,
            };
            let all = match listed {
                Err(kube::Error::Api(status)) if status.code == 404 => Vec::new(),
                Err(kube::Error::HttpError(_)) => Vec::new(),
                listed => listed?.resources,
            };
            known.insert(version.to_owned(), (Instant::now(), all));
        }
        let found = known.get(version).and_then(|(_, all)| find(all));
        found
            .ok_or_else(|| UnknownKind { kind: kind.into(), version: version.into() })
            .hint(format_args!("correct {}, or add the CRD that it needs", manifest.file))
    }
}

/// The API's refusal of a manifest, without the secrets that it may quote.
fn redacted(mut error: anyhow::Error, manifest: &Manifest) -> anyhow::Error {
    if let Some(kube::Error::Api(status)) = error.downcast_mut() {
        status.message = Redactor::of([manifest]).hide(&status.message);
        status.details = None;
    }
    error
}

/// Whether another try may succeed, when the first was `waited` ago.
fn is_transient(error: &anyhow::Error, waited: Duration) -> bool {
    if error.is::<UnknownKind>() {
        return waited < NOT_FOUND_GRACE;
    }
    let Some(kube::Error::Api(status)) = error.downcast_ref() else {
        // Any error but these two means that the API was not reached, or did not answer.
        return !error.is::<BadName>() && !error.is::<secret::Malformed>();
    };
    match status.code {
        403 | 404 => waited < NOT_FOUND_GRACE,
        422 => lacks_address(status) && waited < CLUSTER_IP_GRACE,
        // Server-side apply reports a field that is not in the schema as its own failure, with
        // neither a reason nor a cause.
        500 => !status.message.contains("failed to create typed patch"),
        code => matches!(code, 408 | 409 | 429 | 501..),
    }
}

/// A malformed address gives the same field and reason, so only the message tells the two apart.
fn lacks_address(status: &Status) -> bool {
    let mut causes = status.details.iter().flat_map(|details| &details.causes);
    causes.any(|cause| {
        cause.field.starts_with("spec.clusterIP") && cause.message.contains("failed to allocate")
    })
}

#[cfg(test)]
mod tests {
    use std::convert::Infallible;

    use super::*;
    use crate::util::error::{describe, hint_of};
    use crate::util::span::Span;

    fn refusal(status: Value) -> anyhow::Error {
        kube::Error::Api(serde_json::from_value(status).unwrap()).into()
    }

    #[test]
    fn an_error_is_tried_again_for_as_long_as_its_type_allows() {
        let invalid = |message| {
            let cause = json!({"field": "spec.clusterIPs", "message": message});
            refusal(json!({"code": 422, "details": {"causes": [cause]}}))
        };
        let unknown = UnknownKind { kind: "A".into(), version: "v1".into() };
        for (error, expected) in [
            (anyhow::anyhow!("connection refused"), [true, true, true]),
            (refusal(json!({"code": 500, "message": "etcd timed out"})), [true, true, true]),
            (invalid("failed to allocate IP 10.3.0.10"), [true, true, false]),
            (unknown.into(), [true, false, false]),
            (refusal(json!({"code": 403})), [true, false, false]),
            (invalid("must be a valid IP address"), [false; 3]),
            (refusal(json!({"code": 500, "message": "failed to create typed patch"})), [false; 3]),
        ] {
            let error = Err::<(), _>(error).hint("a hint changes nothing").unwrap_err();
            let found = [Duration::ZERO, NOT_FOUND_GRACE, CLUSTER_IP_GRACE]
                .map(|waited| is_transient(&error, waited));
            assert_eq!(found, expected, "{error}");
        }
    }

    #[tokio::test]
    async fn a_rejection_says_which_object_it_is_of() {
        let api = tower::service_fn(async |_: http::Request<kube::client::Body>| {
            let pods = json!({"name": "pods", "singularName": "", "kind": "Pod", "namespaced": true, "verbs": []});
            let list = json!({"groupVersion": "v1", "resources": [pods]}).to_string();
            Ok::<_, Infallible>(http::Response::new(kube::client::Body::from(list.into_bytes())))
        });
        let deadline = Deadline::after(Span(API_CALL_TIMEOUT));
        let applier = Applier::new(Client::new(api, "default"), deadline, false);
        let pod = b"{apiVersion: v1, kind: Pod, metadata: {name: a, namespace: b c}}";
        let problems =
            applier.apply(&Manifest::parse("a.yaml", pod).unwrap(), "test").await.unwrap();

        let [error] = &problems.0[..] else { panic!("{problems}") };
        let Rejected { file, kind, name } = error.downcast_ref().unwrap();
        assert_eq!([file, kind, name], ["a.yaml", "Pod", "a"]);
        assert!(describe(error).starts_with("Pod a in a.yaml was not applied: its name"));
        assert_eq!(hint_of(error), Some("correct the name in a.yaml"));
    }
}
