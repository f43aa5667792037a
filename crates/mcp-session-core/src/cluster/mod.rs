//! Several nodes that share sessions through a store, as state machines that do no I/O.
//!
//! One node *owns* each session and has it in memory. The store says which node that is, and takes writes
//! only from it. A node keeps its sessions by renewing one *lease*. If the lease lapses, another node may
//! *claim* them. [`Ownership`] is one node's side of this. It takes the batches of the node's
//! [endpoints](crate::server::Endpoint::poll_journal), and says what to ask of the store next. A single
//! node with a file uses it too, with a lease that never ends.
//!
//! A request that arrives at another node is *relayed* to the owner. The request and its response travel on
//! a *link*, over a transport that may lose messages. [`Links`] is one node's side of all its links. It says
//! of each request that fails whether it may have run. [`KnownOwners`] remembers where sessions were found,
//! so that most relayed requests need nothing from the store but its transport.

mod known_owners;
mod lease;
mod links;
mod owned;
mod ownership;
mod store;
mod wire;

pub use known_owners::KnownOwners;
pub use links::{Delivery, Failure, LinkEvent, LinkId, Links, Piece};
pub use ownership::{Answer, Operation, Ownership, OwnershipEvent, Place};
pub use store::{Claim, Findings, Key, NodeId, Renewal, Upkeep, Verdict, Write};
pub use wire::Message;
