//! Takes a request's body, within its size limit.
//!
//! A body past the limit is refused. If it is the answer to one of the server's own requests, that
//! request would then wait in vain. So a body that may be one is *skimmed* first: it is dropped as
//! it arrives, and only its envelope is kept, until that shows the message's ID.

use std::time::Duration;

use super::{Admitted, Gate};
use crate::Time;
use crate::jsonrpc::Kind;
use crate::pipe::TruncatedEnvelope;
use crate::server::{Caller, Holder, LINGER, Limits, Reason, Refusal, RequestHead};

/// How long a skimmed body may pause before it is refused with its ID unknown.
const SKIM_PAUSE: Duration = Duration::from_secs(1);

/// A request whose head has passed the gate, and whose body is arriving.
pub struct Upload {
    head: RequestHead,
    /// `None` for another path, where nobody is authenticated.
    caller: Option<Caller>,
    body: Body,
}

enum Body {
    Kept(Vec<u8>),
    Skimmed {
        truncated: Box<TruncatedEnvelope>,
        /// When the first bytes were skimmed.
        since: Option<Time>,
    },
}

/// A request whose body is whole.
#[derive(Debug)]
pub enum Received {
    /// It is for the endpoint, and has passed every check of the gate.
    Admitted(Box<Admitted>),
    /// It is for another path, and this is its body.
    OtherPath(RequestHead, Vec<u8>),
}

impl Upload {
    #[inline]
    pub(super) fn for_endpoint(
        gate: &Gate,
        head: RequestHead,
        body_len: Option<usize>,
        caller: Caller,
    ) -> Self {
        let mut upload = Self {
            head,
            caller: Some(caller),
            body: Body::Kept(Vec::new()),
        };
        // Screening lets such a length pass only if the body is worth skimming.
        if body_len.is_some_and(|len| len > upload.limit(gate)) {
            upload.start_skimming();
        }
        upload
    }

    pub(super) fn for_other_path(head: RequestHead) -> Self {
        Self {
            head,
            caller: None,
            body: Body::Kept(Vec::new()),
        }
    }

    /// Whom the body counts against.
    pub fn holder(&self, gate: &Gate) -> Holder {
        match &self.caller {
            Some(caller) => gate.holder_of(&self.head, caller),
            None => Holder::Unknown,
        }
    }

    /// The bytes that are held.
    pub fn buffered(&self) -> usize {
        match &self.body {
            Body::Kept(bytes) => bytes.len(),
            Body::Skimmed { .. } => 0,
        }
    }

    /// How long to wait for the next bytes, before [`Self::time_out`].
    pub fn patience(&self, limits: &Limits) -> Duration {
        match self.body {
            Body::Kept(_) => limits.body_timeout,
            Body::Skimmed { .. } => limits.body_timeout.min(SKIM_PAUSE),
        }
    }

    /// Takes more of the body. After an error, send the refusal and read no more.
    pub fn push(&mut self, now: Time, gate: &Gate, bytes: &[u8]) -> Result<(), Refusal> {
        self.expect(gate, bytes.len())?;
        match &mut self.body {
            Body::Kept(kept) => kept.extend_from_slice(bytes),
            Body::Skimmed { truncated, since } => {
                truncated.extend(bytes);
                let give_up_at = *since.get_or_insert(now) + LINGER;
                if truncated.is_settled() || give_up_at <= now {
                    return Err(self.too_large(now, gate));
                }
            }
        }
        Ok(())
    }

    /// Takes the `last` bytes of the body, and decides what the request is. A body that is given
    /// whole here is not buffered.
    #[inline]
    pub fn finish(mut self, now: Time, gate: &Gate, last: &[u8]) -> Result<Received, Refusal> {
        let is_whole = self.is_keeping() && self.buffered() == 0 && last.len() <= self.limit(gate);
        if !is_whole {
            self.push(now, gate, last)?;
        }
        let body = match &self.body {
            Body::Kept(_) if is_whole => last,
            Body::Kept(kept) => kept,
            Body::Skimmed { .. } => return Err(self.too_large(now, gate)),
        };
        match self.caller {
            Some(caller) => gate
                .admit_screened(now, self.head, body, caller)
                .map(Received::Admitted),
            None => Ok(Received::OtherPath(self.head, body.to_vec())),
        }
    }

    /// The refusal for a body that has stopped arriving.
    pub fn time_out(&self, now: Time, gate: &Gate) -> Refusal {
        match self.body {
            Body::Kept(_) => Refusal::timed_out(),
            Body::Skimmed { .. } => self.too_large(now, gate),
        }
    }

    /// False once the body is known to be too large, when it should be pushed as it comes.
    pub(in crate::server) fn is_keeping(&self) -> bool {
        matches!(self.body, Body::Kept(_))
    }

    /// Says that at least `len` more bytes are coming.
    pub(in crate::server) fn expect(&mut self, gate: &Gate, len: usize) -> Result<(), Refusal> {
        if !self.is_keeping() || self.buffered().saturating_add(len) <= self.limit(gate) {
            return Ok(());
        }
        if self.caller.is_some() && gate.is_worth_skimming(&self.head) {
            self.start_skimming();
            return Ok(());
        }
        Err(self.refusal_for_size(gate))
    }

    /// A few strangers must not be able to spend the buffer budget, so other paths get little.
    fn limit(&self, gate: &Gate) -> usize {
        match self.caller {
            Some(_) => gate.config.limits.message_bytes,
            None => gate.config.limits.head_bytes,
        }
    }

    fn start_skimming(&mut self) {
        if let Body::Kept(kept) = &self.body {
            self.body = Body::Skimmed {
                truncated: Box::new(TruncatedEnvelope::of(kept)),
                since: None,
            };
        }
    }

    fn refusal_for_size(&self, gate: &Gate) -> Refusal {
        let limit = self.limit(gate);
        if self.caller.is_some() {
            return Refusal::message_too_large(limit);
        }
        Reason::TooLarge.because(format!(
            "a body may be only `limits.head_bytes`, {limit} bytes, outside the MCP endpoint, \
             which is {}",
            gate.config.paths.join(" or ")
        ))
    }

    /// The refusal of a body that has been skimmed.
    fn too_large(&self, now: Time, gate: &Gate) -> Refusal {
        let refusal = self.refusal_for_size(gate);
        let (Body::Skimmed { truncated, .. }, Some(caller)) = (&self.body, &self.caller) else {
            return refusal;
        };
        match truncated.id(Kind::Response) {
            Some(id) => gate.with_stand_in(now, refusal, &self.head, caller, &id),
            None => refusal,
        }
    }
}

impl std::fmt::Debug for Upload {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("Upload")
            .field("head", &self.head)
            .field("buffered", &self.buffered())
            .finish_non_exhaustive()
    }
}
