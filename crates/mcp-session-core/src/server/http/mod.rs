//! HTTP as a server sees it: heads and responses for any host, and HTTP/1.1 framing for one with bytes.

mod buffer;
mod chunked;
mod connection;
mod framing;
mod head;
mod response;

pub use connection::{Connection, LINGER, Step};
pub(super) use head::Header;
pub use head::RequestHead;
pub(super) use response::Content;
pub use response::{Response, ResponseHead};
