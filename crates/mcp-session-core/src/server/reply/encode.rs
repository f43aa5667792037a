//! Encodes what a handler returned as a JSON-RPC response, for the client's revision.

use super::{Body, Reply, watch_check};
use crate::json::{Json, JsonWriter};
use crate::jsonrpc::{RpcError, write};
use crate::server::{Call, Gate, Input};
use crate::{Time, Version, mirror};

/// An encoded [`Reply`] or error, for [`Endpoint::respond`](crate::server::Endpoint::respond).
#[derive(Debug)]
pub struct Outcome<'b>(pub(in crate::server) Encoded<'b>);

#[derive(Debug)]
pub(in crate::server) enum Encoded<'b> {
    /// The endpoint may swap `line` for another buffer, in place of copying it.
    Response {
        line: &'b mut Vec<u8>,
        error_code: Option<i64>,
        is_tool_error: bool,
    },
    /// The call needs input, which the endpoint asks for with requests to the client.
    Round(Box<(Call, Input)>),
    /// The call is a subscription, and the host must agree to it in this form too.
    Again(Box<Call>),
}

impl<'b> Outcome<'b> {
    /// The code that the client gets, if this is a JSON-RPC error.
    pub fn error_code(&self) -> Option<i64> {
        match self.0 {
            Encoded::Response { error_code, .. } => error_code,
            Encoded::Round(_) | Encoded::Again(_) => None,
        }
    }

    /// Whether this is a result with `isError`.
    pub fn is_tool_error(&self) -> bool {
        matches!(
            self.0,
            Encoded::Response {
                is_tool_error: true,
                ..
            }
        )
    }

    pub(in crate::server) fn error(id: Json<'_>, error: &RpcError, line: &'b mut Vec<u8>) -> Self {
        line.clear();
        write::error(line, Some(id), error);
        Self::response(line, Some(error.code), true)
    }

    fn response(line: &'b mut Vec<u8>, error_code: Option<i64>, is_error: bool) -> Self {
        line.push(b'\n');
        Self(Encoded::Response {
            line,
            error_code,
            is_tool_error: is_error && error_code.is_none(),
        })
    }

    fn failure(call: &Call, mut error: RpcError, line: &'b mut Vec<u8>) -> Self {
        error.code = code_in(call.version(), error.code);
        Self::error(call.request_id(), &error, line)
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
        let outcome = self.encode_response(now, call, returned, buffer);
        if let Encoded::Response { error_code, .. } = outcome.0
            && let Some(again) = watch_check::next(self.config(), call, error_code)
        {
            return Outcome(Encoded::Again(Box::new(again)));
        }
        outcome
    }

    fn encode_response<'b>(
        &self,
        now: Time,
        call: &Call,
        returned: Result<Reply, RpcError>,
        buffer: &'b mut Vec<u8>,
    ) -> Outcome<'b> {
        let is_error = returned.as_ref().is_ok_and(Reply::is_error);
        let body = match returned {
            Ok(Reply(body)) => body,
            Err(error) => return Outcome::failure(call, error, buffer),
        };
        buffer.clear();
        let has_handshake = call.version().has_handshake();
        let mut error_code = None;
        match body {
            Body::Text { text, is_error } => {
                write::open_result(buffer, call.request_id());
                self.write_text(call, &text, is_error, buffer);
            }
            Body::Object(object) if has_handshake => {
                object.write(write::open_result(buffer, call.request_id()));
            }
            Body::Object(object) => {
                write::open_result(buffer, call.request_id());
                object.write_stateless(call.method(), &self.server_info_member, buffer);
            }
            Body::Input(input) => {
                if let Err(error) = check_input(call, &input) {
                    return Outcome::failure(call, error, buffer);
                }
                if has_handshake {
                    return Outcome(Encoded::Round(Box::new((call.clone(), *input))));
                }
                write::open_result(buffer, call.request_id());
                self.write_input_required(now, call, &input, buffer);
            }
            Body::RawError { json, code } => {
                if code_in(call.version(), code) != code {
                    let error = Json::trusted(&json)
                        .parse()
                        .unwrap_or_else(RpcError::internal);
                    return Outcome::failure(call, error, buffer);
                }
                buffer
                    .text(r#"{"jsonrpc":"2.0","id":"#)
                    .json(call.request_id());
                buffer.text(r#","error":"#).text(&json);
                error_code = Some(code);
            }
        }
        buffer.text("}");
        if buffer.len() > self.config().limits.message_bytes {
            let cause = "the result is larger than the server's `limits.message_bytes`";
            return Outcome::failure(call, RpcError::internal(cause), buffer);
        }
        Outcome::response(buffer, error_code, is_error)
    }

    fn write_text(&self, call: &Call, text: &str, is_error: bool, out: &mut Vec<u8>) {
        out.text(r#"{"content":[{"type":"text","text":"#)
            .string(text)
            .text("}]");
        if is_error {
            out.text(r#","isError":true"#);
        }
        if !call.version().has_handshake() {
            out.text(r#","resultType":"complete","_meta":{"#);
            out.text(&self.server_info_member).text("}");
        }
        out.text("}");
    }

    fn write_input_required(&self, now: Time, call: &Call, input: &Input, out: &mut Vec<u8>) {
        out.text(r#"{"resultType":"input_required","#);
        if !input.requests.is_empty() {
            out.text(r#""inputRequests":"#);
            out.value(&input.requests)
                .expect("a `Value` always serialises");
            out.text(",");
        }
        if let Some(state) = &input.state {
            let expiry = now + self.config().limits.input_timeout;
            let sealed = self
                .sealer
                .seal(state, expiry, call.principal(), call.envelope());
            out.text(r#""requestState":"#).string(&sealed).text(",");
        }
        out.text(r#""_meta":{"#)
            .text(&self.server_info_member)
            .text("}}");
    }
}

/// The code under which an error goes out. 2026-07-28 forbids two of the earlier ones.
fn code_in(version: Version, code: i64) -> i64 {
    match code {
        _ if version.has_handshake() => code,
        RpcError::RESOURCE_NOT_FOUND => RpcError::INVALID_PARAMS,
        RpcError::URL_ELICITATION_REQUIRED => RpcError::INTERNAL_ERROR,
        _ => code,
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
