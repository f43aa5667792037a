//! Whole runs of the simulator of tasks.

use mcp_session_sim::tasks::{Tally, run};

/// `SIM_SEEDS=0..1000000` runs others.
#[test]
fn tasks_keep_every_promise_through_cuts_and_crashes() {
    let seeds = std::env::var("SIM_SEEDS").unwrap_or("0..100".into());
    let (start, end) = seeds.split_once("..").expect("SIM_SEEDS is START..END");
    let mut tally = Tally::new();
    for seed in start.parse().unwrap()..end.parse().unwrap() {
        println!("seed {seed}");
        run(seed, &mut tally);
    }
    println!("{tally:#?}");
    for name in [
        "results of tasks",
        "tasks that died",
        "answered questions",
        "requests passed on",
        "fenced writes",
        "restored clients",
    ] {
        assert!(
            tally.contains_key(name),
            "the schedules no longer reach {name}"
        );
    }
}
