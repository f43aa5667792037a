//! Turns an exchange into bytes, as its connection asks for them.

use super::Delivery;
use crate::server::context::Context;
use crate::server::event::StreamKey;
use crate::server::exchange::State;
use crate::server::{ExchangeId, Output};
use crate::{Time, replay};

/// About how much one poll gives: enough to share a write, and little to hold for a slow reader.
const POLL_BYTES: usize = 256 * 1024;

impl Delivery {
    /// See [`Endpoint::poll_output`](crate::server::Endpoint::poll_output).
    pub(crate) fn poll_output(
        &mut self,
        cx: &mut Context,
        id: ExchangeId,
        out: &mut Vec<u8>,
    ) -> Output {
        let Some(exchange) = self.exchanges.get(id) else {
            return Output::End;
        };
        if let State::Undecided { stream, .. } = *exchange.state() {
            let stream_at = exchange.stream_at(cx.limits());
            if cx.now < stream_at || !self.ensure_events(cx, stream) {
                return self.wait(cx, id, stream_at);
            }
            self.exchanges[id].write_ahead(|_, out| replay::write_keep_alive(out));
        }
        if cx.journal.is_holding(id) {
            return self.wait(cx, id, Time::NEVER);
        }

        let exchange = &mut self.exchanges[id];
        if let Some(head) = exchange.take_head() {
            return Output::Head(head);
        }
        let start = out.len();
        if !exchange.write_bytes(out, POLL_BYTES) {
            return Output::More;
        }
        let output = match *exchange.state() {
            State::Events { stream, .. } | State::Pipe { stream, .. } => {
                exchange.discard_bytes(cx);
                self.poll_stream(cx, id, stream, out, start)
            }
            _ => Output::End,
        };
        if output == Output::End {
            self.remove(cx, id);
        }
        output
    }

    /// `start` is where this poll's output begins in `out`.
    fn poll_stream(
        &mut self,
        cx: &mut Context,
        id: ExchangeId,
        key: StreamKey,
        out: &mut Vec<u8>,
        start: usize,
    ) -> Output {
        let mut is_full = false;
        while !is_full && self.advance_reader(cx, id, key, out) {
            is_full = out.len() - start >= POLL_BYTES;
        }
        if out.len() > start {
            self.exchanges[id].note_output(cx.now);
            self.streams.finish_reading(cx, key);
        }

        let exchange = &mut self.exchanges[id];
        let stream = &self.streams[key];
        let is_input_closed = matches!(
            exchange.state(),
            State::Pipe {
                is_input_closed: true,
                ..
            }
        );
        let is_ending = stream.log().is_closed() || is_input_closed || cx.is_draining();
        if is_ending && !is_full && stream.log().is_drained() && !stream.has_calls() {
            return Output::End;
        }

        let mut deadline = exchange.close_at();
        if let State::Events { .. } = exchange.state() {
            if exchange.close_at() <= cx.now && !stream.log().is_inside_message() {
                replay::write_retry(out, cx.config().retry);
                return Output::End;
            }
            if exchange.keep_alive_at(cx.limits()) <= cx.now && out.len() == start {
                replay::write_keep_alive(out);
                exchange.note_output(cx.now);
            }
            deadline = deadline.min(exchange.keep_alive_at(cx.limits()));
        }
        if is_full {
            return Output::More;
        }
        self.wait(cx, id, deadline)
    }

    /// Writes the stream's next segment, passes a gap, or takes more from the session's queue. Returns false if
    /// there is nothing for now.
    fn advance_reader(
        &mut self,
        cx: &mut Context,
        id: ExchangeId,
        key: StreamKey,
        out: &mut Vec<u8>,
    ) -> bool {
        let exchange = &self.exchanges[id];
        if self
            .streams
            .read(key, POLL_BYTES, |piece| exchange.write_piece(out, piece))
        {
            return true;
        }
        let missed = self.streams.skip_gap(cx, key);
        let log = self.streams[key].log();
        if missed == 0 {
            return log.is_drained() && self.streams.take_from_queue(cx, key);
        }
        // A gap that the head counted may have run into a newer one since.
        let counted_through = match *exchange.state() {
            State::Events { gaps_reported, .. } => gaps_reported,
            _ => 0,
        };
        let uncounted = missed.min(log.written().saturating_sub(counted_through));
        if uncounted > 0 {
            self.report_gap(cx, key, Some(uncounted), out);
        }
        true
    }

    fn wait(&mut self, cx: &mut Context, id: ExchangeId, deadline: Time) -> Output {
        self.exchanges[id].wait(cx, id, deadline);
        Output::Pending
    }
}
