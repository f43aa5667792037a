//! When calls become tasks, and how long tasks are kept.

use std::collections::BTreeMap;
use std::time::Duration;

/// A server's settings for tasks.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct TaskSettings {
    /// A call becomes a task once it has run for this long: 1 s.
    pub after: Duration,
    /// How long a task is kept after it has ended: 1 hour. One that is still running is cancelled if its
    /// client has not asked for it in that time, and never before half of it.
    pub ttl: Duration,
    /// How often clients are told to ask for a task: 500 ms.
    pub poll_interval: Duration,
    /// The memory that all tasks may use together: 256 MiB.
    pub bytes: usize,
    /// Policies by the name of the tool. They take the place of the handler's own.
    pub tools: BTreeMap<String, TaskPolicy>,
}

impl Default for TaskSettings {
    fn default() -> Self {
        Self {
            after: Duration::from_secs(1),
            ttl: Duration::from_secs(3600),
            poll_interval: Duration::from_millis(500),
            bytes: 256 << 20,
            tools: BTreeMap::new(),
        }
    }
}

/// When the calls of a tool become tasks. Only a client that declares the extension ever gets one.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum TaskPolicy {
    /// Once a call has run for [`TaskSettings::after`].
    #[default]
    WhenSlow,
    /// Before the tool starts.
    Always,
    /// Before the tool starts. A 2026-07-28 client that does not declare the extension is refused.
    Required,
    /// Never, so a call is cancelled when its connection closes.
    Never,
}
