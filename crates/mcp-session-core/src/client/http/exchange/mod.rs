//! One message or standing stream, through all the HTTP requests that it takes.

mod recovery;

use std::sync::Arc;
use std::time::Duration;

use ureq_proto::http::{HeaderMap, HeaderName, HeaderValue, Method, Request, Uri, header};

pub(super) use self::recovery::{Break, Context, Recovery};
use super::body::{BodyReader, Item, Label};
use super::session::Session;
use super::{ConnectionId, url};
use crate::client::timing::Backoff;
use crate::client::transport::{Class, Outgoing, Serial};
use crate::client::{Config, Error, HttpError};
use crate::{Dialect, Time};

const LAST_EVENT_ID: HeaderName = HeaderName::from_static("last-event-id");
const MAX_CURSOR_BYTES: usize = 8 << 10;
const MAX_REDIRECTS: u8 = 5;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum ExchangeId {
    Message(Serial),
    /// The `notifications/cancelled` for that request.
    Cancellation(Serial),
    /// The session's standing stream.
    Stream,
    Delete,
}

impl ExchangeId {
    pub(super) fn serial(self) -> Option<Serial> {
        match self {
            Self::Message(serial) => Some(serial),
            _ => None,
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Purpose {
    /// POST a message, and follow the stream that answers it.
    Message(Class),
    /// Streamable HTTP's stream of messages that belong to no call.
    Listen,
    /// HTTP+SSE's one stream.
    Shared,
    Delete,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum ExchangeState {
    /// It waits for a token, or for the `endpoint` event.
    Held,
    Connected(ConnectionId),
    /// Its next request goes out then.
    Waiting(Time),
    /// Its POST broke on HTTP+SSE. If the server got it, the shared stream will show that by then.
    Unconfirmed(Time),
    /// An HTTP+SSE server has taken it, and will answer on the shared stream.
    Accepted,
}

/// Whether a response of the exchange has been an event stream.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Stream {
    NeverOpened,
    OpenSince(Time),
    Broken,
}

pub(super) struct Exchange {
    purpose: Purpose,
    session: Session,
    state: ExchangeState,
    /// It is dropped once the server has taken it. From then on, requests are GETs.
    message: Option<Outgoing>,
    /// Whether the server may have acted on the message.
    may_have_arrived: bool,
    reader: BodyReader,
    stream: Stream,
    /// Where the next request goes, if redirects have led it away.
    location: Option<Uri>,
    redirects: u8,
    created_at: Time,
    backoff: Backoff,
    /// Whether a 503 has said that the server will be back.
    was_postponed: bool,
    /// Which token the latest request had.
    token_number: u32,
    token_refusals: u32,
    /// How many more refusals may each get a new token.
    tokens_left: u32,
}

impl Exchange {
    pub(super) fn new(
        purpose: Purpose,
        session: Session,
        message: Option<Outgoing>,
        config: &Config,
        now: Time,
    ) -> Self {
        let may_be_json = matches!(purpose, Purpose::Message(_));
        Self {
            purpose,
            session,
            state: ExchangeState::Held,
            message,
            may_have_arrived: false,
            reader: BodyReader::new(config.max_message_bytes, may_be_json),
            stream: Stream::NeverOpened,
            location: None,
            redirects: 0,
            created_at: now,
            backoff: Backoff::default(),
            was_postponed: false,
            token_number: 0,
            token_refusals: 0,
            tokens_left: config.token_retries,
        }
    }

    /// Makes it the continuation of a stream that another process had open. With no cursor, it reports a gap
    /// once it opens.
    pub(super) fn restore(&mut self, cursor: Option<Arc<str>>) {
        self.set_cursor(cursor);
        self.stream = Stream::Broken;
        self.may_have_arrived = true;
    }

    pub(super) fn purpose(&self) -> Purpose {
        self.purpose
    }

    pub(super) fn state(&self) -> ExchangeState {
        self.state
    }

    pub(super) fn connection(&self) -> Option<ConnectionId> {
        match self.state {
            ExchangeState::Connected(connection) => Some(connection),
            _ => None,
        }
    }

    pub(super) fn is_in(&self, session: &Session) -> bool {
        self.session.is_same(session)
    }

    pub(super) fn may_have_arrived(&self) -> bool {
        self.may_have_arrived
    }

    pub(super) fn token_number(&self) -> u32 {
        self.token_number
    }

    pub(super) fn is_get(&self) -> bool {
        self.message.is_none() && self.purpose != Purpose::Delete
    }

    /// Whether it is a `notifications/initialized` that the server has taken.
    pub(super) fn is_accepted_confirmation(&self) -> bool {
        self.purpose == Purpose::Message(Class::Initialized) && self.message.is_none()
    }

    pub(super) fn lacks_endpoint(&self) -> bool {
        self.session.dialect() == Dialect::HttpSse
            && self.message.is_some()
            && self.session.endpoint().is_none()
    }

    /// Whether a JSON-RPC response comes on this exchange.
    pub(super) fn carries_response(&self) -> bool {
        matches!(self.purpose, Purpose::Message(class) if class.has_response())
            && self.session.dialect() != Dialect::HttpSse
    }

    /// The ID of the last whole event, if the stream can be resumed from it.
    pub(super) fn cursor(&self) -> Option<&Arc<str>> {
        let id = self.reader.last_event_id()?;
        let fits_in_header = id.len() <= MAX_CURSOR_BYTES
            && id
                .bytes()
                .all(|byte| byte == b'\t' || !byte.is_ascii_control());
        (fits_in_header && self.session.dialect() != Dialect::Stateless).then_some(id)
    }

    /// When the stream that it is reading opened.
    pub(super) fn opened_at(&self) -> Option<Time> {
        match self.stream {
            Stream::OpenSince(since) => Some(since),
            Stream::NeverOpened | Stream::Broken => None,
        }
    }

    /// Whether it is an open standing stream that has no cursor to come back with.
    pub(super) fn reopens_with_a_gap(&self) -> bool {
        matches!(
            self.purpose,
            Purpose::Listen | Purpose::Message(Class::Subscription)
        ) && self.reader.is_in_stream()
            && self.cursor().is_none()
    }

    /// The silence after which its connection is given up. Keep-alives are optional, so the more that costs,
    /// the longer the client waits.
    pub(super) fn read_timeout(&self, config: &Config, quiet_spells: u32) -> Option<Duration> {
        match self.purpose {
            Purpose::Message(Class::Call | Class::Notification) | Purpose::Shared
                if self.cursor().is_none() =>
            {
                None
            }
            _ if self.reopens_with_a_gap() => {
                Some(config.read_timeout.saturating_mul(1 << quiet_spells))
            }
            _ => Some(config.read_timeout),
        }
    }

    /// Where the next request goes. `url` is the client's.
    pub(super) fn target<'a>(&'a self, url: &'a Uri) -> &'a Uri {
        match (&self.location, self.session.endpoint()) {
            (Some(location), _) => location,
            (None, Some(endpoint)) if self.message.is_some() => endpoint,
            (None, _) => url,
        }
    }

    /// The head of the next request, which starts from `headers`. It is `None` if no header can hold a value.
    pub(super) fn head(&self, url: &Uri, mut headers: HeaderMap) -> Option<Request<()>> {
        let mut head = Request::new(());
        *head.uri_mut() = self.target(url).clone();
        self.session.write_headers(&mut headers);
        if let Some(message) = &self.message {
            *head.method_mut() = Method::POST;
            headers.insert(
                header::ACCEPT,
                HeaderValue::from_static("application/json, text/event-stream"),
            );
            headers.insert(
                header::CONTENT_TYPE,
                HeaderValue::from_static("application/json"),
            );
            headers.insert(header::CONTENT_LENGTH, message.body.len().into());
            for (name, value) in &message.mirrored {
                let name = HeaderName::try_from(name.as_ref()).ok()?;
                headers.try_insert(name, value.try_into().ok()?).ok()?;
            }
        } else if self.purpose == Purpose::Delete {
            *head.method_mut() = Method::DELETE;
        } else {
            headers.insert(
                header::ACCEPT,
                HeaderValue::from_static("text/event-stream"),
            );
            if let Some(cursor) = self.cursor() {
                headers.insert(
                    LAST_EVENT_ID,
                    HeaderValue::from_bytes(cursor.as_bytes()).ok()?,
                );
            }
        }
        *head.headers_mut() = headers;
        Some(head)
    }

    pub(super) fn body(&self) -> Option<&[u8]> {
        Some(&self.message.as_ref()?.body)
    }

    pub(super) fn set_session_id(&mut self, id: HeaderValue) {
        self.session.set_id(id);
    }

    pub(super) fn set_endpoint(&mut self, endpoint: Uri) {
        self.session.set_endpoint(endpoint);
    }

    pub(super) fn set_cursor(&mut self, cursor: Option<Arc<str>>) {
        self.reader.set_last_event_id(cursor);
    }

    pub(super) fn forbid_new_tokens(&mut self) {
        self.tokens_left = 0;
    }

    pub(super) fn hold(&mut self) {
        self.state = ExchangeState::Held;
    }

    pub(super) fn connect(&mut self, connection: ConnectionId) {
        self.state = ExchangeState::Connected(connection);
    }

    pub(super) fn note_sent(&mut self, token_number: u32) {
        self.may_have_arrived = true;
        self.token_number = token_number;
    }

    /// The server has not acted on the latest request. It may have on an earlier one, if it took the message.
    fn note_unread(&mut self) {
        self.may_have_arrived = self.message.is_none();
    }

    pub(super) fn redirect(&mut self, url: &Uri, location: &str) -> Result<(), Error> {
        if self.redirects == MAX_REDIRECTS {
            return Err(Error::BadReply(format!(
                "more than {MAX_REDIRECTS} redirects"
            )));
        }
        self.location = Some(url::resolve(self.target(url), location)?);
        self.redirects += 1;
        self.note_unread();
        self.hold();
        Ok(())
    }

    /// The response is a success.
    pub(super) fn accept(&mut self, config: &Config) {
        self.message = None;
        self.token_refusals = 0;
        self.tokens_left = config.token_retries;
    }

    pub(super) fn await_shared_stream(&mut self) {
        self.state = ExchangeState::Accepted;
    }

    pub(super) fn expect_body(&mut self, label: Label) -> Result<(), Error> {
        self.reader.expect(label)
    }

    pub(super) fn expect_refusal(&mut self, refusal: HttpError) {
        self.reader.expect_refusal(refusal);
    }

    /// The response is an event stream. It returns whether events may have been lost since an earlier one.
    pub(super) fn open_stream(&mut self, now: Time) -> bool {
        let has_gap = self.stream != Stream::NeverOpened && self.cursor().is_none();
        self.stream = Stream::OpenSince(now);
        has_gap
    }

    pub(super) fn read(&mut self, input: &mut &[u8]) -> Result<Option<Item>, Error> {
        self.reader.read(input)
    }

    /// A message has arrived, so the way to the server works.
    pub(super) fn note_message(&mut self) {
        self.backoff.reset();
    }

    /// The response is over, and has left its connection. It returns the body if that is JSON.
    pub(super) fn end_response(&mut self, cut: Option<String>) -> Result<Vec<u8>, Break> {
        self.hold();
        self.reader.end(cut)
    }
}
