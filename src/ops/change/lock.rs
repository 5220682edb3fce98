//! The one lock on changing a cluster: a Lease that its holder renews. No two clocks are compared.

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
use crate::util::error::{Hint, refuse};
use crate::util::wait::{unless_interrupted, within};
use crate::util::{random, say};

const NAME: &str = "bootkube-change";
const RENEWAL: Duration = Duration::from_secs(1);
/// After so many looks with no renewal, its holder counts as killed.
const LOOKS: usize = 10;
const CALL: Duration = Duration::from_secs(15);

pub async fn hold<T>(
    client: &Client,
    command: &str,
    work: impl Future<Output = Result<T>>,
) -> Result<T> {
    let leases = Api::<Lease>::namespaced(client.clone(), KUBE_SYSTEM);
    let holder = format!(
        "bootkube {command} on {} ({})",
        host::hostname(),
        hex::encode(random::bytes::<3>()?)
    );
    take(&leases, &holder).await?;
    let outcome = tokio::select! {
        outcome = unless_interrupted(Box::pin(work)) => outcome,
        taker = keep(&leases, &holder) => return Err(anyhow!("{taker} has taken the lock over")),
    };
    // If this fails, the next command waits a moment longer.
    let _ = within(CALL, leases.delete(NAME, &DeleteParams::default())).await;
    outcome
}

async fn take(leases: &Api<Lease>, holder: &str) -> Result<()> {
    let look = async || {
        let found = within(CALL, leases.get_opt(NAME)).await;
        found.context("the API does not answer").hint("see `bootkube status`")
    };
    let mut found = look().await?;
    if let Some(first) = found.clone() {
        say::step(format_args!("checking whether {} still runs", holder_of(&first)));
        for _ in 0..LOOKS {
            sleep(RENEWAL).await;
            found = look().await?;
            match &found {
                Some(now) if *now == first => {}
                Some(now) => refuse!("{} is running", holder_of(now); "wait for it to end"),
                None => break,
            }
        }
    }
    match write(leases, holder, found).await {
        Err(kube::Error::Api(status)) if status.code == 409 => {
            refuse!("another bootkube is changing the cluster"; "wait for it to end")
        }
        written => written.hint("give an administrator's kubeconfig"),
    }
}

/// Returns only if another has it.
async fn keep(leases: &Api<Lease>, holder: &str) -> String {
    loop {
        sleep(RENEWAL).await;
        match within(CALL, leases.get_opt(NAME)).await {
            Ok(Some(lease)) if holder_of(&lease) != holder => return holder_of(&lease).into(),
            Ok(found) => drop(within(CALL, write(leases, holder, found)).await),
            Err(_) => {}
        }
    }
}

async fn write(leases: &Api<Lease>, holder: &str, before: Option<Lease>) -> kube::Result<()> {
    let resource_version = before.as_ref().and_then(ResourceExt::resource_version);
    let lease = Lease {
        metadata: ObjectMeta { name: Some(NAME.into()), resource_version, ..ObjectMeta::default() },
        spec: Some(LeaseSpec {
            holder_identity: Some(holder.into()),
            renew_time: Some(MicroTime(Timestamp::now())),
            ..LeaseSpec::default()
        }),
    };
    match before {
        Some(_) => leases.replace(NAME, &PostParams::default(), &lease).await.map(drop),
        None => leases.create(&PostParams::default(), &lease).await.map(drop),
    }
}

fn holder_of(lease: &Lease) -> &str {
    lease.spec.as_ref().and_then(|spec| spec.holder_identity.as_deref()).unwrap_or_default()
}
