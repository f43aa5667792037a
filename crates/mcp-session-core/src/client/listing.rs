//! Follows `nextCursor` through the pages of a list.

use std::collections::BTreeSet;

use serde_json::json;

use super::message::items;
use super::{Error, Reply, Request};
use crate::Json;
use crate::json::JsonWriter;

/// A server that makes up a new cursor for every page must not be followed for ever.
const MAX_PAGES: usize = 10_000;

/// Gathers all the pages of `tools/list`, or of any other list, into one result.
///
/// Send [`Self::next_request`] and give its result to [`Self::push`], until there is no request left.
#[derive(Debug)]
pub struct Listing {
    method: String,
    max_bytes: usize,
    state: State,
    pages: Vec<Reply>,
    bytes: usize,
    cursors: BTreeSet<String>,
}

#[derive(Debug, PartialEq, Eq)]
enum State {
    AtStart,
    AtCursor(String),
    Ended,
    /// A cursor came a second time, so the last page may repeat earlier items.
    WentRound,
}

impl Listing {
    /// For a `method` such as `tools/list`. The pages may have `max_bytes` in all.
    pub fn new(method: &str, max_bytes: usize) -> Self {
        Self {
            method: method.into(),
            max_bytes,
            state: State::AtStart,
            pages: Vec::new(),
            bytes: 0,
            cursors: BTreeSet::new(),
        }
    }

    /// The request for the next page, or `None` after the last.
    pub fn next_request(&self) -> Option<Request> {
        let method = self.method.clone();
        match &self.state {
            State::AtStart => Some(Request::new(method, ())),
            State::AtCursor(cursor) => Some(Request::new(method, json!({ "cursor": cursor }))),
            State::Ended | State::WentRound => None,
        }
    }

    /// Takes a page. It fails if the list has grown past its limits.
    pub fn push(&mut self, page: Reply) -> Result<(), Error> {
        self.bytes += page.json().text().len();
        if self.bytes > self.max_bytes || self.pages.len() == MAX_PAGES {
            return Err(Error::BadReply(format!(
                "the list has more than {MAX_PAGES} pages, or {} bytes (`max_message_bytes`)",
                self.max_bytes
            )));
        }
        self.state = match page.json().get("nextCursor").and_then(Json::string) {
            None => State::Ended,
            Some(cursor) if self.cursors.insert(cursor.to_string()) => {
                State::AtCursor(cursor.into())
            }
            Some(_) => State::WentRound,
        };
        self.pages.push(page);
        Ok(())
    }

    /// The first page, with the items of all pages in each of its arrays, and with no `nextCursor`.
    pub fn finish(self) -> Reply {
        let first = self.pages.first().map_or(Json::EMPTY_OBJECT, Reply::json);
        Reply::rewrite(first, |key, value, out| match key {
            "nextCursor" => {}
            _ if value.text().starts_with('[') => {
                out.text("[").text(&self.all_items(key).join(",")).text("]");
            }
            _ => drop(out.text(value.text())),
        })
    }

    fn all_items(&self, key: &str) -> Vec<&str> {
        let mut all = Vec::new();
        for (index, page) in self.pages.iter().enumerate() {
            let mut repeats = BTreeSet::new();
            if self.state == State::WentRound && index + 1 == self.pages.len() {
                repeats.extend(all.iter().copied());
            }
            let listed = page.json().get(key).map(items).unwrap_or_default();
            let texts = listed.into_iter().map(Json::text);
            all.extend(texts.filter(|item| !repeats.contains(item)));
        }
        all
    }
}
