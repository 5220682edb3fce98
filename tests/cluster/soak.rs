//! A seeded mix of every event, in bursts in which none waits for the one before. For `hack/soak`.

use std::thread::sleep;
use std::time::Duration;

use proptest::prelude::*;
use proptest::sample::select;
use proptest::strategy::ValueTree;
use proptest::test_runner::{Config, RngSeed, TestRunner};

use crate::support::events::{API_SERVER, CONTROLLER_MANAGER, SCHEDULER};
use crate::support::{Clients, Host, Lab, Load, eventually, version};
use crate::three_hosts::{BALANCER, three_hosts};

const COMPONENTS: [&str; 3] = [API_SERVER, CONTROLLER_MANAGER, SCHEDULER];
const ETCD_POD: &str = "/etc/kubernetes/manifests/etcd.yaml";
/// What is left in a DaemonSet by the edits that must be undone.
const BAD_WORDS: &str = "no-such-flag|lab.invalid|etcd-prefix=/other|controllers=-daemonset|/wrong";

#[derive(Clone, Copy, Debug, PartialEq)]
enum Event {
    GoodEdit,
    BadFlag,
    MissingImage,
    HarmfulEdit,
    Deletion,
    Kill,
    Freeze,
    KillKubelet,
    KillAgent,
    FreezeEtcd,
    EditEtcd,
    PowerCut,
    Apply,
    Upgrade,
    Rotate,
}

/// Its component and its host, if it has one, and the pause after it in milliseconds.
type Step = (Event, &'static str, usize, u64);

fn plan(events: usize, hosts: usize) -> Vec<Vec<Step>> {
    use Event::*;
    let seed = std::env::var("SOAK_SEED").expect("hack/soak sets this").parse().unwrap();
    let mut runner =
        TestRunner::new(Config { rng_seed: RngSeed::Fixed(seed), ..Config::default() });
    let gentle = [
        GoodEdit,
        GoodEdit,
        BadFlag,
        MissingImage,
        HarmfulEdit,
        HarmfulEdit,
        Deletion,
        KillKubelet,
        Apply,
        Upgrade,
        Rotate,
    ];
    let rough = [Kill, Freeze, KillAgent, FreezeEtcd, EditEtcd, PowerCut];
    let burst = |kinds: Vec<Event>| {
        prop::collection::vec((select(kinds), select(&COMPONENTS[..]), 0..hosts, 0..4000u64), 5)
    };
    let either = prop_oneof![burst(gentle.into()), burst([&gentle[..], &rough, &rough].concat())];
    prop::collection::vec(either, events.div_ceil(5)).new_tree(&mut runner).unwrap().current()
}

fn events(default: usize) -> usize {
    std::env::var("SOAK_EVENTS").map_or(default, |count| count.parse().unwrap())
}

#[test]
#[ignore = "it takes twenty minutes: run hack/soak"]
fn on_one_host() {
    let lab = Lab::new();
    let host = lab.host(2).steady_cluster("");
    soak(&[host], &host.url(), plan(events(100), 1));
}

#[test]
#[ignore = "it takes a quarter of an hour: run hack/soak"]
fn on_three_hosts() {
    let lab = Lab::new();
    let hosts = [2, 3, 4].map(|number| lab.host(number));
    let _balancer = three_hosts(&lab, hosts, "");
    hosts[0].serve("web", &hosts[0]);
    soak(&hosts, BALANCER, plan(events(30), 3));
}

fn soak(hosts: &[Host], url: &str, plan: Vec<Vec<Step>>) {
    let first = &hosts[0];
    let writer = Load::outside(first, &[url]);
    let mut number = 0;
    hosts.iter().for_each(add_patch_releases);
    for burst in plan {
        let clients = (!burst.iter().any(loses_requests)).then(|| Clients::at(first, url));
        let mut commands = Vec::new();
        for (event, component, host, pause) in burst {
            number += 1;
            println!("== event {number}: {event:?}, {component}, {}", hosts[host].name());
            match command(event, number) {
                Some(command) => {
                    let unit = format!("--unit command-{number} --working-directory /");
                    first.until(&format!("systemd-run {unit} bash -ec '{command} --timeout 30s'"));
                    commands.push(command);
                }
                None => cause(&hosts[host], event, component, number),
            }
            sleep(Duration::from_millis(pause));
        }
        first.until("test -z \"$(systemctl list-units --state running --no-legend 'command-*')\"");
        first
            .sh("journalctl --unit 'command-*' --cursor-file /cursor -o cat || true")
            .lines()
            .for_each(|line| println!("{line}"));
        heal(first);
        finish(first, &commands);
        first.runs_a_new_deployment();
        first.resolves_names();
        clients.into_iter().for_each(Clients::assert_none_failed);
    }
    let tally = writer.stop();
    tally.assert_no_write_lost(first);
    println!("{} writes were acknowledged, and none was lost", tally.written().count());
}

/// Each is the lab's one release under another tag, so that there is always one to upgrade to.
fn add_patch_releases(host: &Host) {
    let (minor, own) = (minor_version(), version());
    host.sh(&format!(
        "for name in {} kube-proxy; do
        ctr -n k8s.io images tag registry.k8s.io/$name:v{own} $(seq -f registry.k8s.io/$name:v{minor}.%g 101 200); done",
        COMPONENTS.join(" ")
    ));
}

fn minor_version() -> String {
    version().rsplit_once('.').unwrap().0.into()
}

/// It runs beside the other events. No CA is rotated, so the clients keep their certificates.
fn command(event: Event, number: u32) -> Option<String> {
    let running = "$(kubectl --kubeconfig assets/auth/kubeconfig -n kube-system get ds kube-apiserver -o jsonpath={..image} | cut -d: -f2)";
    let patch = 101 + number % 100;
    Some(match event {
        Event::Apply => format!(
            "bootkube render --config assets/cluster.yaml --kubernetes-version {running} --stub-domain n{number}.test=198.18.0.1
            bootkube apply --yes --force"
        ),
        Event::Upgrade => format!("bootkube upgrade --kubernetes-version v{}.{patch}", minor_version()),
        Event::Rotate => "bootkube rotate encryption --yes".into(),
        _ => return None,
    })
}

/// Whatever has cut a command short, running it again finishes or undoes it.
fn finish(host: &Host, commands: &[String]) {
    let status = host.status();
    let unfinished = status["rollout"]["command"].as_str().map(String::from);
    let rotating = status["rotation"].is_object().then(|| "rotate".to_owned());
    for name in unfinished.into_iter().chain(rotating) {
        let command = commands.iter().rfind(|command| command.contains(&name)).unwrap();
        println!("{}", host.run(&format!("exec 2>&1; {command}")).stdout);
    }
    host.settle();
}

/// Without its agent, a server that is leaving waits for no copy.
fn loses_requests(&(event, component, ..): &Step) -> bool {
    match event {
        Event::Kill | Event::Freeze => component == API_SERVER,
        Event::KillAgent | Event::FreezeEtcd | Event::EditEtcd | Event::PowerCut => true,
        _ => false,
    }
}

fn cause(host: &Host, event: Event, component: &str, number: u32) {
    let ks = "kubectl --request-timeout=5s -n kube-system";
    let edit = |field: &str, value: &str| {
        let path = format!("/spec/template/spec/containers/0/{field}");
        let patch = serde_json::json!([{"op": "add", "path": path, "value": value}]);
        host.until(&format!(
            "{ks} get ds {component} || {ks} apply -f assets/manifests/{component}.yaml
            {ks} patch ds {component} --type json -p '{patch}'"
        ));
    };
    // The event before may have ended the program, so this waits until there is one to hit.
    let signal = |signal, program: &str| host.until(&format!("pkill -{signal} -of '^{program}'"));
    match (event, component) {
        (Event::GoodEdit, _) => edit("command/-", &format!("--log-flush-frequency={number}s")),
        (Event::BadFlag, _) => edit("command/-", "--no-such-flag"),
        (Event::MissingImage, _) => {
            // That keeps the runtime from asking any registry for it.
            edit("imagePullPolicy", "Never");
            edit("image", "lab.invalid/missing:v1.34.3");
        }
        (Event::HarmfulEdit, API_SERVER) => edit("command/-", "--etcd-prefix=/other"),
        (Event::HarmfulEdit, CONTROLLER_MANAGER) => edit("command/-", "--controllers=-daemonset"),
        (Event::HarmfulEdit, _) => edit("livenessProbe/httpGet/path", "/wrong"),
        (Event::Deletion, _) => {
            host.until(&format!("{ks} delete ds {component} --ignore-not-found"))
        }
        (Event::Kill, _) => signal("KILL", component),
        (Event::Freeze, _) => signal("STOP", component),
        (Event::KillKubelet, _) => signal("KILL", "/usr/local/bin/kubelet"),
        (Event::KillAgent, _) => signal("KILL", "/opt/bin/bootkube agent"),
        (Event::FreezeEtcd, _) => signal("STOP", "etcd"),
        (Event::EditEtcd, _) => drop(host.sh(&format!(
            "sed -i 's/--snapshot-count=[0-9]*/--snapshot-count={0}/' {ETCD_POD}
            grep -qe --snapshot-count={0} {ETCD_POD}",
            10_000 + number
        ))),
        (Event::PowerCut, _) => host.cut_power(),
        (Event::Apply | Event::Upgrade | Event::Rotate, _) => unreachable!("these are commands"),
    }
}

/// Does what `status` says, until it says nothing.
fn heal(host: &Host) {
    for component in COMPONENTS {
        let is_sound = format!(
            "kubectl -n kube-system get ds {component} --request-timeout=5s -o jsonpath='{{.spec}}' >/run/spec
            ! grep -qE '{BAD_WORDS}' /run/spec"
        );
        eventually(&format!("{component} is undone"), || {
            if host.run(&is_sound).succeeded() {
                return true;
            }
            if let Some(undo) = host.covered(component).iter().find_map(|it| it["undo"].as_str()) {
                println!("{undo}");
                host.run(undo);
            }
            false
        });
    }
}
