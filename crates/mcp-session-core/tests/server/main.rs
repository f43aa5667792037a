//! The server as a peer sees it, in virtual time.

mod annotations;
mod connections;
mod expiry;
mod fairness;
mod framing;
mod gate;
mod input;
mod limits;
mod opening;
mod pipe;
mod placement;
mod replay;
mod replies;
mod resolution;
mod sessions;
mod stateless;
mod stored;
mod stored_format;
#[cfg(feature = "tasks")]
mod tasks;
mod text;
mod world;
