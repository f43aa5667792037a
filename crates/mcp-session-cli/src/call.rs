//! `mcp-session call`: one call of one tool.

use std::collections::BTreeMap;
use std::io::{IsTerminal, stderr, stdin, stdout};
use std::process::ExitCode;
use std::time::Duration;

use anyhow::Result;
use indicatif::{ProgressBar, ProgressStyle};
use mcp_session_tokio::client::{Error, Json, Options, Progress, Reply, Request, Value, json};
use serde_json::value::{RawValue, to_raw_value};

use crate::elicitation;
use crate::signals::Stop;
use crate::target::{Access, Target};
use crate::terminal::{on_one_line, print, printable};

/// The user can see the call and can interrupt it, so it needs no time-out.
const NO_TIMEOUT: Duration = Duration::from_secs(365 * 24 * 3600);
/// The steps of a progress bar.
const BAR_LENGTH: u64 = 1000;

#[derive(clap::Args)]
#[command(after_help = r#"Examples:
  mcp-session call echo '{"text": "hello"}' http://127.0.0.1:8808/mcp
  mcp-session call get_current_time '{"timezone": "UTC"}' -- uvx mcp-server-time"#)]
pub(crate) struct Arguments {
    /// Print a line of JSON for each step of progress, and one for the result or the error
    #[arg(long)]
    json: bool,
    /// The tool's name
    tool: String,
    /// Its arguments, as a JSON object
    #[arg(value_name = "ARGS_JSON")]
    arguments: String,
    #[command(flatten)]
    target: Target,
    #[command(flatten)]
    access: Access,
}

pub(crate) async fn run(arguments: Arguments) -> Result<ExitCode> {
    let options = arguments.access.options(arguments.target.url.as_deref())?;
    let options = options.configure(|config| config.call_timeout = NO_TIMEOUT);
    if arguments.json {
        run_for_program(&arguments, options).await
    } else {
        run_for_person(&arguments, options).await
    }
}

async fn call(
    arguments: &Arguments,
    options: Options,
    mut on_progress: impl FnMut(Progress),
) -> Result<Reply, Error> {
    let tool_arguments = Json::new(&arguments.arguments)
        .map_err(|fault| Error::Invalid(format!("ARGS_JSON is not JSON: {fault}")))?;
    let client = arguments.target.connect(options).await?;
    let mut stop = Stop::new().map_err(|error| Error::Invalid(error.to_string()))?;
    let mut request = Request::tool(&arguments.tool, tool_arguments).with_progress();
    if arguments.json {
        request = request.with_raw_error();
    }
    let calling = async {
        let mut call = client.start(request);
        while let Some(step) = call.progress().await {
            on_progress(step);
        }
        call.finish().await
    };
    let outcome = tokio::select! {
        outcome = calling => outcome,
        () = stop.requested() => Err(Error::Cancelled),
    };
    client.close().await;
    outcome
}

async fn run_for_program(arguments: &Arguments, options: Options) -> Result<ExitCode> {
    let on_progress =
        |step: Progress| print(format_args!(r#"{{"progress": {}}}"#, step.progress()));
    let report = match call(arguments, options, on_progress).await {
        Ok(reply) => match reply.rpc_error() {
            None => {
                let result = on_one_line(reply.json().text());
                print(format_args!(r#"{{"result": {result}}}"#));
                return Ok(ExitCode::SUCCESS);
            }
            Some(written) => match written.parse() {
                Ok(error) => report_error(&Error::Rpc(error), written.get("data")),
                Err(fault) => report_error(&Error::BadReply(format!("`error`: {fault}")), None),
            },
        },
        Err(error) => report_error(&error, None),
    };
    print(format_args!(r#"{{"error": {}}}"#, on_one_line(&report?)));
    Ok(ExitCode::FAILURE)
}

/// An error as JSON. `written_data` is its `data` as the server wrote it, with no number rounded.
fn report_error(error: &Error, written_data: Option<Json<'_>>) -> Result<String> {
    let mut report = error.rpc().map_or_else(|| json!({}), |error| json!(error));
    report["message"] = error.to_string().into();
    report["may_have_run"] = error.may_have_run().into();
    let mut report: BTreeMap<String, Box<RawValue>> = serde_json::from_value(report)?;
    if let Some(data) = written_data {
        report.insert("data".into(), to_raw_value(&data)?);
    }
    Ok(serde_json::to_string(&report)?)
}

async fn run_for_person(arguments: &Arguments, mut options: Options) -> Result<ExitCode> {
    // It draws on standard error, and only if that is a terminal.
    let bar = ProgressBar::new(BAR_LENGTH);
    if stdin().is_terminal() && stderr().is_terminal() {
        options = elicitation::ask_on_terminal(options, bar.clone());
    }
    let with_total = ProgressStyle::with_template("{bar:30} {prefix} {wide_msg}")?;
    let without_total = ProgressStyle::with_template("{spinner} {prefix} {wide_msg}")?;
    let outcome = call(arguments, options, |step| {
        let done = step.progress();
        match step.total() {
            Some(total) => {
                bar.set_style(with_total.clone());
                bar.set_prefix(format!("{done}/{total}"));
                bar.set_position((done / total * BAR_LENGTH as f64) as u64);
            }
            None => {
                bar.set_style(without_total.clone());
                bar.set_prefix(done.to_string());
            }
        }
        bar.set_message(printable(&step.message().unwrap_or_default()));
    })
    .await;
    bar.finish_and_clear();

    let reply = outcome?;
    let text = describe(&reply)?;
    // A pipe gets the text exactly.
    print(if stdout().is_terminal() {
        printable(&text)
    } else {
        text
    });
    Ok(if reply.is_error() {
        ExitCode::FAILURE
    } else {
        ExitCode::SUCCESS
    })
}

/// A result's contents, one after another. Those that are not text are only named.
fn describe(reply: &Reply) -> Result<String> {
    let contents: Vec<Value> = match reply.json().get("content") {
        Some(contents) => contents.parse()?,
        None => Vec::new(),
    };
    if contents.is_empty() {
        let data = reply.json().get("structuredContent");
        return Ok(data.map(Json::text).unwrap_or_default().to_owned());
    }
    let lines: Vec<String> = contents.iter().map(describe_content).collect();
    Ok(lines.join("\n"))
}

fn describe_content(content: &Value) -> String {
    let body = content.get("resource").unwrap_or(content);
    if let Some(text) = body["text"].as_str() {
        return text.to_owned();
    }
    let facts = [&content["type"], &body["uri"], &body["mimeType"]];
    let facts: Vec<&str> = facts.into_iter().filter_map(Value::as_str).collect();
    format!("[{}; --json shows all of it]", facts.join(" "))
}
