//! Whole runs of three nodes.

use std::ops::Range;
use std::panic::{AssertUnwindSafe, catch_unwind};

use mcp_session_sim::cluster::{Tally, run};

/// `SIM_SEEDS=0..100000` runs others.
fn seeds() -> Range<u64> {
    let Ok(seeds) = std::env::var("SIM_SEEDS") else {
        return 0..500;
    };
    let (start, end) = seeds.split_once("..").expect("SIM_SEEDS is START..END");
    start.parse().unwrap()..end.parse().unwrap()
}

#[test]
fn three_nodes_keep_every_promise() {
    let mut tally = Tally::new();
    for seed in seeds() {
        let outcome = catch_unwind(AssertUnwindSafe(|| run(seed, &mut tally)));
        assert!(
            outcome.is_ok(),
            "replay it with SIM_SEEDS={seed}..{}",
            seed + 1
        );
    }
    println!("{} schedules: {tally:#?}", seeds().count());
    let often = seeds().count() as u64 / 20;
    assert!(
        often == 0 || tally.values().filter(|&&count| count >= often).count() == 9,
        "the schedules have stopped reaching something"
    );
}
