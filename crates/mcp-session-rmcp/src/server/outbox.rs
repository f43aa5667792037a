//! Sends one call's notifications, and lets a flood of progress share writes.
//!
//! rmcp takes each notification through several tasks, so the connection gets a turn after each and would
//! write them one by one. Those writes would be most of the cost. So progress that closely follows other
//! progress is held for a moment, and is then sent in one run.

use std::io;
use std::sync::Arc;
use std::time::{Duration, Instant};

use mcp_session_driver::{Call, Dialect, SendError};
use rmcp::model::{ProgressNotificationParam, ServerNotification};
use tokio::sync::Mutex;

use crate::wire::Untyped;

const PROGRESS: &str = "notifications/progress";
/// Progress is held only if it comes this soon after the last was sent, and only for this long.
const HOLD_TIME: Duration = Duration::from_millis(1);
const MAX_HELD: usize = 64;
/// A longer message is worth a write of its own.
const MAX_HELD_MESSAGE_BYTES: usize = 1024;

pub(super) struct Outbox {
    call: Call,
    /// It stays locked while anything is being sent, so that nothing overtakes.
    state: Mutex<State>,
}

#[derive(Default)]
struct State {
    held: Vec<ProgressNotificationParam>,
    last_sent: Option<Instant>,
}

impl Outbox {
    pub(super) fn new(call: &Call) -> Arc<Self> {
        Arc::new(Self {
            call: call.clone(),
            state: Mutex::default(),
        })
    }

    pub(super) fn call(&self) -> &Call {
        &self.call
    }

    pub(super) async fn send(self: &Arc<Self>, notification: ServerNotification) -> io::Result<()> {
        let sent = match notification {
            ServerNotification::ProgressNotification(progress)
                if progress.extensions.is_empty() =>
            {
                self.send_progress(progress.params).await
            }
            other => {
                let Untyped { method, params } = Untyped::of(&other)?;
                self.flush().await;
                self.call.notify(&method, params).await
            }
        };
        sent.map_err(io::Error::other)
    }

    /// Sends what is held. That must come before the call's next request, and before its result.
    pub(super) async fn flush(&self) {
        // Whatever is sent next meets the same failure.
        let _ = self.send_held(&mut *self.state.lock().await).await;
    }

    async fn send_progress(
        self: &Arc<Self>,
        progress: ProgressNotificationParam,
    ) -> Result<(), SendError> {
        let mut state = self.state.lock().await;
        let is_in_flood = state.last_sent.is_some_and(|at| at.elapsed() < HOLD_TIME);
        let may_hold = is_in_flood && state.held.len() < MAX_HELD && self.can_wait(&progress);
        state.held.push(progress);
        if !may_hold {
            return self.send_held(&mut state).await;
        }
        if state.held.len() == 1 {
            let outbox = self.clone();
            tokio::spawn(async move {
                outbox.call.server().sleep(HOLD_TIME).await;
                outbox.flush().await;
            });
        }
        Ok(())
    }

    fn can_wait(&self, progress: &ProgressNotificationParam) -> bool {
        // Where one stream carries everything, the session's own messages would overtake it.
        let has_own_stream = !matches!(self.call.dialect(), Dialect::Pipe | Dialect::HttpSse);
        let message_bytes = progress.message.as_ref().map_or(0, String::len);
        has_own_stream && message_bytes <= MAX_HELD_MESSAGE_BYTES && !self.call.is_cancelled()
    }

    async fn send_held(&self, state: &mut State) -> Result<(), SendError> {
        if state.held.is_empty() {
            return Ok(());
        }
        for progress in state.held.drain(..) {
            self.call.notify(PROGRESS, progress).await?;
        }
        state.last_sent = Some(Instant::now());
        Ok(())
    }
}
