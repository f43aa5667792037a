//! What a handler returns, and its encoding for the client's revision.

use std::borrow::Cow;
use std::sync::Arc;

use serde::Serialize;

use super::{Call, Gate, Input};
use crate::json::{Json, JsonWriter, Span};
use crate::jsonrpc::{RpcError, meta, write};
use crate::{Time, mirror};

/// The methods whose results carry caching hints in 2026-07-28.
const CACHEABLE: [&str; 6] = [
    "server/discover",
    "tools/list",
    "prompts/list",
    "resources/list",
    "resources/templates/list",
    "resources/read",
];

/// A call's result, or the [`Input`] that it needs first.
///
/// It is the same for every revision. What 2026-07-28 adds (`resultType`, the server's name, and the
/// caching hints `ttlMs: 0` and `cacheScope: "private"`) is filled in unless the result has its own.
#[derive(Clone, Debug)]
pub struct Reply(Body);

#[derive(Clone, Debug)]
enum Body {
    Text {
        text: Cow<'static, str>,
        is_error: bool,
    },
    Object(Arc<Object>),
    Input(Box<Input>),
}

/// A serialised result, and which of the members that we might add it has already.
#[derive(Debug, Default)]
struct Object {
    json: String,
    is_empty: bool,
    has_result_type: bool,
    has_ttl: bool,
    has_cache_scope: bool,
    has_server_info: bool,
    meta: Option<Span>,
}

impl Reply {
    /// A tool's result that is one piece of text.
    pub fn text(text: impl Into<Cow<'static, str>>) -> Self {
        Self(Body::Text {
            text: text.into(),
            is_error: false,
        })
    }

    /// A tool's failure, as text that the model can read and act on.
    pub fn tool_error(text: impl Into<Cow<'static, str>>) -> Self {
        Self(Body::Text {
            text: text.into(),
            is_error: true,
        })
    }

    /// A tool's result that is data, which must serialise as an object. It goes out as `structuredContent`,
    /// and also as text for clients that do not read that.
    ///
    /// ```
    /// use mcp_session_core::{json, server::Reply};
    ///
    /// assert!(Reply::structured(&json!({ "celsius": 21.5 })).is_ok());
    /// assert!(Reply::structured(&21.5).is_err());
    /// ```
    pub fn structured(data: &(impl Serialize + ?Sized)) -> Result<Self, RpcError> {
        let (data, mut result) = (object_text(data)?, Vec::new());
        result
            .text(r#"{"content":[{"type":"text","text":"#)
            .string(&data);
        result
            .text(r#"}],"structuredContent":"#)
            .text(&data)
            .text("}");
        Ok(Self::object(written_text(&result)))
    }

    /// `{}`
    pub fn empty() -> Self {
        Self::object("{}".into())
    }

    /// The whole result of any method, which must serialise as an object. That is done here, once: clones share the text.
    pub fn json(result: &(impl Serialize + ?Sized)) -> Result<Self, RpcError> {
        object_text(result).map(Self::object)
    }

    /// `json` must be an object that a [`JsonWriter`] wrote.
    pub(super) fn object(json: String) -> Self {
        let mut object = Object {
            is_empty: true,
            ..Object::default()
        };
        Json::trusted(&json).for_each_member(|key, value| {
            object.is_empty = false;
            match key {
                "resultType" => object.has_result_type = true,
                "ttlMs" => object.has_ttl = true,
                "cacheScope" => object.has_cache_scope = true,
                "_meta" => {
                    object.meta = Some(Span::within(json.as_bytes(), value.text().as_bytes()));
                    object.has_server_info =
                        !value.is_object() || value.get(meta::SERVER_INFO).is_some();
                }
                _ => {}
            }
        });
        Self(Body::Object(Arc::new(Object { json, ..object })))
    }
}

fn object_text(result: &(impl Serialize + ?Sized)) -> Result<String, RpcError> {
    match Vec::with_capacity(256).value(result) {
        Ok(json) if json.starts_with(b"{") => Ok(written_text(json)),
        Ok(_) => Err(RpcError::internal(
            "the handler's result is not a JSON object",
        )),
        Err(error) => Err(RpcError::internal(format_args!(
            "the handler's result is not JSON: {error}"
        ))),
    }
}

/// The check and a copy together are quicker than `String::from_utf8`.
fn written_text(json: &[u8]) -> String {
    simdutf8::basic::from_utf8(json)
        .expect("only text was written")
        .into()
}

impl From<Input> for Reply {
    fn from(input: Input) -> Self {
        Self(Body::Input(Box::new(input)))
    }
}

/// An encoded [`Reply`] or error, for [`Endpoint::respond`](super::Endpoint::respond).
#[derive(Debug)]
pub struct Outcome<'b>(pub(super) Encoded<'b>);

#[derive(Debug)]
pub(super) enum Encoded<'b> {
    /// The endpoint may swap `line` for another buffer, in place of copying it.
    Response {
        line: &'b mut Vec<u8>,
        error_code: Option<i64>,
    },
    /// A round that is played over server requests.
    Round(Box<(Call, Input)>),
}

impl<'b> Outcome<'b> {
    pub(super) fn error(id: Json<'_>, error: &RpcError, line: &'b mut Vec<u8>) -> Self {
        line.clear();
        write::error(line, Some(id), error);
        line.push(b'\n');
        Self(Encoded::Response {
            line,
            error_code: Some(error.code),
        })
    }
}

impl Gate {
    /// Encodes what a handler returned for `call`, into `buffer`.
    pub fn encode<'b>(
        &self,
        now: Time,
        call: &Call,
        returned: Result<Reply, RpcError>,
        buffer: &'b mut Vec<u8>,
    ) -> Outcome<'b> {
        buffer.clear();
        let mut error = match returned.and_then(|reply| self.write_result(now, call, reply, buffer))
        {
            Ok(Some(input)) => return Outcome(Encoded::Round(Box::new((call.clone(), input)))),
            Ok(None) if buffer.len() <= self.config().limits.message_bytes => {
                buffer.push(b'\n');
                return Outcome(Encoded::Response {
                    line: buffer,
                    error_code: None,
                });
            }
            Ok(None) => {
                RpcError::internal("the result is larger than the server's `limits.message_bytes`")
            }
            Err(error) => error,
        };
        if !call.version.has_handshake() {
            // 2026-07-28 forbids these two codes.
            error.code = match error.code {
                RpcError::RESOURCE_NOT_FOUND => RpcError::INVALID_PARAMS,
                RpcError::URL_ELICITATION_REQUIRED => RpcError::INTERNAL_ERROR,
                code => code,
            };
        }
        Outcome::error(call.request_id(), &error, buffer)
    }

    /// Gives back input that has to be asked for over server requests.
    fn write_result(
        &self,
        now: Time,
        call: &Call,
        reply: Reply,
        out: &mut Vec<u8>,
    ) -> Result<Option<Input>, RpcError> {
        let stateless = !call.version.has_handshake();
        write::open_result(out, call.request_id());
        match reply.0 {
            Body::Text { text, is_error } => {
                out.text(r#"{"content":[{"type":"text","text":"#)
                    .string(&text);
                out.text(if is_error {
                    r#"}],"isError":true"#
                } else {
                    "}]"
                });
                if stateless {
                    out.text(r#","resultType":"complete","_meta":{"#)
                        .text(&self.server_info_member)
                        .text("}");
                }
                out.text("}");
            }
            Body::Object(object) if stateless => self.write_stateless(call, &object, out),
            Body::Object(object) => _ = out.text(&object.json),
            Body::Input(input) => {
                check_input(call, &input)?;
                if !stateless {
                    return Ok(Some(*input));
                }
                self.write_input_required(now, call, &input, out);
            }
        }
        out.text("}");
        Ok(None)
    }

    fn write_stateless(&self, call: &Call, object: &Object, out: &mut Vec<u8>) {
        let start = out.len();
        out.text(&object.json);
        if let Some(meta) = object.meta.filter(|_| !object.has_server_info) {
            let is_empty = object.json[meta.range()][1..].trim_ascii_start() == "}";
            let inside = start + meta.range().start + 1;
            out.splice(
                inside..inside,
                self.server_info_member
                    .bytes()
                    .chain((!is_empty).then_some(b',')),
            );
        }
        out.pop();
        let mut separator = if object.is_empty { "" } else { "," };
        let mut add = |wanted: bool, parts: &[&str]| {
            if wanted {
                parts.iter().fold(
                    out.text(std::mem::replace(&mut separator, ",")),
                    |out, part| out.text(part),
                );
            }
        };
        let cacheable = CACHEABLE.contains(&call.method());
        add(!object.has_result_type, &[r#""resultType":"complete""#]);
        add(cacheable && !object.has_ttl, &[r#""ttlMs":0"#]);
        add(
            cacheable && !object.has_cache_scope,
            &[r#""cacheScope":"private""#],
        );
        add(
            object.meta.is_none(),
            &[r#""_meta":{"#, &self.server_info_member, "}"],
        );
        out.text("}");
    }

    fn write_input_required(&self, now: Time, call: &Call, input: &Input, out: &mut Vec<u8>) {
        out.text(r#"{"resultType":"input_required","#);
        if !input.requests.is_empty() {
            out.text(r#""inputRequests":"#)
                .value(&input.requests)
                .expect("a `Value` always serialises")
                .text(",");
        }
        if let Some(state) = &input.state {
            let expiry = now + self.config().limits.input_timeout;
            out.text(r#""requestState":"#)
                .string(
                    &self
                        .sealer
                        .seal(state, expiry, call.principal(), &call.envelope),
                )
                .text(",");
        }
        out.text(r#""_meta":{"#)
            .text(&self.server_info_member)
            .text("}}");
    }
}

fn check_input(call: &Call, input: &Input) -> Result<(), RpcError> {
    // The methods that may take input are exactly those that name a tool, prompt or resource.
    if mirror::name_source(call.method()).is_none() {
        return Err(RpcError::internal(
            "only tools/call, prompts/get and resources/read can ask for input",
        ));
    }
    if input.requests.is_empty() && input.state.is_none() {
        return Err(RpcError::internal(
            "the handler asked for input, but gave no request and no state",
        ));
    }
    input.check_capabilities(call.client_capabilities())
}
