//! Kubeconfigs as kubectl takes them, and the way to the server that they name.

use std::os::unix::fs::PermissionsExt;

use base64::prelude::{BASE64_STANDARD, Engine};
use serde_json::{Value, json};

use crate::servers::Server;
use crate::support::{Run, Sandbox, assert_has};

const SIGNED_IN: &str = "authorization: Bearer hunter2\n";
/// A name in the server's certificate that only a proxy can reach.
const FAR: &str = "https://api.example.test:6443";
const NO_PROXY_THERE: &str = "http://127.0.0.1:1";

struct Desk {
    sandbox: Sandbox,
    api: Server,
}

fn no_tokens(_request: &str) -> Vec<u8> {
    json!({"metadata": {}, "items": []}).to_string().into()
}

impl Desk {
    fn new() -> Self {
        let sandbox = Sandbox::rendered(&format!("--api-servers {FAR}"));
        Self { api: Server::https(&sandbox, no_tokens), sandbox }
    }

    /// Writes `kube/config`, with these fields in the place of its cluster's and its user's.
    fn write(&self, cluster: Value, user: Value) {
        let server = format!("https://{}", self.api.address);
        let mut entries = json!({
            "cluster": {"server": server, "certificate-authority": "../assets/tls/ca.crt"},
            "user": {"token": "hunter2"},
        });
        json_patch::merge(&mut entries, &json!({"cluster": cluster, "user": user}));
        let config = json!({
            "current-context": "lab",
            "clusters": [{"name": "lab", "cluster": entries["cluster"]}],
            "users": [{"name": "ada", "user": entries["user"]}],
            "contexts": [{"name": "lab", "context": {"cluster": "lab", "user": "ada"}}],
        });
        self.sandbox.write("kube/config", config.to_string());
    }

    fn command(&self, arguments: &str, variables: &[(&str, &str)]) -> assert_cmd::Command {
        let mut command = self.sandbox.command();
        command.env_clear().env("KUBECONFIG", "kube/config").envs(variables.iter().copied());
        command.args(arguments.split_whitespace());
        command
    }

    fn list(&self, variables: &[(&str, &str)]) -> Run {
        Run::of(&mut self.command("token list", variables))
    }

    #[track_caller]
    fn assert_signs_in(&self, variables: &[(&str, &str)]) {
        self.list(variables).ok();
        assert_has(&self.api.heard(), &[SIGNED_IN]);
    }
}

#[test]
fn files_are_merged_and_an_empty_field_leaves_the_choice_to_the_next() {
    let desk = Desk::new();
    desk.write(json!({}), json!({}));
    let first = "apiVersion: v1\nkind: Config\nclusters: null\ncurrent-context: \"\"\n\
        contexts: [{name: unfinished, context: {namespace: a}}]\n";
    desk.sandbox.write("first", first);
    desk.sandbox.write("empty", "");
    desk.sandbox.write("last", "current-context: unfinished\n");
    desk.assert_signs_in(&[("KUBECONFIG", ":absent:empty:first:kube/config:last")]);
}

#[test]
fn fields_are_read_however_they_were_written() {
    let desk = Desk::new();
    desk.sandbox.write("kube/token", "hunter2\r\n");
    let credential = json!({"apiVersion": "client.authentication.k8s.io/v1", "kind": "ExecCredential", "status": {"token": "hunter2"}});
    desk.sandbox.write("kube/login", format!("#!/bin/sh\necho '{credential}'\n"));
    std::fs::set_permissions(desk.sandbox.path("kube/login"), PermissionsExt::from_mode(0o755))
        .unwrap();
    let mut wrapped = BASE64_STANDARD.encode(desk.sandbox.read("assets/tls/ca.crt")) + "\n";
    wrapped.insert(76, '\n');
    for (cluster, user) in [
        (json!({"server": desk.api.address.to_string()}), json!({})),
        (json!({"certificate-authority": "", "certificate-authority-data": wrapped}), json!({})),
        (
            json!({"certificate-authority-data": "", "tls-server-name": "", "proxy-url": ""}),
            json!({}),
        ),
        (json!({}), json!({"username": "", "password": "", "client-key": ""})),
        (json!({}), json!({"token": "hunter2\n"})),
        (json!({}), json!({"token": "", "tokenFile": "token"})),
        (json!({}), json!({"token": "stale", "tokenFile": "token"})),
        (
            json!({}),
            json!({"token": "", "exec": {"apiVersion": credential["apiVersion"], "command": "./login", "provideClusterInfo": true}}),
        ),
    ] {
        desk.write(cluster, user);
        desk.assert_signs_in(&[]);
    }
}

#[test]
fn a_kubeconfig_that_cannot_work_is_refused_and_no_secret_is_quoted() {
    let desk = Desk::new();
    for (cluster, user, words) in [
        (json!({"server": "ftp://127.0.0.1:1"}), json!({}), "server is not a URL"),
        (json!({"server": "/api"}), json!({}), "server is not a URL"),
        (json!({"server": ""}), json!({}), "names no server"),
        (json!({"certificate-authority": "absent.crt"}), json!({}), "absent.crt"),
        (json!({"proxy-url": "socks4://ada:hunter2@127.0.0.1:1"}), json!({}), "socks5"),
        (
            json!({"proxy-url": "http://ada:hunter2 @127.0.0.1:1"}),
            json!({}),
            "proxy-url is not a URL",
        ),
        (json!({}), json!({"token": "hunter2\nhunter2"}), "more than one line"),
        (json!({}), json!({"token": "", "tokenFile": "absent"}), "kube/absent"),
        (json!({}), json!({"exec": "hunter2"}), "check users[0].user.exec"),
    ] {
        desk.write(cluster, user);
        assert!(!desk.list(&[]).fails_with(&[words]).stderr.contains("hunter2"));
    }
}

#[test]
fn a_kubeconfig_may_be_a_pipe_even_for_a_command_that_connects_twice() {
    let desk = Desk::new();
    desk.write(json!({"certificate-authority": desk.sandbox.path("assets/tls/ca.crt")}), json!({}));
    let piped = |arguments: &str| {
        let mut command = desk.command(arguments, &[("KUBECONFIG", "/dev/stdin")]);
        Run::of(command.write_stdin(desk.sandbox.read("kube/config"))).ok()
    };
    for arguments in ["token list", "token list --kubeconfig /dev/stdin"] {
        piped(arguments);
        assert_has(&desk.api.heard(), &[SIGNED_IN]);
    }
    piped("support --output bundle.tar.gz");
    assert_eq!(desk.api.heard().matches("GET /livez").count(), 2, "each client greets once");
}

#[test]
fn no_token_is_sent_without_tls() {
    let desk = Desk::new();
    let plain = Server::http(no_tokens);
    for server in [format!("http://{}", plain.address), plain.address.to_string()] {
        desk.write(json!({"server": server, "certificate-authority": ""}), json!({}));
        desk.list(&[]).ok();
        let heard = plain.heard();
        assert!(heard.contains("/secrets") && !heard.contains("hunter2"), "{heard}");
    }
}

#[test]
fn the_environments_proxy_is_for_any_server_but_one_on_loopback() {
    let desk = Desk::new();
    let proxy = Server::proxy(desk.api.address);
    desk.write(json!({"server": FAR}), json!({}));
    desk.assert_signs_in(&[
        ("https_proxy", &proxy.address.to_string()),
        ("no_proxy", ",other.test,"),
    ]);
    assert_has(&proxy.heard(), &["CONNECT api.example.test:6443"]);

    let url = format!("http://{}", proxy.address);
    let near = format!("token list --server https://{}", desk.api.address);
    Run::of(&mut desk.command(&near, &[("HTTPS_PROXY", &url)])).ok();
    desk.write(json!({}), json!({}));
    desk.assert_signs_in(&[("HTTPS_PROXY", &url)]);
    assert_eq!(proxy.heard(), "");
}

#[test]
fn the_kubeconfigs_own_proxy_is_used_whatever_the_environment_says() {
    let desk = Desk::new();
    let (http, socks) = (Server::proxy(desk.api.address), Server::socks(desk.api.address));
    for (start, proxy, words) in [
        ("http://ada:pw@", &http, "Basic YWRhOnB3"),
        ("socks5://", &socks, "api.example.test"),
        ("socks5h://ada:p%40w@", &socks, "ada p@w api.example.test"),
    ] {
        desk.write(
            json!({"server": FAR, "proxy-url": format!("{start}{}", proxy.address)}),
            json!({}),
        );
        desk.assert_signs_in(&[("HTTPS_PROXY", NO_PROXY_THERE), ("NO_PROXY", "*")]);
        assert_has(&proxy.heard(), &[words]);
    }
}

#[test]
fn the_assets_of_another_cluster_are_not_taken_for_an_api_that_is_down() {
    let desk = Desk::new();
    let endpoint = format!("--api-servers https://{}", desk.api.address);
    let own_ca = crate::certificates::with_ca_of("");
    own_ca.run(&format!("{} {endpoint}", crate::certificates::OWN_CA)).ok();
    let rsa = Sandbox::rendered(&format!("{endpoint} --key-algorithm rsa-2048"));
    for other in [Sandbox::rendered(&endpoint), own_ca, rsa] {
        for command in
            ["apply --yes", "status", "token create", "kubeconfig --user ada", "rotate ca --yes"]
        {
            let mut call = other.command();
            call.env("KUBECONFIG", "assets/auth/kubeconfig").args(command.split(' '));
            let run = Run::of(&mut call);
            assert_has(
                &run.stderr,
                &["belongs to another cluster", "`rotate ca`", "hint: use that cluster's"],
            );
            assert!(
                run.code != Some(0) && !run.stderr.contains("does not answer"),
                "{}",
                run.stderr
            );
        }
    }
    assert_eq!(desk.api.heard(), "");
}
