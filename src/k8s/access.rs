//! From a kubeconfig to a client.

use std::path::{Path, PathBuf};
use std::sync::Arc;

use anyhow::{Context, Result};
use kube::config::{KubeConfigOptions, Kubeconfig};
use kube::{Client, Config};

use super::client;
use crate::config::Endpoint;
use crate::k8s::kubeconfig;
use crate::pki::Certificate;
use crate::pki::renewing::Renewing;
use crate::pki::table::{ADMIN, CA};
use crate::util::error::{Hint, refuse};
use crate::util::files::{self, Tree};
use crate::util::layout::host;
use crate::util::{text, yaml};

/// How a command finds the user's cluster.
#[derive(clap::Args)]
#[command(about = None, long_about = None)]
pub struct Access {
    /// The kubeconfig to use [default: $KUBECONFIG, a control-plane host's own, or ~/.kube/config]
    #[arg(long, value_name = "FILE")]
    pub kubeconfig: Option<PathBuf>,

    /// The context in it [default: its current one]
    #[arg(long, value_name = "NAME")]
    pub context: Option<String>,

    /// Reach the API at this URL [default: the kubeconfig's]
    #[arg(long, value_name = "URL")]
    pub server: Option<String>,
}

impl Access {
    pub async fn client(&self) -> Result<Client> {
        client(self.config().await?)
    }

    /// With `file` in the place of ~/.kube/config.
    pub fn or(self, file: PathBuf) -> Self {
        let is_settled = self.is_named() || self.is_of_this_host() || !file.exists();
        Self { kubeconfig: self.kubeconfig.or((!is_settled).then_some(file)), ..self }
    }

    /// The one to name to another program, unless that finds the same by itself.
    pub fn file(&self) -> Option<PathBuf> {
        self.kubeconfig
            .clone()
            .or_else(|| self.is_of_this_host().then(|| host::kubeconfig(ADMIN).into()))
    }

    fn is_named(&self) -> bool {
        self.context.is_some() || std::env::var_os("KUBECONFIG").is_some()
    }

    fn is_of_this_host(&self) -> bool {
        !self.is_named() && std::fs::File::open(host::kubeconfig(ADMIN)).is_ok()
    }

    pub async fn config(&self) -> Result<Config> {
        let mut config = match &self.kubeconfig {
            Some(path) => configure(read(path)?, self.context.clone()).await?,
            None if self.is_of_this_host() => local_config(ADMIN).await?,
            None => configure(read_default()?, self.context.clone()).await?,
        };
        if let Some(url) = &self.server {
            config.cluster_url = Endpoint::parse("--server", url)?.to_string().parse()?;
        }
        Ok(config)
    }
}

/// A client for this control-plane host's own API, as one of its identities.
pub async fn local(identity: &str) -> Result<Client> {
    client(local_config(identity).await?)
}

/// As [`local`], for a daemon: it outlasts each renewal of `certificate`, and may be made before the first.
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

/// The certificates, as PEM, by which a client knows its cluster.
pub fn trusted_ca(config: &Config) -> Result<String> {
    let roots = config
        .root_cert
        .as_ref()
        .context("the kubeconfig names no CA")
        .hint("use one that bootkube wrote")?;
    roots.iter().map(|der| Ok(Certificate::from_der(der)?.pem())).collect()
}

/// For a host's calls to its own cluster, which its kubelet too makes past any proxy.
pub fn direct(mut config: Config) -> Config {
    config.proxy_url = None;
    config
}

pub async fn configure(kubeconfig: Kubeconfig, context: Option<String>) -> Result<Config> {
    let known: Vec<&str> =
        kubeconfig.contexts.iter().map(|context| context.name.as_str()).collect();
    let wanted =
        context.as_ref().or(kubeconfig.current_context.as_ref()).map_or("", String::as_str);
    if !known.contains(&wanted) {
        refuse!("the kubeconfig has no context {wanted:?}"; "give --context one of: {}", text::join(known, ", "));
    }
    let options = KubeConfigOptions { context, ..KubeConfigOptions::default() };
    Config::from_custom_kubeconfig(kubeconfig, &options)
        .await
        .hint("check it with `kubectl config view`")
}

pub fn read(path: &Path) -> Result<Kubeconfig> {
    // Our reader goes first, as its errors never quote the file, and with it a key.
    let cure = "give a file such as assets/auth/kubeconfig";
    yaml::documents(&files::read(path).hint(cure)?).with_context(|| path.display().to_string())?;
    let unusable = format!("{} is not a kubeconfig", path.display());
    Kubeconfig::read_from(path).ok().context(unusable).hint(cure)
}

fn read_default() -> Result<Kubeconfig> {
    // Without the variable, `home_dir` would ask NSS, which crashes a static binary.
    let home = PathBuf::from(std::env::var_os("HOME").unwrap_or_default());
    let home = || home.join(".kube/config").into();
    let paths =
        std::env::var_os("KUBECONFIG").filter(|paths| !paths.is_empty()).unwrap_or_else(home);
    let present: Vec<_> = std::env::split_paths(&paths).filter(|path| path.is_file()).collect();
    if present.is_empty() {
        refuse!("there is no kubeconfig at {}", paths.display(); "give one with --kubeconfig, such as assets/auth/kubeconfig");
    }
    present.iter().try_fold(Kubeconfig::default(), |merged, path| Ok(merged.merge(read(path)?)?))
}
