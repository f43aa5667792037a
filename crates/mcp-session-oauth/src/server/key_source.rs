//! Fetching the issuer's keys, and deciding when to.

use std::time::Duration;

use url::Url;

use super::keys::KeySet;
use crate::discovery::{IssuerMetadata, Search, Searched, endpoint, issuer_metadata_urls};
use crate::{Error, Fetch, Fetched, Network, Time};

/// Keys are fetched again at this age, so that one that was withdrawn stops working.
const MAX_AGE: Duration = Duration::from_secs(300);
/// Anyone can send a token with an unknown key. That causes one fetch in this time, after a burst.
const FETCH_INTERVAL: Duration = Duration::from_secs(5);
const FETCH_BURST: u32 = 3;

/// Where the keys are.
#[derive(Debug)]
pub(super) enum Location {
    /// At the URL that this issuer's metadata gives.
    Metadata {
        issuer: String,
        url: Url,
    },
    KeySet(Url),
}

#[derive(Debug)]
pub(super) struct KeySource {
    location: Location,
    state: State,
    fetched_at: Option<Time>,
    has_failed: bool,
    /// When all the fetches so far will have been paid for, at one an interval.
    paid_until: Time,
}

#[derive(Debug)]
enum State {
    Idle,
    Fetching {
        search: Box<Search>,
        is_metadata: bool,
        /// A host that has not answered by then has dropped the request.
        deadline: Time,
    },
}

pub(super) enum Progress {
    Fetch(Fetch),
    Done(Result<KeySet, Error>),
}

impl KeySource {
    pub(super) fn new(location: Location) -> Self {
        Self {
            location,
            state: State::Idle,
            fetched_at: None,
            has_failed: false,
            paid_until: Time::EPOCH,
        }
    }

    pub(super) fn is_stale(&self, now: Time) -> bool {
        self.fetched_at.is_none_or(|at| now - at >= MAX_AGE)
    }

    pub(super) fn is_fetching(&self, now: Time) -> bool {
        matches!(self.state, State::Fetching { deadline, .. } if now < deadline)
    }

    /// Whether the latest fetch failed.
    pub(super) fn has_failed(&self) -> bool {
        self.has_failed
    }

    /// Starts a fetch, unless one is under way or there have been too many.
    pub(super) fn start(&mut self, now: Time) -> Option<Fetch> {
        if self.is_fetching(now) || self.paid_until - now > FETCH_INTERVAL * (FETCH_BURST - 1) {
            return None;
        }
        self.paid_until = self.paid_until.max(now) + FETCH_INTERVAL;
        let progress = match &self.location {
            Location::Metadata { url, .. } => self.search(issuer_metadata_urls(url), true, now),
            Location::KeySet(url) => self.search(vec![url.clone()], false, now),
        };
        match progress {
            Progress::Fetch(fetch) => Some(fetch),
            Progress::Done(_) => None,
        }
    }

    /// `None` if no fetch is under way.
    pub(super) fn handle_response(&mut self, fetched: Fetched, now: Time) -> Option<Progress> {
        let State::Fetching {
            search,
            is_metadata,
            deadline,
        } = &mut self.state
        else {
            return None;
        };
        *deadline = now + Fetch::TIMEOUT;
        let (Location::Metadata { issuer, .. }, true) = (&self.location, *is_metadata) else {
            let searched = search.handle_response(fetched, KeySet::parse);
            return Some(self.follow(searched, now));
        };
        let searched = search.handle_response(fetched, |body| {
            endpoint("jwks_uri", &IssuerMetadata::parse(body, issuer)?.jwks_uri)
        });
        Some(match searched {
            Searched::Fetch(fetch) => Progress::Fetch(fetch),
            Searched::Found(url) => self.search(vec![url], false, now),
            Searched::Absent(error) | Searched::Failed(error) => self.finish(Err(error), now),
        })
    }

    fn search(&mut self, urls: Vec<Url>, is_metadata: bool, now: Time) -> Progress {
        let name = if is_metadata {
            IssuerMetadata::NAME
        } else {
            KeySet::NAME
        };
        // The operator chose the issuer, so it may be on any network.
        let mut search = Box::new(Search::new(name, urls, Network::Loopback));
        let searched = search.next();
        self.state = State::Fetching {
            search,
            is_metadata,
            deadline: now + Fetch::TIMEOUT,
        };
        self.follow(searched, now)
    }

    fn follow(&mut self, searched: Searched<KeySet>, now: Time) -> Progress {
        match searched {
            Searched::Fetch(fetch) => Progress::Fetch(fetch),
            Searched::Found(keys) => self.finish(Ok(keys), now),
            Searched::Absent(error) | Searched::Failed(error) => self.finish(Err(error), now),
        }
    }

    fn finish(&mut self, outcome: Result<KeySet, Error>, now: Time) -> Progress {
        self.state = State::Idle;
        self.has_failed = outcome.is_err();
        if outcome.is_ok() {
            self.fetched_at = Some(now);
        }
        Progress::Done(outcome)
    }
}
