//! One call, through all the requests that it takes.

use std::time::Duration;

use super::tool_state::SessionNumber;
use crate::client::request::Round;
use crate::client::timing::{Backoff, Clock};
use crate::client::transport::Serial;
use crate::client::{Config, Request};
use crate::{Json, Time};

/// The longest pause before asking again a server that only needs more time.
const LONGEST_PAUSE: Duration = Duration::from_secs(1);

/// Who wants a call's outcome.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Role {
    Application,
    Subscription,
    /// The `logging/setLevel` of a new session.
    LogLevel,
    /// A `tools/list` that fetches schemas.
    Schemas,
    /// A `ping` after a time-out, to tell a slow call from an HTTP+SSE stream that has died in silence.
    Ping,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum CallState {
    /// It waits for the session, or for its turn.
    Queued,
    InFlight(Serial),
    /// The application is answering an input round.
    AwaitingInput,
    /// The server needs more time, and is asked again then.
    Pausing(Time),
    /// It was refused for its headers, and waits for the tool's schema.
    AwaitingSchema,
}

#[derive(Debug)]
pub(super) struct Call {
    request: Request,
    role: Role,
    state: CallState,
    timeout: Duration,
    /// Progress moves this, but not past `last_deadline`.
    deadline: Time,
    last_deadline: Time,
    /// The session in which its tool could leave state.
    session: Option<SessionNumber>,
    /// What the server has asked for so far. It is there from the first input-required result on.
    rounds: Option<Rounds>,
    /// The progress that the server has last reported.
    #[cfg_attr(not(feature = "tasks"), allow(dead_code))]
    progress: f64,
    was_sent: bool,
    has_progressed: bool,
    was_turned_away: bool,
    has_awaited_schema: bool,
}

#[derive(Debug, Default)]
struct Rounds {
    with_input: u32,
    pauses: Backoff,
    latest: Round,
}

impl Call {
    pub(super) fn new(request: Request, role: Role, config: &Config, clock: &mut Clock) -> Self {
        let timeout = request.timeout().unwrap_or(config.call_timeout);
        Self {
            request,
            role,
            state: CallState::Queued,
            timeout,
            deadline: clock.wake_in(timeout),
            last_deadline: clock.now() + timeout.max(config.max_call_time),
            session: None,
            rounds: None,
            progress: 0.0,
            was_sent: false,
            has_progressed: false,
            was_turned_away: false,
            has_awaited_schema: false,
        }
    }

    pub(super) fn request(&self) -> &Request {
        &self.request
    }

    pub(super) fn role(&self) -> Role {
        self.role
    }

    pub(super) fn state(&self) -> CallState {
        self.state
    }

    pub(super) fn deadline(&self) -> Time {
        self.deadline
    }

    pub(super) fn session(&self) -> Option<SessionNumber> {
        self.session
    }

    pub(super) fn was_sent(&self) -> bool {
        self.was_sent
    }

    /// Whether the server has reported progress on the request in flight.
    pub(super) fn has_progressed(&self) -> bool {
        self.has_progressed
    }

    /// Whether the server has worked on an earlier request of this call.
    pub(super) fn has_had_a_round(&self) -> bool {
        self.rounds.is_some()
    }

    pub(super) fn restart_timeout(&mut self, now: Time) {
        self.deadline = self
            .deadline
            .max(now + self.timeout)
            .min(self.last_deadline);
    }

    /// For a subscription, which lasts for as long as the server likes.
    pub(super) fn remove_timeout(&mut self) {
        self.deadline = Time::NEVER;
        self.last_deadline = Time::NEVER;
    }

    pub(super) fn note_progress(&mut self, now: Time, progress: f64) {
        self.progress = progress;
        self.has_progressed = true;
        self.restart_timeout(now);
    }

    /// Goes into the queue, with the answers of its latest round.
    pub(super) fn queue(&mut self) {
        if let Some(rounds) = &self.rounds {
            self.request.set_round(&rounds.latest);
        }
        self.state = CallState::Queued;
    }

    pub(super) fn send(&mut self, serial: Serial, session: Option<SessionNumber>) {
        self.state = CallState::InFlight(serial);
        self.session = session;
        self.was_sent = true;
        self.has_progressed = false;
    }

    /// Notes that a server did not know the call's session. It returns `false` the second time.
    pub(super) fn may_try_another_session(&mut self) -> bool {
        !std::mem::replace(&mut self.was_turned_away, true)
    }

    /// Starts to wait for the tool's schema. It returns `false`, and does not wait, the second time.
    pub(super) fn await_schema(&mut self) -> bool {
        let is_first = !std::mem::replace(&mut self.has_awaited_schema, true);
        if is_first {
            self.state = CallState::AwaitingSchema;
        }
        is_first
    }

    /// Notes that the server asks for input, unless it has done so `limit` times already.
    pub(super) fn count_input_round(&mut self, limit: u32) -> Result<(), String> {
        let rounds = self.rounds.get_or_insert_default();
        if rounds.with_input >= limit {
            return Err(format!("it asked for input more than {limit} times"));
        }
        rounds.with_input += 1;
        Ok(())
    }

    pub(super) fn await_input(&mut self, request_state: Option<Json<'_>>) {
        let rounds = self.rounds.get_or_insert_default();
        rounds.pauses.reset();
        rounds.latest = Round::new(request_state);
        self.state = CallState::AwaitingInput;
    }

    pub(super) fn add_input(&mut self, key: &str, response: Json<'_>) {
        if let Some(rounds) = &mut self.rounds {
            rounds.latest.add_response(key, response);
        }
    }

    /// Starts a round that asks for nothing. The pauses grow while such rounds follow each other.
    pub(super) fn pause(&mut self, request_state: Json<'_>, clock: &mut Clock) {
        let rounds = self.rounds.get_or_insert_default();
        rounds.latest = Round::new(Some(request_state));
        let pause = rounds.pauses.next_up_to(LONGEST_PAUSE, clock);
        self.state = CallState::Pausing(clock.wake_in(pause));
    }
}

#[cfg(feature = "tasks")]
impl Call {
    pub(super) fn progress(&self) -> f64 {
        self.progress
    }

    /// The server has started on it, as it has after a round.
    pub(super) fn become_task(&mut self) {
        self.rounds.get_or_insert_default();
    }

    pub(super) fn pause_until(&mut self, until: Time) {
        self.state = CallState::Pausing(until);
    }
}
