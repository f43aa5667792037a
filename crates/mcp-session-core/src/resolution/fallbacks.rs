//! The guesses that an operator can turn on, for clients that name no session.

use std::collections::{BTreeMap, BTreeSet};
use std::fmt;
use std::net::IpAddr;

use super::{Id, Request};

/// The cookie that [`Fallback::Cookie`] sets and reads.
const COOKIE: &str = "mcp_session";

/// A guess that joins a POST which names no session to an HTTP+SSE session whose stream is attached.
///
/// A wrong guess lets one client act in another's session, so each is off until it is named. Each
/// considers only sessions of the same principal, and picks none of several.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Fallback {
    /// The session named by the cookie that was set when the stream opened.
    Cookie,
    /// The authenticated principal's only session.
    Principal,
    /// The only session.
    Sole,
    /// The only session from this IP address and `User-Agent`.
    Peer,
    /// On `GET ?connection_id=ID`, the client's own ID becomes the new session's.
    Adopt,
}

impl Fallback {
    /// The whole chain, for a server that has one user or authenticates everyone.
    pub const ALL: [Self; 5] = [
        Self::Cookie,
        Self::Principal,
        Self::Sole,
        Self::Peer,
        Self::Adopt,
    ];

    /// Whether it looks among all sessions, which must then be in one table.
    pub fn searches_sessions(self) -> bool {
        self != Self::Adopt
    }
}

impl std::str::FromStr for Fallback {
    type Err = &'static str;

    fn from_str(name: &str) -> Result<Self, Self::Err> {
        Self::ALL
            .into_iter()
            .find(|fallback| format!("{fallback:?}").eq_ignore_ascii_case(name))
            .ok_or("expected cookie, principal, sole, peer or adopt")
    }
}

/// The guesses that a host allows. The default allows none.
#[derive(Clone, Copy, Debug, Default)]
pub struct Fallbacks<'a> {
    /// The fallbacks to try, in order.
    pub enabled: &'a [Fallback],
    /// The proxies whose `X-Forwarded-For` counts for [`Fallback::Peer`].
    pub trusted_proxies: &'a [IpAddr],
}

impl Fallbacks<'_> {
    /// The `Set-Cookie` value for the response to a GET that attaches the stream of the HTTP+SSE session `id`.
    pub fn cookie(&self, id: &impl Id, request: &impl Request) -> Option<String> {
        if !self.enabled.contains(&Fallback::Cookie) {
            return None;
        }
        let mut cookie = format!("{COOKIE}={id}; Path=/; HttpOnly; SameSite=Strict");
        if request.header("x-forwarded-proto") == Some("https") {
            cookie.push_str("; Secure");
        }
        Some(cookie)
    }

    /// The session that one fallback picks for `request`.
    pub(super) fn guess<I: Id>(
        &self,
        fallback: Fallback,
        request: &impl Request,
        streams: &OpenStreams<I>,
    ) -> Option<I> {
        let principal = request.principal();
        match fallback {
            Fallback::Cookie => in_cookie(request).filter(|id| streams.clients.contains_key(id)),
            Fallback::Principal => streams.only(Some(principal?), None),
            Fallback::Sole => streams.only(principal, None),
            Fallback::Peer => streams.only(principal, Some(self.peer(request)?)),
            Fallback::Adopt => None,
        }
    }

    fn peer(&self, request: &impl Request) -> Option<Peer> {
        Some(Peer {
            address: client_address(request, self.trusted_proxies)?,
            user_agent: request.header("user-agent").unwrap_or_default().into(),
        })
    }
}

/// The address of the client that sent `request`. Each trusted proxy vouches for the address before it in
/// `X-Forwarded-For`.
pub fn client_address(request: &impl Request, trusted_proxies: &[IpAddr]) -> Option<IpAddr> {
    let mut address = request.peer()?.to_canonical();
    if !trusted_proxies.contains(&address) {
        return Some(address);
    }
    let lines = request.headers("x-forwarded-for");
    let mut forwarded: Vec<&str> = lines.flat_map(|line| line.split(',')).collect();
    while trusted_proxies.contains(&address) {
        let vouched_for: IpAddr = forwarded.pop()?.trim_ascii().parse().ok()?;
        address = vouched_for.to_canonical();
    }
    Some(address)
}

/// The session in our cookie, unless the request has several.
fn in_cookie<I: Id>(request: &impl Request) -> Option<I> {
    let values = request
        .headers("cookie")
        .flat_map(|line| line.split(';'))
        .filter_map(|cookie| cookie.trim_ascii().strip_prefix(COOKIE)?.strip_prefix('='));
    I::parse(only_item(values)?)
}

fn only_item<T>(mut items: impl Iterator<Item = T>) -> Option<T> {
    match (items.next(), items.next()) {
        (Some(only), None) => Some(only),
        _ => None,
    }
}

#[derive(Clone, PartialEq, Eq, PartialOrd, Ord)]
struct Peer {
    address: IpAddr,
    user_agent: Box<str>,
}

/// Who opened a stream. The order of the fields makes each guess one range of a sorted set.
#[derive(Clone, PartialEq, Eq, PartialOrd, Ord)]
struct Client {
    principal: Option<Box<str>>,
    peer: Option<Peer>,
}

/// The HTTP+SSE sessions whose stream is attached. A guess takes the same time however many there are.
pub struct OpenStreams<I> {
    clients: BTreeMap<I, Client>,
    /// No entry's ID is `None`. That value only marks where a range starts.
    by_client: BTreeSet<(Client, Option<I>)>,
}

impl<I> Default for OpenStreams<I> {
    fn default() -> Self {
        Self {
            clients: BTreeMap::new(),
            by_client: BTreeSet::new(),
        }
    }
}

impl<I: Id> OpenStreams<I> {
    /// Notes that `request` has attached the stream of the session `id`, in place of any earlier one.
    pub fn insert(&mut self, id: I, request: &impl Request, fallbacks: Fallbacks<'_>) {
        self.remove(&id);
        let client = Client {
            principal: request.principal().map(Box::from),
            peer: fallbacks.peer(request),
        };
        self.by_client.insert((client.clone(), Some(id.clone())));
        self.clients.insert(id, client);
    }

    /// Notes that the stream of the session `id` has closed.
    pub fn remove(&mut self, id: &I) {
        if let Some(client) = self.clients.remove(id) {
            self.by_client.remove(&(client, Some(id.clone())));
        }
    }

    /// The only session of `principal`, or its only one from `peer` if that is given.
    fn only(&self, principal: Option<&str>, peer: Option<Peer>) -> Option<I> {
        let wanted = Client {
            principal: principal.map(Box::from),
            peer,
        };
        let fits = |client: &Client| {
            let peer_fits = wanted.peer.is_none() || client.peer == wanted.peer;
            client.principal == wanted.principal && peer_fits
        };
        let from_wanted = self.by_client.range((wanted.clone(), None)..);
        let (_, id) = only_item(from_wanted.take_while(|(client, _)| fits(client)))?;
        id.clone()
    }
}

/// IDs are credentials, so they are left out.
impl<I> fmt::Debug for OpenStreams<I> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "OpenStreams({})", self.clients.len())
    }
}
