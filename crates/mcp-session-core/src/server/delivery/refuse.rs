//! Exchanges whose response is replaced by a refusal, because the store cannot take what it promised.

use super::Delivery;
use crate::server::context::Context;
use crate::server::{ExchangeId, Refusal};

impl Delivery {
    /// Gives up on an exchange whose request may have been served.
    pub(crate) fn interrupt(&mut self, cx: &mut Context, id: ExchangeId) {
        let refusal = match self.exchanges.get(id) {
            Some(exchange) if exchange.is_repeatable() => Refusal::store_unavailable(),
            _ => Refusal::outcome_unknown(),
        };
        self.refuse(cx, id, &refusal);
    }

    /// Puts `refusal` in the place of whatever an exchange has yet to send. If its head has gone out, it only ends.
    pub(crate) fn refuse(&mut self, cx: &mut Context, id: ExchangeId, refusal: &Refusal) {
        self.stop_reading(cx, id);
        let Some(exchange) = self.exchanges.get_mut(id) else {
            return;
        };
        let (head, body) = refusal.response().into_parts();
        exchange.replace(cx, head, body);
        cx.journal.stop_holding(id);
        cx.events.wake(id);
    }
}
