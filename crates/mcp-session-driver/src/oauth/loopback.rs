//! The loopback port to which the authorization server sends the browser back (RFC 8252, section 7.3).
//!
//! A login takes a person seconds, so the sockets are polled. That works alike on every runtime, and the
//! port is free again as soon as the listener is dropped.

use std::collections::VecDeque;
use std::io::{self, ErrorKind, Read, Write};
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, TcpListener, TcpStream};

use mcp_session_oauth::client::Authorization;
use mcp_session_oauth::{Network, Url};

/// Browsers open spare connections and leave them idle, so several are kept, and the oldest gives way.
const MAX_CONNECTIONS: usize = 32;
/// Cookies are not kept apart by port, so the head can hold those of every local application.
const MAX_HEAD_BYTES: usize = 64 << 10;

const FINISHED: &str = "You can close this tab and go back to the application.";
const NOT_AWAITED: &str = "This is not the login that the application is waiting for.";

pub(super) struct Loopback {
    listener: TcpListener,
    redirect_uri: String,
    connections: VecDeque<(TcpStream, Vec<u8>)>,
}

impl Loopback {
    /// Listens where `redirect_uri` says.
    pub(super) fn bind_to(redirect_uri: &str) -> io::Result<Self> {
        let url = Url::parse(redirect_uri).ok();
        let is_loopback =
            |url: &Url| url.scheme() == "http" && Network::of_url(url) == Some(Network::Loopback);
        let Some(url) = url.filter(is_loopback) else {
            return Err(io::Error::other("it is not an http URL on loopback"));
        };
        let host = url.host_str().unwrap_or_default().trim_matches(['[', ']']);
        let bind = |address: IpAddr| TcpListener::bind((address, url.port().unwrap_or(80)));
        let listener = match host.parse() {
            Ok(address) => bind(address)?,
            Err(_) => on_either_loopback(bind)?,
        };
        Self::new(listener, redirect_uri.to_owned())
    }

    /// Listens on any free port.
    pub(super) fn bind_any() -> io::Result<Self> {
        let listener = on_either_loopback(|address| TcpListener::bind((address, 0)))?;
        let redirect_uri = format!("http://{}/callback", listener.local_addr()?);
        Self::new(listener, redirect_uri)
    }

    fn new(listener: TcpListener, redirect_uri: String) -> io::Result<Self> {
        listener.set_nonblocking(true)?;
        Ok(Self {
            listener,
            redirect_uri,
            connections: VecDeque::new(),
        })
    }

    pub(super) fn redirect_uri(&self) -> &str {
        &self.redirect_uri
    }

    /// Serves the requests that have come, and gives the target of the one that answers `login`.
    pub(super) fn poll_callback(&mut self, login: &Authorization) -> Option<String> {
        for stream in self
            .listener
            .incoming()
            .take(MAX_CONNECTIONS)
            .map_while(Result::ok)
        {
            if self.connections.len() == MAX_CONNECTIONS {
                self.connections.pop_front();
            }
            if stream.set_nonblocking(true).is_ok() {
                self.connections.push_back((stream, Vec::new()));
            }
        }
        let mut callback = None;
        self.connections.retain_mut(|(stream, head)| {
            match read_target(stream, head) {
                Ok(None) => return true,
                Ok(Some(target)) if login.is_answered_by(&target) => {
                    respond(stream, "200 OK", FINISHED);
                    callback = Some(target);
                }
                Ok(Some(_)) => respond(stream, "404 Not Found", NOT_AWAITED),
                Err(_) => {}
            }
            false
        });
        callback
    }
}

/// Binds to the loopback address of IPv4, or to that of IPv6 on a machine that has no other.
fn on_either_loopback<T>(bind: impl Fn(IpAddr) -> io::Result<T>) -> io::Result<T> {
    match bind(Ipv4Addr::LOCALHOST.into()) {
        // If another program has the port, a browser that is sent to `localhost` may give that one the code.
        Err(error) if error.kind() != ErrorKind::AddrInUse => {
            bind(Ipv6Addr::LOCALHOST.into()).or(Err(error))
        }
        bound => bound,
    }
}

/// The request's target, or `None` while its head is incomplete.
fn read_target(stream: &mut TcpStream, head: &mut Vec<u8>) -> io::Result<Option<String>> {
    let room = MAX_HEAD_BYTES - head.len();
    let outcome = stream.take(room as u64).read_to_end(head);
    let mut headers = [httparse::EMPTY_HEADER; 128];
    let mut request = httparse::Request::new(&mut headers);
    if request.parse(head).map_err(io::Error::other)?.is_complete() {
        return Ok(request.path.map(str::to_owned));
    }
    match outcome {
        Err(error) if error.kind() == ErrorKind::WouldBlock => Ok(None),
        _ => Err(ErrorKind::UnexpectedEof.into()),
    }
}

/// The page has nothing of the request in it. The login does not depend on its arrival.
fn respond(stream: &mut TcpStream, status: &str, text: &str) {
    let response = format!(
        "HTTP/1.1 {status}\r\nContent-Type: text/plain\r\nContent-Length: {}\r\n\
         Cache-Control: no-store\r\nConnection: close\r\n\r\n{text}",
        text.len()
    );
    let _ = stream.write_all(response.as_bytes());
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn ipv6_stands_in_for_a_missing_address_and_not_for_a_port_in_use() {
        let where_ipv4_fails = |kind: ErrorKind| {
            let bind = |address| match address {
                IpAddr::V4(_) => Err(kind.into()),
                IpAddr::V6(address) => Ok(address),
            };
            on_either_loopback(bind).ok()
        };
        assert_eq!(
            where_ipv4_fails(ErrorKind::AddrNotAvailable),
            Some(Ipv6Addr::LOCALHOST)
        );
        assert_eq!(where_ipv4_fails(ErrorKind::AddrInUse), None);
        assert_eq!(on_either_loopback(Ok).unwrap(), Ipv4Addr::LOCALHOST);
    }
}
