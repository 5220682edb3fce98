//! The operator's side of a rotation: the assets, and the folder that keeps their secrets.

use std::path::PathBuf;
use std::time::{Duration, SystemTime};

use anyhow::{Context, Result};
use kube::Client;
use kube::config::Kubeconfig;

use crate::assets;
use crate::cluster::HostKey;
use crate::cluster::published::Published;
use crate::config::Endpoint;
use crate::k8s::{self, kubeconfig};
use crate::pki::table::CA;
use crate::pki::{self, User, rotation};
use crate::revision::Revision;
use crate::util::error::{Hint, refuse};
use crate::util::files::{self, Tree};
use crate::util::layout::asset;
use crate::util::text::join;
use crate::util::wait::within;

const CALL: Duration = Duration::from_secs(30);
/// No phase takes longer. The key of such a certificate is never written down.
const PHASE: Duration = Duration::from_secs(24 * 3600);

pub struct Desk {
    assets: PathBuf,
    secrets: Option<PathBuf>,
    server: Option<String>,
}

impl Desk {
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

    /// It signs in by the CA's key, as `auth/kubeconfig` may have leaked and so have lost its rights.
    pub async fn client(&self) -> Result<Client> {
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
        let ca = pki::signer(&tls, CA)?;
        let certificate =
            user.certify(&ca.into_authority(now).context("tls/ca.crt")?, now, PHASE)?;
        let config = kubeconfig::of_user(&endpoint, &pki::trust(&tls, CA)?, &user, &certificate)?;
        let config = k8s::configure(Kubeconfig::from_yaml(&config)?, None).await?;
        k8s::check_same_cluster(&config, format!("the folder {}", self.assets.display())).await?;
        k8s::client(config)
    }

    fn tls(&self) -> Result<Tree> {
        Ok(files::subtree(&assets::read_secrets(&self.assets)?, asset::TLS))
    }

    /// The cluster's. The assets may be a phase behind it.
    pub async fn revision(&self, client: &Client) -> Result<Revision> {
        let tls = self.tls()?;
        let key = HostKey::of_cluster(&tls)?;
        let published =
            within(CALL, Published::fetch(client)).await.context("cannot read the revision");
        let published =
            published.hint("see `bootkube status`; to reach another address, give --server")?;
        let Some(spec) = published.map(|it| it.spec).filter(|it| it.reader.is_some()) else {
            refuse!("the cluster's agents are too old to rotate keys"; "run `bootkube agent --install` on each host");
        };
        let cure = "use the cluster's own: a control-plane host has them in /etc/kubernetes/tls";
        if !spec.recipients.contains(&key.recipient()) {
            refuse!("the assets have another CA than the cluster"; "{cure}");
        }
        let revision = within(CALL, spec.open(client, &key)).await.hint("run the command again")?;
        let others = rotation::differences(&tls, &revision.private()?.tls);
        if !others.is_empty() && revision.keys.phase() <= Some(rotation::Phase::Begin) {
            refuse!("the assets have other keys than the cluster: {}", join(others, ", "); "{cure}");
        }
        Ok(revision)
    }

    pub fn keep(&self, revision: &Revision) -> Result<()> {
        let dirs: Vec<_> = self.secrets.iter().chain([&self.assets]).collect();
        assets::adopt_keys(&dirs, &revision.private()?.tls, SystemTime::now())
    }
}
