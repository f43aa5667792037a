//! The spans of a client's calls.

use std::borrow::Cow;

use mcp_session_core::Dialect;
use mcp_session_core::client::{Error, Reply, Request, ServerInfo};
use tracing::Span;

use super::{Failure, Operation, are_wanted, fail};

/// The span of a call that is about to be sent, if anybody wants it, and the request with that span's context.
#[inline]
pub(crate) fn of_sent(request: Request) -> (Request, Option<Span>) {
    if !are_wanted() {
        return (request, None);
    }
    let operation = Operation {
        method: request.method(),
        subject: request.name().map(Cow::Borrowed),
    };
    let span = operation.span("client");
    #[cfg(feature = "opentelemetry")]
    let request = super::context::pass_on(&span, request);
    (request, Some(span))
}

pub(crate) fn record_outcome(
    span: &Span,
    server: Option<&ServerInfo>,
    outcome: &Result<Reply, Error>,
) {
    if let Some(server) = server {
        span.record("mcp.protocol.version", server.version().as_str());
        // A pipe may be a child's standard streams or a WebSocket.
        if server.dialect() != Dialect::Pipe {
            span.record("network.transport", "tcp");
        }
    }
    if let Some(failure) = failure_of(outcome) {
        fail(span, failure);
    }
}

fn failure_of(outcome: &Result<Reply, Error>) -> Option<Failure> {
    Some(match outcome {
        Ok(reply) => match reply.rpc_error() {
            Some(error) => Failure::Code(error.get("code")?.parse().ok()?),
            None if reply.is_error() => Failure::ToolError,
            None => return None,
        },
        Err(Error::Rpc(error)) => Failure::Code(error.code),
        Err(Error::Cancelled | Error::Closed) => Failure::CANCELLED,
        Err(Error::TimedOut) => Failure::Unanswered("timeout"),
        Err(Error::Http(_)) => Failure::Unanswered("http_error"),
        Err(Error::Unreachable(_)) => Failure::Unanswered("unreachable"),
        Err(Error::OutcomeUnknown(_)) => Failure::Unanswered("outcome_unknown"),
        Err(Error::SessionLost) => Failure::Unanswered("session_lost"),
        Err(_) => Failure::Unanswered("_OTHER"),
    })
}
