//! The Tasks extension of 2026-07-28, `io.modelcontextprotocol/tasks`, as state machines that do no I/O.
//!
//! In 2026-07-28 a call ends with its connection. A server that has this extension may answer a `tools/call`
//! with the ID of a *task* instead, and go on working. The client then asks for the task until it has ended.
//!
//! ```text
//!             +---------+   the handler asks   +----------------+
//!   ------->  | working | -------------------> | input_required |
//!             |         | <------------------- |                |
//!             +---------+     tasks/update     +----------------+
//!                  |                                   |
//!                  v                                   v
//!             completed, failed or cancelled (tasks/cancel)
//! ```
//!
//! | File | Has |
//! |---|---|
//! | `task` | one task: that state machine |
//! | `wire` | every name and shape that a peer sees |
//! | `table` | [`Tasks`]: when a call becomes a task, who may ask for it, and when it expires |
//! | `entries` | the memory that tasks use, and who pays when it runs out |
//! | `storage` | tasks in a store, which outlive the process |
//! | `returned` | what a handler's outcome means to its task |
//!
//! The call of a task stays in its [`Endpoint`](crate::server::Endpoint), which has
//! [detached](crate::server::Endpoint::detach) it from its connection. So a handler cannot tell the difference,
//! and the call still counts towards the endpoint's limits.

mod entries;
mod id;
mod returned;
mod settings;
mod storage;
mod table;
mod task;
pub(crate) mod wire;

pub use crate::task_status::Status;
pub use id::TaskId;
pub use returned::{Retry, Returned};
pub use settings::{TaskPolicy, TaskSettings};
pub use table::{CallKey, Event, Place, Served, Tasks};
pub use wire::{EXTENSION, Listen, Request, Snapshot};
pub use wire::{declare, declare_in_discovery, is_declared, missing_capability, undeclare};
