//! A blocking connection that is made again after any failure.

use std::io;
use std::time::{Duration, Instant};

use redis::io::tcp::TcpSettings;
use redis::{Client, FromRedisValue, IntoConnectionInfo, Pipeline, RedisResult};

/// How long the server may take to accept, read or answer before it counts as down.
const TIMEOUT: Duration = Duration::from_secs(3);
/// After this long unused, a connection is checked before it is trusted with a command.
const TRUSTED_FOR: Duration = Duration::from_millis(250);

pub(super) struct Connection {
    client: Client,
    open: Option<(redis::Connection, Instant)>,
}

impl Connection {
    pub(super) fn to(url: &str) -> io::Result<Self> {
        // The URL may hold a password, so no error quotes it.
        let invalid = |error| io::Error::new(io::ErrorKind::InvalidInput, error);
        let info = url.into_connection_info().map_err(invalid)?;
        let client =
            Client::open(info.set_tcp_settings(TcpSettings::default().set_nodelay(true))).map_err(invalid)?;
        Ok(Self { client, open: None })
    }

    pub(super) fn another(&self) -> Self {
        Self { client: self.client.clone(), open: None }
    }

    pub(super) fn database(&self) -> i64 {
        self.client.get_connection_info().redis_settings().db()
    }

    pub(super) fn query<T: FromRedisValue>(&mut self, commands: &Pipeline) -> io::Result<T> {
        let connection = self.take()?;
        self.query_on(connection, commands)
    }

    /// A connection that worked a moment ago. If this fails, no command was sent.
    pub(super) fn take(&mut self) -> io::Result<redis::Connection> {
        if let Some((mut connection, used)) = self.open.take()
            && (used.elapsed() < TRUSTED_FOR || redis::cmd("PING").exec(&mut connection).is_ok())
        {
            return Ok(connection);
        }
        let connect = || -> RedisResult<_> {
            let connection = self.client.get_connection_with_timeout(TIMEOUT)?;
            connection.set_read_timeout(Some(TIMEOUT))?;
            connection.set_write_timeout(Some(TIMEOUT))?;
            Ok(connection)
        };
        connect().map_err(|error| self.blame(&error))
    }

    pub(super) fn query_on<T: FromRedisValue>(
        &mut self,
        mut connection: redis::Connection,
        commands: &Pipeline,
    ) -> io::Result<T> {
        let reply = commands.query(&mut connection).map_err(|error| self.blame(&error))?;
        self.open = Some((connection, Instant::now()));
        Ok(reply)
    }

    pub(super) fn blame(&self, error: &redis::RedisError) -> io::Error {
        io::Error::other(format!("{}: {error}", self.client.get_connection_info().addr()))
    }
}
