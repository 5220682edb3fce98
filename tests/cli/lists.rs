//! The flags that an `extra-arg` must not take away by accident, and those that follow etcd's version.

use crate::config::render;
use crate::support::{Sandbox, assert_flags, assert_has};

const ETCD: &str = "assets/static-manifests/etcd.yaml";

/// The values of the first of `flags` as the program gets them, and what `render` warned of.
fn rendered(program: &str, flags: &str) -> (String, String) {
    let sandbox = Sandbox::new();
    let given = flags.split(' ').map(|flag| format!(" --extra-arg {program}={flag}"));
    let said = sandbox.run(&format!("render{}", given.collect::<String>())).ok().stderr;
    let name = format!("{}=", flags.split('=').next().unwrap().replace('_', "-"));
    let words = sandbox.command_line(&format!("assets/manifests/{program}.yaml"));
    let values: Vec<_> = words.iter().filter_map(|word| word.strip_prefix(&name)).collect();
    (values.join(" "), said)
}

#[test]
fn a_list_that_we_rely_on_keeps_our_items_after_the_users() {
    #[rustfmt::skip]
    let cases = [
        ("--enable-admission-plugins=AlwaysPullImages", "AlwaysPullImages,NodeRestriction"),
        ("--enable_admission_plugins=A --enable-admission-plugins=B", "A,B,NodeRestriction"),
        ("--enable-admission-plugins=NodeRestriction,A", "NodeRestriction,A"),
        ("--enable-admission-plugins=", "NodeRestriction"),
        ("--authorization-mode=Webhook,RBAC", "Webhook,RBAC,Node"),
        ("--requestheader-allowed-names=", "front-proxy-client"),
        ("--requestheader-group-headers=X-Team", "X-Team,X-Remote-Group"),
        ("--service-account-issuer=https://id.test", "https://id.test https://kubernetes.default.svc.cluster.local"),
        ("--service-account-key-file=/etc/kubernetes/files/a", "/etc/kubernetes/files/a /etc/kubernetes/tls/service-account.pub"),
    ];
    for (flags, values) in cases {
        assert_eq!(rendered("kube-apiserver", flags), (values.into(), String::new()), "{flags}");
    }
    let only = rendered("kube-apiserver", "--admission-control=ServiceAccount").0;
    assert_eq!(only, "ServiceAccount,NodeRestriction");
    let controllers = rendered("kube-controller-manager", "--controllers=bootstrapsigner");
    assert_eq!(controllers, ("bootstrapsigner,*,tokencleaner".into(), String::new()));
}

#[test]
fn an_item_that_is_turned_off_by_name_goes_with_a_warning() {
    #[rustfmt::skip]
    let cases = [
        ("kube-apiserver", "--enable-admission-plugins=A --disable-admission-plugins=NodeRestriction", "A", "NodeRestriction"),
        ("kube-apiserver", "--enable-admission-plugins=-NodeRestriction,A", "A", "NodeRestriction"),
        ("kube-apiserver", "--authorization-mode=-Node", "RBAC", "Node,"),
        ("kube-controller-manager", "--controllers=-tokencleaner", "*", "tokencleaner"),
        ("kube-controller-manager", "--controllers=-*,daemonset", "daemonset,tokencleaner", "csrsigning"),
    ];
    for (program, flags, values, lost) in cases {
        let (found, said) = rendered(program, flags);
        assert_eq!(found, values, "{flags}");
        assert_has(&said, &[&format!("leaves out {lost}")]);
    }
}

#[test]
fn etcd_checks_for_corruption_and_reports_progress_in_the_words_of_its_version() {
    let old = [
        "--experimental-initial-corrupt-check=true",
        "--experimental-watch-progress-notify-interval=5s",
    ];
    let new = ["--feature-gates=InitialCorruptCheck=true", "--watch-progress-notify-interval=5s"];
    for (tag, flags, others) in [("3.5.32", old, new), ("3.6.14", old, new), ("3.7.0-0", new, old)]
    {
        let patch = format!("{{spec: {{containers: [{{name: etcd, image: 'etcd:{tag}'}}]}}}}");
        let (sandbox, run) =
            render(format!("patches: [{{kind: Pod, name: etcd, patch: {patch}}}]"));
        run.ok();
        let words = sandbox.command_line(ETCD);
        assert_flags(&words, &flags);
        assert!(!words.iter().any(|word| others.contains(&word.as_str())), "{tag}");
    }
    let theirs = "--extra-arg etcd=--watch-progress-notify-interval=1s \
                  --extra-arg etcd=--feature-gates=InitialCorruptCheck=false";
    assert!(!Sandbox::rendered(theirs).read(ETCD).contains("experimental"));
}

#[test]
fn static_pods_have_the_number_of_their_priority_class() {
    let sandbox = Sandbox::rendered("");
    assert_eq!(sandbox.documents(ETCD)[0]["spec"]["priority"], 2_000_001_000);
    let copies = crate::support::documents(&sandbox.run("start --dry-run").ok().stdout);
    assert!(copies.len() >= 3 && copies.iter().all(|pod| pod["spec"]["priority"] == 2_000_001_000));
}
