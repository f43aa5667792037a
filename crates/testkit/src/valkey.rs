//! A Valkey server of a test's own, from `valkey-server` on the path.

use std::io::{Read, Write};
use std::net::{TcpListener, TcpStream};
use std::path::Path;
use std::process::{Child, Command, Stdio};

use crate::eventually;

/// It listens on loopback.
#[derive(Debug)]
pub struct Valkey {
    child: Option<Child>,
    port: u16,
    flags: Vec<String>,
    folder: tempfile::TempDir,
}

pub(crate) fn free_port() -> u16 {
    TcpListener::bind("127.0.0.1:0")
        .and_then(|free| free.local_addr())
        .unwrap()
        .port()
}

impl Valkey {
    /// It syncs every write to an append-only file.
    pub fn start() -> Self {
        Self::start_with(&["--appendonly", "yes", "--appendfsync", "always"])
    }

    /// With no flags, it keeps nothing on disk unless it is told to `SAVE`.
    pub fn start_with(flags: &[&str]) -> Self {
        let mut valkey = Self {
            child: None,
            port: free_port(),
            flags: flags.iter().map(|&flag| flag.into()).collect(),
            folder: tempfile::tempdir().unwrap(),
        };
        valkey.restart();
        valkey
    }

    pub fn port(&self) -> u16 {
        self.port
    }

    pub fn url(&self) -> String {
        format!("redis://127.0.0.1:{}", self.port)
    }

    pub fn folder(&self) -> &Path {
        self.folder.path()
    }

    pub fn kill(&mut self) {
        if let Some(mut child) = self.child.take() {
            let _ = child.kill().and_then(|()| child.wait());
        }
    }

    pub fn restart(&mut self) {
        self.kill();
        let mut command = Command::new("valkey-server");
        command.args([
            "--bind",
            "127.0.0.1",
            "--port",
            &self.port.to_string(),
            "--save",
            "",
        ]);
        command.args(&self.flags);
        let child = command
            .current_dir(&self.folder)
            .stdout(Stdio::null())
            .spawn();
        self.child = Some(child.expect("valkey-server is on the path"));
        eventually(|| self.command("PING").starts_with("+PONG"));
    }

    /// Runs an inline command, and gives the raw reply; empty if the server is not there.
    pub fn command(&self, line: &str) -> String {
        let mut reply = Vec::new();
        if let Ok(mut socket) = TcpStream::connect(("127.0.0.1", self.port)) {
            let _ =
                write!(socket, "{line}\r\nQUIT\r\n").and_then(|()| socket.read_to_end(&mut reply));
        }
        String::from_utf8_lossy(&reply).into()
    }

    /// The strings in a command's reply, which must have no line breaks in them.
    pub fn strings(&self, line: &str) -> Vec<String> {
        let reply = self.command(line);
        let lines = reply.lines().zip(reply.lines().skip(1));
        let strings = lines.filter(|(header, _)| header.starts_with('$'));
        strings.map(|(_, string)| string.into()).collect()
    }

    /// The number that a command replies with.
    #[track_caller]
    pub fn number(&self, line: &str) -> i64 {
        let reply = self.command(line);
        let number = reply.lines().next().and_then(|line| line.strip_prefix(':'));
        number.expect(&reply).parse().unwrap()
    }
}

impl Drop for Valkey {
    fn drop(&mut self) {
        self.kill();
    }
}
