//! A scripted client. It makes each request on a connection of its own, so it can do what no real client
//! would, and it checks each reply against the [`Ledger`].

mod replies;
mod stream;

use std::collections::{BTreeMap, VecDeque};
use std::fmt::Write;

use mcp_session_core::Version;
use serde_json::Value;

use self::stream::{Role, Stream};
use crate::ledger::Ledger;
use crate::message::resource;
use crate::net::{Dial, Dialer, LinkId};
use crate::wire::Reader;
use crate::{Cursor, Kind, Op, Pace, Shape};

const BOTH_FORMS: &str = "application/json, text/event-stream";
const STATELESS_META: &str = r#""io.modelcontextprotocol/protocolVersion":"2026-07-28","io.modelcontextprotocol/clientCapabilities":{"roots":{}}"#;

pub(crate) struct Raw {
    index: usize,
    kind: Kind,
    /// The index of its session in the ledger.
    session: Option<usize>,
    streams: Vec<Stream>,
    exchanges: BTreeMap<LinkId, Exchange>,
    /// The server's open requests: each one's ID, and the number to answer with.
    questions: VecDeque<(Value, usize)>,
    /// A digest of the data at each stream and position that has been seen.
    seen: BTreeMap<(u64, u64), u32>,
    asked_to_subscribe: bool,
    subscribed: bool,
    updates: u64,
}

struct Exchange {
    purpose: Purpose,
    reader: Reader,
    status: u16,
}

enum Purpose {
    /// A POST whose replies come on its response, or a GET.
    Read {
        stream: usize,
        is_get: bool,
    },
    /// A POST that should get 202. An HTTP+SSE session answers these calls on its stream.
    Hand {
        calls: Vec<usize>,
    },
    Delete,
    Impersonate,
}

impl Raw {
    pub(crate) fn open(index: usize, kind: Kind, ledger: &mut Ledger, dialer: &mut Dialer) -> Self {
        let mut peer = Self {
            index,
            kind,
            session: None,
            streams: Vec::new(),
            exchanges: BTreeMap::new(),
            questions: VecDeque::new(),
            seen: BTreeMap::new(),
            asked_to_subscribe: false,
            subscribed: false,
            updates: 0,
        };
        match kind {
            Kind::HttpSse => {
                peer.streams.push(Stream::new(Role::Shared, ledger));
                peer.get(0, None, Pace::Free, ledger, dialer);
            }
            Kind::Streamable(version) => peer.initialize(version, ledger, dialer),
            _ => {}
        }
        peer
    }

    pub(crate) fn apply(&mut self, op: Op, ledger: &mut Ledger, dialer: &mut Dialer) -> Option<()> {
        if self.session.is_none() && matches!(self.kind, Kind::HttpSse | Kind::Streamable(_)) {
            return None;
        }
        match op {
            Op::Call { shape, pace, .. } => self.call(shape, pace, ledger, dialer),
            Op::Listen { pace, .. } if matches!(self.kind, Kind::Streamable(_)) => {
                self.listen(None, pace, ledger, dialer)
            }
            Op::Answer { refuse, .. } => {
                let (id, number) = self.questions.pop_front()?;
                let outcome = match refuse {
                    true => r#""error":{"code":1,"message":"no"}"#.into(),
                    false => format!(r#""result":{{"number":{number}}}"#),
                };
                self.hand(
                    &format!(r#"{{"jsonrpc":"2.0","id":{id},{outcome}}}"#),
                    ledger,
                    dialer,
                );
            }
            Op::Delete { .. } => {
                self.session?;
                let head = self.head("DELETE", ledger);
                self.send(Purpose::Delete, head, "", Pace::Free, dialer);
            }
            Op::Impersonate { attempt, .. } => {
                let id = ledger.sessions[self.session?].id;
                let (line, name, body) = match (attempt, self.streams[0].cursor()) {
                    (0, Some(cursor)) => ("GET", format!("Last-Event-ID: {cursor}"), ""),
                    (0 | 1, _) => ("GET", format!("Mcp-Session-Id: {id}"), ""),
                    (2, _) => ("DELETE", format!("Mcp-Session-Id: {id}"), ""),
                    _ => (
                        "POST",
                        format!("X-Connection-ID: {id}"),
                        r#"{"jsonrpc":"2.0","id":1,"method":"ping"}"#,
                    ),
                };
                let head =
                    format!("{line} /mcp HTTP/1.1\r\nAuthorization: Bearer mallory\r\n{name}\r\n");
                self.send(Purpose::Impersonate, head, body, Pace::Free, dialer);
            }
            _ => {}
        }
        Some(())
    }

    fn initialize(&mut self, version: Version, ledger: &mut Ledger, dialer: &mut Dialer) {
        let params =
            format!(r#"{{"protocolVersion":"{version}","capabilities":{{"roots":{{}}}}}}"#);
        let body =
            format!(r#"{{"jsonrpc":"2.0","id":"hello","method":"initialize","params":{params}}}"#);
        self.post(
            Vec::new(),
            &format!("Accept: {BOTH_FORMS}\r\n"),
            &body,
            Pace::Free,
            ledger,
            dialer,
        );
    }

    fn call(&mut self, shape: Shape, pace: Pace, ledger: &mut Ledger, dialer: &mut Dialer) {
        let (stateless, shared) = (self.kind == Kind::Stateless, self.kind == Kind::HttpSse);
        let accept = match shape {
            Shape::JsonOnly => "application/json",
            Shape::SseOnly => "text/event-stream",
            _ => BOTH_FORMS,
        };
        let mut headers = format!("Accept: {accept}\r\n");
        let (meta, comma) = if stateless {
            (STATELESS_META, ",")
        } else {
            ("", "")
        };
        if shape == Shape::Subscribe {
            let uri = resource(self.index);
            let (method, params) = match stateless {
                true => (
                    "subscriptions/listen",
                    format!(r#""notifications":{{"resourceSubscriptions":["{uri}"]}}"#),
                ),
                false => ("resources/subscribe", format!(r#""uri":"{uri}""#)),
            };
            write!(headers, "Mcp-Method: {method}\r\n").unwrap();
            let params = format!(r#"{{{params},"_meta":{{{meta}}}}}"#);
            let body = format!(
                r#"{{"jsonrpc":"2.0","id":"subscribe","method":"{method}","params":{params}}}"#
            );
            self.asked_to_subscribe = true;
            return self.post(Vec::new(), &headers, &body, pace, ledger, dialer);
        }
        if stateless {
            headers.push_str("Mcp-Method: tools/call\r\nMcp-Name: t\r\n");
        }
        let has_batches = match self.kind {
            Kind::Streamable(version) => version <= Version::V2025_03_26,
            _ => !stateless,
        };
        let is_batch = has_batches && matches!(shape, Shape::Batch | Shape::SelfCancelling { .. });
        let (mut calls, mut messages) = (Vec::new(), Vec::new());
        for _ in 0..1 + usize::from(is_batch) {
            let call = ledger.new_call(self.index);
            let id = if shape == Shape::SameId && !shared {
                Value::from("same")
            } else {
                Value::from(call)
            };
            let params = format!(
                r#""name":"t","arguments":{{"call":{call}}},"_meta":{{"progressToken":1{comma}{meta}}}"#
            );
            messages.push(format!(
                r#"{{"jsonrpc":"2.0","id":{id},"method":"tools/call","params":{{{params}}}}}"#
            ));
            calls.push((call, id));
        }
        if let (true, Shape::SelfCancelling { before }) = (is_batch, shape) {
            ledger.calls[calls[0].0].cancelled_by_client = !before;
            messages.insert(usize::from(!before), cancellation(&calls[0].1));
        }
        let body = if is_batch {
            format!("[{}]", messages.join(","))
        } else {
            messages.concat()
        };
        self.post(calls, &headers, &body, pace, ledger, dialer);
        if shape == Shape::JsonOnly && !shared {
            self.streams.last_mut().unwrap().takes_events = false;
        }
    }

    pub(crate) fn cancel(
        &mut self,
        call: usize,
        ledger: &mut Ledger,
        dialer: &mut Dialer,
    ) -> Option<()> {
        let (stream, id) = self
            .streams
            .iter()
            .find_map(|stream| Some((stream, stream.id_of(call)?.clone())))?;
        if self.kind == Kind::Stateless {
            let link = stream.link?;
            dialer.request(link, Dial::Close);
            self.handle_closed(link);
            return Some(());
        }
        // The server cannot tell calls with one ID apart.
        let alike = self
            .streams
            .iter()
            .flat_map(|stream| &stream.calls)
            .filter(|other| other.id == id);
        for other in alike {
            ledger.calls[other.index].cancelled_by_client = true;
        }
        self.hand(&cancellation(&id), ledger, dialer);
        Some(())
    }

    /// Returns the streams that a GET could resume.
    pub(crate) fn resumable(&self) -> impl DoubleEndedIterator<Item = usize> + Clone {
        let streams = 0..self.session.map_or(0, |_| self.streams.len());
        streams.filter(|&at| {
            self.streams[at].role != Role::Call || self.streams[at].cursor().is_some()
        })
    }

    pub(crate) fn any_cursor(&self) -> Option<&str> {
        self.streams.iter().rev().find_map(Stream::cursor)
    }

    pub(crate) fn resume(
        &mut self,
        stream: usize,
        cursor: Cursor,
        foreign: Option<String>,
        pace: Pace,
        ledger: &mut Ledger,
        dialer: &mut Dialer,
    ) -> Option<()> {
        if let Some(old) = self.streams[stream].link {
            dialer.request(old, Dial::Abandon);
            self.handle_closed(old);
        }
        let has_ended = ledger.sessions[self.session?].has_ended;
        let own = match cursor {
            Cursor::Latest => self.streams[stream].rewind(0, has_ended),
            Cursor::Stale(events) => self.streams[stream].rewind(events.into(), true),
            _ => None,
        };
        let unusable = match cursor {
            Cursor::Foreign => foreign,
            Cursor::Malformed => Some("0.0.l1.".into()),
            _ => None,
        };
        match own {
            Some(cursor) => self.get(stream, Some(&cursor), pace, ledger, dialer),
            None if self.kind == Kind::HttpSse => {
                self.streams[stream].start_afresh();
                self.get(stream, unusable.as_deref(), pace, ledger, dialer);
            }
            None => self.listen(unusable.as_deref(), pace, ledger, dialer),
        }
        Some(())
    }

    /// Resumes every stream that broke before its end, and opens a listen stream if one is needed.
    pub(crate) fn reconnect(&mut self, ledger: &mut Ledger, dialer: &mut Dialer) {
        let listens = |stream: &Stream| stream.role != Role::Call && stream.link.is_some();
        for at in self.resumable().collect::<Vec<_>>() {
            let stream = &mut self.streams[at];
            let has_way_back = stream.cursor().is_some() || stream.role == Role::Shared;
            // Listeners may close each other, so each is resumed only once.
            let again =
                stream.role == Role::Listen && std::mem::replace(&mut stream.taken_up, true);
            if stream.link.is_none() && !stream.is_over && has_way_back && !again {
                self.resume(at, Cursor::Latest, None, Pace::Free, ledger, dialer);
            }
        }
        let is_live = self
            .session
            .is_some_and(|session| ledger.sessions[session].live);
        let has_left_one = self.streams.iter().any(|stream| stream.is_left_behind());
        if is_live
            && self.kind != Kind::HttpSse
            && (has_left_one || !self.streams.iter().any(listens))
        {
            for stream in &mut self.streams {
                if stream.is_left_behind() {
                    stream.is_over = true;
                }
            }
            self.listen(None, Pace::Free, ledger, dialer);
        }
    }

    fn listen(
        &mut self,
        cursor: Option<&str>,
        pace: Pace,
        ledger: &mut Ledger,
        dialer: &mut Dialer,
    ) {
        self.streams.push(Stream::new(Role::Listen, ledger));
        self.get(self.streams.len() - 1, cursor, pace, ledger, dialer);
    }

    fn get(
        &mut self,
        stream: usize,
        cursor: Option<&str>,
        pace: Pace,
        ledger: &mut Ledger,
        dialer: &mut Dialer,
    ) {
        // An EventSource sends nothing but its cursor.
        let alone = self.kind == Kind::HttpSse
            && cursor.is_some()
            && cursor == self.streams[stream].cursor();
        let session = self.session.take_if(|_| alone);
        let mut head = self.head("GET", ledger);
        self.session = self.session.or(session);
        if let Some(cursor) = cursor {
            write!(head, "Last-Event-ID: {cursor}\r\n").unwrap();
        }
        ledger.count_message(1000);
        let link = self.send(
            Purpose::Read {
                stream,
                is_get: true,
            },
            head,
            "",
            pace,
            dialer,
        );
        self.streams[stream].connect(link, cursor, ledger);
    }

    fn hand(&mut self, body: &str, ledger: &Ledger, dialer: &mut Dialer) {
        self.send(
            Purpose::Hand { calls: Vec::new() },
            self.head("POST", ledger),
            body,
            Pace::Free,
            dialer,
        );
    }

    fn post(
        &mut self,
        calls: Vec<(usize, Value)>,
        headers: &str,
        body: &str,
        pace: Pace,
        ledger: &mut Ledger,
        dialer: &mut Dialer,
    ) {
        ledger.count_message(1000);
        let head = self.head("POST", ledger) + headers;
        let stream = if self.kind == Kind::HttpSse {
            let calls = calls.iter().map(|(call, _)| *call).collect();
            self.send(Purpose::Hand { calls }, head, body, pace, dialer);
            0
        } else {
            let stream = self.streams.len();
            let link = self.send(
                Purpose::Read {
                    stream,
                    is_get: false,
                },
                head,
                body,
                pace,
                dialer,
            );
            self.streams.push(Stream::new(Role::Call, ledger));
            self.streams[stream].connect(link, None, ledger);
            stream
        };
        for (call, id) in calls {
            self.streams[stream].expect(call, id);
        }
    }

    fn head(&self, method: &str, ledger: &Ledger) -> String {
        let mut head = String::with_capacity(512);
        match (
            self.session.map(|session| ledger.sessions[session].id),
            self.kind,
        ) {
            (Some(id), Kind::HttpSse) => write!(head, "{method} /sse?sessionId={id} HTTP/1.1\r\n"),
            (Some(id), _) => write!(head, "{method} /mcp HTTP/1.1\r\nMcp-Session-Id: {id}\r\n"),
            (None, Kind::Stateless) => {
                write!(
                    head,
                    "{method} /mcp HTTP/1.1\r\nMCP-Protocol-Version: 2026-07-28\r\n"
                )
            }
            (None, _) => write!(head, "{method} /mcp HTTP/1.1\r\n"),
        }
        .unwrap();
        if let Some(principal) = &ledger.principals[self.index] {
            write!(head, "Authorization: Bearer {principal}\r\n").unwrap();
        }
        head
    }

    fn send(
        &mut self,
        purpose: Purpose,
        mut request: String,
        body: &str,
        pace: Pace,
        dialer: &mut Dialer,
    ) -> LinkId {
        request.push_str("Host: localhost\r\nContent-Type: application/json\r\n");
        write!(request, "Content-Length: {}\r\n\r\n{body}", body.len()).unwrap();
        let link = dialer.connect(self.index, pace);
        dialer.request(link, Dial::Send(request.into()));
        self.exchanges.insert(
            link,
            Exchange {
                purpose,
                reader: Reader::default(),
                status: 0,
            },
        );
        link
    }

    pub(crate) fn owes_answers(&self) -> bool {
        !self.questions.is_empty()
    }

    pub(crate) fn is_reading(&self, call: usize) -> bool {
        self.streams
            .iter()
            .any(|stream| stream.link.is_some() && stream.id_of(call).is_some())
    }

    /// Returns the peer's session, if it has never ended and the peer is listening to it.
    pub(crate) fn listening_in(&self, ledger: &Ledger) -> Option<usize> {
        let listens = self
            .streams
            .iter()
            .any(|stream| stream.role != Role::Call && stream.link.is_some());
        self.session
            .filter(|&session| listens && !ledger.sessions[session].has_ended)
    }

    pub(crate) fn is_subscribed(&self) -> bool {
        self.subscribed
    }

    pub(crate) fn updates(&self) -> u64 {
        self.updates
    }

    pub(crate) fn check_finished(&self, ledger: &Ledger) {
        let has_ended = self
            .session
            .is_some_and(|session| ledger.sessions[session].has_ended);
        for stream in &self.streams {
            stream.check_finished(has_ended, ledger);
        }
    }
}

fn cancellation(id: &Value) -> String {
    format!(
        r#"{{"jsonrpc":"2.0","method":"notifications/cancelled","params":{{"requestId":{id}}}}}"#
    )
}
