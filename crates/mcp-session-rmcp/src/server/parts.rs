//! A request's head, as the `http` type that rmcp's handlers read.

use std::cell::RefCell;

use bytes::Bytes;
use http::request::Parts;
use http::{HeaderMap, HeaderName, HeaderValue, Uri};
use mcp_session_driver::RequestHead;
use percent_encoding::{AsciiSet, CONTROLS, utf8_percent_encode};

thread_local! {
    /// The last request's header names, with no values. Clients send the same names each time, and a copy
    /// of a map costs a fraction of parsing and hashing them again.
    static BLANK: RefCell<HeaderMap> = RefCell::default();
}

pub(super) fn rebuild(head: &RequestHead) -> Option<Parts> {
    let (mut parts, ()) = http::Request::new(()).into_parts();
    parts.method = head.method().parse().ok()?;
    parts.uri = uri(head.target())?;
    parts.headers = headers(head.headers().collect())?;
    Some(parts)
}

/// Our parser takes characters that `http` does not, and a handler must not lose the headers over those.
fn uri(target: &str) -> Option<Uri> {
    const REFUSED: &AsciiSet = &CONTROLS.add(b'"').add(b'<').add(b'>').add(b'`');
    target
        .parse()
        .or_else(|_| utf8_percent_encode(target, REFUSED).to_string().parse())
        .ok()
}

fn headers(lines: Vec<(&str, &str)>) -> Option<HeaderMap> {
    // The values share one allocation.
    let mut joined = Vec::with_capacity(lines.iter().map(|(_, value)| value.len()).sum());
    for (_, value) in &lines {
        joined.extend_from_slice(value.as_bytes());
    }
    let mut joined = Bytes::from(joined);
    let mut values = lines
        .iter()
        .map(|(_, value)| HeaderValue::from_maybe_shared(joined.split_to(value.len())));
    BLANK.with_borrow_mut(|blank| {
        if blank
            .iter()
            .map(|(name, _)| name.as_str())
            .eq(lines.iter().map(|&(name, _)| name))
        {
            let mut map = blank.clone();
            for place in map.values_mut() {
                *place = values.next()?.ok()?;
            }
            return Some(map);
        }
        let mut map = HeaderMap::try_with_capacity(lines.len()).ok()?;
        for (name, _) in &lines {
            map.try_append(name.parse::<HeaderName>().ok()?, values.next()?.ok()?)
                .ok()?;
        }
        blank.clone_from(&map);
        for value in blank.values_mut() {
            *value = const { HeaderValue::from_static("") };
        }
        Some(map)
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn any_character_of_a_target_is_kept() {
        for character in ('!'..='~')
            .filter(|&character| character != '#')
            .chain(['é'])
        {
            let target = format!("/mcp{character}?q={character}");
            let parts = rebuild(&RequestHead::new("POST", &target, [])).expect(&target);
            assert_eq!(
                percent_encoding::percent_decode_str(&parts.uri.to_string()).decode_utf8_lossy(),
                target
            );
        }
    }

    #[test]
    fn headers_owe_nothing_to_the_request_before() {
        let requests: [&[(&str, &str)]; 8] = [
            &[("authorization", "alice"), ("x-a", "1")],
            &[("authorization", "bob"), ("x-a", "")],
            &[("authorization", "carol")],
            &[("x-a", "1"), ("x-b", "2"), ("x-a", "3")],
            &[("x-a", "4"), ("x-b", "5"), ("x-a", "6")],
            &[("x-a", "7"), ("x-a", "8"), ("x-b", "é")],
            &[("x-b", "1"), ("x-a", "2"), ("x-a", "3")],
            &[],
        ];
        for lines in requests {
            let parsed = lines
                .iter()
                .map(|(name, value)| (name.parse().unwrap(), value.as_bytes().try_into().unwrap()));
            assert_eq!(headers(lines.to_vec()), Some(parsed.collect::<HeaderMap>()));
            BLANK.with_borrow(|blank| assert!(blank.values().all(HeaderValue::is_empty)));
        }
    }
}
