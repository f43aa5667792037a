//! A server for every revision of the protocol, on one URL.
//!
//! There are two ways in. A host with sockets uses [`Server`], which takes bytes. A host that has parsed
//! HTTP already passes each request through a [`Gate`], then to an [`Endpoint`]. For stdio and
//! WebSockets, see [`Pipe`].
//!
//! ```
//! use mcp_session_core::Time;
//! use mcp_session_core::server::{Action, Caller, Config, Event, Reply, Response, Server};
//!
//! let seed = [7; 32]; // from the operating system, outside a test
//! let mut server = Server::new(Config::new("example", "1.0.0"), seed);
//! let now = Time::EPOCH;
//!
//! let body = r#"{"jsonrpc":"2.0","id":1,"method":"tools/call","params":{"name":"greet"}}"#;
//! let head = "POST /mcp HTTP/1.1\r\nHost: localhost\r\nContent-Type: application/json";
//! let request = format!("{head}\r\nContent-Length: {}\r\n\r\n{body}", body.len());
//! let connection = server.handle_accept(now, None);
//! server.handle_input(now, connection, request.as_bytes());
//!
//! let mut socket = Vec::new();
//! while let Some(action) = server.poll(now) {
//!     match action {
//!         Action::Authenticate(id, _head) => server.identify(now, id, Caller::default()),
//!         Action::OtherPath(id, ..) => server.answer(now, id, Response::new(404)),
//!         Action::Event(Event::Call(call)) => server.respond(now, &call, Ok(Reply::text("hello")))?,
//!         Action::Write(id) => {
//!             let len = server.output(id).len();
//!             socket.extend_from_slice(server.output(id));
//!             server.handle_written(now, id, len);
//!         }
//!         _ => {}
//!     }
//! }
//! // Now wait for a socket, or for `server.deadline()`, and go round again.
//! assert!(socket.ends_with(br#""result":{"content":[{"type":"text","text":"hello"}]}}"#));
//! # Ok::<(), Box<dyn std::error::Error>>(())
//! ```

mod config;
mod endpoint;
mod event;
mod event_id;
mod gate;
mod http;
mod input;
mod limits;
mod log;
mod message;
mod notification;
mod pipe;
mod record;
mod refusal;
mod reply;
mod routes;
mod sans_io;
mod session_id;
mod sse;

pub use config::{Config, StateKey};
pub use endpoint::{Batch, BatchId, Edit, Endpoint, EvictionRank, ShedRank, Stats, Write};
pub use event::{
    AskError, AskId, CallId, CancelReason, EndReason, Event, ExchangeId, Gap, Output, SendError, Sender,
};
pub use event_id::{EventId, StreamName};
pub use gate::{Admitted, Carrier, Fallback, Gate, Resolution, Screened};
pub use http::{Connection, LINGER, RequestHead, Response, ResponseHead, Step};
pub use input::Input;
pub use limits::{Limits, Usage};
pub use message::{Call, Caller, Message, SessionInfo};
pub use notification::{Change, Notification, Progress};
pub use pipe::{Pipe, PipeMessage};
pub use record::RestoreError;
pub use refusal::{Reason, Refusal};
pub use reply::{Outcome, Reply};
pub use routes::{Routed, Routes, Tool};
pub use sans_io::{Action, ConnectionId, Server};
pub use session_id::SessionId;
