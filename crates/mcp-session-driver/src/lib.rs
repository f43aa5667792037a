//! The part of mcp-session that every runtime shares.

#![forbid(unsafe_code)]
#![allow(dead_code)]

mod clock;
pub mod runtime;
