//! A lock on the whole cluster: a Lease that its holder renews. No two clocks are compared.

use std::time::Duration;

use anyhow::{Context, Result, anyhow};
use k8s_openapi::api::coordination::v1::{Lease, LeaseSpec};
use k8s_openapi::apimachinery::pkg::apis::meta::v1::MicroTime;
use k8s_openapi::jiff::Timestamp;
use kube::api::{DeleteParams, ObjectMeta, PostParams};
use kube::{Api, Client, ResourceExt};
use tokio::time::sleep;

use crate::config::KUBE_SYSTEM;
use crate::host;
use crate::util::error::Hint;
use crate::util::random;
use crate::util::wait::{unless_interrupted, within};

const RENEWAL: Duration = Duration::from_secs(1);
/// After so many looks with no renewal, its holder counts as killed.
const LOOKS: usize = 10;
const CALL: Duration = Duration::from_secs(15);

pub struct Lock {
    leases: Api<Lease>,
    name: &'static str,
}

/// Another has the lock.
#[derive(Debug, thiserror::Error)]
#[error("{0} is running")]
pub struct Held(String);

/// Does a command's work as the only one that changes the cluster.
pub async fn hold<T>(
    client: &Client,
    command: &str,
    work: impl Future<Output = Result<T>>,
) -> Result<T> {
    Lock::on_changes(client).hold(command, unless_interrupted(Box::pin(work))).await
}

impl Lock {
    pub fn on_changes(client: &Client) -> Self {
        Self { leases: Api::namespaced(client.clone(), KUBE_SYSTEM), name: "bootkube-change" }
    }

    pub fn on_backups(client: &Client) -> Self {
        Self { name: "bootkube-backup", ..Self::on_changes(client) }
    }

    pub async fn hold<T>(&self, command: &str, work: impl Future<Output = Result<T>>) -> Result<T> {
        let id = random::hex::<3>()?;
        let holder = format!("bootkube {command} on {} ({id})", host::hostname());
        self.take(&holder).await?;
        let outcome = tokio::select! {
            outcome = work => outcome,
            taker = self.keep(&holder) => return Err(anyhow!("{taker} has taken the lock over")),
        };
        // If this fails, the next holder waits a moment longer.
        let _ = within(CALL, self.leases.delete(self.name, &DeleteParams::default())).await;
        outcome
    }

    /// Fails with [`Held`] while it is renewed. Otherwise it returns what a killed holder has left.
    pub async fn check_is_free(&self) -> Result<Option<Lease>> {
        let look = async || {
            let found = within(CALL, self.leases.get_opt(self.name)).await;
            found.context("the API does not answer").hint("see `bootkube status`")
        };
        let Some(first) = look().await? else { return Ok(None) };
        for _ in 0..LOOKS {
            sleep(RENEWAL).await;
            match look().await? {
                Some(now) if now == first => {}
                Some(now) => return held_by(holder_of(&now)),
                None => return Ok(None),
            }
        }
        Ok(Some(first))
    }

    async fn take(&self, holder: &str) -> Result<()> {
        match self.write(holder, self.check_is_free().await?).await {
            Err(kube::Error::Api(status)) if status.code == 409 => held_by("another bootkube"),
            written => written.hint("give an administrator's kubeconfig"),
        }
    }

    /// Returns only if another has it.
    async fn keep(&self, holder: &str) -> String {
        loop {
            sleep(RENEWAL).await;
            match within(CALL, self.leases.get_opt(self.name)).await {
                Ok(Some(lease)) if holder_of(&lease) != holder => return holder_of(&lease).into(),
                Ok(found) => drop(within(CALL, self.write(holder, found)).await),
                Err(_) => {}
            }
        }
    }

    async fn write(&self, holder: &str, before: Option<Lease>) -> kube::Result<()> {
        let resource_version = before.as_ref().and_then(ResourceExt::resource_version);
        let name = Some(self.name.into());
        let lease = Lease {
            metadata: ObjectMeta { name, resource_version, ..ObjectMeta::default() },
            spec: Some(LeaseSpec {
                holder_identity: Some(holder.into()),
                renew_time: Some(MicroTime(Timestamp::now())),
                ..LeaseSpec::default()
            }),
        };
        match before {
            Some(_) => self.leases.replace(self.name, &PostParams::default(), &lease).await,
            None => self.leases.create(&PostParams::default(), &lease).await,
        }
        .map(drop)
    }
}

fn held_by<T>(holder: &str) -> Result<T> {
    Err(Held(holder.into())).hint("wait for it to end")
}

fn holder_of(lease: &Lease) -> &str {
    lease.spec.as_ref().and_then(|spec| spec.holder_identity.as_deref()).unwrap_or_default()
}
