//! What a client's handles and tasks share: its settings, and its state behind a lock.

use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use mcp_session_core::Time;

use super::prelude::{CallId, Options};
use super::state::{Effect, State};
use super::transport::Core;
use super::{connection, tasks, trace};
use crate::clock;
use crate::runtime::Runtime;

pub(super) struct Shared<R> {
    runtime: R,
    options: Options,
    state: Mutex<State>,
}

impl<R: Runtime> Shared<R> {
    /// `calls` are those that a restored `core` will finish.
    pub(super) fn start(runtime: R, core: Core, options: Options, calls: &[CallId]) -> Arc<Self> {
        let state = Mutex::new(State::new(core, &options, calls));
        let shared = Arc::new(Self {
            runtime,
            options,
            state,
        });
        // The core has its first things to do already.
        shared.with(|_, _| ());
        shared.runtime.spawn(tasks::keep_time(shared.clone()));
        shared
    }

    pub(super) fn runtime(&self) -> &R {
        &self.runtime
    }

    pub(super) fn options(&self) -> &Options {
        &self.options
    }

    /// For work that leaves the core as it is.
    pub(super) fn lock(&self) -> MutexGuard<'_, State> {
        self.state.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// Runs `work` under the lock, and then carries out what the core wants done.
    pub(super) fn with<T>(self: &Arc<Self>, work: impl FnOnce(&mut State, Time) -> T) -> T {
        let mut state = self.lock();
        let now = clock::now();
        let outcome = work(&mut state, now);
        state.drain(None, now);
        let effects = state.take_effects();
        drop(state);
        for effect in effects {
            match effect {
                Effect::Wake(waker) => waker.wake(),
                Effect::Trace(tracer, what) => trace::write(tracer, &what),
                Effect::EndSpan(span) => drop(span),
                Effect::Connect(id) => self.runtime.spawn(connection::run(self.clone(), id)),
                Effect::Answer(id, request) => {
                    self.runtime.spawn(tasks::answer(self.clone(), id, request))
                }
                Effect::FetchToken(request) => self
                    .runtime
                    .spawn(tasks::fetch_token(self.clone(), request)),
            }
        }
        outcome
    }
}
