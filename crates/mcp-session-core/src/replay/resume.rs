//! The resume decision: what a GET's `Last-Event-ID` gets.

use super::{EventId, Log, SessionName, StreamPurpose};

/// What [`resume`] needs to know of the session that a GET has named.
#[derive(Clone, Copy, Debug)]
pub struct Session {
    /// What its event IDs begin with.
    pub session_name: SessionName,
    /// Its present epoch; 0 on a host that never restores a session.
    pub epoch: u32,
    /// Whether one stream carries all its messages, as in HTTP+SSE, so that calls have none of their own.
    pub has_one_stream: bool,
}

/// What a GET gets.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Resume {
    /// The cursor is on a stream that is kept. Send what followed it, and then live messages. If an older
    /// connection still reads the stream, end that one: it may only look alive.
    Replay {
        /// The stream's number.
        stream: u64,
        /// The position to [`seek`](Log::seek) to.
        after: u64,
    },
    /// The cursor is at the very end of a stream that has ended. Answer 204, because some clients reconnect for
    /// ever after an empty stream.
    Finished,
    /// The stream has ended, and all that followed the cursor has been trimmed. Answer 410, and report the gap.
    Trimmed {
        /// How many messages followed the cursor.
        missed: u64,
    },
    /// The cursor is on one of this session's call streams that is no longer kept. Answer 410, and report a gap
    /// of unknown size.
    CallForgotten,
    /// The cursor is on a call stream of another session. Answer 410.
    ForeignCall,
    /// The cursor is on one of this session's listen streams that is no longer kept. Report a gap of unknown
    /// size, and then go on as with no cursor.
    ListenForgotten,
    /// The cursor matches nothing. Go on as with no cursor, though the client may have missed something.
    UnknownCursor,
    /// There is no cursor. Send everything that has not been sent yet, with no repeats.
    NoCursor,
}

/// Decides what a GET with this `Last-Event-ID` gets. `find` gives the session's stream with a number.
///
/// A cursor beyond what its stream has committed was never sent, so it counts as one whose stream is not kept.
pub fn resume<'a>(
    last_event_id: Option<&str>,
    session: Session,
    find: impl FnOnce(u64) -> Option<(StreamPurpose, &'a Log)>,
) -> Resume {
    let Some(text) = last_event_id else {
        return Resume::NoCursor;
    };
    let Some(cursor) = EventId::parse(text) else {
        return Resume::UnknownCursor;
    };
    let is_own = cursor.stream.session_name == session.session_name;

    if is_own
        && let Some((purpose, log)) = find(cursor.stream.number)
        && purpose == cursor.stream.purpose
        && let Some(position) = position_in(log, cursor, session.epoch)
    {
        return resume_kept(log, cursor.stream.number, position);
    }

    let is_call = cursor.stream.purpose == StreamPurpose::Call && !session.has_one_stream;
    match (is_call, is_own) {
        (true, true) => Resume::CallForgotten,
        (true, false) => Resume::ForeignCall,
        (false, true) => Resume::ListenForgotten,
        (false, false) => Resume::UnknownCursor,
    }
}

/// The position in `log` that `cursor` means, if the log can have sent it.
fn position_in(log: &Log, cursor: EventId, present_epoch: u32) -> Option<u64> {
    if cursor.stream.epoch == present_epoch {
        return (cursor.position <= log.committed()).then_some(cursor.position);
    }
    // What an earlier epoch sent beyond its stored end is lost, and those positions mean new events now.
    let end = log.end_of_epoch(cursor.stream.epoch)?;
    Some(cursor.position.min(end))
}

fn resume_kept(log: &Log, stream: u64, position: u64) -> Resume {
    if !log.is_closed() || log.holds_any_after(position) {
        return Resume::Replay {
            stream,
            after: position,
        };
    }
    // A stream with nothing left to give would move no cursor, and its client would ask for ever.
    match log.appended() - position {
        0 => Resume::Finished,
        missed => Resume::Trimmed { missed },
    }
}
