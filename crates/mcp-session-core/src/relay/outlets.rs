//! A translator's two outlets: to the server, and to the clients.

use std::borrow::Cow;
use std::collections::VecDeque;

use super::{Action, ClientRequest, JsonText, Route, Upstream};
use crate::client::{CallId, Progress, Request, ServerInfo, Subscription};
use crate::{Dialect, Json, RpcError};

const TOOLS_CHANGED: &str = "notifications/tools/list_changed";
const PROMPTS_CHANGED: &str = "notifications/prompts/list_changed";
const RESOURCES_CHANGED: &str = "notifications/resources/list_changed";
pub(super) const RESOURCE_UPDATED: &str = "notifications/resources/updated";
pub(super) const LOG: &str = "notifications/message";

/// Whether the notification reports a change, which concerns subscribers and no one call.
pub(super) fn is_change(method: &str) -> bool {
    matches!(
        method,
        TOOLS_CHANGED | PROMPTS_CHANGED | RESOURCES_CHANGED | RESOURCE_UPDATED
    )
}

/// The notifications for the lists that `subscription` names.
pub(super) fn list_notifications(
    subscription: &Subscription,
) -> impl Iterator<Item = &'static str> + use<> {
    let lists = [
        (subscription.tools, TOOLS_CHANGED),
        (subscription.prompts, PROMPTS_CHANGED),
        (subscription.resources, RESOURCES_CHANGED),
    ];
    lists
        .into_iter()
        .filter(|(wanted, _)| *wanted)
        .map(|(_, method)| method)
}

#[derive(Debug)]
pub(super) struct Outlets<H, U> {
    upstream: U,
    server: ServerInfo,
    /// Whether the server declares logging.
    server_logs: bool,
    actions: VecDeque<Action<H>>,
}

impl<H: Clone, U: Upstream> Outlets<H, U> {
    pub(super) fn new(upstream: U, server: ServerInfo) -> Self {
        Self {
            upstream,
            server_logs: server.capabilities().get("logging").is_some(),
            server,
            actions: VecDeque::new(),
        }
    }

    pub(super) fn server(&self) -> &ServerInfo {
        &self.server
    }

    /// Whether the server speaks 2026-07-28.
    pub(super) fn server_is_stateless(&self) -> bool {
        !self.server.version().has_handshake()
    }

    /// Whether all of the server's messages come on one stream, which does not show the call that each belongs to.
    pub(super) fn is_one_stream(&self) -> bool {
        matches!(self.server.dialect(), Dialect::Pipe | Dialect::HttpSse)
    }

    pub(super) fn server_logs(&self) -> bool {
        self.server_logs
    }

    /// Whether the server declares `capability` with `flag` set.
    pub(super) fn server_declares(&self, capability: &str, flag: &str) -> bool {
        let value = self
            .server
            .capabilities()
            .get(capability)
            .and_then(|flags| flags.get(flag));
        value.is_some_and(|value| value.text() == "true")
    }

    /// The lists whose changes the server reports.
    pub(super) fn list_changes(&self) -> Subscription {
        Subscription {
            tools: self.server_declares("tools", "listChanged"),
            prompts: self.server_declares("prompts", "listChanged"),
            resources: self.server_declares("resources", "listChanged"),
            ..Subscription::default()
        }
    }

    pub(super) fn upstream(&mut self) -> &mut U {
        &mut self.upstream
    }

    /// Sends the server a request.
    pub(super) fn send(&mut self, method: &str, params: Json<'_>) -> CallId {
        self.upstream.send(Request::relayed(method, params))
    }

    /// Sends the server a client's request as it is.
    pub(super) fn forward(&mut self, request: &ClientRequest<'_>) -> CallId {
        let relayed = Request::relayed(request.method, request.params)
            .with_task_as_result(request.returns_task);
        self.upstream.send(relayed)
    }

    pub(super) fn act(&mut self, action: Action<H>) {
        self.actions.push_back(action);
    }

    pub(super) fn respond(&mut self, handle: H, outcome: Result<JsonText, JsonText>) {
        self.act(Action::Respond(handle, outcome));
    }

    pub(super) fn respond_empty(&mut self, handle: H) {
        self.respond(handle, Ok(Json::EMPTY_OBJECT.into()));
    }

    pub(super) fn fail(&mut self, handle: H, error: &RpcError) {
        self.respond(handle, Err(JsonText::of(error)));
    }

    /// Gives a cancelled request its one outcome.
    pub(super) fn confirm_cancellation(&mut self, handle: H, reason: Option<&str>) {
        let message = reason.unwrap_or("the call was cancelled");
        self.fail(handle, &RpcError::new(RpcError::CANCELLED, message));
    }

    pub(super) fn notify(
        &mut self,
        route: Route<H>,
        method: impl Into<Cow<'static, str>>,
        params: JsonText,
    ) {
        self.act(Action::Notify(route, method.into(), params));
    }

    /// Passes progress on, under the token that the client chose.
    pub(super) fn report_progress(&mut self, caller: &Caller<H>, progress: &Progress) {
        if let Some(token) = &caller.progress_token {
            let params = JsonText::trusted(progress.params_with_token(token.json()));
            self.notify(caller.route(), "notifications/progress", params);
        }
    }

    pub(super) fn has_actions(&self) -> bool {
        !self.actions.is_empty()
    }

    pub(super) fn poll_action(&mut self) -> Option<Action<H>> {
        self.actions.pop_front()
    }
}

/// A client's request that waits for its response.
#[derive(Debug)]
pub(super) struct Caller<H> {
    pub(super) handle: H,
    pub(super) id: JsonText,
    progress_token: Option<JsonText>,
}

impl<H: Clone> Caller<H> {
    pub(super) fn new(handle: H, request: &ClientRequest<'_>) -> Self {
        Self {
            handle,
            id: request.id.into(),
            progress_token: request.progress_token(),
        }
    }

    pub(super) fn route(&self) -> Route<H> {
        Route::Call(self.handle.clone())
    }
}
