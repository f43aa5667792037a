//! The one gate in front of every dialect. It holds no state, so it runs outside any lock.

mod admit;
mod cors;
mod pipe;
mod resolve;
mod screen;
mod seal;

pub use admit::Admitted;
pub(super) use admit::{Action, Post};
pub(super) use resolve::RequestParts;
pub(super) use screen::Accept;
pub use screen::Screened;

use super::{Config, Reply};
use crate::entropy::Entropy;
use crate::handshake::Introduction;
use crate::json::one_line;
use crate::jsonrpc::meta;
use crate::resolution::Resolution;
use crate::{Seed, Version};

/// A [`Config`] made ready to use. It decides what each request is, and encodes what goes back.
#[derive(Debug)]
pub struct Gate {
    config: Config,
    pub(super) sealer: seal::Sealer,
    /// The `_meta` member that names the server in each 2026-07-28 result.
    pub(super) server_info_member: String,
    pub(super) declares_logging: bool,
    /// In the order of [`Version::ALL`].
    introductions: [Reply; Version::ALL.len()],
}

impl Gate {
    /// `seed` gives the key for `requestState`, unless the configuration has one.
    pub fn new(config: Config, seed: Seed) -> Self {
        let mut entropy = Entropy::new(seed);
        let key = config
            .state_key
            .as_ref()
            .map_or_else(|| entropy.draw(), |key| key.0);
        Self {
            sealer: seal::Sealer::new(key, entropy.draw()),
            server_info_member: format!(
                r#""{}":{}"#,
                meta::SERVER_INFO,
                one_line(&config.server_info)
            ),
            declares_logging: config.capabilities.contains_key("logging"),
            introductions: Version::ALL.map(|version| introduction(&config, version)),
            config,
        }
    }

    /// The settings.
    pub fn config(&self) -> &Config {
        &self.config
    }

    pub(super) fn introduction(&self, version: Version) -> Reply {
        self.introductions[Version::ALL
            .iter()
            .position(|&known| known == version)
            .unwrap_or(0)]
        .clone()
    }
}

/// The result of `initialize` at `version`, or of `server/discover` where that has no handshake.
fn introduction(config: &Config, version: Version) -> Reply {
    let introduction = Introduction {
        server_info: &config.server_info,
        capabilities: &config.capabilities,
        instructions: config.instructions.as_deref(),
    };
    let result = introduction.result(version);
    Reply::object(one_line(&result))
}
