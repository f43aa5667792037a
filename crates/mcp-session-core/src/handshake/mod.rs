//! How a client and a server agree on a revision of the protocol.
//!
//! Up to 2025-11-25 a session opens with a handshake. The client sends `initialize` with the version that it
//! prefers and its capabilities. The server answers with that version if it speaks it, and otherwise with the
//! newest one that has a handshake. From then on, that version governs every message of the session.
//!
//! 2026-07-28 has no handshake. Each request names its version and capabilities in `_meta`, and
//! `server/discover` tells a client what `initialize` would have.
//!
//! Real clients bend the order. A request may overtake `notifications/initialized`, so any request after
//! `initialize` completes the handshake. An HTTP+SSE client cannot tell a resumed stream from a fresh one, so
//! it may send `initialize` again, or not at all.
//!
//! | To find | Read |
//! |---|---|
//! | how the version is chosen | [`negotiate`] and [`Offer`], in `version.rs` |
//! | the server's states and their transitions | [`ServerState`] and [`ServerHandshake`], in `server.rs` |
//! | how a client finds out what a server speaks | `ClientState` and `ClientHandshake`, in `client.rs` (cargo feature `client`) |
//!
//! ```
#![doc = include_str!("../../examples/handshake.rs")]
//! ```

#[cfg(feature = "client")]
mod client;
mod server;
mod version;

#[cfg(feature = "client")]
pub use client::{ClientHandshake, ClientState};
pub use server::{AlreadyInitialized, Introduction, ServerHandshake, ServerState};
pub use version::{MissingVersion, Offer, assumed_version, negotiate};
