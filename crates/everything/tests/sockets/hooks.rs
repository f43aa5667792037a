//! An application's hook that is slow, or never returns, holds up nothing else.

use std::future::pending;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Arc, Mutex, mpsc};
use std::time::Duration;

use mcp_session_driver::{Builder, Caller, Reason, Response, SessionEvent};
use testkit::{Request, eventually, rpc};

use crate::host::{Host, builder};
use crate::on_hosts;

on_hosts!([tokio, smol, std, #[cfg(feature = "axum")] axum]:
    a_hook_that_never_returns_gets_its_client_a_refusal,
    a_disconnect_ends_the_wait_for_a_hook,
    a_hooks_429_counts_as_a_rate_limit,
    the_end_of_a_session_is_never_reported_before_its_opening,
);
on_hosts!([std]: a_hook_that_blocks_its_thread_gets_its_client_a_refusal);

/// Counts the hooks that are waiting.
#[derive(Clone, Default)]
struct Waiting(Arc<AtomicUsize>);

impl Waiting {
    fn count(&self) -> usize {
        self.0.load(Ordering::SeqCst)
    }

    async fn for_ever<T>(self) -> T {
        struct Leave(Waiting);
        impl Drop for Leave {
            fn drop(&mut self) {
                self.0.0.fetch_sub(1, Ordering::SeqCst);
            }
        }
        self.0.fetch_add(1, Ordering::SeqCst);
        let _leave = Leave(self);
        pending().await
    }
}

fn with_endless_hooks(hook_timeout: Duration, waiting: &Waiting) -> Builder {
    let (first, second) = (waiting.clone(), waiting.clone());
    builder(
        |config| config.limits.hook_timeout = hook_timeout,
        everything::router(),
    )
    .authenticate(move |_| first.for_ever())
    .other_paths(move |_, _| second.for_ever())
}

fn one_request_for_each_hook() -> [Request; 2] {
    [Request::post(&rpc::ping(1)), Request::get().to("/health")]
}

fn a_hook_that_never_returns_gets_its_client_a_refusal(host: Host) {
    let waiting = Waiting::default();
    let site = host.serve(with_endless_hooks(Duration::from_millis(50), &waiting).build());
    for request in one_request_for_each_hook() {
        site.fetch(request).assert_refused(503, "hook_timeout");
    }
    assert_eq!(site.server.stats().refusals[&Reason::HookTimeout], 2);
    eventually(|| waiting.count() == 0);
}

fn a_hook_that_blocks_its_thread_gets_its_client_a_refusal(host: Host) {
    let door = Arc::new(Mutex::new(()));
    let _closed = door.lock().unwrap();
    let same_door = door.clone();
    let server = builder(
        |config| config.limits.hook_timeout = Duration::from_millis(50),
        everything::router(),
    )
    .authenticate(async move |_| {
        drop(same_door.lock());
        Ok(Caller::default())
    });
    let site = host.serve(server.build());
    let refusal = site.fetch(Request::post(&rpc::ping(1)));
    refusal.assert_refused(503, "hook_timeout");
}

fn a_hooks_429_counts_as_a_rate_limit(host: Host) {
    let server =
        builder(|_| {}, everything::router()).authenticate(async |_| Err(Response::new(429)));
    let site = host.serve(server.build());
    assert_eq!(site.fetch(Request::post(&rpc::ping(1))).status, 429);
    let refusals = site.server.stats().refusals;
    assert_eq!(refusals, [(Reason::RateLimited, 1)].into());
}

fn a_disconnect_ends_the_wait_for_a_hook(host: Host) {
    let waiting = Waiting::default();
    let site = host.serve(with_endless_hooks(Duration::from_secs(3600), &waiting).build());
    for request in one_request_for_each_hook() {
        let wire = site.start(request);
        eventually(|| waiting.count() == 1);
        drop(wire);
        eventually(|| waiting.count() == 0 && site.server.stats().connections == 0);
    }
}

fn the_end_of_a_session_is_never_reported_before_its_opening(host: Host) {
    let (tell_opening, opening) = mpsc::channel();
    let (allow, allowed) = mpsc::channel::<()>();
    let allowed = Mutex::new(allowed);
    let (tell, heard) = mpsc::channel();
    let server = builder(|_| {}, everything::router()).on_session(move |event| match event {
        SessionEvent::Opened(info) => {
            tell_opening.send(info.id()).unwrap();
            allowed.lock().unwrap().recv().unwrap();
            tell.send("opened").unwrap();
        }
        _ => tell.send("ended").unwrap(),
    });
    let site = host.serve(server.build());

    let mut wire = site.start(Request::post(&rpc::initialize(rpc::LATEST)));
    if host == Host::std() {
        // There the connection gives up waiting for the hook, which carries on.
        wire.whole();
    }
    // Another thread ends the session while the hook is still being told of its opening.
    let session = opening.recv().unwrap();
    site.server.session(session).unwrap().close();
    assert_eq!(heard.try_recv().ok(), None);
    allow.send(()).unwrap();
    assert_eq!([(); 2].map(|()| heard.recv().unwrap()), ["opened", "ended"]);
}

#[test]
fn a_blocking_hook_on_a_pipe_can_ask_the_client() {
    use std::io::{BufRead, BufReader, Write};

    use mcp_session_std::{Caller, Router, Server};
    use serde_json::{Value, json};

    let (tell, heard) = mpsc::channel();
    let router = Router::new().notification("roots_changed", move |server, message| {
        let id = message.session_id().unwrap();
        let session = mcp_session_std::Session::from(server.session(id).unwrap());
        tell.send(session.request("roots/list", ())).unwrap();
    });
    let server = Server::new(everything::config(), router);
    let (requests, mut to_server) = std::io::pipe().unwrap();
    let (responses, to_client) = std::io::pipe().unwrap();
    std::thread::spawn(|| {
        mcp_session_std::serve_pipe(requests, to_client, server, Caller::default())
    });
    let mut send = |message: Value| writeln!(to_server, "{message}").unwrap();
    let mut lines = BufReader::new(responses).lines();
    let mut read = || lines.next().unwrap().unwrap().parse::<Value>().unwrap();

    send(rpc::initialize(rpc::LATEST));
    read();
    send(rpc::notification("notifications/initialized", json!({})));
    send(rpc::notification("roots_changed", json!({})));
    send(rpc::result(&read()["id"], json!({ "roots": [] })));
    let answer = heard.recv_timeout(Duration::from_secs(120)).unwrap();
    assert_eq!(answer.unwrap().to_string(), r#"{"roots":[]}"#);
}
