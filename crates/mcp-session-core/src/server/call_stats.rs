//! How many calls have ended, by method and outcome, and how long they took.

use std::time::Duration;

use serde::{Serialize, Serializer};

/// The methods that are counted apart, with the most frequent first. A client can make up any number
/// of others, so those share one label.
const METHODS: [&str; 18] = [
    "tools/call",
    "tools/list",
    "resources/read",
    "ping",
    "initialize",
    "server/discover",
    "resources/list",
    "resources/templates/list",
    "resources/subscribe",
    "resources/unsubscribe",
    "prompts/list",
    "prompts/get",
    "completion/complete",
    "logging/setLevel",
    "subscriptions/listen",
    "tasks/get",
    "tasks/update",
    "tasks/cancel",
];

/// One of [`METHODS`], or any other method.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct MethodLabel(u8);

impl MethodLabel {
    #[inline]
    pub(crate) fn of(method: &str) -> Self {
        let known = METHODS.iter().position(|&name| name == method);
        Self(known.unwrap_or(METHODS.len()) as u8)
    }

    fn name(self) -> &'static str {
        METHODS.get(usize::from(self.0)).unwrap_or(&"_OTHER")
    }
}

/// How a call ended, as its client sees it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum CallOutcome {
    /// It has a result.
    Ok,
    /// It has a result with `isError`.
    ToolError,
    /// It has a JSON-RPC error.
    Error,
    /// It was cancelled, for any [reason](super::CancelReason).
    Cancelled,
}

/// The calls of one method that have ended with one outcome.
#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
#[non_exhaustive]
pub struct CallStats {
    /// A method of the specification, or `_OTHER`.
    pub method: &'static str,
    /// How they ended.
    pub outcome: CallOutcome,
    /// How many they are.
    pub count: u64,
    /// Their durations together, each from its admission to its outcome.
    #[serde(rename = "seconds", serialize_with = "as_seconds")]
    pub duration: Duration,
    /// How many took longer than the previous one of [`Self::BOUNDS`], and no longer than this one.
    /// The rest of `count` took longer than the last.
    pub buckets: [u64; Self::BOUNDS.len()],
}

impl CallStats {
    /// The upper bounds of [`Self::buckets`], as OpenTelemetry's conventions for MCP advise them.
    pub const BOUNDS: [Duration; 14] = [
        Duration::from_millis(10),
        Duration::from_millis(20),
        Duration::from_millis(50),
        Duration::from_millis(100),
        Duration::from_millis(200),
        Duration::from_millis(500),
        Duration::from_secs(1),
        Duration::from_secs(2),
        Duration::from_secs(5),
        Duration::from_secs(10),
        Duration::from_secs(30),
        Duration::from_secs(60),
        Duration::from_secs(120),
        Duration::from_secs(300),
    ];

    /// Adds another endpoint's calls of the same method and outcome.
    pub fn merge(&mut self, other: &Self) {
        self.count += other.count;
        self.duration = self.duration.saturating_add(other.duration);
        for (bucket, more) in self.buckets.iter_mut().zip(other.buckets) {
            *bucket += more;
        }
    }

    #[inline]
    fn add(&mut self, duration: Duration) {
        self.count += 1;
        self.duration = self.duration.saturating_add(duration);
        if let Some(bucket) = Self::BOUNDS.iter().position(|&bound| duration <= bound) {
            self.buckets[bucket] += 1;
        }
    }
}

fn as_seconds<S: Serializer>(duration: &Duration, serializer: S) -> Result<S::Ok, S::Error> {
    serializer.serialize_f64(duration.as_secs_f64())
}

/// The calls that have ended on one endpoint. It has an entry only for what has happened.
#[derive(Default)]
pub(crate) struct EndedCalls(Vec<(MethodLabel, CallStats)>);

impl EndedCalls {
    #[inline]
    pub(crate) fn count(&mut self, method: MethodLabel, outcome: CallOutcome, duration: Duration) {
        for (label, stats) in &mut self.0 {
            if *label == method && stats.outcome == outcome {
                return stats.add(duration);
            }
        }
        let mut stats = CallStats {
            method: method.name(),
            outcome,
            count: 0,
            duration: Duration::ZERO,
            buckets: Default::default(),
        };
        stats.add(duration);
        self.0.push((method, stats));
    }

    pub(crate) fn iter(&self) -> impl Iterator<Item = &CallStats> {
        self.0.iter().map(|(_, stats)| stats)
    }
}
