//! The relay for each path.

use std::collections::BTreeMap;
use std::sync::Arc;

use mcp_session_tokio::relay::Relay;
use mcp_session_tokio::{
    BoxFuture, Call, Handler, Message, Reply, RpcError, Server, SessionEvent, Value,
};
use percent_encoding::{AsciiSet, CONTROLS, utf8_percent_encode};

/// The characters that cannot stand for themselves in a URL's path.
const NOT_IN_PATHS: &AsciiSet = &CONTROLS
    .add(b' ')
    .add(b'"')
    .add(b'#')
    .add(b'%')
    .add(b'<')
    .add(b'>')
    .add(b'?')
    .add(b'\\')
    .add(b'`')
    .add(b'{')
    .add(b'}');

#[derive(Clone, Default)]
pub(super) struct Routes {
    by_path: BTreeMap<String, Arc<Relay>>,
    relays: Vec<Arc<Relay>>,
    named_paths: Vec<String>,
}

impl Routes {
    /// One server, at each of `paths`.
    pub(super) fn single(paths: &[String], relay: Relay) -> Self {
        let mut routes = Self::default();
        routes.add(paths.iter().cloned(), relay);
        routes
    }

    /// Each server under its name. One that is alone is at `/mcp` too.
    pub(super) fn named(relays: Vec<(String, Relay)>) -> Self {
        let mut routes = Self::default();
        let is_alone = relays.len() == 1;
        for (name, relay) in relays {
            let name = utf8_percent_encode(&name, NOT_IN_PATHS);
            let mut paths = vec![format!("/{name}/mcp"), format!("/{name}/sse")];
            routes.named_paths.push(paths[0].clone());
            if is_alone {
                paths.push("/mcp".into());
            }
            routes.add(paths, relay);
        }
        routes
    }

    pub(super) fn paths(&self) -> Vec<String> {
        self.by_path.keys().cloned().collect()
    }

    /// The path to tell users of, for each named server.
    pub(super) fn named_paths(&self) -> &[String] {
        &self.named_paths
    }

    /// Ends the children of all servers at once, and waits for them.
    pub(super) async fn close(&self) {
        let mut closing = tokio::task::JoinSet::new();
        for relay in &self.relays {
            let relay = relay.clone();
            closing.spawn(async move { relay.close().await });
        }
        closing.join_all().await;
    }

    fn add(&mut self, paths: impl IntoIterator<Item = String>, relay: Relay) {
        let relay = Arc::new(relay);
        for path in paths {
            self.by_path
                .insert(format!("/{}", path.trim_matches('/')), relay.clone());
        }
        self.relays.push(relay);
    }

    fn relay_for(&self, message: &Message) -> Option<&Arc<Relay>> {
        match &self.relays[..] {
            [only] => Some(only),
            _ => self
                .by_path
                .get(message.head().path().trim_end_matches('/')),
        }
    }
}

impl Handler for Routes {
    fn call(self: Arc<Self>, call: Call) -> BoxFuture<Result<Reply, RpcError>> {
        match self.relay_for(&call) {
            Some(relay) => relay.clone().call(call),
            None => Box::pin(async { Err(RpcError::internal("no server has this path")) }),
        }
    }

    fn answers_everything(&self) -> bool {
        true
    }

    fn server_info(&self, request: &Message) -> Option<Value> {
        self.relay_for(request)?.server_info(request)
    }

    fn notified(&self, server: &Server, message: Message) {
        if let Some(relay) = self.relay_for(&message) {
            relay.notified(server, message);
        }
    }

    fn session_event(&self, event: &SessionEvent) {
        for relay in &self.relays {
            relay.session_event(event);
        }
    }
}
