//! Fills the templates. `{{value}}` is a quoted YAML string; `{{{value}}}` is for checked values only.

use anyhow::{Context, Result};
use handlebars::Handlebars;
use serde_json::{Value, json};

use super::flags;
use crate::config::flags::{ETCD, KUBELET, PROXY};
use crate::config::releases::REGISTRY;
use crate::config::{
    Cluster, Component, ETCD_PRE_STOP_PATH, KUBE_SYSTEM, LOCAL, Network, POLICY_QUEUE,
    PRE_STOP_PORT, ProxyMode, SELF_HOSTED,
};
use crate::pki::readers;
use crate::util::files::Tree;
use crate::util::layout::host;
use crate::util::text::{unit_quote, yaml_quote};

const FLANNEL_REGISTRY: &str = "ghcr.io";

macro_rules! template {
    ($path:literal) => {
        ($path, include_str!(concat!("../../../templates/", $path)))
    };
}

pub fn fill(cluster: &Cluster) -> Result<Tree> {
    let proxy = cluster.settings.proxy_mode != ProxyMode::None;
    let etcd = cluster.external_etcd.is_empty();
    let templates = [
        (true, template!("files/audit-policy.yaml")),
        (true, template!("files/authentication.yaml")),
        (true, template!("kubelet/config.yaml")),
        (true, template!("kubelet/kubelet.service")),
        (true, template!("manifests/admin-rbac.yaml")),
        (true, template!("manifests/agent-rbac.yaml")),
        (true, template!("manifests/bootstrap-rbac.yaml")),
        (true, template!("manifests/control-plane-rbac.yaml")),
        (true, template!("manifests/coredns.yaml")),
        (true, template!("manifests/coredns-config.yaml")),
        (true, template!("manifests/coredns-rbac.yaml")),
        (true, template!("manifests/coredns-service.yaml")),
        (proxy, template!("manifests/kube-proxy.yaml")),
        (proxy, template!("manifests/kube-proxy-config.yaml")),
        (etcd, template!("manifests/etcd-service.yaml")),
        (etcd, template!("static-manifests/etcd.yaml")),
        (cluster.network == Network::Bridge, template!("manifests/bridge.yaml")),
        (cluster.network == Network::Flannel, template!("manifests/flannel.yaml")),
        (cluster.enforces_network_policies(), template!("manifests/network-policies.yaml")),
        (cluster.network != Network::None, template!("manifests/network-policies-warning.yaml")),
    ];
    let mut engine = Handlebars::new();
    engine.set_strict_mode(true);
    engine.register_escape_fn(yaml_quote);

    let values = values(cluster);
    let mut tree = Tree::new();
    for (_, (path, text)) in templates.into_iter().filter(|(wanted, _)| *wanted) {
        let filled = if text.contains("{{") {
            engine.render_template(text, &values).context(path)?
        } else {
            text.into()
        };
        tree.insert(path.to_owned(), filled.into());
    }
    let (daemon_set, text) = template!("manifests/control-plane.yaml");
    engine.register_template_string(daemon_set, text)?;
    for component in Component::ALL {
        let values = component_values(cluster, component);
        let filled = engine.render(daemon_set, &values)?;
        tree.insert(format!("manifests/{component}.yaml"), filled.into());
    }
    Ok(tree)
}

fn values(cluster: &Cluster) -> Value {
    let pods = &cluster.pods.ranges;
    let endpoint = &cluster.endpoint;
    let pod_range = |range: ipnetwork::IpNetwork| json!({"range": range.to_string(), "ipv4": range.is_ipv4(), "nft": if range.is_ipv4() { "ip" } else { "ip6" }});
    let flags = |program| flags::all(cluster, program);
    let kubelet: Vec<_> = flags(KUBELET).iter().map(|flag| unit_quote(flag)).collect();
    json!({
        "domain": cluster.domain,
        "stub_domains": cluster.stub_domains,
        "etcds_tls": readers::folder(ETCD),
        "etcd_cpu": cluster.defaults.etcd_cpu,
        "shutdown": (!cluster.defaults.no_graceful_shutdown).then(|| json!({"host": SELF_HOSTED, "port": PRE_STOP_PORT, "path": ETCD_PRE_STOP_PATH})),
        "policy_queue": POLICY_QUEUE,
        "policy_hook": {"host": LOCAL, "port": PRE_STOP_PORT},
        "dns_address": cluster.services.dns(),
        "etcd_address": cluster.services.etcd(),
        "endpoint": {"url": endpoint.to_string(), "host": endpoint.host.to_string(), "port": endpoint.port},
        "pod_ranges": pods.iter().map(pod_range).collect::<Vec<_>>(),
        "ipv4": pods.of_family(true).is_some(),
        "ipv6": pods.of_family(false).is_some(),
        "ipv6_first": !cluster.services.api().is_ipv4(),
        "nftables": cluster.settings.proxy_mode == ProxyMode::Nftables,
        "enforces_policies": cluster.enforces_network_policies().to_string(),
        "agent_namespaces": [KUBE_SYSTEM, "default"],
        "flags": {"proxy": flags(PROXY), "etcd": flags(ETCD), "kubelet": kubelet},
        "images": {
            "proxy": cluster.image(REGISTRY, &format!("kube-proxy:{}", cluster.version.tag())),
            "etcd": cluster.image(REGISTRY, cluster.version.release().etcd),
            "coredns": cluster.image(REGISTRY, cluster.version.release().coredns),
            "policies": cluster.image(REGISTRY, "networking/kube-network-policies:v1.1.1"),
            "flannel": cluster.image(FLANNEL_REGISTRY, "flannel-io/flannel:v0.28.9"),
            "flannel_plugin": cluster.image(FLANNEL_REGISTRY, "flannel-io/flannel-cni-plugin:v1.9.1-flannel3"),
        },
    })
}

fn component_values(cluster: &Cluster, component: Component) -> Value {
    let tls = readers::folder(component.name());
    let mount = |name, path, read_only| json!({"name": name, "path": path, "source": if path == host::TLS { tls.as_str() } else { path }, "read_only": read_only});
    let mut mounts = vec![mount("tls", host::TLS, true), mount("files", host::FILES, true)];
    let probe = if component == Component::ApiServer {
        mounts.push(mount("audit", host::AUDIT_LOGS, false));
        json!({"host": SELF_HOSTED, "port": cluster.api_port, "path": "/livez?exclude=etcd"})
    } else {
        mounts.push(mount("auth", host::AUTH, true));
        json!({"host": LOCAL, "port": component.default_port(), "path": "/healthz"})
    };
    json!({
        "name": component,
        "image": cluster.image(REGISTRY, &format!("{component}:{}", cluster.version.tag())),
        "flags": flags::all(cluster, component.name()),
        // These requests fit on one CPU, together with the temporary copies and the add-ons.
        "cpu": match component {
            Component::ApiServer => "250m",
            Component::ControllerManager => "100m",
            Component::Scheduler => "50m",
        },
        "virtual_address": cluster.virtual_address.filter(|_| component == Component::ApiServer),
        "probe": probe,
        "pre_stop_port": (component == Component::ApiServer).then_some(PRE_STOP_PORT),
        "mounts": mounts,
    })
}
