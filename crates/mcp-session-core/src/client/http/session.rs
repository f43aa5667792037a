//! The session as HTTP sees it: its headers, its standing stream, its loss and its end.

use std::sync::Arc;
use std::time::Duration;

use ureq_proto::http::HeaderValue;

use super::exchange::{Exchange, Link, Purpose};
use super::{Client, url};
use crate::client::protocol::{Class, Directive, Serial};
use crate::client::{Error, Output};
use crate::{Dialect, Time, Version};

/// How long closing waits for the DELETE and the last cancellations.
const CLOSE_TIMEOUT: Duration = Duration::from_secs(3);

/// The session that a request belongs to.
#[derive(Clone)]
pub(super) struct Route {
    /// Counts sessions, so that a late 404 is not taken for news of the next one.
    pub(super) number: u64,
    pub(super) dialect: Dialect,
    pub(super) version: Option<Version>,
    pub(super) session_id: Option<HeaderValue>,
}

impl Default for Route {
    fn default() -> Self {
        Self {
            number: 0,
            dialect: Dialect::Sessionless,
            version: None,
            session_id: None,
        }
    }
}

impl Route {
    pub(super) fn names_a_session(&self) -> bool {
        self.session_id.is_some() || self.dialect == Dialect::HttpSse
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Life {
    Open,
    Closing(Time),
    Closed,
}

impl Client {
    pub(super) fn follow_directives(&mut self) {
        while let Some(directive) = self.protocol.directives.pop_front() {
            match directive {
                Directive::Begin(dialect) => {
                    self.leave_session(&Error::OutcomeUnknown("the session ended".into()));
                    self.route.dialect = dialect;
                    if dialect == Dialect::HttpSse {
                        self.open_stream(Purpose::Shared);
                    }
                }
                Directive::Agree(dialect, version) => {
                    (self.route.dialect, self.route.version) = (dialect, Some(version));
                    self.route
                        .session_id
                        .take_if(|_| dialect != Dialect::Streamable);
                }
                Directive::Listen => self.open_stream(Purpose::Listen),
                Directive::Send(serial, message) => {
                    self.open_exchange(serial, Purpose::Message(message.class), Some(message));
                }
                Directive::Forget(serial) => drop(self.remove_exchange(serial, true)),
                Directive::Cancel(serial) => self.cancel_exchange(serial),
                Directive::Dead => self.give_up_shared_stream(),
                Directive::Close => self.begin_closing(),
            }
        }
    }

    /// One with a cursor has a read deadline, and one that the host has paused cannot have answered.
    fn give_up_shared_stream(&mut self) {
        let is_read = |link| matches!(link, Link::On(id) if self.pool.connections.get(id).is_some_and(|it| !it.is_paused));
        if self
            .shared_stream()
            .is_some_and(|stream| stream.cursor().is_none() && is_read(stream.link))
        {
            self.lose_session_if(
                true,
                &Error::OutcomeUnknown("the stream went silent".into()),
                None,
            );
        }
    }

    fn open_stream(&mut self, purpose: Purpose) {
        let serial = self.protocol.next_serial();
        self.open_exchange(serial, purpose, None);
    }

    fn cancel_exchange(&mut self, serial: Serial) {
        let must_tell = match self.remove_exchange(serial, false) {
            Some(exchange) => {
                exchange.may_have_arrived
                    && exchange.purpose == Purpose::Message(Class::Call)
                    && exchange.route.number == self.route.number
            }
            None => self.endpoint.is_some(),
        };
        if must_tell
            && self
                .route
                .version
                .is_some_and(|it| !self.route.dialect.facts(it).disconnect_cancels)
        {
            self.protocol.send_cancellation(serial);
        }
    }

    pub(super) fn shared_stream(&self) -> Option<&Exchange> {
        self.exchanges
            .values()
            .find(|exchange| exchange.purpose == Purpose::Shared)
            .map(Box::as_ref)
    }

    /// `cursor` is what the stream's was before the `endpoint` event.
    pub(super) fn take_endpoint(
        &mut self,
        serial: Serial,
        data: &str,
        cursor: Option<Arc<str>>,
    ) -> Result<(), Error> {
        let limit = self.protocol.config.max_message_bytes;
        let Some(stream) = self.exchanges.get_mut(&serial) else {
            return Ok(());
        };
        let endpoint = url::resolve(stream.target(&self.url, None), data)?;
        match &self.endpoint {
            None => {
                self.endpoint = Some(endpoint);
                self.release_held();
            }
            // A resumed stream says it again, and that must not take the cursor back.
            Some(known) if *known == endpoint => stream.decoder(limit).reconnect_with_id(cursor),
            Some(_) => self.lose_session_if(
                true,
                &Error::OutcomeUnknown("the server forgot the session".into()),
                None,
            ),
        }
        Ok(())
    }

    /// Gives the session up if it `is_lost`. `refused` is a message that was turned away for that reason.
    pub(super) fn lose_session_if(
        &mut self,
        is_lost: bool,
        cause: &Error,
        refused: Option<Serial>,
    ) {
        if is_lost {
            self.follow_directives();
            self.protocol.lose_session(cause.clone());
        }
        refused
            .into_iter()
            .for_each(|serial| self.protocol.give_back(serial, Some(cause.clone())));
        // A first handshake that has failed is closing, and still has its session to delete.
        if is_lost && self.protocol.server.is_some() {
            self.leave_session(&match cause {
                Error::BadReply(_) | Error::OutcomeUnknown(_) => cause.clone(),
                _ => Error::OutcomeUnknown(format!("the session ended: {cause}")),
            });
        }
    }

    /// Ends what cannot outlive the session. A request on a connection of its own still gets its answer.
    fn leave_session(&mut self, error: &Error) {
        let was_shared = self.endpoint.take().is_some();
        for serial in self.exchanges.keys().copied().collect::<Vec<_>>() {
            let exchange = &self.exchanges[&serial];
            match (exchange.purpose, exchange.link) {
                (Purpose::Message(Class::Call | Class::Notification), _)
                    if !exchange.may_have_arrived =>
                {
                    self.remove_exchange(serial, false);
                    self.protocol.give_back(serial, None);
                }
                (Purpose::Message(Class::Call | Class::Notification), Link::On(_)) => {}
                _ => self.fail(serial, error.clone()),
            }
        }
        if was_shared {
            let accepted = self
                .protocol
                .requests_in_flight()
                .into_iter()
                .filter(|it| !self.exchanges.contains_key(it));
            accepted
                .collect::<Vec<_>>()
                .into_iter()
                .for_each(|serial| self.fail(serial, error.clone()));
        }
        self.route = Route {
            number: self.route.number + 1,
            ..Route::default()
        };
    }

    fn begin_closing(&mut self) {
        self.life = Life::Closing(self.protocol.now + CLOSE_TIMEOUT);
        for serial in self.exchanges.keys().copied().collect::<Vec<_>>() {
            let exchange = &self.exchanges[&serial];
            if exchange.purpose != Purpose::Message(Class::Control)
                || !matches!(exchange.link, Link::On(_))
            {
                self.remove_exchange(serial, false);
            }
        }
        if self.route.session_id.is_some() && !self.credentials.awaits_token {
            self.open_stream(Purpose::Delete);
        }
    }

    pub(super) fn finish_closing(&mut self) {
        let Life::Closing(deadline) = self.life else {
            return;
        };
        if self.exchanges.is_empty() || self.protocol.alarm.is_due(deadline, self.protocol.now) {
            self.life = Life::Closed;
            self.exchanges.clear();
            self.pool
                .connections
                .keys()
                .collect::<Vec<_>>()
                .into_iter()
                .for_each(|id| drop(self.pool.close(id)));
            self.protocol.alarm.0 = Time::NEVER;
            self.protocol
                .outputs
                .push_back(Output::Closed(self.protocol.failure.take()));
        }
    }
}
