//! Exchanges whose response comes from elsewhere: from another node, or from a refusal that takes its place.

use super::Delivery;
use crate::server::context::Context;
use crate::server::exchange::State;
use crate::server::http::Content;
use crate::server::{ExchangeId, Reason, Refusal, ResponseHead};

/// The headers that an endpoint or a refusal can set, apart from those for CORS.
const RELAYED_HEADERS: [&str; 6] = [
    "allow",
    "mcp-replay-missed",
    "mcp-session-id",
    "retry-after",
    "set-cookie",
    "x-connection-id",
];
/// An event stream implies its own values for these.
const CONTENT_HEADERS: [&str; 2] = ["cache-control", "content-type"];

impl Delivery {
    pub(crate) fn is_deferred(&self, id: ExchangeId) -> bool {
        let state = self.exchanges.get(id).map(|exchange| exchange.state());
        matches!(state, Some(State::Deferred))
    }

    pub(crate) fn relay_head<'h>(
        &mut self,
        cx: &mut Context,
        id: ExchangeId,
        status: u16,
        headers: impl IntoIterator<Item = (&'h str, &'h str)>,
        body: Option<Vec<u8>>,
    ) {
        if !self.is_deferred(id) {
            return;
        }
        let (content, content_headers) = match &body {
            Some(body) => (Content::Other(body.len()), &CONTENT_HEADERS[..]),
            None => (Content::EventStream, &[][..]),
        };
        let mut head = ResponseHead::new(status);
        head.set_content(content);
        for (name, value) in headers {
            let mut known = RELAYED_HEADERS.iter().chain(content_headers);
            if let Some(name) = known.find(|known| **known == name) {
                head.add(name, value.to_owned());
            }
        }
        let exchange = &mut self.exchanges[id];
        exchange.replace(cx, head, body.unwrap_or_default());
        exchange.relay(cx, &[], content != Content::EventStream);
        cx.events.wake(id);
    }

    pub(crate) fn relay_events(
        &mut self,
        cx: &mut Context,
        id: ExchangeId,
        bytes: &[u8],
        is_last: bool,
    ) {
        if let Some(exchange) = self.exchanges.get_mut(id)
            && let State::Relayed = exchange.state()
        {
            exchange.relay(cx, bytes, is_last);
            cx.events.wake(id);
        }
    }

    pub(crate) fn relay_backlog(&self, id: ExchangeId) -> Option<usize> {
        let exchange = self.exchanges.get(id)?;
        let takes_more = matches!(exchange.state(), State::Deferred | State::Relayed);
        takes_more.then(|| exchange.len())
    }

    /// Gives up on an exchange whose request may have been served.
    pub(crate) fn interrupt(&mut self, cx: &mut Context, id: ExchangeId) {
        let refusal = match self.exchanges.get(id) {
            Some(exchange) if exchange.is_repeatable() => Refusal::store_unavailable(),
            _ => Reason::OutcomeUnknown.because(
                "the session's node was lost: the request may or may not have taken effect",
            ),
        };
        self.refuse(cx, id, &refusal);
    }

    /// Puts `refusal` in the place of whatever an exchange has yet to send. If its head has gone out, it only ends.
    pub(crate) fn refuse(&mut self, cx: &mut Context, id: ExchangeId, refusal: &Refusal) {
        self.detach(cx, id);
        let Some(exchange) = self.exchanges.get_mut(id) else {
            return;
        };
        let (head, body) = refusal.response().into_parts();
        exchange.replace(cx, head, body);
        cx.journal.stop_holding(id);
        cx.events.wake(id);
    }
}
