//! Reads a message once, and remembers where its parts are.

use std::borrow::Cow;
use std::ops::Deref;
use std::sync::Arc;

use super::{RpcError, Text, meta};
use crate::json::{Fault, Json, Scanner, Span};

/// What a message is.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Kind {
    /// It has a method and an ID, and wants a response.
    Request,
    /// It has a method and no ID.
    Notification,
    /// It has a result or an error.
    Response,
}

/// The parts that the session layer reads.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Field {
    Jsonrpc,
    Id,
    Method,
    Params,
    Result,
    Error,
    ConnectionId,
    // In `params`:
    Name,
    Uri,
    Arguments,
    ParamsConnectionId,
    InputResponses,
    RequestState,
    Meta,
    // In `params._meta`:
    ProgressToken,
    ProtocolVersion,
    ClientCapabilities,
    ClientInfo,
    LogLevel,
}

/// One JSON-RPC message, over text `T` that it borrows or shares.
#[derive(Clone)]
pub struct Envelope<T> {
    text: T,
    spans: [Span; Field::LogLevel as usize + 1],
    /// The method's name, inside its quotes.
    method: Span,
    /// Set only where the method's name was written with escapes, as in `tools\/call`.
    unescaped_method: Option<Arc<str>>,
    kind: Kind,
}

/// The contents of one POST, event or line.
#[derive(Clone, Debug)]
pub enum Payload<T> {
    /// A message by itself.
    One(Envelope<T>),
    /// An array of at least one message.
    Batch(Vec<Envelope<T>>),
}

/// Why some text is not JSON-RPC.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
#[allow(missing_docs, reason = "each message is the description")]
pub enum Malformed {
    #[error("the message is not valid UTF-8")]
    Encoding,
    #[error("the message is not valid JSON: {0}")]
    Syntax(String),
    #[error("arrays and objects nest more than {0} deep")]
    TooDeep(usize),
    #[error("the message is longer than 4 GiB")]
    TooLong,
    #[error("a JSON-RPC message must be an object")]
    NotAnObject,
    #[error("a batch must hold at least one message")]
    EmptyBatch,
    #[error("a batch may hold at most {0} messages: split it")]
    LongBatch(usize),
    #[error("the key `{0}` appears twice")]
    DuplicateKey(String),
    #[error("`jsonrpc` must be \"2.0\"")]
    Version,
    #[error("`id` must be a string or a number; a notification leaves it out")]
    Id,
    #[error("`method` must be a string")]
    Method,
    #[error("`params` must be an object")]
    Params,
    #[error("a message must have exactly one of `method`, `result` and `error`")]
    Shape,
}

impl Malformed {
    /// The JSON-RPC error code that reports it.
    pub fn code(&self) -> i64 {
        match self {
            Self::Encoding | Self::Syntax(_) => RpcError::PARSE_ERROR,
            _ => RpcError::INVALID_REQUEST,
        }
    }
}

/// A [`Malformed`] message, with the ID to answer it under if one could be read.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("{reason}")]
#[non_exhaustive]
pub struct Rejected {
    /// What is wrong.
    pub reason: Malformed,
    /// The ID, as JSON text.
    pub id: Option<Box<str>>,
}

impl From<Malformed> for Rejected {
    fn from(reason: Malformed) -> Self {
        Self { reason, id: None }
    }
}

impl<T: Deref<Target = str> + Clone> Payload<T> {
    /// Validates `text` and finds the parts of each message in it.
    ///
    /// ```
    /// use mcp_session_core::jsonrpc::{Kind, Payload};
    ///
    /// let payload = Payload::parse(r#"{"jsonrpc":"2.0","id":"7","method":"ping"}"#, 128, 16)?;
    /// let ping = &payload.messages()[0];
    /// assert_eq!((ping.kind(), ping.method()), (Kind::Request, "ping"));
    /// # Ok::<(), mcp_session_core::jsonrpc::Rejected>(())
    /// ```
    pub fn parse(text: T, max_depth: usize, max_batch: usize) -> Result<Self, Rejected> {
        if text.len() as u64 > Span::MAX_TEXT {
            return Err(Malformed::TooLong.into());
        }
        // RFC 8259 lets a parser skip the byte order mark that Windows tools write.
        let json = text.strip_prefix('\u{feff}').unwrap_or(&text);
        let mut scanner = Scanner::new(&text, max_depth).starting_at(text.len() - json.len());
        let scanned = match scanner.peek() {
            Some(b'[') => Self::scan_batch(&text, &mut scanner, max_batch),
            _ => Envelope::scan(&text, &mut scanner).map(|message| message.map(Self::One)),
        };
        match scanned.and_then(|payload| scanner.end().map(|()| payload)) {
            Ok(payload) => payload,
            Err(Fault::TooDeep) => Err(Malformed::TooDeep(max_depth).into()),
            // The scanner is built for speed, and serde_json for saying what is wrong.
            Err(Fault::Syntax) => Err(Malformed::Syntax(
                Json::new(json)
                    .err()
                    .map(|error| error.to_string())
                    .unwrap_or_default(),
            )
            .into()),
        }
    }

    /// After the first bad message, the rest are only checked to be JSON.
    fn scan_batch(
        text: &T,
        scanner: &mut Scanner<'_>,
        max_len: usize,
    ) -> Result<Result<Self, Rejected>, Fault> {
        let mut batch = Ok(Vec::new());
        let mut len = 0;
        scanner.container(b'[', |scanner| {
            len += 1;
            let messages = match &mut batch {
                Ok(messages) if len <= max_len => messages,
                _ => return scanner.value().map(|_| ()),
            };
            match Envelope::scan(text, scanner)? {
                Ok(message) => messages.push(message),
                // The whole batch is rejected, so the ID of one member would mislead.
                Err(rejected) => batch = Err(rejected.reason.into()),
            }
            Ok(())
        })?;
        Ok(match len {
            0 => Err(Malformed::EmptyBatch.into()),
            len if len > max_len => Err(Malformed::LongBatch(max_len).into()),
            _ => batch.map(Self::Batch),
        })
    }
}

impl<T> Payload<T> {
    /// The messages, in order. There is at least one.
    pub fn messages(&self) -> &[Envelope<T>] {
        match self {
            Self::One(message) => std::slice::from_ref(message),
            Self::Batch(messages) => messages,
        }
    }
}

impl<T: Deref<Target = str> + Clone> Envelope<T> {
    /// The outer error is for text that is not JSON, and the inner one for JSON that is not a message.
    #[inline]
    fn scan(text: &T, scanner: &mut Scanner<'_>) -> Result<Result<Self, Rejected>, Fault> {
        if scanner.peek() != Some(b'{') {
            return scanner.value().map(|_| Err(Malformed::NotAnObject.into()));
        }
        let mut found = Found {
            spans: Default::default(),
            duplicate: None,
        };
        found.scan(Scope::Message, scanner)?;
        let mut message = Self {
            text: text.clone(),
            spans: found.spans,
            method: Span::default(),
            unescaped_method: None,
            kind: Kind::Request,
        };
        Ok(match (found.duplicate, message.classify()) {
            (Some(key), _) => Err(Malformed::DuplicateKey(key).into()),
            // A response's ID is of our numbering, and the peer may have a call with the same one.
            (None, Err(reason)) if message.is_meant_as_response() => Err(reason.into()),
            (None, Err(reason)) => Err(Rejected {
                reason,
                id: message.id().map(|id| id.text().into()),
            }),
            (None, Ok(())) => Ok(message),
        })
    }

    fn is_meant_as_response(&self) -> bool {
        self.present(Field::Method).is_none()
            && self
                .field(Field::Result)
                .or(self.field(Field::Error))
                .is_some()
    }

    fn classify(&mut self) -> Result<(), Malformed> {
        if self.field(Field::Jsonrpc).and_then(Json::string).as_deref() != Some("2.0") {
            return Err(Malformed::Version);
        }
        let has_id = self.field(Field::Id).is_some();
        self.kind = match (
            self.present(Field::Method),
            self.present(Field::Result),
            self.error(),
        ) {
            (Some(method), None, None) => {
                match method.string().ok_or(Malformed::Method)? {
                    Cow::Borrowed(name) => {
                        self.method = Span::within(self.text.as_bytes(), name.as_bytes())
                    }
                    Cow::Owned(name) => self.unescaped_method = Some(name.into()),
                }
                if has_id {
                    Kind::Request
                } else {
                    Kind::Notification
                }
            }
            (None, None, Some(_)) => Kind::Response,
            (None, _, None) if self.field(Field::Result).is_some() => Kind::Response,
            _ => return Err(Malformed::Shape),
        };
        // Only an error may lack an ID: it can answer a request whose ID was unreadable.
        if self.id().is_none() && self.kind != Kind::Notification && self.error().is_none() {
            return Err(Malformed::Id);
        }
        if self.params().is_some_and(|params| !params.is_object()) {
            return Err(Malformed::Params);
        }
        Ok(())
    }
}

impl<T: Deref<Target = str>> Envelope<T> {
    /// Whether this is a request, a notification or a response.
    pub fn kind(&self) -> Kind {
        self.kind
    }

    /// The ID, exactly as it was written.
    pub fn id(&self) -> Option<Json<'_>> {
        self.field(Field::Id)
            .filter(|id| id.is_string() || id.is_number())
    }

    /// The method; empty for a response.
    #[inline]
    pub fn method(&self) -> &str {
        self.unescaped_method
            .as_deref()
            .unwrap_or_else(|| &self.text[self.method.range()])
    }

    /// The parameters, which are an object.
    pub fn params(&self) -> Option<Json<'_>> {
        self.field(Field::Params)
            .filter(|params| !params.is_nothing())
    }

    /// The result of a response that succeeded.
    pub fn result(&self) -> Option<Json<'_>> {
        if self.kind != Kind::Response || self.error().is_some() {
            return None;
        }
        self.field(Field::Result)
    }

    /// The error of a response that failed.
    pub fn error(&self) -> Option<Json<'_>> {
        self.present(Field::Error)
    }

    #[inline]
    pub(crate) fn field(&self, field: Field) -> Option<Json<'_>> {
        let span = self.spans[field as usize];
        (!span.is_empty()).then(|| Json::trusted(&self.text[span.range()]))
    }

    /// The length of a field's JSON text; zero if it is absent.
    #[inline]
    pub(crate) fn field_len(&self, field: Field) -> usize {
        self.spans[field as usize].range().len()
    }

    /// Like [`Self::field`], where `null` is how many encoders write "absent".
    #[inline]
    pub(crate) fn present(&self, field: Field) -> Option<Json<'_>> {
        self.field(field).filter(|value| !value.is_null())
    }

    /// The tool or prompt that a request names, or the resource's URI.
    #[inline]
    pub(crate) fn name(&self) -> Option<std::borrow::Cow<'_, str>> {
        let field = if self.method().starts_with("resources/") {
            Field::Uri
        } else {
            Field::Name
        };
        self.field(field)?.string()
    }
}

impl<T> Envelope<T> {
    /// The text that holds this message, with the rest of its batch.
    pub(crate) fn source(&self) -> &T {
        &self.text
    }
}

impl Envelope<Text> {
    pub(crate) fn shared_id(&self) -> SharedId {
        SharedId {
            text: self.text.clone(),
            span: self.spans[Field::Id as usize],
        }
    }
}

/// A request's ID, kept by sharing its message's text in place of a copy.
#[derive(Clone)]
pub(crate) struct SharedId {
    text: Text,
    span: Span,
}

impl SharedId {
    /// `id` is valid JSON.
    pub(crate) fn new(id: &str) -> Self {
        Self {
            text: id.to_owned().into(),
            span: Span::within(id.as_bytes(), id.as_bytes()),
        }
    }

    pub(crate) fn json(&self) -> Json<'_> {
        Json::trusted(&self.text[self.span.range()])
    }
}

/// Payloads can hold secrets, so they are left out.
impl<T> std::fmt::Debug for Envelope<T> {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("Envelope")
            .field("kind", &self.kind)
            .finish_non_exhaustive()
    }
}

#[derive(Clone, Copy)]
enum Scope {
    Message,
    Params,
    Meta,
}

/// The fields that a scan has found so far.
struct Found {
    spans: [Span; Field::LogLevel as usize + 1],
    duplicate: Option<String>,
}

impl Found {
    fn scan(&mut self, scope: Scope, scanner: &mut Scanner<'_>) -> Result<(), Fault> {
        scanner.object(|scanner, key| {
            let field = Field::named(scope, key);
            let is_object = scanner.peek() == Some(b'{');
            let start = scanner.position();
            match field {
                Some(Field::Params) if is_object => self.scan(Scope::Params, scanner)?,
                Some(Field::Meta) if is_object => self.scan(Scope::Meta, scanner)?,
                _ => scanner.skip_value()?,
            }
            if let Some(field) = field {
                self.note(field, key, Span::between(start, scanner.position()));
            }
            Ok(())
        })
    }

    #[inline]
    fn note(&mut self, field: Field, key: &str, span: Span) {
        // A proxy in front of us might read the other copy.
        if !std::mem::replace(&mut self.spans[field as usize], span).is_empty() {
            self.duplicate.get_or_insert_with(|| key.to_owned());
        }
    }
}

impl Field {
    #[inline]
    fn named(scope: Scope, key: &str) -> Option<Self> {
        Some(match (scope, key) {
            (Scope::Message, "jsonrpc") => Self::Jsonrpc,
            (Scope::Message, "id") => Self::Id,
            (Scope::Message, "method") => Self::Method,
            (Scope::Message, "params") => Self::Params,
            (Scope::Message, "result") => Self::Result,
            (Scope::Message, "error") => Self::Error,
            (Scope::Message, "connection_id") => Self::ConnectionId,
            (Scope::Params, "name") => Self::Name,
            (Scope::Params, "uri") => Self::Uri,
            (Scope::Params, "arguments") => Self::Arguments,
            (Scope::Params, "connection_id") => Self::ParamsConnectionId,
            (Scope::Params, "inputResponses") => Self::InputResponses,
            (Scope::Params, "requestState") => Self::RequestState,
            (Scope::Params, "_meta") => Self::Meta,
            (Scope::Meta, "progressToken") => Self::ProgressToken,
            (Scope::Meta, meta::PROTOCOL_VERSION) => Self::ProtocolVersion,
            (Scope::Meta, meta::CLIENT_CAPABILITIES) => Self::ClientCapabilities,
            (Scope::Meta, meta::CLIENT_INFO) => Self::ClientInfo,
            (Scope::Meta, meta::LOG_LEVEL) => Self::LogLevel,
            _ => return None,
        })
    }
}
