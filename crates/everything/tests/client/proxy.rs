//! A TCP proxy that breaks connections at random bytes.

use std::net::SocketAddr;
use std::sync::{Arc, Mutex, MutexGuard};

use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::{TcpListener, TcpStream};
use tokio::sync::Notify;

#[derive(Default)]
pub(crate) struct Weather {
    /// A cut comes about once in this many bytes of responses.
    pub(crate) bytes_per_cut: Option<u64>,
    /// Every new connection is reset.
    pub(crate) is_down: bool,
    /// No cut leaves a connection half-open.
    pub(crate) is_loud: bool,
    /// How many closes, resets and half-open connections there have been.
    pub(crate) cuts: [u32; 3],
    random: u64,
}

impl Weather {
    fn below(&mut self, bound: u64) -> u64 {
        self.random = self
            .random
            .wrapping_mul(6_364_136_223_846_793_005)
            .wrapping_add(1);
        (self.random >> 33) % bound
    }

    /// How many of the next `len` bytes get through before a cut, and which kind it is.
    fn cut_within(&mut self, len: usize) -> Option<(usize, usize)> {
        let at = usize::try_from(self.below(self.bytes_per_cut?))
            .ok()
            .filter(|at| *at < len)?;
        // Half-open is rarer, since each one costs a read deadline.
        let earlier = self.cuts.iter().sum::<u32>() as usize;
        let kind = if earlier % 15 == 2 && !self.is_loud {
            2
        } else {
            earlier % 2
        };
        self.cuts[kind] += 1;
        Some((at, kind))
    }
}

pub(crate) struct Proxy {
    pub(crate) url: String,
    shared: Arc<(Mutex<Weather>, Notify)>,
    runtime: Option<tokio::runtime::Runtime>,
}

impl Proxy {
    pub(crate) fn to(target: SocketAddr) -> Self {
        let runtime = tokio::runtime::Builder::new_multi_thread()
            .worker_threads(1)
            .enable_all()
            .build()
            .unwrap();
        let listener = mcp_session_driver::bind("127.0.0.1:0").unwrap();
        listener.set_nonblocking(true).unwrap();
        let url = format!("http://{}/mcp", listener.local_addr().unwrap());
        let shared = Arc::<(Mutex<Weather>, Notify)>::default();
        let state = shared.clone();
        runtime.spawn(async move {
            let listener = TcpListener::from_std(listener).unwrap();
            while let Ok((client, _)) = listener.accept().await {
                tokio::spawn(relay(client, target, state.clone()));
            }
        });
        Self {
            url,
            shared,
            runtime: Some(runtime),
        }
    }

    pub(crate) fn weather(&self) -> MutexGuard<'_, Weather> {
        self.shared.0.lock().unwrap()
    }

    pub(crate) fn reset_all(&self) {
        self.shared.1.notify_waiters();
    }
}

impl Drop for Proxy {
    fn drop(&mut self) {
        self.runtime.take().unwrap().shutdown_background();
    }
}

async fn relay(
    mut client: TcpStream,
    target: SocketAddr,
    shared: Arc<(Mutex<Weather>, Notify)>,
) -> std::io::Result<()> {
    let mut reset = std::pin::pin!(shared.1.notified());
    if shared.0.lock().unwrap().is_down {
        return client.set_zero_linger();
    }
    let mut server = TcpStream::connect(target).await?;
    client.set_nodelay(true).and(server.set_nodelay(true))?;
    let (mut request, mut response) = ([0; 4096], [0; 1024]);
    loop {
        tokio::select! {
            () = &mut reset => return client.set_zero_linger(),
            len = client.read(&mut request) => match len? {
                0 => return Ok(()),
                len => server.write_all(&request[..len]).await?,
            },
            len = server.read(&mut response) => {
                let len = len?;
                let cut = shared.0.lock().unwrap().cut_within(len);
                client.write_all(&response[..cut.map_or(len, |(at, _)| at)]).await?;
                match cut {
                    None if len > 0 => {}
                    None | Some((_, 0)) => return Ok(()),
                    Some((_, 1)) => return client.set_zero_linger().and(server.set_zero_linger()),
                    // Neither side hears anything more, not even the other's close.
                    Some(_) => std::future::pending().await,
                }
            }
        }
    }
}
