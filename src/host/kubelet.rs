//! This host's kubelet: one that the operator runs, or one that bootkube sets up.

use std::net::IpAddr;
use std::path::{Path, PathBuf};
use std::time::SystemTime;

use anyhow::{Context, Result};
use k8s_openapi::ByteString;
use k8s_openapi::api::core::v1::Taint;
use serde_json::{Map, Value, json};

use super::install::Install;
use super::process::Process;
use super::{LocalHost, program, resolver, systemd};
use crate::assets::{KubeletConfig, KubeletFiles};
use crate::config::Version;
use crate::k8s::pod::find_flag;
use crate::pki::table::KUBELET;
use crate::util::files::{self, PRIVATE, PUBLIC};
use crate::util::layout::host::{self, KUBELET_CONFIG, UNITS};
use crate::util::text::{join, shell_quote};
use crate::util::yaml;

pub const ROOT: &str = "/var/lib/kubelet";
pub const CLIENT_CERTIFICATE: &str = "/var/lib/kubelet/pki/kubelet-client-current.pem";
pub const SERVING_CERTIFICATE: &str = "/var/lib/kubelet/pki/kubelet-server-current.pem";
/// The kubelet's unit reads the program's path and this host's own flags from here.
pub const ENVIRONMENT: &str = "/etc/kubernetes/kubelet/host.env";
/// The keys of the kubelet's configuration that [`config_for`] may set.
pub const HOST_KEYS: [&str; 4] =
    ["staticPodPath", "rotateCertificates", "imagePullCredentialsVerificationPolicy", "resolvConf"];

const SERVER: &str = "/clusters/0/cluster/server";
const PROGRAM_VARIABLE: &str = "KUBELET=";
const FLAGS_VARIABLE: &str = "KUBELET_HOST_FLAGS=";
/// Distribution packages ship this drop-in, which would replace our command line.
const KUBEADM_DROP_IN: &str = "kubelet.service.d/10-kubeadm.conf";

/// A kubelet that runs already, and what its flags and configuration say.
pub struct RunningKubelet {
    pub program: PathBuf,
    pub name: Option<String>,
    pub addresses: Vec<IpAddr>,
    pub config: KubeletConfig,
}

impl RunningKubelet {
    pub fn find() -> Option<Self> {
        let process = Process::daemon("kubelet")?;
        Some(Self::of(process.program(), &process.arguments()))
    }

    /// The kubelet that bootkube's unit runs, whether or not it does just now.
    pub fn installed() -> Result<Self> {
        let environment = String::from_utf8(files::read(ENVIRONMENT)?)?;
        let words = shlex::split(&environment).unwrap_or_default();
        let flags = words
            .iter()
            .filter_map(|line| line.strip_prefix(FLAGS_VARIABLE))
            .flat_map(|flags| flags.split(' '));
        let flags: Vec<_> =
            flags.map(String::from).chain([format!("--config={KUBELET_CONFIG}")]).collect();
        Ok(Self::of(PathBuf::new(), &flags))
    }

    fn of(program: PathBuf, arguments: &[String]) -> Self {
        let flag = |name| find_flag(arguments, name);
        let node_ips = flag("--node-ip").unwrap_or_default().split(',');
        Self {
            program,
            name: flag("--hostname-override").map(str::to_owned),
            addresses: node_ips
                .filter_map(|ip| ip.parse().ok())
                .filter(|ip: &IpAddr| !ip.is_unspecified())
                .collect(),
            config: flag("--config").map(read_config).unwrap_or_default().with_flags(arguments),
        }
    }
}

/// Gives bootkube's kubelet these addresses, and restarts it if it runs with others.
pub fn move_to(addresses: Vec<IpAddr>) -> Result<()> {
    let [old, new] =
        [&RunningKubelet::installed()?.addresses, &addresses].map(|it| node_ip_flag(it));
    files::write(
        ENVIRONMENT,
        String::from_utf8(files::read(ENVIRONMENT)?)?.replace(&old, &new),
        PUBLIC,
    )?;
    let is_astray = RunningKubelet::find().is_some_and(|running| running.addresses != addresses);
    if is_astray { systemd::restart_soon(systemd::KUBELET) } else { Ok(()) }
}

fn node_ip_flag(addresses: &[IpAddr]) -> String {
    format!("--node-ip={}", join(addresses, ","))
}

/// The runtime socket of the running kubelet, or else of the one that bootkube has set up.
pub fn runtime_socket() -> String {
    let installed = || {
        let read = |path| String::from_utf8(files::read(path).ok()?).ok();
        let unit = read(format!("{UNITS}/{}", systemd::KUBELET)).unwrap_or_default();
        Some(KubeletFiles::new(read(KUBELET_CONFIG.into())?, unit).ok()?.parsed)
    };
    let config = RunningKubelet::find().map(|kubelet| kubelet.config).or_else(installed);
    config.unwrap_or_default().runtime_socket().to_owned()
}

fn read_config(path: &str) -> KubeletConfig {
    files::read(path).and_then(|bytes| yaml::parse(&bytes)).unwrap_or_default()
}

/// Whether a kubelet with this unit would have a Docker config file or a credential provider.
pub fn has_own_logins(unit: &str) -> bool {
    let files =
        [ROOT, "/root/.docker", "/.docker"].map(|folder| Path::new(folder).join("config.json"));
    unit.contains("--image-credential-provider-config") || files.iter().any(|file| file.exists())
}

pub fn find_program() -> Result<PathBuf> {
    let searched = program::SEARCHED.join(", ");
    program::find("kubelet").with_context(|| format!("no kubelet is on the PATH or in {searched}"))
}

pub fn version(program: &Path) -> Result<Version> {
    let printed = program::run(program, &["--version"])?;
    let version = printed.trim().trim_start_matches("Kubernetes ");
    version.parse().with_context(|| program.display().to_string())
}

/// The version of the kubelet that bootkube's unit runs. `None` if the operator runs the kubelet.
pub fn own_version(host: &LocalHost) -> Result<Option<Version>> {
    if !host.own_kubelet {
        return Ok(None);
    }
    let environment = String::from_utf8(files::read(ENVIRONMENT)?)?;
    let quoted = environment.lines().find_map(|line| line.strip_prefix(PROGRAM_VARIABLE));
    let program = quoted.and_then(shlex::split).and_then(|mut words| words.pop());
    version(program.with_context(|| format!("{ENVIRONMENT} names no kubelet"))?.as_ref()).map(Some)
}

/// The URL at which a worker's kubelet finds the API.
pub fn server() -> Result<String> {
    let config: Value = yaml::parse(&files::read(host::kubeconfig(KUBELET))?)?;
    config.pointer(SERVER).and_then(Value::as_str).map(String::from).context("it has no server")
}

/// The kubelet's kubeconfig, with its server replaced.
pub fn kubeconfig_with(server: &str) -> Result<String> {
    let mut config: Value = yaml::parse(&files::read(host::kubeconfig(KUBELET))?)?;
    *config.pointer_mut(SERVER).context("it has no server")? = server.into();
    yaml::to_string(&config)
}

/// A worker's kubeconfig, with its CAs replaced by `trust`.
pub fn kubeconfig_trusting(config: &[u8], trust: &str) -> Result<String> {
    let mut config: Value = yaml::parse(config)?;
    let cluster = config.pointer_mut("/clusters/0/cluster").and_then(Value::as_object_mut);
    let cluster = cluster.context("it has no cluster")?;
    cluster.remove("certificate-authority");
    cluster.insert("certificate-authority-data".into(), json!(ByteString(trust.into())));
    yaml::to_string(&config)
}

/// Whether the pod's service account token was written at or after `since`. True if it has none.
pub fn has_token_since(pod: &str, since: SystemTime) -> bool {
    let volumes = std::fs::read_dir(format!("{ROOT}/pods/{pod}/volumes/kubernetes.io~projected"));
    let mut volumes = volumes.into_iter().flatten().flatten();
    let token =
        volumes.find(|dir| dir.file_name().to_string_lossy().starts_with("kube-api-access-"));
    let written = token.and_then(|dir| dir.path().join("token").metadata().ok()?.modified().ok());
    written.is_none_or(|written| written >= since)
}

/// [`ENVIRONMENT`] as it would be for another program.
pub fn environment_with(program: &Path) -> Result<String> {
    let present = String::from_utf8(files::read(ENVIRONMENT)?)?;
    let others = present.lines().filter(|line| !line.starts_with(PROGRAM_VARIABLE));
    Ok(environment(program, &join(others, "\n")))
}

fn environment(program: &Path, others: &str) -> String {
    format!("{PROGRAM_VARIABLE}{}\n{others}\n", shell_quote(&program.to_string_lossy()))
}

/// The shared configuration, as this host's kubelet of that version needs it.
pub fn config_for(
    host: &LocalHost,
    shared: &KubeletFiles,
    version: &Version,
) -> Result<Map<String, Value>> {
    let [pod_path, rotation, verification, resolv_conf] = HOST_KEYS;
    let mut config: Map<String, Value> = yaml::parse(shared.config.as_bytes())?;
    config.insert(pod_path.into(), json!(host.static_pod_dir));
    if host.control_plane.is_some() {
        // The agent renews this certificate, which works even after it has expired.
        config.insert(rotation.into(), false.into());
        if version.release().guards_pulled_images {
            // A temporary copy cannot name the Secret with which its image was pulled.
            config.entry(verification).or_insert("NeverVerify".into());
        }
    }
    if let Some(file) = resolver::choose(&shared.parsed) {
        config.entry(resolv_conf).or_insert(file.into());
    }
    Ok(config)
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
    host: &LocalHost,
    shared: &KubeletFiles,
    extras: Extras,
) -> Result<()> {
    let program = find_program()?;
    let mut config = config_for(host, shared, &version(&program)?)?;
    if !extras.taints.is_empty() {
        config.insert("registerWithTaints".into(), json!(extras.taints));
    }
    let flags = [
        format!("--kubeconfig={}", host::kubeconfig(KUBELET)),
        format!("--hostname-override={}", host.node.name),
        node_ip_flag(&host.node.addresses()),
    ];
    let flags = shell_quote(&join(flags.iter().chain(&extras.flags), " "));
    install.add(KUBELET_CONFIG, yaml::to_string(&config)?, PRIVATE);
    install.add(ENVIRONMENT, environment(&program, &format!("{FLAGS_VARIABLE}{flags}")), PUBLIC);
    install.add(format!("{UNITS}/{}", systemd::KUBELET), shared.unit.clone(), PRIVATE);
    let has_drop_in = |units| Path::new(units).join(KUBEADM_DROP_IN).exists();
    if has_drop_in(UNITS) || has_drop_in("/usr/lib/systemd/system") {
        install.add(format!("{UNITS}/{KUBEADM_DROP_IN}"), "# Emptied by bootkube.\n", PUBLIC);
    }
    Ok(())
}
