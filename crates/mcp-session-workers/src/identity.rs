//! Who sent a request, in a form that travels from the Worker to an object.

use std::net::SocketAddr;
use std::sync::Arc;

use mcp_session_core::Time;
use mcp_session_core::server::{Caller, RequestHead};
use serde::{Deserialize, Serialize};
use serde_json::Value;

/// Who sent a request. The default is an anonymous caller.
#[derive(Clone, Default, Serialize, Deserialize)]
pub struct Identity {
    principal: Option<String>,
    claims: Value,
    expires_at: Option<Time>,
    #[cfg(feature = "oauth")]
    token: Option<crate::oauth::Claims>,
}

pub(crate) struct Claims(pub(crate) Value);

impl Identity {
    /// An authenticated user or service. A session belongs to the principal that opened it, so this must
    /// outlast a refreshed token.
    pub fn new(principal: impl Into<String>) -> Self {
        Self {
            principal: Some(principal.into()),
            ..Self::default()
        }
    }

    /// Adds a value for [`Call::claims`](crate::Call::claims). It is JSON because it has to travel from
    /// the Worker to the object.
    #[must_use]
    pub fn with_claims(self, claims: Value) -> Self {
        Self { claims, ..self }
    }

    /// The identity of a caller whom the resource server has admitted.
    #[cfg(feature = "oauth")]
    pub(crate) fn of_token(caller: &Caller) -> Self {
        Self {
            principal: caller.principal.as_deref().map(str::to_owned),
            claims: Value::Null,
            expires_at: caller.expires_at,
            token: caller
                .extension
                .as_deref()
                .and_then(|it| it.downcast_ref())
                .cloned(),
        }
    }

    /// Adds what the application's hook says of the same caller. Its principal comes first.
    pub(crate) fn refined_by(self, named: Self) -> Self {
        Self {
            principal: named.principal.or(self.principal),
            claims: named.claims,
            expires_at: self.expires_at.or(named.expires_at),
            #[cfg(feature = "oauth")]
            token: self.token.or(named.token),
        }
    }

    pub(crate) fn principal(&self) -> Option<&str> {
        self.principal.as_deref()
    }

    pub(crate) fn caller(&self, head: &RequestHead) -> Caller {
        let mut caller = Caller::default().with(Claims(self.claims.clone()));
        caller.principal = self.principal().map(Arc::from);
        caller.expires_at = self.expires_at;
        caller.peer = head
            .header("cf-connecting-ip")
            .and_then(|ip| Some(SocketAddr::new(ip.parse().ok()?, 0)));
        #[cfg(feature = "oauth")]
        if let Some(token) = &self.token {
            return caller.or(Caller::default().with(token.clone()));
        }
        caller
    }
}

impl std::fmt::Debug for Identity {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("Identity").finish_non_exhaustive()
    }
}
