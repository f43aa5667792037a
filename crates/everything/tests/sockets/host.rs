//! Starts a server on a free port, and stops it when the test ends.

use std::ops::Deref;
use std::thread::JoinHandle;
use std::time::Duration;

use everything::Runtime;
use mcp_session_driver::{Builder, Config, Handler, Server, bind};
use testkit::Site;

#[allow(dead_code, reason = "its `main` is not called")]
#[path = "../../../mcp-session-core/examples/mio.rs"]
mod mio_example;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Host {
    Adapter(Runtime),
    #[cfg(feature = "axum")]
    Axum,
    /// tokio, with the tools that are written for rmcp.
    #[cfg(feature = "rmcp")]
    Rmcp,
    /// The core's example, which has its own settings and tools, and so leaves [`Running::server`] idle.
    Mio,
}

impl Host {
    pub(crate) fn tokio() -> Self {
        Self::Adapter(Runtime::Tokio)
    }

    pub(crate) fn smol() -> Self {
        Self::Adapter(Runtime::Smol)
    }

    pub(crate) fn std() -> Self {
        Self::Adapter(Runtime::Std)
    }

    #[cfg(feature = "axum")]
    pub(crate) fn axum() -> Self {
        Self::Axum
    }

    #[cfg(feature = "rmcp")]
    pub(crate) fn rmcp() -> Self {
        Self::Rmcp
    }

    pub(crate) fn mio() -> Self {
        Self::Mio
    }

    /// The demo server.
    pub(crate) fn start(self) -> Running {
        self.configured(|_| {})
    }

    pub(crate) fn configured(self, change: impl FnOnce(&mut Config)) -> Running {
        #[cfg(feature = "rmcp")]
        if self == Self::Rmcp {
            return self.serve(builder(change, everything::rmcp_handler()).build());
        }
        self.serve(builder(change, everything::router()).build())
    }

    pub(crate) fn serve(self, server: Server) -> Running {
        let (threads, listener) = (2.try_into().unwrap(), bind("127.0.0.1:0").unwrap());
        let (site, served) = (Site(listener.local_addr().unwrap()), server.clone());
        let thread = std::thread::spawn(move || {
            match self {
                Self::Adapter(runtime) => runtime.serve(threads, listener, served),
                #[cfg(feature = "axum")]
                Self::Axum => everything::serve_with_axum(threads, listener, served),
                #[cfg(feature = "rmcp")]
                Self::Rmcp => Runtime::Tokio.serve(threads, listener, served),
                Self::Mio => mio_example::serve(listener),
            }
            .unwrap()
        });
        Running {
            site,
            server,
            thread: Some(thread),
        }
    }
}

pub(crate) fn builder(change: impl FnOnce(&mut Config), handler: impl Handler) -> Builder {
    let mut config = everything::config();
    // Tests leave calls running.
    config.limits.drain_timeout = Duration::ZERO;
    change(&mut config);
    Server::builder(config, handler)
}

pub(crate) struct Running {
    site: Site,
    pub(crate) server: Server,
    thread: Option<JoinHandle<()>>,
}

impl Running {
    /// Waits for `serve` to return.
    pub(crate) fn join(&mut self) {
        self.thread
            .take()
            .into_iter()
            .for_each(|thread| thread.join().unwrap());
    }
}

impl Deref for Running {
    type Target = Site;

    fn deref(&self) -> &Site {
        &self.site
    }
}

impl Drop for Running {
    fn drop(&mut self) {
        self.server.shut_down();
    }
}
