//! The HTTP transport, in every dialect.
//!
//! Each message, and each standing stream, is an [`Exchange`]. One exchange may take several HTTP requests, each
//! on a connection from the [`Pool`]: after a redirect, with a new token, or to resume its stream.
//!
//! | File | Has |
//! |---|---|
//! | this one | the directives, and the start and end of a session |
//! | `sending.rs` | starting an exchange's next request, and acting on a break |
//! | `receiving.rs` | what arrives on connections |
//! | `exchange/recovery.rs` | the rules: whether a broken exchange is sent again, resumed or ended |

mod body;
mod credentials;
mod exchange;
pub(super) mod fields;
mod framing;
mod pool;
mod receiving;
mod saved;
mod sending;
mod session;
mod single;
mod url;

use std::collections::{BTreeMap, VecDeque};
use std::time::Duration;

use ureq_proto::http::Uri;

use self::credentials::Credentials;
use self::exchange::{Exchange, ExchangeId, ExchangeState, Purpose};
use self::pool::Pool;
pub use self::pool::{ConnectionId, Io};
use self::session::Session;
pub use self::single::{ResponsePiece, ResponseReader};
pub use self::url::{Forwarding, Origin};
use super::timing::Clock;
use super::transport::{Class, Directive, Outgoing, Report, Serial};
use super::{Config, Error, TokenRequest, Trace, Transport};
use crate::{Dialect, Seed, Time};

/// How long closing waits for the DELETE and the last cancellations.
const CLOSE_TIMEOUT: Duration = Duration::from_secs(3);

/// The transport of a [`Client`](super::Client).
pub struct Http {
    config: Config,
    origin: Origin,
    url: Uri,
    state: State,
    session: Session,
    /// Whether a handshake has ever been completed. Until then, a server that is down is not waited for.
    has_connected: bool,
    credentials: Credentials,
    pool: Pool,
    /// Boxed, because the map shifts its values at every removal.
    exchanges: BTreeMap<ExchangeId, Box<Exchange>>,
    /// The probe was refused even with new tokens, so the `initialize` that follows asks for none.
    probe_used_up_tokens: bool,
    /// How often in a row a standing stream with no cursor was replaced for its silence.
    quiet_spells: u32,
    /// Where a piece of a body is put, without its chunk framing.
    scratch: Vec<u8>,
    clock: Clock,
    reports: VecDeque<Report>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum State {
    Open,
    /// The session is gone, and the next has not begun.
    Lost,
    Closing {
        deadline: Time,
    },
    Closed,
}

impl Http {
    pub(super) fn new(url: &str, config: &Config, seed: Seed, now: Time) -> Result<Self, Error> {
        let (origin, url) = url::parse(url)?;
        let mut transport = Self {
            config: config.clone(),
            origin,
            url,
            state: State::Open,
            session: Session::default(),
            has_connected: false,
            credentials: Credentials::new(&config.headers)?,
            pool: Pool::default(),
            exchanges: BTreeMap::new(),
            probe_used_up_tokens: false,
            quiet_spells: 0,
            scratch: vec![0; 16 << 10],
            clock: Clock::new(seed, now),
            reports: VecDeque::new(),
        };
        if config.asks_for_tokens {
            transport.ask_for_token(TokenRequest::default());
        }
        Ok(transport)
    }

    pub(super) fn url(&self) -> &Uri {
        &self.url
    }

    pub(super) fn origin(&self) -> &Origin {
        &self.origin
    }

    pub(super) fn session_id(&self) -> Option<&str> {
        self.session.id()?.to_str().ok()
    }

    pub(super) fn expects_data(&self, connection: ConnectionId) -> bool {
        self.pool.expects_data(connection)
    }

    pub(super) fn set_header(&mut self, name: &str, value: Option<&str>) -> Result<(), Error> {
        self.credentials.set_header(name, value)
    }

    pub(super) fn set_forwarding(&mut self, forwarding: Option<Forwarding>) {
        self.credentials.set_forwarding(forwarding);
    }

    pub(super) fn poll_io(&mut self) -> Option<Io> {
        self.pool.poll_io()
    }

    fn report(&mut self, report: Report) {
        self.reports.push_back(report);
    }

    /// Reports on the exchange's message. The protocol layer knows of no other exchanges.
    fn report_on(&mut self, id: ExchangeId, report: impl FnOnce(Serial) -> Report) {
        if let ExchangeId::Message(serial) = id {
            self.report(report(serial));
        }
    }

    fn trace(&mut self, trace: impl FnOnce() -> Trace) {
        if self.config.trace {
            self.report(Report::Trace(trace()));
        }
    }

    fn exchanges_where(&self, is_wanted: impl Fn(&Exchange) -> bool) -> Vec<ExchangeId> {
        let wanted = self
            .exchanges
            .iter()
            .filter(|(_, exchange)| is_wanted(exchange));
        wanted.map(|(id, _)| *id).collect()
    }

    fn begin_session(&mut self, dialect: Dialect) {
        self.leave_session(&Error::OutcomeUnknown("the session ended".into()));
        self.session.begin(dialect);
        self.state = State::Open;
        if dialect == Dialect::HttpSse {
            self.open_exchange(ExchangeId::Stream, Purpose::Shared, None);
        }
    }

    fn lose_session(&mut self, cause: &Error) {
        self.report(Report::SessionLost(cause.clone()));
        self.state = State::Lost;
        self.leave_session(&match cause {
            Error::BadReply(_) | Error::OutcomeUnknown(_) => cause.clone(),
            _ => Error::OutcomeUnknown(format!("the session ended: {cause}")),
        });
    }

    /// Ends what cannot outlive the session. A call on a connection of its own still gets its answer.
    fn leave_session(&mut self, error: &Error) {
        for id in self.exchanges_where(|_| true) {
            let exchange = &self.exchanges[&id];
            let is_applications = matches!(
                exchange.purpose(),
                Purpose::Message(Class::Call | Class::Notification)
            );
            if is_applications && !exchange.may_have_arrived() {
                self.remove_exchange(id);
                self.report_on(id, Report::Unsent);
            } else if !(is_applications && exchange.connection().is_some()) {
                self.fail(id, error.clone());
            }
        }
        self.session.leave();
    }

    fn cancel(&mut self, serial: Serial, notification: Vec<u8>) {
        let Some(exchange) = self.remove_exchange(ExchangeId::Message(serial)) else {
            return;
        };
        if exchange.purpose() == Purpose::Message(Class::Call)
            && exchange.may_have_arrived()
            && exchange.is_in(&self.session)
            && self.session.dialect() != Dialect::Stateless
        {
            // In 2026-07-28, closing the response is the cancellation.
            let message = Some(Outgoing::control(notification));
            self.open_exchange(
                ExchangeId::Cancellation(serial),
                Purpose::Message(Class::Control),
                message,
            );
        }
    }

    /// A stream with a cursor has a read deadline, and one that the host has paused cannot have answered.
    fn give_up_silent_stream(&mut self) {
        if let Some(stream) = self.exchanges.get(&ExchangeId::Stream)
            && stream.cursor().is_none()
            && stream
                .connection()
                .is_some_and(|connection| !self.pool.is_paused(connection))
        {
            self.lose_session(&Error::OutcomeUnknown("the stream went silent".into()));
        }
    }

    fn begin_closing(&mut self) {
        self.state = State::Closing {
            deadline: self.clock.wake_in(CLOSE_TIMEOUT),
        };
        let is_last_word = |exchange: &Exchange| {
            exchange.purpose() == Purpose::Message(Class::Control)
                && exchange.connection().is_some()
        };
        for id in self.exchanges_where(|exchange| !is_last_word(exchange)) {
            self.remove_exchange(id);
        }
        if self.session.id().is_some() && !self.credentials.awaits_token() {
            self.open_exchange(ExchangeId::Delete, Purpose::Delete, None);
        }
    }

    fn finish_closing(&mut self) {
        if let State::Closing { deadline } = self.state
            && (self.exchanges.is_empty() || self.clock.is_due(deadline))
        {
            self.state = State::Closed;
            self.exchanges.clear();
            self.pool.close_all();
            self.clock.clear_alarm();
            self.report(Report::Closed);
        }
    }
}

impl Transport for Http {
    fn advance(&mut self, now: Time) {
        self.clock.advance(now);
    }

    fn follow(&mut self, directive: Directive) {
        match (directive, self.state) {
            (_, State::Closing { .. } | State::Closed) => {}
            (Directive::Begin(dialect), _) => self.begin_session(dialect),
            (Directive::Forget(serial), _) => self.release_exchange(ExchangeId::Message(serial)),
            (
                Directive::Cancel {
                    serial,
                    notification,
                },
                _,
            ) => self.cancel(serial, notification),
            (Directive::Close, _) => self.begin_closing(),
            // These were given before the protocol layer had heard of the loss.
            (Directive::Send(serial, _), State::Lost) => self.report(Report::Unsent(serial)),
            (_, State::Lost) => {}
            (Directive::Agree(dialect, version), _) => self.session.agree(dialect, version),
            (Directive::Established { listen }, _) => {
                self.has_connected = true;
                if listen {
                    self.open_exchange(ExchangeId::Stream, Purpose::Listen, None);
                }
            }
            (Directive::Send(serial, message), _) => {
                let purpose = Purpose::Message(message.class);
                self.open_exchange(ExchangeId::Message(serial), purpose, Some(message));
            }
            (Directive::StreamIsSilent, _) => self.give_up_silent_stream(),
        }
    }

    fn poll_report(&mut self) -> Option<Report> {
        self.finish_closing();
        self.reports.pop_front()
    }

    fn deadline(&self) -> Option<Time> {
        self.clock.alarm()
    }

    fn handle_timeout(&mut self) {
        self.clock.clear_alarm();
        for id in self.pool.paused_owners() {
            self.report_on(id, Report::Paused);
        }
        self.time_connections();
        for id in self.exchanges_where(|_| true) {
            match self.exchanges.get(&id).map(|exchange| exchange.state()) {
                Some(ExchangeState::Waiting(until)) if self.clock.is_due(until) => self.launch(id),
                Some(ExchangeState::Unconfirmed(until)) if self.clock.is_due(until) => {
                    self.check_unconfirmed(id)
                }
                _ => {}
            }
        }
    }
}

impl std::fmt::Debug for Http {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("Http")
            .field("origin", &self.origin)
            .field("state", &self.state)
            .finish_non_exhaustive()
    }
}
