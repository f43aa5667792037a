//! The server's process: the real [`Server`], an application that does as it is told, and a store.

use std::collections::BTreeMap;

use mcp_session_core::server::{
    AskError, AskId, Call, CancelReason, Change, Config, Edit, EndReason, Event, Input,
    Notification, Progress, Reply, RestoreError, SendError, Sender, Server, SessionId,
};
use mcp_session_core::{Json, RpcError};
use serde_json::json;

use crate::ledger::{Fate, Ledger, SessionFacts};
use crate::message::{HANDLER_ERROR, NOTE, label, resource};
use crate::op::pick;
use crate::store::Store;
use crate::{Ending, Op, StoreStep};

pub(crate) struct Host {
    pub(crate) server: Server,
    pub(crate) store: Store,
    pub(crate) handlers: Vec<Handler>,
    /// The requests to clients that have had no outcome, with the number that the answer must repeat.
    pub(crate) asks: BTreeMap<AskId, usize>,
    asks_made: usize,
    pub(crate) draining: bool,
    /// A session that is released, to be restored at once.
    handing_over: Option<SessionId>,
    pub(crate) is_closing: bool,
    config: Config,
    boots: u8,
}

pub(crate) struct Handler {
    call: Call,
    pub(crate) index: usize,
    pub(crate) blocked: bool,
    cancelled: Option<CancelReason>,
}

fn boot(config: &Config, boots: u8, ledger: &Ledger) -> Server {
    let mut server = Server::new(config.clone(), [boots; 32]);
    if ledger.durable.is_some() {
        server.endpoint().keep_journal();
    }
    server
}

impl Host {
    pub(crate) fn new(config: Config, ledger: &Ledger) -> Self {
        Self {
            server: boot(&config, 0, ledger),
            store: Store::default(),
            handlers: Vec::new(),
            asks: BTreeMap::new(),
            asks_made: 0,
            draining: false,
            handing_over: None,
            is_closing: false,
            config,
            boots: 0,
        }
    }

    /// Applies an operation of the application or the store.
    pub(crate) fn apply(&mut self, op: Op, ledger: &mut Ledger) -> Option<()> {
        let handlers = 0..self.handlers.len();
        let live = |number| {
            pick(
                (0..ledger.sessions.len()).filter(|&at| ledger.sessions[at].live),
                number,
            )
        };
        match op {
            Op::Emit {
                handler,
                count,
                size,
            } => {
                let handler = pick(handlers, handler)?;
                for _ in 0..count {
                    self.emit(handler, size, ledger);
                }
            }
            Op::Ask { handler } => {
                let Handler {
                    ref call, index, ..
                } = self.handlers[pick(handlers, handler)?];
                ledger.calls[index].has_asked = true;
                self.ask(call.into(), ("call", index), ledger);
            }
            Op::Finish { handler, ending } => self.finish(pick(handlers, handler)?, ending, ledger),
            Op::CloseConnection { handler } => {
                let Handler {
                    call, cancelled, ..
                } = &self.handlers[pick(handlers, handler)?];
                let closed = self
                    .server
                    .endpoint()
                    .close_connection(ledger.now, call.id());
                assert_eq!(closed.err(), cancelled.map(SendError::Cancelled));
            }
            Op::Notify {
                session,
                count,
                size,
            } => {
                let session = live(session)?;
                for _ in 0..count {
                    self.notify(session, size, ledger);
                }
            }
            Op::AskSession { session } => {
                let session = live(session)?;
                self.ask(
                    ledger.sessions[session].id.into(),
                    ("session", session),
                    ledger,
                );
            }
            Op::Announce { peer } => self.announce(pick(0..ledger.principals.len(), peer)?, ledger),
            Op::EndSession { session } => {
                let id = ledger.sessions[live(session)?].id;
                assert!(
                    self.server
                        .endpoint()
                        .end_session(ledger.now, id, EndReason::Closed)
                );
            }
            Op::Release { session } | Op::Abandon { session } if ledger.durable.is_some() => {
                self.hand_over(live(session)?, matches!(op, Op::Abandon { .. }), ledger)
            }
            Op::Release { .. } | Op::Abandon { .. } => {}
            Op::Store(StoreStep::Outage) => {
                ledger.has_drained = true;
                ledger.upsets += 1;
                self.server.endpoint().handle_outage(ledger.now);
            }
            Op::Store(StoreStep::Fail) => self.store.failing = true,
            Op::Store(StoreStep::Recover) => self.store.failing = false,
            Op::Store(StoreStep::Write) => _ = self.store.write(ledger),
            Op::Store(StoreStep::Commit) => {
                self.store.write(ledger);
                self.server
                    .endpoint()
                    .handle_commit(self.store.unacknowledged.take()?);
            }
            Op::Drain => {
                self.draining = true;
                ledger.has_drained = true;
                ledger.upsets += 1;
                self.server.shut_down(ledger.now);
            }
            _ => unreachable!("{op:?} is not the host's"),
        }
        Some(())
    }

    fn emit(&mut self, handler: usize, size: u32, ledger: &mut Ledger) {
        let handler = &mut self.handlers[handler];
        let (text, emitted) = (
            label(handler.index, size),
            &mut ledger.calls[handler.index].emitted,
        );
        let progress = Progress::new((*emitted + 1) as f64).message(&text);
        match self.server.progress(ledger.now, &handler.call, progress) {
            Ok(()) => *emitted += 1,
            Err(SendError::Blocked) => {
                handler.blocked = true;
                return ledger.tally.blocked_sends += 1;
            }
            Err(error) => {
                return assert_eq!(Some(error), handler.cancelled.map(SendError::Cancelled));
            }
        }
        assert_eq!(handler.cancelled, None, "a cancelled call could send");
        ledger.count_message(size);
    }

    pub(crate) fn notify(&mut self, session: usize, size: u32, ledger: &mut Ledger) {
        let facts = &mut ledger.sessions[session];
        let params = format!(
            r#"{{{},"pad":"{}"}}"#,
            note_mark(session, facts.notes.len()),
            label(0, size)
        );
        let mut buffer = Vec::new();
        let note = Notification::new(&mut buffer, NOTE, &Json::new(&params).unwrap()).unwrap();
        match self
            .server
            .endpoint()
            .send(ledger.now, facts.id.into(), &note)
        {
            Ok(()) => {
                facts.notes.push(Fate::Sent);
                ledger.count_message(size);
            }
            Err(SendError::Blocked) => facts.blocked = true,
            Err(error) => panic!("a live session took no notification: {error}"),
        }
    }

    pub(crate) fn announce(&mut self, peer: usize, ledger: &mut Ledger) {
        ledger.count_message(0);
        self.server
            .endpoint()
            .announce(ledger.now, &Change::Resource(resource(peer)));
    }

    fn ask(&mut self, sender: Sender, (owner, index): (&str, usize), ledger: &mut Ledger) {
        self.asks_made += 1;
        ledger.count_message(300);
        let params = json!({ owner: index, "number": self.asks_made }).to_string();
        match self.server.endpoint().ask(
            ledger.now,
            sender,
            "roots/list",
            Json::new(&params).unwrap(),
        ) {
            Ok(id) => assert_eq!(
                self.asks.insert(id, self.asks_made),
                None,
                "two requests share an ID"
            ),
            Err(
                AskError::NoRoute
                | AskError::MissingCapability(_)
                | AskError::Send(SendError::Cancelled(_)),
            ) => {}
            Err(error) => panic!("a request to a client failed: {error}"),
        }
    }

    pub(crate) fn finish(&mut self, handler: usize, ending: Ending, ledger: &mut Ledger) {
        let Handler {
            call,
            index,
            cancelled,
            ..
        } = self.handlers.remove(handler);
        let returned = match ending {
            Ending::Result { size } => {
                ledger.count_message(size);
                Ok(Reply::text(label(index, size)))
            }
            Ending::Error => Err(RpcError::new(HANDLER_ERROR, label(index, 0))),
            Ending::Input { requests } => {
                ledger.count_message(1000);
                // The round fails if the client cannot answer, or will not.
                let facts = &mut ledger.calls[index];
                facts.has_asked = true;
                facts.disturbed = true;
                facts.gathering = true;
                let input = Input::new().state(format!("{} {requests}", ledger.calls[index].runs));
                let ask = |input: Input, key: u8| {
                    input.request(
                        &key.to_string(),
                        "roots/list",
                        json!({ "call": index, "number": key }),
                    )
                };
                Ok((0..requests).fold(input, ask).into())
            }
        };
        let responded = self.server.respond(ledger.now, &call, returned);
        assert_eq!(
            responded.err(),
            cancelled.map(SendError::Cancelled),
            "the handler was not told"
        );
        if !matches!(ending, Ending::Input { .. }) {
            ledger.calls[index].answered = responded.is_ok();
            let again = self.server.respond(ledger.now, &call, Ok(Reply::empty()));
            assert_eq!(again, Err(SendError::Gone), "a call took a second outcome");
        }
    }

    pub(crate) fn handle_event(&mut self, event: Event, ledger: &mut Ledger) {
        match event {
            Event::Call(call) if call.method() == "tools/call" => self.start(call, ledger),
            Event::Call(call) => _ = self.server.respond(ledger.now, &call, Ok(Reply::empty())),
            Event::Writable(Sender::Call(id)) => {
                for handler in &mut self.handlers {
                    if handler.call.id() == id {
                        handler.blocked = false;
                    }
                }
            }
            Event::Writable(Sender::Session(id)) => {
                ledger.sessions[ledger.by_id[&id]].blocked = false
            }
            Event::Cancelled(id, reason) => {
                let Some(handler) = self.handlers.iter_mut().find(|it| it.call.id() == id) else {
                    return;
                };
                let facts = &mut ledger.calls[handler.index];
                assert_eq!(
                    handler.cancelled.replace(reason),
                    None,
                    "a call was cancelled twice"
                );
                assert!(
                    reason != CancelReason::Client || facts.cancelled_by_client,
                    "the wrong call was cancelled"
                );
                assert!(
                    reason != CancelReason::Stalled || handler.blocked,
                    "a call that was not waiting stalled"
                );
                let stateless = !handler.call.version().has_handshake();
                assert!(
                    reason != CancelReason::Disconnected || stateless,
                    "a broken connection cancelled a call"
                );
                handler.blocked = false;
                facts.disturbed = true;
            }
            Event::Answered(id, answer) => {
                let number = self
                    .asks
                    .remove(&id)
                    .expect("a request to a client had two outcomes");
                if let Ok(answer) = answer {
                    assert_eq!(
                        answer.get(),
                        json!({ "number": number }).to_string(),
                        "the wrong answer"
                    );
                }
            }
            Event::SessionOpened(info) => {
                let (id, active_at) = (info.id(), ledger.now);
                let index = *ledger.by_id.entry(id).or_insert(ledger.sessions.len());
                if index == ledger.sessions.len() {
                    ledger.sessions.push(SessionFacts::new(id, active_at));
                }
                assert!(
                    !std::mem::replace(&mut ledger.sessions[index].live, true),
                    "a session opened twice"
                );
            }
            Event::SessionEnded(info, reason) => {
                let may_have_trimmed = ledger.may_have_trimmed();
                let (limits, facts) = (
                    &ledger.limits,
                    &mut ledger.sessions[ledger.by_id[&info.id()]],
                );
                assert!(std::mem::take(&mut facts.live), "a session ended twice");
                // A session that was released to make room counts as ended: the simulator never restores it.
                facts.has_ended |= reason != EndReason::Released
                    || self.handing_over.take() != Some(info.id()) && !self.is_closing;
                ledger.upsets += 1;
                ledger.has_released |= reason == EndReason::Released;
                // Only the client is told of a gap in a session's last output, so the application's count
                // of missed messages may be too low.
                facts.in_doubt |= may_have_trimmed;
                let idle = ledger.now - facts.active_at;
                let is_justified = match reason {
                    EndReason::HandshakeTimeout => idle >= limits.handshake_timeout,
                    EndReason::NotResumed => idle >= limits.replay_time,
                    EndReason::Idle => idle >= limits.idle_session_timeout,
                    EndReason::Evicted => ledger.sessions.len() >= limits.sessions,
                    _ => true,
                };
                assert!(is_justified, "a session ended as {reason:?} after {idle:?}");
            }
            Event::Gap(gap) => {
                let facts = &mut ledger.sessions[ledger.by_id[&gap.session]];
                facts.missed += gap.missed.unwrap_or(0);
                facts.in_doubt |= gap.missed.is_none();
            }
            Event::Output(_) => panic!("the server passed on an event of its own"),
            _ => {}
        }
    }

    fn start(&mut self, call: Call, ledger: &mut Ledger) {
        let index: usize = call
            .arguments()
            .get("call")
            .and_then(|index| index.parse().ok())
            .unwrap();
        let (round, requests) = call
            .state()
            .and_then(|state| state.split_once(' '))
            .unwrap_or(("0", "0"));
        let facts = &mut ledger.calls[index];
        assert_eq!(round, facts.runs.to_string(), "call {index} ran twice");
        assert!(!facts.refused, "call {index} was refused, and ran");
        for key in 0..requests.parse().unwrap() {
            let answer = call
                .input(&format!("{key}"))
                .and_then(|answer| answer.get("number")?.parse().ok());
            assert_eq!(
                answer,
                Some::<u8>(key),
                "a round came back with the wrong answer"
            );
        }
        facts.runs += 1;
        facts.gathering = false;
        let peer = facts.peer;
        assert_eq!(call.principal(), ledger.principals[peer].as_deref());
        if let Some(id) = call.session_id() {
            let session = ledger.by_id[&id];
            ledger.claim(session, peer);
            ledger.sessions[session].active_at = ledger.now;
        }
        ledger.tally.calls += 1;
        self.handlers.push(Handler {
            call,
            index,
            blocked: false,
            cancelled: None,
        });
    }

    /// Takes the server's records, and commits them unless the store is failing.
    /// Returns whether the server was told of a commit.
    pub(crate) fn tend_store(&mut self, force: bool, ledger: &mut Ledger) -> bool {
        self.store
            .waiting
            .extend(self.server.endpoint().poll_journal(ledger.now));
        if self.store.failing && !force {
            return false;
        }
        while self.store.write(ledger) {}
        self.store
            .unacknowledged
            .take()
            .map(|batch| self.server.endpoint().handle_commit(batch))
            .is_some()
    }

    /// Releases a session and restores it from the store. With `abandon`, its unwritten records are lost.
    fn hand_over(&mut self, session: usize, abandon: bool, ledger: &mut Ledger) {
        let SessionFacts { id, owner, .. } = ledger.sessions[session];
        for call in &mut ledger.calls {
            if Some(call.peer) == owner {
                call.disturbed = true;
            }
        }
        self.handing_over = Some(id);
        ledger.has_drained |= abandon;
        if abandon {
            for batch in &mut self.store.waiting {
                batch.writes.retain(|write| write.session != id);
            }
            self.server.endpoint().abandon(ledger.now, id);
        } else {
            assert!(
                self.server
                    .endpoint()
                    .end_session(ledger.now, id, EndReason::Released)
            );
        }
        self.tend_store(true, ledger);
        write_off_unstored(session, ledger);
        match self.store.sessions.contains_key(&id) {
            true => self.restore(id, ledger),
            false => ledger.sessions[session].has_ended = true,
        }
    }

    pub(crate) fn snapshot_all(&mut self, ledger: &mut Ledger) {
        self.store.sessions.clear();
        for id in ledger
            .sessions
            .iter()
            .filter(|it| it.live)
            .map(|it| it.id)
            .collect::<Vec<_>>()
        {
            let snapshot = self
                .server
                .endpoint()
                .snapshot(id)
                .expect("a live session has a snapshot");
            self.store.apply(id, Edit::Replace(snapshot), ledger);
        }
    }

    /// Replaces the process with one that has only what is in the store.
    pub(crate) fn reboot(&mut self, ledger: &mut Ledger) {
        ledger.tally.resumes += self.server.endpoint().stats().resumes;
        self.boots = self.boots.wrapping_add(1);
        self.server = boot(&self.config, self.boots, ledger);
        self.handlers.clear();
        self.asks.clear();
        self.draining = false;
        self.is_closing = false;
        self.store.waiting.clear();
        self.store.unacknowledged = None;
        for call in &mut ledger.calls {
            call.disturbed = true;
        }
        for session in 0..ledger.sessions.len() {
            write_off_unstored(session, ledger);
            let facts = &mut ledger.sessions[session];
            facts.live = false;
            facts.blocked = false;
            facts.has_ended |= !self.store.sessions.contains_key(&facts.id);
        }
        for id in self.store.sessions.keys().copied().collect::<Vec<_>>() {
            self.restore(id, ledger);
        }
        if ledger.durable.is_none() {
            self.store.sessions.clear();
        }
    }

    fn restore(&mut self, id: SessionId, ledger: &mut Ledger) {
        match self
            .server
            .endpoint()
            .restore(ledger.now, id, &self.store.sessions[&id])
        {
            Ok(()) => ledger.tally.restores += 1,
            Err(RestoreError::Full) => {
                ledger.sessions[ledger.by_id[&id]].has_ended = true;
                self.store.sessions.remove(&id);
            }
            Err(error) => panic!("the server cannot read what it stored: {error}"),
        }
    }
}

fn write_off_unstored(session: usize, ledger: &mut Ledger) {
    for number in 0..ledger.sessions[session].notes.len() {
        let unstored =
            || ledger.durable.is_some() && !ledger.is_durable(&note_mark(session, number));
        if ledger.sessions[session].notes[number] == Fate::Sent && unstored() {
            ledger.sessions[session].notes[number] = Fate::NeverStored;
        }
    }
}

fn note_mark(session: usize, number: usize) -> String {
    format!(r#""session":{session},"number":{number},"note":1"#)
}
