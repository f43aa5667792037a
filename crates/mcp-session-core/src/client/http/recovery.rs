//! What follows when an exchange breaks: send it again, resume it, or end it.

use std::time::Duration;

use super::Client;
use super::exchange::{Link, Purpose};
use super::response::Reading;
use super::session::{Life, Route};
use crate::client::protocol::{Class, Serial};
use crate::client::timing::{Backoff, FIRST_DELAY, STEADY};
use crate::client::{Error, HttpError, Output, TokenRequest};
use crate::{Dialect, RpcError};

/// How long HTTP+SSE's stream has to show that a call whose POST broke did arrive.
const DOUBT: Duration = Duration::from_secs(2);
/// How often the first handshake's messages are sent again after a cut.
const FIRST_HANDSHAKE_RETRIES: u32 = 2;

pub(super) enum Break {
    /// Nothing was sent.
    Unreachable(String),
    Cut(String),
    Refused(Box<HttpError>),
    /// Trying again would bring the same.
    Bad(Error),
}

impl Break {
    /// Whether the same request may work later.
    fn is_transient(&self) -> bool {
        match self {
            Self::Unreachable(_) | Self::Cut(_) => true,
            Self::Refused(refusal) => matches!(refusal.status, 408 | 409 | 425 | 429 | 500..),
            Self::Bad(_) => false,
        }
    }

    /// Whether the server turned the request away because it knows its session, or revision, no more.
    fn disowns(&self, route: &Route) -> bool {
        let Self::Refused(refusal) = self else {
            return false;
        };
        match refusal.status {
            404 => route.names_a_session(),
            400 if refusal
                .error
                .as_ref()
                .is_some_and(|it| it.code == RpcError::UNSUPPORTED_VERSION) =>
            {
                true
            }
            // It should be 404, but this is what the official SDKs' examples and older releases answer.
            400 if route.names_a_session() => {
                let body = refusal.body.to_ascii_lowercase();
                body.contains("valid session id") || body.contains("missing session id")
            }
            _ => false,
        }
    }

    fn status(&self) -> Option<u16> {
        if let Self::Refused(refusal) = self {
            Some(refusal.status)
        } else {
            None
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

impl Client {
    /// The exchange has lost its connection without finishing.
    pub(super) fn recover(&mut self, serial: Serial, cause: Break) {
        let Some(exchange) = self.exchanges.get_mut(&serial) else {
            return;
        };
        (exchange.link, exchange.reading, exchange.redirect) = (Link::Held, Reading::Nothing, None);
        if self.life != Life::Open {
            self.remove_exchange(serial, false);
            return;
        }
        if let Break::Refused(refusal) = &cause
            && refusal.wants_new_token()
            && self.protocol.config.asks_for_tokens
            && exchange.token_refusals < self.protocol.config.token_retries
        {
            exchange.token_refusals += 1;
            let request =
                TokenRequest::after_refusal(refusal.challenge.clone(), exchange.token_refusals);
            exchange.may_have_arrived = exchange.unaccepted.is_none();
            if exchange.token_number == self.credentials.token_number {
                self.ask_for_token(request);
            }
            return self.launch(serial);
        }
        match exchange.purpose {
            Purpose::Message(class) if exchange.unaccepted.is_some() => {
                self.recover_post(serial, class, cause)
            }
            Purpose::Message(_) => self.recover_reply_stream(serial, cause),
            Purpose::Listen => self.recover_listen(serial, cause),
            Purpose::Shared => self.recover_shared(serial, cause),
            Purpose::Delete => drop(self.remove_exchange(serial, false)),
        }
    }

    pub(super) fn ask_for_token(&mut self, request: TokenRequest) {
        if !std::mem::replace(&mut self.credentials.awaits_token, true) {
            self.protocol
                .outputs
                .push_back(Output::TokenNeeded(request));
        }
    }

    fn recover_post(&mut self, serial: Serial, class: Class, cause: Break) {
        let (exchange, protocol) = (&self.exchanges[&serial], &self.protocol);
        let is_current = exchange.route.number == self.route.number;
        if cause.disowns(&exchange.route) && class != Class::Handshake {
            let error = cause.into_error();
            self.remove_exchange(serial, false);
            // Not before the session is given up, or it would go out in the same one again.
            return self.lose_session_if(is_current, &error, Some(serial));
        }
        let is_patient = match &protocol.server {
            Some(_) => protocol.now - exchange.created < protocol.config.outage_timeout,
            None => {
                matches!(cause, Break::Cut(_))
                    && exchange.backoff.failures < FIRST_HANDSHAKE_RETRIES
            }
        };
        let is_safe = match class {
            _ if matches!(cause, Break::Unreachable(_)) => true,
            Class::Control => cause.is_transient(),
            Class::Handshake => matches!(cause, Break::Cut(_)),
            Class::Call | Class::Notification | Class::Subscription => false,
        };
        match cause {
            Break::Unreachable(_) if !is_current => {
                self.remove_exchange(serial, false);
                self.protocol.give_back(serial, None);
            }
            _ if is_safe && is_patient && is_current => self.retry_later(serial, &cause),
            Break::Cut(_)
                if is_current
                    && class == Class::Call
                    && exchange.route.dialect == Dialect::HttpSse =>
            {
                self.doubt(serial)
            }
            Break::Refused(refusal) if class != Class::Handshake && is_servers_answer(&refusal) => {
                self.fail(
                    serial,
                    refusal
                        .error
                        .clone()
                        .map_or(Error::Http(refusal), Error::Rpc),
                );
            }
            _ => self.fail(serial, cause.into_error()),
        }
    }

    fn recover_reply_stream(&mut self, serial: Serial, cause: Break) {
        let exchange = &self.exchanges[&serial];
        let is_current = exchange.route.number == self.route.number;
        if cause.is_transient() && exchange.cursor().is_some() && is_current {
            return self.retry_later(serial, &cause);
        }
        let is_lost = cause.disowns(&exchange.route) && is_current;
        let error = match cause {
            Break::Refused(refusal) => {
                Error::OutcomeUnknown(format!("the server would not resume the call: {refusal}"))
            }
            Break::Unreachable(cause) => Error::OutcomeUnknown(cause),
            Break::Bad(error @ Error::Token(_)) => Error::OutcomeUnknown(error.to_string()),
            _ => cause.into_error(),
        };
        self.lose_session_if(is_lost, &error, None);
        self.fail(serial, error);
    }

    fn recover_listen(&mut self, serial: Serial, cause: Break) {
        let Some(exchange) = self.exchanges.get_mut(&serial) else {
            return;
        };
        match (cause.status(), &cause) {
            (Some(405), _) => return drop(self.remove_exchange(serial, false)),
            // A server with no route for GET says 404 too, so it counts only where a GET has worked.
            _ if cause.disowns(&exchange.route) && exchange.attached.is_some() => {
                return self.lose_session_if(true, &cause.into_error(), None);
            }
            (_, Break::Bad(Error::Token(_))) => {}
            // The cursor is of no use, or leads to the same bad event again.
            (Some(204 | 400 | 410), _) | (_, Break::Bad(_)) => exchange.events = None,
            _ => {}
        }
        self.retry_later(serial, &cause);
    }

    fn recover_shared(&mut self, serial: Serial, cause: Break) {
        if cause.is_transient()
            && self.exchanges[&serial].cursor().is_some()
            && self.endpoint.is_some()
        {
            return self.retry_later(serial, &cause);
        }
        self.lose_session_if(true, &cause.into_error(), None);
    }

    fn retry_later(&mut self, serial: Serial, cause: &Break) {
        let Some(exchange) = self.exchanges.get_mut(&serial) else {
            return;
        };
        let now = self.protocol.now;
        if matches!(cause, Break::Cut(_))
            && exchange.attached.is_some_and(|since| now - since >= STEADY)
        {
            exchange.backoff = Backoff::default();
        }
        // Its uptime is counted once.
        exchange.attached = exchange.attached.and(Some(crate::Time::NEVER));
        let backoff = exchange.backoff.next(&mut self.protocol.entropy);
        let delay = match (exchange.retry, cause) {
            // `retry: 0` must not make a busy loop.
            (Some(retry), Break::Cut(_)) => retry.max(backoff.min(FIRST_DELAY)),
            (retry, _) => backoff.max(retry.unwrap_or_default()),
        };
        let asked = if let Break::Refused(refusal) = cause {
            refusal.retry_after
        } else {
            None
        };
        exchange.link = Link::Waiting(
            self.protocol
                .alarm
                .set(now + delay.max(asked.unwrap_or_default())),
        );
    }

    fn doubt(&mut self, serial: Serial) {
        let until = self.protocol.alarm.set(self.protocol.now + DOUBT);
        self.exchanges
            .entry(serial)
            .and_modify(|exchange| exchange.link = Link::Doubted(until));
    }

    /// The time that the exchange waited for has come.
    pub(super) fn wake(&mut self, serial: Serial) {
        match self.exchanges.get(&serial).map(|exchange| exchange.link) {
            Some(Link::Waiting(_)) => self.launch(serial),
            Some(Link::Doubted(_)) if self.protocol.has_heard_of(serial) => {
                drop(self.remove_exchange(serial, false))
            }
            Some(Link::Doubted(_)) => {
                let is_up = |since| self.protocol.now - since >= DOUBT / 2;
                if self
                    .shared_stream()
                    .is_some_and(|stream| stream.attached.is_some_and(is_up))
                {
                    self.fail(
                        serial,
                        Error::OutcomeUnknown(
                            "the connection broke before the server took the call".into(),
                        ),
                    );
                } else {
                    self.doubt(serial);
                }
            }
            _ => {}
        }
    }

    pub(super) fn fail(&mut self, serial: Serial, error: Error) {
        self.remove_exchange(serial, false);
        self.protocol.settle(serial, Err(error));
    }
}

/// Whether a JSON-RPC error in the body would be the call's answer, rather than a gate's or a proxy's.
fn is_servers_answer(refusal: &HttpError) -> bool {
    !matches!(refusal.status, 401 | 403 | 429 | 501..)
}
