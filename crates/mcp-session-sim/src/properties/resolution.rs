use mcp_session_core::replay::EventId;
use mcp_session_core::server::{Caller, Carrier, Config, Gate, RequestHead, SessionId};
use mcp_session_core::{Time, mirror};
use serde_json::json;

/// IDs and mirrored header values survive a round trip, and the first carrier that is present names the
/// session. The input is one line for each carrier, after a byte that picks the method and the order.
pub fn resolution(bytes: &[u8]) {
    let Some((&choice, text)) = bytes.split_first() else {
        return;
    };
    let text = String::from_utf8_lossy(text);
    let encoded = mirror::encode(&text);
    assert!(
        encoded
            .bytes()
            .all(|byte| matches!(byte, b' '..=b'~' | b'\t'))
            && encoded.trim() == encoded
    );
    assert_eq!(mirror::decode(&encoded), Some(text.clone()));

    let mut lines = text.split('\n').map(str::trim_ascii);
    let values: [&str; 6] = std::array::from_fn(|_| lines.next().unwrap_or_default());
    for value in values {
        if let Some(id) = EventId::parse(value) {
            assert_eq!(id.to_string(), value);
        }
        let digits = |text: &str| text.replace('-', "").to_ascii_lowercase();
        if let Some(id) = SessionId::parse(value) {
            assert_eq!(
                (digits(&id.to_string()), SessionId::parse(&id.to_string())),
                (digits(value), Some(id))
            );
        }
    }

    let [session, connection, query, body, params, cursor] = values;
    // A comma in a header joins two values, which the gate compares before resolution begins.
    if [session, connection, cursor]
        .iter()
        .any(|value| value.contains(','))
    {
        return;
    }
    let is_get = choice % 2 == 1;
    let mut config = Config::new("resolution", "1");
    config.carriers.rotate_left(usize::from(choice / 2) % 6);
    let named_by = |carrier| match carrier {
        Carrier::SessionHeader => session,
        Carrier::ConnectionHeader => connection,
        Carrier::Query => query,
        Carrier::Body if !is_get => body,
        Carrier::Params if !is_get => params,
        Carrier::LastEventId if is_get && EventId::parse(cursor).is_some() => cursor
            .split('.')
            .next()
            .filter(|owner| SessionId::parse(owner).is_some())
            .unwrap_or_default(),
        _ => "",
    };
    let expected = config
        .carriers
        .iter()
        .copied()
        .find(|&carrier| !named_by(carrier).is_empty());

    let escaped: String = query.bytes().map(|byte| format!("%{byte:02x}")).collect();
    let key = ["sessionId", "session_id", "connection_id"][usize::from(choice / 12) % 3];
    let headers = [
        ("Mcp-Session-Id", session),
        ("X-Connection-ID", connection),
        ("Last-Event-ID", cursor),
        ("Content-Type", "application/json"),
    ];
    let headers = headers.map(|(name, value)| (name, value.as_bytes()));
    let head = RequestHead::new(
        if is_get { "GET" } else { "POST" },
        &format!("/mcp?{key}={escaped}"),
        headers,
    );
    // A tool's arguments never name the session.
    let arguments = json!({ "connection_id": "0123456789abcdef0123456789abcdef" });
    let params = json!({ "connection_id": params, "arguments": arguments });
    let body = json!({ "jsonrpc": "2.0", "method": "m", "connection_id": body, "params": params })
        .to_string();
    let admitted = Gate::new(config, [0; 32])
        .admit(Time::EPOCH, head, body.as_bytes(), Caller::default())
        .unwrap();
    let found = admitted.resolution();
    assert_eq!(found.carrier(), expected);
    assert_eq!(
        found.session(),
        expected.map(named_by).and_then(SessionId::parse)
    );
    let secret = found.session().map(|id| id.to_string());
    assert!(
        secret.is_none_or(|id| !format!("{found} {found:?} {admitted:?}").contains(&id)),
        "the ID is logged"
    );
}
