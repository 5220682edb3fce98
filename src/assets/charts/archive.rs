//! The files of a packed chart.

use std::io::Read;
use std::path::Path;

use anyhow::{Context, Result};
use base64::prelude::{BASE64_STANDARD, Engine};
use flate2::Compression;
use flate2::read::GzDecoder;
use flate2::write::GzEncoder;
use serde_json::{Value, json};

use crate::k8s::manifest::Manifest;
use crate::util::files::{self, Tree};
use crate::util::text::sha256;
use crate::util::yaml;

/// Helm's own limit on an unpacked chart.
const MAX_BYTES: u64 = 100 << 20;
const VALUES: &str = "values.yaml";
const SCHEMA: &str = "values.schema.json";

pub struct Archive(Tree);

impl Archive {
    pub fn read(path: &Path) -> Result<Self> {
        let packed = files::read(path)?;
        let mut tree = Tree::new();
        for entry in tar::Archive::new(GzDecoder::new(&packed[..]).take(MAX_BYTES)).entries()? {
            let mut entry = entry?;
            let mut bytes = Vec::new();
            let path = entry.path()?.to_string_lossy().into_owned();
            if let Some((_chart, name)) = path.split_once('/')
                && entry.header().entry_type().is_file()
            {
                entry.read_to_end(&mut bytes)?;
                tree.insert(name.to_owned(), bytes);
            }
        }
        Ok(Self(tree))
    }

    /// Hashes the content alone: an archive's bytes change with the time of packing.
    pub fn digest(&self) -> String {
        sha256(self.0.iter().map(|(name, bytes)| sha256(name) + &sha256(bytes)).collect::<String>())
    }

    /// Packs reproducibly: the same content gives the same bytes.
    pub fn pack(&self) -> Result<Vec<u8>> {
        let mut archive = tar::Builder::new(GzEncoder::new(Vec::new(), Compression::default()));
        for (name, bytes) in &self.0 {
            let mut header = tar::Header::new_gnu();
            header.set_size(bytes.len() as u64);
            header.set_mode(files::PUBLIC);
            archive.append_data(&mut header, format!("chart/{name}"), &bytes[..])?;
        }
        Ok(archive.into_inner()?.finish()?)
    }

    /// The objects in `crds/`, less those of subcharts.
    pub fn crds(&self) -> Result<Vec<Manifest>> {
        let mut crds = Vec::new();
        for (name, bytes) in &self.0 {
            if name.starts_with("crds/") && Manifest::is_manifest(name) {
                crds.extend(Manifest::parse_generated(name, bytes)?);
            }
        }
        Ok(crds)
    }

    /// The chart as a release's record holds it. Helm leaves subcharts out too.
    pub fn record(&self, metadata: Value) -> Result<Value> {
        let values = self.0.get(VALUES).map(|bytes| yaml::generated_documents(bytes));
        let values = values.transpose().context(VALUES)?.into_iter().flatten().next();
        let mut templates = Vec::new();
        let mut files = Vec::new();
        for (name, bytes) in &self.0 {
            let list = match name.split('/').next() {
                Some("Chart.yaml" | "Chart.lock" | VALUES | SCHEMA | "charts") => continue,
                Some("templates") => &mut templates,
                _ => &mut files,
            };
            list.push(json!({"name": name, "data": BASE64_STANDARD.encode(bytes)}));
        }
        Ok(json!({
            "metadata": metadata,
            "values": values.unwrap_or_else(|| json!({})),
            "schema": self.0.get(SCHEMA).map(|bytes| BASE64_STANDARD.encode(bytes)),
            "templates": templates,
            "files": files,
        }))
    }
}
