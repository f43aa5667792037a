//! The part of the client that is the same on every transport. It takes the application's commands and the
//! transport's reports, and gives outputs to the one and directives to the other.
//!
//! | File | Has |
//! |---|---|
//! | `session.rs` | the session's states: opening, losing and renewing it |
//! | `calls.rs` | a call's way to its one outcome |
//! | `incoming.rs` | the server's messages, and the answers to its requests |
//! | `tasks.rs` | the calls that have become tasks |
//! | `saved.rs` | saving and restoring |
//!
//! Each other file has one type that [`Protocol`] is made of.

mod call;
mod call_table;
mod calls;
mod encoder;
mod incoming;
mod outbox;
mod questions;
mod saved;
mod session;
mod subscriber;
#[cfg(feature = "tasks")]
mod task;
#[cfg(feature = "tasks")]
mod tasks;
mod tool_headers;
mod tool_state;

use self::call_table::CallTable;
use self::encoder::Encoder;
use self::outbox::Outbox;
use self::questions::Questions;
use self::session::State;
use self::subscriber::Subscriber;
use self::tool_state::ToolState;
use super::timing::{Backoff, Clock};
use super::transport::{Directive, Report};
use super::{CallId, Config, Error, Event, Listing, Output, ServerInfo, Subscription};
use crate::{Seed, Time};

pub(super) struct Protocol {
    config: Config,
    is_on_pipe: bool,
    state: State,
    /// What the latest handshake found.
    server: Option<ServerInfo>,
    /// Whether a session has ever been ready. Until then, a failure to open closes the client.
    has_connected: bool,
    renewals: Backoff,
    /// Nothing is sent meanwhile, and a person may be logging in, so time-outs wait too.
    awaits_token: bool,
    clock: Clock,
    outbox: Outbox,
    encoder: Encoder,
    calls: CallTable,
    /// The task of each call that has become one.
    #[cfg(feature = "tasks")]
    tasks: std::collections::BTreeMap<CallId, task::Task>,
    questions: Questions,
    subscriber: Subscriber,
    tool_state: ToolState,
    /// The client's own `tools/list`, for calls that were refused for their headers.
    schema_listing: Option<Listing>,
}

impl Protocol {
    /// Follow with [`Self::open`] or [`Self::restore`].
    pub(super) fn over_http(config: Config, seed: Seed, now: Time) -> Self {
        Self {
            is_on_pipe: false,
            state: State::Resting { until: now },
            server: None,
            has_connected: false,
            renewals: Backoff::default(),
            awaits_token: false,
            clock: Clock::new(seed, now),
            outbox: Outbox::default(),
            encoder: Encoder::new(&config),
            calls: CallTable::default(),
            #[cfg(feature = "tasks")]
            tasks: Default::default(),
            questions: Questions::default(),
            subscriber: Subscriber::default(),
            tool_state: ToolState::default(),
            schema_listing: None,
            config,
        }
    }

    /// Follow with [`Self::open`].
    pub(super) fn over_pipe(config: Config, seed: Seed, now: Time) -> Self {
        Self {
            is_on_pipe: true,
            ..Self::over_http(config, seed, now)
        }
    }

    pub(super) fn server(&self) -> Option<&ServerInfo> {
        if self.has_connected {
            self.server.as_ref()
        } else {
            None
        }
    }

    pub(super) fn deadline(&self) -> Option<Time> {
        self.clock.alarm()
    }

    pub(super) fn advance(&mut self, now: Time) {
        self.clock.advance(now);
    }

    pub(super) fn subscribe(&mut self, wanted: Subscription) -> CallId {
        let id = CallId::new(self.outbox.next_serial());
        if self.is_closed() {
            self.outbox.output(Output::Finished(id, Err(Error::Closed)));
            return id;
        }
        let deadline = self.clock.wake_in(self.config.call_timeout);
        self.subscriber.replace(wanted, id, deadline);
        if self.is_in_session() {
            self.send_subscription();
        }
        self.make_progress();
        id
    }

    pub(super) fn handle_report(&mut self, report: Report) {
        match report {
            Report::Received {
                payload,
                origin,
                is_stale,
            } => {
                for message in payload.messages() {
                    self.receive(message, origin, is_stale);
                }
            }
            Report::Delivered(serial) => self.handle_delivered(serial),
            Report::SessionIssued(serial) => self.handle_session_id(serial),
            Report::Failed(serial, error) => self.end_message(serial, Err(error)),
            Report::BodyEnded(serial) if self.awaits(serial) => {
                let fault = "the body holds no response to the request";
                self.end_message(serial, Err(Error::BadReply(fault.into())));
            }
            Report::BodyEnded(_) => {}
            Report::Unconfirmed(serial) => self.handle_unconfirmed(serial),
            Report::Unsent(serial) => self.handle_unsent(serial),
            Report::TurnedAway(serial, error) => self.handle_turned_away(serial, error),
            Report::SessionLost(cause) => self.lose_session(cause),
            Report::Missed { origin, count } => {
                let call = origin.and_then(|serial| self.calls.application_call(serial));
                self.outbox.event(Event::Missed { call, count });
            }
            Report::Paused(serial) => {
                if let Some(call) = self.calls.by_serial(serial) {
                    call.restart_timeout(self.clock.now());
                }
            }
            Report::Postponed(until) => self.restart_step_timeout(until),
            Report::ListenRequested => self.subscriber.handle_listen_requested(),
            Report::ListenOpened => self.subscriber.handle_listen_opened(&mut self.outbox),
            Report::ListenFailed(error) => self
                .subscriber
                .handle_listen_failed(error, &mut self.outbox),
            Report::TokenNeeded(request) => {
                self.awaits_token = true;
                self.outbox.output(Output::TokenNeeded(request));
            }
            Report::TokenAnswered => {
                self.awaits_token = false;
                self.restart_timeouts();
            }
            Report::Trace(trace) => self.outbox.output(Output::Trace(trace)),
            Report::Broken(cause) => self.handle_broken_pipe(cause),
            Report::Closed => self.handle_transport_closed(),
        }
        self.make_progress();
    }

    /// Acts on what is due, and sets the alarm for the rest.
    pub(super) fn handle_timeout(&mut self) {
        self.clock.clear_alarm();
        if self.is_closed() {
            return;
        }
        if self.awaits_token {
            self.restart_timeouts();
        }
        self.time_session();
        self.time_calls();
        let must_retry = self
            .subscriber
            .handle_timeout(&mut self.clock, &mut self.outbox);
        // A session that is still to open subscribes when it does.
        if must_retry && self.is_in_session() {
            self.send_subscription();
        }
        self.make_progress();
    }

    pub(super) fn poll_directive(&mut self) -> Option<Directive> {
        self.outbox.poll_directive()
    }

    pub(super) fn poll_output(&mut self) -> Option<Output> {
        self.outbox.poll_output()
    }

    fn restart_timeouts(&mut self) {
        let now = self.clock.now();
        self.restart_step_timeout(now);
        self.subscriber
            .postpone_timeouts(now + self.config.call_timeout);
        for (_, call) in self.calls.iter_mut() {
            call.restart_timeout(now);
        }
    }

    /// Does whatever the latest change has made possible. Every command and report ends with this.
    fn make_progress(&mut self) {
        if let Some(server) = &self.server {
            self.subscriber.answer_if_agreed(server, &mut self.outbox);
        }
        self.finish_restoring();
        self.send_queued();
    }

    /// Whether the revision in use has no handshake, on any transport.
    fn is_stateless(&self) -> bool {
        let version = self.server.as_ref().map(ServerInfo::version);
        version.is_some_and(|version| !version.has_handshake())
    }
}
