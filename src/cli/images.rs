//! `bootkube images`

use std::collections::BTreeSet;
use std::path::PathBuf;

use anyhow::Result;
use serde_json::Value;

use crate::assets::Assets;
use crate::assets::charts::Release;
use crate::util::say;

#[derive(clap::Args)]
pub struct Args {
    /// The rendered assets
    #[arg(long, value_name = "DIR", default_value = "assets")]
    asset_dir: PathBuf,
}

pub fn run(args: &Args) -> Result<()> {
    let assets = Assets::read(&args.asset_dir)?;
    let of_charts = assets.releases.iter().flat_map(Release::manifests);
    let mut images = BTreeSet::new();
    for manifest in assets.manifests.iter().chain(&assets.static_pods).chain(of_charts) {
        collect(&manifest.object, &mut images);
    }
    say::data(images.iter().map(|image| format!("{image}\n")).collect::<String>())
}

/// Looks at every depth, since custom resources hold pod specs wherever they like.
fn collect<'a>(value: &'a Value, images: &mut BTreeSet<&'a str>) {
    let places =
        [("containers", "/image"), ("initContainers", "/image"), ("volumes", "/image/reference")];
    for (list, pointer) in places {
        let items = value[list].as_array().into_iter().flatten();
        let named = items.filter_map(|item| item.pointer(pointer)?.as_str());
        images.extend(named.filter(|image| !image.is_empty()));
    }
    match value {
        Value::Array(items) => items.iter().for_each(|item| collect(item, images)),
        Value::Object(fields) => fields.values().for_each(|field| collect(field, images)),
        _ => {}
    }
}
