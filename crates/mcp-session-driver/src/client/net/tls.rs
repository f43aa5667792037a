//! TLS over any [`Socket`], by rustls.

use std::future::poll_fn;
use std::io::{self, ErrorKind, Read, Write};
use std::sync::{Arc, LazyLock};
use std::task::{Context, Poll, ready};

use rustls::{CertificateError, ClientConfig, ClientConnection, RootCertStore};

use crate::runtime::Socket;

static SYSTEM: LazyLock<Result<Arc<ClientConfig>, String>> = LazyLock::new(trust_the_system);

#[allow(
    deprecated,
    reason = "ring builds in seconds; `Options::tls` takes a post-quantum provider"
)]
fn trust_the_system() -> Result<Arc<ClientConfig>, String> {
    let found = rustls_native_certs::load_native_certs();
    let mut faults: Vec<_> = found.errors.iter().map(ToString::to_string).collect();
    let mut roots = RootCertStore::empty();
    roots.add_parsable_certificates(found.certs);
    if roots.is_empty() {
        faults.insert(0, "no certificate authority was found".into());
        return Err(faults.join("; ") + &variables_in_force());
    }
    for fault in faults {
        tracing::warn!(fault, "some certificate authorities are not trusted");
    }
    let provider = rustls::crypto::ring::default_provider();
    let builder = ClientConfig::builder_with_provider(provider.into())
        .with_safe_default_protocol_versions()
        .map_err(|error| error.to_string())?;
    Ok(Arc::new(
        builder.with_root_certificates(roots).with_no_client_auth(),
    ))
}

/// Names the variables that replace the system's certificate authorities, for the end of an error.
fn variables_in_force() -> String {
    let mut text = String::new();
    for name in ["SSL_CERT_FILE", "SSL_CERT_DIR"] {
        if let Some(path) = std::env::var_os(name) {
            text += &format!("; {name} is {}", path.display());
        }
    }
    text
}

pub(super) struct Tls<S> {
    socket: S,
    session: ClientConnection,
}

pub(super) async fn connect<S: Socket>(
    socket: S,
    host: &str,
    config: Option<Arc<ClientConfig>>,
) -> io::Result<Tls<S>> {
    let trusts_the_system = config.is_none();
    let config = config
        .map_or_else(|| SYSTEM.clone(), Ok)
        .map_err(io::Error::other)?;
    let name = host.to_owned().try_into().map_err(io::Error::other)?;
    let mut tls = Tls {
        socket,
        session: ClientConnection::new(config, name).map_err(io::Error::other)?,
    };
    while tls.session.is_handshaking() {
        let fault = match poll_fn(|cx| tls.poll_records(cx, true)).await {
            Ok(0) => "the server closed the connection during the TLS handshake".into(),
            Ok(_) => continue,
            Err(error) if trusts_the_system && is_about_the_issuer(&error) => {
                format!("{error}{}", variables_in_force())
            }
            Err(error) => return Err(error),
        };
        return Err(io::Error::other(fault));
    }
    Ok(tls)
}

fn is_about_the_issuer(error: &io::Error) -> bool {
    let cause = error.get_ref().and_then(|cause| cause.downcast_ref());
    cause == Some(&rustls::Error::from(CertificateError::UnknownIssuer))
}

impl<S: Socket> Tls<S> {
    /// What a write left behind goes out here, so that a reader need not flush.
    fn poll_records(&mut self, cx: &mut Context<'_>, may_wait: bool) -> Poll<io::Result<usize>> {
        let may_wait = self.poll_flush(cx).is_ready() && may_wait;
        let len = ready!(pending_if_blocked(self.session.read_tls(&mut Wire {
            socket: &mut self.socket,
            cx,
            may_wait
        })))?;
        self.session
            .process_new_packets()
            .map_err(io::Error::other)?;
        Poll::Ready(Ok(len))
    }

    fn poll_plaintext(
        &mut self,
        cx: &mut Context<'_>,
        buffer: &mut [u8],
        may_wait: bool,
    ) -> Poll<io::Result<usize>> {
        loop {
            match self.session.reader().read(buffer) {
                Err(error) if error.kind() == ErrorKind::WouldBlock => {
                    ready!(self.poll_records(cx, may_wait))?
                }
                // Many servers close with no `close_notify`. HTTP, SSE and JSON each show a truncation.
                Err(error) if error.kind() == ErrorKind::UnexpectedEof => {
                    return Poll::Ready(Ok(0));
                }
                read => return Poll::Ready(read),
            };
        }
    }
}

impl<S: Socket> Socket for Tls<S> {
    fn poll_read(&mut self, cx: &mut Context<'_>, buffer: &mut [u8]) -> Poll<io::Result<usize>> {
        self.poll_plaintext(cx, buffer, true)
    }

    fn poll_read_now(
        &mut self,
        cx: &mut Context<'_>,
        buffer: &mut [u8],
    ) -> Poll<io::Result<usize>> {
        self.poll_plaintext(cx, buffer, false)
    }

    fn poll_write(&mut self, cx: &mut Context<'_>, bytes: &[u8]) -> Poll<io::Result<usize>> {
        ready!(self.poll_flush(cx))?;
        let len = self.session.writer().write(bytes)?;
        let _ = self.poll_flush(cx)?;
        Poll::Ready(Ok(len))
    }

    fn poll_flush(&mut self, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        while self.session.wants_write() {
            let mut wire = Wire {
                socket: &mut self.socket,
                cx,
                may_wait: false,
            };
            if ready!(pending_if_blocked(self.session.write_tls(&mut wire)))? == 0 {
                return Poll::Ready(Err(ErrorKind::WriteZero.into()));
            }
        }
        self.socket.poll_flush(cx)
    }

    fn close_write(&mut self) {
        self.session.send_close_notify();
        let _ = self.poll_flush(&mut Context::from_waker(std::task::Waker::noop()));
        self.socket.close_write();
    }
}

/// A socket as rustls wants it, with `WouldBlock` for pending.
struct Wire<'a, 'c, S> {
    socket: &'a mut S,
    cx: &'a mut Context<'c>,
    may_wait: bool,
}

impl<S: Socket> Read for Wire<'_, '_, S> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let read = if self.may_wait {
            S::poll_read
        } else {
            S::poll_read_now
        };
        blocked_if_pending(read(self.socket, self.cx, buffer))
    }
}

impl<S: Socket> Write for Wire<'_, '_, S> {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        blocked_if_pending(self.socket.poll_write(self.cx, bytes))
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

fn blocked_if_pending(poll: Poll<io::Result<usize>>) -> io::Result<usize> {
    match poll {
        Poll::Ready(done) => done,
        Poll::Pending => Err(ErrorKind::WouldBlock.into()),
    }
}

fn pending_if_blocked(done: io::Result<usize>) -> Poll<io::Result<usize>> {
    match done {
        Err(error) if error.kind() == ErrorKind::WouldBlock => Poll::Pending,
        done => Poll::Ready(done),
    }
}
