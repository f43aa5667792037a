//! The client, on smol.
//!
//! ```no_run
//! use mcp_session_smol::client::{Client, Error};
//!
//! smol::block_on(async {
//!     let client = Client::connect("http://127.0.0.1:8808/mcp").await?;
//!     println!("{}", client.request("tools/list", ()).await?);
//!     client.close().await;
//!     Ok::<(), Error>(())
//! })?;
//! # Ok::<(), Error>(())
//! ```

#[doc(inline)]
pub use mcp_session_driver::client::prelude::*;

/// A connection to one server, on smol's global executor unless it is made with `connect_on`.
pub type Client = mcp_session_driver::client::Client<crate::Smol>;
/// A call in flight.
pub type Call = mcp_session_driver::client::Call<crate::Smol>;
