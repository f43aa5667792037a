//! WebSockets, which stay connected while their object hibernates. Each is a pipe, stored as a snapshot.

use std::rc::Rc;

use mcp_session_core::pipe::Incoming;
use mcp_session_core::server::{Edit, Output, Pipe, Reason, Refusal, RequestHead, SessionId};
use serde::{Deserialize, Serialize};
use worker::{Response, Result, WebSocket, WebSocketPair};

use crate::Identity;
use crate::host::Host;
use crate::object::Durable;
use crate::platform::{self, now};

const SUBPROTOCOL: &str = "mcp";
const NORMAL_CLOSURE: u16 = 1000;
const INTERNAL_ERROR: u16 = 1011;

pub(crate) struct Socket {
    socket: WebSocket,
    pipe: Pipe,
    /// The snapshot that is stored.
    saved: Vec<u8>,
}

/// What the runtime keeps with the connection. The upgrade's headers may hold a token, so they go here
/// and never to storage.
#[derive(Serialize, Deserialize)]
struct Attachment {
    session: String,
    identity: Identity,
    target: String,
    headers: Vec<(String, String)>,
}

impl Socket {
    /// Makes the next upkeep store it again, with a later expiry.
    pub(crate) fn renew(&mut self) {
        self.saved.clear();
    }
}

fn pipe_of(durable: &Durable, socket: &WebSocket) -> Option<Pipe> {
    durable
        .sockets
        .borrow()
        .iter()
        .find(|known| known.socket == *socket)
        .map(|known| known.pipe.clone())
}

/// Closing fails only if the socket is closed already.
fn close(socket: &WebSocket, code: u16, reason: &str) {
    let _ = socket.close(Some(code), Some(reason));
}

impl Host {
    pub(crate) fn accept_socket(
        self: &Rc<Self>,
        durable: &Durable,
        head: &RequestHead,
        identity: Identity,
    ) -> Result<Result<Response, Refusal>> {
        let mut response = Response::builder().with_status(101);
        if let Some(offered) = head.header("sec-websocket-protocol") {
            if !offered
                .split(',')
                .any(|name| name.trim_ascii() == SUBPROTOCOL)
            {
                return Ok(Err(
                    Reason::Framing.because("a WebSocket upgrade needs the subprotocol `mcp`")
                ));
            }
            response = response.with_header("sec-websocket-protocol", SUBPROTOCOL)?;
        }
        let WebSocketPair {
            client,
            server: socket,
        } = WebSocketPair::new()?;
        let pipe = match self
            .with(|endpoint, now| endpoint.open_pipe(now, head.clone(), identity.caller(head)))
        {
            Ok(pipe) => pipe,
            Err(refusal) => return Ok(Err(refusal)),
        };
        let headers = head
            .headers()
            .map(|(name, value)| (name.into(), value.into()))
            .collect();
        let attachment = Attachment {
            session: pipe.session().to_string(),
            identity,
            target: head.target().into(),
            headers,
        };
        if let Err(error) = socket.serialize_attachment(serde_json::to_string(&attachment)?) {
            self.with(|endpoint, now| endpoint.handle_disconnect(now, pipe.exchange()));
            let cause =
                format!("the headers and claims do not fit a WebSocket's attachment: {error}");
            return Ok(Err(Reason::HeadTooLarge.because(cause)));
        }
        durable.state.accept_web_socket(&socket);
        durable.sockets.borrow_mut().push(Socket {
            socket,
            pipe,
            saved: Vec::new(),
        });
        Ok(Ok(response.with_websocket(client).empty()))
    }

    /// Follows a hibernation.
    pub(crate) fn restore_sockets(self: &Rc<Self>, durable: &Durable) -> Result<()> {
        for socket in durable.state.get_websockets() {
            match self.restore_pipe(durable, &socket)? {
                Some(pipe) => durable.sockets.borrow_mut().push(Socket {
                    socket,
                    pipe,
                    saved: Vec::new(),
                }),
                None => close(&socket, INTERNAL_ERROR, "the session could not be restored"),
            }
        }
        Ok(())
    }

    fn restore_pipe(
        self: &Rc<Self>,
        durable: &Durable,
        socket: &WebSocket,
    ) -> Result<Option<Pipe>> {
        let attached: String = socket.deserialize_attachment()?.unwrap_or_default();
        let Ok(Attachment {
            session,
            identity,
            target,
            headers,
        }) = serde_json::from_str(&attached)
        else {
            return Ok(None);
        };
        let Some(id) =
            SessionId::parse(&session).filter(|&id| durable.journal.borrow().expiry(id).is_some())
        else {
            return Ok(None);
        };
        // The expiry is only for a socket that vanished without an event, as in a deploy.
        let restored = self.restore_now(durable, id)?;
        let head = platform::head_from("GET", &target, &headers);
        Ok(restored.ok().and_then(|()| {
            self.endpoint
                .borrow()
                .pipe(id, head.clone(), identity.caller(&head))
        }))
    }

    pub(crate) fn hear_socket(
        self: &Rc<Self>,
        durable: &Durable,
        socket: &WebSocket,
        message: &[u8],
    ) {
        let Some(pipe) = pipe_of(durable, socket) else {
            return;
        };
        let message = self
            .gate
            .admit_message(now(), &pipe, Incoming::Message(message));
        // The client is told of a refusal.
        let _ = self.with(|endpoint, now| endpoint.handle_message(now, &pipe, message));
    }

    pub(crate) fn drop_socket(self: &Rc<Self>, durable: &Durable, socket: &WebSocket) {
        if let Some(pipe) = pipe_of(durable, socket) {
            self.with(|endpoint, now| endpoint.handle_disconnect(now, pipe.exchange()));
        }
    }

    /// Sends each socket's next output, and stores what has changed. Says whether a sender is in full flow.
    pub(crate) fn send_to_sockets(self: &Rc<Self>, durable: &Durable) -> Result<bool> {
        let limits = &self.gate.config().limits;
        let (mut flooding, mut lines) = (false, Vec::new());
        for mut open in durable.sockets.take() {
            let id = open.pipe.session();
            lines.clear();
            let output = self
                .without_upkeep(|endpoint, now| endpoint.poll_pipe(now, &open.pipe, &mut lines));
            flooding |= output == Output::More || lines.len() >= limits.stream_window;
            // Ahead of the output, which the runtime then holds until the write is durable.
            let snapshot = self.endpoint.borrow().snapshot(id);
            if let Some(snapshot) = snapshot.filter(|snapshot| *snapshot != open.saved) {
                let expires = now() + limits.idle_session_timeout;
                durable.journal.borrow_mut().write(
                    id,
                    &Edit::Replace(snapshot.clone()),
                    expires,
                )?;
                open.saved = snapshot;
            }
            let sent = String::from_utf8_lossy(&lines)
                .lines()
                .try_for_each(|line| open.socket.send_with_str(line));
            if output == Output::End || sent.is_err() {
                self.with(|endpoint, now| endpoint.handle_disconnect(now, open.pipe.exchange()));
                durable.journal.borrow_mut().delete(id)?;
                close(&open.socket, NORMAL_CLOSURE, "the session has ended");
            } else {
                durable.sockets.borrow_mut().push(open);
            }
        }
        Ok(flooding)
    }
}
