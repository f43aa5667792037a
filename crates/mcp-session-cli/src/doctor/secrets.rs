//! Keeps credentials out of a report, even where a server quotes them back.

use std::collections::BTreeMap;

use mcp_session_core::mask;
use url::Url;

/// Replacing shorter values would garble ordinary words and numbers.
const SHORTEST_SECRET: usize = 6;

/// The credentials that were sent or received, each with the text that stands for it.
#[derive(Clone, Default)]
pub(super) struct Secrets(BTreeMap<String, String>);

impl Secrets {
    pub(super) fn add_header(&mut self, name: &str, value: &str) {
        let masked = mask::header(name, value);
        if masked == value || name.eq_ignore_ascii_case("location") {
            return;
        }
        if name.eq_ignore_ascii_case("set-cookie") {
            let cookie = value.split(';').next().unwrap_or_default();
            self.add(cookie.split_once('=').unwrap_or_default().1, "…");
            return;
        }
        for word in value.split([' ', ';', '=']) {
            if !masked.contains(word) {
                self.add(word, "…");
            }
        }
        self.add(value, &masked);
    }

    pub(super) fn add_url(&mut self, url: &Url) {
        let masked = mask::url(url.as_str());
        for part in url.as_str().split(['/', '?', '&', '=', ':', '@', '#']) {
            if !masked.contains(part) {
                self.add(part, "…");
            }
        }
        for (_, decoded) in url.query_pairs() {
            self.add(&decoded, "…");
        }
    }

    fn add(&mut self, secret: &str, replacement: &str) {
        if secret.len() >= SHORTEST_SECRET {
            self.0.insert(secret.to_owned(), replacement.to_owned());
        }
    }

    /// `text` without secrets, and without characters that a terminal would obey.
    pub(super) fn scrub(&self, text: &str) -> String {
        // One secret can hold another, so the longest goes first.
        let mut secrets: Vec<_> = self.0.iter().collect();
        secrets.sort_by_key(|(secret, _)| std::cmp::Reverse(secret.len()));
        let mut text = text.to_owned();
        for (secret, replacement) in secrets {
            text = text.replace(secret, replacement);
        }
        text.replace(char::is_control, " ")
    }
}
