//! Applies manifests server-side, as concurrently as their order allows.

use std::collections::{BTreeMap, HashMap};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use futures::{StreamExt, stream};
use k8s_openapi::apimachinery::pkg::apis::meta::v1::APIResource;
use kube::Client;
use kube::api::{DeleteParams, Patch, PatchParams};
use serde_json::Value;
use tokio::sync::Mutex;

use super::{gone, status_of};
use crate::k8s::manifest::{Manifest, Phase};
use crate::util::error::{Hint, Problems, describe, hint_of, problem};
use crate::util::wait::{Deadline, within};

const AT_ONCE: usize = 16;
const CALL: Duration = Duration::from_secs(60);
/// How long "not found" or "forbidden" may mean "not yet": a new API server is still creating its
/// namespaces and accounts, and a new CRD takes a moment to be served.
const SETTLING: Duration = Duration::from_secs(10);
/// An API server that has just started may not know the service range yet, and one that was cut off
/// while it made a Service frees that address only after a minute.
const ALLOCATOR: Duration = Duration::from_secs(150);

pub struct Applier {
    client: Client,
    deadline: Deadline,
    /// Stop at the first rejection.
    strict: bool,
    /// By API version, with when they were fetched.
    resources: Mutex<HashMap<String, (Instant, Vec<APIResource>)>>,
}

impl Applier {
    pub fn new(client: Client, deadline: Deadline, strict: bool) -> Self {
        Self { client, deadline, strict, resources: Mutex::default() }
    }

    /// Applies as the field manager `manager`. Returns one error for each object that was rejected.
    pub async fn apply<'a>(
        &self,
        manifests: impl IntoIterator<Item = &'a Manifest>,
        manager: &str,
    ) -> Result<Problems> {
        let (mut phases, mut rejected) = (BTreeMap::<_, Vec<_>>::new(), Problems::default());
        let manifests: Vec<_> = manifests.into_iter().collect();
        let custom: Vec<_> = manifests.iter().filter_map(|it| it.defined_group()).collect();
        for manifest in manifests {
            let phase = if custom.contains(&manifest.group()) {
                Phase::Custom
            } else {
                Phase::of(manifest)
            };
            phases.entry(phase).or_default().push(manifest);
        }
        for manifests in phases.into_values() {
            let began = Instant::now();
            let mut results = stream::iter(manifests)
                .map(|it| self.persist(it, manager, began))
                .buffer_unordered(AT_ONCE);
            while let Some(result) = results.next().await {
                match result {
                    Err(error) if self.strict => return Err(error),
                    result => drop(rejected.check(result)),
                }
            }
        }
        Ok(rejected)
    }

    async fn persist(&self, manifest: &Manifest, manager: &str, began: Instant) -> Result<()> {
        let mut pause = Duration::from_millis(50);
        loop {
            let Err(error) = within(CALL, self.apply_once(manifest, manager)).await else {
                return Ok(());
            };
            let is_transient = match status_of(&error) {
                Some(403 | 404) => began.elapsed() < SETTLING,
                // Server-side apply reports a field that is not in the schema as its own failure.
                Some(500) => !describe(&error).contains("failed to create typed patch"),
                Some(422) if describe(&error).contains("failed to allocate") => {
                    began.elapsed() < ALLOCATOR
                }
                Some(code) => matches!(code, 408 | 409 | 429 | 501..),
                None => hint_of(&error).is_none() || began.elapsed() < SETTLING,
            };
            if !is_transient || self.deadline.has_passed() {
                return Err(error)
                    .with_context(|| format!("{manifest} was not applied"))
                    .hint(format_args!("correct {}, and run the command again", manifest.file));
            }
            tokio::time::sleep(pause).await;
            pause = (pause * 2).min(Duration::from_secs(1));
        }
    }

    async fn apply_once(&self, manifest: &Manifest, manager: &str) -> Result<()> {
        let options = PatchParams::apply(manager).force().validation_strict();
        let patch = self.request(manifest).await?.patch(
            manifest.name(),
            &options,
            &Patch::Apply(&manifest.object),
        );
        self.client
            .request_text(patch.hint(format_args!("correct the name in {}", manifest.file))?)
            .await?;
        Ok(())
    }

    /// The object as it is in the cluster.
    pub async fn get(&self, manifest: &Manifest) -> Result<Option<Value>> {
        let request = self.request(manifest).await?.get(manifest.name(), &Default::default())?;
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

    /// Waits until the API serves their kinds, which an operator may define only once it runs.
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
        Ok(kube::core::Request::new(format!(
            "/{root}/{}{scope}/{}",
            manifest.api_version(),
            resource.name
        )))
    }

    async fn discover(&self, manifest: &Manifest) -> Result<APIResource> {
        let (version, kind) = (manifest.api_version(), manifest.kind());
        let find = |all: &[APIResource]| {
            all.iter().find(|it| it.kind == kind && !it.name.contains('/')).cloned()
        };
        let mut known = self.resources.lock().await;
        // Many objects may be waiting for one CRD. One of them asks for all.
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
        known.get(version).and_then(|(_, all)| find(all)).ok_or_else(
            || problem!("the API has no kind {kind} in {version}"; "correct {}, or add the CRD that it needs", manifest.file),
        )
    }
}
