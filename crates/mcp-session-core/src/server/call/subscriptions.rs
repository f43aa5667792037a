//! Who hears of a change: sessions, their `resources/subscribe`, and 2026-07-28's `subscriptions/listen`.
//!
//! Each request to subscribe goes to the host first. A result, or "method not found", lets it stand. Any
//! other error refuses it. `reply/watch_check.rs` has the host check each URI under both methods.

use std::collections::BTreeSet;

use super::filter::Filter;
use super::running::Response;
use super::{CallTable, Calls, NewCall, Purpose, Scope};
use crate::RpcError;
use crate::json::JsonWriter;
use crate::jsonrpc::{SharedId, write};
use crate::replay::Lane;
use crate::server::call_stats::MethodLabel;
use crate::server::event::{SessionKey, StreamKey};
use crate::server::notification::subscription_meta;
use crate::server::record::{Frame, Record};
use crate::server::watchers::subscription_bytes;
use crate::server::{AccountId, Call, CallId, CancelReason, Change, Holder};

const LISTS: [Change; 3] = [Change::Tools, Change::Prompts, Change::Resources];

/// Announcing.
impl Calls<'_> {
    /// Tells every session and subscription that should hear of `change`, or only those of one `principal`.
    pub(crate) fn announce(&mut self, change: &Change, principal: Option<&str>) {
        if !self.declares(change) {
            return;
        }
        let mut line = Vec::new();
        change.write(None, &mut line);
        for session in self.sessions.audience(change) {
            if self.is_for(principal, self.sessions[session].account()) {
                self.tell_session(session, &line);
            }
        }
        for id in self.table.watchers.of(change) {
            if self.is_for(principal, self.table.calls[id].place.account()) {
                self.tell_subscription(id, change, &mut line);
            }
        }
    }

    fn is_for(&self, principal: Option<&str>, account: AccountId) -> bool {
        let Some(principal) = principal else {
            return true;
        };
        matches!(self.cx.budget.holder(account), Some(Holder::Principal(name)) if **name == *principal)
    }

    /// Announces every list and every watched resource.
    pub(crate) fn announce_everything(&mut self) {
        let mut changes = BTreeSet::from(LISTS);
        changes.extend(self.sessions.watched_resources().cloned());
        changes.extend(self.table.watchers.changes().cloned());
        for change in &changes {
            self.announce(change, None);
        }
    }

    /// Tells one session that the lists and the resources that it watches may have changed.
    pub(crate) fn announce_everything_to(&mut self, key: SessionKey) {
        let session = &self.sessions[key];
        let mut changes = Vec::new();
        if session.hears_of_list_changes() {
            changes.extend(LISTS);
        }
        let resources = session.resources().iter();
        changes.extend(resources.map(|uri| Change::Resource(uri.to_string())));
        changes.retain(|change| self.declares(change));

        // However often a session with no listener is restored, it is told once.
        let queued = self.queued_lines(key);
        let mut line = Vec::new();
        for change in changes {
            change.write(None, &mut line);
            if !queued.contains(&line) {
                self.tell_session(key, &line);
            }
        }
    }

    fn queued_lines(&self, session: SessionKey) -> BTreeSet<Vec<u8>> {
        let streams = self.delivery.streams();
        let mut lines = BTreeSet::new();
        if let Some(queue) = streams.of_session(session).queue() {
            for (_, segment) in streams[queue].log().segments() {
                let text = segment.lines();
                let each_line = text.split_inclusive(|&byte| byte == b'\n');
                lines.extend(each_line.map(Vec::from));
            }
        }
        lines
    }

    fn tell_session(&mut self, session: SessionKey, line: &[u8]) {
        let streams = self.delivery.streams_mut();
        let queue = streams.queue(self.cx, session);
        streams.push(self.cx, queue, Lane::Notifications, line);
    }

    fn tell_subscription(&mut self, id: CallId, change: &Change, line: &mut Vec<u8>) {
        let call = &mut self.table.calls[id];
        let streams = self.delivery.streams_mut();
        // A subscription cannot be told of a gap, but it can be told that it has ended. Only its own messages
        // count, since on a pipe it shares the stream with calls whose large messages are no sign of a stall.
        let written = streams[call.stream].log().written();
        if call.unread_bytes(written) >= self.cx.limits().queue_bytes {
            return self.cancel(id, CancelReason::Stalled);
        }
        change.write(Some(call.request_id()), line);
        streams.push(self.cx, call.stream, Lane::Notifications, line);
        call.note_notification(streams[call.stream].log().appended(), line.len());
    }

    fn declares(&self, change: &Change) -> bool {
        let (name, flag) = change.capability();
        self.cx.config().declares(name, flag)
    }
}

/// Subscribing.
impl Calls<'_> {
    /// What is to happen once the host has agreed to `call`.
    pub(super) fn purpose_of(&mut self, call: &Call) -> Result<Purpose, RpcError> {
        let uri = || match call.name() {
            Some(uri) => Ok(uri.into_owned()),
            None => Err(RpcError::invalid_params("`uri` must be a string")),
        };
        let can_subscribe = || self.cx.config().declares("resources", "subscribe");
        Ok(match call.method() {
            "resources/subscribe" if can_subscribe() => Purpose::Subscribe(uri()?),
            "resources/unsubscribe" if can_subscribe() => Purpose::Unsubscribe(uri()?),
            "subscriptions/listen" if !call.version().has_handshake() => {
                Purpose::Listen(self.read_filter(call)?)
            }
            _ => Purpose::Plain,
        })
    }

    fn read_filter(&mut self, call: &Call) -> Result<Vec<Change>, RpcError> {
        let max_bytes = self.cx.limits().session_state_bytes;
        let too_large =
            || RpcError::invalid_params("the filter is larger than `limits.session_state_bytes`");
        let filter = match call.params().get("notifications") {
            Some(filter) if filter.text().len() > max_bytes => return Err(too_large()),
            Some(filter) if filter.is_object() => filter.parse::<Filter>(),
            _ => {
                return Err(RpcError::invalid_params(
                    "`notifications` must be an object",
                ));
            }
        };
        let filter = filter
            .map_err(|error| RpcError::invalid_params(format_args!("`notifications`: {error}")))?;
        let mut changes = filter.into_changes();
        changes.retain(|change| self.declares(change));

        let mut bytes = 0;
        for change in &changes {
            if let Change::Resource(uri) = change {
                bytes += subscription_bytes(uri);
            }
        }
        if bytes > max_bytes {
            return Err(too_large());
        }
        self.table.calls[call.id()].keep_alive(&mut self.cx.budget, bytes);
        Ok(changes)
    }

    /// Acts on the host's response to a request to subscribe or unsubscribe.
    pub(super) fn decide_subscription(
        &mut self,
        id: CallId,
        purpose: Purpose,
        response: Response<'_>,
    ) {
        let is_refused = response
            .error_code
            .is_some_and(|code| code != RpcError::METHOD_NOT_FOUND);
        if is_refused {
            return self.finish(id, response);
        }
        let changed = match purpose {
            Purpose::Listen(changes) => return self.acknowledge(id, changes),
            Purpose::Subscribe(uri) => self.change_resources(id, Record::Subscribed(&uri)),
            Purpose::Unsubscribe(uri) => self.change_resources(id, Record::Unsubscribed(&uri)),
            Purpose::Plain | Purpose::Handshake | Purpose::HostSubscription => Ok(()),
        };
        if let Err(error) = changed {
            return self.fail(id, &error);
        }
        let line = response.line;
        line.clear();
        write::open_result(line, self.table.calls[id].request_id()).text("{}}\n");
        let response = Response {
            line,
            error_code: None,
            is_tool_error: false,
        };
        self.finish(id, response);
    }

    fn change_resources(&mut self, id: CallId, record: Record<'_>) -> Result<(), RpcError> {
        let Some(key) = self.table.calls[id].session else {
            let message = "a subscription needs a session";
            return Err(RpcError::new(RpcError::INVALID_REQUEST, message));
        };
        let session = &self.sessions[key];
        if let Record::Subscribed(uri) = record
            && !session.resources().contains(uri)
            && session.state_bytes() + subscription_bytes(uri)
                > self.cx.limits().session_state_bytes
        {
            return Err(RpcError::invalid_params(
                "the session's subscriptions have reached `limits.session_state_bytes`",
            ));
        }
        self.record_in_session(key, record);
        Ok(())
    }

    fn acknowledge(&mut self, id: CallId, changes: Vec<Change>) {
        let mut line = Vec::new();
        write::open_notification(&mut line, "notifications/subscriptions/acknowledged").text("{");
        subscription_meta(&mut line, self.table.calls[id].request_id());
        line.text(r#"},"notifications":"#);
        line.value(&Filter::of(&changes))
            .expect("flags and strings always serialise")
            .text("}}\n");
        if let Some(stream) = self.stream_for(Some(id), None) {
            let streams = self.delivery.streams_mut();
            streams.push(self.cx, stream, Lane::Notifications, &line);
        }
        self.subscribe(id, changes);
        if self.cx.is_draining() || self.is_input_closed(self.table.calls[id].stream) {
            self.end_subscription(id);
        }
    }

    fn subscribe(&mut self, id: CallId, changes: Vec<Change>) {
        for change in &changes {
            self.table.watchers.add(change.clone(), id);
        }
        self.table.calls[id].subscribe(changes);
    }

    /// If `id` is a subscription, gives it the result that says that it ended cleanly.
    pub(crate) fn end_subscription(&mut self, id: CallId) {
        let Some(call) = self.table.get(id).filter(|call| call.is_subscription()) else {
            return;
        };
        let mut line = Vec::new();
        write::open_result(&mut line, call.request_id()).text(r#"{"resultType":"complete","#);
        subscription_meta(&mut line, call.request_id()).text(",");
        line.text(&self.cx.gate.server_info_member).text("}}}\n");
        self.end_early(id, Some(&mut line), CancelReason::Shutdown);
    }

    /// Brings back a call from a pipe's snapshot. A subscription carries on, and any other call fails.
    pub(crate) fn revive_on_pipe(
        &mut self,
        stream: StreamKey,
        request_id: &str,
        filter: Option<&str>,
    ) {
        let id = self.start(NewCall {
            request_id: SharedId::new(request_id),
            method: MethodLabel::of("subscriptions/listen"),
            stream,
            scope: Scope::Request { log_level: None },
            request_bytes: 0,
        });
        match filter.map(serde_json::from_str::<Filter>) {
            Some(Ok(filter)) => self.subscribe(id, filter.into_changes()),
            _ => self.fail(id, &RpcError::restarted()),
        }
    }
}

impl CallTable {
    /// Adds a pipe's calls to its snapshot.
    pub(crate) fn write_pipe_calls(&self, ids: &[CallId], frame: &mut Frame) {
        for call in ids.iter().filter_map(|&id| self.get(id)) {
            let filter = call.changes().map(Filter::of);
            let filter = filter.and_then(|filter| serde_json::to_string(&filter).ok());
            frame.push(Record::PipeCall {
                id: call.request_id().text(),
                filter: filter.as_deref(),
            });
        }
    }
}
