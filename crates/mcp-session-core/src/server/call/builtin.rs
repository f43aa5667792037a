//! Decides who answers a call. The session layer takes the handshake, discovery, pings and log levels itself.

use super::running::Response;
use super::{Calls, Purpose};
use crate::server::context::Notice;
use crate::server::record::Record;
use crate::server::{Call, CallId, Event, Reply};
use crate::{Json, LogLevel, RpcError, Version};

impl Calls<'_> {
    /// Answers `call`, or hands it to the host.
    pub(crate) fn dispatch(&mut self, call: Call) {
        let is_stateless = !call.version().has_handshake();
        if self.cx.config().host_answers_everything {
            let purpose = match call.method() {
                "initialize" => Purpose::Handshake,
                "subscriptions/listen" if is_stateless => Purpose::HostSubscription,
                _ => Purpose::Plain,
            };
            return self.hand_to_host(call, purpose);
        }
        let answer = match call.method() {
            "initialize" => Ok(self.cx.gate.introduction(call.version())),
            "server/discover" if is_stateless => Ok(self.cx.gate.introduction(call.version())),
            "ping" => Ok(Reply::empty()),
            "logging/setLevel" => self.set_log_level(&call),
            _ => match self.purpose_of(&call) {
                Ok(purpose) => return self.hand_to_host(call, purpose),
                Err(error) => Err(error),
            },
        };
        let mut buffer = Vec::new();
        let outcome = self.cx.gate.encode(self.cx.now, &call, answer, &mut buffer);
        let error_code = outcome.error_code();
        // Nothing can have ended a call that the host has yet to hear of.
        let _ = self.respond(call.id(), outcome);
        if self.table.reports_served {
            self.cx.events.push(Event::Served(call, error_code));
        }
    }

    pub(super) fn hand_to_host(&mut self, call: Call, purpose: Purpose) {
        self.table.calls[call.id()].set_purpose(purpose);
        self.cx.events.push(Event::Call(call));
    }

    /// Sends the host's answer to `initialize`, which may choose another version or refuse the session.
    pub(super) fn finish_handshake(&mut self, id: CallId, response: Response<'_>) {
        let call = &self.table.calls[id];
        let Some(session) = call.session else {
            return self.finish(id, response);
        };
        let info = self.sessions[session].info().clone();
        if response.error_code.is_some() {
            // Some clients adopt a session ID even from an error.
            let reader = self.delivery.streams()[call.stream].reader();
            if let Some(exchange) = reader.and_then(|id| self.delivery.exchange_mut(id)) {
                exchange.remove_header("mcp-session-id");
            }
            self.cx.notices.push_back(Notice::HandshakeRefused(session));
        } else if let Some(version) = chosen_version(response.line)
            && version != info.version()
        {
            let (capabilities, client_info) = info.client_texts();
            let record = Record::Initialized {
                version,
                capabilities,
                client_info,
            };
            self.change_session(id, record);
        }
        self.finish(id, response);
    }

    fn set_log_level(&mut self, call: &Call) -> Result<Reply, RpcError> {
        if !self.cx.gate.declares_logging {
            return Err(RpcError::method_not_found(call.method()));
        }
        let level = call.params().get("level").map(Json::parse::<LogLevel>);
        let Some(Ok(level)) = level else {
            return Err(RpcError::invalid_params(
                "`level` must be a log level, from debug to emergency",
            ));
        };
        self.change_session(call.id(), Record::LogLevel(level));
        Ok(Reply::empty())
    }
}

/// The version that an encoded response to `initialize` names, if a session can have it.
fn chosen_version(line: &[u8]) -> Option<Version> {
    let response = Json::trusted(str::from_utf8(line).ok()?.trim_ascii_end());
    let name = response.get("result")?.get("protocolVersion")?.string()?;
    Version::parse(&name).filter(|version| version.has_handshake())
}
