//! An MCP client on one keep-alive connection. It sends the headers of a client on Node.js.

use std::{io::Write, net::SocketAddr};

use anyhow::{Context, Result, ensure};
use serde_json::{Value, json};

use crate::{
    call::{CLIENT_INFO, Call, Check, SESSION_VERSION, check_announcement, excerpt},
    http::{Connection, Head},
    sse::Events,
};

const STATELESS_VERSION: &str = "2026-07-28";
const COMMON_HEADERS: &str = "Connection: keep-alive\r\nAccept-Language: *\r\nSec-Fetch-Mode: cors\r\n\
                              User-Agent: node\r\nAccept-Encoding: gzip, deflate\r\n";

/// Where a request belongs.
#[derive(Clone, Copy)]
pub enum Scope<'a> {
    /// Nowhere: revision 2026-07-28.
    Stateless,
    /// To a session that it opens.
    Opening,
    /// To this session of Streamable HTTP.
    Session(&'a str),
    /// To the client's own HTTP+SSE stream.
    Legacy,
}

/// A place in the stream of a finished call.
pub struct Cursor {
    call_id: u64,
    event_id: String,
    /// How many events follow it, before the result.
    behind: u32,
}

pub struct Client {
    address: SocketAddr,
    connection: Connection,
    legacy_stream: Option<Connection>,
    path: String,
    /// The headers that every request carries.
    headers: String,
    next_id: u64,
    request: Vec<u8>,
    body: Vec<u8>,
    events: Events,
}

impl Client {
    pub async fn connect(address: SocketAddr, extra_headers: &str) -> Result<Self> {
        Ok(Self {
            address,
            connection: Connection::open(address).await?,
            legacy_stream: None,
            path: "/mcp".into(),
            headers: format!("Host: {address}\r\n{COMMON_HEADERS}{extra_headers}"),
            next_id: 0,
            request: Vec::new(),
            body: Vec::new(),
            events: Events::default(),
        })
    }

    /// Shakes hands over Streamable HTTP and returns the session's ID.
    pub async fn open_session(&mut self, initialize: &Call) -> Result<String> {
        let session = self
            .call(Scope::Opening, initialize)
            .await?
            .session
            .context("no session ID")?;
        self.initialized(Scope::Session(&session)).await?;
        Ok(session)
    }

    /// Shakes hands over HTTP+SSE.
    pub async fn open_legacy_session(&mut self, initialize: &Call) -> Result<()> {
        let mut stream = self.listen(Scope::Opening).await?;
        let mut endpoint = Vec::new();
        while endpoint.is_empty() {
            ensure!(
                stream.read_body(&mut self.events.input).await?,
                "no endpoint event"
            );
            self.events.drain(|data| Ok(endpoint.write_all(data)?))?;
        }
        self.path = String::from_utf8(endpoint)?;
        self.legacy_stream = Some(stream);
        self.call(Scope::Opening, initialize).await?;
        self.initialized(Scope::Legacy).await
    }

    pub async fn end_session(&mut self, session: &str) -> Result<()> {
        self.start_request("DELETE", Scope::Session(session));
        self.request.extend_from_slice(b"Accept: */*\r\n\r\n");
        let head = self.connection.request(&self.request).await?;
        self.read_plain_body(&head, &[200, 202, 204]).await
    }

    /// Opens a GET stream on a connection of its own.
    pub async fn listen(&mut self, scope: Scope<'_>) -> Result<Connection> {
        self.start_request("GET", scope);
        self.request
            .extend_from_slice(b"Accept: text/event-stream\r\n\r\n");
        let mut stream = Connection::open(self.address).await?;
        let head = stream.request(&self.request).await?;
        ensure!(
            head.status == 200 && head.is_event_stream,
            "GET got status {} and no stream",
            head.status
        );
        Ok(stream)
    }

    /// Reads one announcement, and no more, from a stream of [`Self::listen`].
    pub async fn hear(&mut self, stream: &mut Connection) -> Result<()> {
        let mut heard = 0;
        while heard == 0 || !self.events.input.is_empty() {
            ensure!(
                stream.read_body(&mut self.events.input).await?,
                "a GET stream ended"
            );
            self.events
                .drain(|message| check_announcement(message).map(|()| heard += 1))?;
        }
        ensure!(heard == 1, "{heard} notifications for one change");
        Ok(())
    }

    /// Makes the call, and returns the place from which its last `behind` events follow.
    pub async fn call_to_resume(
        &mut self,
        session: &str,
        call: &Call,
        behind: u32,
    ) -> Result<Cursor> {
        let call_id = self.next_id;
        self.events.ids = Some(Vec::new());
        self.call(Scope::Session(session), call).await?;
        // The last ID is the result's.
        let event_id = self
            .events
            .ids
            .take()
            .into_iter()
            .flatten()
            .nth_back(behind as usize + 1);
        Ok(Cursor {
            call_id,
            event_id: event_id.context("too few event IDs")?,
            behind,
        })
    }

    /// Resumes the call's stream, and checks all that is replayed.
    pub async fn resume(&mut self, session: &str, call: &Call, cursor: &Cursor) -> Result<()> {
        self.start_request("GET", Scope::Session(session));
        put(
            &mut self.request,
            &[
                "Accept: text/event-stream\r\nLast-Event-ID: ",
                &cursor.event_id,
                "\r\n\r\n",
            ],
        );
        let head = self.connection.request(&self.request).await?;
        ensure!(
            head.status == 200 && head.is_event_stream,
            "a resume got status {}",
            head.status
        );
        let mut check = Check::resumed(call, cursor.call_id, cursor.behind);
        while self.connection.read_body(&mut self.events.input).await? {
            self.events.drain(|message| check.message(message))?;
        }
        ensure!(check.answered, "the replay ended without a response");
        Ok(())
    }

    /// Makes the call and checks all that answers it.
    pub async fn call(&mut self, scope: Scope<'_>, call: &Call) -> Result<Head> {
        let mut check = Check::new(call, self.next_id);
        self.call_with(scope, call, |message| {
            check.message(message).map(|()| check.answered)
        })
        .await
    }

    /// Makes a call that becomes a task, asks for the task until it has ended, and checks its result.
    pub async fn run_task(&mut self, call: &Call) -> Result<()> {
        let mut task = self.result_of(call).await?;
        let get = call.get_task(task["taskId"].as_str().context("no task")?);
        while task["result"].is_null() {
            task = self.result_of(&get).await?;
            ensure!(
                task["status"] == "working" || task["status"] == "completed",
                "the task is {task}"
            );
        }
        let response = json!({"jsonrpc": "2.0", "id": 0, "result": task["result"]});
        Check::new(call, 0).message(response.to_string().as_bytes())
    }

    /// Makes a stateless call that sends no events, and returns its result unchecked.
    pub async fn result_of(&mut self, call: &Call) -> Result<Value> {
        let mut response = Value::Null;
        let keep = |message: &[u8]| {
            response = serde_json::from_slice(message)?;
            Ok(true)
        };
        self.call_with(Scope::Stateless, call, keep).await?;
        ensure!(response["result"].is_object(), "no result in {response}");
        Ok(response["result"].take())
    }

    /// Makes the call and passes each message to `each`, which says whether that was the response.
    async fn call_with(
        &mut self,
        scope: Scope<'_>,
        call: &Call,
        mut each: impl FnMut(&[u8]) -> Result<bool>,
    ) -> Result<Head> {
        self.write_call(scope, call)?;
        let head = self.post().await?;
        let mut answered = false;
        if self.legacy_stream.is_some() {
            self.read_plain_body(&head, &[202]).await?;
        } else if head.status != 200 || !head.is_event_stream {
            self.read_plain_body(&head, &[200]).await?;
            answered = each(&self.body)?;
        }
        // A session's one stream goes on after the response. A call's own stream is read to its end.
        let shared = self.legacy_stream.is_some();
        let stream = self.legacy_stream.as_mut().unwrap_or(&mut self.connection);
        while !(shared && answered) && stream.read_body(&mut self.events.input).await? {
            self.events
                .drain(|message| each(message).map(|last| answered = last))?;
        }
        ensure!(answered, "the reply ended without a response");
        Ok(head)
    }

    async fn initialized(&mut self, scope: Scope<'_>) -> Result<()> {
        self.start_request("POST", scope);
        self.body
            .extend_from_slice(br#"{"method":"notifications/initialized","jsonrpc":"2.0"}"#);
        let head = self.post().await?;
        self.read_plain_body(&head, &[202]).await
    }

    fn start_request(&mut self, method: &str, scope: Scope<'_>) {
        self.request.clear();
        self.body.clear();
        let version = "MCP-Protocol-Version: ";
        put(
            &mut self.request,
            &[method, " ", &self.path, " HTTP/1.1\r\n", &self.headers],
        );
        let scoped: &[&str] = match scope {
            Scope::Opening => &[],
            Scope::Stateless => &[version, STATELESS_VERSION, "\r\n"],
            Scope::Legacy => &[version, SESSION_VERSION, "\r\n"],
            Scope::Session(id) => &[version, SESSION_VERSION, "\r\nMcp-Session-Id: ", id, "\r\n"],
        };
        put(&mut self.request, scoped);
    }

    fn write_call(&mut self, scope: Scope<'_>, call: &Call) -> Result<()> {
        self.start_request("POST", scope);
        let id = self.next_id;
        self.next_id += 1;
        put(
            &mut self.body,
            &[
                r#"{"method":""#,
                call.method,
                r#"","params":{"#,
                &call.params,
            ],
        );
        write!(self.body, r#""_meta":{{"progressToken":{id}"#)?;
        if let Scope::Stateless = scope {
            put(&mut self.request, &["Mcp-Method: ", call.method, "\r\n"]);
            if let Some(name) = &call.name {
                put(&mut self.request, &["Mcp-Name: ", name, "\r\n"]);
            }
            let key = r#","io.modelcontextprotocol/"#;
            put(
                &mut self.body,
                &[key, r#"protocolVersion":""#, STATELESS_VERSION, "\""],
            );
            put(&mut self.body, &[key, r#"clientInfo":"#, CLIENT_INFO]);
            put(
                &mut self.body,
                &[key, r#"clientCapabilities":"#, call.capabilities],
            );
        }
        Ok(write!(self.body, r#"}}}},"jsonrpc":"2.0","id":{id}}}"#)?)
    }

    async fn post(&mut self) -> Result<Head> {
        let media =
            "Accept: application/json, text/event-stream\r\nContent-Type: application/json\r\n";
        write!(
            self.request,
            "{media}Content-Length: {}\r\n\r\n",
            self.body.len()
        )?;
        self.request.extend_from_slice(&self.body);
        self.connection.request(&self.request).await
    }

    async fn read_plain_body(&mut self, head: &Head, statuses: &[u16]) -> Result<()> {
        self.body.clear();
        while self.connection.read_body(&mut self.body).await? {}
        ensure!(
            statuses.contains(&head.status),
            "status {} {}",
            head.status,
            excerpt(&self.body)
        );
        Ok(())
    }
}

fn put(buffer: &mut Vec<u8>, parts: &[&str]) {
    parts
        .iter()
        .for_each(|part| buffer.extend_from_slice(part.as_bytes()));
}
