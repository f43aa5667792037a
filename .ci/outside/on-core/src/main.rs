//! The simplest loop on the bare core: it tries every socket each millisecond.

use std::io::{self, ErrorKind, Read, Write};
use std::net::{Shutdown, TcpListener, TcpStream};
use std::time::{Duration, Instant};

use mcp_session_core::server::{
    Action, Call, Caller, Config, Event, Progress, Reply, Response, Server,
};
use mcp_session_core::{RpcError, Time, json};

fn main() -> io::Result<()> {
    let (mut config, mut seed) = (Config::new("counter", "1.0.0"), [0; 32]);
    config.capabilities.insert("tools".into(), json!({}));
    getrandom::fill(&mut seed).map_err(io::Error::other)?;
    let (mut server, started) = (Server::new(config, seed), Instant::now());

    let listener = TcpListener::bind("127.0.0.1:0")?;
    listener.set_nonblocking(true)?;
    println!("listening on http://{}/mcp", listener.local_addr()?);
    let mut sockets = std::collections::HashMap::<_, TcpStream>::new();
    let mut buffer = [0; 4096];
    loop {
        let now = Time::EPOCH + started.elapsed();
        if server.can_accept()
            && let Ok((socket, peer)) = listener.accept()
        {
            socket.set_nonblocking(true)?;
            sockets.insert(server.handle_accept(now, Some(peer)), socket);
        }
        for (&id, socket) in &mut sockets {
            if let Ok(len @ 1..) = socket.write(server.output(id)) {
                server.handle_written(now, id, len);
            }
            match server.wants_input(id).then(|| socket.read(&mut buffer)) {
                Some(Ok(len @ 1..)) => server.handle_input(now, id, &buffer[..len]),
                Some(Err(error)) if error.kind() == ErrorKind::WouldBlock => {}
                Some(_) => server.handle_close(now, id),
                None => {}
            }
        }
        while let Some(action) = server.poll(now) {
            match action {
                Action::CloseWrite(id) => _ = sockets[&id].shutdown(Shutdown::Write),
                Action::Close(id) => _ = sockets.remove(&id),
                Action::Authenticate(id, head) => match head.bearer_token() {
                    Some("secret") => server.identify(now, id, Caller::new("alice")),
                    _ => server.answer(
                        now,
                        id,
                        Response::new(401).header("www-authenticate", "Bearer"),
                    ),
                },
                Action::OtherPath(id, ..) => server.answer(now, id, Response::new(404)),
                Action::Event(Event::Call(call)) => {
                    let reply = count(&mut server, now, &call);
                    _ = server.respond(now, &call, reply);
                }
                _ => {}
            }
        }
        std::thread::sleep(Duration::from_millis(1));
    }
}

fn count(server: &mut Server, now: Time, call: &Call) -> Result<Reply, RpcError> {
    if call.method() != "tools/call" {
        return Err(RpcError::method_not_found(call.method()));
    }
    let n: u32 = call
        .arguments()
        .get("n")
        .ok_or(RpcError::invalid_params("no n"))?
        .parse()
        .map_err(RpcError::invalid_params)?;
    for step in 1..=n {
        server.progress(now, call, Progress::new(step).of(n))?;
    }
    Ok(Reply::text(format!(
        "{n} for {}",
        call.principal().unwrap_or("nobody")
    )))
}
