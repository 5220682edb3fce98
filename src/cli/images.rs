//! `bootkube images`

use std::path::PathBuf;

use anyhow::Result;

use crate::assets::Assets;
use crate::util::say;

#[derive(clap::Args)]
pub struct Args {
    /// The rendered assets
    #[arg(long, value_name = "DIR", default_value = "assets")]
    asset_dir: PathBuf,
}

pub fn run(args: &Args) -> Result<()> {
    let images = Assets::read(&args.asset_dir)?.images();
    say::data(images.iter().map(|image| format!("{image}\n")).collect::<String>())
}
