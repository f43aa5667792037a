//! How a request finds its session.
//!
//! The specification has one place for a session's ID, the `Mcp-Session-Id` header, and HTTP+SSE has the URL of
//! its `endpoint` event. Real clients use several more. Each such place is a [`Carrier`]. They are tried in
//! order, and the first that is present decides, even if it names no live session.
//!
//! Some clients open an HTTP+SSE stream and then POST with no ID at all. A [`Fallback`] guesses which stream
//! they mean. A wrong guess lets one client act in another's session, so each is off until the host names it.
//!
//! Resolution takes two steps. [`Resolution::read`] looks only at the request, so a host can use it to pick a
//! shard or a node. [`Resolution::decide`] then asks the host's own [`SessionTable`]. A session belongs to the
//! principal that opened it, and to anybody else it does not exist. IDs may have any shape: see [`Id`].
//!
//! | To find | Read |
//! |---|---|
//! | where an ID is looked for | [`Carrier`], in `carriers.rs` |
//! | how a session is guessed | [`Fallback`], in `fallbacks.rs` |
//! | what the request then gets | [`Resolution::decide`] and [`Decision`], in `decision.rs` |
//! | what a host supplies | [`Id`], [`Request`] and [`SessionTable`], in `host.rs` |
//!
//! ```
#![doc = include_str!("../../examples/resolution.rs")]
//! ```

mod carriers;
mod decision;
mod fallbacks;
mod host;

pub use carriers::{AmbiguousQuery, Carrier};
pub use decision::{Decision, Resolution};
pub use fallbacks::{Fallback, Fallbacks, OpenStreams, client_address};
pub use host::{Id, KnownSession, Request, SessionTable};
