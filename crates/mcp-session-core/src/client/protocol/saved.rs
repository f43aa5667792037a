//! The protocol layer's part of a saved client.

use serde::{Deserialize, Serialize};

use super::calls::Role;
use super::input::AnswerTo;
use super::opening::Phase;
use super::{Protocol, Serial};
use crate::RpcError;
use crate::client::message::Part;
use crate::client::{
    CallId, Error, Event, Notification, Output, Progress, Reply, Request, ServerInfo,
    ServerRequest, Subscription,
};

/// An output that was taken from the client, but has not reached the application. The cursors are past
/// it, so it must be saved with them.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Unread(Kept);

#[derive(Clone, Debug, Serialize, Deserialize)]
enum Kept {
    Progress(CallId, Part),
    Reply(CallId, Part),
    /// As JSON, since its `data` has no fixed shape.
    RpcError(CallId, String),
    OtherError(CallId, String),
    Notification(Notification),
    Missed(Option<CallId>, Option<u64>),
    SessionRenewed,
}

impl Unread {
    /// `None` for an output that means nothing after a restart.
    pub fn new(output: &Output) -> Option<Self> {
        Some(Self(match output {
            Output::Progress(id, progress) => Kept::Progress(*id, progress.params.clone()),
            Output::Finished(id, Ok(Reply(result))) => Kept::Reply(*id, result.clone()),
            Output::Finished(id, Err(Error::Rpc(error))) => {
                Kept::RpcError(*id, serde_json::to_string(error).ok()?)
            }
            Output::Finished(id, Err(error)) => Kept::OtherError(*id, error.to_string()),
            Output::Event(Event::Notification(notification)) => {
                Kept::Notification(notification.clone())
            }
            Output::Event(Event::Missed { call, count }) => Kept::Missed(*call, *count),
            Output::Event(Event::SessionRenewed) => Kept::SessionRenewed,
            _ => return None,
        }))
    }

    fn into_output(self) -> Output {
        match self.0 {
            Kept::Progress(id, params) => Output::Progress(id, Progress::new(params)),
            Kept::Reply(id, result) => Output::Finished(id, Ok(Reply(result))),
            Kept::RpcError(id, text) => Output::Finished(
                id,
                Err(Error::Rpc(
                    serde_json::from_str(&text).unwrap_or_else(RpcError::internal),
                )),
            ),
            Kept::OtherError(id, text) => Output::Finished(
                id,
                Err(Error::OutcomeUnknown(format!(
                    "it failed before the restart: {text}"
                ))),
            ),
            Kept::Notification(notification) => Output::Event(Event::Notification(notification)),
            Kept::Missed(call, count) => Output::Event(Event::Missed { call, count }),
            Kept::SessionRenewed => Output::Event(Event::SessionRenewed),
        }
    }
}

#[derive(Serialize, Deserialize)]
pub(in crate::client) struct Saved {
    pub(in crate::client) server: ServerInfo,
    in_session: bool,
    last_serial: Serial,
    /// Each with its request in flight. Parameters are not kept: a saved call is never sent again.
    calls: Vec<(CallId, Option<Serial>)>,
    open: Vec<(Part, ServerRequest)>,
    subscription: Subscription,
    unread: Vec<Unread>,
}

impl Protocol {
    pub(in crate::client) fn save(&self, mut unread: Vec<Unread>) -> Option<Saved> {
        unread.extend(self.outputs.iter().filter_map(Unread::new));
        let calls = self
            .calls
            .iter()
            .filter(|(_, call)| call.role == Role::Application);
        let open = self.open.values().filter_map(|open| match &open.answer_to {
            AnswerTo::Request(id) => Some((id.clone(), open.request.clone())),
            AnswerTo::Round(..) => None,
        });
        Some(Saved {
            server: self
                .server
                .clone()
                .filter(|_| !matches!(self.phase, Phase::Closed))?,
            in_session: self.is_ready(),
            last_serial: self.last_serial,
            calls: calls
                .map(|(id, call)| (*id, call.serial.filter(|serial| self.awaits(*serial))))
                .collect(),
            open: open.collect(),
            subscription: self.subscriber.wanted.clone(),
            unread,
        })
    }

    /// Returns the calls that will finish, and whether the session stands. The transport must then settle
    /// the requests that it cannot resume.
    pub(in crate::client) fn restore(&mut self, saved: Saved) -> (Vec<CallId>, bool) {
        // The saved client may have gone on to use more IDs, and a session must not see one twice.
        let skipped = (1 << 24) + u64::from(u16::from_le_bytes(self.entropy.draw())) * 256;
        self.last_serial = saved.last_serial % (1 << 52) + skipped;
        self.server = Some(saved.server);
        self.outputs.push_back(Output::Connected);
        self.outputs
            .extend(saved.unread.into_iter().map(Unread::into_output));
        let finished = self.outputs.iter().filter_map(|output| match output {
            Output::Finished(id, _) => Some(*id),
            _ => None,
        });
        let mut ids: Vec<_> = finished
            .chain(saved.calls.iter().map(|(id, _)| *id))
            .collect();
        ids.sort_unstable();
        for (id, serial) in saved.calls {
            self.track(id, Request::default().with_progress(), Role::Application)
                .serial = serial;
            match serial.filter(|_| saved.in_session) {
                Some(serial) => drop(self.in_flight.insert(serial, id)),
                None => self.finish(
                    id,
                    Err(Error::OutcomeUnknown("the client restarted".into())),
                ),
            }
        }
        self.subscriber.wanted = saved.subscription;
        self.subscriber.interrupted =
            self.is_stateless() && self.subscriber.wanted != Subscription::default();
        if saved.in_session {
            self.phase = Phase::Ready { since: self.now };
            saved
                .open
                .into_iter()
                .for_each(|(id, request)| self.ask(request, AnswerTo::Request(id)));
            self.resubscribe();
        } else {
            self.open();
        }
        (ids, saved.in_session)
    }
}
