//! The tokens that have passed, so that a signature is verified once and not for each request.

use std::collections::BTreeMap;
use std::hash::{DefaultHasher, Hasher};

use mcp_session_core::server::Caller;

use crate::Seed;

/// The total length of the tokens. Their claims take a small multiple of that.
const MAX_BYTES: usize = 4 << 20;

pub(super) struct TokenCache {
    /// It has taken in a secret seed, so the time that a lookup takes says nothing of the tokens held.
    hasher: DefaultHasher,
    entries: BTreeMap<u64, (Box<str>, Caller)>,
    bytes: usize,
}

impl TokenCache {
    pub(super) fn new(seed: Seed) -> Self {
        let mut hasher = DefaultHasher::new();
        hasher.write(&seed);
        Self {
            hasher,
            entries: BTreeMap::new(),
            bytes: 0,
        }
    }

    pub(super) fn get(&self, token: &str) -> Option<&Caller> {
        let (known, caller) = self.entries.get(&self.hash(token))?;
        (**known == *token).then_some(caller)
    }

    /// When the cache is full, this evicts at random. A victim only has its signature verified again.
    pub(super) fn insert(&mut self, token: &str, caller: Caller) {
        let hash = self.hash(token);
        self.remove(hash);
        while self.bytes + token.len() > MAX_BYTES {
            let mut neighbours = self.entries.range(hash..).chain(&self.entries);
            let Some((&victim, _)) = neighbours.next() else {
                return;
            };
            self.remove(victim);
        }
        self.bytes += token.len();
        self.entries.insert(hash, (token.into(), caller));
    }

    pub(super) fn clear(&mut self) {
        self.entries.clear();
        self.bytes = 0;
    }

    fn remove(&mut self, hash: u64) {
        if let Some((token, _)) = self.entries.remove(&hash) {
            self.bytes -= token.len();
        }
    }

    /// The end of a JWT is its signature, which tells it from all others.
    fn hash(&self, token: &str) -> u64 {
        let mut hasher = self.hasher.clone();
        hasher.write(&token.as_bytes()[token.len().saturating_sub(32)..]);
        hasher.finish()
    }
}

impl std::fmt::Debug for TokenCache {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "TokenCache({} tokens)", self.entries.len())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn stays_within_its_size_and_keeps_the_newest() {
        let mut cache = TokenCache::new([1; 32]);
        for number in 0..2000 {
            let token = format!("{number:>8000}");
            cache.insert(&token, Caller::default());
            assert!(cache.get(&token).is_some());
        }
        assert_eq!(cache.entries.len(), MAX_BYTES / 8000);
    }

    #[test]
    fn a_token_with_the_signature_of_another_is_not_found() {
        let mut cache = TokenCache::new([1; 32]);
        let signature = "s".repeat(40);
        cache.insert(&format!("alice.{signature}"), Caller::new("alice"));
        assert!(cache.get(&format!("admin.{signature}")).is_none());
    }
}
