//! Inputs that have broken similar tools: as `--extra-arg`, as a patch, and as a hand edit.

use std::fs;

use serde_json::{Value, json};

use crate::certificates::{EXTERNAL_ETCD, OWN_CA, with_ca_of, with_external_etcd};
use crate::config::{assert_refused, render};
use crate::support::{Run, Sandbox, assert_flags, assert_has};

const API: &str = "kube-apiserver";
const MANAGER: &str = "kube-controller-manager";
const ETCD: &str = "etcd";
const BALANCED: &str = "api-servers: https://lb.example.com:8443\n";

fn file(program: &str) -> String {
    let folder = if program == ETCD { "static-manifests" } else { "manifests" };
    format!("assets/{folder}/{program}.yaml")
}

fn spec_pointer(program: &str) -> &'static str {
    if program == ETCD { "/spec" } else { "/spec/template/spec" }
}

fn pod(sandbox: &Sandbox, program: &str) -> Value {
    sandbox.documents(&file(program))[0].pointer(spec_pointer(program)).unwrap().clone()
}

fn as_extra_arg(program: &str, flag: &str) -> (Sandbox, Run) {
    render(format!("{BALANCED}extra-arg: {}", json!(format!("{program}={flag}"))))
}

fn as_patch(program: &str, flag: &str) -> (Sandbox, Run) {
    let path = format!("{}/containers/0/command/-", spec_pointer(program));
    let kind = if program == ETCD { "Pod" } else { "DaemonSet" };
    let patch = json!([{"op": "add", "path": path, "value": flag}]);
    render(format!("{BALANCED}patches: [{{kind: {kind}, name: {program}, patch: {patch}}}]"))
}

fn as_hand_edit(program: &str, flag: &str) -> Run {
    let sandbox = Sandbox::rendered("");
    let mut object = sandbox.documents(&file(program)).remove(0);
    object.pointer_mut(spec_pointer(program)).unwrap()["containers"][0]["args"] = json!([flag]);
    sandbox.write(&file(program), object.to_string());
    sandbox.run("start --dry-run")
}

/// The assets that a flag gives as `extra-arg`, and as a patch.
fn rendered(program: &str, flag: &str) -> [Sandbox; 2] {
    [as_extra_arg, as_patch].map(|way| {
        let (sandbox, run) = way(program, flag);
        run.ok();
        sandbox.run("start --dry-run").ok();
        sandbox
    })
}

fn in_every_way(program: &str, flag: &str) -> [Run; 3] {
    [as_extra_arg(program, flag).1, as_patch(program, flag).1, as_hand_edit(program, flag)]
}

#[test]
fn a_shorter_lease_is_not_left_with_our_longer_deadline() {
    for sandbox in rendered(MANAGER, "--leader-elect-lease-duration=20s") {
        assert!(!sandbox.read(&file(MANAGER)).contains("renew-deadline"));
    }
    for sandbox in rendered(MANAGER, "--leader-elect-renew-deadline=12s") {
        assert_has(&sandbox.read(&file(MANAGER)), &["deadline=12s", "lease-duration=40s"]);
    }
}

#[test]
fn our_flag_gives_way_to_one_that_excludes_it() {
    for (flag, ours) in [
        ("--authorization-config=/etc/kubernetes/files/a.yaml", "--authorization-mode"),
        ("--authorization_config=/etc/kubernetes/files/a.yaml", "--authorization-mode"),
        ("--service-account-signing-endpoint=@signer", "--service-account-key-file"),
        ("--service-account-signing-endpoint=@signer", "--service-account-signing-key-file"),
        ("--admission-control=NodeRestriction", "--enable-admission-plugins"),
        ("--disable-admission-plugins=NodeRestriction", "--enable-admission-plugins"),
    ] {
        for sandbox in rendered(API, flag) {
            assert!(!sandbox.read(&file(API)).contains(ours), "{flag}");
        }
        as_hand_edit(API, flag).fails_with(&[ours, "manifests/kube-apiserver.yaml"]);
    }
}

#[test]
fn flags_that_cannot_stand_together_are_refused_with_the_cure() {
    for (program, flag, cure) in [
        (MANAGER, "--node-cidr-mask-size=25", "its own --node-cidr-mask-size"),
        (MANAGER, "--node-cidr-mask-size-ipv6=64", "no IPv6 pod range"),
        (MANAGER, "--cluster-signing-kubelet-client-cert-file=/a", "four signers"),
        (API, "--oidc-client-id=hunter2", "AuthenticationConfiguration"),
        ("kube-scheduler", "--secure-port=10257", "both listen on port 10257"),
    ] {
        for run in in_every_way(program, flag) {
            assert!(!run.fails_with(&[cure]).stderr.contains("hunter2"));
        }
    }
    let both =
        "[kube-apiserver=--authorization-config=/a, kube-apiserver=--authorization-mode=RBAC]";
    assert_refused(&format!("extra-arg: {both}"), &["remove one of them"]);
    as_patch(API, "--authorization-mode=RBAC,Webhook").1.fails_with(&["an item twice"]);
}

#[test]
fn flags_that_only_look_wrong_pass_without_a_word() {
    for flags in [
        "kube-apiserver=--authentication-config= kube-apiserver=--oidc-issuer-url=https://id.test",
        "kube-apiserver=--authorization-config=/etc/kubernetes/files/a.yaml",
        "kube-apiserver=--enable-admission-plugins=AlwaysPullImages,NodeRestriction",
        "kube-apiserver=--audit-log-path=-",
        "kube-controller-manager=--allocate-node-cidrs=false kube-controller-manager=--node-cidr-mask-size=25",
        "kube-controller-manager=--controllers=*,-ttl,token-cleaner-controller",
        "etcd=--listen-metrics-urls=http://0.0.0.0:2381 etcd=--data-dir=/var/lib/etcd/mine",
        "etcd=--listen-client-urls=https://192.0.2.9:2379 kube-apiserver=--etcd-servers=https://192.0.2.9:2379",
        "kubelet=--node-labels=node.kubernetes.io/pool=a,team=b",
    ] {
        let sandbox = Sandbox::new();
        let run =
            sandbox.run(&format!("render --extra-arg {}", flags.replace(' ', " --extra-arg ")));
        assert_eq!(run.ok().stderr, "", "{flags}");
        // A pod that was changed would have lost its comments.
        assert_has(&sandbox.read(&file(ETCD)), &["# Each host adds"]);
    }
}

#[test]
fn turning_off_what_we_depend_on_draws_a_warning() {
    for (program, flag, lost) in [
        (API, "--disable-admission-plugins=NodeRestriction", "leaves out NodeRestriction"),
        (API, "--disable-admission-plugins=ServiceAccount", "turns off ServiceAccount"),
        (MANAGER, "--controllers=*,tokencleaner,-csrsigning", "leaves out csrsigning"),
    ] {
        let (sandbox, run) = as_extra_arg(program, flag);
        for run in [run, sandbox.run("start --dry-run")] {
            assert_has(&run.ok().stderr, &["warning: ", lost]);
        }
        assert_flags(&sandbox.command_line(&file(program)), &[flag]);
    }
}

#[test]
fn a_repeated_list_flag_adds_to_ours() {
    let flag = "--enable-admission-plugins=AlwaysPullImages";
    assert_eq!(as_patch(API, flag).1.ok().stderr + &as_hand_edit(API, flag).ok().stderr, "");
}

#[test]
fn the_controller_that_runs_the_control_plane_cannot_be_turned_off() {
    as_extra_arg(MANAGER, "--controllers=-*,bootstrapsigner").1.fails_with(&["daemonset"]);
    for run in in_every_way(MANAGER, "--controllers=*,-daemonset-controller") {
        run.fails_with(&["leaves out daemonset"]);
    }
}

#[test]
fn the_folders_of_etcd_are_mounted_from_the_host() {
    for (flag, folder) in
        [("--data-dir=/mnt/ssd/etcd", "/mnt/ssd/etcd"), ("--wal-dir=/mnt/log/wal", "/mnt/log")]
    {
        for sandbox in rendered(ETCD, flag) {
            let pod = pod(&sandbox, ETCD);
            let volume = &pod["volumes"][2];
            assert_eq!(volume["hostPath"]["path"], folder);
            let mount = json!({"name": volume["name"], "mountPath": folder});
            assert_eq!(pod["containers"][0]["volumeMounts"][2], mount);
        }
        as_hand_edit(ETCD, flag).fails_with(&["would lose the cluster's data"]);
    }
}

#[test]
fn data_that_would_not_outlast_the_pod_is_refused() {
    for folder in ["data", "", "/", "/var/lib", "/var/lib/etcd/../a", "/etc/kubernetes/tls/etcd/a"]
    {
        for run in in_every_way(ETCD, &format!("--data-dir={folder}")) {
            run.fails_with(&["--data-dir in static-manifests/etcd.yaml"]);
        }
    }
    for patch in [
        "{spec: {volumes: [{name: data, hostPath: null, emptyDir: {}}]}}",
        "[{op: remove, path: /spec/containers/0/volumeMounts/0}]",
    ] {
        let config = format!("patches: [{{kind: Pod, name: etcd, patch: {patch}}}]");
        assert_refused(&config, &["would lose the cluster's data"]);
    }
}

#[test]
fn a_path_outside_every_mount_is_warned_of() {
    for (program, flag, cure) in [
        (API, "--admission-control-config-file=/etc/kubernetes/psa.yaml", "assets' files/"),
        (API, "--audit-log-path=/var/log/audit.log", "writable mount"),
        (MANAGER, "--cloud-config=/etc/cloud.conf", "assets' files/"),
        (ETCD, "--client-crl-file=/etc/kubernetes/files/crl", "mount it with a patch"),
        ("kube-proxy", "--config=/etc/kube-proxy/config", "other flags are ignored"),
    ] {
        for run in in_every_way(program, flag) {
            assert_has(&run.ok().stderr, &["warning: ", cure]);
        }
    }
}

#[test]
fn etcd_still_listens_where_it_is_called() {
    for (flag, ours) in [
        ("--listen-metrics-urls=http://192.0.2.10:2381", "http://127.0.0.1:2381"),
        ("--listen-client-urls=https://192.0.2.10:2379", "https://127.0.0.1:2379"),
    ] {
        for sandbox in rendered(ETCD, flag) {
            assert_flags(&sandbox.command_line(&file(ETCD)), &[&format!("{flag},{ours}")]);
        }
        as_hand_edit(ETCD, flag).fails_with(&[ours]);
    }
    for run in in_every_way(ETCD, "--listen-metrics-urls=https://0.0.0.0:2381") {
        run.fails_with(&["http://127.0.0.1:2381"]);
    }
}

#[track_caller]
fn assert_probed_at(sandbox: &Sandbox, program: &str, port: u16) {
    assert_eq!(pod(sandbox, program)["containers"][0]["livenessProbe"]["httpGet"]["port"], port);
    for client in ["auth/kubeconfig", "auth/kubeconfig-kubelet", "manifests/kube-proxy-config.yaml"]
    {
        assert_has(&sandbox.read(&format!("assets/{client}")), &["https://lb.example.com:8443"]);
    }
}

#[test]
fn probes_follow_a_port_and_clients_keep_the_endpoint() {
    for program in [API, MANAGER, "kube-scheduler"] {
        for sandbox in rendered(program, "--secure-port=6443") {
            assert_probed_at(&sandbox, program, 6443);
        }
    }
}

#[test]
fn a_probe_of_your_own_follows_the_port_too() {
    let path = "/spec/template/spec/containers/0";
    for probe in ["startupProbe", "readinessProbe"] {
        let patch = json!([
            {"op": "add", "path": format!("{path}/{probe}"), "value": {"httpGet": {"port": 10257}}},
            {"op": "add", "path": format!("{path}/command/-"), "value": "--secure-port=10300"},
        ]);
        let (sandbox, run) =
            render(format!("patches: [{{kind: DaemonSet, name: {MANAGER}, patch: {patch}}}]"));
        run.ok();
        assert_eq!(pod(&sandbox, MANAGER)["containers"][0][probe]["httpGet"]["port"], 10300);
    }
}

#[test]
fn api_servers_may_listen_on_another_port_than_the_endpoint() {
    let sandbox =
        Sandbox::rendered("--api-servers https://lb.example.com:8443 --api-server-port 6443");
    sandbox.run("render --config assets/cluster.yaml").ok();
    assert_flags(&sandbox.command_line(&file(API)), &["--secure-port=6443"]);
    assert_probed_at(&sandbox, API, 6443);

    assert_refused("api-server-port: 7443", &["https://127.0.0.1:7443"]);
    for port in [0, 2379] {
        assert_refused(&format!("{BALANCED}api-server-port: {port}"), &["is not free"]);
    }
}

#[test]
fn what_a_kubelet_may_not_give_itself_is_refused() {
    for (flag, words) in [
        ("--node-labels=a=b,node-role.kubernetes.io/worker=true", "kubectl label node"),
        ("--node-labels=team=-a", "not a key and a value"),
        ("--register-with-taints=a=b:Never", "NoSchedule"),
    ] {
        as_extra_arg("kubelet", flag).1.fails_with(&[words]);
        let sandbox = Sandbox::rendered("");
        sandbox.edit("assets/kubelet/kubelet.service", " --config", &format!(" {flag} --config"));
        sandbox.run("start --dry-run").fails_with(&["kubelet/kubelet.service", words]);
    }
}

#[test]
fn a_ca_that_may_not_sign_our_names_is_refused_with_them() {
    let constrained =
        |rules: &str| with_ca_of(&format!("-addext nameConstraints=critical,{rules}"));
    for (rules, names) in [
        ("permitted;DNS:example.com", "sign kubernetes, kubernetes.default, "),
        ("excluded;DNS:.local", "sign kubernetes.default.svc.cluster.local\n"),
        ("permitted;IP:10.0.0.0/255.0.0.0", "sign 127.0.0.1, ::1\n"),
    ] {
        let sandbox = constrained(rules);
        sandbox.run(OWN_CA).fails_with(&[names]);
        sandbox.run("render").ok();
        sandbox.write("assets/tls/ca.crt", sandbox.read("own.crt"));
        sandbox.write("assets/tls/ca.key", sandbox.read("own.key"));
        sandbox.run("start --dry-run").fails_with(&[names]);
    }
    constrained("excluded;DNS:host,excluded;IP:192.0.2.0/255.255.255.0").run(OWN_CA).ok();
}

#[test]
fn a_ca_whose_certificates_kubernetes_would_not_trust_is_refused() {
    for (extension, words) in [
        ("extendedKeyUsage=serverAuth", "lacks clientAuth"),
        ("extendedKeyUsage=clientAuth,codeSigning", "lacks serverAuth"),
        ("1.2.3.4=critical,ASN1:NULL", "critical extension 1.2.3.4"),
        ("nameConstraints=critical,excluded;RID:1.2.3.4", "critical extension 2.5.29.30"),
    ] {
        let sandbox = with_ca_of(&format!("-addext {extension}"));
        sandbox.run(OWN_CA).fails_with(&[words]);
        assert!(!sandbox.path("assets").exists());
    }
    for extension in [
        "extendedKeyUsage=critical,serverAuth,clientAuth",
        "extendedKeyUsage=anyExtendedKeyUsage",
        "1.2.3.4=ASN1:NULL",
    ] {
        with_ca_of(&format!("-addext {extension}")).run(OWN_CA).ok();
    }
}

#[test]
fn the_front_proxys_ca_needs_to_sign_only_clients() {
    let sandbox = with_ca_of("-addext extendedKeyUsage=clientAuth");
    sandbox.run("render").ok();
    sandbox.write("assets/tls/front-proxy-ca.crt", sandbox.read("own.crt"));
    sandbox.write("assets/tls/front-proxy-ca.key", sandbox.read("own.key"));
    sandbox.run("render").ok();
}

#[test]
fn a_patch_can_delete_an_object() {
    let delete = |target: &str| format!("patches: [{{{target}, patch: {{$patch: delete}}}}]");
    let sandbox = Sandbox::rendered("");
    sandbox.write("cluster.yaml", delete("kind: Deployment, name: coredns"));
    sandbox.run("render --config cluster.yaml").ok();
    assert!(!sandbox.path("assets/manifests/coredns.yaml").exists());
    sandbox.run("start --dry-run").ok();

    let (sandbox, _) = render(delete("kind: DaemonSet, name: flannel"));
    let left = sandbox.documents("assets/manifests/flannel.yaml");
    assert!(!left.is_empty() && left.iter().all(|it| it["kind"] != "DaemonSet"));
    assert_refused(&delete("kind: Pod, name: etcd"), &["no Pod etcd"]);
}

#[test]
fn a_flag_that_drops_items_of_the_config_file_names_them() {
    let (sandbox, run) = render(
        "extra-arg: [etcd=--auth-token=hunter2, kubelet=--v=2]\napi-server-alt-names: a.test",
    );
    assert_eq!(run.ok().stderr, "");
    let flags = "--extra-arg kubelet=--v=4 --api-server-alt-names b.test";
    let run = sandbox.run(&format!("render --config cluster.yaml {flags}")).ok();
    assert_has(&run.stderr, &["drops etcd=--auth-token;", "drops a.test;"]);
    assert!(!sandbox.read(&file(ETCD)).contains("--password"));
}

#[test]
fn the_input_of_another_tool_is_refused_with_the_way_to_use_it() {
    for (name, text, cure) in [
        ("kustomization.yaml", "resources: [a.yaml]", "kubectl kustomize"),
        ("a/kustomization.yml", "apiVersion: kustomize.config.k8s.io/v1beta1", "kubectl kustomize"),
        ("a/Chart.yaml", "apiVersion: v2\nname: a", "`charts`"),
    ] {
        let sandbox = Sandbox::rendered("");
        let path = format!("assets/manifests/{name}");
        sandbox.write(&path, text);
        sandbox.run("start --dry-run").fails_with(&[name, cure]);

        let of_flux = "apiVersion: kustomize.toolkit.fluxcd.io/v1\nkind: Kustomization\n";
        sandbox.write(&path, format!("{of_flux}metadata: {{name: a}}"));
        sandbox.run("start --dry-run").ok();
    }
}

#[test]
fn assets_render_again_once_your_own_keys_and_certificates_are_gone() {
    for first in [OWN_CA, EXTERNAL_ETCD] {
        let sandbox = with_external_etcd();
        sandbox.run(first).ok();
        let before = sandbox.files("assets");
        for gone in ["own.key", "own.crt", "client.key", "client.crt"] {
            fs::remove_file(sandbox.path(gone)).unwrap();
            sandbox.run("render --config assets/cluster.yaml").ok();
            assert!(sandbox.files("assets") == before, "{gone}");
        }
        sandbox.run(&first.replace("own.crt", "typo.crt")).fails_with(&["typo.crt"]);
    }
}
