//! Unguessable bytes, stretched from the seed that the host supplies.

use orion::hazardous::stream::chacha20::{ChaCha20, Nonce, SecretKey};

/// The secret from which session IDs, keys and jitter are drawn.
///
/// Fill it from the operating system, such as with `getrandom`. A fixed seed makes a test repeatable.
pub type Seed = [u8; 32];

/// ChaCha20's key stream, under a new nonce for each draw.
pub(crate) struct Entropy {
    key: SecretKey,
    draws: u64,
}

impl Entropy {
    pub(crate) fn new(seed: Seed) -> Self {
        Self {
            key: SecretKey::from(seed),
            draws: 0,
        }
    }

    pub(crate) fn draw<const N: usize>(&mut self) -> [u8; N] {
        let mut nonce = [0; 12];
        nonce[..8].copy_from_slice(&self.draws.to_le_bytes());
        self.draws += 1;
        let mut bytes = [0; N];
        ChaCha20::new(&self.key, &Nonce::from(nonce))
            .xor_keystream_into(&mut bytes)
            .expect("a draw is far shorter than the key stream");
        bytes
    }
}

impl std::fmt::Debug for Entropy {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("Entropy").finish_non_exhaustive()
    }
}
