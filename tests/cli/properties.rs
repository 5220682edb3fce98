//! Seeded properties of `render`, and of reading its work back.

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};

use ipnetwork::IpNetwork;
use proptest::prelude::*;
use proptest::sample::Index;
use proptest::test_runner::RngSeed;

use crate::support::{Run, Sandbox, assert_flags, command_line, documents};

fn range(address: IpAddr, prefix: u8) -> IpNetwork {
    IpNetwork::new(IpNetwork::new(address, prefix).unwrap().network(), prefix).unwrap()
}

/// Service and pod ranges that work together: IPv4, IPv6, or both in either order.
fn ranges() -> impl Strategy<Value = Vec<(IpNetwork, IpNetwork)>> {
    let ipv4 = (any::<u32>(), 12..=27u8, 12..=24u8).prop_map(|(bits, services, pods)| {
        let within = |base: u32| Ipv4Addr::from_bits(base << 16 | bits >> 12).into();
        (range(within(0xac10), services), range(within(0x0a00), pods))
    });
    let ipv6 = (any::<u128>(), 108..=124u8, 48..=64u8).prop_map(|(bits, services, pods)| {
        let within = |base: u128| Ipv6Addr::from_bits(base << 112 | bits >> 16).into();
        (range(within(0xfd03), services), range(within(0xfd02), pods))
    });
    (ipv4, ipv6).prop_flat_map(|(a, b)| prop::sample::subsequence(vec![a, b], 1..=2).prop_shuffle())
}

/// Asserts success, or an error with a hint: never a panic.
#[track_caller]
fn assert_orderly(run: Run) -> Run {
    if run.code == Some(0) { run } else { run.fails_with(&[]) }
}

proptest! {
    #![proptest_config(ProptestConfig {
        cases: 24,
        rng_seed: RngSeed::Fixed(1),
        failure_persistence: None,
        ..ProptestConfig::default()
    })]

    #[test]
    fn valid_settings_are_read_back_and_render_the_same_from_the_saved_file(
        ranges in ranges(),
        port in 3000..10_000u16,
        choices in "--network-provider (flannel|bridge|none) --proxy-mode (iptables|nftables|none) \
                    --kubernetes-version 1\\.3[234]\\.[0-9] --cluster-domain [a-z]{1,9}(\\.[a-z][a-z0-9]{0,5}){0,2}",
    ) {
        let (services, pods): (Vec<_>, Vec<_>) =
            ranges.iter().map(|(services, pods)| (services.to_string(), pods.to_string())).unzip();
        let services = services.join(",");
        let pods = pods.join(",");
        let sandbox = Sandbox::rendered(&format!(
            "--service-cidr {services} --pod-cidr {pods} --api-servers https://api.test:{port} {choices}"
        ));
        let copies = documents(&sandbox.run("start --dry-run").ok().stdout);
        let services = format!("--service-cluster-ip-range={services}");
        assert_flags(&command_line(&copies[0]), &[&services, &format!("--secure-port={port}")]);
        assert_flags(&command_line(&copies[1]), &[&services, &format!("--cluster-cidr={pods}")]);
        let dns = ranges[0].0.iter().nth(10).unwrap().to_string();
        prop_assert_eq!(&sandbox.documents("assets/kubelet/config.yaml")[0]["clusterDNS"][0], &dns);

        let first = sandbox.files("assets");
        sandbox.run("render --config assets/cluster.yaml").ok();
        prop_assert!(sandbox.files("assets") == first);
    }

    #[test]
    fn any_text_in_a_flag_or_a_name_is_read_back_unchanged(
        value in "[^$\0]{0,24}|[ -#%-~\t\r\n]{0,24}",
        name in "[!-#%-~]\\PC{0,8}|yes|null|~|1e3|0x1F".prop_filter("`$` is escaped", |it| !it.contains('$')),
    ) {
        let sandbox = Sandbox::new();
        let flag = format!("--note={value}");
        let name_flag = format!("--cluster-name={name}");
        Run::of(sandbox.command().args(["render", &name_flag, "--extra-arg", &format!("kube-controller-manager={flag}")])).ok();
        let copies = documents(&sandbox.run("start --dry-run").ok().stdout);
        assert_flags(&command_line(&copies[1]), &[&flag, &name_flag]);

        let first = sandbox.files("assets");
        sandbox.run("render --config assets/cluster.yaml").ok();
        prop_assert!(sandbox.files("assets") == first);
    }

    #[test]
    fn what_render_accepts_start_accepts(
        flag in "--(pod|service)-cidr=(10\\.[0-4]\\.[0-9]{1,3}\\.0|fd00:[0-9]::)/[0-9]{1,2}\
                |--api-servers=https://([a-z.-]{1,6}|[0-9.]{1,9}|\\[[0-9:]{2,5}\\])(:[0-9]{1,5})?\
                |--(api-server-alt-names|cluster-domain|image-registry)=[a-z0-9*.:/=,-]{0,9}\
                |--node-cidr-mask-size=[0-9]{1,2}",
    ) {
        let sandbox = Sandbox::new();
        let render = assert_orderly(sandbox.run(&format!("render {flag}")));
        prop_assert_eq!(assert_orderly(sandbox.run("start --dry-run")).code, render.code);
    }

    #[test]
    fn a_damaged_asset_is_read_or_refused_with_a_hint(
        damages in prop::collection::vec((any::<[Index; 2]>(), 0..40usize, "[ -~\n]{0,4}"), 4),
    ) {
        let sandbox = Sandbox::rendered("");
        let files = Vec::from_iter(sandbox.files("assets"));
        for ([file, at], length, text) in damages {
            let (path, whole) = file.get(&files);
            let path = format!("assets/{path}");
            let start = at.index(whole.len());
            let mut damaged = whole.clone().into_bytes();
            damaged.splice(start..whole.len().min(start + length), text.bytes());
            sandbox.write(&path, damaged);
            assert_orderly(sandbox.run("start --dry-run"));
            sandbox.write(&path, whole);
        }
    }
}
