//! Model Context Protocol servers and clients on tokio.

#![allow(dead_code)]

mod runtime;

pub use runtime::{Socket, Tokio};
