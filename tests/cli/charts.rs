//! What `charts:` does before Helm is needed. The rest is among the cluster tests.

use crate::config::assert_refused;
use crate::support::{Run, Sandbox};

fn render_without_helm(sandbox: &Sandbox, config: &str) -> Run {
    sandbox.write("cluster.yaml", config);
    Run::of(
        sandbox.command().env("PATH", sandbox.path("")).args(["render", "--config=cluster.yaml"]),
    )
}

#[test]
fn only_charts_need_helm() {
    let sandbox = Sandbox::new();
    sandbox.write("net/Chart.yaml", "");
    render_without_helm(
        &sandbox,
        "charts:\n- name: net\n  chart: net\n  values:\n  tolerations:\n",
    )
    .fails_with(&["release net", "not in PATH", "install Helm 3 or 4"]);
    assert!(!sandbox.path("assets").exists());
    render_without_helm(&sandbox, "charts: []").ok();
}

#[test]
fn a_release_that_helm_could_not_take_is_refused() {
    let long = format!("{{name: {}, chart: a}}", "a".repeat(54));
    let cases = [
        ("{name: ../up, chart: a}", "not a release's name"),
        (&long, "up to 53"),
        ("{name: a, chart: a, namespace: Net}", "the namespace \"Net\""),
        ("{name: a, chart: a}, {name: a, chart: b, namespace: b}", "two releases are named a"),
        ("{name: a, chart: a, repo: 'https://charts.test'}", "no `version`"),
        ("{name: a, chart: cilium/cilium, version: 1.20.0}", "add `repo`"),
        ("{name: a, chart: absent}", "there is no chart at"),
        ("{name: a, chart: ., values-files: [absent.yaml]}", "absent.yaml"),
        ("{name: a, chart: ., values: {a: $(bootkube.podcidr)}}", "$(bootkube.pod-cidr)?"),
    ];
    for (charts, word) in cases {
        assert_refused(&format!("charts: [{charts}]"), &[word]);
    }
}

#[test]
fn a_password_in_a_url_is_refused_and_not_repeated() {
    let config =
        "charts: [{name: a, chart: a, version: 1.0.0, repo: 'https://me:hunter2@charts.test'}]";
    let run = render_without_helm(&Sandbox::new(), config).fails_with(&["password"]);
    assert!(!run.stderr.contains("hunter2"));
}

#[test]
fn a_damaged_release_stops_start_before_it_touches_the_host() {
    let sandbox = Sandbox::rendered("");
    sandbox.write("assets/charts/net/release.json", "{");
    sandbox.run("start --dry-run").fails_with(&["charts/net/release.json is damaged"]);
}
