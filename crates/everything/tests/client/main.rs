//! The client against the demo server, over sockets, on each runtime.

mod bare_core;
mod blocking;
mod children;
mod connecting;
mod cuts;
mod pipes;
mod proxy;
#[cfg(feature = "tasks")]
mod tasks;
mod usage;
mod websocket;

use std::num::NonZeroUsize;

use mcp_session_driver::client::prelude::*;
use mcp_session_driver::runtime::Runtime;
use mcp_session_driver::{Server, bind};

/// Makes three tests of each `async fn NAME<R: Runtime + Default>()`.
#[macro_export]
macro_rules! on_each_runtime {
    ($($name:ident),* $(,)?) => {$(
        mod $name {
            #[test]
            fn tokio() {
                let runtime = tokio::runtime::Builder::new_multi_thread().worker_threads(2).enable_all().build();
                runtime.unwrap().block_on($crate::bounded::<mcp_session_tokio::Tokio>(super::$name::<mcp_session_tokio::Tokio>()));
            }

            #[test]
            fn smol() {
                mcp_session_smol::smol::block_on($crate::bounded::<mcp_session_smol::Smol>(super::$name::<mcp_session_smol::Smol>()));
            }

            #[test]
            fn std() {
                mcp_session_std::block_on($crate::bounded::<mcp_session_std::Threads>(super::$name::<mcp_session_std::Threads>()));
            }
        }
    )*};
}

async fn sleep<R: Runtime + Default>(millis: u64) {
    R::default()
        .sleep_until(std::time::Instant::now() + std::time::Duration::from_millis(millis))
        .await;
}

async fn bounded<R: Runtime + Default>(test: impl Future<Output = ()>) {
    let hang = async {
        sleep::<R>(600_000).await;
        panic!("the test hangs");
    };
    mcp_session_smol::smol::future::or(test, hang).await;
}

async fn until<R: Runtime + Default>(condition: impl Fn() -> bool) {
    while !condition() {
        sleep::<R>(5).await;
    }
}

/// A server on a free port, until this is dropped.
struct Served {
    server: Server,
    address: std::net::SocketAddr,
    url: String,
}

impl Served {
    fn new(server: Server) -> Self {
        // Hundreds of connections, with both ends and a proxy in this process.
        rlimit::increase_nofile_limit(u64::MAX).unwrap();
        let listener = bind("127.0.0.1:0").unwrap();
        let (address, serving) = (listener.local_addr().unwrap(), server.clone());
        std::thread::spawn(|| {
            everything::Runtime::Tokio.serve(NonZeroUsize::MIN, listener, serving)
        });
        Self {
            server,
            address,
            url: format!("http://{address}/mcp"),
        }
    }

    fn everything() -> Self {
        Self::new(Server::new(everything::config(), everything::router()))
    }
}

impl Drop for Served {
    fn drop(&mut self) {
        self.server.shut_down();
    }
}

const DIALECTS: [Dialect; 3] = [Dialect::Streamable, Dialect::HttpSse, Dialect::Stateless];

fn speaking(dialect: Dialect) -> Options {
    let revision = if dialect == Dialect::Stateless {
        Revision::Newest
    } else {
        Revision::PreferSession
    };
    Options::new()
        .revision(revision)
        .configure(|config| config.force_http_sse = dialect == Dialect::HttpSse)
}

fn steps(last: u32) -> Vec<f64> {
    (1..=last).map(f64::from).collect()
}
