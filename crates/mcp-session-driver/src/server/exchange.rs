//! Takes an admitted request to its shard, and holds on to the response.

use std::task::{Context, Poll, Waker};

use mcp_session_core::Time;
use mcp_session_core::server::{Admitted, Endpoint, ExchangeId, Output, Refusal};

use super::stored::{self, DeferredExchange, RelayedResponse};
use super::trace::Trace;
use super::{Server, intake, lifecycle};
use crate::clock;

/// An HTTP response that is being produced. Dropping it before its end counts as a disconnect.
pub(super) struct Exchange {
    source: Source,
    /// `None` once the response has ended.
    trace: Option<Box<Trace>>,
}

/// Where a response comes from.
pub(super) enum Source {
    Local(LocalExchange),
    /// Its request waits for the store, or for another node. It then becomes one of the others.
    Deferred(Box<DeferredExchange>),
    Relayed(Box<RelayedResponse>),
}

/// An exchange in one of this node's shards.
pub(super) struct LocalExchange {
    server: Server,
    shard: usize,
    /// `None` once the response has ended.
    id: Option<ExchangeId>,
}

impl Exchange {
    /// Every admitted HTTP request comes through here. `home` is the shard for one that names no
    /// session. Handlers that need not wait run before this returns. A refusal has been recorded.
    pub(super) fn open(
        server: &Server,
        now: Time,
        request: &mut Admitted,
        home: usize,
    ) -> Result<Self, Refusal> {
        let trace = Trace::of_request(Some(request.head()));
        if let Some(trace) = &trace {
            trace.received_body(request);
        }
        let routed = Source::find(server, now, request, home);
        if let Some(trace) = &trace {
            trace.routed(request, routed.as_ref().err());
        }
        let source = routed.inspect_err(|refusal| {
            intake::record(server, Some(request.head()), refusal);
        })?;
        Ok(Self { source, trace })
    }

    /// For a request that another node has relayed, and so has traced.
    pub(super) fn untraced(local: LocalExchange) -> Self {
        Self {
            source: Source::Local(local),
            trace: None,
        }
    }

    /// Gives `frame` the function that polls the response's output. Both give true once the response
    /// has ended. Until then, `waker` is woken when there is more.
    pub(super) fn pull_response(
        &mut self,
        waker: &Waker,
        now: Time,
        frame: impl FnOnce(&mut dyn FnMut(&mut Vec<u8>) -> Output) -> bool,
    ) -> bool {
        if self.trace.is_some() {
            return self.pull_traced_response(waker, now, frame);
        }
        self.source.pull(waker, now, frame)
    }

    /// The output is copied, so that the log is written only after the lock has been released.
    #[cold]
    fn pull_traced_response(
        &mut self,
        waker: &Waker,
        now: Time,
        frame: impl FnOnce(&mut dyn FnMut(&mut Vec<u8>) -> Output) -> bool,
    ) -> bool {
        let mut polls = Vec::new();
        let has_ended = self.source.pull(waker, now, |poll| {
            frame(&mut |out| {
                let start = out.len();
                let output = poll(out);
                polls.push((output.clone(), out[start..].to_vec()));
                output
            })
        });
        if let Some(trace) = &mut self.trace {
            for (output, bytes) in polls {
                trace.sent(&output, &bytes);
            }
        }
        if has_ended {
            self.trace = None;
        }
        has_ended
    }
}

impl Drop for Exchange {
    fn drop(&mut self) {
        if let Some(trace) = &self.trace {
            trace.disconnected();
        }
    }
}

impl Source {
    #[inline]
    fn find(
        server: &Server,
        now: Time,
        request: &mut Admitted,
        home: usize,
    ) -> Result<Self, Refusal> {
        intake::check(server, request)?;
        lifecycle::free_buffers(server);
        let shard = match request.resolution().session() {
            Some(session) => server.shard_of(session),
            None => home,
        };
        let opened = server.with_room(shard, |shard| {
            if !shard.can_serve(now, request) {
                return Ok(None);
            }
            shard.endpoint.handle_request(now, request).map(Some)
        });
        let resolution = request.resolution();
        if request.lacks_session(&server.0.gate) && opened.is_ok() {
            tracing::warn!(%resolution, "a request named no session, so it is served on its own response");
        } else if !resolution.carriers_tried().is_empty() {
            tracing::debug!(session = ?resolution.session(), %resolution, "resolved a request's session");
        }
        Ok(match opened? {
            Some(id) => Self::Local(LocalExchange::new(server, shard, id)),
            None => Self::Deferred(stored::defer(server, shard, request.clone())),
        })
    }

    #[inline]
    fn pull(
        &mut self,
        waker: &Waker,
        now: Time,
        frame: impl FnOnce(&mut dyn FnMut(&mut Vec<u8>) -> Output) -> bool,
    ) -> bool {
        let cx = &mut Context::from_waker(waker);
        if let Self::Deferred(deferred) = self
            && let Poll::Ready(next) = deferred.poll(cx)
        {
            *self = next;
        }
        match self {
            Self::Local(local) => local.pull(waker, |endpoint, id| {
                frame(&mut |out| endpoint.poll_output(now, id, out))
            }),
            Self::Deferred(_) => false,
            Self::Relayed(relayed) => frame(&mut |out| relayed.poll_output(cx, out)),
        }
    }
}

impl LocalExchange {
    pub(super) fn new(server: &Server, shard: usize, id: ExchangeId) -> Self {
        Self {
            server: server.clone(),
            shard,
            id: Some(id),
        }
    }

    pub(super) fn has_ended(&self) -> bool {
        self.id.is_none()
    }

    /// Lets `pull` take output under the shard's lock. Both give true once the response has ended.
    /// Until then, `waker` is woken when there is more.
    pub(super) fn pull(
        &mut self,
        waker: &Waker,
        pull: impl FnOnce(&mut Endpoint, ExchangeId) -> bool,
    ) -> bool {
        let Some(id) = self.id else {
            return true;
        };
        let has_ended = self.server.with_shard(self.shard, |shard| {
            let has_ended = pull(&mut shard.endpoint, id);
            if has_ended {
                shard.readers.remove(id);
            } else {
                shard.readers.insert(id, waker.clone());
            }
            has_ended
        });
        if has_ended {
            self.id = None;
        }
        has_ended
    }
}

impl Drop for LocalExchange {
    fn drop(&mut self) {
        if let Some(id) = self.id {
            self.server.with_shard(self.shard, |shard| {
                shard.endpoint.handle_disconnect(clock::now(), id);
                shard.readers.remove(id)
            });
        }
    }
}
