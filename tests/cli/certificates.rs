//! The certificates, as openssl sees them, with CAs of ours and of the user's.

use std::collections::BTreeSet;
use std::time::{SystemTime, UNIX_EPOCH};

use crate::support::{Sandbox, assert_flags, assert_has};

pub const OWN_CA: &str = "render --ca-certificate-path own.crt --ca-private-key-path own.key";
pub const EXTERNAL_ETCD: &str = "render --etcd-servers https://etcd-a.test:2379,https://[fd00:18::9]:2379 \
    --etcd-ca-path own.crt --etcd-certificate-path client.crt --etcd-private-key-path client.key";
const P256: &str = "ecparam -name prime256v1 -genkey";
const AS_CA: &str =
    "-addext basicConstraints=critical,CA:TRUE -addext keyUsage=critical,keyCertSign";
const AS_LEAF: &str = "-addext basicConstraints=CA:FALSE";

/// Each leaf, its CA, and what it is for.
const LEAVES: [(&str, &str, &[&str]); 9] = [
    ("apiserver", "ca", &["sslserver"]),
    ("apiserver-kubelet", "ca", &["sslclient"]),
    ("controller-manager", "ca", &["sslserver", "sslclient"]),
    ("scheduler", "ca", &["sslserver", "sslclient"]),
    ("admin", "ca", &["sslclient"]),
    ("front-proxy-client", "front-proxy-ca", &["sslclient"]),
    ("etcd/server", "etcd/ca", &["sslserver", "sslclient"]),
    ("etcd/peer", "etcd/ca", &["sslserver", "sslclient"]),
    ("etcd-client", "etcd/ca", &["sslclient"]),
];

/// Writes `NAME.key` by the openssl command `generate`, and `NAME.crt` with these options.
fn make(sandbox: &Sandbox, name: &str, generate: &str, options: &str) {
    sandbox.write(&format!("{name}.key"), sandbox.openssl(generate).ok().stdout);
    let request = format!("req -x509 -days 900 -config /dev/null -key {name}.key -out {name}.crt");
    let identifiers = "-addext subjectKeyIdentifier=hash -addext authorityKeyIdentifier=keyid";
    sandbox.openssl(&format!("{request} {identifiers} {options}")).ok();
}

fn with_own_ca() -> Sandbox {
    with_ca_of("")
}

/// One with `own.crt`, made with these further options.
pub fn with_ca_of(options: &str) -> Sandbox {
    let sandbox = Sandbox::new();
    make(&sandbox, "own", P256, &format!("-subj /CN=own {AS_CA} {options}"));
    sandbox
}

pub fn with_external_etcd() -> Sandbox {
    let sandbox = with_own_ca();
    make(
        &sandbox,
        "client",
        P256,
        &format!("-subj /CN=client -CA own.crt -CAkey own.key {AS_LEAF}"),
    );
    sandbox
}

fn print(sandbox: &Sandbox, certificate: &str, what: &str) -> String {
    sandbox.openssl(&format!("x509 -in assets/tls/{certificate}.crt -noout {what}")).ok().stdout
}

fn verifies(sandbox: &Sandbox, leaf: &str, options: &str) -> bool {
    let verify =
        format!("verify -x509_strict -no-CApath -no-CAstore {options} assets/tls/{leaf}.crt");
    sandbox.openssl(&verify).code == Some(0)
}

#[track_caller]
fn assert_signed_by(sandbox: &Sandbox, trust: &str) {
    for (leaf, ..) in LEAVES.iter().filter(|(_, ca, _)| *ca == "ca") {
        assert!(verifies(sandbox, leaf, trust), "{leaf}: {}", print(sandbox, leaf, "-text"));
    }
}

#[test]
fn each_leaf_verifies_strictly_under_its_own_ca_and_for_its_own_purpose_alone() {
    let sandbox = Sandbox::rendered("");
    for (leaf, issuer, purposes) in LEAVES {
        for ca in ["ca", "front-proxy-ca", "etcd/ca"] {
            for purpose in ["sslserver", "sslclient"] {
                let options = format!("-CAfile assets/tls/{ca}.crt -purpose {purpose}");
                let expected = ca == issuer && purposes.contains(&purpose);
                assert_eq!(verifies(&sandbox, leaf, &options), expected, "{leaf} {options}");
            }
        }
        let extensions =
            ["Key Usage: critical", "Subject Key Identifier", "Authority Key Identifier"];
        assert_has(&print(&sandbox, leaf, "-text"), &extensions);
    }
}

#[test]
fn no_two_certificates_share_a_key_a_subject_or_a_serial() {
    let sandbox = Sandbox::rendered("");
    let all: BTreeSet<_> = LEAVES.iter().flat_map(|&(leaf, ca, _)| [leaf, ca]).collect();
    for part in ["-pubkey", "-subject", "-serial"] {
        let distinct: BTreeSet<_> = all.iter().map(|name| print(&sandbox, name, part)).collect();
        assert_eq!(distinct.len(), 12, "{part}");
    }
    assert_eq!(
        sandbox.read("assets/tls/etcd-client-ca.crt"),
        sandbox.read("assets/tls/etcd/ca.crt")
    );
}

#[test]
fn certificates_are_valid_from_five_minutes_ago_for_the_lifetime_asked() {
    let now = || SystemTime::now().duration_since(UNIX_EPOCH).unwrap().as_secs().cast_signed();
    let before = now();
    let sandbox = Sandbox::rendered("--cert-lifetime 30d");
    let after = now();
    for (name, days) in [("ca", 3650), ("etcd/ca", 3650), ("apiserver", 30), ("admin", 30)] {
        let pem = pem::parse(sandbox.read(&format!("assets/tls/{name}.crt"))).unwrap();
        let (_, certificate) = x509_parser::parse_x509_certificate(pem.contents()).unwrap();
        let issued = certificate.validity().not_before.timestamp() + 5 * 60;
        assert!((before..=after).contains(&issued), "{name}");
        assert_eq!(certificate.validity().not_after.timestamp() - issued, days * 24 * 60 * 60);
    }
}

#[test]
fn the_key_algorithm_applies_to_every_key() {
    for (algorithm, words) in [("ecdsa-p256", "P-256"), ("rsa-2048", "(2048 bit")] {
        let sandbox = Sandbox::rendered(&format!("--key-algorithm {algorithm}"));
        let tls = sandbox.files("assets/tls");
        let keys: Vec<_> = tls.keys().filter(|path| path.ends_with(".key")).collect();
        assert_eq!(keys.len(), 13);
        for key in keys {
            let public = sandbox.openssl(&format!("pkey -in assets/tls/{key} -noout -text_pub"));
            assert_has(&public.ok().stdout, &[words]);
        }
        let public = sandbox.openssl("pkey -in assets/tls/service-account.key -pubout").ok();
        assert_eq!(public.stdout, tls["service-account.pub"]);
        assert_signed_by(&sandbox, "-CAfile assets/tls/ca.crt");
    }
}

#[test]
fn a_ca_of_your_own_signs_whatever_its_key_and_subject() {
    for (generate, first_block, subject) in [
        (P256, "EC PARAMETERS", "/CN=own"),
        ("ecparam -name secp384r1 -genkey -noout", "EC PRIVATE KEY", "/O=Corp/CN=own"),
        ("genpkey -algorithm EC -pkeyopt group:P-384", "PRIVATE KEY", "/O=no-common-name"),
        ("genrsa -traditional 2048", "RSA PRIVATE KEY", "/C=SE/O=Corp/OU=a/OU=b/CN=own"),
        ("genrsa 2048", "PRIVATE KEY", "/CN=own"),
        (P256, "EC PARAMETERS", "/DC=test/DC=example/DC=corp/CN=own"),
    ] {
        let sandbox = Sandbox::new();
        make(&sandbox, "own", generate, &format!("-subj {subject} {AS_CA}"));
        assert!(sandbox.read("own.key").starts_with(&format!("-----BEGIN {first_block}-----")));
        assert_eq!(sandbox.run(OWN_CA).ok().stderr, "");
        assert_eq!(sandbox.read("assets/tls/ca.crt"), sandbox.read("own.crt"));
        assert_signed_by(&sandbox, "-CAfile own.crt");

        let first = sandbox.files("assets");
        sandbox.run(OWN_CA).ok();
        assert!(sandbox.files("assets") == first, "{subject} changed on a second render");
    }
}

#[test]
fn an_intermediate_signs_and_its_root_is_not_trusted() {
    let sandbox = Sandbox::new();
    make(&sandbox, "root", P256, &format!("-subj /CN=root {AS_CA}"));
    make(&sandbox, "own", P256, &format!("-subj /CN=own -CA root.crt -CAkey root.key {AS_CA}"));
    let root = sandbox.read("root.crt");
    let own = sandbox.read("own.crt");
    sandbox.write("own.crt", root + &own);
    assert_has(&sandbox.run(OWN_CA).ok().stderr, &["warning: ", "matches the key"]);
    assert_eq!(sandbox.read("assets/tls/ca.crt"), own);
    assert_signed_by(&sandbox, "-CAfile root.crt -untrusted assets/tls/ca.crt");
}

#[test]
fn one_file_may_hold_certificate_and_key_with_crlf_and_leaks_no_key() {
    let sandbox = with_own_ca();
    let certificate = sandbox.read("own.crt");
    let both = format!("Bag Attributes\n{}{certificate}", sandbox.read("own.key"));
    sandbox.write("both.pem", both.replace('\n', "\r\n"));
    sandbox.run("render --ca-certificate-path both.pem --ca-private-key-path both.pem").ok();
    assert_eq!(sandbox.read("assets/tls/ca.crt"), certificate);
}

#[test]
fn an_unusable_ca_is_refused_and_the_message_says_why() {
    type Spoil = fn(&Sandbox);
    #[rustfmt::skip]
    let cases: [(Spoil, &[&str]); 9] = [
        (|it| it.write("own.key", it.openssl(P256).ok().stdout), &["own.key and ", "own.crt", "does not match"]),
        (|it| make(it, "own", P256, &format!("-subj /CN=own {AS_LEAF}")), &["own.crt", "not a CA"]),
        (|it| make(it, "own", P256, "-subj /CN=own -addext basicConstraints=CA:TRUE -addext keyUsage=cRLSign"), &["keyCertSign"]),
        (|it| redate(it, 2001, 2002), &["own.crt", "expired on 2002-01-01"]),
        (|it| redate(it, 2201, 2202), &["own.crt", "not valid before 2201-01-01"]),
        (|it| it.write("own.key", it.openssl("pkey -in own.key -aes128 -passout pass:word").ok().stdout), &["own.key", "encrypted"]),
        (|it| make(it, "own", "genrsa 1024", &format!("-subj /CN=own {AS_CA}")), &["own.key", "2048 bits"]),
        (|it| it.write("own.crt", it.read("own.key")), &["own.crt", "no certificate"]),
        (|it| std::fs::remove_file(it.path("own.crt")).unwrap(), &["cannot read", "own.crt"]),
    ];
    for (spoil, words) in cases {
        let sandbox = with_own_ca();
        spoil(&sandbox);
        let stderr = sandbox.run(OWN_CA).fails_with(words).stderr;
        let key = sandbox.read("own.key");
        assert!(key.lines().filter(|line| line.len() == 64).all(|line| !stderr.contains(line)));
        assert!(!sandbox.path("assets").exists());
    }
}

/// Replaces the CA by one that is valid between two years. Before 3.4, `openssl req` cannot.
fn redate(sandbox: &Sandbox, from: i32, to: i32) {
    let key = rcgen::KeyPair::generate().unwrap();
    let mut ca = rcgen::CertificateParams::default();
    ca.is_ca = rcgen::IsCa::Ca(rcgen::BasicConstraints::Unconstrained);
    (ca.not_before, ca.not_after) =
        (rcgen::date_time_ymd(from, 1, 1), rcgen::date_time_ymd(to, 1, 1));
    sandbox.write("own.crt", ca.self_signed(&key).unwrap().pem());
    sandbox.write("own.key", key.serialize_pem());
}

#[test]
fn a_ca_that_expires_before_its_leaves_gets_a_warning() {
    let run = with_own_ca().run(&format!("{OWN_CA} --cert-lifetime 1000d")).ok();
    assert_has(&run.stderr, &["warning: ", "own.crt expires before"]);
}

#[test]
fn the_ca_of_a_directory_is_replaced_only_by_force() {
    let sandbox = with_own_ca();
    sandbox.run("render").ok();
    sandbox.run(OWN_CA).fails_with(&["another CA", "--force"]);
    sandbox.run(&format!("{OWN_CA} --force")).ok();
    assert_signed_by(&sandbox, "-CAfile own.crt");
}

#[test]
fn an_external_etcd_takes_the_place_of_ours() {
    let sandbox = with_external_etcd();
    // Without an address for etcd, a /28 is enough.
    let summary = sandbox.run(&format!("{EXTERNAL_ETCD} --service-cidr 10.3.0.0/28")).ok().stdout;
    assert_has(&summary, &["https://etcd-a.test:2379, https://[fd00:18::9]:2379"]);
    assert_flags(
        &sandbox.command_line("assets/manifests/kube-apiserver.yaml"),
        &["--etcd-servers=https://etcd-a.test:2379,https://[fd00:18::9]:2379"],
    );
    let files = sandbox.files("assets");
    let of_etcd: Vec<_> = files.keys().filter(|path| path.contains("etcd")).collect();
    assert_eq!(of_etcd, ["tls/etcd-client-ca.crt", "tls/etcd-client.crt", "tls/etcd-client.key"]);
    assert_eq!(files["tls/etcd-client-ca.crt"], sandbox.read("own.crt"));
    assert_eq!(files["tls/etcd-client.crt"], sandbox.read("client.crt"));
    assert!(sandbox.read("client.key").ends_with(&files["tls/etcd-client.key"]));
    sandbox.run("start --dry-run").ok();

    sandbox.run(&EXTERNAL_ETCD.replace("client.key", "own.key")).fails_with(&["does not match"]);
}

#[test]
fn the_ca_of_our_etcd_is_discarded_only_by_force() {
    let sandbox = with_external_etcd();
    sandbox.run("render").ok();
    sandbox.run(EXTERNAL_ETCD).fails_with(&["etcd", "--force"]);
    sandbox.run(&format!("{EXTERNAL_ETCD} --force")).ok();
    assert!(!sandbox.path("assets/tls/etcd").exists());
}

#[test]
fn the_old_default_of_etcd_servers_means_our_own_etcd() {
    let sandbox = Sandbox::rendered("--etcd-servers https://127.0.0.1:2379");
    assert!(sandbox.path("assets/static-manifests/etcd.yaml").exists());
}
