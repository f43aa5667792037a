//! The status of a task. The relay reads it too, and is built with or without the `tasks` feature.

#![cfg_attr(not(feature = "tasks"), allow(unreachable_pub))]

use serde::{Deserialize, Serialize};

/// The method by which a subscription reports a task's status.
pub(crate) const NOTIFICATION: &str = "notifications/tasks";

/// How far a task has come.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Status {
    /// The call is running.
    Working,
    /// The call waits for the client's answers.
    InputRequired,
    /// The call gave a result, which may be a tool's error.
    Completed,
    /// The call gave a JSON-RPC error.
    Failed,
    /// The client cancelled it.
    Cancelled,
}

impl Status {
    /// Whether it will never change again.
    pub fn is_final(self) -> bool {
        !matches!(self, Self::Working | Self::InputRequired)
    }
}
