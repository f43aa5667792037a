//! Messages between nodes, over Pub/Sub. Unlike a stream, that is never written to the server's disk.

use std::collections::BTreeSet;
use std::io;
use std::time::{Duration, Instant};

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
    /// Returns once this node is subscribed. A subscription that has no [sign of life](Self::show_life)
    /// for `silence` is made again.
    pub(super) fn start(
        connection: &Connection,
        names: Names,
        silence: Duration,
    ) -> io::Result<Self> {
        let ((outbox, queue), (arrived, inbox)) =
            (async_channel::unbounded(), async_channel::unbounded());
        let (publisher, mut subscriber) = (connection.another(), connection.another());
        let channels = [names.channel(Some(names.node)), names.channel(None)];
        let (ready, subscribed) = async_channel::bounded(1);
        let mut publisher = Publisher {
            listening: (publisher.checked(), BTreeSet::new()),
            connection: publisher,
        };
        spawn(move || publisher.run(&queue))?;
        spawn(move || {
            while !arrived.is_closed() {
                let ended = listen(&mut subscriber, &channels, silence, &ready, &arrived);
                tracing::debug!(?ended, "the subscription to other nodes ended");
                let _ = ready.try_send(ended);
                std::thread::sleep(RETRY);
            }
        })?;
        subscribed.recv_blocking().map_err(io::Error::other)??;
        Ok(Self {
            names,
            outbox,
            inbox,
        })
    }

    /// Sends this node an empty message, by the way that others' messages take.
    pub(super) fn show_life(&self) {
        drop(self.send(Some(self.node()), Vec::new()));
    }
}

impl Peers for PubSub {
    fn node(&self) -> NodeId {
        self.names.node
    }

    fn send(&self, to: Option<NodeId>, message: Vec<u8>) -> Outcome<bool> {
        let (reply, outcome) = async_channel::bounded(1);
        // If the thread is gone, so is `reply`, and the outcome says so.
        let _ = self.outbox.try_send(Outgoing {
            channel: self.names.channel(to),
            message,
            reply,
        });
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

struct Publisher {
    connection: Connection,
    /// The channels that have had a subscriber on this server, since that check of the connection.
    listening: (Instant, BTreeSet<String>),
}

impl Publisher {
    fn run(&mut self, queue: &Receiver<Outgoing>) {
        while let Ok(first) = queue.recv_blocking() {
            let mut waiting =
                std::iter::once(first).chain(std::iter::from_fn(|| queue.try_recv().ok()));
            let mut batch: Vec<_> = waiting.by_ref().take(PIPELINE_LEN).collect();
            let Ok(open) = self.prepare(&batch) else {
                // All of them, so that the queue does not grow while the server is down.
                batch
                    .into_iter()
                    .chain(waiting)
                    .for_each(Outgoing::reached_nobody);
                continue;
            };
            let is_unheard =
                |outgoing: &mut Outgoing| !self.listening.1.contains(&outgoing.channel);
            batch
                .extract_if(.., is_unheard)
                .for_each(Outgoing::reached_nobody);
            self.publish(open, batch);
        }
    }

    /// Finds out which channels have a subscriber. The count that `PUBLISH` gives leaves out those on replicas,
    /// which get the message too, so a node that a fail-over left on one would run a request at each retry.
    fn prepare(&mut self, batch: &[Outgoing]) -> io::Result<redis::Connection> {
        let mut open = self.connection.take()?;
        let (since, listening) = &mut self.listening;
        if std::mem::replace(since, self.connection.checked()) != *since {
            listening.clear();
        }
        let channels = batch.iter().map(|outgoing| &outgoing.channel);
        let unknown: BTreeSet<_> = channels
            .filter(|channel| !listening.contains(*channel))
            .collect();
        if !unknown.is_empty() {
            let counts = redis::cmd("PUBSUB")
                .arg("NUMSUB")
                .arg(unknown)
                .query::<Vec<(String, u64)>>(&mut open);
            let counts = counts.map_err(|error| self.connection.blame(error))?;
            listening.extend(
                counts
                    .into_iter()
                    .filter(|(_, count)| *count > 0)
                    .map(|(channel, _)| channel),
            );
        }
        Ok(open)
    }

    fn publish(&mut self, open: redis::Connection, batch: Vec<Outgoing>) {
        if batch.is_empty() {
            return self.connection.put_back(open);
        }
        let mut commands = redis::pipe();
        batch
            .iter()
            .for_each(|outgoing| _ = commands.publish(&outgoing.channel, &outgoing.message));
        let receivers = self.connection.query_on::<Vec<u64>>(open, &commands);
        for (index, Outgoing { reply, .. }) in batch.into_iter().enumerate() {
            let _ = reply.try_send(match &receivers {
                Ok(receivers) => Ok(receivers.get(index) != Some(&0)),
                Err(error) => Err(io::Error::other(error.to_string())),
            });
        }
    }
}

impl Outgoing {
    fn reached_nobody(self) {
        let _ = self.reply.try_send(Ok(false));
    }
}

fn listen(
    connection: &mut Connection,
    channels: &[String],
    silence: Duration,
    ready: &Sender<io::Result<()>>,
    arrived: &Sender<Vec<u8>>,
) -> io::Result<()> {
    let (mut open, blame) = (connection.take()?, |error| connection.blame(error));
    let mut subscription = open.as_pubsub();
    channels
        .iter()
        .try_for_each(|channel| subscription.subscribe(channel))
        .map_err(blame)?;
    subscription
        .set_read_timeout(Some(silence))
        .map_err(blame)?;
    let _ = ready.try_send(Ok(()));
    // Other messages do not count: a replica has them too.
    let mut last_sign = Instant::now();
    while !arrived.is_closed() && last_sign.elapsed() < silence {
        match subscription
            .get_message()
            .map_err(blame)?
            .get_payload_bytes()
        {
            [] => last_sign = Instant::now(),
            message => _ = arrived.try_send(message.to_vec()),
        }
    }
    Ok(())
}
