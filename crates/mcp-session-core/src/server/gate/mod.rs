//! The one gate in front of every dialect. It holds no state, so it runs outside any lock.
//!
//! Every host takes an HTTP request through the same steps. Each step gives the value that the next
//! one needs, so none can be left out:
//!
//! 1. [`Gate::screen`] checks the head, and gives an [`Unidentified`] request.
//! 2. The host authenticates it, and [`Unidentified::identify`] gives an [`Upload`].
//! 3. The host pushes the body into that, and [`Upload::finish`] gives an [`Admitted`] request.
//!
//! A message from a pipe has no head, and takes only the last step: [`Gate::admit_message`].

mod accept;
mod admit;
mod admitted;
mod cors;
mod era;
mod origin;
mod pipe;
mod resolve;
mod screen;
mod seal;
mod upgrade;
mod upload;

pub(super) use accept::Accept;
pub use admitted::Admitted;
pub(super) use admitted::{Action, Post};
pub(super) use resolve::RequestParts;
pub use screen::{Screened, Unidentified};
pub use upgrade::Upgrade;
pub use upload::{Received, Upload};

use super::{Caller, Config, Holder, Reply, RequestHead};
use crate::entropy::Entropy;
use crate::handshake::Introduction;
use crate::json::one_line;
use crate::jsonrpc::{TextMemory, meta};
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
    /// Whether calls may become tasks.
    pub(super) declares_tasks: bool,
    /// In the order of [`Version::ALL`].
    introductions: [Reply; Version::ALL.len()],
    text_memory: Option<TextMemory>,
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
            declares_tasks: declares_tasks(&config),
            introductions: Version::ALL.map(|version| introduction(&config, version)),
            text_memory: None,
            config,
        }
    }

    /// Keeps the text of long messages in `memory`, and not in an allocation of their own.
    #[must_use]
    pub fn with_text_memory(mut self, memory: TextMemory) -> Self {
        self.text_memory = Some(memory);
        self
    }

    /// The settings.
    pub fn config(&self) -> &Config {
        &self.config
    }

    /// Whom a request counts against, where the limits are shared.
    pub fn holder_of(&self, head: &RequestHead, caller: &Caller) -> Holder {
        RequestParts::without_body(head, caller).holder(&self.config)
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
    let capabilities = &config.capabilities;
    #[cfg(feature = "tasks")]
    let capabilities = &crate::tasks::wire::capabilities_at(version, capabilities);
    let introduction = Introduction {
        server_info: &config.server_info,
        capabilities,
        instructions: config.instructions.as_deref(),
    };
    let result = introduction.result(version);
    Reply::object(one_line(&result))
}

#[cfg(feature = "tasks")]
fn declares_tasks(config: &Config) -> bool {
    let extensions = config.capabilities.get("extensions");
    extensions.is_some_and(|extensions| extensions[crate::tasks::EXTENSION].is_object())
}

#[cfg(not(feature = "tasks"))]
fn declares_tasks(_: &Config) -> bool {
    false
}
