//! A cluster's defaults, its id and its config: what a later render keeps, and what it refuses to lose.

use std::fs;

use crate::support::{Run, Sandbox, assert_has};

const POLICIES: &str = "assets/manifests/network-policies.yaml";
const WARNING: &str = "assets/manifests/network-policies-warning.yaml";
const RENDER: &str = "render --config cluster.yaml";

/// The version, the network, and whether NetworkPolicies are enforced.
fn what_runs(sandbox: &Sandbox) -> (String, &'static str, bool) {
    let images = sandbox.run("images").ok().stdout;
    let version = images.lines().find_map(|image| image.split_once("kube-apiserver:")).unwrap().1;
    let has = |name: &&str| sandbox.path(&format!("assets/manifests/{name}.yaml")).exists();
    let network = ["flannel", "bridge"].into_iter().find(has).unwrap_or("none");
    (version.into(), network, sandbox.path(POLICIES).exists())
}

fn with_config(config: &str) -> Sandbox {
    let sandbox = Sandbox::new();
    sandbox.write("cluster.yaml", config);
    sandbox.run(RENDER).ok();
    sandbox
}

fn remove(sandbox: &Sandbox, folder: &str) {
    fs::remove_dir_all(sandbox.path(folder)).unwrap();
}

#[track_caller]
fn refuses(sandbox: &Sandbox, call: &str, words: &[&str]) -> Run {
    let before = sandbox.files("");
    let run = sandbox.run(call).fails_with(words);
    assert!(sandbox.files("") == before, "{call} wrote something");
    run
}

#[test]
fn a_new_cluster_has_kubernetes_1_36_and_enforces_network_policies_on_our_networks() {
    for (flags, network, is_enforced) in [
        ("", "flannel", true),
        ("--network-provider bridge", "bridge", true),
        ("--network-provider none", "none", false),
        ("--no-network-policies", "flannel", false),
    ] {
        let sandbox = Sandbox::rendered(flags);
        assert_eq!(what_runs(&sandbox), ("v1.36.6".into(), network, is_enforced), "{flags}");
        // Of another's network, nothing is known.
        let warning = sandbox.path(WARNING).exists().then(|| sandbox.documents(WARNING).remove(0));
        let passes = warning.map(|it| it["spec"]["validations"][0]["expression"] == "true");
        assert_eq!(passes, (network != "none").then_some(is_enforced), "{flags}");
    }
}

#[test]
fn a_policy_in_the_assets_that_nothing_enforces_is_warned_of() {
    let policy = "{apiVersion: networking.k8s.io/v1, kind: NetworkPolicy, metadata: {name: deny}}";
    for (flags, is_warned) in
        [("--no-network-policies", true), ("", false), ("--network-provider none", false)]
    {
        let sandbox = Sandbox::new();
        sandbox.write("deny.yaml", policy);
        let said = sandbox.run(&format!("render --manifests deny.yaml {flags}")).ok().stderr;
        assert_eq!(said.contains("nothing enforces") && said.contains("deny"), is_warned, "{said}");
    }
}

#[test]
fn a_cluster_keeps_its_version_network_and_add_ons_until_its_config_says_otherwise() {
    let chosen = "kubernetes-version: 1.35.6\nnetwork-provider: bridge\nno-network-policies: true";
    let sandbox = with_config(&format!("secrets-dir: secrets\n{chosen}"));
    sandbox.write("cluster.yaml", "secrets-dir: secrets");
    remove(&sandbox, "assets");
    sandbox.run(RENDER).ok();
    assert_eq!(what_runs(&sandbox), ("v1.35.6".into(), "bridge", false));

    sandbox.run(&format!("{RENDER} --kubernetes-version 1.36.1 --no-network-policies=false")).ok();
    sandbox.run(RENDER).ok();
    assert_eq!(what_runs(&sandbox), ("v1.36.1".into(), "bridge", true));
}

#[test]
fn released_assets_and_secrets_keep_the_defaults_of_their_day() {
    for format in ["format-1", "format-2"] {
        let released = format!("{}/tests/fixtures/{format}/assets", env!("CARGO_MANIFEST_DIR"));
        let files = crate::support::files(released.as_ref());
        let saved = crate::support::documents(&files["cluster.yaml"]).remove(0);

        let whole = Sandbox::new();
        files.iter().for_each(|(path, text)| whole.write(&format!("assets/{path}"), text));
        whole.run("render --force").ok();
        let (version, network, is_enforced) = what_runs(&whole);
        assert_eq!(version, saved["kubernetes-version"]);
        assert_eq!((network, is_enforced), (saved["network-provider"].as_str().unwrap(), false));

        let clone = Sandbox::new();
        let secrets = files.iter().filter(|(path, _)| path.starts_with("tls/"));
        secrets.for_each(|(path, text)| clone.write(&format!("secrets/{path}"), text));
        clone.run("render --secrets-dir secrets --force").ok();
        assert_eq!(what_runs(&clone), ("v1.34.3".into(), "flannel", false));
    }
}

#[test]
fn flags_alone_do_not_drop_the_settings_of_a_config_unless_forced() {
    for (config, dropped) in [
        ("backup-keep: 2", "backup-keep"),
        ("patches: [{kind: KubeletConfiguration, patch: {maxPods: 7}}]", "patches"),
        ("secrets-dir: secrets", "secrets-dir"),
    ] {
        let sandbox = with_config(config);
        refuses(&sandbox, "render --token-ttl 1h", &["without --config", dropped, "--force"]);
        sandbox.run("render --force").ok();
        assert_eq!(sandbox.run("render").ok().stderr, "");
    }
    let sandbox = with_config("backup-keep: 2");
    sandbox.run("render --config assets/cluster.yaml --token-ttl 1h").ok();
    refuses(&sandbox, "render --token-ttl 1h", &["backup-keep"]);

    sandbox.write("own.txt", "");
    sandbox.write("cluster.yaml", "secrets-dir: secrets\nfiles: own.txt");
    sandbox.run(RENDER).ok();
    refuses(&sandbox, "render --secrets-dir secrets", &["files"]);
}

#[test]
fn a_script_of_flags_alone_may_run_again() {
    let flags = "--secrets-dir secrets --backup-keep 2";
    assert_eq!(Sandbox::rendered(flags).run(&format!("render {flags}")).ok().stderr, "");
}

#[test]
fn an_empty_config_is_refused_over_a_cluster_that_exists() {
    for empty in ["", "\u{feff}\r\n", "# pod-cidr: 10.8.0.0/16\n", "---\n", "{}", "null"] {
        let sandbox = with_config(empty);
        for flags in ["", "--force"] {
            refuses(&sandbox, &format!("{RENDER} {flags}"), &["cluster.yaml is empty"]);
        }
    }
}

#[test]
fn cluster_id_stops_a_render_that_would_make_or_take_other_keys() {
    let sandbox = with_config("secrets-dir: secrets");
    let id = sandbox.read("secrets/tls/cluster.id");
    let config = format!("secrets-dir: secrets\ncluster-id: '{}'", id.trim().to_uppercase());
    sandbox.write("cluster.yaml", &config);
    sandbox.run(RENDER).ok();

    let other = Sandbox::rendered("--secrets-dir secrets");
    other.write("cluster.yaml", &config);
    let clone = Sandbox::new();
    clone.write("cluster.yaml", &config);
    sandbox.write("other/ca.crt", other.read("secrets/tls/ca.crt"));
    sandbox.write("other/ca.key", other.read("secrets/tls/ca.key"));
    let other_ca = "--ca-certificate-path other/ca.crt --ca-private-key-path other/ca.key";
    for call in [RENDER.into(), format!("{RENDER} --force")] {
        refuses(&clone, &call, &["holds no cluster's keys", id.trim()]);
        refuses(&other, &call, &["holds the keys of the cluster"]);
        refuses(&sandbox, &format!("{call} {other_ca}"), &["another CA"]);
    }
    clone.write("secrets/tls/cluster.id", &id);
    refuses(&clone, RENDER, &["lacks keys", "tls/ca.key", "tls/encryption.yaml"]);
    let typo = refuses(&clone, "render --cluster-id hunter2", &["hex digits", "tls/cluster.id"]);
    assert!(!typo.stderr.contains("hunter2"));
}

#[test]
fn an_ipv6_range_of_64_bits_needs_an_allocator_that_stays_inside_it() {
    let ranges = "--pod-cidr fd00:2::/56 --service-cidr fd00:3::/64";
    let faulty = format!("render {ranges} --kubernetes-version 1.34.7");
    refuses(&Sandbox::new(), &faulty, &["fd00:3::/65", "1.34.8"]);

    let sandbox = Sandbox::rendered(&format!("{ranges} --kubernetes-version 1.34.8"));
    assert_has(&sandbox.run(&faulty).ok().stderr, &["warning: ", "outside --service-cidr"]);
    sandbox.run("start --dry-run").ok();
}

#[test]
fn nftables_mode_is_warned_of_where_the_images_nft_may_crash() {
    let said = |flags| Sandbox::new().run(&format!("render {flags}")).ok().stderr;
    assert_has(&said("--proxy-mode nftables --kubernetes-version 1.36.2"), &["may crash"]);
    assert_eq!(said("--proxy-mode nftables") + &said("--kubernetes-version 1.36.2"), "");
}
