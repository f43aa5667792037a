//! The limits that the driver's own connection loop keeps.

use std::io::{ErrorKind, Read, Write};
use std::time::Duration;

use mcp_session_driver::Reason;
use serde_json::json;
use testkit::{Request, Response, eventually, rpc};

use crate::host::Host;
use crate::on_hosts;
use crate::wire::count;

on_hosts!([tokio, smol, std]:
    accepting_pauses_at_the_cap,
    a_request_that_stops_arriving_gets_408,
    a_reader_that_stalls_holds_little_and_is_dropped_in_the_end,
    ambiguous_framing_closes_the_connection,
);
on_hosts!([tokio, smol, std, #[cfg(feature = "axum")] axum]: partial_bodies_fill_the_buffer_budget_and_free_it);
on_hosts!([tokio, smol, std, mio, #[cfg(feature = "axum")] axum]: a_refusal_is_readable_by_a_client_that_sends_its_whole_body_first);

const SHORT: Duration = Duration::from_millis(100);

fn ping() -> Request {
    Request::post(&rpc::ping(1))
}

fn accepting_pauses_at_the_cap(host: Host) {
    let site = host.configured(|config| config.limits.connections = 2);
    let [first, mut second, mut third] = [(); 3].map(|()| site.start(ping()));
    assert_eq!(second.whole().status, 200);
    third.socket.set_read_timeout(Some(SHORT)).unwrap();
    assert!(matches!(
        third.socket.read(&mut [0]).unwrap_err().kind(),
        ErrorKind::WouldBlock | ErrorKind::TimedOut
    ));
    third.socket.set_read_timeout(Some(600 * SHORT)).unwrap();
    drop(first);
    assert_eq!(third.whole().status, 200);
}

fn a_request_that_stops_arriving_gets_408(host: Host) {
    let site = host.configured(|config| {
        (config.limits.head_timeout, config.limits.body_timeout) = (SHORT, SHORT)
    });
    for sent in [10, ping().head().len() + 1] {
        // A test that is held up before its first byte is dropped in silence, and tries again.
        eventually(|| {
            let (mut wire, mut reply) = (site.connect(), Vec::new());
            let _ = wire
                .socket
                .write_all(&ping().bytes()[..sent])
                .and_then(|()| wire.socket.read_to_end(&mut reply));
            Response::parse(&reply)
                .map(|reply| reply.assert_refused(408, "stopped arriving"))
                .is_some()
        });
    }
    assert_eq!(site.connect().to_close(), None);
}

fn a_refusal_is_readable_by_a_client_that_sends_its_whole_body_first(host: Host) {
    host.start()
        .fetch(Request::post_bytes(vec![b' '; 34_000_000]))
        .assert_refused(413, "message_bytes");
}

fn a_reader_that_stalls_holds_little_and_is_dropped_in_the_end(host: Host) {
    let site = host.configured(|config| config.limits.write_timeout = 5 * SHORT);
    let mut stalled = site.start(Request::stateless(&count(
        1_000_000,
        json!({ "pad": 10_000 }),
    )));
    stalled.until(|_| true);
    eventually(|| {
        let stats = site.server.stats();
        assert!(stats.buffered_bytes < 1 << 20, "{stats:?}");
        (stats.calls, stats.connections, stats.buffered_bytes) == (0, 0, 0)
    });
}

fn partial_bodies_fill_the_buffer_budget_and_free_it(host: Host) {
    let site = host.configured(|config| config.limits.buffered_bytes = 100_000);
    let mut hog = site.start(ping().header("Content-Length", "30000000"));
    eventually(|| {
        hog.socket.write_all(&[b' '; 10_000]).is_err()
            || site
                .server
                .stats()
                .refusals
                .contains_key(&Reason::Overloaded)
    });
    hog.whole().assert_refused(503, "buffered_bytes");
    assert_eq!(site.fetch(ping()).status, 200);
}

fn ambiguous_framing_closes_the_connection(host: Host) {
    let site = host.start();
    let mut wire = site.start(ping().chunked(9).header("Content-Length", "4"));
    wire.to_close().unwrap().assert_refused(400, "not both");
}

#[test]
fn threads_cap_calls_only_where_each_needs_one() {
    for (host, status) in [(Host::std(), 503), (Host::tokio(), 200)] {
        let site = host.configured(|config| config.limits.threads = 2);
        let mut wire = site.connect();
        for _ in 0..3 {
            // With no session, a call runs on after its client has left.
            wire = site.start(Request::post(&count(
                1_000_000,
                json!({ "interval_ms": 20 }),
            )));
            wire.until(|_| true);
        }
        assert_eq!(wire.until(|_| true).status, status);
    }
}
