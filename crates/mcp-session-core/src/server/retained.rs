//! The events in a stored session, which should leave the store when they can no longer be replayed.

use std::sync::Arc;

use super::record::{self, Record, StreamRecord};
use super::stream::QUEUE_NUMBER;
use super::{Endpoint, Gate, RestoreError, SessionId};
use crate::{Seed, Time};

/// Whether a snapshot, or a part of a journal, holds an event. A message in the queue is not one yet.
pub(crate) fn has_events(stored: &[u8]) -> bool {
    let mut found = false;
    let _ = record::decode(stored, |record| match record {
        Record::Stream(stream, StreamRecord::Appended { count, .. })
            if stream != QUEUE_NUMBER && count > 0 =>
        {
            found = true;
            // An error is the way to stop reading.
            Err(RestoreError::Live)
        }
        _ => Ok(()),
    });
    found
}

/// A snapshot of a stored session as it would be after `limits.replay_time` in memory, with no client.
/// `None` if it cannot be read, or would have expired by then.
pub(crate) fn without_events(gate: &Arc<Gate>, now: Time, stored: &[u8]) -> Option<Vec<u8>> {
    // A snapshot does not hold the session's ID. The seed gives only an epoch in which nothing is sent.
    let id = SessionId::new([0; 16]);
    let mut endpoint = Endpoint::new(gate.clone(), Seed::default());
    endpoint.restore(now, id, stored).ok()?;
    endpoint.handle_timeout(now + gate.config().limits.replay_time);
    endpoint.snapshot(id)
}
