//! What a response's header fields say.

use std::time::{Duration, SystemTime};

use ureq_proto::http::{HeaderMap, Response, header};

use super::url;
use crate::Time;
use crate::client::HttpError;

pub(super) fn text(headers: &HeaderMap, name: impl header::AsHeaderName) -> Option<&str> {
    headers.get(name)?.to_str().ok()
}

/// The wait until `date`, by the server's clock if the response shows it.
pub(super) fn wait_until(date: &str, headers: &HeaderMap, now: Time) -> Option<Duration> {
    let parse = |date| {
        Some(
            Time::EPOCH
                + httpdate::parse_http_date(date)
                    .ok()?
                    .duration_since(SystemTime::UNIX_EPOCH)
                    .ok()?,
        )
    };
    Some(parse(date)? - text(headers, header::DATE).and_then(parse).unwrap_or(now))
}

/// How long an idle connection may be kept, so that no request crosses the close that the server announces.
pub(super) fn idle_limit(headers: &HeaderMap) -> Option<Duration> {
    let mut parameters = text(headers, "keep-alive")?
        .split(',')
        .filter_map(|it| it.split_once('='));
    let (_, seconds) = parameters.find(|(name, _)| name.trim().eq_ignore_ascii_case("timeout"))?;
    let timeout = Duration::from_secs(seconds.trim().parse().ok()?);
    Some(timeout - (timeout / 2).min(Duration::from_secs(1)))
}

/// A response that is not a success, still without its body.
pub(in crate::client) fn refusal<B>(head: &Response<B>, now: Time) -> HttpError {
    let headers = head.headers();
    let challenges = headers
        .get_all(header::WWW_AUTHENTICATE)
        .into_iter()
        .filter_map(|it| it.to_str().ok());
    let challenge = Some(challenges.collect::<Vec<_>>().join(", ")).filter(|all| !all.is_empty());
    HttpError {
        retry_after: text(headers, header::RETRY_AFTER).and_then(|it| {
            it.parse()
                .ok()
                .map(Duration::from_secs)
                .or_else(|| wait_until(it, headers, now))
        }),
        location: text(headers, header::LOCATION).map(|target| url::without_query(target).into()),
        ..HttpError::new(head.status().as_u16(), challenge, "")
    }
}
