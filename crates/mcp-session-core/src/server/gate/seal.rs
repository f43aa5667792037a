//! Seals `requestState`, which passes through the client between the rounds of a call.

use std::time::Duration;

use base64::Engine;
use base64::engine::general_purpose::URL_SAFE_NO_PAD;
use orion::hazardous::aead::xchacha20poly1305::{Nonce, SecretKey, XChaCha20Poly1305};
use orion::hazardous::mac::blake2b::{self, Blake2b};
use serde_json::{Value, json};

use crate::Time;
use crate::jsonrpc::{Envelope, Field, Text};

const NONCE_LEN: usize = 24;
const TAG_LEN: usize = 16;

/// The client can neither read the state nor use it as another principal, on another request, or late.
pub(in crate::server) struct Sealer {
    key: SecretKey,
    nonce_key: [u8; 32],
}

type Request = Envelope<Text>;

impl Sealer {
    pub(super) fn new(key: [u8; 32], nonce_key: [u8; 32]) -> Self {
        Self {
            key: key.into(),
            nonce_key,
        }
    }

    pub(in crate::server) fn seal(
        &self,
        state: &str,
        expiry: Time,
        principal: Option<&str>,
        request: &Request,
    ) -> String {
        let binding = binding(principal, request);
        let plain = [
            &((expiry - Time::EPOCH).as_millis() as u64).to_le_bytes(),
            state.as_bytes(),
        ]
        .concat();
        let nonce = self
            .nonce(&binding, &plain)
            .expect("the sizes are within BLAKE2b's limits");
        let mut sealed = nonce.to_vec();
        sealed.resize(NONCE_LEN + plain.len() + TAG_LEN, 0);
        XChaCha20Poly1305::seal(
            &self.key,
            &Nonce::from(nonce),
            &plain,
            Some(&binding),
            &mut sealed[NONCE_LEN..],
        )
        .expect("the output has room for the text and the tag");
        URL_SAFE_NO_PAD.encode(sealed)
    }

    pub(super) fn open(
        &self,
        sealed: &str,
        now: Time,
        principal: Option<&str>,
        request: &Request,
    ) -> Option<String> {
        let sealed = URL_SAFE_NO_PAD.decode(sealed).ok()?;
        let (&nonce, rest) = sealed.split_first_chunk::<NONCE_LEN>()?;
        let mut plain = vec![0; rest.len().checked_sub(TAG_LEN)?];
        XChaCha20Poly1305::open(
            &self.key,
            &Nonce::from(nonce),
            rest,
            Some(&binding(principal, request)),
            &mut plain,
        )
        .ok()?;
        let (&expiry, state) = plain.split_first_chunk()?;
        let expiry = Time::EPOCH + Duration::from_millis(u64::from_le_bytes(expiry));
        if now > expiry {
            return None;
        }
        String::from_utf8(state.to_vec()).ok()
    }

    /// A keyed hash of what is sealed: it repeats only where the whole output does, and needs no state.
    fn nonce(&self, binding: &[u8], plain: &[u8]) -> Option<[u8; NONCE_LEN]> {
        let mut hash = Blake2b::new(
            &blake2b::SecretKey::try_from(&self.nonce_key[..]).ok()?,
            NONCE_LEN,
        )
        .ok()?;
        for part in [&(binding.len() as u64).to_le_bytes()[..], binding, plain] {
            hash.update(part).ok()?;
        }
        hash.finalize()
            .ok()?
            .unprotected_as_ref::<[u8]>()
            .try_into()
            .ok()
    }
}

/// Who asked for what. A client may encode its retry afresh, so the values count and not their spelling.
fn binding(principal: Option<&str>, request: &Request) -> Vec<u8> {
    let value = |field| match request.field(field).filter(|json| !json.is_nothing()) {
        None => json!({}),
        Some(json) => json.parse().unwrap_or_else(|_| Value::from(json.text())),
    };
    let mut bound = json!([
        principal,
        request.method(),
        value(Field::Name),
        value(Field::Uri),
        value(Field::Arguments)
    ]);
    bound.sort_all_objects();
    bound.to_string().into_bytes()
}

impl std::fmt::Debug for Sealer {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("Sealer").finish_non_exhaustive()
    }
}
