//! Calls and sessions, on one of the server's shards.

use std::cell::Cell;
use std::ops::Deref;
use std::time::Duration;

use mcp_session_core::Time;
use mcp_session_core::server::{self as core, Endpoint};
use mcp_session_handler::{self as handler, Host, Waiters};

use super::{Server, buffers};
use crate::clock;
use crate::runtime::BoxFuture;

thread_local!(static LAST_YIELD: Cell<Time> = const { Cell::new(Time::EPOCH) });

/// One request from a client, and the way back to that client. Cloning it is cheap.
///
/// It dereferences to [`handler::Call`], which sends and waits, and on to [`core::Call`] and
/// [`core::Message`], which say what was asked and by whom: the arguments, headers, session ID, principal,
/// peer, version and the client's capabilities.
///
/// Sending waits while the client is slow to read, and fails once the call is cancelled, so `?` is
/// enough to stop a loop.
#[derive(Clone, Debug)]
pub struct Call(handler::Call<ShardHandle>);

/// One client's session, for messages that belong to no call.
pub type Session = handler::Session<ShardHandle>;

impl Call {
    pub(super) fn new(server: Server, shard: usize, request: core::Call) -> Self {
        Self(handler::Call::new(ShardHandle::new(server, shard), request))
    }

    /// The server that this call came to.
    pub fn server(&self) -> &Server {
        &self.host().server
    }

    pub(super) fn shard(&self) -> usize {
        self.host().index
    }
}

impl Deref for Call {
    type Target = handler::Call<ShardHandle>;

    fn deref(&self) -> &Self::Target {
        &self.0
    }
}

/// The part of a [`Server`] that holds a call or session.
#[derive(Clone, Debug)]
pub struct ShardHandle {
    server: Server,
    index: usize,
}

impl ShardHandle {
    pub(super) fn new(server: Server, index: usize) -> Self {
        Self { server, index }
    }
}

impl Host for ShardHandle {
    type Sleep = BoxFuture<()>;

    #[inline]
    fn change<T>(&self, work: impl FnOnce(&mut Endpoint, &mut Waiters) -> T) -> T {
        self.server.with_shard(self.index, |shard| {
            work(&mut shard.endpoint, &mut shard.waiters)
        })
    }

    #[inline]
    fn now(&self) -> Time {
        clock::now()
    }

    #[inline]
    fn recent_time(&self) -> Time {
        clock::recent()
    }

    fn sleep(&self, span: Duration) -> BoxFuture<()> {
        self.server.sleep(span)
    }

    #[inline]
    fn with_buffer<T>(&self, encode: impl FnOnce(&mut Vec<u8>) -> T) -> T {
        buffers::with_scratch(encode)
    }

    /// A sender that never has to wait yields whenever [`clock::recent`] has moved on. Its messages then share
    /// writes, yet go out while it computes, and it cannot starve the other tasks of its thread.
    #[inline]
    fn should_yield(&self, now: Time) -> bool {
        LAST_YIELD.replace(now) != now
    }
}
