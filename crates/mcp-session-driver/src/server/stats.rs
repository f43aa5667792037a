//! A server's figures, as a value and in Prometheus's text format.

use std::collections::BTreeMap;
use std::fmt::{Display, Write};

use mcp_session_core::server::{self as core, CallStats, Reason, SharedLimit};
use serde::Serialize;

use super::{Server, lock};

/// A reading of a server's gauges and counters. Its size is bounded, whatever clients send.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize)]
#[non_exhaustive]
pub struct Stats {
    /// Open connections.
    pub connections: usize,
    /// Live sessions.
    pub sessions: usize,
    /// Running calls and subscriptions.
    pub calls: usize,
    /// Tasks in memory, running or ended.
    #[cfg(feature = "tasks")]
    pub tasks: usize,
    /// Streams, whether live or kept for replay.
    pub streams: usize,
    /// Bytes kept for replay.
    pub replay_bytes: usize,
    /// Bytes of requests being read or served, and of output not yet written.
    pub buffered_bytes: usize,
    /// Streams resumed so far.
    pub resumes: u64,
    /// Gaps reported so far.
    pub gaps: u64,
    /// Requests turned away so far.
    pub refusals: BTreeMap<Reason, u64>,
    /// How often each shared limit has been reached, for those that have.
    pub limits_reached: BTreeMap<SharedLimit, u64>,
    /// The calls that have ended so far, sorted by method and outcome.
    pub ended_calls: Vec<CallStats>,
}

impl Stats {
    pub(super) fn of(server: &Server) -> Self {
        let mut sum = core::Stats::default();
        let mut ended_calls = BTreeMap::new();
        server.each_shard(|shard| {
            sum = sum + shard.endpoint.stats();
            for calls in shard.endpoint.call_stats() {
                ended_calls
                    .entry((calls.method, calls.outcome))
                    .and_modify(|sum: &mut CallStats| sum.merge(calls))
                    .or_insert_with(|| calls.clone());
            }
        });
        let reached = SharedLimit::ALL.map(|limit| (limit, sum.limits_reached.get(limit)));
        Self {
            limits_reached: reached
                .into_iter()
                .filter(|&(_, count)| count > 0)
                .collect(),
            connections: server.0.lifecycle.connections(),
            sessions: sum.usage.sessions,
            calls: sum.usage.calls,
            #[cfg(feature = "tasks")]
            tasks: super::tasks::with_table(server, |table, _| table.count()).unwrap_or(0),
            streams: sum.streams,
            replay_bytes: sum.usage.replay_bytes,
            buffered_bytes: sum.usage.buffered_bytes + server.0.totals.in_connections(),
            resumes: sum.resumes,
            gaps: sum.gaps,
            refusals: lock(&server.0.refusals).clone(),
            ended_calls: ended_calls.into_values().collect(),
        }
    }
}

impl Stats {
    /// The `Content-Type` of [`Self::prometheus`].
    pub const PROMETHEUS_TYPE: &str = "text/plain; version=0.0.4; charset=utf-8";

    /// These figures in Prometheus's text format.
    ///
    /// ```
    /// use mcp_session_driver::{Config, Response, Router, Server, Stats};
    ///
    /// let server = Server::new(Config::new("notes", "1.0.0"), Router::new());
    /// let metrics = server.stats().prometheus();
    /// assert!(metrics.contains("\nmcp_server_sessions 0\n"));
    /// let response = Response::new(200).body(Stats::PROMETHEUS_TYPE, metrics);
    /// ```
    pub fn prometheus(&self) -> String {
        let mut page = Page::default();
        page.add(self);
        page.finish()
    }
}

/// A family of samples. Its name follows `mcp_server_`.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
struct Metric {
    name: &'static str,
    kind: &'static str,
    help: &'static str,
}

const fn gauge(name: &'static str, help: &'static str) -> Metric {
    let kind = "gauge";
    Metric { name, kind, help }
}

const fn counter(name: &'static str, help: &'static str) -> Metric {
    let kind = "counter";
    Metric { name, kind, help }
}

const RESUMES: Metric = counter("resumes_total", "Streams resumed.");
const GAPS: Metric = counter("gaps_total", "Times that a client missed messages.");
const REFUSALS: Metric = counter("refusals_total", "Requests turned away.");
const LIMITS: Metric = counter(
    "limits_reached_total",
    "Times that a shared limit was reached.",
);
const DURATIONS: Metric = Metric {
    name: "operation_duration_seconds",
    kind: "histogram",
    help: "How long calls took, from admission to outcome.",
};

/// The lines of each metric, which the format wants together.
#[derive(Default)]
struct Page(BTreeMap<Metric, String>);

impl Page {
    fn add(&mut self, stats: &Stats) {
        for (name, help, value) in [
            ("connections", "Open connections.", stats.connections),
            ("sessions", "Live sessions.", stats.sessions),
            ("calls", "Running calls and subscriptions.", stats.calls),
            ("streams", "Streams, live or kept.", stats.streams),
            ("replay_bytes", "Bytes kept for replay.", stats.replay_bytes),
            ("buffered_bytes", "Bytes in buffers.", stats.buffered_bytes),
        ] {
            self.sample(gauge(name, help), "", &[], value);
        }
        #[cfg(feature = "tasks")]
        self.sample(gauge("tasks", "Tasks in memory."), "", &[], stats.tasks);
        self.sample(RESUMES, "", &[], stats.resumes);
        self.sample(GAPS, "", &[], stats.gaps);
        for (reason, count) in &stats.refusals {
            self.sample(REFUSALS, "", &with(&[], "reason", reason), count);
        }
        for (limit, count) in &stats.limits_reached {
            self.sample(LIMITS, "", &with(&[], "limit", limit), count);
        }
        for calls in &stats.ended_calls {
            let labels = with(&[], "mcp_method_name", calls.method);
            self.histogram(&with(&labels, "outcome", calls.outcome), calls);
        }
    }

    fn histogram(&mut self, labels: &[String], calls: &CallStats) {
        let mut so_far = 0;
        for (bound, count) in CallStats::BOUNDS.iter().zip(calls.buckets) {
            so_far += count;
            let labels = with(labels, "le", bound.as_secs_f64().to_string());
            self.sample(DURATIONS, "_bucket", &labels, so_far);
        }
        self.sample(
            DURATIONS,
            "_bucket",
            &with(labels, "le", "+Inf"),
            calls.count,
        );
        self.sample(DURATIONS, "_sum", labels, calls.duration.as_secs_f64());
        self.sample(DURATIONS, "_count", labels, calls.count);
    }

    fn sample(&mut self, metric: Metric, suffix: &str, labels: &[String], value: impl Display) {
        let labels = match labels {
            [] => String::new(),
            _ => format!("{{{}}}", labels.join(",")),
        };
        let lines = self.0.entry(metric).or_default();
        let _ = writeln!(lines, "mcp_server_{}{suffix}{labels} {value}", metric.name);
    }

    fn finish(self) -> String {
        let mut text = String::new();
        for (Metric { name, kind, help }, lines) in self.0 {
            let _ = writeln!(text, "# HELP mcp_server_{name} {help}");
            let _ = writeln!(text, "# TYPE mcp_server_{name} {kind}");
            text += &lines;
        }
        text
    }
}

/// `labels` and one more, whose `value` is spelled as it is when [`Stats`] is serialised. No
/// value comes from a client.
fn with(labels: &[String], name: &str, value: impl Serialize) -> Vec<String> {
    let value = serde_json::to_value(value).unwrap_or_default();
    let mut labels = labels.to_vec();
    labels.push(format!("{name}={value}"));
    labels
}
