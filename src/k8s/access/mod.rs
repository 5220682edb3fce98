//! From a kubeconfig to a client.

mod context;
mod file;
mod proxy;
mod trust;

use std::fs::{File, Permissions};
use std::os::fd::AsRawFd;
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};
use std::sync::{Arc, OnceLock};
use std::time::Duration;

use anyhow::{Context, Result};
use http::Uri;
use kube::config::Kubeconfig;
use kube::{Client, Config};
use rustix::fs::{MemfdFlags, memfd_create};

pub use self::file::read;
pub use self::trust::{certificate_error, check_is_silent, check_same_cluster};
use super::client;
use crate::config::Endpoint;
use crate::k8s::kubeconfig;
use crate::pki::Certificate;
use crate::pki::renewing::Renewing;
use crate::pki::table::{ADMIN, CA};
use crate::util::error::Hint;
use crate::util::files::{PRIVATE, Tree};
use crate::util::layout::{asset, host};
use crate::util::text;
use crate::util::wait::within;

const FIRST_CALL_TIMEOUT: Duration = Duration::from_secs(15);

/// How a command finds the user's cluster.
#[derive(clap::Args)]
#[command(about = None, long_about = None)]
pub struct Access {
    /// The kubeconfig to use [default: $KUBECONFIG, a control-plane host's own, the assets', or ~/.kube/config]
    #[arg(long, value_name = "FILE")]
    pub kubeconfig: Option<PathBuf>,

    /// The context in it [default: its current one]
    #[arg(long, value_name = "NAME")]
    pub context: Option<String>,

    /// Reach the API at this URL [default: the kubeconfig's]
    #[arg(long, value_name = "URL")]
    pub server: Option<String>,

    /// The folders that may hold the assets' kubeconfig.
    #[arg(skip = vec![PathBuf::from(asset::USUAL_DIR)])]
    pub asset_dirs: Vec<PathBuf>,

    /// A copy in memory of a kubeconfig that came by a pipe, which nobody can read a second time.
    #[arg(skip)]
    piped: OnceLock<File>,
}

impl Access {
    pub fn by(kubeconfig: PathBuf) -> Self {
        let (asset_dirs, piped) = Default::default();
        Self { kubeconfig: Some(kubeconfig), context: None, server: None, asset_dirs, piped }
    }

    pub async fn client(&self) -> Result<Client> {
        client(self.config().await?)
    }

    /// The kubeconfig to pass to another program; `None` if that would find the same one by itself.
    pub fn file(&self) -> Option<PathBuf> {
        let piped =
            self.piped.get().map(|copy| format!("/proc/self/fd/{}", copy.as_raw_fd()).into());
        piped
            .or_else(|| self.kubeconfig.clone())
            .or_else(|| self.is_of_this_host().then(|| host::kubeconfig(ADMIN).into()))
            .or_else(|| self.of_assets())
    }

    fn of_assets(&self) -> Option<PathBuf> {
        let mut files = self.asset_dirs.iter().map(|dir| dir.join(asset::ADMIN_KUBECONFIG));
        files.find(|file| !self.is_named() && file.exists())
    }

    fn is_named(&self) -> bool {
        self.context.is_some() || file::listed().is_some()
    }

    fn is_of_this_host(&self) -> bool {
        !self.is_named() && File::open(host::kubeconfig(ADMIN)).is_ok()
    }

    pub async fn config(&self) -> Result<Config> {
        let parse = |url: &String| -> Result<Uri> {
            Ok(Endpoint::parse("--server", url)?.to_string().parse()?)
        };
        let server = self.server.as_ref().map(parse).transpose()?;
        let paths = self.file().map_or_else(file::default_paths, |path| Ok(vec![path]))?;
        let kubeconfig = file::merge(paths.iter().map(|path| read(path)))?;
        // Even if our /dev/stdin is a file, the programs that we run have another stdin.
        if paths.iter().any(|path| !path.is_file() || path.starts_with("/dev/stdin")) {
            let _ = self
                .piped
                .set(in_memory(&kubeconfig).context("cannot keep a copy of the kubeconfig")?);
        }
        let config = context::select(&kubeconfig, self.context.as_deref(), server)?;
        if self.kubeconfig.is_none() && self.is_of_this_host() {
            return Ok(direct(config));
        }
        let source = text::join(paths.iter().map(|path| path.display()), ":");
        check_same_cluster(&config, format!("the kubeconfig {source}")).await?;
        Ok(config)
    }
}

/// Child processes inherit the descriptor, so Helm can open the copy by the same /proc/self/fd path.
fn in_memory(kubeconfig: &Kubeconfig) -> Result<File> {
    let copy = File::from(memfd_create("kubeconfig", MemfdFlags::empty())?);
    copy.set_permissions(Permissions::from_mode(PRIVATE))?;
    serde_json::to_writer(&copy, kubeconfig)?;
    Ok(copy)
}

/// A client for this control-plane host's own API, as one of its identities.
pub async fn local(identity: &str) -> Result<Client> {
    client(local_config(identity).await?)
}

/// Like [`local`], for a daemon: the client picks up each renewal, and `certificate` need not exist yet.
pub fn renewing(identity: &'static str, certificate: PathBuf) -> Client {
    let files =
        [certificate, host::kubeconfig(identity).into(), format!("{}/{CA}.crt", host::TLS).into()];
    let current = Arc::new(Renewing::new(files));
    let send = move |request| {
        let current = current.clone();
        async move { anyhow::Ok(current.get(local(identity)).await?.send(request).await?) }
    };
    Client::new(tower::service_fn(send), "default")
}

pub async fn local_config(identity: &str) -> Result<Config> {
    configure(read(Path::new(&host::kubeconfig(identity)))?, None).await.map(direct)
}

/// A client for any of the cluster's API servers, with the administrator's certificate in `tls`.
pub async fn as_admin(server: &Endpoint, tls: &Tree) -> Result<Client> {
    let kubeconfig = Kubeconfig::from_yaml(&kubeconfig::admin("cluster", server, tls)?)?;
    client(direct(configure(kubeconfig, None).await?))
}

/// Returns a client once its API server has answered a first call.
pub async fn greeted(config: Config) -> Result<Client> {
    let silence = format!("the API does not answer at {}", config.cluster_url);
    let client = client(config)?;
    within(FIRST_CALL_TIMEOUT, client.apiserver_version()).await.context(silence).hint(
        "see `bootkube status`; if the endpoint is new, give --server the URL of one that works",
    )?;
    Ok(client)
}

/// The certificates, as PEM, by which a client knows its cluster.
pub fn trusted_ca(config: &Config) -> Result<String> {
    let roots = config
        .root_cert
        .as_ref()
        .context("the kubeconfig names no CA")
        .hint("use one that bootkube wrote")?;
    roots.iter().map(|der| Ok(Certificate::from_der(der)?.pem())).collect()
}

/// Turns the proxy off: a host reaches its own cluster directly, as its kubelet does.
pub fn direct(mut config: Config) -> Config {
    config.proxy_url = None;
    config
}

pub async fn configure(kubeconfig: Kubeconfig, context: Option<String>) -> Result<Config> {
    context::select(&kubeconfig, context.as_deref(), None)
}
