//! `bootkube kubeconfig`

use std::path::PathBuf;

use anyhow::Result;

use crate::config::Endpoint;
use crate::k8s::{Access, kubeconfig};
use crate::ops::grant::{self, Grant};
use crate::pki::User;
use crate::util::error::refuse;
use crate::util::say;
use crate::util::span::Span;
use crate::util::text::{date, shell_quote};

#[derive(clap::Args)]
#[command(mut_arg("server", |arg| arg.help("Reach the API at this URL, and name it in the result [default: the endpoint]")))]
pub struct Args {
    /// Who it is for
    #[arg(long, value_name = "NAME")]
    user: String,

    /// A group that the user is in; may be given again
    #[arg(long, value_name = "NAME")]
    group: Vec<String>,

    /// How long it works
    #[arg(long, value_name = "DURATION", default_value = "8h")]
    ttl: Span,

    /// Sign with the CA of these assets [default: have the cluster sign]
    #[arg(long, value_name = "DIR", conflicts_with_all = ["kubeconfig", "context"])]
    asset_dir: Option<PathBuf>,

    #[command(flatten)]
    access: Access,
}

pub async fn run(Args { user, group, ttl, asset_dir, access }: Args) -> Result<()> {
    if ttl.0.is_zero() {
        refuse!("a certificate cannot be revoked, so --ttl must not be 0"; "give one such as 8h");
    }
    let server = access.server.as_ref().map(|url| Endpoint::parse("--server", url)).transpose()?;
    let user = User::new(&user, &group)?;
    let Grant { endpoint, trusted, certificate } = match asset_dir {
        Some(dir) => grant::by_assets(&dir, &user, ttl)?,
        None => grant::by_cluster(&access, &user, ttl).await?,
    };
    let endpoint = server.unwrap_or(endpoint);
    if endpoint.host.is_loopback() {
        say::warning(format_args!("{endpoint} works only on the cluster's hosts; see --server"));
    }
    say::data(kubeconfig::of_user(&endpoint, &trusted, &user, &certificate)?)?;
    say::note(format_args!(
        "It works until {}. Its rights come from a binding such as this, and end when that is deleted:\n  {}",
        date(certificate.not_after),
        binding(&user)
    ));
    Ok(())
}

fn binding(user: &User) -> String {
    let (kind, who) = user.groups.first().map_or(("user", &user.name), |group| ("group", group));
    let name = format!("view-{}", who.replace(['/', '%'], "-"));
    let subject = shell_quote(&format!("--{kind}={who}"));
    format!("kubectl create clusterrolebinding {} --clusterrole=view {subject}", shell_quote(&name))
}
