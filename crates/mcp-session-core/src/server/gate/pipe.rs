//! Admits a message from a pipe: the checks on a POST, less those on its headers.

use super::{Accept, Action, Gate, Resolution};
use crate::Time;
use crate::jsonrpc::Kind;
use crate::pipe::Incoming;
use crate::server::{Admitted, Caller, Pipe, PipeMessage, Refusal, RequestHead};

impl Gate {
    /// Decides what a message from `pipe` is.
    pub fn admit_message(&self, now: Time, pipe: &Pipe, incoming: Incoming<'_>) -> PipeMessage {
        PipeMessage(match incoming {
            Incoming::Message(text) => self.admit_text(now, pipe, text),
            Incoming::TooLarge(outline) => Err(Refusal::message_too_large(self.config.limits.message_bytes)
                .or_answering(|| outline.id(Kind::Request))),
        })
    }

    fn admit_text(&self, now: Time, pipe: &Pipe, text: &[u8]) -> Result<Admitted, Refusal> {
        let mut post = self.parse(text)?;
        let (version, _) = self
            .check_post(now, None, &pipe.caller, &mut post)
            .map_err(|refusal| refusal.answering(post.sole_request_id()))?;
        Ok(Admitted { version, ..Admitted::on_pipe(&pipe.head, &pipe.caller, Action::Post(post)) })
    }
}

impl Admitted {
    pub(in crate::server) fn on_pipe(head: &RequestHead, caller: &Caller, action: Action) -> Self {
        Self {
            head: head.clone(),
            caller: caller.clone(),
            accept: Accept { json: true, sse: true },
            version: None,
            resolution: Resolution::default(),
            action,
        }
    }
}
