//! The core behind its lock, and the queues and wakers between it and the tasks.

use std::collections::{BTreeMap, VecDeque};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::task::{Context, Poll, Waker};

use mcp_session_core::Time;
use mcp_session_core::client::{ConnectionId, Io, Origin, Output, RequestId, Unread};
use slotmap::SecondaryMap;
use smallvec::SmallVec;

use super::prelude::{CallId, Error, Event, Options, Progress, Reply, ServerRequest, TokenRequest};
use super::transport::{Transport, pipe_id};
use super::{connection, tasks};
use crate::clock;
use crate::runtime::Runtime;

/// Past this much unread progress for one call, its connection is no longer read.
const PROGRESS_BACKLOG: usize = 1 << 20;
/// What a queued message costs besides its parameters, at most.
const OVERHEAD: usize = 320;

pub(super) struct Shared<R> {
    pub(super) runtime: R,
    pub(super) options: Options,
    /// A pipe has none.
    pub(super) origin: Option<Origin>,
    state: Mutex<State>,
}

pub(super) struct State {
    pub(super) core: Transport,
    pub(super) links: SecondaryMap<ConnectionId, Link>,
    pub(super) inboxes: BTreeMap<CallId, Inbox>,
    pub(super) events: Events,
    /// The tasks that work on answers to the server.
    pub(super) answering: BTreeMap<RequestId, Option<Waker>>,
    /// When the timer task will next look, and how to make it look sooner.
    pub(super) timer: (Time, Option<Waker>),
    /// Why the client has stopped.
    pub(super) ending: Option<Error>,
    /// Tasks that wait for the handshake, an event or the end.
    watchers: Vec<Waker>,
    due: SmallVec<[Effect; 2]>,
}

/// The core's side of a connection's task.
#[derive(Default)]
pub(super) struct Link {
    pub(super) outgoing: Vec<u8>,
    pub(super) is_paused: bool,
    /// A pipe takes no more until its socket does.
    pub(super) is_full: bool,
    pub(super) waker: Option<Waker>,
}

#[derive(Default)]
pub(super) struct Inbox {
    progress: VecDeque<Progress>,
    bytes: usize,
    pub(super) outcome: Option<Result<Reply, Error>>,
    pub(super) waker: Option<Waker>,
    /// Connections that wait for this to be read.
    pub(super) paused: Vec<ConnectionId>,
}

#[derive(Default)]
pub(super) struct Events {
    queue: VecDeque<Event>,
    bytes: usize,
    limit: usize,
    dropped: u64,
}

/// What must wait until the lock is released.
enum Effect {
    Wake(Waker),
    Connect(ConnectionId),
    Answer(RequestId, ServerRequest),
    FetchToken(TokenRequest),
}

pub(super) fn register(slot: &mut Option<Waker>, cx: &Context<'_>) {
    if !slot
        .as_ref()
        .is_some_and(|waker| waker.will_wake(cx.waker()))
    {
        *slot = Some(cx.waker().clone());
    }
}

impl<R: Runtime> Shared<R> {
    pub(super) fn start(
        runtime: R,
        mut core: Transport,
        options: Options,
        calls: &[CallId],
    ) -> Result<Arc<Self>, Error> {
        let origin = core.http().map(|core| core.origin().clone());
        if let Some(origin) = &origin {
            super::check_tls(origin)?;
        }
        let state = Mutex::new(State {
            core,
            links: SecondaryMap::new(),
            inboxes: calls.iter().map(|id| (*id, Inbox::default())).collect(),
            events: Events {
                limit: options.event_backlog,
                ..Events::default()
            },
            answering: BTreeMap::new(),
            timer: (Time::NEVER, None),
            ending: None,
            watchers: Vec::new(),
            due: SmallVec::new(),
        });
        let shared = Arc::new(Self {
            runtime,
            options,
            origin,
            state,
        });
        shared.with(|_, _| ());
        shared.runtime.spawn(tasks::keep_time(shared.clone()));
        Ok(shared)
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
        let due = std::mem::take(&mut state.due);
        drop(state);
        for effect in due {
            match effect {
                Effect::Wake(waker) => waker.wake(),
                Effect::Connect(id) => self.runtime.spawn(connection::run(self.clone(), id)),
                Effect::Answer(id, request) => {
                    self.runtime.spawn(tasks::answer(self.clone(), id, request))
                }
                Effect::FetchToken(challenge) => self
                    .runtime
                    .spawn(tasks::fetch_token(self.clone(), challenge)),
            }
        }
        outcome
    }
}

impl State {
    /// Moves the core's output to where tasks will find it. `source` is the connection just read.
    pub(super) fn drain(&mut self, source: Option<ConnectionId>, now: Time) {
        if let Some((core, link)) = self.core.pipe().zip(self.links.get_mut(pipe_id()))
            && (core.wants_to_send() && !link.is_full || core.is_closing())
        {
            self.due.extend(link.waker.take().map(Effect::Wake));
        }
        while let Some(io) = self.core.http().and_then(|core| core.poll_io()) {
            let waker = match io {
                Io::Connect(_) if self.ending.is_some() => None,
                Io::Connect(id) => {
                    self.links.insert(id, Link::default());
                    self.due.push(Effect::Connect(id));
                    None
                }
                Io::Send(id, bytes) => self.links.get_mut(id).and_then(|link| {
                    if link.outgoing.is_empty() {
                        link.outgoing = bytes
                    } else {
                        link.outgoing.extend(bytes)
                    }
                    link.waker.take()
                }),
                Io::Close(id) => self.links.remove(id).and_then(|link| link.waker),
            };
            self.due.extend(waker.map(Effect::Wake));
        }
        while let Some(output) = self.core.poll_output() {
            self.route(output, source, now);
        }
        if self
            .core
            .deadline()
            .is_some_and(|deadline| deadline < self.timer.0)
        {
            self.due.extend(self.timer.1.take().map(Effect::Wake));
        }
    }

    fn route(&mut self, output: Output, source: Option<ConnectionId>, now: Time) {
        match output {
            Output::Progress(id, progress) => {
                let Some(inbox) = self.inboxes.get_mut(&id) else {
                    return;
                };
                inbox.bytes += progress.params().text().len() + OVERHEAD;
                inbox.progress.push_back(progress);
                self.due.extend(inbox.waker.take().map(Effect::Wake));
                if let Some(source) = source
                    .filter(|it| inbox.bytes > PROGRESS_BACKLOG && self.core.expects_data(*it))
                    && let Some(link) = self.links.get_mut(source).filter(|link| !link.is_paused)
                {
                    link.is_paused = true;
                    inbox.paused.push(source);
                    self.core.set_paused(source, true, now);
                }
            }
            Output::Finished(id, outcome) => {
                let Some(inbox) = self.inboxes.get_mut(&id) else {
                    return;
                };
                inbox.outcome = Some(outcome);
                self.due.extend(inbox.waker.take().map(Effect::Wake));
                let paused = std::mem::take(&mut inbox.paused);
                self.unpause(paused, now);
            }
            Output::Request(id, request) => {
                self.answering.insert(id, None);
                self.due.push(Effect::Answer(id, request));
            }
            Output::RequestWithdrawn(id) => self
                .due
                .extend(self.answering.remove(&id).flatten().map(Effect::Wake)),
            Output::TokenNeeded(request) => self.due.push(Effect::FetchToken(request)),
            Output::Event(event) => {
                match &event {
                    Event::Notification(_) => {}
                    notice => tracing::warn!(?notice, "MCP client"),
                }
                self.events.push(event);
                self.wake_watchers();
            }
            Output::Connected => {
                let found = self
                    .core
                    .server()
                    .map(|server| (server.dialect(), server.version()));
                tracing::debug!(?found, "connected to an MCP server");
                self.wake_watchers();
            }
            Output::Closed(error) => self.end(error.unwrap_or(Error::Closed)),
        }
    }

    pub(super) fn unpause(&mut self, connections: Vec<ConnectionId>, now: Time) {
        for id in connections {
            let Some(link) = self.links.get_mut(id) else {
                continue;
            };
            link.is_paused = false;
            self.due.extend(link.waker.take().map(Effect::Wake));
            self.core.set_paused(id, false, now);
        }
    }

    fn wake_watchers(&mut self) {
        self.due.extend(self.watchers.drain(..).map(Effect::Wake));
    }

    pub(super) fn watch<T>(&mut self, cx: &Context<'_>) -> Poll<T> {
        if !self
            .watchers
            .iter()
            .any(|waker| waker.will_wake(cx.waker()))
        {
            self.watchers.push(cx.waker().clone());
        }
        Poll::Pending
    }

    fn end(&mut self, reason: Error) {
        self.ending.get_or_insert(reason);
        let links = self.links.drain().filter_map(|(_, link)| link.waker);
        self.due
            .extend(links.chain(self.timer.1.take()).map(Effect::Wake));
        self.wake_watchers();
    }

    pub(super) fn save(&self) -> Result<Vec<u8>, Error> {
        let Transport::Http(core) = &self.core else {
            return Err(Error::Invalid("a client on a pipe cannot be saved".into()));
        };
        let calls = self.inboxes.iter().flat_map(|(&id, inbox)| {
            let progress = inbox
                .progress
                .iter()
                .map(move |progress| Output::Progress(id, progress.clone()));
            progress.chain(
                inbox
                    .outcome
                    .clone()
                    .map(|outcome| Output::Finished(id, outcome)),
            )
        });
        let events = self
            .events
            .gap()
            .into_iter()
            .chain(self.events.queue.iter().cloned())
            .map(Output::Event);
        core.save(
            calls
                .chain(events)
                .filter_map(|output| Unread::new(&output))
                .collect(),
        )
        .ok_or(Error::Closed)
    }

    pub(super) fn suspend(&mut self, now: Time) -> Result<Vec<u8>, Error> {
        let saved = self.save()?;
        // With the links gone, the cancellations and the DELETE of closing reach nobody.
        self.end(Error::Closed);
        self.core.close(now);
        self.events = Events::default();
        for inbox in self.inboxes.values_mut() {
            self.due.extend(inbox.waker.take().map(Effect::Wake));
            *inbox = Inbox {
                outcome: Some(Err(Error::Closed)),
                ..Inbox::default()
            };
        }
        Ok(saved)
    }
}

impl Inbox {
    pub(super) fn pop(&mut self) -> Option<Progress> {
        self.progress
            .pop_front()
            .inspect(|progress| self.bytes -= progress.params().text().len() + OVERHEAD)
    }

    pub(super) fn take_paused_if_caught_up(&mut self) -> Vec<ConnectionId> {
        if self.bytes <= PROGRESS_BACKLOG * 3 / 4 {
            std::mem::take(&mut self.paused)
        } else {
            Vec::new()
        }
    }
}

impl Events {
    fn weight(event: &Event) -> usize {
        OVERHEAD
            + match event {
                Event::Notification(it) => it.method().len() + it.params().text().len(),
                Event::ToolRejected { name, reason } => name.len() + format!("{reason:?}").len(),
                _ => 0,
            }
    }

    fn push(&mut self, event: Event) {
        self.bytes += Self::weight(&event);
        while self.bytes > self.limit && self.take_oldest().is_some() {
            self.dropped += 1;
        }
        self.queue.push_back(event);
    }

    fn take_oldest(&mut self) -> Option<Event> {
        self.queue
            .pop_front()
            .inspect(|event| self.bytes -= Self::weight(event))
    }

    fn gap(&self) -> Option<Event> {
        (self.dropped > 0).then_some(Event::Missed {
            call: None,
            count: Some(self.dropped),
        })
    }

    pub(super) fn pop(&mut self) -> Option<Event> {
        self.gap()
            .inspect(|_| self.dropped = 0)
            .or_else(|| self.take_oldest())
    }
}
