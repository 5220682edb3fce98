//! `bootkube images`

use crate::support::Sandbox;

#[test]
fn each_image_is_listed_once_in_the_chosen_registry() {
    let sandbox = Sandbox::rendered("--network-provider bridge --image-registry mirror.test");
    let listed = sandbox.run("images").ok().stdout;
    let expected = [
        "coredns/coredns:v1.14.7",
        "etcd:3.6.14-0",
        "kube-apiserver:v1.36.6",
        "kube-controller-manager:v1.36.6",
        "kube-proxy:v1.36.6",
        "kube-scheduler:v1.36.6",
        "networking/kube-network-policies:v1.1.1",
        "pause:3.10.1",
    ];
    assert_eq!(listed, expected.map(|image| format!("mirror.test/{image}\n")).concat());
}

#[test]
fn the_users_own_manifests_count_wherever_they_hold_a_pod() {
    let sandbox = Sandbox::rendered("--asset-dir site");
    sandbox.write(
        "site/manifests/own.yaml",
        "apiVersion: example.test/v1
kind: Fleet
metadata: {name: own, annotations: {image: own/not-an-image}}
spec:
  groups:
  - pod:
      initContainers: [{image: own/init}]
      containers: [{image: own/main}]
      volumes: [{image: {reference: own/volume}}]
",
    );
    let listed = sandbox.run("images --asset-dir site").ok().stdout;
    let own: Vec<_> = listed.lines().filter(|image| image.starts_with("own/")).collect();
    assert_eq!(own, ["own/init", "own/main", "own/volume"]);
}

#[test]
fn a_folder_without_assets_is_refused() {
    Sandbox::new().run("images").fails_with(&["not an asset directory"]);
}
