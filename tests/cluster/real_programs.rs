//! Clusters on the images in the folder `$LAB_IMAGES`, in place of the lab's stand-ins.

use std::path::Path;

use serde_json::{Value, json};

use crate::support::mirror::{FROM_MIRROR, with_containerd};
use crate::support::{
    Clients, Host, Lab, Project, Site, assert_has, eventually, lab_extra_args, lab_flags, run,
    version,
};
use crate::upgrades::{VERSIONS, assert_all_calls_were_answered, serve_and_call};

const ADD_ON: &str = "kube-network-policies";

fn prepared(host: &Host, command: &str) -> String {
    let said = host.sh(&format!("bootkube {command} --prepare-host {} 2>&1", *FROM_MIRROR));
    println!("{said}");
    said
}

/// Lets only the pods with the label `app: friend` call the pod `web`.
fn policy() -> String {
    let app = |name| json!({"matchLabels": {"app": name}});
    let spec =
        json!({"podSelector": app("web"), "ingress": [{"from": [{"podSelector": app("friend")}]}]});
    network_policy("web", &spec)
}

fn network_policy(name: &str, spec: &Value) -> String {
    json!({"apiVersion": "networking.k8s.io/v1", "kind": "NetworkPolicy", "metadata": {"name": name}, "spec": spec})
        .to_string()
}

/// Each program gives its own version, as a stand-in would have the same tag.
fn assert_runs_the_real_programs(host: &Host) {
    assert_has(&host.kubectl("get --raw /version"), &[&format!("v{}", version())]);
    let metrics = |url: &str| host.sh(&format!("curl -fsS http://{url}/metrics"));
    assert_has(&metrics("127.0.0.1:2381"), &["etcd_server_version{server_version=\"3.6."]);
    let dns = "-n kube-system get pods -l k8s-app=kube-dns -o jsonpath='{.items[0].status.podIP}'";
    host.until(&format!("curl -fsS http://$(kubectl {dns}):9153/metrics | grep 'version=\"1.14.'"));
}

#[test]
fn with_the_defaults_a_pod_reaches_a_pod_on_another_host_over_flannel() {
    let lab = Lab::on_real_programs(&version());
    let [first, worker] = [2, 3].map(|number| lab.stock(number, "bare"));
    let _mirror = lab.mirror(&first);
    first.sh(&format!("bootkube render --kubernetes-version {} {}", version(), lab_flags()));
    assert_has(&prepared(&first, "start"), &["The cluster is up"]);
    worker.write("/token", &first.sh("bootkube token create"));
    prepared(&worker, "join --kubeconfig /token");
    assert_runs_the_real_programs(&first);

    first.serve("web", &first);
    first.serve("client", &worker);
    let [web, client] = ["web", "client"].map(|pod| first.pod_addresses(pod).remove(0));
    assert_eq!(first.call("client", &web), client);
    assert_eq!(first.call("web", "client"), web);
    assert_has(&worker.sh(&format!("ip route get {web}")), &["flannel.1"]);
    first.sh("bootkube status");
    assert_eq!(first.kubectl("get events -A --field-selector reason=FailedCreatePodSandBox"), "");
}

#[test]
#[ignore = "it takes three quarters of an hour: run hack/soak"]
fn a_cluster_made_from_the_desk_passes_each_conformance_test_that_needs_no_registry() {
    let suite = std::env::var("LAB_E2E").expect("give a folder that has e2e.test and ginkgo");
    let lab = Lab::on_real_programs(&version());
    let site = &mut Site::new(&lab);
    let [first, ..] = [2, 3, 4].map(|number| site.machine(number));
    let _mirror = lab.mirror(&first);
    site.project.config["api-servers"] = Value::Null;
    site.project.config["network-provider"] = Value::Null;
    site.list(&[("node2", "control-plane"), ("node3", "worker"), ("node4", "worker")]);
    site.apply("").ok();
    assert_runs_the_real_programs(&first);

    first.put(Path::new(&suite), "/e2e");
    let conformance = "cd /e2e; ./ginkgo --procs 10 --timeout 2h --no-color --silence-skips --focus '\\[Conformance\\]' \
        ./e2e.test -- --kubeconfig /etc/kubernetes/auth/admin.kubeconfig &>log; tail -n 30 log";
    let summary = run(&mut first.command(&["bash", "-c", conformance])).ok();
    println!("{summary}");
    // It pulls its image anew from registry.k8s.io, to which the lab has no route.
    assert_has(&summary, &["| 1 Failed |", "[FAIL] [sig-node] ImageVolume"]);
    site.project.run("bootkube status --asset-dir assets").ok();
    assert_eq!(site.diff().ok(), "");
}

/// The control plane is on a container host, as under emulation it leaves no time for pods.
#[test]
#[ignore = "it takes eight minutes: run hack/soak"]
fn on_debians_own_kernel_a_network_policy_stops_traffic() {
    let lab = Lab::on_real_programs(&version());
    let containerd = run(&mut crate::support::lab(&["newer-containerd"])).ok();
    let [first, vm] = [(2, "bare"), (3, "vm")].map(|(number, kind)| lab.stock(number, kind));
    let _mirror = lab.mirror(&first);
    let for_containers = lab_extra_args().join(" --extra-arg ");
    first.sh(&format!(
        "bootkube render --kubernetes-version {} --api-servers {} --extra-arg {for_containers}",
        version(),
        first.url()
    ));
    prepared(&first, "start --no-taint --skip-checks nftables-queue");
    vm.write("/token", &first.sh("bootkube token create"));
    vm.sh(&format!(
        "bootkube join --kubeconfig /token --prepare-host {}",
        with_containerd(&containerd)
    ));
    for (pod, host) in [("web", &vm), ("friend", &vm), ("stranger", &vm), ("far", &first)] {
        first.serve(pod, host);
    }
    let strangers = ["stranger", "far"];
    strangers.iter().for_each(|pod| drop(first.call(pod, "web")));

    first.write("/policy", &policy());
    assert_eq!(first.sh("kubectl apply -f /policy 2>&1 >/dev/null"), "");
    let web = first.pod_addresses("web").remove(0);
    let is_stopped = |pod: &str, server: &str| {
        let call =
            first.run(&format!("kubectl exec {pod} -- wget -T 5 -O- http://{server}/cgi-bin/me"));
        !call.succeeded() && call.stderr.contains("download timed out")
    };
    eventually("the policy stops a call", || is_stopped("stranger", &web));
    first.call("friend", "web");
    first.call("stranger", "friend");
    assert!(strangers.iter().all(|pod| is_stopped(pod, &web) && is_stopped(pod, "web")));

    // Each of these pods calls as its first act.
    let first_call = |name: &str| {
        let script = format!(
            "wget -q -T 20 -O /dev/null http://{}/cgi-bin/me && echo passed || echo stopped",
            first.pod_addresses("far")[0]
        );
        let placed = json!({"spec": {"nodeName": vm.name()}});
        first.kubectl(&format!("run {name} --image docker.io/lab/busybox:1 --restart Never --overrides '{placed}' --command -- sh -c '{script}'"));
        first.until(&format!("kubectl logs {name} | grep -Ex 'passed|stopped'"));
        first.kubectl(&format!("logs {name} --tail 1"))
    };
    let spec =
        json!({"podSelector": {"matchLabels": {"run": "shut-in"}}, "policyTypes": ["Egress"]});
    first.apply(&network_policy("shut-in", &spec));
    assert_eq!([first_call("free"), first_call("shut-in")], ["passed", "stopped"]);

    // A stranger keeps calling while the add-on's pod is replaced.
    let on_vm = format!("-l k8s-app={ADD_ON} --field-selector spec.nodeName={}", vm.name());
    let replaced = first.sh(&format!(
        "{{ kubectl -n kube-system delete pods {on_vm}; kubectl -n kube-system wait pods {on_vm} --for=create --for=condition=Ready --timeout=5m; }} >/dev/null &
        while kill -0 $! 2>/dev/null; do
          kubectl exec far -- wget -T 1 -O- http://{web}/cgi-bin/me &>/dev/null && echo passed || echo stopped
        done; wait $!"
    ));
    assert!(replaced.contains("stopped") && !replaced.contains("passed"), "{replaced}");
    first.call("friend", "web");

    // After a boot, the add-on is the last pod to start.
    let set_image = |image: &str| {
        let pod = format!("$(kubectl -n kube-system get pods {on_vm} -o name)");
        first.kubectl(&format!("-n kube-system set image {pod} {ADD_ON}={image}"))
    };
    let image =
        first.kubectl(&format!("-n kube-system get daemonset {ADD_ON} -o jsonpath='{{..image}}'"));
    set_image("localhost/missing:1");
    vm.sh("sync");
    vm.cut_power();
    first.until("kubectl exec web -- wget -O- http://127.0.0.1/cgi-bin/me");
    first.until("kubectl exec stranger -- true");
    let mut moved = String::new();
    eventually("the pod has its new address", || {
        moved = first.pod_addresses("web").remove(0);
        vm.run(&format!("curl -fsS -m 5 http://{moved}/cgi-bin/me")).succeeded()
    });
    assert!(strangers.iter().all(|pod| is_stopped(pod, &moved)));
    first.until(&format!("{{ bootkube status 2>&1 || true; }} | grep 'wait until {ADD_ON} runs'"));
    set_image(&image);
    first.call("friend", "web");
    assert!(strangers.iter().all(|pod| is_stopped(pod, &moved)));

    first.kubectl("delete -f /policy");
    strangers.iter().for_each(|pod| drop(first.call(pod, "web")));
    vm.until(&format!("nft list set inet bootkube-policies covered-v4 | grep -w {moved}"));
    let has_rules = "nft list tables | grep policies";
    let add_on = first.kubectl(&format!("-n kube-system get daemonset {ADD_ON} -o yaml"));
    first.write("/add-on", &add_on);
    first.kubectl("delete -f /add-on");
    vm.until(&format!("! {has_rules}"));
    strangers.iter().for_each(|pod| drop(first.call(pod, "web")));
    first.kubectl("create -f /add-on");
    vm.until(&format!("{has_rules} | grep -c . | grep -x 2"));
    vm.sh(&format!("bootkube reset --yes; ! {has_rules}"));
}

#[test]
#[ignore = "it takes ten minutes: run hack/soak"]
fn a_sole_dual_stack_host_boots_with_the_policy_add_on_and_hands_its_pods_over_to_it() {
    let lab = Lab::on_real_programs(&version());
    let vm = lab.stock(2, "vm");
    let _mirror = lab.mirror(&vm);
    vm.sh(&format!(
        "bootkube render --kubernetes-version {} --network-provider bridge \
            --pod-cidr 10.2.0.0/16,fd00:2::/56 --service-cidr 10.3.0.0/24,fd00:3::/108",
        version()
    ));
    assert_has(&prepared(&vm, "start --timeout 20m"), &["The cluster is up"]);
    vm.serve("web", &vm);
    vm.resolves_names();
    let addresses = vm.pod_addresses("web");
    assert_eq!(addresses.len(), 2);
    for address in addresses {
        vm.until(&format!("nft list table inet bootkube-policies | grep -w {address}"));
    }
    println!("{}", vm.sh("nft list table inet bootkube-policies"));
}

#[test]
#[ignore = "it takes five minutes: run hack/soak"]
fn a_cluster_goes_through_each_version_of_lab_upgrades_with_no_failed_request() {
    let versions = std::env::var("LAB_UPGRADES").expect("give versions such as '1.34.3 1.35.6'");
    let versions: Vec<_> = versions.split_whitespace().collect();
    let [oldest, later @ ..] = &versions[..] else { panic!("LAB_UPGRADES is empty") };
    assert!(!later.is_empty(), "LAB_UPGRADES has only one version");
    let lab = Lab::on_real_programs(&versions.join(" "));
    let [first, workers @ ..] = [2, 3, 4].map(|number| lab.host_with(number, oldest));
    let mut project = Project::new(&lab, 3, &first.url());
    project.config["network-provider"] = "flannel".into();
    project.config["kubernetes-version"] = (*oldest).into();
    project.boot(&first, "", &workers);
    let _mirror = lab.mirror(&first);
    serve_and_call(&first);
    let clients = Clients::of(&first);

    for &version in later {
        project.config["kubernetes-version"] = version.into();
        project.apply("").ok();
        assert_eq!(first.kubectl(VERSIONS), vec![format!("v{version}"); 3].join(" "));
        assert_has(&first.kubectl("get --raw /version"), &[version]);
    }
    clients.assert_none_failed();
    assert_all_calls_were_answered(&first);
    project.assert_no_difference();
}
