//! The guesses that an operator can turn on, for clients that name no session.

use std::net::IpAddr;
use std::sync::Arc;

use super::Endpoint;
use crate::server::event::{SessionKey, lowest_key};
use crate::server::gate::{Action, COOKIE, Named};
use crate::server::{Admitted, Carrier, ExchangeId, Fallback, SessionId};

/// An HTTP+SSE session whose stream is attached, sorted so that each guess is one range.
#[derive(Clone, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct Joinable {
    principal: Option<Arc<str>>,
    peer: Option<(IpAddr, Box<str>)>,
    session: SessionKey,
}

impl Endpoint {
    /// Tries the configured fallbacks on a POST that names no session, and notes the result on it.
    pub(super) fn guess_session(&self, request: &mut Admitted) {
        let initialize = matches!(&request.action, Action::Post(post) if post.is_initialize());
        for &fallback in self
            .gate
            .config()
            .fallbacks
            .iter()
            .filter(|fallback| fallback.searches_sessions())
        {
            request.resolution.fallbacks.push(fallback);
            let info = self
                .guess(fallback, request)
                .map(|session| &self.sessions[session].info);
            if let Some(info) = info.filter(|info| !(initialize && info.is_initialized())) {
                (request.resolution.named, request.resolution.fallback) =
                    (Named::Session(info.id), Some(fallback));
                return;
            }
        }
    }

    fn guess(&self, fallback: Fallback, request: &Admitted) -> Option<SessionKey> {
        let principal = request.caller.principal.clone();
        let peer = match fallback {
            Fallback::Cookie => return self.session_in_cookie(request),
            Fallback::Principal if principal.is_some() => None,
            Fallback::Sole => None,
            Fallback::Peer => Some(self.peer_of(request)?),
            Fallback::Principal | Fallback::Adopt => return None,
        };
        let from = Joinable {
            principal,
            peer,
            session: lowest_key(),
        };
        let alike = |other: &&Joinable| {
            other.principal == from.principal && (from.peer.is_none() || other.peer == from.peer)
        };
        let mut candidates = self.joinable.range(&from..).take_while(alike);
        candidates
            .next()
            .filter(|_| candidates.next().is_none())
            .map(|only| only.session)
    }

    fn session_in_cookie(&self, request: &Admitted) -> Option<SessionKey> {
        let cookies = request
            .head
            .all_named("cookie")
            .flat_map(|line| line.split(';'));
        let mut named = cookies
            .filter_map(|cookie| cookie.trim_ascii().strip_prefix(COOKIE)?.strip_prefix('='));
        let id = SessionId::parse(named.next().filter(|_| named.next().is_none())?)?;
        let key = self.session_of(id, &request.caller)?;
        self.sessions[key]
            .shared_stream()
            .and_then(|stream| self.streams[stream].reader)
            .map(|_| key)
    }

    /// Each trusted proxy vouches for the address before it in `X-Forwarded-For`.
    fn peer_of(&self, request: &Admitted) -> Option<(IpAddr, Box<str>)> {
        let mut forwarded: Vec<_> = request
            .head
            .all_named("x-forwarded-for")
            .flat_map(|line| line.split(','))
            .collect();
        let mut address = request.caller.peer?.ip().to_canonical();
        while self.gate.config().trusted_proxies.contains(&address) {
            address = forwarded
                .pop()?
                .trim_ascii()
                .parse::<IpAddr>()
                .ok()?
                .to_canonical();
        }
        Some((
            address,
            request.head.header("user-agent").unwrap_or_default().into(),
        ))
    }

    /// The ID that a new HTTP+SSE session takes from its GET, if it may.
    pub(super) fn adopt(&self, request: &mut Admitted) -> Option<SessionId> {
        if !self.gate.config().fallbacks.contains(&Fallback::Adopt) {
            return None;
        }
        request.resolution.fallbacks.push(Fallback::Adopt);
        let id = request
            .resolution
            .session()
            .filter(|id| !self.by_id.contains_key(id))?;
        let mut query = form_urlencoded::parse(request.head.query().as_bytes());
        let offered = query
            .any(|(name, value)| name == "connection_id" && SessionId::parse(&value) == Some(id));
        (offered && request.resolution.carrier() == Some(Carrier::Query)).then(|| {
            request.resolution.fallback = Some(Fallback::Adopt);
            id
        })
    }

    pub(super) fn become_joinable(
        &mut self,
        request: &Admitted,
        session: SessionKey,
        id: ExchangeId,
    ) {
        let fallbacks = &self.gate.config().fallbacks;
        if fallbacks.contains(&Fallback::Cookie) {
            let secure = if request.head.header("x-forwarded-proto") == Some("https") {
                "; Secure"
            } else {
                ""
            };
            let cookie = format!(
                "{COOKIE}={}; Path=/; HttpOnly; SameSite=Strict{secure}",
                self.sessions[session].info.id
            );
            self.exchanges[id].head_mut().add("set-cookie", cookie);
        }
        if fallbacks
            .iter()
            .any(|fallback| fallback.searches_sessions())
        {
            let entry = Joinable {
                principal: request.caller.principal.clone(),
                peer: self.peer_of(request),
                session,
            };
            self.joinable.insert(entry.clone());
            self.exchanges[id].joinable = Some(Box::new(entry));
        }
    }

    pub(super) fn leave_joinable(&mut self, id: ExchangeId) {
        if let Some(entry) = self.exchanges[id].joinable.take() {
            self.joinable.remove(&entry);
        }
    }
}
