//! The relay's rules that depend on time or on the order of messages, against a scripted server on a pipe.

#![cfg(feature = "relay")]

mod pool;
mod rounds;
mod session;
#[cfg(feature = "tasks")]
mod tasks;
mod world;
