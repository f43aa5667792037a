//! The name of a session, which is also the credential for it.

use std::fmt;

/// 128 random bits, written like a UUID.
///
/// Whoever holds it, as the same principal, can act in the session. `Display` gives all of it;
/// `Debug` gives a short prefix that is safe to log.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct SessionId([u64; 2]);

const HYPHENS: [usize; 4] = [8, 13, 18, 23];

impl SessionId {
    /// Reads a UUID in either case, with or without its hyphens.
    pub fn parse(text: &str) -> Option<Self> {
        let hyphenated = text.len() == 36 && HYPHENS.iter().all(|&at| text.as_bytes()[at] == b'-');
        let groups = match (hyphenated, text.len()) {
            (true, _) => [0..8, 9..13, 14..18, 19..23, 24..36],
            (false, 32) => [0..8, 8..12, 12..16, 16..20, 20..32],
            _ => return None,
        };
        let mut digits = groups.into_iter().flat_map(|group| &text.as_bytes()[group]);
        let bits = digits.try_fold(0, |bits, &digit| {
            Some(bits << 4 | u128::from(char::from(digit).to_digit(16)?))
        })?;
        Some(Self::from_bits(bits))
    }

    /// A new ID, for [`Endpoint::offer_session_id`](crate::server::Endpoint::offer_session_id). `random` must be
    /// unguessable.
    pub fn new(random: [u8; 16]) -> Self {
        Self::generate(random, 0, 1)
    }

    /// Which of `shards` endpoints owns the session.
    pub fn shard(self, shards: usize) -> usize {
        // A peer can send any ID, whose bits may name a shard beyond the last.
        (self.0[1] as usize & shard_mask(shards)) % shards.max(1)
    }

    /// A one-way hash, to store the session under: it is of no use as a credential.
    pub fn digest(self) -> u128 {
        let hash = || {
            let mut hash = orion::hazardous::hash::blake2::blake2b::Blake2b::new(16).ok()?;
            hash.update(self.0.map(u64::to_be_bytes).as_flattened())
                .ok()?;
            hash.finalize().ok()?.as_ref().try_into().ok()
        };
        u128::from_be_bytes(hash().expect("the sizes are within BLAKE2b's limits"))
    }

    /// A new ID that `shard` of `shards` owns.
    pub(crate) fn generate(random: [u8; 16], shard: usize, shards: usize) -> Self {
        let mask = shard_mask(shards) as u128;
        Self::from_bits(u128::from_le_bytes(random) & !mask | shard as u128)
    }

    fn from_bits(bits: u128) -> Self {
        Self([(bits >> 64) as u64, bits as u64])
    }
}

/// The low bits of an ID that name its shard.
fn shard_mask(shards: usize) -> usize {
    shards.next_power_of_two() - 1
}

impl fmt::Display for SessionId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let [high, low] = self.0;
        let (a, b, c, d, e) = (
            high >> 32,
            (high >> 16) as u16,
            high as u16,
            low >> 48,
            low << 16 >> 16,
        );
        write!(f, "{a:08x}-{b:04x}-{c:04x}-{d:04x}-{e:012x}")
    }
}

impl fmt::Debug for SessionId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:06x}…", self.0[0] >> 40)
    }
}
