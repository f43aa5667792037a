//! What goes into a translator, and what comes out.

use serde::Serialize;
use serde_json::value::RawValue;

use crate::client::{CallId, Request, RequestId, Subscription};
use crate::jsonrpc::meta;
use crate::{Json, LogLevel, RpcError, Version, mirror, server};

/// The capabilities that let a server ask a client something, each with its method.
const QUESTIONS: [(&str, &str); 3] = [
    ("elicitation", "elicitation/create"),
    ("roots", "roots/list"),
    ("sampling", "sampling/createMessage"),
];

/// A request from one of the relay's clients.
#[derive(Clone, Copy)]
pub struct ClientRequest<'a> {
    /// The ID that the client chose.
    pub id: Json<'a>,
    /// The method.
    pub method: &'a str,
    /// The parameters; `{}` if there are none.
    pub params: Json<'a>,
    /// `params._meta`; `{}` if there is none.
    pub meta: Json<'a>,
    /// The revision that the client speaks.
    pub version: Version,
    /// Whether it is a subscription that was acknowledged before an [`Action::Move`].
    pub is_acknowledged: bool,
    /// Whether a task that the server makes of it goes to the client. Otherwise the relay follows that task.
    pub returns_task: bool,
}

impl<'a> ClientRequest<'a> {
    /// The request of a call that a server has received.
    pub fn of(call: &'a server::Call) -> Self {
        Self {
            id: call.request_id(),
            method: call.method(),
            params: call.params(),
            meta: call.meta().unwrap_or(Json::EMPTY_OBJECT),
            version: call.version(),
            is_acknowledged: false,
            returns_task: false,
        }
    }

    /// Whether it is of 2026-07-28.
    pub(super) fn is_stateless(&self) -> bool {
        !self.version.has_handshake()
    }

    /// Whether the method is one that may need input from the client: it names a tool, a prompt or a resource.
    pub(super) fn takes_input(&self) -> bool {
        mirror::name_source(self.method).is_some()
    }

    pub(super) fn progress_token(&self) -> Option<JsonText> {
        self.meta.get("progressToken").map(JsonText::from)
    }

    /// The state of the input round that it answers.
    pub(super) fn request_state(&self) -> Option<Json<'a>> {
        if !(self.is_stateless() && self.takes_input()) {
            return None;
        }
        self.params
            .get("requestState")
            .filter(|state| !state.is_null())
    }

    /// The ID of the task that it is about, or of the first that it subscribes to.
    pub(super) fn task_id(&self) -> Option<Json<'a>> {
        if self.method == "subscriptions/listen" {
            let ids = self.params.get("notifications")?.get("taskIds")?;
            let ids: Vec<&RawValue> = ids.parse().ok()?;
            return ids.first().map(|id| Json::from(*id));
        }
        self.params.get(mirror::task_name_source(self.method)?)
    }

    /// The least severe logs that a 2026-07-28 request asks for.
    pub(super) fn log_level(&self) -> Option<LogLevel> {
        self.meta.get(meta::LOG_LEVEL)?.parse().ok()
    }

    /// The methods of the questions that a 2026-07-28 client says it can answer.
    pub(super) fn answerable_methods(&self) -> Vec<&'static str> {
        let Some(declared) = self.meta.get(meta::CLIENT_CAPABILITIES) else {
            return Vec::new();
        };
        QUESTIONS
            .into_iter()
            .filter(|(capability, _)| declared.get(capability).is_some_and(Json::is_object))
            .map(|(_, method)| method)
            .collect()
    }

    /// How a 2026-07-28 client describes itself: all that an older server would be told in a handshake.
    pub(super) fn identity(&self) -> [&'a str; 2] {
        [meta::CLIENT_INFO, meta::CLIENT_CAPABILITIES]
            .map(|key| self.meta.get(key).map_or("", Json::text))
    }
}

/// Parameters can hold secrets, so they are left out.
impl std::fmt::Debug for ClientRequest<'_> {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("ClientRequest")
            .field("method", &self.method)
            .finish_non_exhaustive()
    }
}

/// A JSON value that owns its text.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct JsonText(String);

impl JsonText {
    /// The value.
    pub fn json(&self) -> Json<'_> {
        Json::trusted(&self.0)
    }

    /// For text that is known to be one value.
    pub(super) fn trusted(text: String) -> Self {
        Self(text)
    }

    /// For the relay's own values, which all serialise.
    pub(super) fn of(value: &impl Serialize) -> Self {
        Self(serde_json::to_string(value).expect("the value has only strings as keys"))
    }
}

impl From<Json<'_>> for JsonText {
    fn from(json: Json<'_>) -> Self {
        Self(json.text().to_owned())
    }
}

/// The client of one back end. Each method only queues a message.
pub trait Upstream {
    /// Sends a request or a notification.
    fn send(&mut self, request: Request) -> CallId;
    /// Replaces the client's own subscription.
    fn subscribe(&mut self, subscription: Subscription) -> CallId;
    /// Ends a call, and tells the server why.
    fn cancel(&mut self, call: CallId, reason: Option<&str>);
    /// Answers a request from the server.
    fn respond(&mut self, request: RequestId, answer: Result<Json<'_>, RpcError>);
}

/// The way by which a message goes to a client. `H` is the host's handle on a client's request.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Route<H> {
    /// Ahead of the response to this request.
    Call(H),
    /// On the stream of the back end's session.
    Session,
}

/// Something for the host to send to a client.
#[derive(Clone, Debug)]
pub enum Action<H> {
    /// Respond with this result, or with this error object. Each request gets exactly one, unless it moves.
    Respond(H, Result<JsonText, JsonText>),
    /// Place a subscription again, since this back end serves no more. Its client's stream stays open.
    Move {
        /// The subscription.
        handle: H,
        /// The value for its [`ClientRequest::is_acknowledged`].
        is_acknowledged: bool,
    },
    /// Send a notification with this method and these parameters.
    Notify(Route<H>, std::borrow::Cow<'static, str>, JsonText),
    /// Send a request with this method and these parameters, and give its outcome to
    /// [`Translator::handle_answer`](super::Translator::handle_answer).
    Ask(Route<H>, RequestId, String, JsonText),
    /// Take that request back. It needs no outcome.
    Withdraw(RequestId),
}

/// The outcome of an [`Action::Ask`].
#[derive(Clone, Debug)]
pub enum Answer<'a> {
    /// The client's result.
    Result(Json<'a>),
    /// The client's error, or the reason why it cannot be asked at all.
    Error(RpcError),
    /// The route has ended, or cannot carry a request. Another might.
    NoRoute,
    /// The call that carried it was cancelled.
    Cancelled,
}
