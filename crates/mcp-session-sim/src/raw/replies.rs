//! What a scripted client checks in each response and message.

use mcp_session_core::Version;
use mcp_session_core::server::{Limits, SessionId};

use super::stream::{Item, Role};
use super::{Purpose, Raw};
use crate::Kind;
use crate::ledger::{Fate, Ledger};
use crate::message::{HANDLER_ERROR, Message, NOTE, call_in, resource};
use crate::net::{Dial, Dialer, LinkId};
use crate::wire::{Head, Piece};

impl Raw {
    pub(crate) fn handle_data(
        &mut self,
        link: LinkId,
        bytes: &[u8],
        ledger: &mut Ledger,
        dialer: &mut Dialer,
    ) {
        let Some(mut exchange) = self.exchanges.remove(&link) else {
            return;
        };
        let (purpose, status, mut open) = (&exchange.purpose, &mut exchange.status, true);
        exchange.reader.read(bytes, |piece| match (piece, purpose) {
            _ if !open => {}
            (Piece::Head(head), _) => {
                *status = head.status;
                open = self.handle_head(&head, purpose, ledger, dialer);
            }
            (Piece::Event { id, name, data }, &Purpose::Read { stream, .. }) => {
                self.handle_event(stream, id, name, data, ledger)
            }
            (Piece::End(body), &Purpose::Read { stream, .. }) if *status == 200 => {
                self.handle_body(stream, body, ledger);
                open = false;
            }
            _ => open = false,
        });
        self.exchanges.insert(link, exchange);
        if !open {
            dialer.request(link, Dial::Close);
            self.handle_closed(link);
        }
    }

    pub(crate) fn handle_closed(&mut self, link: LinkId) {
        if let Some(Purpose::Read { stream, .. }) =
            self.exchanges.remove(&link).map(|it| it.purpose)
        {
            self.streams[stream].link = None;
        }
    }

    /// Checks a response's head. Returns whether to read the rest of the response.
    fn handle_head(
        &mut self,
        head: &Head,
        purpose: &Purpose,
        ledger: &mut Ledger,
        dialer: &mut Dialer,
    ) -> bool {
        let named = head
            .session
            .as_deref()
            .map(|id| ledger.by_id[&SessionId::parse(id).unwrap()]);
        assert!(
            named.is_none() || head.status == 200,
            "an error names a session"
        );
        if let Some(session) = named {
            assert!(
                ledger.durable.is_none() || ledger.sessions[session].stored,
                "the session is not stored"
            );
        }
        let has_ended = self
            .session
            .is_some_and(|session| ledger.sessions[session].has_ended);
        let is_busy = ledger.has_drained || ledger.limits != Limits::default();
        match (purpose, head.status) {
            (Purpose::Impersonate, 200) if named.is_some() && named != self.session => {
                return false;
            }
            (Purpose::Impersonate, 404) => return false,
            (Purpose::Impersonate, status) if status != 503 => {
                panic!("another principal got {status}")
            }
            (Purpose::Delete, 200) => assert!(has_ended, "DELETE left the session"),
            (Purpose::Hand { calls }, 202) => {
                for &call in calls {
                    self.streams[0].accept(call);
                }
            }
            (&Purpose::Read { stream, .. }, 200) => {
                if named.is_some() && self.session.is_some() && named != self.session {
                    assert!(has_ended, "a live HTTP+SSE session was replaced");
                    self.streams[stream].is_over = true;
                    return false;
                }
                if let Some(session) = named
                    && self.session.is_none()
                {
                    ledger.claim(session, self.index);
                    self.session = Some(session);
                    self.greet(ledger, dialer);
                }
                self.streams[stream].begin(head, ledger);
            }
            (
                &Purpose::Read {
                    stream,
                    is_get: true,
                },
                204,
            ) => self.streams[stream].nothing_follows(ledger),
            (
                &Purpose::Read {
                    stream,
                    is_get: true,
                },
                410,
            ) => self.streams[stream].is_gone(has_ended, ledger),
            (_, 404) if has_ended => self.refused(purpose, true, ledger),
            // The session could not be stored. The calls may have run, so they do not count as refused.
            (_, 500) if ledger.has_drained => {}
            (_, 408) => self.refused(purpose, false, ledger),
            (_, 429 | 503) if is_busy => self.refused(purpose, false, ledger),
            (_, status) => panic!("nothing explains the status {status}"),
        }
        true
    }

    fn greet(&mut self, ledger: &mut Ledger, dialer: &mut Dialer) {
        match self.kind {
            Kind::HttpSse => self.initialize(Version::V2024_11_05, ledger, dialer),
            _ => self.hand(
                r#"{"jsonrpc":"2.0","method":"notifications/initialized"}"#,
                ledger,
                dialer,
            ),
        }
    }

    fn refused(&mut self, purpose: &Purpose, for_good: bool, ledger: &mut Ledger) {
        let calls = match *purpose {
            Purpose::Read {
                stream,
                is_get: true,
            } => return self.streams[stream].is_over |= for_good,
            Purpose::Read { stream, .. } => self.streams[stream]
                .calls
                .iter()
                .map(|call| call.index)
                .collect(),
            Purpose::Hand { ref calls } => calls.clone(),
            Purpose::Delete | Purpose::Impersonate => return,
        };
        for call in calls {
            assert_eq!(
                ledger.calls[call].runs, 0,
                "call {call} ran, and was refused"
            );
            ledger.calls[call].refused = true;
        }
    }

    fn handle_body(&mut self, stream: usize, body: &str, ledger: &mut Ledger) {
        let messages: Vec<Message<'_>> = match body.as_bytes().first() {
            None => Vec::new(),
            Some(b'[') => serde_json::from_str(body).unwrap(),
            Some(_) => vec![serde_json::from_str(body).unwrap()],
        };
        for message in messages {
            assert_eq!(
                message.method, None,
                "a JSON reply holds more than responses"
            );
            let item = self.read_message(stream, message, None, ledger);
            self.streams[stream].add(None, item, ledger);
        }
        self.streams[stream].end(ledger);
    }

    fn handle_event(
        &mut self,
        at: usize,
        id: Option<&str>,
        name: Option<&str>,
        data: &str,
        ledger: &mut Ledger,
    ) {
        let session = self.session.map(|session| &ledger.sessions[session]);
        assert!(
            id.is_none() || session.is_some(),
            "an event has an ID, and there is no session"
        );
        let place = id.map(|id| self.streams[at].place(id, session.unwrap(), ledger));
        if data.is_empty() || name == Some("endpoint") {
            let primed = self.kind == Kind::Streamable(Version::V2025_11_25);
            assert!(
                if data.is_empty() {
                    primed
                } else {
                    self.kind == Kind::HttpSse
                },
                "not for this client"
            );
            return self.streams[at].mark(id.unwrap(), place.unwrap().1);
        }
        let message: Message<'_> = serde_json::from_str(data).expect("an event is not a message");
        if let Some(notice) = &message.params.data {
            assert_eq!(id, None, "a notice of a gap has an ID");
            return self.streams[at].notice(notice.missed, ledger);
        }
        match place {
            Some(place) => {
                assert!(
                    ledger.durable.is_none() || ledger.is_durable(data),
                    "sent before it was stored: {data}"
                );
                let digest = crc32fast::hash(data.as_bytes());
                assert_eq!(
                    *self.seen.entry(place).or_insert(digest),
                    digest,
                    "{id:?} has meant another event"
                );
            }
            None => assert!(
                session.is_none_or(|session| session.has_ended),
                "a resumable event has no ID"
            ),
        }
        let item = self.read_message(at, message, place, ledger);
        self.streams[at].add(
            id.zip(place).map(|(id, (_, position))| (id, position)),
            item,
            ledger,
        );
    }

    /// Checks that a message belongs to this peer and this stream.
    fn read_message(
        &mut self,
        at: usize,
        message: Message<'_>,
        place: Option<(u64, u64)>,
        ledger: &mut Ledger,
    ) -> Item {
        ledger.tally.messages += 1;
        let (stream, params) = (&self.streams[at], &message.params);
        let call = params.call.or(params.message.map(call_in));
        assert!(
            call.is_none_or(|call| stream.id_of(call).is_some()),
            "another stream's {message:?}"
        );
        if params.session.is_some() {
            assert!(
                params.session == self.session && stream.role != Role::Call,
                "another's {message:?}"
            );
        }
        match (message.method, message.id) {
            (Some("notifications/progress"), None) => {
                Item::Progress(call.unwrap(), params.progress.unwrap())
            }
            (Some(NOTE), None) => {
                let fate =
                    &mut ledger.sessions[params.session.unwrap()].notes[params.number.unwrap()];
                match *fate {
                    Fate::Received(Some(_)) if place.is_none() => {}
                    Fate::Received(Some(first)) => {
                        assert_eq!(place, Some(first), "a message came on two streams")
                    }
                    _ => *fate = Fate::Received(place),
                }
                Item::Note(params.number.unwrap())
            }
            (Some("notifications/resources/updated"), None) => {
                assert!(
                    self.asked_to_subscribe && params.uri == Some(&resource(self.index)),
                    "not subscribed"
                );
                self.updates += 1;
                Item::Other
            }
            (
                Some("notifications/cancelled" | "notifications/subscriptions/acknowledged"),
                None,
            ) => Item::Other,
            (Some("roots/list"), Some(id)) => {
                self.questions.push_back((id, params.number.unwrap()));
                Item::Other
            }
            (None, Some(id)) if id == "hello" || id == "subscribe" => {
                self.subscribed |= id == "subscribe" && message.result.is_some();
                Item::Other
            }
            (None, Some(id)) => {
                let call = stream
                    .calls
                    .iter()
                    .find(|call| call.id == id)
                    .expect("a response to no call")
                    .index;
                let facts = &ledger.calls[call];
                let label = match (&message.result, &message.error) {
                    (Some(result), None) => result.content.as_ref().map(|[content]| content.text),
                    (None, Some(error)) => (error.code == HANDLER_ERROR).then_some(&*error.message),
                    _ => panic!("a response has both outcomes, or none"),
                };
                match label {
                    Some(label) => {
                        assert!(
                            call_in(label) == call && facts.answered,
                            "another call's outcome"
                        )
                    }
                    None => assert!(facts.disturbed, "nothing explains {:?}", message.error),
                }
                Item::Outcome {
                    call,
                    from_handler: label.is_some(),
                }
            }
            (method, _) => panic!("nothing sent {method:?}"),
        }
    }
}
