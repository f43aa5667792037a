//! Runs a server on the runtime that the user chose.

use std::io;
use std::net::TcpListener;
use std::num::NonZeroUsize;
use std::sync::Arc;

use mcp_session_driver::Server;
use mcp_session_smol::{Smol, smol};

/// One of the three adapters.
#[derive(Clone, Copy, Debug, PartialEq, Eq, clap::ValueEnum)]
pub enum Runtime {
    /// tokio
    Tokio,
    /// smol
    Smol,
    /// Threads, on which handlers may block
    Std,
}

impl Runtime {
    /// Serves until the server has been shut down and has drained.
    pub fn serve(
        self,
        threads: NonZeroUsize,
        listener: TcpListener,
        server: Server,
    ) -> io::Result<()> {
        match self {
            Self::Tokio => {
                tokio_runtime(threads)?.block_on(mcp_session_tokio::serve(listener, server))
            }
            Self::Smol => on_smol(threads, |smol| smol.serve(listener, server)),
            Self::Std => mcp_session_std::serve(listener, server),
        }
    }

    /// Serves standard input and output, until the input ends or the server has been shut down.
    pub fn serve_stdio(self, threads: NonZeroUsize, server: Server) -> io::Result<()> {
        match self {
            Self::Tokio => tokio_runtime(threads)?.block_on(mcp_session_tokio::serve_stdio(server)),
            Self::Smol => on_smol(threads, |smol| smol.serve_stdio(server)),
            Self::Std => mcp_session_std::serve_stdio(server),
        }
    }
}

fn on_smol<F: Future>(threads: NonZeroUsize, serve: impl FnOnce(Smol) -> F) -> F::Output {
    let executor = Arc::new(smol::Executor::new());
    let (stop, stopped) = smol::channel::bounded::<()>(1);
    for _ in 1..threads.get() {
        let (executor, stopped) = (executor.clone(), stopped.clone());
        std::thread::spawn(move || smol::block_on(executor.run(stopped.recv())));
    }
    let served = smol::block_on(executor.run(serve(Smol::on(executor.clone()))));
    stop.close();
    served
}

pub(crate) fn tokio_runtime(threads: NonZeroUsize) -> io::Result<tokio::runtime::Runtime> {
    match threads.get() {
        1 => tokio::runtime::Builder::new_current_thread()
            .enable_all()
            .build(),
        threads => tokio::runtime::Builder::new_multi_thread()
            .worker_threads(threads)
            .enable_all()
            .build(),
    }
}
