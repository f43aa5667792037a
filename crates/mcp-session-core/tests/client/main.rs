//! The pure client against scripted servers, in virtual time.
#![cfg(feature = "client")]

mod bodies;
mod calls;
mod deployed;
mod erratic;
mod finding;
mod http;
mod listening;
mod pages;
mod pipe;
mod relaying;
mod renewal;
mod resuming;
mod saved;
mod sessions;
#[cfg(feature = "tasks")]
mod tasks;
mod wire;
