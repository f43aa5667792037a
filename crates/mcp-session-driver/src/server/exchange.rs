//! Takes an admitted request to its shard, and holds on to the response.

use std::task::Waker;

use mcp_session_core::Time;
use mcp_session_core::server::{Admitted, Endpoint, ExchangeId, Output, Refusal};

use super::trace::Trace;
use super::{Server, intake, lifecycle};
use crate::clock;

/// A response that is being produced. Dropping it before its end counts as a disconnect.
pub(super) struct Exchange {
    server: Server,
    shard: usize,
    /// `None` once the response has ended.
    id: Option<ExchangeId>,
    trace: Option<Box<Trace>>,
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
        let routed = Self::route(server, now, request, home);
        if let Some(trace) = &trace {
            trace.routed(request, routed.as_ref().err());
        }
        let exchange = routed.inspect_err(|refusal| {
            intake::record(server, Some(request.head()), refusal);
        })?;
        Ok(exchange.with_trace(trace))
    }

    #[inline]
    fn route(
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
        let mut is_deferred = false;
        let opened = server.with_room(shard, |shard| {
            is_deferred = !shard.can_serve(now, request);
            if is_deferred {
                Ok(shard.endpoint.defer(now, request))
            } else {
                shard.endpoint.handle_request(now, request)
            }
        });
        if is_deferred && let Ok(id) = opened {
            server.start_detour(shard, id, request);
        }
        let resolution = request.resolution();
        if request.lacks_session(&server.0.gate) && opened.is_ok() {
            tracing::warn!(%resolution, "a request named no session, so it is served on its own response");
        } else if !resolution.carriers_tried().is_empty() {
            tracing::debug!(session = ?resolution.session(), %resolution, "resolved a request's session");
        }
        Ok(Self::new(server, shard, opened?))
    }

    pub(super) fn new(server: &Server, shard: usize, id: ExchangeId) -> Self {
        Self {
            server: server.clone(),
            shard,
            id: Some(id),
            trace: None,
        }
    }

    pub(super) fn with_trace(mut self, trace: Option<Box<Trace>>) -> Self {
        self.trace = trace;
        self
    }

    pub(super) fn trace(&mut self) -> Option<&mut Trace> {
        self.trace.as_deref_mut()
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

    /// [`Self::pull`], for an HTTP response. `frame` is given the function that polls its output.
    pub(super) fn pull_response(
        &mut self,
        waker: &Waker,
        now: Time,
        frame: impl FnOnce(&mut dyn FnMut(&mut Vec<u8>) -> Output) -> bool,
    ) -> bool {
        if self.trace.is_some() {
            return self.pull_traced_response(waker, now, frame);
        }
        self.pull(waker, |endpoint, id| {
            frame(&mut |out| endpoint.poll_output(now, id, out))
        })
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
        let has_ended = self.pull(waker, |endpoint, id| {
            frame(&mut |out| {
                let start = out.len();
                let output = endpoint.poll_output(now, id, out);
                polls.push((output.clone(), out[start..].to_vec()));
                output
            })
        });
        if let Some(trace) = self.trace() {
            for (output, bytes) in polls {
                trace.sent(&output, &bytes);
            }
        }
        has_ended
    }
}

impl Drop for Exchange {
    fn drop(&mut self) {
        if let Some(id) = self.id {
            if let Some(trace) = &self.trace {
                trace.disconnected();
            }
            self.server.with_shard(self.shard, |shard| {
                shard.endpoint.handle_disconnect(clock::now(), id);
                shard.readers.remove(id)
            });
        }
    }
}
