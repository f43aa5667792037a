//! One connection's task: it opens the socket, and moves bytes between it and the core.

use std::future::poll_fn;
use std::io;
use std::sync::Arc;
use std::task::{Context, Poll, ready};

use mcp_session_core::client::ConnectionId;

use super::net::Connection;
use super::shared::Shared;
use super::tasks::while_wanted;
use super::transport::ChannelId;
use crate::runtime::{Runtime, Socket};

const READ_BYTES: usize = 32 << 10;
/// Reads in a row before other tasks get a turn.
const READS_PER_TURN: usize = 16;

pub(super) async fn run<R: Runtime>(shared: Arc<Shared<R>>, id: ConnectionId) {
    let outcome = connect_and_pump(&shared, id).await;
    let fault = outcome.err().map(|error| error.to_string());
    if let Some(fault) = &fault {
        tracing::debug!(fault, "a connection to an MCP server broke");
    }
    shared.with(|state, now| {
        if let Some(core) = state.http() {
            core.handle_closed(id, fault.as_deref(), now);
        }
    });
}

async fn connect_and_pump<R: Runtime>(shared: &Arc<Shared<R>>, id: ConnectionId) -> io::Result<()> {
    let Some(origin) = shared.lock().http().map(|core| core.origin().clone()) else {
        return Ok(());
    };
    let is_wanted = |cx: &Context<'_>| {
        shared
            .lock()
            .watch_channel(ChannelId::Connection(id), cx)
            .is_some()
    };
    let connector = shared.options().timed_connector();
    let Some(socket) = while_wanted(is_wanted, connector.connect(shared.runtime(), &origin)).await
    else {
        return Ok(());
    };
    let socket = socket.map_err(io::Error::other)?;
    shared.with(|state, now| {
        if let Some(core) = state.http() {
            core.set_forwarding(socket.forwarding().cloned());
            core.handle_connected(id, now);
        }
    });
    let mut pump = Pump {
        id,
        socket,
        incoming: vec![0; READ_BYTES],
        received: 0,
        outgoing: Vec::new(),
        written: 0,
    };
    poll_fn(|cx| pump.poll(shared, cx)).await
}

struct Pump {
    id: ConnectionId,
    socket: Connection,
    incoming: Vec<u8>,
    /// How much of `incoming` the core has yet to see.
    received: usize,
    outgoing: Vec<u8>,
    written: usize,
}

/// What the core wants of the connection now.
struct Wishes {
    is_paused: bool,
    has_more_to_send: bool,
    expects_data: bool,
}

impl Pump {
    fn poll<R: Runtime>(
        &mut self,
        shared: &Arc<Shared<R>>,
        cx: &mut Context<'_>,
    ) -> Poll<io::Result<()>> {
        for _ in 0..READS_PER_TURN {
            // After a response, the next call often follows at once.
            let is_busy = self.received > 0;
            let Some(wishes) = self.visit_core(shared, cx) else {
                return Poll::Ready(Ok(()));
            };
            let has_written_all = self.poll_write(cx).is_ready();
            if has_written_all && wishes.has_more_to_send {
                continue;
            }
            if wishes.is_paused {
                return Poll::Pending;
            }
            self.received = if (wishes.expects_data || is_busy) && has_written_all {
                ready!(self.socket.poll_read(cx, &mut self.incoming))?
            } else {
                ready!(self.socket.poll_read_now(cx, &mut self.incoming))?
            };
            if self.received == 0 {
                return Poll::Ready(Ok(()));
            }
        }
        cx.waker().wake_by_ref();
        Poll::Pending
    }

    /// Gives the core what was read, and takes what is to be written. `None` if it has closed the connection.
    fn visit_core<R: Runtime>(
        &mut self,
        shared: &Arc<Shared<R>>,
        cx: &Context<'_>,
    ) -> Option<Wishes> {
        let channel = ChannelId::Connection(self.id);
        shared.with(|state, now| {
            let received = std::mem::take(&mut self.received);
            if received > 0 && state.ending().is_none() {
                state
                    .http()?
                    .handle_data(self.id, &self.incoming[..received], now);
                state.drain(Some(channel), now);
            }
            let expects_data = state.http()?.expects_data(self.id);
            let channel = state.watch_channel(channel, cx)?;
            if self.outgoing.is_empty() {
                self.outgoing = channel.take_outgoing();
            }
            Some(Wishes {
                is_paused: channel.is_paused(),
                has_more_to_send: channel.has_outgoing(),
                expects_data,
            })
        })
    }

    /// A write that fails is given up. The server may have answered early and closed, as with a 413, and
    /// reading will tell.
    fn poll_write(&mut self, cx: &mut Context<'_>) -> Poll<()> {
        while self.written < self.outgoing.len() {
            match ready!(self.socket.poll_write(cx, &self.outgoing[self.written..])) {
                Ok(len @ 1..) => self.written += len,
                Ok(0) | Err(_) => break,
            }
        }
        self.outgoing = Vec::new();
        self.written = 0;
        self.socket.poll_flush(cx).map(drop)
    }
}
