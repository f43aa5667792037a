//! Starts the program, and servers for it to reach.

use std::process::{Command, Output, Stdio};

use mcp_session_tokio::{Handler, Server, bind, serve};

pub(crate) fn program(arguments: &[&str]) -> Command {
    let mut command = Command::new(env!("CARGO_BIN_EXE_mcp-session"));
    command.args(arguments).stdin(Stdio::null());
    command
}

pub(crate) fn stdout(output: &Output) -> String {
    String::from_utf8_lossy(&output.stdout).into_owned()
}

pub(crate) fn stderr(output: &Output) -> String {
    String::from_utf8_lossy(&output.stderr).into_owned()
}

/// A server in this process, which stops when this is dropped.
pub(crate) struct Remote {
    pub(crate) url: String,
    pub(crate) server: Server,
}

impl Remote {
    pub(crate) fn demo() -> Self {
        Self::with(everything::router())
    }

    pub(crate) fn with(handler: impl Handler) -> Self {
        Self::start(Server::new(everything::config(), handler))
    }

    pub(crate) fn start(server: Server) -> Self {
        let listener = bind("127.0.0.1:0").unwrap();
        let url = format!("http://{}/mcp", listener.local_addr().unwrap());
        let serving = serve(listener, server.clone());
        std::thread::spawn(|| {
            let runtime = tokio::runtime::Builder::new_current_thread()
                .enable_all()
                .build();
            runtime.unwrap().block_on(serving).unwrap();
        });
        Self { url, server }
    }
}

impl Drop for Remote {
    fn drop(&mut self) {
        self.server.shut_down();
    }
}
