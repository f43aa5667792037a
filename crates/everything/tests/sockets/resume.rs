//! Connections that are cut while events flow.

use serde_json::json;
use testkit::{Request, Response, Site, Wire, rpc};

use crate::host::Host;
use crate::on_hosts;
use crate::wire::count;

on_hosts!([tokio, smol, std, mio, #[cfg(feature = "axum")] axum, #[cfg(feature = "rmcp")] rmcp]:
    a_call_survives_a_cut_on_every_connection,
    a_listen_stream_survives_a_cut_on_every_connection,
    an_event_source_resumes_http_sse_with_its_cursor_alone,
    a_resume_takes_over_from_a_stalled_connection,
);

const N: u64 = 300;

/// Keeps a varying part of each connection's bytes, cuts it, and resumes until `done` says so.
fn ride_out_cuts(site: Site, mut wire: Wire, get: &Request, done: impl Fn(&Response) -> bool) {
    let mut numbers = Vec::new();
    for attempt in 0.. {
        let keep = 700 + attempt * 397 % 3000;
        while wire.received.len() < keep
            && !Response::parse(&wire.received).is_some_and(|seen| done(&seen))
        {
            assert!(wire.read_more());
        }
        let seen = Response::parse(&wire.received[..keep.min(wire.received.len())]).unwrap();
        numbers.extend(seen.numbers());
        if done(&seen) {
            assert!(attempt > 5);
            break;
        }
        wire = site.start(get.clone().after(&seen.cursor().unwrap()));
    }
    assert_eq!(numbers, Vec::from_iter(1..=N));
}

fn has_result(seen: &Response) -> bool {
    seen.messages()
        .last()
        .is_some_and(|last| last["result"]["content"][0]["text"] == format!("counted {N}"))
}

fn a_call_survives_a_cut_on_every_connection(host: Host) {
    let site = host.start();
    let session = site.open();
    for interval_ms in [0, 1] {
        let wire = site.start(
            Request::post(&count(N, json!({ "interval_ms": interval_ms }))).session(&session),
        );
        ride_out_cuts(*site, wire, &Request::get().session(&session), has_result);
    }
}

fn a_listen_stream_survives_a_cut_on_every_connection(host: Host) {
    let site = host.start();
    let session = site.open();
    let get = Request::get().session(&session);
    let wire = site.start(get.clone());
    assert_eq!(
        rpc::text_of(
            &site
                .post(
                    &session,
                    &rpc::call(1, "notify", json!({ "n": N, "interval_ms": 1 }))
                )
                .last()
        ),
        "started"
    );
    ride_out_cuts(*site, wire, &get, |seen| seen.numbers().last() == Some(&N));
}

fn an_event_source_resumes_http_sse_with_its_cursor_alone(host: Host) {
    let site = host.start();
    let (wire, endpoint) = site.open_http_sse();
    assert_eq!(
        site.fetch(Request::post(&count(N, json!({ "interval_ms": 1 }))).to(&endpoint))
            .status,
        202
    );
    ride_out_cuts(*site, wire, &Request::get(), has_result);
}

fn a_resume_takes_over_from_a_stalled_connection(host: Host) {
    let site = host.start();
    let session = site.open();
    // More than the socket buffers and the window hold together.
    let mut stalled =
        site.start(Request::post(&count(N, json!({ "pad": 40_000 }))).session(&session));
    let before = stalled.until(|seen| seen.cursor().is_some());
    assert_eq!(
        site.post(&session, &rpc::ping(2)).last()["result"],
        json!({}),
        "a ping is not held up"
    );
    let after = site.fetch(
        Request::get()
            .session(&session)
            .after(&before.cursor().unwrap()),
    );
    assert_eq!(
        [before.numbers(), after.numbers()].concat(),
        Vec::from_iter(1..=N)
    );
    assert_eq!(
        site.fetch(
            Request::get()
                .session(&session)
                .after(&after.cursor().unwrap())
        )
        .status,
        204
    );
}
