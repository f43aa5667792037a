//! One call through a server, with byte strings in place of a socket.

use mcp_session_core::Time;
use mcp_session_core::server::{Action, Caller, Config, Event, Reply, Response, Server};

fn main() -> Result<(), Box<dyn std::error::Error>> {
    let seed = [7; 32]; // from the operating system, outside a test
    let mut server = Server::new(Config::new("example", "1.0.0"), seed);
    let now = Time::EPOCH;

    let body = r#"{"jsonrpc":"2.0","id":1,"method":"tools/call","params":{"name":"greet"}}"#;
    let head = "POST /mcp HTTP/1.1\r\nHost: localhost\r\nContent-Type: application/json";
    let request = format!("{head}\r\nContent-Length: {}\r\n\r\n{body}", body.len());
    let connection = server.handle_accept(now, None);
    server.handle_input(now, connection, request.as_bytes());

    let mut socket = Vec::new();
    while let Some(action) = server.poll(now) {
        match action {
            Action::Authenticate(id, _head) => server.identify(now, id, Caller::default()),
            Action::OtherPath(id, ..) => server.answer(now, id, Response::new(404)),
            Action::Event(Event::Call(call)) => {
                server.respond(now, &call, Ok(Reply::text("hello")))?
            }
            Action::Write(id) => {
                let len = server.output(id).len();
                socket.extend_from_slice(server.output(id));
                server.handle_written(now, id, len);
            }
            _ => {}
        }
    }
    // Now wait for a socket, or for `server.deadline()`, and go round again.
    assert!(socket.ends_with(br#""result":{"content":[{"type":"text","text":"hello"}]}}"#));
    Ok(())
}
