//! Messages between nodes, over Pub/Sub. Unlike a stream, that is never written to the server's disk,
//! and relayed requests carry their credentials.

use std::io;
use std::time::Duration;

use async_channel::{Receiver, Sender};
use mcp_session_driver::BoxFuture;
use mcp_session_driver::store::{NodeId, Outcome, Peers};

use super::Names;
use super::connection::Connection;
use crate::worker::{outcome_of, spawn};

const RETRY: Duration = Duration::from_millis(100);
/// The most messages that share one round trip.
const PIPELINE_LEN: usize = 256;

pub(super) struct PubSub {
    names: Names,
    outbox: Sender<Outgoing>,
    inbox: Receiver<Vec<u8>>,
}

struct Outgoing {
    channel: String,
    message: Vec<u8>,
    reply: Sender<io::Result<bool>>,
}

impl PubSub {
    /// Returns once this node is subscribed. A subscription that hears nothing for `silence` is made again.
    pub(super) fn start(connection: &Connection, names: Names, silence: Duration) -> io::Result<Self> {
        let ((outbox, queue), (arrived, inbox)) = (async_channel::unbounded(), async_channel::unbounded());
        let (publisher, mut subscriber) = (connection.another(), connection.another());
        let channels = [names.channel(Some(names.node)), names.channel(None)];
        let (ready, subscribed) = async_channel::bounded(1);
        spawn(move || publish(publisher, &queue))?;
        spawn(move || {
            while !arrived.is_closed() {
                let ended = listen(&mut subscriber, &channels, silence, &ready, &arrived);
                tracing::debug!(?ended, "the subscription to other nodes ended");
                let _ = ready.try_send(ended);
                std::thread::sleep(RETRY);
            }
        })?;
        subscribed.recv_blocking().map_err(io::Error::other)??;
        Ok(Self { names, outbox, inbox })
    }
}

impl Peers for PubSub {
    fn node(&self) -> NodeId {
        self.names.node
    }

    fn send(&self, to: Option<NodeId>, message: Vec<u8>) -> Outcome<bool> {
        let (reply, outcome) = async_channel::bounded(1);
        // If the thread is gone, so is `reply`, and the outcome says so.
        let _ = self.outbox.try_send(Outgoing { channel: self.names.channel(to), message, reply });
        outcome_of(outcome)
    }

    fn receive(&self) -> BoxFuture<Option<Vec<u8>>> {
        let inbox = self.inbox.clone();
        Box::pin(async move { inbox.recv().await.ok() })
    }
}

impl Drop for PubSub {
    fn drop(&mut self) {
        self.inbox.close();
    }
}

fn publish(mut connection: Connection, queue: &Receiver<Outgoing>) {
    while let Ok(first) = queue.recv_blocking() {
        let waiting = std::iter::once(first).chain(std::iter::from_fn(|| queue.try_recv().ok()));
        let Ok(open) = connection.take() else {
            // All of them, so that the queue does not grow while the server is down.
            waiting.for_each(|outgoing| _ = outgoing.reply.try_send(Ok(false)));
            continue;
        };
        let (mut commands, mut replies) = (redis::pipe(), Vec::new());
        for Outgoing { channel, message, reply } in waiting.take(PIPELINE_LEN) {
            commands.publish(channel, message);
            replies.push(reply);
        }
        let receivers = connection.query_on::<Vec<u64>>(open, &commands);
        for (index, reply) in replies.into_iter().enumerate() {
            let _ = reply.try_send(match &receivers {
                Ok(receivers) => Ok(receivers.get(index) != Some(&0)),
                Err(error) => Err(io::Error::other(error.to_string())),
            });
        }
    }
}

fn listen(
    connection: &mut Connection,
    channels: &[String],
    silence: Duration,
    ready: &Sender<io::Result<()>>,
    arrived: &Sender<Vec<u8>>,
) -> io::Result<()> {
    let (mut open, blame) = (connection.take()?, |error| connection.blame(&error));
    let mut subscription = open.as_pubsub();
    channels.iter().try_for_each(|channel| subscription.subscribe(channel)).map_err(blame)?;
    subscription.set_read_timeout(Some(silence)).map_err(blame)?;
    let _ = ready.try_send(Ok(()));
    while !arrived.is_closed() {
        let message = subscription.get_message().map_err(blame)?;
        // An empty one is this node's own sign of life.
        if !message.get_payload_bytes().is_empty() {
            let _ = arrived.try_send(message.get_payload_bytes().to_vec());
        }
    }
    Ok(())
}
