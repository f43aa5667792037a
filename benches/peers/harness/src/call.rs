//! The requests that the workloads send, and the check of every message that answers them.

use anyhow::{Context, Result, bail, ensure};
use serde::Deserialize;
use serde_json::{Value, json, value::RawValue};

/// The revision that sessions negotiate.
pub const SESSION_VERSION: &str = "2025-11-25";
pub const CLIENT_INFO: &str = r#"{"name":"mcp-session-bench","version":"1.0.0"}"#;
pub const CAPABILITIES: &str = r#"{"elicitation":{},"roots":{}}"#;
const TASK_CAPABILITIES: &str = r#"{"extensions":{"io.modelcontextprotocol/tasks":{}}}"#;
const STAND_IN: &str = r#""the long text""#;

pub struct Call {
    pub method: &'static str,
    /// What the header `Mcp-Name` repeats.
    pub name: Option<String>,
    pub capabilities: &'static str,
    /// The members of `params` before `_meta`, each followed by a comma.
    pub params: String,
    /// How many progress notifications precede the result.
    events: u32,
    result: Expected,
}

#[derive(Clone)]
enum Expected {
    /// One text content: this JSON string, however the server escapes it.
    Text(String),
    Tools(usize),
    Handshake,
}

impl Call {
    pub fn initialize() -> Self {
        let params = format!(
            r#""protocolVersion":"{SESSION_VERSION}","capabilities":{CAPABILITIES},"clientInfo":{CLIENT_INFO},"#
        );
        Self {
            method: "initialize",
            name: None,
            capabilities: CAPABILITIES,
            params,
            events: 0,
            result: Expected::Handshake,
        }
    }

    pub fn list(tools: usize) -> Self {
        Self {
            method: "tools/list",
            name: None,
            capabilities: CAPABILITIES,
            params: String::new(),
            events: 0,
            result: Expected::Tools(tools),
        }
    }

    /// `context` is a further argument, which the tool does not use.
    pub fn echo(text: &str, context: Option<Value>) -> Self {
        let arguments = match context {
            Some(context) => json!({"context": context, "text": text}),
            None => json!({"text": text}),
        };
        Self::tool("echo", &arguments, 0, text)
    }

    /// For the demo's `--large-schema`.
    pub fn checked_echo(text: &str, context: &Value) -> Self {
        Self::tool(
            "checked_echo",
            &json!({"context": context, "text": text}),
            0,
            text,
        )
    }

    /// A call that becomes a task, which ends at once.
    pub fn task() -> Self {
        Self {
            capabilities: TASK_CAPABILITIES,
            ..Self::tool("slow_compute", &json!({}), 0, "slept for 0 s")
        }
    }

    /// Asks for the task that this call has become.
    pub fn get_task(&self, id: &str) -> Self {
        Self {
            method: "tasks/get",
            name: Some(id.into()),
            params: format!(r#""taskId":"{id}","#),
            result: self.result.clone(),
            ..*self
        }
    }

    pub fn count(n: u32, interval_ms: u32) -> Self {
        Self::tool(
            "count",
            &json!({"n": n, "interval_ms": interval_ms}),
            n,
            &format!("counted {n}"),
        )
    }

    pub fn announce() -> Self {
        Self::tool("test_trigger_tool_change", &json!({}), 0, "announced")
    }

    fn tool(name: &'static str, arguments: &Value, events: u32, text: &str) -> Self {
        let params = format!(r#""name":"{name}","arguments":{arguments},"#);
        let result = Expected::Text(json!(text).to_string());
        Self {
            method: "tools/call",
            name: Some(name.into()),
            capabilities: CAPABILITIES,
            params,
            events,
            result,
        }
    }
}

/// Follows the messages that answer one call, whose ID is also its progress token.
pub struct Check<'a> {
    call: &'a Call,
    id: u64,
    events: u32,
    pub answered: bool,
}

#[derive(Deserialize)]
struct Message<'a> {
    jsonrpc: &'a str,
    id: Option<u64>,
    method: Option<&'a str>,
    params: Option<Progress>,
    #[serde(borrow)]
    result: Option<Outcome<'a>>,
}

#[derive(Deserialize, PartialEq)]
#[serde(rename_all = "camelCase")]
struct Progress {
    progress_token: u64,
    progress: f64,
    total: f64,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct Outcome<'a> {
    #[serde(borrow)]
    content: Option<[Content<'a>; 1]>,
    #[serde(borrow)]
    structured_content: Option<Data<'a>>,
    is_error: bool,
    protocol_version: &'a str,
    tools: Vec<&'a RawValue>,
}

#[derive(Deserialize)]
struct Content<'a> {
    #[serde(borrow)]
    text: &'a RawValue,
}

#[derive(Deserialize)]
struct Data<'a> {
    #[serde(borrow)]
    result: &'a RawValue,
}

impl<'a> Check<'a> {
    pub fn new(call: &'a Call, id: u64) -> Self {
        Self {
            call,
            id,
            events: 0,
            answered: false,
        }
    }

    /// For a stream that is resumed with its last `behind` events to come.
    pub fn resumed(call: &'a Call, id: u64, behind: u32) -> Self {
        Self {
            events: call.events - behind,
            ..Self::new(call, id)
        }
    }

    pub fn message(&mut self, json: &[u8]) -> Result<()> {
        let verdict = match self.without_long_text(json) {
            Some(rest) => self.judge(&rest, &Expected::Text(STAND_IN.into())),
            None => self.judge(json, &self.call.result),
        };
        verdict.with_context(|| format!("wrong reply {}", excerpt(json)))
    }

    /// Replaces a long text that came back byte for byte. Parsing it would take longer than a server does.
    fn without_long_text(&self, json: &[u8]) -> Option<Vec<u8>> {
        let Expected::Text(text) = &self.call.result else {
            return None;
        };
        let (before, rest) = json.split_at(memchr::memmem::find(json, text.as_bytes().get(..64)?)?);
        Some(
            [
                before,
                STAND_IN.as_bytes(),
                rest.strip_prefix(text.as_bytes())?,
            ]
            .concat(),
        )
    }

    fn judge(&mut self, json: &[u8], expected: &Expected) -> Result<()> {
        let message: Message = serde_json::from_str(str::from_utf8(json)?)?;
        ensure!(message.jsonrpc == "2.0", "not JSON-RPC 2.0");
        ensure!(!self.answered, "a message after the response");
        if message.method == Some("notifications/progress") {
            self.events += 1;
            let (progress, total) = (self.events.into(), self.call.events.into());
            let expected = Progress {
                progress_token: self.id,
                progress,
                total,
            };
            ensure!(
                message.params == Some(expected),
                "expected progress {progress} of {total}"
            );
            return Ok(());
        }
        let Some(result) = message.result.filter(|result| !result.is_error) else {
            bail!("not a success")
        };
        ensure!(message.id == Some(self.id), "expected the ID {}", self.id);
        ensure!(
            self.events == self.call.events,
            "{} of {} events arrived",
            self.events,
            self.call.events
        );
        match expected {
            Expected::Handshake => ensure!(
                result.protocol_version == SESSION_VERSION,
                "another version"
            ),
            Expected::Tools(count) => {
                ensure!(result.tools.len() == *count, "expected {count} tools")
            }
            Expected::Text(expected) => {
                let [Content { text }] = result.content.context("no content")?;
                // litemcp's tools return only data, which it also writes into the content as JSON.
                let text = result.structured_content.map_or(text, |data| data.result);
                let decode = serde_json::from_str::<String>;
                ensure!(
                    text.get() == expected || decode(text.get())? == decode(expected)?,
                    "another text"
                );
            }
        }
        self.answered = true;
        Ok(())
    }
}

/// Checks a message that [`Call::announce`] brought about.
pub fn check_announcement(json: &[u8]) -> Result<()> {
    #[derive(Deserialize, PartialEq)]
    struct Notification<'a> {
        jsonrpc: &'a str,
        method: &'a str,
    }
    let expected = Notification {
        jsonrpc: "2.0",
        method: "notifications/tools/list_changed",
    };
    ensure!(
        serde_json::from_slice(json).ok() == Some(expected),
        "wrong notification {}",
        excerpt(json)
    );
    Ok(())
}

/// The start of a body, for an error message.
pub fn excerpt(body: &[u8]) -> String {
    format!(
        "`{}`",
        String::from_utf8_lossy(&body[..body.len().min(300)]).escape_debug()
    )
}

#[cfg(test)]
mod tests {
    use super::*;

    fn accepts(call: &Call, messages: &[String]) -> bool {
        let mut check = Check::new(call, 7);
        messages
            .iter()
            .all(|message| check.message(message.as_bytes()).is_ok())
            && check.answered
    }

    fn result(id: u64, text: &str) -> String {
        format!(
            r#"{{"jsonrpc":"2.0","id":{id},"result":{{"content":[{{"type":"text","text":"{text}"}}]}}}}"#
        )
    }

    fn progress(step: u32) -> String {
        let params = json!({"progressToken": 7, "progress": step, "total": 2.0});
        json!({"jsonrpc": "2.0", "method": "notifications/progress", "params": params}).to_string()
    }

    #[test]
    fn an_echo_needs_its_id_and_its_text_in_any_escaping() {
        let echo = Call::echo("a/b", None);
        assert!(accepts(&echo, &[result(7, "a/b")]));
        assert!(accepts(&echo, &[result(7, r"a\/b")]));
        assert!(!accepts(&echo, &[result(7, "a/c")]));
        assert!(!accepts(&echo, &[result(8, "a/b")]));
        assert!(!accepts(&echo, &[result(7, "a/b"), result(7, "a/b")]));
        assert!(!accepts(
            &echo,
            &[r#"{"jsonrpc":"2.0","id":7,"error":{"code":-32603}}"#.into()]
        ));
    }

    #[test]
    fn a_long_echo_is_checked_to_its_last_byte() {
        let start = "x".repeat(100);
        let echo = Call::echo(&format!("{start}/"), None);
        assert!(accepts(&echo, &[result(7, &format!("{start}/"))]));
        assert!(accepts(&echo, &[result(7, &format!(r"{start}\/"))]));
        assert!(!accepts(&echo, &[result(7, &format!("{start}?"))]));
        assert!(!accepts(&echo, &[result(7, STAND_IN.trim_matches('"'))]));
    }

    #[test]
    fn a_count_needs_every_event_once_and_in_order() {
        let (count, done) = (Call::count(2, 0), || result(7, "counted 2"));
        assert!(accepts(&count, &[progress(1), progress(2), done()]));
        assert!(!accepts(&count, &[progress(1), done()]));
        assert!(!accepts(&count, &[progress(2), progress(1), done()]));
        assert!(!accepts(&count, &[progress(1), progress(1), done()]));
        assert!(!accepts(&count, &[progress(1), progress(2)]));
    }
}
