//! The relay's end of a link: it sends a request to its session's owner, and gives the client the response.

use std::net::SocketAddr;
use std::sync::Arc;
use std::task::{Context, Poll};
use std::time::Duration;

use mcp_session_core::cluster::{Failure, LinkEvent, NodeId, Piece};
use mcp_session_core::server::{Admitted, Output, Phase, Response, ResponseHead};
use serde::{Deserialize, Serialize};

use super::network::{Link, Network};
use super::{OpenExchange, Stored};
use crate::clock;
use crate::server::Server;

/// What a link's request is about. Each starts with this.
#[derive(Serialize, Deserialize)]
pub(super) enum Subject {
    Session,
    Task,
}

/// What precedes the body of a relayed request.
#[derive(Serialize, Deserialize)]
pub(super) struct RelayedRequest<'a> {
    pub(super) method: &'a str,
    pub(super) target: &'a str,
    pub(super) headers: Vec<(&'a str, &'a str)>,
    pub(super) principal: Option<&'a str>,
    pub(super) peer: Option<SocketAddr>,
    /// How long the caller's credentials have left. Nodes' clocks need not agree.
    pub(super) expires_in: Option<Duration>,
    /// An extension cannot travel, so the owner's own authentication hook has to make it again.
    pub(super) has_extension: bool,
}

/// A response that comes from no shard of this node: the owner's, or a refusal in its place.
pub(in crate::server) struct RelayedResponse {
    server: Server,
    /// `None` once the client's connection has it.
    head: Option<ResponseHead>,
    /// What has arrived and has yet to be passed on.
    piece: Option<Piece>,
    /// `None` for a refusal.
    link: Option<Link>,
    /// The client of a GET comes back, so a drain need not wait for the end of its stream.
    is_get: bool,
    _open: OpenExchange,
}

/// Sends `request` to `owner`, and waits for the start of its response.
pub(super) async fn send(
    server: &Server,
    network: &Arc<Network>,
    owner: NodeId,
    request: &Admitted,
) -> Result<RelayedResponse, Failure> {
    let link = network.open(owner, encode(request));
    let piece = match link.next().await {
        LinkEvent::Response(piece) => piece,
        LinkEvent::Failed(failure) => return Err(failure),
        _ => return Err(Failure::Broken),
    };
    let head = ResponseHead::from_relayed(&piece.head).ok_or(Failure::Broken)?;
    Ok(RelayedResponse {
        server: server.clone(),
        head: Some(head),
        piece: Some(piece),
        link: Some(link),
        is_get: request.head().method() == "GET",
        _open: Stored::of(server).open_exchange.clone(),
    })
}

impl RelayedResponse {
    pub(super) fn whole(server: &Server, response: Response) -> Self {
        let (head, body) = response.into_parts();
        Self {
            server: server.clone(),
            head: Some(head),
            piece: Some(Piece {
                head: Vec::new(),
                body,
                is_last: true,
            }),
            link: None,
            is_get: false,
            _open: Stored::of(server).open_exchange.clone(),
        }
    }

    /// Like an endpoint's `poll_output`. The owner sends a piece only when the one before has been
    /// taken here, so a slow client holds up its sender as it would on one node.
    pub(in crate::server) fn poll_output(&mut self, cx: &Context<'_>, out: &mut Vec<u8>) -> Output {
        if let Some(head) = self.head.take() {
            return Output::Head(head);
        }
        loop {
            if let Some(piece) = self.piece.take() {
                out.extend_from_slice(&piece.body);
                match &self.link {
                    Some(link) if !piece.is_last => link.ask_for_more(),
                    _ => return Output::End,
                }
                if !piece.body.is_empty() {
                    return Output::More;
                }
            }
            if self.is_get && self.server.0.lifecycle.phase() != Phase::Serving {
                return Output::End;
            }
            match self.link.as_ref().map(|link| link.poll_next(cx)) {
                Some(Poll::Ready(LinkEvent::Response(piece))) => self.piece = Some(piece),
                Some(Poll::Pending) => return Output::Pending,
                _ => {
                    tracing::warn!("lost the node that was sending a relayed response");
                    return Output::End;
                }
            }
        }
    }
}

fn encode(request: &Admitted) -> Vec<u8> {
    let (head, body, caller) = request.parts();
    let relayed = RelayedRequest {
        method: head.method(),
        target: head.target(),
        headers: head.headers().collect(),
        principal: caller.principal.as_deref(),
        peer: caller.peer,
        expires_in: caller.expires_at.map(|time| time - clock::now()),
        has_extension: caller.extension.is_some(),
    };
    let bytes = Vec::with_capacity(512 + body.len());
    let mut bytes = postcard::to_extend(&(Subject::Session, relayed), bytes)
        .expect("a request always serialises");
    bytes.extend_from_slice(body);
    bytes
}
