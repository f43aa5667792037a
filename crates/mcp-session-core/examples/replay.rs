//! Lossless resumption for any stream of server-sent events, here a price ticker.

use mcp_session_core::Time;
use mcp_session_core::replay::{
    EventWriter, Lane, Log, Resume, Session, SessionName, StreamName, StreamPurpose, resume,
};

const TICKER: StreamName = StreamName {
    session_name: SessionName::Tag(0x5c1f_09aa),
    epoch: 0,
    purpose: StreamPurpose::Listen,
    number: 1,
};

/// Serves a GET, and gives the events that are ready.
fn serve(log: &mut Log, last_event_id: Option<&str>) -> String {
    let session = Session {
        session_name: TICKER.session_name,
        epoch: TICKER.epoch,
        has_one_stream: true,
    };
    let find = |number| (number == TICKER.number).then_some((TICKER.purpose, &*log));
    match resume(last_event_id, session, find) {
        Resume::Replay { after, .. } => log.seek(after),
        _ => log.seek_furthest(),
    }

    let writer = EventWriter::new(TICKER);
    let mut out = Vec::new();
    loop {
        while log.read(64 * 1024, |piece| writer.message(&mut out, piece)) {}
        match log.skip_gap() {
            0 => return String::from_utf8_lossy(&out).into_owned(),
            missed => eprintln!("the client has missed {missed} events"),
        }
    }
}

fn main() -> Result<(), Box<dyn std::error::Error>> {
    let mut log = Log::new(32 * 1024);
    for price in ["101.5", "101.7", "99.8"] {
        let position = log.append(Time::EPOCH, Lane::Notifications, price)?;
        log.commit(position);
    }
    assert!(serve(&mut log, None).contains("101.5"));

    // The connection broke when only the first event had arrived.
    let replayed = serve(&mut log, Some("5c1f09aa.0.l1.1"));
    assert!(!replayed.contains("101.5"));
    assert!(replayed.contains("101.7") && replayed.contains("99.8"));
    print!("{replayed}");
    Ok(())
}
