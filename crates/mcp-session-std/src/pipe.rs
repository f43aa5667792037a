//! Standard input and output, and other byte streams.

use std::io::{self, Read, Write};

use mcp_session_driver::runtime::Blocking;
use mcp_session_driver::{Caller, Server};

use crate::{Threads, block_on};

/// Serves the client on standard input and output, until the input ends and every call has its response.
/// Nothing else may write to standard output meanwhile.
///
/// ```no_run
/// use mcp_session_std::{Config, Router, Server, serve_stdio};
///
/// serve_stdio(Server::new(Config::new("notes", "1.0.0"), Router::new()))?;
/// # Ok::<(), std::io::Error>(())
/// ```
pub fn serve_stdio(server: Server) -> io::Result<()> {
    block_on(server.serve_pipe_on(Threads, Blocking::stdio()?, Caller::default()))
}

/// Like [`serve_stdio`], on any byte stream, such as a Unix socket and its `try_clone`. At the end it drops
/// `writer`; `reader` follows once its current read returns.
pub fn serve_pipe(
    reader: impl Read + Send + 'static,
    writer: impl Write + Send + 'static,
    server: Server,
    caller: Caller,
) -> io::Result<()> {
    block_on(server.serve_pipe_on(Threads, Blocking::new(reader, writer)?, caller))
}
