//! Whole runs of the simulator.

use std::ops::Range;

use mcp_session_core::server::SharedLimit;
use mcp_session_sim::{Op, Schedule, Setup, Tally, check, greedy, run};
use proptest::prelude::*;
use proptest::test_runner::{Config, RngSeed};

/// `SIM_SEEDS=0..1000000` runs others.
fn seeds() -> Range<u64> {
    let Ok(seeds) = std::env::var("SIM_SEEDS") else {
        return 0..2000;
    };
    let (start, end) = seeds.split_once("..").expect("SIM_SEEDS is START..END");
    start.parse().unwrap()..end.parse().unwrap()
}

#[test]
fn random_schedules_keep_every_promise() {
    let total = seeds()
        .map(|seed| check(&Schedule::from_seed(seed)))
        .fold(Tally::default(), |a, b| a + b);
    println!("{} schedules: {total:?}", seeds().count());
    let Tally {
        calls,
        messages,
        resumes,
        gaps,
        blocked_sends,
        restores,
        ..
    } = total;
    let least = [calls, messages, resumes, gaps, blocked_sends, restores]
        .into_iter()
        .min()
        .unwrap();
    assert!(
        least >= seeds().count() as u64 / 20,
        "the schedules have stopped reaching something"
    );
}

#[test]
fn a_client_under_its_fair_share_is_unharmed_by_a_greedy_one() {
    // Each run is as long as twenty other schedules.
    let seeds = seeds().step_by(20);
    let runs = seeds.map(|seed| {
        println!("seed {seed}");
        greedy::run(seed)
    });
    let runs: Vec<_> = runs.collect();
    for limit in &SharedLimit::ALL[..5] {
        let reaching = runs
            .iter()
            .filter(|reached| reached.get(*limit) > 0)
            .count();
        assert!(
            reaching >= runs.len() / 10,
            "only {reaching} runs reach {limit:?}"
        );
    }
}

#[test]
fn every_past_finding_stays_fixed() {
    let files = std::fs::read_dir(concat!(env!("CARGO_MANIFEST_DIR"), "/regressions")).unwrap();
    for path in files.map(|file| file.unwrap().path()) {
        println!("{}", path.display());
        check(&std::fs::read_to_string(path).unwrap().parse().unwrap());
    }
}

fn schedules() -> impl Strategy<Value = Schedule> {
    let ops = prop::collection::vec(any::<[u8; 4]>().prop_map(Op::from_bytes), 0..150);
    (any::<[u8; 12]>().prop_map(Setup::from_bytes), ops)
        .prop_map(|(setup, ops)| Schedule { setup, ops })
}

proptest! {
    #![proptest_config(Config { cases: 100, rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Config::default() })]

    #[test]
    fn the_same_inputs_give_the_same_bytes_however_they_are_split(mut schedule in schedules(), split in 1..200_usize) {
        schedule.setup.split = None;
        let whole = run(&schedule);
        schedule.setup.split = Some(split);
        prop_assert_eq!(run(&schedule), whole);
    }

    #[test]
    fn a_printed_schedule_reads_back(schedule in schedules()) {
        prop_assert_eq!(schedule.to_string().parse::<Schedule>().unwrap(), schedule);
    }
}
