//! Joins streams to the exchanges that read them.
//!
//! This file has the way of a POST's reply. `listen.rs` attaches a GET or a pipe, `output.rs` turns an exchange
//! into bytes, and `refuse.rs` puts a refusal in the place of a response.

mod listen;
mod output;
mod refuse;

use slotmap::SlotMap;

pub(crate) use listen::Start;

use super::context::{Context, Notice};
use super::event::{SessionKey, StreamKey};
use super::exchange::{Exchange, SpareBuffers, State};
use super::gate::Accept;
use super::record::StreamKind;
use super::stream::Streams;
use super::{ExchangeId, Holder, ResponseHead};
use crate::replay::{EventWriter, Lane, StreamName};

/// The exchanges and the streams. An exchange holds a stream exactly when that stream has it as its reader.
#[derive(Default)]
pub(crate) struct Delivery {
    exchanges: SlotMap<ExchangeId, Exchange>,
    streams: Streams,
    spare_buffers: SpareBuffers,
}

impl Delivery {
    #[inline]
    pub(crate) fn streams(&self) -> &Streams {
        &self.streams
    }

    #[inline]
    pub(crate) fn streams_mut(&mut self) -> &mut Streams {
        &mut self.streams
    }

    pub(crate) fn exchange(&self, id: ExchangeId) -> Option<&Exchange> {
        self.exchanges.get(id)
    }

    pub(crate) fn exchange_mut(&mut self, id: ExchangeId) -> Option<&mut Exchange> {
        self.exchanges.get_mut(id)
    }

    pub(crate) fn exchange_ids(&self) -> impl ExactSizeIterator<Item = ExchangeId> {
        self.exchanges.keys()
    }

    /// The exchange that reads a stream.
    #[inline]
    pub(crate) fn reader(&self, key: StreamKey) -> Option<&Exchange> {
        Some(&self.exchanges[self.streams[key].reader()?])
    }

    /// Opens an exchange. A pipe's has no `head`.
    pub(crate) fn open(
        &mut self,
        cx: &mut Context,
        holder: Holder,
        head: Option<ResponseHead>,
    ) -> ExchangeId {
        self.exchanges
            .insert_with_key(|id| Exchange::new(cx, id, holder, head))
    }

    pub(crate) fn remove(&mut self, cx: &mut Context, id: ExchangeId) {
        self.stop_reading(cx, id);
        let Some(exchange) = self.exchanges.remove(id) else {
            return;
        };
        exchange.release(cx, id, &mut self.spare_buffers);
    }

    /// Takes an exchange off its stream, so that it ends once its own bytes are out.
    pub(crate) fn stop_reading(&mut self, cx: &mut Context, id: ExchangeId) {
        let Some(exchange) = self.exchanges.get_mut(id) else {
            return;
        };
        let is_pipe = matches!(exchange.state(), State::Pipe { .. });
        let Some(key) = exchange.take_stream() else {
            return;
        };
        if is_pipe && let Some(session) = self.streams[key].session() {
            cx.notices.push_back(Notice::PipeClosed(session));
        }
        self.streams.remove_reader(cx, key);
    }

    /// Lets go of the streams of a session that is ending, after the journal has taken its last write.
    pub(crate) fn remove_session(&mut self, cx: &mut Context, session: SessionKey) {
        let streams = self.streams.of_session(session);
        for (_, key) in streams.numbered() {
            let stream = &self.streams[key];
            let is_all_stored = stream.log().committed() == stream.log().appended();
            if is_all_stored {
                continue;
            }
            let Some(reader) = stream.reader() else {
                continue;
            };
            // The client needs its calls' outcomes, but must get no cursor for what the store never has.
            cx.journal.hold_until_ended(reader, session);
            if !cx.journal.outlives_endpoint(streams.id()) {
                self.exchanges[reader].drop_event_ids();
            }
        }
        self.streams.remove_session(cx, session);
    }
}

/// The reply to a POST.
impl Delivery {
    /// Gives an exchange a stream, for the calls that its POST holds.
    pub(crate) fn await_calls(
        &mut self,
        id: ExchangeId,
        key: StreamKey,
        accept: Accept,
        is_batch: bool,
    ) {
        self.streams.attach(key, id);
        self.exchanges[id].await_calls(key, accept, is_batch);
    }

    /// Makes a stream ready for events. Returns false if its client cannot get any.
    #[inline]
    pub(crate) fn ensure_events(&mut self, cx: &mut Context, key: StreamKey) -> bool {
        let stream = &self.streams[key];
        let Some(id) = stream.reader() else {
            return !stream.is_unreachable();
        };
        match self.exchanges[id].undecided() {
            None => true,
            Some(accept) if accept.sse => {
                self.switch_to_events(cx, id, key);
                true
            }
            Some(_) => false,
        }
    }

    fn switch_to_events(&mut self, cx: &mut Context, id: ExchangeId, key: StreamKey) {
        self.streams.make_resumable(cx, key);
        let responses = self.start_events(cx, id, key);
        for line in responses.split_inclusive(|&byte| byte == b'\n') {
            self.streams.append(cx, key, Lane::Pinned, line);
        }
    }

    /// Makes an exchange send its stream's events, from where the reader stands. Gives back the responses that
    /// it had kept for JSON.
    fn start_events(&mut self, cx: &mut Context, id: ExchangeId, key: StreamKey) -> Vec<u8> {
        let log = self.streams[key].log();
        let name = self.name_of(key);
        let writer = name.map(EventWriter::new).unwrap_or_default();
        let exchange = &mut self.exchanges[id];
        let responses = exchange.start_events(cx, key, writer, log.appended());
        if let Some((session, _)) = self.streams[key].resumable_as() {
            if exchange.rules().priming {
                exchange.write_ahead(|writer, out| writer.priming(out, log.written()));
            }
            cx.journal.hold_until_stored(id, session);
        }
        cx.events.wake(id);
        responses
    }

    /// What the IDs of a stream's events begin with, if it can be resumed.
    fn name_of(&self, key: StreamKey) -> Option<StreamName> {
        let stream = &self.streams[key];
        let (session, number) = stream.resumable_as()?;
        let session = self.streams.of_session(session).for_replay();
        Some(StreamName {
            session_name: session.session_name,
            epoch: session.epoch,
            purpose: stream.purpose()?,
            number,
        })
    }

    /// Whether a response of this length would make a batch's JSON body larger than the server holds.
    pub(crate) fn overflows_json(&self, cx: &Context, key: StreamKey, len: usize) -> bool {
        self.reader(key).is_some_and(|exchange| {
            let takes_only_json = exchange
                .undecided()
                .is_some_and(|accept| !accept.prefers_sse());
            takes_only_json && exchange.len() + len > cx.limits().backlog_bytes()
        })
    }

    /// Sends a call's response, in the JSON body or on the stream.
    pub(crate) fn send_response(
        &mut self,
        cx: &mut Context,
        key: StreamKey,
        line: &mut Vec<u8>,
        error_code: Option<i64>,
    ) {
        if let Some(id) = self.streams[key].reader()
            && self.exchanges[id].keep_for_json(cx, &mut self.spare_buffers, line, error_code)
        {
            return;
        }
        if self.ensure_events(cx, key) {
            self.streams.push(cx, key, Lane::Pinned, line);
        }
    }

    /// Ends the reply to a POST, once the last of its calls has left the stream.
    pub(crate) fn finish_reply(&mut self, cx: &mut Context, key: StreamKey) {
        let stream = &self.streams[key];
        if let Some(id) = stream.reader() {
            cx.events.wake(id);
            if self.exchanges[id].undecided().is_some() {
                self.exchanges[id].finish_json(cx);
                return self.stop_reading(cx, id);
            }
        }
        if stream.kind() == StreamKind::Call {
            self.streams.close(cx, key);
        }
    }

    /// Holds back a stream's JSON reply until the store has the session's latest change.
    pub(crate) fn hold_json_reply(&self, cx: &mut Context, key: StreamKey, session: SessionKey) {
        if let Some(id) = self.streams[key].reader()
            && self.exchanges[id].undecided().is_some()
        {
            cx.journal.hold_until_stored(id, session);
        }
    }

    /// Frees the messages that a stream's client has not read, and ends the connection that should have read them.
    pub(crate) fn discard_unread(&mut self, cx: &mut Context, key: StreamKey) {
        if let Some(id) = self.streams[key].reader() {
            self.stop_reading(cx, id);
            cx.events.wake(id);
        }
        // With its reader gone, a stream that cannot be resumed may be gone too.
        if self.streams.get(key).is_some() {
            self.streams.discard_messages(cx, key);
        }
    }
}
