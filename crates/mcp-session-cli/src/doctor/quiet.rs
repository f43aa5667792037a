//! Watches streams that have nothing to say: whether they open at once, get keep-alives, and survive.

use std::pin::Pin;
use std::time::Duration;

use tokio::time::{Instant, timeout_at};

use super::events::{Events, Stop};
use super::finding::{Check, Evidence, Finding};
use super::probe::{PATIENCE, Probe};
use super::reply::{Reply, seconds};
use super::report::Findings;
use super::request::Request;

/// The official SDKs and this library send a keep-alive every 15 s.
const KEEP_ALIVE_WAIT: Duration = Duration::from_secs(17);
/// Bytes that come sooner than this are the stream's opening, and no keep-alive.
const OPENING_TIME: Duration = Duration::from_millis(500);
/// How long held bytes get to arrive, once the session has ended.
const RELEASE_TIME: Duration = Duration::from_secs(1);

pub(super) const STOP_BUFFERING: &str = "Turn off response buffering and compression for `text/event-stream` in each proxy and middleware (nginx: `proxy_buffering off`), and let the server flush each write.";

/// How long to watch.
#[derive(Clone, Copy)]
pub(super) enum Watch {
    /// Until the stream has opened.
    Opening,
    /// Until its first keep-alive.
    KeepAlive,
    /// For this long, to see whether it survives.
    Idle(Duration),
}

impl Watch {
    fn span(self) -> Duration {
        match self {
            Self::Opening => PATIENCE,
            Self::KeepAlive => KEEP_ALIVE_WAIT,
            Self::Idle(span) => span.max(PATIENCE),
        }
    }
}

/// The kinds of stream that stay open.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Kind {
    /// The GET of Streamable HTTP, which may stay empty.
    Listen,
    /// `subscriptions/listen`, which must begin with an acknowledgment.
    Subscription,
}

/// A stream from which too little came. Ending its session shows whether a proxy holds the rest.
pub(super) enum Suspect<'a> {
    NoHead {
        evidence: Evidence,
        pending: Pin<Box<dyn Future<Output = Reply> + 'a>>,
    },
    NoBytes {
        evidence: Evidence,
        events: Box<Events>,
    },
}

/// Opens a stream and watches it.
pub(super) async fn open<'a>(
    probe: &'a Probe,
    request: Request,
    kind: Kind,
    watch: Watch,
    findings: &mut Findings,
) -> Option<Suspect<'a>> {
    let started = Instant::now();
    // The end of the session, and what it releases, must fit in before the deadline.
    let until = (started + watch.span()).min(probe.deadline() - 2 * RELEASE_TIME);
    if until < started + PATIENCE {
        return None;
    }
    let described = request.describe();
    let mut pending = Box::pin(probe.open_until_known(request, probe.deadline()));
    let Ok(mut reply) = timeout_at(until, &mut pending).await else {
        let evidence = Evidence {
            request: described,
            reply: format!("nothing in {}", seconds(started.elapsed())),
        };
        return Some(Suspect::NoHead { evidence, pending });
    };
    if kind == Kind::Listen {
        findings.add(Check::Listen, judge_listen(&reply));
    }
    let mut events = reply.take_events()?;
    let evidence = reply.evidence();
    let head_time = started.elapsed();

    let seen = Seen::watch(&mut events, started, until, watch).await;
    findings.add(
        Check::Buffering,
        seen.judge_buffering(kind, head_time, evidence.clone()),
    );
    if seen.first_bytes.is_none() && kind == Kind::Subscription {
        return None;
    }
    seen.judge_survival(watch, &evidence, findings);
    if seen.first_bytes.is_some() || seen.ended {
        return None;
    }
    Some(Suspect::NoBytes {
        evidence: evidence.then(format!("nothing more in {}", seconds(seen.watched))),
        events: Box::new(events),
    })
}

/// Watches the stream of an HTTP+SSE session, which has already delivered its first events.
pub(super) async fn keep_watching(
    probe: &Probe,
    events: &mut Events,
    evidence: Evidence,
    watch: Watch,
    findings: &mut Findings,
) {
    let flows = Finding::ok("The stream's events came at once.");
    findings.add(Check::Buffering, flows.shown_by(evidence.clone()));
    if !matches!(watch, Watch::Opening) {
        let until = probe.after(watch.span());
        let seen = Seen::watch(events, Instant::now(), until, watch).await;
        seen.judge_survival(watch, &evidence, findings);
    }
}

impl Suspect<'_> {
    /// Call this once the session has ended.
    pub(super) async fn judge(self, probe: &Probe) -> Option<Finding> {
        let until = probe.after(RELEASE_TIME);
        let (message, evidence) = match self {
            Self::NoHead { evidence, pending } => {
                let message = "A stream's head is held back while the stream is open, so clients get no events and some hang. A proxy probably buffers the response.";
                match timeout_at(until, pending).await {
                    Ok(reply) if reply.is_stream() => (
                        message,
                        evidence.then("200 OK came once the session had ended"),
                    ),
                    _ => (message, evidence),
                }
            }
            Self::NoBytes {
                evidence,
                mut events,
            } => {
                // A server may say goodbye with a message, but it sends these only on a live stream.
                let bytes = events.read(until).await.ok()?;
                let is_keep_alive = bytes.starts_with(b":");
                if !is_keep_alive && !events.next(until).await.ok()?.is_priming() {
                    return None;
                }
                let message = "A stream's events are held back until it ends. A proxy or a compression layer probably buffers the response.";
                (
                    message,
                    evidence.then("its first bytes came once the session had ended"),
                )
            }
        };
        Some(Finding::fault(message, STOP_BUFFERING).shown_by(evidence))
    }
}

fn judge_listen(reply: &Reply) -> Finding {
    let finding = match reply.status() {
        _ if reply.is_stream() => Finding::ok("GET opens a stream for the server's own messages."),
        Some(405) => Finding::ok("GET gets 405: the server offers no stream, which is allowed."),
        None | Some(429) => return Finding::inconclusive(reply.evidence()),
        Some(_) => Finding::warning(
            "GET gets neither a stream nor 405. Clients report an error, and after a 404 they drop the session.",
            "Let GET reach the server, and answer it with an event stream or with 405.",
        ),
    };
    finding.shown_by(reply.evidence())
}

/// What a stream did while it was watched. Times count from its request.
struct Seen {
    first_bytes: Option<Duration>,
    keep_alive: Option<Duration>,
    watched: Duration,
    ended: bool,
    /// Whether the server asked for a reconnection, so that an end is on purpose.
    polls: bool,
    /// Whether the server ended a subscription by giving its response.
    has_response: bool,
}

impl Seen {
    async fn watch(events: &mut Events, started: Instant, until: Instant, watch: Watch) -> Self {
        let mut first_bytes = None;
        let mut keep_alive = None;
        let mut has_response = false;
        let ended = loop {
            if let Err(stop) = events.read(until).await {
                break stop == Stop::Ended;
            }
            let elapsed = started.elapsed();
            let first = *first_bytes.get_or_insert(elapsed);
            let messages = events.take_messages();
            has_response |= messages.iter().any(|it| it.get("method").is_none());
            // Some servers keep a stream alive with pings. Any other message came by chance.
            let is_filler = messages.iter().all(|it| it["method"] == "ping");
            if is_filler && (elapsed > PATIENCE || elapsed > first + OPENING_TIME) {
                keep_alive.get_or_insert(elapsed);
            }
            match watch {
                Watch::Opening => break false,
                Watch::KeepAlive if keep_alive.is_some() => break false,
                _ => {}
            }
        };
        Self {
            first_bytes,
            keep_alive,
            watched: started.elapsed(),
            ended,
            polls: events.retry().is_some(),
            has_response,
        }
    }

    fn judge_buffering(&self, kind: Kind, head_time: Duration, evidence: Evidence) -> Finding {
        if self.first_bytes.is_none() && kind == Kind::Subscription && !self.ended {
            let message = "A subscription's first event is held back while its stream is open. A proxy or a compression layer probably buffers the response.";
            let seen = format!("no acknowledgment in {}", seconds(self.watched));
            return Finding::fault(message, STOP_BUFFERING).shown_by(evidence.then(seen));
        }
        let evidence = evidence.then(format!("the head came after {}", seconds(head_time)));
        if head_time > PATIENCE && self.ended && self.watched < head_time + OPENING_TIME {
            let message = "A stream's head is held back until the stream ends. A proxy probably buffers the response.";
            return Finding::fault(message, STOP_BUFFERING).shown_by(evidence);
        }
        let finding = if head_time > PATIENCE {
            Finding::warning(
                "A stream's head comes only with its first bytes, and some clients time out before that.",
                "Flush the head as soon as the stream opens (`flushHeaders()` in Node).",
            )
        } else if self.ended {
            Finding::skipped("The stream ended too soon to tell.")
        } else if self.first_bytes.is_some() {
            Finding::ok("A stream's head and bytes came while it was open.")
        } else {
            Finding::ok("A stream's head came at once. It had no events to time.")
        };
        finding.shown_by(evidence)
    }

    fn judge_survival(&self, watch: Watch, evidence: &Evidence, findings: &mut Findings) {
        let watched = seconds(self.watched);
        let send_comments = "Send an SSE comment every 15 s, and raise any proxy's time-out for responses (nginx: `proxy_read_timeout`).";
        if let Some(after) = self.keep_alive {
            let message = format!("A quiet stream got a keep-alive after {}.", seconds(after));
            findings.add(Check::KeepAlive, Finding::ok(message));
        } else if self.watched >= KEEP_ALIVE_WAIT {
            let message = "A quiet stream gets no keep-alive. Many proxies close a response that is silent for a minute; `--idle 120` tries that.";
            let evidence = evidence.clone().then(format!("no keep-alive in {watched}"));
            let finding = Finding::warning(message, send_comments).shown_by(evidence);
            findings.add(Check::KeepAlive, finding);
        }
        let finding = match watch {
            _ if self.has_response => return,
            _ if self.ended && self.polls => Finding::ok(format!(
                "The server closed a quiet stream after {watched}, and told clients when to come back."
            )),
            _ if self.ended => Finding::warning(
                format!(
                    "A quiet stream was closed after {watched}, so clients reconnect in a loop and can miss messages. A time-out on the way is the likely cause."
                ),
                send_comments,
            ),
            Watch::Idle(span) if self.watched >= span => {
                Finding::ok(format!("A quiet stream survived for {watched}."))
            }
            _ => return,
        };
        let evidence = evidence.clone().then(format!("open for {watched}"));
        findings.add(Check::Idle, finding.shown_by(evidence));
    }
}
