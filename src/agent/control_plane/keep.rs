//! Keeps each component's spec on disk, once it has proved itself on this host.

use std::collections::BTreeMap;
use std::time::{Duration, SystemTime};

use anyhow::{Context, Result};
use k8s_openapi::api::apps::v1::DaemonSet;
use k8s_openapi::api::coordination::v1::LeaseSpec;
use k8s_openapi::api::core::v1::Pod;
use kube::Api;
use kube::api::ObjectMeta;

use super::Plane;
use super::lease::{self, Lease};
use crate::agent::control::Controller;
use crate::config::{Component, KUBE_SYSTEM};
use crate::fallback::{Spec, copy};
use crate::k8s::pod::{self, Flags};
use crate::k8s::{self, feed, pods};
use crate::pki::table::KUBELET;
use crate::util::error::{Problems, describe};

/// How long a component must have served with no copy beside it.
const PROOF: Duration = Duration::from_secs(5);

pub async fn run(plane: &Plane<'_>, leases: &[Lease]) {
    // For each component, when the container that was last dealt with started.
    let mut done = BTreeMap::new();
    let round = async || {
        let pods = feed::all(&plane.pods).unwrap_or_default();
        let mut problems = Problems::default();
        let mut is_waiting = false;
        for component in Component::ALL {
            let alone = plane.view.borrow().alone_for(component);
            let Some((alone, (pod, started))) = alone.zip(serving(&pods, component)) else {
                continue;
            };
            if done.get(&component) == Some(&started) {
                continue;
            }
            let lease = leases.iter().find(|lease| lease.component == component);
            let has_served = alone.min(started.elapsed().unwrap_or_default()) >= PROOF;
            if !has_served || !has_led(plane, lease, pod).await? {
                is_waiting = true;
            } else if problems
                .check(keep(plane, component, pod, started).await.context(component))
                .is_some()
            {
                done.insert(component, started);
            }
        }
        problems.finish().map(|()| is_waiting.then_some(Duration::from_secs(1)))
    };
    Controller::new("keep the healthy specs")
        .on(&plane.pods)
        .on(&plane.view.subscribe())
        .run(round)
        .await;
}

/// The component's pod if it is ready, and when its container started.
fn serving(pods: &[Pod], component: Component) -> Option<(&Pod, SystemTime)> {
    // With two, there is no telling which one answered.
    let its_own: Vec<_> = pods.iter().filter(|pod| pods::is_of(pod, component.name())).collect();
    let [pod] = its_own[..] else { return None };
    let main = &pod::main_container(pod.spec.as_ref()?, component.name())?.name;
    let running =
        pods::containers(pod).find(|it| it.name == *main)?.state.as_ref()?.running.as_ref()?;
    pod::is_ready(pod).then_some((pod, running.started_at.as_ref()?.0.into()))
}

/// A controller on standby has used few of its flags. Many a bad one kills it only once it leads.
async fn has_led(plane: &Plane<'_>, lease: Option<&Lease>, pod: &Pod) -> Result<bool> {
    let Some(lease) = lease else { return Ok(true) };
    let name = lease.component.name();
    let main = pod.spec.as_ref().and_then(|spec| pod::main_container(spec, name));
    if !main.is_some_and(|main| lease::is_used_with(|name| main.flag(name))) {
        return Ok(true);
    }
    let Some(holder) = lease.spec().and_then(|it| steady_holder(it, SystemTime::now())) else {
        return Ok(false);
    };
    // The leader on another host vouches for the spec once every host runs the same one.
    let daemon_sets = Api::<DaemonSet>::namespaced(plane.agent.client.clone(), KUBE_SYSTEM);
    Ok(lease::is_here(plane, &holder) || k8s::is_rolled_out(&daemon_sets.get(name).await?))
}

/// Whoever has held the lease for a while, and still does.
fn steady_holder(lease: LeaseSpec, now: SystemTime) -> Option<String> {
    let renewed = SystemTime::from(lease.renew_time?.0);
    let held = renewed.duration_since(lease.acquire_time?.0.into()).ok()?;
    lease
        .holder_identity
        .filter(|holder| !holder.is_empty() && held >= PROOF && now < renewed + PROOF)
}

async fn keep(
    plane: &Plane<'_>,
    component: Component,
    pod: &Pod,
    started: SystemTime,
) -> Result<()> {
    let store = &plane.agent.store;
    let mut spec = Spec::new(pod.spec.clone().unwrap_or_default());
    spec.revision = pods::revision(pod).cloned();
    // A node may read just what its own pods use, so the agent needs no right to Secrets.
    let used = spec.fetch_references(&k8s::local(KUBELET).await?).await?;
    let obstacle =
        obstacle(component, &spec, Spec::load(store, component)?.as_ref(), &used, started);
    let warning =
        obstacle.as_ref().map(|it| format!("its copy of {component} is of an older spec: {it}"));
    plane.agent.warn(component.name(), warning);
    if obstacle.is_none() && spec.keep(store, component)? {
        tracing::info!("kept revision {} of {component}", spec.revision.unwrap_or_default());
    }
    Ok(())
}

/// Why a spec that serves cannot be kept. `used` are its Secrets and ConfigMaps.
fn obstacle(
    component: Component,
    spec: &Spec,
    kept: Option<&Spec>,
    used: &[ObjectMeta],
    started: SystemTime,
) -> Option<String> {
    let is_known =
        kept.is_some_and(|it| it.secrets == spec.secrets && it.config_maps == spec.config_maps);
    // The container has not started with what such an object holds now, which may well be wrong.
    if let Some(edited) = used.iter().find(|it| !is_known && has_new_data(it, started)) {
        let name = edited.name.as_deref().unwrap_or_default();
        return Some(format!("{name} has changed since the pod started, so restart the DaemonSet"));
    }
    copy::derive(component, spec, None).err().as_ref().map(describe)
}

fn has_new_data(object: &ObjectMeta, since: SystemTime) -> bool {
    object.managed_fields.iter().flatten().any(|write| {
        let has = |key| write.fields_v1.as_ref().is_some_and(|fields| fields.0.get(key).is_some());
        ["f:data", "f:binaryData", "f:stringData"].into_iter().any(has)
            && write.time.as_ref().is_some_and(|time| SystemTime::from(time.0) > since)
    })
}

#[cfg(test)]
mod tests {
    use serde_json::{from_value, json};

    use super::*;

    fn at(second: u8) -> String {
        format!("2026-01-01T00:00:{second:02}.000000Z")
    }

    fn time(second: u8) -> SystemTime {
        humantime::parse_rfc3339(&at(second)).unwrap()
    }

    #[test]
    fn only_a_holder_that_has_led_for_a_while_and_still_leads_vouches() {
        let holder = |name: &str, acquired, renewed, now| {
            let lease = json!({"holderIdentity": name, "acquireTime": at(acquired), "renewTime": at(renewed)});
            steady_holder(from_value(lease).unwrap(), time(now))
        };
        assert_eq!(holder("a", 0, 10, 11).unwrap(), "a");
        assert_eq!(
            [holder("a", 8, 10, 11), holder("a", 0, 10, 20), holder("", 0, 10, 11)],
            [None, None, None]
        );
    }

    #[test]
    fn a_spec_is_held_back_by_data_that_its_container_has_not_started_with() {
        let mut spec = Spec::default();
        spec.config_maps.insert("policy".into(), Default::default());
        let obstacle = |field: &str, edited, kept| {
            let write = json!({"time": at(edited), "fieldsV1": {field: {}}});
            let used = from_value(json!({"name": "policy", "managedFields": [write]})).unwrap();
            obstacle(Component::Scheduler, &spec, kept, &[used], time(10))
        };
        assert!(obstacle("f:data", 20, None).unwrap().starts_with("policy has changed"));
        assert_eq!(obstacle("f:data", 5, None), None);
        assert_eq!(obstacle("f:metadata", 20, None), None, "a label is no data");
        assert_eq!(obstacle("f:data", 20, Some(&spec)), None, "that data has been started with");
    }
}
