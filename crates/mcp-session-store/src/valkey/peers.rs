//! Messages between nodes, over Pub/Sub. Unlike a stream, that is never written to the server's disk.
//!
//! In a cluster each node's own channel is a sharded one, so its messages pass through only one primary.

use std::collections::BTreeSet;
use std::io;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::{Duration, Instant};

use async_channel::{Receiver, Sender};
use mcp_session_driver::BoxFuture;
use mcp_session_driver::store::{NodeId, Outcome, Peers};
use redis::{RedisResult, Value};

use super::command::{Command, slot_of};
use super::names::Names;
use super::servers::{Servers, TRUSTED_FOR};
use crate::worker::{outcome_of, spawn};

const RETRY: Duration = Duration::from_millis(100);
/// The most messages that share one round trip.
const PIPELINE_LEN: usize = 256;

pub(super) struct PubSub {
    node: NodeId,
    outbox: Sender<Outgoing>,
    inbox: Receiver<Vec<u8>>,
    is_leaving: Arc<AtomicBool>,
}

struct Outgoing {
    to: Option<NodeId>,
    message: Vec<u8>,
    reply: Sender<io::Result<bool>>,
}

impl PubSub {
    /// Returns once this node is subscribed. A subscription that has no [sign of life](Self::show_life)
    /// for `silence` is made again.
    pub(super) fn start(servers: &Servers, names: Names, silence: Duration) -> io::Result<Self> {
        let (outbox, queue) = async_channel::unbounded();
        let (arrived, inbox) = async_channel::unbounded();
        let (ready, subscribed) = async_channel::bounded(1);
        let this = Self {
            node: names.node,
            outbox,
            inbox,
            is_leaving: Arc::default(),
        };
        let publisher = Publisher {
            servers: servers.another(),
            names: names.clone(),
            listening: BTreeSet::new(),
            checked: (Instant::now(), 0),
        };
        let subscriber = Subscriber {
            servers: servers.another(),
            names,
            silence,
            ready,
            arrived,
            is_leaving: this.is_leaving.clone(),
        };
        spawn(move || publisher.run(&queue))?;
        spawn(move || subscriber.run())?;
        subscribed.recv_blocking().map_err(io::Error::other)??;
        Ok(this)
    }

    /// Sends this node an empty message, by the way that others' messages take.
    pub(super) fn show_life(&self) {
        drop(self.send(Some(self.node), Vec::new()));
    }
}

impl Peers for PubSub {
    fn node(&self) -> NodeId {
        self.node
    }

    fn send(&self, to: Option<NodeId>, message: Vec<u8>) -> Outcome<bool> {
        let (reply, outcome) = async_channel::bounded(1);
        // If the thread is gone, so is `reply`, and the outcome says so.
        let _ = self.outbox.try_send(Outgoing { to, message, reply });
        outcome_of(outcome)
    }

    fn receive(&self) -> BoxFuture<Option<Vec<u8>>> {
        let inbox = self.inbox.clone();
        Box::pin(async move { inbox.recv().await.ok() })
    }

    fn stop_listening(&self) -> bool {
        self.is_leaving.store(true, Ordering::SeqCst);
        // That wakes the subscriber.
        self.show_life();
        true
    }
}

impl Drop for PubSub {
    fn drop(&mut self) {
        self.inbox.close();
    }
}

/// Whether any node of the service is subscribed, on any primary.
pub(super) fn any_node_listens(servers: &mut Servers, names: &Names) -> io::Result<bool> {
    let count = |slot| Command::for_slot(slot, &["PUBSUB", "NUMSUB"]).arg(names.channel(None));
    let slots = servers.slot_of_each_primary()?;
    let commands: Vec<_> = slots.into_iter().map(count).collect();
    let counts: Vec<(String, u64)> = servers.run(&commands)?;
    Ok(counts.iter().any(|(_, count)| *count > 0))
}

struct Publisher {
    servers: Servers,
    names: Names,
    /// The nodes that were lately found subscribed on their channel's primary.
    listening: BTreeSet<NodeId>,
    /// When `listening` was last cleared, and [`Servers::changes`] at that time.
    checked: (Instant, u64),
}

impl Publisher {
    fn run(mut self, queue: &Receiver<Outgoing>) {
        while let Ok(first) = queue.recv_blocking() {
            let mut waiting =
                std::iter::once(first).chain(std::iter::from_fn(|| queue.try_recv().ok()));
            let mut batch: Vec<_> = waiting.by_ref().take(PIPELINE_LEN).collect();
            let Ok(is_cluster) = self.find_listeners(&batch) else {
                // They all fail, so that the queue does not grow while the server is down.
                for outgoing in batch.into_iter().chain(waiting) {
                    outgoing.answer(Ok(false));
                }
                continue;
            };
            let is_unheard = |outgoing: &mut Outgoing| {
                outgoing.to.is_some_and(|to| !self.listening.contains(&to))
            };
            for outgoing in batch.extract_if(.., is_unheard) {
                outgoing.answer(Ok(false));
            }
            self.publish(is_cluster, batch);
        }
    }

    /// Finds out which nodes are subscribed. The count that `PUBLISH` gives leaves out subscribers on replicas,
    /// which get the message too, so a node that a fail-over left on one would run a request at each retry.
    ///
    /// Returns whether the servers are a cluster.
    fn find_listeners(&mut self, batch: &[Outgoing]) -> io::Result<bool> {
        let is_cluster = self.servers.is_cluster()?;
        let (checked_at, changes) = self.checked;
        if checked_at.elapsed() >= TRUSTED_FOR || changes != self.servers.changes() {
            self.listening.clear();
            self.checked = (Instant::now(), self.servers.changes());
        }
        let mut unknown: BTreeSet<_> = batch.iter().filter_map(|outgoing| outgoing.to).collect();
        unknown.retain(|node| !self.listening.contains(node));
        let words = ["PUBSUB", if is_cluster { "SHARDNUMSUB" } else { "NUMSUB" }];
        let count = |&node: &NodeId| Command::new(&words, &self.names.channel(Some(node)));
        let commands: Vec<_> = unknown.iter().map(count).collect();
        let counts: Vec<(String, u64)> = self.servers.run(&commands)?;
        for (node, (_, count)) in unknown.into_iter().zip(counts) {
            if count > 0 {
                self.listening.insert(node);
            }
        }
        Ok(is_cluster)
    }

    fn publish(&mut self, is_cluster: bool, batch: Vec<Outgoing>) {
        let command = |outgoing: &Outgoing| {
            let word = match outgoing.to {
                Some(_) if is_cluster => "SPUBLISH",
                _ => "PUBLISH",
            };
            Command::new(&[word], &self.names.channel(outgoing.to)).arg(&outgoing.message)
        };
        let commands: Vec<_> = batch.iter().map(command).collect();
        let counts = self.servers.run::<u64>(&commands);
        // On a primary that was not checked, a count of 0 proves nothing.
        let is_checked = self.servers.changes() == self.checked.1;
        for (index, outgoing) in batch.into_iter().enumerate() {
            let is_counted = is_checked && outgoing.to.is_some();
            outgoing.answer(match &counts {
                Ok(counts) => Ok(counts[index] > 0 || !is_counted),
                Err(error) => Err(io::Error::other(error.to_string())),
            });
        }
    }
}

impl Outgoing {
    fn answer(self, outcome: io::Result<bool>) {
        let _ = self.reply.try_send(outcome);
    }
}

struct Subscriber {
    servers: Servers,
    names: Names,
    silence: Duration,
    /// Takes the outcome of the first subscription.
    ready: Sender<io::Result<()>>,
    arrived: Sender<Vec<u8>>,
    is_leaving: Arc<AtomicBool>,
}

impl Subscriber {
    fn run(mut self) {
        while !self.arrived.is_closed() {
            let ended = self.listen();
            tracing::debug!(?ended, "the subscription to other nodes ended");
            let _ = self.ready.try_send(ended);
            if self.is_leaving.load(Ordering::SeqCst) {
                return;
            }
            std::thread::sleep(RETRY);
        }
    }

    fn listen(&mut self) -> io::Result<()> {
        let own = self.names.channel(Some(self.names.node));
        let is_cluster = self.servers.is_cluster()?;
        let mut connection = self.servers.take_connection(slot_of(&own))?;
        let (subscribe, unsubscribe) = if is_cluster {
            ("SSUBSCRIBE", "SUNSUBSCRIBE")
        } else {
            ("SUBSCRIBE", "UNSUBSCRIBE")
        };
        let unsubscribe = redis::cmd(unsubscribe).arg(&own).get_packed_command();
        for (word, channel) in [(subscribe, own), ("SUBSCRIBE", self.names.channel(None))] {
            let subscribe = redis::cmd(word).arg(channel).get_packed_command();
            let sent = connection.send_packed_command(&subscribe);
            sent.map_err(|error| self.servers.blame(error))?;
        }
        let received = self.receive(&mut connection, &unsubscribe);
        received.map_err(|error| self.servers.blame(error))
    }

    fn receive(&self, connection: &mut redis::Connection, unsubscribe: &[u8]) -> RedisResult<()> {
        let mut subscriptions = 0;
        // Other nodes' messages are no sign of life, since a replica has them too.
        let mut last_sign = Instant::now();
        while !self.arrived.is_closed() && (subscriptions < 2 || last_sign.elapsed() < self.silence)
        {
            let Value::Array(mut items) = connection.recv_response()?.extract_error()? else {
                continue;
            };
            let [Value::BulkString(kind), _, payload] = &mut items[..] else {
                continue;
            };
            match (&kind[..], payload) {
                (b"message" | b"smessage", Value::BulkString(message)) => {
                    if !message.is_empty() {
                        let _ = self.arrived.try_send(std::mem::take(message));
                    } else if self.is_leaving.load(Ordering::SeqCst) {
                        connection.send_packed_command(unsubscribe)?;
                    } else {
                        last_sign = Instant::now();
                    }
                }
                (b"subscribe" | b"ssubscribe", _) => {
                    subscriptions += 1;
                    last_sign = Instant::now();
                    if subscriptions == 2 {
                        connection.set_read_timeout(Some(self.silence))?;
                        let _ = self.ready.try_send(Ok(()));
                    }
                }
                // This node is leaving, or the channel's slot has moved to another primary.
                (b"unsubscribe" | b"sunsubscribe", _) => break,
                _ => {}
            }
        }
        Ok(())
    }
}
