//! The two steps from a request to its session, and the record of what they tried.

use std::fmt;

use smallvec::SmallVec;

use super::carriers::{Named, query_values};
use super::{AmbiguousQuery, Carrier, Fallback, Fallbacks, Id, Request, SessionTable};
use crate::session_id::SessionId;

/// What a request gets.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Decision<I> {
    /// It belongs to this live session.
    Session(I),
    /// It names a session that is unknown, has ended or is another principal's. Answer 404, in the same words
    /// for all three, so that nobody learns whether another's session exists.
    Unknown,
    /// It names no session, and none was guessed. An `initialize` opens one. Any other POST can be served on
    /// its own response.
    Unnamed,
    /// It is a GET that opens a new HTTP+SSE session.
    OpenHttpSse {
        /// The ID that the client chose for it, under [`Fallback::Adopt`].
        adopted: Option<I>,
    },
}

/// How a request's session was looked for. `Display` tells the story, without the ID.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Resolution<I = SessionId> {
    named: Named<I>,
    carriers_tried: SmallVec<[Carrier; 8]>,
    fallbacks_tried: SmallVec<[Fallback; 8]>,
    fallback: Option<Fallback>,
}

/// The resolution of a request that can have no session, such as one at 2026-07-28.
impl<I> Default for Resolution<I> {
    fn default() -> Self {
        Self {
            named: Named::Nothing,
            carriers_tried: SmallVec::new(),
            fallbacks_tried: SmallVec::new(),
            fallback: None,
        }
    }
}

impl<I: Id> Resolution<I> {
    /// The first step: tries `carriers` in order, until one is present.
    pub fn read(carriers: &[Carrier], request: &impl Request) -> Result<Self, AmbiguousQuery> {
        let mut resolution = Self::default();
        for &carrier in carriers {
            resolution.carriers_tried.push(carrier);
            resolution.named = carrier.read(request)?;
            if !resolution.names_nothing() {
                break;
            }
        }
        Ok(resolution)
    }

    /// The second step: looks the session up, and tries the fallbacks if the request named none.
    pub fn decide(
        &mut self,
        request: &impl Request,
        sessions: &impl SessionTable<I>,
        fallbacks: Fallbacks<'_>,
    ) -> Decision<I> {
        if self.names_nothing() && request.method() == "POST" {
            self.guess(request, sessions, fallbacks);
        }
        if let Named::Session(id) = &self.named
            && sessions
                .get(id)
                .is_some_and(|session| session.admits(request))
        {
            return Decision::Session(id.clone());
        }
        // An `EventSource` gives up for good on an error, so it gets a fresh session. It cannot send headers, so
        // a GET with `Mcp-Session-Id` is from a client that knows what to do with a 404.
        if request.method() == "GET" && self.carrier() != Some(Carrier::SessionHeader) {
            let adopted = self.adopt(request, sessions, fallbacks);
            return Decision::OpenHttpSse { adopted };
        }
        if self.names_nothing() {
            Decision::Unnamed
        } else {
            Decision::Unknown
        }
    }

    fn guess(
        &mut self,
        request: &impl Request,
        sessions: &impl SessionTable<I>,
        fallbacks: Fallbacks<'_>,
    ) {
        self.fallbacks_tried.clear();
        for &fallback in fallbacks.enabled {
            if !fallback.searches_sessions() {
                continue;
            }
            self.fallbacks_tried.push(fallback);
            let Some(id) = fallbacks.guess(fallback, request, sessions.open_streams()) else {
                continue;
            };
            let Some(session) = sessions.get(&id) else {
                continue;
            };
            // An `initialize` for a session that has had one is more likely from a second client.
            let is_second_client = request.is_initialize() && session.is_initialized;
            if session.admits(request) && !is_second_client {
                self.named = Named::Session(id);
                self.fallback = Some(fallback);
                return;
            }
        }
    }

    /// The ID that a new HTTP+SSE session takes from its GET, if it may.
    fn adopt(
        &mut self,
        request: &impl Request,
        sessions: &impl SessionTable<I>,
        fallbacks: Fallbacks<'_>,
    ) -> Option<I> {
        if !fallbacks.enabled.contains(&Fallback::Adopt) {
            return None;
        }
        self.fallbacks_tried = SmallVec::from_slice(&[Fallback::Adopt]);
        let id = self.session()?;
        let mut offers = query_values(request.query(), "connection_id");
        let is_offered = offers.any(|offer| I::parse(&offer).as_ref() == Some(&id));
        let is_free = sessions.get(&id).is_none();
        if self.carrier() != Some(Carrier::Query) || !is_offered || !is_free {
            return None;
        }
        self.fallback = Some(Fallback::Adopt);
        Some(id)
    }

    /// The session that was named or guessed. It may not exist.
    pub fn session(&self) -> Option<I> {
        match &self.named {
            Named::Session(id) => Some(id.clone()),
            Named::Nothing | Named::Invalid => None,
        }
    }
}

impl<I> Resolution<I> {
    /// Whether no carrier was present, and no session has been guessed.
    pub fn names_nothing(&self) -> bool {
        matches!(self.named, Named::Nothing)
    }

    /// The carriers that were tried, in order.
    pub fn carriers_tried(&self) -> &[Carrier] {
        &self.carriers_tried
    }

    /// The carrier that decided.
    pub fn carrier(&self) -> Option<Carrier> {
        let was_guessed = self.fallback.is_some_and(Fallback::searches_sessions);
        if self.names_nothing() || was_guessed {
            return None;
        }
        self.carriers_tried.last().copied()
    }

    /// The fallback that decided.
    pub fn fallback(&self) -> Option<Fallback> {
        self.fallback
    }
}

impl<I> fmt::Display for Resolution<I> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match (self.fallback, self.carrier()) {
            (Some(fallback), _) => write!(f, "by the fallback {fallback:?}")?,
            (None, Some(carrier)) => write!(f, "by {carrier:?}")?,
            (None, None) => f.write_str("none")?,
        }
        let (carriers, fallbacks) = (&self.carriers_tried, &self.fallbacks_tried);
        write!(f, " (tried {carriers:?}, then {fallbacks:?})")
    }
}
