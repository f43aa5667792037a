//! The bytes of a saved client.
//!
//! They are a line that names the format, and then the two structs below in postcard. Format 2 is format 1
//! followed by [`SavedSettings`] and the tasks. postcard writes fields and variants by position, so their order is fixed.

use std::collections::{BTreeMap, BTreeSet};

use serde::{Deserialize, Serialize};

use super::message::Part;
use super::transport::Serial;
use super::{
    CallId, Error, Event, Notification, Output, Progress, Reply, ServerInfo, ServerRequest,
    Subscription,
};
use crate::{Dialect, RpcError, Version};

const FORMAT_1: &[u8] = b"mcp-session client 1\n";
const FORMAT_2: &[u8] = b"mcp-session client 2\n";

#[derive(Serialize, Deserialize)]
pub(super) struct Saved {
    pub(super) http: SavedHttp,
    pub(super) protocol: SavedProtocol,
}

#[derive(Serialize, Deserialize)]
pub(super) struct SavedHttp {
    pub(super) url: String,
    pub(super) session_id: Option<Vec<u8>>,
    pub(super) endpoint: Option<String>,
    pub(super) cookies: BTreeMap<String, String>,
    /// Of the listen stream, or of HTTP+SSE's one stream.
    pub(super) standing_cursor: Option<String>,
    pub(super) call_cursors: BTreeMap<Serial, String>,
}

#[derive(Serialize, Deserialize)]
pub(super) struct SavedProtocol {
    pub(super) server: ServerInfo,
    pub(super) in_session: bool,
    pub(super) last_serial: Serial,
    /// Each with its request in flight. Parameters are not kept: a saved call is never sent again.
    pub(super) calls: Vec<(CallId, Option<Serial>)>,
    /// The server's unanswered requests, each with its ID.
    pub(super) questions: Vec<(Part, ServerRequest)>,
    pub(super) subscription: Subscription,
    pub(super) unread: Vec<Unread>,
    pub(super) settings: SavedSettings,
    /// The calls that have become tasks, which are not among `calls`.
    pub(super) tasks: Vec<SavedTask>,
}

#[derive(Serialize, Deserialize)]
pub(super) struct SavedTask {
    pub(super) call: CallId,
    pub(super) id: String,
    pub(super) seen: Option<u64>,
    pub(super) status_message: Option<String>,
    pub(super) progress: f64,
}

/// What the application's own requests have done to the session.
#[derive(Serialize, Deserialize)]
pub(super) struct SavedSettings {
    pub(super) tool_has_run: bool,
    pub(super) has_unreported_loss: bool,
    pub(super) log_level: Option<String>,
    pub(super) requested_uris: BTreeSet<String>,
}

/// The session that a restored client takes up.
pub(super) struct RestoredSession {
    pub(super) dialect: Dialect,
    pub(super) version: Version,
    pub(super) listens: bool,
    pub(super) requests: Vec<Serial>,
}

impl Saved {
    pub(super) fn to_bytes(&self) -> Option<Vec<u8>> {
        postcard::to_extend(self, FORMAT_2.to_vec()).ok()
    }

    pub(super) fn from_bytes(bytes: &[u8]) -> Result<Self, Error> {
        let fields = match bytes.split_at_checked(FORMAT_2.len()) {
            Some((FORMAT_2, fields)) => fields.to_vec(),
            Some((FORMAT_1, fields)) => {
                let unknown = SavedSettings {
                    // Format 1 does not say, and this is the safe guess.
                    tool_has_run: true,
                    has_unreported_loss: false,
                    log_level: None,
                    requested_uris: BTreeSet::new(),
                };
                let added = (unknown, Vec::<SavedTask>::new());
                postcard::to_extend(&added, fields.to_vec()).map_err(|_| damaged())?
            }
            _ => return Err(damaged()),
        };
        postcard::from_bytes(&fields).map_err(|_| damaged())
    }
}

pub(super) fn damaged() -> Error {
    Error::Invalid("the saved client is damaged, or in another version's format".into())
}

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
    SessionLost(CallId),
}

impl Unread {
    /// `None` for an output that means nothing after a restart.
    pub fn new(output: &Output) -> Option<Self> {
        let kept = match output {
            Output::Progress(id, progress) => Kept::Progress(*id, progress.part().clone()),
            Output::Finished(id, Ok(reply)) => match reply.rpc_error() {
                Some(error) => Kept::RpcError(*id, error.text().into()),
                None => Kept::Reply(*id, reply.part().clone()),
            },
            Output::Finished(id, Err(Error::Rpc(error))) => {
                Kept::RpcError(*id, serde_json::to_string(error).ok()?)
            }
            Output::Finished(id, Err(Error::SessionLost)) => Kept::SessionLost(*id),
            Output::Finished(id, Err(error)) => Kept::OtherError(*id, error.to_string()),
            Output::Event(Event::Notification(notification)) => {
                Kept::Notification(notification.clone())
            }
            Output::Event(Event::Missed { call, count }) => Kept::Missed(*call, *count),
            Output::Event(Event::SessionRenewed) => Kept::SessionRenewed,
            _ => return None,
        };
        Some(Self(kept))
    }

    pub(super) fn into_output(self) -> Output {
        match self.0 {
            Kept::Progress(id, params) => Output::Progress(id, Progress::new(params)),
            Kept::Reply(id, result) => Output::Finished(id, Ok(Reply::new(result))),
            Kept::RpcError(id, text) => {
                let error = crate::Json::new(&text).and_then(crate::Json::parse);
                Output::Finished(
                    id,
                    Err(Error::Rpc(error.unwrap_or_else(RpcError::internal))),
                )
            }
            Kept::OtherError(id, text) => {
                let cause = format!("it failed before the restart: {text}");
                Output::Finished(id, Err(Error::OutcomeUnknown(cause)))
            }
            Kept::SessionLost(id) => Output::Finished(id, Err(Error::SessionLost)),
            Kept::Notification(notification) => Output::Event(Event::Notification(notification)),
            Kept::Missed(call, count) => Output::Event(Event::Missed { call, count }),
            Kept::SessionRenewed => Output::Event(Event::SessionRenewed),
        }
    }
}
