//! Starts an exchange's next request, and acts on what follows a break.

use super::exchange::{Break, Context, Exchange, ExchangeId, ExchangeState, Purpose, Recovery};
use super::{ConnectionId, Http, State, framing};
use crate::client::transport::{Class, Outgoing, Report};
use crate::client::{Error, Token, TokenError, TokenRequest, Trace};

impl Http {
    pub(super) fn open_exchange(
        &mut self,
        id: ExchangeId,
        purpose: Purpose,
        message: Option<Outgoing>,
    ) {
        let session = self.session.clone();
        let mut exchange = Exchange::new(purpose, session, message, &self.config, self.clock.now());
        if purpose == Purpose::Message(Class::Initialize)
            && std::mem::take(&mut self.probe_used_up_tokens)
        {
            exchange.forbid_new_tokens();
        }
        self.exchanges.insert(id, Box::new(exchange));
        self.launch(id);
    }

    /// Starts the exchange's next request, unless it must be held.
    pub(super) fn launch(&mut self, id: ExchangeId) {
        if self.state == State::Open && self.credentials.is_due_for_renewal(self.clock.now()) {
            self.ask_for_token(TokenRequest::default());
        }
        let Some(exchange) = self.exchanges.get_mut(&id) else {
            return;
        };
        if self.credentials.awaits_token() || exchange.lacks_endpoint() {
            return exchange.hold();
        }
        match self.pool.reuse(id, self.clock.now()) {
            Some(connection) => {
                exchange.connect(connection);
                self.transmit(id, connection);
            }
            None => {
                let deadline = self.clock.wake_in(self.config.connect_timeout);
                exchange.connect(self.pool.open(id, deadline));
            }
        }
    }

    pub(super) fn launch_held(&mut self) {
        for id in self.exchanges_where(|exchange| exchange.state() == ExchangeState::Held) {
            self.launch(id);
        }
    }

    /// Writes the exchange's request to its connection, which is open.
    pub(super) fn transmit(&mut self, id: ExchangeId, connection: ConnectionId) {
        let Some(exchange) = self.exchanges.get_mut(&id) else {
            return;
        };
        let mut traces = Vec::new();
        let request = exchange
            .head(&self.url, self.credentials.headers())
            .and_then(|head| {
                if self.config.trace {
                    traces.push(Trace::Request(connection, Box::new(head.clone())));
                    traces.extend(exchange.body().map(Trace::sent));
                }
                let body = exchange.body().unwrap_or_default();
                framing::write(head, body, self.credentials.is_forwarded()).ok()
            });
        let Some((bytes, reader)) = request else {
            self.pool.close(connection);
            let fault = Error::Invalid("the request does not fit in HTTP headers".into());
            return self.recover(id, Break::Bad(fault));
        };
        exchange.note_sent(self.credentials.token_number());
        if exchange.purpose() == Purpose::Listen {
            self.report(Report::ListenRequested);
        }
        self.pool.send(connection, bytes, reader);
        self.restart_read_timeout(connection);
        self.reports.extend(traces.into_iter().map(Report::Trace));
    }

    pub(super) fn ask_for_token(&mut self, request: TokenRequest) {
        if !self.credentials.awaits_token() {
            self.credentials.await_token();
            self.report(Report::TokenNeeded(request));
        }
    }

    pub(in crate::client) fn set_token(&mut self, token: Result<Option<Token>, TokenError>) {
        let was_awaited = self.credentials.awaits_token();
        let outcome = self.credentials.set_token(token, self.clock.now());
        if !was_awaited {
            return;
        }
        self.report(Report::TokenAnswered);
        let Err(error) = outcome else {
            return self.launch_held();
        };
        for id in self.exchanges_where(|exchange| exchange.state() == ExchangeState::Held) {
            self.recover(id, Break::Bad(Error::Token(error.clone())));
        }
    }

    /// The exchange has lost its connection without finishing.
    pub(super) fn recover(&mut self, id: ExchangeId, cause: Break) {
        let Some(exchange) = self.exchanges.get_mut(&id) else {
            return;
        };
        if matches!(self.state, State::Closing { .. }) {
            self.remove_exchange(id);
            return;
        }
        let is_current = exchange.is_in(&self.session);
        let is_probe = exchange.purpose() == Purpose::Message(Class::Probe);
        let context = Context {
            config: &self.config,
            clock: &mut self.clock,
            is_current,
            has_connected: self.has_connected,
        };
        match exchange.recover(cause, context) {
            Recovery::Wait => {}
            Recovery::Postpone(until) => self.report(Report::Postponed(until)),
            Recovery::NewToken(request) => {
                // Otherwise another request has fetched a newer one meanwhile.
                if exchange.token_number() == self.credentials.token_number() {
                    self.ask_for_token(request);
                }
                self.launch(id);
            }
            Recovery::Unsent => {
                self.remove_exchange(id);
                self.report_on(id, Report::Unsent);
            }
            Recovery::TurnedAway(error) => {
                self.remove_exchange(id);
                // The loss is reported first, or the message would be sent to the same session again.
                if is_current {
                    self.lose_session(&error);
                }
                self.report_on(id, |serial| Report::TurnedAway(serial, error));
            }
            Recovery::Fail(error) => {
                if is_probe && matches!(&error, Error::Http(refusal) if refusal.wants_new_token()) {
                    self.probe_used_up_tokens = true;
                }
                self.fail(id, error);
            }
            Recovery::LoseSession(error) => self.lose_session(&error),
            Recovery::ListenFailed { error, is_final } => {
                if is_final {
                    self.remove_exchange(id);
                }
                self.report(Report::ListenFailed(error));
            }
        }
    }

    /// The time is up for HTTP+SSE's stream to show that a broken POST arrived.
    pub(super) fn check_unconfirmed(&mut self, id: ExchangeId) {
        let stream = self.exchanges.get(&ExchangeId::Stream);
        let stream_opened_at = stream.and_then(|stream| stream.opened_at());
        if let Some(exchange) = self.exchanges.get_mut(&id)
            && exchange.stop_waiting_for_confirmation(stream_opened_at, &mut self.clock)
        {
            self.report_on(id, Report::Unconfirmed);
        }
    }

    pub(super) fn fail(&mut self, id: ExchangeId, error: Error) {
        self.remove_exchange(id);
        self.report_on(id, |serial| Report::Failed(serial, error));
    }

    /// Ends an exchange, and closes its connection.
    pub(super) fn remove_exchange(&mut self, id: ExchangeId) -> Option<Box<Exchange>> {
        let exchange = self.exchanges.remove(&id)?;
        if let Some(connection) = exchange.connection() {
            self.pool.close(connection);
        }
        Some(exchange)
    }

    /// Ends an exchange, and lets its connection be used again once the response has ended.
    pub(super) fn release_exchange(&mut self, id: ExchangeId) {
        if let Some(connection) = self
            .exchanges
            .remove(&id)
            .and_then(|exchange| exchange.connection())
        {
            self.pool.drain(connection, &mut self.clock);
        }
    }
}
