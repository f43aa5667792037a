//! Notifications from the server, encoded before they reach an endpoint and its lock.

use std::borrow::Cow;

use serde::{Deserialize, Serialize};

use super::{Call, SendError};
use crate::json::JsonWriter;
use crate::jsonrpc::{meta, write};
use crate::{Json, LogLevel};

const LOG_METHOD: &str = "notifications/message";

/// How far a call has come.
///
/// ```
/// use mcp_session_core::server::Progress;
///
/// let files = ["a.txt"; 10];
/// let progress = Progress::new(3).of(files.len()).message("indexing");
/// ```
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Progress<'a> {
    done: f64,
    total: Option<f64>,
    message: Option<&'a str>,
}

/// A number of any of the usual types, for [`Progress`].
pub trait Amount {
    /// The nearest `f64`, which is how clients read it.
    fn to_f64(self) -> f64;
}

macro_rules! amounts {
    ($($number:ty)*) => {$(
        impl Amount for $number {
            #[inline]
            fn to_f64(self) -> f64 {
                self as f64
            }
        }
    )*};
}
amounts!(u8 u16 u32 u64 usize i8 i16 i32 i64 isize f32 f64);

impl<'a> Progress<'a> {
    /// `done` must grow from one report to the next.
    pub fn new(done: impl Amount) -> Self {
        Self {
            done: done.to_f64(),
            total: None,
            message: None,
        }
    }

    /// Says where `done` will end.
    #[must_use]
    pub fn of(self, total: impl Amount) -> Self {
        Self {
            total: Some(total.to_f64()),
            ..self
        }
    }

    /// Adds words for the user.
    #[must_use]
    pub fn message(self, message: &'a str) -> Self {
        Self {
            message: Some(message),
            ..self
        }
    }
}

/// An encoded notification, for [`Endpoint::send`](super::Endpoint::send). Each constructor overwrites
/// the buffer that it is given.
#[derive(Clone)]
pub struct Notification<'b> {
    /// The message and a line feed.
    pub(super) line: Cow<'b, [u8]>,
    pub(super) topic: Topic,
}

/// What an endpoint needs to know to drop progress that does not grow, and logs that nobody wants.
#[derive(Clone, Copy)]
pub(super) enum Topic {
    Progress(f64),
    /// Progress that the client did not ask for. It serves only as the status of a task.
    Status,
    Log(LogLevel),
    Other,
}

impl<'b> Notification<'b> {
    /// Any notification. `params` must serialise as an object. A log message goes only to a client that
    /// wants its level, as with [`Self::log`].
    pub fn new(
        buffer: &'b mut Vec<u8>,
        method: &str,
        params: &(impl Serialize + ?Sized),
    ) -> Result<Self, SendError> {
        buffer.clear();
        let start = write::open_notification(buffer, method).len();
        buffer
            .value(params)
            .map_err(|_| SendError::Unserialisable)?;
        Self::with_params_from(buffer, method, start)
    }

    /// Like [`Self::new`], with parameters as another server wrote them. They are not parsed again.
    pub fn raw(buffer: &'b mut Vec<u8>, method: &str, params: Json<'_>) -> Result<Self, SendError> {
        buffer.clear();
        let start = write::open_notification(buffer, method).len();
        buffer.json(params);
        Self::with_params_from(buffer, method, start)
    }

    /// Finishes a notification whose parameters are in `buffer` from `start` on.
    fn with_params_from(
        buffer: &'b mut Vec<u8>,
        method: &str,
        start: usize,
    ) -> Result<Self, SendError> {
        match &buffer[start..] {
            b"null" => _ = buffer.splice(start.., *b"{}"),
            [b'{', ..] => {}
            _ => return Err(SendError::Unserialisable),
        }
        let topic = match method {
            LOG_METHOD => Topic::Log(level_in(&buffer[start..]).unwrap_or(LogLevel::Info)),
            _ => Topic::Other,
        };
        Ok(Self::close(buffer, "}\n", topic))
    }

    /// `notifications/progress`; `None` if `call` has no use for it, or `done` is not a number.
    #[inline]
    pub fn progress(buffer: &'b mut Vec<u8>, call: &Call, progress: Progress<'_>) -> Option<Self> {
        if !progress.done.is_finite() {
            return None;
        }
        let (token, topic) = match call.progress_token() {
            Some(token) => (token, Topic::Progress(progress.done)),
            None if call.accepts_tasks() => (Json::trusted("null"), Topic::Status),
            None => return None,
        };
        buffer.clear();
        buffer
            .text(
                r#"{"jsonrpc":"2.0","method":"notifications/progress","params":{"progressToken":"#,
            )
            .json(token);
        number(buffer.text(r#","progress":"#), progress.done);
        if let Some(total) = progress.total.filter(|total| total.is_finite()) {
            number(buffer.text(r#","total":"#), total);
        }
        if let Some(message) = progress.message {
            buffer.text(r#","message":"#).string(message);
        }
        Some(Self::close(buffer, "}}\n", topic))
    }

    /// `notifications/message`, which goes only to a client that wants this level.
    pub fn log(
        buffer: &'b mut Vec<u8>,
        level: LogLevel,
        logger: Option<&str>,
        data: &(impl Serialize + ?Sized),
    ) -> Result<Self, SendError> {
        buffer.clear();
        write::open_notification(buffer, LOG_METHOD);
        buffer
            .text(r#"{"level":"#)
            .value(&level)
            .and_then(|out| out.text(r#","data":"#).value(data))
            .map_err(|_| SendError::Unserialisable)?;
        if let Some(logger) = logger {
            buffer.text(r#","logger":"#).string(logger);
        }
        Ok(Self::close(buffer, "}}\n", Topic::Log(level)))
    }

    /// Whether it is `notifications/progress`, however it was made.
    pub(super) fn is_progress(&self) -> bool {
        self.line
            .starts_with(br#"{"jsonrpc":"2.0","method":"notifications/progress","#)
    }

    pub(super) fn text(&self) -> &str {
        str::from_utf8(self.line.trim_ascii_end()).expect("only text was written")
    }

    /// Frees the buffer, for a notification that has to wait.
    pub fn into_owned(self) -> Notification<'static> {
        Notification {
            line: Cow::Owned(self.line.into_owned()),
            topic: self.topic,
        }
    }

    fn close(buffer: &'b mut Vec<u8>, end: &str, topic: Topic) -> Self {
        Self {
            line: Cow::Borrowed(buffer.text(end)),
            topic,
        }
    }
}

/// The level in the parameters of a log message.
fn level_in(params: &[u8]) -> Option<LogLevel> {
    let params = Json::trusted(str::from_utf8(params).ok()?);
    params.get("level")?.parse().ok()
}

/// Whole numbers go without a fraction, for clients that read them as integers.
#[inline]
fn number(out: &mut Vec<u8>, number: f64) {
    match number as i64 {
        whole if whole as f64 == number => out.integer(whole),
        _ => out
            .value(&number)
            .expect("a finite float always serialises"),
    };
}

impl std::fmt::Debug for Notification<'_> {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("Notification")
            .field("len", &self.line.len())
            .finish_non_exhaustive()
    }
}

/// Something that changed on the server, for [`Endpoint::announce`](super::Endpoint::announce).
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[non_exhaustive]
pub enum Change {
    /// The list of tools.
    Tools,
    /// The list of prompts.
    Prompts,
    /// The list of resources.
    Resources,
    /// The contents of the resource at this URI. Only its subscribers hear of it.
    Resource(String),
}

impl Change {
    /// The capability and flag under which a server may announce it.
    pub(super) fn capability(&self) -> (&'static str, &'static str) {
        match self {
            Self::Tools => ("tools", "listChanged"),
            Self::Prompts => ("prompts", "listChanged"),
            Self::Resources => ("resources", "listChanged"),
            Self::Resource(_) => ("resources", "subscribe"),
        }
    }

    /// `subscription` is the ID of a 2026-07-28 `subscriptions/listen` request.
    pub(super) fn write(&self, subscription: Option<Json<'_>>, line: &mut Vec<u8>) {
        line.clear();
        let mut separator = "";
        if let Self::Resource(uri) = self {
            write::open_notification(line, "notifications/resources/updated");
            line.text(r#"{"uri":"#).string(uri);
            separator = ",";
        } else {
            let (list, _) = self.capability();
            write::open_notification(line, &format!("notifications/{list}/list_changed")).text("{");
        }
        if let Some(id) = subscription {
            subscription_meta(line.text(separator), id).text("}");
        }
        line.text("}}\n");
    }
}

/// Opens `_meta` with the subscription's ID in it.
pub(super) fn subscription_meta<'o>(out: &'o mut Vec<u8>, id: Json<'_>) -> &'o mut Vec<u8> {
    out.text(r#""_meta":{"#)
        .string(meta::SUBSCRIPTION_ID)
        .text(":")
        .json(id)
}

/// The line that tells a client that the request `id` is over.
pub(super) fn cancellation(id: Json<'_>) -> Vec<u8> {
    let mut line = Vec::new();
    write::open_notification(&mut line, "notifications/cancelled")
        .text(r#"{"requestId":"#)
        .json(id)
        .text("}}\n");
    line
}
