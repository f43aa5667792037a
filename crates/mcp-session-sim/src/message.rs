//! The server's messages, as far as the simulator reads them.

use serde::Deserialize;
use serde_json::Value;

pub(crate) const NOTE: &str = "notifications/note";

#[derive(Debug, Deserialize)]
pub(crate) struct Message<'a> {
    pub(crate) id: Option<Value>,
    pub(crate) method: Option<&'a str>,
    #[serde(default)]
    pub(crate) params: Params<'a>,
    pub(crate) result: Option<Content<'a>>,
    pub(crate) error: Option<Error>,
}

#[derive(Debug, Default, Deserialize)]
pub(crate) struct Params<'a> {
    pub(crate) call: Option<usize>,
    pub(crate) session: Option<usize>,
    /// The number of a note within its session, from 0, or the number of a request to a client.
    pub(crate) number: Option<usize>,
    /// Counts a call's progress from 1.
    pub(crate) progress: Option<u64>,
    pub(crate) message: Option<&'a str>,
    pub(crate) uri: Option<&'a str>,
    pub(crate) data: Option<Notice>,
}

#[derive(Debug, Deserialize)]
pub(crate) struct Notice {
    pub(crate) missed: Option<u64>,
}

#[derive(Debug, Deserialize)]
pub(crate) struct Content<'a> {
    #[serde(borrow)]
    pub(crate) content: Option<[Text<'a>; 1]>,
}

#[derive(Debug, Deserialize)]
pub(crate) struct Text<'a> {
    pub(crate) text: &'a str,
}

#[derive(Debug, Deserialize)]
pub(crate) struct Error {
    pub(crate) code: i64,
    pub(crate) message: String,
}

/// The code of the errors that handlers return.
pub(crate) const HANDLER_ERROR: i64 = 7;

/// Returns a text that starts with the call's index, followed by about `size` bytes of padding.
pub(crate) fn label(call: usize, size: u32) -> String {
    format!("{call} {}", "é".repeat(size as usize / 2))
}

pub(crate) fn call_in(label: &str) -> usize {
    label
        .split_once(' ')
        .and_then(|(call, _)| call.parse().ok())
        .expect("the text names its call")
}

pub(crate) fn resource(peer: usize) -> String {
    format!("peer:{peer}")
}
