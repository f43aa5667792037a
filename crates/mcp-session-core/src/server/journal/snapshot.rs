//! A snapshot, which is the shortest list of records that rebuilds a session, and the check on stored records.

use crate::Dialect;
use crate::replay::Lane;
use crate::server::event::SessionKey;
use crate::server::record::{Frame, Record, StreamKind, StreamRecord};
use crate::server::session::Session;
use crate::server::stream::{QUEUE_NUMBER, SHARED_NUMBER, Stream, Streams};

/// About what a stream adds to a snapshot, besides its messages.
const STREAM_BYTES: usize = 32;

pub(crate) fn write(key: SessionKey, session: &Session, streams: &Streams) -> Frame {
    let info = session.info();
    let handshake = session.handshake().state();
    let own_streams = streams.of_session(key);

    let mut frame = Frame::default();
    frame.push(Record::Opened {
        dialect: info.dialect(),
        version: info.version(),
        tag: own_streams.tag(),
        principal: info.principal(),
    });
    if handshake.is_initialized() {
        let (capabilities, client_info) = info.client_texts();
        frame.push(Record::Initialized {
            version: info.version(),
            capabilities,
            client_info,
        });
    }
    if handshake.is_confirmed() {
        frame.push(Record::Confirmed);
    }
    if !session.value().is_empty() {
        frame.push(Record::Value(session.value()));
    }
    frame.push(Record::LogLevel(session.log_level()));
    frame.push(Record::Epoch(own_streams.epoch()));
    frame.push(Record::NextStream(own_streams.next_number()));
    for uri in session.resources() {
        frame.push(Record::Subscribed(uri));
    }
    for (number, stream) in own_streams.numbered() {
        write_stream(&mut frame, number, &streams[stream]);
    }
    frame
}

fn write_stream(frame: &mut Frame, number: u64, stream: &Stream) {
    frame.push(Record::StreamOpened(number, stream.kind()));
    let mut push = |record: StreamRecord<'_>| frame.push(Record::Stream(number, record));
    let log = stream.log();
    for (lane, segment) in log.segments() {
        push(StreamRecord::Appended {
            lane,
            first: segment.first(),
            count: segment.count(),
            lines: &segment.lines(),
        });
    }
    // This keeps the last position, even if the messages up to there have been trimmed.
    push(StreamRecord::Appended {
        lane: Lane::Notifications,
        first: log.appended() + 1,
        count: 0,
        lines: &[],
    });
    for &(epoch, through) in log.earlier_epochs() {
        push(StreamRecord::EarlierEpoch { epoch, through });
    }
    for id in stream.awaiting() {
        push(StreamRecord::Awaiting(id));
    }
    if stream.kind() == StreamKind::Queue {
        let through = log.written();
        push(StreamRecord::Moved { through });
    } else if log.is_closed() {
        push(StreamRecord::Closed);
    }
}

/// About how long [`write`] would make a snapshot.
pub(crate) fn estimate_bytes(key: SessionKey, session: &Session, streams: &Streams) -> usize {
    let mut bytes = session.state_bytes();
    for (_, stream) in streams.of_session(key).numbered() {
        let log = streams[stream].log();
        bytes += STREAM_BYTES + log.unwritten_bytes();
        bytes += log.written_bytes(Lane::Notifications) + log.written_bytes(Lane::Pinned);
    }
    bytes
}

/// Whether a stored record can follow those that have built the session so far.
pub(crate) fn can_follow(
    key: SessionKey,
    session: &Session,
    streams: &Streams,
    record: Record<'_>,
) -> bool {
    let own_streams = streams.of_session(key);
    match record {
        Record::Opened { .. } => false,
        Record::StreamOpened(number, kind) => {
            own_streams.get(number).is_none() && can_open(session, number, kind)
        }
        Record::Stream(number, record) => match own_streams.get(number) {
            Some(stream) => can_change(&streams[stream], record),
            None => false,
        },
        _ => true,
    }
}

fn can_open(session: &Session, number: u64, kind: StreamKind) -> bool {
    match kind {
        StreamKind::Queue => number == QUEUE_NUMBER,
        StreamKind::Shared => {
            session.info().dialect() == Dialect::HttpSse && number == SHARED_NUMBER
        }
        StreamKind::Call | StreamKind::Listen => {
            !session.rules().one_stream && number != QUEUE_NUMBER
        }
    }
}

fn can_change(stream: &Stream, record: StreamRecord<'_>) -> bool {
    let log = stream.log();
    let is_queue = stream.kind() == StreamKind::Queue;
    match record {
        StreamRecord::Appended { first, lane, .. } => {
            let has_lane = !is_queue || lane == Lane::Notifications;
            has_lane && first > log.appended()
        }
        StreamRecord::Moved { through } => {
            is_queue && (log.written()..=log.appended()).contains(&through)
        }
        StreamRecord::Closed => stream.kind() == StreamKind::Call,
        StreamRecord::Awaiting(_) => {
            let has_calls = matches!(stream.kind(), StreamKind::Call | StreamKind::Shared);
            has_calls && !log.is_closed()
        }
        _ => true,
    }
}
