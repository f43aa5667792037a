//! The pipe transport: one channel that carries whole messages both ways.

use std::collections::{BTreeSet, VecDeque};
use std::sync::Arc;

use super::message::{self, number};
use super::transport::{Class, Directive, Outgoing, Report, Serial};
use super::{Config, Error, Trace, Transport};
use crate::jsonrpc::{Kind, Payload};
use crate::pipe::{Incoming, TruncatedEnvelope};
use crate::{Json, Time};

/// How many of the client's latest answers are remembered, to know them if the server logs them.
const REMEMBERED_ANSWERS: usize = 32;
/// The requests that a server may send.
const SERVER_METHODS: [&str; 4] = [
    "ping",
    "roots/list",
    "elicitation/create",
    "sampling/createMessage",
];

/// The transport of a [`PipeClient`](super::PipeClient).
pub struct Pipe {
    state: State,
    unsent: VecDeque<Unsent>,
    /// The requests that have been written, and have no outcome yet.
    unanswered: BTreeSet<Serial>,
    /// The IDs of the client's latest answers to the server.
    answered: VecDeque<Box<str>>,
    reports: VecDeque<Report>,
    traces: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum State {
    Open,
    /// The host sends what is left, and closes the channel.
    Closing,
    Closed,
}

struct Unsent {
    /// A cancellation has none, since nobody follows it.
    serial: Option<Serial>,
    message: Outgoing,
}

impl Pipe {
    pub(super) fn new(config: &Config) -> Self {
        Self {
            state: State::Open,
            unsent: VecDeque::new(),
            unanswered: BTreeSet::new(),
            answered: VecDeque::new(),
            reports: VecDeque::new(),
            traces: config.trace,
        }
    }

    pub(super) fn wants_to_send(&self) -> bool {
        !self.unsent.is_empty()
    }

    pub(super) fn is_closing(&self) -> bool {
        self.state != State::Open
    }

    pub(super) fn write_unsent(&mut self, out: &mut Vec<u8>) {
        while let Some(Unsent { serial, message }) = self.unsent.pop_front() {
            out.extend_from_slice(&message.body);
            out.push(b'\n');
            if self.traces {
                self.reports
                    .push_back(Report::Trace(Trace::sent(&message.body)));
            }
            let Some(serial) = serial else { continue };
            if message.class.has_response() {
                self.unanswered.insert(serial);
            } else if message.class == Class::Control {
                self.remember_answer(&message.body);
            }
            self.reports.push_back(Report::Delivered(serial));
        }
    }

    fn remember_answer(&mut self, answer: &[u8]) {
        if self.answered.len() == REMEMBERED_ANSWERS {
            self.answered.pop_front();
        }
        self.answered
            .extend(TruncatedEnvelope::of(answer).id(Kind::Response));
    }

    pub(super) fn handle_message(&mut self, incoming: Incoming<'_>) -> Result<(), Error> {
        let (error, truncated) = match incoming {
            Incoming::Message(line) => {
                if self.traces {
                    self.reports.push_back(Report::Trace(Trace::received(line)));
                }
                match message::parse(line).or_else(|error| self.behind_noise(line).ok_or(error)) {
                    Ok(payload) => {
                        self.reports.push_back(Report::Received {
                            payload,
                            origin: None,
                            is_stale: false,
                        });
                        return Ok(());
                    }
                    Err(error) => (error, TruncatedEnvelope::of(line)),
                }
            }
            Incoming::TooLarge(truncated) => {
                let fault = "it is larger than `max_message_bytes`";
                (Error::BadReply(fault.into()), truncated)
            }
        };
        let id = truncated.id(Kind::Response);
        if let Some(serial) = id.and_then(|id| number(Json::trusted(&id))) {
            self.reports
                .push_back(Report::Failed(serial, error.clone()));
        }
        Err(error)
    }

    /// The message at the end of a line that starts with something else, such as `Loading... `.
    fn behind_noise(&self, line: &[u8]) -> Option<Payload<Arc<str>>> {
        let (noise, text) = line.split_at(start_of_last_object(line)?);
        let names_version = |bytes| memchr::memmem::find(bytes, br#""jsonrpc""#).is_some();
        // Otherwise the object is a part of a broken message, or no message at all.
        if names_version(noise) || !names_version(text) {
            return None;
        }
        let payload = message::parse(text).ok()?;
        let message = payload.messages().first()?;
        // A server that logs its input to its output shows us our own messages behind a prefix.
        let is_our_own = match message.kind() {
            Kind::Request => !SERVER_METHODS.contains(&message.method()),
            Kind::Response => {
                let id = message.id()?;
                self.answered
                    .iter()
                    .any(|answered| Json::trusted(answered).same_id(id))
            }
            Kind::Notification => {
                matches!(
                    message.method(),
                    "notifications/initialized" | "notifications/cancelled"
                )
            }
        };
        (!is_our_own).then_some(payload)
    }

    /// The process has ended, and another takes its place.
    pub(super) fn handle_restart(&mut self, cause: &str) {
        let lost = Error::OutcomeUnknown(cause.into());
        self.reports.push_back(Report::SessionLost(lost.clone()));
        for serial in std::mem::take(&mut self.unanswered) {
            self.reports.push_back(Report::Failed(serial, lost.clone()));
        }
        let unsent = self.unsent.drain(..).filter_map(|unsent| unsent.serial);
        self.reports.extend(unsent.map(Report::Unsent));
        self.answered.clear();
    }

    pub(super) fn handle_closed(&mut self, cause: &str) {
        match std::mem::replace(&mut self.state, State::Closed) {
            State::Open => self.reports.push_back(Report::Broken(cause.into())),
            State::Closing => {}
            State::Closed => return,
        }
        self.unsent.clear();
        self.unanswered.clear();
        self.reports.push_back(Report::Closed);
    }

    fn cancel(&mut self, serial: Serial, notification: Vec<u8>) {
        if self.unanswered.remove(&serial) {
            self.unsent.push_back(Unsent {
                serial: None,
                message: Outgoing::control(notification),
            });
        } else {
            self.unsent.retain(|unsent| unsent.serial != Some(serial));
        }
    }
}

impl Transport for Pipe {
    fn advance(&mut self, _: Time) {}

    fn follow(&mut self, directive: Directive) {
        match directive {
            _ if self.state == State::Closed => {}
            Directive::Send(serial, message) => {
                let serial = Some(serial);
                self.unsent.push_back(Unsent { serial, message });
            }
            Directive::Forget(serial) => drop(self.unanswered.remove(&serial)),
            Directive::Cancel {
                serial,
                notification,
            } => self.cancel(serial, notification),
            Directive::Close => self.state = State::Closing,
            // A pipe has no session of its own, and no streams.
            Directive::Begin(_)
            | Directive::Agree(..)
            | Directive::Established { .. }
            | Directive::StreamIsSilent => {}
        }
    }

    fn poll_report(&mut self) -> Option<Report> {
        self.reports.pop_front()
    }

    fn deadline(&self) -> Option<Time> {
        None
    }

    fn handle_timeout(&mut self) {}
}

impl std::fmt::Debug for Pipe {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("Pipe")
            .field("state", &self.state)
            .finish_non_exhaustive()
    }
}

/// Where the JSON object that ends `line` starts. The scan runs backwards, because the noise may have braces
/// and quotes of its own.
fn start_of_last_object(line: &[u8]) -> Option<usize> {
    let line = line.trim_ascii_end();
    let mut depth = 0_usize;
    let mut in_string = false;
    for (at, byte) in line.iter().enumerate().rev() {
        match byte {
            b'"' if depth > 0 => {
                let backslashes = line[..at].iter().rev().take_while(|byte| **byte == b'\\');
                in_string ^= backslashes.count() % 2 == 0;
            }
            _ if in_string => {}
            b'}' => depth += 1,
            _ if depth == 0 => return None,
            b'{' if depth == 1 => return Some(at),
            b'{' => depth -= 1,
            _ => {}
        }
    }
    None
}
