//! Calls the named tool once, times its events, cuts its stream and resumes it.

use std::time::Duration;

use mcp_session_core::Dialect;
use serde_json::{Value, json};
use tokio::time::{Instant, sleep_until};

use super::events::{Event, Events, Stop};
use super::finding::{Check, Evidence, Finding};
use super::probe::{PATIENCE, Probe};
use super::quiet::STOP_BUFFERING;
use super::replay::{self, progress};
use super::reply::{Reply, seconds};
use super::report::{Findings, counted};
use super::session::Session;

/// Events that arrive within this time came together.
const BURST: Duration = Duration::from_millis(50);
/// A call must take this much longer than a ping before a burst means anything.
const SLOW_CALL: Duration = Duration::from_millis(300);
/// The least and the most time that the client stays away after a cut.
const SHORTEST_ABSENCE: Duration = Duration::from_millis(100);
const LONGEST_ABSENCE: Duration = Duration::from_secs(2);
/// How often to come back to a server that closes the stream by itself.
const MAX_RESUMES: usize = 20;

const KEEP_EVENTS: &str = "Store each stream's events in order, and replay exactly those after `Last-Event-ID`. A server that cannot should send no event IDs.";

/// The tool that the user allowed the doctor to call.
pub(super) struct Tool {
    pub(super) name: String,
    pub(super) arguments: Value,
}

pub(super) async fn check(probe: &Probe, session: &Session, tool: &Tool, findings: &mut Findings) {
    if session.dialect() == Dialect::HttpSse {
        return findings.add(
            Check::Resume,
            Finding::skipped("HTTP+SSE has no resumption."),
        );
    }
    let before_ping = Instant::now();
    probe.ask(session.ping()).await;
    let round_trip = before_ping.elapsed();

    let params = json!({
        "name": tool.name,
        "arguments": tool.arguments,
        "_meta": {"progressToken": "doctor"},
    });
    let request = session.request("tools/call", params);
    let id = request.id().cloned().unwrap_or_default();
    let started = Instant::now();
    // Only an unknown session is tried again, and then the tool has not run.
    let mut reply = if findings.is_fault(Check::Affinity) {
        probe.open_until_known(request, probe.deadline()).await
    } else {
        probe.open(request, probe.deadline()).await
    };
    let Some(mut events) = reply.take_events() else {
        let why = match reply.result() {
            Some(_) => "The tool answered with JSON. Name one that reports progress for a while.",
            None => "The tool could not be called.",
        };
        let skipped = Finding::skipped(why).shown_by(reply.evidence());
        return findings.add(Check::Resume, skipped);
    };

    let can_resume = session.dialect() == Dialect::Streamable && !findings.has_session_fault();
    let mut call = Call {
        probe,
        session,
        id,
        seen: Vec::new(),
        delay: SHORTEST_ABSENCE,
    };
    call.read_until_cut(&mut events, can_resume).await;
    drop(events);
    let slow = SLOW_CALL + 3 * round_trip;
    if let Some(finding) = call.judge_buffering(started, slow, &reply) {
        findings.add(Check::Buffering, finding);
    }
    let resumed = if let Some(code) = call.error_code() {
        let evidence = reply.evidence().then(format!("error {code}"));
        Finding::skipped("The call failed. Check `--tool` and `--arguments`.").shown_by(evidence)
    } else if can_resume {
        call.resume(reply.evidence()).await
    } else if session.dialect() == Dialect::Stateless {
        Finding::skipped("2026-07-28 has no resumption.")
    } else {
        Finding::skipped("A stream cannot be resumed until its session works.")
    };
    findings.add(Check::Resume, resumed);
}

/// A call whose stream has been read up to some point.
struct Call<'a> {
    probe: &'a Probe,
    session: &'a Session,
    id: Value,
    /// The events of the first connection.
    seen: Vec<Event>,
    /// How long to wait before a resume.
    delay: Duration,
}

impl Call<'_> {
    async fn read_until_cut(&mut self, events: &mut Events, can_resume: bool) {
        while let Ok(event) = events.next(self.probe.deadline()).await {
            self.seen.push(event);
            if self.is_finished(&self.seen) || (can_resume && self.is_time_to_cut()) {
                self.delay = self.time_for_a_few_events();
                return;
            }
        }
        // The server closed the stream, so it may say when to come back.
        self.delay = events.retry().unwrap_or(SHORTEST_ABSENCE);
    }

    /// An absence in which some events are missed, yet too few to overflow a small replay buffer.
    fn time_for_a_few_events(&self) -> Duration {
        let (Some(first), Some(last)) = (self.seen.first(), self.seen.last()) else {
            return SHORTEST_ABSENCE;
        };
        let gap = (last.arrived - first.arrived).div_f64(self.seen.len() as f64);
        (3 * gap).clamp(SHORTEST_ABSENCE, LONGEST_ABSENCE)
    }

    /// The code of the JSON-RPC error that ended the call before the cut.
    fn error_code(&self) -> Option<i64> {
        let response = self.seen.last().filter(|it| it.is_response_to(&self.id))?;
        response.message()["error"]["code"].as_i64()
    }

    fn is_finished(&self, events: &[Event]) -> bool {
        events.last().is_some_and(|it| it.is_response_to(&self.id))
    }

    /// The cut comes while the tool still runs, once there are enough events to compare a replay with.
    fn is_time_to_cut(&self) -> bool {
        let mut messages = self.seen.iter().filter(|event| !event.is_priming());
        let (Some(first), Some(last)) = (messages.next(), self.seen.last()) else {
            return false;
        };
        let span = last.arrived - first.arrived;
        if last.id.is_none() || span < 2 * BURST {
            return false;
        }
        let is_halfway = progress(last).is_some_and(|it| it.is_halfway());
        self.seen.len() >= 8 || (self.seen.len() >= 4 && is_halfway) || span > PATIENCE
    }

    fn judge_buffering(&self, started: Instant, slow: Duration, reply: &Reply) -> Option<Finding> {
        let messages: Vec<_> = self.seen.iter().filter(|it| !it.is_priming()).collect();
        let (first, last) = (messages.first()?, messages.last()?);
        if last.arrived - first.arrived > 2 * BURST {
            return Some(
                Finding::ok("The tool's events came one by one.").shown_by(reply.evidence()),
            );
        }
        let waited = first.arrived - started;
        if !self.is_finished(&self.seen) || waited < slow {
            return None;
        }
        // A priming event is sent at once. If it came early, the stream flows and the tool itself is late.
        let opening = self.seen.first()?;
        let was_held = if opening.is_priming() {
            first.arrived - opening.arrived < BURST
        } else {
            messages.len() > 2
        };
        if !was_held {
            return None;
        }
        let seen = format!(
            "nothing for {}, then all {} at once",
            seconds(waited),
            counted(self.seen.len(), "event")
        );
        let message = "A call's events are held back until its response, so users see no progress. A proxy or a compression layer probably buffers the response.";
        Some(Finding::fault(message, STOP_BUFFERING).shown_by(reply.evidence().then(seen)))
    }

    /// Resumes from an event before the cut, so that the events which were seen after it show what must come.
    async fn resume(&mut self, call_evidence: Evidence) -> Finding {
        let Some((at, cursor)) = replay::choose_cursor(&self.seen, self.is_finished(&self.seen))
        else {
            let why = if self.seen.iter().any(|event| event.id.is_some()) {
                "The tool sent too few events. Name one that reports progress for a while."
            } else {
                "Events carry no IDs, so a call whose connection breaks is lost."
            };
            return Finding::skipped(why).shown_by(call_evidence);
        };
        let (replayed, reply, stop) = self.read_the_rest(cursor).await;
        let is_finished = self.is_finished(&replayed);
        if !is_finished && !self.is_finished(&self.seen) {
            let params = json!({"requestId": self.id});
            let cancel = self.session.notification("notifications/cancelled", params);
            self.probe.ask(cancel).await;
        }
        if matches!(reply.status(), None | Some(429)) {
            return Finding::inconclusive(reply.evidence());
        }

        let cut = format!("cut after {}", counted(self.seen.len(), "event"));
        let after = format!(
            "{} followed event {}",
            counted(replayed.len(), "message"),
            at + 1
        );
        let finding = match replay::compare(&self.seen, at, &replayed) {
            Some(flaw) => Finding::fault(format!("A resumed stream {flaw}."), KEEP_EVENTS),
            None if is_finished => Finding::ok("After a cut, each event came once and in order."),
            None if stop == Some(Stop::Ended) => Finding::fault(
                "A resumed stream ends before the call's response, which is lost.",
                KEEP_EVENTS,
            ),
            None => Finding::skipped("The resumed call did not finish in time."),
        };
        finding
            .shown_by(call_evidence.then(cut))
            .shown_by(reply.evidence().then(after))
    }

    /// The messages after `cursor`, the last resume's reply, and what ended it if not the response.
    async fn read_the_rest(&mut self, mut cursor: String) -> (Vec<Event>, Reply, Option<Stop>) {
        let mut replayed = Vec::new();
        let mut resumes = 0;
        loop {
            sleep_until(self.probe.after(self.delay)).await;
            let request = self.session.listen().with("last-event-id", &cursor);
            let mut reply = self.probe.open(request, self.probe.reply_deadline()).await;
            let Some(mut events) = reply.take_events() else {
                return (replayed, reply, Some(Stop::Ended));
            };
            let count_before = replayed.len();
            let stop = self.read_resumed(&mut events, &mut replayed).await;
            // A server may close the connection and let the client poll.
            let polls = replayed.len() > count_before || events.retry().is_some();
            if stop != Some(Stop::Ended) || !polls {
                return (replayed, reply, stop);
            }
            resumes += 1;
            if resumes == MAX_RESUMES {
                return (replayed, reply, Some(Stop::GaveUp));
            }
            self.delay = events.retry().unwrap_or(self.delay);
            if let Some(id) = replayed.last().and_then(|event| event.id.clone()) {
                cursor = id;
            }
        }
    }

    async fn read_resumed(&self, events: &mut Events, replayed: &mut Vec<Event>) -> Option<Stop> {
        loop {
            // A call that had finished has nothing left to wait for.
            let until = if self.is_finished(&self.seen) {
                self.probe.after(PATIENCE)
            } else {
                self.probe.reply_deadline()
            };
            match events.next(until).await {
                Ok(event) if event.is_priming() => {}
                Ok(event) => replayed.push(event),
                Err(stop) => return Some(stop),
            }
            if self.is_finished(replayed) {
                return None;
            }
        }
    }
}
