//! A server for every revision of the protocol, on one URL.
//!
//! There are two ways in. A host with sockets uses [`Server`], which takes bytes. A host that has parsed
//! HTTP already passes each request through a [`Gate`], then to an [`Endpoint`]. For stdio and
//! WebSockets, see [`Pipe`].
//!
//! ```
#![doc = include_str!("../../examples/one_call.rs")]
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
mod sans_io;
mod session_id;
mod shares;
mod sse;

pub use config::{Config, StateKey};
pub use endpoint::{Batch, BatchId, Edit, Endpoint, EvictionRank, ShedRank, Stats, Write};
pub use event::{
    AskError, AskId, CallId, CancelReason, EndReason, Event, ExchangeId, Gap, Output, SendError,
    Sender,
};
pub use event_id::EventId;
pub use gate::{Admitted, Carrier, Fallback, Gate, Resolution, Screened};
pub use http::{Connection, LINGER, RequestHead, Response, ResponseHead, Step};
pub use input::Input;
pub use limits::{Limits, Usage};
pub use message::{Call, Caller, Message, SessionInfo};
pub use notification::{Amount, Change, Notification, Progress};
pub use pipe::{Pipe, PipeMessage};
pub use record::RestoreError;
pub use refusal::{Reason, Refusal};
pub use reply::{Content, Outcome, Reply};
pub use sans_io::{Action, ConnectionId, Server};
pub use session_id::SessionId;
pub use shares::{AccountId, Charge, Holder, SharedLimit, Shares};
