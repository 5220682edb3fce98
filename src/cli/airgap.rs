//! `bootkube airgap`

use std::path::PathBuf;

use anyhow::Result;

use super::config::RenderInput;
use super::render::{self, Rendered};
use crate::assets::Assets;
use crate::config::mirror::Mirror;
use crate::config::programs::{go_architecture, this_architecture};
use crate::host::prepare::Sources;
use crate::ops::airgap::SiteOrder;
use crate::util::error::refuse;
use crate::util::layout::asset;
use crate::util::say;
use crate::util::text::{join, shell_quote};

#[derive(clap::Args)]
#[command(mut_arg("mirror", |arg| arg.help("Get the programs from here [default: the config's, if that is a URL of a folder; or the official sites]")))]
pub struct Args {
    /// The file to write
    #[arg(long, short, value_name = "FILE")]
    output: PathBuf,
    /// Take what this config file needs; nothing else is written
    #[arg(long, value_name = "FILE")]
    config: Option<PathBuf>,
    /// Take what these assets need [default: the config's, or assets]
    #[arg(long, value_name = "DIR")]
    asset_dir: Option<PathBuf>,
    /// The hosts' architectures, such as amd64,arm64 [default: this machine's]
    #[arg(long, value_name = "NAMES", value_delimiter = ',', value_parser = architecture)]
    architecture: Vec<String>,
    /// More images, such as those that an operator starts
    #[arg(long, value_name = "IMAGES", value_delimiter = ',')]
    image: Vec<String>,
    #[command(flatten)]
    sources: Sources,
}

pub async fn run(mut args: Args) -> Result<()> {
    if args.output.is_dir() || args.output.file_name().is_none() {
        refuse!("--output {} is a folder", args.output.display(); "give the path of a file, such as site.tar");
    }
    let assets = &match &args.config {
        Some(path) => {
            let config = RenderInput::of_file(path, args.asset_dir)?;
            let present = render::secrets(&config.settings)?;
            Rendered::new(config, present)?.outcome()?.0
        }
        None => Assets::read(&args.asset_dir.unwrap_or(asset::USUAL_DIR.into()))?,
    };
    let mut supply = assets.downloads.supply.clone();
    // The config's mirror may well be the file that is written here.
    supply
        .mirror
        .take_if(|place| Mirror::parse(Some(place)).is_ok_and(|mirror| mirror.is_offline()));
    if args.architecture.is_empty() {
        args.architecture.push(this_architecture().into());
    }
    let order = SiteOrder {
        supply: supply.overlaid(&args.sources.supply()?),
        architectures: args.architecture.into_iter().collect(),
        more_images: &args.image,
        assets,
    };
    let index = order.write(&args.output).await?;
    say::note(format_args!(
        "Wrote {} images and {} programs for {}, {} MiB in all. Name it as `mirror` in the config, or give --mirror {}",
        index.images.len(),
        index.programs.len(),
        join(&index.architectures, " and "),
        args.output.metadata()?.len() >> 20,
        shell_quote(&args.output.to_string_lossy()),
    ));
    Ok(())
}

fn architecture(text: &str) -> Result<String, &'static str> {
    let name = go_architecture(text.trim().trim_start_matches("linux/"));
    let is_known = ["amd64", "arm64", "ppc64le", "s390x", "riscv64"].contains(&name);
    is_known.then(|| name.into()).ok_or("give amd64, arm64, ppc64le, s390x or riscv64")
}
