//! Relayed requests and their responses, over a transport that can lose messages.
//!
//! A link carries one request to a session's owner, and its response back. It delivers every frame in order,
//! or it breaks: frames are counted, and heartbeats repeat the count. Each piece of a request or response is
//! sent only once the one before has been taken, so a slow client holds up its sender as it would on one node.

use std::collections::{BTreeMap, VecDeque};
use std::time::Duration;

use super::wire::{self, Frame, Header, Kind, Message, Outbox, Side};
use super::{NodeId, lease};
use crate::Time;

const PIECE_BYTES: usize = 256 * 1024;

/// Names one end of a link.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct LinkId {
    peer: NodeId,
    side: Side,
    number: u64,
}

/// A part of a response.
#[derive(Clone, Default, PartialEq, Eq)]
pub struct Piece {
    /// The [status and headers](crate::server::ResponseHead::to_relayed). It is empty in all pieces but the first.
    pub head: Vec<u8>,
    /// The next bytes of the body.
    pub body: Vec<u8>,
    /// The response ends here, and the link with it.
    pub is_last: bool,
}

impl std::fmt::Debug for Piece {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "Piece({} bytes, {})", self.body.len(), self.is_last)
    }
}

/// What has happened on a link.
#[derive(Clone, PartialEq, Eq)]
pub enum LinkEvent {
    /// To the owner: a request has arrived. [Respond](Links::respond) or [decline](Links::decline).
    Request(Vec<u8>),
    /// To the owner: the relay has taken all of the response so far.
    Writable,
    /// To the owner: the last piece of the response has been sent, and the link has ended.
    Finished,
    /// To the relay: a part of the response. [Ask for more](Links::ask_for_more) once it has been passed on.
    Response(Piece),
    /// To either: the link has ended before the response did.
    Failed(Failure),
}

impl std::fmt::Debug for LinkEvent {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        match self {
            Self::Request(bytes) => write!(f, "Request({} bytes)", bytes.len()),
            Self::Writable => f.write_str("Writable"),
            Self::Finished => f.write_str("Finished"),
            Self::Response(piece) => piece.fmt(f),
            Self::Failed(failure) => failure.fmt(f),
        }
    }
}

/// Why a link ended early.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Failure {
    /// The request did not arrive, so it can be sent again.
    NotDelivered,
    /// The peer did not run the request, so it can be sent again.
    Declined,
    /// The request may have run.
    Broken,
}

/// What the transport knows of a message that it was given.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Delivery {
    /// It has gone out. It may still be lost.
    Sent,
    /// It surely reached nobody.
    Unreachable,
    /// The transport failed, before or after it went out.
    Unknown,
}

struct Link {
    state: State,
    sent: u64,
    received: u64,
    heard_at: Time,
}

enum State {
    /// The relay has pieces of the request left, so it cannot have run.
    SendingRequest(Unsent),
    ReceivingResponse,
    ReceivingRequest(Vec<u8>),
    /// The owner's host has the turn.
    AwaitingResponse,
    /// The owner waits until the relay has taken a piece.
    SendingResponse(Unsent),
}

/// A request, or a part of a response, that is being sent in pieces.
struct Unsent {
    whole: Piece,
    offset: usize,
}

#[derive(Debug, Default)]
struct Peer {
    outbox: Outbox,
    heard_at: Option<Time>,
}

/// All of one node's links. After every input or command, drain [`Self::poll_event`] and [`Self::poll_message`].
pub struct Links {
    links: BTreeMap<LinkId, Link>,
    peers: BTreeMap<NodeId, Peer>,
    opened: u64,
    term: Duration,
    events: VecDeque<(LinkId, LinkEvent)>,
}

impl Links {
    /// A link breaks once its peer has been silent for `term`, the length of a lease.
    pub fn new(term: Duration) -> Self {
        Self {
            links: BTreeMap::new(),
            peers: BTreeMap::new(),
            opened: 0,
            term,
            events: VecDeque::new(),
        }
    }

    /// How often to call [`Self::handle_heartbeat`].
    pub fn heartbeat_interval(&self) -> Duration {
        lease::interval(self.term)
    }

    /// Whether `peer` was heard from so lately that it cannot have lost its sessions through a stall.
    pub fn is_alive(&self, now: Time, peer: NodeId) -> bool {
        let heard_at = self.peers.get(&peer).and_then(|peer| peer.heard_at);
        heard_at.is_some_and(|heard_at| now < heard_at + self.heartbeat_interval())
    }

    /// Whether another node still waits for a response or a message from this one.
    pub fn is_serving(&self) -> bool {
        self.links.keys().any(|id| id.side == Side::Owner)
            || self.peers.values().any(|peer| !peer.outbox.is_empty())
    }

    /// Whether [`Self::poll_message`] has something to give.
    pub fn has_message(&self) -> bool {
        self.peers.values().any(|peer| peer.outbox.can_send())
    }

    /// Changes the term that [`Self::new`] was given.
    pub fn set_term(&mut self, term: Duration) {
        self.term = term;
    }

    /// Sends a request to the node that owns its session.
    pub fn open(&mut self, now: Time, owner: NodeId, request: Vec<u8>) -> LinkId {
        self.opened += 1;
        let id = LinkId {
            peer: owner,
            side: Side::Relay,
            number: self.opened,
        };
        let whole = Piece {
            head: Vec::new(),
            body: request,
            is_last: true,
        };
        let state = State::SendingRequest(Unsent { whole, offset: 0 });
        self.links.insert(id, Link::new(now, state));
        self.send_piece(id);
        id
    }

    /// Lets the owner send the next part of the response.
    pub fn ask_for_more(&mut self, id: LinkId) {
        self.send_signal(id, Kind::More);
    }

    /// Sends a part of the response. Wait for [`LinkEvent::Writable`] before the next: one that comes
    /// sooner breaks the link.
    pub fn respond(&mut self, id: LinkId, whole: Piece) {
        let Some(link) = self.links.get_mut(&id) else {
            return;
        };
        if !matches!(link.state, State::AwaitingResponse) {
            return self.break_off(id);
        }
        link.state = State::SendingResponse(Unsent { whole, offset: 0 });
        self.send_piece(id);
    }

    /// Says that the request has not run and will not, and ends the link.
    pub fn decline(&mut self, id: LinkId) {
        self.send_signal(id, Kind::Declined);
        self.links.remove(&id);
    }

    /// Ends a link early, and tells the peer.
    pub fn close(&mut self, id: LinkId) {
        self.send_signal(id, Kind::Close);
        self.links.remove(&id);
    }

    /// Takes the two parts of a [`Message`] from a peer.
    pub fn handle_message(&mut self, now: Time, from: NodeId, secret: &[u8], clear: &[u8]) {
        self.peers.entry(from).or_default().heard_at = Some(now);
        for frame in wire::frames(secret, clear) {
            let id = LinkId {
                peer: from,
                side: frame.header.side.other(),
                number: frame.header.link,
            };
            self.handle_frame(now, id, frame);
        }
    }

    /// Takes the outcome of the last message for a peer. The next one waits for this.
    pub fn handle_delivery(&mut self, to: NodeId, delivery: Delivery) {
        let Some(peer) = self.peers.get_mut(&to) else {
            return;
        };
        let in_message = peer.outbox.handle_sent();
        if delivery == Delivery::Sent {
            return;
        }
        peer.heard_at = None;
        let mut undelivered = peer.outbox.clear();
        if delivery == Delivery::Unreachable {
            undelivered.extend(in_message);
        }
        for number in undelivered {
            let id = LinkId {
                peer: to,
                side: Side::Relay,
                number,
            };
            if self.links.remove(&id).is_some() {
                let failed = LinkEvent::Failed(Failure::NotDelivered);
                self.events.push_back((id, failed));
            }
        }
        // If the peer lives, its next heartbeat finds these links gone.
        for id in Vec::from_iter(self.links.keys().copied().filter(|id| id.peer == to)) {
            self.fail(id);
        }
    }

    /// Sends a heartbeat on each link, and breaks those whose peer has been silent for too long.
    pub fn handle_heartbeat(&mut self, now: Time) {
        for id in Vec::from_iter(self.links.keys().copied()) {
            if now >= self.links[&id].heard_at + self.term {
                self.break_off(id);
            } else {
                self.send_signal(id, Kind::Heartbeat);
            }
        }
        self.peers.retain(|_, peer| {
            let is_recent = peer.heard_at.is_some_and(|heard| now < heard + self.term);
            is_recent || !peer.outbox.is_empty()
        });
    }

    /// The next thing for the host to act on.
    pub fn poll_event(&mut self) -> Option<(LinkId, LinkEvent)> {
        self.events.pop_front()
    }

    /// The next message to send. Give its outcome to [`Self::handle_delivery`].
    pub fn poll_message(&mut self) -> Option<(NodeId, Message)> {
        self.peers
            .iter_mut()
            .find_map(|(&to, peer)| Some((to, peer.outbox.take_next()?)))
    }

    fn handle_frame(&mut self, now: Time, id: LinkId, frame: Frame<'_>) {
        let Header { kind, count, .. } = frame.header;
        if matches!(kind, Kind::Request { .. }) && count == 1 {
            let state = State::ReceivingRequest(Vec::new());
            self.links.insert(id, Link::new(now, state));
        }
        let Some(link) = self.links.get_mut(&id) else {
            if kind == Kind::Heartbeat {
                self.send_close(id);
            }
            return;
        };
        link.heard_at = now;
        if kind != Kind::Heartbeat {
            link.received += 1;
        }
        match (kind, &mut link.state) {
            (Kind::Close, _) => self.fail(id),
            _ if count != link.received => self.break_off(id),
            (Kind::Heartbeat, _) => {}
            (Kind::Request { is_last }, State::ReceivingRequest(request)) => {
                request.extend_from_slice(frame.secret);
                if is_last {
                    let request = LinkEvent::Request(std::mem::take(request));
                    link.state = State::AwaitingResponse;
                    self.events.push_back((id, request));
                } else {
                    self.send_signal(id, Kind::More);
                }
            }
            (Kind::Response { is_last }, State::ReceivingResponse) => {
                let piece = Piece {
                    head: frame.secret.to_vec(),
                    body: frame.clear.to_vec(),
                    is_last,
                };
                self.events.push_back((id, LinkEvent::Response(piece)));
                if is_last {
                    self.links.remove(&id);
                }
            }
            (Kind::More, State::SendingResponse(unsent)) if unsent.is_empty() => {
                link.state = State::AwaitingResponse;
                self.events.push_back((id, LinkEvent::Writable));
            }
            (Kind::More, State::SendingRequest(_) | State::SendingResponse(_)) => {
                self.send_piece(id);
            }
            (Kind::Declined, State::ReceivingResponse) => {
                self.links.remove(&id);
                let failed = LinkEvent::Failed(Failure::Declined);
                self.events.push_back((id, failed));
            }
            _ => self.break_off(id),
        }
    }

    /// Sends the next piece of what the link is sending.
    fn send_piece(&mut self, id: LinkId) {
        let Some(link) = self.links.get_mut(&id) else {
            return;
        };
        let (State::SendingRequest(unsent) | State::SendingResponse(unsent)) = &mut link.state
        else {
            return;
        };
        let head = std::mem::take(&mut unsent.whole.head);
        let start = unsent.offset;
        unsent.offset = unsent.whole.body.len().min(start + PIECE_BYTES);
        let bytes = &unsent.whole.body[start..unsent.offset];
        let is_last = unsent.whole.is_last && unsent.is_empty();
        let (kind, secret, clear) = match id.side {
            Side::Relay => (Kind::Request { is_last }, bytes, &[][..]),
            Side::Owner => (Kind::Response { is_last }, &head[..], bytes),
        };
        link.sent += 1;
        self.peers.entry(id.peer).or_default().outbox.push(Frame {
            header: id.header(link.sent, kind),
            secret,
            clear,
        });
        match id.side {
            Side::Relay if is_last => link.state = State::ReceivingResponse,
            Side::Owner if is_last => {
                self.links.remove(&id);
                self.events.push_back((id, LinkEvent::Finished));
            }
            Side::Relay | Side::Owner => {}
        }
    }

    /// Sends a frame that has no bytes, if the link is open.
    fn send_signal(&mut self, id: LinkId, kind: Kind) {
        let Some(link) = self.links.get_mut(&id) else {
            return;
        };
        if kind != Kind::Heartbeat {
            link.sent += 1;
        }
        let header = id.header(link.sent, kind);
        self.send_header(id.peer, header);
    }

    /// Tells the peer that a link is gone. That needs no count.
    fn send_close(&mut self, id: LinkId) {
        self.send_header(id.peer, id.header(0, Kind::Close));
    }

    fn send_header(&mut self, to: NodeId, header: Header) {
        self.peers.entry(to).or_default().outbox.push(Frame {
            header,
            secret: &[],
            clear: &[],
        });
    }

    /// Ends a link that cannot go on, and tells both the peer and the host.
    fn break_off(&mut self, id: LinkId) {
        self.send_close(id);
        self.fail(id);
    }

    fn fail(&mut self, id: LinkId) {
        let failure = match self.links.remove(&id).map(|link| link.state) {
            // The host has not heard of a link whose request is still arriving.
            None | Some(State::ReceivingRequest(_)) => return,
            Some(State::SendingRequest(_)) => Failure::NotDelivered,
            Some(_) => Failure::Broken,
        };
        self.events.push_back((id, LinkEvent::Failed(failure)));
    }
}

impl std::fmt::Debug for Links {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("Links")
            .field("open", &self.links.len())
            .finish_non_exhaustive()
    }
}

impl LinkId {
    fn header(self, count: u64, kind: Kind) -> Header {
        Header {
            side: self.side,
            link: self.number,
            count,
            kind,
        }
    }
}

impl Link {
    fn new(now: Time, state: State) -> Self {
        Self {
            state,
            sent: 0,
            received: 0,
            heard_at: now,
        }
    }
}

impl Unsent {
    fn is_empty(&self) -> bool {
        self.offset == self.whole.body.len()
    }
}
