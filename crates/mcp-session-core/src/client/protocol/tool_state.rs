//! Whether a lost session took state with it.
//!
//! A tool may leave state in its session: a chosen database, an open page, a working directory. A later call
//! that ran in a new session would act on something else, and look like a success. So once a session in which
//! a tool has run is lost, the next tool call fails instead. So does every other one that the application made
//! before it could have known.

use crate::client::CallId;

/// Counts the client's sessions.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct SessionNumber(u64);

#[derive(Debug, Default)]
pub(super) struct ToolState {
    session: SessionNumber,
    /// The latest session in which a tool may have run.
    last_used: Option<SessionNumber>,
    loss: Loss,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
enum Loss {
    #[default]
    None,
    Unreported,
    /// The application was told when `newest_call` was its newest.
    Reported {
        newest_call: CallId,
    },
}

impl ToolState {
    pub(super) fn restored(tool_has_run: bool, has_unreported_loss: bool) -> Self {
        let session = SessionNumber::default();
        Self {
            session,
            last_used: tool_has_run.then_some(session),
            loss: if has_unreported_loss {
                Loss::Unreported
            } else {
                Loss::None
            },
        }
    }

    pub(super) fn session(&self) -> SessionNumber {
        self.session
    }

    pub(super) fn tool_has_run(&self) -> bool {
        self.last_used == Some(self.session)
    }

    pub(super) fn has_unreported_loss(&self) -> bool {
        self.loss == Loss::Unreported
    }

    /// A tool may have run in `session`. That can come to light after the session's loss.
    pub(super) fn note_run(&mut self, session: SessionNumber) {
        if self.last_used < Some(session) {
            self.last_used = Some(session);
            if session < self.session {
                self.loss = Loss::Unreported;
            }
        }
    }

    pub(super) fn lose_session(&mut self) {
        if self.tool_has_run() {
            self.loss = Loss::Unreported;
        }
        self.session.0 += 1;
    }

    /// Whether the tool call `id` must fail, and not be sent.
    pub(super) fn stops(&mut self, id: CallId, newest_call: CallId) -> bool {
        match self.loss {
            Loss::None => false,
            Loss::Unreported => {
                self.loss = Loss::Reported { newest_call };
                true
            }
            Loss::Reported { newest_call } => id <= newest_call,
        }
    }
}
