//! An HTTP response's life: the late choice between JSON and an event stream, and its hold on a stream.

use super::Endpoint;
use super::fallbacks::Joinable;
use super::timers::{Armed, Timer};
use crate::server::event::StreamKey;
use crate::server::event_id::StreamName;
use crate::server::gate::{Accept, Action};
use crate::server::http::Content;
use crate::server::log::Lane;
use crate::server::record::{Record, StreamKind, StreamRecord};
use crate::server::{Admitted, CancelReason, EndReason, Event, ExchangeId, ResponseHead, sse};
use crate::{Facts, RpcError, Time};

pub(super) struct Exchange {
    /// `None` once the host has it.
    pub(super) head: Option<ResponseHead>,
    /// Set until the form of the reply is known.
    pub(super) undecided: Option<Undecided>,
    pub(super) facts: Facts,
    /// What goes out ahead of the stream: a JSON body, or SSE that is not part of the log. While the form
    /// is undecided, the responses so far, one to a line.
    pub(super) bytes: Vec<u8>,
    pub(super) sent: usize,
    /// How much of `bytes` is counted as buffered.
    pub(super) charged: usize,
    pub(super) stream: Option<StreamKey>,
    /// Event IDs up to their position; empty where events have none.
    pub(super) id_prefix: Box<str>,
    /// Gaps up to this position were in the head's count.
    pub(super) gaps_reported: u64,
    pub(super) last_output: Time,
    /// When to close early, and let the client poll.
    pub(super) close_at: Time,
    /// The head waits until the store has this batch.
    pub(super) batch: u64,
    /// Its request runs no handler, so the client may be told to send it again.
    pub(super) repeatable: bool,
    /// The host has more to give it.
    pub(super) deferred: bool,
    /// The host has polled it dry, and wants an event.
    pub(super) waiting: bool,
    pub(super) armed: Armed,
    pub(super) joinable: Option<Box<Joinable>>,
}

#[derive(Clone, Copy)]
pub(super) struct Undecided {
    pub(super) accept: Accept,
    pub(super) is_batch: bool,
}

impl Exchange {
    pub(super) fn head_mut(&mut self) -> &mut ResponseHead {
        self.head.get_or_insert_with(|| ResponseHead::new(200))
    }
}

/// The buffers of finished JSON replies, so that a call in steady state allocates none.
#[derive(Default)]
pub(super) struct SpareBuffers {
    buffers: Vec<Vec<u8>>,
    capacity: usize,
}

impl SpareBuffers {
    const MAX_COUNT: usize = 64;
    const MAX_CAPACITY: usize = 4 << 20;

    fn take(&mut self) -> Vec<u8> {
        self.buffers
            .pop()
            .inspect(|buffer| self.capacity -= buffer.capacity())
            .unwrap_or_default()
    }

    pub(super) fn put(&mut self, mut buffer: Vec<u8>) {
        let room = self.buffers.len() < Self::MAX_COUNT
            && self.capacity + buffer.capacity() <= Self::MAX_CAPACITY;
        if room && buffer.capacity() > 0 {
            buffer.clear();
            self.capacity += buffer.capacity();
            self.buffers.push(buffer);
        }
    }
}

impl Endpoint {
    /// Says that an exchange's connection has closed or broken, or that the host has dropped it.
    pub fn handle_disconnect(&mut self, now: Time, id: ExchangeId) {
        let Some(exchange) = self.exchanges.get(id) else {
            return;
        };
        let cancelled = exchange
            .stream
            .filter(|_| exchange.facts.disconnect_cancels);
        let calls = cancelled
            .map(|stream| self.streams[stream].calls.clone())
            .unwrap_or_default();
        self.remove_exchange(now, id);
        calls
            .into_iter()
            .for_each(|call| self.cancel(now, call, CancelReason::Disconnected));
    }

    /// An exchange that answers `status` with no body, unless it is given more.
    pub(super) fn open_exchange(
        &mut self,
        now: Time,
        request: &Admitted,
        status: u16,
        facts: Facts,
    ) -> ExchangeId {
        let mut head = ResponseHead::new(status);
        self.gate.allow_origin(&request.head, &mut head);
        let max_age = self
            .gate
            .config()
            .max_connection_age
            .filter(|_| facts.priming);
        self.exchanges.insert(Exchange {
            head: Some(head),
            undecided: None,
            facts,
            bytes: Vec::new(),
            sent: 0,
            charged: 0,
            stream: None,
            id_prefix: Box::default(),
            gaps_reported: 0,
            last_output: now,
            close_at: max_age.map_or(Time::NEVER, |age| now + age),
            batch: 0,
            repeatable: !matches!(request.action, Action::Post(_)),
            deferred: false,
            waiting: false,
            armed: Armed::default(),
            joinable: None,
        })
    }

    pub(super) fn remove_exchange(&mut self, now: Time, id: ExchangeId) {
        self.detach(now, id);
        if let Some(exchange) = self.exchanges.remove(id) {
            self.timers.disarm(exchange.armed, Timer::Exchange(id));
            self.usage.buffered_bytes -= exchange.charged;
            self.spare_buffers.put(exchange.bytes);
            if exchange.deferred {
                self.events.push_back(Event::Consumed(id));
            }
        }
    }

    #[inline]
    pub(super) fn signal(&mut self, id: ExchangeId) {
        if self
            .exchanges
            .get_mut(id)
            .is_some_and(|exchange| std::mem::take(&mut exchange.waiting))
        {
            self.events.push_back(Event::Output(id));
        }
    }

    /// Takes an exchange off its stream, so that it ends once its own bytes are out.
    pub(super) fn detach(&mut self, now: Time, id: ExchangeId) {
        let Some(key) = self.exchanges[id].stream.take() else {
            return;
        };
        if let Some(pipe) = self.streams[key]
            .session
            .filter(|_| self.exchanges[id].facts.lines)
        {
            self.remove_session(now, pipe, EndReason::Disconnected);
        }
        self.leave_joinable(id);
        let stream = &mut self.streams[key];
        (stream.reader, stream.idle_since) = (None, now);
        if let Some(session) = stream.session.filter(|_| stream.number.is_some()) {
            stream.log.seek_furthest();
            stream.log.shrink();
            self.stop_listening(now, session, key);
        }
        self.retire(now, key);
    }

    /// Keeps a response for a JSON reply, if that is still the better form. Says whether it did.
    pub(super) fn hold_for_json(
        &mut self,
        key: StreamKey,
        line: &mut Vec<u8>,
        error_code: Option<i64>,
    ) -> bool {
        let large = self.limits().json_reply_bytes;
        let Some(id) = self.streams[key].reader else {
            return false;
        };
        let exchange = &mut self.exchanges[id];
        let Some(Undecided { accept, .. }) = exchange.undecided else {
            return false;
        };
        let status = error_code
            .filter(|_| exchange.facts.mirrors_headers)
            .map_or(200, stateless_status);
        // A large reply is the likeliest to be cut, and only a primed stream can be resumed before its first event.
        let worth_keeping = exchange.facts.priming && exchange.bytes.len() + line.len() - 1 > large;
        if status == 200 && accept.sse && (!accept.json || worth_keeping) {
            return false;
        }
        exchange.head_mut().status = status;
        if exchange.bytes.is_empty() {
            exchange.bytes = std::mem::replace(line, self.spare_buffers.take());
        } else {
            exchange.bytes.extend_from_slice(line);
        }
        self.recharge_exchange(id);
        true
    }

    /// Settles an undecided exchange whose calls have all ended.
    pub(super) fn reply_with_json(&mut self, now: Time, id: ExchangeId) {
        let exchange = &mut self.exchanges[id];
        let Some(Undecided { is_batch, .. }) = exchange.undecided.take() else {
            return;
        };
        let body = &mut exchange.bytes;
        // With every call cancelled there is nothing to say, and a stream may end without a response.
        let content = body.pop().map_or(Content::EventStream, |_| {
            if is_batch {
                body.iter_mut()
                    .filter(|byte| **byte == b'\n')
                    .for_each(|byte| *byte = b',');
                body.insert(0, b'[');
                body.push(b']');
            }
            Content::Json(body.len())
        });
        exchange.head_mut().content = content;
        self.recharge_exchange(id);
        self.detach(now, id);
        self.signal(id);
    }

    /// Makes a stream ready for events, if its client can get any. Says whether it can.
    #[inline]
    pub(super) fn start_streaming(&mut self, now: Time, key: StreamKey) -> bool {
        let Some(id) = self.streams[key].reader else {
            return !self.streams[key].is_unreachable();
        };
        match self.exchanges[id].undecided {
            None => true,
            Some(Undecided { accept, .. }) if !accept.sse => false,
            Some(_) => {
                self.switch_to_events(now, id, key);
                true
            }
        }
    }

    fn switch_to_events(&mut self, now: Time, id: ExchangeId, key: StreamKey) {
        let exchange = &mut self.exchanges[id];
        exchange.undecided = None;
        let held = std::mem::take(&mut exchange.bytes);
        self.recharge_exchange(id);
        if let Some(session) = self.streams[key].session {
            let number = self.sessions[session].next_stream;
            self.sessions[session].streams.insert(number, key);
            self.record(now, session, Record::StreamOpened(number, StreamKind::Call));
            for call in self.streams[key].calls.clone() {
                let id = self.calls[call].request_id.clone();
                self.change(now, key, StreamRecord::Awaiting(id.json().text()));
            }
        }
        for line in held.split_inclusive(|&byte| byte == b'\n') {
            self.append(now, key, Lane::Pinned, line);
        }
        self.begin_events(id, key);
    }

    /// Makes `id` the reader of `key`, from where its log stands.
    pub(super) fn begin_events(&mut self, id: ExchangeId, key: StreamKey) {
        let (exchange, stream) = (&mut self.exchanges[id], &mut self.streams[key]);
        (exchange.stream, stream.reader) = (Some(key), Some(id));
        exchange.head_mut().content = Content::EventStream;
        if let (Some(session_key), Some(number)) = (stream.session, stream.number) {
            let session = &self.sessions[session_key];
            let name = StreamName {
                owner: session.owner(),
                epoch: session.epoch,
                is_call: stream.kind == StreamKind::Call,
                number,
            };
            exchange.id_prefix = name.to_string().into();
            if exchange.facts.priming {
                sse::priming(
                    &mut exchange.bytes,
                    &exchange.id_prefix,
                    stream.log.written(),
                );
            }
            self.hold_until_stored(id, session_key);
        }
        self.settle(key);
        self.signal(id);
    }

    pub(super) fn recharge_exchange(&mut self, id: ExchangeId) {
        let exchange = &mut self.exchanges[id];
        let old = std::mem::replace(&mut exchange.charged, exchange.bytes.len());
        self.usage.buffered_bytes = self.usage.buffered_bytes + exchange.charged - old;
    }
}

/// The HTTP status that 2026-07-28 gives each error.
fn stateless_status(code: i64) -> u16 {
    match code {
        RpcError::METHOD_NOT_FOUND => 404,
        RpcError::HEADER_MISMATCH
        | RpcError::MISSING_CAPABILITY
        | RpcError::UNSUPPORTED_VERSION => 400,
        _ => 200,
    }
}
