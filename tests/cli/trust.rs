//! The cluster's id, and bundles of CAs of which one signs.

use std::fs;

use base64::prelude::{BASE64_STANDARD, Engine};

use crate::certificates::{OWN_CA, with_ca_of};
use crate::support::{Sandbox, assert_flags};

const ID: &str = "assets/tls/cluster.id";
const CA: &str = "assets/tls/ca.crt";
const SIGNER: &str = "assets/tls/ca-signer.pem";

/// Puts the CA of `other` first in the bundle, and returns the bundle.
fn trust_too(sandbox: &Sandbox, other: &Sandbox, file: &str) -> String {
    let bundle = other.read(file) + &sandbox.read(file);
    sandbox.write(file, format!("# mine\n{bundle}"));
    bundle
}

#[track_caller]
fn assert_signs_with(sandbox: &Sandbox, file: &str) {
    let flag = format!("--cluster-signing-cert-file=/etc/kubernetes/tls/{file}");
    assert_flags(&sandbox.command_line("assets/manifests/kube-controller-manager.yaml"), &[&flag]);
}

#[test]
fn each_cluster_has_its_own_id_until_its_ca_is_replaced() {
    let sandbox = with_ca_of("");
    sandbox.run(&format!("{OWN_CA} --asset-dir twin")).ok();
    sandbox.run("render").ok();
    let id = sandbox.read(ID);
    assert_eq!(hex::decode(id.trim()).unwrap().len(), 16);
    sandbox.run("render --force --cert-lifetime 30d").ok();
    assert_eq!(sandbox.read(ID), id);

    sandbox.run(&format!("{OWN_CA} --force")).ok();
    assert_ne!(sandbox.read(ID), id);
    assert_ne!(sandbox.read(ID), sandbox.read("twin/tls/cluster.id"));
}

#[test]
fn a_directory_without_an_id_gets_the_one_that_its_hosts_recorded() {
    let sandbox = Sandbox::rendered("");
    fs::remove_file(sandbox.path(ID)).unwrap();
    sandbox.run("render").fails_with(&["an earlier render made tls/cluster.id"]);
    // Format 1 never wrote one.
    let checksums = sandbox.read("assets/.rendered");
    let lines = checksums.split_inclusive('\n').filter(|line| !line.contains("cluster.id"));
    sandbox.write("assets/.rendered", lines.collect::<String>());
    sandbox.run("start --dry-run").ok();
    sandbox.openssl(&format!("x509 -in {CA} -outform der -out ca.der")).ok();
    let hash = sandbox.openssl("dgst -sha256 -r ca.der").ok().stdout;
    trust_too(&sandbox, &Sandbox::rendered(""), CA);
    sandbox.run("render").ok();
    assert_eq!(sandbox.read(ID).trim(), &hash[..64]);
}

#[test]
fn a_damaged_id_is_refused() {
    let sandbox = Sandbox::rendered("");
    sandbox.write(ID, "");
    for call in ["render", "start --dry-run"] {
        sandbox.run(call).fails_with(&["tls/cluster.id", "hex digits"]);
    }
}

#[test]
fn a_ca_is_changed_by_trusting_both_then_signing_with_the_new_one() {
    let sandbox = Sandbox::rendered("");
    let next = Sandbox::rendered("");
    let [id, old, leaf] = [ID, CA, "assets/tls/admin.crt"].map(|path| sandbox.read(path));

    let bundle = trust_too(&sandbox, &next, CA);
    let by_bundle = "--extra-arg kube-controller-manager=--cluster-signing-cert-file=/etc/kubernetes/tls/ca.crt";
    sandbox
        .run(&format!("render {by_bundle}"))
        .fails_with(&["takes one certificate", "ca-signer.pem"]);
    sandbox.run("render").ok();
    sandbox.run("start --dry-run").ok();
    assert_signs_with(&sandbox, "ca-signer.pem");
    assert_eq!(sandbox.read(CA), format!("# mine\n{bundle}"));
    assert_eq!([sandbox.read(SIGNER), sandbox.read("assets/tls/admin.crt")], [old, leaf]);
    for file in ["assets/auth/kubeconfig", "assets/auth/kubeconfig-kubelet"] {
        let cluster = &sandbox.documents(file)[0]["clusters"][0]["cluster"];
        assert_eq!(cluster["certificate-authority-data"], BASE64_STANDARD.encode(&bundle));
    }

    sandbox.write("assets/tls/ca.key", next.read("assets/tls/ca.key"));
    sandbox.run("render").ok();
    assert_eq!(sandbox.read(SIGNER), next.read(CA));
    sandbox.openssl(&format!("verify -CAfile {SIGNER} assets/tls/admin.crt")).ok();

    sandbox.write(CA, next.read(CA));
    sandbox.run("render").ok();
    assert_eq!(sandbox.read(SIGNER), next.read(CA));
    assert_eq!(sandbox.read(ID), id);
}

#[test]
fn the_other_two_cas_may_be_bundles_too() {
    let sandbox = Sandbox::rendered("");
    let next = Sandbox::rendered("");
    let etcd = trust_too(&sandbox, &next, "assets/tls/etcd/ca.crt");
    trust_too(&sandbox, &next, "assets/tls/front-proxy-ca.crt");
    let leaves = || {
        ["etcd/peer", "front-proxy-client"].map(|it| sandbox.read(&format!("assets/tls/{it}.crt")))
    };
    let before = leaves();
    sandbox.run("render").ok();
    assert_eq!(leaves(), before);
    assert_eq!(sandbox.read("assets/tls/etcd-client-ca.crt"), etcd);
}

#[test]
fn a_bundle_around_a_ca_of_your_own_is_kept() {
    let sandbox = with_ca_of("");
    sandbox.run(OWN_CA).ok();
    trust_too(&sandbox, &Sandbox::rendered(""), CA);
    let kept = || [ID, CA].map(|path| sandbox.read(path));
    let before = kept();
    assert_eq!(sandbox.run(OWN_CA).ok().stderr, "");
    assert_eq!(kept(), before);
    assert_eq!(sandbox.read(SIGNER), sandbox.read("own.crt"));
}

#[test]
fn only_the_signers_name_constraints_count() {
    let sandbox = with_ca_of("-addext nameConstraints=permitted;DNS:corp.test");
    sandbox.run("render").ok();
    sandbox.write(CA, sandbox.read("own.crt") + &sandbox.read(CA));
    sandbox.run("render").ok();
    sandbox.write("assets/tls/ca.key", sandbox.read("own.key"));
    sandbox.run("render").fails_with(&["nameConstraints"]);
}
