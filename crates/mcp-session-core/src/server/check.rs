//! The host's check of what a caller asks for, between parsing and the endpoint.

use std::any::Any;
use std::borrow::Cow;
use std::net::SocketAddr;
use std::time::Duration;

use super::message::find_extension;
use super::{Admitted, Caller, Reason, Refusal, RequestHead};
use crate::Json;
use crate::jsonrpc::{Envelope, Text};

/// The requests by which a client cancels a task, or answers its questions.
const UNCHECKED_METHODS: [&str; 2] = ["tasks/cancel", "tasks/update"];

/// A JSON-RPC request that has been parsed, and has not yet had any effect.
#[derive(Clone, Copy)]
pub struct ParsedRequest<'a> {
    envelope: &'a Envelope<Text>,
    head: &'a RequestHead,
    caller: &'a Caller,
}

impl<'a> ParsedRequest<'a> {
    /// The method, such as `tools/call`.
    pub fn method(&self) -> &'a str {
        self.envelope.method()
    }

    /// The tool or prompt that it names, or the resource's URI. Its handler sees the same.
    pub fn name(&self) -> Option<Cow<'a, str>> {
        self.envelope.name()
    }

    /// Its parameters.
    pub fn params(&self) -> Option<Json<'a>> {
        self.envelope.params()
    }

    /// The HTTP request that carried it.
    pub fn head(&self) -> &'a RequestHead {
        self.head
    }

    /// Who the host's authentication says that this is.
    pub fn principal(&self) -> Option<&'a str> {
        self.caller.principal.as_deref()
    }

    /// The other end of the connection, which may be a proxy.
    pub fn peer(&self) -> Option<SocketAddr> {
        self.caller.peer
    }

    /// The value of this type that authentication gave its caller.
    pub fn extension<T: Any>(&self) -> Option<&'a T> {
        find_extension(self.caller.extension.as_ref()?)
    }
}

impl std::fmt::Debug for ParsedRequest<'_> {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("ParsedRequest")
            .field("method", &self.method())
            .finish_non_exhaustive()
    }
}

impl Admitted {
    /// Passes each JSON-RPC request to `check`, and stops at the first refusal.
    ///
    /// Notifications, responses, `tasks/cancel` and `tasks/update` are not passed. So a caller who is
    /// refused can still cancel its calls and answer the server.
    pub fn check(
        &self,
        check: impl Fn(&ParsedRequest<'_>) -> Result<(), Refusal>,
    ) -> Result<(), Refusal> {
        let (head, _, caller) = self.parts();
        for envelope in self.requests() {
            if UNCHECKED_METHODS.contains(&envelope.method()) {
                continue;
            }
            let request = ParsedRequest {
                envelope,
                head,
                caller,
            };
            check(&request).map_err(|refusal| refusal.answering_to(self))?;
        }
        Ok(())
    }
}

impl Refusal {
    /// A 403, which tells the client `why`.
    pub fn forbidden(why: impl Into<String>) -> Self {
        Reason::Forbidden.because(why.into())
    }

    /// A 429, which tells the client to `wait`.
    pub fn rate_limited(wait: Duration) -> Self {
        let seconds = wait
            .as_secs()
            .saturating_add((wait.subsec_nanos() > 0).into());
        Reason::RateLimited
            .because(format!("too many requests: try again in {seconds} s"))
            .with_header("retry-after", seconds.to_string())
    }
}
