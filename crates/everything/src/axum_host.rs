//! Serves through the tower entry.

use std::io;
use std::net::{SocketAddr, TcpListener};
use std::num::NonZeroUsize;
use std::time::Duration;

use axum::serve::ListenerExt;
use mcp_session_tower::{McpService, Server};

/// axum would wait without end for a client that does not read its last bytes.
const LAST_WRITES: Duration = Duration::from_secs(5);

/// Serves with axum, over HTTP/1.1 and HTTP/2, until the server has been shut down and has drained.
pub fn serve_with_axum(
    threads: NonZeroUsize,
    listener: TcpListener,
    server: Server,
) -> io::Result<()> {
    listener.set_nonblocking(true)?;
    crate::runtime::tokio_runtime(threads)?.block_on(async {
        let service = McpService::new(server.clone());
        let app = axum::Router::new()
            .route_service("/mcp", service.clone())
            .fallback_service(service.with_own_routing())
            .into_make_service_with_connect_info::<SocketAddr>();
        let listener = tokio::net::TcpListener::from_std(listener)?
            .tap_io(|socket| _ = socket.set_nodelay(true));
        let (stop, stopped) = tokio::sync::oneshot::channel::<()>();
        let serving =
            axum::serve(listener, app).with_graceful_shutdown(async { _ = stopped.await });
        let serving = tokio::spawn(serving.into_future());
        server.drain().await;
        drop(stop);
        tokio::time::timeout(LAST_WRITES, serving)
            .await
            .unwrap_or(Ok(Ok(())))?
    })
}
