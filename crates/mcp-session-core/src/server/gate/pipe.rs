//! Admits a message from a pipe: the checks on a POST, less those on its headers.

use super::{Accept, Action, Gate, Resolution};
use crate::Time;
use crate::jsonrpc::Kind;
use crate::pipe::{Incoming, TruncatedEnvelope};
use crate::server::{Admitted, Caller, Pipe, PipeMessage, Refusal, RequestHead};

impl Gate {
    /// Decides what a message from `pipe` is.
    pub fn admit_message(&self, now: Time, pipe: &Pipe, incoming: Incoming<'_>) -> PipeMessage {
        let (refusal, truncated) = match incoming {
            Incoming::Message(text) => match self.admit_text(now, pipe, text) {
                Ok(request) => {
                    return PipeMessage {
                        verdict: Ok(request),
                        unread_answer: None,
                        host_verdict: Ok(()),
                    };
                }
                Err(refusal) => (refusal, TruncatedEnvelope::of(text)),
            },
            Incoming::TooLarge(truncated) => (
                Refusal::message_too_large(self.config.limits.message_bytes),
                truncated,
            ),
        };
        PipeMessage {
            verdict: Err(refusal.or_answering(|| truncated.id(Kind::Request))),
            unread_answer: truncated.id(Kind::Response),
            host_verdict: Ok(()),
        }
    }

    fn admit_text(&self, now: Time, pipe: &Pipe, text: &[u8]) -> Result<Admitted, Refusal> {
        let mut post = self.parse(text)?;
        let (version, _) = self
            .check_ids(&post)
            .and_then(|()| self.check_post(now, None, &pipe.caller, &mut post))
            .map_err(|refusal| refusal.answering(post.sole_request_id()))?;
        Ok(Admitted {
            version,
            ..Admitted::on_pipe(&pipe.head, &pipe.caller, Action::Post(post))
        })
    }
}

impl Admitted {
    pub(in crate::server) fn on_pipe(head: &RequestHead, caller: &Caller, action: Action) -> Self {
        Self {
            head: head.clone(),
            caller: caller.clone(),
            accept: Accept {
                json: true,
                sse: true,
                names_sse: true,
            },
            version: None,
            resolution: Resolution::default(),
            action,
        }
    }
}
