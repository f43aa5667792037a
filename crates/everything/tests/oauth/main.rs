//! OAuth over sockets: our client, our resource server and a small issuer, on each runtime.

mod client;
mod issuer;
mod server;

use std::net::SocketAddr;
use std::num::NonZeroUsize;
use std::time::Duration;

use mcp_session_driver::oauth::{ResourceServer, Scopes, ServerConfig};
use mcp_session_driver::runtime::Runtime;
use mcp_session_driver::{Builder, Server, bind};

use crate::issuer::Issuer;

/// A runtime on which both a client and a server can be run.
trait Adapter: Runtime + Default {
    const NAME: everything::Runtime;

    fn block_on<T>(test: impl Future<Output = T>) -> T;
}

impl Adapter for mcp_session_tokio::Tokio {
    const NAME: everything::Runtime = everything::Runtime::Tokio;

    fn block_on<T>(test: impl Future<Output = T>) -> T {
        let runtime = tokio::runtime::Builder::new_current_thread()
            .enable_all()
            .build();
        runtime.unwrap().block_on(test)
    }
}

impl Adapter for mcp_session_smol::Smol {
    const NAME: everything::Runtime = everything::Runtime::Smol;

    fn block_on<T>(test: impl Future<Output = T>) -> T {
        mcp_session_smol::smol::block_on(test)
    }
}

impl Adapter for mcp_session_std::Threads {
    const NAME: everything::Runtime = everything::Runtime::Std;

    fn block_on<T>(test: impl Future<Output = T>) -> T {
        mcp_session_std::block_on(test)
    }
}

/// Makes three tests of each `async fn NAME<R: Adapter>()`.
#[macro_export]
macro_rules! on_each_adapter {
    ($($name:ident),* $(,)?) => {$(
        mod $name {
            $crate::on_each_adapter!(@one $name, tokio, mcp_session_tokio::Tokio);
            $crate::on_each_adapter!(@one $name, smol, mcp_session_smol::Smol);
            $crate::on_each_adapter!(@one $name, std, mcp_session_std::Threads);
        }
    )*};
    (@one $name:ident, $test:ident, $adapter:ty) => {
        #[test]
        fn $test() {
            <$adapter as $crate::Adapter>::block_on(super::$name::<$adapter>());
        }
    };
}

/// A server on a free port, until this is dropped.
struct Served {
    server: Server,
    address: SocketAddr,
    origin: String,
    url: String,
}

impl Served {
    /// `build` gets the server's origin.
    fn start(runtime: everything::Runtime, build: impl FnOnce(&str) -> Builder) -> Self {
        Self::hosted(build, move |listener, server| {
            runtime.serve(NonZeroUsize::MIN, listener, server)
        })
    }

    fn hosted(
        build: impl FnOnce(&str) -> Builder,
        serve: impl FnOnce(std::net::TcpListener, Server) -> std::io::Result<()> + Send + 'static,
    ) -> Self {
        let listener = bind("127.0.0.1:0").unwrap();
        let address = listener.local_addr().unwrap();
        let origin = format!("http://{address}");
        let server = build(&origin).build();
        let serving = server.clone();
        std::thread::spawn(|| serve(listener, serving));
        Self {
            server,
            address,
            url: format!("{origin}/mcp"),
            origin,
        }
    }

    fn protected<R: Adapter>(issuer: &Issuer) -> Self {
        Self::start(R::NAME, |origin| {
            demo().oauth(resource_server::<R>(issuer, origin))
        })
    }
}

impl Drop for Served {
    fn drop(&mut self) {
        self.server.shut_down();
    }
}

fn demo() -> Builder {
    let mut config = everything::config();
    config.retry = Duration::from_millis(10);
    Server::builder(config, everything::router())
}

/// Every request needs the scope `read`, and the tool `request_info` needs `admin` too.
fn resource_server<R: Adapter>(issuer: &Issuer, origin: &str) -> ResourceServer<R> {
    let mut config = ServerConfig::new(format!("{origin}/mcp"), &issuer.url);
    config.scopes = Scopes::parse("read");
    config
        .tool_scopes
        .push(("request_info".to_owned(), Scopes::parse("admin")));
    ResourceServer::new(config).unwrap()
}
