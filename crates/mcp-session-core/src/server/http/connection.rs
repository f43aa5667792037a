//! One HTTP/1.1 connection: bytes in, admitted requests out, and their responses back as bytes.

use std::net::SocketAddr;
use std::time::Duration;

use super::chunked::Chunked;
use super::framing::{self, Date, Framing};
use super::{RequestHead, Response};
use crate::json::JsonWriter;
use crate::server::{
    Admitted, Caller, Endpoint, ExchangeId, Gate, Limits, Output, Reason, Refusal, Screened,
};
use crate::{Time, is_token};

/// How long the rest of a refused request is read and dropped, so that the refusal is not lost to a reset.
pub const LINGER: Duration = Duration::from_secs(5);
/// An idle connection keeps its last head's memory for the next one, unless it is larger than this.
const REUSED_HEAD_BYTES: usize = 2048;

/// What a [`Connection`] needs next.
#[derive(Debug)]
#[allow(
    clippy::large_enum_variant,
    reason = "boxing the request would cost every call an allocation"
)]
pub enum Step {
    /// Send the output, then [`Connection::receive`] more. Step again at [`Connection::deadline`] even if
    /// nothing came.
    Read,
    /// A request for the endpoint has passed the gate, and its body is unread. Call
    /// [`Connection::identify`] or [`Connection::respond`].
    Authenticate(RequestHead),
    /// A request for another path, with its body. Call [`Connection::respond`] or [`Connection::refuse`].
    OtherPath(RequestHead, Vec<u8>),
    /// Hand this to an [`Endpoint`], then call [`Connection::pull`] or [`Connection::refuse`].
    Admitted(Admitted),
    /// The request was turned away, and the output says so. Step again.
    Refused(Refusal),
    /// One of the calls above is still owed.
    Wait,
    /// Send the output, then close.
    Close,
}

#[derive(Debug)]
enum State {
    Head {
        searched: usize,
    },
    Authenticating,
    /// `caller` is `None` for another path.
    Body {
        caller: Option<Caller>,
        chunks: Option<Box<Chunked>>,
    },
    Responding {
        chunked: bool,
    },
    Closed,
}

/// The state of one HTTP/1.1 connection. [`Server`](crate::server::Server) keeps these for a host that
/// has one thread.
pub struct Connection {
    peer: Option<SocketAddr>,
    state: State,
    input: Vec<u8>,
    consumed: usize,
    head: Option<RequestHead>,
    framing: Framing,
    body_unread: bool,
    /// When the wait that [`Self::deadline`] bounds began.
    since: Time,
    /// It has served a request, and the next has not begun.
    reused: bool,
    last_request: bool,
    date: Date,
}

impl Connection {
    /// A connection that has just been accepted.
    pub fn new(now: Time, peer: Option<SocketAddr>) -> Self {
        Self {
            peer,
            state: State::Head { searched: 0 },
            input: Vec::new(),
            consumed: 0,
            head: None,
            framing: Framing::default(),
            body_unread: false,
            since: now,
            reused: false,
            last_request: false,
            date: Date::default(),
        }
    }

    /// The other end, if it is known.
    pub fn peer(&self) -> Option<SocketAddr> {
        self.peer
    }

    /// When the request being read times out.
    pub fn deadline(&self, limits: &Limits) -> Option<Time> {
        let patience = match self.state {
            State::Head { .. } if self.reused && self.is_idle() => limits.idle_connection_timeout,
            State::Head { .. } => limits.head_timeout,
            State::Body { .. } => limits.body_timeout,
            _ => return None,
        };
        Some(self.since + patience)
    }

    /// Whether no request has begun.
    pub fn is_idle(&self) -> bool {
        matches!(self.state, State::Head { .. }) && self.unread().is_empty()
    }

    /// False while the requests pipelined behind the current one fill their buffer.
    pub fn wants_input(&self, limits: &Limits) -> bool {
        matches!(self.state, State::Head { .. } | State::Body { .. })
            || self.unread().len() < limits.head_bytes
    }

    /// Whether the peer may still be sending. Closing at once would reset the connection, which can
    /// destroy the response: shut the writing side, and read for a little longer.
    pub fn should_linger(&self) -> bool {
        self.body_unread
    }

    /// The bytes held for requests that are still being read.
    pub fn buffered(&self) -> usize {
        match &self.state {
            State::Body {
                chunks: Some(chunks),
                ..
            } => self.unread().len() + chunks.body.len(),
            _ => self.unread().len(),
        }
    }

    /// The input buffer while it holds nothing, so that a host can lend one from a pool and take it back.
    pub fn spare_buffer(&mut self) -> Option<&mut Vec<u8>> {
        self.unread().is_empty().then(|| {
            self.consumed = 0;
            self.input.clear();
            &mut self.input
        })
    }

    /// Takes bytes from the peer.
    pub fn receive(&mut self, now: Time, bytes: &[u8]) {
        match self.state {
            State::Closed => return,
            State::Body { .. } => self.since = now,
            _ if self.reused && self.is_idle() => (self.since, self.reused) = (now, false),
            _ => {}
        }
        self.input.drain(..std::mem::take(&mut self.consumed));
        self.input.extend_from_slice(bytes);
    }

    /// Answers [`Step::Authenticate`] for a host that switches protocols: gives the bytes after the head.
    pub fn upgrade(&mut self) -> Vec<u8> {
        (self.state, self.head) = (State::Closed, None);
        std::mem::take(&mut self.input).split_off(std::mem::take(&mut self.consumed))
    }

    /// Makes the current request the last one. A connection that is between requests closes at once.
    pub fn shut_down(&mut self) {
        self.last_request = true;
    }

    /// Advances as far as the input allows. `buffered` is the whole server's
    /// [`Usage::buffered_bytes`](crate::server::Usage::buffered_bytes).
    pub fn step(&mut self, now: Time, gate: &Gate, buffered: usize, out: &mut Vec<u8>) -> Step {
        self.advance(now, gate, buffered, out)
            .unwrap_or_else(|refusal| {
                self.refuse(now, gate, &refusal, out);
                Step::Refused(refusal)
            })
    }

    /// Answers [`Step::Authenticate`]: the request is `caller`'s, and its body is wanted.
    pub fn identify(&mut self, now: Time, caller: Caller, out: &mut Vec<u8>) {
        if matches!(self.state, State::Authenticating) {
            self.want_body(
                now,
                Some(Caller {
                    peer: caller.peer.or(self.peer),
                    ..caller
                }),
                out,
            );
        }
    }

    /// Answers the current request with `refusal`.
    pub fn refuse(&mut self, now: Time, gate: &Gate, refusal: &Refusal, out: &mut Vec<u8>) {
        if matches!(self.state, State::Head { .. }) {
            (self.head, self.framing, self.body_unread) = (None, Framing::default(), true);
            self.state = State::Responding { chunked: false };
        }
        self.framing.keep_alive &= refusal.reason() != Reason::Framing;
        self.respond(now, gate, refusal.response(), out);
    }

    /// Answers the current request with `response`.
    pub fn respond(&mut self, now: Time, gate: &Gate, mut response: Response, out: &mut Vec<u8>) {
        if matches!(self.state, State::Head { .. } | State::Closed) {
            return;
        }
        if let Some(head) = &self.head {
            gate.allow_origin(head, &mut response.head);
        }
        // Whether an unread body has arrived depends on timing, and the output must not.
        self.framing.keep_alive &= !self.body_unread && !self.last_request;
        self.framing
            .write_head(&response.head, now, &mut self.date, out);
        if !self.framing.head_only {
            out.extend_from_slice(&response.body);
        }
        self.finish(now);
    }

    /// Appends what `exchange` has ready, and says whether the response has ended. If it has not, pull
    /// again once the output is sent, or, if there was none, at the next
    /// [`Event::Output`](crate::server::Event::Output).
    pub fn pull(
        &mut self,
        now: Time,
        endpoint: &mut Endpoint,
        exchange: ExchangeId,
        out: &mut Vec<u8>,
    ) -> bool {
        while let State::Responding { chunked } = self.state {
            let mut poll = |out: &mut Vec<u8>| endpoint.poll_output(now, exchange, out);
            match if chunked {
                framing::chunk(out, poll)
            } else {
                poll(out)
            } {
                Output::Head(head) => {
                    self.framing.keep_alive &= !self.last_request;
                    self.framing.write_head(&head, now, &mut self.date, out);
                    if head.content_length().is_none() {
                        // A stream can last for days.
                        self.head = None;
                        self.state = State::Responding {
                            chunked: !self.framing.http_1_0,
                        };
                    }
                }
                Output::More | Output::Pending => return false,
                Output::End => {
                    if chunked {
                        out.text("0\r\n\r\n");
                    }
                    self.finish(now);
                }
            }
        }
        true
    }

    fn advance(
        &mut self,
        now: Time,
        gate: &Gate,
        buffered: usize,
        out: &mut Vec<u8>,
    ) -> Result<Step, Refusal> {
        let limits = &gate.config().limits;
        loop {
            let step = match self.state {
                State::Head { .. } if self.last_request && self.reused && self.is_idle() => {
                    Some(Step::Close)
                }
                State::Head { searched } => self.read_head(now, gate, searched, out)?,
                State::Body { .. } => Some(self.read_body(now, gate)?),
                State::Authenticating | State::Responding { .. } => Some(Step::Wait),
                State::Closed => Some(Step::Close),
            };
            let late = || {
                self.deadline(limits)
                    .is_some_and(|deadline| deadline <= now)
            };
            return match step {
                None => continue,
                Some(Step::Read) if late() && self.is_idle() => {
                    self.state = State::Closed;
                    Ok(Step::Close)
                }
                Some(Step::Read) if late() => Err(Refusal::timed_out()),
                Some(Step::Read) => gate
                    .check_buffered(self.buffered(), buffered)
                    .map(|()| Step::Read),
                Some(step) => Ok(step),
            };
        }
    }

    fn read_head(
        &mut self,
        now: Time,
        gate: &Gate,
        searched: usize,
        out: &mut Vec<u8>,
    ) -> Result<Option<Step>, Refusal> {
        let limits = &gate.config().limits;
        // Some clients follow a body with a line break.
        self.consumed += self
            .unread()
            .iter()
            .take_while(|byte| matches!(byte, b'\r' | b'\n'))
            .count();
        let input = &self.input[self.consumed..];
        if input
            .first()
            .is_some_and(|&byte| !is_token(char::from(byte).encode_utf8(&mut [0; 2])))
        {
            return Err(Reason::Framing.because(
                "the request is not HTTP/1.1: is the URL https, where this port is http?",
            ));
        }
        let input = &input[..input.len().min(limits.head_bytes)];
        if input.is_empty() && limits.head_bytes > 0 {
            return Ok(Some(Step::Read));
        }
        let head = self.head.get_or_insert_default();
        // A head nearly always arrives whole. One that does not is searched for its end, which can pick up
        // where it stopped, and is judged only then: the verdict must not depend on how it was split.
        let whole = (searched == 0)
            .then(|| framing::parse_head(input, head).ok())
            .flatten();
        let len;
        (self.framing, len) = match whole.ok_or_else(|| framing::head_len(input, searched)) {
            Ok(parsed) => parsed,
            Err(Some(len)) => framing::parse_head(&input[..len], head)?,
            Err(None) if input.len() == limits.head_bytes => {
                return Err(Refusal::head_too_large(
                    limits.head_bytes,
                    !input.contains(&b'\n'),
                ));
            }
            Err(None) => {
                self.state = State::Head {
                    searched: input.len(),
                };
                return Ok(Some(Step::Read));
            }
        };
        self.consumed += len;
        self.body_unread = self.framing.body_len != Some(0);
        self.state = State::Authenticating;
        match gate.screen(head, self.framing.body_len)? {
            Screened::Endpoint => return Ok(Some(Step::Authenticate(head.clone()))),
            Screened::OtherPath => self.want_body(now, None, out),
            Screened::Preflight(response) => self.respond(now, gate, response, out),
        }
        Ok(None)
    }

    fn want_body(&mut self, now: Time, caller: Option<Caller>, out: &mut Vec<u8>) {
        if self.framing.expects_continue && self.body_unread {
            out.text("HTTP/1.1 100 Continue\r\n\r\n");
        }
        self.since = now;
        self.state = State::Body {
            caller,
            chunks: self.framing.body_len.is_none().then(Box::default),
        };
    }

    fn read_body(&mut self, now: Time, gate: &Gate) -> Result<Step, Refusal> {
        let (State::Body { caller, chunks }, Some(head)) = (&mut self.state, &self.head) else {
            return Ok(Step::Wait);
        };
        let input = &self.input[self.consumed..];
        let body = match chunks {
            Some(chunks) => {
                let check_len = |len| {
                    if caller.is_some() {
                        gate.check_body(len, 0)
                    } else {
                        gate.check_other_body(len)
                    }
                };
                self.consumed += chunks.decode(input, &gate.config().limits, check_len)?;
                chunks.is_done().then_some(&chunks.body[..])
            }
            None => input
                .get(..self.framing.body_len.unwrap_or(0))
                .inspect(|body| self.consumed += body.len()),
        };
        let Some(body) = body else {
            return Ok(Step::Read);
        };
        let step = match caller.take() {
            Some(caller) => gate
                .admit(now, head.clone(), body, caller)
                .map(Step::Admitted),
            None => Ok(Step::OtherPath(head.clone(), body.to_vec())),
        };
        self.body_unread = false;
        self.state = State::Responding { chunked: false };
        step
    }

    fn finish(&mut self, now: Time) {
        self.head.take_if(|head| head.len() > REUSED_HEAD_BYTES);
        (self.since, self.reused) = (now, self.unread().is_empty());
        self.state = State::Head { searched: 0 };
        if !self.framing.keep_alive {
            // What will never be served must not count against the buffer budget while the connection lingers.
            self.body_unread |= !self.unread().is_empty();
            (self.state, self.input, self.consumed) = (State::Closed, Vec::new(), 0);
        }
    }

    fn unread(&self) -> &[u8] {
        &self.input[self.consumed..]
    }
}

impl std::fmt::Debug for Connection {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("Connection")
            .field("peer", &self.peer)
            .finish_non_exhaustive()
    }
}
