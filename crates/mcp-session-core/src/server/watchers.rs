//! Who has asked to hear of each change.

use std::collections::{BTreeMap, BTreeSet};

use super::Change;

/// What watching the resource `uri` adds to a client's state. It is held twice, in two trees.
pub(crate) fn subscription_bytes(uri: &str) -> usize {
    2 * uri.len() + 128
}

/// The sessions or subscriptions that watch each change.
pub(crate) struct Watchers<K>(BTreeMap<Change, BTreeSet<K>>);

impl<K> Default for Watchers<K> {
    fn default() -> Self {
        Self(BTreeMap::new())
    }
}

impl<K: Copy + Ord> Watchers<K> {
    pub(crate) fn add(&mut self, change: Change, watcher: K) {
        self.0.entry(change).or_default().insert(watcher);
    }

    pub(crate) fn remove(&mut self, change: &Change, watcher: K) {
        let Some(watchers) = self.0.get_mut(change) else {
            return;
        };
        watchers.remove(&watcher);
        if watchers.is_empty() {
            self.0.remove(change);
        }
    }

    pub(crate) fn of(&self, change: &Change) -> Vec<K> {
        self.0.get(change).into_iter().flatten().copied().collect()
    }

    /// Every change that somebody watches.
    pub(crate) fn changes(&self) -> impl Iterator<Item = &Change> {
        self.0.keys()
    }
}
