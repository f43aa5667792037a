//! GET: listen streams, HTTP+SSE streams and resumes, and the queue that listeners draw from.

use slotmap::Key;

use super::Endpoint;
use crate::server::event::{SessionKey, StreamKey};
use crate::server::http::Header;
use crate::server::log::Lane;
use crate::server::record::{StreamKind, StreamRecord};
use crate::server::{Admitted, Carrier, Event, EventId, ExchangeId, Gap, Reason, Refusal, sse};
use crate::{Dialect, Time, Version};

/// Where a GET starts to read.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Start {
    After(u64),
    /// After all that has been written.
    Unsent,
    /// The same, for a client whose cursor is this session's, from a stream or epoch that is no longer kept.
    Forgotten,
}

fn stream_gone() -> Refusal {
    Reason::StreamGone
        .because("this call's stream is no longer kept, so its outcome cannot be replayed")
}

impl Endpoint {
    pub(super) fn handle_get(
        &mut self,
        now: Time,
        request: &mut Admitted,
    ) -> Result<ExchangeId, Refusal> {
        let Some(session) = self.find_session(now, request) else {
            if request.resolution.carrier() == Some(Carrier::SessionHeader) {
                return Err(Refusal::unknown_session());
            }
            // An EventSource gives up for good on an error, so it gets a fresh session.
            self.check_accepting()?;
            let (id, version) = (
                self.adopt(request),
                request.version.unwrap_or(Version::V2024_11_05),
            );
            let session = self.open_session(
                now,
                id,
                Dialect::HttpSse,
                version,
                request.caller.principal.as_deref(),
            )?;
            self.events
                .push_back(Event::SessionOpened(self.sessions[session].info.clone()));
            let stream = self.open_stream(now, session, StreamKind::Shared);
            return Ok(self.attach(now, request, session, stream, Start::Unsent));
        };
        let cursor = request.head.get(Header::LastEventId).map(EventId::parse);
        if let Some((key, position)) = cursor
            .flatten()
            .and_then(|cursor| self.locate(session, cursor))
        {
            let stream = &self.streams[key];
            if stream.closed && position == stream.log.appended() {
                return Ok(self.nothing_follows(now, request, session));
            }
            // A stream with nothing left to give would move no cursor, and its client would ask for ever.
            if stream.closed && !stream.log.holds_any_after(position) {
                let missed = Some(stream.log.appended() - position);
                self.tell_gap(Gap {
                    session: self.sessions[session].info.id,
                    missed,
                });
                return Err(stream_gone());
            }
            self.resumes += 1;
            return Ok(self.attach(now, request, session, key, Start::After(position)));
        }
        let state = &self.sessions[session];
        let (shared, name) = (
            state.shared_stream(),
            cursor.flatten().map(|cursor| cursor.stream),
        );
        let is_forgotten = name.is_some_and(|name| name.owner == state.owner());
        if shared.is_none() && name.is_some_and(|name| name.is_call) {
            if is_forgotten {
                self.tell_doubt(session);
            }
            return Err(stream_gone());
        }
        self.check_accepting()?;
        let carried_messages = shared.is_some_and(|stream| self.streams[stream].log.furthest() > 0);
        let in_doubt = self.sessions[session].tail_in_doubt.take().is_some()
            || carried_messages
            || cursor.is_some();
        if in_doubt && !is_forgotten {
            self.tell_doubt(session);
        }
        let stream = shared.unwrap_or_else(|| self.open_stream(now, session, StreamKind::Listen));
        Ok(self.attach(
            now,
            request,
            session,
            stream,
            if is_forgotten {
                Start::Forgotten
            } else {
                Start::Unsent
            },
        ))
    }

    /// The stream and position that `cursor` means in this session, if any.
    fn locate(&self, session: SessionKey, cursor: EventId) -> Option<(StreamKey, u64)> {
        let (session, name) = (&self.sessions[session], cursor.stream);
        let key = *session.streams.get(&name.number)?;
        let stream = &self.streams[key];
        let matches = stream.kind != StreamKind::Queue
            && name.owner == session.owner()
            && name.is_call == (stream.kind == StreamKind::Call);
        let position = if name.epoch == session.epoch {
            Some(cursor.position).filter(|&position| position <= stream.log.committed())?
        } else {
            // What that epoch sent beyond the stored end is lost, and its positions mean new events now.
            cursor.position.min(
                stream
                    .earlier_epochs
                    .iter()
                    .rfind(|(epoch, _)| *epoch == name.epoch)?
                    .1,
            )
        };
        matches.then_some((key, position))
    }

    /// A stream that opened and ended at once would make some clients reconnect for ever.
    fn nothing_follows(
        &mut self,
        now: Time,
        request: &Admitted,
        session: SessionKey,
    ) -> ExchangeId {
        let id = self.open_exchange(now, request, 204, self.facts_of(session));
        self.exchanges[id]
            .head_mut()
            .add("cache-control", "no-store");
        id
    }

    /// Gives a stream a new reader.
    fn attach(
        &mut self,
        now: Time,
        request: &Admitted,
        session: SessionKey,
        key: StreamKey,
        start: Start,
    ) -> ExchangeId {
        let id = self.open_exchange(now, request, 200, self.facts_of(session));
        // The old connection may only look alive, so the new one takes over.
        if let Some(old) = self.streams[key].reader.replace(id) {
            self.leave_joinable(old);
            self.exchanges[old].stream = None;
            self.signal(old);
        }
        let stream = &mut self.streams[key];
        match start {
            Start::After(position) => stream.log.seek(position),
            Start::Unsent | Start::Forgotten => stream.log.seek_furthest(),
        }
        let kind = stream.kind;
        self.begin_events(id, key);
        if kind == StreamKind::Shared {
            self.greet_http_sse(request, session, id, key);
        }
        if kind != StreamKind::Call {
            self.start_listening(now, session, key);
        }
        let mut opening = std::mem::take(&mut self.exchanges[id].bytes);
        let (missed, appended) = (
            self.streams[key].log.missing(),
            self.streams[key].log.appended(),
        );
        let is_forgotten = start == Start::Forgotten;
        if missed > 0 || is_forgotten {
            let count = if is_forgotten {
                "unknown".into()
            } else {
                missed.to_string()
            };
            self.exchanges[id]
                .head_mut()
                .add("mcp-replay-missed", count);
        }
        if is_forgotten {
            self.report_gap(key, None, &mut opening);
        }
        if missed > 0 {
            self.report_gap(key, Some(missed), &mut opening);
        }
        // Proxies hold a head back until some of the body follows it.
        sse::comment(&mut opening);
        (self.exchanges[id].bytes, self.exchanges[id].gaps_reported) = (opening, appended);
        self.release_senders(now, key);
        id
    }

    fn greet_http_sse(
        &mut self,
        request: &Admitted,
        session: SessionKey,
        id: ExchangeId,
        key: StreamKey,
    ) {
        let session_id = self.sessions[session].info.id;
        // Several leading slashes would make the path a URL on another host.
        let own_path = || format!("/{}", request.head.path().trim_start_matches(['/', '\\']));
        let path = self
            .gate
            .config()
            .public_path
            .clone()
            .unwrap_or_else(own_path);
        let exchange = &mut self.exchanges[id];
        exchange
            .head_mut()
            .add("x-connection-id", session_id.to_string());
        let url = format!(
            "{path}{}sessionId={session_id}",
            if path.contains('?') { '&' } else { '?' }
        );
        sse::endpoint(
            &mut exchange.bytes,
            &exchange.id_prefix,
            self.streams[key].log.written(),
            &url,
        );
        self.become_joinable(request, session, id);
    }

    pub(super) fn start_listening(&mut self, now: Time, session: SessionKey, key: StreamKey) {
        let cap = self.limits().listeners_per_session.max(1);
        let state = &mut self.sessions[session];
        state.listeners.retain(|listener| *listener != key);
        state.listeners.push(key);
        let oldest = self.streams[state.listeners[0]]
            .reader
            .filter(|_| state.listeners.len() > cap);
        if state
            .tail_in_doubt
            .take()
            .is_some_and(|broken| broken != key && !broken.is_null())
        {
            self.tell_doubt(session);
        }
        if let Some(oldest) = oldest {
            self.detach(now, oldest);
            self.signal(oldest);
        }
        self.listeners_changed(now, session);
        // Any gap at the queue's front belongs in the head's count.
        self.draw(now, key);
    }

    pub(super) fn stop_listening(&mut self, now: Time, session: SessionKey, key: StreamKey) {
        let state = &mut self.sessions[session];
        if let Some(index) = state.listeners.iter().position(|&listener| listener == key) {
            state.listeners.remove(index);
            self.doubt_tail(session, key);
            self.listeners_changed(now, session);
        }
        self.touch(now, session);
    }

    /// Follows the break of a stream. If it is a listen stream, its last messages may not have arrived.
    pub(super) fn doubt_tail(&mut self, session: SessionKey, key: StreamKey) {
        let (state, stream) = (&mut self.sessions[session], &self.streams[key]);
        if stream.kind != StreamKind::Listen || stream.log.appended() == 0 {
            return;
        }
        // A client that has another stream may never ask for this one again, so there is nothing to wait for.
        if !state.listeners.is_empty()
            || state
                .tail_in_doubt
                .replace(key)
                .is_some_and(|other| !other.is_null())
        {
            self.tell_doubt(session);
        }
    }

    fn tell_doubt(&mut self, session: SessionKey) {
        self.tell_gap(Gap {
            session: self.sessions[session].info.id,
            missed: None,
        });
    }

    fn listeners_changed(&mut self, now: Time, session: SessionKey) {
        let Some(queue) = self.sessions[session].queue() else {
            return;
        };
        self.streams[queue].drawn = !self.sessions[session].listeners.is_empty();
        self.settle(queue);
        self.release_senders(now, queue);
        self.signal_listener(session);
    }

    fn signal_listener(&mut self, session: SessionKey) {
        if let Some(reader) = self.sessions[session]
            .listeners
            .last()
            .and_then(|&listener| self.streams[listener].reader)
        {
            self.signal(reader);
        }
    }

    pub(super) fn queue_of(&mut self, now: Time, session: SessionKey) -> StreamKey {
        self.sessions[session].queue().unwrap_or_else(|| {
            let queue = self.open_stream(now, session, StreamKind::Queue);
            self.listeners_changed(now, session);
            queue
        })
    }

    pub(super) fn enqueue(&mut self, now: Time, queue: StreamKey, line: &[u8]) {
        const LANE: Lane = Lane::Notifications;
        self.append(now, queue, LANE, line);
        loop {
            let log = &self.streams[queue].log;
            // The oldest goes only if the rest fill the queue without it, so one large message gets through.
            let surplus = log.front(LANE).filter(|oldest| {
                log.unwritten_bytes() - oldest.lines.len() >= self.limits().queue_bytes.max(1)
            });
            if surplus.is_none() {
                break;
            }
            self.drop_oldest(now, queue, LANE);
        }
        let session = self.streams[queue].session;
        session
            .into_iter()
            .for_each(|session| self.signal_listener(session));
        self.enforce_retention(now, session);
    }

    /// Moves the queue's oldest segment, and any gap before it, to `key` if that is the newest listener.
    /// Says whether there was anything.
    pub(super) fn draw(&mut self, now: Time, key: StreamKey) -> bool {
        let session = self.streams[key]
            .session
            .map(|session| &self.sessions[session]);
        let Some(queue) = session
            .filter(|session| session.listeners.last() == Some(&key))
            .and_then(|session| session.queue())
        else {
            return false;
        };
        let log = &self.streams[queue].log;
        if log.is_drained() {
            return false;
        }
        let (from, count, lines) = match log.front(Lane::Notifications) {
            Some(segment) => (segment.first, segment.count, segment.lines.clone()),
            None => (log.appended() + 1, 0, Vec::new()),
        };
        let first = self.streams[key].log.appended() + from - log.written();
        self.change(
            now,
            key,
            StreamRecord::Appended {
                lane: Lane::Notifications,
                first,
                count,
                lines: &lines,
            },
        );
        let through = from + count - 1;
        self.change(now, queue, StreamRecord::Drawn { through });
        self.move_asks(queue, through, key);
        self.release_senders(now, queue);
        true
    }
}
