//! Logs, which always go to standard error.

use mcp_session_driver::{spans, wire};
use tracing::Level;
use tracing_subscriber::filter::{LevelFilter, Targets};
use tracing_subscriber::{fmt, prelude::*};

#[derive(clap::Args)]
#[command(next_help_heading = "Logging")]
pub(crate) struct Logging {
    /// What to log: `off`, `warn`, `info`, `debug`, or a list of TARGET=LEVEL
    #[arg(
        long,
        value_name = "FILTER",
        env = "MCP_SESSION_LOG",
        default_value = "info",
        global = true
    )]
    log: Targets,
    /// Log every exchange and message, with credentials and payloads masked
    #[arg(long, global = true)]
    trace: bool,
    /// Like --trace, with the text of each message, which may hold secrets
    #[arg(long, global = true)]
    trace_payloads: bool,
}

impl Logging {
    pub(crate) fn start(self) {
        wire::danger_show_payloads(self.trace_payloads);
        // A host may close our standard error, and a report of that failure would panic.
        let lines = fmt::layer()
            .with_writer(std::io::stderr)
            .with_target(false)
            .log_internal_errors(false);
        tracing_subscriber::registry()
            .with(lines)
            .with(self.filter())
            .init();
    }

    fn filter(self) -> Targets {
        let mut filter = self.log;
        if self.trace || self.trace_payloads {
            filter = filter.with_target(wire::TARGET, Level::TRACE);
        }
        // Spans cost time in every call, and here they only add context to the logs of `debug`.
        if !filter.would_enable(spans::TARGET, &Level::DEBUG) {
            filter = filter.with_target(spans::TARGET, LevelFilter::OFF);
        }
        filter
    }
}
