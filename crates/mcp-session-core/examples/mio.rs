//! Every HTTP dialect from one `mio` loop, on the core alone. `docs/custom-runtime.md` walks through it.
#![allow(
    clippy::disallowed_types,
    clippy::disallowed_methods,
    reason = "a host owns the clock and sockets"
)]

use std::collections::BTreeMap;
use std::io::{self, ErrorKind, Read, Write};
use std::net::Shutdown;
use std::time::{Duration, Instant, SystemTime};

use mcp_session_core::server::{
    Action, Call, Caller, Config, ConnectionId, Event, Progress, Reply, Response, SendError, Server,
};
use mcp_session_core::{LogLevel, RpcError, Time, json};
use mio::net::{TcpListener, TcpStream};
use mio::{Events, Interest, Poll, Token};

const LISTENER: Token = Token(usize::MAX);

fn main() -> io::Result<()> {
    let listener =
        std::net::TcpListener::bind(std::env::args().nth(1).unwrap_or("127.0.0.1:8808".into()))?;
    println!("listening on http://{}/mcp", listener.local_addr()?);
    serve(listener)
}

pub(crate) fn serve(listener: std::net::TcpListener) -> io::Result<()> {
    let (mut config, mut seed) = (Config::new("mio", "1.0.0"), [0; 32]);
    config.capabilities.insert("tools".into(), json!({}));
    getrandom::fill(&mut seed).expect("the operating system has entropy");
    let mut server = Server::new(config, seed);
    let (started, epoch) = (
        Instant::now(),
        Time::EPOCH + SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default(),
    );

    listener.set_nonblocking(true)?;
    let (mut listener, mut poll) = (TcpListener::from_std(listener), Poll::new()?);
    poll.registry()
        .register(&mut listener, LISTENER, Interest::READABLE)?;
    let (mut events, mut buffer) = (Events::with_capacity(1024), vec![0; 64 * 1024]);
    let mut sockets = BTreeMap::<ConnectionId, TcpStream>::new();
    // mio reports only changes, so a socket stays here until a read would block.
    let mut readable = Vec::<ConnectionId>::new();
    let mut jobs = Vec::<Job>::new();

    loop {
        let now = epoch + started.elapsed();
        for event in events.iter().filter(|event| event.token() != LISTENER) {
            let id = ConnectionId::from_bits(event.token().0 as u64);
            readable.extend((!readable.contains(&id)).then_some(id));
            write(&mut server, &mut sockets, now, id);
        }
        while let Some((mut socket, peer)) = server
            .can_accept()
            .then(|| listener.accept().ok())
            .flatten()
        {
            let (id, _) = (
                server.handle_accept(now, Some(peer)),
                socket.set_nodelay(true),
            );
            poll.registry().register(
                &mut socket,
                Token(id.to_bits() as usize),
                Interest::READABLE | Interest::WRITABLE,
            )?;
            sockets.insert(id, socket);
        }
        readable.retain(|&id| {
            let Some(socket) = sockets.get_mut(&id) else {
                return false;
            };
            match server.wants_input(id).then(|| socket.read(&mut buffer)) {
                Some(Err(error)) if error.kind() == ErrorKind::WouldBlock => return false,
                Some(Ok(0) | Err(_)) => _ = (server.handle_close(now, id), sockets.remove(&id)),
                Some(Ok(len)) => server.handle_input(now, id, &buffer[..len]),
                None => {}
            }
            true
        });
        jobs.retain_mut(|job| job.due > now || job.advance(&mut server, now));

        while let Some(action) = server.poll(now) {
            match action {
                Action::Write(id) => write(&mut server, &mut sockets, now, id),
                Action::CloseWrite(id) => {
                    _ = sockets
                        .get(&id)
                        .map(|socket| socket.shutdown(Shutdown::Write))
                }
                Action::Close(id) => _ = sockets.remove(&id),
                Action::Authenticate(id, _head) => server.identify(now, id, Caller::default()),
                Action::OtherPath(id, ..) => server.answer(now, id, Response::new(404)),
                Action::Event(Event::Call(call)) => jobs.extend(start(&mut server, now, call)),
                Action::Event(
                    Event::Writable(_) | Event::Cancelled(..) | Event::SessionEnded(..),
                ) => {
                    jobs.iter_mut()
                        .filter(|job| job.due == Time::NEVER)
                        .for_each(|job| job.due = now);
                }
                Action::Refused(refusal) => eprintln!("refused a request: {refusal}"),
                _ => {}
            }
        }

        let more_input = readable
            .iter()
            .any(|&id| server.wants_input(id))
            .then_some(now);
        let wake = jobs
            .iter()
            .map(|job| job.due)
            .chain(server.deadline())
            .chain(more_input)
            .min();
        match poll.poll(
            &mut events,
            wake.filter(|&wake| wake != Time::NEVER)
                .map(|wake| wake - now),
        ) {
            Err(error) if error.kind() != ErrorKind::Interrupted => return Err(error),
            _ => {}
        }
    }
}

/// A broken socket is also readable, so reading is what closes it.
fn write(
    server: &mut Server,
    sockets: &mut BTreeMap<ConnectionId, TcpStream>,
    now: Time,
    id: ConnectionId,
) {
    while let Some(socket) = sockets
        .get_mut(&id)
        .filter(|_| !server.output(id).is_empty())
    {
        let Ok(len @ 1..) = socket.write(server.output(id)) else {
            break;
        };
        server.handle_written(now, id, len);
    }
}

// The application: `count` reports progress from 1 to n, and `notify` logs as many after its call.

#[derive(Default, serde::Deserialize)]
#[serde(default)]
struct Series {
    n: u32,
    interval_ms: u32,
    pad: u16,
}

struct Job {
    call: Call,
    series: Series,
    sent: u32,
    /// `Time::NEVER` while its stream is full.
    due: Time,
}

fn start(server: &mut Server, now: Time, call: Call) -> Option<Job> {
    let tool = |name| json!({ "name": name, "inputSchema": { "type": "object" } });
    let job = |series| {
        Some(Job {
            call: call.clone(),
            series,
            sent: 0,
            due: now,
        })
    };
    let (reply, job) = match (
        call.method(),
        call.name().as_deref(),
        call.arguments().parse(),
    ) {
        ("tools/call", Some("count"), Ok(series)) => return job(series),
        ("tools/call", Some("notify"), Ok(series)) => (Ok(Reply::text("started")), job(series)),
        ("tools/call", ..) => (
            Err(RpcError::invalid_params("no such tool, or bad arguments")),
            None,
        ),
        ("tools/list", ..) => (
            Reply::json(&json!({ "tools": [tool("count"), tool("notify")] })),
            None,
        ),
        (other, ..) => (Err(RpcError::method_not_found(other)), None),
    };
    server.respond(now, &call, reply).ok().and(job)
}

impl Job {
    /// Sends the next message, and says whether to go on.
    fn advance(&mut self, server: &mut Server, now: Time) -> bool {
        let (
            Series {
                n,
                interval_ms,
                pad,
            },
            step,
        ) = (&self.series, self.sent.saturating_add(1));
        let sent = match self.call.name().as_deref() {
            _ if self.sent == *n => Err(SendError::Gone),
            Some("count") => server.progress(
                now,
                &self.call,
                Progress::new(step)
                    .of(*n)
                    .message(&"x".repeat((*pad).into())),
            ),
            _ => self.call.session_id().map_or(Err(SendError::Gone), |id| {
                server.log(now, id, LogLevel::Info, &step)
            }),
        };
        match sent {
            Ok(()) => {
                (self.sent, self.due) = (step, now + Duration::from_millis((*interval_ms).into()))
            }
            Err(SendError::Blocked) => self.due = Time::NEVER,
            Err(_) => {
                _ = server.respond(
                    now,
                    &self.call,
                    Ok(Reply::text(format!("counted {}", self.sent))),
                )
            }
        }
        matches!(sent, Ok(()) | Err(SendError::Blocked))
    }
}
