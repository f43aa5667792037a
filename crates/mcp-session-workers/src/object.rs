//! The Durable Object. It restores a session only when a request needs it, so waking for one session does
//! not extend the life of the others.

use std::cell::RefCell;
use std::rc::Rc;

use mcp_session_core::server::{Gate, Refusal, RestoreError, SessionId};
use worker::{
    Error, Request, Response, Result, State, WebSocket, WebSocketIncomingMessage, console_error,
};

use crate::Server;
use crate::host::{Host, Place};
use crate::journal::Journal;
use crate::platform::{self, now, random};
use crate::server::{Holds, Ticket};
use crate::sockets::Socket;

/// Declares the Durable Object class `$class`, which serves sessions with the [`Server`] that `$server`, a
/// `fn(&Env) -> worker::Result<Server>`, makes. The class's storage and alarm are the sessions' alone.
#[macro_export]
macro_rules! session_object {
    ($class:ident, $server:expr) => {
        const _: () = {
            // The attribute's expansion names this crate without a path.
            use ::worker::wasm_bindgen;

            /// Holds MCP sessions.
            #[::worker::durable_object]
            #[derive(Debug)]
            pub struct $class {
                object: $crate::SessionObject,
            }

            impl ::worker::DurableObject for $class {
                fn new(state: ::worker::State, env: ::worker::Env) -> Self {
                    Self {
                        object: $crate::SessionObject::new(state, $server(&env)),
                    }
                }

                async fn fetch(
                    &self,
                    request: ::worker::Request,
                ) -> ::worker::Result<::worker::Response> {
                    self.object.fetch(request).await
                }

                async fn alarm(&self) -> ::worker::Result<::worker::Response> {
                    self.object
                        .alarm()
                        .and_then(|()| ::worker::Response::empty())
                }

                async fn websocket_message(
                    &self,
                    socket: ::worker::WebSocket,
                    message: ::worker::WebSocketIncomingMessage,
                ) -> ::worker::Result<()> {
                    self.object.websocket_message(&socket, &message)
                }

                async fn websocket_close(
                    &self,
                    socket: ::worker::WebSocket,
                    _code: usize,
                    _reason: ::std::string::String,
                    _was_clean: bool,
                ) -> ::worker::Result<()> {
                    self.object.websocket_close(&socket)
                }

                async fn websocket_error(
                    &self,
                    socket: ::worker::WebSocket,
                    _error: ::worker::Error,
                ) -> ::worker::Result<()> {
                    self.object.websocket_close(&socket)
                }
            }
        };
    };
}

/// The inside of the class that [`session_object!`] declares. Each method is the event of that name.
#[doc(hidden)]
pub struct SessionObject(Result<Rc<Host>>);

/// The state that a Durable Object has and a request in the Worker lacks.
pub(crate) struct Durable {
    pub(crate) state: State,
    pub(crate) journal: RefCell<Journal>,
    pub(crate) sockets: RefCell<Vec<Socket>>,
}

impl Durable {
    /// After a failed write, memory is ahead of storage. An error here makes the runtime drop the instance.
    pub(crate) async fn reset(&self, cause: Error) {
        console_error!("restarting a session's object: {cause}");
        let _ = self
            .state
            .block_concurrency_while(async { Err::<(), _>(cause) })
            .await;
    }
}

impl SessionObject {
    /// If `server` is an error, every event fails with it.
    pub fn new(state: State, server: Result<Server>) -> Self {
        Self(server.and_then(|server| Self::wake(state, server)))
    }

    fn wake(state: State, server: Server) -> Result<Rc<Host>> {
        let version = server.config.server_info["version"].to_string();
        let journal = RefCell::new(Journal::open(state.storage(), version)?);
        let durable = Durable {
            state,
            journal,
            sockets: RefCell::default(),
        };
        let gate = Gate::new(server.config.clone(), random());
        let host = Host::new(server, gate.into(), Place::Object(durable));
        if let Some(durable) = host.durable() {
            host.restore_sockets(durable)?;
        }
        Ok(host)
    }

    /// Every event starts here, because an idle object runs no timer.
    fn catch_up(&self) -> Result<(&Rc<Host>, &Durable)> {
        let host = self.0.as_ref().map_err(ToString::to_string)?;
        host.with(|endpoint, now| endpoint.handle_timeout(now));
        Ok((host, host.durable().expect("`new` placed it in an object")))
    }

    /// Serves a request from [`Server::fetch`].
    pub async fn fetch(&self, mut request: Request) -> Result<Response> {
        let (Ticket { identity, holds }, body) = (Ticket::of(&request)?, request.bytes().await?);
        let (host, durable) = self.catch_up()?;
        let (gate, head) = (&host.gate, platform::head_of(&request, Ticket::HEADER));
        host.with(|endpoint, _| match holds {
            Holds::Principal => {}
            Holds::Named => endpoint.offer_session_id(None),
            Holds::New(bytes) => endpoint.offer_session_id(Some(SessionId::new(bytes))),
        });
        let refuse = |refusal: Refusal| platform::refuse(gate, &head, &refusal);
        if head.wants_websocket() {
            return host
                .accept_socket(durable, &head, identity)?
                .or_else(refuse);
        }
        let admitted = match gate.admit(now(), head.clone(), &body, identity.caller(&head)) {
            Ok(admitted) => admitted,
            Err(refusal) => return refuse(refusal),
        };
        drop(body);
        if let Some(session) = admitted.resolution().session()
            && let Err(cause) = host.restore(durable, session)?
        {
            return refuse(Refusal::from(cause).answering_to(&admitted));
        }
        host.serve(&request, admitted).await
    }

    /// Deletes the sessions that have expired. The upkeep that follows any event sends the heartbeats.
    pub fn alarm(&self) -> Result<()> {
        let (host, durable) = self.catch_up()?;
        let mut journal = durable.journal.borrow_mut();
        journal.handle_alarm(now(), &host.endpoint.borrow())
    }

    /// Serves a message from a WebSocket.
    pub fn websocket_message(
        &self,
        socket: &WebSocket,
        message: &WebSocketIncomingMessage,
    ) -> Result<()> {
        let (host, durable) = self.catch_up()?;
        let message = match message {
            WebSocketIncomingMessage::String(text) => text.as_bytes(),
            WebSocketIncomingMessage::Binary(bytes) => bytes,
        };
        host.hear_socket(durable, socket, message);
        Ok(())
    }

    /// Ends the session of a WebSocket that has closed or failed.
    pub fn websocket_close(&self, socket: &WebSocket) -> Result<()> {
        let (host, durable) = self.catch_up()?;
        host.drop_socket(durable, socket);
        Ok(())
    }
}

impl Host {
    /// Brings a session into memory, if it is stored and not there yet. A copy that has expired or is
    /// damaged is deleted. One that cannot be restored for now is kept, and is the inner error.
    fn restore(
        self: &Rc<Self>,
        durable: &Durable,
        id: SessionId,
    ) -> Result<Result<(), RestoreError>> {
        if self.endpoint.borrow().session(id).is_some() {
            return Ok(Ok(()));
        }
        let Some(expires) = durable.journal.borrow().expiry(id) else {
            return Ok(Ok(()));
        };
        if expires <= now() {
            return durable.journal.borrow_mut().delete(id).map(Ok);
        }
        self.restore_now(durable, id)
    }

    /// As [`Self::restore`], whatever the copy's expiry.
    pub(crate) fn restore_now(
        self: &Rc<Self>,
        durable: &Durable,
        id: SessionId,
    ) -> Result<Result<(), RestoreError>> {
        let stored = durable.journal.borrow().read(id)?;
        match self.with(|endpoint, now| endpoint.restore(now, id, &stored)) {
            Ok(()) => {
                if durable.journal.borrow_mut().note_restored(id) {
                    self.with(|endpoint, now| endpoint.announce_everything_to(now, id));
                }
                Ok(Ok(()))
            }
            // The session has just ended, and its stored copy is about to be deleted.
            Err(RestoreError::Live) => Ok(Ok(())),
            Err(cause @ (RestoreError::Corrupt | RestoreError::Truncated)) => {
                console_error!("deleting session {id:?}: {cause}");
                durable.journal.borrow_mut().delete(id).map(Ok)
            }
            Err(cause) => Ok(Err(cause)),
        }
    }
}

impl std::fmt::Debug for SessionObject {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("SessionObject").finish_non_exhaustive()
    }
}
