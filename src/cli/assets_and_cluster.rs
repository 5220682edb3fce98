//! What `diff` and `apply` work on: assets, or the config to render them from, and a cluster.

use std::path::PathBuf;

use anyhow::Result;

use super::config::RenderInput;
use crate::assets::{self, Assets, Checkout};
use crate::k8s::Access;
use crate::remote::{Machines, SshOptions};
use crate::rollout::live::applied::Desk;
use crate::util::layout::asset;

#[derive(clap::Args)]
#[command(about = None, long_about = None)]
pub struct AssetsAndCluster {
    /// Render this config file first
    #[arg(long, value_name = "FILE")]
    config: Option<PathBuf>,

    /// The rendered assets [default: the config's, or assets]
    #[arg(long, value_name = "DIR")]
    asset_dir: Option<PathBuf>,

    #[command(flatten)]
    pub access: Access,
    #[command(flatten)]
    ssh: SshOptions,
}

impl AssetsAndCluster {
    /// Reads the config file, if one is given, and settles where the assets and their kubeconfig are.
    pub fn read_config(&mut self) -> Result<Option<RenderInput>> {
        let read = |path| RenderInput::of_file(path, self.asset_dir.clone());
        let config = self.config.as_deref().map(read).transpose()?;
        let settings = config.as_ref().map(|config| &config.settings);
        self.asset_dir =
            settings.map(|settings| settings.asset_dir.clone()).or(self.asset_dir.take());
        let secrets_dir = settings.and_then(|settings| settings.secrets_dir.clone());
        self.access.asset_dirs = secrets_dir.into_iter().chain([self.asset_dir()]).collect();
        Ok(config)
    }

    pub fn read_assets(&self) -> Result<(Assets, Desk)> {
        let dir = &self.asset_dir();
        let tree = assets::read_files(dir)?;
        Ok((Assets::parse(&tree)?, Desk::at(dir, Checkout::load(dir, &tree))))
    }

    /// `binaries` are the user's builds of bootkube, for the hosts.
    pub fn machines(&mut self, binaries: Vec<PathBuf>) -> Machines {
        Machines::new(std::mem::take(&mut self.ssh), binaries)
    }

    pub fn asset_dir(&self) -> PathBuf {
        self.asset_dir.clone().unwrap_or(asset::USUAL_DIR.into())
    }
}
