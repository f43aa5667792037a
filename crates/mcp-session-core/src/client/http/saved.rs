//! The HTTP transport's part of saving and restoring a client.

use std::collections::BTreeMap;

use super::exchange::{Exchange, ExchangeId, Purpose};
use super::{Http, url};
use crate::Dialect;
use crate::client::Error;
use crate::client::saved::{RestoredSession, SavedHttp, damaged};
use crate::client::transport::{Class, Report};

impl Http {
    pub(in crate::client) fn save(&self) -> SavedHttp {
        let mut standing_cursor = None;
        let mut call_cursors = BTreeMap::new();
        for (id, exchange) in &self.exchanges {
            let cursor = match exchange.cursor() {
                Some(cursor) if exchange.is_in(&self.session) => cursor.to_string(),
                _ => continue,
            };
            match id {
                ExchangeId::Stream => standing_cursor = Some(cursor),
                ExchangeId::Message(serial) => drop(call_cursors.insert(*serial, cursor)),
                ExchangeId::Cancellation(_) | ExchangeId::Delete => {}
            }
        }
        let endpoint = self.session.endpoint().and_then(|uri| uri.path_and_query());
        SavedHttp {
            url: self.url.to_string(),
            session_id: self.session.id().map(|id| id.as_bytes().into()),
            endpoint: endpoint.map(ToString::to_string),
            cookies: self.credentials.cookies().clone(),
            standing_cursor,
            call_cursors,
        }
    }

    pub(in crate::client) fn restore(
        &mut self,
        saved: SavedHttp,
        session: Option<RestoredSession>,
    ) -> Result<(), Error> {
        self.has_connected = true;
        self.credentials.set_cookies(saved.cookies);
        let Some(session) = session else {
            return Ok(());
        };
        if let Some(id) = saved.session_id {
            self.session.set_id(id.try_into().map_err(|_| damaged())?);
        }
        if let Some(path) = saved.endpoint {
            self.session
                .set_endpoint(url::resolve(&self.url, &path).map_err(|_| damaged())?);
        }
        self.session.agree(session.dialect, session.version);

        let lost =
            Error::OutcomeUnknown("the client restarted, and the call cannot be resumed".into());
        let call = Purpose::Message(Class::Call);
        let mut call_cursors = saved.call_cursors;
        for serial in session.requests {
            let id = ExchangeId::Message(serial);
            match call_cursors.remove(&serial) {
                Some(cursor) => self.resume(id, call, Some(cursor)),
                None if session.dialect == Dialect::HttpSse => {
                    let mut exchange = self.restored_exchange(call, None);
                    exchange.await_shared_stream();
                    self.exchanges.insert(id, exchange);
                }
                None => self.report(Report::Failed(serial, lost.clone())),
            }
        }
        match (session.dialect, saved.standing_cursor) {
            (Dialect::HttpSse, None) => self.lose_session(&lost),
            (Dialect::HttpSse, cursor) => self.resume(ExchangeId::Stream, Purpose::Shared, cursor),
            (_, cursor) if session.listens => {
                self.resume(ExchangeId::Stream, Purpose::Listen, cursor)
            }
            _ => {}
        }
        Ok(())
    }

    fn resume(&mut self, id: ExchangeId, purpose: Purpose, cursor: Option<String>) {
        self.remove_exchange(id);
        self.exchanges
            .insert(id, self.restored_exchange(purpose, cursor));
        self.launch(id);
    }

    fn restored_exchange(&self, purpose: Purpose, cursor: Option<String>) -> Box<Exchange> {
        let session = self.session.clone();
        let mut exchange = Exchange::new(purpose, session, None, &self.config, self.clock.now());
        exchange.restore(cursor.map(Into::into));
        Box::new(exchange)
    }
}
