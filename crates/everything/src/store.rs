//! Keeps the demo server's sessions in the store that the user chose.

use std::io;
use std::time::Duration;

use mcp_session_driver::Builder;
use mcp_session_store::{FileStore, ValkeyOptions, ValkeyStore};

/// The flags that choose a store.
#[derive(Clone, Debug, clap::Args)]
pub struct StoreOptions {
    /// Keep sessions in this file, or in Valkey or Redis at redis://HOST:PORT
    #[arg(long, value_name = "PATH|URL")]
    store: Option<String>,
    /// With Valkey or Redis, how long a dead node keeps its sessions [default: 5000]
    #[arg(long, value_name = "MS", requires = "store")]
    lease_ms: Option<u64>,
}

impl StoreOptions {
    /// Opens the store, if there is one.
    pub fn add_to(&self, builder: Builder) -> io::Result<Builder> {
        Ok(match &self.store {
            None => builder,
            Some(url) if url.contains("://") => {
                let mut options = ValkeyOptions::default();
                options.lease = self.lease_ms.map_or(options.lease, Duration::from_millis);
                builder.store(ValkeyStore::connect_with(url, options)?)
            }
            Some(path) => builder.store(FileStore::open(path)?),
        })
    }
}
