//! Sessions in Valkey or Redis.

mod command;
mod names;
mod peers;
mod servers;
mod sessions;
mod settings;

use std::io;
use std::sync::Arc;
use std::time::{Duration, Instant};

use mcp_session_driver::StateKey;
use mcp_session_driver::store::{
    Claim, Findings, Key, NodeId, Outcome, Peers, Renewal, Store, Upkeep, Verdict, Write,
};

use self::command::Command;
use self::names::Names;
use self::servers::Servers;
use self::sessions::Sessions;
use crate::worker::{Worker, random};

/// How long running nodes may take to subscribe again after a restart of the server.
const RESUBSCRIBE: Duration = Duration::from_millis(300);

/// Settings for [`ValkeyStore::connect_with`]. They must be the same on every node.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct ValkeyOptions {
    /// What every key and channel starts with: `mcp-session:`. Servers that are not nodes of one service
    /// need different ones.
    pub prefix: String,
    /// How long a dead node's sessions wait before another takes them: 5 s. A node that stalls for this
    /// long can lose its running calls. It must be at least 100 ms.
    pub lease: Duration,
}

impl Default for ValkeyOptions {
    fn default() -> Self {
        Self {
            prefix: "mcp-session:".into(),
            lease: Duration::from_secs(5),
        }
    }
}

/// Keeps sessions in Valkey or Redis, standalone or as a cluster, for any number of nodes.
///
/// Any node serves any request. It passes one whose session another node owns to that node, and takes the
/// session over once that node's lease has lapsed.
///
/// ```no_run
/// use mcp_session_driver::{Config, Router, Server};
/// use mcp_session_store::ValkeyStore;
///
/// let server = Server::builder(Config::new("notes", "1.0.0"), Router::new())
///     .store(ValkeyStore::connect("redis://127.0.0.1:6379")?)
///     .build();
/// # Ok::<(), std::io::Error>(())
/// ```
pub struct ValkeyStore {
    worker: Worker<Sessions>,
    peers: peers::PubSub,
    state_key: StateKey,
}

impl ValkeyStore {
    /// Connects to `url`, such as `redis://user:password@host:6379/0`. It blocks until it has, or has
    /// failed; after that it reconnects by itself. The server must be a primary, or any node of a cluster.
    ///
    /// It logs a warning for each of the server's settings that can lose sessions.
    pub fn connect(url: &str) -> io::Result<Self> {
        Self::connect_with(url, ValkeyOptions::default())
    }

    /// Like [`Self::connect`], with settings.
    pub fn connect_with(
        url: &str,
        ValkeyOptions { prefix, lease }: ValkeyOptions,
    ) -> io::Result<Self> {
        if lease < Duration::from_millis(100) {
            return Err(io::Error::new(
                io::ErrorKind::InvalidInput,
                "`lease` must be at least 100 ms",
            ));
        }
        let mut servers = Servers::at(url)?;
        let names = Names {
            prefix,
            database: servers.database(),
            node: NodeId(u64::from_le_bytes(random()?)),
        };
        let state_key = share_key(&mut servers, &names, lease)?;
        settings::warn_of_unsafe_settings(&mut servers);
        let peers = peers::PubSub::start(&servers, names.clone(), lease)?;
        let sessions = Sessions::new(servers, names, lease, state_key.clone());
        Ok(Self {
            worker: Worker::start(sessions)?,
            peers,
            state_key,
        })
    }
}

/// Reads the nodes' key, or makes it. If the server has lost it, running nodes get the time to put theirs
/// back: a node with another key could not talk to them.
fn share_key(servers: &mut Servers, names: &Names, lease: Duration) -> io::Result<StateKey> {
    let name = names.state_key();
    let started = Instant::now();
    loop {
        if let Some(key) = servers.run_one::<Option<Vec<u8>>>(Command::new(&["GET"], &name))? {
            let wrong_length = |_| servers.blame(format!("{name} is not 32 bytes long"));
            return key.try_into().map(StateKey).map_err(wrong_length);
        }
        let wait = if peers::any_node_listens(servers, names)? {
            lease
        } else {
            RESUBSCRIBE
        };
        if started.elapsed() < wait {
            std::thread::sleep(RESUBSCRIBE / 6);
        } else {
            servers.run_one::<()>(Command::new(&["SETNX"], &name).arg(&random::<32>()?[..]))?;
        }
    }
}

impl Store for ValkeyStore {
    fn state_key(&self) -> StateKey {
        self.state_key.clone()
    }

    fn renew(&self) -> Outcome<Renewal> {
        self.peers.show_life();
        self.worker.run(Sessions::renew)
    }

    fn claim(&self, keys: Vec<Key>) -> Outcome<Vec<Claim>> {
        self.worker.run(move |sessions| sessions.claim(&keys))
    }

    fn commit(&self, writes: Arc<[Write]>) -> Outcome<Vec<Verdict>> {
        self.worker.run(move |sessions| sessions.commit(&writes))
    }

    fn upkeep(&self, upkeep: Upkeep) -> Outcome<Findings> {
        self.worker.run(move |sessions| sessions.upkeep(&upkeep))
    }

    fn close(&self) -> Outcome<()> {
        self.worker.run(Sessions::end_lease)
    }

    fn peers(&self) -> Option<&dyn Peers> {
        Some(&self.peers)
    }
}

impl std::fmt::Debug for ValkeyStore {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("ValkeyStore")
            .field("node", &self.peers.node())
            .finish_non_exhaustive()
    }
}
