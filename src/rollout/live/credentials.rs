//! How a command signs in: with a kubeconfig, or for a rotation with the assets' own CA.

use std::path::PathBuf;
use std::time::{Duration, SystemTime};

use anyhow::{Context, Result, bail};
use kube::Config;
use kube::config::Kubeconfig;

use crate::assets;
use crate::config::Endpoint;
use crate::k8s::{self, Access, kubeconfig};
use crate::pki::table::CA;
use crate::pki::{self, User};
use crate::revision::RevisionData;
use crate::util::error::refuse;
use crate::util::files::{self, Tree};
use crate::util::layout::asset;

/// Longer than any phase takes. The certificate's key is never written to disk.
const CERTIFICATE_LIFETIME: Duration = Duration::from_secs(24 * 3600);

#[derive(Clone, Copy)]
pub enum Credentials<'a> {
    Kubeconfig(&'a Access),
    /// Signs in with the CA, as `auth/kubeconfig` may have leaked and had its rights revoked.
    Ca(&'a KeyFolders),
    /// The administrator of the control-plane host that the command runs on.
    ThisHost,
}

/// The operator's copies of the keys: the assets, and the folder that keeps their secrets.
pub struct KeyFolders {
    assets: PathBuf,
    secrets: Option<PathBuf>,
    /// Where to reach the API, if not at the assets' endpoint.
    server: Option<String>,
}

impl Credentials<'_> {
    pub(super) fn kubeconfig(&self) -> Result<&Access> {
        match self {
            Self::Kubeconfig(access) => Ok(access),
            _ => bail!("Helm needs a kubeconfig"),
        }
    }

    pub(super) fn key_folders(&self) -> Result<&KeyFolders> {
        match self {
            Self::Ca(folders) => Ok(folders),
            _ => bail!("there are no assets to keep the keys in"),
        }
    }
}

impl KeyFolders {
    pub fn new(assets: PathBuf, secrets: Option<PathBuf>, server: Option<String>) -> Result<Self> {
        let present = assets::read_files(&assets)?;
        let id = |tree: &Tree| pki::cluster_id(&files::subtree(tree, asset::TLS)).ok();
        match &secrets {
            None if assets::has_secrets_dir(&present) => {
                refuse!("{} has its keys from a `secrets-dir`, which must get the new ones", assets.display(); "give that folder as --secrets-dir")
            }
            Some(dir) if id(&assets::read_secrets(dir)?) != id(&present) => {
                refuse!("{} does not hold the keys of {}", dir.display(), assets.display(); "give the `secrets-dir` of the config")
            }
            _ => Ok(Self { assets, secrets, server }),
        }
    }

    pub fn tls(&self) -> Result<Tree> {
        Ok(files::subtree(&assets::read_secrets(&self.assets)?, asset::TLS))
    }

    pub(super) fn keep(&self, revision: &RevisionData) -> Result<()> {
        let dirs: Vec<_> = self.secrets.iter().chain([&self.assets]).collect();
        assets::adopt_keys(&dirs, &revision.private()?.tls, SystemTime::now())
    }

    /// Issues a new client certificate from the CA that the assets have now.
    pub async fn sign_in(&self) -> Result<Config> {
        let tls = self.tls()?;
        let now = SystemTime::now();
        let endpoint = match &self.server {
            Some(url) => Endpoint::parse("--server", url)?,
            None => {
                kubeconfig::summarise(&files::read(self.assets.join(asset::JOIN_KUBECONFIG))?)?
                    .endpoint
            }
        };
        let user = User::master("bootkube:rotate")?;
        let ca = pki::signer(&tls, CA)?.into_authority(now).context("tls/ca.crt")?;
        let certificate = user.certify(&ca, now, CERTIFICATE_LIFETIME)?;
        let config = kubeconfig::of_user(&endpoint, &pki::trust(&tls, CA)?, &user, &certificate)?;
        let config = k8s::configure(Kubeconfig::from_yaml(&config)?, None).await?;
        k8s::check_same_cluster(&config, format!("the folder {}", self.assets.display())).await?;
        Ok(config)
    }
}
