//! Runs clients against the real server in virtual time, and checks what they can observe.
//!
//! A [`Schedule`] is a [`Setup`] and a list of [`Op`]s. Any list is valid, so a seed, proptest and a fuzzer
//! can all make one. [`check`] plays it, lets the faults stop, and panics with a shrunk trace if a promise
//! was broken.
//!
//! ```
//! use mcp_session_sim::{Schedule, check};
//!
//! let schedule: Schedule = r#"
//!     {}
//!     {"Open":{"kind":{"Streamable":"V2025_11_25"},"principal":1}}
//!     {"Call":{"peer":0,"shape":"Plain","pace":"SlowReader"}}
//!     {"Emit":{"handler":0,"count":3,"size":0}}
//!     {"Deliver":{"link":0,"bytes":450}}
//!     {"Cut":{"link":0}}
//! "#.parse()?;
//! assert_eq!(check(&schedule).resumes, 1);
//! # Ok::<(), serde_json::Error>(())
//! ```

pub mod cluster;
mod generate;
pub mod greedy;
mod host;
mod ledger;
mod message;
mod net;
mod op;
mod peer;
pub mod properties;
mod raw;
mod real;
mod store;
pub mod tasks;
mod wind_down;
mod wire;
mod world;

use std::panic::{AssertUnwindSafe, catch_unwind};

pub use ledger::Tally;
pub use op::{Cursor, Ending, Kind, Op, Pace, Restart, Schedule, Setup, Shape, StoreStep};

/// Plays a schedule, and panics at the first broken promise.
pub fn run(schedule: &Schedule) -> Tally {
    world::World::new(&schedule.setup, false).play(&schedule.ops)
}

/// Like [`run`], but a failure is shrunk first, and printed with everything that crossed the wire.
pub fn check(schedule: &Schedule) -> Tally {
    let attempt = |schedule: &Schedule| catch_unwind(AssertUnwindSafe(|| run(schedule)));
    attempt(schedule).unwrap_or_else(|_| {
        let hook = std::panic::take_hook();
        std::panic::set_hook(Box::new(|_| {}));
        let shrunk = shrink(schedule.clone(), |schedule| attempt(schedule).is_err());
        std::panic::set_hook(hook);
        println!("To replay this, save it as a file in the simulator's `regressions`:\n{shrunk}");
        world::World::new(&shrunk.setup, true).play(&shrunk.ops);
        panic!("the schedule failed once and then passed, so something is not deterministic");
    })
}

/// Drops ever shorter runs of operations, for as long as the schedule still `fails`.
fn shrink(mut schedule: Schedule, fails: impl Fn(&Schedule) -> bool) -> Schedule {
    loop {
        let before = schedule.ops.len();
        for width in [16, 4, 2, 1] {
            for start in (0..schedule.ops.len()).rev() {
                let mut shorter = schedule.clone();
                shorter
                    .ops
                    .drain(start.min(shorter.ops.len())..(start + width).min(shorter.ops.len()));
                if fails(&shorter) {
                    schedule = shorter;
                }
            }
        }
        if schedule.ops.len() == before {
            return schedule;
        }
    }
}
