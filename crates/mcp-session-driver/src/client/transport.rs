//! The core's two clients behind one set of methods.

use mcp_session_core::client::{self as core, ConnectionId, Output, PipeClient, RequestId};
use mcp_session_core::{Json, RpcError, Time};

use super::prelude::{CallId, Request, ServerInfo, Subscription};

#[allow(
    clippy::large_enum_variant,
    reason = "a client has one, for its whole life"
)]
pub(super) enum Transport {
    Http(core::Client),
    Pipe(PipeClient),
}

/// Stands for a pipe among a client's connections, so that it is paused and woken like one.
pub(super) fn pipe_id() -> ConnectionId {
    slotmap::KeyData::from_ffi(1).into()
}

/// Defines methods that both clients have.
macro_rules! on_either {
    ($($name:ident($this:ty $(, $argument:ident: $kind:ty)*) -> $output:ty;)*) => {$(
        pub(super) fn $name(self: $this, $($argument: $kind),*) -> $output {
            match self {
                Self::Http(core) => core.$name($($argument),*),
                Self::Pipe(core) => core.$name($($argument),*),
            }
        }
    )*};
}

impl Transport {
    on_either! {
        server(&Self) -> Option<&ServerInfo>;
        deadline(&Self) -> Option<Time>;
        call(&mut Self, request: Request, now: Time) -> CallId;
        subscribe(&mut Self, subscription: Subscription, now: Time) -> CallId;
        cancel(&mut Self, call: CallId, now: Time) -> ();
        respond(&mut Self, request: RequestId, answer: Result<Json<'_>, RpcError>, now: Time) -> bool;
        close(&mut Self, now: Time) -> ();
        handle_timeout(&mut Self, now: Time) -> ();
        poll_output(&mut Self) -> Option<Output>;
    }

    pub(super) fn http(&mut self) -> Option<&mut core::Client> {
        if let Self::Http(core) = self {
            Some(core)
        } else {
            None
        }
    }

    pub(super) fn pipe(&mut self) -> Option<&mut PipeClient> {
        if let Self::Pipe(core) = self {
            Some(core)
        } else {
            None
        }
    }

    pub(super) fn expects_data(&mut self, connection: ConnectionId) -> bool {
        self.http().is_none_or(|core| core.expects_data(connection))
    }

    pub(super) fn set_paused(&mut self, connection: ConnectionId, paused: bool, now: Time) {
        self.http()
            .into_iter()
            .for_each(|core| core.set_paused(connection, paused, now));
    }
}
