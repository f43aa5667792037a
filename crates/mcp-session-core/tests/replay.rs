//! Properties of event IDs, the log and the resume decision, used alone.

use std::collections::BTreeMap;
use std::time::Duration;

use mcp_session_core::Time;
use mcp_session_core::replay::{
    EventId, EventWriter, Lane, Log, NotOneLine, Resume, Session, SessionName, StreamName,
    StreamPurpose, resume, write_keep_alive, write_retry,
};
use mcp_session_core::server::SessionId;
use proptest::prelude::*;
use proptest::sample::{Index, select};

const SESSION_NAME: SessionName = SessionName::Tag(7);
const SESSION: Session = Session {
    session_name: SESSION_NAME,
    epoch: 2,
    has_one_stream: false,
};

/// A committed log of these messages, each in a segment of its own.
fn log_of(messages: &[&str]) -> Log {
    let mut log = Log::new(0);
    for message in messages {
        log.append(Time::EPOCH, Lane::Notifications, message)
            .unwrap();
    }
    log.commit(u64::MAX);
    log
}

/// What a cursor gets in a session whose only stream is `log`, as number 1.
fn decide(cursor: &str, session: Session, purpose: StreamPurpose, log: &Log) -> Resume {
    resume(Some(cursor), session, |number| {
        (number == 1).then_some((purpose, log))
    })
}

fn replay_after(after: u64) -> Resume {
    Resume::Replay { stream: 1, after }
}

#[test]
fn each_cursor_on_a_live_stream_gets_its_row_of_the_table() {
    let mut log = log_of(&["a", "b"]);
    log.end_epoch(1, 1);
    log.append(Time::EPOCH, Lane::Pinned, "not committed")
        .unwrap();
    let rows = [
        ("00000007.2.c1.0", replay_after(0)),
        ("00000007.2.c1.2", replay_after(2)),
        // One past the committed end was never sent.
        ("00000007.2.c1.3", Resume::CallForgotten),
        ("00000007.1.c1.0", replay_after(0)),
        ("00000007.1.c1.9", replay_after(1)),
        ("00000007.0.c1.1", Resume::CallForgotten),
        ("00000007.2.c5.1", Resume::CallForgotten),
        ("00000007.2.l1.1", Resume::ListenForgotten),
        ("00000008.2.c1.1", Resume::ForeignCall),
        ("00000008.2.l1.1", Resume::UnknownCursor),
        ("17", Resume::UnknownCursor),
    ];
    for (cursor, expected) in rows {
        assert_eq!(
            decide(cursor, SESSION, StreamPurpose::Call, &log),
            expected,
            "{cursor}"
        );
    }
    assert_eq!(resume(None, SESSION, |_| None), Resume::NoCursor);
}

#[test]
fn a_stream_that_has_ended_is_replayed_only_while_something_is_left() {
    let mut log = log_of(&["a", "b", "c"]);
    let at = |position: u64, log: &Log| {
        decide(
            &format!("00000007.2.c1.{position}"),
            SESSION,
            StreamPurpose::Call,
            log,
        )
    };
    log.trim(Lane::Notifications, 3);
    assert_eq!(at(1, &log), replay_after(1), "more may come");
    log.close();
    assert_eq!(at(1, &log), Resume::Trimmed { missed: 2 });
    assert_eq!(at(3, &log), Resume::Finished);

    let mut log = log_of(&["a", "b", "c"]);
    log.close();
    assert_eq!(at(2, &log), replay_after(2));
    assert_eq!(at(3, &log), Resume::Finished);
}

#[test]
fn where_one_stream_carries_everything_no_cursor_is_a_calls() {
    let session = Session {
        has_one_stream: true,
        ..SESSION
    };
    let log = log_of(&["a"]);
    let decide = |cursor| decide(cursor, session, StreamPurpose::Listen, &log);
    assert_eq!(decide("00000007.2.l1.1"), replay_after(1));
    assert_eq!(decide("00000007.2.c1.1"), Resume::ListenForgotten);
    assert_eq!(decide("00000008.2.c1.1"), Resume::UnknownCursor);
}

#[test]
fn cursors_from_the_last_256_epochs_stay_valid() {
    let mut log = log_of(&["a"]);
    for epoch in 0..257 {
        log.end_epoch(epoch, 5);
    }
    assert_eq!(log.end_of_epoch(0), None);
    assert_eq!(log.end_of_epoch(1), Some(1));
    assert_eq!(log.end_of_epoch(256), Some(1));
}

#[test]
fn a_message_with_a_line_break_is_refused() {
    let mut log = Log::new(100);
    for message in ["a\nb", "a\r"] {
        assert_eq!(
            log.append(Time::EPOCH, Lane::Pinned, message),
            Err(NotOneLine)
        );
    }
    assert_eq!(log.appended(), 0);
}

#[test]
fn a_segment_holds_messages_of_about_one_age_up_to_its_size() {
    let mut log = Log::new(6);
    for millis in [0, 0, 0, 0, 1000, 1001] {
        let now = Time::EPOCH + Duration::from_millis(millis);
        log.append(now, Lane::Notifications, "x").unwrap();
    }
    log.append(Time::EPOCH, Lane::Pinned, "y").unwrap();
    let segments = log.segments();
    let spans: Vec<_> = segments
        .iter()
        .map(|(_, it)| it.first()..=it.last())
        .collect();
    assert_eq!(spans, [1..=3, 4..=5, 6..=6, 7..=7]);
    assert_eq!(*segments[1].1.lines(), *b"x\nx\n");
    assert_eq!(
        segments[2].1.started(),
        Time::EPOCH + Duration::from_millis(1001)
    );
    assert_eq!(log.overhead_bytes(), 4 * 64);
}

#[test]
fn events_are_framed_as_the_standard_says() {
    let writer = EventWriter::new(StreamName {
        session_name: SESSION_NAME,
        epoch: 0,
        purpose: StreamPurpose::Listen,
        number: 1,
    });
    let mut log = log_of(&["hello"]);
    let mut out = Vec::new();
    writer.priming(&mut out, 0);
    writer.endpoint(&mut out, 0, "/mcp\r\n?x");
    while log.read(4, |piece| writer.message(&mut out, piece)) {}
    write_keep_alive(&mut out);
    write_retry(&mut out, Duration::from_secs(2));
    EventWriter::default().priming(&mut out, 0);
    let expected = "id: 00000007.0.l1.0\ndata:\n\n\
        id: 00000007.0.l1.0\nevent: endpoint\ndata: /mcp?x\n\n\
        id: 00000007.0.l1.1\nevent: message\ndata: hello\n\n\
        : keep-alive\nretry: 2000\n\ndata:\n\n";
    assert_eq!(String::from_utf8(out).unwrap(), expected);
}

#[test]
fn a_writers_debug_output_has_no_id() {
    let writer = EventWriter::new(StreamName {
        session_name: SessionName::Session(SessionId::new([7; 16])),
        epoch: 0,
        purpose: StreamPurpose::Listen,
        number: 1,
    });
    assert_eq!(format!("{writer:?}"), "EventWriter { .. }");
}

fn event_id() -> impl Strategy<Value = EventId> {
    let session_name = prop_oneof![
        any::<u32>().prop_map(SessionName::Tag),
        any::<[u8; 16]>().prop_map(|random| SessionName::Session(SessionId::new(random))),
    ];
    let purpose = select(vec![StreamPurpose::Call, StreamPurpose::Listen]);
    (session_name, purpose, any::<(u32, u64, u64)>()).prop_map(
        |(session_name, purpose, (epoch, number, position))| {
            let stream = StreamName {
                session_name,
                epoch,
                purpose,
                number,
            };
            EventId { stream, position }
        },
    )
}

#[derive(Clone, Debug)]
enum Step {
    Append {
        lane: Lane,
        len: usize,
    },
    Commit(Index),
    /// The server writes up to this many bytes, or passes a gap.
    Write(usize),
    /// The connection breaks, and the client comes back with a cursor at or before what was written.
    Resume(Index),
    /// The connection breaks, and the client comes back with no cursor.
    Reconnect,
    /// The server trims a lane up to any position, written or not.
    Trim(Lane, Index),
    /// The server packs what it has written, which no client can notice.
    Pack,
}

fn step() -> impl Strategy<Value = Step> {
    // Most messages are notifications, and it takes a few in a row to make a segment that can be packed.
    let lane = || prop_oneof![3 => Just(Lane::Notifications), 1 => Just(Lane::Pinned)];
    prop_oneof![
        5 => (lane(), 0..12usize).prop_map(|(lane, len)| Step::Append { lane, len }),
        3 => any::<Index>().prop_map(Step::Commit),
        6 => (1..80usize).prop_map(Step::Write),
        1 => any::<Index>().prop_map(Step::Resume),
        1 => Just(Step::Reconnect),
        2 => Just(Step::Pack),
        1 => (lane(), any::<Index>()).prop_map(|(lane, through)| Step::Trim(lane, through)),
    ]
}

/// What a client and an observer of the log can know.
#[derive(Default)]
struct Model {
    /// The messages that are still kept, each with its line feed.
    kept: BTreeMap<u64, (Lane, Vec<u8>)>,
    /// The last message that the client has had whole or been told that it missed, and the start of the next.
    cursor: u64,
    partial: Vec<u8>,
    furthest: u64,
}

impl Model {
    fn write(&mut self, log: &mut Log, max_bytes: usize) {
        let committed = log.committed();
        let mut given = 0;
        let has_read = log.read(max_bytes, |piece| {
            assert_eq!(piece.position, self.cursor + 1);
            assert!(piece.position <= committed);
            assert_eq!(piece.starts_message, self.partial.is_empty());
            given += piece.bytes.len();
            self.partial.extend(piece.bytes);
            if piece.bytes.ends_with(b"\n") {
                self.cursor += 1;
                assert_eq!(std::mem::take(&mut self.partial), self.kept[&self.cursor].1);
            }
        });
        assert!(given <= max_bytes);
        assert_eq!(has_read, given > 0);
        if !has_read {
            let next_kept = self.kept.range(self.cursor + 1..).next();
            let gap_end = next_kept.map_or(committed, |(next, _)| committed.min(next - 1));
            let missed = gap_end - self.cursor;
            assert_eq!(log.skip_gap(), missed);
            assert!(
                missed > 0 || self.cursor == committed,
                "the reader is stuck"
            );
            self.cursor += missed;
        }
        self.furthest = self.furthest.max(self.cursor);
    }

    fn trim(&mut self, log: &mut Log, lane: Lane, through: u64) {
        log.trim(lane, through);
        // Whole segments go, and none that reaches beyond `through`.
        let oldest = log.oldest(lane);
        assert!(oldest.is_none_or(|segment| segment.last() > through));
        let first_kept = oldest.map_or(u64::MAX, |segment| segment.first());
        self.kept.retain(|&position, (other, _)| {
            let stays = *other != lane || position >= first_kept;
            assert!(stays || position <= through);
            stays
        });
        if !self.kept.contains_key(&(self.cursor + 1)) {
            self.partial.clear();
        }
    }

    fn check(&self, log: &Log) {
        let bytes_of = |lane: Lane, is_written: bool| -> usize {
            let kept = self.kept.iter();
            kept.filter(|(position, (other, _))| {
                *other == lane && (**position <= self.cursor) == is_written
            })
            .map(|(_, (_, line))| line.len())
            .sum()
        };
        let unwritten = bytes_of(Lane::Notifications, false) + bytes_of(Lane::Pinned, false);
        assert_eq!(log.unwritten_bytes(), unwritten - self.partial.len());
        for lane in Lane::BOTH {
            let next = self.kept.get(&(self.cursor + 1));
            let is_in_lane = next.is_some_and(|(other, _)| *other == lane);
            let partial = if is_in_lane { self.partial.len() } else { 0 };
            assert_eq!(log.written_bytes(lane), bytes_of(lane, true) + partial);
            let is_written = log.oldest(lane).is_some_and(|it| it.last() <= self.cursor);
            assert_eq!(log.oldest_written(lane).is_some(), is_written);
        }
        let ahead = self.kept.range(self.cursor + 1..).count() as u64;
        assert_eq!(log.missing(), log.appended() - self.cursor - ahead);
        assert_eq!(log.holds_any_after(self.cursor), ahead > 0);
        assert_eq!(
            (log.written(), log.furthest()),
            (self.cursor, self.furthest)
        );
        assert_eq!(log.is_drained(), self.cursor == log.appended());
        assert_eq!(log.is_inside_message(), !self.partial.is_empty());
    }
}

proptest! {
    #[test]
    fn an_event_id_survives_a_round_trip_in_only_one_spelling(id in event_id()) {
        let text = id.to_string();
        prop_assert_eq!(EventId::parse(&text), Some(id));
        for other in [format!("0{text}"), format!("{text}.1"), format!("{text} "), text.replace('.', ".+")] {
            prop_assert_eq!(EventId::parse(&other), None);
        }
    }

    /// Whatever is cut and trimmed, each message after a cursor arrives once and in order, or is counted as missed.
    #[test]
    fn a_reader_gets_each_message_once_or_is_told_of_the_gap(
        segment_bytes in 0..150usize,
        steps in prop::collection::vec(step(), 0..120),
    ) {
        let mut log = Log::new(segment_bytes);
        let mut model = Model::default();
        let up_to = |index: Index, last: u64| index.index(last as usize + 1) as u64;
        for step in steps {
            match step {
                Step::Append { lane, len } => {
                    let message = format!("message {}{}", log.appended(), "x".repeat(len));
                    let position = log.append(Time::EPOCH, lane, &message).unwrap();
                    model.kept.insert(position, (lane, format!("{message}\n").into()));
                }
                Step::Commit(through) => {
                    let through = up_to(through, log.appended() + 1);
                    let expected = through.clamp(log.committed(), log.appended());
                    log.commit(through);
                    prop_assert_eq!(log.committed(), expected);
                }
                Step::Write(max_bytes) => model.write(&mut log, max_bytes),
                Step::Resume(cursor) => {
                    model.cursor = up_to(cursor, model.furthest);
                    model.partial.clear();
                    log.seek(model.cursor);
                }
                Step::Reconnect => {
                    model.cursor = model.furthest;
                    model.partial.clear();
                    log.seek_furthest();
                }
                Step::Trim(lane, through) => {
                    let through = up_to(through, log.appended());
                    model.trim(&mut log, lane, through);
                }
                Step::Pack => log.pack_written(),
            }
            model.check(&log);
        }
    }
}
