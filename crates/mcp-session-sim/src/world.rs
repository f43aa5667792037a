//! Joins the peers to the server, and does each operation until nothing more moves.

use std::time::Duration;

use mcp_session_core::Time;
use mcp_session_core::server::{Action, Caller};

use crate::host::Host;
use crate::ledger::{Ledger, Tally};
use crate::net::{Dial, Dialer, Link};
use crate::op::pick;
use crate::peer::Peer;
use crate::raw::Raw;
use crate::real::Real;
use crate::{Op, Pace, Restart, Setup};

const MAX_PEERS: usize = 6;
/// After this many deadlines in one step of time the clock jumps, as it does for a host that was suspended.
const DEADLINES_PER_STEP: usize = 4;

pub(crate) struct World {
    pub(crate) host: Host,
    pub(crate) ledger: Ledger,
    pub(crate) peers: Vec<Peer>,
    pub(crate) links: Vec<Link>,
    pub(crate) dialer: Dialer,
    socket_bytes: usize,
    split: usize,
    verbose: bool,
}

impl World {
    pub(crate) fn new(setup: &Setup, verbose: bool) -> Self {
        let config = setup.config();
        let ledger = Ledger::new(config.limits.clone(), setup.store);
        Self {
            host: Host::new(config, &ledger),
            ledger,
            peers: Vec::new(),
            links: Vec::new(),
            dialer: Dialer::default(),
            socket_bytes: setup.socket_bytes.unwrap_or(1 << 20).max(1),
            split: setup.split.unwrap_or(usize::MAX).max(1),
            verbose,
        }
    }

    pub(crate) fn play(mut self, ops: &[Op]) -> Tally {
        for &op in ops {
            self.step(op);
        }
        self.wind_down();
        self.ledger.tally
    }

    pub(crate) fn step(&mut self, op: Op) {
        self.trace(format_args!("{op:?}"));
        self.apply(op);
        self.settle();
    }

    pub(crate) fn trace(&self, line: std::fmt::Arguments<'_>) {
        if self.verbose {
            println!("{line:.700}", line = line.to_string().replace("éé", ""));
        }
    }

    fn apply(&mut self, op: Op) -> Option<()> {
        let (ledger, dialer, links) = (&mut self.ledger, &mut self.dialer, 0..self.links.len());
        let peers = 0..self.peers.len();
        match op {
            Op::Open { kind, principal } if peers.len() < MAX_PEERS => {
                ledger
                    .principals
                    .push((principal > 0).then(|| format!("user{principal}")));
                self.peers
                    .push(Peer::open(peers.len(), kind, ledger, dialer));
            }
            Op::Open { .. } => {}
            Op::Call { peer, .. }
            | Op::Listen { peer, .. }
            | Op::Answer { peer, .. }
            | Op::Delete { peer }
            | Op::RestartClient { peer }
            | Op::Impersonate { peer, .. } => {
                self.peers[pick(peers, peer)?].apply(op, ledger, dialer)?
            }
            Op::Cancel { call } => {
                let call = pick(0..ledger.calls.len(), call)?;
                self.peers[ledger.calls[call].peer].cancel(call, ledger, dialer)?;
            }
            Op::Resume {
                stream,
                cursor,
                pace,
            } => {
                let resumable =
                    |peer: usize| self.peers[peer].raw().into_iter().flat_map(Raw::resumable);
                let streams = |peer: usize| resumable(peer).map(move |stream| (peer, stream));
                let (peer, stream) = pick(peers.clone().flat_map(streams), stream)?;
                let mut others = peers.filter(|&other| other != peer);
                let foreign = others
                    .find_map(|other| self.peers[other].raw()?.any_cursor())
                    .map(String::from);
                self.peers[peer]
                    .raw_mut()?
                    .resume(stream, cursor, foreign, pace, ledger, dialer)?;
            }
            Op::SetPace { link, pace } => self.links[pick(links, link)?].pace = pace,
            Op::Deliver { link, bytes } => {
                let slow = |&link: &usize| self.links[link].pace != Pace::Free;
                let link = pick(links.filter(slow), link)?;
                _ = self.upload(link, bytes as usize) || self.download(link, bytes as usize);
            }
            Op::Cut { link } => {
                let link = pick(links, link)?;
                self.close_server_end(link);
                self.close_peer_end(link, Some("reset"));
            }
            Op::HalfOpen { link } => self.close_peer_end(pick(links, link)?, Some("timed out")),
            Op::Advance { millis } => self.advance(Duration::from_millis(millis.into())),
            Op::Restart(how) => self.restart(how),
            _ => self.host.apply(op, ledger)?,
        }
        Some(())
    }

    pub(crate) fn advance(&mut self, span: Duration) {
        let end = self.ledger.now + span;
        for _ in 0..DEADLINES_PER_STEP {
            let Some(deadline) = self.deadline().filter(|&deadline| deadline < end) else {
                break;
            };
            self.ledger.now = deadline;
            self.settle();
        }
        self.ledger.now = end;
        self.settle();
    }

    pub(crate) fn deadline(&self) -> Option<Time> {
        self.peers
            .iter()
            .filter_map(Peer::real)
            .filter_map(Real::deadline)
            .chain(self.host.server.deadline())
            .min()
    }

    fn restart(&mut self, how: Restart) {
        self.ledger.upsets += 1;
        match how {
            Restart::Crash => {}
            Restart::Snapshot => self.host.snapshot_all(&mut self.ledger),
            Restart::Graceful => {
                self.ledger.has_drained = true;
                for call in &mut self.ledger.calls {
                    call.disturbed = true;
                }
                if self.ledger.durable.is_none() {
                    for session in &mut self.ledger.sessions {
                        session.has_ended = true;
                    }
                }
                self.host.is_closing = true;
                self.host.server.endpoint().close(self.ledger.now);
                self.run_server();
                self.host.tend_store(true, &mut self.ledger);
                self.run_server();
                for link in 0..self.links.len() {
                    self.write(link);
                }
            }
        }
        for link in &mut self.links {
            link.server = None;
        }
        self.host.reboot(&mut self.ledger);
    }

    /// Moves everything that is free to move, then checks what must hold whenever the server is at rest.
    pub(crate) fn settle(&mut self) {
        for round in 0.. {
            assert!(
                round < 100_000,
                "the peers and the server never come to rest"
            );
            for real in self.peers.iter_mut().filter_map(Peer::real_mut) {
                real.run(&mut self.ledger, &mut self.dialer);
            }
            let mut moved = self.dial();
            self.run_server();
            moved |= self.host.tend_store(false, &mut self.ledger);
            self.run_server();
            for link in 0..self.links.len() {
                let pace = self.links[link].pace;
                moved |= pace != Pace::SlowWriter && self.upload(link, usize::MAX);
                moved |= self.write(link);
                moved |= pace != Pace::SlowReader && self.download(link, usize::MAX);
            }
            if !moved {
                break;
            }
        }
        for link in self
            .links
            .extract_if(.., |link| link.peer.is_none() && link.server.is_none())
        {
            let [up, down] = link.digests.map(|digest| u64::from(digest.finalize()));
            self.ledger.tally.digest = self.ledger.tally.digest.wrapping_add(up << 32 | down);
        }
        assert!(
            self.deadline()
                .is_none_or(|deadline| deadline > self.ledger.now),
            "a deadline has passed"
        );
        let (stats, limits) = (self.host.server.endpoint().stats(), &self.ledger.limits);
        let ceilings = limits.ceilings();
        assert!(stats.usage.sessions <= ceilings.sessions, "{stats:?}");
        assert!(stats.usage.calls <= ceilings.calls, "{stats:?}");
        assert!(!stats.usage.exceeds_in_bytes(&ceilings), "{stats:?}");
    }

    fn dial(&mut self) -> bool {
        let requests = std::mem::take(&mut self.dialer.requests);
        let any = !requests.is_empty();
        for (id, dial) in requests {
            match (dial, self.links.iter().position(|link| link.id == id)) {
                (Dial::Connect { peer, pace }, _) => self.links.push(Link {
                    id,
                    peer: Some(peer),
                    server: Some(self.host.server.handle_accept(self.ledger.now, None)),
                    up: Vec::new(),
                    down: Vec::new(),
                    pace,
                    writing: false,
                    is_shut: false,
                    digests: Default::default(),
                }),
                (Dial::SetPace(pace), Some(link)) => self.links[link].pace = pace,
                (Dial::Send(bytes), Some(link)) => self.links[link].up.extend(bytes),
                (Dial::Close, Some(link)) => {
                    self.links[link].peer = None;
                    self.close_server_end(link);
                }
                (Dial::Abandon, Some(link)) => {
                    self.links[link].peer = None;
                    self.links[link].up.clear();
                }
                (_, None) => {}
            }
        }
        any
    }

    fn run_server(&mut self) {
        while let Some(action) = self.host.server.poll(self.ledger.now) {
            let mut links = self.links.iter_mut();
            let mut link = |id| links.find(|link| link.server == Some(id));
            match action {
                Action::Write(id) => {
                    link(id).expect("a write to a closed connection").writing = true
                }
                Action::CloseWrite(id) => {
                    link(id).expect("a closed connection was shut").is_shut = true
                }
                Action::Close(id) => link(id).expect("a connection closed twice").server = None,
                Action::Authenticate(id, head) => {
                    let caller = head.bearer_token().map(Caller::new).unwrap_or_default();
                    self.host.server.identify(self.ledger.now, id, caller);
                }
                Action::Event(event) => {
                    self.trace(format_args!("    {event:?}"));
                    self.host.handle_event(event, &mut self.ledger);
                }
                Action::Refused(_) | Action::Resolved { .. } => {}
                other => panic!("nothing asked for {other:?}"),
            }
        }
    }

    /// Moves up to `limit` bytes from the peer's end to the server. Returns whether any were waiting.
    fn upload(&mut self, link: usize, limit: usize) -> bool {
        let Link {
            id,
            server: Some(server),
            ref mut up,
            ref mut digests,
            ..
        } = self.links[link]
        else {
            return false;
        };
        if up.is_empty() {
            return false;
        }
        let bytes: Vec<_> = up.drain(..limit.min(up.len())).collect();
        digests[0].update(&bytes);
        self.trace(format_args!("  {} > {:?}", id.0, Lossy(&bytes)));
        for piece in bytes.chunks(self.split) {
            self.host
                .server
                .handle_input(self.ledger.now, server, piece);
            self.run_server();
        }
        true
    }

    /// Moves the server's output into the socket, as far as it fits. Returns whether any bytes moved.
    fn write(&mut self, link: usize) -> bool {
        let link = &mut self.links[link];
        if !link.writing {
            return false;
        }
        let Some(server) = link.server else {
            return false;
        };
        let output = self.host.server.output(server);
        let len = output.len().min(self.socket_bytes - link.down.len());
        link.down.extend_from_slice(&output[..len]);
        link.digests[1].update(&output[..len]);
        link.writing = len < output.len();
        for start in (0..len).step_by(self.split) {
            self.host
                .server
                .handle_written(self.ledger.now, server, self.split.min(len - start));
            self.run_server();
        }
        len > 0
    }

    /// Moves up to `limit` bytes from the socket to the peer, or tells the peer that the server has closed.
    /// Returns whether it did either.
    fn download(&mut self, link: usize, limit: usize) -> bool {
        let Link {
            id,
            peer: Some(peer),
            server,
            is_shut,
            ref mut down,
            ..
        } = self.links[link]
        else {
            return false;
        };
        if down.is_empty() {
            return (server.is_none() || is_shut)
                .then(|| self.close_peer_end(link, None))
                .is_some();
        }
        let bytes: Vec<_> = down.drain(..limit.min(down.len())).collect();
        self.trace(format_args!("  {} < {:?}", id.0, Lossy(&bytes)));
        for piece in bytes.chunks(self.split) {
            self.peers[peer].handle_data(id, piece, &mut self.ledger, &mut self.dialer);
        }
        true
    }

    pub(crate) fn close_server_end(&mut self, link: usize) {
        if let Some(server) = self.links[link].server.take() {
            self.host.server.handle_close(self.ledger.now, server);
        }
    }

    pub(crate) fn close_peer_end(&mut self, link: usize, fault: Option<&str>) {
        let link = &mut self.links[link];
        link.up.clear();
        if let Some(peer) = link.peer.take() {
            self.ledger.cuts += 1;
            self.peers[peer].handle_closed(link.id, fault, self.ledger.now);
        }
    }
}

struct Lossy<'a>(&'a [u8]);

impl std::fmt::Debug for Lossy<'_> {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        for line in String::from_utf8_lossy(self.0).lines() {
            write!(f, "{line}|")?;
        }
        Ok(())
    }
}
