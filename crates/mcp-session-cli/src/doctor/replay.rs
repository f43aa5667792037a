//! Compares a resumed stream with what was seen before the cut.

use std::collections::HashSet;
use std::fmt;

use super::events::Event;

/// How many of the events before a cut are asked for again. Every server's memory has some limit, and
/// rmcp's is 16 events.
const MAX_REWIND: usize = 10;

/// What is wrong with a resumed stream.
#[derive(Debug, PartialEq, Eq)]
pub(super) enum Flaw {
    Loses,
    Repeats,
    Reorders,
}

impl fmt::Display for Flaw {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Loses => "loses events. They carry IDs, but the server does not replay all that followed `Last-Event-ID`, or a proxy strips that header",
            Self::Repeats => "repeats events. The server probably replays from the start, or includes the event that `Last-Event-ID` names",
            Self::Reorders => "reorders events. The server probably sorts their IDs as text, or sends new events before the replay is done",
        })
    }
}

/// The numbers of a progress notification.
#[derive(Clone, Copy)]
pub(super) struct Progress {
    done: f64,
    total: Option<f64>,
}

impl Progress {
    pub(super) fn is_halfway(self) -> bool {
        self.total.is_some_and(|total| self.done >= total / 2.0)
    }
}

pub(super) fn progress(event: &Event) -> Option<Progress> {
    let message = event.message();
    if message["method"] != "notifications/progress" {
        return None;
    }
    Some(Progress {
        done: message["params"]["progress"].as_f64()?,
        total: message["params"]["total"].as_f64(),
    })
}

/// The position and the ID of the event to resume from. It is an early message, so that a
/// replay that starts too early shows as well as one that starts too late.
pub(super) fn choose_cursor(seen: &[Event], is_finished: bool) -> Option<(usize, String)> {
    let earliest = seen.len().saturating_sub(MAX_REWIND + 1);
    let candidates = &seen[earliest..seen.len() - usize::from(is_finished)];
    let is_message = |event: &Event| event.id.is_some() && !event.is_priming();
    let at = match candidates.iter().position(is_message) {
        Some(at) => at,
        None => candidates.iter().position(|event| event.id.is_some())?,
    };
    Some((earliest + at, candidates[at].id.clone()?))
}

/// Judges the messages that came after a resume from `seen[cursor]`.
pub(super) fn compare(seen: &[Event], cursor: usize, replayed: &[Event]) -> Option<Flaw> {
    let (before, after) = seen.split_at(cursor + 1);
    let expected: Vec<&Event> = after.iter().filter(|event| !event.is_priming()).collect();
    // This is all that a client would have received, had it been cut at the cursor.
    let received: Vec<&Event> = before.iter().chain(replayed).collect();

    let mut distinct = HashSet::new();
    let mut messages = received.iter().filter(|event| !event.is_priming());
    if !messages.all(|event| distinct.insert((&event.id, &event.data))) {
        return Some(Flaw::Repeats);
    }
    let arrived: HashSet<&str> = replayed.iter().map(|event| event.data.as_str()).collect();
    if !expected.iter().all(|event| arrived.contains(&*event.data)) {
        return Some(Flaw::Loses);
    }
    let steps: Vec<f64> = received
        .iter()
        .filter_map(|it| Some(progress(it)?.done))
        .collect();
    let steps_seen: Vec<f64> = seen
        .iter()
        .filter_map(|it| Some(progress(it)?.done))
        .collect();
    if let Some(flaw) = compare_progress(&steps_seen, &steps) {
        return Some(flaw);
    }
    if replayed.len() < expected.len() {
        return Some(Flaw::Loses);
    }
    let is_in_order = expected.iter().zip(replayed).all(|(a, b)| a.data == b.data);
    if is_in_order {
        None
    } else {
        Some(Flaw::Reorders)
    }
}

/// Progress must grow, which also covers the events that were first sent after the cut.
fn compare_progress(before_cut: &[f64], all: &[f64]) -> Option<Flaw> {
    // A tool that breaks the rule by itself says nothing about the replay.
    if !before_cut.is_sorted_by(|a, b| a < b) {
        return None;
    }
    if !all.is_sorted_by(|a, b| a < b) {
        let mut distinct = HashSet::new();
        let has_repeat = !all.iter().all(|step| distinct.insert(step.to_bits()));
        return Some(if has_repeat {
            Flaw::Repeats
        } else {
            Flaw::Reorders
        });
    }
    // A tool that counts one by one, on both sides of a single jump, did not jump by itself.
    let jumps = |steps: &[f64]| steps.windows(2).filter(|it| it[1] - it[0] != 1.0).count();
    let counts_by_one = before_cut.len() >= 3 && jumps(before_cut) == 0;
    let ends_by_one = jumps(&all[all.len().saturating_sub(2)..]) == 0;
    if counts_by_one && ends_by_one && jumps(all) == 1 {
        return Some(Flaw::Loses);
    }
    None
}

#[cfg(test)]
mod tests {
    use serde_json::json;
    use tokio::time::Instant;

    use super::*;

    fn steps(steps: &[u32]) -> Vec<Event> {
        let event = |step: &u32| Event {
            name: "message".to_owned(),
            id: Some(step.to_string()),
            data: json!({"method": "notifications/progress", "params": {"progress": step}})
                .to_string(),
            arrived: Instant::now(),
        };
        steps.iter().map(event).collect()
    }

    #[test]
    fn a_long_burst_is_rewound_only_a_little() {
        let burst = steps(&Vec::from_iter(0..100));
        assert_eq!(choose_cursor(&burst, true), Some((89, "89".to_owned())));
        assert_eq!(choose_cursor(&burst[..4], false), Some((0, "0".to_owned())));
    }

    #[test]
    fn each_flaw_is_named_before_and_after_the_cut() {
        for (replayed, flaw) in [
            (&[2, 3, 4, 5, 6][..], None),
            (&[2, 3, 4, 5, 100], None),
            (&[], Some(Flaw::Loses)),
            (&[2, 4, 5, 6], Some(Flaw::Loses)),
            (&[2, 3, 4, 7, 8], Some(Flaw::Loses)),
            (&[1, 2, 3, 4, 5], Some(Flaw::Repeats)),
            (&[2, 3, 4, 5, 5, 6], Some(Flaw::Repeats)),
            (&[3, 2, 4, 5, 6], Some(Flaw::Reorders)),
            (&[2, 3, 4, 6, 5], Some(Flaw::Reorders)),
        ] {
            let found = compare(&steps(&[1, 2, 3, 4]), 0, &steps(replayed));
            assert_eq!(found, flaw, "{replayed:?}");
        }
    }
}
