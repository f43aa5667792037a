//! Connections, as two buffers whose bytes move when the schedule lets them.

use mcp_session_core::server::ConnectionId;

use crate::Pace;

/// Names a connection for as long as the run lasts.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct LinkId(pub(crate) usize);

pub(crate) struct Link {
    pub(crate) id: LinkId,
    /// The peer's index, or `None` once the peer's end has closed.
    pub(crate) peer: Option<usize>,
    /// The server's ID for the connection, or `None` once the server's end has closed.
    pub(crate) server: Option<ConnectionId>,
    pub(crate) up: Vec<u8>,
    pub(crate) down: Vec<u8>,
    pub(crate) pace: Pace,
    /// The server has asked for a write, and has output left.
    pub(crate) writing: bool,
    /// The server has shut its writing side.
    pub(crate) is_shut: bool,
    pub(crate) digests: [crc32fast::Hasher; 2],
}

/// What peers have asked of the network.
#[derive(Default)]
pub(crate) struct Dialer {
    pub(crate) requests: Vec<(LinkId, Dial)>,
    links: usize,
}

pub(crate) enum Dial {
    Connect {
        peer: usize,
        pace: Pace,
    },
    SetPace(Pace),
    Send(Vec<u8>),
    Close,
    /// Closes the peer's end without the server seeing it.
    Abandon,
}

impl Dialer {
    pub(crate) fn connect(&mut self, peer: usize, pace: Pace) -> LinkId {
        self.links += 1;
        self.requests
            .push((LinkId(self.links), Dial::Connect { peer, pace }));
        LinkId(self.links)
    }

    pub(crate) fn request(&mut self, link: LinkId, dial: Dial) {
        self.requests.push((link, dial));
    }
}
