//! `kubeconfig`, signed by the assets' CA.

use base64::prelude::{BASE64_STANDARD, Engine};

use crate::certificates::{OWN_CA, with_ca_of};
use crate::support::{Sandbox, assert_has, documents};

const FROM_ASSETS: &str = "kubeconfig --asset-dir assets";

/// Writes `user.crt` and `user.key`, and returns the server.
fn unpack(sandbox: &Sandbox, kubeconfig: &str) -> String {
    let config = &documents(kubeconfig)[0];
    for (field, file) in [("client-certificate-data", "user.crt"), ("client-key-data", "user.key")]
    {
        let encoded = config["users"][0]["user"][field].as_str().unwrap();
        sandbox.write(file, BASE64_STANDARD.decode(encoded).unwrap());
    }
    config["clusters"][0]["cluster"]["server"].as_str().unwrap().into()
}

#[test]
fn a_user_gets_a_new_key_every_group_and_the_life_that_was_asked_for() {
    let sandbox = with_ca_of("-subj /DC=corp/DC=example/CN=root");
    sandbox.run(&format!("{OWN_CA} --virtual-address 192.0.2.100")).ok();
    let assets = sandbox.files("assets");
    let command = format!("{FROM_ASSETS} --user zoë --group dev --group o'ps --ttl 2h");
    let run = sandbox.run(&command).ok();
    assert_eq!(unpack(&sandbox, &run.stdout), "https://192.0.2.100:6443");
    assert_has(&run.stderr, &["kubectl create clusterrolebinding view-dev", "--group=dev"]);

    sandbox.openssl("verify -purpose sslclient -CAfile own.crt user.crt").ok();
    let show = |what: &str| sandbox.openssl(&format!("x509 -in user.crt -noout {what}"));
    assert_has(&show("-subject -nameopt utf8").ok().stdout, &["O=dev, O=o'ps, CN=zoë"]);
    assert_eq!([7000, 7300].map(|it| show(&format!("-checkend {it}")).code), [Some(0), Some(1)]);
    let public = show("-pubkey").ok().stdout;
    assert_eq!(sandbox.openssl("pkey -in user.key -pubout").ok().stdout, public);

    let again = sandbox.run(&format!("{command} --server https://api.test")).ok();
    assert_eq!(unpack(&sandbox, &again.stdout), "https://api.test:443");
    assert_ne!(show("-pubkey").ok().stdout, public);
    assert_eq!(sandbox.files("assets"), assets);
}

#[test]
fn access_that_could_not_be_taken_back_is_refused() {
    let sandbox = Sandbox::rendered("");
    for (command, words) in [
        (&*format!("{FROM_ASSETS} --user ada --group system:masters"), "cluster-admin"),
        (&format!("{FROM_ASSETS} --user ada --ttl 0"), "cannot be revoked"),
        (&format!("{FROM_ASSETS} --user="), "--user is empty"),
        ("kubeconfig --user ada --ttl 5m", "no less than 10m"),
        ("kubeconfig --user ada --asset-dir nowhere", "nowhere"),
    ] {
        assert_eq!(sandbox.run(command).fails_with(&[words]).stdout, "");
    }
}
