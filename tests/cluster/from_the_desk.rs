//! `hosts` and `pools`: blank hosts with a real sshd, and one command at the operator's desk.

use serde_json::{Value, json};

use crate::endpoint::{ADDRESS, VIRTUAL};
use crate::support::{Clients, Host, Lab, SUDO_PASSWORD, Site, assert_has, bootkube};
use crate::upgrades::{assert_all_calls_were_answered, serve_and_call};

const PLANE: &str = "control-plane";
const BLANK: &str =
    "test ! -e /var/lib/bootkube -a -z \"$(find /opt /run/bootkube-errand -type f 2>/dev/null)\"";
const NO_KEYS: &str = "test -z \"$(find /etc /run /root /home /tmp /opt /var/lib/bootkube -xdev -name ca.key -o -name hosts.yaml)\"";
const PROCESSES: &str = "pgrep -x 'kubelet|etcd|kube-apiserver|bootkube'";
const KILL: &str = "kill -KILL $pid";
const CUT: &str = "kill -KILL $(pgrep -P $pid -f ControlMaster)";

fn gpu_pool() -> Value {
    json!({
        "labels": {"example.com/gpu": "a100", "node-role.kubernetes.io/gpu": ""},
        "taints": ["example.com/gpu=true:NoSchedule"],
        "kubelet": {"maxPods": 60},
    })
}

/// A Node's pool, its labels under example.com, its lasting taints, and how many pods it takes.
fn marks(first: &Host, name: &str) -> String {
    let node: Value =
        serde_json::from_str(&first.kubectl(&format!("get node {name} -o json"))).unwrap();
    let labels = node["metadata"]["labels"].as_object().unwrap();
    let shown = |key: &str| key == "bootkube.io/pool" || key.starts_with("example.com/");
    let labels =
        labels.iter().filter(|(key, _)| shown(key)).map(|(_, value)| value.as_str().unwrap());
    let taints = node["spec"]["taints"]
        .as_array()
        .into_iter()
        .flatten()
        .map(|taint| taint["key"].as_str().unwrap());
    let taints = taints.filter(|key| !key.starts_with("node.kubernetes.io/"));
    labels
        .chain(taints)
        .chain(node["status"]["capacity"]["pods"].as_str())
        .collect::<Vec<_>>()
        .join(" ")
}

fn kubelets(hosts: &[Host]) -> Vec<String> {
    hosts.iter().map(|host| host.sh("pgrep -x kubelet")).collect()
}

fn members(first: &Host) -> String {
    let status = first.status();
    let mut names: Vec<_> = status["etcd"]["members"]
        .as_array()
        .unwrap()
        .iter()
        .map(|it| it["name"].as_str().unwrap())
        .collect();
    names.sort_unstable();
    names.join(" ")
}

#[test]
fn one_command_makes_five_blank_hosts_a_cluster_and_then_keeps_their_pools() {
    let lab = Lab::new();
    let site = &mut Site::new(&lab);
    let hosts @ [first, second, third, gpu, worker] =
        [2, 3, 4, 5, 6].map(|number| site.machine(number));
    let bastion = site.machine(9);
    let _mirror = lab.mirror(&first);
    site.add_user(&second, "ada ALL=(ALL) ALL");
    site.add_user(&gpu, "ada ALL=(ALL) ALL");
    site.add_user(&worker, "ada ALL=(ALL) NOPASSWD: ALL");
    site.configure(&third, "ProxyJump node9");
    third.sh(&format!(
        "echo 'AllowUsers root@{}' >>/etc/ssh/sshd_config; systemctl restart ssh",
        bastion.address()
    ));
    site.project.config["virtual-address"] = ADDRESS.into();
    site.project.config["pools"] = json!({"gpu": gpu_pool()});

    site.list(&[
        ("node2", PLANE),
        ("198.18.0.2", PLANE),
        ("nobody@node4", PLANE),
        ("ada@node5", "gpu"),
    ]);
    site.apply("")
        .fails_with(&["node2 and 198.18.0.2 are one machine", "nobody@node4: cannot log in"]);
    site.list(&[
        ("node2", PLANE),
        ("ada@node3", PLANE),
        ("node4", PLANE),
        ("ada@node5", "gpu"),
        ("ada@node6", "worker"),
    ]);
    for host in [second, worker] {
        host.sh("systemd-run --unit squatter busybox httpd -f -p 10250");
    }
    site.apply("")
        .fails_with(&["ada@node3: port 10250 is in use", "ada@node6: port 10250 is in use"]);
    site.diff().fails_with(&[
        "host ada@node5: to be installed",
        "a new cluster",
        "bootkube recover",
    ]);
    site.project.desk.sh("test ! -e secrets -a ! -e assets; rm asked");
    for host in hosts {
        host.sh(&format!("{BLANK}; systemctl stop squatter || true"));
    }

    let founded = site.apply("");
    assert_has(&founded.stderr, &["export KUBECONFIG=", "assets/auth/kubeconfig"]);
    assert!(!founded.stderr.contains(SUDO_PASSWORD));
    founded.ok();
    assert_eq!(site.project.desk.sh("wc -l <asked; rm asked"), "1");
    first.serve("web", &worker);
    first.resolves_names();
    assert_eq!(members(&first), "node2 node3 node4");
    assert_eq!(marks(&first, "node5"), "gpu a100 example.com/gpu 60");
    assert_eq!(marks(&first, "node6"), "worker 110");
    assert_has(
        &gpu.sh("grep -A3 registerWithTaints /etc/kubernetes/kubelet/config.yaml"),
        &["example.com/gpu"],
    );
    assert!(
        site.project
            .run("bootkube status")
            .ok()
            .lines()
            .any(|row| row.starts_with("node5") && row.ends_with(" gpu"))
    );
    assert_eq!(
        site.project.run("bootkube token list | grep -c 'bootkube apply' || true").ok(),
        "0"
    );
    for host in hosts {
        host.sh("cmp /opt/bin/bootkube $(command -v bootkube); test ! -e /opt/.bootkube-upload -a ! -e /run/bootkube-errand/files");
    }
    for host in [gpu, worker] {
        host.sh(NO_KEYS);
    }
    assert_has(&site.apply("").stderr, &["nothing to change"]);
    site.project.desk.sh("test ! -e asked");

    a_worker_cannot_take_a_pools_labels(&worker);
    a_change_of_a_pool_touches_only_its_hosts(site, &hosts);

    site.project.pop("hosts");
    assert_has(&site.apply("").ok(), &["host ada@node6: no longer in the list"]);
    first.kubectl("get node node6; kubectl delete pod web");
    site.apply("--prune").ok();
    assert_eq!(first.kubectl("get nodes,hosts -o name | grep -c node6 || true"), "0");
    worker.sh("test ! -e /var/lib/bootkube -a ! -e /opt/bin/bootkube; ! pgrep -x kubelet");
    site.project.run("SUDO_ASKPASS=./askpass bootkube backup --ssh-config ssh_config --output kept.tar.gz; bootkube backup --verify kept.tar.gz").ok();
}

fn a_worker_cannot_take_a_pools_labels(worker: &Host) {
    let label = |text: &str| {
        worker.run(&format!("command kubectl --kubeconfig /etc/kubernetes/auth/kubelet.kubeconfig label --overwrite node node6 {text}"))
    };
    for text in ["example.com/gpu=a100", "bootkube.io/pool=gpu", "bootkube.io/pool-"] {
        label(text).fails_with(&["only its pool may"]);
    }
    label("own=label").ok();
}

fn a_change_of_a_pool_touches_only_its_hosts(site: &mut Site, hosts: &[Host; 5]) {
    let [first, .., gpu, _] = *hosts;
    first.kubectl("label node node5 example.com/theirs=kept; kubectl taint node node5 theirs:PreferNoSchedule");
    let before = kubelets(hosts);
    site.project.config["pools"]["gpu"] =
        json!({"labels": {"example.com/kind": "new"}, "kubelet": {"maxPods": 70}});
    assert_has(&site.apply("").ok(), &["# pool gpu", "Will restart: the kubelet of node5"]);
    assert_eq!(marks(&first, "node5"), "gpu new kept theirs 70");
    let restarted = before.iter().zip(kubelets(hosts)).map(|(old, new)| *old != new);
    assert_eq!(restarted.collect::<Vec<_>>(), [false, false, false, true, false]);

    site.project.config["hosts"][3]["pool"] = "worker".into();
    site.apply("").ok();
    assert_eq!(marks(&first, "node5"), "worker kept theirs 110");
    gpu.sh("! grep maxPods /etc/kubernetes/kubelet/config.yaml");
    assert_eq!(site.diff().ok(), "");
}

#[test]
#[ignore = "it is too slow for CI: run hack/soak"]
fn one_host_grows_to_five_and_hosts_are_replaced_and_removed_with_no_failed_request() {
    let lab = Lab::new();
    let site = &mut Site::new(&lab);
    let [first, second, third, ..] = [2, 3, 4, 5, 6].map(|number| site.machine(number));
    let _mirror = lab.mirror(&first);
    site.project.config["virtual-address"] = ADDRESS.into();
    site.project.config["pools"] = json!({PLANE: {"taints": []}, "gpu": gpu_pool()});
    site.list(&[("node2", PLANE)]);
    site.apply("").ok();
    serve_and_call(&first);
    let clients = Clients::with(&first, VIRTUAL, &site.project.desk.path("assets/tls"));

    let five = [
        ("node2", PLANE),
        ("node3", PLANE),
        ("node4", PLANE),
        ("node5", "gpu"),
        ("node6", "worker"),
    ];
    site.list(&five);
    site.apply("").ok();
    assert_eq!(members(&first), "node2 node3 node4");
    first.sh("kubectl cordon node2 node3 node4; kubectl rollout restart deployment/web; kubectl rollout status deployment/web; kubectl uncordon node2");
    site.list(&five[..4]);
    site.apply("--prune").ok();
    first.kubectl("rollout status deployment/web");

    third.lab("destroy", &[]).ok();
    first.until("! kubectl get node node4 | grep -w Ready");
    site.project.config["pools"]["gpu"]["labels"]["example.com/gpu"] = "h100".into();
    assert_has(&site.apply("--prune").stderr, &["node4 stays a member", "The assets are applied"]);
    let reinstalled = lab.with_sshd(4);
    reinstalled.put(&site.project.desk.path("id.pub"), "/root/.ssh/authorized_keys");
    assert_has(&site.apply("--prune").stderr, &["node4 stays a member", "host key has changed"]);
    assert_eq!(members(&first), "node2 node3 node4");
    site.trust(&reinstalled);
    assert_has(&site.apply("").ok(), &["the old member node4 goes"]);
    first.settle();

    second.lab("halt", &[]).ok();
    first.until("! kubectl get node node3 | grep -w Ready");
    site.list(&[five[0], five[1], five[2], five[3], ("node6", PLANE)]);
    site.apply("").fails_with(&["while node3 is off"]);
    site.list(&[five[0], five[2], five[3], ("node6", PLANE)]);
    site.apply("--prune").ok();
    first.settle();
    assert_eq!(members(&first), "node2 node4 node6");
    assert_all_calls_were_answered(&first);
    clients.assert_none_failed();

    reinstalled.lab("halt", &[]).ok();
    site.project.run("bootkube reset --yes --ssh-config ssh_config --node node4").ok();
    first.until("test $(kubectl get hosts -l bootkube.io/member -o name | wc -l) = 2");
}

#[test]
#[ignore = "it is too slow for CI: run hack/soak"]
fn a_run_that_is_killed_or_cut_off_in_any_stage_is_finished_by_the_next() {
    let lab = Lab::new();
    let site = &mut Site::new(&lab);
    let [first, second, worker] = [2, 3, 5].map(|number| site.machine(number));
    let _mirror = lab.mirror(&first);
    site.list(&[("node2", PLANE), ("node3", PLANE), ("node5", "worker")]);
    for (words, harm) in [
        ("sending bootkube", CUT),
        ("node2: its checks have passed", KILL),
        ("node2: installing iptables", KILL),
        (
            "node2: the API is ready",
            &format!("{KILL}; ssh -F ssh_config node2 pkill -KILL -f ^/opt/.bootkube-upload.start"),
        ),
        ("node5: starting the kubelet", CUT),
        ("node3: this host is an etcd learner", KILL),
    ] {
        println!("--- {harm} at {words}");
        site.interrupt("", words, harm);
    }
    assert_has(&site.apply("").stderr, &["through SSH", "The assets are applied"]);
    assert_eq!(members(&first), "node2 node3");
    first.serve("web", &worker);
    first.resolves_names();
    first.kubectl("delete pod web");

    site.list(&[("node2", PLANE), ("node3", PLANE)]);
    site.interrupt("--prune", "draining node5", CUT);
    site.interrupt("--prune", "node5: removed .* pods", KILL);
    site.list(&[("node2", PLANE)]);
    site.interrupt("--prune", "node3 is no longer a member", KILL);
    site.apply("--prune").ok();
    first.settle();
    assert_eq!(first.kubectl("get nodes,hosts -o name"), "node/node2\nhost.bootkube.io/node2");
    for host in [second, worker] {
        host.sh(NO_KEYS.replace(" /var/lib/bootkube", "").as_str());
    }
    assert_eq!(site.diff().ok(), "");
}

#[test]
#[ignore = "it is too slow for CI: run hack/soak"]
fn a_cluster_that_was_booted_by_hand_is_recognised_and_no_second_one_is_ever_founded() {
    let lab = Lab::new();
    let site = &mut Site::new(&lab);
    let hosts @ [first, gpu, worker] = [2, 5, 6].map(|number| site.machine(number));
    let blank = site.machine(3);
    let _mirror = lab.mirror(&first);
    site.project.config["hosts"] = Value::Null;
    site.project.config["api-servers"] = first.url().into();
    site.project.config["pools"] = json!({"gpu": gpu_pool()});
    site.project.render();
    let prepared = "--prepare-host";
    for host in hosts {
        host.put(bootkube().as_ref(), "/usr/local/bin/bootkube");
    }
    first.put(&site.project.desk.path("assets"), "/assets");
    first.sh(&format!("bootkube start {prepared}"));
    site.project.desk.sh("bootkube userdata --format cloud-init --role worker --pool gpu >config");
    gpu.lab("provision", &[site.project.desk.path("config").to_str().unwrap()]).ok();
    worker.write("/token", &site.project.run("bootkube token create").ok());
    worker
        .run("bootkube join --kubeconfig /token --pool gpu")
        .fails_with(&["is for the pool worker"]);
    worker
        .run("bootkube join --kubeconfig /token --node-labels example.com/gpu=a100")
        .fails_with(&["only a pool may"]);
    worker.sh(&format!("bootkube join --kubeconfig /token {prepared}"));
    gpu.until("test -e /etc/bootkube/finished");
    // cloud-init has given it a new host key.
    site.trust(&gpu);
    first.until("kubectl get nodes -l node-role.kubernetes.io/gpu -o name | grep node5");
    assert_eq!(marks(&first, "node5"), "gpu a100 example.com/gpu 60");

    hosts.iter().for_each(|host| host.until("pgrep -f '[b]ootkube bridge'"));
    let processes = || hosts.map(|host| host.sh(PROCESSES));
    let before = processes();
    let listed = [("node2", PLANE), ("node5", "gpu"), ("node6", "worker")];
    site.list(&listed);
    assert_has(&site.apply("").ok(), &["+ssh: node5", "Will restart: nothing"]);
    assert_eq!((processes(), site.diff().ok()), (before, String::new()));

    site.list(&[listed[0], listed[1], ("nobody@node6", "worker")]);
    site.apply("--prune").fails_with(&["nobody@node6: cannot log in"]);
    site.list(&listed);
    a_bad_pool_is_undone_and_an_edit_holds_up_one_worker(site, &hosts);

    first.lab("halt", &[]).ok();
    site.list(&[("node3", PLANE), listed[0]]);
    site.apply("--prune").fails_with(&["node2: cannot log in"]);
    site.list(&[("node3", PLANE), listed[1]]);
    site.apply("--prune").fails_with(&["none is founded", "bootkube recover"]);
    first.lab("boot", &[]).ok();
    first.settle();
    site.project.desk.sh("mv assets assets.kept; mv secrets secrets.kept");
    site.list(&[("node3", PLANE)]);
    site.apply("").fails_with(&["an API server answers at"]);
    site.list(&listed);
    site.apply("").fails_with(&["node2 belongs to another cluster"]);
    site.project.desk.sh("test ! -e assets -a ! -e secrets");
    blank.sh(BLANK);
    assert_eq!(first.kubectl("get nodes -o name | wc -l"), "3");
}

fn a_bad_pool_is_undone_and_an_edit_holds_up_one_worker(
    site: &mut Site,
    [first, _, worker]: &[Host; 3],
) {
    site.project.config["pools"]["gpu"] =
        json!({"kubelet": {"cgroupDriver": "nonsense", "cpuManagerPolicy": "nonsense"}});
    site.apply("").fails_with(&["was undone", "on node5"]);
    assert_eq!(marks(first, "node5"), "gpu a100 example.com/gpu 60");
    site.project.config["pools"]["gpu"] = gpu_pool();

    worker.sh("echo 'podsPerCore: 99' >>/etc/kubernetes/kubelet/config.yaml");
    first.until("kubectl get host node6 -o yaml | grep edits:");
    site.project.push("patches", json!({"kind": "KubeletConfiguration", "patch": {"maxPods": 90}}));
    site.apply("").fails_with(&["node6 has a hand edit"]);
    let capacities = || first.kubectl("get nodes -o jsonpath='{.items[*].status.capacity.pods}'");
    assert_eq!(capacities(), "90 60 110");
    site.apply("--force").ok();
    assert_eq!(capacities(), "90 60 90");
}

/// Each stand-in is a user of one host, who logs in to namespaces of her own. So each is sent this program,
/// runs its checks, and fails them.
#[test]
#[ignore = "it needs the static binary: run hack/soak"]
fn fifty_hosts_get_this_very_program_and_are_checked_in_little_memory() {
    let lab = Lab::new();
    let site = &mut Site::new(&lab);
    let host = site.machine(2);
    host.write(
        "/enter",
        "exec nsenter -at $(cat /run/stand-in-$USER) sh -c \"$SSH_ORIGINAL_COMMAND\"",
    );
    host.sh(r#"for user in w{1..50}; do
          useradd -ou 0 -d /root -p '*' $user 2>/dev/null
          systemd-run -q -u $user unshare --pid --net --uts --fork --mount-proc sh -c "
            echo $user >/proc/sys/kernel/hostname || busybox hostname $user; mount -t tmpfs - /opt; mount -t tmpfs - /run; exec sleep 900"
          until pgrep -xP $(systemctl show -P MainPID $user) sleep >/run/stand-in-$user; do sleep 0.01; done
        done
        printf 'Match User w*\nForceCommand sh /enter\n' >>/etc/ssh/sshd_config; systemctl restart ssh"#);
    let targets: Vec<_> = (1..=50).map(|number| format!("w{number}@node2")).collect();
    let pool = |index| if index == 0 { PLANE } else { "worker" };
    site.list(&Vec::from_iter(
        targets.iter().enumerate().map(|(index, ssh)| (&**ssh, pool(index))),
    ));
    site.project.write_config();

    let apply = "apply --config cluster.yaml --ssh-config ssh_config --yes";
    site.project
        .run(&format!("bootkube {apply}"))
        .fails_with(&["not a static build", "--bootkube-binary"]);
    let release = std::env::var("BOOTKUBE_RELEASE").expect("hack/soak sets this");
    let peak = "import resource as r, subprocess as s, sys; s.run(sys.argv[1:]); print(r.getrusage(r.RUSAGE_CHILDREN).ru_maxrss)";
    let run = site.project.run(&format!("python3 -c '{peak}' '{release}' {apply}"));
    assert_eq!(run.stderr.matches("does not run systemd").count(), 50);
    let kibibytes: u32 = run.ok().parse().unwrap();
    println!("the peak was {} MB", kibibytes / 1000);
    assert!(kibibytes < 100_000);
}
