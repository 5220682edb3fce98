//! etcd's membership, space and snapshots, through its JSON gateway.
//!
//! The `etcd-client` crate would need `protoc` to build.

use std::net::{IpAddr, SocketAddr};
use std::time::Duration;

use anyhow::{Context, Result, anyhow, bail, ensure};
use base64::prelude::{BASE64_STANDARD, Engine};
use http::Request;
use http_body_util::BodyExt;
use hyper::body::Incoming;
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use super::quota::Space;
use super::snapshot;
use crate::config::{ETCD_CLIENT_PORT, ETCD_PEER_PORT, Endpoint};
use crate::pki::ETCD_TRUST;
use crate::pki::https::Https;
use crate::pki::table::ETCD_CLIENT;
use crate::util::files::Tree;
use crate::util::text::join;
use crate::util::wait::within;

const ETCD_CALL_TIMEOUT: Duration = Duration::from_secs(8);
const PROBE_TIMEOUT: Duration = Duration::from_secs(2);
const NO_SPACE: &str = "NOSPACE";

pub struct Etcd {
    https: Https,
    hosts: Vec<IpAddr>,
}

#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default)]
pub struct Member {
    #[serde(rename = "ID")]
    pub id: String,
    /// Empty until the member has started.
    pub name: String,
    #[serde(rename = "peerURLs")]
    pub peer_urls: Vec<String>,
    #[serde(rename = "isLearner")]
    pub is_learner: bool,
}

#[derive(Deserialize)]
struct Members {
    members: Vec<Member>,
}

/// The status of the member that answers.
#[derive(Serialize, Deserialize)]
pub struct MemberStatus {
    pub cluster: String,
    pub member: String,
    pub leads: bool,
    /// The leader's id. Empty if this member knows of none.
    #[serde(skip)]
    pub leader: String,
    pub version: String,
    pub revision: u64,
    pub bytes: u64,
    /// How many of `bytes` would remain after a defragmentation.
    #[serde(default)]
    pub used: u64,
    pub has_errors: bool,
}

impl MemberStatus {
    fn parse(status: &Value) -> Result<Self> {
        let field = |path| {
            let text = status.pointer(path).and_then(Value::as_str);
            text.with_context(|| format!("etcd's status lacks {path}"))
        };
        Ok(Self {
            cluster: field("/header/cluster_id")?.into(),
            member: field("/header/member_id")?.into(),
            leads: status["leader"] == status["header"]["member_id"],
            leader: status["leader"].as_str().unwrap_or_default().into(),
            version: field("/version")?.into(),
            revision: field("/header/revision")?.parse()?,
            bytes: field("/dbSize")?.parse()?,
            used: field("/dbSizeInUse")?.parse()?,
            has_errors: status["errors"].is_array(),
        })
    }

    pub fn space(&self, quota: u64) -> Space {
        Space { size: self.bytes, used: self.used, quota }
    }
}

impl Member {
    pub fn address(&self) -> Option<IpAddr> {
        Endpoint::parse("", self.peer_urls.first()?).ok()?.host.ip()
    }

    /// The member's name, or else its address.
    pub fn label(&self) -> String {
        if self.name.is_empty() {
            self.address().map(|ip| ip.to_string()).unwrap_or_default()
        } else {
            self.name.clone()
        }
    }
}

pub fn peer_url(address: IpAddr) -> String {
    format!("https://{}", SocketAddr::new(address, ETCD_PEER_PORT))
}

impl Etcd {
    /// Each call goes to the first of `hosts` that is healthy.
    pub fn new(tls: &Tree, hosts: Vec<IpAddr>) -> Result<Self> {
        Ok(Self { https: Https::new(tls, ETCD_TRUST, Some(ETCD_CLIENT))?, hosts })
    }

    /// Whether the member there is part of a quorum, and has caught up with it.
    pub async fn is_healthy(&self, host: IpAddr) -> bool {
        self.read_at(host).await.is_ok()
    }

    /// Like [`Self::is_healthy`], but returns the cause of a failure.
    pub async fn read_at(&self, host: IpAddr) -> Result<()> {
        let read = json!({"key": BASE64_STANDARD.encode("/"), "count_only": true});
        within(PROBE_TIMEOUT, self.send(host, "kv/range", &read)).await.map(drop)
    }

    pub async fn members(&self) -> Result<Vec<Member>> {
        Ok(self.call::<Members>("cluster/member/list", json!({})).await?.members)
    }

    /// Returns all members, the new one among them.
    pub async fn add_learner(&self, address: IpAddr) -> Result<Vec<Member>> {
        let learner = json!({"peerURLs": [peer_url(address)], "isLearner": true});
        Ok(self.call::<Members>("cluster/member/add", learner).await?.members)
    }

    pub async fn promote(&self, member: &Member) -> Result<()> {
        self.call::<Value>("cluster/member/promote", json!({"ID": member.id})).await.map(drop)
    }

    pub async fn set_peer_url(&self, member: &Member, url: &str) -> Result<()> {
        self.call::<Value>("cluster/member/update", json!({"ID": member.id, "peerURLs": [url]}))
            .await
            .map(drop)
    }

    pub async fn remove(&self, member: &Member) -> Result<()> {
        self.call::<Value>("cluster/member/remove", json!({"ID": member.id})).await.map(drop)
    }

    /// Fails unless the member at `from` leads.
    pub async fn move_lead(&self, from: IpAddr, to: &Member) -> Result<()> {
        let (method, request) = ("maintenance/transfer-leadership", json!({"targetID": to.id}));
        within(PROBE_TIMEOUT, self.send(from, method, &request)).await.map(drop)
    }

    /// The ids of the members that have raised the space alarm, which stops every write.
    pub async fn full_members(&self) -> Result<Vec<String>> {
        let answer: Value = self.call("maintenance/alarm", json!({"action": "GET"})).await?;
        let alarms = answer["alarms"].as_array().into_iter().flatten();
        let full = alarms.filter(|alarm| alarm["alarm"] == NO_SPACE);
        Ok(full.filter_map(|alarm| alarm["memberID"].as_str().map(String::from)).collect())
    }

    pub async fn clear_alarm(&self, member: &str) -> Result<()> {
        let request = json!({"action": "DEACTIVATE", "memberID": member, "alarm": NO_SPACE});
        self.call::<Value>("maintenance/alarm", request).await.map(drop)
    }

    pub async fn status(&self) -> Result<MemberStatus> {
        MemberStatus::parse(&self.call("maintenance/status", json!({})).await?)
    }

    /// Works even if the member has no quorum.
    pub async fn status_at(&self, host: IpAddr) -> Result<MemberStatus> {
        let ask = async {
            anyhow::Ok(self.send(host, "maintenance/status", &json!({})).await?.collect().await?)
        };
        MemberStatus::parse(&serde_json::from_slice(&within(PROBE_TIMEOUT, ask).await?.to_bytes())?)
    }

    /// Forgets all but the newest value of each key, up to that revision.
    pub async fn compact(&self, revision: u64) -> Result<()> {
        let request = json!({"revision": revision, "physical": true});
        self.call::<Value>("kv/compaction", request).await.map(drop)
    }

    /// Frees the member's unused pages. The member answers nothing meanwhile.
    pub async fn defragment(&self, member: IpAddr) -> Result<()> {
        self.send(member, "maintenance/defragment", &json!({})).await.map(drop)
    }

    /// Adds that many entries to the Raft log, and changes no data.
    pub async fn pad_log(&self, entries: usize) -> Result<()> {
        let to = (self.healthy_host().await?, ETCD_CLIENT_PORT).into();
        let nothing = json!({"key": BASE64_STANDARD.encode("/bootkube/no-such-key")}).to_string();
        let mut connection = within(ETCD_CALL_TIMEOUT, self.https.connect(to, "localhost")).await?;
        for _ in 0..entries {
            let request = Request::post("/v3/kv/deleterange").body(nothing.clone())?;
            let answer = within(ETCD_CALL_TIMEOUT, connection.send(request)).await?;
            ensure!(answer.status().is_success(), "etcd refuses a write: {}", answer.status());
            within(ETCD_CALL_TIMEOUT, answer.collect()).await?;
        }
        Ok(())
    }

    /// The size and the bytes of a snapshot that holds every write acknowledged so far.
    pub async fn snapshot(&self) -> Result<(u64, snapshot::Stream)> {
        let host = self.healthy_host().await?;
        let ask = async { self.send(host, "maintenance/snapshot", &json!({})).await };
        snapshot::open(within(ETCD_CALL_TIMEOUT, ask).await?).await
    }

    async fn healthy_host(&self) -> Result<IpAddr> {
        for &host in &self.hosts {
            if self.is_healthy(host).await {
                return Ok(host);
            }
        }
        bail!("no etcd member with a quorum answers at {}", join(&self.hosts, ", "))
    }

    async fn call<T: DeserializeOwned>(&self, method: &str, request: Value) -> Result<T> {
        let host = self.healthy_host().await?;
        let ask = async { anyhow::Ok(self.send(host, method, &request).await?.collect().await?) };
        Ok(serde_json::from_slice(&within(ETCD_CALL_TIMEOUT, ask).await?.to_bytes())?)
    }

    async fn send(&self, host: IpAddr, method: &str, request: &Value) -> Result<Incoming> {
        post(&self.https, (host, ETCD_CLIENT_PORT).into(), "localhost", method, request).await
    }
}

pub(super) async fn post(
    https: &Https,
    to: SocketAddr,
    name: &str,
    method: &str,
    request: &Value,
) -> Result<Incoming> {
    let request = Request::post(format!("/v3/{method}")).body(request.to_string())?;
    let (head, body) = https.send(to, name, request).await?.into_parts();
    if head.status.is_success() {
        return Ok(body);
    }
    let failure: Value =
        serde_json::from_slice(&body.collect().await?.to_bytes()).unwrap_or_default();
    Err(anyhow!("{}", failure["message"].as_str().unwrap_or(head.status.as_str())))
}
