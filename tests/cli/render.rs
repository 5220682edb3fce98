//! `render`: what it refuses, and where each value ends up.

use serde_json::json;

use crate::support::{Run, Sandbox, assert_flags, assert_has};

const API_SERVER: &str = "assets/manifests/kube-apiserver.yaml";
const MANAGER: &str = "assets/manifests/kube-controller-manager.yaml";
const PROXY: &str = "assets/manifests/kube-proxy.yaml";
const ETCD: &str = "assets/static-manifests/etcd.yaml";
const KUBELET: &str = "assets/kubelet/config.yaml";
const UNIT: &str = "assets/kubelet/kubelet.service";

/// The names of a certificate, as openssl prints them.
fn names(sandbox: &Sandbox, certificate: &str) -> Vec<String> {
    let print = format!("x509 -in assets/tls/{certificate}.crt -noout -ext subjectAltName");
    let printed = sandbox.openssl(&print).ok().stdout;
    let names = printed.lines().last().unwrap().split(',');
    let canonical = |name: &str| match name.trim().split_once(':').unwrap() {
        ("DNS", name) => name.to_owned(),
        (_, address) => address.parse::<std::net::IpAddr>().unwrap().to_string(),
    };
    names.map(canonical).collect()
}

#[track_caller]
fn assert_named(sandbox: &Sandbox, certificate: &str, name: &str) {
    let names = names(sandbox, certificate);
    assert_eq!(names.iter().filter(|&it| it == name).count(), 1, "{name} in {names:?}");
}

fn cluster_ip(sandbox: &Sandbox, service: &str) -> serde_json::Value {
    sandbox.documents(&format!("assets/manifests/{service}-service.yaml"))[0]["spec"]["clusterIP"]
        .take()
}

#[test]
fn the_service_range_and_its_addresses_reach_every_asset() {
    #[rustfmt::skip]
    let cases = [
        ("10.3.0.0/24",             "10.2.0.0/16",             ["10.3.0.1", "10.3.0.10", "10.3.0.15"]),
        ("10.87.116.64/26",         "10.2.0.0/16",             ["10.87.116.65", "10.87.116.74", "10.87.116.79"]),
        ("10.3.0.224/27",           "10.2.0.0/16",             ["10.3.0.225", "10.3.0.234", "10.3.0.239"]),
        ("fd00:3::/64",             "fd00:2::/56",             ["fd00:3::1", "fd00:3::a", "fd00:3::f"]),
        ("10.3.0.0/24,fd00:3::/108", "10.2.0.0/16,fd00:2::/56", ["10.3.0.1", "10.3.0.10", "10.3.0.15"]),
        ("fd00:3::/108,10.3.0.0/24", "10.2.0.0/16,fd00:2::/56", ["fd00:3::1", "fd00:3::a", "fd00:3::f"]),
    ];
    for (services, pods, [api, dns, etcd]) in cases {
        let sandbox = Sandbox::rendered(&format!("--service-cidr {services} --pod-cidr {pods}"));
        for file in [API_SERVER, MANAGER] {
            let flag = format!("--service-cluster-ip-range={services}");
            assert_flags(&sandbox.command_line(file), &[&flag]);
        }
        assert_named(&sandbox, "apiserver", api);
        assert_eq!(cluster_ip(&sandbox, "coredns"), dns);
        assert_eq!(sandbox.documents(KUBELET)[0]["clusterDNS"], json!([dns]));
        assert_eq!(cluster_ip(&sandbox, "etcd"), etcd);
        assert_named(&sandbox, "etcd/server", etcd);
    }
}

#[test]
fn the_pod_range_reaches_the_controller_manager_the_proxy_and_the_network() {
    #[rustfmt::skip]
    let cases: [(_, _, &[&str]); 4] = [
        ("--pod-cidr 172.20.0.0/20", "172.20.0.0/20", &["--node-cidr-mask-size-ipv4=24"]),
        ("--pod-cidr 10.2.0.0/25 --node-cidr-mask-size 27", "10.2.0.0/25", &["--node-cidr-mask-size-ipv4=27"]),
        ("--pod-cidr fd00:2::/56 --service-cidr fd00:3::/108", "fd00:2::/56", &["--node-cidr-mask-size-ipv6=64"]),
        (
            "--pod-cidr 10.9.0.0/16,fd00:2::/64 --service-cidr fd00:3::/108,10.3.0.0/24 --node-cidr-mask-size 80,26",
            "fd00:2::/64,10.9.0.0/16",
            &["--node-cidr-mask-size-ipv4=26", "--node-cidr-mask-size-ipv6=80"],
        ),
    ];
    for (flags, ranges, masks) in cases {
        let flannel = Sandbox::rendered(flags);
        for file in [MANAGER, PROXY] {
            assert_flags(&flannel.command_line(file), &[&format!("--cluster-cidr={ranges}")]);
        }
        assert_flags(&flannel.command_line(MANAGER), masks);

        let objects = flannel.documents("assets/manifests/flannel.yaml");
        let config = objects.iter().find_map(|it| it["data"]["net-conf.json"].as_str()).unwrap();
        let config: serde_json::Value = serde_json::from_str(config).unwrap();
        let bridge = Sandbox::rendered(&format!("{flags} --network-provider bridge"));
        for (key, switch, nft) in
            [("Network", "EnableIPv4", "ip"), ("IPv6Network", "EnableIPv6", "ip6")]
        {
            let range = ranges.split(',').find(|range| range.contains(':') == (nft == "ip6"));
            assert_eq!((config[key].as_str(), &config[switch]), (range, &json!(range.is_some())));
            let rule = format!("{nft} saddr {}", range.unwrap_or_default());
            assert_eq!(
                bridge.read("assets/manifests/bridge.yaml").contains(&rule),
                range.is_some()
            );
        }
    }
}

#[test]
fn host_bits_are_dropped_with_a_warning() {
    let sandbox = Sandbox::new();
    let run = sandbox.run("render --service-cidr 10.33.1.200/16 --pod-cidr 10.2.3.4/16").ok();
    assert_has(&run.stderr, &["warning: --service-cidr 10.33.1.200/16", "using 10.2.0.0/16"]);
    assert_has(&run.stdout, &["10.33.0.0/16\n", "10.33.0.1\n", "10.33.0.10\n", "10.33.0.15\n"]);
    assert_flags(&sandbox.command_line(API_SERVER), &["--service-cluster-ip-range=10.33.0.0/16"]);
}

#[test]
fn a_bad_value_is_refused_with_its_cure_and_nothing_is_written() {
    #[rustfmt::skip]
    let cases: &[(&str, &[&str])] = &[
        ("--service-cidr 10.3.0.0/28", &["too small", "etcd needs 10.3.0.15", "use 10.3.0.0/27"]),
        ("--service-cidr 10.3.0.7/32", &["too small", "use 10.3.0.0/27"]),
        ("--service-cidr 10.3.0.0/24,fd00:3::/126 --pod-cidr 10.2.0.0/16,fd00:2::/56", &["too small", "fd00:3::/125"]),
        ("--service-cidr fd00:3::/64 --pod-cidr fd00:2::/56 --kubernetes-version 1.33.4", &["too large", "fd00:3::/108"]),
        ("--service-cidr 10.128.0.0/11 --kubernetes-version 1.32.3", &["too large", "10.128.0.0/12"]),
        ("--service-cidr fd00:3::/63 --pod-cidr fd00:2::/56", &["too large", "fd00:3::/64"]),
        ("--service-cidr 10.3.0.0/24,10.4.0.0/24", &["one range per family"]),
        ("--service-cidr fd00:3::/108", &["is IPv6", "--pod-cidr", "fd00:2::/56"]),
        ("--service-cidr 10.3.0.0", &["no prefix length", "10.3.0.0/24"]),
        ("--service-cidr 10.3.0.0/255.255.255.0", &["dotted mask", "10.3.0.0/24"]),
        ("--service-cidr 10.3.0.0/33", &["not a range"]),
        ("--service-cidr 010.3.0.0/24", &["not a range"]),
        ("--service-cidr 127.3.0.0/24", &["loopback"]),
        ("--pod-cidr 10.2.0.0/25", &["narrower than one node's /24", "--node-cidr-mask-size"]),
        ("--pod-cidr 10.2.0.0/31", &["10.2.0.0/31", "use 10.2.0.0/24 or wider\n"]),
        ("--pod-cidr fd00:2::/32 --service-cidr fd00:3::/108", &["too large", "fd00:2::/48"]),
        ("--pod-cidr 10.0.0.0/8 --service-cidr 10.3.0.0/24", &["--pod-cidr 10.0.0.0/8", "--service-cidr 10.3.0.0/24", "overlap"]),
        ("--pod-cidr 10.3.4.0/24 --service-cidr 10.3.0.0/16", &["overlap"]),
        ("--node-cidr-mask-size 31", &["no address for a pod", "30 or less"]),
        ("--node-cidr-mask-size 24,25", &["two masks"]),
        ("--node-cidr-mask-size wide", &["not a prefix length"]),
        ("--api-servers https://fd00:18::2:6443", &["https://[fd00:18::2]:6443"]),
        ("--api-servers http://api.test:6443", &["https://api.test:6443"]),
        ("--api-servers api.test:6443", &["https://api.test:6443"]),
        ("--api-servers https://api.test:6443/k8s", &["more than a host and a port"]),
        ("--api-servers https://api.test:65536", &["not a URL"]),
        ("--api-servers https://0.0.0.0:6443", &["nothing that a client can connect to"]),
        ("--api-servers https://127.0.0.2:6443", &["use 127.0.0.1"]),
        ("--api-servers https://api.test:2379", &["another component"]),
        ("--api-servers https://api.test:10256", &["another component"]),
        ("--api-servers https://10.2.0.5:6443", &["--pod-cidr 10.2.0.0/16 contains 10.2.0.5"]),
        ("--api-servers https://10.3.0.1:443", &["--service-cidr 10.3.0.0/24 contains 10.3.0.1"]),
        ("--api-server-alt-names IP=api.test", &["DNS=api.test"]),
        ("--api-server-alt-names DNS=192.0.2.1", &["IP=192.0.2.1"]),
        ("--api-server-alt-names 192.0.2.256", &["not a DNS name"]),
        ("--api-server-alt-names URI=x", &["unknown kind"]),
        ("--cluster-domain corp_internal", &["--cluster-domain", "not a DNS name"]),
        ("--kubernetes-version 1.31.9", &["too old", "v1.32.0"]),
        ("--kubernetes-version 1.34", &["all three numbers"]),
        ("--network-provider experimental-calico", &["--network-provider none", "tigera-operator"]),
        ("--network-provider weave", &["flannel or bridge"]),
        ("--cloud-provider aws", &["--cloud-provider external"]),
        ("--cert-lifetime 5s", &["1m or more"]),
        ("--ca-certificate-path ca.crt", &["--ca-private-key-path"]),
        ("--etcd-servers https://etcd.test:2379", &["give all four"]),
        ("--extra-arg apiserver=--v=2", &["kube-apiserver=--v=2"]),
        ("--extra-arg etcd=log-level=debug", &["etcd=--log-level=VALUE"]),
        ("--extra-arg kube-apiserver=--secure-port=7443", &["7443", "--api-servers"]),
        ("--extra-arg kube-apiserver=--secure_port=7443", &["7443", "--api-servers"]),
        ("--extra-arg kube-proxy=--cluster-cidr=10.9.0.0/16", &["10.9.0.0/16 in manifests/kube-proxy.yaml"]),
    ];
    for (flags, words) in cases {
        let sandbox = Sandbox::new();
        let run = sandbox.run(&format!("render {flags}")).fails_with(words);
        assert_eq!((run.stdout.as_str(), sandbox.path("assets").exists()), ("", false), "{flags}");
    }
}

#[test]
fn a_refusal_does_not_repeat_a_password() {
    for flags in [
        "--api-servers https://me:hunter2@api.test",
        "--image-registry me:hunter2@mirror.test",
        "--extra-arg etcd=password=hunter2",
        "--extra-arg ectd=--password=hunter2",
    ] {
        let run = Sandbox::new().run(&format!("render {flags}")).fails_with(&[]);
        assert!(!run.stderr.contains("hunter2"), "{}", run.stderr);
    }
}

#[test]
fn the_endpoint_reaches_the_api_server_its_probes_and_every_client() {
    for (given, host, port, url) in [
        (
            "https://api.example.test:1443",
            "api.example.test",
            1443,
            "https://api.example.test:1443",
        ),
        ("HTTPS://Api.Example.Test./", "api.example.test", 443, "https://api.example.test:443"),
        ("https://[fd00:18:0::2]:6443", "fd00:18::2", 6443, "https://[fd00:18::2]:6443"),
    ] {
        let sandbox = Sandbox::rendered(&format!("--api-servers {given},https://192.0.2.9:8443"));
        assert_flags(&sandbox.command_line(API_SERVER), &[&format!("--secure-port={port}")]);
        let server = &sandbox.documents(API_SERVER)[0]["spec"]["template"]["spec"]["containers"][0];
        assert_eq!(server["livenessProbe"]["httpGet"]["port"], port);
        for file in ["assets/auth/kubeconfig", "assets/auth/kubeconfig-kubelet"] {
            assert_eq!(sandbox.documents(file)[0]["clusters"][0]["cluster"]["server"], url);
        }
        assert_has(&sandbox.read("assets/manifests/kube-proxy-config.yaml"), &[url]);
        let variables = [format!("value: \"{host}\""), format!("value: \"{port}\"")];
        assert_has(&sandbox.read("assets/manifests/flannel.yaml"), &[&variables[0], &variables[1]]);
        assert_named(&sandbox, "apiserver", host);
        assert_named(&sandbox, "apiserver", "192.0.2.9");
    }
}

#[test]
fn alternative_names_are_added_once_each_in_lower_case() {
    let sandbox = Sandbox::rendered(
        "--api-server-alt-names DNS=API.Example.Test,DNS=api.example.test,api.example.test.,\
         ip=192.0.2.1,192.0.2.1,[FD00:18:0::2],*.Apps.Test,IP=10.3.0.1",
    );
    for name in
        ["api.example.test", "192.0.2.1", "fd00:18::2", "*.apps.test", "10.3.0.1", "kubernetes"]
    {
        assert_named(&sandbox, "apiserver", name);
    }
}

#[test]
fn the_domain_reaches_the_certificates_dns_and_the_kubelet() {
    let sandbox = Sandbox::rendered("--cluster-domain Corp.Internal.");
    assert_named(&sandbox, "apiserver", "kubernetes.default.svc.corp.internal");
    assert_named(&sandbox, "etcd/server", "kube-etcd.kube-system.svc.corp.internal");
    assert_has(
        &sandbox.read("assets/manifests/coredns-config.yaml"),
        &["kubernetes corp.internal "],
    );
    assert_eq!(sandbox.documents(KUBELET)[0]["clusterDomain"], "corp.internal");
    assert!(sandbox.files("assets").values().all(|text| !text.contains("cluster.local")));
}

#[test]
fn the_proxy_follows_its_flags() {
    let nftables = Sandbox::rendered("--proxy-mode nftables --no-proxy-cluster-cidr");
    let command = nftables.command_line(PROXY);
    assert_flags(&command, &["--proxy-mode=nftables"]);
    assert!(!command.iter().any(|flag| flag.starts_with("--cluster-cidr")));
    assert_has(&nftables.read("assets/manifests/flannel.yaml"), &["\"EnableNFTables\": true"]);

    let files = Sandbox::rendered("--proxy-mode none --network-provider none").files("assets");
    let is_left_out = |name| files.keys().all(|path| !path.contains(name));
    assert!(["kube-proxy", "flannel", "bridge"].into_iter().all(is_left_out));
}

#[test]
fn the_registry_and_the_version_reach_every_image() {
    for provider in ["flannel", "bridge"] {
        let files = Sandbox::rendered(&format!(
            "--image-registry mirror.test:5000/k8s/ --kubernetes-version 1.33.4 --network-provider {provider}"
        ))
        .files("assets");
        let lines = files.values().flat_map(|text| text.lines());
        let images: Vec<_> = lines.filter_map(|line| line.trim().strip_prefix("image: ")).collect();
        assert!(images.contains(&"\"mirror.test:5000/k8s/coredns/coredns:v1.14.7\""));
        for image in images {
            assert!(image.starts_with("\"mirror.test:5000/k8s/"), "{image}");
            assert_eq!(image.contains("k8s/kube-"), image.ends_with(":v1.33.4\""), "{image}");
        }
    }
}

#[test]
fn a_newer_kubernetes_gets_a_warning() {
    let run = Sandbox::new().run("render --kubernetes-version v1.38.0-rc.1").ok();
    assert_has(&run.stderr, &["warning: Kubernetes v1.38.0-rc.1 is newer than 1.37"]);
}

#[test]
fn an_external_cloud_reaches_the_controller_manager_and_the_kubelet() {
    let sandbox = Sandbox::rendered("--cloud-provider external");
    assert_flags(&sandbox.command_line(MANAGER), &["--cloud-provider=external"]);
    assert_has(&sandbox.read(UNIT), &[" --cloud-provider=external"]);
}

#[test]
fn an_extra_flag_replaces_ours_in_its_component_alone() {
    let sandbox = Sandbox::rendered(
        "--extra-arg kube-apiserver=--profiling=true --extra-arg etcd=--snapshot-count=5 \
         --extra-arg kube-proxy=--v=4 --extra-arg kubelet=--max-pods=50",
    );
    assert_flags(&sandbox.command_line(API_SERVER), &["--profiling=true"]);
    assert_flags(&sandbox.command_line(MANAGER), &["--profiling=false"]);
    assert_flags(&sandbox.command_line(ETCD), &["--snapshot-count=5"]);
    assert_flags(&sandbox.command_line(PROXY), &["--v=4"]);
    assert_has(&sandbox.read(UNIT), &[" --max-pods=50\n"]);
}

#[test]
fn awkward_text_stays_text() {
    for text in
        ["a: b # c", "\"'\\", "<a&b>", "{{domain}}", "*x, &y [z]", "yes", "0644", " é\u{2028}🙂 "]
    {
        let sandbox = Sandbox::new();
        let flag = format!("--version={text}\n- --injected");
        let mut command = sandbox.command();
        command.args(["render", "--cluster-name", text]);
        for program in ["kube-apiserver", "kube-proxy", "etcd", "kubelet"] {
            command.args(["--extra-arg", &format!("{program}={flag}")]);
        }
        Run::of(&mut command).ok();
        for file in [API_SERVER, PROXY, ETCD] {
            assert_eq!(sandbox.command_line(file).last(), Some(&flag));
        }
        assert!(sandbox.read(UNIT).contains("\\n- --injected\"\nRestart="));
        assert_flags(&sandbox.command_line(MANAGER), &[&format!("--cluster-name={text}")]);
        assert_eq!(sandbox.documents("assets/auth/kubeconfig")[0]["current-context"], text);
        assert_eq!(sandbox.documents("assets/cluster.yaml")[0]["cluster-name"], text);
    }
}

#[test]
fn dollars_survive_the_kubelet_and_systemd_but_a_pod_may_name_its_variables() {
    let sandbox = Sandbox::rendered(
        "--cluster-name $(HOST_IP) --extra-arg etcd=--auth-token=pa$$word --extra-arg kubelet=--note=5%$A \
         --extra-arg kube-apiserver=--external-hostname=$(HOST_IP)",
    );
    assert_flags(&sandbox.command_line(MANAGER), &["--cluster-name=$$(HOST_IP)"]);
    assert_flags(&sandbox.command_line(ETCD), &["--auth-token=pa$$$$word"]);
    assert_flags(&sandbox.command_line(API_SERVER), &["--external-hostname=$(HOST_IP)"]);
    assert_has(&sandbox.read(UNIT), &["\"--note=5%%$$A\""]);
}

#[test]
fn the_summary_gives_ranges_addresses_and_the_next_command() {
    let default = Sandbox::new().run("render").ok();
    assert_eq!(default.stderr, "");
    insta::assert_snapshot!("default_summary", default.stdout);

    let flags = "render --pod-cidr 10.2.0.0/16,fd00:2::/56 --service-cidr fd00:3::/108,10.3.0.0/24 \
                 --api-servers https://api.example.test:1443 --asset-dir";
    let sandbox = Sandbox::new();
    let dual = Run::of(sandbox.command().args(flags.split_whitespace()).arg("my assets")).ok();
    insta::assert_snapshot!("dual_stack_summary", dual.stdout);
}

#[test]
fn the_main_errors_read_well() {
    let transcript = [
        "render --service-cidr 10.3.0.0/28",
        "render --pod-cidr 10.2.0.0/25",
        "render --pod-cidr 10.0.0.0/8 --service-cidr 10.3.0.0/24",
        "render --pod-cidr fd00:2::/56 --service-cidr fd00:3::/64 --kubernetes-version 1.33.4",
        "render --api-servers https://fd00:18::2:6443",
        "render --extra-arg scheduler=--v=2",
        "render --extra-arg kube-apiserver=--service-cluster-ip-range=10.4.0.0/24",
        "start --dry-run",
    ]
    .map(|call| format!("$ bootkube {call}\n{}", Sandbox::new().run(call).fails_with(&[]).stderr));
    insta::assert_snapshot!("errors", transcript.join("\n"));
}

#[test]
fn a_wrong_call_exits_with_2() {
    for call in [
        "",
        "rendr",
        "render --pod-cdir 10.2.0.0/16",
        "render --pod-cidr",
        "render --proxy-mode ipvs",
        "render --cert-lifetime soon",
        "start --dry-run --service-cidr 10.3.0.0/24",
        "completions cmd",
    ] {
        let run = Sandbox::new().run(call);
        assert_eq!((run.code, run.stdout.as_str()), (Some(2), ""), "{call}");
        assert_has(&run.stderr, &["--help"]);
    }
}

#[test]
fn the_version_names_the_supported_kubernetes() {
    let expected = format!("bootkube {} (Kubernetes 1.32 to 1.37)\n", env!("CARGO_PKG_VERSION"));
    assert_eq!(Sandbox::new().run("--version").ok().stdout, expected);
}

#[test]
fn shells_complete_commands_and_flags() {
    let sandbox = Sandbox::new();
    for shell in ["zsh", "fish", "bash"] {
        let script = sandbox.run(&format!("completions {shell}")).ok().stdout;
        assert_has(&script, &["render", "service-cidr", "dry-run"]);
        sandbox.write(shell, script);
    }
    let press_tab = "source ./bash; COMP_WORDS=(bootkube render --serv) COMP_CWORD=2
        _bootkube bootkube --serv render; echo \"${COMPREPLY[@]}\"";
    let mut bash = assert_cmd::Command::new("bash");
    let offered = Run::of(bash.current_dir(sandbox.path("")).args(["-c", press_tab])).ok();
    assert_eq!(offered.stdout, "--service-cidr\n");
}

#[test]
fn a_version_past_its_end_of_life_draws_a_warning() {
    let run = Sandbox::new().run("render --kubernetes-version v1.32.3").ok();
    assert_has(&run.end_of_life, &["warning: Kubernetes 1.32", "since 2026-02-28", "maintained"]);
}

#[test]
fn a_build_suffix_becomes_a_tag_that_a_registry_takes() {
    let images = Sandbox::rendered("--kubernetes-version v1.33.4+fips.0").run("images").ok().stdout;
    assert_eq!(images.matches(":v1.33.4_fips.0\n").count(), 4, "{images}");
}

#[test]
fn flannel_uses_the_nodes_address_in_whichever_family_comes_first() {
    let flags = |ranges: &str| {
        let sandbox = Sandbox::rendered(&format!("--pod-cidr 10.2.0.0/16,fd00:2::/56 {ranges}"));
        let line =
            crate::support::command_line(&sandbox.documents("assets/manifests/flannel.yaml")[5]);
        line.into_iter().filter(|word| word.ends_with("$(HOST_IP)")).collect::<Vec<_>>()
    };
    assert_eq!(flags(""), ["--iface=$(HOST_IP)"]);
    assert_eq!(
        flags("--service-cidr fd00:3::/108,10.3.0.0/24"),
        ["--iface=$(HOST_IP)", "--public-ipv6=$(HOST_IP)"]
    );
}

#[test]
fn a_virtual_address_is_in_the_certificate_and_is_the_endpoint_unless_there_is_another() {
    for (flags, endpoint, in_certificate) in [
        ("192.0.2.100", "https://192.0.2.100:6443", "192.0.2.100"),
        (
            "[2001:DB8::1] --api-server-port 7443",
            "https://[2001:db8::1]:7443",
            "2001:DB8:0:0:0:0:0:1",
        ),
        ("192.0.2.100 --api-servers https://k.test:6443", "https://k.test:6443", "192.0.2.100"),
    ] {
        let sandbox = Sandbox::rendered(&format!("--virtual-address {flags}"));
        assert_has(&sandbox.read("assets/auth/kubeconfig"), &[endpoint]);
        let names = sandbox.openssl("x509 -in assets/tls/apiserver.crt -noout -ext subjectAltName");
        assert_has(&names.ok().stdout, &[in_certificate]);
        let before = sandbox.files("assets");
        sandbox.run("render --config assets/cluster.yaml").ok();
        assert_eq!(sandbox.files("assets"), before);
    }
}

#[test]
fn a_virtual_address_that_no_host_could_hold_is_refused() {
    for (address, words) in [
        ("192.0.2.100/24", "is not an IP address"),
        ("api.test", "is not an IP address"),
        ("127.0.0.9", "nothing that a host can hold"),
        ("fe80::1", "nothing that a host can hold"),
        ("10.3.0.77", "10.3.0.0/24"),
    ] {
        let sandbox = Sandbox::new();
        sandbox.run(&format!("render --virtual-address {address}")).fails_with(&[words, "hint: "]);
        assert!(!sandbox.path("assets").exists());
    }
}
