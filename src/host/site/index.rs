//! The index of an air-gap file.

use std::collections::{BTreeMap, BTreeSet};

use serde::{Deserialize, Serialize};
use serde_json::json;

use crate::util::files::Tree;
use crate::util::text::sha256;

pub const INDEX: &str = "site.json";

#[derive(Clone, Default, Serialize, Deserialize)]
pub struct SiteIndex {
    pub format: u32,
    pub architectures: BTreeSet<String>,
    /// The SHA-256 of each program, by its path.
    pub programs: BTreeMap<String, String>,
    /// By each one's whole name.
    pub images: BTreeMap<String, SiteImage>,
    /// It was sent to one host, without what that had already.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub is_partial: bool,
}

/// The manifest or the list of manifests that an image's name leads to, as its registry serves it.
#[derive(Clone, Serialize, Deserialize)]
pub struct SiteImage {
    pub media_type: String,
    pub digest: String,
    pub size: usize,
    /// By architecture: the digests of all that it takes there, this one's included.
    pub blobs: BTreeMap<String, BTreeSet<String>>,
}

impl SiteIndex {
    /// The same for a file, and for any part of it.
    pub fn id(&self) -> String {
        sha256(json!([self.programs, self.images]).to_string())[..16].into()
    }

    /// Each blob's digest, after the name of its image.
    pub fn blobs(&self, architecture: &str) -> impl Iterator<Item = (&String, &String)> {
        let of_images = self
            .images
            .iter()
            .filter_map(move |(name, image)| Some((name, image.blobs.get(architecture)?)));
        of_images.flat_map(|(name, blobs)| blobs.iter().map(move |digest| (name, digest)))
    }

    /// The two files that make the blobs an OCI image layout.
    pub fn layout(&self) -> Tree {
        let entry = |(name, image): (&String, &SiteImage)| {
            let annotations = json!({"io.containerd.image.name": name, "org.opencontainers.image.ref.name": name});
            json!({"mediaType": image.media_type, "digest": image.digest, "size": image.size, "annotations": annotations})
        };
        let manifests: Vec<_> = self.images.iter().map(entry).collect();
        Tree::from([
            ("oci-layout".into(), json!({"imageLayoutVersion": "1.0.0"}).to_string().into()),
            (
                "index.json".into(),
                json!({"schemaVersion": 2, "manifests": manifests}).to_string().into(),
            ),
        ])
    }
}

pub fn blob_path(digest: &str) -> String {
    format!("blobs/{}", digest.replacen(':', "/", 1))
}
