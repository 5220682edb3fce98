//! No config file, manifest or rendered chart makes bootkube panic: it is taken, or refused with a hint.

use std::sync::LazyLock;
use std::time::SystemTime;

use anyhow::Result;
use proptest::prelude::*;
use proptest::sample::{Index, select};

use crate::assets::Assets;
use crate::assets::charts::{InstallOrder, Release};
use crate::assets::render::render;
use crate::config::{ChartSetting, Cluster, Settings};
use crate::fallback::Specs;
use crate::revision::RevisionData;
use crate::util::error::{Problems, describe, hint_of};
use crate::util::files::Tree;
use crate::util::yaml;

const CONFIG: &str = "\
pod-cidr: 10.8.0.0/16,fd00:8::/56
service-cidr: [ 10.9.0.0/24 ]
node-cidr-mask-size: [ 25 , 64 ]
api-servers: https://api.example.com:6443
kubernetes-version: v1.33.4
cert-lifetime: 90d
token-ttl: 1h
extra-arg: [ kube-apiserver=--v=2 ]
charts: [ { name: a , chart: oci://example.test/a , version: 1.0 , values: { a: 1 } } ]
patches:
- { kind: KubeletConfiguration , patch: { clusterDomain: cluster.local } }
- { kind: Service , name: kube-dns , patch: { spec: { ports: [ { port: 53 , $patch: delete } ] } } }
- { kind: Pod , name: etcd , patch: [ { op: replace , path: /spec/hostNetwork , value: true } ] }
";

/// The files of a release, as `render` writes them.
const RELEASE: [(&str, &str); 4] = [
    (
        "release.json",
        r#"{"order": 0 , "namespace": "a" , "digest": "0" , "values": { "a": 1 } , "chart": { } , "output": "kind: A" }"#,
    ),
    (
        "crds.yaml",
        "{ apiVersion: apiextensions.k8s.io/v1 , kind: CustomResourceDefinition , metadata: { name: a } , spec: { group: a.test } }",
    ),
    (
        "objects.yaml",
        "{ apiVersion: apps/v1 , kind: DaemonSet , metadata: { name: a } , spec: { template: { spec: { hostNetwork: true } } } }",
    ),
    (
        "hooks.yaml",
        "{ apiVersion: v1 , kind: Pod , metadata: { name: a , annotations: { helm.sh/hook: pre-install , helm.sh/hook-weight: '1' } } , \
        spec: { hostNetwork: true , tolerations: [ { key: a , effect: NoSchedule } ] } }",
    ),
];

#[rustfmt::skip]
const WORDS: &[&str] = &[
    "", "~", "[]", "{}", "[[]]", "[~]", "{a:}", "-", "---", "'", "*a", "&a", "!!binary", "<<:", "\t", "é", "\u{feff}",
    "0", "-1", "65536", "1e999", ".nan", "99999999999999999999", "999999999y", "true", "''", "/", "/spec", "/metadata",
    "0.0.0.0/0", "255.255.255.255/32", "::/0", "ffff::/128", "https://[::1]:0", "v1.99999999999.0", "=", "--secure-port",
];

static RENDERED: LazyLock<Tree> = LazyLock::new(|| {
    render(&Cluster::new(Settings::default(), None).unwrap(), &Tree::new(), SystemTime::now())
        .unwrap()
});

/// Mostly near misses, which get further into the code than noise does.
fn slips() -> impl Strategy<Value = Vec<(Index, String)>> {
    let word = prop_oneof![9 => select(WORDS).prop_map(String::from), 1 => "\\PC{0,8}"];
    prop::collection::vec((any::<Index>(), word), 1..3)
}

/// Replaces values rather than keys, most of which would only be refused as unknown.
fn spoil(text: &str, slips: &[(Index, String)]) -> String {
    let mut words: Vec<&str> = text.split_inclusive([' ', '\n']).collect();
    let is_value = |word: &str| word.contains(char::is_alphanumeric) && !word.trim().ends_with(':');
    let values: Vec<_> = (0..words.len()).filter(|&at| is_value(words[at])).collect();
    let ends = |at: usize| if words[at].ends_with('\n') { "\n" } else { " " };
    let slips = slips.iter().map(|(at, word)| (*at.get(&values), word));
    let changes: Vec<_> = slips.map(|(at, word)| (at, format!("{word}{}", ends(at)))).collect();
    changes.iter().for_each(|(at, word)| words[*at] = word);
    words.concat()
}

fn take_config(text: &str) -> Result<()> {
    let mut settings: Settings = yaml::parse(text.as_bytes())?;
    // Rendering the charts would need Helm.
    ChartSetting::check_all(&std::mem::take(&mut settings.charts))?;
    take_assets(&render(&Cluster::new(settings, None)?, &RENDERED, SystemTime::now())?)
}

fn take_assets(tree: &Tree) -> Result<()> {
    let assets = Assets::parse(tree)?;
    RevisionData::from_assets(&assets, &Specs::from_assets(&assets)?).map(drop)
}

fn take_release(files: [(&str, String); 4]) -> Result<()> {
    let tree = files.map(|(name, text)| (format!("charts/a/{name}"), text.into())).into();
    let releases = Release::all(&tree)?;
    InstallOrder::new(&releases, false);
    releases.iter().try_for_each(Release::check_size)
}

/// The errors that do not say what to do about them.
fn without_hint(error: &anyhow::Error) -> Vec<String> {
    match error.downcast_ref::<Problems>() {
        Some(problems) => problems.0.iter().flat_map(without_hint).collect(),
        None => hint_of(error).is_none().then(|| describe(error)).into_iter().collect(),
    }
}

fn check_explained(result: Result<()>) -> Result<(), TestCaseError> {
    let bare = result.as_ref().err().map(without_hint).unwrap_or_default();
    prop_assert!(bare.is_empty(), "no hint: {bare:?}");
    Ok(())
}

#[test]
fn the_samples_are_good_until_they_are_spoilt() {
    take_config(CONFIG).unwrap();
    take_assets(&RENDERED).unwrap();
    take_release(RELEASE.map(|(name, text)| (name, text.into()))).unwrap();
}

proptest! {
    #![proptest_config(crate::util::testing::seeded(128))]

    #[test]
    fn no_config_file_causes_a_panic(slips in slips()) {
        check_explained(take_config(&spoil(CONFIG, &slips)))?;
    }

    #[test]
    fn no_rendered_chart_causes_a_panic(file: Index, slips in slips()) {
        let mut files = RELEASE.map(|(name, text)| (name, text.to_owned()));
        let (_, text) = file.get_mut(&mut files);
        *text = spoil(text, &slips);
        check_explained(take_release(files))?;
    }

    #[test]
    fn no_manifest_causes_a_panic(file: Index, slips in slips()) {
        let mut tree = RENDERED.clone();
        let is_read = |path: &&String| ["kube", "etcd", "coredns-"].iter().any(|part| path.contains(part));
        let paths: Vec<_> = RENDERED.keys().filter(is_read).filter(|path| path.ends_with(".yaml")).collect();
        let path = *file.get(&paths);
        tree.insert(path.clone(), spoil(str::from_utf8(&RENDERED[path]).unwrap(), &slips).into());
        check_explained(take_assets(&tree))?;
    }
}
