//! A relay between clients and a server of any revision, with no I/O.
//!
//! A relay is a server to its clients and a client to the server behind it. Each connection to that server, such
//! as one child process, is a *back end*. The [`Pool`] chooses the back end for each request. A session gets one
//! of its own. Requests with no session share those of their principal, as far as every message from the server
//! can still be traced to its request.
//!
//! Each back end has a [`Translator`]. Where both sides speak the same era, it changes only the IDs and tokens that
//! tie messages together. Between the eras it stands in for what one side lacks:
//!
//! | A client with a handshake | A client of 2026-07-28 |
//! |---|---|
//! | `initialize` | `server/discover` |
//! | `logging/setLevel` | a level in each request's `_meta` |
//! | `resources/subscribe`, and list changes unasked | `subscriptions/listen` |
//! | a request from the server, during the call | an input round, which ends the request |
//!
//! The last row needs the most care. An older server waits for its answer inside the call, so the relay keeps that
//! call running while the client is away, and joins the client's retry to it. The tool runs once.
//!
//! The host gives a translator each client's requests and the [`Output`](crate::client::Output)s of the back end,
//! and carries out its [`Action`]s in order. `mcp_session_driver::relay::Relay` is such a host.

mod annotations;
mod calls;
mod independent;
mod issued;
mod listeners;
mod message;
mod outlets;
mod pool;
mod questions;
mod rewrite;
mod rounds;
mod session;
mod translator;
mod watch;

pub use message::{Action, Answer, ClientRequest, JsonText, Route, Upstream};
pub use pool::{BackendId, Placement, Pool, Requester, Scope};
pub use rewrite::error_for_client;
pub use translator::Translator;
