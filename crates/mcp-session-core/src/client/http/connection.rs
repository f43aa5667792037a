//! What happens on connections, turned into what happens to exchanges.

use std::time::Duration;

use super::exchange::{Exchange, Link, Purpose};
use super::framing::{Piece, Reader};
use super::pool::ConnectionId;
use super::recovery::Break;
use super::{Client, fields};
use crate::Time;
use crate::client::Error;
use crate::client::protocol::Class;

/// How long the end of a response that is no longer needed may take, for its connection to be used again.
const LINGER: Duration = Duration::from_secs(1);
const MAX_QUIET_SPELLS: u32 = 5;
const SCRATCH_BYTES: usize = 16 << 10;

impl Client {
    /// A connection has opened.
    pub fn handle_connected(&mut self, connection: ConnectionId, now: Time) {
        self.act(now, |client| {
            if let Some(opened) = client
                .pool
                .connections
                .get_mut(connection)
                .filter(|it| !it.is_open)
            {
                opened.is_open = true;
                opened
                    .owner
                    .into_iter()
                    .for_each(|serial| client.transmit(serial, connection));
            }
        });
    }

    /// Bytes have arrived, split in any way.
    pub fn handle_data(&mut self, connection: ConnectionId, bytes: &[u8], now: Time) {
        self.act(now, |client| {
            let Some(it) = client
                .pool
                .connections
                .get_mut(connection)
                .filter(|it| it.is_open)
            else {
                return;
            };
            let mut joined = std::mem::take(&mut it.partial);
            let mut input = bytes;
            if !joined.is_empty() {
                joined.extend_from_slice(bytes);
                // Only a line's end can complete what is held, so a trickle is not parsed again and again.
                if !bytes.contains(&b'\n') && joined.len() < 64 << 10 {
                    it.partial = joined;
                    return;
                }
                input = &joined;
            }
            let mut scratch = std::mem::take(&mut client.scratch);
            scratch.resize(SCRATCH_BYTES, 0);
            while client.read_piece(connection, &mut input, &mut scratch) {}
            client.scratch = scratch;
        });
    }

    /// A connection has ended, or could not be opened. `fault` is `None` if the server closed it in order.
    pub fn handle_closed(&mut self, connection: ConnectionId, fault: Option<&str>, now: Time) {
        self.act(now, |client| client.lose_connection(connection, fault));
    }

    fn lose_connection(&mut self, id: ConnectionId, fault: Option<&str>) {
        let Some(connection) = self.pool.close(id) else {
            return;
        };
        let Some(serial) = connection.owner else {
            return;
        };
        let cause = fault
            .unwrap_or("the server closed the connection")
            .to_owned();
        match connection.is_open {
            false => self.recover(serial, Break::Unreachable(cause)),
            true if fault.is_none() && connection.reader.ends_at_close() => {
                self.end_response(serial, None)
            }
            true => self.end_response(serial, Some(cause)),
        }
    }

    /// Says whether there may be another.
    fn read_piece(&mut self, id: ConnectionId, input: &mut &[u8], scratch: &mut [u8]) -> bool {
        let Some(connection) = self.pool.connections.get_mut(id) else {
            return false;
        };
        let owner = connection.owner;
        let handled = match (connection.reader.read(input, scratch), owner) {
            (Ok(None), _) => {
                connection.partial = input.to_vec();
                if owner.is_some() {
                    self.restart_read_clock(id);
                }
                return false;
            }
            (Ok(Some(Piece::End { reusable })), _) => {
                (connection.owner, connection.is_paused) = (None, false);
                if reusable && input.is_empty() {
                    let protocol = &mut self.protocol;
                    let idle = protocol
                        .config
                        .idle_timeout
                        .min(connection.idle_limit.unwrap_or(Duration::MAX));
                    connection.deadline = protocol.alarm.set(protocol.now + idle);
                    self.pool.idle.push(id);
                } else {
                    self.pool.close(id);
                }
                owner
                    .into_iter()
                    .for_each(|serial| self.end_response(serial, None));
                return false;
            }
            (Ok(Some(Piece::Head(head))), Some(serial)) => {
                connection.idle_limit = fields::idle_limit(head.headers());
                self.begin_response(serial, &head)
            }
            (Ok(Some(Piece::Body(len))), Some(serial)) => {
                self.continue_response(serial, &scratch[..len])
            }
            (Ok(Some(_)), None) => Ok(()),
            (Err(fault), _) => Err(Error::BadReply(fault)),
        };
        if let Err(error) = handled {
            self.pool.close(id);
            owner
                .into_iter()
                .for_each(|serial| self.recover(serial, Break::Bad(error.clone())));
        }
        true
    }

    /// Takes an exchange off its connection. If `gently`, the connection may be used again.
    pub(super) fn disconnect(&mut self, link: Link, gently: bool) {
        let Link::On(id) = link else { return };
        match self.pool.connections.get_mut(id) {
            Some(connection)
                if gently
                    && matches!(connection.reader, Reader::Body(_) | Reader::Ended { .. }) =>
            {
                connection.owner = None;
                connection.deadline = self.protocol.alarm.set(self.protocol.now + LINGER);
            }
            _ => drop(self.pool.close(id)),
        }
    }

    pub(super) fn restart_read_clock(&mut self, id: ConnectionId) {
        let Some(exchange) = self.exchange_on(id) else {
            return;
        };
        let patience = self.patience(exchange);
        let connection = &mut self.pool.connections[id];
        let deadline = patience
            .filter(|_| !connection.is_paused)
            .map(|span| self.protocol.now + span);
        connection.deadline = self.protocol.alarm.set(deadline.unwrap_or(Time::NEVER));
    }

    fn exchange_on(&self, id: ConnectionId) -> Option<&Exchange> {
        self.exchanges
            .get(&self.pool.connections.get(id)?.owner?)
            .map(Box::as_ref)
    }

    /// The silence after which the exchange's connection is given up. Keep-alives are optional, so the more
    /// that costs, the longer the client waits.
    fn patience(&self, exchange: &Exchange) -> Option<Duration> {
        let timeout = self.protocol.config.read_timeout;
        match exchange.purpose {
            Purpose::Message(Class::Call | Class::Notification) | Purpose::Shared => {
                exchange.cursor().map(|_| timeout)
            }
            _ if exchange.reopens_with_a_gap() => {
                Some(timeout.saturating_mul(1 << self.quiet_spells))
            }
            _ => Some(timeout),
        }
    }

    pub(super) fn time_connections(&mut self) {
        let (alarm, now) = (&mut self.protocol.alarm, self.protocol.now);
        let due = self
            .pool
            .connections
            .iter()
            .filter(|(_, connection)| alarm.is_due(connection.deadline, now));
        for (id, is_open) in due
            .map(|(id, connection)| (id, connection.is_open))
            .collect::<Vec<_>>()
        {
            if let Some(stream) = self.exchange_on(id).filter(|it| it.reopens_with_a_gap())
                && let Some((since, patience)) = stream.attached.zip(self.patience(stream))
            {
                let was_kept_alive = (now - since) / 2 > patience;
                self.quiet_spells = if was_kept_alive {
                    0
                } else {
                    MAX_QUIET_SPELLS.min(self.quiet_spells + 1)
                };
            }
            self.lose_connection(
                id,
                Some(if is_open {
                    "the connection went silent"
                } else {
                    "connecting timed out"
                }),
            );
        }
    }
}
