//! The `Host` and `Origin` checks, which keep other sites' web pages away from the server.

use std::net::IpAddr;

use crate::Excerpt;
use crate::server::http::Header;
use crate::server::{Config, Reason, Refusal, RequestHead};

/// Defends against DNS rebinding, in which a page's own name is made to resolve to this server.
#[inline]
pub(super) fn check_host(config: &Config, head: &RequestHead) -> Result<(), Refusal> {
    let Some(authority) = head.get(Header::Host) else {
        return Ok(());
    };
    let shown = Excerpt(authority);
    let Some(host) = without_port(authority) else {
        return Err(Reason::Framing.because(format!(
            "Host {shown} is not a name or address, with or without a port"
        )));
    };
    let is_listed = |entry: &String| {
        entry == "*" || entry.eq_ignore_ascii_case(host) || entry.eq_ignore_ascii_case(authority)
    };
    // Rebinding needs a name, so any IP literal is safe.
    if ip_literal(host).is_some()
        || is_localhost(host)
        || config.allowed_hosts.iter().any(is_listed)
    {
        return Ok(());
    }
    Err(Reason::Host.because(format!(
        "Host {shown} is not allowed: add it to `{}`",
        config.allowed_hosts_label
    )))
}

#[inline]
pub(super) fn check_origin(config: &Config, head: &RequestHead) -> Result<(), Refusal> {
    match head.get(Header::Origin) {
        Some(origin) if !is_allowed(config, origin) => Err(Reason::Origin.because(format!(
            "Origin {} is not allowed: add it to `{}`",
            Excerpt(origin),
            config.allowed_origins_label
        ))),
        _ => Ok(()),
    }
}

/// Whether pages from `origin` may call the server.
pub(super) fn is_allowed(config: &Config, origin: &str) -> bool {
    is_loopback(origin) || is_listed(config, origin) || is_listed(config, "*")
}

/// Whether the configuration has `origin` by name.
pub(super) fn is_listed(config: &Config, origin: &str) -> bool {
    config
        .allowed_origins
        .iter()
        .any(|entry| entry.trim_end_matches('/').eq_ignore_ascii_case(origin))
}

fn is_loopback(origin: &str) -> bool {
    let Some((_scheme, authority)) = origin.split_once("://") else {
        return false;
    };
    let Some(host) = without_port(authority) else {
        return false;
    };
    is_localhost(host) || ip_literal(host).is_some_and(|ip| ip.is_loopback())
}

/// `None` if `authority` holds anything but a host and a port.
fn without_port(authority: &str) -> Option<&str> {
    let before_digits = authority.trim_end_matches(|c: char| c.is_ascii_digit());
    let host = before_digits.strip_suffix(':').unwrap_or(authority);
    let is_valid = if host.starts_with('[') {
        ip_literal(host).is_some()
    } else {
        host.bytes()
            .all(|byte| byte.is_ascii_alphanumeric() || matches!(byte, b'.' | b'-' | b'_'))
    };
    is_valid.then_some(host)
}

fn ip_literal(host: &str) -> Option<IpAddr> {
    let address = match host.strip_prefix('[') {
        Some(rest) => rest.strip_suffix(']')?,
        None => host,
    };
    address.parse().ok()
}

/// RFC 6761 keeps the names below `localhost` on the machine too.
fn is_localhost(host: &str) -> bool {
    host.rsplit('.')
        .next()
        .is_some_and(|label| label.eq_ignore_ascii_case("localhost"))
}
