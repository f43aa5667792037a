//! The framing of a byte stream that carries one message to a line, for servers and clients.

mod lines;
mod outline;

pub use lines::{Incoming, Lines};
pub use outline::Outline;
