//! What a handler sees, on every platform.
//!
//! Applications use these types through an adapter, such as `mcp-session-tokio` or `mcp-session-workers`.
//! Depend on this crate to give handlers the same API on a platform of your own.
//!
//! | To | Use |
//! |---|---|
//! | let a handler send, ask and wait | [`Call`] and [`Session`], over a [`Host`] that keeps [`Waiters`] |
//! | describe a tool and enforce its schemas | [`Tool`] and [`CompiledTool`] |
//! | describe a prompt or a resource | [`Prompt`] and [`Resource`] |
//! | find the code that serves a call | [`Routes`] |
//!
//! Nothing here needs `Send` or a runtime. Each type is `Send` if its host or its routes are.
//!
//! | Cargo feature | Adds |
//! |---|---|
//! | `validation`, on by default | the enforcement of each tool's input and output schema |
//! | `schemars` | `Tool::of`, which derives a tool's schema from the type of its arguments |
//! | `tasks` | `Tool::task_policy`, which says when a tool's calls become tasks |

#![forbid(unsafe_code)]

mod call;
mod channel;
mod compiled_tool;
mod host;
mod prompt;
mod resource;
mod routes;
#[cfg(feature = "validation")]
mod schema;
mod session;
mod tool;
mod uri_template;
mod waiters;

pub use call::Call;
pub use compiled_tool::{CompiledTool, InvalidTool};
pub use host::Host;
pub use prompt::Prompt;
pub use resource::Resource;
pub use routes::{Routed, Routes};
pub use session::Session;
pub use tool::Tool;
pub use waiters::Waiters;
