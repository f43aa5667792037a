//! The Worker in front: it checks each request, then serves it or takes it to its session's object.

use std::rc::Rc;
use std::sync::Arc;
use std::time::Duration;

use mcp_session_core::server::{
    self as core, Admitted, Config, Gate, Limits, ParsedRequest, Reason, Received, Refusal,
    RequestHead, Screened, SessionId, StateKey,
};
use serde::{Deserialize, Serialize};
use worker::js_sys::{Uint8Array, decode_uri_component, encode_uri_component};
use worker::{Context, Env, Request, RequestInit, Response, Result, console_error};

use crate::host::{Host, Place};
use crate::journal::key_of;
use crate::platform::{self, random};
use crate::{Handler, Identity, LocalFuture};

const STATE_KEY_SECRET: &str = "MCP_STATE_KEY";
const MAX_CONNECTION_AGE: Duration = Duration::from_secs(60);
/// Many proxies close a connection that has been quiet for 60 s.
const HEARTBEAT: Duration = Duration::from_secs(45);
const MIB: usize = 1 << 20;

type Authenticate = Box<dyn Fn(RequestHead) -> LocalFuture<Result<Identity, core::Response>>>;
type Check = Box<dyn Fn(&ParsedRequest<'_>) -> Result<(), Refusal>>;

/// What the Worker tells an object with each request, in a header that it always overwrites.
#[derive(Serialize, Deserialize)]
pub(crate) struct Ticket {
    pub(crate) identity: Identity,
    pub(crate) holds: Holds,
}

/// Which sessions an object is for.
#[derive(Serialize, Deserialize)]
pub(crate) enum Holds {
    /// All of a principal's.
    Principal,
    /// The one that the request names.
    Named,
    /// The one that the request may open, with the ID that these bytes make.
    New([u8; 16]),
}

impl Ticket {
    pub(crate) const HEADER: &str = "x-mcp-session-ticket";

    pub(crate) fn of(request: &Request) -> Result<Self> {
        let header = request
            .headers()
            .get(Self::HEADER)?
            .ok_or("the request is not from `Server::fetch`")?;
        Ok(serde_json::from_str(&String::from(decode_uri_component(
            &header,
        )?))?)
    }
}

/// A configuration and a handler. Make one for each request, with the function that
/// [`session_object!`](crate::session_object) is given too.
#[must_use]
pub struct Server {
    pub(crate) config: Config,
    pub(crate) handler: Rc<dyn Handler>,
    pub(crate) env: Env,
    pub(crate) heartbeat: Option<Duration>,
    #[cfg(feature = "oauth")]
    oauth: Option<crate::oauth::ResourceServer>,
    authenticate: Option<Authenticate>,
    checks: Vec<Check>,
    binding: String,
    by_principal: bool,
}

impl Server {
    /// Limits that are left at their defaults are lowered to fit an isolate's memory, and streams close
    /// after 60 s unless [`Config::max_connection_age`] says otherwise.
    ///
    /// # Errors
    ///
    /// Unless [`Config::state_key`] is set, the secret `MCP_STATE_KEY` must hold 64 hex digits: the rounds
    /// of one call reach different isolates, which have to share the key.
    pub fn new(env: &Env, mut config: Config, handler: impl Handler) -> Result<Self> {
        if config.state_key.is_none() {
            let key = env
                .secret(STATE_KEY_SECRET)
                .ok()
                .and_then(|secret| parse_key(&secret.to_string()));
            let advice = || format!("set the secret {STATE_KEY_SECRET} to 64 random hex digits");
            config.state_key = Some(key.ok_or_else(advice)?);
        }
        config.merge_capabilities(handler.capabilities());
        config.max_connection_age.get_or_insert(MAX_CONNECTION_AGE);
        fit_isolate(&mut config.limits);
        Ok(Self {
            config,
            handler: Rc::new(handler),
            env: env.clone(),
            heartbeat: Some(HEARTBEAT),
            #[cfg(feature = "oauth")]
            oauth: None,
            authenticate: None,
            checks: Vec::new(),
            binding: "MCP_SESSIONS".into(),
            by_principal: false,
        })
    }

    /// Says who sent each request, before its body is read or any object wakes, or gives the response that
    /// turns it down. A session serves only the principal that opened it.
    pub fn authenticate<F>(mut self, hook: impl FnOnce(RequestHead) -> F + Clone + 'static) -> Self
    where
        F: Future<Output = Result<Identity, core::Response>> + 'static,
    {
        self.authenticate = Some(Box::new(move |head| Box::pin(hook.clone()(head))));
        self
    }

    /// Requires a token from an OAuth issuer, and serves the metadata by which clients find that
    /// issuer. Handlers get the token's [`Claims`](crate::oauth::Claims) as an extension of the call.
    ///
    /// If there is an [`authenticate`](Self::authenticate) hook too, a request must pass both.
    #[cfg(feature = "oauth")]
    pub fn oauth(mut self, server: crate::oauth::ResourceServer) -> Self {
        let resource = server.resource().clone();
        self.config.allowed_hosts.push(resource.host().to_owned());
        self.checks
            .insert(0, Box::new(move |request| resource.check(request)));
        self.oauth = Some(server);
        self
    }

    /// Adds a check that can refuse one request, after it is parsed and before any object wakes. It sees
    /// no cancellation and no answer. For a message on a WebSocket it runs in the session's object.
    pub fn check(
        mut self,
        check: impl Fn(&ParsedRequest<'_>) -> Result<(), Refusal> + 'static,
    ) -> Self {
        self.checks.push(Box::new(check));
        self
    }

    /// Keeps all of a principal's sessions in one object, where a [`Fallback`](crate::Fallback) can find them
    /// and [`Call::announce_in_object`](crate::Call::announce_in_object) reaches them. An anonymous caller
    /// still gets an object for each session.
    pub fn by_principal(self) -> Self {
        Self {
            by_principal: true,
            ..self
        }
    }

    /// Sets how long a WebSocket may be quiet before it is sent a heartbeat: 45 s by default. Each heartbeat
    /// wakes the socket's object. With `None` the object sleeps on, but a proxy may close the connection.
    pub fn heartbeat(self, heartbeat: Option<Duration>) -> Self {
        Self { heartbeat, ..self }
    }

    /// Names the objects' binding, if that is not `MCP_SESSIONS`.
    pub fn binding(self, name: &str) -> Self {
        Self {
            binding: name.into(),
            ..self
        }
    }

    /// Serves a request to one of [`Config::paths`]. Any other gets 404, so answer those first.
    pub async fn fetch(self, mut request: Request, context: Context) -> Result<Response> {
        let gate = self.front_gate();
        let head = platform::head_of(&request, Ticket::HEADER);
        let refuse = |refusal: Refusal| platform::refuse(&gate, &head, &refusal);
        let declared = head
            .single("content-length")
            .map(|len| len.parse().unwrap_or(usize::MAX));
        let unidentified = match gate.screen(&head, declared) {
            Ok(Screened::Endpoint(unidentified)) => unidentified,
            Ok(Screened::Preflight(response)) => return platform::reply(&gate, &head, response),
            Ok(Screened::OtherPath(_)) => {
                #[cfg(feature = "oauth")]
                if let Some(oauth) = &self.oauth
                    && let Some(metadata) = oauth.resource().metadata(&head)
                {
                    return platform::reply(&gate, &head, metadata);
                }
                return refuse(gate.no_such_path());
            }
            Err(refusal) => return refuse(refusal),
        };
        let patience = gate.config().limits.hook_timeout;
        let identity = match platform::within(patience, self.identify(&head, &context)).await {
            Some(Ok(identity)) => identity,
            Some(Err(response)) => return platform::reply(&gate, &head, response),
            None => return refuse(Refusal::hook_timed_out()),
        };
        if head.wants_websocket() {
            return self
                .forward(&request, &[], identity, None)
                .await?
                .or_else(refuse);
        }
        let upload = unidentified.identify(&gate, identity.caller(&head));
        let admitted = match platform::receive(&mut request, &gate, upload).await {
            Ok(Received::Admitted(admitted)) => *admitted,
            Ok(Received::OtherPath(..)) => return refuse(gate.no_such_path()),
            Err(refusal) => {
                if let Some(stand_in) = refusal.stand_in() {
                    let session = stand_in.resolution().session();
                    // The client gets the refusal, whatever becomes of its stand-in.
                    let _ = self
                        .forward(&request, stand_in.parts().1, identity, session)
                        .await;
                }
                return refuse(refusal);
            }
        };
        if let Err(refusal) = self.run_checks(&admitted) {
            return refuse(refusal);
        }
        if !admitted.involves_session(&gate) {
            return Host::new(self, gate.clone(), Place::Worker(context))
                .serve(&request, admitted)
                .await;
        }
        let forwarded = self.forward(
            &request,
            admitted.parts().1,
            identity,
            admitted.resolution().session(),
        );
        forwarded
            .await?
            .or_else(|refusal| refuse(refusal.answering_to(&admitted)))
    }

    /// The error is the response that turns the request down.
    #[cfg_attr(not(feature = "oauth"), expect(unused_variables))]
    async fn identify(
        &self,
        head: &RequestHead,
        context: &Context,
    ) -> Result<Identity, core::Response> {
        let mut identity = Identity::default();
        #[cfg(feature = "oauth")]
        if let Some(oauth) = &self.oauth {
            identity = oauth.authenticate(head, context).await?;
        }
        if let Some(hook) = &self.authenticate {
            identity = identity.refined_by(hook(head.clone()).await?);
        }
        Ok(identity)
    }

    pub(crate) fn run_checks(&self, request: &Admitted) -> Result<(), Refusal> {
        self.checks
            .iter()
            .try_for_each(|check| request.check(check))
    }

    /// No announcement reaches a request that runs in the Worker, so its client is promised none.
    fn front_gate(&self) -> Arc<Gate> {
        let mut config = self.config.clone();
        let lists = config
            .capabilities
            .iter_mut()
            .filter(|(name, _)| matches!(&***name, "tools" | "prompts" | "resources"));
        for flags in lists.filter_map(|(_, capability)| capability.as_object_mut()) {
            flags.retain(|flag, _| !matches!(&**flag, "listChanged" | "subscribe"));
        }
        Arc::new(Gate::new(config, random()))
    }

    /// An error is the deployment's fault, and a refusal is the object's failure.
    async fn forward(
        &self,
        request: &Request,
        body: &[u8],
        identity: Identity,
        named: Option<SessionId>,
    ) -> Result<Result<Response, Refusal>> {
        let send = async |object: String, holds: Holds| {
            let ticket = serde_json::to_string(&Ticket {
                identity: identity.clone(),
                holds,
            })?;
            let headers = request.headers().clone();
            headers.set(Ticket::HEADER, &String::from(encode_uri_component(&ticket)))?;
            let mut init = RequestInit::new();
            init.with_method(request.method()).with_headers(headers);
            init.with_body((!body.is_empty()).then(|| Uint8Array::from(body).into()));
            let stub = self
                .env
                .durable_object(&self.binding)?
                .get_by_name(&object)?;
            let response = stub
                .fetch_with_request(Request::new_with_init(&request.inner().url(), &init)?)
                .await;
            Ok(response.map_err(|error| {
                console_error!("a session's object failed: {error}");
                if body.is_empty() {
                    return Refusal::store_unavailable();
                }
                Reason::OutcomeUnknown.because(
                    "the session's object failed: the request may or may not have taken effect",
                )
            }))
        };
        let object_of = |session| format!("session {}", key_of(session));
        if let Some(principal) = identity.principal().filter(|_| self.by_principal) {
            return send(format!("principal {principal}"), Holds::Principal).await;
        }
        if let Some(session) = named {
            match send(object_of(session), Holds::Named).await {
                // An EventSource whose session has ended gets a new one, which needs an object of its own.
                Ok(Ok(response)) if response.status_code() == Reason::Misdirected.status() => {}
                outcome => return outcome,
            }
        }
        let bytes = random();
        send(object_of(SessionId::new(bytes)), Holds::New(bytes)).await
    }
}

impl std::fmt::Debug for Server {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("Server")
            .field("config", &self.config)
            .finish_non_exhaustive()
    }
}

fn parse_key(hex: &str) -> Option<StateKey> {
    let digits: Vec<_> = hex
        .trim()
        .chars()
        .map(|digit| digit.to_digit(16))
        .collect::<Option<_>>()?;
    let digits: [u32; 64] = digits.try_into().ok()?;
    Some(StateKey(std::array::from_fn(|at| {
        (digits[2 * at] << 4 | digits[2 * at + 1]) as u8
    })))
}

/// An isolate has 128 MB for all of its requests and objects.
fn fit_isolate(limits: &mut Limits) {
    let native = Limits::default();
    for (limit, default, fitting) in [
        (&mut limits.message_bytes, native.message_bytes, 4 * MIB),
        (
            &mut limits.session_replay_bytes,
            native.session_replay_bytes,
            4 * MIB,
        ),
        (&mut limits.replay_bytes, native.replay_bytes, 8 * MIB),
        (
            &mut limits.total_session_state_bytes,
            native.total_session_state_bytes,
            8 * MIB,
        ),
        (&mut limits.buffered_bytes, native.buffered_bytes, 32 * MIB),
    ] {
        if *limit == default {
            *limit = fitting;
        }
    }
}
