//! A server for every revision of the protocol, on one URL.
//!
//! There are two ways in. A host with sockets uses [`Server`], which takes bytes. A host that has parsed
//! HTTP already passes each request through a [`Gate`], then to an [`Endpoint`]. For stdio and
//! WebSockets, see [`Pipe`].
//!
//! ```
#![doc = include_str!("../../examples/one_call.rs")]
//! ```

mod call;
mod call_stats;
mod check;
mod config;
mod context;
mod delivery;
mod drain;
mod endpoint;
mod event;
mod exchange;
mod gate;
mod http;
mod input;
mod journal;
mod limits;
mod message;
mod notification;
mod occupancy;
mod pipe;
mod rate_limit;
mod record;
mod refusal;
mod reply;
pub(crate) mod retained;
mod sans_io;
mod session;
mod shares;
mod stream;
mod timers;
mod usage;
mod watchers;

pub use call_stats::{CallOutcome, CallStats};
pub use check::ParsedRequest;
pub use config::{Config, StateKey};
pub use drain::{Drain, Phase};
pub use endpoint::Endpoint;
pub use event::{
    AskError, AskId, CallId, CancelReason, EndReason, Event, ExchangeId, Gap, Output, SendError,
    Sender,
};
pub use gate::{Admitted, Gate, Received, Screened, Unidentified, Upgrade, Upload};
pub use http::{Connection, LINGER, RequestHead, Response, ResponseHead, Step};
pub use input::Input;
pub use journal::{Batch, BatchId, Edit, Write};
pub use limits::Limits;
pub use message::{Call, Caller, Message};
pub use notification::{Amount, Change, Notification, Progress};
pub use occupancy::{ConnectionId, Eviction, Occupancy};
pub use pipe::{Pipe, PipeMessage};
pub use rate_limit::RateLimit;
pub use record::RestoreError;
pub use refusal::{Reason, Refusal};
pub use reply::{Content, Outcome, Reply};
pub use sans_io::{Action, Server};
pub use session::SessionInfo;
pub use shares::{AccountId, Charge, Holder, SharedLimit, Shares};
pub use usage::{LimitCounts, Stats, Usage};

pub use crate::resolution::{Carrier, Fallback, Resolution};
pub use crate::session_id::SessionId;
