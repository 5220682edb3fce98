//! What each party cannot do, tried with the credentials that it really has.

use std::thread::sleep;
use std::time::Duration;

use serde_json::json;

use crate::support::{Host, Lab, Load, assert_has};

const LABEL: &str = "node-role.kubernetes.io/control-plane";
const AS_NODE: &str = "command kubectl --kubeconfig /etc/kubernetes/auth/kubelet.kubeconfig";
const AS_TOKEN: &str = "command kubectl --kubeconfig /token";

#[test]
fn no_worker_token_user_or_label_gets_at_the_control_plane() {
    let lab = Lab::new();
    let first = lab.host(2);
    let worker = lab.host(3);
    first.sh("for name in kubelet etcd; do install /usr/bin/sleep /tmp/$name
        systemd-run --unit fake-$name --uid nobody -E ETCD_INITIAL_CLUSTER_STATE=new /tmp/$name 900; done");
    first.start_cluster("");
    first.sh("systemctl is-active kubelet; systemctl is-active fake-kubelet; systemctl is-active fake-etcd");

    a_writer_of_config_maps_changes_nothing_that_runs(&first, &worker);
    root_on_a_worker_stays_a_worker(&first, &worker);
    a_token_gets_only_a_free_name(&first, &worker);
    a_user_has_rights_only_while_a_binding_gives_them(&first);
    the_administrator_needs_its_binding_and_each_component_has_only_its_keys(&first);
}

fn the_administrator_needs_its_binding_and_each_component_has_only_its_keys(first: &Host) {
    let as_admin = "command kubectl --kubeconfig assets/auth/kubeconfig get nodes";
    first.sh(&format!("{as_admin}; kubectl delete clusterrolebinding bootkube:admins"));
    first.until(&format!("{as_admin} 2>&1 | grep Forbidden"));
    first.until("grep '\"verb\":\"delete\".*bootkube:root:node2' /var/log/kubernetes/audit.log");
    first.kubectl("create clusterrolebinding bootkube:admins --clusterrole cluster-admin --group bootkube:admins");
    first.until(as_admin);

    let keys_of = |program: &str| {
        first.sh(&format!("cd /proc/$(pgrep -f '^{program} --')/root/etc/kubernetes; find . -name '*.key' -printf '%f\\n' | sort | xargs"))
    };
    assert_eq!(keys_of("kube-scheduler"), "scheduler.key");
    assert_eq!(keys_of("etcd"), "peer.key server.key");
    assert!(!keys_of("kube-apiserver").contains("ca.key"));
}

fn a_user_has_rights_only_while_a_binding_gives_them(first: &Host) {
    let as_ada = "command kubectl --kubeconfig /ada";
    for signer in ["", "--asset-dir assets"] {
        let said = first.sh(&format!(
            "bootkube kubeconfig --user ada --group dev --group ops {signer} 2>&1 >/ada"
        ));
        assert_has(&first.sh(&format!("{as_ada} auth whoami")), &["ada", "[dev ops "]);
        first.run(&format!("{as_ada} get pods")).fails_with(&["Forbidden"]);
        first.sh(said.lines().last().unwrap());
        first.until(&format!("{as_ada} get pods"));
        first.kubectl("delete clusterrolebinding view-dev");
        first.until(&format!("{as_ada} get pods 2>&1 | grep Forbidden"));
    }
    assert!(!first.kubectl("get csr").contains("bootkube-"));
}

/// The worker joins here.
fn a_writer_of_config_maps_changes_nothing_that_runs(first: &Host, worker: &Host) {
    first.sh("kubectl -n bootkube create serviceaccount app
        kubectl -n bootkube create rolebinding app --clusterrole edit --serviceaccount bootkube:app");
    let token = first.kubectl("-n bootkube create token app");
    let as_app = format!(
        "command kubectl -s {} --certificate-authority assets/tls/ca.crt --token {token}",
        first.url()
    );
    first.sh(&format!(
        "{as_app} -n bootkube create configmap kubelet --from-literal endpoint=https://planted.test"
    ));
    first
        .run(&format!("{as_app} patch revision current --type merge -p {{}}"))
        .fails_with(&["Forbidden"]);

    let token = first.sh("bootkube token create");
    assert!(!token.contains("planted"));
    worker.write("/token", &token);
    worker.sh("bootkube join --kubeconfig /token");
}

fn root_on_a_worker_stays_a_worker(first: &Host, worker: &Host) {
    // Its pods need only exist, and the lab has no registry.
    first.sh("bootkube render --asset-dir flannel
        sed 's|image: .*|image: docker.io/lab/busybox:1|' flannel/manifests/flannel.yaml | kubectl apply -f -");
    let its_pod = "-n kube-flannel get pods --field-selector spec.nodeName=node3 -o jsonpath='{.items[0].metadata.name}'";
    let bound = format!("--bound-object-kind Pod --bound-object-name $({AS_NODE} {its_pod})");
    let uid = format!(
        "--bound-object-uid $({AS_NODE} {})",
        its_pod.replace("metadata.name}", "metadata.uid}")
    );
    worker
        .until(&format!("{AS_NODE} -n kube-flannel create token flannel {bound} {uid} >/flannel"));
    let as_flannel = "--oauth2-bearer $(cat /flannel)";
    let as_node = "--cert /var/lib/kubelet/pki/kubelet-client-current.pem";
    // kubectl would first read the status, which neither may.
    let patch_status = |who: &str, object: &str, patch: serde_json::Value| {
        worker.run(&format!(
            "curl -sS --fail-with-body --cacert /etc/kubernetes/tls/ca.crt {who} -X PATCH -d '{patch}' \
            -H Content-Type:application/merge-patch+json {}/{object}/status || exit 1",
            first.url()
        ))
    };
    let annotation =
        json!({"metadata": {"annotations": {"flannel.alpha.coreos.com/public-ip": "198.18.0.3"}}});
    patch_status(as_flannel, "api/v1/nodes/node3", annotation.clone()).ok();
    patch_status(as_flannel, "api/v1/nodes/node2", annotation)
        .fails_with(&["only the Node that it runs on"]);
    patch_status(as_flannel, "api/v1/nodes/node3", json!({"metadata": {"labels": {LABEL: ""}}}))
        .fails_with(&["label cannot be changed"]);

    // Even with the label, and with names that it has listed for itself.
    first.kubectl(&format!("label node node3 {LABEL}="));
    worker.sh("systemctl stop kubelet");
    for (name, kind) in
        [("kubernetes", "DNS"), ("127.0.0.1", "IP"), ("10.3.0.1", "IP"), ("198.18.0.2", "IP")]
    {
        let addresses =
            json!({"status": {"addresses": [{"type": "InternalDNS", "address": name}]}});
        patch_status(as_node, "api/v1/nodes/node3", addresses).ok();
        let names = format!("-addext subjectAltName={kind}:{name}");
        assert_eq!(
            ask(first, worker, AS_NODE, "node3", &names),
            format!("{name} could pass for the API server")
        );
    }
    worker.sh("systemctl start kubelet");
    first.sh("! grep -rF 198.18.0.3 /var/lib/bootkube --include 'membership*'");
    first.kubectl(&format!("label node node3 {LABEL}-"));

    patch_status(as_node, "apis/bootkube.io/v1/hosts/node2", json!({"status": {"stopped": true}}))
        .fails_with(&["only its own Host"]);
    for change in [
        "patch revision current --type merge -p {}",
        "patch host node3 --type merge -p {}",
        "delete host node2",
    ] {
        worker.run(&format!("{AS_NODE} {change}")).fails_with(&["Forbidden"]);
    }
    let claim =
        json!({"name": "node3", "addresses": ["198.18.0.3"], "recipient": "x", "proof": "00"});
    let record = |name| json!({"apiVersion": "bootkube.io/v1", "kind": "Host", "metadata": {"name": name}, "spec": {"claim": claim}});
    for (name, refusal) in [("joining.node3", "only its own Host"), ("node3", "only the status")] {
        worker
            .run(&format!("echo '{}' | {AS_NODE} create --validate=false -f -", record(name)))
            .fails_with(&[refusal]);
    }

    let revision = worker.sh(&format!("{AS_NODE} get revision current -o json"));
    assert!(!["ca.key", "audit-policy", "secretbox"].iter().any(|word| revision.contains(word)));
    let blob = first.kubectl("get revision current -o jsonpath='{.spec.sealed.sha256}'");
    let chunk = format!("chunk {blob}-0");
    for unlisted in ["chunks", "histories"] {
        worker.run(&format!("{AS_NODE} get {unlisted}")).fails_with(&["Forbidden"]);
    }
    let sealed =
        worker.sh(&format!("{AS_NODE} get {chunk} -o jsonpath='{{.spec.data}}' | base64 -d"));
    assert!(sealed.starts_with("age-encryption.org/v1") && !sealed.contains("ca.key"));
}

fn a_token_gets_only_a_free_name(first: &Host, worker: &Host) {
    let old_binding = "kubectl create clusterrolebinding bootkube:approve-node-client --group system:bootstrappers:bootkube \
        --clusterrole system:certificates.k8s.io:certificatesigningrequests:nodeclient";
    first.sh(old_binding);
    first.until("kubectl get clusterrolebinding bootkube:approve-node-client 2>&1 | grep NotFound");
    assert_eq!(ask(first, worker, AS_TOKEN, "node3", ""), "the node node3 is alive");
    assert_eq!(ask(first, worker, AS_TOKEN, "node2", ""), "the node node2 is alive");
    assert_eq!(ask(first, worker, AS_TOKEN, "node9", ""), "Approved");
    worker.run(&format!("{AS_TOKEN} get chunks")).fails_with(&["Forbidden"]);

    // As when that host has been off for a minute.
    let silent = json!({"status": {"conditions": [{"type": "Ready", "status": "Unknown"}]}});
    first.sh(&format!(
        "systemctl stop kubelet; kubectl patch node node2 --subresource status -p '{silent}'"
    ));
    assert_eq!(ask(first, worker, AS_TOKEN, "node2", ""), "node2 is a control-plane host");
    first.sh("systemctl start kubelet");
    first.until("kubectl -n kube-system logs ds/kube-apiserver --tail 1");
    first.settle();
}

#[test]
#[ignore = "it is too slow for CI: run hack/soak"]
fn moving_the_label_to_a_worker_takes_nothing_down() {
    let lab = Lab::new();
    let [first, worker] = &[2, 3].map(|number| lab.host(number));
    first.start_cluster("");
    worker.write("/token", &first.sh("bootkube token create"));
    worker.sh("bootkube join --kubeconfig /token");
    let load = Load::outside(first, &[&first.url()]);
    first.sh(&format!("kubectl label node node3 {LABEL}=; kubectl label node node2 {LABEL}-"));
    first.until("test -z \"$(kubectl -n kube-system get pods -l k8s-app=kube-apiserver --field-selector spec.nodeName=node2 -o name)\"");
    // Longer than the agent takes to look at the members again.
    sleep(Duration::from_secs(12));
    first
        .run("bootkube status")
        .fails_with(&["kube-apiserver on node2 is temporary", "node3: it is labelled"]);
    first.sh(&format!("kubectl label node node3 {LABEL}-; kubectl label node node2 {LABEL}="));
    first.settle();
    load.stop().assert_none_failed();
}

/// Asks for a node's certificate, for serving if it has `names`. Returns `Approved`, or the refusal.
fn ask(first: &Host, worker: &Host, who: &str, node: &str, names: &str) -> String {
    let (signer, usage) = match names {
        "" => ("kube-apiserver-client-kubelet", "client auth"),
        _ => ("kubelet-serving", "server auth"),
    };
    let request = worker.sh(&format!(
        "openssl req -new -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -keyout /dev/null \
        -subj /O=system:nodes/CN=system:node:{node} {names} | base64 -w0"
    ));
    let spec = json!({"request": request, "signerName": format!("kubernetes.io/{signer}"), "usages": ["digital signature", usage]});
    let object = json!({"apiVersion": "certificates.k8s.io/v1", "kind": "CertificateSigningRequest", "metadata": {"generateName": "a-"}, "spec": spec});
    let name = worker.sh(&format!("echo '{object}' | {who} create --validate=false -o name -f -"));
    let verdict = format!(
        "kubectl get {name} -o jsonpath='{{.metadata.annotations.bootkube\\.io/refused}}{{..conditions[0].type}}' | grep ."
    );
    first.until(&verdict);
    first.sh(&verdict)
}
