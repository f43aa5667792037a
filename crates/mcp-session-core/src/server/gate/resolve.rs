//! Shows our own requests to [`resolution`](crate::resolution).

use std::borrow::Cow;
use std::net::IpAddr;
use std::sync::Arc;

use super::{Action, Admitted};
use crate::jsonrpc::{Envelope, Field, Kind, Text};
use crate::resolution::{Carrier, Request, Resolution, client_address};
use crate::server::http::Header;
use crate::server::{Caller, Config, Holder, Reason, Refusal, RequestHead};

/// The parts of a request that can name or suggest its session.
#[derive(Clone, Copy)]
pub(crate) struct RequestParts<'a> {
    head: &'a RequestHead,
    /// `None` before the host has authenticated the request.
    caller: Option<&'a Caller>,
    /// The first message of a POST.
    message: Option<&'a Envelope<Text>>,
}

impl<'a> RequestParts<'a> {
    pub(crate) fn of(request: &'a Admitted) -> Self {
        Self::new(&request.head, &request.caller, &request.action)
    }

    pub(crate) fn without_body(head: &'a RequestHead, caller: &'a Caller) -> Self {
        Self {
            head,
            caller: Some(caller),
            message: None,
        }
    }

    pub(super) fn new(head: &'a RequestHead, caller: &'a Caller, action: &'a Action) -> Self {
        let mut parts = Self::without_body(head, caller);
        if let Action::Post(post) = action {
            parts.message = Some(post.first());
        }
        parts
    }

    /// The principal, in a form that can be kept without a copy.
    pub(crate) fn shared_principal(&self) -> Option<&'a Arc<str>> {
        self.caller?.principal.as_ref()
    }

    /// Whom the request counts against.
    pub(crate) fn holder(&self, config: &Config) -> Holder {
        let forwarded = client_address(self, &config.trusted_proxies);
        Holder::new(self.shared_principal(), forwarded.or(self.peer()))
    }
}

impl Resolution {
    /// The first step of resolution, for one of our own requests.
    pub(super) fn of(
        carriers: &[Carrier],
        head: &RequestHead,
        message: Option<&Envelope<Text>>,
    ) -> Result<Self, Refusal> {
        let parts = RequestParts {
            head,
            caller: None,
            message,
        };
        Self::read(carriers, &parts)
            .map_err(|ambiguous| Reason::InvalidRequest.because(ambiguous.to_string()))
    }
}

impl Request for RequestParts<'_> {
    fn method(&self) -> &str {
        self.head.method()
    }

    fn query(&self) -> &str {
        self.head.query()
    }

    fn headers(&self, name: &str) -> impl Iterator<Item = &str> {
        self.head.all_named(name)
    }

    #[inline]
    fn header(&self, name: &str) -> Option<&str> {
        match name {
            "mcp-session-id" => self.head.get(Header::SessionId),
            "x-connection-id" => self.head.get(Header::ConnectionId),
            "last-event-id" => self.head.get(Header::LastEventId),
            _ => self.head.header(name),
        }
    }

    fn id_in_body(&self) -> Option<Cow<'_, str>> {
        self.message?.field(Field::ConnectionId)?.string()
    }

    fn id_in_params(&self) -> Option<Cow<'_, str>> {
        self.message?.field(Field::ParamsConnectionId)?.string()
    }

    fn is_initialize(&self) -> bool {
        self.message.is_some_and(|message| {
            message.kind() == Kind::Request && message.method() == "initialize"
        })
    }

    fn principal(&self) -> Option<&str> {
        self.caller?.principal.as_deref()
    }

    fn peer(&self) -> Option<IpAddr> {
        Some(self.caller?.peer?.ip())
    }
}
