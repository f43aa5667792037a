//! The I/O floor: tokio splicing bytes of each request into a canned reply, with one read and one write.
//!
//! This is no MCP server. It checks nothing, decodes no JSON, and knows only the harness's requests.

use std::{
    io::{self, Write},
    sync::{Arc, Mutex},
    time::Duration,
};

use memchr::memmem::{find, rfind};
use tokio::{
    io::{AsyncReadExt, AsyncWriteExt},
    net::TcpStream,
};

const ACCEPTED: &[u8] = b"HTTP/1.1 202 Accepted\r\ncontent-length: 0\r\n\r\n";
const JSON: &[u8] = b"HTTP/1.1 200 OK\r\ncontent-type: application/json\r\n";
const SSE: &[u8] = b"HTTP/1.1 200 OK\r\ncontent-type: text/event-stream\r\n";
const SESSION: &[u8] = b"mcp-session-id: 0123456789abcdef0123456789abcdef\r\n";

/// The HTTP+SSE streams, by session ID.
static STREAMS: Mutex<Vec<Arc<tokio::sync::Mutex<TcpStream>>>> = Mutex::new(Vec::new());
/// The sessions' GET streams, which keep nothing but their sockets.
static LISTENERS: tokio::sync::Mutex<Vec<TcpStream>> = tokio::sync::Mutex::const_new(Vec::new());

fn main() -> io::Result<()> {
    let options = launch::Options::from_args();
    let tools = options
        .tools()?
        .unwrap_or_else(|| "[]".into())
        .leak()
        .as_bytes();
    options.serve(move |socket| answer(socket, tools))
}

/// Answers requests until the connection ends or becomes a GET stream.
async fn answer(mut socket: TcpStream, tools: &[u8]) -> io::Result<()> {
    let (mut input, mut body, mut output) = (Vec::with_capacity(8192), Vec::new(), Vec::new());
    let mut digits = itoa::Buffer::new();
    while let Some(head_len) = read_request(&mut socket, &mut input).await? {
        let (head, request) = input.split_at(head_len);
        if head.starts_with(b"GET") {
            let opening = [SSE, b"\r\n"].concat();
            socket.write_all(&opening).await?;
            if find(head, b"Mcp-Session-Id").is_some() {
                LISTENERS.lock().await.push(socket);
                return Ok(());
            }
            return open_legacy_stream(socket).await;
        }
        body.clear();
        output.clear();
        let reply_head = reply(request, tools, &mut body).await;
        if body.is_empty() {
            socket.write_all(ACCEPTED).await?;
        } else if let Some(session) = head.strip_prefix(b"POST /mcp?sessionId=") {
            socket.write_all(ACCEPTED).await?;
            put(&mut output, &[b"data: ", &body, b"\n\n"]);
            let stream = STREAMS.lock().expect("no holder panics")[number(session)].clone();
            stream.lock().await.write_all(&output).await?;
        } else {
            put(&mut output, reply_head);
            put(
                &mut output,
                &[
                    b"content-length: ",
                    digits.format(body.len()).as_bytes(),
                    b"\r\n\r\n",
                ],
            );
            socket
                .write_all_buf(&mut bytes::Buf::chain(&output[..], &body[..]))
                .await?;
        }
    }
    Ok(())
}

async fn open_legacy_stream(socket: TcpStream) -> io::Result<()> {
    let stream = Arc::new(tokio::sync::Mutex::new(socket));
    let mut event = Vec::new();
    {
        let mut streams = STREAMS.lock().expect("no holder panics");
        write!(
            event,
            "event: endpoint\ndata: /mcp?sessionId={}\n\n",
            streams.len()
        )?;
        streams.push(stream.clone());
    }
    stream.lock().await.write_all(&event).await
}

/// Reads one whole request into `input` and returns the length of its head.
async fn read_request(socket: &mut TcpStream, input: &mut Vec<u8>) -> io::Result<Option<usize>> {
    input.clear();
    while socket.read_buf(input).await? > 0 {
        if let Some(end) = find(input, b"\r\n\r\n")
            && input.len() >= end + 4 + number(after(&input[..end], b"Content-Length: "))
        {
            return Ok(Some(end + 4));
        }
    }
    Ok(None)
}

/// Writes the body that answers `request`, if any, and returns the start of its head.
async fn reply(request: &[u8], tools: &[u8], body: &mut Vec<u8>) -> &'static [&'static [u8]] {
    let Some(at) = rfind(request, br#""id":"#) else {
        return &[];
    };
    let id = &request[at + 5..request.len() - 1];
    let respond = |body: &mut Vec<u8>, result: &[&[u8]]| {
        put(body, &[br#"{"jsonrpc":"2.0","id":"#, id, br#","result":"#]);
        put(body, result);
        body.push(b'}');
    };
    let (text_start, text_end) = (br#"{"content":[{"type":"text","text":"#, b"}]}");
    if request.starts_with(br#"{"method":"initialize""#) {
        respond(
            body,
            &[br#"{"protocolVersion":"2025-11-25","capabilities":{"tools":{}}}"#],
        );
        return &[JSON, SESSION];
    }
    if request.starts_with(br#"{"method":"tools/list""#) {
        respond(body, &[br#"{"tools":"#, tools, b"}"]);
        return &[JSON];
    }
    let arguments = &request[..rfind(request, br#"},"_meta""#).unwrap_or(0)];
    if arguments.starts_with(br#"{"method":"tools/call","params":{"name":"echo""#) {
        respond(
            body,
            &[text_start, after(arguments, br#""text":"#), text_end],
        );
        return &[JSON];
    }
    if arguments
        .starts_with(br#"{"method":"tools/call","params":{"name":"test_trigger_tool_change""#)
    {
        let event =
            b"data: {\"jsonrpc\":\"2.0\",\"method\":\"notifications/tools/list_changed\"}\n\n";
        for listener in LISTENERS.lock().await.iter_mut() {
            // The harness notices a stream that it is not told on.
            let _ = listener.write_all(event).await;
        }
        respond(body, &[text_start, b"\"announced\"", text_end]);
        return &[JSON];
    }
    let (n, interval) = (
        number(after(arguments, br#""n":"#)),
        number(after(arguments, br#"_ms":"#)),
    );
    let (mut step_digits, mut total_digits) = (itoa::Buffer::new(), itoa::Buffer::new());
    let total = total_digits.format(n).as_bytes();
    for step in 1..=n {
        if interval > 0 {
            tokio::time::sleep(Duration::from_millis(interval as u64)).await;
        }
        let start = br#"data: {"jsonrpc":"2.0","method":"notifications/progress","params":{"progressToken":"#;
        let step = step_digits.format(step).as_bytes();
        put(
            body,
            &[
                start,
                id,
                br#","progress":"#,
                step,
                br#","total":"#,
                total,
                b"}}\n\n",
            ],
        );
    }
    put(body, &[b"data: "]);
    respond(body, &[text_start, b"\"counted ", total, b"\"", text_end]);
    put(body, &[b"\n\n"]);
    &[SSE]
}

fn put(buffer: &mut Vec<u8>, parts: &[&[u8]]) {
    parts.iter().for_each(|part| buffer.extend_from_slice(part));
}

/// What follows the first `marker`; nothing if there is none.
fn after<'a>(bytes: &'a [u8], marker: &[u8]) -> &'a [u8] {
    find(bytes, marker).map_or(&[], |at| &bytes[at + marker.len()..])
}

/// The decimal number that `bytes` starts with, or zero.
fn number(bytes: &[u8]) -> usize {
    bytes
        .iter()
        .take_while(|byte| byte.is_ascii_digit())
        .fold(0, |sum, digit| sum * 10 + usize::from(digit - b'0'))
}
