//! Where hosts get their images and programs: a private registry, an air-gap file, a newer runtime.

use serde_json::json;

use crate::support::mirror::{PROGRAMS, checksum_of};
use crate::support::{
    Clients, Host, Lab, MIRROR, Project, Site, assert_has, bootkube, lab, lab_dir, registry, run,
    version,
};
use crate::upgrades::{VERSIONS, assert_all_calls_were_answered, serve_and_call};

const TWO_HOSTS: [(&str, &str); 2] = [("node2", "control-plane"), ("node5", "worker")];
const PODS: &str = "pgrep -l '^(kube-|etcd$|coredns|httpd)' | sort";
const IMAGES: &str = "ctr -n k8s.io images";
const RUNTIMES: &str = "get nodes -o jsonpath='{..containerRuntimeVersion}'";

fn with_no_image(host: Host) -> Host {
    host.sh("rm -r /var/lib/containerd");
    host
}

/// The pod's image is on the host, but the kubelet must ask the registry for it all the same.
#[track_caller]
fn assert_pulls(first: &Host, node: &Host) {
    let placed = json!({"spec": {"nodeName": node.name(), "terminationGracePeriodSeconds": 0}});
    first.sh(&format!(
        "kubectl run puller --image docker.io/lab/busybox:1 --image-pull-policy Always --overrides '{placed}'
        kubectl wait --for=condition=Ready pod/puller --timeout=90s; kubectl delete pod puller"
    ));
}

#[test]
fn hosts_with_no_image_pull_from_a_private_registry_through_a_new_password_and_a_recovery() {
    let lab = Lab::new();
    let site = &mut Site::new(&lab);
    let hosts @ [first, worker] = [2, 5].map(|number| with_no_image(site.machine(number)));
    let _servers = (
        lab.mirror(&first),
        registry::serve(&lab, &mut site.project, &[&version()], "first-secret"),
    );
    site.list(&TWO_HOSTS);
    registry::log_in(&site.project.desk, "wrong-secret");
    site.apply("").fails_with(&["cannot pull registry.k8s.io/", "401 Unauthorized"]);
    registry::log_in(&site.project.desk, "first-secret");
    site.apply("").ok();
    first.serve("web", &worker);
    first.resolves_names();
    first.settle();
    first.until_dns_is_on(2);
    first.sh("bootkube token create >/token");
    first
        .run("KUBECONFIG=/token command kubectl -n kube-system get secret bootkube-registries")
        .fails_with(&["Forbidden"]);

    let pods = || hosts.map(|host| host.sh(PODS));
    let before = pods();
    registry::log_in(&site.project.desk, "wrong-secret");
    site.apply("").fails_with(&["401 Unauthorized", "undone"]);
    assert_pulls(&first, &first);

    registry::accept(&site.project.desk, "second-secret");
    registry::log_in(&site.project.desk, "second-secret");
    let applied = site.apply("");
    let seen = applied.stderr.clone()
        + &applied.ok()
        + &first.sh(
            "bootkube history; journalctl -u bootkube-agent; kubectl get revisions,hosts -o yaml",
        );
    assert!(!seen.contains("second-secret"));
    hosts.iter().for_each(|host| assert_pulls(&first, host));
    assert_eq!(pods(), before);
    assert_eq!(site.diff().ok(), "");

    first.sh("bootkube backup --output /backup");
    first.copy_to(&worker, "/backup");
    first.lab("destroy", &[]).ok();
    let first = with_no_image(lab.stock(2, "bare"));
    worker.copy_to(&first, "/backup");
    first.sh("bootkube recover --from /backup --prepare-host");
    assert_pulls(&first, &first);
}

#[test]
fn start_and_user_data_take_an_air_gap_file_that_a_killed_run_had_begun() {
    let lab = Lab::new();
    let [first, worker] = [2, 3].map(|number| with_no_image(lab.stock(number, "bare")));
    let mut project = Project::new(&lab, 4, &first.url());
    let servers =
        (lab.mirror(&first), registry::serve(&lab, &mut project, &[&version()], "a-secret"));
    project.config["programs"] = PROGRAMS.clone();
    project.render();
    let airgap = format!(
        "'{}' airgap --mirror {MIRROR} --image docker.io/lab/busybox:1 --output www/site.tar",
        bootkube()
    );
    project.run(&format!(
        "mkdir www; {airgap} & until [[ $(find www/site.tar.partial -name '*.tar' -printf '%k' 2>&-) -gt 5000 ]]; do kill -0 $!; sleep 0.01; done
        kill -KILL $!; ! wait $!; test ! -e www/site.tar; {airgap}; test $(ls www) = site.tar"
    )).ok();
    drop(servers);
    for host in [first, worker] {
        host.lab("install", &["iptables", "nftables"]).ok();
    }

    first.put(&project.desk.path("assets"), "/assets");
    first.put(&project.desk.path("www/site.tar"), "/site.tar");
    first.sh("ip route del default; : >/etc/resolv.conf; bootkube start --prepare-host --mirror site.tar");
    let www = project.desk.path("www");
    let _server = lab.serve_folder(&www, 8001);
    project.desk.sh("bootkube userdata --format cloud-init --role worker --mirror http://198.18.0.1:8001/site.tar >config");
    worker.lab("provision", &[project.desk.path("config").to_str().unwrap()]).ok();
    worker.until("test -e /etc/bootkube/finished");
    first.serve("web", &worker);
    first.resolves_names();
}

#[test]
#[ignore = "it is too slow for CI: run hack/soak"]
fn a_site_with_no_network_boots_from_one_file_and_upgrades_from_another() {
    let lab = Lab::new();
    let site = &mut Site::new(&lab);
    let hosts @ [first, _] = [2, 5].map(|number| with_no_image(site.machine(number)));
    let servers = (
        lab.mirror(&first),
        registry::serve(&lab, &mut site.project, &["1.33.4", "1.34.3"], "a-secret"),
    );
    site.list(&TWO_HOSTS);
    for version in ["1.34.3", "1.33.4"] {
        site.project.config["kubernetes-version"] = version.into();
        site.project.write_config();
        site.project.run(&format!("bootkube airgap --config cluster.yaml --image docker.io/lab/busybox:1 --output {version}.tar")).ok();
    }
    drop(servers);
    site.project.desk.sh("head -c 50M 1.34.3.tar >cut.tar; cp 1.34.3.tar damaged.tar
        printf damage | dd of=damaged.tar bs=1 seek=$(($(stat -c %s damaged.tar) - 9000000)) conv=notrunc");
    for host in hosts {
        host.sh("ip route del default; : >/etc/resolv.conf");
    }
    site.project.config["registries"] = json!(null);
    site.project.config["mirror"] = "1.33.4.tar".into();
    site.apply("").fails_with(&["iptables", "nftables"]);
    hosts.iter().for_each(|host| drop(host.lab("install", &["iptables", "nftables"]).ok()));
    site.apply("").ok();
    first.kubectl("taint node node2 node-role.kubernetes.io/control-plane-");
    serve_and_call(&first);
    first.settle();
    let clients = Clients::with(&first, &first.url(), &site.project.desk.path("assets/tls"));

    site.project.config["kubernetes-version"] = "1.34.3".into();
    for (file, words) in
        [("1.33.4.tar", "lacks"), ("cut.tar", "is cut off"), ("damaged.tar", "is damaged")]
    {
        site.project.config["mirror"] = file.into();
        site.apply("").fails_with(&[file, words]);
        assert_has(&first.kubectl("get --raw /version"), &["v1.33.4"]);
    }
    site.project.config["mirror"] = "1.34.3.tar".into();
    site.apply("").ok();
    clients.assert_none_failed();
    assert_all_calls_were_answered(&first);
    assert_eq!(first.kubectl(VERSIONS), "v1.34.3 v1.34.3");
    assert_eq!(site.diff().ok(), "");
}

#[test]
#[ignore = "it needs Debian's testing suite: run hack/soak"]
fn containerd_goes_to_version_2_under_running_pods_and_one_that_crashes_is_put_back() {
    let newer = run(&mut lab(&["newer-containerd"])).ok();
    let lab = Lab::new();
    let site = &mut Site::new(&lab);
    let hosts @ [first, worker] = [2, 5].map(|number| site.machine(number));
    let _mirror = lab.mirror(&first);
    site.list(&TWO_HOSTS);
    site.apply("").ok();
    first.serve("web", &worker);
    first.settle();
    first.until_dns_is_on(2);
    let pods = || hosts.map(|host| host.sh(PODS));
    let (before, older) = (pods(), first.kubectl(RUNTIMES));
    let clients = Clients::with(&first, &first.url(), &site.project.desk.path("assets/tls"));
    let mut go_to = |version: &str| {
        let sha256 = checksum_of(&format!("containerd/*/*/*/v{version}/*"));
        site.project.config["programs"]["containerd"] =
            json!({"version": version, "sha256": sha256});
        site.apply("")
    };

    let folder =
        format!("{}/cache/mirror/containerd/containerd/releases/download/v2.0.99", lab_dir());
    lab.outside(&format!(
        r#"mkdir -p {folder}; cd {folder}
        printf '#!/bin/sh\ntest "$1" = --version && echo containerd 2.0.99 || {{ echo it crashes >&2; exit 2; }}\n' >containerd
        tar --remove-files --mode 755 -czf containerd-static-2.0.99-linux-$(dpkg --print-architecture).tar.gz containerd"#
    )).ok();
    go_to("2.0.99").fails_with(&["it crashes"]);
    hosts
        .iter()
        .for_each(|host| assert_has(&host.sh("ctr version"), &["Server:\n  Version:  1.7"]));
    assert_eq!((pods(), first.kubectl(RUNTIMES)), (before.clone(), older));

    assert_has(&go_to(&newer).ok(), &[&format!("+node5: containerd {newer}")]);
    first.until(&format!("test $(kubectl {RUNTIMES} | grep -o //{newer} | wc -l) = 2"));
    clients.assert_none_failed();
    assert_eq!(pods(), before);
    first.serve("client", &worker);
    first.call("client", "web");
    assert_eq!(site.diff().ok(), "");

    // A containerd 2 that was never a containerd 1 has another format of configuration.
    let newcomer = with_no_image(site.machine(6));
    let _registry = registry::serve(&lab, &mut site.project, &[&version()], "a-secret");
    site.list(&[TWO_HOSTS[0], TWO_HOSTS[1], ("node6", "worker")]);
    let before = pods();
    site.apply("").ok();
    [first, worker, newcomer].iter().for_each(|host| assert_pulls(&first, host));
    assert_eq!(pods(), before);
}

#[test]
#[ignore = "it is too slow for CI: run hack/soak"]
fn the_control_planes_images_outlast_disk_pressure_and_a_lost_one_keeps_the_api_server_in_place() {
    let lab = Lab::new();
    let host = lab.host(2).steady_cluster("");
    let api_server = format!("registry.k8s.io/kube-apiserver:v{}", version());
    let pod = || {
        host.kubectl(
            "-n kube-system get pods -l k8s-app=kube-apiserver -o jsonpath='{..metadata.name}'",
        )
    };
    let before = pod();
    host.sh(&format!("{IMAGES} rm {api_server} $({IMAGES} ls | grep $({IMAGES} ls name=={api_server} | awk 'NR == 2 {{ print $3 }}') | cut -d' ' -f1)"));
    host.until(&format!("bootkube status 2>&1 | grep 'lacks the image {api_server}'"));
    host.until("kubectl -n kube-system get pods -l bootkube.io/held -o name | grep .");
    host.add_flag("kube-apiserver", "--event-ttl=2h");
    host.until("kubectl -n kube-system get events | grep 'FailedDelete.*kube-apiserver'");
    assert_eq!(pod(), before);
    host.lab("load", &[]).ok();
    host.until_kept("kube-apiserver", "--event-ttl=2h");

    host.lab("load", &["1.33.4"]).ok();
    let config = "/etc/kubernetes/kubelet/config.yaml";
    host.sh(&format!("cp {config} /config; echo 'evictionHard: {{imagefs.available: 99.9%}}\nimageMinimumGCAge: 1s' >>{config}; systemctl restart kubelet"));
    host.until(&format!("! {IMAGES} ls -q | grep v1.33.4"));
    host.until("kubectl get nodes -o jsonpath='{..taints}' | grep disk-pressure");
    host.sh("sed -i 's/kube-proxy:v[0-9.]*/kube-proxy:next/' assets/manifests/kube-proxy.yaml");
    host.run("bootkube apply --yes --force --timeout 1m").fails_with(&[
        "nothing was changed",
        "node2 cannot pull images",
        "DiskPressure",
    ]);
    host.kubectl(
        "-n kube-system set image ds/kube-scheduler '*=registry.k8s.io/kube-scheduler:absent'",
    );
    host.until("bootkube status 2>&1 | grep absent");
    host.cut_power();
    host.until("kubectl get --raw /readyz; pgrep -x kube-scheduler; pgrep kube-controller");
    host.sh(&format!("cp /config {config}; systemctl restart kubelet"));
    host.kubectl("-n kube-system rollout undo ds/kube-scheduler");
    host.until("pod=$(kubectl -n kube-system get pods -l k8s-app=kube-scheduler -o jsonpath='{..ready}'); test $pod = true");
}
