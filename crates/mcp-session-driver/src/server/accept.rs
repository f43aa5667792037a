//! The accept loop.

use std::future::poll_fn;
use std::io::{self, ErrorKind};
use std::net::{SocketAddr, TcpListener, ToSocketAddrs};
use std::task::Poll;
use std::time::Duration;

use mcp_session_core::Time;
use mcp_session_core::server::Occupancy;

use super::{Server, connection, lifecycle};
use crate::alarm::Alarm;
use crate::clock;
use crate::runtime::{Listener, Runtime};
use crate::wait::yield_now;

/// The pause after an error that is not one connection's own, such as running out of file
/// descriptors.
const BACK_OFF: Duration = Duration::from_millis(100);
/// The pause instead, if a connection has been told to close.
const CLOSING_TIME: Duration = Duration::from_millis(5);
/// So many connections are accepted before the thread's other tasks get a turn.
const ACCEPTS_PER_TURN: usize = 64;

/// Listens on `address`, with room for the burst of connections that follows a restart.
pub fn bind(address: impl ToSocketAddrs) -> io::Result<TcpListener> {
    let listener = TcpListener::bind(address)?;
    socket2::SockRef::from(&listener).listen(4096)?;
    Ok(listener)
}

/// Starts a task for each connection. It never returns.
pub(super) async fn run<R: Runtime, Peer: Into<Option<SocketAddr>>>(
    server: &Server,
    runtime: R,
    mut listener: impl Listener<Peer>,
) {
    let mut alarm = Alarm::new(runtime.clone());
    let mut shortage: Option<Shortage> = None;
    for count in (0..usize::MAX).cycle() {
        let accepted = poll_fn(|cx| match server.0.lifecycle.accepts_at(cx) {
            Time::EPOCH => listener.poll_accept(cx),
            later if alarm.is_late(cx, later) => listener.poll_accept(cx),
            _ => Poll::Pending,
        });
        match accepted.await {
            Ok((socket, peer)) => {
                // A connection that took the place of another does not show that the shortage is over.
                shortage.take_if(|shortage| !std::mem::take(&mut shortage.has_freed_place));
                let home_shard = count % server.0.shards.len();
                let task =
                    connection::serve(server, runtime.clone(), socket, peer.into(), home_shard);
                runtime.spawn(task);
            }
            Err(error) if concerns_one_connection(&error) => {}
            Err(error) => {
                let shortage = shortage.get_or_insert_with(|| Shortage::begin(&error));
                server.sleep(shortage.relieve(server, &error)).await;
            }
        }
        if (count + 1) % ACCEPTS_PER_TURN == 0 {
            yield_now().await;
        }
    }
}

/// A time in which accepting fails.
struct Shortage {
    since: Time,
    has_freed_place: bool,
}

impl Shortage {
    fn begin(error: &io::Error) -> Self {
        tracing::error!(%error, "cannot accept connections for now");
        Self {
            since: clock::now(),
            has_freed_place: false,
        }
    }

    /// Closes a connection if that would help, and gives the time to wait before the next try.
    fn relieve(&mut self, server: &Server, error: &io::Error) -> Duration {
        let has_lasted = self.since + Occupancy::PAUSE <= clock::now();
        if has_lasted && is_out_of_descriptors(error) && lifecycle::free_place(server) {
            self.has_freed_place = true;
            return CLOSING_TIME;
        }
        BACK_OFF
    }
}

fn concerns_one_connection(error: &io::Error) -> bool {
    matches!(
        error.kind(),
        ErrorKind::ConnectionAborted | ErrorKind::ConnectionReset | ErrorKind::Interrupted
    )
}

/// With a low `ulimit -n`, this is the limit on connections that a server really meets.
fn is_out_of_descriptors(error: &io::Error) -> bool {
    /// `EMFILE` has this number on every Unix, and Windows has `WSAEMFILE`.
    const TOO_MANY_OPEN_FILES: i32 = if cfg!(windows) { 10024 } else { 24 };
    error.raw_os_error() == Some(TOO_MANY_OPEN_FILES)
}
