//! The application's handle on one call.

use std::future::poll_fn;
use std::task::Poll;

use super::Client;
use super::prelude::{CallId, Error, Progress, Reply};
use super::state::register;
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
        poll_fn(|cx| {
            let mut state = shared.lock();
            let Some(inbox) = state.inboxes.get_mut(&self.id) else {
                return Poll::Ready(None);
            };
            let progress = inbox.pop();
            if progress.is_none() && inbox.outcome.is_none() {
                register(&mut inbox.waker, cx);
                return Poll::Pending;
            }
            let paused = inbox.take_paused_if_caught_up();
            drop(state);
            if !paused.is_empty() {
                shared.with(|state, now| state.unpause(paused, now));
            }
            Poll::Ready(progress)
        })
        .await
    }

    /// Waits for the outcome, and passes over any progress on the way.
    pub async fn finish(mut self) -> Result<Reply, Error> {
        while self.progress().await.is_some() {}
        self.is_finished = true;
        let inbox = self.client.shared().lock().inboxes.remove(&self.id);
        inbox
            .and_then(|inbox| inbox.outcome)
            .unwrap_or(Err(Error::Closed))
    }
}

impl<R: Runtime> Drop for Call<R> {
    fn drop(&mut self) {
        if !self.is_finished {
            let _inbox = self.client.shared().with(|state, now| {
                state.core.cancel(self.id, now);
                let mut inbox = state.inboxes.remove(&self.id)?;
                state.unpause(std::mem::take(&mut inbox.paused), now);
                Some(inbox)
            });
        }
    }
}

impl<R: Runtime> std::fmt::Debug for Call<R> {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_tuple("Call").field(&self.id).finish()
    }
}
