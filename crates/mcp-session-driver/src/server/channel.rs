//! Sending to a client, for a call and for a session alike.

use std::cell::Cell;
use std::future::poll_fn;
use std::task::{Poll, Waker};
use std::time::Duration;

use mcp_session_core::server::{AskError, AskId, Notification, SendError, Sender};
use mcp_session_core::{LogLevel, Time};
use serde::Serialize;
use serde_json::value::RawValue;

use super::shards::{Answer, Shard};
use super::{Server, buffers, turns};
use crate::clock;

/// A sender that never has to wait yields this often. Its messages then share writes, yet go out while it
/// computes, and it cannot starve the other tasks of its thread.
const YIELD_EVERY: Duration = Duration::from_millis(1);

thread_local!(static NEXT_YIELD: Cell<Time> = const { Cell::new(Time::EPOCH) });

#[derive(Clone)]
pub(super) struct Channel {
    pub(super) server: Server,
    pub(super) shard: usize,
    pub(super) sender: Sender,
}

impl Channel {
    pub(super) fn with_shard<T>(&self, work: impl FnOnce(&mut Shard) -> T) -> T {
        self.server.with_shard(self.shard, work)
    }

    pub(super) async fn notify(
        &self,
        method: &str,
        params: impl Serialize,
    ) -> Result<(), SendError> {
        self.send(move |buffer| Notification::new(buffer, method, &params).map(Some))
            .await
    }

    pub(super) async fn log(&self, level: LogLevel, data: impl Serialize) -> Result<(), SendError> {
        self.send(move |buffer| Notification::log(buffer, level, None, &data).map(Some))
            .await
    }

    /// Sends what `encode` makes, if anything, and waits while the stream's window is full.
    pub(super) async fn send(
        &self,
        encode: impl FnOnce(&mut Vec<u8>) -> Result<Option<Notification<'_>>, SendError>,
    ) -> Result<(), SendError> {
        let now = clock::now();
        let blocked = buffers::with_scratch(|buffer| {
            let Some(notification) = encode(buffer)? else {
                let Sender::Call(call) = self.sender else {
                    return Ok(None);
                };
                return self
                    .with_shard(|shard| shard.endpoint.check_call(call))
                    .map(|()| None);
            };
            match self.try_send(now, &notification, None) {
                Poll::Ready(sent) => sent.map(|()| None),
                Poll::Pending => Ok(Some(notification.into_owned())),
            }
        })?;
        if let Some(notification) = blocked {
            return poll_fn(|cx| self.try_send(clock::now(), &notification, Some(cx.waker())))
                .await;
        }
        if NEXT_YIELD.get() <= now {
            NEXT_YIELD.set(now + YIELD_EVERY);
            turns::yield_now().await;
        }
        Ok(())
    }

    fn try_send(
        &self,
        now: Time,
        notification: &Notification<'_>,
        waker: Option<&Waker>,
    ) -> Poll<Result<(), SendError>> {
        self.with_shard(
            |shard| match shard.endpoint.send(now, self.sender, notification) {
                Err(SendError::Blocked) => {
                    waker
                        .into_iter()
                        .for_each(|waker| shard.wait_for(self.sender, waker));
                    Poll::Pending
                }
                sent => Poll::Ready(sent),
            },
        )
    }

    pub(super) async fn request(
        &self,
        method: &str,
        params: impl Serialize,
    ) -> Result<Box<RawValue>, AskError> {
        let params =
            serde_json::value::to_raw_value(&params).map_err(|_| SendError::Unserialisable)?;
        let id = self.with_shard(|shard| {
            let id = shard
                .endpoint
                .ask(clock::now(), self.sender, method, (&*params).into())?;
            shard
                .answers
                .insert(id, Answer::Awaited(Waker::noop().clone()));
            Ok::<_, AskError>(id)
        })?;
        let asked = Asked { channel: self, id };
        poll_fn(|cx| {
            self.with_shard(|shard| {
                match shard
                    .answers
                    .insert(asked.id, Answer::Awaited(cx.waker().clone()))
                {
                    Some(Answer::Arrived(answer)) => Poll::Ready(answer),
                    _ => Poll::Pending,
                }
            })
        })
        .await
    }
}

/// Frees the place for an answer. If the future is dropped before that comes, the client is told to stop.
struct Asked<'c> {
    channel: &'c Channel,
    id: AskId,
}

impl Drop for Asked<'_> {
    fn drop(&mut self) {
        self.channel.with_shard(|shard| {
            shard.endpoint.withdraw(clock::now(), self.id);
            shard.answers.remove(&self.id)
        });
    }
}
