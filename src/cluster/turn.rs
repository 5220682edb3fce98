//! What a command asks of one host's agent, and what the agent reports about its host's settings.

use std::collections::{BTreeMap, BTreeSet};

use anyhow::Result;
use k8s_openapi::ByteString;
use serde::{Deserialize, Serialize};

use super::published::RevisionSpec;
use super::{ClusterKey, key};
use crate::config::programs::{Supply, Versions};
use crate::host::prepare::KubeletRelease;
use crate::util::text::printable;

/// Bounds the contents of hand edits, which travel with every heartbeat.
const LARGEST_EDITS: usize = 32 << 10;

/// While its Host has a turn, a host runs this revision in place of the cluster's.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Turn {
    /// An agent tries each id once.
    pub id: String,
    pub spec: RevisionSpec,
    /// Overwrite hand edits.
    pub force: bool,
}

/// Has a host download and check its next programs, and take the images of an air-gap file.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Fetch {
    pub id: String,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub release: Option<KubeletRelease>,
    #[serde(default, skip_serializing_if = "Supply::is_empty")]
    pub supply: Supply,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct HostSettings {
    /// The fingerprint of the revision that the host runs. `None` while it is between two.
    pub fingerprint: Option<String>,
    /// False if the operator runs the kubelet.
    pub own_kubelet: bool,
    /// Whether the host was installed with a `--mirror` over plain HTTP.
    pub has_http_mirror: bool,
    /// The programs that bootkube has installed there, but for the kubelet.
    #[serde(skip_serializing_if = "BTreeMap::is_empty")]
    pub programs: Versions,
    /// The id of the last air-gap file whose images it took.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub site: Option<String>,
    pub edits: Option<Edits>,
    /// What keeps the host from following a revision, such as a full disk.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub fault: Option<String>,
    pub turn: Option<Progress>,
    pub fetch: Option<Progress>,
}

/// The parts that were edited by hand.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Edits {
    pub names: BTreeSet<String>,
    /// Equal on control-plane hosts that have the same edits.
    pub digest: Option<String>,
    /// The current content of the small parts. Sealed, as any node can read a Host.
    contents: Option<ByteString>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Progress {
    pub id: String,
    pub state: OrderState,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum OrderState {
    /// The text says what the agent is waiting for.
    Working(String),
    Done,
    Failed(String),
}

impl OrderState {
    pub fn printable(&self) -> Self {
        match self {
            Self::Working(on) => Self::Working(printable(on)),
            Self::Done => Self::Done,
            Self::Failed(cause) => Self::Failed(printable(cause)),
        }
    }
}

impl Edits {
    pub fn new(
        found: BTreeMap<String, Option<Vec<u8>>>,
        digest: Option<String>,
        reader: Option<&String>,
    ) -> Result<Self> {
        let mut room = LARGEST_EDITS;
        let mut contents = BTreeMap::new();
        for (name, content) in &found {
            let content = content.clone().unwrap_or_default();
            if let Some(left) = room.checked_sub(content.len()) {
                room = left;
                contents.insert(name, ByteString(content));
            }
        }
        let plain = serde_json::to_vec(&contents)?;
        let contents = reader.map(|to| key::seal(&plain, [to]).map(ByteString)).transpose()?;
        Ok(Self { names: found.into_keys().collect(), digest, contents })
    }

    /// Contents that cannot be opened count as empty, as a worker can put anything there.
    pub fn contents(&self, key: &ClusterKey) -> BTreeMap<String, ByteString> {
        let plain = self.contents.as_ref().and_then(|sealed| key.open(&sealed.0).ok());
        plain.and_then(|plain| serde_json::from_slice(&plain).ok()).unwrap_or_default()
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::cluster::key::tests::any_key;

    #[test]
    fn a_host_object_shows_what_was_edited_but_not_how() {
        let key = any_key();
        let found = [("files/large", vec![0; 1 << 20]), ("files/small", b"dawn".into())];
        let found = found.map(|(name, content)| (name.into(), Some(content))).into();
        let edits = Edits::new(found, None, Some(&key.recipient())).unwrap();
        assert_eq!(edits.names.len(), 2);
        assert_eq!(
            edits.contents(&key),
            [("files/small".into(), ByteString("dawn".into()))].into()
        );
        assert!(edits.contents(&any_key()).is_empty());
    }
}
