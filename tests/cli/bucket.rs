//! Reaching a bucket by the variables and files of AWS's tools.

use crate::backups::{BACKUP, to_bucket};
use crate::servers::Server;
use crate::support::{Run, Sandbox, assert_has};

const VERIFY: &str = "backup --verify s3://backups/one.tar.gz";
const STORED: &str = "assets/files/bootkube-backup-credentials";

/// A bucket that has no folders, and the same backup under every name.
fn one_backup(request: &str) -> Vec<u8> {
    if request.contains("list-type=2") {
        b"<ListBucketResult></ListBucketResult>".into()
    } else {
        std::fs::read(BACKUP).unwrap()
    }
}

/// Runs with these variables alone. A call for any host but loopback goes to a closed port as its
/// proxy, so that not even a bug lets one reach AWS or a metadata service.
fn run(sandbox: &Sandbox, arguments: &str, variables: &str) -> Run {
    let mut command = sandbox.command();
    command.env_clear().env("HOME", sandbox.path(""));
    command.env("ALL_PROXY", "http://127.0.0.1:1").env("NO_PROXY", "127.0.0.1");
    command.envs(variables.split_whitespace().filter_map(|pair| pair.split_once('=')));
    Run::of(command.args(arguments.split_whitespace()))
}

fn profile(name: &str, server: &Server) -> String {
    format!(
        "[{name}]\naws_access_key_id = {name}\naws_secret_access_key = hunter2\naws_security_token = of-{name}\n\
        x_security_token_expires = 2099-01-01T00:00:00Z\nendpoint_url = http://{}\n",
        server.address
    )
}

#[test]
fn the_endpoint_for_s3_comes_before_that_for_all_services() {
    let (s3, any) = (Server::http(one_backup), Server::http(one_backup));
    let variables = format!(
        "AWS_ACCESS_KEY_ID=ada AWS_SECRET_ACCESS_KEY=hunter2 AWS_ENDPOINT_URL=http://{} AWS_ENDPOINT_URL_S3=http://{}",
        any.address, s3.address
    );
    assert_has(&run(&Sandbox::new(), VERIFY, &variables).ok().stdout, &["is whole"]);
    assert_has(&s3.heard(), &["GET /backups/one.tar.gz"]);
    assert_eq!(any.heard(), "");
}

#[test]
fn the_profile_is_the_named_one_or_the_default_but_only_a_named_one_goes_to_hosts() {
    let sandbox = Sandbox::new();
    let server = Server::http(one_backup);
    for file in [".aws/credentials", "s3.env"] {
        sandbox.write(file, profile("default", &server) + &profile("ops", &server));
    }
    for flags in ["", "--credentials s3.env"] {
        for (variables, name) in [("", "default"), ("AWS_PROFILE=ops", "ops")] {
            run(&sandbox, &format!("{VERIFY} {flags}"), variables).ok();
            assert_has(
                &server.heard(),
                &[&format!("Credential={name}/"), &format!("token: of-{name}")],
            );
        }
    }
    let render = format!("render {}", to_bucket());
    for variables in ["", "AWS_PROFILE=other"] {
        run(&sandbox, &render, variables).fails_with(&["s3.env", "default, ops", "AWS_PROFILE"]);
    }
    run(&sandbox, &render, "AWS_PROFILE=ops").ok();
    let stored = sandbox.read(STORED);
    assert!(stored.contains("AWS_ACCESS_KEY_ID=ops\n") && !stored.contains("default"));
}

#[test]
fn a_private_ca_is_trusted_and_goes_into_the_assets_without_its_key() {
    let corp = Sandbox::rendered("");
    let server = Server::https(&corp, one_backup);
    let sandbox = Sandbox::new();
    let key = format!(
        "AWS_ACCESS_KEY_ID=ada\nAWS_SECRET_ACCESS_KEY=hunter2\nAWS_ENDPOINT_URL=https://{}\n",
        server.address
    );
    let verify = |file: &str| run(&sandbox, &format!("{VERIFY} --credentials {file}"), "");
    sandbox.write("s3.env", key.clone() + "AWS_CA_BUNDLE=\"~/our ca.pem\"\n");
    verify("s3.env").fails_with(&["AWS_CA_BUNDLE", "cannot read", "our ca.pem"]);
    sandbox.write("our ca.pem", corp.read("assets/tls/ca.key"));
    verify("s3.env").fails_with(&["our ca.pem holds no certificate"]);
    sandbox.write("our ca.pem", corp.read("assets/tls/front-proxy-ca.crt"));
    verify("s3.env").fails_with(&["invalid peer certificate", "hint: name the server's CA"]);
    assert_eq!(server.heard(), "");

    let ca = corp.read("assets/tls/ca.crt");
    sandbox.write("our ca.pem", (corp.read("assets/tls/ca.key") + &ca).replace('\n', "\r\n"));
    verify("s3.env").ok();
    sandbox.write("ca.crt", &ca);
    run(&sandbox, VERIFY, &(key + "AWS_CA_BUNDLE=ca.crt")).ok();

    run(&sandbox, &format!("render {}", to_bucket()), "").ok();
    let stored = sandbox.read(STORED);
    sandbox.write("our ca.pem", &ca);
    run(&sandbox, &format!("render {}", to_bucket()), "").ok();
    assert_eq!(sandbox.read(STORED), stored);
    std::fs::remove_file(sandbox.path("our ca.pem")).unwrap();
    assert_has(&verify(STORED).ok().stdout, &["is whole"]);
}

#[test]
fn assets_that_were_rendered_with_no_region_still_open() {
    let sandbox = Sandbox::new();
    sandbox
        .write("s3.env", "AWS_ACCESS_KEY_ID=ada\nAWS_SECRET_ACCESS_KEY=hunter2\nAWS_REGION=far\n");
    run(&sandbox, &format!("render {}", to_bucket()), "").ok();
    sandbox.edit(STORED, "AWS_REGION=far\n", "");
    run(&sandbox, "start --dry-run", "").ok();
}
