//! Hides credentials in what is logged or reported.
//!
//! ```
//! use mcp_session_core::mask;
//!
//! assert_eq!(mask::header("Authorization", "Bearer abc123"), "Bearer …");
//! assert_eq!(mask::url("https://me:pw@example.com/mcp?key=abc123"), "https://…@example.com/mcp?key=…");
//! ```

/// Headers whose values are never credentials. Any other header might hold one.
const PLAIN_HEADERS: &[&str] = &[
    "accept",
    "accept-encoding",
    "access-control-allow-headers",
    "access-control-allow-methods",
    "access-control-allow-origin",
    "access-control-expose-headers",
    "access-control-request-headers",
    "access-control-request-method",
    "allow",
    "cache-control",
    "connection",
    "content-encoding",
    "content-length",
    "content-type",
    "date",
    "host",
    "mcp-method",
    "mcp-protocol-version",
    "mcp-replay-missed",
    "origin",
    "retry-after",
    "server",
    "traceparent",
    "transfer-encoding",
    "upgrade",
    "user-agent",
    "via",
    "x-accel-buffering",
    "x-forwarded-host",
    "x-forwarded-proto",
];

/// A path segment of this length that has a digit is taken for a key.
const KEY_LENGTH: usize = 20;

/// The start of a session ID or an event ID: enough to tell two apart, and too little to use.
pub fn id(id: &str) -> String {
    let shown = (id.chars().count() / 4).min(6);
    let start: String = id.chars().take(shown).collect();
    start + "…"
}

/// A URL or a request target, without its password, its query's values, or a key in its path.
pub fn url(url: &str) -> String {
    let url = url.split('#').next().unwrap_or_default();
    let (address, query) = match url.split_once('?') {
        Some((address, query)) => (address, Some(query)),
        None => (url, None),
    };
    let authority_at = address.contains("//").then_some(2);
    let mut segments = Vec::new();
    for (at, segment) in address.split('/').enumerate() {
        if Some(at) != authority_at {
            segments.push(path_segment(segment).to_owned());
        } else if let Some((_user, host)) = segment.rsplit_once('@') {
            segments.push(format!("…@{host}"));
        } else {
            segments.push(segment.to_owned());
        }
    }
    let address = segments.join("/");
    match query {
        Some(query) => format!("{address}?{}", pairs(query, "&")),
        None => address,
    }
}

/// A header's value, or as much of it as is safe to show.
pub fn header(name: &str, value: &str) -> String {
    match name.to_ascii_lowercase().as_str() {
        "mcp-session-id" | "x-connection-id" | "last-event-id" => id(value),
        "location" => url(value),
        "cookie" => pairs(value, ";"),
        "set-cookie" => pairs(value.split(';').next().unwrap_or_default(), ";"),
        "authorization" | "proxy-authorization" => match value.split_once(' ') {
            Some((scheme @ ("Bearer" | "bearer" | "Basic" | "DPoP"), _)) => format!("{scheme} …"),
            _ => "…".to_owned(),
        },
        name if PLAIN_HEADERS.contains(&name) => value.to_owned(),
        _ => "…".to_owned(),
    }
}

fn path_segment(segment: &str) -> &str {
    let has_digit = segment.bytes().any(|byte| byte.is_ascii_digit());
    if segment.len() >= KEY_LENGTH && has_digit {
        "…"
    } else {
        segment
    }
}

/// Keeps the names in a list of `name=value`.
fn pairs(list: &str, separator: &str) -> String {
    let masked = list
        .split(separator)
        .map(|pair| match pair.split_once('=') {
            // Base64 ends in `=`, so what precedes an empty value may itself be a key.
            Some((name, value)) if !matches!(value, "" | "=") => format!("{name}=…"),
            _ => "…".to_owned(),
        });
    masked.collect::<Vec<_>>().join(separator)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_url_keeps_its_shape_and_loses_its_secrets() {
        for (given, shown) in [
            ("/mcp/", "/mcp/"),
            ("/messages?sessionId=ab&x=1", "/messages?sessionId=…&x=…"),
            ("/mcp?c2VjcmV0MQ==", "/mcp?…"),
            ("/s/ZjQ5YjA3MmEtNmQ0OC00/mcp", "/s/…/mcp"),
            ("https://a:b@c@host:1/mcp#key", "https://…@host:1/mcp"),
            (
                "https://mcp-server-12345.example.com/mcp",
                "https://mcp-server-12345.example.com/mcp",
            ),
        ] {
            assert_eq!(url(given), shown);
        }
    }

    #[test]
    fn only_known_headers_are_shown() {
        for (name, given, shown) in [
            ("Accept", "*/*", "*/*"),
            ("X-Api-Key", "abc", "…"),
            ("Authorization", "abc def", "…"),
            ("Cookie", "a=1; b=2", "a=…; b=…"),
            ("Set-Cookie", "route=1; Path=/", "route=…"),
            ("Mcp-Session-Id", "0123456789abcdef01234567", "012345…"),
            ("Mcp-Session-Id", "7", "…"),
        ] {
            assert_eq!(header(name, given), shown);
        }
    }
}
