//! Turns an exchange into bytes, as its connection asks for them.

use super::Endpoint;
use super::timers::Timer;
use crate::server::event::StreamKey;
use crate::server::log::{Lane, Piece};
use crate::server::record::StreamRecord;
use crate::server::{Event, ExchangeId, Gap, Notification, Output, sse};
use crate::{LogLevel, Time};

/// About how much one poll gives: enough to share a write, and little to hold for a slow reader.
const POLL_BYTES: usize = 256 * 1024;

impl Endpoint {
    /// Appends the next part of an exchange's body to `out`, after giving its head.
    ///
    /// Poll only when the connection can take more: that is what makes a sender wait for a slow reader.
    pub fn poll_output(&mut self, now: Time, id: ExchangeId, out: &mut Vec<u8>) -> Output {
        let Some(exchange) = self.exchanges.get(id) else {
            return Output::End;
        };
        if let (Some(undecided), Some(stream)) = (exchange.undecided, exchange.stream) {
            // Only a resumable stream gains from an early start. In 2026-07-28 it would also fix the status.
            let limits = self.limits();
            let patience = if exchange.facts.resumable {
                limits.json_reply_time
            } else {
                limits.keep_alive
            };
            let switch_at = if undecided.accept.sse {
                exchange.close_at.min(exchange.last_output + patience)
            } else {
                Time::NEVER
            };
            if now < switch_at || !self.start_streaming(now, stream) {
                return self.wait(id, switch_at);
            }
            sse::comment(&mut self.exchanges[id].bytes);
        }
        if !self.is_stored(self.exchanges[id].batch) {
            return self.wait(id, Time::NEVER);
        }
        let exchange = &mut self.exchanges[id];
        if let Some(head) = exchange.head.take() {
            return Output::Head(head);
        }
        let start = out.len();
        let unsent = &exchange.bytes[exchange.sent..];
        out.extend_from_slice(&unsent[..unsent.len().min(POLL_BYTES)]);
        if unsent.len() > POLL_BYTES {
            exchange.sent += POLL_BYTES;
            return Output::More;
        }
        let output = match exchange.stream {
            Some(stream) => {
                (exchange.bytes, exchange.sent) = (Vec::new(), 0);
                self.poll_events(now, id, stream, out, start)
            }
            None if exchange.deferred => self.poll_deferred(id),
            None => Output::End,
        };
        if output == Output::End {
            self.remove_exchange(now, id);
        }
        output
    }

    fn poll_events(
        &mut self,
        now: Time,
        id: ExchangeId,
        key: StreamKey,
        out: &mut Vec<u8>,
        start: usize,
    ) -> Output {
        let mut full = false;
        // Messages leave the queue only as they go out, so that a break strands none of them here.
        while !full
            && (self.read_segment(now, id, key, out)
                || self.streams[key].log.is_drained() && self.draw(now, key))
        {
            full = out.len() - start >= POLL_BYTES;
        }
        if out.len() > start {
            self.exchanges[id].last_output = now;
            self.after_reading(now, key);
        }
        let (exchange, stream) = (&mut self.exchanges[id], &self.streams[key]);
        let config = self.gate.config();
        if !full
            && stream.log.is_drained()
            && (stream.closed || self.draining)
            && stream.calls.is_empty()
        {
            return Output::End;
        }
        if exchange.facts.lines {
            let close_at = exchange.close_at;
            return if full {
                Output::More
            } else {
                self.wait(id, close_at)
            };
        }
        if exchange.close_at <= now && !stream.log.is_inside_message() {
            sse::retry(out, config.retry);
            return Output::End;
        }
        if full {
            return Output::More;
        }
        if exchange.last_output + config.limits.keep_alive <= now && out.len() == start {
            sse::comment(out);
            exchange.last_output = now;
        }
        let deadline = exchange
            .close_at
            .min(exchange.last_output + config.limits.keep_alive);
        self.wait(id, deadline)
    }

    /// Says whether the reader moved.
    fn read_segment(
        &mut self,
        now: Time,
        id: ExchangeId,
        key: StreamKey,
        out: &mut Vec<u8>,
    ) -> bool {
        let (exchange, log) = (&self.exchanges[id], &mut self.streams[key].log);
        if log.read(POLL_BYTES, |piece| {
            write_piece(out, exchange.facts.lines, &exchange.id_prefix, piece)
        }) {
            return true;
        }
        let (missed, end) = (log.skip_gap(), log.written());
        if missed == 0 {
            return false;
        }
        // A gap that the head counted may have run into a newer one since.
        let unreported = missed.min(end.saturating_sub(exchange.gaps_reported));
        if unreported > 0 {
            self.report_gap(key, Some(unreported), out);
        }
        self.fail_lost_asks(now, key, end - missed + 1..=end);
        true
    }

    fn after_reading(&mut self, now: Time, key: StreamKey) {
        let stream = &self.streams[key];
        if stream.number.is_none() {
            let through = stream.log.written();
            Lane::BOTH
                .into_iter()
                .for_each(|lane| self.change(now, key, StreamRecord::Trimmed { lane, through }));
        }
        self.settle(key);
        self.release_senders(now, key);
        self.enforce_retention(now, self.streams[key].session);
    }

    /// Tells the host, and the client if it can be told. The notice has no ID: it is not part of the log.
    pub(super) fn report_gap(&mut self, key: StreamKey, missed: Option<u64>, out: &mut Vec<u8>) {
        let stream = &self.streams[key];
        if let Some(session) = stream.session {
            self.tell_gap(Gap {
                session: self.sessions[session].info.id,
                missed,
            });
        }
        let message = match missed {
            Some(missed) => format!("{missed} messages were lost before they could be delivered"),
            None => "the stream to resume is no longer kept, so messages may have been lost".into(),
        };
        let data = serde_json::json!({ "message": message, "missed": missed });
        let mut buffer = Vec::new();
        let notice = Notification::log(&mut buffer, LogLevel::Warning, Some("mcp-session"), &data);
        if let Some(notice) = notice.ok().filter(|_| self.gate.declares_logging) {
            let bare = self.streams[key]
                .reader
                .is_some_and(|reader| self.exchanges[reader].facts.lines);
            write_piece(
                out,
                bare,
                "",
                Piece {
                    position: 0,
                    starts_message: true,
                    bytes: &notice.line,
                },
            );
        }
    }

    pub(super) fn tell_gap(&mut self, gap: Gap) {
        self.gaps += 1;
        self.events.push_back(Event::Gap(gap));
    }

    pub(super) fn wait(&mut self, id: ExchangeId, deadline: Time) -> Output {
        let exchange = &mut self.exchanges[id];
        exchange.waiting = true;
        self.timers
            .arm(&mut exchange.armed, Timer::Exchange(id), deadline);
        Output::Pending
    }
}

#[inline]
fn write_piece(out: &mut Vec<u8>, bare: bool, id_prefix: &str, piece: Piece<'_>) {
    if bare {
        out.extend_from_slice(piece.bytes)
    } else {
        sse::message(out, id_prefix, piece)
    }
}
