//! The way of a request whose session is not in memory. It has a task of its own, and its connection
//! polls a deferred exchange like any other.

use std::future::poll_fn;
use std::task::Poll;
use std::time::Duration;

use mcp_session_core::Time;
use mcp_session_core::server::{Admitted, Carrier, ExchangeId, Refusal, RestoreError};

use super::{Place, until};
use crate::clock;
use crate::server::Server;
use crate::store::NodeId;

/// The pause before an owner that did not take a request is looked up again.
const RETRY: Duration = Duration::from_millis(25);

/// A deferred exchange, and its request.
pub(super) struct Detour {
    pub(super) server: Server,
    pub(super) shard: usize,
    pub(super) id: ExchangeId,
    pub(super) request: Admitted,
}

impl Server {
    /// Sees a deferred exchange through, in the background.
    #[cold]
    pub(in crate::server) fn start_detour(&self, shard: usize, id: ExchangeId, request: &Admitted) {
        let mut detour = Detour {
            server: self.clone(),
            shard,
            id,
            request: request.clone(),
        };
        self.executor().spawn(Box::pin(async move {
            if let Err(refusal) = detour.serve_anywhere().await {
                detour.server.note_refusal(&refusal);
                detour.server.with_shard(shard, |shard| {
                    shard.endpoint.refuse(clock::now(), id, &refusal)
                });
            }
        }));
    }
}

impl Detour {
    /// Long enough for a dead owner's lease to lapse, and for this node's own to be restored before that.
    pub(super) fn deadline(&self) -> Time {
        clock::now() + self.server.stored().term() * 5 / 2
    }

    async fn serve_anywhere(&mut self) -> Result<(), Refusal> {
        let deadline = self.deadline();
        while let Some(owner) = self.serve_here(deadline).await? {
            if self.relay_to(owner).await
                || until(self.client_leaves(), self.server.sleep(RETRY))
                    .await
                    .is_none()
            {
                break;
            }
        }
        Ok(())
    }

    /// Serves the request on this node, or gives the node that has its session.
    pub(super) async fn serve_here(&mut self, deadline: Time) -> Result<Option<NodeId>, Refusal> {
        let Self {
            server,
            shard,
            id,
            request,
        } = self;
        let mut is_absent = false;
        loop {
            let now = clock::now();
            let served = server.with_room(*shard, |shard| {
                let can_serve = is_absent || shard.can_serve(now, request);
                can_serve
                    .then(|| shard.endpoint.serve_deferred(now, *id, request))
                    .transpose()
            })?;
            if served.is_some() {
                return Ok(None);
            }
            let found = server.stored().find(request.resolution().session());
            let place = if now < deadline {
                until(server.sleep(deadline - now), found).await
            } else {
                None
            };
            let refusal = match place.unwrap_or(Place::Unreachable) {
                Place::Elsewhere(owner) => return Ok(Some(owner)),
                Place::Here => continue,
                Place::Unreachable => Refusal::store_unavailable(),
                Place::Unreadable(error) if !is_replaceable(error, request) => error.into(),
                Place::Absent | Place::Unreadable(_) => {
                    is_absent = true;
                    continue;
                }
            };
            return Err(refusal.answering_to(request));
        }
    }

    /// Waits until the exchange has sent all that it was given, or with `false`, until it is gone. Says
    /// whether it is still there.
    pub(super) async fn wait_for_client(&self, until_sent: bool) -> bool {
        poll_fn(|cx| {
            self.server.with_shard(self.shard, |shard| {
                match shard.endpoint.relay_backlog(self.id) {
                    None => Poll::Ready(false),
                    Some(0) if until_sent => Poll::Ready(true),
                    Some(_) => {
                        shard.stored.iter_mut().for_each(|stored| {
                            _ = stored.feeders.insert(self.id, cx.waker().clone())
                        });
                        Poll::Pending
                    }
                }
            })
        })
        .await
    }

    pub(super) async fn client_leaves(&self) {
        self.wait_for_client(false).await;
    }
}

impl Drop for Detour {
    fn drop(&mut self) {
        self.server.with_shard(self.shard, |shard| {
            shard
                .stored
                .as_mut()
                .map(|stored| stored.feeders.remove(self.id))
        });
    }
}

/// An HTTP+SSE client whose session is gone gets a new one, not an error.
fn is_replaceable(error: RestoreError, request: &Admitted) -> bool {
    matches!(error, RestoreError::Corrupt | RestoreError::Truncated)
        && request.parts().0.method() == "GET"
        && request.resolution().carrier() != Some(Carrier::SessionHeader)
}
