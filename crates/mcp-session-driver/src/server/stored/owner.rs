//! The owner's end of a link: it serves a request that another node has relayed.

use std::future::poll_fn;
use std::task::Poll;

use mcp_session_core::cluster::{LinkEvent, Piece};
use mcp_session_core::server::{
    Admitted, Caller, Reason, Refusal, RequestHead, Response, ResponseHead,
};

use super::deferred::{Attempt, Deferred};
use super::network::Link;
use super::relay::{RelayedRequest, Subject};
use crate::clock;
use crate::server::exchange::Exchange;
use crate::server::hosted::ResponseBody;
use crate::server::{Server, intake};
use crate::wait::unless;

/// While this node has the turn, the only event on a link is its failure, so each wait ends with that.
pub(super) async fn serve(server: Server, link: Link, bytes: Vec<u8>) {
    let request = match postcard::take_from_bytes(&bytes) {
        Ok((Subject::Session, request)) => request,
        #[cfg(feature = "tasks")]
        Ok((Subject::Task, request)) => return super::tasks::serve(&server, link, request).await,
        _ => return link.decline(),
    };
    let Ok((relayed, body)) = postcard::take_from_bytes::<RelayedRequest<'_>>(request) else {
        return link.decline();
    };
    let headers = relayed.headers.iter();
    let headers = headers.map(|(name, value)| (*name, value.as_bytes()));
    let head = RequestHead::new(relayed.method, relayed.target, headers);
    let caller = match unless(link.next(), identify(&server, &relayed, &head)).await {
        Some(Ok(caller)) => caller,
        Some(Err(response)) => return send(&link, ResponseBody::whole(response)).await,
        None => return,
    };
    let gate = &server.0.gate;
    let admitted = gate.admit(clock::now(), head.clone(), body, caller);
    drop(bytes);
    let opened = match admitted {
        Ok(request) => match unless(link.next(), open(&server, request)).await {
            Some(opened) => opened,
            None => return,
        },
        Err(refusal) => Err(refusal),
    };
    let response = match opened {
        Ok(Some(exchange)) => {
            let response = unless(link.next(), ResponseBody::after_head(exchange));
            response.await.flatten()
        }
        Err(refusal) if !is_about_this_node(&refusal) => Some(ResponseBody::whole(intake::refuse(
            &server, &head, &refusal,
        ))),
        Ok(None) | Err(_) => return link.decline(),
    };
    if let Some(response) = response {
        send(&link, response).await;
    }
}

/// Whether another node might serve the request.
fn is_about_this_node(refusal: &Refusal) -> bool {
    matches!(
        refusal.reason(),
        Reason::ShuttingDown | Reason::StoreUnavailable
    )
}

/// The error is the response with which this node's hook turns the caller down.
async fn identify(
    server: &Server,
    relayed: &RelayedRequest<'_>,
    head: &RequestHead,
) -> Result<Caller, Response> {
    let mut caller = Caller::default();
    if relayed.has_extension {
        caller = Box::pin(server.authenticate(head.clone())).await?;
    }
    caller.principal = relayed.principal.map(Into::into);
    caller.peer = relayed.peer;
    caller.expires_at = relayed.expires_in.map(|span| clock::now() + span);
    Ok(caller)
}

/// `None` if another node has the session after all.
async fn open(server: &Server, request: Admitted) -> Result<Option<Exchange>, Refusal> {
    let Some(session) = request.resolution().session() else {
        return Ok(None);
    };
    let mut deferred = Deferred::new(server, server.shard_of(session), request);
    Ok(match deferred.serve_here().await? {
        Attempt::Served(exchange) => Some(Exchange::untraced(exchange)),
        Attempt::Elsewhere(_) => None,
    })
}

async fn send(link: &Link, (head, mut body): (ResponseHead, ResponseBody)) {
    let mut head = head.to_relayed();
    loop {
        let next = poll_fn(|cx| match body.poll_chunk(cx) {
            // The head does not wait for the body.
            Poll::Pending if !head.is_empty() => Poll::Ready(None),
            polled => polled,
        });
        let Some(bytes) = unless(link.next(), next).await else {
            return;
        };
        link.respond(Piece {
            head: std::mem::take(&mut head),
            body: bytes.unwrap_or_default(),
            is_last: body.is_finished(),
        });
        if link.next().await != LinkEvent::Writable {
            return;
        }
    }
}
