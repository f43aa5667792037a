//! One message or stream, through all the HTTP requests that it takes.

use std::num::NonZeroUsize;
use std::sync::Arc;
use std::time::Duration;

use sse_core::SseDecoder;
use ureq_proto::http::{HeaderName, HeaderValue, Method, Request, Uri, header};

use super::pool::{ConnectionId, Io};
use super::recovery::Break;
use super::response::Reading;
use super::session::Route;
use super::{Client, framing};
use crate::client::Error;
use crate::client::protocol::{Class, Outgoing, Serial};
use crate::client::timing::Backoff;
use crate::{Dialect, Time};

pub(super) const SESSION_ID: HeaderName = HeaderName::from_static("mcp-session-id");
const PROTOCOL_VERSION: HeaderName = HeaderName::from_static("mcp-protocol-version");
const LAST_EVENT_ID: HeaderName = HeaderName::from_static("last-event-id");
const MAX_CURSOR_BYTES: usize = 8 << 10;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Purpose {
    /// POST a message, and follow the stream that answers it.
    Message(Class),
    /// Streamable HTTP's stream of messages that belong to no call.
    Listen,
    /// HTTP+SSE's one stream.
    Shared,
    Delete,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Link {
    /// It waits for a token, or for the `endpoint` event.
    Held,
    Waiting(Time),
    On(ConnectionId),
    /// Its POST broke on HTTP+SSE. If the server got it, the shared stream will show that by then.
    Doubted(Time),
}

pub(super) struct Exchange {
    pub(super) purpose: Purpose,
    pub(super) route: Route,
    /// Dropped once the server has taken it. From then on, requests are GETs.
    pub(super) unaccepted: Option<Outgoing>,
    pub(super) link: Link,
    pub(super) reading: Reading,
    /// Holds the cursor, from one connection to the next.
    pub(super) events: Option<Box<SseDecoder>>,
    /// The server's latest `retry`.
    pub(super) retry: Option<Duration>,
    pub(super) backoff: Backoff,
    pub(super) created: Time,
    /// When its latest stream opened.
    pub(super) attached: Option<Time>,
    /// Whether the server may have acted on it.
    pub(super) may_have_arrived: bool,
    /// Where the next request goes, and how many redirects led there.
    pub(super) redirect: Option<(Uri, u8)>,
    pub(super) token_number: u32,
    pub(super) token_refusals: u32,
}

impl Exchange {
    pub(super) fn new(
        purpose: Purpose,
        route: Route,
        unaccepted: Option<Outgoing>,
        now: Time,
    ) -> Self {
        Self {
            purpose,
            route,
            unaccepted,
            link: Link::Held,
            reading: Reading::Nothing,
            events: None,
            retry: None,
            backoff: Backoff::default(),
            created: now,
            attached: None,
            may_have_arrived: false,
            redirect: None,
            token_number: 0,
            token_refusals: 0,
        }
    }

    pub(super) fn decoder(&mut self, max_bytes: usize) -> &mut SseDecoder {
        let limit = NonZeroUsize::new(max_bytes).unwrap_or(NonZeroUsize::MIN);
        self.events
            .get_or_insert_with(|| Box::new(SseDecoder::with_limit(limit)))
    }

    /// The ID of the last whole event, if the stream can be resumed from it.
    pub(super) fn cursor(&self) -> Option<&Arc<str>> {
        let fits = |id: &&Arc<str>| {
            id.len() <= MAX_CURSOR_BYTES && !id.bytes().any(|byte| byte.is_ascii_control())
        };
        self.events
            .as_ref()?
            .last_event_id()
            .filter(fits)
            .filter(|_| self.route.dialect != Dialect::Stateless)
    }

    /// Whether it is an open standing stream that has no cursor to come back with.
    pub(super) fn reopens_with_a_gap(&self) -> bool {
        matches!(
            self.purpose,
            Purpose::Listen | Purpose::Message(Class::Subscription)
        ) && matches!(self.reading, Reading::Events)
            && self.cursor().is_none()
    }

    /// Whether a JSON-RPC response comes on this exchange.
    pub(super) fn carries_response(&self) -> bool {
        matches!(
            self.purpose,
            Purpose::Message(Class::Call | Class::Handshake | Class::Subscription)
        ) && self.route.dialect != Dialect::HttpSse
    }

    pub(super) fn target<'a>(&'a self, url: &'a Uri, endpoint: Option<&'a Uri>) -> &'a Uri {
        let endpoint = endpoint.filter(|_| self.unaccepted.is_some());
        self.redirect
            .as_ref()
            .map(|(target, _)| target)
            .or(endpoint)
            .unwrap_or(url)
    }
}

impl Client {
    pub(super) fn open_exchange(
        &mut self,
        serial: Serial,
        purpose: Purpose,
        message: Option<Outgoing>,
    ) {
        let exchange = Exchange::new(purpose, self.route.clone(), message, self.protocol.now);
        self.exchanges.insert(serial, Box::new(exchange));
        self.launch(serial);
    }

    /// Starts the exchange's next request, unless it must be held.
    pub(super) fn launch(&mut self, serial: Serial) {
        let is_due = |renew_at| renew_at < self.protocol.now;
        if self.credentials.renew_at.is_some_and(is_due) && self.life == super::Life::Open {
            self.ask_for_token(Default::default());
        }
        let Some(exchange) = self.exchanges.get_mut(&serial) else {
            return;
        };
        let needs_endpoint =
            exchange.route.dialect == Dialect::HttpSse && exchange.unaccepted.is_some();
        if self.credentials.awaits_token || needs_endpoint && self.endpoint.is_none() {
            exchange.link = Link::Held;
            return;
        }
        let connect_by = self.protocol.now + self.protocol.config.connect_timeout;
        let (connection, is_open) = self.pool.acquire(serial, self.protocol.now, connect_by);
        exchange.link = Link::On(connection);
        if is_open {
            self.transmit(serial, connection);
        } else {
            self.protocol.alarm.set(connect_by);
        }
    }

    pub(super) fn release_held(&mut self) {
        let held = self
            .exchanges
            .iter()
            .filter(|(_, exchange)| exchange.link == Link::Held);
        held.map(|(serial, _)| *serial)
            .collect::<Vec<_>>()
            .into_iter()
            .for_each(|serial| self.launch(serial));
    }

    pub(super) fn fail_held(&mut self, error: &Error) {
        let held = self
            .exchanges
            .iter()
            .filter(|(_, it)| it.link == Link::Held);
        for serial in held.map(|(serial, _)| *serial).collect::<Vec<_>>() {
            self.recover(serial, Break::Bad(error.clone()));
        }
    }

    pub(super) fn transmit(&mut self, serial: Serial, id: ConnectionId) {
        let Some(exchange) = self.exchanges.get(&serial) else {
            return;
        };
        let body = exchange
            .unaccepted
            .as_ref()
            .map_or(&[][..], |message| &message.body);
        match self
            .head(exchange)
            .and_then(|head| framing::write(head, body, self.credentials.forwarding.is_some()).ok())
        {
            Some((bytes, reader)) => {
                self.pool.connections[id].reader = reader;
                self.pool.io.push_back(Io::Send(id, bytes));
                self.exchanges.entry(serial).and_modify(|exchange| {
                    (exchange.may_have_arrived, exchange.token_number) =
                        (true, self.credentials.token_number);
                });
                self.restart_read_clock(id);
            }
            None => {
                self.pool.close(id);
                self.recover(
                    serial,
                    Break::Bad(Error::Invalid(
                        "the request does not fit in HTTP headers".into(),
                    )),
                );
            }
        }
    }

    fn head(&self, exchange: &Exchange) -> Option<Request<()>> {
        let mut head = Request::new(());
        *head.uri_mut() = exchange.target(&self.url, self.endpoint.as_ref()).clone();
        let mut headers = self.credentials.headers();
        if let Some(version) = exchange.route.version {
            headers.insert(PROTOCOL_VERSION, HeaderValue::from_static(version.as_str()));
        }
        if let Some(id) = &exchange.route.session_id {
            headers.insert(SESSION_ID, id.clone());
        }
        if let Some(message) = &exchange.unaccepted {
            *head.method_mut() = Method::POST;
            headers.insert(
                header::ACCEPT,
                HeaderValue::from_static("application/json, text/event-stream"),
            );
            headers.insert(
                header::CONTENT_TYPE,
                HeaderValue::from_static("application/json"),
            );
            headers.insert(header::CONTENT_LENGTH, message.body.len().into());
            for (name, value) in &message.mirrored {
                headers
                    .try_insert(
                        HeaderName::try_from(name.as_ref()).ok()?,
                        value.try_into().ok()?,
                    )
                    .ok()?;
            }
        } else if exchange.purpose == Purpose::Delete {
            *head.method_mut() = Method::DELETE;
        } else {
            headers.insert(
                header::ACCEPT,
                HeaderValue::from_static("text/event-stream"),
            );
            if let Some(cursor) = exchange.cursor() {
                headers.insert(
                    LAST_EVENT_ID,
                    HeaderValue::from_bytes(cursor.as_bytes()).ok()?,
                );
            }
        }
        *head.headers_mut() = headers;
        Some(head)
    }

    /// Ends an exchange. If `gently`, its connection may be used again.
    pub(super) fn remove_exchange(
        &mut self,
        serial: Serial,
        gently: bool,
    ) -> Option<Box<Exchange>> {
        let exchange = self.exchanges.remove(&serial)?;
        self.disconnect(exchange.link, gently);
        if exchange.purpose == Purpose::Message(Class::Control) {
            self.protocol.undelivered_controls =
                self.protocol.undelivered_controls.saturating_sub(1);
        }
        Some(exchange)
    }
}
