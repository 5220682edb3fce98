//! Many workers in one process, for `hack/bench scale`.
//!
//! Their requests for certificates, watches, heartbeats and probes are an agent's own. Their kubelets
//! only register and renew a Lease, and a turn is done as soon as it is given.

use std::collections::BTreeSet;
use std::net::{IpAddr, Ipv4Addr, SocketAddr};
use std::path::PathBuf;
use std::time::{Duration, SystemTime};

use anyhow::{Context, Result};
use base64::prelude::{BASE64_STANDARD, Engine};
use futures::future::try_join_all;
use k8s_openapi::api::coordination::v1::Lease;
use k8s_openapi::api::core::v1::Node;
use k8s_openapi::apimachinery::pkg::apis::meta::v1::MicroTime;
use k8s_openapi::jiff::Timestamp;
use kube::api::{Patch, PatchParams, PostParams};
use kube::{Api, Client, Config};
use serde_json::{from_value, json};
use tokio::sync::{Semaphore, watch};
use tokio::time::sleep;

use super::control::{self, Controller};
use super::{Agent, heartbeat, upstreams, vacate};
use crate::cluster::published::Revision;
use crate::cluster::turn::{HostSettings, OrderState, Progress};
use crate::config::pools::WORKER_POOL;
use crate::config::{KeyAlgorithm, Name};
use crate::fallback::Prober;
use crate::host::agent::Build;
use crate::host::{self, LocalHost};
use crate::k8s::{self, cache, csr};
use crate::pki::{Key, User};

const JOINING_AT_ONCE: usize = 25;
const LEASE_RENEWAL: Duration = Duration::from_secs(10);
/// Nothing is ever sent to these addresses.
const FIRST_ADDRESS: Ipv4Addr = Ipv4Addr::new(198, 19, 0, 1);

pub async fn run(join_kubeconfig: PathBuf, count: u32) -> Result<()> {
    let token = &k8s::direct(k8s::configure(k8s::read(&join_kubeconfig)?, None).await?);
    let gate = &Semaphore::new(JOINING_AT_ONCE);
    let build = &Build::this()?;
    let live = async |number: u32| {
        let address = Ipv4Addr::from_bits(FIRST_ADDRESS.to_bits() + number).into();
        let node = host::LocalNode::new(format!("fake{number}"), address);
        let place = gate.acquire().await?;
        let client = join(token, &node).await.with_context(|| node.name.clone())?;
        drop(place);
        let agent = &Agent::with(host(node), client, build.clone());
        let heartbeat = heartbeat::run(agent, watch::channel(None).1);
        let vacate = vacate::run(agent, &agent.client);
        tokio::join!(heartbeat, vacate, renew_lease(agent), take_turns(agent), check(agent));
        anyhow::Ok(())
    };
    try_join_all((0..count).map(|number| Box::pin(live(number)))).await.map(drop)
}

/// Returns a client with the kubelet's identity.
async fn join(token: &Config, node: &host::LocalNode) -> Result<Client> {
    let newcomer = k8s::client(token.clone())?;
    Revision::fetch(&newcomer).await?;
    csr::refusals(&newcomer, &node.name).await;
    let user = User {
        name: format!("system:node:{}", node.name),
        groups: vec!["system:nodes".into()],
        key: Key::generate(KeyAlgorithm::EcdsaP256)?,
    };
    let own = csr::obtain(&newcomer, csr::CLIENT, user.request(&BTreeSet::new())?, None).await?;
    let mut kubelet = token.clone();
    kubelet.auth_info = from_value(json!({
        "client-certificate-data": BASE64_STANDARD.encode(own.pem()),
        "client-key-data": BASE64_STANDARD.encode(&user.key.pem),
    }))?;
    let client = k8s::client(kubelet)?;

    let status = json!({
        "addresses": [{"type": "InternalIP", "address": node.address}],
        "conditions": [{"type": "Ready", "status": "True"}],
        "nodeInfo": {"kubeletVersion": client.apiserver_version().await?.git_version},
    });
    let object = from_value(json!({"metadata": {"name": node.name}, "status": status}))?;
    Api::<Node>::all(client.clone()).create(&PostParams::default(), &object).await?;
    let names = [Name::Ip(node.address)].into();
    csr::obtain(&client, csr::SERVING, user.request(&names)?, None).await?;
    Ok(client)
}

fn host(node: host::LocalNode) -> LocalHost {
    let (cluster, network, static_pod_dir, installed) = Default::default();
    LocalHost {
        control_plane: None,
        own_kubelet: true,
        first_boot: SystemTime::now(),
        finished: true,
        cluster,
        node,
        network,
        static_pod_dir,
        installed,
    }
}

async fn renew_lease(agent: &Agent) {
    let leases = Api::<Lease>::namespaced(agent.client.clone(), "kube-node-lease");
    let round = async || {
        let spec =
            json!({"holderIdentity": agent.name(), "renewTime": MicroTime(Timestamp::now())});
        let lease: Lease = from_value(json!({"metadata": {"name": agent.name()}, "spec": spec}))?;
        leases.patch(agent.name(), &PatchParams::apply("kubelet"), &Patch::Apply(lease)).await?;
        Ok(Some(LEASE_RENEWAL))
    };
    Controller::new("renew the Lease").run(round).await;
}

async fn take_turns(agent: &Agent) {
    let round = async || {
        let Some(current) = cache::only(&agent.published).flatten() else { return Ok(None) };
        let turn = cache::only(&agent.record).flatten().and_then(|host| host.spec.turn);
        let revision = &turn.as_ref().map_or(&current.spec, |turn| &turn.spec).revision;
        control::update(&agent.status, |status| {
            let done =
                turn.as_ref().map(|turn| Progress { id: turn.id.clone(), state: OrderState::Done });
            status.revision = revision.number;
            status.settings = Some(HostSettings {
                fingerprint: Some(revision.fingerprint(WORKER_POOL)),
                own_kubelet: true,
                turn: done.or(status.settings.take().and_then(|old| old.turn)),
                ..HostSettings::default()
            });
        });
        Ok(None)
    };
    Controller::new("take turns").on(&agent.published).on(&agent.record).run(round).await;
}

async fn check(agent: &Agent) {
    let prober = Prober::anonymous();
    loop {
        sleep(upstreams::BETWEEN_CHECKS).await;
        let Some(Revision { spec, .. }) = cache::only(&agent.published).flatten() else { continue };
        let at = |address: &IpAddr| Some(SocketAddr::new(*address, spec.revision.door()?));
        for server in spec.servers.iter().filter_map(at) {
            prober.api_server(server).await;
        }
    }
}
