//! WebSocket on the endpoint's URL.

use std::io::Write;
use std::net::TcpStream;
use std::time::Duration;

use mcp_session_driver::{Caller, Response};
use serde_json::{Value, json};
use testkit::rpc::{self, text_of};
use testkit::{Request, Site, eventually};
use tungstenite::protocol::frame::coding::CloseCode;
use tungstenite::{ClientRequestBuilder, Message, WebSocket};

use crate::host::{Host, builder};
use crate::on_hosts;

on_hosts!([tokio, smol, std, #[cfg(feature = "axum")] axum]:
    an_upgrade_passes_the_gate_and_handlers_see_it,
    a_bad_message_gets_an_error_and_an_oversize_one_a_close,
    a_silence_is_broken_by_a_ping,
    a_burst_of_pings_is_answered_in_full,
    a_frame_counts_for_what_has_arrived_and_not_for_what_it_declares,
    a_stalled_frame_gives_way_when_the_buffers_run_out,
);
on_hosts!([tokio, smol, std, #[cfg(feature = "axum")] axum, #[cfg(feature = "rmcp")] rmcp]:
    each_message_has_a_frame_of_its_own,
    a_close_or_a_cut_cancels_calls_and_frees_everything,
    a_shutdown_lets_calls_finish_and_closes,
);

struct Peer(WebSocket<TcpStream>);

impl Peer {
    fn connect(site: Site) -> Self {
        let request = ClientRequestBuilder::new(format!("ws://{}/mcp", site.0).parse().unwrap());
        let request = request
            .with_sub_protocol("mcp")
            .with_header("Authorization", "Bearer alice");
        let socket = TcpStream::connect(site.0).unwrap();
        socket
            .set_read_timeout(Some(Duration::from_secs(120)))
            .unwrap();
        Self(tungstenite::client(request, socket).unwrap().0)
    }

    fn send(&mut self, message: &Value) {
        self.0.send(Message::text(format!("{message:#}"))).unwrap();
    }

    /// The next message, or the code of a close.
    fn read(&mut self) -> Result<Value, CloseCode> {
        loop {
            match self.0.read().unwrap() {
                Message::Text(text) => return Ok(text.parse().unwrap()),
                Message::Close(frame) => {
                    return Err(frame.map_or(CloseCode::Status, |frame| frame.code));
                }
                other => assert!(other.is_ping()),
            }
        }
    }
}

fn an_upgrade_passes_the_gate_and_handlers_see_it(host: Host) {
    let server = builder(|_| {}, everything::router()).authenticate(async |head| {
        head.bearer_token()
            .map(Caller::new)
            .ok_or(Response::new(401))
    });
    let site = host.serve(server.build());
    let upgrade = Request::new("GET")
        .header("Connection", "keep-alive, Upgrade")
        .header("Upgrade", "other/1, WebSocket")
        .header("Sec-WebSocket-Version", "13")
        .header("Sec-WebSocket-Key", "AAAAAAAAAAAAAAAAAAAAAA==");
    assert_eq!(site.fetch(upgrade.clone()).status, 401);
    for (name, value, status, cause) in [
        ("Origin", "https://other.example", 403, "allowed_origins"),
        ("Host", "other.example", 403, "allowed_hosts"),
        ("Sec-WebSocket-Protocol", "chat", 400, "`mcp`"),
        ("Sec-WebSocket-Version", "8", 400, "13"),
        ("Sec-WebSocket-Key", "short", 400, "16 bytes"),
    ] {
        site.fetch(upgrade.clone().by("alice").header(name, value))
            .assert_refused(status, cause);
    }
    let too_old = site.fetch(upgrade.by("alice").header("Sec-WebSocket-Version", "8"));
    assert_eq!(too_old.header("sec-websocket-version"), Some("13"));
    assert_eq!(site.server.stats().sessions, 0);

    let mut peer = Peer::connect(*site);
    peer.send(&rpc::call(1, "request_info", json!({})));
    let info: Value = text_of(&peer.read().unwrap()).parse().unwrap();
    assert_eq!(
        (&info["principal"], &info["headers"]["upgrade"]),
        (&json!("alice"), &json!("websocket"))
    );
}

fn each_message_has_a_frame_of_its_own(host: Host) {
    let site = host.start();
    let (mut peer, text) = (Peer::connect(*site), "é\n".repeat(500_000));
    peer.send(&rpc::call(1, "count", json!({ "n": 3000, "pad": 500 })));
    for step in 1..=3000 {
        assert_eq!(peer.read().unwrap()["params"]["progress"], f64::from(step));
    }
    assert_eq!(text_of(&peer.read().unwrap()), "counted 3000");
    peer.send(&rpc::echo(2, &text));
    assert!(text_of(&peer.read().unwrap()) == text);
}

fn a_close_or_a_cut_cancels_calls_and_frees_everything(host: Host) {
    let site = host.start();
    for politely in [true, false] {
        let mut peer = Peer::connect(*site);
        peer.send(&rpc::call(
            1,
            "count",
            json!({ "n": 1, "interval_ms": 3_600_000 }),
        ));
        eventually(|| site.server.stats().calls == 1);
        if politely {
            peer.0.close(None).unwrap();
            assert_eq!(peer.read(), Err(CloseCode::Status));
        }
        drop(peer);
        eventually(|| {
            let mut stats = site.server.stats();
            stats.ended_calls.clear();
            stats == Default::default()
        });
    }
}

fn a_bad_message_gets_an_error_and_an_oversize_one_a_close(host: Host) {
    let site = host.configured(|config| config.limits.message_bytes = 1000);
    let mut peer = Peer::connect(*site);
    peer.0.send(Message::text("not json")).unwrap();
    assert_eq!(peer.read().unwrap()["error"]["code"], -32700);
    peer.0
        .send(Message::binary(rpc::ping(1).to_string()))
        .unwrap();
    assert_eq!(peer.read().unwrap()["id"], 1);
    peer.send(&rpc::echo(2, &"x".repeat(4 << 20)));
    assert_eq!(peer.read(), Err(CloseCode::Size));
}

fn a_silence_is_broken_by_a_ping(host: Host) {
    let site = host.configured(|config| config.limits.keep_alive = Duration::from_millis(10));
    let mut peer = Peer::connect(*site);
    assert!(peer.0.read().unwrap().is_ping());
    peer.0.send(Message::Ping("echo".into())).unwrap();
    let reply =
        std::iter::repeat_with(|| peer.0.read().unwrap()).find(|message| !message.is_ping());
    assert_eq!(reply, Some(Message::Pong("echo".into())));
}

fn a_burst_of_pings_is_answered_in_full(host: Host) {
    const PINGS: usize = 60_000;
    // No timer may hide a stall.
    let site = host.configured(|config| config.limits.keep_alive = Duration::from_secs(3600));
    let mut peer = Peer::connect(*site);
    let mut socket = peer.0.get_ref().try_clone().unwrap();
    let ping = [&[0x89, 0x80 | 125][..], &[0; 4 + 125]].concat();
    let writer = std::thread::spawn(move || socket.write_all(&ping.repeat(PINGS)).unwrap());
    (0..PINGS).for_each(|_| assert!(peer.0.read().unwrap().is_pong()));
    writer.join().unwrap();
}

fn a_shutdown_lets_calls_finish_and_closes(host: Host) {
    let mut site = host.configured(|config| config.limits.drain_timeout = Duration::from_secs(120));
    let mut peer = Peer::connect(*site);
    peer.send(&rpc::call(
        1,
        "count",
        json!({ "n": 10, "interval_ms": 10 }),
    ));
    peer.read().unwrap();
    site.server.shut_down();
    let seen: Vec<_> = std::iter::repeat_with(|| peer.read()).take(11).collect();
    assert_eq!(
        (text_of(seen[9].as_ref().unwrap()), &seen[10]),
        ("counted 10", &Err(CloseCode::Away))
    );
    drop(peer);
    site.join();
}

/// The start of a masked text frame that declares `len` bytes.
fn frame_header(len: u64) -> Vec<u8> {
    [&[0x81, 0x80 | 127][..], &len.to_be_bytes(), &[0; 4]].concat()
}

fn a_frame_counts_for_what_has_arrived_and_not_for_what_it_declares(host: Host) {
    let site = host.start();
    let mut peer = Peer::connect(*site);
    peer.send(&rpc::echo(1, &"x".repeat(1 << 20)));
    peer.read().unwrap();
    eventually(|| site.server.stats().buffered_bytes == 0);

    let partial = [frame_header(31 << 20), vec![b' '; 500_000]].concat();
    peer.0.get_mut().write_all(&partial).unwrap();
    eventually(|| (400_000..600_000).contains(&site.server.stats().buffered_bytes));
}

fn a_stalled_frame_gives_way_when_the_buffers_run_out(host: Host) {
    let site = host.configured(|config| config.limits.buffered_bytes = 1_000_000);
    let mut peer = Peer::connect(*site);
    let partial = [frame_header(31 << 20), vec![b' '; 1_000_000]].concat();
    peer.0.get_mut().write_all(&partial).unwrap();
    assert_eq!(peer.read(), Err(CloseCode::Again));
    assert_eq!(site.fetch(Request::post(&rpc::ping(1))).status, 200);
}
