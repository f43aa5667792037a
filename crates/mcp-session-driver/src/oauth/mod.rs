//! OAuth, for clients and servers. This module runs the state machines of [`mcp_session_oauth`].
//!
//! A client that is given an [`OAuth`] logs in when a server asks it to, and keeps its token fresh:
//!
//! ```
//! use mcp_session_driver::client::prelude::*;
//!
//! let options = Options::new().oauth(OAuth::new());
//! ```

mod browser;
mod client;
mod http;
mod loopback;
mod server;
mod settings;
mod store;

use std::time::{Duration, SystemTime};

use futures_lite::FutureExt;
use mcp_session_core::Time;
#[doc(inline)]
pub use prelude::*;

pub(crate) use self::client::install;
pub use self::http::{network_of, perform};
pub use self::server::ResourceServer;
use crate::runtime::Runtime;

/// What an application needs, for adapters to re-export.
pub mod prelude {
    pub use mcp_session_oauth::client::{
        Authorization, Config as ClientConfig, Credentials, PrivateKey, Signer,
    };
    pub use mcp_session_oauth::server::{Claims, Config as ServerConfig, Resource};
    pub use mcp_session_oauth::{Error, ErrorResponse, Scopes, Secret, Url};

    pub use super::browser::open_in_browser;
    pub use super::client::{log_in, log_out, saved_token};
    pub use super::settings::OAuth;
    pub use super::store::{FileStore, MemoryStore, StoreLock, TokenStore};
}

/// How often to look at something that gives no signal: another process's lock, or the browser's return.
const POLL_INTERVAL: Duration = Duration::from_millis(25);

/// Tokens are shared with other processes and machines, so their times are those of the wall clock.
fn wall_time() -> Time {
    Time::EPOCH + SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default()
}

async fn sleep(runtime: &impl Runtime, time: Duration) {
    let deadline = crate::clock::instant(crate::clock::now() + time);
    runtime.sleep_until(deadline).await;
}

/// Runs `work` for at most `time`.
async fn within<T>(
    runtime: &impl Runtime,
    time: Duration,
    work: impl Future<Output = T>,
) -> Option<T> {
    let timer = async {
        sleep(runtime, time).await;
        None
    };
    async { Some(work.await) }.or(timer).await
}
