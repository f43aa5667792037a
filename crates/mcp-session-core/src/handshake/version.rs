//! Version negotiation: what a client offers in `initialize`, and what it gets.
//!
//! A 2026-07-28 request has no handshake and names its own version, which `server/gate/era.rs` reads. The
//! client chooses what to offer in `client.rs`.

use crate::{Dialect, Json, Version};

/// The version that a server answers `initialize` with.
///
/// It is the one that the client offered, if that is a revision with a handshake. Otherwise it is the newest
/// such revision, and the client decides whether it can go on.
pub fn negotiate(offered: &str) -> Version {
    match Version::parse(offered) {
        Some(version) if version.has_handshake() => version,
        _ => Version::LATEST_HANDSHAKE,
    }
}

/// The version of a client that has sent neither `initialize` nor `MCP-Protocol-Version`.
pub fn assumed_version(dialect: Dialect) -> Version {
    match dialect {
        // This is the only revision that defines HTTP+SSE.
        Dialect::HttpSse => Version::V2024_11_05,
        // The specification names this one, because the header came after it.
        _ => Version::V2025_03_26,
    }
}

/// The parameters of `initialize`, with the version negotiated.
#[derive(Clone, Copy, Debug)]
pub struct Offer<'a> {
    /// What [`negotiate`] gives for the client's `protocolVersion`.
    pub version: Version,
    /// The client's capabilities; `{}` if it gave no object.
    pub capabilities: Json<'a>,
    /// How the client describes itself, if it gave an object.
    pub client_info: Option<Json<'a>>,
}

/// The parameters of `initialize` name no version.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
#[error("`initialize` needs a `protocolVersion` string")]
pub struct MissingVersion;

impl<'a> Offer<'a> {
    /// Reads the parameters of `initialize`. Only the version is required, since real clients leave out the rest.
    pub fn read(params: Json<'a>) -> Result<Self, MissingVersion> {
        let mut offered = None;
        let mut capabilities = Json::EMPTY_OBJECT;
        let mut client_info = None;
        params.for_each_member(|key, value| match key {
            "protocolVersion" => offered = value.string(),
            "capabilities" if value.is_object() => capabilities = value,
            "clientInfo" if value.is_object() => client_info = Some(value),
            _ => {}
        });
        let offered = offered.ok_or(MissingVersion)?;
        Ok(Self {
            version: negotiate(&offered),
            capabilities,
            client_info,
        })
    }
}
