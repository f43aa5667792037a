//! One HTTP/1.1 connection: bytes in, admitted requests out, and their responses back as bytes.
//!
//! Every rule of a connection stands here: its deadlines, when it stays open, how it closes, and
//! what a shutdown means for it. A host only moves bytes, and does what [`Connection::step`] says.

use std::net::SocketAddr;
use std::time::Duration;

use super::buffer::Buffer;
use super::chunked::Chunked;
use super::framing::{self, Date, Framing};
use super::{RequestHead, Response, ResponseHead};
use crate::json::JsonWriter;
use crate::server::{
    Admitted, Caller, Gate, Holder, Limits, Output, Phase, Reason, Received, Refusal, Screened,
    SharedLimit, Unidentified, Upgrade, Upload,
};
use crate::{Grace, Time};

/// How long the rest of a refused request is read and dropped, so that the refusal is not lost to
/// a reset.
pub const LINGER: Duration = Duration::from_secs(5);
/// How long a peer has to read a piece of output, before others may claim the memory.
const READING_TIME: Duration = Duration::from_secs(1);
/// An idle connection keeps its last head for the next one, unless it is larger than this. A head takes twice
/// its length, so this leaves room for an access token of about 1 KiB.
const REUSED_HEAD_BYTES: usize = 4096;

/// What a [`Connection`] needs next. Step again once that is done, and at [`Connection::deadline`]
/// in any case.
#[derive(Debug)]
pub enum Step {
    /// Read from the socket, and give the bytes to [`Connection::receive`].
    Read,
    /// Write [`Connection::output`], and report it with [`Connection::handle_written`].
    Write,
    /// A request for the endpoint has passed the gate, and its body is unread. Call
    /// [`Connection::identify`] or [`Connection::respond`].
    Authenticate(RequestHead),
    /// A request for another path, with its body. Call [`Connection::respond`] or
    /// [`Connection::refuse`].
    OtherPath(RequestHead, Vec<u8>),
    /// Hand this to an endpoint, then call [`Connection::pull`] or [`Connection::refuse`].
    Admitted(Box<Admitted>),
    /// One of the three steps above is not finished. Meanwhile, read while
    /// [`Connection::wants_input`], so that a peer that leaves is noticed.
    Wait,
    /// A request was turned away, and the output says so. Its head is given if it had one. Whatever
    /// the host still owed it is no longer wanted.
    Refused(Option<RequestHead>, Refusal),
    /// A browser's preflight was answered with this head, and the output has it. This is for the log.
    Preflight(RequestHead, ResponseHead),
    /// Shut the socket's writing side, and go on. The peer may still be sending, and closing now
    /// would reset the connection, which can destroy the response.
    CloseWrite,
    /// Close the socket.
    Close,
}

enum State {
    /// A response has ended, and the next request has not begun.
    Idle,
    /// A head is arriving. So many bytes of it are known to hold no end.
    Head {
        searched: usize,
    },
    /// The host has been asked who sent the request.
    Authenticating(Unidentified),
    /// A body is arriving. `chunks` is `None` if its length is declared.
    Body {
        upload: Upload,
        chunks: Option<Box<Chunked>>,
    },
    /// The host has been asked to answer a request for another path.
    Answering,
    /// The request is with the endpoint.
    Responding(ResponseBody),
    /// The last response is being written.
    Closing,
    /// The writing side is shut, and input is dropped.
    Lingering,
    Closed,
}

/// How the body of the endpoint's response is delimited.
#[derive(Clone, Copy, PartialEq, Eq)]
enum ResponseBody {
    /// The head has not come yet.
    Unknown,
    /// So many bytes are still owed.
    Sized(usize),
    Chunked,
    /// An HTTP/1.0 peer cannot read chunks, so its stream ends with the connection.
    UntilClose,
}

/// The state of one HTTP/1.1 connection. [`Server`](crate::server::Server) keeps these for a host
/// that has one thread.
pub struct Connection {
    peer: Option<SocketAddr>,
    /// Who sent the last request that was authenticated, or else the peer's address.
    holder: Holder,
    state: State,
    phase: Phase,
    input: Buffer,
    output: Buffer,
    head: Option<RequestHead>,
    framing: Framing,
    /// Whether the peer may still be sending the current request.
    body_unread: bool,
    /// When the state began, or a body last made progress.
    since: Time,
    /// When the output last made progress.
    last_write: Time,
    /// When the peer's time for the current output ends. `None` once it has.
    read_by: Option<Time>,
    grace: Grace,
    date: Date,
}

impl Connection {
    /// A connection that has just been accepted.
    pub fn new(now: Time, peer: Option<SocketAddr>) -> Self {
        Self {
            peer,
            holder: Holder::new(None, peer.map(|peer| peer.ip())),
            state: State::Head { searched: 0 },
            phase: Phase::Serving,
            input: Buffer::default(),
            output: Buffer::default(),
            head: None,
            framing: Framing::default(),
            body_unread: false,
            since: now,
            last_write: now,
            read_by: None,
            grace: Grace::default(),
            date: Date::default(),
        }
    }

    // Getters.

    /// Whom the connection and its buffers count against.
    pub fn holder(&self) -> &Holder {
        &self.holder
    }

    /// The bytes to write next.
    #[inline]
    pub fn output(&self) -> &[u8] {
        self.output.bytes()
    }

    /// When to [step](Self::step) even if nothing happens.
    pub fn deadline(&self, limits: &Limits) -> Option<Time> {
        let deadline = self.grace.extend(self.plain_deadline(limits)?);
        match self.read_by {
            Some(read_by) if !self.output.is_empty() => Some(deadline.min(read_by)),
            _ => Some(deadline),
        }
    }

    /// Whether closing would cut no request and no response.
    pub fn is_idle(&self) -> bool {
        matches!(self.state, State::Idle | State::Head { .. })
            && self.input.is_empty()
            && self.output.is_empty()
    }

    /// False while the requests pipelined behind the current one fill their buffer.
    pub fn wants_input(&self, limits: &Limits) -> bool {
        let is_reading = matches!(self.state, State::Head { .. } | State::Body { .. });
        is_reading && self.output.is_empty() || self.input.len() < limits.head_bytes.max(1)
    }

    /// The bytes that are held: of requests that are being read, and of unwritten output.
    #[inline]
    pub fn buffered(&self) -> usize {
        let in_upload = match &self.state {
            State::Body { upload, .. } => upload.buffered(),
            _ => 0,
        };
        self.input.len() + in_upload + self.output.len()
    }

    /// The part of [`Self::buffered`] for which it may be [evicted](Self::evict). New output is left
    /// out, or a client could be cut off again and again before it had read anything.
    #[inline]
    pub fn evictable_bytes(&self) -> usize {
        match self.read_by {
            Some(_) => self.buffered() - self.output.len(),
            None => self.buffered(),
        }
    }

    // Inputs.

    /// Takes bytes from the peer.
    pub fn receive(&mut self, now: Time, bytes: &[u8]) {
        match self.state {
            State::Closing => {
                self.body_unread = true;
                return;
            }
            State::Lingering | State::Closed => return,
            State::Idle => self.enter(now, State::Head { searched: 0 }),
            State::Body { .. } => self.since = now,
            _ => {}
        }
        self.input.back().extend_from_slice(bytes);
    }

    /// Says that the first `len` bytes of [`Self::output`] have been written.
    #[inline]
    pub fn handle_written(&mut self, now: Time, len: usize) {
        if len == 0 || self.output.is_empty() {
            return;
        }
        self.output.consume(len);
        self.last_write = now;
        // The peer cannot be blamed for a silence while it waited for this output.
        self.since = now;
    }

    /// Says how far the server's shutdown has come.
    #[inline]
    pub fn set_phase(&mut self, phase: Phase) {
        self.phase = phase;
    }

    // Commands.

    /// Answers [`Step::Authenticate`]: the request is `caller`'s, and its body is wanted.
    pub fn identify(&mut self, now: Time, gate: &Gate, mut caller: Caller) {
        match std::mem::replace(&mut self.state, State::Closed) {
            State::Authenticating(request) => {
                caller.peer = caller.peer.or(self.peer);
                self.holder = gate.holder_of(request.head(), &caller);
                self.want_body(now, request.identify(gate, caller));
            }
            other => self.state = other,
        }
    }

    /// Checks a request that [wants a WebSocket](RequestHead::wants_websocket), in place of
    /// [`Self::identify`]. Then either [refuse](Self::refuse) it, or [switch](Self::switch).
    pub fn upgrade(&self, mut caller: Caller) -> Result<Upgrade, Refusal> {
        let State::Authenticating(request) = &self.state else {
            return Err(Reason::Upgrade.because("no request is waiting for an upgrade"));
        };
        caller.peer = caller.peer.or(self.peer);
        request.upgrade(caller)
    }

    /// Leaves HTTP for another protocol, and gives the bytes that came after the request's head.
    pub fn switch(&mut self) -> Vec<u8> {
        let rest = self.input.bytes().to_vec();
        self.close();
        rest
    }

    /// Answers the current request with `refusal`. With no request, this turns the connection away.
    pub fn refuse(&mut self, now: Time, gate: &Gate, refusal: &Refusal) {
        if matches!(self.state, State::Idle | State::Head { .. }) {
            self.head = None;
            self.framing = Framing::default();
            self.body_unread = true;
            self.state = State::Answering;
        }
        // After a hook's time-out, its late answer must not be taken for that of the next request.
        if matches!(refusal.reason(), Reason::Framing | Reason::HookTimeout) {
            self.framing.close_after_response();
        }
        self.respond(now, gate, refusal.response());
    }

    /// Answers the current request with `response`, unless its response has begun.
    pub fn respond(&mut self, now: Time, gate: &Gate, mut response: Response) {
        if !self.owes_response() {
            return;
        }
        if let Some(head) = &self.head {
            response = gate.reply_to(head, response);
        }
        // Whether an unread body has arrived depends on timing, and the output must not.
        if self.body_unread || self.phase != Phase::Serving {
            self.framing.close_after_response();
        }
        self.start_writing(now);
        let out = self.output.back();
        self.framing
            .write_head(&response.head, now, &mut self.date, out);
        if !self.framing.is_head_only() {
            out.extend_from_slice(&response.body);
        }
        self.finish(now);
    }

    /// Ends the connection, because others need what it holds of `limit`. A request that has not
    /// reached the endpoint is told so, by the refusal that this gives.
    pub fn evict(&mut self, now: Time, gate: &Gate, limit: SharedLimit) -> Option<Refusal> {
        let is_reading = matches!(
            self.state,
            State::Head { .. } | State::Authenticating(_) | State::Body { .. }
        );
        if !is_reading || self.is_idle() || !self.output.is_empty() {
            self.close();
            return None;
        }
        let refusal = Refusal::overloaded(limit.name());
        self.framing.close_after_response();
        self.refuse(now, gate, &refusal);
        Some(refusal)
    }

    /// Lends the connection memory for its input, if it has none.
    #[inline]
    pub fn supply_input(&mut self, lend: impl FnOnce() -> Vec<u8>) {
        self.input.supply(lend);
    }

    /// Lends the connection memory for its output, if it has none.
    #[inline]
    pub fn supply_output(&mut self, lend: impl FnOnce() -> Vec<u8>) {
        self.output.supply(lend);
    }

    /// Gives `take` the memory that the connection does not need. Call it ahead of a wait.
    #[inline]
    pub fn release_memory(&mut self, mut take: impl FnMut(Vec<u8>)) {
        for buffer in [&mut self.input, &mut self.output] {
            if let Some(memory) = buffer.release() {
                take(memory);
            }
        }
    }

    // Outputs.

    /// Advances as far as the input allows.
    pub fn step(&mut self, now: Time, gate: &Gate) -> Step {
        loop {
            match self.advance(now, gate) {
                Ok(Some(step)) => return step,
                Ok(None) => {}
                Err(refusal) => {
                    let has_head = !matches!(self.state, State::Head { .. });
                    let head = if has_head { self.head.clone() } else { None };
                    self.refuse(now, gate, &refusal);
                    return Step::Refused(head, refusal);
                }
            }
        }
    }

    /// Frames what the request's exchange has ready. `poll_output` stands for
    /// [`Endpoint::poll_output`](crate::server::Endpoint::poll_output) on that exchange.
    ///
    /// Gives true once the response has ended. Until then, pull at each [`Step::Wait`].
    pub fn pull(&mut self, now: Time, mut poll_output: impl FnMut(&mut Vec<u8>) -> Output) -> bool {
        self.start_writing(now);
        while let State::Responding(body) = &mut self.state {
            let out = self.output.back();
            let len_before = out.len();
            let output = match body {
                ResponseBody::Chunked => framing::chunk(out, &mut poll_output),
                _ => poll_output(out),
            };
            if let ResponseBody::Sized(owed) = body {
                *owed = owed.saturating_sub(out.len() - len_before);
            }
            match output {
                Output::Head(head) => {
                    if self.phase != Phase::Serving {
                        self.framing.close_after_response();
                    }
                    self.framing.write_head(&head, now, &mut self.date, out);
                    *body = match head.content_length() {
                        Some(len) => ResponseBody::Sized(len),
                        None if self.framing.is_http_1_0() => ResponseBody::UntilClose,
                        None => ResponseBody::Chunked,
                    };
                    if head.content_length().is_none() {
                        // A stream can last for days, and no longer needs its request.
                        self.head = None;
                    }
                }
                Output::More | Output::Pending => return false,
                Output::End => {
                    match body {
                        ResponseBody::Chunked => _ = out.text("0\r\n\r\n"),
                        ResponseBody::Sized(0) => {}
                        // Only a close tells the peer that the rest will not come.
                        _ => self.framing.close_after_response(),
                    }
                    self.finish(now);
                }
            }
        }
        true
    }

    /// Takes one step. `None` means that the state has changed, and there is more to do.
    #[inline]
    fn advance(&mut self, now: Time, gate: &Gate) -> Result<Option<Step>, Refusal> {
        if self.is_ended_by_shutdown() {
            self.close();
        }
        let step = match self.state {
            _ if !self.output.is_empty() => {
                self.read_by.take_if(|read_by| *read_by <= now);
                Step::Write
            }
            State::Idle | State::Lingering => Step::Read,
            State::Head { searched } => match self.read_head(now, gate, searched)? {
                Some(step) => step,
                None => return Ok(None),
            },
            State::Body { .. } => self.read_body(now, gate)?,
            State::Authenticating(_) | State::Answering | State::Responding(_) => Step::Wait,
            State::Closing if self.body_unread && self.phase < Phase::Drained => {
                self.enter(now, State::Lingering);
                Step::CloseWrite
            }
            State::Closing | State::Closed => Step::Close,
        };
        let is_waiting = matches!(step, Step::Read | Step::Write | Step::Wait);
        if is_waiting && self.is_late(now, &gate.config().limits) {
            return self.time_out(now, gate).map(Some);
        }
        Ok(Some(step))
    }

    fn is_ended_by_shutdown(&self) -> bool {
        match self.phase {
            Phase::Serving => false,
            // A new connection may bring an answer or a resume, so it gets one request.
            Phase::Draining => self.is_idle() && matches!(self.state, State::Idle),
            Phase::Drained => self.is_idle() || matches!(self.state, State::Lingering),
            Phase::Stopped => true,
        }
    }

    fn plain_deadline(&self, limits: &Limits) -> Option<Time> {
        if !self.output.is_empty() {
            return Some(self.last_write + limits.write_timeout);
        }
        let patience = match &self.state {
            State::Idle => limits.idle_connection_timeout,
            State::Head { .. } => limits.head_timeout,
            State::Authenticating(_) | State::Answering => limits.hook_timeout,
            State::Body { upload, .. } => upload.patience(limits),
            State::Lingering => LINGER,
            State::Responding(_) | State::Closing | State::Closed => return None,
        };
        Some(self.since + patience)
    }

    fn is_late(&mut self, now: Time, limits: &Limits) -> bool {
        self.plain_deadline(limits)
            .is_some_and(|deadline| self.grace.has_passed(now, deadline))
    }

    fn time_out(&mut self, now: Time, gate: &Gate) -> Result<Step, Refusal> {
        match &self.state {
            _ if !self.output.is_empty() => {}
            State::Head { .. } if !self.input.is_empty() => return Err(Refusal::timed_out()),
            State::Body { upload, .. } => return Err(upload.time_out(now, gate)),
            State::Authenticating(_) | State::Answering => return Err(Refusal::hook_timed_out()),
            _ => {}
        }
        self.close();
        Ok(Step::Close)
    }

    fn read_head(
        &mut self,
        now: Time,
        gate: &Gate,
        searched: usize,
    ) -> Result<Option<Step>, Refusal> {
        // Some clients follow a body with a line break.
        let is_line_break = |byte: &&u8| matches!(byte, b'\r' | b'\n');
        let line_breaks = self.input.bytes().iter().take_while(is_line_break).count();
        self.input.consume(line_breaks);
        if self.input.is_empty() {
            return Ok(Some(Step::Read));
        }
        let head = self.head.get_or_insert_default();
        let limit = gate.config().limits.head_bytes;
        let read = framing::read_head(self.input.bytes(), searched, limit, head, self.framing)?;
        let Some((framing, len)) = read else {
            self.state = State::Head {
                searched: self.input.len(),
            };
            return Ok(Some(Step::Read));
        };
        self.input.consume(len);
        self.framing = framing;
        self.body_unread = framing.body_len() != Some(0);
        self.state = State::Answering;
        match gate.screen(head, framing.body_len())? {
            Screened::Endpoint(request) => {
                let head = head.clone();
                self.enter(now, State::Authenticating(request));
                return Ok(Some(Step::Authenticate(head)));
            }
            Screened::OtherPath(upload) => self.want_body(now, upload),
            Screened::Preflight(response) => {
                let step = Step::Preflight(head.clone(), response.head.clone());
                self.respond(now, gate, response);
                return Ok(Some(step));
            }
        }
        Ok(None)
    }

    fn want_body(&mut self, now: Time, upload: Upload) {
        if self.framing.expects_continue() && self.body_unread {
            self.start_writing(now);
            self.output.back().text("HTTP/1.1 100 Continue\r\n\r\n");
        }
        let chunks = self.framing.body_len().is_none().then(Box::default);
        self.enter(now, State::Body { upload, chunks });
    }

    fn read_body(&mut self, now: Time, gate: &Gate) -> Result<Step, Refusal> {
        let State::Body { upload, chunks } = &mut self.state else {
            return Ok(Step::Wait);
        };
        let input = self.input.bytes();
        let last_len = match (chunks, self.framing.body_len()) {
            (Some(chunks), _) => {
                let used = chunks.decode(now, gate, input, upload)?;
                self.input.consume(used);
                if !chunks.is_done() {
                    return Ok(Step::Read);
                }
                0
            }
            (None, Some(owed)) if input.len() < owed => {
                // A body that will be kept stays in the input until it is whole, to spare a copy.
                if !upload.is_keeping() {
                    upload.push(now, gate, input)?;
                    self.framing.consume_body(input.len());
                    self.input.consume(usize::MAX);
                }
                return Ok(Step::Read);
            }
            (None, owed) => owed.unwrap_or(0),
        };
        // Whether the end of a body that is too large is reached depends on timing.
        self.body_unread = !upload.is_keeping();
        let responding = State::Responding(ResponseBody::Unknown);
        let State::Body { upload, .. } = std::mem::replace(&mut self.state, responding) else {
            return Ok(Step::Wait);
        };
        let received = upload.finish(now, gate, &self.input.bytes()[..last_len]);
        self.input.consume(last_len);
        match received? {
            Received::Admitted(request) => Ok(Step::Admitted(request)),
            Received::OtherPath(head, body) => {
                self.enter(now, State::Answering);
                Ok(Step::OtherPath(head, body))
            }
        }
    }

    fn owes_response(&self) -> bool {
        matches!(
            self.state,
            State::Authenticating(_)
                | State::Body { .. }
                | State::Answering
                | State::Responding(ResponseBody::Unknown)
        )
    }

    /// A write's time starts when there is something to write, however long the response took.
    fn start_writing(&mut self, now: Time) {
        if self.output.is_empty() {
            self.last_write = now;
            self.read_by = Some(now + READING_TIME);
        }
    }

    /// Ends a request whose whole response is in the output.
    fn finish(&mut self, now: Time) {
        self.head.take_if(|head| head.len() > REUSED_HEAD_BYTES);
        if !self.framing.keeps_alive() {
            // What will never be served must not count against the buffer budget.
            self.body_unread |= !self.input.is_empty();
            self.input = Buffer::default();
            self.enter(now, State::Closing);
        } else if self.input.is_empty() {
            self.enter(now, State::Idle);
        } else {
            self.enter(now, State::Head { searched: 0 });
        }
    }

    fn enter(&mut self, now: Time, state: State) {
        self.state = state;
        self.since = now;
    }

    fn close(&mut self) {
        self.state = State::Closed;
        self.input = Buffer::default();
        self.output = Buffer::default();
    }
}

impl std::fmt::Debug for Connection {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("Connection")
            .field("peer", &self.peer)
            .finish_non_exhaustive()
    }
}
