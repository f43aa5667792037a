//! Conversations between two nodes, over a transport that can lose messages. A link delivers every part
//! in order or breaks: parts are numbered, and each node regularly tells the other how many it has sent.

use std::collections::{HashMap, VecDeque};
use std::future::poll_fn;
use std::sync::{Arc, Weak};
use std::task::{Poll, Waker};

use mcp_session_core::Time;
use serde::{Deserialize, Serialize};

use super::Stored;
use super::letters::Letter;
use super::relay::Part;
use crate::clock;
use crate::server::{Server, Shared, lock};
use crate::store::{NodeId, Outcome};

#[derive(Serialize, Deserialize)]
pub(super) enum Signal {
    Part {
        link: u64,
        number: u64,
        part: Part,
    },
    Close(u64),
    /// Each open link, and how many parts have been sent on it.
    Pulse(Vec<(u64, u64)>),
}

pub(super) struct Links {
    open: HashMap<(NodeId, u64), State>,
    /// It starts at random, so that the links that two nodes open to each other have different numbers.
    next: u64,
    accepted: usize,
}

struct State {
    sent: u64,
    received: u64,
    heard: Time,
    /// Each side waits for the other's answer, so this holds one part at most.
    inbox: VecDeque<(Part, Vec<u8>)>,
    is_broken: bool,
    is_finished: bool,
    waker: Waker,
}

/// One end of a link. Dropping it tells the other, unless it was [finished](Self::finish).
pub(super) struct Link {
    stored: Arc<Stored>,
    key: (NodeId, u64),
    is_accepted: bool,
}

impl Links {
    pub(super) fn new() -> Self {
        let [a, b, c, d, e, f, g, ..] = clock::seed();
        Self {
            open: HashMap::new(),
            next: u64::from_le_bytes([a, b, c, d, e, f, g, 0]),
            accepted: 0,
        }
    }

    /// Whether another node waits for a response from this one.
    pub(super) fn is_serving(&self) -> bool {
        self.accepted > 0
    }
}

impl State {
    fn new() -> Self {
        let waker = Waker::noop().clone();
        Self {
            sent: 0,
            received: 0,
            heard: clock::now(),
            inbox: VecDeque::new(),
            is_broken: false,
            is_finished: false,
            waker,
        }
    }

    /// Notes that the peer has sent `count` parts so far.
    fn hear(&mut self, count: u64) -> Option<Waker> {
        self.heard = clock::now();
        (count != self.received).then(|| self.break_off())
    }

    fn break_off(&mut self) -> Waker {
        self.is_broken = true;
        self.waker.clone()
    }
}

impl Stored {
    fn signal(&self, to: NodeId, signal: Signal, bytes: &[u8]) -> Outcome<bool> {
        self.post(Some(to), &Letter::Link(signal), bytes)
    }
}

impl Link {
    pub(super) fn open(stored: &Arc<Stored>, peer: NodeId) -> Self {
        let mut links = lock(&stored.links);
        links.next += 1;
        let key = (peer, links.next);
        links.open.insert(key, State::new());
        Self {
            stored: stored.clone(),
            key,
            is_accepted: false,
        }
    }

    fn with_state<T>(&self, work: impl FnOnce(&mut State) -> T) -> T {
        work(
            lock(&self.stored.links)
                .open
                .get_mut(&self.key)
                .expect("a link's state lasts as long as it does"),
        )
    }

    /// The part goes whether or not the outcome is awaited.
    pub(super) fn send(&self, part: Part, bytes: &[u8]) -> Outcome<bool> {
        // Under the lock, so that no pulse counts a part that it overtakes.
        self.with_state(|state| {
            state.sent += 1;
            self.stored.signal(
                self.key.0,
                Signal::Part {
                    link: self.key.1,
                    number: state.sent,
                    part,
                },
                bytes,
            )
        })
    }

    /// The next part; `None` once the link is broken or closed.
    pub(super) async fn receive(&self) -> Option<(Part, Vec<u8>)> {
        poll_fn(|cx| {
            self.with_state(|state| match state.inbox.pop_front() {
                None if !state.is_broken => {
                    state.waker.clone_from(cx.waker());
                    Poll::Pending
                }
                part => Poll::Ready(part),
            })
        })
        .await
    }

    /// Ends a link whose other end knows that it is over.
    pub(super) fn finish(&self) {
        self.with_state(|state| state.is_finished = true);
    }
}

impl Drop for Link {
    fn drop(&mut self) {
        let mut links = lock(&self.stored.links);
        links.accepted -= usize::from(self.is_accepted);
        if links
            .open
            .remove(&self.key)
            .is_some_and(|state| !state.is_finished)
        {
            drop(
                self.stored
                    .signal(self.key.0, Signal::Close(self.key.1), &[]),
            );
        }
    }
}

impl Server {
    pub(super) fn take_signal(&self, from: NodeId, signal: Signal, bytes: &[u8]) {
        let stored = self.stored();
        let (mut wakers, mut accepted) = (Vec::new(), None);
        let mut links = lock(&stored.links);
        match signal {
            Signal::Part { link, number, part } => {
                let key = (from, link);
                if matches!(part, Part::Request(_)) && !links.open.contains_key(&key) {
                    links.open.insert(key, State::new());
                    links.accepted += 1;
                    accepted = Some(Link {
                        stored: stored.clone(),
                        key,
                        is_accepted: true,
                    });
                }
                if let Some(state) = links.open.get_mut(&key) {
                    state.received += 1;
                    state.hear(number);
                    state
                        .inbox
                        .extend((!state.is_broken).then(|| (part, bytes.to_vec())));
                    wakers.push(state.waker.clone());
                }
            }
            Signal::Close(link) => {
                wakers.extend(links.open.get_mut(&(from, link)).map(State::break_off))
            }
            Signal::Pulse(counts) => {
                let heard = |(link, count)| links.open.get_mut(&(from, link))?.hear(count);
                wakers.extend(counts.into_iter().filter_map(heard));
            }
        }
        drop(links);
        wakers.into_iter().for_each(Waker::wake);
        if let Some(link) = accepted {
            self.executor()
                .spawn(Box::pin(self.clone().serve_relayed(link)));
        }
    }
}

/// The task that sends pulses, and breaks the links to nodes that are dead, silent or out of reach.
pub(super) async fn keep_pulse(shared: Weak<Shared>) {
    let upgrade = || shared.upgrade().map(Server);
    while let Some(beat) = upgrade().map(|server| server.sleep(server.stored().beat())) {
        beat.await;
        let Some(stored) = upgrade().map(|server| server.stored().clone()) else {
            return;
        };
        stored.broadcast(None);
        let (now, term) = (clock::now(), stored.term());
        let pulses: Vec<_> = {
            let (links, mut counts) = (lock(&stored.links), HashMap::<_, Vec<_>>::new());
            for (&(peer, link), state) in &links.open {
                counts.entry(peer).or_default().push((link, state.sent));
            }
            counts
                .into_iter()
                .map(|(peer, counts)| (peer, stored.signal(peer, Signal::Pulse(counts), &[])))
                .collect()
        };
        let mut gone = Vec::new();
        for (peer, delivered) in pulses {
            gone.extend((!delivered.await.unwrap_or(false)).then_some(peer));
        }
        let is_lost = |((peer, _), state): &(&(NodeId, u64), &mut State)| {
            gone.contains(peer) || state.heard + term <= now
        };
        let wakers: Vec<_> = lock(&stored.links)
            .open
            .iter_mut()
            .filter(is_lost)
            .map(|(_, state)| state.break_off())
            .collect();
        wakers.into_iter().for_each(Waker::wake);
    }
}
