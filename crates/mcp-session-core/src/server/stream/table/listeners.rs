//! Messages that belong to no call. They wait in the session's *queue* until a *listener* takes them.
//!
//! A listener is a stream that a GET has attached, or a pipe's. Messages move to it only as they go out, so a
//! broken connection strands none of them on a stream that the client may never ask for again.

use super::Streams;
use crate::replay::Lane;
use crate::server::context::{Context, Moved, Notice};
use crate::server::event::{SessionKey, StreamKey};
use crate::server::record::{StreamKind, StreamRecord};
use crate::server::stream::session_streams::BrokenListener;

/// Sending.
impl Streams {
    /// The session's queue, which is opened when it is first needed.
    pub(crate) fn queue(&mut self, cx: &mut Context, session: SessionKey) -> StreamKey {
        if let Some(queue) = self.sessions[session].queue() {
            return queue;
        }
        let queue = self.open_numbered(cx, session, StreamKind::Queue);
        self.update_queue(cx, session);
        queue
    }

    /// Appends one message to any kind of stream, whatever the window says, and wakes whoever reads it.
    #[inline]
    pub(crate) fn push(&mut self, cx: &mut Context, key: StreamKey, lane: Lane, line: &[u8]) {
        match self[key].kind {
            StreamKind::Queue => return self.enqueue(cx, key, line),
            StreamKind::Shared => self.take_earlier_messages(cx, key),
            StreamKind::Call | StreamKind::Listen => {}
        }
        self.append(cx, key, lane, line);
        if let Some(reader) = self[key].reader() {
            cx.events.wake(reader);
        }
    }

    /// On a stream that carries everything, what was queued earlier goes out earlier.
    fn take_earlier_messages(&mut self, cx: &mut Context, key: StreamKey) {
        while self[key].log.unwritten_bytes() < cx.limits().stream_window {
            if !self.take_from_queue(cx, key) {
                return;
            }
        }
    }

    fn enqueue(&mut self, cx: &mut Context, queue: StreamKey, line: &[u8]) {
        self.append(cx, queue, Lane::Notifications, line);
        // The oldest goes only if the rest fill the queue without it, so one large message gets through.
        while let Some(oldest) = self[queue].log.oldest(Lane::Notifications) {
            let rest = self[queue].log.unwritten_bytes() - oldest.bytes();
            if rest < cx.limits().queue_bytes.max(1) {
                break;
            }
            self.trim_oldest(cx, queue, Lane::Notifications);
        }
        if let Some(session) = self[queue].session {
            self.wake_listener(cx, session);
        }
    }

    /// Moves the queue's oldest segment, and any gap before it, to `key` if that is the newest listener.
    /// Returns whether there was anything to move.
    pub(crate) fn take_from_queue(&mut self, cx: &mut Context, key: StreamKey) -> bool {
        let Some(session) = self[key].session else {
            return false;
        };
        let streams = &self.sessions[session];
        let Some(queue) = streams.queue() else {
            return false;
        };
        let log = &self[queue].log;
        if streams.listeners().last() != Some(&key) || log.is_drained() {
            return false;
        }

        let (first, through, lines) = match log.oldest(Lane::Notifications) {
            Some(segment) => (segment.first(), segment.last(), segment.lines().to_vec()),
            None => (log.appended() + 1, log.appended(), Vec::new()),
        };
        let gap = first - log.written() - 1;
        let appended = StreamRecord::Appended {
            lane: Lane::Notifications,
            first: self[key].log.appended() + gap + 1,
            count: through + 1 - first,
            lines: &lines,
        };
        self.record(cx, key, appended);
        self.record(cx, queue, StreamRecord::Moved { through });
        let moved = Moved {
            queue,
            through,
            to: key,
            to_position: self[key].log.appended(),
        };
        cx.notices.push_back(Notice::Moved { session, moved });
        self.release_senders(cx, queue);
        true
    }

    fn wake_listener(&self, cx: &mut Context, session: SessionKey) {
        if let Some(&listener) = self.sessions[session].listeners().last()
            && let Some(reader) = self[listener].reader()
        {
            cx.events.wake(reader);
        }
    }
}

/// Listeners, and the possible gaps that come of losing one.
impl Streams {
    /// Opens the one stream of a pipe.
    pub(crate) fn open_pipe(&mut self, cx: &mut Context, session: SessionKey) -> StreamKey {
        let key = self.open(cx, session, StreamKind::Shared);
        self.sessions[session].set_pipe(key);
        key
    }

    /// Makes an attached stream the one that takes from the queue.
    pub(crate) fn start_listening(
        &mut self,
        cx: &mut Context,
        session: SessionKey,
        key: StreamKey,
    ) {
        let streams = &mut self.sessions[session];
        streams.add_listener(key);
        if let Some(BrokenListener::Kept(broken)) = streams.replace_broken_listener(None)
            && broken != key
        {
            cx.events.report_gap(streams.id(), None);
        }
        cx.notices.push_back(Notice::ReadersChanged(session));
        self.update_queue(cx, session);
    }

    pub(super) fn stop_listening(&mut self, cx: &mut Context, session: SessionKey, key: StreamKey) {
        if self.sessions[session].remove_listener(key) {
            self.note_broken_listener(cx, session, key);
            self.update_queue(cx, session);
        }
        cx.notices.push_back(Notice::ReadersChanged(session));
    }

    /// For a GET that resumes nothing: whether its client may have missed the last messages of an earlier stream.
    pub(crate) fn take_possible_loss(&mut self, session: SessionKey) -> bool {
        let streams = &mut self.sessions[session];
        let had_broken_listener = streams.replace_broken_listener(None).is_some();
        let shared = streams.shared();
        had_broken_listener || shared.is_some_and(|key| self[key].log.furthest() > 0)
    }

    /// A restore breaks every listener that the session had.
    pub(super) fn note_possible_loss_in_restore(&mut self, cx: &mut Context, key: StreamKey) {
        let stream = &self[key];
        let Some(session) = stream.session else {
            return;
        };
        if stream.kind == StreamKind::Queue && stream.log.written() > 0 {
            self.sessions[session].replace_broken_listener(Some(BrokenListener::Forgotten));
        }
        self.note_broken_listener(cx, session, key);
    }

    fn note_broken_listener(&mut self, cx: &mut Context, session: SessionKey, key: StreamKey) {
        let stream = &self[key];
        if stream.kind != StreamKind::Listen || stream.log.appended() == 0 {
            return;
        }
        let streams = &mut self.sessions[session];
        // A client that has another listener may never ask for this one again, so there is nothing to wait for.
        if !streams.listeners().is_empty() {
            return cx.events.report_gap(streams.id(), None);
        }
        let earlier = streams.replace_broken_listener(Some(BrokenListener::Kept(key)));
        if let Some(BrokenListener::Kept(_)) = earlier {
            cx.events.report_gap(streams.id(), None);
        }
    }

    /// Tells the session's queue whether it has a listener now.
    fn update_queue(&mut self, cx: &mut Context, session: SessionKey) {
        let streams = &self.sessions[session];
        let Some(queue) = streams.queue() else {
            return;
        };
        self.streams[queue].set_feeding(!streams.listeners().is_empty());
        self.recount(cx, queue);
        self.release_senders(cx, queue);
        self.wake_listener(cx, session);
    }
}
