//! Media types, and the `Accept` header.

use crate::server::RequestHead;
use crate::server::http::Header;

/// The forms of reply that a client takes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(in crate::server) struct Accept {
    pub(in crate::server) json: bool,
    pub(in crate::server) sse: bool,
    /// Whether it asked for a stream by name, and not only through `*/*` or by saying nothing.
    pub(in crate::server) names_sse: bool,
}

impl Accept {
    /// For each form the most specific range decides, and `q=0` rules it out (RFC 9110, section
    /// 12.5.1). A client that names no range takes anything.
    pub(super) fn of(head: &RequestHead) -> Self {
        const RANGES: [&str; 5] = [
            "application/json",
            "text/event-stream",
            "application/*",
            "text/*",
            "*/*",
        ];
        // The specification asks for both forms, and nearly every client writes that the same way.
        let usual = ["application/json, text/event-stream"];
        if head.all(Header::Accept).eq(usual) {
            return Self {
                json: true,
                sse: true,
                names_sse: true,
            };
        }
        let mut verdicts = [None; RANGES.len()];
        let mut unstated = true;
        for item in head.list(Header::Accept) {
            unstated = false;
            for (range, verdict) in RANGES.iter().zip(&mut verdicts) {
                if let Some(parameters) = parameters_of(item, range) {
                    *verdict = Some(!has_zero_weight(parameters));
                    break;
                }
            }
        }
        let [json, sse, application, text, any] = verdicts;
        Self {
            json: json.or(application).or(any).unwrap_or(unstated),
            sse: sse.or(text).or(any).unwrap_or(unstated),
            names_sse: sse.or(text).unwrap_or(false),
        }
    }

    /// Whether the client can be given an event stream where JSON would do. One that merely allows
    /// it, as with `*/*`, may not be able to read it.
    pub(crate) fn prefers_sse(self) -> bool {
        self.sse && (self.names_sse || !self.json)
    }
}

/// Whether `parameters` hold `q=0`, in any spelling.
fn has_zero_weight(parameters: &[u8]) -> bool {
    parameters
        .split(|&byte| byte == b';')
        .any(|parameter| match parameter.trim_ascii() {
            [b'q' | b'Q', b'=', b'0', rest @ ..] => rest.iter().all(|byte| b".0".contains(byte)),
            _ => false,
        })
}

/// The parameters of `value`, if it is of `media_type`.
#[inline]
pub(super) fn parameters_of<'v>(value: &'v [u8], media_type: &str) -> Option<&'v [u8]> {
    let (name, rest) = value.split_at_checked(media_type.len())?;
    // Peers write it in lower case, and comparing that is far quicker.
    if name != media_type.as_bytes() && !name.eq_ignore_ascii_case(media_type.as_bytes()) {
        return None;
    }
    match rest.trim_ascii_start() {
        parameters @ ([] | [b';', ..]) => Some(parameters),
        _ => None,
    }
}
