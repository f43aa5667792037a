//! The server's address, and the references that may be followed from it.

use ureq_proto::http::Uri;
use ureq_proto::http::uri::PathAndQuery;

use crate::Excerpt;
use crate::client::Error;

/// Where every connection of a client goes.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Origin {
    /// Whether the URL is `https`.
    pub tls: bool,
    /// A name or an IP address, with no brackets.
    pub host: String,
    /// The port.
    pub port: u16,
}

impl Origin {
    /// Where an `http` or `https` URL leads.
    pub fn of(url: &str) -> Result<Self, Error> {
        parse(url).map(|(origin, _)| origin)
    }
}

/// Splits a URL that the application gave. It can hold a key, so errors do not quote it.
pub(super) fn parse(url: &str) -> Result<(Origin, Uri), Error> {
    let invalid = |fault: &dyn std::fmt::Display| {
        Error::Invalid(format!("the server's URL is unusable: {fault}"))
    };
    let uri: Uri = url.trim().parse().map_err(|fault| invalid(&fault))?;
    let origin = origin_of(&uri)
        .ok_or_else(|| invalid(&"it must be http://HOST[:PORT]/… or https://HOST[:PORT]/…"))?;
    Ok((origin, uri))
}

fn origin_of(uri: &Uri) -> Option<Origin> {
    let tls = match uri.scheme_str()? {
        "http" => false,
        "https" => true,
        _ => return None,
    };
    let host = uri.host().filter(|host| !host.is_empty())?;
    let port = match uri
        .authority()?
        .as_str()
        .rsplit_once(host)?
        .1
        .strip_prefix(':')
    {
        None | Some("") if tls => 443,
        None | Some("") => 80,
        Some(port) => port.parse().ok()?,
    };
    Some(Origin {
        tls,
        host: host.trim_matches(['[', ']']).to_ascii_lowercase(),
        port,
    })
}

/// Resolves a `Location` or an `endpoint` (RFC 3986, section 5.2). Credentials go with every request, so
/// another origin is refused.
pub(super) fn resolve(base: &Uri, reference: &str) -> Result<Uri, Error> {
    let refuse = |fault| {
        Error::BadReply(format!(
            "it points to {}, which {fault}",
            Excerpt(without_query(reference))
        ))
    };
    let wanted = reference.trim().split('#').next().unwrap_or_default();
    let has_scheme = wanted
        .split(['/', '?'])
        .next()
        .is_some_and(|first| first.contains(':'));
    let target = if has_scheme || wanted.starts_with("//") {
        let scheme = if has_scheme {
            String::new()
        } else {
            format!("{}:", base.scheme_str().unwrap_or_default())
        };
        let uri: Uri = (scheme + wanted)
            .parse()
            .map_err(|_| refuse("is not a URL"))?;
        if origin_of(&uri) != origin_of(base) {
            return Err(refuse("is on another origin"));
        }
        uri.query().map_or(uri.path().to_owned(), |query| {
            format!("{}?{query}", uri.path())
        })
    } else if wanted.starts_with('/') {
        wanted.to_owned()
    } else if wanted.is_empty() {
        return Ok(base.clone());
    } else if wanted.starts_with('?') {
        format!("{}{wanted}", base.path())
    } else {
        format!(
            "{}/{wanted}",
            base.path().rsplit_once('/').unwrap_or_default().0
        )
    };
    let (path, query) = target.split_at(target.find('?').unwrap_or(target.len()));
    let target: PathAndQuery = (without_dot_segments(path) + query)
        .parse()
        .map_err(|_| refuse("is not a URL"))?;
    let mut parts = base.clone().into_parts();
    parts.path_and_query = Some(target);
    Uri::from_parts(parts).map_err(|_| refuse("is not a URL"))
}

/// For errors to quote: a query can hold a key or a session ID.
pub(super) fn without_query(reference: &str) -> &str {
    reference.split('?').next().unwrap_or_default()
}

fn without_dot_segments(path: &str) -> String {
    let mut kept = Vec::new();
    for segment in path.split('/').skip(1) {
        match segment {
            "." => {}
            ".." => drop(kept.pop()),
            _ => kept.push(segment),
        }
    }
    kept.extend((path.ends_with("/.") || path.ends_with("/..")).then_some(""));
    format!("/{}", kept.join("/"))
}
