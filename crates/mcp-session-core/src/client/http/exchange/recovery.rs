//! What follows when an exchange breaks: it is sent again, resumed, or ended.

use std::time::Duration;

use super::{Exchange, ExchangeState, Purpose, Stream};
use crate::client::timing::{Clock, FIRST_DELAY, STEADY};
use crate::client::transport::Class;
use crate::client::{Config, Error, HttpError, TokenRequest};
use crate::{Dialect, RpcError, Time};

/// How long HTTP+SSE's stream has to show that a call whose POST broke did arrive.
const CONFIRMATION_TIME: Duration = Duration::from_secs(2);
/// How often the first handshake's messages are sent again after a cut.
const FIRST_HANDSHAKE_RETRIES: u32 = 2;
/// So many failures in a row take about half a minute. The application then hears of a listen stream that is down.
const LISTEN_FAILURES_TO_REPORT: u32 = 8;
/// The longest wait before asking again for a listen stream that the server refuses.
const LONGEST_LISTEN_DELAY: Duration = Duration::from_secs(600);
/// How the body of a 400 says that the session is unknown. It should be a 404, but this is what the official
/// SDKs' examples and older releases answer.
const UNKNOWN_SESSION_PHRASES: [&str; 7] = [
    "valid session id",
    "invalid session",
    "missing session id",
    "unknown session",
    "session not found",
    "session not initialized",
    "server not initialized",
];

/// How a request ended without finishing its exchange.
pub(in crate::client::http) enum Break {
    /// Nothing was sent.
    Unreachable(String),
    Cut(String),
    Refused(Box<HttpError>),
    /// Trying again would bring the same.
    Bad(Error),
}

/// What the transport is to do about a break.
pub(in crate::client::http) enum Recovery {
    /// Nothing: the exchange's state says what it waits for.
    Wait,
    /// The same, and the handshake must wait until then too.
    Postpone(Time),
    /// Send the request again, with a new token.
    NewToken(TokenRequest),
    /// Give the message back, for the next session.
    Unsent,
    /// The same, and its session is lost.
    TurnedAway(Error),
    Fail(Error),
    /// The exchange ends with its session.
    LoseSession(Error),
    /// Tell the application. Unless that `is_final`, the exchange waits to try again.
    ListenFailed {
        error: Error,
        is_final: bool,
    },
}

/// What the rules need to know beyond the exchange.
pub(in crate::client::http) struct Context<'a> {
    pub(in crate::client::http) config: &'a Config,
    pub(in crate::client::http) clock: &'a mut Clock,
    /// Whether the client is still in the exchange's session.
    pub(in crate::client::http) is_current: bool,
    /// Whether a handshake has ever been completed.
    pub(in crate::client::http) has_connected: bool,
}

impl Break {
    fn refusal(&self) -> Option<&HttpError> {
        match self {
            Self::Refused(refusal) => Some(refusal),
            _ => None,
        }
    }

    fn status(&self) -> Option<u16> {
        Some(self.refusal()?.status)
    }

    /// Whether the same request may work later.
    fn is_transient(&self) -> bool {
        match self {
            Self::Unreachable(_) | Self::Cut(_) => true,
            Self::Refused(refusal) => refusal.is_transient(),
            Self::Bad(_) => false,
        }
    }

    fn into_error(self) -> Error {
        match self {
            Self::Unreachable(cause) => Error::Unreachable(cause),
            Self::Cut(cause) => Error::OutcomeUnknown(cause),
            Self::Refused(refusal) => Error::Http(refusal),
            Self::Bad(error) => error,
        }
    }
}

impl Exchange {
    pub(in crate::client::http) fn recover(
        &mut self,
        cause: Break,
        mut context: Context<'_>,
    ) -> Recovery {
        self.hold();
        self.reader.abandon();
        self.location = None;
        self.redirects = 0;
        if let Some(refusal) = cause.refusal()
            && refusal.wants_new_token()
            && context.config.asks_for_tokens
            && self.tokens_left > 0
        {
            self.tokens_left -= 1;
            self.token_refusals += 1;
            self.note_unread();
            let challenge = refusal.challenge.clone();
            return Recovery::NewToken(TokenRequest::after_refusal(challenge, self.token_refusals));
        }
        if let Some(until) = self.postpone_handshake(&cause, &mut context) {
            return Recovery::Postpone(until);
        }
        match self.purpose {
            Purpose::Message(class) if self.message.is_some() => {
                self.recover_post(class, cause, context)
            }
            Purpose::Message(_) => self.recover_reply_stream(cause, context),
            Purpose::Listen => self.recover_listen(cause, context),
            Purpose::Shared => self.recover_shared(cause, context),
            Purpose::Delete => Recovery::Fail(cause.into_error()),
        }
    }

    /// A handshake waits for a server that says when it will be back, as in a rolling restart. That server may
    /// refuse connections for a while too.
    fn postpone_handshake(&mut self, cause: &Break, context: &mut Context<'_>) -> Option<Time> {
        let is_handshake = match self.purpose {
            Purpose::Message(class) => class.is_handshake() && self.message.is_some(),
            Purpose::Shared => self.stream == Stream::NeverOpened,
            Purpose::Listen | Purpose::Delete => false,
        };
        let wait = match cause {
            Break::Refused(refusal) => refusal.unavailable_for()?,
            Break::Unreachable(_) if self.was_postponed => Duration::ZERO,
            _ => return None,
        };
        if !is_handshake
            || context.clock.now() + wait > self.created_at + context.config.outage_timeout
        {
            return None;
        }
        self.was_postponed = true;
        Some(self.wait_to_retry(cause, context.clock))
    }

    /// The server has not taken the message.
    fn recover_post(&mut self, class: Class, cause: Break, context: Context<'_>) -> Recovery {
        if self.is_session_unknown(&cause) && !matches!(class, Class::Probe | Class::Initialize) {
            return Recovery::TurnedAway(cause.into_error());
        }
        let is_cut = matches!(cause, Break::Cut(_));
        let is_unsent = matches!(cause, Break::Unreachable(_));
        if !context.is_current {
            return if is_unsent {
                Recovery::Unsent
            } else {
                Recovery::Fail(cause.into_error())
            };
        }
        let is_safe_to_repeat = match class {
            Class::Control => cause.is_transient(),
            Class::Probe | Class::Initialize | Class::Initialized => is_unsent || is_cut,
            Class::Call | Class::Notification | Class::Subscription | Class::Task => is_unsent,
        };
        let is_worth_waiting = if context.has_connected {
            context.clock.now() - self.created_at < context.config.outage_timeout
        } else {
            is_cut && self.backoff.failures() < FIRST_HANDSHAKE_RETRIES
        };
        if is_safe_to_repeat && is_worth_waiting {
            self.wait_to_retry(&cause, context.clock);
            Recovery::Wait
        } else if is_cut && class == Class::Call && self.session.dialect() == Dialect::HttpSse {
            self.state = ExchangeState::Unconfirmed(context.clock.wake_in(CONFIRMATION_TIME));
            Recovery::Wait
        } else {
            Recovery::Fail(cause.into_error())
        }
    }

    /// The server has taken the request, so no error may say that it did not run.
    fn recover_reply_stream(&mut self, cause: Break, context: Context<'_>) -> Recovery {
        if cause.is_transient() && self.cursor().is_some() && context.is_current {
            self.wait_to_retry(&cause, context.clock);
            return Recovery::Wait;
        }
        let is_session_lost = self.is_session_unknown(&cause) && context.is_current;
        let error = match cause {
            Break::Refused(refusal) => {
                Error::OutcomeUnknown(format!("the server would not resume the call: {refusal}"))
            }
            Break::Unreachable(cause) | Break::Cut(cause) => Error::OutcomeUnknown(cause),
            Break::Bad(error) if error.may_have_run() => error,
            Break::Bad(error) => {
                Error::OutcomeUnknown(format!("the call cannot be resumed: {error}"))
            }
        };
        if is_session_lost {
            Recovery::LoseSession(error)
        } else {
            Recovery::Fail(error)
        }
    }

    fn recover_listen(&mut self, cause: Break, context: Context<'_>) -> Recovery {
        // A server with no route for GET says 404 too, so it counts only where a GET has worked.
        if self.is_session_unknown(&cause) && self.stream != Stream::NeverOpened {
            return Recovery::LoseSession(cause.into_error());
        }
        // The cursor is of no use, or leads to the same bad event again.
        let blames_cursor = self.cursor().is_some()
            && (matches!(cause.status(), Some(204 | 400 | 410))
                || matches!(cause, Break::Bad(Error::BadReply(_))));
        if blames_cursor {
            self.set_cursor(None);
        }
        if blames_cursor || cause.is_transient() {
            self.wait_to_retry(&cause, context.clock);
            // A server that polls cuts its stream again and again, and nothing is wrong.
            if matches!(cause, Break::Cut(_)) || self.backoff.failures() < LISTEN_FAILURES_TO_REPORT
            {
                return Recovery::Wait;
            }
            return Recovery::ListenFailed {
                error: cause.into_error(),
                is_final: false,
            };
        }
        // Only these two say that the server has no such stream. Any other refusal may pass, as when the token
        // provider recovers, so each later try may ask for a token again.
        let is_final = matches!(cause.status(), Some(204 | 405));
        let delay = self.backoff.next_up_to(LONGEST_LISTEN_DELAY, context.clock);
        self.wait(delay, context.clock);
        self.tokens_left = 1;
        Recovery::ListenFailed {
            error: cause.into_error(),
            is_final,
        }
    }

    fn recover_shared(&mut self, cause: Break, context: Context<'_>) -> Recovery {
        if cause.is_transient() && self.cursor().is_some() && self.session.endpoint().is_some() {
            self.wait_to_retry(&cause, context.clock);
            return Recovery::Wait;
        }
        Recovery::LoseSession(cause.into_error())
    }

    /// Whether the server turned the request away because it knows its session, or its revision, no more.
    fn is_session_unknown(&self, cause: &Break) -> bool {
        let Some(refusal) = cause.refusal() else {
            return false;
        };
        let code = refusal.error.as_ref().map(|error| error.code);
        match refusal.status {
            400 if code == Some(RpcError::UNSUPPORTED_VERSION) => true,
            400 if self.session.is_named() => {
                let body = refusal.body.to_ascii_lowercase();
                UNKNOWN_SESSION_PHRASES
                    .iter()
                    .any(|phrase| body.contains(phrase))
            }
            404 => self.session.is_named(),
            _ => false,
        }
    }

    /// Waits for as long as the back-off, the stream's `retry` and `Retry-After` ask, and returns the end.
    fn wait_to_retry(&mut self, cause: &Break, clock: &mut Clock) -> Time {
        let is_cut = matches!(cause, Break::Cut(_));
        if is_cut
            && self
                .opened_at()
                .is_some_and(|since| clock.now() - since >= STEADY)
        {
            self.backoff.reset();
        }
        let backoff = self.backoff.next(clock);
        let delay = match self.reader.retry() {
            // `retry: 0` must not make a busy loop.
            Some(retry) if is_cut => retry.max(backoff.min(FIRST_DELAY)),
            retry => backoff.max(retry.unwrap_or_default()),
        };
        let asked = cause.refusal().and_then(|refusal| refusal.retry_after);
        self.wait(delay.max(asked.unwrap_or_default()), clock)
    }

    fn wait(&mut self, delay: Duration, clock: &mut Clock) -> Time {
        if self.stream != Stream::NeverOpened {
            self.stream = Stream::Broken;
        }
        let until = clock.wake_in(delay);
        self.state = ExchangeState::Waiting(until);
        until
    }

    /// Ends [`ExchangeState::Unconfirmed`] and returns `true`, if the shared stream has been open for long
    /// enough to have shown the call. Otherwise the exchange waits some more.
    pub(in crate::client::http) fn stop_waiting_for_confirmation(
        &mut self,
        stream_opened_at: Option<Time>,
        clock: &mut Clock,
    ) -> bool {
        let has_had_time =
            stream_opened_at.is_some_and(|since| clock.now() - since >= CONFIRMATION_TIME / 2);
        self.state = if has_had_time {
            ExchangeState::Accepted
        } else {
            ExchangeState::Unconfirmed(clock.wake_in(CONFIRMATION_TIME))
        };
        has_had_time
    }
}
