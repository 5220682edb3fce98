//! The orders for backups. They are among `files/`, which only control-plane hosts get.

use anyhow::{Context, Result};

use crate::config::Cluster;
use crate::config::backups::{CREDENTIALS, SCHEDULE};
use crate::config::credentials::Credentials;
use crate::util::error::Hint;
use crate::util::files::{self, Tree};
use crate::util::layout::asset;
use crate::util::yaml;

pub fn files(cluster: &Cluster) -> Result<Tree> {
    let mut tree = Tree::from([(SCHEDULE.into(), yaml::to_string(&cluster.backups)?.into())]);
    if let Some(path) = &cluster.settings.backup_credentials_path {
        let bytes =
            files::read(path).hint("give --backup-credentials-path a file that you may read")?;
        let credentials = Credentials::parse(&bytes).with_context(|| path.display().to_string())?;
        tree.insert(CREDENTIALS.into(), credentials.text().into());
    }
    Ok(files::nested(asset::FILES, tree).collect())
}
