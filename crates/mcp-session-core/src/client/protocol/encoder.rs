//! Writes requests as the revision in use wants them.

use serde_json::{Value, json};

use super::tool_headers::ToolHeaders;
use crate::client::transport::{Class, Outgoing, Serial};
use crate::client::{Config, Request};
use crate::json::{JsonWriter, one_line};
use crate::jsonrpc::{meta, write};
use crate::{Version, mirror};

/// Whether a request describes the client itself, as in 2026-07-28, or leaves that to the handshake.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Era {
    Handshake,
    Stateless,
}

#[derive(Debug)]
pub(super) struct Encoder {
    /// The members of `_meta` that describe the client in 2026-07-28, each followed by a comma.
    identity: Vec<u8>,
    /// The member for the log level, in the same form.
    log_level: Vec<u8>,
    /// The level of the application's latest `logging/setLevel`, which replaces that of the settings.
    requested_level: Option<String>,
    tool_headers: ToolHeaders,
}

impl Encoder {
    pub(super) fn new(config: &Config) -> Self {
        let identity = [
            member(
                meta::PROTOCOL_VERSION,
                &Version::V2026_07_28.as_str().into(),
            ),
            member(meta::CLIENT_INFO, &config.client_info),
            member(meta::CLIENT_CAPABILITIES, &config.stateless_capabilities()),
        ];
        let log_level = config
            .log_level
            .map(|level| member(meta::LOG_LEVEL, &json!(level)));
        Self {
            identity: identity.concat(),
            log_level: log_level.unwrap_or_default(),
            requested_level: None,
            tool_headers: ToolHeaders::default(),
        }
    }

    pub(super) fn requested_level(&self) -> Option<&str> {
        self.requested_level.as_deref()
    }

    pub(super) fn set_requested_level(&mut self, level: String) {
        self.log_level = member(meta::LOG_LEVEL, &level.as_str().into());
        self.requested_level = Some(level);
    }

    pub(super) fn tool_headers(&mut self) -> &mut ToolHeaders {
        &mut self.tool_headers
    }

    pub(super) fn encode(
        &self,
        request: &Request,
        serial: Serial,
        progress_token: u64,
        class: Class,
        era: Era,
    ) -> Outgoing {
        let mut body = Vec::with_capacity(128 + request.len() + self.identity.len());
        if request.is_notification() {
            write::open_notification(&mut body, request.method());
        } else {
            write::open_request(&mut body, serial, request.method());
        }
        let defaults = (era == Era::Stateless).then_some((&*self.identity, &*self.log_level));
        request.write_params(&mut body, progress_token, defaults);
        body.push(b'}');

        let mut mirrored = Vec::new();
        if era == Era::Stateless {
            mirrored.push(("mcp-method".into(), mirror::encode(request.method()).into()));
            if let Some(name) = request.name() {
                mirrored.push(("mcp-name".into(), mirror::encode(name).into()));
            }
            for (name, value) in self.tool_headers.for_request(request) {
                mirrored.push((name.to_owned().into(), value));
            }
        }
        Outgoing {
            body,
            class,
            mirrored,
        }
    }
}

pub(super) fn cancellation(serial: Serial, reason: Option<&str>) -> Vec<u8> {
    let mut body = Vec::new();
    write::open_notification(&mut body, "notifications/cancelled");
    body.text(r#"{"requestId":"#).integer(serial);
    if let Some(reason) = reason {
        body.text(r#","reason":"#).string(reason);
    }
    body.text("}}");
    body
}

fn member(key: &str, value: &Value) -> Vec<u8> {
    let mut out = Vec::new();
    out.string(key).text(":").text(&one_line(value)).text(",");
    out
}
