//! `bootkube userdata`, read back as a host would read it.

use std::collections::BTreeMap;
use std::fs;
use std::io::Read;
use std::os::unix::fs::PermissionsExt;
use std::process::Command;

use base64::prelude::{BASE64_STANDARD, Engine};
use flate2::read::GzDecoder;
use serde_json::Value;

use crate::support::{Run, Sandbox, assert_has, documents};

const SHARED: &str = "--api-servers https://api.cluster.test:6443";
const FORMATS: [&str; 2] = ["cloud-init", "ignition"];
const WORKER: &str = "userdata --format ignition --role worker";
const FIRST: &str = "userdata --format ignition --role control-plane";

/// What a config puts on a host. The files are those of /etc/bootkube.
#[derive(PartialEq)]
struct Disk {
    files: BTreeMap<String, Vec<u8>>,
    unit: String,
}

impl Disk {
    #[track_caller]
    fn of(run: Run) -> Self {
        let text = run.ok().stdout;
        let config = documents(&text).remove(0);
        let string = |value: &Value| value.as_str().unwrap().to_owned();
        let file = |file: &Value, base64: &str, gzipped: bool| {
            let bytes = BASE64_STANDARD.decode(base64).unwrap();
            let name = string(&file["path"]).replace("/etc/bootkube/", "");
            (name, if gzipped { gunzip(&bytes) } else { bytes })
        };
        if text.starts_with("#cloud-config\n") {
            let (unit, files) = config["write_files"].as_array().unwrap().split_last().unwrap();
            assert!(files.iter().all(|it| it["permissions"] == "0600"));
            let read = |it| file(it, &string(&it["content"]), it["encoding"] == "gz+b64");
            return Self {
                files: files.iter().map(read).collect(),
                unit: string(&unit["content"]),
            };
        }
        let files = config["storage"]["files"].as_array().unwrap();
        assert!(files.iter().all(|it| it["mode"] == 0o600));
        let read = |it: &Value| {
            let base64 = string(&it["contents"]["source"]).replace("data:;base64,", "");
            file(it, &base64, it["contents"]["compression"] == "gzip")
        };
        let unit = string(&config["systemd"]["units"][0]["contents"]);
        Self { files: files.iter().map(read).collect(), unit }
    }

    fn assets(&self) -> BTreeMap<String, String> {
        let tar = gunzip(&self.files["assets.tgz"]);
        let read = |mut entry: tar::Entry<_>| {
            let path = entry.path().unwrap().to_str().unwrap().to_owned();
            (path, std::io::read_to_string(&mut entry).unwrap())
        };
        tar::Archive::new(&tar[..]).entries().unwrap().map(|entry| read(entry.unwrap())).collect()
    }

    /// A variable, as the script's shell reads it.
    fn setting(&self, name: &str) -> String {
        let settings = String::from_utf8_lossy(&self.files["boot.env"]);
        let script = format!("{settings}printf %s \"${name}\"");
        String::from_utf8(Command::new("sh").args(["-c", &script]).output().unwrap().stdout)
            .unwrap()
    }
}

fn gunzip(bytes: &[u8]) -> Vec<u8> {
    let mut plain = Vec::new();
    GzDecoder::new(bytes).read_to_end(&mut plain).unwrap();
    plain
}

fn sha256(bytes: &[u8]) -> String {
    let digest = aws_lc_rs::digest::digest(&aws_lc_rs::digest::SHA256, bytes);
    digest.as_ref().iter().map(|byte| format!("{byte:02x}")).collect()
}

#[test]
fn every_role_fits_aws_in_both_formats_with_every_download_pinned() {
    let sandbox = Sandbox::rendered(SHARED);
    let pins =
        ["bootkube", "kubelet", "cni"].map(|it| format!("--{it}-sha256 {}", sha256(it.as_bytes())));
    let url = "https://downloads.cluster.test/bootkube/v0.1.0/bootkube-linux-amd64";
    for format in ["cloud-init --gzip", "ignition"] {
        for role in ["control-plane", "control-plane-join", "worker"] {
            let call = format!(
                "userdata --format {format} --role {role} --bootkube-url {url} {}",
                pins.join(" ")
            );
            let output = sandbox.command().args(call.split(' ')).output().unwrap();
            let size = output.stdout.len();
            let said = String::from_utf8_lossy(&output.stderr);
            println!("{format}, {role}: {size} bytes");
            assert_has(&said, &[&format!("{size} bytes, within the limits of AWS")]);
            assert!(size <= 16_384);
            assert_eq!(said.contains("holds the CA key"), role != "worker");
        }
    }
}

#[test]
fn the_control_plane_gets_hand_edits_and_the_same_temporary_pods() {
    let sandbox = Sandbox::rendered(SHARED);
    sandbox.edit("assets/manifests/kube-scheduler.yaml", "--profiling=false", "--v=7");
    let script = "apiVersion: v1\nkind: ConfigMap\nmetadata: {name: mine}\ndata:\n  run: |\n    # kept\n    true\n";
    let own = [
        (format!("manifests/{}/it's mine.yaml", "long".repeat(40)), script),
        ("files/notes".into(), "# kept\n"),
    ];
    own.iter().for_each(|(path, text)| sandbox.write(&format!("assets/{path}"), text));
    let expected = sandbox.run("start --dry-run").ok().stdout;
    assert_has(&expected, &["--v=7"]);

    for format in FORMATS {
        let call = format!("userdata --format {format} --role control-plane");
        let assets = Disk::of(sandbox.run(&call)).assets();
        own.iter().for_each(|(path, text)| assert_eq!(assets[path], *text));
        assert_eq!(assets["tls/cluster.id"], sandbox.read("assets/tls/cluster.id"));
        assert_has(&assets["auth/kubeconfig-kubelet"], &["certificate-authority: ../tls/ca.crt"]);
        let host = Sandbox::new();
        assets.iter().for_each(|(path, text)| host.write(&format!("assets/{path}"), text));
        assert_eq!(host.run("start --dry-run").ok().stdout, expected);
    }
}

#[test]
fn the_only_keys_that_travel_are_those_that_a_host_cannot_issue() {
    let keys = |sandbox: &Sandbox| {
        let assets = Disk::of(sandbox.run(FIRST)).assets().into_iter();
        let keys = assets
            .filter(|(_, text)| text.contains("PRIVATE KEY") || text.contains("client-key-data"));
        keys.map(|(path, _)| path).collect::<Vec<_>>()
    };
    let own = Sandbox::rendered("");
    assert_eq!(
        keys(&own),
        ["tls/ca.key", "tls/etcd/ca.key", "tls/front-proxy-ca.key", "tls/service-account.key"]
    );

    let external = Sandbox::rendered(&format!(
        "--etcd-servers https://etcd.cluster.test:2379 --etcd-ca-path {0}/etcd-client-ca.crt --etcd-certificate-path {0}/etcd-client.crt --etcd-private-key-path {0}/etcd-client.key",
        own.path("assets/tls").display()
    ));
    assert_eq!(
        keys(&external),
        ["tls/ca.key", "tls/etcd-client.key", "tls/front-proxy-ca.key", "tls/service-account.key"]
    );
}

#[test]
fn the_same_assets_give_the_same_config() {
    let sandbox = Sandbox::rendered("");
    let before = sandbox.run(FIRST).ok().stdout;
    sandbox.write("assets/files/audit-policy.yaml", sandbox.read("assets/files/audit-policy.yaml"));
    assert!(sandbox.run(FIRST).ok().stdout == before);
}

#[test]
fn a_worker_gets_one_kubeconfig_with_the_rendered_token_or_a_fresh_one() {
    let sandbox = Sandbox::rendered(SHARED);
    let only = |text: &str| BTreeMap::from([("auth/kubeconfig-kubelet".into(), text.to_owned())]);
    let rendered = sandbox.read("assets/auth/kubeconfig-kubelet");
    assert_eq!(Disk::of(sandbox.run(WORKER)).assets(), only(&rendered));

    let token = &documents(&rendered)[0]["users"][0]["user"]["token"];
    let fresh = rendered.replace(token.as_str().unwrap(), "abcdef.0123456789abcdef");
    sandbox.write("fresh", &fresh);
    assert_eq!(
        Disk::of(sandbox.run(&format!("{WORKER} --kubeconfig fresh"))).assets(),
        only(&fresh)
    );
}

#[test]
fn a_worker_is_refused_any_other_kubeconfig() {
    let sandbox = Sandbox::rendered(SHARED);
    sandbox.run(&format!("render {SHARED} --asset-dir other")).ok();
    let rendered = sandbox.read("assets/auth/kubeconfig-kubelet");
    sandbox
        .write("both", rendered.replace("    token:", "    client-key-data: hunter2\n    token:"));
    sandbox.write("by-path", rendered.replace("authority-data", "authority"));
    for (file, cause) in [
        ("assets/auth/kubeconfig", "no other credential"),
        ("both", "no other credential"),
        ("by-path", "certificate is not inside"),
        ("other/auth/kubeconfig-kubelet", "another CA"),
        ("absent", "cannot read"),
    ] {
        let run = sandbox.run(&format!("{WORKER} --kubeconfig {file}")).fails_with(&[file, cause]);
        assert!(run.stdout.is_empty() && !run.stderr.contains("hunter2"));
    }
}

#[test]
fn a_host_joins_a_loopback_endpoint_only_by_a_server_that_it_is_told() {
    let sandbox = Sandbox::rendered("");
    for role in ["worker", "control-plane-join"] {
        let command = format!("userdata --format cloud-init --role {role}");
        sandbox.run(&command).fails_with(&["https://127.0.0.1:6443", "--server", "after --"]);
        let told = sandbox.run(&format!("{command} -- --server https://192.0.2.1:6443")).ok();
        assert_has(&told.stdout, &["192.0.2.1:6443"]);
    }
}

#[test]
fn assets_that_could_not_boot_are_refused() {
    let sandbox = Sandbox::rendered("");
    fs::remove_file(sandbox.path("assets/tls/ca.key")).unwrap();
    sandbox.run(FIRST).fails_with(&["tls/ca.key"]);
    sandbox.edit("assets/manifests/kube-proxy.yaml", "10.2.0.0/16", "10.9.0.0/16");
    sandbox.run(FIRST).fails_with(&["kube-proxy.yaml", "10.9.0.0/16"]);
}

#[test]
fn large_assets_are_reported_and_can_be_left_out() {
    let sandbox = Sandbox::rendered("");
    let noise: String = (0..600u32).map(|n| sha256(&n.to_be_bytes())).collect();
    sandbox.write("assets/files/noise", noise);
    let whole = sandbox.run(FIRST);
    assert_has(&whole.stderr, &["too large for AWS (16384), Hetzner (32768);", "--assets-url"]);

    let small =
        sandbox.run(&format!("{FIRST} --assets-url https://files.test/a --bundle out/a.tgz"));
    assert_has(&small.stderr, &["out/a.tgz", "within the limits of AWS", "holds the CA key"]);
    let small = Disk::of(small);
    let path = sandbox.path("out/a.tgz");
    let bundle = fs::read(&path).unwrap();
    assert!(bundle == Disk::of(whole).files["assets.tgz"]);
    assert!(!small.files.contains_key("assets.tgz"));
    assert_eq!(small.setting("ASSETS_SHA256"), sha256(&bundle));
    assert_eq!(path.metadata().unwrap().permissions().mode() & 0o777, 0o600);
}

#[test]
fn downloads_follow_the_assets_and_the_mirror() {
    let sandbox =
        Sandbox::rendered("--kubernetes-version v1.33.4 --image-registry images.test/k8s");
    let call = "userdata --format cloud-init --role control-plane";
    let official = Disk::of(sandbox.run(call));
    assert_eq!(official.setting("KUBELET_VERSION"), "v1.33.4");
    assert_eq!(official.setting("MIRROR"), "");
    assert_has(&official.unit, &[" --prepare-host"]);
    assert_eq!(official.setting("PAUSE_IMAGE"), "images.test/k8s/pause:3.10.1");

    let run =
        sandbox.run(&format!("{call} --mirror http://files.test/k8s/ --kubelet-version 1.34.99"));
    assert_has(&run.stderr, &["over http", "may not run under", "must have bootkube"]);
    let mirrored = Disk::of(run);
    assert_eq!(mirrored.setting("KUBELET_VERSION"), "v1.34.99");
    assert_eq!(mirrored.setting("MIRROR"), "http://files.test/k8s/");
}

#[test]
fn a_proxy_reaches_the_script_alone_and_spares_the_endpoint() {
    let proxy = "http://me:hunter2$x@proxy.test:3128";
    let call = format!("{WORKER} --http-proxy {proxy} --no-proxy .corp.test,192.0.2.0/24");
    let run = Sandbox::rendered(SHARED).run(&call);
    assert!(!run.stderr.contains("hunter2"));
    let disk = Disk::of(run);
    assert_eq!([disk.setting("http_proxy"), disk.setting("https_proxy")], [proxy; 2]);
    assert_eq!(
        disk.setting("no_proxy"),
        "localhost,127.0.0.1,api.cluster.test,.corp.test,192.0.2.0/24"
    );
    assert!(!disk.unit.contains("hunter2"));
}

#[test]
fn every_config_guards_the_metadata_service_unless_that_is_turned_off() {
    let sandbox = Sandbox::rendered(SHARED);
    let guarded = |call: &str| Disk::of(sandbox.run(call)).setting("METADATA");
    let hosted = format!("{FIRST} --assets-url https://files.test/a");
    for call in [FIRST, &format!("{FIRST}-join"), &hosted, WORKER] {
        assert_has(&guarded(call), &["169.254.169.254", "fd00:ec2::254"]);
    }
    let more = guarded(&format!("{WORKER} --metadata-address 192.0.2.1,2001:DB8::1"));
    assert_has(&more, &["169.254.169.254", "192.0.2.1", "2001:db8::1"]);

    let open = sandbox.run(&format!("{WORKER} --no-metadata-guard"));
    assert_has(&open.stderr, &["any pod on the host can read"]);
    assert_eq!(Disk::of(open).setting("METADATA"), "");
    assert_eq!(sandbox.run(&format!("{WORKER} --metadata-address a.test")).code, Some(2));
}

#[test]
fn the_users_text_stays_text() {
    let sandbox = Sandbox::rendered("");
    let url = "https://files.test/it's$(id);x?a=1&b=$HOME";
    for format in FORMATS {
        let call = format!(
            "userdata --format {format} --role control-plane --assets-url {url} -- --pod-manifest-path"
        );
        let disk =
            Disk::of(Run::of(sandbox.command().args(call.split(' ')).arg("/a \"b\"\n# %n$X")));
        assert_eq!(disk.setting("ASSETS_URL"), url);
        assert_has(&disk.unit, &[r#" --pod-manifest-path "/a \"b\"\n# %%n$$X""#]);
    }
}

#[test]
fn a_bad_flag_is_refused_and_nothing_is_written() {
    let sandbox = Sandbox::rendered(SHARED);
    let hosted = &format!("{FIRST} --assets-url https://files.test/a");
    for (call, flags, cause) in [
        (hosted.as_str(), "--gzip", "gzipped Ignition"),
        (hosted, "--kubeconfig x", "is for a worker"),
        (hosted, "--mirror files.test", "--mirror is not a URL"),
        (hosted, "--mirror ftp://files.test", "not an http"),
        (hosted, "--mirror https://files.test/?hunter2", "no path can be added"),
        (hosted, "--mirror https://me:hunter2@files.test", "password"),
        (hosted, "--bundle assets/cluster.yaml/x", "cannot write"),
        (hosted, "-- --no-tiant", "--no-tiant"),
        (hosted, "-- --node-ip nowhere", "nowhere"),
        (hosted, "-- --asset-dir other", "--asset-dir"),
        (hosted, "--http-proxy me:hunter2@proxy.test:3128", "not a proxy's URL"),
        (hosted, "-- --mirror https://files.test", "put it before --"),
        (hosted, "-- --dry-run", "no cluster"),
        (WORKER, "--assets-url https://files.test/a", "a worker gets no assets"),
        (hosted, "-- --node-name a_b", "not a DNS name"),
        (WORKER, "-- --node-labels node-role.kubernetes.io/db=", "may not give itself"),
        (WORKER, "-- --node-taints db", "no effect"),
        (WORKER, "-- --strict", "`bootkube join` would refuse"),
    ] {
        let run = sandbox.run(&format!("{call} {flags}")).fails_with(&[cause]);
        assert!(run.stdout.is_empty() && !run.stderr.contains("hunter2"), "{flags}");
        assert!(!sandbox.path("assets.tgz").exists(), "{flags}");
    }
    for (flags, cure) in [
        ("--bootkube-url https://files.test/b", "--bootkube-sha256"),
        ("--cni-sha256 abc", "64 hex digits"),
    ] {
        let run = sandbox.run(&format!("{WORKER} {flags}"));
        assert_eq!(run.code, Some(2));
        assert_has(&run.stderr, &[cure]);
    }
}
