//! Charts, with the real Helm 3 and 4, and the rest of the config file on a live cluster.

use std::fs;
use std::io::{BufRead, BufReader, Write};
use std::net::TcpListener;
use std::path::{Path, PathBuf};

use serde_json::{Value, json};

use crate::support::{Desk, FIXTURES, Host, Lab, assert_has, lab_flags, version};

const HELMS: [u8; 2] = [3, 4];

/// Serves the files of a folder on a loopback port, and returns its URL.
fn serve(folder: PathBuf) -> String {
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let url = format!("http://{}", listener.local_addr().unwrap());
    std::thread::spawn(move || {
        for mut stream in listener.incoming().flatten() {
            let lines = BufReader::new(&stream).lines().map_while(Result::ok);
            let head: Vec<_> = lines.take_while(|line| !line.is_empty()).collect();
            let body = fs::read(folder.join(&head[0].split(' ').nth(1).unwrap()[1..])).unwrap();
            write!(stream, "HTTP/1.0 200 OK\r\nContent-Length: {}\r\n\r\n", body.len()).unwrap();
            stream.write_all(&body).unwrap();
        }
    });
    url
}

#[test]
fn a_second_render_keeps_what_a_chart_minted_until_an_input_changes() {
    for desk in HELMS.map(Desk::new) {
        let minted = |release: &str| {
            desk.render(&format!("{{name: net, chart: net, {release}}}")).ok();
            desk.sh("grep ' key:' assets/charts/net/objects.yaml")
        };
        let first = minted("");
        let checksums = desk.sh("cat assets/.rendered");
        desk.sh("touch -d yesterday net/values.yaml; bootkube render --config assets/cluster.yaml");
        assert_eq!(desk.sh("cat assets/.rendered"), checksums);
        assert_eq!(desk.sh("stat -c %a assets/charts/net/* | uniq"), "600");
        assert_eq!(minted("host-network: true"), first);

        let second = minted("values: {mtu: 1400}");
        assert_ne!(second, first);
        desk.sh("echo '# changed' >>net/values.yaml");
        assert_ne!(minted("values: {mtu: 1400}"), second);

        let apart = "bootkube render --config cluster.yaml --secrets-dir secrets";
        desk.sh(&format!("{apart}; mkdir there; cp -r cluster.yaml net secrets there"));
        desk.sh(&format!("cd there; {apart}; diff -r assets ../assets"));

        desk.sh("sed -i s/minted/edited/ assets/charts/net/release.json");
        desk.run("bootkube render --config cluster.yaml").fails_with(&["hand edits"]);
        desk.sh("bootkube render --config cluster.yaml --force");
        assert!(!desk.objects("net").contains("edited"));
        desk.render("").ok();
        assert!(!desk.path("assets/charts").exists());
    }
}

#[test]
fn a_folder_an_archive_and_a_repository_give_the_same_release() {
    for desk in HELMS.map(Desk::new) {
        let url = serve(desk.path("repo"));
        desk.sh("helm package app -d repo; helm repo index repo");
        let from_repo = format!("app, repo: '{url}', version: 0.1.0");
        let rendered = ["./app", "repo/app-0.1.0.tgz", &from_repo].map(|source| {
            desk.sh("rm -rf assets");
            desk.render(&format!("{{name: app, chart: {source}}}")).ok();
            desk.sh("cat assets/charts/app/*")
        });
        assert_has(&rendered[0], &["kind: Deployment"]);
        assert!(rendered.iter().all(|it| *it == rendered[0]));
        desk.render(&format!("{{name: app, chart: app, repo: '{url}', version: 9.9.9}}"))
            .fails_with(&["release app", "9.9.9", "hint: "]);
    }
}

#[test]
fn values_patches_and_images_reach_a_chart_and_its_subcharts() {
    for desk in HELMS.map(Desk::new) {
        desk.sh("mkdir app/charts; cp -r net app/charts
            printf 'greeting: file\ncolour: $(bootkube.api-port)\n' >mine.yaml
            cat >cluster.yaml <<'END'
network-provider: none
charts: [{name: app, chart: app, namespace: apps, values-files: [mine.yaml], values: {greeting: own}}]
patches: [{kind: Deployment, name: app, namespace: apps, patch: {spec: {replicas: 7}}}]
END
            cd net; bootkube render --config ../cluster.yaml --asset-dir ../assets");
        let objects = desk.objects("app");
        assert_has(&objects, &["- own\n", "- \"6443\"\n", "replicas: 7", "kind: DaemonSet"]);
        assert!(!objects.contains("CustomResourceDefinition") && !objects.contains("helm.sh/hook"));
        assert_eq!(
            desk.sh("grep -c '^kind: CustomResourceDefinition' assets/charts/app/crds.yaml"),
            "2"
        );
        assert_has(&desk.sh("bootkube images"), &["example.test/app:1", "lab/busybox:1"]);
    }
}

#[test]
fn render_never_calls_the_current_cluster() {
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    listener.set_nonblocking(true).unwrap();
    for desk in HELMS.map(Desk::new) {
        desk.sh(&format!(
            r#"bootkube render --asset-dir current --api-servers https://{}
            echo '# {{{{ lookup "v1" "Namespace" "" "default" }}}}' >>net/templates/net.yaml
            KUBECONFIG=current/auth/kubeconfig HELM_NAMESPACE=other bootkube render --config cluster.yaml"#,
            listener.local_addr().unwrap()
        ));
        assert_has(&desk.objects("net"), &["namespace: net-system"]);
    }
    assert!(listener.accept().is_err());
}

#[test]
fn a_release_that_cannot_work_is_refused_and_nothing_is_written() {
    for desk in HELMS.map(Desk::new) {
        desk.render("{name: a, chart: net}, {name: b, chart: net}").fails_with(&[
            "charts/a/objects.yaml",
            "charts/b/objects.yaml",
            "one owner",
        ]);
        desk.render("{name: a, chart: cluster.yaml}").fails_with(&["release a", "helm package"]);
        desk.sh("head -c 900000 /dev/urandom >net/ballast");
        desk.render("{name: net, chart: net}").fails_with(&[
            "too large",
            "1024 KiB",
            ".helmignore",
        ]);
        desk.sh(r#"echo '{{ required "give a name" .Values.name }}' >app/templates/name.yaml"#);
        desk.render("{name: app, chart: app}").fails_with(&["release app", "give a name"]);
        assert!(!desk.path("assets").exists());
    }
}

#[test]
fn a_network_chart_makes_the_node_ready_and_helm_owns_every_release() {
    let lab = Lab::new();
    let desk = Desk::new(4);
    let host = lab.host(2);
    let url = host.url();
    desk.sh(&format!(
        "bootkube render --config cluster.yaml --api-servers {url} --kubernetes-version {} {}",
        version(),
        lab_flags()
    ));
    desk.sh("cp manifests.yaml assets/manifests/own.yaml");
    host.put(&desk.path("assets"), "/assets");
    start_despite_a_kill_and_a_failed_hook(&host);

    host.kubectl("wait --for=condition=Ready node/node2");
    assert_has(&host.kubectl("get node node2 -o jsonpath='{.spec.taints}'"), &["control-plane"]);
    let hooks = "b-first\na-second\nthree-post-install-ok\nfour-post-install-ok\n";
    assert_eq!(host.read("/run/hooks/log"), hooks);
    assert_eq!(host.kubectl("-n net-system get sa/hooks pod/b-first --ignore-not-found"), "");
    host.kubectl("-n kube-system rollout status deployment/coredns --timeout=2m");
    let address =
        host.kubectl("-n kube-system get pods -l k8s-app=kube-dns -o jsonpath='{..podIP}'");
    assert!(address.starts_with("10.77."), "{address}");
    host.kubectl("get network/of-the-chart validatingwebhookconfiguration/of-the-user");

    for (version, release) in [(4, "four"), (3, "three")] {
        let helm = |arguments: &str| desk.helm(&lab, version, arguments);
        let listed = helm("list --all-namespaces --deployed");
        assert_has(&listed, &["net-system", "net-0.1.0", release, "app-0.1.0"]);
        helm(&format!("upgrade net ./net -n net-system --reuse-values --set mtu=140{version}"));
        let pod = host.kubectl("-n net-system get ds net -o jsonpath='{.spec.template.spec}'");
        let overrides = [r#""hostNetwork":true"#, r#""operator":"Exists""#, "control-plane"];
        assert_has(&pod, &[&format!("140{version}"), "10.77.0.0/16"]);
        assert_has(&pod, &overrides);
        manage(&host, release, |arguments| helm(&format!("-n {release} {arguments}")));
    }
    desk.helm(&lab, 4, "upgrade net ./net -n net-system --reuse-values --server-side=true");
    let overrides = "{.spec.template.spec['hostNetwork','tolerations','nodeSelector']}";
    assert_eq!(host.kubectl(&format!("-n net-system get ds net -o jsonpath=\"{overrides}\"")), "");
}

fn start_despite_a_kill_and_a_failed_hook(host: &Host) {
    host.sh("mkdir /run/hooks; touch /run/hooks/hold");
    let start = ["sh", "-c", "echo $$ >/run/start.pid; exec bootkube start --timeout 2m"];
    let mut start = host.command(&start).spawn().unwrap();
    host.until("kubectl --request-timeout=3s -n three get job post-install");
    host.sh("kill -KILL $(cat /run/start.pid); rm /run/hooks/hold");
    start.wait().unwrap();
    host.kubectl("-n three wait --for=condition=Complete job/post-install --timeout=2m");

    host.sh("touch /run/hooks/fail; kubectl -n net-system delete secret minted");
    host.run("bootkube start --timeout 1m").fails_with(&[
        "installed release three",
        "release four is not installed",
        "Job post-install",
        "exited with status 1",
    ]);

    let said = host.sh("bootkube start --timeout 1m 2>&1");
    assert_has(&said, &["release net exists", "release three exists", "installed release four"]);
    assert_eq!(host.kubectl("-n net-system get secret minted --ignore-not-found"), "");
}

/// Takes a release of the `app` chart through its whole life.
fn manage(host: &Host, release: &str, helm: impl Fn(&str) -> String) {
    let container = "{.spec.template.spec.containers[0]['image','args']}";
    let running =
        || host.kubectl(&format!("-n {release} get deploy app -o jsonpath=\"{container}\""));
    let values = |flags: &str| -> Value {
        serde_json::from_str(&helm(&format!("get values {release} -o json {flags}"))).unwrap()
    };
    assert_eq!(values(""), json!({"greeting": "10.3.0.0/24"}));
    assert_eq!(values("--all")["colour"], "default");

    helm(&format!("upgrade {release} ./app --reuse-values --set image=example.test/app:2"));
    assert_eq!(running(), r#"example.test/app:2 ["10.3.0.0/24","default"]"#);
    helm(&format!("upgrade {release} ./app --set colour=red"));
    assert_eq!(running(), r#"example.test/app:1 ["default","red"]"#);
    helm(&format!("rollback {release} 1"));
    assert_eq!(running(), r#"example.test/app:1 ["10.3.0.0/24","default"]"#);

    helm(&format!("uninstall {release}"));
    assert_has(&host.read("/run/hooks/log"), &[&format!("{release}-pre-delete-ok")]);
    assert_eq!(host.kubectl(&format!("-n {release} get deploy -o name")), "");
    host.kubectl("get crd/networks.example.test widget/of-the-user");
}

#[test]
fn a_patched_cluster_takes_oidc_tokens_and_is_found_by_its_context() {
    let lab = Lab::new();
    let host = lab.host(2);
    host.put(Path::new(FIXTURES), "/fixtures");
    host.sh("bash /fixtures/issuer.sh; install -D /issuer/ca.crt /assets/files/oidc-ca.crt");
    host.start_cluster("--config /fixtures/patches.yaml");

    let as_ada = "--kubeconfig /assets/auth/kubeconfig-kubelet --token $(cat /issuer/token)";
    host.until(&format!("kubectl {as_ada} auth whoami | grep oidc:ada"));
    assert_eq!(host.kubectl("get node node2 -o jsonpath='{.status.capacity.pods}'"), "42");
    assert_has(&host.sh("pgrep -a etcd"), &["--snapshot-count=4242"]);

    the_context_picks_the_cluster(&host, &lab.host(3));
}

/// Renames a kubeconfig's context to `here`, and makes `away`, where nothing listens, the current one.
fn add_second_cluster(host: &Host, kubeconfig: &str) {
    host.sh(&format!(
        "config='kubectl config --kubeconfig {kubeconfig}'
        $config rename-context $($config current-context) here
        $config set-cluster away --server https://127.0.0.1:1
        $config set-context away --cluster away --user $($config view -o jsonpath='{{.users[0].name}}')
        $config use-context away"
    ));
}

fn the_context_picks_the_cluster(host: &Host, worker: &Host) {
    host.sh("cp /assets/auth/kubeconfig /two");
    add_second_cluster(host, "/two");
    let before = host.read("/two");
    let commands = [
        "status",
        &format!("upgrade --dry-run --kubernetes-version {}", version()),
        "token list",
        "token delete $(grep -Po 'token: \"?\\K\\w+' /assets/auth/kubeconfig-kubelet)",
        "token create >/invitation",
    ];
    host.settle();
    for command in commands.map(|it| format!("bootkube {it} --kubeconfig /two")) {
        host.run(&command).fails_with(&["hint: "]);
        host.run(&format!("{command} --context typo")).fails_with(&["typo", "away", "here"]);
        host.sh(&format!("{command} --context here"));
    }
    assert_eq!(host.read("/two"), before);

    add_second_cluster(host, "/invitation");
    host.copy_to(worker, "/invitation");
    worker.sh("bootkube join --kubeconfig /invitation --context here");
    host.kubectl("get node node3");
}
