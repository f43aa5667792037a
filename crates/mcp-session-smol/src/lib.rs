//! Model Context Protocol servers and clients on smol.

#![allow(dead_code)]

mod runtime;

pub use runtime::{Smol, Socket};
