use mcp_session_core::Time;
use mcp_session_core::server::{Config, Connection, Gate, Response, Step};
use ureq_proto::server::{RecvRequestResult, Reply};

/// A request's method and body.
type Parsed = (String, Vec<u8>);

/// Requests are framed alike however their bytes are split, and as ureq-proto frames them wherever both
/// take them. A disagreement there is how requests are smuggled past a proxy.
pub fn framing(bytes: &[u8]) {
    let mut config = Config::new("framing", "1");
    config.paths = Vec::new();
    config.allowed_hosts = vec!["*".into()];
    config.limits.head_bytes = 512;
    config.limits.message_bytes = 512;
    let gate = Gate::new(config, [0; 32]);
    let whole = ours(&gate, bytes, usize::MAX);
    assert_eq!(
        ours(&gate, bytes, super::piece_len(bytes)),
        whole,
        "the split matters"
    );
    let mut rest = bytes;
    for request in whole.0 {
        let Some(theirs) = theirs(&mut rest) else {
            return;
        };
        if let Some(request) = request {
            assert_eq!(request, theirs);
        }
    }
}

/// The requests, with `None` for each that was refused, and all that was written back.
fn ours(gate: &Gate, bytes: &[u8], piece_len: usize) -> (Vec<Option<Parsed>>, Vec<u8>) {
    let (now, mut requests, mut out) = (Time::EPOCH, Vec::new(), Vec::new());
    let mut connection = Connection::new(now, None);
    for piece in bytes.chunks(piece_len) {
        connection.receive(now, piece);
        loop {
            match connection.step(now, gate) {
                Step::OtherPath(head, body) => {
                    requests.push(Some((head.method().to_owned(), body)));
                    connection.respond(now, gate, Response::new(200));
                }
                Step::Refused(..) => requests.push(None),
                Step::Write => {
                    out.extend_from_slice(connection.output());
                    connection.handle_written(now, usize::MAX);
                }
                Step::Preflight(..) => {}
                Step::Read => break,
                Step::CloseWrite | Step::Close => return (requests, out),
                step => panic!("nothing asked for {step:?}"),
            }
        }
        assert!(
            connection.buffered() <= 1024,
            "more is held than the limits allow"
        );
    }
    (requests, out)
}

fn theirs(input: &mut &[u8]) -> Option<Parsed> {
    let mut reply = Reply::new().ok()?;
    reply.force_recv_body();
    let (used, request) = reply.try_request(input).ok()?;
    let (request, mut body) = (request?, Vec::new());
    *input = &input[used..];
    let framed = ["content-length", "transfer-encoding"]
        .iter()
        .any(|name| request.headers().contains_key(*name));
    match reply.proceed()? {
        RecvRequestResult::RecvBody(mut reply) if framed => {
            let mut buffer = [0; 1024];
            while !reply.is_ended() {
                let (used, len) = reply
                    .read(input, &mut buffer)
                    .ok()
                    .filter(|&(used, _)| used > 0)?;
                *input = &input[used..];
                body.extend_from_slice(&buffer[..len]);
            }
        }
        RecvRequestResult::Send100(_) => return None,
        _ => {}
    }
    Some((request.method().to_string(), body))
}
