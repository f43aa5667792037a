//! Decides what a whole request is, and checks all that can be checked without the session table.

use super::{Accept, Action, Admitted, Gate, Post, Received, Resolution, Screened, era};
use crate::jsonrpc::{self, Envelope, Field, Kind, Malformed, Payload, Rejected, RpcError, Text};
use crate::pipe::TruncatedEnvelope;
use crate::server::http::Header;
use crate::server::{Caller, Reason, Refusal, RequestHead};
use crate::{Json, Time, Version};

impl Gate {
    /// Takes a request through every step at once, for a host that has its whole body and knows
    /// its caller, as when another node has passed it on. Only its path is not checked.
    pub fn admit(
        &self,
        now: Time,
        head: RequestHead,
        body: &[u8],
        caller: Caller,
    ) -> Result<Admitted, Refusal> {
        let Screened::Endpoint(request) = self.screen_routed(&head, Some(body.len()))? else {
            return Err(Refusal::unserved_method());
        };
        match request.identify(self, caller).finish(now, self, body)? {
            Received::Admitted(request) => Ok(*request),
            Received::OtherPath(..) => Err(self.no_such_path()),
        }
    }

    #[inline]
    pub(super) fn admit_screened(
        &self,
        now: Time,
        head: RequestHead,
        body: &[u8],
        caller: Caller,
    ) -> Result<Box<Admitted>, Refusal> {
        if head.method() != "POST" {
            return self.admit_bodiless(head, caller).map(Box::new);
        }
        match self.parse(body) {
            Ok(post) => self.admit_post(now, head, post, caller),
            Err(refusal) => {
                let truncated = TruncatedEnvelope::of(body);
                let refusal = refusal.or_answering(|| truncated.id(Kind::Request));
                Err(match truncated.id(Kind::Response) {
                    Some(id) => self.with_stand_in(now, refusal, &head, &caller, &id),
                    None => refusal,
                })
            }
        }
    }

    #[inline]
    fn admit_post(
        &self,
        now: Time,
        head: RequestHead,
        mut post: Post,
        caller: Caller,
    ) -> Result<Box<Admitted>, Refusal> {
        // The response belongs to this request alone, so the long ID need not be sent back.
        self.check_ids(&post)?;
        let (version, resolution) = self
            .check_post(now, Some(&head), &caller, &mut post)
            .map_err(|refusal| refusal.answering(post.sole_request_id()))?;
        Ok(Box::new(Admitted {
            accept: Accept::of(&head),
            head,
            caller,
            version,
            resolution,
            action: Action::Post(post),
        }))
    }

    /// Admits a GET or a DELETE.
    fn admit_bodiless(&self, head: RequestHead, caller: Caller) -> Result<Admitted, Refusal> {
        let version = era::header_version(&head)?;
        let resolution = Resolution::of(&self.config.carriers, &head, None)?;
        // It would otherwise open an HTTP+SSE session that its client cannot read.
        if head.wants_websocket() {
            return Err(Reason::InvalidRequest
                .because("this server does not serve WebSocket: use its http URL"));
        }
        let is_unnamed = resolution.names_nothing();
        // A Streamable HTTP client that opens its listen stream must not be handed an HTTP+SSE
        // session.
        let has_no_session = is_unnamed && !self.config.issue_sessions;
        if version.is_some_and(|version| !version.has_handshake() || has_no_session) {
            return Err(Reason::HttpMethod.because("without a session there is only POST"));
        }
        let accept = Accept::of(&head);
        let action = match head.method() {
            "GET" if accept.sse => Action::Get,
            "GET" => return Err(Reason::Accept.because("a GET must accept text/event-stream")),
            "DELETE" if is_unnamed => {
                return Err(Reason::SessionRequired
                    .because("DELETE must name its session in Mcp-Session-Id"));
            }
            "DELETE" => Action::Delete,
            _ => return Err(Refusal::unserved_method()),
        };
        Ok(Admitted {
            head,
            caller,
            accept,
            version,
            resolution,
            action,
        })
    }

    /// Gives `refusal` a [stand-in](Refusal::stand_in) for the answer with this `id`, which could
    /// not be read.
    pub(super) fn with_stand_in(
        &self,
        now: Time,
        refusal: Refusal,
        head: &RequestHead,
        caller: &Caller,
        id: &str,
    ) -> Refusal {
        let cause = format!("the client's answer was refused: {refusal}");
        let error = RpcError::new(refusal.error().code, cause);
        let mut text = Vec::new();
        jsonrpc::write::error(&mut text, Some(Json::trusted(id)), &error);
        let admitted = self
            .parse(&text)
            .and_then(|post| self.admit_post(now, head.clone(), post, caller.clone()));
        match admitted {
            Ok(stand_in) if stand_in.involves_session(self) => refusal.with_stand_in(*stand_in),
            _ => refusal,
        }
    }

    #[inline]
    pub(super) fn parse(&self, body: &[u8]) -> Result<Post, Refusal> {
        let limits = &self.config.limits;
        if body.len() > limits.message_bytes {
            return Err(Refusal::message_too_large(limits.message_bytes));
        }
        let Ok(text) = simdutf8::basic::from_utf8(body) else {
            return Err(Rejected::from(Malformed::Encoding).into());
        };
        let text = Text::copy_of(text, self.text_memory);
        Ok(Post {
            payload: Payload::parse(text, limits.json_depth, limits.batch_len)?,
            log_level: None,
            state: None,
        })
    }

    /// IDs are compared under a lock, and a progress token is copied into every notification. So
    /// both have a limit far below that of a message.
    #[inline]
    pub(super) fn check_ids(&self, post: &Post) -> Result<(), Refusal> {
        let limit = self.config.limits.id_bytes;
        for message in post.payload.messages() {
            for (field, name) in [(Field::Id, "id"), (Field::ProgressToken, "progressToken")] {
                if message.field_len(field) > limit {
                    return Err(Reason::InvalidRequest.because(format!(
                        "`{name}` is longer than `limits.id_bytes`, {limit} bytes"
                    )));
                }
            }
        }
        Ok(())
    }

    /// Chooses the era, and checks `post` by its rules. A pipe has no `head`.
    pub(super) fn check_post(
        &self,
        now: Time,
        head: Option<&RequestHead>,
        caller: &Caller,
        post: &mut Post,
    ) -> Result<(Option<Version>, Resolution), Refusal> {
        let version = era::version_of(head, post)?;
        if version.is_some_and(|version| !version.has_handshake()) {
            self.check_stateless(now, head, caller, post)?;
            return Ok((version, Resolution::default()));
        }
        let Some(head) = head else {
            return Ok((version, Resolution::default()));
        };
        if head.has(Header::McpMethod) || head.has(Header::McpName) {
            for message in post.payload.messages() {
                era::check_mirrored(head, message, false)?;
            }
        }
        let resolution = Resolution::of(&self.config.carriers, head, Some(post.first()))?;
        Ok((version, resolution))
    }

    fn check_stateless(
        &self,
        now: Time,
        head: Option<&RequestHead>,
        caller: &Caller,
        post: &mut Post,
    ) -> Result<(), Refusal> {
        let Payload::One(message) = &post.payload else {
            return Err(Reason::InvalidRequest.because("2026-07-28 has no batches"));
        };
        match message.kind() {
            Kind::Response => {
                Err(Reason::InvalidRequest.because("in 2026-07-28 a client sends no responses"))
            }
            Kind::Notification => match head {
                Some(head) => era::check_mirrored(head, message, false),
                None => Ok(()),
            },
            Kind::Request => {
                let log_level = era::check_stateless_request(head, message)?;
                let state = self.open_request_state(now, caller, message)?;
                post.set_stateless_parts(log_level, state);
                Ok(())
            }
        }
    }

    fn open_request_state(
        &self,
        now: Time,
        caller: &Caller,
        request: &Envelope<Text>,
    ) -> Result<Option<String>, Refusal> {
        let Some(sealed) = request.present(Field::RequestState) else {
            return Ok(None);
        };
        if self.config.host_answers_everything {
            return Ok(None);
        }
        let principal = caller.principal.as_deref();
        let state = sealed
            .string()
            .and_then(|sealed| self.sealer.open(&sealed, now, principal, request));
        if state.is_none() {
            return Err(Refusal::invalid_params(
                "`requestState` was changed, has expired, or belongs to another request: \
                 start the call again",
            ));
        }
        Ok(state)
    }
}
