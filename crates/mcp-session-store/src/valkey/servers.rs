//! Blocking connections to a standalone primary, or to each primary of a cluster.
//!
//! The `redis` crate's own cluster connection does not fit. It repeats a command whose connection broke,
//! which would hide whether a message between nodes went out. It also cannot pipeline scripts.

use std::collections::{BTreeMap, HashMap};
use std::fmt::Display;
use std::io;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::{Duration, Instant};

use redis::io::tcp::TcpSettings;
use redis::{
    Client, Connection, ConnectionAddr, ConnectionInfo, FromRedisValue, IntoConnectionInfo,
    ProtocolVersion, RedisError, RedisResult, Value,
};

use super::command::{Command, Script};

/// How long a server may take to accept, read or answer before it counts as down.
const TIMEOUT: Duration = Duration::from_secs(3);
/// It gets a second more for each so many bytes that it was sent, since they may still be on their way.
const SLOWEST_BYTES_A_SECOND: usize = 64 * 1024;
/// A standalone server is checked this often while it is in use. A fail-over can make it a replica.
pub(super) const TRUSTED_FOR: Duration = Duration::from_millis(250);
/// A cluster's slots are read this often, since they can move without a redirection, as a channel's does.
const SLOTS_TRUSTED_FOR: Duration = Duration::from_secs(1);
/// A connection that is unused for this long is closed, before a server or a proxy closes it unnoticed.
const IDLE_TIMEOUT: Duration = Duration::from_secs(10);
/// How often a command is sent, if each time its slot has moved or its script is not loaded.
const ATTEMPTS: usize = 6;

/// A host and port. `None` is the server in the URL.
type Address = Option<(String, u16)>;

pub(super) struct Servers {
    info: ConnectionInfo,
    is_cluster: bool,
    /// The primary for each range of slots, by its last slot. It is empty when it has to be read again.
    primaries: BTreeMap<u16, Address>,
    /// Whom to ask for that, with those that have failed last. All of a node's connections share it, since
    /// one that only listens would never learn of a new server.
    known: Arc<Mutex<Vec<Address>>>,
    /// Each with the time of its last use.
    open: HashMap<Address, (Connection, Instant)>,
    checked_at: Instant,
    /// Counts the times that a slot may have come to lead to another server.
    changes: u64,
}

/// A command that has yet to be answered.
struct Pending {
    index: usize,
    /// The server that is importing the command's slot, and has its key already.
    importer: Option<Address>,
}

impl Servers {
    pub(super) fn at(url: &str) -> io::Result<Self> {
        // The URL may hold a password, so no error quotes it.
        let invalid = |error| io::Error::new(io::ErrorKind::InvalidInput, error);
        let info = url.into_connection_info().map_err(invalid)?;
        #[cfg(feature = "tls")]
        #[allow(
            deprecated,
            reason = "ring builds in seconds; an application may install another provider first"
        )]
        if matches!(info.addr(), ConnectionAddr::TcpTls { .. }) {
            // `redis` uses the process's provider, and would panic if several are built in and none is chosen.
            let _ = rustls::crypto::ring::default_provider().install_default();
        }
        let settings = info.redis_settings().clone();
        let info = info
            .set_redis_settings(settings.set_protocol(ProtocolVersion::RESP2))
            .set_tcp_settings(TcpSettings::default().set_nodelay(true));
        Ok(Self::new(info, Arc::new(Mutex::new(vec![None]))))
    }

    /// The same servers, with connections of its own.
    pub(super) fn another(&self) -> Self {
        Self::new(self.info.clone(), self.known.clone())
    }

    fn new(info: ConnectionInfo, known: Arc<Mutex<Vec<Address>>>) -> Self {
        Self {
            info,
            is_cluster: false,
            primaries: BTreeMap::new(),
            known,
            open: HashMap::new(),
            checked_at: Instant::now(),
            changes: 0,
        }
    }

    pub(super) fn database(&self) -> i64 {
        self.info.redis_settings().db()
    }

    pub(super) fn changes(&self) -> u64 {
        self.changes
    }

    pub(super) fn is_cluster(&mut self) -> io::Result<bool> {
        self.prepare()?;
        Ok(self.is_cluster)
    }

    /// One slot of each primary.
    pub(super) fn slot_of_each_primary(&mut self) -> io::Result<Vec<u16>> {
        self.prepare()?;
        let slots = self
            .primaries
            .iter()
            .map(|(&slot, address)| (address, slot));
        Ok(BTreeMap::from_iter(slots).into_values().collect())
    }

    pub(super) fn run_one<T: FromRedisValue>(&mut self, command: Command) -> io::Result<T> {
        Ok(self.run(&[command])?.remove(0))
    }

    /// Sends each command to its primary, all in one round trip, and follows redirections. No command
    /// runs twice. After an error, any of them may have run.
    pub(super) fn run<T: FromRedisValue>(&mut self, commands: &[Command]) -> io::Result<Vec<T>> {
        let mut replies = vec![Value::Nil; commands.len()];
        let mut pending: Vec<_> = (0..commands.len())
            .map(|index| Pending {
                index,
                importer: None,
            })
            .collect();
        for _ in 0..ATTEMPTS {
            if !pending.is_empty() {
                pending = self.attempt(commands, pending, &mut replies)?;
            }
        }
        if !pending.is_empty() {
            return Err(self.fail(&None, "the cluster's nodes disagree on who has a slot"));
        }
        let parsed = replies.into_iter().map(T::from_redis_value);
        let parsed: Result<_, _> = parsed.collect();
        parsed.map_err(|error| self.blame(error))
    }

    /// A connection to the primary that has `slot` now, for the caller to keep.
    pub(super) fn take_connection(&mut self, slot: u16) -> io::Result<Connection> {
        self.primaries.clear();
        self.prepare()?;
        let address = self.primary_of(slot)?;
        let connection = match self.open.remove(&address) {
            Some((connection, _)) => Ok(connection),
            None => self.connect(&address),
        };
        self.open.clear();
        connection.map_err(|error| self.fail(&address, error))
    }

    pub(super) fn blame(&self, error: impl Display) -> io::Error {
        io::Error::other(format!("{}: {error}", self.info.addr()))
    }

    /// One round trip. Returns the commands that have not run, and have to be sent again.
    fn attempt(
        &mut self,
        commands: &[Command],
        pending: Vec<Pending>,
        replies: &mut [Value],
    ) -> io::Result<Vec<Pending>> {
        self.prepare()?;
        let mut groups = BTreeMap::<Address, Vec<Pending>>::new();
        for command in pending {
            let address = match &command.importer {
                Some(importer) => importer.clone(),
                None => self.primary_of(commands[command.index].slot)?,
            };
            groups.entry(address).or_default().push(command);
        }
        for (address, group) in &groups {
            let sent = self.send(address, commands, group);
            sent.map_err(|error| self.fail(address, error))?;
        }
        let mut again = Vec::new();
        for (address, group) in groups {
            let received = self.receive(&address, group, replies);
            again.extend(received.map_err(|error| self.fail(&address, error))?);
        }
        Ok(again)
    }

    fn send(
        &mut self,
        address: &Address,
        commands: &[Command],
        group: &[Pending],
    ) -> RedisResult<()> {
        let mut bytes = Vec::new();
        for command in group {
            if command.importer.is_some() {
                redis::cmd("ASKING").write_packed_command(&mut bytes);
            }
            commands[command.index].cmd.write_packed_command(&mut bytes);
        }
        let connection = self.connection(address)?;
        let allowance = Duration::from_secs((bytes.len() / SLOWEST_BYTES_A_SECOND) as u64);
        connection.set_read_timeout(Some(TIMEOUT + allowance))?;
        connection.send_packed_command(&bytes)
    }

    fn receive(
        &mut self,
        address: &Address,
        group: Vec<Pending>,
        replies: &mut [Value],
    ) -> RedisResult<Vec<Pending>> {
        let connection = self.connection(address)?;
        let mut again = Vec::new();
        let mut has_moved = false;
        let mut lacks_script = false;
        for mut command in group {
            if command.importer.is_some() {
                connection.recv_response()?;
            }
            let error = match connection.recv_response()? {
                Value::ServerError(error) => RedisError::from(error),
                reply => {
                    replies[command.index] = reply;
                    continue;
                }
            };
            match (error.code(), error.redirect_node()) {
                (Some("NOSCRIPT"), _) => lacks_script = true,
                (Some("MOVED"), _) => {
                    command.importer = None;
                    has_moved = true;
                }
                (Some("ASK"), Some((target, _))) => {
                    let Some((host, Ok(port))) = target
                        .rsplit_once(':')
                        .map(|(host, port)| (host, port.parse()))
                    else {
                        return Err(error);
                    };
                    command.importer = Some(address_as_told_by(address, host, port));
                }
                _ => return Err(error),
            }
            again.push(command);
        }
        if lacks_script {
            for script in Script::ALL {
                let mut load = redis::cmd("SCRIPT");
                load.arg("LOAD").arg(script.source()).exec(connection)?;
            }
        }
        if has_moved {
            // That server knows better than the one that was last asked.
            self.primaries.clear();
            self.known().sort_by_key(|known| known != address);
        }
        Ok(again)
    }

    fn primary_of(&mut self, slot: u16) -> io::Result<Address> {
        match self.primaries.range(slot..).next() {
            Some((_, address)) => Ok(address.clone()),
            None => Err(self.fail(&None, format!("no node of the cluster has slot {slot}"))),
        }
    }

    /// Makes sure that the primaries are known.
    fn prepare(&mut self) -> io::Result<()> {
        let trusted_for = if self.is_cluster {
            SLOTS_TRUSTED_FOR
        } else {
            TRUSTED_FOR
        };
        if !self.primaries.is_empty() && self.checked_at.elapsed() < trusted_for {
            return Ok(());
        }
        let earlier = self.primaries.clone();
        self.open
            .retain(|_, (_, used_at)| used_at.elapsed() < IDLE_TIMEOUT);
        let mut addresses = self.known().clone();
        if self.open.contains_key(&addresses[0]) {
            // The connection may only have been closed while it was idle.
            addresses.insert(0, addresses[0].clone());
        }
        let mut outcome = Ok(());
        for address in addresses {
            outcome = match self.ask_for_primaries(&address) {
                Ok(None) => {
                    self.checked_at = Instant::now();
                    self.changes += u64::from(self.primaries != earlier);
                    return Ok(());
                }
                Ok(Some(objection)) => Err(self.fail(&address, objection)),
                Err(error) => Err(self.fail(&address, error)),
            };
        }
        outcome
    }

    /// Returns the reason, if there is one, why the server cannot be used.
    fn ask_for_primaries(&mut self, address: &Address) -> RedisResult<Option<&'static str>> {
        let connection = self.connection(address)?;
        connection.set_read_timeout(Some(TIMEOUT))?;
        let hello: HashMap<String, Value> = redis::cmd("HELLO").query(connection)?;
        let field = |name| String::from_redis_value_ref(hello.get(name)?).ok();
        match (field("mode").as_deref(), field("role").as_deref()) {
            (Some("cluster"), _) => {
                let ranges = redis::cmd("CLUSTER").arg("SLOTS").query(connection)?;
                self.is_cluster = true;
                self.take_slots(address, ranges)?;
                let objection = "it is a cluster that has no slots assigned";
                Ok(self.primaries.is_empty().then_some(objection))
            }
            _ if address.is_some() => Ok(Some("it is no longer a node of the cluster")),
            (Some("sentinel"), _) => Ok(Some("it is a Sentinel: give the address of the primary")),
            (_, Some("replica")) => Ok(Some("it is a replica: give the address of the primary")),
            _ => {
                self.is_cluster = false;
                self.primaries = BTreeMap::from([(u16::MAX, address.clone())]);
                Ok(None)
            }
        }
    }

    /// Each of `ranges` is its first slot, its last, its primary and its replicas.
    fn take_slots(&mut self, asked: &Address, ranges: Vec<Vec<Value>>) -> RedisResult<()> {
        self.primaries.clear();
        let mut known = vec![asked.clone()];
        for range in ranges {
            let [_, last_slot, nodes @ ..] = &range[..] else {
                continue;
            };
            for node in nodes {
                let Some([host, port, ..]) = node.as_sequence() else {
                    continue;
                };
                let host = Option::<String>::from_redis_value_ref(host)?.unwrap_or_default();
                let address = address_as_told_by(asked, &host, u16::from_redis_value_ref(port)?);
                let last_slot = u16::from_redis_value_ref(last_slot)?;
                self.primaries.entry(last_slot).or_insert(address.clone());
                if !known.contains(&address) {
                    known.push(address);
                }
            }
        }
        if asked.is_some() {
            known.push(None);
        }
        *self.known() = known;
        Ok(())
    }

    fn known(&self) -> MutexGuard<'_, Vec<Address>> {
        self.known.lock().unwrap_or_else(PoisonError::into_inner)
    }

    fn connection(&mut self, address: &Address) -> RedisResult<&mut Connection> {
        if !self.open.contains_key(address) {
            let opened = (self.connect(address)?, Instant::now());
            self.open.insert(address.clone(), opened);
        }
        let (connection, used_at) = self.open.get_mut(address).expect("it is open now");
        *used_at = Instant::now();
        Ok(connection)
    }

    fn connect(&self, address: &Address) -> RedisResult<Connection> {
        let info = self.info.clone().set_addr(self.resolve(address));
        let connection = Client::open(info)?.get_connection_with_timeout(TIMEOUT)?;
        connection.set_read_timeout(Some(TIMEOUT))?;
        connection.set_write_timeout(Some(TIMEOUT))?;
        Ok(connection)
    }

    /// The URL's address, with the host and port of `address`. An empty host stands for the URL's.
    fn resolve(&self, address: &Address) -> ConnectionAddr {
        let mut resolved = self.info.addr().clone();
        if let Some((new_host, new_port)) = address
            && let ConnectionAddr::Tcp(host, port) | ConnectionAddr::TcpTls { host, port, .. } =
                &mut resolved
        {
            *port = *new_port;
            if !new_host.is_empty() {
                host.clone_from(new_host);
            }
        }
        resolved
    }

    /// Starts afresh, since other connections may have replies that were never read.
    fn fail(&mut self, address: &Address, error: impl Display) -> io::Error {
        self.changes += 1;
        self.open.clear();
        self.primaries.clear();
        self.known().sort_by_key(|known| known == address);
        io::Error::other(format!("{}: {error}", self.resolve(address)))
    }
}

/// A node that does not know a host name for another leaves it empty, which means its own.
fn address_as_told_by(teller: &Address, host: &str, port: u16) -> Address {
    match teller {
        Some((own_host, _)) if host.is_empty() => Some((own_host.clone(), port)),
        _ => Some((host.into(), port)),
    }
}
