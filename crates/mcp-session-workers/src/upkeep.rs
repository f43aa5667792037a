//! The work after any change to an endpoint: setting its timer, sending to its WebSockets and writing its
//! journal. It runs as a task of its own, so that the changes of one turn of the event loop share a write.

use std::cell::{Cell, RefCell};
use std::rc::Rc;
use std::time::Duration;

use futures_util::future::{AbortHandle, abortable};
use mcp_session_core::Time;
use worker::wasm_bindgen_futures::spawn_local;
use worker::{Delay, Result};

use crate::host::Host;
use crate::platform::now;

/// A pending timer holds off eviction for 15 minutes at most, so a longer wait is made of several.
const LONGEST_TIMER: Duration = Duration::from_secs(5 * 60);
const TICK: Duration = Duration::from_millis(1);

#[derive(Default)]
pub(crate) struct Upkeep {
    due: Cell<bool>,
    running: Cell<bool>,
    timer: RefCell<Option<(Time, AbortHandle)>>,
}

impl Host {
    pub(crate) fn request_upkeep(self: &Rc<Self>) {
        self.upkeep.due.set(true);
        if self.upkeep.running.replace(true) {
            return;
        }
        let host = self.clone();
        spawn_local(async move {
            while host.upkeep.due.take() {
                if let (Err(error), Some(durable)) = (host.keep_up().await, host.durable()) {
                    return durable.reset(error).await;
                }
            }
            host.upkeep.running.set(false);
        });
    }

    async fn keep_up(self: &Rc<Self>) -> Result<()> {
        let Some(durable) = self.durable() else {
            self.set_timer(0);
            return Ok(());
        };
        let flooding = self.send_to_sockets(durable)?;
        let batch = self.without_upkeep(|endpoint, now| endpoint.poll_journal(now));
        for write in batch.iter().flat_map(|batch| &batch.writes) {
            durable.journal.borrow_mut().write(
                write.session,
                &write.edit,
                now() + write.keep_for,
            )?;
        }
        let heartbeat = self.next_heartbeat(durable);
        durable.journal.borrow_mut().schedule(heartbeat)?;
        self.set_timer(durable.sockets.borrow().len());
        if let Some(batch) = batch {
            // The output gate is documented for responses, not for each chunk of a stream.
            durable.state.storage().sync().await?;
            self.with(|endpoint, _| endpoint.handle_commit(batch.id));
        }
        if flooding {
            // A WebSocket never pushes back, so without this pause a cancellation could not arrive.
            Delay::from(TICK).await;
            self.upkeep.due.set(true);
        }
        Ok(())
    }

    /// A timer keeps an object awake, so there is one only while work in memory would be lost. An idle
    /// endpoint catches up at its next event, and the alarm expires what is stored.
    fn set_timer(self: &Rc<Self>, sockets: usize) {
        let endpoint = self.endpoint.borrow();
        let busy = self.tasks.get() > 0
            || endpoint.stats().exchanges > sockets
            || endpoint.awaits_answers();
        let deadline = if busy { endpoint.deadline() } else { None };
        let mut timer = self.upkeep.timer.borrow_mut();
        if let Some((set_for, handle)) = &*timer {
            if deadline.is_some_and(|deadline| *set_for <= deadline) {
                return;
            }
            handle.abort();
            *timer = None;
        }
        let Some(deadline) = deadline else {
            return;
        };
        let (delay, handle) = abortable(Delay::from((deadline - now()).clamp(TICK, LONGEST_TIMER)));
        *timer = Some((deadline, handle));
        let host = self.clone();
        spawn_local(async move {
            if delay.await.is_ok() {
                host.upkeep.timer.take();
                host.with(|endpoint, now| endpoint.handle_timeout(now));
            }
        });
    }
}
