//! What a response's header fields say.

use std::time::{Duration, SystemTime};

use ureq_proto::http::{HeaderMap, HeaderValue, Response, header};

use super::session::SESSION_ID;
use super::url;
use crate::Time;
use crate::client::{Error, HttpError};

/// The value of a header that should come once. Some stacks add a header twice, and others then join the
/// copies with a comma. Equal copies count as one.
pub(super) fn text(headers: &HeaderMap, name: impl header::AsHeaderName) -> Option<&str> {
    headers.get(name)?.to_str().ok().map(one_copy)
}

fn one_copy(line: &str) -> &str {
    // A value may have a comma of its own, as a date does.
    let candidates = line.match_indices(',').take(2);
    let mut candidates = candidates.map(|(end, _)| line[..end].trim_end());
    candidates
        .find(|value| is_copies_of(value, line))
        .unwrap_or(line)
}

fn is_copies_of(value: &str, mut line: &str) -> bool {
    while let Some(rest) = line.strip_prefix(value) {
        match rest.trim_start().strip_prefix(',') {
            Some(next) => line = next.trim_start(),
            None => return rest.is_empty(),
        }
    }
    false
}

/// The session that the response names. It is an error if it names two.
pub(super) fn session_id(headers: &HeaderMap) -> Result<Option<HeaderValue>, Error> {
    let mut found = None;
    for line in headers.get_all(SESSION_ID) {
        let id = line
            .to_str()
            .map_or(line.as_bytes(), |line| one_copy(line).as_bytes());
        if id.is_empty() {
            continue;
        }
        // An ID has no spaces, so this is a list.
        let is_list = id.windows(2).any(|pair| pair == b", ");
        if is_list || found.is_some_and(|earlier| earlier != id) {
            return Err(Error::BadReply(
                "it has two different `Mcp-Session-Id` headers".into(),
            ));
        }
        found = Some(id);
    }
    Ok(found.and_then(|id| HeaderValue::from_bytes(id).ok()))
}

/// The wait until `date`, by the server's clock if the response shows it.
pub(super) fn wait_until(date: &str, headers: &HeaderMap, now: Time) -> Option<Duration> {
    let servers_now = text(headers, header::DATE).and_then(parse_date);
    Some(parse_date(date)? - servers_now.unwrap_or(now))
}

fn parse_date(date: &str) -> Option<Time> {
    let date = httpdate::parse_http_date(date).ok()?;
    Some(Time::EPOCH + date.duration_since(SystemTime::UNIX_EPOCH).ok()?)
}

/// How long an idle connection may be kept, so that no request crosses the close that the server announces.
pub(super) fn idle_limit(headers: &HeaderMap) -> Option<Duration> {
    let parameters = text(headers, "keep-alive")?.split(',');
    let mut parameters = parameters.filter_map(|parameter| parameter.split_once('='));
    let (_, seconds) = parameters.find(|(name, _)| name.trim().eq_ignore_ascii_case("timeout"))?;
    let timeout = Duration::from_secs(seconds.trim().parse().ok()?);
    Some(timeout - (timeout / 2).min(Duration::from_secs(1)))
}

/// Whether the response says that its connection stays open.
pub(super) fn promises_keep_alive(headers: &HeaderMap) -> bool {
    let lines = ["connection", "proxy-connection"].map(|name| text(headers, name));
    let mut options = lines.into_iter().flatten().flat_map(|line| line.split(','));
    options.any(|option| option.trim().eq_ignore_ascii_case("keep-alive"))
}

/// A response that is not a success, still without its body.
pub(in crate::client) fn refusal<B>(head: &Response<B>, now: Time) -> HttpError {
    let headers = head.headers();
    let mut challenges = Vec::new();
    for line in headers.get_all(header::WWW_AUTHENTICATE) {
        challenges.extend(line.to_str());
    }
    challenges.dedup();
    let mut refusal = HttpError::new(head.status().as_u16());
    refusal.challenge = Some(challenges.join(", ")).filter(|all| !all.is_empty());
    refusal.retry_after =
        text(headers, header::RETRY_AFTER).and_then(|value| match value.parse() {
            Ok(seconds) => Some(Duration::from_secs(seconds)),
            Err(_) => wait_until(value, headers, now),
        });
    refusal.location =
        text(headers, header::LOCATION).map(|target| url::without_query(target).into());
    refusal
}
