//! Looking for one JSON document at several URLs.

use http::header::LOCATION;
use serde_json::{Map, Value};
use url::Url;

use crate::error::shown;
use crate::fetch::is_temporary;
use crate::{Error, Fetch, Fetched, Network};

const MAX_REDIRECTS: u8 = 3;

/// Tries each URL in turn, and follows redirects under the same rule as any other URL.
#[derive(Debug)]
pub(crate) struct Search {
    document: &'static str,
    urls: Vec<Url>,
    network: Network,
    /// How many of `urls` have been tried.
    tried: usize,
    /// The URL that is being fetched, and how many redirects led to it.
    current: Option<(Url, u8)>,
    /// The first thing that went wrong, other than finding nothing.
    fault: Option<Error>,
}

pub(crate) enum Searched<T> {
    Fetch(Fetch),
    Found(T),
    /// Every URL answered that there is no such document. The error says so.
    Absent(Error),
    Failed(Error),
}

impl Search {
    pub(crate) fn new(document: &'static str, urls: Vec<Url>, network: Network) -> Self {
        Self {
            document,
            urls,
            network,
            tried: 0,
            current: None,
            fault: None,
        }
    }

    /// Goes on to the next URL that may be fetched. This also starts the search.
    pub(crate) fn next<T>(&mut self) -> Searched<T> {
        while let Some(url) = self.urls.get(self.tried).cloned() {
            self.tried += 1;
            if let Some(fetch) = self.get(url, 0) {
                return Searched::Fetch(fetch);
            }
        }
        if let Some(fault) = self.fault.clone() {
            return Searched::Failed(fault);
        }
        let tried: Vec<String> = self.urls.iter().map(shown).collect();
        Searched::Absent(Error::NotFound {
            document: self.document,
            tried: tried.join(" or "),
        })
    }

    pub(crate) fn handle_response<T>(
        &mut self,
        fetched: Fetched,
        parse: impl FnOnce(&[u8]) -> Result<T, Error>,
    ) -> Searched<T> {
        let Some((url, redirects)) = self.current.take() else {
            return self.next();
        };
        match fetched {
            Err(fault) => self.note(fault),
            Ok(response) if is_temporary(response.status()) => {
                self.note(Error::unavailable(&url, response.status()));
            }
            Ok(response) if response.status().is_redirection() && redirects < MAX_REDIRECTS => {
                let target = redirect_target(&url, &response);
                if let Some(fetch) = target.and_then(|target| self.get(target, redirects + 1)) {
                    return Searched::Fetch(fetch);
                }
            }
            // Many sites answer every path with their front page, which is the same as a 404.
            Ok(response) if response.status().is_success() && is_json_object(response.body()) => {
                match parse(response.body()) {
                    Ok(document) => return Searched::Found(document),
                    Err(fault) => self.note(fault),
                }
            }
            Ok(_) => {}
        }
        self.next()
    }

    fn get(&mut self, url: Url, redirects: u8) -> Option<Fetch> {
        match Fetch::get(&url, self.network) {
            Ok(fetch) => {
                self.current = Some((url, redirects));
                Some(fetch)
            }
            Err(fault) => {
                self.note(fault);
                None
            }
        }
    }

    fn note(&mut self, fault: Error) {
        self.fault.get_or_insert(fault);
    }
}

fn redirect_target(from: &Url, response: &http::Response<Vec<u8>>) -> Option<Url> {
    let location = response.headers().get(LOCATION)?.to_str().ok()?;
    from.join(location).ok()
}

fn is_json_object(body: &[u8]) -> bool {
    serde_json::from_slice::<Map<String, Value>>(body).is_ok()
}
