//! The command line and accept loop of the peers and the floor, which start as `everything-server` does.

use std::{fs, io, net::SocketAddr, path::PathBuf};

use clap::Parser;
use tokio::{
    net::{TcpListener, TcpStream},
    runtime::{Builder, Runtime},
};

/// The largest message that a peer must accept: mcp-session's default.
pub const MAX_MESSAGE_BYTES: usize = 32 << 20;

/// A server for the benchmark to measure.
#[derive(Parser)]
pub struct Options {
    /// The address to listen on; port 0 picks a free one.
    #[arg(long)]
    listen: SocketAddr,
    /// Worker threads; one means a single-threaded executor.
    #[arg(long, default_value_t = 1)]
    threads: usize,
    /// A file with the JSON array of tools to answer `tools/list` with.
    #[arg(long)]
    tools: Option<PathBuf>,
    /// Serve standard input and output instead, where the server can.
    #[arg(long)]
    pub stdio: bool,
}

impl Options {
    /// Reads the command line.
    pub fn from_args() -> Self {
        Self::parse()
    }

    /// The contents of the `--tools` file, if one was named.
    pub fn tools(&self) -> io::Result<Option<String>> {
        self.tools.as_ref().map(fs::read_to_string).transpose()
    }

    /// A runtime with the threads that were asked for.
    pub fn runtime(&self) -> io::Result<Runtime> {
        let mut builder = if self.threads == 1 {
            Builder::new_current_thread()
        } else {
            Builder::new_multi_thread()
        };
        builder.worker_threads(self.threads).enable_all().build()
    }

    /// Announces the URL, then runs each connection as a task until the process is killed.
    pub fn serve<F>(&self, connection: impl Fn(TcpStream) -> F + Send + 'static) -> io::Result<()>
    where
        F: Future<Output: Send> + Send + 'static,
    {
        self.runtime()?.block_on(async {
            let listener = TcpListener::bind(self.listen).await?;
            println!("listening on http://{}/mcp", listener.local_addr()?);
            loop {
                let (socket, _) = listener.accept().await?;
                socket.set_nodelay(true)?;
                tokio::spawn(connection(socket));
            }
        })
    }
}
