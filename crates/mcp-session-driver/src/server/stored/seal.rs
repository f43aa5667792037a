//! Seals what one node says to another, since it holds callers' tokens and is trusted for their principals.
//! Without the nodes' key, a message can be neither read nor made, and none opens twice.
//!
//! A message is a format byte, a nonce, the length of the sealed part, that part, and bytes in the clear.

use std::collections::HashMap;

use mcp_session_core::server::StateKey;
use orion::hazardous::aead::xchacha20poly1305::{Nonce, SecretKey, XChaCha20Poly1305};

const FORMAT: u8 = 2;
const TAG_LEN: usize = 16;
/// Keeps these apart from `requestState`, which has the same key.
const PURPOSE: Option<&[u8]> = Some(b"between nodes");

/// The random half of a sender's nonces. The other half counts its messages.
type Run = [u8; 16];

pub(super) struct Sealer {
    key: SecretKey,
    run: Run,
    sealed: u64,
}

pub(super) struct Opener {
    key: SecretKey,
    last_opened: HashMap<Run, u64>,
}

#[derive(Debug, PartialEq, Eq, thiserror::Error)]
pub(super) enum Unopened {
    #[error("its sender's release speaks another format")]
    Format,
    #[error("its sender has another state key")]
    Key,
    #[error("it is a repeat, or came out of order")]
    Stale,
}

fn nonce(run: Run, number: u64) -> [u8; 24] {
    let mut nonce = [0; 24];
    nonce[..16].copy_from_slice(&run);
    nonce[16..].copy_from_slice(&number.to_le_bytes());
    nonce
}

impl Sealer {
    pub(super) fn new(key: &StateKey, run: Run) -> Self {
        Self {
            key: key.0.into(),
            run,
            sealed: 0,
        }
    }

    /// Messages must be sent in the order in which they are sealed.
    pub(super) fn seal(&mut self, secret: &[u8], clear: &[u8]) -> Vec<u8> {
        self.sealed += 1;
        let (nonce, len) = (nonce(self.run, self.sealed), secret.len() + TAG_LEN);
        let mut message = [&[FORMAT][..], &nonce, &(len as u32).to_le_bytes()].concat();
        let start = message.len();
        message.reserve_exact(len + clear.len());
        message.resize(start + len, 0);
        XChaCha20Poly1305::seal(
            &self.key,
            &Nonce::from(nonce),
            secret,
            PURPOSE,
            &mut message[start..],
        )
        .expect("the output has room for the text and the tag");
        message.extend_from_slice(clear);
        message
    }
}

impl Opener {
    pub(super) fn new(key: &StateKey) -> Self {
        Self {
            key: key.0.into(),
            last_opened: HashMap::new(),
        }
    }

    /// Gives what [`Sealer::seal`] was given.
    pub(super) fn open<'m>(&mut self, message: &'m [u8]) -> Result<(Vec<u8>, &'m [u8]), Unopened> {
        let split = || {
            let (&run, rest) = message.strip_prefix(&[FORMAT])?.split_first_chunk()?;
            let (&number, rest) = rest.split_first_chunk()?;
            let (&len, rest) = rest.split_first_chunk()?;
            Some((
                run,
                u64::from_le_bytes(number),
                rest.split_at_checked(u32::from_le_bytes(len) as usize)?,
            ))
        };
        let (run, number, (sealed, clear)) = split().ok_or(Unopened::Format)?;
        let mut secret = vec![0; sealed.len().saturating_sub(TAG_LEN)];
        XChaCha20Poly1305::open(
            &self.key,
            &Nonce::from(nonce(run, number)),
            sealed,
            PURPOSE,
            &mut secret,
        )
        .map_err(|_| Unopened::Key)?;
        let last = self.last_opened.entry(run).or_default();
        if number <= *last {
            return Err(Unopened::Stale);
        }
        *last = number;
        Ok((secret, clear))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const KEY: StateKey = StateKey([1; 32]);

    #[test]
    fn a_message_opens_once_and_in_order_for_each_sender() {
        let (mut sealer, mut opener) = (Sealer::new(&KEY, [2; 16]), Opener::new(&KEY));
        let [first, second] = [(); 2].map(|()| sealer.seal(b"token", b"events"));
        assert_eq!(opener.open(&second), Ok((b"token".into(), &b"events"[..])));
        assert_eq!(
            [opener.open(&second), opener.open(&first)],
            [Err(Unopened::Stale), Err(Unopened::Stale)]
        );
        assert!(
            opener
                .open(&Sealer::new(&KEY, [3; 16]).seal(b"token", b""))
                .is_ok()
        );
    }

    #[test]
    fn a_message_that_is_cut_changed_or_under_another_key_does_not_open() {
        let (message, mut opener) = (
            Sealer::new(&KEY, [2; 16]).seal(b"token", b""),
            Opener::new(&KEY),
        );
        assert_eq!(
            Opener::new(&StateKey([9; 32])).open(&message),
            Err(Unopened::Key)
        );
        for at in 0..message.len() {
            let mut changed = message.clone();
            changed[at] ^= 1;
            assert!(
                opener.open(&changed).is_err() && opener.open(&message[..at]).is_err(),
                "{at}"
            );
        }
        assert!(opener.open(&message).is_ok());
    }
}
