//! WebSockets, which stay connected while their object hibernates. Each is a pipe, stored as a snapshot.

use std::rc::Rc;

use mcp_session_core::Time;
use mcp_session_core::pipe::Incoming;
use mcp_session_core::server::{
    Edit, Output, Pipe, Reason, Refusal, RequestHead, SessionId, Upgrade,
};
use serde::{Deserialize, Serialize};
use serde_json::json;
use worker::{Response, Result, WebSocket, WebSocketPair};

use crate::Identity;
use crate::host::Host;
use crate::object::Durable;
use crate::platform::{self, now};

const NORMAL_CLOSURE: u16 = 1000;
const INTERNAL_ERROR: u16 = 1011;

pub(crate) struct Socket {
    socket: WebSocket,
    pipe: Pipe,
    /// The snapshot that is stored.
    saved: Vec<u8>,
    /// When it was last sent a message. Hibernation forgets this, so waking sends a heartbeat at once.
    last_sent: Time,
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
        match Upgrade::choose_subprotocol(head) {
            Ok(Some(name)) => response = response.with_header("sec-websocket-protocol", name)?,
            Ok(None) => {}
            Err(refusal) => return Ok(Err(refusal)),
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
            last_sent: now(),
        });
        Ok(Ok(response.with_websocket(client).empty()))
    }

    /// Takes up the sockets that stayed connected while the object hibernated.
    pub(crate) fn restore_sockets(self: &Rc<Self>, durable: &Durable) -> Result<()> {
        for socket in durable.state.get_websockets() {
            let Some(pipe) = self.restore_pipe(durable, &socket)? else {
                close(&socket, INTERNAL_ERROR, "the session could not be restored");
                continue;
            };
            let saved = durable.journal.borrow().read(pipe.session())?;
            durable.sockets.borrow_mut().push(Socket {
                socket,
                pipe,
                saved,
                last_sent: Time::EPOCH,
            });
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
            .admit_message(now(), &pipe, Incoming::Message(message))
            .checked(|request| self.server.run_checks(request));
        // The client is told of a refusal.
        let _ = self.with(|endpoint, now| endpoint.handle_message(now, &pipe, message));
    }

    pub(crate) fn drop_socket(self: &Rc<Self>, durable: &Durable, socket: &WebSocket) {
        if let Some(pipe) = pipe_of(durable, socket) {
            self.with(|endpoint, now| endpoint.handle_disconnect(now, pipe.exchange()));
        }
    }

    /// Sends each socket's next output or its heartbeat, and stores what has changed. Returns `true` if
    /// a handler is sending as fast as it can.
    pub(crate) fn send_to_sockets(self: &Rc<Self>, durable: &Durable) -> Result<bool> {
        let window = self.gate.config().limits.stream_window;
        let mut is_flooding = false;
        let mut lines = Vec::new();
        for mut open in durable.sockets.take() {
            lines.clear();
            let output = self
                .without_upkeep(|endpoint, now| endpoint.poll_pipe(now, &open.pipe, &mut lines));
            is_flooding |= output == Output::More || lines.len() >= window;
            // The runtime holds back any output that follows a write until that write is durable.
            self.store_socket(durable, &mut open)?;
            if lines.is_empty() && self.heartbeat_due(&open).is_some_and(|due| due <= now()) {
                lines = self.heartbeat(&open).into_bytes();
            }
            let sent = open.send(&lines);
            if output == Output::End || sent.is_err() {
                self.with(|endpoint, now| endpoint.handle_disconnect(now, open.pipe.exchange()));
                durable.journal.borrow_mut().delete(open.pipe.session())?;
                close(&open.socket, NORMAL_CLOSURE, "the session has ended");
            } else {
                durable.sockets.borrow_mut().push(open);
            }
        }
        Ok(is_flooding)
    }

    /// Stores the socket's session if it has changed, or if its stored copy has expired.
    fn store_socket(&self, durable: &Durable, open: &mut Socket) -> Result<()> {
        let id = open.pipe.session();
        let Some(snapshot) = self.endpoint.borrow().snapshot(id) else {
            return Ok(());
        };
        let mut journal = durable.journal.borrow_mut();
        if snapshot != open.saved || journal.expiry(id).is_none_or(|expiry| expiry <= now()) {
            let expiry = now() + self.gate.config().limits.idle_session_timeout;
            journal.write(id, &Edit::Replace(snapshot.clone()), expiry)?;
            open.saved = snapshot;
        }
        Ok(())
    }

    /// When the object must next be awake to send a heartbeat.
    pub(crate) fn next_heartbeat(&self, durable: &Durable) -> Option<Time> {
        let sockets = durable.sockets.borrow();
        sockets
            .iter()
            .filter_map(|open| self.heartbeat_due(open))
            .min()
    }

    fn heartbeat_due(&self, open: &Socket) -> Option<Time> {
        Some(open.last_sent + self.server.heartbeat?)
    }

    /// The runtime cannot send a ping frame, so the heartbeat is a message. After a handshake it is a `ping`,
    /// whose answer the endpoint passes over. 2026-07-28 allows a server no request, so any other client
    /// gets a notification that means nothing.
    fn heartbeat(&self, open: &Socket) -> String {
        let endpoint = self.endpoint.borrow();
        let session = endpoint.session(open.pipe.session());
        let message = if session.is_some_and(|session| session.client_info().is_some()) {
            let id = format!("heartbeat-{}", (now() - Time::EPOCH).as_millis());
            json!({ "jsonrpc": "2.0", "id": id, "method": "ping" })
        } else {
            json!({ "jsonrpc": "2.0", "method": "notifications/heartbeat" })
        };
        message.to_string()
    }
}

impl Socket {
    /// Sends each line as a message.
    fn send(&mut self, lines: &[u8]) -> Result<()> {
        for line in String::from_utf8_lossy(lines).lines() {
            self.socket.send_with_str(line)?;
            self.last_sent = now();
        }
        Ok(())
    }
}
