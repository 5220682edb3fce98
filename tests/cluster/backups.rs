//! Backups that nobody has to remember.

use std::collections::BTreeSet;

use serde_json::json;

use crate::endpoint::{VIRTUAL, on_virtual_address};
use crate::support::{Bucket, Host, Lab, Load, Project, assert_has, eventually};
use crate::three_hosts::{join_at_once, three_hosts};

const FOLDER: &str = "/var/backups/bootkube";
const SECRETS: &str = "set -o pipefail; kubectl get secrets -o jsonpath='{..data}' | sha256sum";
const OTHERS: &str = "bootkube-000000000000-20200101T000000Z.tar.gz.age";

fn encrypt_backups(project: &mut Project) {
    let recipient = project.desk.sh("age-keygen -o age.key 2>/dev/null; age-keygen -y age.key");
    project.config["backup-recipient"] = recipient.into();
}

/// Waits for one that has begun since now, and returns who took it.
#[track_caller]
fn next_backup(host: &Host) -> String {
    let last = || host.status()["backups"]["last"].clone();
    for _ in 0..2 {
        let before = last();
        eventually("a backup is taken", || ![&before, &json!(null)].contains(&&last()));
    }
    last()["node"].as_str().unwrap().into()
}

fn revision(host: &Host) -> u64 {
    let written = "create configmap r-$RANDOM -o jsonpath='{.metadata.resourceVersion}'";
    host.kubectl(written).parse().unwrap()
}

#[test]
fn one_host_keeps_its_newest_backups_and_takes_one_before_a_rotation() {
    let lab = Lab::new();
    let host = lab.host(2);
    let mut project = Project::new(&lab, 3, &host.url());
    project.config["backup-every"] = "10s".into();
    project.config["backup-keep"] = 1.into();
    host.sh(&format!("mkdir -p {FOLDER}; touch {FOLDER}/{OTHERS}"));
    project.boot(&host, "--no-taint", &[]);
    next_backup(&host);
    host.until(&format!("test $(ls -A {FOLDER} | wc -l) = 2; rm {FOLDER}/{OTHERS}"));
    assert_has(&host.sh("bootkube status"), &["The last backup is", FOLDER]);

    host.until(&format!("rm -r {FOLDER}; touch {FOLDER}; test -f {FOLDER}"));
    host.until("! bootkube status >/said && grep 'Backups are failing' /said");
    let rotate = "bootkube rotate encryption --yes --secrets-dir secrets";
    project.run(rotate).fails_with(&["nothing was changed", FOLDER, "--no-backup"]);

    project.config["backup-to"] = "/mnt/my backups".into();
    encrypt_backups(&mut project);
    project.apply("").ok();
    host.put(&project.desk.path("age.key"), "/age.key");
    let verify = "bootkube status; bootkube backup --verify '/mnt/my backups'";
    host.run(verify).fails_with(&["is encrypted", "--identity"]);
    assert_has(&host.sh(&format!("{verify} --identity /age.key")), &["is whole"]);
}

/// The hosts on which `status` counts a backup.
fn holders(host: &Host) -> Vec<String> {
    let status = host.status();
    let backups = status["backups"]["on_hosts"].as_array().into_iter().flatten();
    backups.map(|backup| backup["node"].as_str().unwrap().into()).collect()
}

#[test]
#[ignore = "it is too slow for CI: run hack/soak"]
fn each_of_three_hosts_has_a_backup_and_status_counts_only_those_that_exist() {
    let lab = Lab::new();
    let hosts @ [first, _, _] = [2, 3, 4].map(|number| lab.host(number));
    let _balancer = three_hosts(&lab, hosts, "");
    eventually("each host has one", || holders(&first) == ["node2", "node3", "node4"]);
    for host in hosts {
        host.sh(&format!("test $(ls {FOLDER} | wc -l) = 1; bootkube backup --verify {FOLDER}"));
    }
    println!("{}", first.sh("bootkube status"));

    let newest = first.status()["backups"]["last"]["node"].clone();
    let (lost, left): (Vec<Host>, _) = hosts.iter().partition(|host| newest == host.name());
    let [emptied, broken] = left[..] else { panic!("{newest} is none of the hosts") };
    lost[0].lab("halt", &[]).ok();
    emptied.sh(&format!("rm {FOLDER}/*"));
    broken.sh(&format!("rm -r {FOLDER}; touch {FOLDER}"));
    eventually("only a new backup counts", || {
        let last = &emptied.status()["backups"]["last"];
        let exists = format!("test -f {}", last["location"]);
        holders(&emptied) == [emptied.name()] && emptied.run(&exists).succeeded()
    });
    let failing = format!("Backups are failing.* On {}", broken.name());
    emptied.until(&format!("! bootkube status >/said && grep '{failing}' /said"));
}

#[test]
#[ignore = "it takes ten minutes: run hack/soak"]
fn three_hosts_back_up_to_a_bucket_through_their_loss_and_its_outage_and_are_recovered_from_it() {
    let lab = Lab::new();
    let hosts @ [first, second, third] = [2, 3, 4].map(|number| lab.host(number));
    let worker = lab.host(5);
    let mut project = on_virtual_address(Project::new(&lab, 3, VIRTUAL));
    let mut bucket = Bucket::new(&lab, &project.desk);
    bucket.add(OTHERS);
    encrypt_backups(&mut project);
    project.config["backup-to"] = Bucket::URL.into();
    project.config["backup-credentials-path"] = "bucket.env".into();
    project.config["backup-every"] = "10s".into();
    project.config["backup-keep"] = 3.into();
    project.boot(&first, "", &[worker]);
    join_at_once(&first, &[second, third], VIRTUAL);
    worker.sh(&format!("! grep -rF '{}' /etc/kubernetes /var/lib/bootkube", Bucket::SECRET));
    first.sh(r#"seq 500 | sed 's/.*/---\n{apiVersion: v1, kind: Secret, metadata: {name: s&}, stringData: {n1: "&"}}/' | kubectl create -f - >/dev/null"#);
    let secrets = first.sh(SECRETS);

    let load = Load::outside(&worker, &[VIRTUAL]);
    let assert_three_are_kept = |bucket: &Bucket| {
        eventually("three are kept", || bucket.files().len() == 1 + 3);
        let files = bucket.files();
        assert_eq!(files[0], OTHERS);
        // Up to the tens of seconds.
        let dates: BTreeSet<_> = files.iter().map(|it| &it[22..36]).collect();
        assert_eq!(dates.len(), files.len(), "two hosts took the same backup: {files:?}");
    };
    let taker = next_backup(&first);
    assert_three_are_kept(&bucket);
    let (lost, left): (Vec<Host>, _) = hosts.iter().partition(|it| it.name() == taker);
    lost[0].lab("halt", &[]).ok();
    left[0].until_written_to();
    assert_ne!(next_backup(&left[0]), taker);
    assert_three_are_kept(&bucket);
    lost[0].lab("boot", &[]).ok();
    first.settle();

    bucket.stop();
    first.until("! bootkube status >/said && grep 'Backups are failing' /said");
    assert!(!first.read("/said").contains(Bucket::SECRET));
    bucket.start();
    let written = load.stop();
    next_backup(&first);
    assert_three_are_kept(&bucket);
    first.sh("bootkube status");

    for host in hosts {
        host.lab("destroy", &[]).ok();
    }
    let newest = bucket.files().pop().unwrap();
    let opened = format!("{} | age -d -i age.key | tar -tz", Bucket::cat(&newest));
    assert_has(&project.run(&opened).ok(), &["etcd.db", "tls/ca.key"]);
    let access = "--identity age.key --credentials bucket.env";
    project
        .run(&format!("bootkube backup --verify {} {access}", Bucket::URL))
        .fails_with(&["several clusters"]);
    let url = format!("{}/{newest}", Bucket::URL);
    assert_has(
        &project.run(&format!("bootkube backup --verify {url} {access}")).ok(),
        &["is whole"],
    );

    let recover = || {
        let host = lab.host(2);
        for file in ["age.key", "bucket.env"] {
            host.put(&project.desk.path(file), &format!("/{file}"));
        }
        println!("{}", host.sh(&format!("bootkube recover --from {url} {access} 2>&1")));
        // Its own backups would soon replace that one.
        host.sh("systemctl stop bootkube-agent");
        assert_eq!(host.sh(SECRETS), secrets);
        written.assert_no_write_lost(&host);
        host
    };
    let host = recover();
    host.sh(r#"seq 2000 | sed 's/.*/---\n{apiVersion: v1, kind: ConfigMap, metadata: {name: c&}}/' | kubectl create -f - >/dev/null"#);
    let reached = revision(&host);
    host.lab("destroy", &[]).ok();
    assert!(revision(&recover()) > reached);
}
