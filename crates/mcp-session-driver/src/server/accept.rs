//! The accept loop.

use std::future::poll_fn;
use std::io::{self, ErrorKind};
use std::net::{TcpListener, ToSocketAddrs};
use std::pin::pin;
use std::task::Poll;
use std::time::Duration;

use super::lifecycle::{Phase, Ticket};
use super::{Server, connection, turns};
use crate::runtime::{Listener, Runtime};

/// The pause after an error that is not one connection's own, such as running out of file descriptors.
const BACK_OFF: Duration = Duration::from_millis(100);

/// Listens on `address`, with room for the burst of connections that follows a restart.
pub fn bind(address: impl ToSocketAddrs) -> io::Result<TcpListener> {
    let listener = TcpListener::bind(address)?;
    socket2::SockRef::from(&listener).listen(4096)?;
    Ok(listener)
}

impl Server {
    /// Serves connections from `listener` until [`Self::shut_down`] has drained them. This is what an
    /// adapter's `serve` calls.
    pub async fn serve_on<R: Runtime>(&self, runtime: R, listener: impl Listener) {
        self.attach(&runtime);
        let (mut accepting, mut draining) =
            (pin!(self.accept(runtime, listener)), pin!(self.drain()));
        poll_fn(|cx| match draining.as_mut().poll(cx) {
            Poll::Pending => accepting.as_mut().poll(cx),
            drained => drained,
        })
        .await;
    }

    async fn accept<R: Runtime>(&self, runtime: R, mut listener: impl Listener) {
        let (lifecycle, limit) = (
            &self.0.lifecycle,
            self.capped_by_threads(self.config().limits.connections),
        );
        let mut failing = false;
        for count in (0..usize::MAX).cycle() {
            let accepted = poll_fn(|cx| {
                if lifecycle.watch(cx) < limit && lifecycle.phase() < Phase::Drained {
                    listener.poll_accept(cx)
                } else {
                    Poll::Pending
                }
            });
            match accepted.await {
                Ok((socket, peer)) => {
                    failing = false;
                    runtime.spawn(connection::serve(
                        Ticket::new(self),
                        runtime.clone(),
                        socket,
                        peer,
                        count % self.0.shards.len(),
                    ));
                }
                Err(error)
                    if matches!(
                        error.kind(),
                        ErrorKind::ConnectionAborted
                            | ErrorKind::ConnectionReset
                            | ErrorKind::Interrupted
                    ) => {}
                Err(error) => {
                    if !std::mem::replace(&mut failing, true) {
                        tracing::error!(%error, "cannot accept connections for now");
                    }
                    self.sleep(BACK_OFF).await;
                }
            }
            if count % 64 == 63 {
                turns::yield_now().await;
            }
        }
    }
}
