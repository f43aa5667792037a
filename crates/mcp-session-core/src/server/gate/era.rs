//! Chooses the era of a POST or of a pipe's message, and checks it by that era's rules.

use super::Post;
use super::admitted::is_initialize;
use crate::jsonrpc::{Envelope, Field, Kind, Payload, RpcError, Text, meta};
use crate::server::http::Header;
use crate::server::{Reason, Refusal, RequestHead};
use crate::{Json, LogLevel, Version, mirror};

/// Methods that 2026-07-28 removed, along with the state that they set up.
const HANDSHAKE_ERA_METHODS: [&str; 5] = [
    "initialize",
    "ping",
    "logging/setLevel",
    "resources/subscribe",
    "resources/unsubscribe",
];

/// The revision that `post` names, in `_meta` or else in its header. A pipe has no `head`.
pub(super) fn version_of(
    head: Option<&RequestHead>,
    post: &Post,
) -> Result<Option<Version>, Refusal> {
    if let Payload::Batch(messages) = &post.payload {
        check_batch(messages)?;
    }
    let message = post.first();
    let mut named = None;
    if message.kind() == Kind::Request && message.field(Field::ProtocolVersion).is_some() {
        named = Some(meta_version(head, message)?);
    }
    if named.is_some_and(|version| !version.has_handshake()) {
        return Ok(named);
    }
    // The handshake settles the version, whatever the header hopes for. A pipe always has a session,
    // whose version counts.
    match head {
        Some(head) if !is_initialize(message) => Ok(header_version(head)?.or(named)),
        _ => Ok(None),
    }
}

pub(super) fn header_version(head: &RequestHead) -> Result<Option<Version>, Refusal> {
    let Some(name) = head.get(Header::ProtocolVersion) else {
        return Ok(None);
    };
    match Version::parse(name) {
        Some(version) => Ok(Some(version)),
        None => Err(Refusal::unsupported_version(name)),
    }
}

fn check_batch(messages: &[Envelope<Text>]) -> Result<(), Refusal> {
    let stands_alone = |message: &Envelope<Text>| {
        let Some(field) = message.field(Field::ProtocolVersion) else {
            return is_initialize(message);
        };
        let version = field.string().and_then(|name| Version::parse(&name));
        is_initialize(message) || !version.is_some_and(Version::has_handshake)
    };
    if messages.iter().any(stands_alone) {
        return Err(Reason::InvalidRequest
            .because("`initialize` and 2026-07-28 requests cannot be part of a batch"));
    }
    Ok(())
}

fn meta_version(head: Option<&RequestHead>, request: &Envelope<Text>) -> Result<Version, Refusal> {
    let field = request.field(Field::ProtocolVersion);
    let Some(name) = field.and_then(Json::string) else {
        return Err(missing_meta(meta::PROTOCOL_VERSION, "a string"));
    };
    let version = Version::parse(&name);
    if let Some(head) = head {
        let is_required = !version.is_some_and(Version::has_handshake);
        let values = head.all(Header::ProtocolVersion);
        mirror::check("MCP-Protocol-Version", values, field, is_required).map_err(mismatch)?;
    }
    version.ok_or_else(|| Refusal::unsupported_version(&name))
}

/// Checks a 2026-07-28 request, apart from its `requestState`, and gives the log level that it
/// asks for.
pub(super) fn check_stateless_request(
    head: Option<&RequestHead>,
    request: &Envelope<Text>,
) -> Result<Option<LogLevel>, Refusal> {
    let log_level = check_meta(request)?;
    if let Some(head) = head {
        check_mirrored(head, request, true)?;
    }
    let method = request.method();
    if HANDSHAKE_ERA_METHODS.contains(&method) {
        return Err(Reason::UnknownMethod.with_error(RpcError::method_not_found(method)));
    }
    if let Some(responses) = request.present(Field::InputResponses) {
        let mut is_valid = responses.is_object();
        responses.for_each_member(|_, response| is_valid &= response.is_object());
        if !is_valid {
            return Err(Refusal::invalid_params(
                "`inputResponses` must be an object of objects",
            ));
        }
    }
    Ok(log_level)
}

/// Gives the log level that the request asks for.
fn check_meta(request: &Envelope<Text>) -> Result<Option<LogLevel>, Refusal> {
    if request.field(Field::ProtocolVersion).is_none() {
        return Err(missing_meta(meta::PROTOCOL_VERSION, "a string"));
    }
    let capabilities = request.field(Field::ClientCapabilities);
    if !capabilities.is_some_and(Json::is_object) {
        return Err(missing_meta(meta::CLIENT_CAPABILITIES, "an object"));
    }
    let Some(level) = request.present(Field::LogLevel) else {
        return Ok(None);
    };
    match level.parse() {
        Ok(level) => Ok(Some(level)),
        Err(_) => Err(missing_meta(meta::LOG_LEVEL, "a log level")),
    }
}

fn missing_meta(key: &str, kind: &str) -> Refusal {
    Refusal::invalid_params(format_args!("`{key}` in `params._meta` must be {kind}"))
}

/// Checks `Mcp-Method` and `Mcp-Name` against `message`. Only a 2026-07-28 request must have them.
/// But a gateway may trust them on any request, so wherever they are present they must be true.
pub(super) fn check_mirrored(
    head: &RequestHead,
    message: &Envelope<Text>,
    is_required: bool,
) -> Result<(), Refusal> {
    let method = message.present(Field::Method);
    let values = head.all(Header::McpMethod);
    mirror::check("Mcp-Method", values, method, is_required).map_err(mismatch)?;
    let name = if let Some(field) = mirror::name_source(message.method()) {
        message.present(field)
    } else if let Some(key) = mirror::task_name_source(message.method()) {
        message.params().and_then(|params| params.get(key))
    } else {
        return Ok(());
    };
    mirror::check("Mcp-Name", head.all(Header::McpName), name, is_required).map_err(mismatch)
}

fn mismatch(error: RpcError) -> Refusal {
    Reason::HeaderMismatch.with_error(error)
}
