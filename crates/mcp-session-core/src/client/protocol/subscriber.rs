//! Keeps the server subscribed to what the application wants: with `subscriptions/listen` in 2026-07-28,
//! and with `resources/subscribe` before it, where list changes come unasked.

use std::collections::BTreeSet;

use serde_json::json;

use super::outbox::Outbox;
use crate::client::timing::{Backoff, Clock, STEADY};
use crate::client::{CallId, Error, Event, Output, Reply, Request, ServerInfo, Subscription};
use crate::{Dialect, Json, Time};

#[derive(Debug, Default)]
pub(super) struct Subscriber {
    /// What the latest `subscribe` asked for.
    wanted: Subscription,
    /// What the application has subscribed to by requests of its own.
    requested_uris: BTreeSet<String>,
    /// What this session may be subscribed to.
    sent_uris: BTreeSet<String>,
    state: State,
    listen: Listen,
    /// The calls to `subscribe` that have no outcome yet, each with its deadline.
    callers: Vec<(CallId, Time)>,
    /// Whether changes may have been missed since the last `subscriptions/listen` ended.
    has_gap: bool,
    backoff: Backoff,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
enum State {
    /// It waits for a session.
    #[default]
    Unsent,
    Requested {
        unanswered: usize,
    },
    /// A `subscriptions/listen` is running.
    Acknowledged {
        since: Time,
    },
    /// Every request has been answered.
    Answered,
    Retrying {
        at: Time,
    },
}

/// The stream on which changes come in a Streamable HTTP session.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
enum Listen {
    #[default]
    Absent,
    /// Its request has yet to be written. `until` is as for `Opening`.
    Connecting {
        until: Time,
    },
    /// Some servers and proxies hold back the response's head until the first event, so it is taken to be
    /// open from `until` on.
    Opening {
        until: Time,
    },
    Open,
    Failed,
}

impl Subscriber {
    pub(super) fn restored(
        wanted: Subscription,
        requested_uris: BTreeSet<String>,
        is_stateless: bool,
    ) -> Self {
        Self {
            has_gap: is_stateless && wanted != Subscription::default(),
            wanted,
            requested_uris,
            ..Self::default()
        }
    }

    pub(super) fn wanted(&self) -> &Subscription {
        &self.wanted
    }

    pub(super) fn requested_uris(&self) -> &BTreeSet<String> {
        &self.requested_uris
    }

    /// Whether a request is neither answered nor acknowledged.
    pub(super) fn awaits_server(&self) -> bool {
        matches!(self.state, State::Requested { .. })
    }

    pub(super) fn is_connecting_listen_stream(&self) -> bool {
        matches!(self.listen, Listen::Connecting { .. })
    }

    pub(super) fn replace(&mut self, wanted: Subscription, caller: CallId, deadline: Time) {
        self.wanted = wanted;
        self.state = State::Unsent;
        self.callers.push((caller, deadline));
    }

    pub(super) fn note_subscribed(&mut self, uri: String) {
        self.requested_uris.insert(uri);
    }

    pub(super) fn note_unsubscribed(&mut self, uri: &str) {
        self.requested_uris.remove(uri);
        self.wanted.uris.retain(|wanted| wanted != uri);
    }

    /// A new session knows of no subscription. `listen_by` is there if it opens a listen stream.
    pub(super) fn begin_session(&mut self, listen_by: Option<Time>) {
        self.sent_uris.clear();
        self.listen = listen_by.map_or(Listen::Absent, |until| Listen::Connecting { until });
    }

    pub(super) fn lose_session(&mut self) {
        self.has_gap |= matches!(self.state, State::Acknowledged { .. });
        self.state = State::Unsent;
    }

    /// The requests that bring the server up to date. They replace any that are in flight.
    pub(super) fn requests(&mut self, is_stateless: bool) -> Vec<Request> {
        let mut uris = self.requested_uris.clone();
        uris.extend(self.wanted.uris.iter().cloned());
        let mut requests = Vec::new();
        if is_stateless {
            let all = Subscription {
                uris: uris.into_iter().collect(),
                ..self.wanted
            };
            if all != Subscription::default() {
                requests.push(Request::new(
                    "subscriptions/listen",
                    json!({ "notifications": all }),
                ));
            }
        } else {
            for uri in self.sent_uris.difference(&uris) {
                requests.push(Request::new("resources/unsubscribe", json!({ "uri": uri })));
            }
            for uri in &uris {
                requests.push(Request::new("resources/subscribe", json!({ "uri": uri })));
            }
            self.sent_uris = uris;
        }
        self.await_answers(requests.len());
        requests
    }

    fn await_answers(&mut self, unanswered: usize) {
        if unanswered == 0 {
            self.state = State::Answered;
            self.backoff.reset();
        } else {
            self.state = State::Requested { unanswered };
        }
    }

    pub(super) fn acknowledge(&mut self, agreed: Reply, now: Time, outbox: &mut Outbox) {
        self.state = State::Acknowledged { since: now };
        if std::mem::take(&mut self.has_gap) {
            outbox.event(Event::Missed {
                call: None,
                count: None,
            });
        }
        self.answer_callers(&Ok(agreed), outbox);
    }

    /// One of [`Self::requests`] has ended.
    pub(super) fn handle_outcome(
        &mut self,
        request: &Request,
        outcome: Result<Reply, Error>,
        clock: &mut Clock,
        outbox: &mut Outbox,
    ) {
        let is_listen = request.method() == "subscriptions/listen";
        let unanswered = match self.state {
            State::Requested { unanswered } => unanswered - 1,
            _ => 0,
        };
        match outcome {
            // The server may never have had that subscription, and the new one does not depend on it.
            _ if request.method() == "resources/unsubscribe" => self.await_answers(unanswered),
            Ok(_) if !is_listen => self.await_answers(unanswered),
            outcome if !self.callers.is_empty() => {
                let fault = Error::BadReply("the subscription ended unacknowledged".into());
                self.answer_callers(&outcome.and(Err(fault)), outbox);
                self.wanted = Subscription::default();
                self.await_answers(0);
            }
            Err(error @ Error::Rpc(_)) => {
                outbox.event(Event::SubscriptionEnded(error));
                self.await_answers(unanswered);
            }
            _ => {
                if matches!(self.state, State::Acknowledged { since } if clock.now() - since >= STEADY)
                {
                    self.backoff.reset();
                }
                self.has_gap = is_listen;
                let delay = self.backoff.next(clock);
                self.state = State::Retrying {
                    at: clock.wake_in(delay),
                };
            }
        }
    }

    pub(super) fn handle_listen_requested(&mut self) {
        if let Listen::Connecting { until } = self.listen {
            self.listen = Listen::Opening { until };
        }
    }

    pub(super) fn handle_listen_opened(&mut self, outbox: &mut Outbox) {
        if std::mem::replace(&mut self.listen, Listen::Open) == Listen::Failed {
            outbox.event(Event::ListenResumed);
        }
    }

    pub(super) fn handle_listen_failed(&mut self, error: Error, outbox: &mut Outbox) {
        if std::mem::replace(&mut self.listen, Listen::Failed) != Listen::Failed {
            outbox.event(Event::ListenFailed(error));
        }
    }

    /// Where the server acknowledges nothing, tells the callers what its capabilities and the listen stream
    /// allow.
    pub(super) fn answer_if_agreed(&mut self, server: &ServerInfo, outbox: &mut Outbox) {
        if self.callers.is_empty() || self.state != State::Answered {
            return;
        }
        let can_deliver = match self.listen {
            Listen::Connecting { .. } | Listen::Opening { .. } => return,
            Listen::Open => true,
            Listen::Failed => false,
            Listen::Absent => matches!(server.dialect(), Dialect::HttpSse | Dialect::Pipe),
        };
        let announces = |list| {
            let flag = server
                .capabilities()
                .get(list)
                .and_then(|list| list.get("listChanged"));
            flag.map(Json::text) == Some("true")
        };
        let mut agreed = Subscription::default();
        if can_deliver {
            agreed.tools = self.wanted.tools && announces("tools");
            agreed.prompts = self.wanted.prompts && announces("prompts");
            agreed.resources = self.wanted.resources && announces("resources");
            agreed.uris = self.wanted.uris.clone();
        }
        let reply = Reply::of_value(&json!({ "notifications": agreed }));
        self.answer_callers(&Ok(reply), outbox);
    }

    pub(super) fn answer_callers(&mut self, outcome: &Result<Reply, Error>, outbox: &mut Outbox) {
        for (caller, _) in self.callers.drain(..) {
            outbox.output(Output::Finished(caller, outcome.clone()));
        }
    }

    pub(super) fn cancel(&mut self, id: CallId, outbox: &mut Outbox) {
        for _ in self.callers.extract_if(.., |(caller, _)| *caller == id) {
            outbox.output(Output::Finished(id, Err(Error::Cancelled)));
        }
    }

    pub(super) fn postpone_timeouts(&mut self, until: Time) {
        for (_, deadline) in &mut self.callers {
            *deadline = until;
        }
    }

    /// It returns whether the time has come to send the requests again.
    pub(super) fn handle_timeout(&mut self, clock: &mut Clock, outbox: &mut Outbox) -> bool {
        for (caller, _) in self
            .callers
            .extract_if(.., |(_, deadline)| clock.is_due(*deadline))
        {
            outbox.output(Output::Finished(caller, Err(Error::TimedOut)));
        }
        if let Listen::Connecting { until } | Listen::Opening { until } = self.listen
            && clock.is_due(until)
        {
            self.listen = Listen::Open;
        }
        matches!(self.state, State::Retrying { at } if clock.is_due(at))
    }
}
