//! What `rotate` refuses before it calls a cluster, and the keys that it builds on.

use crate::certificates::with_ca_of;
use crate::support::{Sandbox, assert_has};

const OWN: &str = "--ca-certificate-path own.crt --ca-private-key-path own.key";

#[test]
fn a_wrong_call_names_its_cure_and_changes_no_file() {
    let sandbox = with_ca_of("");
    sandbox.run("render --secrets-dir secrets").ok();
    sandbox.run("render --asset-dir other --secrets-dir others").ok();
    let before = ["assets", "secrets"].map(|it| sandbox.files(it));
    for (call, words) in [
        ("all --asset-dir nowhere", "bootkube render"),
        ("all", "give that folder as --secrets-dir"),
        ("all --secrets-dir others", "does not hold the keys of assets"),
        (&format!("etcd-ca {OWN}"), "rotate `ca` or `all`"),
        (&format!("ca {}", OWN.replace("own.key", "assets/tls/ca.key")), "does not match"),
        ("all --secrets-dir secrets --server https://127.0.0.1:1", "give --server"),
    ] {
        sandbox.run(&format!("rotate --yes {call}")).fails_with(&[words]);
    }
    assert_eq!(["assets", "secrets"].map(|it| sandbox.files(it)), before);
}

#[test]
fn a_new_clusters_administrator_needs_a_binding_and_its_components_get_only_their_keys() {
    let sandbox = Sandbox::rendered("");
    let subject = sandbox.openssl("x509 -in assets/tls/admin.crt -noout -subject").ok().stdout;
    assert_has(&subject, &["bootkube:admins"]);
    let flag = "kube-apiserver=--kubelet-client-key=/etc/kubernetes/tls/admin.key";
    sandbox.run(&format!("render --extra-arg {flag}")).fails_with(&["tls/admin.key", "files/"]);
}
