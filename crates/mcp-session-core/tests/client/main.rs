//! The pure client against scripted servers, in virtual time.
#![cfg(feature = "client")]

mod calls;
mod deployed;
mod erratic;
mod finding;
mod http;
mod pipe;
mod resuming;
mod sessions;
mod wire;
