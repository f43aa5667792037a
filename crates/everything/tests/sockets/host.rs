//! Starts a server on a free port, and stops it when the test ends.

use std::ops::Deref;
use std::thread::JoinHandle;
use std::time::Duration;

use everything::Runtime;
use mcp_session_driver::{Builder, Config, Router, Server, bind};
use testkit::Site;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Host {
    Adapter(Runtime),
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

    /// The demo server.
    pub(crate) fn start(self) -> Running {
        self.configured(|_| {})
    }

    pub(crate) fn configured(self, change: impl FnOnce(&mut Config)) -> Running {
        self.serve(builder(change, everything::router()).build())
    }

    pub(crate) fn serve(self, server: Server) -> Running {
        let (Self::Adapter(runtime), listener) = (self, bind("127.0.0.1:0").unwrap());
        let (site, served) = (Site(listener.local_addr().unwrap()), server.clone());
        let thread =
            std::thread::spawn(move || runtime.serve(2.try_into().unwrap(), listener, served).unwrap());
        Running { site, server, thread: Some(thread) }
    }
}

pub(crate) fn builder(change: impl FnOnce(&mut Config), router: Router) -> Builder {
    let mut config = everything::config();
    // Tests leave calls running.
    config.limits.drain_timeout = Duration::ZERO;
    change(&mut config);
    Server::builder(config, router)
}

pub(crate) struct Running {
    site: Site,
    pub(crate) server: Server,
    thread: Option<JoinHandle<()>>,
}

impl Running {
    /// Waits for `serve` to return.
    pub(crate) fn join(&mut self) {
        self.thread.take().into_iter().for_each(|thread| thread.join().unwrap());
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
