//! An exchange: one response, from its head to its last byte. A pipe's output is one too.
//!
//! The form of a POST's reply is chosen late. The exchange stays [`Undecided`](State::Undecided) and collects
//! responses for a JSON body, until its calls end or something needs an event stream.

mod spare;

pub(crate) use spare::SpareBuffers;

use super::context::{AccountOwner, Context};
use super::event::StreamKey;
use super::gate::Accept;
use super::http::Content;
use super::timers::{Alarm, Timer};
use super::{Charge, ExchangeId, Holder, Limits, ResponseHead, SharedLimit};
use crate::replay::{EventWriter, Piece};
use crate::{Dialect, RpcError, Rules, Time, Version};

/// What an exchange sends after the bytes that it has.
pub(crate) enum State {
    /// Its calls are running, and it may become either [`Self::Complete`] with JSON or [`Self::Events`].
    Undecided {
        stream: StreamKey,
        accept: Accept,
        is_batch: bool,
    },
    /// It has all its bytes: a JSON body, no body, or the last of a stream that it has lost.
    Complete,
    /// It reads a stream, as server-sent events.
    Events {
        stream: StreamKey,
        writer: EventWriter,
        /// Gaps up to this position have been counted in the head.
        gaps_reported: u64,
    },
    /// It reads a stream, as one message to a line, with no head.
    Pipe {
        stream: StreamKey,
        /// The client will send no more, so the output ends once its calls have.
        is_input_closed: bool,
    },
}

pub(crate) struct Exchange {
    state: State,
    /// `None` once the host has it.
    head: Option<ResponseHead>,
    rules: Rules,
    /// Whether its request runs no handler, so that the client may be told to send it again.
    is_repeatable: bool,

    /// What goes out ahead of any stream: a body, or events that are not in the log. While the form is undecided,
    /// these are the responses so far, one to a line.
    bytes: Vec<u8>,
    sent: usize,
    buffered: Charge,

    last_output: Time,
    /// When to close early, for the client to poll or to bring a new token, or when to end a pipe's calls.
    close_at: Time,
    alarm: Alarm,
}

/// What an exchange is.
impl Exchange {
    /// An exchange that sends `head` and nothing else, until it is given more.
    pub(crate) fn new(
        cx: &mut Context,
        id: ExchangeId,
        holder: Holder,
        head: Option<ResponseHead>,
    ) -> Self {
        Self {
            state: State::Complete,
            head,
            rules: Dialect::Sessionless.rules(Version::LATEST_HANDSHAKE),
            is_repeatable: false,
            bytes: Vec::new(),
            sent: 0,
            buffered: cx
                .budget
                .open(holder, AccountOwner::Exchange(id), SharedLimit::Buffered),
            last_output: cx.now,
            close_at: Time::NEVER,
            alarm: Alarm::default(),
        }
    }

    #[inline]
    pub(crate) fn state(&self) -> &State {
        &self.state
    }

    pub(crate) fn rules(&self) -> Rules {
        self.rules
    }

    pub(crate) fn is_repeatable(&self) -> bool {
        self.is_repeatable
    }

    /// Its head, until the host has that.
    pub(crate) fn head(&self) -> Option<&ResponseHead> {
        self.head.as_ref()
    }

    /// The stream that it holds.
    pub(crate) fn stream(&self) -> Option<StreamKey> {
        match self.state {
            State::Undecided { stream, .. }
            | State::Events { stream, .. }
            | State::Pipe { stream, .. } => Some(stream),
            State::Complete => None,
        }
    }

    /// The forms that its client takes, while the form is undecided.
    #[inline]
    pub(crate) fn undecided(&self) -> Option<Accept> {
        match self.state {
            State::Undecided { accept, .. } => Some(accept),
            _ => None,
        }
    }

    /// How many bytes it holds, apart from its stream's.
    pub(crate) fn len(&self) -> usize {
        self.bytes.len()
    }

    pub(crate) fn close_at(&self) -> Time {
        self.close_at
    }

    /// When an undecided exchange becomes an event stream, though nothing has been sent.
    pub(crate) fn stream_at(&self, limits: &Limits) -> Time {
        if !self.undecided().is_some_and(|accept| accept.prefers_sse()) {
            return Time::NEVER;
        }
        // Only a resumable stream gains from an early start. In 2026-07-28 it would also fix the status.
        let patience = if self.rules.resumable {
            limits.json_reply_time
        } else {
            limits.keep_alive
        };
        self.close_at.min(self.last_output + patience)
    }

    /// When a quiet event stream gets a comment.
    pub(crate) fn keep_alive_at(&self, limits: &Limits) -> Time {
        self.last_output + limits.keep_alive
    }
}

/// Its transitions.
impl Exchange {
    /// Says that its request is served, with this status and under these rules.
    pub(crate) fn start(&mut self, cx: &mut Context, status: u16, rules: Rules) {
        self.state = State::Complete;
        self.rules = rules;
        self.last_output = cx.now;
        self.set_status(status);
        self.recount(cx);
        if let Some(age) = cx.config().max_connection_age {
            self.close_for_polling(cx.now + age);
        }
    }

    /// Lets it wait for the responses of the calls on `stream`.
    pub(crate) fn await_calls(&mut self, stream: StreamKey, accept: Accept, is_batch: bool) {
        self.set_status(200);
        self.state = State::Undecided {
            stream,
            accept,
            is_batch,
        };
    }

    /// Keeps a response for a JSON body, if that is still the better form. Returns whether it did.
    pub(crate) fn keep_for_json(
        &mut self,
        cx: &mut Context,
        spare: &mut SpareBuffers,
        line: &mut Vec<u8>,
        error_code: Option<i64>,
    ) -> bool {
        let State::Undecided {
            accept, is_batch, ..
        } = self.state
        else {
            return false;
        };
        let status = match error_code {
            Some(code) if self.rules.mirrors_headers => stateless_status(code),
            _ => 200,
        };
        // A large reply is the likeliest to be cut, and only a primed stream can be resumed before its first event.
        // A large batch gains from a stream too, since its responses need not all be held at once.
        let is_large = self.bytes.len() + line.len() - 1 > cx.limits().json_reply_bytes;
        let gains_from_stream = is_large && (self.rules.priming || is_batch);
        if status == 200 && accept.prefers_sse() && (!accept.json || gains_from_stream) {
            return false;
        }
        self.set_status(status);
        if self.bytes.is_empty() {
            self.bytes = std::mem::replace(line, spare.take());
        } else {
            self.bytes.extend_from_slice(line);
        }
        self.recount(cx);
        true
    }

    /// Makes a JSON body of the responses that it has kept. It still has to let go of its stream.
    pub(crate) fn finish_json(&mut self, cx: &mut Context) {
        let is_batch = matches!(self.state, State::Undecided { is_batch: true, .. });
        // With every call cancelled there is nothing to say, and only a stream may end without a response.
        if self.bytes.pop().is_none() {
            return self.set_content(Content::EventStream);
        }
        if is_batch {
            let line_feeds: Vec<usize> = memchr::memchr_iter(b'\n', &self.bytes).collect();
            for at in line_feeds {
                self.bytes[at] = b',';
            }
            self.bytes.insert(0, b'[');
            self.bytes.push(b']');
        }
        self.set_content(Content::Json(self.bytes.len()));
        self.recount(cx);
    }

    /// Makes it an event stream, and gives back the responses that it had kept for JSON.
    pub(crate) fn start_events(
        &mut self,
        cx: &mut Context,
        stream: StreamKey,
        writer: EventWriter,
        gaps_reported: u64,
    ) -> Vec<u8> {
        self.state = State::Events {
            stream,
            writer,
            gaps_reported,
        };
        self.set_content(Content::EventStream);
        let kept = std::mem::take(&mut self.bytes);
        self.recount(cx);
        kept
    }

    /// Gives no IDs to the rest of its events.
    pub(crate) fn drop_event_ids(&mut self) {
        if let State::Events { writer, .. } = &mut self.state {
            *writer = EventWriter::default();
        }
    }

    pub(crate) fn start_pipe(&mut self, stream: StreamKey, rules: Rules) {
        self.rules = rules;
        self.state = State::Pipe {
            stream,
            is_input_closed: false,
        };
    }

    /// Says that a pipe's client will send no more. Its calls have until `deadline`.
    pub(crate) fn close_input(&mut self, deadline: Time) {
        if let State::Pipe {
            is_input_closed, ..
        } = &mut self.state
            && !*is_input_closed
        {
            *is_input_closed = true;
            self.close_at = deadline;
        }
    }

    /// Lets go of its stream, so that it ends once its own bytes are out.
    pub(crate) fn take_stream(&mut self) -> Option<StreamKey> {
        let stream = self.stream()?;
        self.state = State::Complete;
        Some(stream)
    }

    /// Puts another response in the place of all that it has yet to send. If its head has gone out, it only ends.
    /// It must hold no stream.
    pub(crate) fn replace(&mut self, cx: &mut Context, mut head: ResponseHead, body: Vec<u8>) {
        self.state = State::Complete;
        if let Some(old) = &self.head {
            for (name, value) in old.headers() {
                let is_for_cors = name.starts_with("access-control-") || name == "vary";
                if is_for_cors {
                    head.add(name, value.to_owned());
                }
            }
            self.head = Some(head);
            self.bytes = body;
        }
        self.recount(cx);
    }

    /// Drops the bytes that it has yet to send, so that its response is cut short. Returns how many it held.
    pub(crate) fn discard_bytes(&mut self, cx: &mut Context) -> usize {
        let held = self.buffered.amount();
        self.bytes = Vec::new();
        self.sent = 0;
        self.recount(cx);
        held
    }

    pub(crate) fn release(mut self, cx: &mut Context, id: ExchangeId, spare: &mut SpareBuffers) {
        cx.timers.clear(&mut self.alarm, Timer::Exchange(id));
        cx.budget.release(self.buffered);
        cx.events.stop_waiting(id);
        cx.journal.stop_holding(id);
        spare.put(self.bytes);
    }
}

/// Its head and its deadlines.
impl Exchange {
    pub(crate) fn add_header(&mut self, name: &'static str, value: String) {
        if let Some(head) = &mut self.head {
            head.add(name, value);
        }
    }

    pub(crate) fn remove_header(&mut self, name: &str) {
        if let Some(head) = &mut self.head {
            head.remove(name);
        }
    }

    pub(crate) fn allow_repeat(&mut self) {
        self.is_repeatable = true;
    }

    /// Closes the connection no later than `time`, if its client knows to come back.
    pub(crate) fn close_for_polling(&mut self, time: Time) {
        if self.rules.priming {
            self.close_by(time);
        }
    }

    /// Closes the connection no later than `time`, if it is an event stream by then.
    pub(crate) fn close_by(&mut self, time: Time) {
        self.close_at = self.close_at.min(time);
    }

    /// Tells the host to poll again at `deadline`, or as soon as there is output.
    pub(crate) fn wait(&mut self, cx: &mut Context, id: ExchangeId, deadline: Time) {
        cx.events.start_waiting(id);
        cx.timers
            .set(&mut self.alarm, Timer::Exchange(id), deadline);
    }

    pub(crate) fn handle_timeout(&mut self, cx: &mut Context, id: ExchangeId) {
        cx.timers.clear(&mut self.alarm, Timer::Exchange(id));
        cx.events.wake(id);
    }

    fn set_status(&mut self, status: u16) {
        if let Some(head) = &mut self.head {
            head.set_status(status);
        }
    }

    fn set_content(&mut self, content: Content) {
        if let Some(head) = &mut self.head {
            head.set_content(content);
        }
    }
}

/// Its output.
impl Exchange {
    /// Adds events that go out ahead of the stream's own.
    pub(crate) fn write_ahead(&mut self, write: impl FnOnce(&EventWriter, &mut Vec<u8>)) {
        if let State::Events { writer, .. } = &self.state {
            write(writer, &mut self.bytes);
        }
    }

    pub(crate) fn take_head(&mut self) -> Option<ResponseHead> {
        self.head.take()
    }

    /// Appends up to `max` of its own bytes to `out`. Returns whether that was all of them.
    pub(crate) fn write_bytes(&mut self, out: &mut Vec<u8>, max: usize) -> bool {
        let end = self.bytes.len().min(self.sent + max);
        out.extend_from_slice(&self.bytes[self.sent..end]);
        self.sent = end;
        end == self.bytes.len()
    }

    /// Appends a piece of its stream to `out`, framed as its state demands.
    #[inline]
    pub(crate) fn write_piece(&self, out: &mut Vec<u8>, piece: Piece<'_>) {
        match &self.state {
            State::Events { writer, .. } => writer.message(out, piece),
            _ => out.extend_from_slice(piece.bytes),
        }
    }

    pub(crate) fn note_output(&mut self, now: Time) {
        self.last_output = now;
    }

    fn recount(&mut self, cx: &mut Context) {
        cx.budget.set(&mut self.buffered, self.bytes.len());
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
