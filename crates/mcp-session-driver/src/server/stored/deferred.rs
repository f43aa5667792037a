//! A request that cannot be served from memory at once. It waits for its session, here or on another node.

use std::future::{pending, poll_fn};
use std::sync::{Mutex, PoisonError};
use std::task::{Context, Poll};
use std::time::Duration;

use mcp_session_core::Time;
use mcp_session_core::cluster::{Failure, NodeId, Place};
use mcp_session_core::server::{Admitted, Carrier, Reason, Refusal, RestoreError, SharedLimit};

use super::relay::{self, RelayedResponse};
use super::{OpenExchange, Stored, can_serve_until};
use crate::clock;
use crate::runtime::BoxFuture;
use crate::server::exchange::{LocalExchange, Source};
use crate::server::lifecycle::Registration;
use crate::server::{Server, intake};
use crate::wait::unless;

/// A body up to this size is not counted against `limits.buffered_bytes` while it waits. A connection has
/// one request at a time, so `limits.connections` bounds those.
const UNCOUNTED_BYTES: usize = 16 * 1024;
/// However short the lease is, a request waits this long for its session, which may be large.
const SHORTEST_WAIT: Duration = Duration::from_secs(10);
/// The pause before a session that is changing hands is looked up again.
const RETRY: Duration = Duration::from_millis(25);
/// At the start of a drain, new calls wait this long for their session to move to another node.
const FIRST_HAND_OVER: Duration = Duration::from_secs(1);
/// They wait again at its end, for this part of `limits.drain_timeout`, so as not to be cut off.
const LAST_HAND_OVER_DIVISOR: u32 = 10;

/// The wait of a deferred request, which its connection polls. The mutex only makes it `Sync`.
pub(in crate::server) struct DeferredExchange(Mutex<BoxFuture<Source>>);

/// A deferred request.
pub(super) struct Deferred {
    server: Server,
    shard: usize,
    request: Admitted,
    /// When it gives up waiting for its session.
    deadline: Time,
    /// Whether another node may be running it.
    is_relayed: bool,
    _open: OpenExchange,
}

/// What became of an attempt to serve a request on this node.
pub(super) enum Attempt {
    Served(LocalExchange),
    /// That node owns the session.
    Elsewhere(NodeId),
}

pub(super) fn defer(server: &Server, shard: usize, request: Admitted) -> Box<DeferredExchange> {
    let deferred = Deferred::new(server, shard, request);
    Box::new(DeferredExchange(Mutex::new(Box::pin(deferred.run()))))
}

impl DeferredExchange {
    pub(in crate::server) fn poll(&mut self, cx: &mut Context<'_>) -> Poll<Source> {
        let wait = self.0.get_mut().unwrap_or_else(PoisonError::into_inner);
        wait.as_mut().poll(cx)
    }
}

impl Deferred {
    pub(super) fn new(server: &Server, shard: usize, request: Admitted) -> Self {
        let stored = Stored::of(server);
        Self {
            server: server.clone(),
            shard,
            request,
            // That is long enough for this node's own lease to be restored, and then a dead owner's to lapse.
            deadline: clock::now() + SHORTEST_WAIT.max(stored.task.term() * 5 / 2),
            is_relayed: false,
            _open: stored.open_exchange.clone(),
        }
    }

    async fn run(mut self) -> Source {
        let refusal = match unless(self.eviction(), self.serve_anywhere()).await {
            Some(Ok(exchange)) => return exchange,
            Some(Err(refusal)) => refusal,
            None if self.is_relayed => Refusal::outcome_unknown(),
            None => Refusal::overloaded(SharedLimit::Buffered.name()),
        };
        let refusal = refusal.answering_to(&self.request);
        let head = self.request.head();
        intake::record(&self.server, Some(head), &refusal);
        let response = self.server.0.gate.refuse(head, &refusal);
        Source::Relayed(Box::new(RelayedResponse::whole(&self.server, response)))
    }

    /// Counts the request's body against the buffer budget, and ends if it must give way.
    fn eviction(&self) -> impl Future<Output = ()> + use<> {
        let (head, body, caller) = self.request.parts();
        let registration = (body.len() > UNCOUNTED_BYTES).then(|| {
            let holder = self.server.0.gate.holder_of(head, caller);
            let mut registration = Box::new(Registration::for_upload(&self.server, holder));
            registration.hold(body.len(), body.len());
            registration
        });
        async move {
            let Some(mut registration) = registration else {
                return pending().await;
            };
            poll_fn(|cx| {
                registration.watch(cx);
                match registration.take_eviction() {
                    Some(_) => Poll::Ready(()),
                    None => Poll::Pending,
                }
            })
            .await;
        }
    }

    async fn serve_anywhere(&mut self) -> Result<Source, Refusal> {
        let network = Stored::of(&self.server).network.clone();
        let (Some(network), Some(session)) = (network, self.request.resolution().session()) else {
            return match self.serve_here().await? {
                Attempt::Served(exchange) => Ok(Source::Local(exchange)),
                Attempt::Elsewhere(_) => Err(Refusal::store_unavailable()),
            };
        };
        if Stored::of(&self.server).task.is_down() {
            return Err(Refusal::store_unavailable());
        }
        let mut hint = network.likely_owner(session);
        loop {
            let owner = match hint.take() {
                Some(owner) => owner,
                None => match self.serve_here().await? {
                    Attempt::Served(exchange) => return Ok(Source::Local(exchange)),
                    Attempt::Elsewhere(owner) => {
                        network.remember_owner(session, owner);
                        owner
                    }
                },
            };
            let sent_at = clock::now();
            self.is_relayed = true;
            match relay::send(&self.server, &network, owner, &self.request).await {
                Ok(response) => return Ok(Source::Relayed(Box::new(response))),
                // A draining owner may have kept it waiting for the hand-over.
                Err(Failure::Declined) => self.deadline = self.deadline + (clock::now() - sent_at),
                Err(Failure::Broken) if self.request.head().method() == "POST" => {
                    tracing::warn!(?session, "lost the node that served a relayed request");
                    return Err(Refusal::outcome_unknown());
                }
                // It has not run, or it is a GET or a DELETE, which runs no handler.
                Err(Failure::NotDelivered | Failure::Broken) => {}
            }
            self.is_relayed = false;
            network.forget_owner(session);
            self.server.sleep(RETRY).await;
        }
    }

    /// Serves the request on this node, which claims its session if that is free.
    pub(super) async fn serve_here(&mut self) -> Result<Attempt, Refusal> {
        let mut owned_until = None;
        loop {
            match self.serve_if_owned(owned_until) {
                Ok(Some(exchange)) => return Ok(Attempt::Served(exchange)),
                Ok(None) => {}
                Err(refusal) if self.must_await_hand_over(&refusal) => {
                    self.server.sleep(RETRY).await;
                    self.deadline = self.deadline + RETRY;
                }
                Err(refusal) => return Err(refusal),
            }
            let refusal = match self.locate().await {
                Place::Here { until } => {
                    owned_until = Some(until);
                    continue;
                }
                Place::Elsewhere(owner) => return Ok(Attempt::Elsewhere(owner)),
                Place::AbsentForNow => {
                    self.server.sleep(RETRY).await;
                    continue;
                }
                Place::Unreadable(error) if !is_replaceable(error, &self.request) => error.into(),
                Place::Absent | Place::Unreadable(_) => return self.serve_without_session(),
                Place::Unreachable => Refusal::store_unavailable(),
                Place::NotClaimed => {
                    Reason::ShuttingDown.because("the server is shutting down: try again shortly")
                }
            };
            return Err(refusal.answering_to(&self.request));
        }
    }

    async fn locate(&self) -> Place {
        let time_left = self.deadline - clock::now();
        if time_left.is_zero() {
            return Place::Unreachable;
        }
        let task = &Stored::of(&self.server).task;
        let located = task.locate(self.request.resolution().session());
        let place = unless(self.server.sleep(time_left), located).await;
        place.unwrap_or(Place::Unreachable)
    }

    /// `None` if the session has to be located first. `owned_until` is what that last gave.
    fn serve_if_owned(
        &mut self,
        owned_until: Option<Time>,
    ) -> Result<Option<LocalExchange>, Refusal> {
        let now = clock::now();
        let ignores_drain = owned_until.is_some() && self.is_between_hand_overs(now);
        let request = &mut self.request;
        let opened = self.server.with_room(self.shard, |shard| {
            let is_owned = match owned_until {
                Some(until) => can_serve_until(until, now, &shard.endpoint, request),
                None => shard.can_serve(now, request),
            };
            let endpoint = &mut shard.endpoint;
            if !is_owned {
                Ok(None)
            } else if ignores_drain {
                endpoint
                    .handle_request_despite_drain(now, request)
                    .map(Some)
            } else {
                endpoint.handle_request(now, request).map(Some)
            }
        })?;
        Ok(opened.map(|id| LocalExchange::new(&self.server, self.shard, id)))
    }

    /// Leaves it to the endpoint to refuse the request, or to open a session for it.
    fn serve_without_session(&mut self) -> Result<Attempt, Refusal> {
        let id = self.server.with_room(self.shard, |shard| {
            shard
                .endpoint
                .handle_request(clock::now(), &mut self.request)
        })?;
        let exchange = LocalExchange::new(&self.server, self.shard, id);
        Ok(Attempt::Served(exchange))
    }

    /// Whether the request's session is one that another node can carry on after a drain.
    fn can_move(&self) -> bool {
        Stored::of(&self.server).network.is_some() && self.request.resolution().session().is_some()
    }

    fn must_await_hand_over(&self, refusal: &Refusal) -> bool {
        refusal.reason() == Reason::ShuttingDown && self.can_move()
    }

    /// A session moves as soon as it has no call. If a long call keeps it on a draining node, that node
    /// has to serve the rest of it too.
    fn is_between_hand_overs(&self, now: Time) -> bool {
        let Some(since) = Stored::of(&self.server).task.draining_since() else {
            return false;
        };
        let timeout = self.server.config().limits.drain_timeout;
        let between = FIRST_HAND_OVER..timeout - timeout / LAST_HAND_OVER_DIVISOR;
        self.can_move() && between.contains(&(now - since))
    }
}

/// An HTTP+SSE client whose session is gone gets a new one, not an error.
fn is_replaceable(error: RestoreError, request: &Admitted) -> bool {
    matches!(error, RestoreError::Corrupt | RestoreError::Truncated)
        && request.head().method() == "GET"
        && request.resolution().carrier() != Some(Carrier::SessionHeader)
}
