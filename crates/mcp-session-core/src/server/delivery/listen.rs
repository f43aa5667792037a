//! Attaches a GET or a pipe to a stream.

use super::Delivery;
use crate::replay::{self, EventWriter, Piece};
use crate::server::context::Context;
use crate::server::event::{SessionKey, StreamKey};
use crate::server::record::StreamKind;
use crate::server::{ExchangeId, Holder, Notification};
use crate::{LogLevel, Rules};

/// Where a GET starts to read.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Start {
    /// After its cursor.
    After(u64),
    /// After all that has been written.
    Unsent,
    /// The same, for a client whose cursor is on a stream that is no longer kept.
    UnsentAfterGap,
}

impl Delivery {
    /// Makes the exchange of a GET the reader of a stream. An HTTP+SSE stream opens with `endpoint_url`.
    pub(crate) fn attach(
        &mut self,
        cx: &mut Context,
        id: ExchangeId,
        key: StreamKey,
        start: Start,
        endpoint_url: Option<&str>,
    ) {
        // The old connection may only look alive, so the new one takes over.
        if let Some(old) = self.streams.attach(key, id) {
            self.exchanges[old].take_stream();
            cx.events.wake(old);
        }
        let position = match start {
            Start::After(position) => Some(position),
            Start::Unsent | Start::UnsentAfterGap => None,
        };
        self.streams.seek(cx, key, position);
        let stream = &self.streams[key];
        if stream.kind() != StreamKind::Call
            && let Some(session) = stream.session()
        {
            self.start_listening(cx, session, key);
        }

        self.start_events(cx, id, key);
        if let Some(url) = endpoint_url {
            let position = self.streams[key].log().written();
            self.exchanges[id].write_ahead(|writer, out| writer.endpoint(out, position, url));
        }
        self.report_gaps_in_head(cx, id, key, start);
        // Proxies hold a head back until some of the body follows it.
        self.exchanges[id].write_ahead(|_, out| replay::write_keep_alive(out));
        self.streams.release_senders(cx, key);
    }

    /// Opens a pipe's stream, and the exchange that is its output.
    pub(crate) fn open_pipe(
        &mut self,
        cx: &mut Context,
        session: SessionKey,
        holder: Holder,
        rules: Rules,
    ) -> StreamKey {
        let id = self.open(cx, holder, None);
        let key = self.streams.open_pipe(cx, session);
        self.streams.attach(key, id);
        self.exchanges[id].start_pipe(key, rules);
        self.start_listening(cx, session, key);
        key
    }

    fn start_listening(&mut self, cx: &mut Context, session: SessionKey, key: StreamKey) {
        self.streams.start_listening(cx, session, key);
        let listeners = self.streams.of_session(session).listeners();
        if listeners.len() > cx.limits().listeners_per_session.max(1)
            && let Some(oldest) = self.streams[listeners[0]].reader()
        {
            self.stop_reading(cx, oldest);
            cx.events.wake(oldest);
        }
        // Any gap at the queue's front belongs in the head's count.
        self.streams.take_from_queue(cx, key);
    }

    fn report_gaps_in_head(
        &mut self,
        cx: &mut Context,
        id: ExchangeId,
        key: StreamKey,
        start: Start,
    ) {
        let missed = self.streams[key].log().missing();
        let mut gaps = Vec::new();
        if start == Start::UnsentAfterGap {
            gaps.push(None);
        }
        if missed > 0 {
            gaps.push(Some(missed));
        }
        if let Some(first) = gaps.first() {
            let count = first.map_or("unknown".into(), |missed| missed.to_string());
            self.exchanges[id].add_header("mcp-replay-missed", count);
        }
        for missed in gaps {
            let mut warning = Vec::new();
            self.report_gap(cx, key, missed, &mut warning);
            self.exchanges[id].write_ahead(|_, out| out.append(&mut warning));
        }
    }

    /// Tells the host of a gap, and writes a warning for the client to `out` if the server declares logging.
    /// The warning has no event ID, because it is not part of the log.
    pub(super) fn report_gap(
        &self,
        cx: &mut Context,
        key: StreamKey,
        missed: Option<u64>,
        out: &mut Vec<u8>,
    ) {
        if let Some(session) = self.streams[key].session() {
            let session = self.streams.of_session(session).id();
            cx.events.report_gap(session, missed);
        }
        if !cx.gate.declares_logging {
            return;
        }
        let message = match missed {
            Some(missed) => format!("{missed} messages were lost before they could be delivered"),
            None => "the stream to resume is no longer kept, so messages may have been lost".into(),
        };
        let data = serde_json::json!({ "message": message, "missed": missed });
        let mut buffer = Vec::new();
        let Ok(warning) =
            Notification::log(&mut buffer, LogLevel::Warning, Some("mcp-session"), &data)
        else {
            return;
        };
        if self.reader(key).is_some_and(|reader| reader.rules().lines) {
            return out.extend_from_slice(&warning.line);
        }
        let piece = Piece {
            position: 0,
            starts_message: true,
            bytes: &warning.line,
        };
        EventWriter::default().message(out, piece);
    }
}
