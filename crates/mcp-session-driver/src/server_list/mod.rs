//! The files in which Claude Desktop, Cursor, VS Code and their like list their servers.
//!
//! [`read`] takes `mcpServers` or `servers`, with comments, trailing commas and a byte order mark. It knows
//! an entry's `command`, `args`, `cwd`, `env`, `envFile`, `url`, `headers` and `disabled`, and expands variables such as
//! `${env:NAME}` and `${workspaceFolder}`. VS Code's `${input:api-key}` is read from `MCP_SESSION_INPUT_API_KEY`.
//!
//! ```no_run
//! use mcp_session_driver::client::{Client, prelude::Options};
//! use mcp_session_driver::{runtime::Runtime, server_list};
//!
//! # async fn run<R: Runtime + Default>() -> Result<(), Box<dyn std::error::Error>> {
//! for entry in server_list::read(".vscode/mcp.json")? {
//!     let client = Client::<R>::open(&entry.address, Options::new()).await?;
//!     println!("{} speaks {}", entry.name, client.server().version());
//! }
//! # Ok(())
//! # }
//! ```

mod address;
mod entry;
mod env_file;
mod variables;

use std::collections::BTreeMap;
use std::path::Path;

use serde::Deserialize;
use serde::de::DeserializeOwned;
use serde_json::Value;

pub use self::address::{Address, Program};
use self::variables::Variables;
pub use self::variables::expand_variables;

/// One server of a list.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct Entry {
    /// Its key in the file.
    pub name: String,
    /// Where it is, with all variables expanded.
    pub address: Address,
}

/// Why a list cannot be used. It quotes no value that may be a secret.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// The file cannot be read.
    #[error(transparent)]
    Io(#[from] std::io::Error),
    /// The text as a whole is wrong.
    #[error("{0}")]
    Invalid(String),
    /// One entry is wrong.
    #[error("the server {name:?}: {mistake}")]
    Entry {
        /// The entry's name.
        name: String,
        /// What is wrong with it.
        mistake: String,
    },
}

/// The enabled servers of the file at `path`, sorted by name.
///
/// An environment variable that a URL or a header uses is for that server alone, so no program inherits it.
pub fn read(path: impl AsRef<Path>) -> Result<Vec<Entry>, Error> {
    let path = std::path::absolute(path)?;
    let root: Value = jsonc_parser::parse_to_serde_value(&read_text(&path)?, &Default::default())
        .map_err(|error| Error::Invalid(error.to_string()))?;
    // VS Code's settings have the same members under `mcp`.
    let is_settings = root["mcp"]["servers"].is_object();
    let root = if is_settings { &root["mcp"] } else { &root };
    let inputs = member(root, "inputs").map_err(Error::Invalid)?;
    let variables = Variables::new(&path, inputs.unwrap_or_default());

    let mut entries = Vec::new();
    let mut secret_variables = Vec::new();
    for (name, server) in enabled_servers(root)? {
        match entry::read(&server, &variables, &mut secret_variables) {
            Ok(address) => entries.push(Entry { name, address }),
            Err(mistake) => return Err(Error::Entry { name, mistake }),
        }
    }
    for entry in &mut entries {
        if let Address::Program(program) = &mut entry.address {
            for name in &secret_variables {
                program.withhold(name);
            }
        }
    }
    Ok(entries)
}

fn enabled_servers(root: &Value) -> Result<BTreeMap<String, Value>, Error> {
    let mut enabled = BTreeMap::new();
    for key in ["mcpServers", "servers"] {
        let servers: Option<BTreeMap<String, Value>> = member(root, key).map_err(Error::Invalid)?;
        for (name, server) in servers.unwrap_or_default() {
            let is_disabled = server["disabled"] == true || server["enabled"] == false;
            if !is_disabled && enabled.insert(name.clone(), server).is_some() {
                let mistake = "it is under both `mcpServers` and `servers`".into();
                return Err(Error::Entry { name, mistake });
            }
        }
    }
    Ok(enabled)
}

/// A file's text without its byte order mark. Windows PowerShell writes UTF-16.
fn read_text(path: &Path) -> std::io::Result<String> {
    let bytes = std::fs::read(path)?;
    let text = match bytes.strip_prefix(b"\xff\xfe") {
        Some(rest) => {
            let (pairs, _) = rest.as_chunks();
            let units: Vec<u16> = pairs.iter().copied().map(u16::from_le_bytes).collect();
            String::from_utf16(&units).ok()
        }
        None => String::from_utf8(bytes).ok(),
    };
    match text {
        Some(text) => Ok(text.trim_start_matches('\u{feff}').to_owned()),
        None => Err(std::io::Error::other("it is neither UTF-8 nor UTF-16")),
    }
}

/// A member of an object, unless it is absent or `null`.
fn member<T: DeserializeOwned>(object: &Value, key: &str) -> Result<Option<T>, String> {
    // serde's own message would quote a string, which may be a secret.
    Option::<T>::deserialize(&object[key]).map_err(|error| {
        let message = error.to_string();
        let expected = message.rsplit("expected ").next().unwrap_or_default();
        format!("`{key}`: expected {expected}")
    })
}
