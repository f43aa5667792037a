//! What the Tasks extension needs of a store: turns at its operations, and a way to the node that has a task.

use std::time::Duration;

use mcp_session_core::Time;
use mcp_session_core::cluster::{Answer, LinkEvent, NodeId, Piece};

use super::Stored;
use super::network::Link;
use super::relay::Subject;
use super::store_task::ask_store;
use crate::clock;
use crate::server::Server;
use crate::server::tasks::{answer_other_node, with_table};
use crate::wait::unless;

/// The pause before an operation that has failed is tried again.
const RETRY: Duration = Duration::from_millis(100);

/// How long a request waits for the store or for another node.
pub(in crate::server) fn patience(server: &Server) -> Duration {
    match &server.0.stored {
        // That is long enough for this node's own lease to be restored, and then a dead owner's to lapse.
        Some(stored) => stored.task.term() * 5 / 2,
        None => Duration::ZERO,
    }
}

pub(in crate::server) fn wake_store_task(server: &Server) {
    Stored::of(server).task.wake();
}

pub(super) fn has_operation(server: &Server) -> bool {
    with_table(server, |table, _| table.has_operation()) == Some(true)
}

pub(super) fn handle_lease_interrupted(server: &Server) {
    with_table(server, |table, now| table.handle_lease_interrupted(now));
}

/// Runs the tasks' next operation, if they have one and this node's lease lasts until `owned_until`.
pub(super) async fn take_turn(server: &Server, owned_until: Time) {
    if clock::now() >= owned_until {
        return;
    }
    let Some(operation) = with_table(server, |table, _| table.poll_operation()).flatten() else {
        return;
    };
    let answer = match ask_store(&*Stored::of(server).store, operation).await {
        Ok(answer) => answer,
        Err(error) => {
            tracing::warn!(%error, "the store did not answer about tasks");
            server.sleep(RETRY).await;
            Answer::Failed
        }
    };
    with_table(server, |table, now| table.handle_answer(now, answer));
}

/// Passes a request to the node that has its task. `None` if that does not answer, or has the task no more.
pub(in crate::server) async fn ask_other_node(
    server: &Server,
    owner: NodeId,
    request: &[u8],
) -> Option<Vec<u8>> {
    let network = Stored::of(server).network.as_ref()?;
    let mut bytes = postcard::to_allocvec(&Subject::Task).ok()?;
    bytes.extend_from_slice(request);
    let link = network.open(owner, bytes);
    let mut answer = Vec::new();
    while let LinkEvent::Response(piece) = link.next().await {
        answer.extend(piece.body);
        if piece.is_last {
            return Some(answer);
        }
        link.ask_for_more();
    }
    None
}

/// The other end of [`ask_other_node`].
pub(super) async fn serve(server: &Server, link: Link, request: &[u8]) {
    let answer = unless(link.next(), answer_other_node(server, request)).await;
    let Some(body) = answer.flatten() else {
        return link.decline();
    };
    link.respond(Piece {
        head: Vec::new(),
        body,
        is_last: true,
    });
    // The link has to stay open until the last piece has gone.
    link.next().await;
}
