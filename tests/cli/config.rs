//! `render --config`

use crate::support::{Run, Sandbox, assert_has};

pub fn render(config: impl AsRef<[u8]>) -> (Sandbox, Run) {
    let sandbox = Sandbox::new();
    sandbox.write("cluster.yaml", config);
    let run = sandbox.run("render --config cluster.yaml");
    (sandbox, run)
}

#[track_caller]
pub fn assert_refused(config: &str, words: &[&str]) {
    let (sandbox, run) = render(config);
    run.fails_with(words);
    assert!(!sandbox.path("assets").exists());
}

#[test]
fn keys_are_the_flags_names_and_a_flag_wins() {
    let sandbox = Sandbox::new();
    sandbox.write("cluster.yaml", "pod-cidr: 10.8.0.0/16\nservice-cidr: 10.9.0.0/24\n");
    let run = sandbox.run("render --config cluster.yaml --service-cidr 10.3.0.0/24").ok();
    assert_has(&run.stdout, &["10.8.0.0/16", "10.3.0.0/24"]);
}

#[test]
fn paths_are_relative_to_the_file() {
    let sandbox = Sandbox::rendered("--asset-dir site/old");
    sandbox.write(
        "site/cluster.yaml",
        "asset-dir: new\nca-certificate-path: old/tls/ca.crt\nca-private-key-path: old/tls/ca.key\n",
    );
    sandbox.run("render --config site/cluster.yaml").ok();
    assert_eq!(sandbox.read("site/new/tls/ca.crt"), sandbox.read("site/old/tls/ca.crt"));
}

#[test]
fn a_misspelt_key_is_refused_with_its_line_and_the_nearest_key() {
    assert_refused("charts:\n\npod-cdir: 10.8.0.0/16\n", &["cluster.yaml", "line 3", "`pod-cidr`"]);
    assert_refused("charts:\n- name: a\n  hostNetwork: true\n", &["line 3", "`host-network`"]);
    assert_refused("patches:\n- knid: Pod\n", &["line 2", "`kind`"]);
}

#[test]
fn a_key_that_is_like_no_other_gets_no_guess() {
    let said = render("registry-auth: a").1.fails_with(&["unknown key `registry-auth`"]).stderr;
    assert!(!said.contains("did you mean"), "{said}");
}

#[test]
fn a_file_reads_the_same_however_it_was_saved() {
    let text = "\u{feff}---\r\npod-cidr: 10.8.0.0/16 # mine\r\n---\r\n";
    let utf16: Vec<u8> = text.encode_utf16().flat_map(u16::to_le_bytes).collect();
    for saved in [text.as_bytes(), &utf16, br#"{"pod-cidr": ["10.8.0.0/16"]}"#] {
        assert_has(&render(saved).1.ok().stdout, &["10.8.0.0/16"]);
    }
}

#[test]
fn a_list_whose_items_are_commented_out_is_empty() {
    let (_, run) = render("charts: # none yet\n# - name: a\npatches:\npod-cidr: 10.8.0.0/16\n");
    assert_has(&run.ok().stdout, &["10.8.0.0/16"]);
}

#[test]
fn a_character_that_editors_hide_is_named() {
    assert_refused(
        "# mine\npod-cidr:\u{a0}10.8.0.0/16\nforce: true\n",
        &["no-break space in line 2"],
    );
    assert_refused("api-servers:\n\t- https://a.test\n", &["line 2 with spaces"]);
}

#[test]
fn what_would_be_read_only_in_part_is_refused() {
    assert_refused("pod-cidr: 10.8.0.0/16\n---\nforce: true\n", &["line 3"]);
    assert_refused("force: true\nforce: false\n", &["duplicate", "line 2"]);
    assert_refused("format: 3\nnew-key: 1\n", &["format 3", "newer bootkube"]);
    Sandbox::new().run("render --config absent.yaml").fails_with(&["absent.yaml"]);
}
