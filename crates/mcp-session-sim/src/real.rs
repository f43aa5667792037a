//! The product's own client, with an application that checks what it is handed.

use std::collections::{BTreeMap, VecDeque};
use std::time::Duration;

use mcp_session_core::client::{
    CallId, Client, Config, ConnectionId, Error, Event, Io, Notification, Output, Reply, Request,
    RequestId, Revision, Subscription,
};
use mcp_session_core::server::Limits;
use mcp_session_core::{Dialect, Json, RpcError, Time};
use serde_json::json;

use crate::ledger::{Fate, Ledger};
use crate::message::{HANDLER_ERROR, NOTE, Params, call_in, resource};
use crate::net::{Dial, Dialer, LinkId};
use crate::{Kind, Op, Pace, Shape};

/// If faults last this long, they and the back-off after them may use up a call's time-out.
const PATIENCE: Duration = Duration::from_secs(20);

pub(crate) struct Real {
    index: usize,
    client: Client,
    config: Config,
    opened_at: Time,
    links: BTreeMap<LinkId, ConnectionId>,
    /// The pace of the next request that goes out.
    pace: Pace,
    calls: BTreeMap<CallId, Pending>,
    questions: VecDeque<(RequestId, usize)>,
    /// The latest note: its session and number.
    last_note: Option<(usize, usize)>,
    told_of_gap: bool,
    asked_to_subscribe: bool,
    was_restored: bool,
    is_closed: bool,
}

struct Pending {
    /// The call's index in the ledger, or `None` for a subscription.
    index: Option<usize>,
    started: Time,
    progress: u64,
    /// Progress has come in a session, so the call has a cursor.
    is_resumable: bool,
}

impl Real {
    pub(crate) fn open(index: usize, kind: Kind, ledger: &Ledger) -> Self {
        let mut config = Config::default();
        config.capabilities = json!({ "roots": {} });
        config.force_http_sse = kind == Kind::RealHttpSse;
        config.revision = match kind {
            Kind::Real(Some(version)) => Revision::Exactly(version),
            _ => Revision::PreferSession,
        };
        let principal = ledger.principals[index].iter();
        config
            .headers
            .extend(principal.map(|name| ("authorization".into(), format!("Bearer {name}"))));
        Self {
            index,
            client: Client::new(
                "http://localhost/mcp",
                config.clone(),
                [index as u8; 32],
                ledger.now,
            )
            .unwrap(),
            config,
            opened_at: ledger.now,
            links: BTreeMap::new(),
            pace: Pace::Free,
            calls: BTreeMap::new(),
            questions: VecDeque::new(),
            last_note: None,
            told_of_gap: false,
            asked_to_subscribe: false,
            was_restored: false,
            is_closed: false,
        }
    }

    pub(crate) fn apply(&mut self, op: Op, ledger: &mut Ledger, dialer: &mut Dialer) -> Option<()> {
        let now = ledger.now;
        match op {
            Op::Call { shape, pace, .. } => {
                let index = (shape != Shape::Subscribe).then(|| ledger.new_call(self.index));
                let uris = vec![resource(self.index)];
                let call = match index {
                    Some(call) => self.client.call(
                        Request::tool("t", json!({ "call": call })).with_progress(),
                        now,
                    ),
                    None => self.client.subscribe(
                        Subscription {
                            uris,
                            ..Subscription::default()
                        },
                        now,
                    ),
                };
                self.pace = pace;
                self.asked_to_subscribe |= index.is_none();
                self.calls.insert(
                    call,
                    Pending {
                        index,
                        started: now,
                        progress: 0,
                        is_resumable: false,
                    },
                );
            }
            Op::Answer { refuse, .. } => {
                let (request, number) = self.questions.pop_front()?;
                let answer = json!({ "number": number }).to_string();
                let answer = if refuse {
                    Err(RpcError::new(1, "no"))
                } else {
                    Ok(Json::new(&answer).unwrap())
                };
                assert!(
                    self.client.respond(request, answer, now),
                    "a request was withdrawn in silence"
                );
            }
            Op::Delete { .. } => self.close(ledger),
            Op::RestartClient { .. } => {
                let saved = self.client.save(Vec::new())?;
                for link in std::mem::take(&mut self.links).into_keys() {
                    dialer.request(link, Dial::Close);
                }
                let (client, calls) =
                    Client::restore(&saved, self.config.clone(), [9; 32], now).unwrap();
                self.calls
                    .retain(|call, pending| pending.index.is_some() || calls.contains(call));
                assert!(
                    self.calls.keys().all(|call| calls.contains(call)),
                    "a restored client forgot a call"
                );
                self.client = client;
                self.questions.clear();
                self.was_restored = true;
                ledger.cuts += 1;
            }
            _ => {}
        }
        Some(())
    }

    pub(crate) fn close(&mut self, ledger: &mut Ledger) {
        self.is_closed = true;
        self.client.close(ledger.now);
        for call in self.own_calls(ledger) {
            ledger.calls[call].cancelled_by_client = true;
        }
    }

    fn own_calls(&self, ledger: &Ledger) -> impl Iterator<Item = usize> + use<> {
        let own = (0..ledger.calls.len()).filter(|&call| ledger.calls[call].peer == self.index);
        own.collect::<Vec<_>>().into_iter()
    }

    pub(crate) fn cancel(&mut self, index: usize, ledger: &mut Ledger) -> Option<()> {
        let (&call, _) = self
            .calls
            .iter()
            .find(|(_, pending)| pending.index == Some(index))?;
        ledger.calls[index].cancelled_by_client = true;
        self.client.cancel(call, ledger.now);
        Some(())
    }

    pub(crate) fn handle_data(&mut self, link: LinkId, bytes: &[u8], now: Time) {
        if let Some(&connection) = self.links.get(&link) {
            self.client.handle_data(connection, bytes, now);
        }
    }

    pub(crate) fn handle_closed(&mut self, link: LinkId, fault: Option<&str>, now: Time) {
        if let Some(connection) = self.links.remove(&link) {
            self.client.handle_closed(connection, fault, now);
        }
    }

    pub(crate) fn deadline(&self) -> Option<Time> {
        self.client.deadline()
    }

    pub(crate) fn is_busy(&self) -> bool {
        !self.calls.is_empty()
    }

    pub(crate) fn owes_answers(&self) -> bool {
        !self.questions.is_empty()
    }

    /// Returns the client's session, if the client is open and the session has never ended.
    pub(crate) fn listening_in(&self, ledger: &Ledger) -> Option<usize> {
        let session = mcp_session_core::server::SessionId::parse(self.client.session_id()?)?;
        Some(ledger.by_id[&session])
            .filter(|&session| !self.is_closed && !ledger.sessions[session].has_ended)
    }

    pub(crate) fn run(&mut self, ledger: &mut Ledger, dialer: &mut Dialer) {
        if self
            .deadline()
            .is_some_and(|deadline| deadline <= ledger.now)
        {
            self.client.handle_timeout(ledger.now);
        }
        while let Some(io) = self.client.poll_io() {
            let link_of = |connection| {
                self.links
                    .iter()
                    .find(|(_, it)| **it == connection)
                    .map(|(link, _)| *link)
            };
            match io {
                Io::Connect(connection) => {
                    ledger.count_message(1000);
                    self.links
                        .insert(dialer.connect(self.index, Pace::Free), connection);
                    self.client.handle_connected(connection, ledger.now);
                }
                Io::Send(connection, bytes) => {
                    let Some(link) = link_of(connection) else {
                        continue;
                    };
                    ledger.count_message(1000);
                    let pace = std::mem::replace(&mut self.pace, Pace::Free);
                    dialer.request(
                        link,
                        Dial::SetPace(if ledger.now < ledger.healed_at {
                            pace
                        } else {
                            Pace::Free
                        }),
                    );
                    dialer.request(link, Dial::Send(bytes));
                }
                Io::Close(connection) => {
                    let Some(link) = link_of(connection) else {
                        continue;
                    };
                    self.links.remove(&link);
                    dialer.request(link, Dial::Close);
                }
            }
        }
        while let Some(output) = self.client.poll_output() {
            self.handle_output(output, ledger);
        }
    }

    fn handle_output(&mut self, output: Output, ledger: &mut Ledger) {
        ledger.tally.messages += 1;
        match output {
            Output::Progress(call, progress) => {
                let call = self
                    .calls
                    .get_mut(&call)
                    .expect("progress after an outcome");
                assert_eq!(
                    progress.message().as_deref().map(call_in),
                    call.index,
                    "another call's progress"
                );
                let (previous, number) = (call.progress, progress.progress() as u64);
                assert!(number > previous, "progress {number} came after {previous}");
                assert!(
                    number == previous + 1 || self.told_of_gap,
                    "progress {number} follows a silent loss"
                );
                call.progress = number;
                call.is_resumable = self
                    .client
                    .server()
                    .is_some_and(|it| it.dialect() != Dialect::Stateless);
            }
            Output::Finished(call, outcome) => {
                let call = self.calls.remove(&call).expect("a call had two outcomes");
                if let Some(index) = call.index {
                    self.check_outcome(index, &call, &outcome, ledger);
                }
            }
            Output::Request(id, request) => {
                let params: Params<'_> = request.params().parse().unwrap();
                assert!(
                    params
                        .call
                        .is_none_or(|call| ledger.calls[call].peer == self.index),
                    "another's request"
                );
                if let Some(session) = params.session {
                    ledger.claim(session, self.index);
                }
                self.questions.push_back((id, params.number.unwrap()));
            }
            Output::RequestWithdrawn(id) => self.questions.retain(|(open, _)| *open != id),
            Output::Event(Event::Notification(notification)) => {
                self.check_notification(&notification, ledger)
            }
            Output::Event(Event::Missed { count, .. }) => {
                assert!(
                    count.is_none() || ledger.may_have_trimmed(),
                    "messages were lost within the limits"
                );
                self.told_of_gap = true;
            }
            Output::Event(Event::SessionRenewed) => {
                assert!(ledger.upsets + ledger.cuts > 0 || self.has_waited(ledger))
            }
            Output::Closed(_) => self.is_closed = true,
            _ => {}
        }
    }

    fn check_notification(&mut self, notification: &Notification, ledger: &mut Ledger) {
        let params: Params<'_> = notification.params().parse().unwrap();
        match notification.method() {
            NOTE => {
                let (session, number) = (params.session.unwrap(), params.number.unwrap());
                ledger.claim(session, self.index);
                let facts = &mut ledger.sessions[session];
                let earlier = self
                    .last_note
                    .replace((session, number))
                    .filter(|note| note.0 == session);
                let from = earlier.map_or(0, |(_, earlier)| earlier + 1);
                // The last messages of an ended session have no event IDs. They are sent again if a crash
                // brings the session back, so their order is not checked.
                if !facts.has_ended {
                    assert!(from <= number, "note {number} is out of order");
                    let is_whole = facts.notes[from..number]
                        .iter()
                        .all(|fate| *fate != Fate::Sent);
                    // If the client has no cursor, the server reports a possible gap only once it sees the
                    // earlier connection break.
                    let is_reported = self.told_of_gap
                        || facts.in_doubt
                        || earlier.is_none() && self.was_restored;
                    assert!(
                        is_whole || is_reported,
                        "note {number} follows a silent loss"
                    );
                }
                facts.notes[number] = Fate::Received(None);
            }
            "notifications/resources/updated" => {
                assert!(
                    self.asked_to_subscribe && params.uri == Some(&resource(self.index)),
                    "not subscribed"
                )
            }
            "notifications/message" => self.told_of_gap |= params.data.is_some(),
            method => panic!("nothing sent {method}"),
        }
    }

    /// Whether any of the client's own time-outs can have run out.
    fn has_waited(&self, ledger: &Ledger) -> bool {
        ledger.now.min(ledger.healed_at) - self.opened_at >= self.config.idle_timeout
    }

    fn check_outcome(
        &self,
        index: usize,
        call: &Pending,
        outcome: &Result<Reply, Error>,
        ledger: &mut Ledger,
    ) {
        let label = match outcome {
            Ok(reply) => reply.text(),
            Err(Error::Rpc(error)) if error.code == HANDLER_ERROR => error.message.to_string(),
            Err(error) => return self.check_failure(index, call, error, ledger),
        };
        let facts = &ledger.calls[index];
        assert!(
            call_in(&label) == index && facts.answered,
            "another call's outcome"
        );
        assert!(
            call.progress == facts.emitted || self.told_of_gap,
            "call {index} lost progress in silence"
        );
    }

    fn check_failure(&self, index: usize, call: &Pending, error: &Error, ledger: &mut Ledger) {
        let is_calm = ledger.upsets == 0 && ledger.limits == Limits::default();
        let met_trouble = match call.is_resumable {
            true => ledger.now.min(ledger.healed_at) - call.started >= PATIENCE,
            false => ledger.cuts > 0 || self.has_waited(ledger),
        };
        let facts = &mut ledger.calls[index];
        let is_explained = !is_calm
            || met_trouble
            || self.is_closed
            || facts.cancelled_by_client
            || facts.has_asked;
        assert!(is_explained, "nothing explains call {index}'s {error:?}");
        if !error.may_have_run() && error.rpc().is_none() && !facts.has_asked {
            assert_eq!(
                facts.runs, 0,
                "call {index} ran, though its error is {error:?}"
            );
            facts.refused = true;
        }
        // The client tells the server when it gives up.
        facts.cancelled_by_client = true;
    }
}
