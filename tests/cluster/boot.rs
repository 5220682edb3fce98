//! The first boot.

use std::process::Stdio;
use std::time::{Duration, Instant, SystemTime, UNIX_EPOCH};

use crate::support::{Host, Lab, Load, assert_has, eventually};

const ETCDCTL: &str = "etcdctl --cacert /assets/tls/etcd-client-ca.crt --cert /assets/tls/etcd-client.crt --key /assets/tls/etcd-client.key";
/// A fingerprint of all that `start` could change.
const STATE: &str = "find /etc/kubernetes /etc/systemd/system /opt/bin /assets /var/lib/bootkube/host.json -type f -printf '%p %T@\n' | sort
    kubectl get ds,deploy,svc,secret -A -o jsonpath='{.items[*].metadata.generation}'; pgrep 'kubelet|kube-apiserver|bootkube'";

#[track_caller]
fn assert_handed_over(host: &Host) {
    let ready = host.kubectl(
        "-n kube-system get ds -l tier=control-plane -o jsonpath='{.items[*].status.numberReady}'",
    );
    assert_eq!(ready, "1 1 1");
    assert!(!host.kubectl("get pods -A -o name").contains("bootstrap"));
    assert_eq!(host.sh("ls /etc/kubernetes/manifests | grep -c bootstrap || true"), "0");
    assert_eq!(host.sh("pgrep -c kube-apiserver"), "1");
}

/// The address that a pod sees when a machine outside the cluster calls its Service through `host`.
fn seen_from_outside(lab: &Lab, host: &Host) -> String {
    let service = host.kubectl("get service web -o jsonpath='{.spec.clusterIP}'");
    let call = format!(
        "ip route replace {service} via {}; curl -sS --noproxy '*' -m 2 http://{service}/cgi-bin/me",
        host.address()
    );
    eventually("the Service answers", || lab.outside(&call).succeeded());
    lab.outside(&call).ok().replace("::ffff:", "").replace(['[', ']'], "")
}

#[test]
fn the_two_commands_give_a_self_hosted_cluster_and_a_third_changes_nothing() {
    let lab = Lab::new();
    let host = lab.host(2);
    host.render(
        "--service-cidr 10.3.0.0/24 --pod-cidr 10.2.0.0/16 --api-servers https://127.0.0.1:6443",
    );
    let said = host.sh("bootkube start --asset-dir assets 2>&1");
    println!("{said}");
    assert!(said.contains("The cluster is up") && !said.contains("does not work"));
    assert_handed_over(&host);
    let node = host.kubectl("get node node2 -o jsonpath='{.metadata.labels} {.spec.taints}'");
    assert_eq!(node.matches("node-role.kubernetes.io/control-plane").count(), 2, "{node}");

    host.kubectl("apply --server-side --force-conflicts --dry-run=server --validate=strict -f assets/manifests -f assets/static-manifests");
    // The lab has no image of flannel, so only the API checks its manifests.
    host.sh("bootkube render --asset-dir other; kubectl create namespace kube-flannel
        kubectl apply --server-side --dry-run=server --validate=strict -f other/manifests/flannel.yaml");
    host.sh("kubectl --kubeconfig assets/auth/kubeconfig get nodes");
    let anonymous = |path| {
        host.sh(&format!(
            "curl -s --cacert assets/tls/ca.crt -o /dev/null -w '%{{http_code}}' {}{path}",
            host.url()
        ))
    };
    assert_eq!(["/readyz", "/version", "/api"].map(anonymous), ["200", "401", "401"]);
    host.sh("grep -q kube-apiserver /var/log/kubernetes/audit.log*");

    let before = host.sh(STATE);
    assert_has(&host.sh("bootkube start 2>&1"), &["nothing was changed"]);
    assert_eq!(host.sh(STATE), before);
    host.run("bootkube start --asset-dir other").fails_with(&["another CA", "bootkube reset"]);
}

#[test]
fn a_bridge_cluster_works_and_its_handover_loses_no_request() {
    let lab = Lab::new();
    let host = lab.host(2);
    let _dns = lab.serve(&["dns", "db.lab.test=192.0.2.7"]);
    host.render(
        "--service-cidr 10.87.116.64/26 --pod-cidr 172.20.0.0/20 --cluster-domain corp.internal --stub-domain lab.test=198.18.0.1",
    );
    let mut start = host
        .command(&["bootkube", "start", "--no-taint", "--required-pods", "kube-system/coredns"])
        .spawn()
        .unwrap();
    host.until(&format!("curl -fsS --cacert assets/tls/ca.crt {}/readyz", host.url()));
    let loads =
        [Load::outside(&host, &[&host.url()]), Load::on(&host, &["https://127.0.0.1:6443"])];
    let pause = longest_controller_pause(&host, || start.try_wait().unwrap().is_some());
    assert!(start.wait().unwrap().success());
    loads.map(Load::stop).iter().for_each(|tally| tally.assert_none_failed());
    println!("controllers paused for {pause:.1} s");
    assert!(pause <= 5.0, "controllers paused for {pause} s");
    assert_handed_over(&host);

    host.kubectl("wait --for=condition=Ready node/node2");
    host.serve("web", &host);
    host.serve("client", &host);
    let client = &host.pod_addresses("client")[0];
    assert!(client.starts_with("172.20.0."), "{client}");
    assert_has(
        &host.kubectl("exec client -- cat /etc/resolv.conf"),
        &["nameserver 10.87.116.74", "svc.corp.internal"],
    );
    assert_eq!(
        &host.call("client", "web.default.svc.corp.internal"),
        client,
        "a pod is not masqueraded"
    );
    assert_eq!(seen_from_outside(&lab, &host), "172.20.0.1", "a client outside the pod range is");
    assert_eq!(host.kubectl("logs web"), "serving");
    assert_has(&host.kubectl("exec client -- nslookup -type=a db.lab.test."), &["192.0.2.7"]);
    host.sh("for pod in $(kubectl -n kube-system get pods -l k8s-app=kube-dns -o jsonpath='{..podIP}'); do
        curl -fsS $pod:9153/metrics; done | grep 'coredns_dns_requests_total.*zone=\"lab.test.\"'");

    host.kubectl("create secret generic plans --from-literal=plan=attack-at-dawn");
    let read = format!(
        "{ETCDCTL} --endpoints https://10.87.116.79:2379 get /registry/secrets/default/plans"
    );
    host.until(&read);
    let stored = host.sh(&read);
    assert!(stored.contains("k8s:enc:secretbox") && !stored.contains("attack-at-dawn"));
    let as_node = "etcdctl --cacert /assets/tls/etcd-client-ca.crt --cert /etc/kubernetes/tls/kubelet.crt --key /etc/kubernetes/tls/kubelet.key";
    host.run(&format!("{as_node} --command-timeout 1s --endpoints https://127.0.0.1:2379 get /"))
        .fails_with(&["Error"]);
}

/// Scales a ReplicaSet again and again, and returns the longest wait for its controller to notice.
/// It starts once the first leader works, and ends once `is_over` has held for one more round.
fn longest_controller_pause(host: &Host, mut is_over: impl FnMut() -> bool) -> f64 {
    let script = r#"
import json, ssl, sys, select, time, urllib.request
tls = ssl.create_default_context(cafile="/assets/tls/ca.crt")
tls.load_cert_chain("/assets/tls/admin.crt", "/assets/tls/admin.key")
def call(method, path="/probe", body=None, kind="application/merge-patch+json"):
    url = "https://127.0.0.1:6443/apis/apps/v1/namespaces/default/replicasets" + path
    request = urllib.request.Request(url, body and json.dumps(body).encode(), {"Content-Type": kind}, method=method)
    return json.load(urllib.request.urlopen(request, context=tls))
labels = {"labels": {"app": "probe"}}
template = {"metadata": labels, "spec": {"containers": [{"name": "c", "image": "none"}]}}
spec = {"replicas": 0, "selector": {"matchLabels": labels["labels"]}, "template": template}
call("POST", "", {"metadata": {"name": "probe"}, "spec": spec}, "application/json")
waits = []
for round in range(1, 600):
    is_last = select.select([sys.stdin], [], [], 0.3)[0]
    began, generation = time.time(), call("PATCH", body={"spec": {"minReadySeconds": round}})["metadata"]["generation"]
    while call("GET")["status"].get("observedGeneration") != generation and time.time() < began + 60:
        time.sleep(0.2)
    waits.append(time.time() - began)
    if is_last:
        break
print(max(waits[1:]))"#;
    let probe = host
        .command(&["python3", "-c", script])
        .stdin(Stdio::piped())
        .stdout(Stdio::piped())
        .spawn()
        .unwrap();
    eventually("start has ended", &mut is_over);
    String::from_utf8(probe.wait_with_output().unwrap().stdout).unwrap().trim().parse().unwrap()
}

#[test]
#[ignore = "it is too slow for CI: run hack/soak"]
fn a_hand_edited_service_range_reaches_the_cluster_with_nftables_on_1_33() {
    let lab = Lab::new();
    let host = lab.host_with(2, "1.33.4");
    host.render(
        "--proxy-mode nftables --kubernetes-version v1.33.4 --api-servers https://198.18.0.2:1443",
    );
    host.sh("sed -i 's/10\\.3\\.0\\./10.77.0./' assets/manifests/kube-apiserver.yaml");
    host.run("bootkube start")
        .fails_with(&["manifests/kube-apiserver.yaml", "manifests/kube-controller-manager.yaml"]);
    host.sh("test ! -e /etc/kubernetes; test ! -e /var/lib/bootkube");

    host.sh("sed -i 's/10\\.3\\.0\\./10.77.0./' assets/manifests/* assets/kubelet/*; bootkube start --no-taint");
    assert_handed_over(&host);
    assert_has(&host.kubectl("get --raw /version"), &["v1.33.4"]);
    assert_eq!(host.kubectl("get service kubernetes -o jsonpath='{.spec.clusterIP}'"), "10.77.0.1");
    host.serve("web", &host);
    host.serve("client", &host);
    assert_eq!(host.call("client", "web"), host.pod_addresses("client")[0]);
    assert_eq!(seen_from_outside(&lab, &host), "10.2.0.1");
    host.sh("nft list table ip kube-proxy; curl -fsS --cacert assets/tls/ca.crt https://10.77.0.1/readyz");
    host.until(&format!("{ETCDCTL} --endpoints https://10.77.0.15:2379 endpoint health"));
}

#[test]
#[ignore = "it is too slow for CI: run hack/soak"]
fn an_external_etcd_and_no_masquerade_rule_on_1_32() {
    let lab = Lab::new();
    let host = lab.host_with(2, "1.32.3");
    let etcd = lab.host(3);
    // Another render is a handy source of an etcd CA, and of a server certificate for that address.
    etcd.sh("bootkube render --asset-dir theirs --service-cidr 198.18.0.0/27; ip addr add 198.18.0.15/24 dev eth0
        systemd-run etcd --data-dir /var/lib/theirs --listen-client-urls https://198.18.0.15:2379 \
            --advertise-client-urls https://198.18.0.15:2379 --client-cert-auth --trusted-ca-file /theirs/tls/etcd/ca.crt \
            --cert-file /theirs/tls/etcd/server.crt --key-file /theirs/tls/etcd/server.key");
    etcd.copy_to(&host, "/theirs");
    host.start_cluster(
        "--kubernetes-version v1.32.3 --no-proxy-cluster-cidr --key-algorithm rsa-2048 --etcd-servers https://198.18.0.15:2379 \
         --etcd-ca-path theirs/tls/etcd/ca.crt --etcd-certificate-path theirs/tls/etcd-client.crt --etcd-private-key-path theirs/tls/etcd-client.key",
    );
    assert_handed_over(&host);
    assert_has(&host.kubectl("get --raw /version"), &["v1.32.3"]);
    assert_eq!(host.sh("pgrep -c etcd || true"), "0");
    host.sh(&format!("{ETCDCTL} --endpoints https://198.18.0.15:2379 get --keys-only /registry/minions/node2 | grep node2"));
    assert_has(&host.sh("bootkube status"), &["external"]);

    host.serve("web", &host);
    assert_eq!(seen_from_outside(&lab, &host), "198.18.0.1");
    assert!(!host.sh("iptables-save -t nat").contains("! -s 10.2.0.0/16"));

    host.until("bootkube status | grep 'The last backup'");
    let backups = "/var/backups/bootkube";
    assert_has(&host.sh(&format!("bootkube backup --verify {backups}")), &["etcd is external"]);
    host.copy_to(&etcd, backups);
    host.lab("destroy", &[]).ok();
    let host = lab.host_with(2, "1.32.3");
    etcd.copy_to(&host, backups);
    host.sh(&format!("bootkube recover --from {backups}"));
    host.settle();
    host.serve("new", &host);
    host.call("new", "web");
}

#[test]
#[ignore = "it is too slow for CI: run hack/soak"]
fn an_ipv6_only_cluster_boots() {
    let lab = Lab::new();
    let host = lab.host(2);
    host.sh("ip -4 addr flush dev eth0; echo 'nameserver fd00:18::1' >/etc/resolv.conf");
    host.start_cluster("--pod-cidr fd00:2::/56 --service-cidr fd00:3::/108 --api-servers 'https://[fd00:18::2]:6443'");
    assert_handed_over(&host);
    host.serve("web", &host);
    host.serve("client", &host);
    assert_has(&host.kubectl("exec client -- cat /etc/resolv.conf"), &["nameserver fd00:3::a"]);
    assert_eq!([host.call("client", "web")], host.pod_addresses("client")[..]);
    host.until(&format!("{ETCDCTL} --endpoints 'https://[fd00:3::f]:2379' endpoint health"));
}

#[test]
fn the_users_manifests_go_in_whatever_their_order_and_a_rejected_one_is_reported() {
    let lab = Lab::new();
    let host = lab.host(2);
    host.render("--service-cidr 10.3.0.0/27 --token-ttl 1h");
    let service = |n| {
        format!(
            "---\n{{apiVersion: v1, kind: Service, metadata: {{name: s{n}}}, spec: {{ports: [{{port: 80}}]}}}}\n"
        )
    };
    host.write("/assets/manifests/a-services.yaml", &(0..20).map(service).collect::<String>());
    host.write("/assets/manifests/a/widget.yml", "\u{feff}apiVersion: example.test/v1\r\nkind: Widget\r\nmetadata: {name: w, namespace: late}\r\n---\r\n");
    host.write("/assets/manifests/z.yaml", include_str!("fixtures/definitions.yaml"));
    host.write(
        "/assets/manifests/bad.yaml",
        "{apiVersion: v1, kind: ConfigMap, metadata: {name: bad}, dta: {}}",
    );

    host.run("bootkube start --strict").fails_with(&["ConfigMap bad in manifests/bad.yaml", "dta"]);
    assert_eq!(host.kubectl("get ds -A -o name"), "", "--strict stops at once");
    host.run("bootkube start")
        .fails_with(&["ConfigMap bad in manifests/bad.yaml", "rejected 1 of"]);
    assert_handed_over(&host);
    host.sh("sed -i s/dta/data/ assets/manifests/bad.yaml; bootkube start; kubectl -n default get configmap bad; kubectl -n late get widget w");

    assert_eq!(host.kubectl("get services -o name").lines().count(), 21);
    assert_eq!(
        host.kubectl(
            "-n kube-system get service kube-dns kube-etcd -o jsonpath='{.items[*].spec.clusterIP}'"
        ),
        "10.3.0.10 10.3.0.15"
    );
    assert_eq!(host.kubectl("-n late get deploy modes -o jsonpath='{..defaultMode}'"), "420");
    let expiry: u64 = host.sh("date +%s -d $(kubectl -n kube-system get secrets -o jsonpath='{..data.expiration}' | base64 -d)").parse().unwrap();
    let left = expiry - SystemTime::now().duration_since(UNIX_EPOCH).unwrap().as_secs();
    assert!((3300..3600).contains(&left), "the token has {left} s left");
}

#[test]
fn start_reports_every_problem_of_a_host_and_finishes_after_any_failure() {
    let lab = Lab::new();
    let host = lab.host(2);
    host.render("--pod-cidr 10.2.0.0/16 --extra-arg kube-apiserver=--event-ttl=never");
    host.sh(
        "systemctl stop containerd; mv /usr/local/bin/kubelet /; ip addr add 10.2.3.4/32 dev eth0
        systemd-run --unit squatter python3 -m http.server --bind 127.0.0.1 6443",
    );
    host.until("ss -ltn | grep -q :6443");
    host.run("bootkube start").fails_with(&[
        "no container runtime",
        "no kubelet",
        "port 6443 is in use",
        "contains 10.2.3.4",
    ]);
    host.run("cp -r assets /tmp; chown -R nobody /tmp/assets; runuser -u nobody -- bootkube start --asset-dir /tmp/assets").fails_with(&["needs root"]);
    host.sh("test ! -e /etc/kubernetes; test ! -e /var/lib/bootkube; test ! -e /opt/bin");
    host.sh("systemctl stop squatter; systemctl start containerd; mv /kubelet /usr/local/bin; ip addr del 10.2.3.4/32 dev eth0");

    host.run("bootkube start --timeout 1s").fails_with(&["gave up on the API after 1s"]);
    eventually("start names the bad flag", || {
        let failed = host.run("bootkube start --timeout 2s").stderr;
        failed.contains("invalid duration")
            && failed.contains("correct manifests/kube-apiserver.yaml")
    });
    host.sh("sed -i /event-ttl/d assets/manifests/kube-apiserver.yaml");
    for (signal, step) in
        [("KILL", "starting the agent"), ("INT", "the API is ready"), ("KILL", "applied")]
    {
        host.sh(&format!(
            "set -m; : >/run/steps; bootkube start >/run/steps 2>&1 & timeout 90 sh -c \"until grep -q '{step}' /run/steps; do sleep 0.02; done\"
            kill -{signal} $!; ! wait $!"
        ));
    }
    host.sh("bootkube start");
    assert_handed_over(&host);
}

#[test]
#[ignore = "it is too slow for CI: run hack/soak"]
fn start_fails_while_its_own_network_or_dns_cannot_work_and_waits_for_a_slow_one() {
    let lab = Lab::new();
    let host = lab.host(2);
    host.render("");
    host.sh("cp -r assets/manifests /good; cd assets/manifests
        sed -i 's|image: .*|image: example.test/late:1|' bridge.yaml
        sed -i 's|^\\( *\\)errors|\\1nonsense|' coredns-config.yaml");
    let began = Instant::now();
    host.run("bootkube start").fails_with(&[
        "the pod network does not work",
        "cannot get its image example.test/late:1",
        "manifests/bridge.yaml",
    ]);
    // The host is cured, and the manifest stays as it is.
    host.sh("ctr -n k8s.io images tag $(grep -Pom1 'image: \"?\\K[^\"]+' /good/bridge.yaml) example.test/late:1");
    host.run("bootkube start").fails_with(&["DNS does not work", "exited with status 1"]);
    assert!(began.elapsed() < Duration::from_secs(300), "neither waits out its timeout");

    let delay = r#"      initContainers: [{name: a, image: docker.io/lab/busybox:1, command: [sleep, "50"]}]"#;
    host.sh(&format!("cp /good/coredns-config.yaml assets/manifests; echo '{delay}' >>assets/manifests/coredns.yaml
        kubectl -n kube-system delete deployment coredns --cascade=foreground"));
    assert_has(&host.sh("bootkube start 2>&1"), &["still waiting for DNS", "The cluster is up"]);
    host.kubectl("-n kube-system get pods -l k8s-app=kube-dns | grep 1/1");
    assert_has(&host.sh("bootkube start 2>&1"), &["nothing was changed"]);
}

#[test]
#[ignore = "it is too slow for CI: run hack/soak"]
fn a_kubelet_that_the_operator_runs_is_used_as_it_is() {
    let lab = Lab::new();
    let host = lab.host(2);
    host.render("");
    host.sh("mkdir -p /srv/pods; sed 's|/etc/kubernetes/manifests|/srv/pods|; s|/etc/kubernetes/tls|/assets/tls|' assets/kubelet/config.yaml >/srv/kubelet.yaml
        systemd-run --unit theirs kubelet --config /srv/kubelet.yaml --hostname-override their-name \
            --bootstrap-kubeconfig /assets/auth/kubeconfig-kubelet --kubeconfig /srv/kubeconfig");
    host.until("test -e /var/lib/kubelet/pods");
    let kubelet = host.sh("pgrep kubelet");
    host.sh("bootkube start; test ! -e /etc/systemd/system/kubelet.service; test -e /srv/pods/etcd.yaml");
    assert_eq!(host.sh("pgrep kubelet"), kubelet);
    assert_eq!(
        host.kubectl("get nodes -l node-role.kubernetes.io/control-plane -o name"),
        "node/their-name"
    );
    assert_handed_over(&host);
}

#[test]
#[ignore = "it is too slow for CI: run hack/soak"]
fn a_kubelet_that_had_to_wait_long_for_the_api_is_restarted_to_end_its_back_off() {
    let lab = Lab::new();
    let host = lab.host(2);
    host.render("");
    // As slow as a pull of etcd's image.
    let delay =
        r#"  initContainers: [{name: a, image: docker.io/lab/busybox:1, command: [sleep, "25"]}]"#;
    host.sh(&format!("echo '{delay}' >>assets/static-manifests/etcd.yaml"));
    println!("{}", host.sh("bootkube start 2>&1"));
    assert_eq!(host.sh("journalctl -u kubelet | grep -c 'Started kubelet.service'"), "2");
    assert_handed_over(&host);
}
