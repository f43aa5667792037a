//! A server for every revision of the protocol, on one URL.
//!
//! There are two ways in. A host with sockets uses [`Server`], which takes bytes. A host that has parsed
//! HTTP already passes each request through a [`Gate`], then to an [`Endpoint`]. For stdio and
//! WebSockets, see [`Pipe`].
//!
//! ```
#![doc = include_str!("../../examples/one_call.rs")]
//! ```
//!
//! # Which names are for whom
//!
//! | You write | Start with | And then |
//! |---|---|---|
//! | a handler | [`Call`], [`Reply`] | [`Progress`], [`Input`], [`Change`], [`SessionInfo`], [`SendError`] |
//! | any host | [`Config`], [`Limits`] | [`Event`], [`Caller`], [`Refusal`], [`Stats`] |
//! | a host with sockets and one thread | [`Server`] | [`Action`], [`ConnectionId`], [`Response`] |
//! | a host that has parsed HTTP | [`Gate`], [`Endpoint`] | [`Screened`], [`Upload`], [`Admitted`], [`Output`] |
//! | a host with sockets and shards | [`Connection`] | [`Step`], [`Occupancy`], [`Drain`], [`Usage`] |
//! | a store | [`Batch`] | [`Write`], [`Edit`], [`RestoreError`] |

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

// For handlers.
pub use event::{AskError, CancelReason, EndReason, Gap, SendError};
pub use input::Input;
pub use message::{Call, Message};
pub use notification::{Amount, Change, Progress};
pub use reply::{Content, Reply};
pub use session::SessionInfo;

pub use crate::session_id::SessionId;

// For every host.
pub use call_stats::{CallOutcome, CallStats};
pub use check::ParsedRequest;
pub use config::{Config, StateKey};
pub use endpoint::Endpoint;
pub use event::{AskId, CallId, Event, Sender};
pub use http::{RequestHead, Response};
pub use limits::Limits;
pub use message::Caller;
pub use notification::Notification;
pub use pipe::{Pipe, PipeMessage};
pub use rate_limit::RateLimit;
pub use refusal::{Reason, Refusal};
pub use reply::Outcome;
pub use shares::{Holder, SharedLimit};
pub use usage::{LimitCounts, Stats, Usage};

pub use crate::resolution::{Carrier, Fallback, Resolution};

// For hosts that have parsed HTTP.
pub use event::{ExchangeId, Output};
pub use gate::{Admitted, Gate, Received, Screened, Unidentified, Upgrade, Upload};
pub use http::ResponseHead;

// For hosts with sockets.
pub use drain::{Drain, Phase};
pub use http::{Connection, Step};
pub use occupancy::{ConnectionId, Eviction, Occupancy};
pub use sans_io::{Action, Server};

// For stores.
pub use journal::{Batch, BatchId, Edit, Write};
pub use record::RestoreError;

// For the other crates of this project.
#[doc(hidden)]
pub use http::LINGER;
#[doc(hidden)]
pub use shares::{AccountId, Charge, Shares};
