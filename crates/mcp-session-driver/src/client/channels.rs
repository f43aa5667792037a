//! What passes between the core and the tasks that carry its bytes.

use std::collections::BTreeMap;
use std::task::{Context, Waker};

use super::queues::WakerSlot;
use super::transport::ChannelId;

/// The channels that the core still wants. A method that changes one returns its task, to be woken.
#[derive(Default)]
pub(super) struct Channels(BTreeMap<ChannelId, Channel>);

#[derive(Default)]
pub(super) struct Channel {
    outgoing: Vec<u8>,
    is_paused: bool,
    /// A pipe takes no more until its socket does.
    is_full: bool,
    task: WakerSlot,
}

impl Channels {
    pub(super) fn open(&mut self, id: ChannelId) {
        self.0.insert(id, Channel::default());
    }

    /// The channel, if it is still wanted. Its task is woken at the next change.
    pub(super) fn watch(&mut self, id: ChannelId, cx: &Context<'_>) -> Option<&mut Channel> {
        let channel = self.0.get_mut(&id)?;
        channel.task.register(cx);
        Some(channel)
    }

    pub(super) fn is_paused(&self, id: ChannelId) -> bool {
        self.0.get(&id).is_some_and(Channel::is_paused)
    }

    pub(super) fn is_full(&self, id: ChannelId) -> bool {
        self.0.get(&id).is_some_and(|channel| channel.is_full)
    }

    pub(super) fn task(&mut self, id: ChannelId) -> Option<Waker> {
        self.0.get_mut(&id)?.task.take()
    }

    pub(super) fn send(&mut self, id: ChannelId, bytes: Vec<u8>) -> Option<Waker> {
        let channel = self.0.get_mut(&id)?;
        if channel.outgoing.is_empty() {
            channel.outgoing = bytes;
        } else {
            channel.outgoing.extend(bytes);
        }
        channel.task.take()
    }

    pub(super) fn set_paused(&mut self, id: ChannelId, is_paused: bool) {
        if let Some(channel) = self.0.get_mut(&id) {
            channel.is_paused = is_paused;
        }
    }

    pub(super) fn close(&mut self, id: ChannelId) -> Option<Waker> {
        self.0.remove(&id)?.task.take()
    }

    pub(super) fn close_all(&mut self) -> impl Iterator<Item = Waker> + use<> {
        let channels = std::mem::take(&mut self.0).into_values();
        channels.filter_map(|mut channel| channel.task.take())
    }
}

impl Channel {
    pub(super) fn is_paused(&self) -> bool {
        self.is_paused
    }

    pub(super) fn has_outgoing(&self) -> bool {
        !self.outgoing.is_empty()
    }

    pub(super) fn take_outgoing(&mut self) -> Vec<u8> {
        std::mem::take(&mut self.outgoing)
    }

    pub(super) fn set_full(&mut self, is_full: bool) {
        self.is_full = is_full;
    }
}
