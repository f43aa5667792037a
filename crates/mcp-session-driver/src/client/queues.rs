//! What has arrived, and waits for the application to take it.

use std::collections::VecDeque;
use std::task::{Context, Waker};

use mcp_session_core::client::{Event, Output};

use super::transport::ChannelId;

/// Past this much in one backlog, the channels that fill it are no longer read.
const BACKLOG_BYTES: usize = 1 << 20;
/// What a queued output costs besides its text, at most.
const OVERHEAD: usize = 320;

/// Outputs that are never dropped. When too many wait, their channels are paused.
#[derive(Default)]
pub(super) struct Backlog {
    outputs: VecDeque<Output>,
    bytes: usize,
    reader: WakerSlot,
    paused: Vec<ChannelId>,
}

impl Backlog {
    pub(super) fn iter(&self) -> impl Iterator<Item = &Output> {
        self.outputs.iter()
    }

    pub(super) fn is_full(&self) -> bool {
        self.bytes > BACKLOG_BYTES
    }

    /// Returns the task that waits for it.
    pub(super) fn push(&mut self, output: Output) -> Option<Waker> {
        self.bytes += weight(&output);
        self.outputs.push_back(output);
        self.reader.take()
    }

    /// Returns the next output without taking it. If the backlog is empty, the next `push` wakes the task.
    pub(super) fn peek(&mut self, cx: &Context<'_>) -> Option<&Output> {
        if self.outputs.is_empty() {
            self.reader.register(cx);
        }
        self.outputs.front()
    }

    pub(super) fn pop(&mut self) -> Option<Output> {
        let output = self.outputs.pop_front()?;
        self.bytes -= weight(&output);
        Some(output)
    }

    pub(super) fn clear(&mut self) {
        self.outputs.clear();
        self.bytes = 0;
    }

    pub(super) fn note_paused(&mut self, channel: ChannelId) {
        self.paused.push(channel);
    }

    pub(super) fn take_paused(&mut self) -> Vec<ChannelId> {
        std::mem::take(&mut self.paused)
    }

    /// The paused channels, once there is room enough to read them again.
    pub(super) fn take_paused_if_caught_up(&mut self) -> Vec<ChannelId> {
        if self.bytes <= BACKLOG_BYTES * 3 / 4 {
            self.take_paused()
        } else {
            Vec::new()
        }
    }
}

/// Events, which nobody need read. Past a limit the oldest give way to an [`Event::Missed`].
pub(super) struct Events {
    queue: VecDeque<Event>,
    bytes: usize,
    limit: usize,
    dropped: u64,
}

impl Events {
    pub(super) fn new(limit: usize) -> Self {
        Self {
            queue: VecDeque::new(),
            bytes: 0,
            limit,
            dropped: 0,
        }
    }

    pub(super) fn iter(&self) -> impl Iterator<Item = Event> {
        self.gap().into_iter().chain(self.queue.iter().cloned())
    }

    pub(super) fn push(&mut self, event: Event) {
        self.bytes += event_weight(&event);
        while self.bytes > self.limit && self.take_oldest().is_some() {
            self.dropped += 1;
        }
        self.queue.push_back(event);
    }

    pub(super) fn pop(&mut self) -> Option<Event> {
        let gap = self.gap();
        self.dropped = 0;
        gap.or_else(|| self.take_oldest())
    }

    pub(super) fn clear(&mut self) {
        *self = Self::new(self.limit);
    }

    fn take_oldest(&mut self) -> Option<Event> {
        let event = self.queue.pop_front()?;
        self.bytes -= event_weight(&event);
        Some(event)
    }

    fn gap(&self) -> Option<Event> {
        let count = Some(self.dropped);
        (self.dropped > 0).then_some(Event::Missed { call: None, count })
    }
}

fn weight(output: &Output) -> usize {
    let text = match output {
        Output::Event(event) => return event_weight(event),
        Output::Progress(_, progress) => progress.params().text(),
        Output::Finished(_, Ok(reply)) => reply.json().text(),
        Output::Request(_, request) => request.params().text(),
        _ => "",
    };
    OVERHEAD + text.len()
}

fn event_weight(event: &Event) -> usize {
    let text = match event {
        Event::Notification(notification) => {
            notification.method().len() + notification.params().text().len()
        }
        Event::ToolRejected { name, reason } => name.len() + format!("{reason:?}").len(),
        _ => 0,
    };
    OVERHEAD + text
}

/// The task that waits for something, if one does.
#[derive(Default)]
pub(super) struct WakerSlot(Option<Waker>);

impl WakerSlot {
    pub(super) fn register(&mut self, cx: &Context<'_>) {
        match &mut self.0 {
            Some(waker) => waker.clone_from(cx.waker()),
            None => self.0 = Some(cx.waker().clone()),
        }
    }

    pub(super) fn take(&mut self) -> Option<Waker> {
        self.0.take()
    }
}
