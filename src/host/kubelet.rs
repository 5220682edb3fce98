//! This host's kubelet: one that the operator runs, or one that bootkube sets up.

use std::net::IpAddr;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use k8s_openapi::api::core::v1::Taint;
use serde_json::{Value, json};

use super::install::Install;
use super::process::Process;
use super::{Host, program, systemd};
use crate::assets::{KubeletConfig, KubeletFiles};
use crate::cluster::Version;
use crate::error::{Hint, problem};
use crate::files::{self, PUBLIC};
use crate::layout::host::{self, KUBELET_CONFIG, UNITS};
use crate::pki::table::KUBELET;
use crate::pod::find_flag;
use crate::text::{join, shell_quote};
use crate::yaml;

pub const ROOT: &str = "/var/lib/kubelet";
pub const CLIENT_CERTIFICATE: &str = "/var/lib/kubelet/pki/kubelet-client-current.pem";
pub const SERVING_CERTIFICATE: &str = "/var/lib/kubelet/pki/kubelet-server-current.pem";

const SEARCHED: [&str; 3] = ["/opt/bin", "/usr/local/bin", "/usr/bin"];
const RESOLVED_UPSTREAMS: &str = "/run/systemd/resolve/resolv.conf";
/// Distribution packages ship this drop-in, which would replace our command line.
const KUBEADM_DROP_IN: &str = "kubelet.service.d/10-kubeadm.conf";

/// A kubelet that runs already, and what its flags and configuration say.
pub struct Running {
    pub program: PathBuf,
    pub name: Option<String>,
    pub addresses: Vec<IpAddr>,
    pub static_pod_dir: Option<PathBuf>,
}

impl Running {
    pub fn find() -> Option<Self> {
        let process = Process::named("kubelet").pop()?;
        let arguments = process.arguments();
        let flag = |name| find_flag(&arguments, name);
        let config = flag("--config")
            .and_then(|path| yaml::parse::<KubeletConfig>(&files::read(path).ok()?).ok());
        Some(Self {
            program: process.program(),
            name: flag("--hostname-override").map(str::to_owned),
            addresses: flag("--node-ip")
                .unwrap_or_default()
                .split(',')
                .filter_map(|ip| ip.parse().ok())
                .collect(),
            static_pod_dir: flag("--pod-manifest-path")
                .map(PathBuf::from)
                .or_else(|| config?.static_pod_path),
        })
    }
}

pub fn find_program() -> Result<PathBuf> {
    let path = std::env::var_os("PATH").unwrap_or_default();
    let folders = std::env::split_paths(&path)
        .filter(|folder| folder.is_absolute())
        .chain(SEARCHED.map(PathBuf::from));
    folders.map(|folder| folder.join("kubelet")).find(|program| program.is_file()).ok_or_else(
        || problem!("no kubelet is on the PATH or in {}", SEARCHED.join(", "); "install the kubelet of the cluster's Kubernetes version"),
    )
}

pub fn version(program: &Path) -> Result<Version> {
    let output = program::run(program, &["--version"])
        .hint("install a kubelet that is built for this host")?;
    output
        .trim()
        .trim_start_matches("Kubernetes ")
        .parse()
        .with_context(|| program.display().to_string())
}

/// What a worker adds to its kubelet's settings.
#[derive(Default)]
pub struct Extras {
    pub flags: Vec<String>,
    pub taints: Vec<Taint>,
}

/// Adds the files that make systemd run this host's kubelet.
pub fn add_files(
    install: &mut Install,
    host: &Host,
    shared: &KubeletFiles,
    extras: Extras,
) -> Result<()> {
    let mut config: serde_json::Map<String, Value> = yaml::parse(shared.config.as_bytes())?;
    config.insert("staticPodPath".into(), json!(host.static_pod_dir));
    if host.control_plane.is_some() {
        // The agent renews this certificate, which works even after it has expired.
        config.insert("rotateCertificates".into(), false.into());
    }
    if !extras.taints.is_empty() {
        config.insert("registerWithTaints".into(), json!(extras.taints));
    }
    if Path::new(RESOLVED_UPSTREAMS).exists() {
        // /etc/resolv.conf names a stub on loopback there, which would send CoreDNS in a loop.
        config.entry("resolvConf").or_insert(RESOLVED_UPSTREAMS.into());
    }
    let flags = [
        format!("--kubeconfig={}", host::kubeconfig(KUBELET)),
        format!("--hostname-override={}", host.node.name),
        format!("--node-ip={}", join(host.node.addresses(), ",")),
    ];
    let environment = format!(
        "KUBELET={}\nKUBELET_HOST_FLAGS={}\n",
        shell_quote(&find_program()?.to_string_lossy()),
        shell_quote(&join(flags.iter().chain(&extras.flags), " ")),
    );
    install.add(KUBELET_CONFIG, yaml::to_string(&config)?, PUBLIC);
    install.add(format!("{}/host.env", host::KUBELET), environment, PUBLIC);
    install.add(format!("{UNITS}/{}", systemd::KUBELET), shared.unit.clone(), PUBLIC);
    if [UNITS, "/usr/lib/systemd/system"]
        .iter()
        .any(|units| Path::new(units).join(KUBEADM_DROP_IN).exists())
    {
        install.add(format!("{UNITS}/{KUBEADM_DROP_IN}"), "# Emptied by bootkube.\n", PUBLIC);
    }
    Ok(())
}
