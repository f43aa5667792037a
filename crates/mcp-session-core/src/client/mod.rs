//! The client, as a state machine: bytes and timestamps in; bytes, outputs and the next deadline out.
//!
//! It has two layers. The protocol layer runs the [handshake](crate::handshake), and tracks calls, input rounds
//! and subscriptions. Below it, a transport carries messages and recovers from broken connections. [`Client`]
//! has the HTTP transport, and [`PipeClient`] the one for stdio and WebSocket. What the two have in common is
//! on [`ClientOver`].
//!
//! Over HTTP, the host only opens connections. `examples/client.rs` does so with real sockets.
//!
//! ```
//! use mcp_session_core::Time;
//! use mcp_session_core::client::{Client, Config, Io, Output};
//!
//! let now = Time::EPOCH;
//! let mut client = Client::new("http://127.0.0.1:8808/mcp", Config::default(), [7; 32], now)?;
//! while let Some(io) = client.poll_io() {
//!     match io {
//!         // Connect to `client.origin()`, then:
//!         Io::Connect(connection) => client.handle_connected(connection, now),
//!         // Write the bytes, and hand over whatever is read:
//!         Io::Send(connection, _bytes) => {
//!             let body = r#"{"jsonrpc":"2.0","id":1,"result":{"supportedVersions":["2026-07-28"]}}"#;
//!             let reply = format!("HTTP/1.1 200 OK\r\nContent-Length: {}\r\n\r\n{body}", body.len());
//!             client.handle_data(connection, reply.as_bytes(), now);
//!         }
//!         Io::Close(_connection) => {}
//!     }
//! }
//! // Call `handle_timeout` at `client.deadline()`.
//! assert!(matches!(client.poll_output(), Some(Output::Connected)));
//! # Ok::<(), mcp_session_core::client::Error>(())
//! ```

mod config;
mod content;
mod error;
mod http;
mod layers;
mod listing;
mod message;
mod output;
mod pipe;
mod protocol;
mod request;
mod saved;
mod timing;
mod token;
mod transport;

pub use config::{Config, Revision};
pub use content::Content;
pub use error::{Attempt, Error, HttpError};
pub use http::{ConnectionId, Forwarding, Http, Io, Origin, ResponsePiece, ResponseReader};
pub use layers::{AnyClient, Client, ClientOver, PipeClient};
pub use listing::Listing;
pub use message::{Notification, Progress, Reply, ServerInfo, ServerRequest};
pub use output::{CallId, Event, Output, RequestId, Trace};
pub use pipe::Pipe;
pub use request::{Request, Subscription};
pub use saved::Unread;
pub use token::{Token, TokenError, TokenRequest};
pub use transport::Transport;

/// The `User-Agent` of every request, unless [`Config::headers`] has another.
pub const USER_AGENT: &str = concat!("mcp-session/", env!("CARGO_PKG_VERSION"));
