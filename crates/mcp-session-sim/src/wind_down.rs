//! The end of every run: the faults stop, everything must finish, and then everything must be freed.

use std::time::Duration;

use mcp_session_core::server::Usage;

use crate::ledger::Fate;
use crate::peer::Peer;
use crate::real::Real;
use crate::world::World;
use crate::{Ending, Op, Pace, Restart, StoreStep};

/// How many times scripted clients reconnect. A stream needs at most three: one to resume, one after an
/// early close, and one to learn that nothing follows.
const RECONNECTS: usize = 4;
/// How long real clients get to finish. The buffer budget may stay full until a stalled call and its
/// unread output expire, so this is longer than that takes.
const REAL_CLIENTS_TIME: Duration = Duration::from_secs(900);

impl World {
    pub(crate) fn wind_down(&mut self) {
        self.trace(format_args!("The faults stop."));
        self.heal();
        // No time passes here, so a timer cannot make up for a lost wake-up.
        self.reconnect();
        for handler in self.host.handlers.iter().filter(|handler| handler.blocked) {
            let peer = self.peers[self.ledger.calls[handler.index].peer].raw();
            assert!(
                !peer.is_some_and(|peer| peer.is_reading(handler.index)),
                "call {} still waits to send",
                handler.index
            );
        }
        self.finish_handlers();
        self.reconnect();
        for peer in self.peers.iter().filter_map(Peer::raw) {
            peer.check_finished(&self.ledger);
        }
        self.wait_out_grace();
        self.check_scripted_listeners();
        self.check_real_clients();
        self.check_freed();
    }

    fn finish_handlers(&mut self) {
        while !self.host.handlers.is_empty() || self.peers.iter().any(|peer| peer.owes_answers()) {
            while !self.host.handlers.is_empty() {
                self.host
                    .finish(0, Ending::Result { size: 0 }, &mut self.ledger);
            }
            self.settle();
            for peer in 0..self.peers.len() {
                self.step(Op::Answer {
                    peer: peer as u8,
                    refuse: false,
                });
            }
        }
    }

    fn heal(&mut self) {
        self.ledger.healed_at = self.ledger.now;
        for link in 0..self.links.len() {
            self.links[link].pace = Pace::Free;
            if self.links[link].peer.is_none() {
                self.close_server_end(link);
            }
        }
        self.step(Op::Store(StoreStep::Recover));
        if self.host.draining {
            self.step(Op::Restart(Restart::Graceful));
        }
    }

    fn reconnect(&mut self) {
        for _ in 0..RECONNECTS {
            for peer in self.peers.iter_mut().filter_map(Peer::raw_mut) {
                peer.reconnect(&mut self.ledger, &mut self.dialer);
            }
            self.settle();
        }
    }

    /// After a jump of the clock, the server puts off the deadlines that it has missed. One of them may close a
    /// listener for its age, which must not happen in the middle of the next check.
    fn wait_out_grace(&mut self) {
        while let Some(missed) = self.host.server.endpoint().deadline()
            && missed <= self.ledger.now
            && let Some(next) = self.deadline()
        {
            self.advance(next - self.ledger.now);
            self.reconnect();
        }
    }

    fn check_scripted_listeners(&mut self) {
        self.ledger.is_last_word = true;
        for peer in 0..self.peers.len() {
            let Some(raw) = self.peers[peer].raw() else {
                continue;
            };
            let Some(session) = raw.listening_in(&self.ledger) else {
                continue;
            };
            let (before, is_subscribed) = (raw.updates(), raw.is_subscribed());
            assert!(
                !self.ledger.sessions[session].blocked,
                "session {session}'s sender still waits"
            );
            self.host.announce(peer, &mut self.ledger);
            self.settle();
            let heard = self.peers[peer]
                .raw()
                .map_or(0, |raw| raw.updates() - before);
            assert!(
                heard == 1 || heard == 0 && !is_subscribed,
                "a subscriber heard {heard} updates"
            );
            self.host.notify(session, 0, &mut self.ledger);
            self.settle();
            assert!(
                self.has_caught_up(peer, session),
                "session {session} is not live again"
            );
        }
    }

    /// Real clients reconnect on their own timers, so this advances the clock until each has finished.
    fn check_real_clients(&mut self) {
        let give_up = self.ledger.now + REAL_CLIENTS_TIME;
        let listening =
            |world: &Self, peer: usize| world.peers[peer].real()?.listening_in(&world.ledger);
        for peer in 0..self.peers.len() {
            let session = listening(self, peer);
            if let Some(session) = session {
                self.host.notify(session, 0, &mut self.ledger);
            }
            self.settle();
            while self.peers[peer].real().is_some_and(Real::is_busy)
                || session.is_some_and(|session| {
                    listening(self, peer) == Some(session) && !self.has_caught_up(peer, session)
                })
            {
                let next = self.deadline().filter(|&deadline| deadline <= give_up);
                self.advance(
                    next.unwrap_or_else(|| panic!("client {peer} never finishes"))
                        - self.ledger.now,
                );
                self.finish_handlers();
            }
        }
    }

    /// Returns whether a session's latest note has arrived. If it has, this asserts that each earlier note
    /// arrived too, or that the application was told of a gap.
    fn has_caught_up(&self, peer: usize, session: usize) -> bool {
        let facts = &self.ledger.sessions[session];
        let lost = facts
            .notes
            .iter()
            .filter(|fate| **fate == Fate::Sent)
            .count() as u64;
        let is_accounted_for = facts.in_doubt || lost <= facts.missed;
        let has_last = matches!(facts.notes.last(), Some(Fate::Received(_)));
        assert!(
            is_accounted_for || !has_last,
            "session {session} lost {lost} notes in silence"
        );
        // A real client may have had no listener when the note was sent.
        has_last || is_accounted_for && self.peers[peer].real().is_some()
    }

    fn check_freed(&mut self) {
        self.trace(format_args!("Everyone leaves."));
        for real in self.peers.iter_mut().filter_map(Peer::real_mut) {
            real.close(&mut self.ledger);
        }
        self.settle();
        for link in 0..self.links.len() {
            self.close_server_end(link);
            self.close_peer_end(link, None);
        }
        self.settle();
        let limits = self.ledger.limits.clone();
        for span in [
            limits.input_timeout,
            limits.replay_time,
            limits.idle_session_timeout * 2,
        ] {
            self.finish_handlers();
            self.advance(span + Duration::from_secs(1));
            // After a jump of the clock, the server leaves a little time for input that may be waiting.
            self.advance(Duration::from_secs(2));
        }
        let stats = self.host.server.endpoint().stats();
        assert_eq!(
            (stats.usage, stats.streams, stats.exchanges),
            (Usage::default(), 0, 0),
            "not freed"
        );
        assert_eq!(self.deadline(), None);
        assert!(
            self.host.asks.is_empty(),
            "a request to a client had no outcome"
        );
        assert!(
            self.host
                .store
                .expiries
                .values()
                .all(|&expiry| expiry <= self.ledger.now),
            "an ended session is still in the store"
        );
        self.ledger.tally.resumes += stats.resumes;
    }
}
