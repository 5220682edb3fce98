//! What `diff` and `apply` do before they reach a cluster.

use std::net::TcpListener;

use crate::support::{Sandbox, assert_has};

#[test]
fn diff_exits_2_on_any_error_so_that_a_script_never_takes_one_for_a_change() {
    let closed = TcpListener::bind("127.0.0.1:0").unwrap().local_addr().unwrap();
    let sandbox = Sandbox::rendered(&format!("--api-servers https://{closed}"));
    for (flags, words) in [
        ("--asset-dir nowhere", "nowhere"),
        ("--kubeconfig nothing", "cannot read nothing"),
        ("--kubeconfig assets/auth/kubeconfig", "the API does not answer"),
    ] {
        for (command, status) in [("diff", 2), ("apply --yes", 1)] {
            let run = sandbox.run(&format!("{command} {flags}"));
            assert_has(&run.stderr, &[words, "hint: "]);
            assert_eq!((run.code, &*run.stdout), (Some(status), ""), "{command} {flags}");
        }
    }
}

#[test]
fn a_render_that_changes_something_names_apply() {
    let sandbox = Sandbox::rendered("");
    assert_has(
        &sandbox.run("render --stub-domain corp.test=192.0.2.1").ok().stdout,
        &["bootkube apply"],
    );
}

#[test]
fn server_takes_the_place_of_the_kubeconfigs() {
    let closed = || TcpListener::bind("127.0.0.1:0").unwrap();
    let [endpoint, other] = [closed(), closed()].map(|it| it.local_addr().unwrap());
    let sandbox = Sandbox::rendered(&format!("--api-servers https://{endpoint}"));
    let apply = |server| sandbox.run(&format!("apply --yes --server {server}"));
    apply(format!("https://{other}")).fails_with(&[&other.to_string()]);
    apply(format!("http://{other}")).fails_with(&["--server", "https://"]);
}
