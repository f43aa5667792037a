//! A blocking connection to the primary, which is made again after any failure.

use std::collections::HashMap;
use std::io;
use std::time::{Duration, Instant};

use redis::io::tcp::TcpSettings;
use redis::{Client, FromRedisValue, IntoConnectionInfo, Pipeline, RedisResult, Value};

/// How long the server may take to accept, read or answer before it counts as down.
const TIMEOUT: Duration = Duration::from_secs(3);
/// A connection is checked this often while it is in use. A fail-over can leave it open, and on a replica.
const TRUSTED_FOR: Duration = Duration::from_millis(250);

pub(super) struct Connection {
    client: Client,
    open: Option<redis::Connection>,
    checked: Instant,
}

impl Connection {
    pub(super) fn to(url: &str) -> io::Result<Self> {
        // The URL may hold a password, so no error quotes it.
        let invalid = |error| io::Error::new(io::ErrorKind::InvalidInput, error);
        let info = url.into_connection_info().map_err(invalid)?;
        #[cfg(feature = "tls")]
        #[allow(
            deprecated,
            reason = "ring builds in seconds; an application may install another provider first"
        )]
        if matches!(info.addr(), redis::ConnectionAddr::TcpTls { .. }) {
            // `redis` uses the process's provider, and would panic if several are built in and none is chosen.
            let _ = rustls::crypto::ring::default_provider().install_default();
        }
        let client = Client::open(info.set_tcp_settings(TcpSettings::default().set_nodelay(true)))
            .map_err(invalid)?;
        Ok(Self {
            client,
            open: None,
            checked: Instant::now(),
        })
    }

    pub(super) fn another(&self) -> Self {
        Self {
            client: self.client.clone(),
            open: None,
            checked: Instant::now(),
        }
    }

    pub(super) fn database(&self) -> i64 {
        self.client.get_connection_info().redis_settings().db()
    }

    /// When [`Self::take`] last checked or replaced the connection.
    pub(super) fn checked(&self) -> Instant {
        self.checked
    }

    pub(super) fn query<T: FromRedisValue>(&mut self, commands: &Pipeline) -> io::Result<T> {
        let connection = self.take()?;
        self.query_on(connection, commands)
    }

    /// A connection that led to the primary a moment ago. If this fails, no command was sent.
    pub(super) fn take(&mut self) -> io::Result<redis::Connection> {
        let connection = match self.open.take() {
            Some(connection) if self.checked.elapsed() < TRUSTED_FOR => return Ok(connection),
            old => old.and_then(|old| self.check(old).ok()),
        };
        let fresh = || self.check(self.connect().map_err(|error| self.blame(error))?);
        let connection = connection.map_or_else(fresh, Ok)?;
        self.checked = Instant::now();
        Ok(connection)
    }

    fn connect(&self) -> RedisResult<redis::Connection> {
        let connection = self.client.get_connection_with_timeout(TIMEOUT)?;
        connection.set_read_timeout(Some(TIMEOUT))?;
        connection.set_write_timeout(Some(TIMEOUT))?;
        Ok(connection)
    }

    fn check(&self, mut connection: redis::Connection) -> io::Result<redis::Connection> {
        let hello: HashMap<String, Value> = redis::cmd("HELLO")
            .query(&mut connection)
            .map_err(|error| self.blame(error))?;
        let field = |name| String::from_redis_value_ref(hello.get(name)?).ok();
        match (field("mode").as_deref(), field("role").as_deref()) {
            // A cluster of one shard would work, until a commit had sessions in two slots.
            (Some(mode @ ("cluster" | "sentinel")), _) => Err(self.blame(format!(
                "it is in {mode} mode: give the address of a standalone primary"
            ))),
            (_, Some("replica")) => {
                Err(self.blame("it is a replica: give the address of the primary"))
            }
            _ => Ok(connection),
        }
    }

    pub(super) fn query_on<T: FromRedisValue>(
        &mut self,
        mut connection: redis::Connection,
        commands: &Pipeline,
    ) -> io::Result<T> {
        let reply = commands
            .query(&mut connection)
            .map_err(|error| self.blame(error))?;
        self.put_back(connection);
        Ok(reply)
    }

    pub(super) fn put_back(&mut self, connection: redis::Connection) {
        self.open = Some(connection);
    }

    pub(super) fn blame(&self, error: impl std::fmt::Display) -> io::Error {
        io::Error::other(format!(
            "{}: {error}",
            self.client.get_connection_info().addr()
        ))
    }
}
