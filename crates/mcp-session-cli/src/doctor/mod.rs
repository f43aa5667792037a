//! `doctor`: says what would break for real clients of a server, and how to mend it.
//!
//! [`examination`] has the order of the checks. Every request goes through the [`probe`], which bounds their
//! number and time, and ends the sessions that they open. The [`report`] removes credentials.

mod call;
mod clients;
mod events;
mod examination;
mod finding;
mod headers;
mod oauth;
mod openings;
mod probe;
mod quiet;
mod replay;
mod reply;
mod report;
mod request;
mod route;
mod secrets;
mod session;
mod sessions;
mod streams;

use std::io::IsTerminal;
use std::process::ExitCode;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use http::{HeaderName, HeaderValue};
use mcp_session_core::mask;
use mcp_session_driver::client::net::Origin;
use mcp_session_tokio::Tokio;
use mcp_session_tokio::oauth::saved_token;
use serde_json::{Map, Value};
use tokio::time::Instant;
use url::Url;

use self::call::Tool;
use self::examination::{Examination, Reach};
use self::probe::Probe;
use self::quiet::Watch;
use self::report::{Findings, Report};
use crate::signals::Stop;
use crate::target::Access;
use crate::terminal;

/// With the ending of sessions, a run stays under 30 s.
const TIME_FOR_CHECKS: Duration = Duration::from_secs(26);

const FOUND_A_FAULT: u8 = 1;
const COULD_NOT_RUN: u8 = 2;

#[derive(clap::Args)]
#[command(
    after_help = "It exits with 0 if it finds no fault, 1 if it finds one, and 2 if it could not run.",
    mut_arg("revision", |revision| revision.hide(true).conflicts_with("url"))
)]
pub(crate) struct Arguments {
    /// The server's http or https URL, as you give it to clients
    url: String,
    /// Print the report as one JSON object
    #[arg(long)]
    json: bool,
    /// Call this tool once, to time its stream, cut it and resume it; it should report progress for a second
    #[arg(long, value_name = "NAME")]
    tool: Option<String>,
    /// The tool's arguments
    #[arg(long, value_name = "JSON", requires = "tool")]
    arguments: Option<String>,
    /// Hold a quiet stream open for this long, to see whether it survives
    #[arg(long, value_name = "SECONDS")]
    idle: Option<u32>,
    /// Do not wait for a keep-alive, which takes up to 17 s
    #[arg(long, conflicts_with = "idle")]
    quick: bool,
    #[command(flatten)]
    access: Access,
}

impl Arguments {
    fn url(&self) -> Result<Url> {
        let url = Url::parse(self.url.trim()).context("the URL is unusable")?;
        let is_http = matches!(url.scheme(), "http" | "https");
        ensure!(is_http, "the URL must start with http:// or https://");
        Ok(url)
    }

    /// The user's headers, and the token of an earlier login unless they have a credential.
    async fn headers(&self, url: &Url) -> Result<Vec<(String, String)>> {
        let mut headers = self.access.headers()?;
        for (name, value) in &headers {
            HeaderName::try_from(name).context("--header")?;
            HeaderValue::try_from(value).with_context(|| format!("--header {name}"))?;
        }
        let is_credential = |(name, _): &(String, _)| name.eq_ignore_ascii_case("authorization");
        if !headers.iter().any(is_credential) && url.username().is_empty() {
            let options = self.access.options(Some(url.as_str()))?;
            let saved = saved_token(Tokio::current(), url.as_str(), &options);
            // Without a usable token, the report says to log in.
            if let Ok(Some(token)) = saved.await {
                headers.push(("authorization".into(), format!("Bearer {}", token.expose())));
            }
        }
        Ok(headers)
    }

    fn tool(&self) -> Result<Option<Tool>> {
        let Some(name) = self.tool.clone() else {
            return Ok(None);
        };
        let text = self.arguments.as_deref().unwrap_or("{}");
        let arguments: Map<String, Value> =
            serde_json::from_str(text).context("--arguments must be a JSON object")?;
        Ok(Some(Tool {
            name,
            arguments: arguments.into(),
        }))
    }

    fn idle(&self) -> Duration {
        Duration::from_secs(self.idle.unwrap_or_default().into())
    }

    fn watch(&self) -> Watch {
        match self.idle {
            Some(_) => Watch::Idle(self.idle()),
            None if self.quick => Watch::Opening,
            None => Watch::KeepAlive,
        }
    }
}

pub(crate) async fn run(arguments: Arguments) -> Result<ExitCode> {
    let (report, status) = match examine(&arguments).await {
        Ok(outcome) => outcome,
        Err(error) => {
            eprintln!("error: {}", terminal::printable(&format!("{error:#}")));
            return Ok(COULD_NOT_RUN.into());
        }
    };
    if arguments.json {
        terminal::print(serde_json::to_string(&report)?);
    } else {
        terminal::print(report);
    }
    Ok(status.into())
}

/// The report, and the exit status.
async fn examine(arguments: &Arguments) -> Result<(Report, u8)> {
    let url = arguments.url()?;
    let tool = arguments.tool()?;
    let deadline = Instant::now() + TIME_FOR_CHECKS + arguments.idle();
    let probe = Probe::new(&url, arguments.headers(&url).await?, deadline);
    let examination = Examination {
        probe: &probe,
        url: &url,
        origin: &Origin::of(url.as_str())?,
        tool: tool.as_ref(),
        watch: arguments.watch(),
    };
    if std::io::stderr().is_terminal() && matches!(examination.watch, Watch::KeepAlive) {
        eprintln!(
            "This takes about 15 s, most of it waiting for a keep-alive. --quick does not wait.\n"
        );
    }

    let mut findings = Findings::default();
    let mut stop = Stop::new()?;
    let reach = tokio::select! {
        reach = examination.run(&mut findings) => reach,
        () = stop.requested() => Reach::CouldNotRun,
    };
    findings.skip_the_rest("The doctor was interrupted.");
    probe.end_sessions().await;

    let status = match reach {
        Reach::CouldNotRun => COULD_NOT_RUN,
        Reach::Judged if findings.has_fault() => FOUND_A_FAULT,
        Reach::Judged => 0,
    };
    let shown_url = mask::url(url.as_str());
    let report = Report::new(shown_url, probe.requests_sent(), findings, &probe.secrets());
    Ok((report, status))
}
