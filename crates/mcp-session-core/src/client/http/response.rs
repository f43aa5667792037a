//! Reads what the server answers: a JSON body, an event stream or a refusal.

use std::time::Duration;

use sse_core::SseEvent;
use ureq_proto::http::{Response, header};

use super::exchange::{Link, Purpose, SESSION_ID};
use super::fields::{self, text};
use super::recovery::Break;
use super::{Client, url};
use crate::Excerpt;
use crate::client::protocol::{Class, Serial};
use crate::client::timing::Backoff;
use crate::client::{Error, Event, HttpError, Reply, message};
use crate::jsonrpc::Kind;

const MAX_REFUSAL_BYTES: usize = 64 << 10;
const MAX_REDIRECTS: u8 = 5;

/// What the body that is arriving holds.
#[derive(Default)]
pub(super) enum Reading {
    #[default]
    Nothing,
    /// With its declared length, or zero.
    Json(Vec<u8>, usize),
    Events,
    Refusal(Box<HttpError>, Vec<u8>),
}

/// Whether an event that is not JSON-RPC is only a server's own heartbeat or greeting, such as `data: ping`.
/// Anything that may be a broken message must not be lost in silence.
fn is_chatter(data: &str) -> bool {
    !["jsonrpc", "method", "result", "error"]
        .iter()
        .any(|key| data.contains(key))
}

fn too_long(limit: usize) -> Error {
    Error::BadReply(format!(
        "a message is longer than {limit} bytes (`max_message_bytes`)"
    ))
}

impl Client {
    pub(super) fn begin_response(
        &mut self,
        serial: Serial,
        head: &Response<()>,
    ) -> Result<(), Error> {
        let (status, headers) = (head.status().as_u16(), head.headers());
        self.credentials.keep_cookies(headers, self.protocol.now);
        let limit = self.protocol.config.max_message_bytes;
        let Some(exchange) = self.exchanges.get_mut(&serial) else {
            return Ok(());
        };
        if let (307 | 308, Some(location)) = (status, text(headers, header::LOCATION)) {
            let hops = exchange.redirect.as_ref().map_or(0, |(_, hops)| *hops);
            if hops == MAX_REDIRECTS {
                return Err(Error::BadReply(format!(
                    "more than {MAX_REDIRECTS} redirects"
                )));
            }
            let target =
                url::resolve(exchange.target(&self.url, self.endpoint.as_ref()), location)?;
            (exchange.redirect, exchange.may_have_arrived) =
                (Some((target, hops + 1)), exchange.unaccepted.is_none());
            let link = std::mem::replace(&mut exchange.link, Link::Held);
            self.disconnect(link, true);
            self.launch(serial);
            return Ok(());
        }
        let media_type = text(headers, header::CONTENT_TYPE)
            .unwrap_or_default()
            .split(';')
            .next()
            .unwrap_or_default();
        let is_stream = media_type.trim().eq_ignore_ascii_case("text/event-stream");
        let is_get = exchange.unaccepted.is_none() && exchange.purpose != Purpose::Delete;
        if !head.status().is_success() || is_get && status == 204 {
            exchange.reading = Reading::Refusal(
                Box::new(fields::refusal(head, self.protocol.now)),
                Vec::new(),
            );
            return Ok(());
        }
        (exchange.unaccepted, exchange.token_refusals) = (None, 0);
        if !is_get && !exchange.carries_response() {
            let has_response = matches!(
                exchange.purpose,
                Purpose::Message(Class::Call | Class::Handshake)
            );
            let is_current = exchange.route.number == self.route.number;
            self.remove_exchange(serial, true);
            if !has_response {
                self.protocol.settle(serial, Ok(Reply::empty()));
            } else if !is_current {
                self.protocol.settle(
                    serial,
                    Err(Error::OutcomeUnknown("the session ended".into())),
                );
            }
            return Ok(());
        }
        if let Some(id) = headers.get(SESSION_ID).filter(|id| !id.is_empty())
            && self.protocol.accept_session(serial)
        {
            self.route.session_id = Some(id.clone());
            exchange.route.session_id = Some(id.clone());
        }
        if let Some(coding) = text(headers, header::CONTENT_ENCODING)
            && !["", "identity", "none", "utf-8"]
                .iter()
                .any(|plain| coding.eq_ignore_ascii_case(plain))
        {
            return Err(Error::BadReply(format!(
                "it has the `Content-Encoding` {}, unasked",
                Excerpt(coding)
            )));
        }
        if !is_stream {
            if !exchange.carries_response() {
                return Err(Error::BadReply(format!(
                    "{} where an event stream should be",
                    Excerpt(media_type)
                )));
            }
            let declared =
                text(headers, header::CONTENT_LENGTH).and_then(|it| it.parse::<u64>().ok());
            let declared = usize::try_from(declared.unwrap_or(0))
                .ok()
                .filter(|len| *len <= limit);
            exchange.reading = Reading::Json(Vec::new(), declared.ok_or_else(|| too_long(limit))?);
            return Ok(());
        }
        let started_afresh =
            exchange.attached.replace(self.protocol.now).is_some() && exchange.cursor().is_none();
        exchange.decoder(limit).reconnect();
        exchange.reading = Reading::Events;
        let missed = text(headers, "mcp-replay-missed").filter(|it| *it != "0");
        if missed.is_some() || started_afresh {
            let count = missed.and_then(|it| it.parse().ok());
            self.protocol.emit(Event::Missed {
                call: self.protocol.call_of(serial),
                count,
            });
        }
        Ok(())
    }

    pub(super) fn continue_response(
        &mut self,
        serial: Serial,
        mut bytes: &[u8],
    ) -> Result<(), Error> {
        let limit = self.protocol.config.max_message_bytes;
        while let Some(exchange) = self.exchanges.get_mut(&serial) {
            let event = match &mut exchange.reading {
                Reading::Events => {
                    let cursor =
                        (exchange.purpose == Purpose::Shared).then(|| exchange.cursor().cloned());
                    exchange
                        .decoder(limit)
                        .next(&mut bytes)
                        .map(|event| (event, cursor))
                }
                Reading::Json(body, _) if body.len() + bytes.len() > limit => {
                    return Err(too_long(limit));
                }
                Reading::Refusal(_, body) if body.len() + bytes.len() > MAX_REFUSAL_BYTES => {
                    body.extend_from_slice(&bytes[..MAX_REFUSAL_BYTES - body.len()]);
                    let link = exchange.link;
                    self.disconnect(link, false);
                    self.end_response(serial, None);
                    None
                }
                Reading::Json(body, declared) => {
                    // Doubling would copy a long body over and over. Memory still follows what has arrived.
                    if body.len() + bytes.len() >= *declared / 16 {
                        body.reserve_exact(declared.saturating_sub(body.len()));
                    }
                    body.extend_from_slice(bytes);
                    None
                }
                Reading::Refusal(_, body) => {
                    body.extend_from_slice(bytes);
                    None
                }
                Reading::Nothing => None,
            };
            match event {
                None => break,
                Some((Err(_), _)) => return Err(too_long(limit)),
                Some((Ok(SseEvent::Retry(millis)), _)) => {
                    let retry = Some(Duration::from_millis(millis.into()));
                    self.exchanges
                        .entry(serial)
                        .and_modify(|exchange| exchange.retry = retry);
                }
                Some((Ok(SseEvent::Message(event)), cursor_before)) => {
                    match (event.event.as_ref(), cursor_before) {
                        ("endpoint", Some(cursor)) => {
                            self.take_endpoint(serial, &event.data, cursor)?
                        }
                        ("message", _) if !event.data.is_empty() => {
                            match self.deliver(serial, &event.data) {
                                Err(_) if is_chatter(&event.data) => {}
                                delivered => delivered?,
                            }
                        }
                        _ => {}
                    }
                }
            }
        }
        Ok(())
    }

    fn deliver(&mut self, serial: Serial, text: &str) -> Result<(), Error> {
        let payload = message::parse(text)?;
        let (mut origin, mut is_current) = (Some(serial), true);
        if let Some(exchange) = self.exchanges.get_mut(&serial) {
            exchange.backoff = Backoff::default();
            origin.take_if(|_| !exchange.carries_response());
            is_current = exchange.route.number == self.route.number;
        }
        // A request from a lost session would be answered in the new one, where its ID means another.
        for message in payload
            .messages()
            .iter()
            .filter(|it| is_current || it.kind() != Kind::Request)
        {
            self.protocol.receive(message, origin);
        }
        // At once, so that what follows is treated the same whether or not it came in the same read.
        self.follow_directives();
        Ok(())
    }

    /// The response is over, and has no connection any more. `cut` says why, if it is not whole.
    pub(super) fn end_response(&mut self, serial: Serial, cut: Option<String>) {
        let Some(exchange) = self.exchanges.get_mut(&serial) else {
            return;
        };
        exchange.link = Link::Held;
        let cause = match (std::mem::take(&mut exchange.reading), cut) {
            (Reading::Refusal(refusal, body), _) => {
                Break::Refused(Box::new(refusal.with_body(&String::from_utf8_lossy(&body))))
            }
            (_, Some(cause)) => Break::Cut(cause),
            (Reading::Json(body, _), None) if !body.trim_ascii().is_empty() => {
                let text = simdutf8::basic::from_utf8(&body)
                    .map_err(|_| Error::BadReply("invalid UTF-8".into()));
                match text.and_then(|text| self.deliver(serial, text)) {
                    Ok(()) if !self.exchanges.contains_key(&serial) => return,
                    Ok(()) => Break::Bad(Error::BadReply(
                        "the body holds no response to the request".into(),
                    )),
                    Err(error) => Break::Bad(error),
                }
            }
            (_, None) => Break::Cut("the reply ended with no response".into()),
        };
        self.recover(serial, cause);
    }
}
