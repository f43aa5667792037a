//! What `serve` and `connect` share: the server behind the relay, and the settings of the one in front.

use std::time::Duration;

use mcp_session_tokio::Config;
use mcp_session_tokio::client::Options;
use mcp_session_tokio::relay::Target;
use mcp_session_tokio::server_list::Address;

pub(crate) const FOREVER: Duration = Duration::from_secs(10 * 365 * 24 * 3600);
/// How long a server has for each step of its handshake. `npx` and `uvx` may first have to download it.
pub(crate) const START_TIMEOUT: Duration = Duration::from_secs(120);

/// The server at `address`, which is reached with `options`.
pub(crate) fn target(address: Address, options: Options) -> Target {
    match address {
        Address::Url { url, headers } => {
            Target::url(url).options(options.configure(|config| config.headers.extend(headers)))
        }
        Address::Program(program) => Target::command(move || program.command()).options(options),
    }
}

/// The settings of the server in front. Clients see its name only if the server behind has none.
pub(crate) fn server_config() -> Config {
    let mut config = Config::new("mcp-session", env!("CARGO_PKG_VERSION"));
    // How long a question may stay open is for the server that asks it to say.
    config.limits.input_timeout = FOREVER;
    config
}
