//! The backup schedule and credentials. They are in `files/`, which only control-plane hosts get.

use anyhow::Result;

use crate::config::Cluster;
use crate::config::backups::{CREDENTIALS, SCHEDULE};
use crate::config::credentials::{BucketCredentials, Environment};
use crate::util::files::{self, Tree};
use crate::util::layout::asset;
use crate::util::yaml;

pub fn files(cluster: &Cluster) -> Result<Tree> {
    let mut tree = Tree::from([(SCHEDULE.into(), yaml::to_string(&cluster.backups)?.into())]);
    if let Some(path) = &cluster.settings.backup_credentials_path {
        let environment = Environment::current();
        // The `default` profile may be a person's own key, so it goes to hosts only if it is named.
        let credentials = BucketCredentials::read(path, environment.profile(), &environment)?;
        tree.insert(CREDENTIALS.into(), credentials.text().into());
    }
    Ok(files::nested(asset::FILES, tree).collect())
}
