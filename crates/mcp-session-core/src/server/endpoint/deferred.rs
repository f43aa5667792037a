//! Exchanges whose session is not here: they wait until it is restored, or carry another node's response.

use super::Endpoint;
use crate::server::http::Content;
use crate::server::{Admitted, Event, ExchangeId, Output, Reason, Refusal, ResponseHead};
use crate::{Dialect, Time, Version};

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

impl Endpoint {
    /// Opens an exchange for a request that cannot be served yet. It is polled like any other, and has no
    /// output until [`Self::serve_deferred`], [`Self::relay_head`] or [`Self::refuse`].
    pub fn defer(&mut self, now: Time, request: &Admitted) -> ExchangeId {
        let id = self.open_exchange(
            now,
            request,
            500,
            Dialect::Streamable.facts(Version::LATEST_HANDSHAKE),
        );
        let (exchange, charged) = (
            &mut self.exchanges[id],
            request.head.len() + request.parts().1.len(),
        );
        (exchange.deferred, exchange.batch, exchange.charged) = (true, u64::MAX, charged);
        self.usage.buffered_bytes += charged;
        id
    }

    /// Like [`Self::handle_request`], with the response on the exchange that [`Self::defer`] gave. If its
    /// client has left, the request is dropped.
    pub fn serve_deferred(
        &mut self,
        now: Time,
        id: ExchangeId,
        request: &mut Admitted,
    ) -> Result<(), Refusal> {
        if !self.awaits_head(id) {
            return Ok(());
        }
        let served = self.handle_request(now, request)?;
        let Some([deferred, fresh]) = self.exchanges.get_disjoint_mut([id, served]) else {
            return Ok(());
        };
        std::mem::swap(deferred, fresh);
        // Neither has a timer: one was never polled, and the other waits for ever.
        (deferred.waiting, fresh.deferred) = (fresh.waiting, false);
        if let Some(stream) = deferred.stream {
            self.streams[stream].reader = Some(id);
        }
        let mut held = self
            .journal
            .iter_mut()
            .flat_map(|journal| &mut journal.held);
        if let Some(held) = held.rfind(|held| held.exchange == served) {
            held.exchange = id;
        }
        self.remove_exchange(now, served);
        self.signal(id);
        Ok(())
    }

    /// Gives a deferred exchange the response of another node's endpoint: all of it, or with no `body`,
    /// the head of an event stream.
    pub fn relay_head<'h>(
        &mut self,
        id: ExchangeId,
        status: u16,
        headers: impl IntoIterator<Item = (&'h str, &'h str)>,
        body: Option<Vec<u8>>,
    ) {
        let mut head = ResponseHead::new(status);
        head.content = body
            .as_ref()
            .map_or(Content::EventStream, |body| Content::Other(body.len()));
        for (name, value) in headers {
            let mut known = RELAYED_HEADERS
                .iter()
                .chain(CONTENT_HEADERS.iter().filter(|_| body.is_some()));
            if let Some(name) = known.find(|known| **known == name) {
                head.add(name, value.to_owned());
            }
        }
        if self.awaits_head(id) {
            self.exchanges[id].deferred = body.is_none();
            self.replace_output(id, head, body.unwrap_or_default());
        }
    }

    /// Adds to a relayed event stream. Add more once [`Self::relay_backlog`] is zero.
    pub fn relay_events(&mut self, id: ExchangeId, bytes: &[u8], is_last: bool) {
        if let Some(exchange) = self
            .exchanges
            .get_mut(id)
            .filter(|exchange| exchange.deferred && exchange.batch == 0)
        {
            exchange.bytes.extend_from_slice(bytes);
            exchange.deferred = !is_last;
            self.recharge_exchange(id);
            self.signal(id);
        }
    }

    /// The bytes that a deferred exchange has yet to send; `None` once it takes no more.
    /// [`Event::Consumed`] says when to look again.
    pub fn relay_backlog(&self, id: ExchangeId) -> Option<usize> {
        self.exchanges
            .get(id)
            .filter(|exchange| exchange.deferred)
            .map(|exchange| exchange.bytes.len())
    }

    /// Gives up on an exchange whose request may have been served. It is refused as such, or, if its
    /// head has gone out, it breaks off.
    pub fn interrupt(&mut self, now: Time, id: ExchangeId) {
        let refusal = if self
            .exchanges
            .get(id)
            .is_some_and(|exchange| exchange.repeatable)
        {
            Refusal::store_unavailable()
        } else {
            Reason::OutcomeUnknown.because(
                "the session's node was lost: the request may or may not have taken effect",
            )
        };
        self.refuse(now, id, &refusal);
    }

    /// Puts `refusal` in the place of whatever an exchange has yet to send. If its head has gone out, it
    /// only ends.
    pub fn refuse(&mut self, now: Time, id: ExchangeId, refusal: &Refusal) {
        let Some(exchange) = self.exchanges.get_mut(id) else {
            return;
        };
        (exchange.undecided, exchange.deferred) = (None, false);
        self.detach(now, id);
        let (head, body) = refusal.response().into_parts();
        self.replace_output(id, head, body);
    }

    fn awaits_head(&self, id: ExchangeId) -> bool {
        self.exchanges
            .get(id)
            .is_some_and(|exchange| exchange.deferred && exchange.batch != 0)
    }

    fn replace_output(&mut self, id: ExchangeId, mut head: ResponseHead, body: Vec<u8>) {
        let exchange = &mut self.exchanges[id];
        if let Some(unsent) = &mut exchange.head {
            let for_cors =
                |(name, _): &(&str, &str)| name.starts_with("access-control-") || *name == "vary";
            unsent
                .headers()
                .filter(for_cors)
                .for_each(|(name, value)| head.add(name, value.to_owned()));
            (*unsent, exchange.bytes) = (head, body);
        }
        exchange.batch = 0;
        self.recharge_exchange(id);
        self.signal(id);
    }

    /// Follows the output of all that a relayed stream was given.
    pub(super) fn poll_deferred(&mut self, id: ExchangeId) -> Output {
        let exchange = &mut self.exchanges[id];
        // The client of a GET comes back, through a node that is not shutting down.
        let ends = self.draining && exchange.repeatable;
        exchange.sent = 0;
        if !std::mem::take(&mut exchange.bytes).is_empty() {
            self.recharge_exchange(id);
            self.events.push_back(Event::Consumed(id));
        }
        if ends {
            Output::End
        } else {
            self.wait(id, Time::NEVER)
        }
    }
}
