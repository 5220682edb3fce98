//! A lock on the whole cluster: a Lease that its holder renews. No two clocks are compared.

use std::cell::Cell;
use std::future::poll_fn;
use std::pin::pin;
use std::task::Poll;
use std::time::{Duration, SystemTime};

use anyhow::{Context, Result, anyhow, bail};
use k8s_openapi::api::coordination::v1::{Lease, LeaseSpec};
use k8s_openapi::apimachinery::pkg::apis::meta::v1::MicroTime;
use k8s_openapi::jiff::Timestamp;
use kube::api::{DeleteParams, ObjectMeta, PostParams, Preconditions};
use kube::{Api, Client};
use tokio::sync::oneshot;
use tokio::time::{Instant, sleep};

use crate::config::{Endpoint, KUBE_SYSTEM};
use crate::host;
use crate::k8s::{self, gone};
use crate::util::error::{Hint, problem};
use crate::util::files::Tree;
use crate::util::random;
use crate::util::span::Span;
use crate::util::wait::{Deadline, Failed, failed, within};

/// The variable in which a holder gives its name to a command that it runs on a host.
pub const LENT_BY: &str = "BOOTKUBE_LOCK_HOLDER";

const RENEWAL_INTERVAL: Duration = Duration::from_secs(1);
/// After this many polls with no renewal, the holder counts as dead.
const POLLS_TO_TAKE_OVER: u32 = 10;
/// A holder that has not renewed for this long may have lost the lock.
pub const LAPSE: Duration = RENEWAL_INTERVAL.saturating_mul(POLLS_TO_TAKE_OVER);
const LEASE_CALL_TIMEOUT: Duration = Duration::from_secs(15);
/// A lock that cannot be released this soon is left to lapse.
const RELEASE_TIMEOUT: Duration = Duration::from_secs(3);

/// A Lease as it was last read.
#[derive(Clone, Debug, PartialEq)]
pub struct LeaseState {
    pub holder: String,
    pub version: String,
}

/// Where a lock is kept.
pub trait LeaseStore {
    async fn lease(&self) -> Result<Option<LeaseState>>;
    /// Fails if the Lease has changed since it was read as `before`.
    async fn set_lease(&self, holder: &str, before: Option<&LeaseState>) -> Result<()>;
    async fn delete_lease(&self, before: &LeaseState) -> Result<()>;
}

#[derive(Clone, Copy, PartialEq)]
pub enum IfHeld {
    Refuse,
    Wait,
}

/// Another command holds the lock.
#[derive(Debug, thiserror::Error)]
#[error("{0} is running")]
pub struct Held(String);

/// Runs `work` under the lock, and passes it the holder's name.
///
/// Whenever the lock may have lapsed, as after a laptop's sleep or while the API is down, the work
/// pauses until the Lease shows who holds it. `timeout` bounds that pause, and any wait for the lock.
pub async fn hold<T>(
    store: &impl LeaseStore,
    command: &str,
    if_held: IfHeld,
    timeout: Span,
    work: impl AsyncFnOnce(&str) -> Result<T>,
) -> Result<T> {
    let holder = &format!("bootkube {command} on {} ({})", host::hostname(), random::hex::<3>()?);
    let renewed = &Cell::new(match if_held {
        IfHeld::Refuse => take(store, holder).await?,
        IfHeld::Wait => {
            let unless_held =
                |error: anyhow::Error| if error.is::<Held>() { error } else { failed(error) };
            let try_to_take = async || take(store, holder).await.map_err(unless_held);
            Deadline::after(timeout).patiently("the lock", try_to_take).await?
        }
    });
    let mut work = pin!(work(holder));
    let while_certain = poll_fn(|context| match renewed.get().has_lapsed() {
        true => Poll::Pending,
        false => work.as_mut().poll(context),
    });
    let outcome = tokio::select! {
        biased;
        lost = keep(store, holder, renewed, timeout) => return Err(lost),
        outcome = while_certain => outcome,
    };
    // If this fails, the next holder waits a moment longer.
    let _ = within(LEASE_CALL_TIMEOUT, release(store, holder)).await;
    outcome
}

/// Waits for the lock on changes, and holds it while `work` runs.
///
/// A separate thread renews the lock, as work on a host, such as a package manager, may block for minutes.
pub async fn queue<T>(
    server: &Endpoint,
    tls: &Tree,
    command: &'static str,
    timeout: Span,
    work: impl Future<Output = Result<T>>,
) -> Result<T> {
    let (server, tls) = (server.clone(), tls.clone());
    let (taken, is_taken) = oneshot::channel();
    let (ended, has_ended) = oneshot::channel();
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
    std::thread::spawn(move || {
        let until_done = async |_: &str| {
            let (busy, is_done) = oneshot::channel::<()>();
            let _ = taken.send(busy);
            Ok(_ = is_done.await)
        };
        ended.send(runtime.block_on(async {
            let lock = Lock::on_changes(&k8s::as_admin(&server, &tls).await?);
            match std::env::var(LENT_BY) {
                Ok(holder) => borrow(&lock, &holder, until_done).await,
                Err(_) => hold(&lock, command, IfHeld::Wait, timeout, until_done).await,
            }
        }))
    });
    let Ok(busy) = is_taken.await else {
        return has_ended.await?.and(Err(anyhow!("the lock was not taken")));
    };
    let outcome = Box::pin(work).await;
    drop(busy);
    let _ = within(RELEASE_TIMEOUT, has_ended).await;
    outcome
}

/// Runs `work` as a step of `holder`. If that is killed, the lock is kept in its name until `work` ends.
async fn borrow<T>(
    store: &impl LeaseStore,
    holder: &str,
    work: impl AsyncFnOnce(&str) -> Result<T>,
) -> Result<T> {
    let mut last = within(LEASE_CALL_TIMEOUT, store.lease()).await?;
    if last.as_ref().is_none_or(|lease| lease.holder != holder) {
        return Err(problem!("{holder} has lost the lock"; "run that command again"));
    }
    let stand_in = async {
        loop {
            sleep(3 * RENEWAL_INTERVAL).await;
            let Ok(now) = within(LEASE_CALL_TIMEOUT, store.lease()).await else { continue };
            if now.as_ref().is_none_or(|lease| lease.holder == holder && now == last) {
                let _ = within(LEASE_CALL_TIMEOUT, store.set_lease(holder, now.as_ref())).await;
            }
            last = now;
        }
    };
    tokio::select! { outcome = work(holder) => outcome, never = stand_in => never }
}

/// Fails with [`Held`] if the Lease is being renewed. Otherwise returns any Lease that a dead holder left.
pub async fn check_is_free(store: &impl LeaseStore) -> Result<Option<LeaseState>> {
    let look = async || {
        let found = within(LEASE_CALL_TIMEOUT, store.lease()).await;
        found.context("the API does not answer").hint("see `bootkube status`")
    };
    let Some(first) = look().await? else { return Ok(None) };
    for _ in 0..POLLS_TO_TAKE_OVER {
        sleep(RENEWAL_INTERVAL).await;
        match look().await? {
            Some(now) if now == first => {}
            Some(now) => return Err(Held(now.holder)).hint("wait for it to end"),
            None => return Ok(None),
        }
    }
    Ok(Some(first))
}

async fn take(store: &impl LeaseStore, holder: &str) -> Result<Moment> {
    let left = check_is_free(store).await?;
    let asked = Moment::now();
    let Err(error) = within(LEASE_CALL_TIMEOUT, store.set_lease(holder, left.as_ref())).await
    else {
        return Ok(asked);
    };
    match within(LEASE_CALL_TIMEOUT, store.lease()).await {
        // Only the answer was lost.
        Ok(Some(now)) if now.holder == holder => Ok(asked),
        Ok(Some(now)) if Some(&now) != left.as_ref() => {
            Err(Held(now.holder)).hint("wait for it to end")
        }
        _ => Err(error).hint("give an administrator's kubeconfig"),
    }
}

/// Renews the Lease, and returns only when this holder must stop.
async fn keep(
    store: &impl LeaseStore,
    holder: &str,
    renewed: &Cell<Moment>,
    timeout: Span,
) -> anyhow::Error {
    let renew = async || {
        let asked = Moment::now();
        match store.lease().await? {
            Some(now) if now.holder == holder => store.set_lease(holder, Some(&now)).await?,
            Some(now) => bail!(Failed(format!("{} has taken the lock over", now.holder))),
            // Whoever took it over has ended since.
            None => bail!(Failed("another bootkube has taken the lock over".into())),
        }
        renewed.set(asked);
        Ok(())
    };
    loop {
        if !renewed.get().has_lapsed() {
            sleep(RENEWAL_INTERVAL).await;
        }
        if let Err(error) =
            Deadline::after(timeout).gently("the API, to renew the lock", renew).await
        {
            return problem!("{error}"; "see `bootkube status`, and run the command again");
        }
    }
}

async fn release(store: &impl LeaseStore, holder: &str) -> Result<()> {
    match store.lease().await? {
        Some(now) if now.holder == holder => store.delete_lease(&now).await,
        _ => Ok(()),
    }
}

/// A time by two clocks, as the monotonic one stands still while the machine sleeps.
#[derive(Clone, Copy)]
struct Moment(Instant, SystemTime);

impl Moment {
    fn now() -> Self {
        Self(Instant::now(), SystemTime::now())
    }

    fn has_lapsed(self) -> bool {
        self.0.elapsed().max(self.1.elapsed().unwrap_or_default()) >= LAPSE
    }
}

/// A lock in the cluster.
pub struct Lock {
    leases: Api<Lease>,
    name: &'static str,
}

impl Lock {
    pub fn on_changes(client: &Client) -> Self {
        Self { leases: Api::namespaced(client.clone(), KUBE_SYSTEM), name: "bootkube-change" }
    }

    pub fn on_backups(client: &Client) -> Self {
        Self { name: "bootkube-backup", ..Self::on_changes(client) }
    }

    /// The holder, if it has renewed the lock lately. `now` is by an API server's clock.
    pub async fn holder(&self, now: SystemTime) -> Result<Option<String>> {
        let Some(lease) = self.leases.get_opt(self.name).await? else { return Ok(None) };
        let writes = lease.metadata.managed_fields.into_iter().flatten();
        let is_renewed = writes
            .filter_map(|write| write.time)
            .any(|time| now <= SystemTime::from(time.0) + LAPSE);
        Ok(lease.spec.and_then(|spec| spec.holder_identity).filter(|_| is_renewed))
    }
}

impl LeaseStore for Lock {
    async fn lease(&self) -> Result<Option<LeaseState>> {
        Ok(self.leases.get_opt(self.name).await?.map(|lease| LeaseState {
            holder: lease.spec.and_then(|spec| spec.holder_identity).unwrap_or_default(),
            version: lease.metadata.resource_version.unwrap_or_default(),
        }))
    }

    async fn set_lease(&self, holder: &str, before: Option<&LeaseState>) -> Result<()> {
        let resource_version = before.map(|lease_state| lease_state.version.clone());
        let lease = Lease {
            metadata: ObjectMeta {
                name: Some(self.name.into()),
                resource_version,
                ..ObjectMeta::default()
            },
            spec: Some(LeaseSpec {
                holder_identity: Some(holder.into()),
                renew_time: Some(MicroTime(Timestamp::now())),
                ..LeaseSpec::default()
            }),
        };
        match before {
            Some(_) => self.leases.replace(self.name, &PostParams::default(), &lease).await?,
            None => self.leases.create(&PostParams::default(), &lease).await?,
        };
        Ok(())
    }

    async fn delete_lease(&self, before: &LeaseState) -> Result<()> {
        let unchanged = Preconditions { resource_version: Some(before.version.clone()), uid: None };
        gone(self.leases.delete(self.name, &DeleteParams::default().preconditions(unchanged)).await)
    }
}
