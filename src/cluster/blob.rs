//! Data that is too large for one object, stored as numbered chunks. Only an administrator can write it.

use std::io::Write;

use anyhow::{Result, ensure};
use k8s_openapi::ByteString;
use kube::api::{DeleteParams, Patch, PatchParams};
use kube::{Api, Client, CustomResource};
use serde::{Deserialize, Serialize};

use crate::k8s::{MANAGER, gone};
use crate::util::hashing::Hashing;
use crate::util::text::sha256;

/// Even in base64, a chunk stays well within etcd's limit of 1.5 MiB.
const CHUNK: usize = 768 << 10;

#[derive(Clone, Debug, CustomResource, Serialize, Deserialize)]
#[kube(group = "bootkube.io", version = "v1", kind = "Chunk", schema = "disabled")]
pub struct ChunkSpec {
    data: ByteString,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Blob {
    sha256: String,
    chunks: usize,
}

impl Blob {
    pub fn of(bytes: &[u8]) -> Self {
        Self { sha256: sha256(bytes), chunks: bytes.len().div_ceil(CHUNK) }
    }

    /// Safe to repeat after any failure.
    pub async fn put(admin: &Client, bytes: &[u8]) -> Result<Self> {
        let blob = Self::of(bytes);
        for (name, data) in blob.names().zip(bytes.chunks(CHUNK)) {
            let chunk = Chunk::new(&name, ChunkSpec { data: ByteString(data.into()) });
            let apply = PatchParams::apply(MANAGER).force();
            Api::<Chunk>::all(admin.clone()).patch(&name, &apply, &Patch::Apply(chunk)).await?;
        }
        Ok(blob)
    }

    /// After an error, discard what was written to `out`: the checksum is verified last.
    pub async fn get(&self, client: &Client, out: &mut impl Write) -> Result<()> {
        let mut out = Hashing::new(out);
        for name in self.names() {
            let data = Api::<Chunk>::all(client.clone()).get(&name).await?.spec.data.0;
            out.write_all(&data)?;
        }
        ensure!(out.sha256() == self.sha256, "its chunks do not match its checksum");
        Ok(())
    }

    pub async fn delete(&self, admin: &Client) -> Result<()> {
        for name in self.names() {
            gone(Api::<Chunk>::all(admin.clone()).delete(&name, &DeleteParams::default()).await)?;
        }
        Ok(())
    }

    fn names(&self) -> impl Iterator<Item = String> {
        (0..self.chunks).map(|number| format!("{}-{number}", self.sha256))
    }
}
