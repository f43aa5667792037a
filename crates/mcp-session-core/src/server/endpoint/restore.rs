//! Snapshots, and rebuilding a session from what a store kept.

use super::Endpoint;
use super::sessions::{QUEUE, SHARED};
use crate::server::event::{SessionKey, StreamKey};
use crate::server::log::Lane;
use crate::server::record::{self, Frame, Record, StreamKind, StreamRecord};
use crate::server::{Event, Outcome, RestoreError, SessionId};
use crate::{Dialect, Json, RpcError, Time};

impl Endpoint {
    /// The shortest list of records that rebuilds a session, for [`Self::restore`].
    pub fn snapshot(&self, id: SessionId) -> Option<Vec<u8>> {
        self.by_id
            .get(&id)
            .map(|&key| self.snapshot_frame(key).finish())
    }

    pub(super) fn snapshot_frame(&self, key: SessionKey) -> Frame {
        let session = &self.sessions[key];
        let (info, mut frame) = (&session.info, Frame::default());
        frame.push(Record::Opened {
            dialect: info.dialect,
            version: info.version,
            tag: session.tag,
            principal: info.principal(),
        });
        let (capabilities, client_info) = info.client.split_at(info.capabilities_len as usize);
        let optional = [
            info.is_initialized().then_some(Record::Initialized {
                version: info.version,
                capabilities,
                client_info,
            }),
            session.confirmed.then_some(Record::Confirmed),
            (!session.value.is_empty()).then_some(Record::Value(&session.value)),
        ];
        let always = [
            Record::LogLevel(session.log_level),
            Record::Epoch(session.epoch),
            Record::NextStream(session.next_stream),
        ];
        let resources = session.resources.iter().map(|uri| Record::Subscribed(uri));
        optional
            .into_iter()
            .flatten()
            .chain(always)
            .chain(resources)
            .for_each(|record| frame.push(record));
        for (&number, &key) in &session.streams {
            let stream = &self.streams[key];
            frame.push(Record::StreamOpened(number, stream.kind));
            let mut push = |record| frame.push(Record::Stream(number, record));
            for (lane, segment) in stream.log.segments() {
                push(StreamRecord::Appended {
                    lane,
                    first: segment.first,
                    count: segment.count,
                    lines: &segment.lines,
                });
            }
            push(StreamRecord::Appended {
                lane: Lane::Notifications,
                first: stream.log.appended() + 1,
                count: 0,
                lines: &[],
            });
            stream
                .earlier_epochs
                .iter()
                .for_each(|&(epoch, through)| push(StreamRecord::EarlierEpoch { epoch, through }));
            stream
                .awaiting
                .iter()
                .for_each(|id| push(StreamRecord::Awaiting(id)));
            if stream.kind == StreamKind::Queue {
                push(StreamRecord::Drawn {
                    through: stream.log.written(),
                });
            } else if stream.closed {
                push(StreamRecord::Closed);
            }
        }
        self.snapshot_pipe_calls(key, &mut frame);
        frame
    }

    /// Rebuilds a session from a snapshot or a journal. Calls that were running end in an error on their
    /// streams, and do not run again.
    pub fn restore(&mut self, now: Time, id: SessionId, stored: &[u8]) -> Result<(), RestoreError> {
        if self.by_id.contains_key(&id) || self.has_write_for(id) {
            return Err(RestoreError::Live);
        }
        let key = self.insert_session(now, id);
        let (mut opened, mut pipe_calls) = (false, Vec::new());
        let replayed = record::decode(stored, |record| {
            // Exactly the first record opens the session.
            if matches!(record, Record::Opened { .. }) == std::mem::replace(&mut opened, true)
                || !self.fits(key, record)
            {
                return Err(RestoreError::Corrupt);
            }
            if let Record::PipeCall { id, filter } = record {
                pipe_calls.push((id, filter));
            }
            self.align_segments(key, record);
            self.apply(now, key, record);
            Ok(())
        });
        let session = &self.sessions[key];
        let whole = opened
            && (session.info.dialect != Dialect::HttpSse || session.shared_stream().is_some());
        let outcome = replayed.and(if whole {
            Ok(())
        } else {
            Err(RestoreError::Truncated)
        });
        // Only now, so that bad bytes evict nobody. The new session is not idle yet, and counts already.
        if let Err(error) =
            outcome.and_then(|()| self.make_room(now, 1).map_err(|_| RestoreError::Full))
        {
            self.discard_session(now, key);
            return Err(error);
        }
        let dialect = self.sessions[key].info.dialect;
        self.open_ledger(key, dialect, stored.len());
        self.revive(now, key);
        if dialect == Dialect::Pipe {
            self.revive_pipe(now, key, &pipe_calls);
        }
        Ok(())
    }

    /// Whether a stored record can follow those before it.
    fn fits(&self, key: SessionKey, record: Record<'_>) -> bool {
        let session = &self.sessions[key];
        let http_sse = session.info.dialect == Dialect::HttpSse;
        match record {
            Record::StreamOpened(number, kind) => {
                let placed = match kind {
                    StreamKind::Queue => number == QUEUE,
                    StreamKind::Shared => http_sse && number == SHARED,
                    StreamKind::Call | StreamKind::Listen => {
                        !self.facts_of(key).one_stream && number != QUEUE
                    }
                };
                placed && !session.streams.contains_key(&number)
            }
            Record::Stream(number, record) => session
                .streams
                .get(&number)
                .map(|&stream| &self.streams[stream])
                .is_some_and(|stream| {
                    let is_queue = stream.kind == StreamKind::Queue;
                    match record {
                        StreamRecord::Appended { first, lane, .. } => {
                            first > stream.log.appended() && !(is_queue && lane == Lane::Pinned)
                        }
                        StreamRecord::Drawn { through } => {
                            is_queue
                                && (stream.log.written()..=stream.log.appended()).contains(&through)
                        }
                        StreamRecord::Closed => stream.kind == StreamKind::Call,
                        StreamRecord::Awaiting(_) => {
                            matches!(stream.kind, StreamKind::Call | StreamKind::Shared)
                                && !stream.closed
                        }
                        _ => true,
                    }
                }),
            _ => true,
        }
    }

    /// A log drops whole segments. Where one ends depends on when its messages came, which is not stored.
    fn align_segments(&mut self, key: SessionKey, record: Record<'_>) {
        let (number, lane, through) = match record {
            Record::Stream(number, StreamRecord::Trimmed { lane, through }) => {
                (number, lane, through)
            }
            Record::Stream(number, StreamRecord::Drawn { through }) => {
                (number, Lane::Notifications, through)
            }
            _ => return,
        };
        self.streams[self.sessions[key].streams[&number]]
            .log
            .split_after(lane, through);
    }

    fn revive(&mut self, now: Time, key: SessionKey) {
        self.events
            .push_back(Event::SessionOpened(self.sessions[key].info.clone()));
        let epoch = u32::from_le_bytes(self.entropy.draw());
        self.record(now, key, Record::Epoch(epoch));
        let error = restarted();
        let mut line = Vec::new();
        for stream_key in self.sessions[key]
            .streams
            .values()
            .copied()
            .collect::<Vec<_>>()
        {
            let stream = &mut self.streams[stream_key];
            stream.log.commit(u64::MAX);
            if stream.kind != StreamKind::Queue {
                // Only a client's cursor knows what arrived, so all of it may have.
                stream.log.seek(u64::MAX);
            } else if stream.log.written() > 0 {
                self.sessions[key].tail_in_doubt = Some(StreamKey::default());
            }
            let unfinished = stream.kind == StreamKind::Call && !stream.closed;
            for id in stream.awaiting.clone() {
                Outcome::error(Json::trusted(&id), &error, &mut line);
                self.append(now, stream_key, Lane::Pinned, &line);
                self.change(now, stream_key, StreamRecord::Settled(&id));
            }
            if unfinished {
                self.change(now, stream_key, StreamRecord::Closed);
            }
            self.doubt_tail(key, stream_key);
            self.settle(stream_key);
            self.arm_stream(stream_key);
        }
        self.enforce_retention(now, Some(key));
        self.touch(now, key);
    }
}

/// The outcome of a call that was running when its session was stored.
pub(super) fn restarted() -> RpcError {
    RpcError::internal(
        "the server restarted during the call, which may or may not have taken effect",
    )
}
