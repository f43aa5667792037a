//! HTTP on a Unix socket.

use std::io::{self, Read, Write};
use std::os::unix::net::{UnixListener, UnixStream};

use mcp_session_driver::Server;
use serde_json::json;
use testkit::{Request, Response, rpc};

use crate::host::builder;
use crate::wire::count;

fn assert_serves(serve: fn(UnixListener, Server) -> io::Result<()>) {
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("mcp.sock");
    let listener = UnixListener::bind(&path).unwrap();
    let server = builder(|_| {}, everything::router()).build();
    let served = server.clone();
    let serving = std::thread::spawn(move || serve(listener, served));

    let fetch = |request: Request| {
        let mut socket = UnixStream::connect(&path).unwrap();
        let request = request.header("Connection", "close");
        socket.write_all(&request.bytes()).unwrap();
        let mut received = Vec::new();
        socket.read_to_end(&mut received).unwrap();
        Response::parse(&received).unwrap()
    };
    let opened = fetch(Request::post(&rpc::initialize(rpc::LATEST)));
    let session = opened.header("mcp-session-id").unwrap();
    let call = count(3, json!({}));
    for request in [
        Request::post(&call).session(session),
        Request::stateless(&call),
    ] {
        let response = fetch(request);
        assert_eq!(response.numbers(), [1, 2, 3]);
        assert_eq!(rpc::text_of(&response.last()), "counted 3");
    }

    server.shut_down();
    serving.join().unwrap().unwrap();
}

#[test]
fn tokio_serves_both_eras_and_shuts_down() {
    assert_serves(|listener, server| {
        tokio::runtime::Runtime::new()?.block_on(mcp_session_tokio::serve_unix(listener, server))
    });
}

#[test]
fn smol_serves_both_eras_and_shuts_down() {
    use mcp_session_smol::{serve_unix, smol};

    assert_serves(|listener, server| smol::block_on(serve_unix(listener, server)));
}

#[test]
fn std_serves_both_eras_and_shuts_down() {
    assert_serves(mcp_session_std::serve_unix);
}
