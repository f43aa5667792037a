//! A client's message, as rmcp's types.

use http::request::Parts;
use mcp_session_driver::{Call, Message, ParamHeaders, RpcError, Value, Version};
use rmcp::model::{
    CallToolRequest, CallToolRequestParams, ClientNotification, ClientRequest, Extensions,
    GetExtensions, GetMeta, InitializeRequestParams, JsonObject, ProtocolVersion, RequestId,
};
use rmcp::service::RequestContext;
use rmcp::{Peer, RoleServer, ServerHandler};

use super::parts;
use crate::wire;

pub(super) fn request(
    call: &Call,
    peer: Peer<RoleServer>,
) -> Result<(ClientRequest, RequestContext<RoleServer>), RpcError> {
    // rmcp has no type for an ID that is a fraction or needs more than 64 bits. The reply does not use it.
    let id = call
        .request_id()
        .parse()
        .unwrap_or_else(|_| RequestId::String(call.request_id().text().into()));
    let mut context = RequestContext::new(id, peer);
    // The general parser tries each kind of request in turn, at twenty times the allocations.
    let tool_call =
        (call.method() == "tools/call").then(|| call.params().parse::<CallToolRequestParams>());
    let request = if let Some(Ok(mut params)) = tool_call {
        context.meta = params.meta.take().unwrap_or_default();
        if let Some(arguments) = &mut params.arguments {
            arguments.values_mut().for_each(make_whole_numbers_integers);
        }
        ClientRequest::CallToolRequest(CallToolRequest::new(params))
    } else {
        let mut request: ClientRequest =
            wire::typed(call.method(), call.given_params()).map_err(RpcError::invalid_params)?;
        context.meta = std::mem::take(request.get_meta_mut());
        request
    };
    add_parts(&mut context.extensions, call);
    context.extensions.insert(call.clone());
    Ok((request, context))
}

/// Some clients write every number as a float. JSON Schema calls `3.0` an integer, but rmcp decodes
/// arguments with serde_json, which does not.
fn make_whole_numbers_integers(value: &mut Value) {
    /// From here on, a float cannot tell neighbouring integers apart.
    const INEXACT: f64 = (1_u64 << f64::MANTISSA_DIGITS) as f64;
    match value {
        Value::Array(items) => items.iter_mut().for_each(make_whole_numbers_integers),
        Value::Object(members) => members.values_mut().for_each(make_whole_numbers_integers),
        Value::Number(number) if number.is_f64() => {
            if let Some(float) = number.as_f64()
                && float.fract() == 0.0
                && float.abs() < INEXACT
            {
                *value = Value::from(float as i64);
            }
        }
        _ => {}
    }
}

pub(super) fn notification(message: &Message) -> serde_json::Result<ClientNotification> {
    let mut notification: ClientNotification =
        wire::typed(message.method(), message.given_params())?;
    add_parts(notification.extensions_mut(), message);
    Ok(notification)
}

/// Behind tower these are the host's own, with what its middleware added.
pub(super) fn add_parts(extensions: &mut Extensions, message: &Message) {
    if let Some(parts) = message
        .extension::<Parts>()
        .cloned()
        .or_else(|| parts::rebuild(message.head()))
    {
        extensions.insert(parts);
    }
}

/// What the client said of itself, in its handshake or in this request.
pub(super) fn client(message: &Message) -> InitializeRequestParams {
    let capabilities = message.client_capabilities().parse().unwrap_or_default();
    let info = message
        .client_info()
        .and_then(|info| info.parse().ok())
        .unwrap_or_default();
    InitializeRequestParams::new(capabilities, info)
        .with_protocol_version(version(message.version()))
}

fn version(version: Version) -> ProtocolVersion {
    let known = ProtocolVersion::KNOWN_VERSIONS
        .iter()
        .find(|known| known.as_str() == version.as_str());
    known.cloned().unwrap_or_default()
}

pub(super) fn check_param_headers(
    handler: &impl ServerHandler,
    call: &Call,
) -> Result<(), RpcError> {
    if call.method() != "tools/call" {
        return Ok(());
    }
    let is_mirror = |(name, _): (&str, &str)| name.starts_with("mcp-param-");
    let are_required = call.dialect().rules(call.version()).mirrors_headers;
    if !are_required && !call.head().headers().any(is_mirror) {
        return Ok(());
    }
    let tool = call.name().and_then(|name| handler.get_tool(&name));
    let Some(tool) = tool.filter(|tool| mentions_header(&tool.input_schema)) else {
        return Ok(());
    };
    // Clients leave out a tool whose annotations are invalid, so they would send no headers for it.
    let mirrored = ParamHeaders::from_schema(&tool.schema_as_json_value());
    mirrored.map_or(Ok(()), |mirrored| call.check_param_headers(&mirrored))
}

/// Spares nearly every call a copy of its tool's schema.
fn mentions_header(schema: &JsonObject) -> bool {
    let nested = |value: &Value| value.as_object().is_some_and(mentions_header);
    schema
        .iter()
        .any(|(key, value)| key == "x-mcp-header" || nested(value))
}
