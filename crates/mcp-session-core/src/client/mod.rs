//! The client, as a state machine: bytes and timestamps in; bytes, outputs and the next deadline out.
//!
//! [`Client`] is the HTTP transport, and [`PipeClient`] the one for stdio and WebSocket. Inside both, one
//! protocol layer runs the handshake and tracks calls, input rounds and subscriptions. Over HTTP, the host
//! only opens connections:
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
mod error;
mod http;
mod message;
mod output;
mod pipe;
mod protocol;
mod request;
mod timing;
mod token;

pub use config::{Config, Revision};
pub use error::{Attempt, Error, HttpError};
pub use http::{Client, ConnectionId, Forwarding, Io, Origin, ResponsePiece, ResponseReader};
pub use message::{Notification, Progress, Reply, ServerInfo, ServerRequest};
pub use output::{CallId, Event, Output, RequestId};
pub use pipe::PipeClient;
pub use protocol::Unread;
pub use request::{Request, Subscription};
pub use token::{Token, TokenError, TokenRequest};

/// The `User-Agent` of every request, unless [`Config::headers`] has another.
pub const USER_AGENT: &str = concat!("mcp-session/", env!("CARGO_PKG_VERSION"));
