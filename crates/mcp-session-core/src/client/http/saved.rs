//! Saves a client, so that another process can take up its session and streams.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

use super::exchange::{Exchange, Purpose};
use super::{Client, url};
use crate::client::protocol::{self, Class, Serial};
use crate::client::{CallId, Config, Error, Unread};
use crate::{Dialect, Seed, Time};

/// Changes with the layout of [`Saved`], and of anything in it.
const FORMAT: &[u8] = b"mcp-session client 1\n";

#[derive(Serialize, Deserialize)]
struct Saved {
    url: String,
    session_id: Option<Vec<u8>>,
    endpoint: Option<String>,
    cookies: BTreeMap<String, String>,
    /// Of the listen stream, or of HTTP+SSE's one stream.
    standing_cursor: Option<String>,
    call_cursors: BTreeMap<Serial, String>,
    protocol: protocol::Saved,
}

impl Client {
    /// The session, the calls in flight and every stream's cursor. `unread` is what the host has taken
    /// from [`Self::poll_output`] and not yet passed on, in order.
    ///
    /// The bytes hold the URL, the session ID and cookies: keep them as you would a password. There are
    /// none before the first handshake is done, or after closing.
    pub fn save(&self, unread: Vec<Unread>) -> Option<Vec<u8>> {
        let cursors = |wanted: fn(Purpose) -> bool| {
            let current = self
                .exchanges
                .iter()
                .filter(|(_, it)| it.route.number == self.route.number);
            current.filter_map(move |(serial, it)| {
                Some((
                    *serial,
                    it.cursor().filter(|_| wanted(it.purpose))?.to_string(),
                ))
            })
        };
        let saved = Saved {
            url: self.url.to_string(),
            session_id: self
                .route
                .session_id
                .as_ref()
                .map(|id| id.as_bytes().into()),
            endpoint: self
                .endpoint
                .as_ref()
                .and_then(|uri| Some(uri.path_and_query()?.to_string())),
            cookies: self.credentials.cookies.clone(),
            standing_cursor: cursors(|it| matches!(it, Purpose::Listen | Purpose::Shared))
                .next()
                .map(|(_, it)| it),
            call_cursors: cursors(|it| it == Purpose::Message(Class::Call)).collect(),
            protocol: self.protocol.save(unread)?,
        };
        postcard::to_extend(&saved, FORMAT.to_vec()).ok()
    }

    /// Takes up where [`Self::save`] left off. Each call that is returned will finish: with its result if
    /// its stream can be resumed, and otherwise with [`Error::OutcomeUnknown`].
    pub fn restore(
        saved: &[u8],
        config: Config,
        seed: Seed,
        now: Time,
    ) -> Result<(Self, Vec<CallId>), Error> {
        let damaged =
            || Error::Invalid("the saved client is damaged, or in another version's format".into());
        let mut saved: Saved = saved
            .strip_prefix(FORMAT)
            .and_then(|it| postcard::from_bytes(it).ok())
            .ok_or_else(damaged)?;
        let mut client = Self::unopened(&saved.url, config, seed, now)?;
        let dialect = saved.protocol.server.dialect;
        client.credentials.cookies = saved.cookies;
        (client.route.dialect, client.route.version) =
            (dialect, Some(saved.protocol.server.version));
        client.route.session_id = saved
            .session_id
            .map(|id| id.try_into().map_err(|_| damaged()))
            .transpose()?;
        client.endpoint = saved
            .endpoint
            .map(|path| url::resolve(&client.url, &path).map_err(|_| damaged()))
            .transpose()?;
        let (calls, in_session) = client.protocol.restore(saved.protocol);
        let lost =
            Error::OutcomeUnknown("the client restarted, and the call cannot be resumed".into());
        client.act(now, |client| {
            if !in_session {
                return;
            }
            for serial in client.protocol.requests_in_flight() {
                match saved.call_cursors.remove(&serial) {
                    cursor @ Some(_) => {
                        client.resume(serial, Purpose::Message(Class::Call), cursor)
                    }
                    None if dialect == Dialect::HttpSse
                        || client.protocol.call_of(serial).is_none() => {}
                    None => client.protocol.settle(serial, Err(lost.clone())),
                }
            }
            let serial = client.protocol.next_serial();
            match (dialect, saved.standing_cursor) {
                (Dialect::HttpSse, cursor @ Some(_)) => {
                    client.resume(serial, Purpose::Shared, cursor)
                }
                (Dialect::HttpSse, None) => client.lose_session_if(true, &lost, None),
                (_, cursor) if client.protocol.listens() => {
                    client.resume(serial, Purpose::Listen, cursor)
                }
                _ => {}
            }
        });
        Ok((client, calls))
    }

    /// With no cursor, the stream reports a gap once it opens.
    fn resume(&mut self, serial: Serial, purpose: Purpose, cursor: Option<String>) {
        let mut exchange = Exchange::new(purpose, self.route.clone(), None, self.protocol.now);
        exchange
            .decoder(self.protocol.config.max_message_bytes)
            .reconnect_with_id(cursor.map(Into::into));
        (exchange.attached, exchange.may_have_arrived) = (Some(Time::NEVER), true);
        self.remove_exchange(serial, false);
        self.exchanges.insert(serial, Box::new(exchange));
        self.launch(serial);
    }
}
