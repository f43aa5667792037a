//! What happens on connections, turned into what happens to exchanges.

use std::borrow::Cow;
use std::ops::Range;
use std::sync::Arc;

use ureq_proto::http::{Response, header};

use super::body::{self, Item};
use super::exchange::{Break, Exchange, ExchangeId, Purpose};
use super::framing::Piece;
use super::pool::Closed;
use super::{ConnectionId, Http, fields, url};
use crate::client::transport::{Class, Report};
use crate::client::{Error, Trace, message};

/// The wait for a quiet standing stream doubles this often at most.
const MAX_QUIET_SPELLS: u32 = 5;

/// Bytes that have arrived on a connection, and how far they have been read.
pub(in crate::client) struct Input<'a> {
    connection: ConnectionId,
    bytes: Cow<'a, [u8]>,
    used: usize,
    /// The part of the scratch buffer that the exchange has yet to take.
    body: Option<Range<usize>>,
}

impl Http {
    pub(in crate::client) fn handle_connected(&mut self, connection: ConnectionId) {
        if let Some(owner) = self.pool.handle_connected(connection) {
            self.transmit(owner, connection);
        }
    }

    pub(in crate::client) fn handle_closed(
        &mut self,
        connection: ConnectionId,
        fault: Option<&str>,
    ) {
        let cause = fault.unwrap_or("the server closed the connection");
        match self.pool.close(connection) {
            Closed::Unused => {}
            Closed::Unopened(owner) => self.recover(owner, Break::Unreachable(cause.into())),
            Closed::AtEndOfResponse(owner) if fault.is_none() => self.end_response(owner, None),
            Closed::AtEndOfResponse(owner) | Closed::InResponse(owner) => {
                self.end_response(owner, Some(cause.into()));
            }
        }
    }

    pub(in crate::client) fn set_paused(&mut self, connection: ConnectionId, is_paused: bool) {
        if let Some(owner) = self.pool.set_paused(connection, is_paused) {
            self.report_on(owner, Report::Paused);
            self.restart_read_timeout(connection);
        }
    }

    /// Follow with [`Self::read_next`]. There is nothing to read if it returns `None`.
    pub(in crate::client) fn begin_input<'a>(
        &mut self,
        connection: ConnectionId,
        bytes: &'a [u8],
    ) -> Option<Input<'a>> {
        Some(Input {
            connection,
            bytes: self.pool.join_input(connection, bytes)?,
            used: 0,
            body: None,
        })
    }

    /// Reads one head, message or end of a response. It returns whether there may be another.
    pub(in crate::client) fn read_next(&mut self, input: &mut Input<'_>) -> bool {
        let connection = input.connection;
        let owner = self.pool.owner(connection);
        if let Some(range) = input.body.take() {
            if let Some(owner) = owner {
                let outcome = self.read_body(owner, range, &mut input.body);
                self.close_if_bad(connection, outcome);
            }
            return true;
        }
        let mut unread = &input.bytes[input.used..];
        let piece = self.pool.read(connection, &mut unread, &mut self.scratch);
        input.used = input.bytes.len() - unread.len();
        match (piece, owner) {
            (Ok(None), _) => {
                self.restart_read_timeout(connection);
                return false;
            }
            (Ok(Some(Piece::End { reusable })), owner) => {
                if reusable && unread.is_empty() {
                    self.pool
                        .keep_idle(connection, self.config.idle_timeout, &mut self.clock);
                } else {
                    self.pool.close(connection);
                }
                if let Some(owner) = owner {
                    self.end_response(owner, None);
                }
                return false;
            }
            (Ok(Some(Piece::Head(head))), Some(owner)) => {
                self.trace(|| Trace::Response(connection, Box::new(head.clone())));
                let outcome = self.begin_response(owner, connection, &head);
                self.close_if_bad(connection, outcome);
            }
            (Ok(Some(Piece::Head(_))), None) => {}
            (Ok(Some(Piece::Body(len))), _) => input.body = Some(0..len),
            (Err(fault), _) => self.close_if_bad(connection, Err(Error::BadReply(fault))),
        }
        true
    }

    fn close_if_bad(&mut self, connection: ConnectionId, outcome: Result<(), Error>) {
        let Err(error) = outcome else { return };
        let owner = self.pool.owner(connection);
        self.pool.close(connection);
        if let Some(owner) = owner {
            self.recover(owner, Break::Bad(error));
        }
    }

    fn begin_response(
        &mut self,
        id: ExchangeId,
        connection: ConnectionId,
        head: &Response<()>,
    ) -> Result<(), Error> {
        let status = head.status().as_u16();
        let headers = head.headers();
        let now = self.clock.now();
        self.credentials.keep_cookies(headers, now);
        // Some proxies, such as tinyproxy, close after each response and do not say so. A call that crossed
        // that close would have an unknown outcome.
        if self.credentials.is_forwarded() && !fields::promises_keep_alive(headers) {
            self.pool.forbid_reuse(connection);
        }
        let Some(exchange) = self.exchanges.get_mut(&id) else {
            return Ok(());
        };
        if let (307 | 308, Some(location)) = (status, fields::text(headers, header::LOCATION)) {
            exchange.redirect(&self.url, location)?;
            self.pool.drain(connection, &mut self.clock);
            self.launch(id);
            return Ok(());
        }
        // To a GET, 204 means that there is no stream.
        if !head.status().is_success() || exchange.is_get() && status == 204 {
            exchange.expect_refusal(fields::refusal(head, now));
            return Ok(());
        }
        let is_get = exchange.is_get();
        let is_current = exchange.is_in(&self.session);
        exchange.accept(&self.config);
        // The listen stream is asked for next, and on this connection it stays ahead of the first calls. So this
        // response is read to its end before the handshake goes on.
        if exchange.is_accepted_confirmation() && status == 202 {
            return Ok(());
        }
        if !is_get && !exchange.carries_response() {
            self.end_bodiless(id, connection);
            return Ok(());
        }
        if exchange.purpose() == Purpose::Message(Class::Initialize)
            && is_current
            && let Some(session_id) = fields::session_id(headers)?
        {
            exchange.set_session_id(session_id.clone());
            self.session.set_id(session_id);
            self.report_on(id, Report::SessionIssued);
        }
        if !is_get {
            self.report_on(id, Report::Delivered);
        }
        self.begin_body(id, head)
    }

    /// The server has taken a message, and this response has nothing more to say of it.
    fn end_bodiless(&mut self, id: ExchangeId, connection: ConnectionId) {
        self.report_on(id, Report::Delivered);
        let Some(exchange) = self.exchanges.get_mut(&id) else {
            return;
        };
        if !matches!(exchange.purpose(), Purpose::Message(class) if class.has_response()) {
            self.release_exchange(id);
        } else if exchange.is_in(&self.session) {
            exchange.await_shared_stream();
            self.pool.drain(connection, &mut self.clock);
        } else {
            self.fail(id, Error::OutcomeUnknown("the session ended".into()));
        }
    }

    fn begin_body(&mut self, id: ExchangeId, head: &Response<()>) -> Result<(), Error> {
        let Some(exchange) = self.exchanges.get_mut(&id) else {
            return Ok(());
        };
        let label = body::Label::of(head.headers())?;
        let is_stream = label.is_stream();
        exchange.expect_body(label)?;
        let missed =
            fields::text(head.headers(), "mcp-replay-missed").filter(|count| *count != "0");
        let has_gap = is_stream && self.open_stream(id);
        if has_gap || missed.is_some() {
            self.report_gap(id, missed.and_then(|count| count.parse().ok()));
        }
        Ok(())
    }

    /// The exchange's response is an event stream. It returns whether events may have been lost before it.
    fn open_stream(&mut self, id: ExchangeId) -> bool {
        let Some(exchange) = self.exchanges.get_mut(&id) else {
            return false;
        };
        let has_gap = exchange.open_stream(self.clock.now());
        if exchange.purpose() == Purpose::Listen {
            self.report(Report::ListenOpened);
        }
        has_gap
    }

    fn report_gap(&mut self, id: ExchangeId, count: Option<u64>) {
        self.report(Report::Missed {
            origin: id.serial(),
            count,
        });
    }

    /// Reads one item from `range` of the scratch buffer, and leaves what is still to read in `rest`.
    fn read_body(
        &mut self,
        id: ExchangeId,
        range: Range<usize>,
        rest: &mut Option<Range<usize>>,
    ) -> Result<(), Error> {
        let Some(exchange) = self.exchanges.get_mut(&id) else {
            return Ok(());
        };
        let mut bytes = &self.scratch[range.clone()];
        let Some(item) = exchange.read(&mut bytes)? else {
            return Ok(());
        };
        *rest = Some(range.end - bytes.len()..range.end);
        match item {
            Item::StreamStart => {
                if self.open_stream(id) {
                    self.report_gap(id, None);
                }
            }
            Item::Message(data) => match self.deliver(id, data.as_bytes()) {
                Err(_) if body::is_chatter(&data) => {}
                outcome => outcome?,
            },
            Item::Endpoint {
                reference,
                cursor_before,
            } => self.take_endpoint(id, &reference, cursor_before)?,
            Item::EnoughOfRefusal => {
                if let Some(connection) = exchange.connection() {
                    self.pool.close(connection);
                }
                self.end_response(id, None);
            }
        }
        Ok(())
    }

    fn deliver(&mut self, id: ExchangeId, text: &[u8]) -> Result<(), Error> {
        self.trace(|| Trace::received(text));
        let payload = message::parse(text)?;
        if let Some(exchange) = self.exchanges.get_mut(&id) {
            exchange.note_message();
            let is_stale = !exchange.is_in(&self.session);
            let origin = id.serial();
            self.report(Report::Received {
                payload,
                origin,
                is_stale,
            });
        }
        Ok(())
    }

    fn take_endpoint(
        &mut self,
        id: ExchangeId,
        reference: &str,
        cursor_before: Option<Arc<str>>,
    ) -> Result<(), Error> {
        let stream = match self.exchanges.get_mut(&id) {
            Some(stream) if stream.purpose() == Purpose::Shared => stream,
            _ => return Ok(()),
        };
        let endpoint = url::resolve(stream.target(&self.url), reference)?;
        match self.session.endpoint() {
            None => {
                for exchange in self.exchanges.values_mut() {
                    if exchange.is_in(&self.session) {
                        exchange.set_endpoint(endpoint.clone());
                    }
                }
                self.session.set_endpoint(endpoint);
                self.launch_held();
            }
            // A resumed stream says it again, and that must not take the cursor back.
            Some(known) if *known == endpoint => stream.set_cursor(cursor_before),
            Some(_) => self.lose_session(&Error::OutcomeUnknown(
                "the server forgot the session".into(),
            )),
        }
        Ok(())
    }

    /// The response is over, and its connection is no longer the exchange's. `cut` says why, if it is not whole.
    fn end_response(&mut self, id: ExchangeId, cut: Option<String>) {
        let Some(exchange) = self.exchanges.get_mut(&id) else {
            return;
        };
        if exchange.is_accepted_confirmation() {
            self.exchanges.remove(&id);
            return self.report_on(id, Report::Delivered);
        }
        let delivered = exchange
            .end_response(cut)
            .and_then(|json| self.deliver(id, &json).map_err(Break::Bad));
        match delivered {
            Ok(()) => {
                self.remove_exchange(id);
                self.report_on(id, Report::BodyEnded);
            }
            Err(cause) => self.recover(id, cause),
        }
    }

    pub(super) fn restart_read_timeout(&mut self, connection: ConnectionId) {
        let Some(exchange) = self.exchange_on(connection) else {
            return;
        };
        let timeout = exchange.read_timeout(&self.config, self.quiet_spells);
        self.pool
            .set_read_timeout(connection, timeout, &mut self.clock);
    }

    fn exchange_on(&self, connection: ConnectionId) -> Option<&Exchange> {
        self.exchanges
            .get(&self.pool.owner(connection)?)
            .map(Box::as_ref)
    }

    pub(super) fn time_connections(&mut self) {
        for connection in self.pool.overdue(&mut self.clock) {
            self.count_quiet_spell(connection);
            let fault = if self.pool.is_opening(connection) {
                "connecting timed out"
            } else {
                "the connection went silent"
            };
            self.handle_closed(connection, Some(fault));
        }
    }

    fn count_quiet_spell(&mut self, silent: ConnectionId) {
        if let Some(stream) = self.exchange_on(silent)
            && stream.reopens_with_a_gap()
            && let Some(opened_at) = stream.opened_at()
            && let Some(timeout) = stream.read_timeout(&self.config, self.quiet_spells)
        {
            // A stream that lived this long had keep-alives, so its silence means something.
            let was_kept_alive = (self.clock.now() - opened_at) / 2 > timeout;
            self.quiet_spells = if was_kept_alive {
                0
            } else {
                MAX_QUIET_SPELLS.min(self.quiet_spells + 1)
            };
        }
    }
}
