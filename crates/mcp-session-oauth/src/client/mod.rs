//! The client's side: getting a token, and keeping it fresh.
//!
//! Everything that a client knows of one server is a [`Saved`], which its threads and processes share
//! through a store. Whenever it has a [`Need`], the host does this:
//!
//! 1. It loads the `Saved` and asks [`Saved::look_up`]. Most needs end there.
//! 2. Otherwise it locks the store's entry, loads it again, and runs a [`Flow`] to its end. The lock
//!    makes one refresh or login happen at a time, and those who waited for it find its result.
//!
//! ```
//! use mcp_session_oauth::client::{Config, Flow, Goal, Input, Need, Saved, Step};
//! use mcp_session_oauth::{Challenge, Error, Network, Time};
//!
//! let now = Time::EPOCH;
//! let goal = Goal {
//!     server: "https://notes.example/mcp".parse()?,
//!     network: Network::Public,
//!     need: Need::Refused { token: None, challenge: Challenge::parse("Bearer"), is_repeat: false },
//!     asked_at: now,
//! };
//! let mut flow = Flow::start(Config::default(), goal, Saved::default(), [7; 32], now);
//! let outcome = loop {
//!     let input = match flow.poll_step().expect("each input is followed by a step") {
//!         // A real host makes the request. This one has no network.
//!         Step::Fetch(fetch) => Input::Response(Err(fetch.failed("offline"))),
//!         Step::Listen { .. } => Input::RedirectUri(Ok("http://127.0.0.1:4000/callback".into())),
//!         Step::Authorize(_) => Input::Callback(Err(Error::TimedOut)),
//!         Step::Save(_) => continue,
//!         Step::Done(outcome) => break outcome,
//!     };
//!     flow.handle(input, now)?;
//! };
//! assert!(matches!(outcome, Err(Error::Unavailable { .. })));
//! # Ok::<(), Box<dyn std::error::Error>>(())
//! ```

mod authorization;
mod config;
mod flow;
mod grant;
mod plan;
#[cfg(feature = "jwt")]
mod private_key;
mod registration;
mod saved;
mod step;
mod token_endpoint;

pub use authorization::Authorization;
pub use config::{Config, Credentials, Signer};
pub use flow::Flow;
pub use grant::Token;
#[cfg(feature = "jwt")]
pub use private_key::PrivateKey;
pub use saved::{Lookup, Saved};
pub use step::{Goal, Input, Need, Step, UnexpectedInput};

use base64::Engine;
use base64::engine::general_purpose::URL_SAFE_NO_PAD;
use sha2::{Digest, Sha256};

use crate::Seed;

/// Unguessable text for one `purpose`. A flow needs at most one for each, and has a seed of its own.
fn derive(seed: &Seed, purpose: &str) -> String {
    URL_SAFE_NO_PAD.encode(
        Sha256::new_with_prefix(seed)
            .chain_update(purpose)
            .finalize(),
    )
}
