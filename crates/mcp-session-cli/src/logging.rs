//! Logs, which always go to standard error.

use tracing_subscriber::{filter::Targets, fmt, prelude::*};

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
}

impl Logging {
    pub(crate) fn start(self) {
        // A host may close our standard error, and a report of that failure would panic.
        let lines = fmt::layer()
            .with_writer(std::io::stderr)
            .with_target(false)
            .log_internal_errors(false);
        tracing_subscriber::registry()
            .with(lines)
            .with(self.log)
            .init();
    }
}
