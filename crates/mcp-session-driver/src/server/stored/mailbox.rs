//! A queue that one task waits on.

use std::collections::VecDeque;
use std::future::poll_fn;
use std::sync::Mutex;
use std::task::{Context, Poll, Waker};

use crate::server::lock;

/// It has no bound of its own: whoever fills it sends one item and then waits for an answer.
pub(super) struct Mailbox<T>(Mutex<Inner<T>>);

struct Inner<T> {
    items: VecDeque<T>,
    reader: Option<Waker>,
}

impl<T> Mailbox<T> {
    pub(super) fn new() -> Self {
        Self(Mutex::new(Inner {
            items: VecDeque::new(),
            reader: None,
        }))
    }

    pub(super) fn put(&self, item: T) {
        if let Some(reader) = self.push(item) {
            reader.wake();
        }
    }

    /// Like [`Self::put`], for a caller that holds a lock, and so has to wake the reader later.
    pub(super) fn push(&self, item: T) -> Option<Waker> {
        let mut inner = lock(&self.0);
        inner.items.push_back(item);
        inner.reader.take()
    }

    /// The task that waits, for a caller that has other news for it.
    pub(super) fn take_reader(&self) -> Option<Waker> {
        lock(&self.0).reader.take()
    }

    pub(super) fn poll_take(&self, cx: &Context<'_>) -> Poll<T> {
        let mut inner = lock(&self.0);
        let Some(item) = inner.items.pop_front() else {
            inner.reader = Some(cx.waker().clone());
            return Poll::Pending;
        };
        Poll::Ready(item)
    }

    pub(super) async fn take(&self) -> T {
        poll_fn(|cx| self.poll_take(cx)).await
    }
}
