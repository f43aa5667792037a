//! Keeps the server subscribed to what the application wants: with `subscriptions/listen` in 2026-07-28,
//! and with `resources/subscribe` before it, where list changes come unasked.

use std::collections::BTreeSet;

use serde_json::json;

use super::calls::Role;
use super::opening::Phase;
use super::{Protocol, Serial};
use crate::client::message::{Message, Part, number};
use crate::client::timing::{Backoff, STEADY};
use crate::client::{CallId, Error, Event, Output, Reply, Request, ServerInfo, Subscription};
use crate::jsonrpc::meta;
use crate::{Dialect, Json, Time};

#[derive(Debug, Default)]
pub(super) struct Subscriber {
    pub(super) wanted: Subscription,
    /// What this session may be subscribed to.
    pub(super) uris_sent: Vec<String>,
    /// Calls to `subscribe` that wait for the server's word, and until when.
    askers: Vec<(CallId, Time)>,
    unanswered: usize,
    acknowledged_at: Option<Time>,
    pub(super) interrupted: bool,
    retry_at: Option<Time>,
    backoff: Backoff,
}

impl Protocol {
    pub(in crate::client) fn subscribe(&mut self, wanted: Subscription) -> CallId {
        let id = CallId(self.next_serial());
        self.subscriber
            .askers
            .push((id, self.alarm.set(self.now + self.config.call_timeout)));
        self.subscriber.wanted = wanted;
        match self.phase {
            Phase::Closed => self.answer_subscribers(&Err(Error::Closed)),
            Phase::Ready { .. } => self.send_subscription(),
            _ => {}
        }
        id
    }

    /// For a new session, which knows of no subscription.
    pub(super) fn resubscribe(&mut self) {
        self.subscriber.uris_sent.clear();
        self.send_subscription();
    }

    pub(super) fn send_subscription(&mut self) {
        self.drop_calls_in(Role::Subscription);
        let stateless = self.is_stateless();
        let subscriber = &mut self.subscriber;
        let mut requests = Vec::new();
        if !stateless {
            let wanted = &subscriber.wanted.uris;
            let unwanted = std::mem::replace(&mut subscriber.uris_sent, wanted.clone());
            let wanted: BTreeSet<_> = wanted.iter().collect();
            let unwanted = unwanted.iter().filter(|uri| !wanted.contains(uri));
            requests.extend(
                unwanted.map(|uri| Request::new("resources/unsubscribe", json!({ "uri": uri }))),
            );
            requests.extend(
                wanted
                    .iter()
                    .map(|uri| Request::new("resources/subscribe", json!({ "uri": uri }))),
            );
        } else if subscriber.wanted != Subscription::default() {
            requests.push(Request::new(
                "subscriptions/listen",
                json!({"notifications": subscriber.wanted}),
            ));
        }
        (subscriber.unanswered, subscriber.retry_at) = (requests.len(), None);
        if requests.is_empty() {
            self.answer_subscribers(&Ok(self.agreed()));
        }
        for request in requests {
            self.start(request, Role::Subscription);
        }
    }

    /// What 2026-07-28 would acknowledge, where the server only declares its capabilities.
    fn agreed(&self) -> Reply {
        let can_push = |server: &&ServerInfo| {
            self.listens() || matches!(server.dialect, Dialect::HttpSse | Dialect::Pipe)
        };
        let agreed = self.server.as_ref().filter(can_push).map(|server| {
            let announces = |list| {
                server
                    .capabilities()
                    .get(list)
                    .and_then(|it| it.get("listChanged"))
                    .map(Json::text)
                    == Some("true")
            };
            let wanted = &self.subscriber.wanted;
            Subscription {
                tools: wanted.tools && announces("tools"),
                prompts: wanted.prompts && announces("prompts"),
                resources: wanted.resources && announces("resources"),
                uris: wanted.uris.clone(),
            }
        });
        Reply(Part::copy_of(Json::trusted(
            &json!({"notifications": agreed.unwrap_or_default()}).to_string(),
        )))
    }

    /// Says whether the acknowledgement is for the client's own subscription.
    pub(super) fn acknowledge(&mut self, message: &Message, origin: Option<Serial>) -> bool {
        let named = || number(message.params()?.get("_meta")?.get(meta::SUBSCRIPTION_ID)?);
        let call = origin
            .or_else(named)
            .and_then(|serial| self.calls.get_mut(self.in_flight.get(&serial)?));
        let Some(call) = call.filter(|call| call.role == Role::Subscription) else {
            return false;
        };
        (call.deadline, call.last_deadline) = (Time::NEVER, Time::NEVER);
        self.subscriber.acknowledged_at = Some(self.now);
        if std::mem::take(&mut self.subscriber.interrupted) {
            self.emit(Event::Missed {
                call: None,
                count: None,
            });
        }
        self.answer_subscribers(&Ok(Reply(message.shared_params())));
        true
    }

    pub(super) fn subscription_call_ended(&mut self, outcome: Result<Reply, Error>) {
        let stateless = self.is_stateless();
        let subscriber = &mut self.subscriber;
        let has_askers = !subscriber.askers.is_empty();
        match outcome {
            _ if matches!(self.phase, Phase::Closed) => {}
            Ok(_) if !stateless => {
                subscriber.unanswered = subscriber.unanswered.saturating_sub(1);
                if subscriber.unanswered == 0 {
                    subscriber.backoff = Backoff::default();
                    self.answer_subscribers(&Ok(self.agreed()));
                }
            }
            outcome if has_askers => {
                subscriber.wanted = Subscription::default();
                let unacknowledged =
                    Error::BadReply("the subscription ended unacknowledged".into());
                self.answer_subscribers(&outcome.and(Err(unacknowledged)));
                self.drop_calls_in(Role::Subscription);
            }
            Err(error @ Error::Rpc(_)) => self.emit(Event::SubscriptionEnded(error)),
            _ => {
                if subscriber
                    .acknowledged_at
                    .take()
                    .is_some_and(|since| self.now - since >= STEADY)
                {
                    subscriber.backoff = Backoff::default();
                }
                subscriber.interrupted = stateless;
                if subscriber.retry_at.is_none() {
                    subscriber.retry_at = Some(
                        self.alarm
                            .set(self.now + subscriber.backoff.next(&mut self.entropy)),
                    );
                }
            }
        }
    }

    pub(super) fn answer_subscribers(&mut self, outcome: &Result<Reply, Error>) {
        let askers = self.subscriber.askers.drain(..);
        self.outputs
            .extend(askers.map(|(id, _)| Output::Finished(id, outcome.clone())));
    }

    pub(super) fn forget_subscriber(&mut self, id: CallId, error: &Error) {
        let askers = self
            .subscriber
            .askers
            .extract_if(.., |(asker, _)| *asker == id);
        self.outputs
            .extend(askers.map(|(id, _)| Output::Finished(id, Err(error.clone()))));
    }

    pub(super) fn time_subscription(&mut self) {
        let overdue = self
            .subscriber
            .askers
            .extract_if(.., |(_, until)| self.alarm.is_due(*until, self.now));
        self.outputs
            .extend(overdue.map(|(id, _)| Output::Finished(id, Err(Error::TimedOut))));
        // A session that is not ready subscribes when it is.
        if self
            .subscriber
            .retry_at
            .take_if(|at| self.alarm.is_due(*at, self.now))
            .is_some()
            && self.is_ready()
        {
            self.send_subscription();
        }
    }
}
