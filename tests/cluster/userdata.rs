//! Hosts that boot from nothing but their user data, by the real cloud-init and the real Ignition.

use std::fs::{self, File};
use std::path::PathBuf;
use std::process::Command;

use crate::support::mirror::{KUBELETS, RUNTIME};
use crate::support::{
    Host, Lab, MIRROR as SERVER, Server, assert_has, bootkube, eventually, lab_dir, lab_flags, run,
    version,
};

const PLUGINS: &str =
    "containernetworking/plugins/releases/download/v1.8.0/cni-plugins-linux-amd64-v1.8.0.tgz";
/// The lab's own addresses stand in for a cloud's, to which no test sends anything.
const METADATA: [&str; 2] = ["198.18.0.1", "fd00:18::1"];
const LOG: &str = "journalctl -u bootkube-boot -o cat";

fn kubelet() -> String {
    format!("release/v{}/bin/linux/amd64/kubelet", version())
}

/// The machine that renders. It serves its `www` folder to the hosts.
struct Laptop {
    home: tempfile::TempDir,
    _server: Server,
}

impl Laptop {
    fn new(lab: &Lab, first: &Host) -> Self {
        Self::rendering(lab, first, "")
    }

    fn rendering(lab: &Lab, first: &Host, flags: &str) -> Self {
        let home = tempfile::tempdir().unwrap();
        let www = home.path().join("www");
        let server = lab.serve_folder(&www, 8000);
        let laptop = Self { home, _server: server };
        laptop.sh(&format!(
            "mkdir www; ln -s {}/cache/mirror/{{apt,containerd,opencontainers}} www
            bootkube render {} --network-provider bridge --api-servers {} --kubernetes-version {} {flags}",
            lab_dir(),
            lab_flags(),
            first.url(),
            version()
        ));
        first.until(&format!("curl -fsS {SERVER}"));
        laptop
    }

    fn path(&self, relative: &str) -> PathBuf {
        self.home.path().join(relative)
    }

    #[track_caller]
    fn sh(&self, script: &str) -> String {
        let script = format!("bootkube() {{ \"$0\" \"$@\"; }}\n{script}");
        run(Command::new("bash").args(["-ec", &script, &bootkube()]).current_dir(&self.home)).ok()
    }

    /// Serves what `script` prints on a host, and its checksum beside it, which is returned.
    fn publish(&self, path: &str, host: &Host, script: &str) -> String {
        let file = self.path("www").join(path);
        fs::create_dir_all(file.parent().unwrap()).unwrap();
        run(host.command(&["sh", "-ec", script]).stdout(File::create(file).unwrap())).ok();
        self.sh(&format!("cd www; sha256sum {path} | tee {path}.sha256 | cut -c-64"))
    }

    /// Moves a host's programs to the server, and returns the flags that name its bootkube.
    fn take_programs(&self, host: &Host) -> String {
        let flags = self.copy_programs(host);
        host.sh("rm -r /usr/local/bin/kubelet /usr/local/bin/bootkube /opt/cni /usr/lib/cni");
        flags
    }

    fn copy_programs(&self, host: &Host) -> String {
        self.publish(&kubelet(), host, "cat /usr/local/bin/kubelet");
        self.sh(&format!("install -D {}/cache/mirror/{PLUGINS} www/{PLUGINS}", lab_dir()));
        let checksum = self.publish("bootkube", host, "cat /usr/local/bin/bootkube");
        format!(
            "--bootkube-url {SERVER}/bootkube --bootkube-sha256 {checksum} {} {}",
            *KUBELETS, *RUNTIME
        )
    }

    #[track_caller]
    fn provision(&self, host: &Host, format: &str, role: &str, flags: &str) {
        self.write_config(format, role, flags);
        self.boot(host, format);
    }

    #[track_caller]
    fn write_config(&self, format: &str, role: &str, flags: &str) {
        let mirror = if flags.contains("--mirror") { "" } else { &format!("--mirror {SERVER}") };
        self.sh(&format!(
            "bootkube userdata --format {format} --role {role} {mirror} {flags} >config"
        ));
    }

    /// Reboots a host into that config, which the format's own checker must accept first.
    #[track_caller]
    fn boot(&self, host: &Host, format: &str) {
        host.put(&self.path("config"), "/run/config");
        match format {
            "ignition" => assert_eq!(host.sh("ignition-validate /run/config 2>&1"), ""),
            _ => assert_eq!(
                host.sh("gzip -dcf /run/config >/run/plain; cloud-init schema -c /run/plain"),
                "Valid schema /run/plain"
            ),
        }
        host.lab("provision", &[self.path("config").to_str().unwrap()]).ok();
    }
}

/// Waits until a host has finished, and has no copy left of what it was given.
#[track_caller]
fn until_finished(host: &Host) {
    host.until("test -e /etc/bootkube/finished -a ! -e /etc/bootkube/boot.env");
    assert_eq!(host.sh("ls /etc/bootkube | grep -v '[.]sh$'"), "finished");
}

#[track_caller]
fn until_ready(first: &Host, hosts: &[Host]) {
    for host in hosts {
        until_finished(host);
        first.kubectl(&format!("wait --for=condition=Ready node/{} --timeout=120s", host.name()));
    }
}

/// Reboots a host, and asserts that systemd passed its boot unit over.
#[track_caller]
fn assert_boots_no_more(host: &Host) {
    host.cut_power();
    let show = |property| host.sh(&format!("systemctl show bootkube-boot --value -p {property}"));
    eventually("systemd has come to the unit", || !show("ConditionTimestamp").is_empty());
    assert_eq!(show("ConditionResult"), "no");
}

#[test]
fn cloud_init_boots_a_bare_worker_behind_a_proxy_first_and_each_host_only_once() {
    let lab = Lab::new();
    let first = lab.host(2);
    let worker = lab.stock(3, "bare");
    let laptop = Laptop::new(&lab, &first);
    let config = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/cluster/fixtures/proxy.cfg");
    let _proxy = lab.serve(&["outside", "haproxy", "-q", "-db", "-f", config]);
    // Only the proxy knows this name. It knows no way to the API.
    let flags = format!("{} --mirror {SERVER}", laptop.copy_programs(&first))
        .replace("198.18.0.1", "files.lab.test");
    worker.sh("rm /usr/local/bin/bootkube");

    let proxy = "http://198.18.0.1:3128";
    laptop.provision(&worker, "cloud-init", "worker", &format!("{flags} --http-proxy {proxy}"));
    worker.until(&format!("{LOG} | grep 'error: .*{}'", first.address()));
    laptop.provision(&first, "cloud-init", "control-plane", "--gzip -- --no-taint");
    until_ready(&first, &[first, worker]);
    assert!(
        !first.kubectl("get node node2 -o jsonpath='{.spec.taints}'").contains("control-plane")
    );
    assert!(!first.sh(LOG).contains("downloading"), "what the image has is used");
    assert_eq!(worker.sh("ls /usr/local/bin/kubelet"), "/usr/local/bin/kubelet");
    assert_has(
        &worker.sh("containerd config dump | grep -E 'Cgroup|bin_dir|sandbox_image'"),
        &["SystemdCgroup = true", "/opt/cni/bin", "pause:3.10.1"],
    );
    assert_has(
        &worker.sh("xargs -0 </proc/$(pgrep -x containerd)/environ"),
        &[&format!("HTTPS_PROXY={proxy}"), "198.18.0.2,", "10.3.0.0/24,10.2.0.0/16,198.18.0.3"],
    );
    first.serve("web", &worker);

    assert_boots_no_more(&first);
    first.until("kubectl get node node3 --request-timeout=3s");
    // `reset` disables the unit, which must not be all that holds it back.
    worker.sh("bootkube reset --yes; systemctl enable bootkube-boot");
    assert_boots_no_more(&worker);
    assert!(!worker.run("pgrep kubelet").succeeded());
    for host in [first, worker] {
        assert_has(
            &host.sh("nft flush ruleset; nft list ruleset"),
            &["ip daddr 169.254.169.254 tcp dport 80", "ip6 daddr fd00:ec2::254 tcp dport 80"],
        );
    }
    // The kubelet requires the guard, yet must outlive both the same order again and the removal.
    let kubelet = first.sh("pgrep -x kubelet");
    first.sh("bootkube metadata-guard; bootkube metadata-guard --remove");
    assert_eq!(first.sh("pgrep -x kubelet"), kubelet);
}

/// Asserts who reaches the lab's metadata service. `pod` runs on `host`.
#[track_caller]
fn assert_only_root_reads_user_data(host: &Host, pod: Option<&str>) {
    for address in ["198.18.0.1", "[fd00:18::1]"] {
        let curl = format!("curl -sSvg --noproxy '*' -m 5 -o /dev/null http://{address}");
        host.sh(&curl);
        // A socket that is bound to a link passes over routes, so no route could do this job.
        for flags in ["", "--interface eth0"] {
            let refused = host.run(&format!("runuser -u nobody -- {curl} {flags}"));
            assert_eq!(refused.code, Some(7), "{}", refused.stderr);
            host.sh(&format!("runuser -u nobody -- {curl}:81 {flags}"));
        }
        if let Some(pod) = pod {
            let wget = format!("kubectl exec {pod} -- timeout 5 wget -qO- http://{address}");
            host.until(&format!("{wget}:81"));
            host.run(&wget).fails_with(&["Connection refused"]);
        }
    }
}

#[test]
#[ignore = "it is too slow for CI: run hack/soak"]
fn only_root_reads_the_user_data_also_after_a_flush_a_reboot_and_a_reset() {
    let lab = Lab::new();
    let host = lab.host(2);
    let ranges = "--pod-cidr 10.2.0.0/16,fd00:2::/56 --service-cidr 10.3.0.0/24,fd00:3::/108";
    let laptop = Laptop::rendering(&lab, &host, ranges);
    let empty = tempfile::tempdir().unwrap();
    let folder = empty.path().to_str().unwrap();
    let _servers = METADATA.map(|address| {
        ["80", "81"].map(|port| {
            lab.serve(&[
                "outside",
                "python3",
                "-m",
                "http.server",
                "-b",
                address,
                "-d",
                folder,
                port,
            ])
        })
    });
    let flags = format!("--metadata-address {} -- --no-taint", METADATA.join(","));
    laptop.provision(&host, "cloud-init", "control-plane", &flags);
    until_finished(&host);
    host.serve("web", &host);
    let assert_is_before_pods = || {
        let at = |unit, event| -> u64 {
            let show = format!("systemctl show {unit} --value -p {event}TimestampMonotonic");
            host.sh(&show).parse().unwrap()
        };
        let guarded = at("bootkube-metadata-guard", "ActiveEnter");
        assert!((1..at("kubelet", "InactiveExit")).contains(&guarded));
    };
    assert_is_before_pods();
    assert_only_root_reads_user_data(&host, Some("web"));

    // The flush takes the masquerading of pods with it, so their answers need a way back.
    lab.outside("ip route add 10.2.0.0/16 via 198.18.0.2; ip route add fd00:2::/56 via fd00:18::2");
    println!("{}", host.sh("nft flush ruleset; systemctl daemon-reexec; nft list ruleset"));
    assert_only_root_reads_user_data(&host, Some("web"));

    host.cut_power();
    host.until("kubectl exec web -- true");
    assert_is_before_pods();
    assert_only_root_reads_user_data(&host, Some("web"));

    assert_has(&host.sh("bootkube reset --yes 2>&1"), &["metadata-guard --remove"]);
    assert_only_root_reads_user_data(&host, None);
    host.cut_power();
    host.until("systemctl is-active bootkube-metadata-guard");
    assert_only_root_reads_user_data(&host, None);

    let as_nobody = "runuser -u nobody -- curl -fsSg --noproxy '*' -m 5";
    host.sh("bootkube metadata-guard --address 198.18.0.1");
    host.sh(&format!("{as_nobody} 'http://[fd00:18::1]'"));
    assert_eq!(host.run(&format!("{as_nobody} http://198.18.0.1")).code, Some(7));
    host.sh("bootkube metadata-guard --remove");
    host.until(&format!("{as_nobody} http://198.18.0.1"));
    host.sh("test -z \"$(find /etc/systemd /opt -name '*metadata-guard*')\"");
}

#[test]
fn ignition_boots_from_a_hosted_bundle_and_a_worker_joins() {
    let lab = Lab::new();
    let first = lab.host(2);
    let worker = lab.host(4);
    let laptop = Laptop::new(&lab, &first);
    let hosted =
        format!("--assets-url '{SERVER}/assets.tgz?signature=hunter2' --bundle www/assets.tgz");
    laptop.provision(&first, "ignition", "control-plane", &hosted);
    let from_server = laptop.take_programs(&worker);
    until_finished(&first);
    assert!(!first.sh(LOG).contains("hunter2"));

    fs::write(
        laptop.path("fresh"),
        first.sh("bootkube token create --kubeconfig /etc/kubernetes/auth/admin.kubeconfig"),
    )
    .unwrap();
    // As on Flatcar.
    worker.write(
        "/etc/systemd/system/bootkube-boot.service.d/usr.conf",
        "[Service]\nReadOnlyPaths=/usr\n",
    );
    laptop.provision(
        &worker,
        "ignition",
        "worker",
        &format!("{from_server} --kubeconfig fresh -- --node-labels rack=r7"),
    );

    until_ready(&first, &[first, worker]);
    assert_eq!(first.kubectl("get nodes -l rack=r7 -o name"), "node/node4");
    assert_eq!(worker.sh("readlink /proc/$(pgrep kubelet)/exe"), "/opt/bin/kubelet");
    assert_boots_no_more(&worker);
}

#[test]
#[ignore = "it is too slow for CI: run hack/soak"]
fn a_second_control_plane_host_joins_from_its_boot_config() {
    let lab = Lab::new();
    let [first, second] = [2, 3].map(|number| lab.host(number));
    let laptop = Laptop::new(&lab, &first);
    laptop.provision(&first, "ignition", "control-plane", "");
    laptop.provision(&second, "ignition", "control-plane-join", "");
    until_ready(&first, &[first, second]);
    first.until("kubectl -n kube-system get ds kube-apiserver -o jsonpath='{.status.numberReady}' | grep -x 2");
}

#[test]
fn a_wrong_checksum_stops_the_boot_until_it_is_corrected() {
    let lab = Lab::new();
    let host = lab.host(2);
    let laptop = Laptop::new(&lab, &host);
    let wrong = "0".repeat(64);
    let right = KUBELETS.rsplit(' ').next().unwrap();
    let from_server = laptop.take_programs(&host).replace(right, &wrong);
    let flags = format!("{from_server} --assets-url {SERVER}/assets.tgz --bundle www/assets.tgz");
    laptop.write_config("ignition", "control-plane", &flags);
    laptop.sh("cp www/assets.tgz intact; echo changed >>www/assets.tgz");
    laptop.boot(&host, "ignition");
    let stops_at = |file: &str, absent: &str| {
        host.until(&format!(
            "{LOG} | grep 'error: wrong checksum: {SERVER}/{file} has the SHA-256'"
        ));
        host.until("systemctl is-failed bootkube-boot");
        assert_eq!(host.sh("systemctl show bootkube-boot --value -p NRestarts"), "0");
        host.sh(&format!("test ! -e {absent} -a ! -e /etc/kubernetes"));
    };

    stops_at("assets.tgz", "/etc/bootkube/assets");
    laptop.sh(&format!("mv intact www/assets.tgz; cd www; echo changed >>{PLUGINS}"));
    host.sh("systemctl restart bootkube-boot");
    stops_at(&kubelet(), "/usr/local/bin/kubelet");
    host.sh(&format!(
        "sed -i s/{wrong}/{right}/ /etc/bootkube/boot.env; systemctl restart bootkube-boot"
    ));
    stops_at(PLUGINS, "/opt/cni/bin");
}
