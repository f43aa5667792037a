//! One connection's task: it opens the socket, and moves bytes between it and the core.

use std::future::poll_fn;
use std::io;
use std::sync::Arc;
use std::task::{Context, Poll, ready};

use mcp_session_core::client::ConnectionId;

use super::net::Connection;
use super::state::{Shared, register};
use super::tasks::unless;
use crate::runtime::{Runtime, Socket};

const READ_BYTES: usize = 32 << 10;
/// Reads in a row before other tasks get a turn.
const READS_PER_TURN: usize = 16;

pub(super) async fn run<R: Runtime>(shared: Arc<Shared<R>>, id: ConnectionId) {
    let fault = connect_and_pump(&shared, id)
        .await
        .err()
        .map(|error| error.to_string());
    if let Some(fault) = &fault {
        tracing::debug!(fault, "a connection to an MCP server broke");
    }
    shared.with(|state, now| {
        state
            .core
            .http()
            .map(|core| core.handle_closed(id, fault.as_deref(), now))
    });
}

async fn connect_and_pump<R: Runtime>(shared: &Arc<Shared<R>>, id: ConnectionId) -> io::Result<()> {
    let is_unwanted = |cx: &Context<'_>| {
        shared
            .lock()
            .links
            .get_mut(id)
            .map(|link| register(&mut link.waker, cx))
            .is_none()
    };
    let Some(origin) = &shared.origin else {
        return Ok(());
    };
    let connector = shared.options.timed_connector();
    let connecting = connector.connect(&shared.runtime, origin);
    match unless(is_unwanted, connecting).await {
        Some(connection) => pump(shared, id, connection.map_err(io::Error::other)?).await,
        None => Ok(()),
    }
}

async fn pump<R: Runtime>(
    shared: &Arc<Shared<R>>,
    id: ConnectionId,
    mut socket: Connection,
) -> io::Result<()> {
    shared.with(|state, now| {
        if let Some(core) = state.core.http() {
            core.set_forwarding(socket.forwarding().cloned());
            core.handle_connected(id, now);
        }
    });
    let (mut incoming, mut received) = (vec![0; READ_BYTES], 0);
    let (mut outgoing, mut written) = (Vec::new(), 0);
    poll_fn(|cx| {
        for _ in 0..READS_PER_TURN {
            let turn = shared.with(|state, now| {
                if received > 0 && state.links.contains_key(id) {
                    state.core.http()?.handle_data(
                        id,
                        &incoming[..std::mem::take(&mut received)],
                        now,
                    );
                    state.drain(Some(id), now);
                }
                let link = state.links.get_mut(id)?;
                register(&mut link.waker, cx);
                if outgoing.is_empty() {
                    outgoing = std::mem::take(&mut link.outgoing);
                }
                Some((
                    link.is_paused,
                    !link.outgoing.is_empty(),
                    state.core.expects_data(id),
                ))
            });
            let Some((is_paused, has_more, expects_data)) = turn else {
                return Poll::Ready(Ok(()));
            };
            while written < outgoing.len() {
                match socket.poll_write(cx, &outgoing[written..]) {
                    Poll::Ready(Ok(len @ 1..)) => written += len,
                    // The server may have answered early and closed, as with a 413. Reading will tell.
                    Poll::Ready(_) => written = outgoing.len(),
                    Poll::Pending => break,
                }
            }
            if written == outgoing.len() {
                (outgoing, written) = (Vec::new(), 0);
                if has_more {
                    continue;
                }
                // A failure here shows in the read too.
                let _ = socket.poll_flush(cx);
            }
            received = match (is_paused, expects_data && outgoing.is_empty()) {
                (true, _) => return Poll::Pending,
                (false, true) => ready!(socket.poll_read(cx, &mut incoming))?,
                (false, false) => ready!(socket.poll_read_now(cx, &mut incoming))?,
            };
            if received == 0 {
                return Poll::Ready(Ok(()));
            }
        }
        cx.waker().wake_by_ref();
        Poll::Pending
    })
    .await
}
