//! Where a server is, and how to reach it.

use std::collections::BTreeMap;
use std::ffi::OsString;
use std::path::PathBuf;
use std::process::{Command, Stdio};

use crate::client::Client;
use crate::client::prelude::{Error, Options};
use crate::runtime::Runtime;

/// Variables that start like this are the settings of `mcp-session`, and can hold its secrets.
const OWN_VARIABLES: &str = "MCP_SESSION_";

/// Where a server is.
#[derive(Clone, PartialEq)]
pub enum Address {
    /// A remote server.
    Url {
        /// Its `http`, `https`, `ws` or `wss` URL.
        url: String,
        /// The headers that go with each request.
        headers: Vec<(String, String)>,
    },
    /// A stdio server.
    Program(Program),
}

/// How to start a stdio server.
#[derive(Clone, Default, PartialEq)]
pub struct Program {
    /// A path, or a name to look for on `PATH`.
    pub name: OsString,
    /// Its arguments.
    pub arguments: Vec<OsString>,
    /// Changes to the environment that it inherits. `None` removes a variable.
    pub environment: BTreeMap<OsString, Option<OsString>>,
    /// The folder to run it in, if not this process's own.
    pub directory: Option<PathBuf>,
}

impl Program {
    /// Keeps the program from inheriting a variable. It still gets one that it is given by name.
    pub fn withhold(&mut self, variable: impl Into<OsString>) {
        self.environment.entry(variable.into()).or_insert(None);
    }

    /// The command that starts it. It inherits no `MCP_SESSION_*` variable, and on Windows `npx` finds `npx.cmd`.
    pub fn command(&self) -> Command {
        let mut command = Command::new(self.executable());
        command.args(&self.arguments);
        // The client copies it to ours, and keeps its end for the error if the child fails.
        command.stderr(Stdio::piped());
        for (name, _) in std::env::vars_os() {
            if name.to_string_lossy().starts_with(OWN_VARIABLES) {
                command.env_remove(name);
            }
        }
        for (name, value) in &self.environment {
            match value {
                Some(value) => command.env(name, value),
                None => command.env_remove(name),
            };
        }
        if let Some(directory) = &self.directory {
            command.current_dir(directory);
        }
        command
    }

    #[cfg(not(windows))]
    fn executable(&self) -> PathBuf {
        self.name.clone().into()
    }

    /// `Command` would try only `.exe`.
    #[cfg(windows)]
    fn executable(&self) -> PathBuf {
        let mut variables = self.environment.iter();
        let search_path = match variables.find(|(name, _)| name.eq_ignore_ascii_case("PATH")) {
            Some((_, given)) => given.clone(),
            None => std::env::var_os("PATH"),
        };
        let directory = self.directory.clone().unwrap_or_else(|| ".".into());
        which::which_in(&self.name, search_path, directory)
            .unwrap_or_else(|_| self.name.clone().into())
    }
}

impl<R: Runtime + Default> Client<R> {
    /// Connects to a URL, or starts a program.
    pub async fn open(address: &Address, mut options: Options) -> Result<Self, Error> {
        match address {
            Address::Url { url, headers } => {
                for (name, value) in headers {
                    options = options.header(name, value);
                }
                Self::connect_with(url, options).await
            }
            Address::Program(program) => Self::spawn(program.command(), options).await,
        }
    }
}

/// A URL and its headers can hold secrets, so they are left out.
impl std::fmt::Debug for Address {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        match self {
            Self::Url { .. } => f.debug_struct("Url").finish_non_exhaustive(),
            Self::Program(program) => program.fmt(f),
        }
    }
}

/// Arguments and variables can hold secrets, so they are left out.
impl std::fmt::Debug for Program {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("Program")
            .field("name", &self.name)
            .finish_non_exhaustive()
    }
}
