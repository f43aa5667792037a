//! The application's handle on one call.

use std::future::poll_fn;

use mcp_session_core::client::Output;

use super::Client;
use super::prelude::{CallId, Error, Progress, Reply};
use crate::runtime::Runtime;

/// A call in flight. Dropping it cancels the call.
#[must_use = "dropping a call cancels it"]
pub struct Call<R: Runtime> {
    client: Client<R>,
    id: CallId,
    is_finished: bool,
}

impl<R: Runtime> Call<R> {
    pub(super) fn new(client: Client<R>, id: CallId) -> Self {
        Self {
            client,
            id,
            is_finished: false,
        }
    }

    /// The name by which events and server requests refer to it.
    pub fn id(&self) -> CallId {
        self.id
    }

    /// The next step of its progress, or `None` once the outcome is there.
    ///
    /// None is ever dropped. While too many wait here, the client stops reading the connection that
    /// brings them, which on HTTP+SSE and on a pipe is every call's.
    pub async fn progress(&mut self) -> Option<Progress> {
        let shared = self.client.shared();
        let (progress, paused) = poll_fn(|cx| shared.lock().poll_progress(self.id, cx)).await;
        if !paused.is_empty() {
            shared.with(|state, now| state.resume(paused, now));
        }
        progress
    }

    /// Waits for the outcome, and passes over any progress on the way.
    pub async fn finish(mut self) -> Result<Reply, Error> {
        while self.progress().await.is_some() {}
        self.is_finished = true;
        let inbox = self.client.shared().lock().close_inbox(self.id);
        match inbox.and_then(|mut inbox| inbox.pop()) {
            Some(Output::Finished(_, outcome)) => outcome,
            _ => Err(Error::Closed),
        }
    }
}

impl<R: Runtime> Drop for Call<R> {
    fn drop(&mut self) {
        if !self.is_finished {
            self.client
                .shared()
                .with(|state, now| state.abandon(self.id, now));
        }
    }
}

impl<R: Runtime> std::fmt::Debug for Call<R> {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_tuple("Call").field(&self.id).finish()
    }
}
