//! The methods that the session layer answers itself: the handshake, discovery, ping and log levels.

use std::sync::Arc;

use super::Endpoint;
use super::calls::Role;
use super::requests::Context;
use crate::jsonrpc::Envelope;
use crate::server::record::Record;
use crate::server::{Admitted, Call, CallId, EndReason, Event, Reason, Refusal, Reply};
use crate::{Dialect, Json, LogLevel, RpcError, Time, Version};

impl Endpoint {
    /// Negotiates, and opens the session if there is to be one. The reply follows in [`Self::dispatch`].
    pub(super) fn initialize(
        &mut self,
        now: Time,
        request: &Admitted,
        message: &Envelope<Arc<str>>,
        context: Context,
    ) -> Result<Context, Refusal> {
        let (mut offered, mut capabilities, mut client_info) =
            (None, Json::EMPTY_OBJECT.text(), "");
        message
            .params()
            .unwrap_or(Json::EMPTY_OBJECT)
            .for_each_member(|key, value| match key {
                "protocolVersion" => offered = value.string(),
                "capabilities" if value.is_object() => capabilities = value.text(),
                "clientInfo" if value.is_object() => client_info = value.text(),
                _ => {}
            });
        let offered = offered.ok_or_else(|| {
            Refusal::invalid_params("`initialize` needs a `protocolVersion` string")
        })?;
        let version = Version::parse(&offered)
            .filter(|version| version.has_handshake())
            .unwrap_or(Version::LATEST_HANDSHAKE);
        let principal = request.caller.principal.as_deref();
        if capabilities.len() + client_info.len() + principal.map_or(0, str::len)
            > self.limits().session_state_bytes
        {
            return Err(Reason::TooLarge.because(
                "`capabilities` and `clientInfo` are larger than `limits.session_state_bytes`",
            ));
        }
        let session = match context.session {
            // An HTTP+SSE client cannot tell a resumed stream from a fresh one, so it may shake hands again.
            Some(session) if self.facts_of(session).one_stream => session,
            Some(_) => {
                return Err(Reason::InvalidRequest
                    .because("this session is initialized: for a new one, send no session ID"));
            }
            None if self.gate.config().issue_sessions => {
                self.open_session(now, None, Dialect::Streamable, version, principal)?
            }
            None => return Ok(Context { version, ..context }),
        };
        self.record(
            now,
            session,
            Record::Initialized {
                version,
                capabilities,
                client_info,
            },
        );
        let info = &self.sessions[session].info;
        if context.session.is_none() {
            self.events.push_back(Event::SessionOpened(info.clone()));
        }
        Ok(Context {
            session: Some(session),
            dialect: info.dialect,
            version,
        })
    }

    /// Answers `call`, or hands it to the host.
    pub(super) fn dispatch(&mut self, now: Time, call: Call) {
        if self.gate.config().host_answers_everything {
            self.calls[call.id].role = match (call.method(), call.version.has_handshake()) {
                ("initialize", _) => Role::Handshake,
                ("subscriptions/listen", false) => Role::HostSubscription,
                _ => Role::Plain,
            };
            return self.events.push_back(Event::Call(call));
        }
        let answer = match (call.method(), call.version.has_handshake()) {
            ("initialize", _) | ("server/discover", false) => {
                Ok(self.gate.introduction(call.version))
            }
            ("ping", _) => Ok(Reply::empty()),
            ("logging/setLevel", _) => self.set_log_level(now, &call),
            _ => match self.prepare_subscription(&call) {
                Ok(()) => return self.events.push_back(Event::Call(call)),
                Err(error) => Err(error),
            },
        };
        let mut buffer = Vec::new();
        let outcome = self.gate.encode(now, &call, answer, &mut buffer);
        // Nothing can have ended a call that the host has yet to hear of.
        let _ = self.respond(now, call.id, outcome);
    }

    /// Follows the host's answer to `initialize`, which may refuse the session or choose another version.
    pub(super) fn conclude_handshake(
        &mut self,
        now: Time,
        id: CallId,
        line: &mut Vec<u8>,
        error_code: Option<i64>,
    ) {
        let Some(session) = self.calls[id].session else {
            return self.finish(now, id, line, error_code);
        };
        let info = self.sessions[session].info.clone();
        let response = str::from_utf8(line)
            .ok()
            .map(|line| Json::trusted(line.trim_ascii_end()));
        let chosen = response.and_then(|json| {
            Version::parse(&json.get("result")?.get("protocolVersion")?.string()?)
        });
        if let Some(version) =
            chosen.filter(|&version| version != info.version && version.has_handshake())
        {
            let (capabilities, client_info) = info.client.split_at(info.capabilities_len as usize);
            self.record_for_call(
                now,
                id,
                Record::Initialized {
                    version,
                    capabilities,
                    client_info,
                },
            );
        }
        if error_code.is_none() {
            return self.finish(now, id, line, None);
        }
        // Some clients adopt a session ID even from an error.
        let reader = self.calls[id]
            .stream
            .and_then(|stream| self.streams[stream].reader);
        if let Some(head) = reader.and_then(|reader| self.exchanges[reader].head.as_mut()) {
            head.remove("mcp-session-id");
        }
        self.finish(now, id, line, error_code);
        self.end_session(now, info.id, EndReason::Closed);
    }

    fn set_log_level(&mut self, now: Time, call: &Call) -> Result<Reply, RpcError> {
        if !self.gate.declares_logging {
            return Err(RpcError::method_not_found(call.method()));
        }
        let level: Option<LogLevel> = call
            .params()
            .get("level")
            .and_then(|level| level.parse().ok());
        let level = level.ok_or_else(|| {
            RpcError::invalid_params("`level` must be a log level, from debug to emergency")
        })?;
        self.record_for_call(now, call.id, Record::LogLevel(level));
        Ok(Reply::empty())
    }
}
