//! The core, and the queues and wakers between it and the tasks.

use std::collections::BTreeMap;
use std::task::{Context, Poll, Waker};

use mcp_session_core::client::{
    AnyClient, Client, ConnectionId, Io, Output, PipeClient, RequestId, Trace, Unread,
};
use mcp_session_core::{Grace, Time};
use smallvec::SmallVec;
use tracing::Span;

use super::channels::{Channel, Channels};
use super::prelude::{
    CallId, Error, Event, Options, Progress, Request, ServerRequest, TokenRequest,
};
use super::queues::{Backlog, Events, WakerSlot};
use super::transport::{ChannelId, Core};
use crate::spans;
use crate::wire::Tracer;

pub(super) struct State {
    core: Core,
    channels: Channels,
    /// The progress and the outcome of each call that has a handle.
    inboxes: BTreeMap<CallId, Backlog>,
    events: Events,
    /// With [`Options::unrouted`], whatever has no inbox goes here.
    unrouted: Option<Backlog>,
    /// The tasks that work on answers to the server.
    answering: BTreeMap<RequestId, WakerSlot>,
    timer_task: WakerSlot,
    /// The deadline that the timer task waits for, or for the end of whose grace.
    timer_deadline: Option<Time>,
    grace: Grace,
    /// Why the client has stopped.
    ending: Option<Error>,
    /// Tasks that wait for the handshake, an event or the end.
    watchers: Vec<Waker>,
    /// The span of each call in flight, where anybody wants them.
    spans: BTreeMap<CallId, Span>,
    tracer: Option<Tracer>,
    effects: SmallVec<[Effect; 2]>,
}

/// What must wait until the lock is released.
pub(super) enum Effect {
    Wake(Waker),
    Connect(ConnectionId),
    Answer(RequestId, ServerRequest),
    FetchToken(TokenRequest),
    Trace(Tracer, Trace),
    /// A span may be exported as it ends.
    EndSpan(Span),
}

impl State {
    pub(super) fn new(core: Core, options: &Options, calls: &[CallId]) -> Self {
        let mut channels = Channels::default();
        if matches!(core, Core::Pipe(_)) {
            channels.open(ChannelId::Pipe);
        }
        Self {
            core,
            channels,
            inboxes: calls.iter().map(|id| (*id, Backlog::default())).collect(),
            events: Events::new(options.event_backlog),
            unrouted: options.is_unrouted.then(Backlog::default),
            answering: BTreeMap::new(),
            timer_task: WakerSlot::default(),
            timer_deadline: None,
            grace: Grace::default(),
            ending: None,
            watchers: Vec::new(),
            spans: BTreeMap::new(),
            tracer: Tracer::start("client"),
            effects: SmallVec::new(),
        }
    }

    pub(super) fn core(&mut self) -> &mut AnyClient {
        &mut *self.core
    }

    pub(super) fn http(&mut self) -> Option<&mut Client> {
        match &mut self.core {
            Core::Http(client) => Some(client),
            Core::Pipe(_) => None,
        }
    }

    pub(super) fn pipe(&mut self) -> Option<&mut PipeClient> {
        match &mut self.core {
            Core::Pipe(client) => Some(client),
            Core::Http(_) => None,
        }
    }

    pub(super) fn ending(&self) -> Option<&Error> {
        self.ending.as_ref()
    }

    /// Starts a call, whose `span` lasts until its outcome.
    pub(super) fn call(&mut self, request: Request, span: Option<Span>, now: Time) -> CallId {
        let id = self.core.call(request, now);
        if let Some(span) = span {
            self.spans.insert(id, span);
        }
        id
    }

    pub(super) fn take_effects(&mut self) -> SmallVec<[Effect; 2]> {
        std::mem::take(&mut self.effects)
    }

    /// The channel, if it is still wanted. The task is woken at the next change to it.
    pub(super) fn watch_channel(
        &mut self,
        id: ChannelId,
        cx: &Context<'_>,
    ) -> Option<&mut Channel> {
        self.channels.watch(id, cx)
    }

    /// Has the task woken at the handshake, an event or the end.
    pub(super) fn watch(&mut self, cx: &Context<'_>) {
        if !self
            .watchers
            .iter()
            .any(|waker| waker.will_wake(cx.waker()))
        {
            self.watchers.push(cx.waker().clone());
        }
    }

    /// Whether the answer is still wanted. The task is woken when that changes.
    pub(super) fn watch_answer(&mut self, id: RequestId, cx: &Context<'_>) -> bool {
        self.answering
            .get_mut(&id)
            .map(|task| task.register(cx))
            .is_some()
    }

    pub(super) fn forget_answer(&mut self, id: RequestId) {
        self.answering.remove(&id);
    }

    /// Acts on what is due, and returns the next deadline. The task is woken if an earlier one comes up.
    pub(super) fn keep_time(&mut self, cx: &Context<'_>, now: Time) -> Option<Time> {
        if let Some(deadline) = self.core.deadline()
            && self.grace.has_passed(now, deadline)
        {
            self.core.handle_timeout(now);
        }
        self.timer_deadline = self.core.deadline();
        self.timer_task.register(cx);
        self.timer_deadline.map(|due| self.grace.extend(due))
    }

    pub(super) fn open_inbox(&mut self, id: CallId) {
        self.inboxes.insert(id, Backlog::default());
    }

    /// The call's next progress, or `None` if its outcome is next. With it come the channels to
    /// [`Self::resume`], now that there is room.
    pub(super) fn poll_progress(
        &mut self,
        id: CallId,
        cx: &Context<'_>,
    ) -> Poll<(Option<Progress>, Vec<ChannelId>)> {
        let Some(inbox) = self.inboxes.get_mut(&id) else {
            return Poll::Ready((None, Vec::new()));
        };
        let progress = match inbox.peek(cx) {
            None => return Poll::Pending,
            Some(Output::Progress(_, progress)) => Some(progress.clone()),
            Some(_) => None,
        };
        if progress.is_some() {
            inbox.pop();
        }
        Poll::Ready((progress, inbox.take_paused_if_caught_up()))
    }

    pub(super) fn close_inbox(&mut self, id: CallId) -> Option<Backlog> {
        self.inboxes.remove(&id)
    }

    /// Cancels a call whose handle is gone. Its inbox is returned, to be dropped outside the lock.
    pub(super) fn abandon(&mut self, id: CallId, now: Time) -> Option<Backlog> {
        self.core.cancel(id, now);
        self.drain(None, now);
        let mut inbox = self.close_inbox(id)?;
        self.resume(inbox.take_paused(), now);
        Some(inbox)
    }

    pub(super) fn poll_event(&mut self, cx: &Context<'_>) -> Poll<Option<Event>> {
        let event = self.events.pop();
        if event.is_none() && self.ending.is_none() {
            self.watch(cx);
            return Poll::Pending;
        }
        Poll::Ready(event)
    }

    pub(super) fn poll_unrouted(&mut self, cx: &Context<'_>, now: Time) -> Poll<Option<Output>> {
        let Some(backlog) = &mut self.unrouted else {
            return Poll::Ready(None);
        };
        backlog.peek(cx);
        let output = backlog.pop();
        let paused = backlog.take_paused_if_caught_up();
        self.resume(paused, now);
        if output.is_none() && self.ending.is_none() {
            return Poll::Pending;
        }
        Poll::Ready(output)
    }

    /// Moves the core's output to where tasks will find it. `source` is the channel that was just read.
    pub(super) fn drain(&mut self, source: Option<ChannelId>, now: Time) {
        if let Core::Pipe(core) = &self.core
            && (core.is_closing()
                || core.wants_to_send() && !self.channels.is_full(ChannelId::Pipe))
        {
            let task = self.channels.task(ChannelId::Pipe);
            self.wake(task);
        }
        while let Some(io) = self.http().and_then(Client::poll_io) {
            self.follow(io);
        }
        while let Some(output) = self.core.poll_output() {
            self.route(output, source, now);
        }
        if let Some(deadline) = self.core.deadline()
            && self.timer_deadline.is_none_or(|planned| deadline < planned)
        {
            let task = self.timer_task.take();
            self.wake(task);
        }
    }

    fn follow(&mut self, io: Io) {
        let task = match io {
            Io::Connect(_) if self.ending.is_some() => return,
            Io::Connect(id) => {
                self.channels.open(ChannelId::Connection(id));
                return self.effects.push(Effect::Connect(id));
            }
            Io::Send(id, bytes) => self.channels.send(ChannelId::Connection(id), bytes),
            Io::Close(id) => self.channels.close(ChannelId::Connection(id)),
        };
        self.wake(task);
    }

    fn route(&mut self, output: Output, source: Option<ChannelId>, now: Time) {
        log(&output, &self.core);
        if let Output::Finished(id, outcome) = &output
            && let Some(span) = self.spans.remove(id)
        {
            spans::record_outcome(&span, self.core.server(), outcome);
            self.effects.push(Effect::EndSpan(span));
        }
        match output {
            Output::Connected => self.wake_watchers(),
            Output::TokenNeeded(request) => self.effects.push(Effect::FetchToken(request)),
            Output::Warning(_) => {}
            Output::Trace(trace) => {
                if let Some(tracer) = self.tracer {
                    self.effects.push(Effect::Trace(tracer, trace));
                }
            }
            Output::Closed(ref cause) => {
                self.end(cause.clone().unwrap_or(Error::Closed));
                self.queue(None, output, None, now);
            }
            Output::Progress(id, _) | Output::Finished(id, _) if self.inboxes.contains_key(&id) => {
                self.queue(Some(id), output, source, now);
            }
            _ if self.unrouted.is_some() => self.queue(None, output, source, now),
            Output::Progress(..) | Output::Finished(..) => {}
            Output::Request(id, request) => {
                self.answering.insert(id, WakerSlot::default());
                self.effects.push(Effect::Answer(id, request));
            }
            Output::RequestWithdrawn(id) => {
                let task = self.answering.remove(&id).and_then(|mut task| task.take());
                self.wake(task);
            }
            Output::Event(event) => {
                self.events.push(event);
                self.wake_watchers();
            }
        }
    }

    /// Puts `output` in the inbox of `call`, or with `None` among the unrouted ones.
    fn queue(
        &mut self,
        call: Option<CallId>,
        output: Output,
        source: Option<ChannelId>,
        now: Time,
    ) {
        let backlog = match call {
            Some(id) => self.inboxes.get_mut(&id),
            None => self.unrouted.as_mut(),
        };
        let Some(backlog) = backlog else { return };
        let is_last = call.is_some() && matches!(output, Output::Finished(..));
        self.effects.extend(backlog.push(output).map(Effect::Wake));
        if is_last {
            // The inbox can grow no further.
            let paused = backlog.take_paused();
            return self.resume(paused, now);
        }
        if let Some(source) = source
            && backlog.is_full()
            && !self.channels.is_paused(source)
            && self.core.expects_data(source)
        {
            backlog.note_paused(source);
            self.set_paused(source, true, now);
        }
    }

    pub(super) fn resume(&mut self, channels: Vec<ChannelId>, now: Time) {
        for id in channels {
            self.set_paused(id, false, now);
            let task = self.channels.task(id);
            self.wake(task);
        }
    }

    fn set_paused(&mut self, id: ChannelId, is_paused: bool, now: Time) {
        self.channels.set_paused(id, is_paused);
        if let (Core::Http(core), ChannelId::Connection(id)) = (&mut self.core, id) {
            core.set_paused(id, is_paused, now);
        }
    }

    fn wake(&mut self, task: Option<Waker>) {
        self.effects.extend(task.map(Effect::Wake));
    }

    fn wake_watchers(&mut self) {
        self.effects
            .extend(self.watchers.drain(..).map(Effect::Wake));
    }

    fn end(&mut self, reason: Error) {
        self.ending.get_or_insert(reason);
        let tasks = self.channels.close_all().chain(self.timer_task.take());
        self.effects.extend(tasks.map(Effect::Wake));
        self.wake_watchers();
    }

    pub(super) fn save(&self) -> Result<Vec<u8>, Error> {
        let Core::Http(core) = &self.core else {
            return Err(Error::Invalid("a client on a pipe cannot be saved".into()));
        };
        let backlogs = self.inboxes.values().chain(&self.unrouted);
        let mut unread: Vec<_> = backlogs
            .flat_map(Backlog::iter)
            .filter_map(Unread::new)
            .collect();
        let events = self.events.iter().map(Output::Event);
        unread.extend(events.filter_map(|event| Unread::new(&event)));
        core.save(unread).ok_or(Error::Closed)
    }

    pub(super) fn suspend(&mut self, now: Time) -> Result<Vec<u8>, Error> {
        let saved = self.save()?;
        // With the channels gone, the cancellations and the DELETE of closing reach nobody.
        self.end(Error::Closed);
        self.core.close(now);
        self.events.clear();
        for (id, inbox) in &mut self.inboxes {
            inbox.clear();
            let task = inbox.push(Output::Finished(*id, Err(Error::Closed)));
            self.effects.extend(task.map(Effect::Wake));
        }
        if let Some(backlog) = &mut self.unrouted {
            backlog.clear();
            self.queue(None, Output::Closed(None), None, now);
        }
        Ok(saved)
    }
}

fn log(output: &Output, core: &AnyClient) {
    match output {
        Output::Connected => {
            let found = core
                .server()
                .map(|server| (server.dialect(), server.version()));
            tracing::debug!(?found, "connected to an MCP server");
        }
        Output::Warning(failure) => tracing::warn!(%failure, "carrying on with an MCP server"),
        Output::Event(Event::Notification(_)) => {}
        // Many servers have no listen stream, and the specification allows that.
        Output::Event(Event::ListenFailed(error)) if error.status() == Some(405) => {
            tracing::debug!("the MCP server has no listen stream");
        }
        Output::Event(notice) => tracing::warn!(?notice, "MCP client"),
        _ => {}
    }
}

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use mcp_session_core::pipe::Incoming;

    use super::*;

    #[test]
    fn a_reply_that_waited_through_a_stop_is_read_before_deadlines_fire() {
        let second = |count| Time::EPOCH + Duration::from_secs(count);
        let cx = Context::from_waker(Waker::noop());
        let answer = |state: &mut State, id: u32, now| {
            let result = r#"{"supportedVersions":["2026-07-28"]}"#;
            let line = format!(r#"{{"jsonrpc":"2.0","id":{id},"result":{result}}}"#);
            let core = state.pipe().unwrap();
            core.poll_send(&mut Vec::new(), now);
            let read = core.handle_message(Incoming::Message(line.as_bytes()), now);
            read.unwrap();
        };
        let options = Options::new();
        let core = PipeClient::new(options.core_config(), [1; 32], second(0));
        let mut state = State::new(Core::Pipe(Box::new(core)), &options, &[]);
        answer(&mut state, 1, second(0));
        let calls = [(); 2].map(|()| state.call(Request::tool("work", ()), None, second(0)));
        state.pipe().unwrap().poll_send(&mut Vec::new(), second(0));

        // The process wakes, and its timer runs before its reader.
        assert_eq!(state.keep_time(&cx, second(65)), Some(second(67)));
        answer(&mut state, 2, second(65));
        state.keep_time(&cx, second(67));

        let outputs = std::iter::from_fn(|| state.core().poll_output());
        let outcomes = outputs.filter_map(|output| match output {
            Output::Finished(id, outcome) => Some((id, outcome.is_ok())),
            _ => None,
        });
        assert_eq!(
            Vec::from_iter(outcomes),
            [(calls[0], true), (calls[1], false)]
        );
    }
}
