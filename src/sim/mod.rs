//! The simulator: the real planners, runner and agent logic, against a cluster and hosts that are
//! plain values, on a paused clock. A seed picks the commands and the faults.
//!
//! `SIM_SEED=N cargo test sim::` replays one seed and prints its story. `SIM_SEEDS=N` runs that many.

mod commands;
mod host;
mod operator;
mod rules;
mod story;
mod world;

use std::sync::atomic::{AtomicU64, Ordering};

use crate::util::say;

const SEEDS: u64 = 1000;
/// As large as the stack of the program's main thread.
const STACK: usize = 8 << 20;

fn number(variable: &str) -> Option<u64> {
    Some(std::env::var(variable).ok()?.parse().expect("a number"))
}

/// On failure, returns the rule that the seed breaks, and all the output up to then.
fn run(seed: u64) -> Result<(), (String, String)> {
    let runtime =
        tokio::runtime::Builder::new_current_thread().enable_time().start_paused(true).build();
    let story = || tokio::task::LocalSet::new().block_on(&runtime.unwrap(), story::tell(seed));
    let (outcome, said) = say::overhear(story);
    outcome.map_err(|broken| (broken, said))
}

#[test]
fn no_seed_breaks_a_rule() {
    let replayed = number("SIM_SEED");
    let next = AtomicU64::new(replayed.or(number("SIM_FIRST")).unwrap_or(0));
    let end = replayed.map_or(number("SIM_SEEDS").unwrap_or(SEEDS), |seed| seed + 1);
    let work = || {
        let taken = std::iter::repeat_with(|| next.fetch_add(1, Ordering::Relaxed));
        let broken = |seed| {
            let (rule, story) = run(seed).err()?;
            let story = if replayed.is_some() { story } else { String::new() };
            Some(format!("{story}SIM_SEED={seed}: {rule}"))
        };
        taken.take_while(|&seed| seed < end).filter_map(broken).take(5).collect::<Vec<_>>()
    };
    let broken: Vec<_> = std::thread::scope(|scope| {
        let threads = std::thread::available_parallelism().unwrap().get();
        let spawn = |_| std::thread::Builder::new().stack_size(STACK).spawn_scoped(scope, work);
        let workers: Vec<_> = (0..threads).map(spawn).map(Result::unwrap).collect();
        workers.into_iter().flat_map(|worker| worker.join().unwrap()).collect()
    });
    assert!(broken.is_empty(), "{}", broken.join("\n"));
}
