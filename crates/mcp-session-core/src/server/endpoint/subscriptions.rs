//! Who hears of a change: sessions, their `resources/subscribe`, and 2026-07-28's `subscriptions/listen`.
//!
//! Each request to subscribe goes to the host first. A result, or "method not found", lets it stand; any
//! other error refuses it.

use std::collections::BTreeSet;

use serde::{Deserialize, Serialize};

use super::Endpoint;
use super::calls::Role;
use super::sessions::subscription_bytes;
use crate::json::JsonWriter;
use crate::jsonrpc::write;
use crate::server::event::SessionKey;
use crate::server::log::Lane;
use crate::server::notification::subscription_meta;
use crate::server::record::Record;
use crate::server::{Call, CallId, CancelReason, Change, SessionId};
use crate::{RpcError, Time};

const LISTS: [Change; 3] = [Change::Tools, Change::Prompts, Change::Resources];

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Watcher {
    Session(SessionKey),
    Subscription(CallId),
}

/// `params.notifications` of `subscriptions/listen`, and of its acknowledgement.
#[derive(Default, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub(super) struct Filter {
    #[serde(skip_serializing_if = "Option::is_none")]
    tools_list_changed: Option<bool>,
    #[serde(skip_serializing_if = "Option::is_none")]
    prompts_list_changed: Option<bool>,
    #[serde(skip_serializing_if = "Option::is_none")]
    resources_list_changed: Option<bool>,
    #[serde(skip_serializing_if = "Option::is_none")]
    resource_subscriptions: Option<Vec<String>>,
}

impl Filter {
    pub(super) fn changes(self) -> impl Iterator<Item = Change> {
        let flags = [
            self.tools_list_changed,
            self.prompts_list_changed,
            self.resources_list_changed,
        ];
        let lists = LISTS.into_iter().zip(flags);
        let uris = self
            .resource_subscriptions
            .into_iter()
            .flatten()
            .map(Change::Resource);
        lists
            .filter(|(_, flag)| *flag == Some(true))
            .map(|(change, _)| change)
            .chain(uris)
    }

    pub(super) fn of(changes: &[Change]) -> Self {
        let mut filter = Self::default();
        for change in changes {
            match change {
                Change::Tools => filter.tools_list_changed = Some(true),
                Change::Prompts => filter.prompts_list_changed = Some(true),
                Change::Resources => filter.resources_list_changed = Some(true),
                Change::Resource(uri) => filter
                    .resource_subscriptions
                    .get_or_insert_default()
                    .push(uri.clone()),
            }
        }
        filter
    }
}

impl Endpoint {
    /// Tells every session and subscription that should hear of `change`, if the server's capabilities
    /// declare it. This never waits for a client.
    pub fn announce(&mut self, now: Time, change: &Change) {
        if !self.declares(change) {
            return;
        }
        let mut audience: Vec<_> = self
            .watchers
            .get(change)
            .into_iter()
            .flatten()
            .copied()
            .collect();
        if !matches!(change, Change::Resource(_)) {
            let ready = self
                .sessions
                .iter()
                .filter(|(_, session)| session.has_shaken_hands());
            audience.extend(ready.map(|(key, _)| Watcher::Session(key)));
        }
        let (mut plain, mut tagged) = (Vec::new(), Vec::new());
        change.write(None, &mut plain);
        for watcher in audience {
            match watcher {
                Watcher::Session(session) => {
                    let queue = self.queue_of(now, session);
                    self.push(now, queue, Lane::Notifications, &plain);
                }
                Watcher::Subscription(call) => {
                    let Some(stream) = self.calls[call].stream else {
                        continue;
                    };
                    // It cannot be told of a gap, but it can be told that it has ended. On a pipe, other
                    // calls' responses share its stream, and a large one is no sign of a stall.
                    if self.streams[stream].log.unwritten_in(Lane::Notifications)
                        >= self.limits().queue_bytes
                    {
                        self.cancel(now, call, CancelReason::Stalled);
                        continue;
                    }
                    change.write(Some(self.calls[call].request_id.json()), &mut tagged);
                    self.push(now, stream, Lane::Notifications, &tagged);
                }
            }
        }
    }

    /// Announces every list and every watched resource, for a host that has missed some announcement.
    pub fn announce_everything(&mut self, now: Time) {
        let changes: BTreeSet<_> = LISTS
            .into_iter()
            .chain(self.watchers.keys().cloned())
            .collect();
        changes.iter().for_each(|change| self.announce(now, change));
    }

    /// Tells one session that the lists and the resources that it watches may have changed. Call it after
    /// [`Self::restore`], unless it is sure that the session has missed no announcement and no deploy.
    pub fn announce_everything_to(&mut self, now: Time, id: SessionId) {
        let Some(&key) = self.by_id.get(&id) else {
            return;
        };
        let session = &self.sessions[key];
        // However often a session with no listener is restored, it is told once.
        let segments = session
            .queue()
            .map(|queue| self.streams[queue].log.segments())
            .unwrap_or_default();
        let queued: BTreeSet<_> = segments
            .iter()
            .flat_map(|(_, segment)| segment.lines.split_inclusive(|&byte| byte == b'\n'))
            .collect();
        let line_of = |change: Change| {
            let mut line = Vec::new();
            change.write(None, &mut line);
            (self.declares(&change) && !queued.contains(&line[..])).then_some(line)
        };
        let lists = LISTS.into_iter().filter(|_| session.has_shaken_hands());
        let resources = session
            .resources
            .iter()
            .map(|uri| Change::Resource(uri.to_string()));
        for line in lists
            .chain(resources)
            .filter_map(line_of)
            .collect::<Vec<_>>()
        {
            let queue = self.queue_of(now, key);
            self.push(now, queue, Lane::Notifications, &line);
        }
    }

    fn declares(&self, change: &Change) -> bool {
        let (name, flag) = change.capability();
        self.gate.config().declares(name, flag)
    }

    /// If `call` asks to subscribe or unsubscribe, notes what is to happen once the host agrees.
    pub(super) fn prepare_subscription(&mut self, call: &Call) -> Result<(), RpcError> {
        let uri = || {
            call.name()
                .map(String::from)
                .ok_or_else(|| RpcError::invalid_params("`uri` must be a string"))
        };
        let subscribable = || self.gate.config().declares("resources", "subscribe");
        self.calls[call.id].role = match call.method() {
            "resources/subscribe" if subscribable() => Role::Subscribe(uri()?),
            "resources/unsubscribe" if subscribable() => Role::Unsubscribe(uri()?),
            "subscriptions/listen" if !call.version.has_handshake() => {
                Role::Listen(self.read_filter(call)?)
            }
            _ => return Ok(()),
        };
        Ok(())
    }

    fn read_filter(&mut self, call: &Call) -> Result<Vec<Change>, RpcError> {
        let filter = call
            .params()
            .get("notifications")
            .filter(|filter| filter.is_object());
        let filter =
            filter.ok_or_else(|| RpcError::invalid_params("`notifications` must be an object"))?;
        let too_large =
            || RpcError::invalid_params("the filter is larger than `limits.session_state_bytes`");
        if filter.text().len() > self.limits().session_state_bytes {
            return Err(too_large());
        }
        let filter: Filter = filter
            .parse()
            .map_err(|error| RpcError::invalid_params(format_args!("`notifications`: {error}")))?;
        let changes: Vec<_> = filter
            .changes()
            .filter(|change| self.declares(change))
            .collect();
        let bytes: usize = changes
            .iter()
            .map(|change| {
                if let Change::Resource(uri) = change {
                    subscription_bytes(uri)
                } else {
                    0
                }
            })
            .sum();
        if bytes > self.limits().session_state_bytes {
            return Err(too_large());
        }
        self.calls[call.id].charge += bytes;
        self.usage.buffered_bytes += bytes;
        Ok(changes)
    }

    /// Acts on the host's response to a request that [`Self::prepare_subscription`] noted.
    pub(super) fn decide_subscription(
        &mut self,
        now: Time,
        id: CallId,
        role: Role,
        line: &mut Vec<u8>,
        error_code: Option<i64>,
    ) {
        if error_code.is_some_and(|code| code != RpcError::METHOD_NOT_FOUND) {
            return self.finish(now, id, line, error_code);
        }
        match (role, self.calls[id].session) {
            (Role::Listen(changes), _) => return self.acknowledge(now, id, changes, line),
            (_, None) => {
                return self.fail(
                    now,
                    id,
                    &RpcError::new(RpcError::INVALID_REQUEST, "a subscription needs a session"),
                );
            }
            (Role::Subscribe(uri), Some(session)) => {
                if !self.sessions[session].resources.contains(&*uri)
                    && !self.has_room_in(session, subscription_bytes(&uri))
                {
                    let error = RpcError::invalid_params(
                        "the session's subscriptions have reached `limits.session_state_bytes`",
                    );
                    return self.fail(now, id, &error);
                }
                self.record_for_call(now, id, Record::Subscribed(&uri));
            }
            (Role::Unsubscribe(uri), _) => {
                self.record_for_call(now, id, Record::Unsubscribed(&uri))
            }
            _ => {}
        }
        line.clear();
        write::open_result(line, self.calls[id].request_id.json()).text("{}}\n");
        self.finish(now, id, line, None);
    }

    fn acknowledge(&mut self, now: Time, id: CallId, changes: Vec<Change>, line: &mut Vec<u8>) {
        line.clear();
        write::open_notification(line, "notifications/subscriptions/acknowledged").text("{");
        subscription_meta(line, self.calls[id].request_id.json()).text(r#"},"notifications":"#);
        line.value(&Filter::of(&changes))
            .expect("flags and strings always serialise")
            .text("}}\n");
        if let Some(stream) = self.calls[id]
            .stream
            .filter(|&stream| self.start_streaming(now, stream))
        {
            self.push(now, stream, Lane::Notifications, line);
        }
        self.subscribe(id, changes);
        if self.draining
            || self.calls[id]
                .session
                .is_some_and(|session| self.is_deaf(session))
        {
            self.end_subscription(now, id);
        }
    }

    pub(super) fn subscribe(&mut self, id: CallId, changes: Vec<Change>) {
        changes
            .iter()
            .for_each(|change| self.watch(change.clone(), Watcher::Subscription(id)));
        self.calls[id].role = Role::Subscription(changes);
    }

    /// If `id` is a subscription, gives it the result that says that it ended cleanly.
    pub(super) fn end_subscription(&mut self, now: Time, id: CallId) {
        let call = &self.calls[id];
        if call.role.is_subscription() && call.stream.is_some() {
            let mut line = Vec::new();
            write::open_result(&mut line, call.request_id.json())
                .text(r#"{"resultType":"complete","#);
            subscription_meta(&mut line, call.request_id.json())
                .text(",")
                .text(&self.gate.server_info_member)
                .text("}}}\n");
            self.cut_short(now, id, Some(&mut line), CancelReason::Shutdown);
        }
    }

    #[inline]
    pub(super) fn stop_watching(&mut self, id: CallId) {
        if let Role::Subscription(changes) = &mut self.calls[id].role {
            std::mem::take(changes)
                .iter()
                .for_each(|change| self.unwatch(change, Watcher::Subscription(id)));
        }
    }

    pub(super) fn watch(&mut self, change: Change, watcher: Watcher) {
        self.watchers.entry(change).or_default().insert(watcher);
    }

    pub(super) fn unwatch(&mut self, change: &Change, watcher: Watcher) {
        if self
            .watchers
            .get_mut(change)
            .is_some_and(|watchers| watchers.remove(&watcher) && watchers.is_empty())
        {
            self.watchers.remove(change);
        }
    }
}
