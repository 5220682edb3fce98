//! Hosts as their distribution ships them, and what `--prepare-host` makes of them.

use std::net::{TcpListener, TcpStream};
use std::path::Path;
use std::process::Command;
use std::thread::sleep;
use std::time::Duration;

use crate::support::events::API_SERVER;
use crate::support::mirror::{FROM_MIRROR, RUNTIME};
use crate::support::{Host, Lab, Load, MIRROR, Server, assert_has, eventually, lab, run, version};

const ENDPOINT: &str = "--api-servers https://api.lab.test:6443";
const NAME: &str = "api.lab.test=198.18.0.2";
const CONFIG: &str = "/etc/containerd/config.toml";
const DROP_IN: &str = "/etc/containerd/conf.d/registry.toml";
const FORWARDING: &str = "/proc/sys/net/ipv4/ip_forward";

fn prepared(command: &str) -> String {
    format!("bootkube {command} --prepare-host {} 2>&1", *FROM_MIRROR)
}

/// Replaces the host's bootkube with the static one.
fn give_release(host: &Host) {
    let release = std::env::var("BOOTKUBE_RELEASE").expect("hack/soak sets this");
    host.put(Path::new(&release), "/usr/local/bin/bootkube");
}

/// Gives containerd a private drop-in behind a link. It replaces all of CRI's settings, and has a key
/// with which CRI does not load. Returns a script that prints all that must be kept of it.
fn add_private_drop_in(host: &Host) -> String {
    host.write(
        "/srv/registry.toml",
        "[plugins.'io.containerd.grpc.v1.cri']\nsystemd_cgroup = true\ncni.bin_dir = '/usr/lib/cni'\n\
        registry.configs.'registry.lab.test'.auth = {username = 'ada', password = 'hunter2'}\n",
    );
    host.sh(&format!(
        "chown 12:34 /srv/registry.toml; chmod 640 /srv/registry.toml
        mkdir /etc/containerd/conf.d; ln -s /srv/registry.toml {DROP_IN}
        sed -i '1i imports = [\"conf.d/*.toml\"]' {CONFIG}; systemctl restart containerd"
    ));
    format!("readlink {DROP_IN}; stat -Lc '%a %u %g' {DROP_IN}; grep hunter2 {DROP_IN}")
}

#[test]
fn a_bare_host_with_one_cpu_boots_and_a_debian_worker_joins_it_by_name() {
    let lab = Lab::new();
    let first = lab.stock(2, "bare");
    let worker = lab.stock(3, "debian");
    let _servers = [lab.mirror(&first), lab.serve(&["dns", NAME])];
    first.sh("echo \"patches: [{kind: KubeletConfiguration, patch: {systemReserved: {cpu: '$(($(nproc) - 1))'}}}]\" >one-cpu");
    first.render(&format!("{ENDPOINT} --config one-cpu"));
    first.run("bootkube start").fails_with(&[
        "no container runtime",
        "no kubelet",
        "CNI plugins",
        "give --prepare-host",
    ]);
    // The checksums of the official releases hold for a mirror too.
    first
        .run(&format!("bootkube start --prepare-host --mirror {MIRROR}"))
        .fails_with(&["wrong checksum"]);
    first.sh(
        "test ! -e /var/lib/bootkube -a ! -e /usr/local/bin/kubelet -a ! -e /usr/local/bin/containerd",
    );
    assert_eq!(first.read(FORWARDING), "0\n");

    let said = first.sh(&prepared("start --no-taint"));
    println!("{said}");
    assert_has(
        &said,
        &[" MiB", "installed the kubelet", "SystemdCgroup = true", "The cluster is up"],
    );
    assert!(!said.contains("does not work"));
    assert_eq!(first.kubectl("get node node2 -o jsonpath='{.status.allocatable.cpu}'"), "1");
    assert_eq!(first.kubectl("get pods -A --field-selector status.phase=Failed -o name"), "");

    worker.sh("bootkube render --asset-dir flannel");
    let start = "bootkube start --asset-dir flannel";
    worker.run(start).fails_with(&["in /usr/lib/cni, but flannel", "SystemdCgroup = true"]);
    let drop_in = add_private_drop_in(&worker);
    let their_drop_in = (worker.sh(&drop_in), worker.read(DROP_IN));
    worker.run(start).fails_with(&["could not load", "obsolete key systemd_cgroup", DROP_IN]);
    worker.sh(&format!("sed -i '1i disabled_plugins = [\"io.containerd.grpc.v1.cri\"]' {CONFIG}; cp {CONFIG} /theirs; systemctl restart containerd"));
    worker.run(start).fails_with(&["has CRI turned off", "disabled_plugins"]);

    worker.write("/token", &first.sh("bootkube token create"));
    worker.run("bootkube join --kubeconfig /token").fails_with(&["has no nft", "nftables"]);
    let join = prepared("join --kubeconfig /token");
    worker
        .run(&format!("hostname localhost; {join}"))
        .fails_with(&["is named localhost", "--node-name"]);
    worker.sh("hostname node3; echo 198.18.0.2 api.lab.test >>/etc/hosts; echo nameserver 127.0.0.1 >/etc/resolv.conf");
    worker.run(&join).fails_with(&["/etc/resolv.conf has the name server 127.0.0.1"]);
    // As NetworkManager does where it runs dnsmasq.
    let upstreams = "/run/NetworkManager/no-stub-resolv.conf";
    let list_upstreams =
        format!("mkdir /run/NetworkManager; echo nameserver 198.18.0.1 >{upstreams}");
    worker.sh(&list_upstreams);
    let said = worker.sh(&join);
    assert_has(
        &said,
        &["CRI is on", "systemd_cgroup is gone", "/opt/cni/bin", "installing nftables"],
    );
    assert!(!said.contains("hunter2"));
    assert_has(&worker.read("/etc/kubernetes/kubelet/config.yaml"), &[upstreams]);
    assert_eq!(worker.sh(&drop_in), their_drop_in.0);
    assert_eq!(
        worker.sh("stat -c '%a %u %g' /var/lib/bootkube/displaced/srv/registry.toml"),
        "640 12 34"
    );
    first.serve("web", &first);
    worker.cut_power();
    assert_eq!(worker.read(FORWARDING), "1\n");
    worker.sh(&list_upstreams);
    first.serve("client", &worker);
    first.call("client", "web");

    // The mirror lacks this release, so the upgrade ends before it has changed anything.
    let absent = format!("v{}.99", version().rsplit_once('.').unwrap().0);
    first
        .run(&format!("bootkube upgrade --kubelets --kubernetes-version {absent} {}", *RUNTIME))
        .fails_with(&["over http", &format!("cannot download {MIRROR}/release/{absent}/")]);

    worker.sh(&format!("bootkube reset --yes; cmp {CONFIG} /theirs; ! ls /etc/sysctl.d /etc/modules-load.d | grep bootkube"));
    assert_eq!((worker.sh(&drop_in), worker.read(DROP_IN)), their_drop_in);
    worker.run(start).fails_with(&["has CRI turned off"]);
}

#[test]
#[ignore = "it builds a disk of its own: run hack/soak"]
fn the_static_binary_boots_on_containerd_2_with_a_name_as_the_endpoint() {
    let lab = Lab::new();
    let host = lab.stock(2, "testing");
    let _servers = [lab.mirror(&host), lab.serve(&["dns", NAME])];
    give_release(&host);
    host.sh("grep -q 'myhostname resolve' /etc/nsswitch.conf; hostname localhost");
    host.render(ENDPOINT);
    let said = host.sh(&prepared("start --no-taint"));
    assert_has(&said, &["this node is named localhost", "bin_dirs = [\"/opt/cni/bin\""]);
    assert_has(&host.kubectl("get nodes -o wide"), &["containerd://2."]);
    host.apply("{apiVersion: v1, kind: Pod, metadata: {name: a}, spec: {containers: [{name: a, image: docker.io/lab/busybox:1}]}}");
    host.until("kubectl exec a -- nslookup kubernetes.default.svc.cluster.local");

    let token = "env -u HOME bootkube token create --kubeconfig";
    host.sh(&format!("{token} assets/auth/kubeconfig"));
    host.run(&format!("sed s/api.lab/absent.lab/ assets/auth/kubeconfig >absent; {token} absent"))
        .fails_with(&["cannot look up absent.lab.test"]);
}

#[test]
#[ignore = "it takes half an hour: run hack/soak"]
fn stock_debian_on_its_own_kernel_boots_rests_loses_no_write_and_resets() {
    let lab = Lab::new();
    let host = lab.stock(2, "vm");
    let _mirror = lab.mirror(&host);
    give_release(&host);
    host.sh("test -e /sys/fs/cgroup/cgroup.controllers; aa-enabled; systemctl is-active systemd-resolved");
    host.sh(&format!("bootkube render --service-cidr 10.3.0.0/24 --pod-cidr 10.2.0.0/16 --network-provider bridge --no-network-policies --kubernetes-version {}", version()));
    let said = host.sh(&prepared("start --asset-dir assets --timeout 20m"));
    println!("{said}");
    assert!(!said.contains("does not work"));
    host.serve("web", &host);
    host.resolves_names();

    let raised = || host.sh("journalctl -u bootkube-agent | grep -c 'does not serve'");
    let ticks = || -> f64 {
        host.sh("awk '{ print $14 + $15 }' /proc/$(pgrep -f 'bootkube agent$')/stat")
            .parse()
            .unwrap()
    };
    let before = (raised(), ticks());
    sleep(Duration::from_secs(300));
    println!("left alone, the agent took {:.1}% of a core", (ticks() - before.1) / 300.0);
    assert_eq!(raised(), before.0, "a copy was raised");

    let load = Load::outside(&host, &[&host.url()]);
    host.until_written_to();
    host.lab("halt", &[]).ok();
    let tally = load.stop();
    host.lab("boot", &[]).ok();
    host.settle();
    tally.assert_no_write_lost(&host);
    host.sh(&format!("grep -q 1 {FORWARDING}; test -d /sys/module/br_netfilter"));
    host.resolves_names();
    println!("it is back from a power cut, with every write");

    let load = Load::gentle(&host);
    host.add_flag(API_SERVER, "--event-ttl=2h");
    host.until_kept(API_SERVER, "--event-ttl=2h");
    let edit = load.stop();
    let failures: Vec<_> = edit.0.iter().filter(|it| !it.is_ok()).map(|it| &it.outcome).collect();
    println!("of {} requests during an edit, these failed: {failures:?}", edit.0.len());

    host.sh(&format!("sed -i 's/SystemdCgroup = true/SystemdCgroup = false/' {CONFIG}; bootkube reset --yes --delete-data"));
    host.sh("test ! -e /etc/kubernetes; ! pgrep 'kube|etcd'");
    host.run("systemctl restart containerd; bootkube start")
        .fails_with(&["cgroup driver cgroupfs", "no pod would keep running"]);
    assert!(
        !failures.iter().any(|it| it.contains("Connection")),
        "a connection was refused or cut"
    );
}

#[test]
#[ignore = "it builds images of its own: run hack/soak"]
fn the_lab_takes_a_release_from_a_url() {
    const RELEASE: &str = "1.34.99";
    let lab_dir = crate::support::lab_dir();
    let lab = Lab::new();
    let site = tempfile::tempdir().unwrap();
    let folder = site.path().join(format!("release/v{RELEASE}/bin/linux/amd64"));
    let forget =
        format!("rm -rf {lab_dir}/cache/*-{RELEASE}* {lab_dir}/cache/mirror/release/v{RELEASE}");
    lab.outside(&format!(
        "{forget}; mkdir -p {0}; cd {0}; ln -s {lab_dir}/cache/k8s-1.34.3/bin/kube* .
        for name in kube*; do sha256sum <$name | head -c 64 >$name.sha256; done",
        folder.display()
    ))
    .ok();
    let port = TcpListener::bind("127.0.0.1:0").unwrap().local_addr().unwrap().port().to_string();
    let mut server = Command::new("python3");
    let _server =
        Server::of(server.args(["-m", "http.server", "-b", "127.0.0.1", &port]).current_dir(&site));
    let address = format!("127.0.0.1:{port}");
    eventually("it serves", || TcpStream::connect(&address).is_ok());

    let mut prepare = self::lab(&["prepare"]);
    prepare.env("LAB_RELEASE_URL", format!("http://{address}")).env("no_proxy", "127.0.0.1");
    run(prepare.env("LAB_KUBERNETES", RELEASE)).ok();
    let host = lab.host_with(2, RELEASE);
    host.start_cluster(&format!("--kubernetes-version v{RELEASE}"));
    assert_has(&host.kubectl("-n kube-system get pods -o jsonpath='{..image}'"), &[RELEASE]);
    lab.outside(&forget).ok();
}

#[test]
#[ignore = "it needs the release: run hack/soak"]
fn the_debian_package_installs_on_a_bare_host_and_boots_it() {
    let package = std::env::var("BOOTKUBE_PACKAGE").expect("hack/soak names the package");
    let lab = Lab::new();
    let host = lab.stock(2, "bare");
    let _mirror = lab.mirror(&host);
    host.put(package.as_ref(), "/bootkube.deb");
    host.sh("rm /usr/local/bin/bootkube; dpkg --install /bootkube.deb");
    assert_has(&host.sh("zcat /usr/share/man/man1/bootkube-reboot.1.gz"), &["if\\-required"]);
    host.sh("source /usr/share/bash-completion/completions/bootkube; complete -p bootkube");
    host.render("");
    host.sh(&format!("bootkube start --no-taint --prepare-host {}", *FROM_MIRROR));
    // The agent has a copy of its own, which then serves for `status` too.
    host.sh("dpkg --remove bootkube; ln -s /opt/bin/bootkube /usr/local/bin");
    host.cut_power();
    host.settle();
    host.serve("web", &host);
    host.resolves_names();
}
