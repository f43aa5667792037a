//! One logical stream as its client sees it, over all its connections: in order, exactly once, or with a
//! gap of the size that the server reported.

use mcp_session_core::Time;
use mcp_session_core::replay::EventId;
use serde_json::Value;

use crate::ledger::{Ledger, SessionFacts};
use crate::net::LinkId;
use crate::wire::Head;

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Role {
    Call,
    Listen,
    /// The one stream that carries every message of an HTTP+SSE session.
    Shared,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Item {
    /// An event that only gives a cursor.
    Mark,
    Progress(usize, u64),
    Outcome {
        call: usize,
        from_handler: bool,
    },
    Note(usize),
    Other,
}

struct Entry {
    cursor: Option<String>,
    position: u64,
    item: Item,
}

pub(super) struct Expected {
    pub(super) index: usize,
    pub(super) id: Value,
    /// The server is known to have accepted the call.
    accepted: bool,
    finished: bool,
}

pub(super) struct Stream {
    pub(super) role: Role,
    pub(super) calls: Vec<Expected>,
    pub(super) takes_events: bool,
    pub(super) link: Option<LinkId>,
    /// The stream has nothing more to give, so the client does not resume it.
    pub(super) is_over: bool,
    pub(super) taken_up: bool,
    history: Vec<Entry>,
    /// The stream's number in the server's event IDs.
    number: Option<u64>,
    /// The furthest position seen in an event ID with that number.
    furthest: u64,
    /// The client knows that it may have lost a response.
    knows_of_loss: bool,
    /// When the latest request that the server served was sent.
    held_at: Time,
    connection: Connection,
}

#[derive(Default)]
struct Connection {
    sent_at: Time,
    /// The request presented a cursor that is not from this stream.
    is_foreign: bool,
    is_json: bool,
    /// The head said that the cursor's stream is no longer kept.
    is_forgotten: bool,
    /// The count of missed messages in the response's head. It is kept until a notice repeats it.
    announced: Option<u64>,
    reported: u64,
    skipped: u64,
}

impl Stream {
    pub(super) fn new(role: Role, ledger: &Ledger) -> Self {
        Self {
            role,
            calls: Vec::new(),
            takes_events: true,
            link: None,
            is_over: false,
            taken_up: false,
            history: Vec::new(),
            number: None,
            furthest: 0,
            knows_of_loss: false,
            held_at: ledger.now,
            connection: Connection::default(),
        }
    }

    pub(super) fn expect(&mut self, index: usize, id: Value) {
        self.calls.push(Expected {
            index,
            id,
            accepted: false,
            finished: false,
        });
    }

    pub(super) fn accept(&mut self, index: usize) {
        for call in &mut self.calls {
            if call.index == index {
                call.accepted = true;
            }
        }
    }

    pub(super) fn id_of(&self, index: usize) -> Option<&Value> {
        self.calls
            .iter()
            .find(|call| call.index == index)
            .map(|call| &call.id)
    }

    pub(super) fn cursor(&self) -> Option<&str> {
        self.history
            .iter()
            .rev()
            .find_map(|entry| entry.cursor.as_deref())
    }

    /// Whether this is a listen stream that broke before it gave a cursor, and so cannot be resumed.
    pub(super) fn is_left_behind(&self) -> bool {
        self.role == Role::Listen && self.link.is_none() && self.cursor().is_none() && !self.is_over
    }

    /// Forgets the latest `events`, and gives the cursor that is left.
    pub(super) fn rewind(&mut self, events: usize, forget_unnumbered: bool) -> Option<String> {
        let last = self
            .history
            .iter()
            .rposition(|entry| entry.cursor.is_some())?;
        if forget_unnumbered {
            self.history.truncate(last.saturating_sub(events) + 1);
        }
        self.is_over = false;
        self.cursor().map(String::from)
    }

    pub(super) fn start_afresh(&mut self) {
        self.history.clear();
        self.knows_of_loss = true;
        self.is_over = false;
    }

    pub(super) fn connect(&mut self, link: LinkId, cursor: Option<&str>, ledger: &Ledger) {
        let is_foreign = cursor.is_some() && cursor != self.cursor();
        self.link = Some(link);
        self.connection = Connection {
            sent_at: ledger.now,
            is_foreign,
            ..Connection::default()
        };
    }

    pub(super) fn begin(&mut self, head: &Head, ledger: &mut Ledger) {
        let &Head {
            missed,
            is_stream,
            is_forgotten,
            ..
        } = head;
        assert!(
            self.takes_events || !is_stream,
            "a client that takes only JSON got events"
        );
        if self.role == Role::Call {
            for call in &mut self.calls {
                call.accepted = true;
            }
            self.held_at = self.connection.sent_at;
        }
        self.connection.is_json = !is_stream;
        self.connection.is_forgotten = is_forgotten;
        if missed > 0 {
            self.notice(Some(missed), ledger);
            self.connection.announced = Some(missed);
        }
    }

    pub(super) fn notice(&mut self, missed: Option<u64>, ledger: &mut Ledger) {
        let Some(missed) = missed else {
            return assert!(
                self.connection.is_forgotten,
                "the head and the notice disagree"
            );
        };
        if let Some(announced) = self.connection.announced.take() {
            return assert_eq!(missed, announced, "the head and the notice disagree");
        }
        assert!(
            ledger.may_have_trimmed(),
            "{missed} messages were lost within the limits"
        );
        ledger.tally.gaps += 1;
        self.connection.reported += missed;
        self.knows_of_loss |= ledger.volume > ledger.limits.replay_bytes;
    }

    /// The stream number and position in an event's ID.
    pub(super) fn place(
        &mut self,
        id: &str,
        session: &SessionFacts,
        ledger: &Ledger,
    ) -> (u64, u64) {
        let position = EventId::parse(id)
            .expect("the server cannot read its own event ID")
            .position;
        let number = id
            .split('.')
            .nth(2)
            .and_then(|name| name[1..].parse().ok())
            .unwrap();
        if self.number.replace(number).is_some_and(|old| old != number) {
            assert!(
                self.connection.is_forgotten,
                "a stream was replaced, and its client was not told"
            );
            assert!(self.role == Role::Listen, "a resume led to another stream");
            assert!(
                ledger.may_have_dropped(self.held_at),
                "a listen stream was dropped within the limits"
            );
            assert!(
                session.in_doubt,
                "a listen stream was replaced, and the application was not told"
            );
            self.history.clear();
            self.furthest = 0;
        }
        self.held_at = self.connection.sent_at;
        (number, position)
    }

    fn position(&self) -> u64 {
        self.history.last().map_or(0, |entry| entry.position)
    }

    pub(super) fn mark(&mut self, id: &str, position: u64) {
        if self.history.is_empty() && self.role == Role::Shared {
            assert!(
                position >= self.furthest,
                "a GET with no cursor repeats events"
            );
        } else {
            assert_eq!(
                position,
                self.position(),
                "a connection does not open at its cursor"
            );
        }
        self.history.push(Entry {
            cursor: Some(id.into()),
            position,
            item: Item::Mark,
        });
    }

    pub(super) fn add(&mut self, id: Option<(&str, u64)>, item: Item, ledger: &Ledger) {
        let (previous, connection) = (self.position(), &mut self.connection);
        assert_eq!(
            connection.announced, None,
            "a message came before the notice of a gap"
        );
        let position = id.map_or(
            previous + 1 + connection.reported - connection.skipped,
            |(_, position)| position,
        );
        assert!(
            position > previous,
            "position {position} came after {previous}"
        );
        connection.skipped += position - previous - 1;
        let Connection {
            skipped,
            reported,
            is_json,
            ..
        } = *connection;
        assert!(
            skipped <= reported,
            "{skipped} messages were skipped, and {reported} reported"
        );

        let earlier = || {
            self.history
                .iter()
                .map(|entry| entry.item)
                .filter(|item| *item != Item::Mark)
        };
        let lost = position - 1 - earlier().count() as u64;
        let progress_of = |call| {
            earlier().filter_map(move |item| match item {
                Item::Progress(other, number) if other == call => Some(number),
                _ => None,
            })
        };
        if let Item::Progress(call, _) | Item::Outcome { call, .. } = item {
            let ended = earlier()
                .any(|item| matches!(item, Item::Outcome { call: other, .. } if other == call));
            assert!(!ended, "{item:?} came after the call's outcome");
        }
        match item {
            Item::Progress(call, number) => {
                assert!(
                    progress_of(call).all(|other| other < number),
                    "{item:?} is out of order"
                );
                assert!(
                    number - 1 - progress_of(call).count() as u64 <= lost,
                    "{item:?} follows a silent loss"
                );
            }
            Item::Outcome {
                call,
                from_handler: true,
            } if self.takes_events => {
                let missing = ledger.calls[call].emitted - progress_of(call).count() as u64;
                assert!(
                    missing <= lost,
                    "call {call} lost {missing} messages, and {lost} were reported"
                );
                if self.role == Role::Call && self.calls.len() == 1 && !is_json {
                    assert_eq!(skipped, reported, "more was reported missing than was");
                    assert!(
                        missing == lost || ledger.calls[call].has_asked,
                        "{lost} reported, {missing} lost"
                    );
                }
            }
            Item::Note(number) => {
                let in_order =
                    earlier().all(|item| !matches!(item, Item::Note(other) if other >= number));
                assert!(in_order, "{item:?} is out of order");
                // Notes are dropped oldest first. In the final checks this note is the only one queued, so
                // every reported gap must lie before it.
                assert!(
                    skipped == reported || !ledger.is_last_word,
                    "{reported} reported, {skipped} skipped"
                );
            }
            _ => {}
        }
        if let Item::Outcome { call, .. } = item {
            for expected in &mut self.calls {
                if expected.index == call {
                    expected.finished = true;
                }
            }
        }
        self.furthest = self.furthest.max(id.map_or(0, |_| position));
        self.history.push(Entry {
            cursor: id.map(|(id, _)| id.into()),
            position,
            item,
        });
    }

    fn unfinished(&self, ledger: &Ledger) -> Option<usize> {
        let owed = |call: &&Expected| {
            let facts = &ledger.calls[call.index];
            call.accepted && !call.finished && !facts.cancelled_by_client
        };
        self.calls.iter().find(owed).map(|call| call.index)
    }

    /// Checks a response that has ended cleanly.
    pub(super) fn end(&mut self, ledger: &Ledger) {
        if self.role == Role::Call && self.cursor().is_none() && !ledger.has_released {
            assert_eq!(
                self.unfinished(ledger),
                None,
                "a response ended with no outcome and no cursor"
            );
        }
    }

    pub(super) fn nothing_follows(&mut self, ledger: &Ledger) {
        assert!(
            self.role == Role::Call && self.position() >= self.furthest,
            "204, where something follows"
        );
        assert!(
            self.knows_of_loss || self.unfinished(ledger).is_none(),
            "204, where an outcome is owed"
        );
        self.is_over = true;
    }

    pub(super) fn is_gone(&mut self, session_ended: bool, ledger: &Ledger) {
        // All that a cancelled call sent may have been trimmed.
        let cancelled = self
            .calls
            .iter()
            .any(|call| ledger.calls[call.index].cancelled_by_client);
        let dropped =
            ledger.may_have_dropped(self.held_at) || cancelled && ledger.may_have_trimmed();
        let explained = self.role == Role::Call && (dropped || session_ended);
        assert!(
            explained || self.connection.is_foreign,
            "a stream is gone within the limits"
        );
        self.is_over = true;
        self.knows_of_loss = true;
    }

    /// Checks, after the faults have stopped, that a client that could resume has each call's outcome
    /// or knows that it was lost.
    pub(super) fn check_finished(&self, session_ended: bool, ledger: &Ledger) {
        let is_cut_off = self.role == Role::Call && self.cursor().is_none() && self.link.is_none();
        if is_cut_off || session_ended {
            return;
        }
        let gathering = |call: usize| ledger.calls[call].gathering;
        if self.role == Role::Call
            && !self.calls.is_empty()
            && !self.calls.iter().any(|call| gathering(call.index))
        {
            assert!(
                self.is_over,
                "a call's stream neither ends nor is refused, so its client would loop"
            );
        }
        let unfinished = self.unfinished(ledger).filter(|&call| !gathering(call));
        assert!(
            self.knows_of_loss || unfinished.is_none(),
            "call {unfinished:?} has no outcome"
        );
    }
}
