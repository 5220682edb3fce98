//! A seeded mix of every event, for `hack/soak`.

use proptest::prelude::*;
use proptest::strategy::ValueTree;
use proptest::test_runner::{Config, RngSeed, TestRunner};

use crate::support::events::{API_SERVER, BadEdit, CONTROLLER_MANAGER, SCHEDULER, UNKNOWN_FLAG};
use crate::support::{Host, Lab, Load};

#[derive(Clone, Copy, Debug)]
enum Event {
    GoodEdit,
    BadFlag,
    MissingImage,
    Deletion,
    Kill,
    KillKubelet,
    KillAgent,
    PowerCut,
    PowerCutInRollout,
    PowerCutWithBadEdit,
}

const EVENTS: [Event; 10] = {
    use Event::*;
    [
        GoodEdit,
        BadFlag,
        MissingImage,
        Deletion,
        Kill,
        KillKubelet,
        KillAgent,
        PowerCut,
        PowerCutInRollout,
        PowerCutWithBadEdit,
    ]
};

#[test]
#[ignore = "it takes ten minutes: run hack/soak"]
fn soak() {
    let setting = |name| std::env::var(name).unwrap().parse::<usize>().unwrap();
    let mut runner = TestRunner::new(Config {
        rng_seed: RngSeed::Fixed(setting("SOAK_SEED") as u64),
        ..Config::default()
    });
    let step = (
        prop::sample::select(&EVENTS[..]),
        prop::sample::select(&[API_SERVER, CONTROLLER_MANAGER, SCHEDULER][..]),
        0..8000u64,
    );
    let plan = prop::collection::vec(step, setting("SOAK_EVENTS"))
        .new_tree(&mut runner)
        .unwrap()
        .current();

    let lab = Lab::new();
    let host = lab.host(2);
    host.start_cluster("");
    host.serve("web", &host);
    host.until_kept(API_SERVER, "revision");
    let writer = Load::outside(&host, &[&host.url()]);
    for (number, (event, component, millis)) in (1..).zip(plan) {
        println!("== event {number}: {event:?}, {component}, {millis} ms");
        let loses_requests = matches!(
            (event, component),
            (Event::PowerCut | Event::PowerCutInRollout | Event::PowerCutWithBadEdit, _)
                | (Event::Kill, API_SERVER)
        );
        let load =
            (!loses_requests).then(|| Load::on(&host, &[&host.url(), "https://10.3.0.1:443"]));
        cause(&host, event, component, number, millis);
        host.settle();
        host.runs_a_new_deployment();
        host.resolves_names();
        load.into_iter().for_each(|load| load.stop().assert_none_failed());
    }
    let tally = writer.stop();
    tally.assert_no_write_lost(&host);
    println!(
        "{} writes were acknowledged, and none was lost",
        tally.0.iter().filter(|it| it.is_ok() && it.wrote.is_some()).count()
    );
}

fn cause(host: &Host, event: Event, component: &str, number: u32, millis: u64) {
    let harmless = format!("--log-flush-frequency={number}s");
    let break_with = |edit| {
        // `status` names the revision that was kept, so the current one must be.
        let current = host.kubectl(&format!("-n kube-system get pods -l k8s-app={component} -o jsonpath='{{.items[0].metadata.labels.controller-revision-hash}}'"));
        host.until_kept(component, &current);
        host.edit_badly(component, edit);
    };
    match event {
        Event::GoodEdit => host.edit_well(component, &harmless),
        Event::BadFlag | Event::MissingImage => {
            break_with(if matches!(event, Event::BadFlag) {
                &UNKNOWN_FLAG
            } else {
                &BadEdit::MissingImage
            });
            host.runs_a_new_deployment();
            host.undo(component);
        }
        Event::Deletion => {
            host.delete(component);
            host.undo(component);
        }
        Event::Kill => host.kill(component),
        Event::KillKubelet => host.kill("/usr/local/bin/kubelet"),
        Event::KillAgent => {
            break_with(&UNKNOWN_FLAG);
            let agent = host.sh("systemctl show bootkube-agent --value -p MainPID");
            host.sh(&format!("kill -KILL {agent}"));
            host.until(&format!(
                "systemctl show bootkube-agent --value -p MainPID | grep -vx -e 0 -e {agent}"
            ));
            host.undo(component);
        }
        Event::PowerCut => host.cut_power(),
        Event::PowerCutInRollout => {
            host.add_flag(component, &harmless);
            std::thread::sleep(std::time::Duration::from_millis(millis));
            host.cut_power();
        }
        Event::PowerCutWithBadEdit => {
            break_with(&UNKNOWN_FLAG);
            host.cut_power();
            host.undo(component);
        }
    }
}
