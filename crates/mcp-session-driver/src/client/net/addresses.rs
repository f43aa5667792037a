//! Finds a name's addresses, and races them as RFC 8305 has it.

use std::collections::VecDeque;
use std::future::poll_fn;
use std::io;
use std::net::{SocketAddr, ToSocketAddrs};
use std::task::Poll;
use std::time::Duration;

use futures_channel::oneshot;

use super::Connection;
use crate::alarm::Alarm;
use crate::clock;
use crate::runtime::Runtime;

/// How long an attempt runs alone before the next address is tried beside it (RFC 8305, section 5).
const HEAD_START: Duration = Duration::from_millis(250);

/// Asks the system's resolver. It blocks and cannot be interrupted, so it gets a thread.
pub(super) async fn look_up(host: String, port: u16) -> io::Result<Vec<SocketAddr>> {
    let (sender, receiver) = oneshot::channel();
    std::thread::Builder::new()
        .name("mcp-resolve".into())
        .spawn(move || sender.send((host, port).to_socket_addrs()))?;
    let addresses = receiver.await.map_err(io::Error::other)??;
    Ok(addresses.collect())
}

/// Connects to whichever address answers first. If none does, the error is that of the last to fail.
pub(super) async fn race<R: Runtime>(
    runtime: &R,
    addresses: Vec<SocketAddr>,
) -> io::Result<Connection> {
    let mut untried = alternate_families(addresses);
    let mut attempts = Vec::new();
    let mut alarm = Alarm::new(runtime.clone());
    // When to try the next address. `None` is at once.
    let mut next_start = None;
    let mut last_error = None;
    poll_fn(|cx| {
        loop {
            if !untried.is_empty() && next_start.is_none_or(|start| alarm.is_late(cx, start)) {
                let address = untried.pop_front();
                attempts.extend(address.map(|address| Box::pin(connect(runtime, address))));
                next_start = Some(clock::now() + HEAD_START);
                continue;
            }
            let finished =
                attempts
                    .iter_mut()
                    .enumerate()
                    .find_map(|(index, attempt)| match attempt.as_mut().poll(cx) {
                        Poll::Ready(outcome) => Some((index, outcome)),
                        Poll::Pending => None,
                    });
            match finished {
                Some((_, Ok(connection))) => return Poll::Ready(Ok(connection)),
                Some((index, Err(error))) => {
                    drop(attempts.remove(index));
                    last_error = Some(error);
                    next_start = None;
                }
                None if attempts.is_empty() => {
                    let error = last_error.take();
                    return Poll::Ready(Err(error.unwrap_or(io::ErrorKind::NotFound.into())));
                }
                None => return Poll::Pending,
            }
        }
    })
    .await
}

async fn connect(runtime: &impl Runtime, address: SocketAddr) -> io::Result<Connection> {
    let host = match address {
        SocketAddr::V6(link_local) if link_local.scope_id() != 0 => {
            format!("{}%{}", link_local.ip(), link_local.scope_id())
        }
        _ => address.ip().to_string(),
    };
    let socket = runtime.connect(&host, address.port()).await?;
    Ok(Connection::new(socket, Some(address)))
}

/// Keeps the resolver's order within IPv4 and IPv6, and takes from each in turn, since it is usually a
/// whole family that is broken (RFC 8305, section 4).
fn alternate_families(addresses: Vec<SocketAddr>) -> VecDeque<SocketAddr> {
    let first_is_ipv6 = addresses.first().is_some_and(SocketAddr::is_ipv6);
    let (preferred, mut others): (VecDeque<_>, VecDeque<_>) = addresses
        .into_iter()
        .partition(|address| address.is_ipv6() == first_is_ipv6);
    let mut ordered = VecDeque::new();
    for address in preferred {
        ordered.push_back(address);
        ordered.extend(others.pop_front());
    }
    ordered.extend(others);
    ordered
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_families_take_turns() {
        let parse = |all: &str| all.split(' ').map(|one| one.parse().unwrap()).collect();
        let expected: Vec<SocketAddr> =
            parse("[::1]:1 127.0.0.1:3 [::1]:2 127.0.0.1:4 127.0.0.1:5");
        let resolved = parse("[::1]:1 [::1]:2 127.0.0.1:3 127.0.0.1:4 127.0.0.1:5");
        assert_eq!(alternate_families(resolved), expected);
    }
}
