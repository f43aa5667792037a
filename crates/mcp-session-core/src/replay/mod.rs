//! Server-sent events that survive a broken connection.
//!
//! A server appends each message of a stream to a [`Log`], which numbers them from 1. A message goes out with
//! an [`EventId`] that names the stream and that number. It stays in the log afterwards, because written is not
//! received: socket buffers hold megabytes that a cut destroys.
//!
//! A client that reconnects sends the last ID that it saw in `Last-Event-ID`. That ID is its *cursor*.
//! [`resume`] decides what the cursor gets, and the host moves the log's reader back to that position.
//!
//! A log cannot keep everything, so the host trims its oldest messages. A position with no message behind it is
//! a *gap*. The log counts gaps, so that no loss goes untold.
//!
//! Nothing here depends on what the messages say, so it can serve any stream of one-line events.
//!
//! | To find | Read |
//! |---|---|
//! | what each cursor gets, a stale one included | [`resume`] and [`Resume`], in `resume.rs` |
//! | what an event ID holds | [`EventId`], in `event_id.rs` |
//! | how messages are kept, read and trimmed | [`Log`], in `log.rs` |
//! | how they take less memory once they are written | `packed.rs` |
//! | how they look on the wire | [`EventWriter`], in `sse.rs` |
//!
//! ```
#![doc = include_str!("../../examples/replay.rs")]
//! ```

mod event_id;
mod log;
mod packed;
mod resume;
mod segment;
mod sse;

pub use event_id::{EventId, SessionName, StreamName, StreamPurpose};
pub use log::{Lane, Log, NotOneLine, Piece};
pub use resume::{Resume, Session, resume};
pub(crate) use segment::Run;
pub use segment::Segment;
pub use sse::{EventWriter, write_keep_alive, write_retry};
