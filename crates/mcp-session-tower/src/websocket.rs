//! WebSocket, on a connection that hyper hands over.

use std::convert::Infallible;
use std::io;
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll, Waker};

use hyper::rt::{Read, ReadBuf, Write};
use hyper::upgrade::{OnUpgrade, Upgraded};
use mcp_session_driver::Server;
use mcp_session_driver::hosted::{Request, Upgrade};
use mcp_session_driver::runtime::{Runtime, Socket};

use crate::{Body, response};

/// Starts a task for each upgrade, on a runtime whose type the service does not name.
#[derive(Clone)]
pub(crate) struct Upgrades(Arc<dyn Fn(Upgrade, OnUpgrade) + Send + Sync>);

impl Upgrades {
    pub(crate) fn on(runtime: impl Runtime) -> Self {
        Self(Arc::new(move |upgrade, connection| {
            let own = runtime.clone();
            runtime.spawn(async move {
                // It fails if the client has left, or middleware has replaced the response.
                if let Ok(connection) = connection.await {
                    upgrade.serve(own, Connection(connection)).await;
                }
            });
        }))
    }

    pub(crate) async fn answer(
        self,
        server: Server,
        request: Request,
        connection: OnUpgrade,
    ) -> Result<http::Response<Body>, Infallible> {
        Ok(server
            .handle_upgrade(request)
            .await
            .map_or_else(response::join, |upgrade| {
                let response = response::build(101, upgrade.headers(), Body::default());
                self.0(upgrade, connection);
                response
            }))
    }
}

impl std::fmt::Debug for Upgrades {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str("Upgrades")
    }
}

struct Connection(Upgraded);

impl Socket for Connection {
    fn poll_read(&mut self, cx: &mut Context<'_>, buffer: &mut [u8]) -> Poll<io::Result<usize>> {
        let mut buffer = ReadBuf::new(buffer);
        Pin::new(&mut self.0)
            .poll_read(cx, buffer.unfilled())
            .map_ok(|()| buffer.filled().len())
    }

    fn poll_write(&mut self, cx: &mut Context<'_>, bytes: &[u8]) -> Poll<io::Result<usize>> {
        Pin::new(&mut self.0).poll_write(cx, bytes)
    }

    fn close_write(&mut self) {
        let _ = self.poll_close(&mut Context::from_waker(Waker::noop()));
    }

    fn poll_flush(&mut self, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut self.0).poll_flush(cx)
    }

    fn poll_close(&mut self, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut self.0).poll_shutdown(cx)
    }
}
