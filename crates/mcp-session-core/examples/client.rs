//! Calls a tool over plain HTTP, on the core alone. The host has a thread for each connection.
//!
//! `cargo run -p mcp-session-core --example client -- http://127.0.0.1:8808/mcp echo '{"text": "hello"}'`
#![allow(
    clippy::disallowed_types,
    clippy::disallowed_methods,
    reason = "a host owns the clock and sockets"
)]

use std::collections::BTreeMap;
use std::error::Error;
use std::io::{self, Read, Write};
use std::net::{Shutdown, TcpStream};
use std::sync::mpsc::{self, Sender};
use std::time::SystemTime;

use mcp_session_core::client::{Client, Config, ConnectionId, Io, Output, Reply, Request};
use mcp_session_core::{Json, RpcError, Time};

fn main() -> Result<(), Box<dyn Error>> {
    let arguments: Vec<_> = std::env::args().skip(1).collect();
    let [url, tool, json] = &arguments[..] else {
        return Err("usage: client URL TOOL ARGUMENTS".into());
    };
    println!("{}", call(url, Request::tool(tool, Json::new(json)?))?);
    Ok(())
}

/// What a connection's thread tells the main loop.
enum News {
    Connected(TcpStream),
    Data(Vec<u8>),
    Closed(Option<String>),
}

pub(crate) fn call(url: &str, request: Request) -> Result<Reply, Box<dyn Error>> {
    let mut seed = [0; 32];
    getrandom::fill(&mut seed).map_err(|error| error.to_string())?;
    let mut client = Client::new(url, Config::default(), seed, now())?;
    // The call waits for the handshake.
    client.call(request, now());

    let (sender, receiver) = mpsc::channel();
    let mut sockets = BTreeMap::<ConnectionId, TcpStream>::new();
    let mut outcome = None;
    loop {
        // First, take what the core has for the application.
        while let Some(output) = client.poll_output() {
            match output {
                Output::Finished(_, finished) => {
                    outcome = Some(finished);
                    client.close(now());
                }
                Output::Request(id, request) => {
                    let refusal = RpcError::method_not_found(request.method());
                    client.respond(id, Err(refusal), now());
                }
                Output::Closed(_) => return Ok(outcome.ok_or("the call has no outcome")??),
                _ => {}
            }
        }

        // Second, do what it asks of the network. A write that fails shows up as the connection's end.
        while let Some(io) = client.poll_io() {
            match io {
                Io::Connect(id) => connect(id, client.origin().to_string(), sender.clone()),
                Io::Send(id, bytes) => {
                    if let Some(socket) = sockets.get_mut(&id) {
                        let _ = socket.write_all(&bytes);
                    }
                }
                Io::Close(id) => {
                    if let Some(socket) = sockets.remove(&id) {
                        let _ = socket.shutdown(Shutdown::Both);
                    }
                }
            }
        }

        // Third, wait for the network or for its deadline.
        let wait = client.deadline().unwrap_or(Time::NEVER) - now();
        match receiver.recv_timeout(wait) {
            Ok((id, News::Connected(socket))) => {
                sockets.insert(id, socket);
                client.handle_connected(id, now());
            }
            Ok((id, News::Data(bytes))) => client.handle_data(id, &bytes, now()),
            Ok((id, News::Closed(fault))) => client.handle_closed(id, fault.as_deref(), now()),
            Err(_) => client.handle_timeout(now()),
        }
    }
}

fn connect(id: ConnectionId, address: String, sender: Sender<(ConnectionId, News)>) {
    std::thread::spawn(move || {
        let tell = |news| drop(sender.send((id, news)));
        let ended = read_to_end(&address, tell);
        tell(News::Closed(ended.err().map(|error| error.to_string())));
    });
}

fn read_to_end(address: &str, tell: impl Fn(News)) -> io::Result<()> {
    let mut socket = TcpStream::connect(address)?;
    tell(News::Connected(socket.try_clone()?));
    let mut buffer = [0; 16 << 10];
    loop {
        match socket.read(&mut buffer)? {
            0 => return Ok(()),
            len => tell(News::Data(buffer[..len].to_vec())),
        }
    }
}

fn now() -> Time {
    Time::EPOCH + SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default()
}
