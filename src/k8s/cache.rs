//! Some objects of the cluster, kept current by a watch.

use std::fmt::Debug;
use std::hash::Hash;
use std::pin::pin;
use std::time::Duration;

use futures::{StreamExt, TryStreamExt, future};
use kube::api::{DynamicObject, ObjectMeta};
use kube::runtime::reflector::store::Writer;
use kube::runtime::watcher::{self, Event, watcher};
use kube::runtime::{WatchStreamExt, reflector};
use kube::{Api, Resource};
use serde::de::DeserializeOwned;
use tokio::sync::watch;

use crate::util::failures::Failures;

/// Shorter than the client's read timeout, which would cut a quiet watch off.
const WATCH_SECONDS: u32 = 75;
/// Shorter failures are normal while the API starts or is handed over.
const LOG_FAILURE_AFTER: Duration = Duration::from_secs(30);
const FIRST_RETRY_DELAY: Duration = Duration::from_millis(200);

/// `None` until the objects have been listed. While the API is down, the last ones seen stay.
pub type Cache<K> = watch::Receiver<Option<Vec<K>>>;

pub struct Watch<K: Resource> {
    api: Api<K>,
    kind: K::DynamicType,
    config: watcher::Config,
    trim: fn(&mut K),
    keep: fn(&K) -> bool,
    longest_pause: Duration,
}

impl<K> Watch<K>
where
    K: Resource + Clone + Debug + PartialEq + DeserializeOwned + Send + Sync + 'static,
    K::DynamicType: Clone + Eq + Hash + Send + Sync,
{
    pub fn of(api: Api<K>) -> Self
    where
        K::DynamicType: Default,
    {
        Self::of_kind(api, K::DynamicType::default())
    }

    pub fn of_kind(api: Api<K>, kind: K::DynamicType) -> Self {
        let config = watcher::Config::default().timeout(WATCH_SECONDS);
        Self {
            api,
            kind,
            config,
            trim: |_| {},
            keep: |_| true,
            longest_pause: Duration::from_secs(1),
        }
    }

    pub fn named(self, name: &str) -> Self {
        self.fields(&format!("metadata.name={name}"))
    }

    pub fn fields(self, selector: &str) -> Self {
        Self { config: self.config.fields(selector), ..self }
    }

    pub fn labels(self, selector: &str) -> Self {
        Self { config: self.config.labels(selector), ..self }
    }

    /// Drops the fields that nobody reads, so that a change to them wakes no controller.
    pub fn trimmed(self, trim: fn(&mut K)) -> Self {
        Self { trim, ..self }
    }

    /// Filters on the client, for conditions that no selector can express.
    pub fn keeping(self, keep: fn(&K) -> bool) -> Self {
        Self { keep, ..self }
    }

    /// Caps the back-off between attempts to reach the API.
    pub fn pausing_at_most(self, longest_pause: Duration) -> Self {
        Self { longest_pause, ..self }
    }

    pub fn start(self) -> Cache<K> {
        let (sender, cache) = watch::channel(None);
        tokio::spawn(self.run(sender));
        cache
    }

    async fn run(self, sender: watch::Sender<Option<Vec<K>>>) {
        let duty = format!("watch {}", self.api.resource_url());
        let mut failures = Failures::new(&duty, LOG_FAILURE_AFTER);
        let Self { trim, keep, .. } = self;
        let events = watcher(self.api, self.config).modify(move |object| {
            object.meta_mut().managed_fields = None;
            trim(object);
        });
        // Filtered before the store, so that unwanted objects take no memory.
        let events = events.try_filter_map(move |event| {
            future::ok(match event {
                Event::InitApply(object) if !keep(&object) => None,
                Event::Apply(object) if !keep(&object) => Some(Event::Delete(object)),
                event => Some(event),
            })
        });
        let writer = Writer::new(self.kind);
        let store = writer.as_reader();
        let mut events = pin!(reflector(writer, events));
        let mut pause = FIRST_RETRY_DELAY;
        while let Some(event) = events.next().await {
            match event {
                Err(error) => {
                    failures.note(Err(error.into()));
                    tokio::time::sleep(pause).await;
                    pause = (2 * pause).min(self.longest_pause);
                }
                Ok(Event::Init | Event::InitApply(_)) => {}
                Ok(_) => {
                    pause = FIRST_RETRY_DELAY;
                    failures.note(Ok(()));
                    let mut objects: Vec<K> =
                        store.state().iter().map(|object| K::clone(object)).collect();
                    objects.sort_by(|one, other| one.meta().name.cmp(&other.meta().name));
                    if sender.borrow().as_ref() != Some(&objects) {
                        sender.send_replace(Some(objects));
                    }
                }
            }
        }
    }
}

/// An argument for [`Watch::trimmed`], when only the objects' names matter.
pub fn name_only(object: &mut DynamicObject) {
    object.data.take();
    object.metadata = ObjectMeta { name: object.metadata.name.take(), ..ObjectMeta::default() };
}

/// The object of a one-name cache: `None` if not listed yet, and `Some(None)` if there is no such object.
pub fn only<K: Clone>(cache: &Cache<K>) -> Option<Option<K>> {
    cache.borrow().as_ref().map(|objects| objects.first().cloned())
}

pub fn all<K: Clone>(cache: &Cache<K>) -> Option<Vec<K>> {
    cache.borrow().clone()
}
