//! The server's side: a resource server, which accepts tokens and issues none.
//!
//! A [`Resource`] is the part that never changes: the metadata, the challenges, and the checks of a
//! token's claims. A [`Verifier`] has the state: the issuer's keys, and the tokens that have passed.

mod cache;
mod claims;
mod config;
mod key_source;
mod keys;
mod rejection;
mod resource;
mod verifier;

pub use claims::Claims;
pub use config::Config;
pub use rejection::Rejection;
pub use resource::Resource;
pub use verifier::{Check, Unverified, Verified, Verifier};
