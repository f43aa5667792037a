//! Runs the handshake, at the start and whenever the server has forgotten the session.

use serde_json::json;

use super::calls::Role;
use super::handshake::{Handshake, STATELESS, Step, Verdict};
use super::{Class, Directive, Protocol, Serial};
use crate::client::timing::{Backoff, STEADY};
use crate::client::{Error, Event, Output, Reply, Request, ServerInfo};
use crate::{Dialect, Time};

#[derive(Debug)]
pub(super) enum Phase {
    /// Between attempts at a new session.
    Resting {
        until: Time,
    },
    Opening {
        stage: Stage,
        serial: Serial,
        deadline: Time,
    },
    Ready {
        since: Time,
    },
    Closed,
}

/// Which message the opening waits on.
#[derive(Debug)]
pub(super) enum Stage {
    Finding(Box<Handshake>),
    Initialized(ServerInfo),
    LogLevel(ServerInfo),
}

impl Phase {
    pub(super) fn awaits(&self, awaited: Serial) -> bool {
        matches!(self, Self::Opening { serial, .. } if *serial == awaited)
    }

    pub(super) fn is_probing(&self) -> bool {
        matches!(self, Self::Opening { stage: Stage::Finding(handshake), .. } if handshake.step == Step::Discover)
    }
}

impl Protocol {
    pub(in crate::client) fn open(&mut self) {
        // If the same way in has failed once, another kind of server may be at the URL.
        let known = self
            .server
            .as_ref()
            .filter(|_| self.is_on_pipe || self.renewals.failures <= 1);
        self.try_step(Box::new(Handshake::new(&self.config, known)));
    }

    pub(in crate::client) fn open_without_probe(&mut self) {
        let mut handshake = Box::new(Handshake::new(&self.config, None));
        if handshake.step == Step::Discover {
            handshake.step = Step::Initialize(crate::Version::LATEST_HANDSHAKE);
        }
        self.try_step(handshake);
    }

    fn try_step(&mut self, handshake: Box<Handshake>) {
        let (dialect, request) = match handshake.step {
            Step::Discover => (Dialect::Stateless, Request::new("server/discover", ())),
            Step::Initialize(version) | Step::InitializeOverSse(version) => {
                let params = json!({
                    "protocolVersion": version.as_str(),
                    "capabilities": self.config.capabilities,
                    "clientInfo": self.config.client_info,
                });
                let over_sse = handshake.step != Step::Initialize(version);
                (
                    if over_sse {
                        Dialect::HttpSse
                    } else {
                        Dialect::Sessionless
                    },
                    Request::new("initialize", params),
                )
            }
        };
        // What was asked during another step cannot be answered in this one.
        self.withdraw_where(|open| open.is_in_session());
        self.directives.push_back(Directive::Begin(dialect));
        if dialect == Dialect::Stateless {
            self.directives
                .push_back(Directive::Agree(dialect, STATELESS));
        }
        self.enter(
            Stage::Finding(handshake),
            &request,
            dialect == Dialect::Stateless,
        );
    }

    fn enter(&mut self, stage: Stage, request: &Request, stateless: bool) {
        let serial = self.next_serial();
        let class = if request.is_notification {
            Class::Control
        } else {
            Class::Handshake
        };
        self.undelivered_controls += usize::from(class == Class::Control);
        self.directives.push_back(Directive::Send(
            serial,
            self.encode(request, serial, serial, class, stateless),
        ));
        self.phase = Phase::Opening {
            stage,
            serial,
            deadline: Time::NEVER,
        };
        self.restart_handshake_clock();
    }

    /// Gives the current step its whole time again.
    pub(in crate::client) fn restart_handshake_clock(&mut self) {
        if let Phase::Opening {
            stage, deadline, ..
        } = &mut self.phase
        {
            let probing =
                matches!(stage, Stage::Finding(it) if it.step == Step::Discover && !it.asked_again);
            let timeout = if probing {
                self.config.probe_timeout
            } else {
                self.config.handshake_timeout
            };
            *deadline = self.alarm.set(self.now + timeout);
        }
    }

    /// Says whether `serial` is an `initialize` in progress, whose response may therefore name a session.
    pub(in crate::client) fn accept_session(&mut self, answered: Serial) -> bool {
        match &mut self.phase {
            Phase::Opening {
                stage: Stage::Finding(handshake),
                serial,
                ..
            } if *serial == answered => {
                handshake.session_issued = matches!(handshake.step, Step::Initialize(_));
                handshake.session_issued
            }
            _ => false,
        }
    }

    /// Fails the step in progress, if there is one.
    fn fail_handshake(&mut self, error: Error) {
        if let Phase::Opening { serial, .. } = self.phase {
            self.settle(serial, Err(error));
        }
    }

    pub(super) fn advance_handshake(&mut self, outcome: Result<Reply, Error>) {
        let Phase::Opening { stage, .. } =
            std::mem::replace(&mut self.phase, Phase::Resting { until: self.now })
        else {
            return;
        };
        match stage {
            Stage::Finding(mut handshake) => match handshake.advance(outcome) {
                Verdict::Continue => self.try_step(handshake),
                Verdict::Failed(error) => self.opening_failed(error),
                Verdict::Found(server) => {
                    self.directives
                        .push_back(Directive::Agree(server.dialect, server.version));
                    if server.version.has_handshake() {
                        let initialized = Request::notification("notifications/initialized", ());
                        self.enter(Stage::Initialized(server), &initialized, false);
                    } else {
                        self.become_ready(server);
                    }
                }
            },
            Stage::Initialized(server) => match (outcome, self.config.log_level) {
                (Err(error), _) => self.opening_failed(error),
                (Ok(_), Some(level)) if server.capabilities().get("logging").is_some() => {
                    self.enter(
                        Stage::LogLevel(server),
                        &Request::new("logging/setLevel", json!({"level": level})),
                        false,
                    );
                }
                (Ok(_), _) => self.become_ready(server),
            },
            // The session is usable even if the server kept its own level.
            Stage::LogLevel(server) => self.become_ready(server),
        }
    }

    pub(in crate::client) fn is_ready(&self) -> bool {
        matches!(self.phase, Phase::Ready { .. })
    }

    fn become_ready(&mut self, mut server: ServerInfo) {
        if self.is_on_pipe {
            server.dialect = Dialect::Pipe;
        }
        self.phase = Phase::Ready { since: self.now };
        match self.server.replace(server) {
            None => self.outputs.push_back(Output::Connected),
            Some(_) => self.emit(Event::SessionRenewed),
        }
        self.directives
            .extend(self.listens().then_some(Directive::Listen));
        self.resubscribe();
        self.send_waiting();
    }

    fn opening_failed(&mut self, error: Error) {
        if self.server.is_none() {
            self.close(&error);
            self.failure = Some(error);
            return;
        }
        // These were never sent, so their error must not be one that says they may have run.
        let error = if error.may_have_run() {
            Error::Handshake(vec![crate::client::Attempt {
                step: "initialize",
                error,
            }])
        } else {
            error
        };
        for id in std::mem::take(&mut self.waiting) {
            self.conclude(id, Err(error.clone()));
        }
        self.rest();
    }

    fn rest(&mut self) {
        self.phase = Phase::Resting {
            until: self
                .alarm
                .set(self.now + self.renewals.next(&mut self.entropy)),
        };
    }

    /// The server has forgotten the session. Calls in flight are the transport's to end or give back.
    pub(in crate::client) fn lose_session(&mut self, cause: Error) {
        self.withdraw_where(|open| open.is_in_session());
        let since = match self.phase {
            Phase::Ready { since } => since,
            // Any other failure of this step would leave the session usable.
            Phase::Opening {
                stage: Stage::LogLevel(_),
                ..
            } => return self.opening_failed(cause),
            _ => return self.fail_handshake(cause),
        };
        if self.now - since >= STEADY {
            self.renewals = Backoff::default();
        }
        self.drop_calls_in(Role::Subscription);
        if self.renewals.failures == 0 {
            self.renewals.failures = 1;
            self.open();
        } else {
            self.rest();
        }
    }

    pub(super) fn time_handshake(&mut self) {
        match self.phase {
            Phase::Resting { until } if self.alarm.is_due(until, self.now) => self.open(),
            Phase::Opening { deadline, .. } if self.alarm.is_due(deadline, self.now) => {
                self.fail_handshake(Error::TimedOut)
            }
            _ => {}
        }
    }
}
