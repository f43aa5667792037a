//! A command, and the slot that says which of a cluster's primaries gets it.

use std::sync::LazyLock;

use redis::{Cmd, ToRedisArgs};

const SLOTS: u16 = 16_384;

/// Each script touches one key, which it declares.
#[derive(Clone, Copy)]
pub(super) enum Script {
    Claim,
    Commit,
    Renew,
    Revoke,
    Stale,
}

impl Script {
    pub(super) const ALL: [Self; 5] = [
        Self::Claim,
        Self::Commit,
        Self::Renew,
        Self::Revoke,
        Self::Stale,
    ];

    pub(super) fn source(self) -> &'static str {
        match self {
            Self::Claim => include_str!("claim.lua"),
            Self::Commit => include_str!("commit.lua"),
            Self::Renew => include_str!("renew.lua"),
            Self::Revoke => include_str!("revoke.lua"),
            Self::Stale => include_str!("stale.lua"),
        }
    }

    fn hash(self) -> &'static str {
        static SCRIPTS: LazyLock<[redis::Script; 5]> =
            LazyLock::new(|| Script::ALL.map(|script| redis::Script::new(script.source())));
        SCRIPTS[self as usize].get_hash()
    }
}

pub(super) struct Command {
    pub(super) slot: u16,
    pub(super) cmd: Cmd,
}

impl Command {
    /// The command of these words, on a key or channel.
    pub(super) fn new(words: &[&str], key: &str) -> Self {
        Self::for_slot(slot_of(key), words).arg(key)
    }

    pub(super) fn script(script: Script, key: &str) -> Self {
        Self::new(&["EVALSHA", script.hash(), "1"], key)
    }

    /// A command for whichever primary has `slot`.
    pub(super) fn for_slot(slot: u16, words: &[&str]) -> Self {
        let mut cmd = Cmd::new();
        cmd.arg(words);
        Self { slot, cmd }
    }

    pub(super) fn arg(mut self, arg: impl ToRedisArgs) -> Self {
        self.cmd.arg(arg);
        self
    }
}

/// If a key has text between its first `{` and the next `}`, only that text counts.
pub(super) fn slot_of(key: &str) -> u16 {
    let braced = key
        .split_once('{')
        .and_then(|(_, rest)| rest.split_once('}'));
    let hashed = match braced {
        Some((tag, _)) if !tag.is_empty() => tag,
        _ => key,
    };
    crc16::State::<crc16::XMODEM>::calculate(hashed.as_bytes()) % SLOTS
}
