//! Takes an admitted request to its shard, and holds on to the response.

use std::task::Waker;

use mcp_session_core::Time;
use mcp_session_core::server::{Admitted, Endpoint, ExchangeId, Refusal};

use super::Server;
use crate::clock;

/// A response that is being produced. Dropping it before its end counts as a disconnect.
pub(super) struct Exchange {
    server: Server,
    shard: usize,
    id: Option<ExchangeId>,
}

impl Server {
    /// `home` is the shard for a request that names no session.
    pub(super) fn open_exchange(
        &self,
        now: Time,
        request: &mut Admitted,
        home: usize,
    ) -> Result<Exchange, Refusal> {
        let shard = request
            .resolution()
            .session()
            .map_or(home, |session| self.shard_of(session));
        let mut is_deferred = false;
        let opened = self.with_room(shard, |shard| {
            is_deferred = !shard.can_serve(now, request);
            if is_deferred {
                Ok(shard.endpoint.defer(now, request))
            } else {
                shard.endpoint.handle_request(now, request)
            }
        });
        if let (true, Ok(id)) = (is_deferred, &opened) {
            self.start_detour(shard, *id, request);
        }
        let resolution = request.resolution();
        if request.lacks_session(&self.0.gate) && opened.is_ok() {
            tracing::warn!(%resolution, "a request named no session, so it is served on its own response");
        } else if !resolution.carriers_tried().is_empty() {
            tracing::debug!(session = ?resolution.session(), %resolution, "resolved a request's session");
        }
        opened.map(|id| Exchange::new(self, shard, id))
    }
}

impl Exchange {
    pub(super) fn new(server: &Server, shard: usize, id: ExchangeId) -> Self {
        Self {
            server: server.clone(),
            shard,
            id: Some(id),
        }
    }

    /// Lets `pull` take output. It says whether the response has ended; if not, `waker` is woken when
    /// there is more.
    pub(super) fn pull(
        &mut self,
        waker: &Waker,
        pull: impl FnOnce(&mut Endpoint, ExchangeId) -> bool,
    ) -> bool {
        self.id = self.id.filter(|&id| {
            self.server.with_shard(self.shard, |shard| {
                let ended = pull(&mut shard.endpoint, id);
                if ended {
                    shard.readers.remove(id);
                } else {
                    shard.readers.insert(id, waker.clone());
                }
                !ended
            })
        });
        self.id.is_none()
    }
}

impl Drop for Exchange {
    fn drop(&mut self) {
        if let Some(id) = self.id {
            self.server.with_shard(self.shard, |shard| {
                shard.endpoint.handle_disconnect(clock::now(), id);
                shard.readers.remove(id)
            });
        }
    }
}
