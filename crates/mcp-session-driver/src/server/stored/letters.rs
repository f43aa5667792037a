//! What nodes say to each other, and the task that hears it.

use std::collections::HashMap;
use std::sync::Weak;

use mcp_session_core::server::{Change, StateKey};
use serde::{Deserialize, Serialize};

use super::Stored;
use super::links::Signal;
use super::relay::Part;
use super::seal::{Opener, Unopened};
use crate::clock;
use crate::server::{Server, Shared, lock};
use crate::store::{NodeId, Outcome, Peers};

#[derive(Serialize, Deserialize)]
pub(super) enum Letter {
    /// How many changes the sender has announced, with the last if it is new. The count goes out again at
    /// every beat, so that a node finds out that it has missed one.
    Announced(u64, Option<Change>),
    Link(Signal),
}

impl Letter {
    /// A response's body holds no token, and is what the store has of it anyway. Sealing it would slow
    /// every relayed event.
    fn has_clear_bytes(&self) -> bool {
        matches!(
            self,
            Self::Link(Signal::Part {
                part: Part::Response { .. },
                ..
            })
        )
    }
}

impl Stored {
    fn peers(&self) -> &dyn Peers {
        self.store
            .peers()
            .expect("a store that names another node has peers")
    }

    pub(super) fn post(&self, to: Option<NodeId>, letter: &Letter, bytes: &[u8]) -> Outcome<bool> {
        let (hidden, clear) = if letter.has_clear_bytes() {
            (&[][..], bytes)
        } else {
            (bytes, &[][..])
        };
        let mut secret =
            postcard::to_extend(&(self.peers().node(), to, letter), Vec::with_capacity(256))
                .expect("a letter always serialises");
        secret.extend_from_slice(hidden);
        let mut sealer = lock(&self.sealer);
        self.peers().send(to, sealer.seal(&secret, clear))
    }

    /// Has every other node announce `change` too. With none, it only repeats the count.
    pub(in crate::server) fn broadcast(&self, change: Option<&Change>) {
        let mut announced = lock(&self.announced);
        *announced += u64::from(change.is_some());
        if *announced > 0 && self.store.peers().is_some() {
            drop(self.post(None, &Letter::Announced(*announced, change.cloned()), &[]));
        }
    }
}

struct Listener {
    opener: Opener,
    /// The count of announcements that each node last gave.
    announced: HashMap<NodeId, u64>,
}

pub(super) async fn listen(shared: Weak<Shared>, key: StateKey) {
    let mut listener = Listener {
        opener: Opener::new(&key),
        announced: HashMap::new(),
    };
    let upgrade = || shared.upgrade().map(Server);
    while let Some(next) = upgrade().map(|server| server.stored().peers().receive()) {
        let (Some(message), Some(server)) = (next.await, upgrade()) else {
            return;
        };
        if let Err(cause) = listener.take(&server, &message) {
            tracing::error!("ignored a message from another node: {cause}");
        }
    }
}

impl Listener {
    fn take(&mut self, server: &Server, message: &[u8]) -> Result<(), Unopened> {
        let (secret, clear) = self.opener.open(message)?;
        let ((from, to, letter), hidden): ((NodeId, Option<NodeId>, Letter), _) =
            postcard::take_from_bytes(&secret).map_err(|_| Unopened::Format)?;
        let (node, bytes) = (
            server.stored().peers().node(),
            if letter.has_clear_bytes() {
                clear
            } else {
                hidden
            },
        );
        match letter {
            Letter::Link(signal) if to == Some(node) => server.take_signal(from, signal, bytes),
            Letter::Announced(count, change) if from != node => {
                let known = self.announced.insert(from, count).unwrap_or(0);
                if known + u64::from(change.is_some()) != count {
                    server.each_shard(|shard| shard.endpoint.announce_everything(clock::now()));
                } else if let Some(change) = change {
                    server.announce_here(&change);
                }
            }
            _ => {}
        }
        Ok(())
    }
}
