//! Some objects of the cluster, kept current by a watch.

use std::fmt::Debug;
use std::pin::pin;
use std::time::Duration;

use futures::StreamExt;
use kube::runtime::watcher::{self, Event, watcher};
use kube::{Api, Resource};
use serde::de::DeserializeOwned;
use tokio::sync::watch;

use crate::util::failures::Failures;

/// Shorter than the client waits for a silent connection.
const WATCH_SECONDS: u32 = 75;
/// An API that changes hands, or is only starting, fails for less long.
const PATIENCE: Duration = Duration::from_secs(30);
const FIRST_PAUSE: Duration = Duration::from_millis(200);

/// `None` until they have been listed. While the API is down, it holds what was last seen.
pub type Feed<K> = watch::Receiver<Option<Vec<K>>>;

pub struct Watch<K> {
    api: Api<K>,
    config: watcher::Config,
    trim: fn(&mut K),
    keep: fn(&K) -> bool,
    longest_pause: Duration,
}

impl<K> Watch<K>
where
    K: Resource + Clone + Debug + PartialEq + DeserializeOwned + Send + Sync + 'static,
{
    pub fn of(api: Api<K>) -> Self {
        let config = watcher::Config::default().timeout(WATCH_SECONDS);
        Self { api, config, trim: |_| {}, keep: |_| true, longest_pause: Duration::from_secs(1) }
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

    /// Drops what nobody reads, so that a change of it wakes nobody.
    pub fn trimmed(self, trim: fn(&mut K)) -> Self {
        Self { trim, ..self }
    }

    /// For what no selector can say.
    pub fn keeping(self, keep: fn(&K) -> bool) -> Self {
        Self { keep, ..self }
    }

    /// Between attempts to reach the API.
    pub fn pausing_at_most(self, longest_pause: Duration) -> Self {
        Self { longest_pause, ..self }
    }

    pub fn start(self) -> Feed<K> {
        let (sender, feed) = watch::channel(None);
        tokio::spawn(self.run(sender));
        feed
    }

    async fn run(self, sender: watch::Sender<Option<Vec<K>>>) {
        let duty = format!("watch {}", self.api.resource_url());
        let mut failures = Failures::new(&duty, PATIENCE);
        let mut events = pin!(watcher(self.api, self.config));
        let mut objects = Vec::new();
        let mut pause = FIRST_PAUSE;
        while let Some(event) = events.next().await {
            let event = match event {
                Ok(event) => event,
                Err(error) => {
                    failures.note(Err(error.into()));
                    tokio::time::sleep(pause).await;
                    pause = (2 * pause).min(self.longest_pause);
                    continue;
                }
            };
            let event = event.modify(|object| {
                object.meta_mut().managed_fields = None;
                (self.trim)(object);
            });
            let is_whole = take(&mut objects, event);
            objects.retain(self.keep);
            if is_whole {
                pause = FIRST_PAUSE;
                failures.note(Ok(()));
                if sender.borrow().as_ref() != Some(&objects) {
                    sender.send_replace(Some(objects.clone()));
                }
            }
        }
    }
}

/// Says whether `objects` is whole now.
fn take<K: Resource>(objects: &mut Vec<K>, event: Event<K>) -> bool {
    let is_whole = !matches!(event, Event::Init | Event::InitApply(_));
    match event {
        Event::Init => objects.clear(),
        Event::InitApply(object) | Event::Apply(object) => {
            match objects.iter_mut().find(|known| known.meta().name == object.meta().name) {
                Some(known) => *known = object,
                None => objects.push(object),
            }
        }
        Event::Delete(object) => objects.retain(|known| known.meta().name != object.meta().name),
        Event::InitDone => {}
    }
    is_whole
}

/// Of a feed of one name: `None` if that is not known yet, and `Some(None)` if there is no such object.
pub fn only<K: Clone>(feed: &Feed<K>) -> Option<Option<K>> {
    feed.borrow().as_ref().map(|objects| objects.first().cloned())
}

pub fn all<K: Clone>(feed: &Feed<K>) -> Option<Vec<K>> {
    feed.borrow().clone()
}
