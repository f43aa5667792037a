//! Sessions in Valkey or Redis.
//!
//! A session is one hash, so that it expires or is evicted whole. A node's lease is one key with an expiry,
//! however many sessions the node owns.

mod connection;
mod peers;

use std::io;
use std::sync::Arc;
use std::time::{Duration, Instant};

use connection::Connection;
use mcp_session_driver::StateKey;
use mcp_session_driver::store::{
    Claim, Edit, Key, NodeId, Outcome, Peers, Renewal, Store, Verdict, Write,
};
use redis::FromRedisValue;

use crate::worker::{Worker, random};

/// The most sessions in one run of a script, during which the server does nothing else.
const SCRIPT_KEYS: usize = 256;
/// The server refuses an expiry that would overflow its clock.
const LONGEST_EXPIRY: Duration = Duration::from_secs(100 * 365 * 24 * 3600);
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

/// Keeps sessions in one Valkey or Redis server, for any number of nodes.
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

#[derive(Clone)]
struct Names {
    prefix: String,
    /// Channels, unlike keys, are shared by all of a server's databases.
    database: i64,
    node: NodeId,
}

struct Sessions {
    connection: Connection,
    names: Names,
    lease: Duration,
    state_key: StateKey,
    /// After trouble of its own, a node takes nothing over until then: the others may have had the same.
    patient_until: Instant,
    has_leased: bool,
}

impl Names {
    fn session(&self, key: Key) -> String {
        format!("{}session:{:032x}", self.prefix, key.0)
    }

    fn leases(&self) -> String {
        format!("{}lease:", self.prefix)
    }

    fn state_key(&self) -> String {
        format!("{}state-key", self.prefix)
    }

    fn channel(&self, node: Option<NodeId>) -> String {
        format!(
            "{}{}:{}",
            self.prefix,
            self.database,
            node.map_or_else(|| "all".into(), name)
        )
    }
}

fn name(node: NodeId) -> String {
    format!("{:016x}", node.0)
}

fn millis(span: Duration) -> String {
    span.min(LONGEST_EXPIRY).as_millis().to_string()
}

impl ValkeyStore {
    /// Connects to `url`, such as `redis://user:password@host:6379/0`. It blocks until it has, or has
    /// failed; after that it reconnects by itself. The server must be a primary, and not in cluster mode.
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
        let mut connection = Connection::to(url)?;
        let names = Names {
            prefix,
            database: connection.database(),
            node: NodeId(u64::from_le_bytes(random()?)),
        };
        let state_key = share_key(&mut connection, &names, lease)?;
        let peers = peers::PubSub::start(&connection, names.clone(), lease)?;
        let sessions = Sessions {
            connection,
            names,
            lease,
            state_key: state_key.clone(),
            patient_until: Instant::now(),
            has_leased: false,
        };
        Ok(Self {
            worker: Worker::start(sessions)?,
            peers,
            state_key,
        })
    }
}

/// Reads the nodes' key, or makes it. If the server has lost it, running nodes get the time to put theirs
/// back: a node with another key could not talk to them.
fn share_key(connection: &mut Connection, names: &Names, lease: Duration) -> io::Result<StateKey> {
    let (key, started) = (names.state_key(), Instant::now());
    loop {
        let (shared, (_, nodes)): (Option<Vec<u8>>, (String, u64)) = connection.query(
            redis::pipe()
                .get(&key)
                .cmd("PUBSUB")
                .arg("NUMSUB")
                .arg(names.channel(None)),
        )?;
        if let Some(shared) = shared {
            return shared
                .try_into()
                .map(StateKey)
                .map_err(|_| connection.blame(format!("{key} is not 32 bytes long")));
        }
        if started.elapsed() < if nodes > 0 { lease } else { RESUBSCRIBE } {
            std::thread::sleep(RESUBSCRIBE / 6);
        } else {
            connection.query::<()>(redis::pipe().set_nx(&key, &random::<32>()?[..]))?;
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

impl Sessions {
    fn query<T: FromRedisValue>(&mut self, commands: &redis::Pipeline) -> io::Result<T> {
        self.connection
            .query(commands)
            .inspect_err(|_| self.be_patient())
    }

    fn be_patient(&mut self) {
        self.patient_until = Instant::now() + self.lease.min(LONGEST_EXPIRY);
    }

    fn renew(&mut self) -> io::Result<Renewal> {
        let (names, mut commands) = (&self.names, redis::pipe());
        commands
            .cmd("SET")
            .arg(names.leases() + &name(names.node))
            .arg(1)
            .arg("PX")
            .arg(millis(self.lease))
            .arg("GET");
        let key = names.state_key();
        let (earlier, has_key): (Option<Vec<u8>>, bool) = self.query(commands.exists(&key))?;
        if !has_key {
            // For nodes that start later.
            self.query::<()>(redis::pipe().set_nx(key, &self.state_key.0[..]))?;
        }
        let lapsed = std::mem::replace(&mut self.has_leased, true) && earlier.is_none();
        if lapsed {
            self.be_patient();
        }
        Ok(Renewal {
            term: self.lease,
            lapsed,
        })
    }

    fn claim(&mut self, keys: &[Key]) -> io::Result<Vec<Claim>> {
        let (node, mut commands) = (name(self.names.node), redis::pipe());
        for keys in keys.chunks(SCRIPT_KEYS) {
            self.eval(
                &mut commands,
                include_str!("claim.lua"),
                keys.iter().copied(),
            );
            commands
                .arg(self.names.leases())
                .arg(Instant::now() >= self.patient_until);
        }
        let claim = |(owner, token, sequence, pieces): (String, u64, u64, Vec<Vec<u8>>)| {
            match u64::from_str_radix(&owner, 16) {
                Ok(_) if owner == node => Claim::Granted {
                    token,
                    sequence,
                    bytes: pieces.concat(),
                },
                Ok(owner) => Claim::HeldBy(NodeId(owner)),
                Err(_) => Claim::Absent,
            }
        };
        Ok(self
            .query::<Vec<Vec<_>>>(&commands)?
            .into_iter()
            .flatten()
            .map(claim)
            .collect())
    }

    fn commit(&mut self, writes: &[Write]) -> io::Result<Vec<Verdict>> {
        let mut commands = redis::pipe();
        for writes in writes.chunks(SCRIPT_KEYS) {
            self.eval(
                &mut commands,
                include_str!("commit.lua"),
                writes.iter().map(|write| write.key),
            );
            for write in writes {
                let edit = match &write.edit {
                    Edit::Replace(bytes) => ("replace", &bytes[..]),
                    Edit::Append(bytes) => ("append", &bytes[..]),
                    Edit::Keep => ("keep", &[][..]),
                    Edit::Delete => ("delete", &[][..]),
                };
                let keep_for = write.keep_for.map(millis).unwrap_or_default();
                commands.arg((write.token, write.sequence, edit, keep_for, write.release));
            }
        }
        let verdict = |stored| {
            if stored {
                Verdict::Stored
            } else {
                Verdict::Fenced
            }
        };
        Ok(self
            .query::<Vec<Vec<bool>>>(&commands)?
            .into_iter()
            .flatten()
            .map(verdict)
            .collect())
    }

    /// Starts a run of `script` on these sessions, up to and with its first argument, which is this node.
    fn eval(
        &self,
        commands: &mut redis::Pipeline,
        script: &str,
        keys: impl ExactSizeIterator<Item = Key>,
    ) {
        commands.cmd("EVAL").arg(script).arg(keys.len());
        keys.for_each(|key| _ = commands.arg(self.names.session(key)));
        commands.arg(name(self.names.node));
    }
}
