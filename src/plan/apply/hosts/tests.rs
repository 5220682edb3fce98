use super::*;
use crate::cluster::record::HostSpec;

const CLUSTER: &str = "ours";

/// Names that start with `cp` are of the control plane.
fn entry(ssh: &str) -> ListedHost {
    let pool = ssh.contains("cp").then(|| "control-plane".into());
    ListedHost { ssh: ssh.into(), pool, ..ListedHost::default() }
}

fn member(name: &str, is_up: bool) -> FleetHost {
    FleetHost {
        name: name.into(),
        on_control_plane: name.starts_with("cp"),
        addresses: vec![name.into()],
        agent_reports: is_up,
        kubelet_reports: is_up,
        orders: HostSpec { ssh: Some(name.into()), ..HostSpec::default() },
        ..FleetHost::default()
    }
}

fn blank(name: &str) -> Result<Survey> {
    Ok(Survey { identity: name.into(), hostname: name.into(), ..Survey::default() })
}

fn installed(name: &str, cluster: &str) -> Result<Survey> {
    let (cluster, on_control_plane) = (cluster.into(), name.starts_with("cp"));
    let installed = Installed {
        cluster,
        name: name.into(),
        on_control_plane,
        is_founder: false,
        has_begun: true,
        is_finished: true,
    };
    Ok(Survey { installed: Some(installed), ..blank(name)? })
}

fn off() -> Result<Survey> {
    Err(Silent.into())
}

fn compare<const N: usize>(
    listed: &str,
    fleet: &[FleetHost],
    found: [(&str, Result<Survey>); N],
) -> Result<HostChanges> {
    let listed: Vec<_> = listed.split_whitespace().map(entry).collect();
    let surveys: Surveys = found.into_iter().map(|(ssh, survey)| (ssh.into(), survey)).collect();
    assert_eq!(to_survey(&listed, fleet, true), surveys.keys().collect::<Vec<_>>());
    let changes = HostChanges::of(
        &listed,
        &KnownMembers { fleet, is_cluster: &|id| id == CLUSTER },
        surveys,
    )?;
    changes.check(true, fleet, &Endpoint::parse("", "https://cp9:6443")?).map(|()| changes)
}

fn names<'a>(leavers: impl Iterator<Item = &'a Leaver>) -> String {
    join(leavers.map(|it| format!("{}{}", it.name, if it.is_dead { " dead" } else { "" })), ", ")
}

#[track_caller]
fn assert_refused(outcome: Result<HostChanges>, words: &[&str]) {
    let said = describe(&outcome.unwrap_err());
    assert!(words.iter().all(|word| said.contains(word)), "{said}");
}

#[test]
fn members_that_are_up_need_no_login_and_with_no_list_none_leaves() {
    let fleet = [member("cp1", true), member("w1", true)];
    for listed in ["cp1 w1", ""] {
        assert!(compare(listed, &fleet, []).unwrap().differences(&fleet).is_empty());
    }
}

#[test]
fn all_that_is_wrong_is_reported_together() {
    let late = Survey { clock_lead: -600, ..blank("w5").unwrap() };
    let twin = Survey { identity: "twin".into(), ..blank("w1").unwrap() };
    let found = [
        ("alias", blank("w1")),
        ("twin", Ok(twin)),
        ("w1", blank("w1")),
        ("w3", off()),
        ("w4", installed("w4", "theirs")),
        ("w5", Ok(late)),
    ];
    assert_refused(
        compare("w1 alias twin w3 w4 w5", &[], found),
        &[
            "w1 and alias are one machine",
            "both named w1",
            "cannot log in",
            "w4 belongs to another cluster",
            "600 s behind",
        ],
    );
}

#[test]
fn a_host_that_cannot_be_reached_is_never_taken_for_removed() {
    let fleet = [member("cp1", true), member("w1", false)];
    let found = [
        ("cp1", installed("cp1", CLUSTER)),
        ("w1", off()),
        ("wrong@cp1", Err(anyhow::anyhow!("denied"))),
    ];
    assert_refused(compare("wrong@cp1 w1", &fleet, found), &["denied"]);
    assert_eq!(names(compare("cp1 w1", &fleet, [("w1", off())]).unwrap().leaving(true)), "");
    let renamed = compare("cp1 root@w1", &fleet, [("root@w1", off()), ("w1", off())]).unwrap();
    assert!(renamed.differences(&fleet).is_empty() && renamed.warnings.len() == 1);
}

#[test]
fn a_host_is_recognised_under_a_new_target_and_one_that_was_never_listed_stays() {
    let by_hand = FleetHost { orders: HostSpec::default(), ..member("w1", true) };
    let found = [("cp1", installed("cp1", CLUSTER)), ("root@cp1", installed("cp1", CLUSTER))];
    let changes = compare("root@cp1", &[member("cp1", true), by_hand], found).unwrap();
    assert_eq!((names(changes.leaving(true)), changes.newcomers.len()), ("".into(), 0));
    assert_eq!(changes.enrolments[0].ssh.as_deref(), Some("root@cp1"));
}

#[test]
fn a_reinstalled_host_replaces_its_old_member_but_never_one_that_is_alive() {
    let fleet = [member("cp1", true), member("cp2", true), member("cp3", false)];
    let changes = compare("cp1 cp2 cp3", &fleet, [("cp3", blank("fresh"))]).unwrap();
    assert_eq!(
        (names(changes.leaving(false)), &*changes.newcomers[0].name),
        ("cp3 dead".into(), "fresh")
    );
    assert_refused(compare("cp1 other", &fleet[..1], [("other", blank("cp1"))]), &["cp1 is alive"]);
}

#[test]
fn only_the_very_host_is_reset_and_only_with_prune() {
    let leave = |is_up, survey| {
        compare("cp1", &[member("cp1", true), member("w1", is_up)], [("w1", survey)])
    };
    let changes = leave(true, installed("w1", CLUSTER)).unwrap();
    assert_eq!([true, false].map(|prune| names(changes.leaving(prune))), ["w1", ""]);
    for stranger in [|| installed("w1", "theirs"), || installed("w2", CLUSTER), off] {
        assert_refused(leave(true, stranger()), &["w1 is alive, and cannot be reset"]);
        assert_eq!(names(leave(false, stranger()).unwrap().leaving(true)), "w1 dead");
    }
}

#[test]
fn neither_the_quorum_nor_the_endpoint_is_given_up() {
    let fleet = [member("cp1", true), member("cp2", true), member("cp3", false)];
    assert_refused(
        compare("cp1 cp3", &fleet, [("cp2", installed("cp2", CLUSTER)), ("cp3", off())]),
        &["lose its quorum"],
    );
    assert_refused(
        compare("cp1 cp2 cp3 cp4", &fleet, [("cp3", off()), ("cp4", blank("cp4"))]),
        &["while cp3 is off"],
    );
    compare("cp1 cp2 cp4", &fleet, [("cp3", off()), ("cp4", blank("cp4"))]).unwrap();
    compare("cp1 cp2 cp3 w1", &fleet, [("cp3", off()), ("w1", blank("w1"))]).unwrap();
    let fleet = [member("cp1", true), member("cp9", true)];
    assert_refused(
        compare("cp1", &fleet, [("cp9", installed("cp9", CLUSTER))]),
        &["cp9 is the endpoint"],
    );
}
