//! The issuer's public keys, and the signatures that they verify.

use base64::Engine;
use base64::engine::general_purpose::URL_SAFE_NO_PAD;
use jsonwebtoken::crypto::rust_crypto::DEFAULT_PROVIDER;
use jsonwebtoken::jwk::{Jwk, KeyAlgorithm, PublicKeyUse};
use jsonwebtoken::{Algorithm, AlgorithmFamily, DecodingKey};
use serde::Deserialize;
use serde_json::{Map, Value};

use super::Rejection;
use crate::Error;

/// A token that names no key is tried against each, so their number is bounded.
const MAX_KEYS: usize = 64;

/// A JWT whose signature has not been verified.
pub(super) struct Jwt<'a> {
    algorithm: Algorithm,
    key_id: Option<String>,
    signed: &'a str,
    signature: Vec<u8>,
    pub(super) claims: Map<String, Value>,
}

impl<'a> Jwt<'a> {
    pub(super) fn parse(token: &'a str) -> Result<Self, Rejection> {
        let (signed, signature) = token.rsplit_once('.').ok_or(Rejection::NotJwt)?;
        let claims = jsonwebtoken::dangerous::insecure_decode_claims(token);
        let claims = claims.map_err(|_| Rejection::NotJwt)?;
        // The library knows no algorithm `none`, so an unsigned token ends here.
        let header = jsonwebtoken::decode_header(token).map_err(|_| Rejection::Algorithm)?;
        // With HMAC, anyone could use the public key as the secret. No critical extension is supported.
        if header.alg.family() == AlgorithmFamily::Hmac || header.crit.is_some() {
            return Err(Rejection::Algorithm);
        }
        if header.typ.as_deref().is_some_and(is_of_another_kind) {
            return Err(Rejection::NotAccessToken);
        }
        let signature = URL_SAFE_NO_PAD.decode(signature);
        Ok(Self {
            algorithm: header.alg,
            key_id: header.kid,
            signed,
            signature: signature.map_err(|_| Rejection::Signature)?,
            claims,
        })
    }
}

/// RFC 9068, section 4, takes only the type `at+jwt`, but most issuers write `JWT` or nothing, and Okta
/// writes `okta-internal-at+jwt`. So this refuses only the types that name another kind, such as `logout+jwt`.
fn is_of_another_kind(token_type: &str) -> bool {
    let token_type = token_type.to_ascii_lowercase();
    let kind = token_type.strip_suffix("+jwt");
    kind.is_some_and(|kind| kind.rsplit(['/', '-']).next() != Some("at"))
}

/// A JSON Web Key Set (RFC 7517).
#[derive(Debug, Default, PartialEq, Eq)]
pub(super) struct KeySet(Vec<Jwk>);

impl KeySet {
    pub(super) const NAME: &str = "key set";

    /// Leaves out keys that are for encryption or of an unknown kind, as the RFC says to.
    pub(super) fn parse(body: &[u8]) -> Result<Self, Error> {
        #[derive(Deserialize)]
        struct Document {
            keys: Vec<Value>,
        }
        let document: Document =
            serde_json::from_slice(body).map_err(|fault| Error::malformed(Self::NAME, fault))?;
        let keys = document
            .keys
            .into_iter()
            .filter_map(|key| serde_json::from_value::<Jwk>(key).ok())
            .filter(|key| key.common.public_key_use != Some(PublicKeyUse::Encryption))
            .take(MAX_KEYS);
        Ok(Self(keys.collect()))
    }

    pub(super) fn verify(&self, jwt: &Jwt<'_>) -> Result<(), Rejection> {
        let named = |key: &&Jwk| jwt.key_id.is_none() || key.common.key_id == jwt.key_id;
        let mut keys = self.0.iter().filter(named).peekable();
        if keys.peek().is_none() {
            return Err(Rejection::UnknownKey);
        }
        if keys.any(|key| has_signed(key, jwt)) {
            Ok(())
        } else {
            Err(Rejection::Signature)
        }
    }
}

fn has_signed(key: &Jwk, jwt: &Jwt<'_>) -> bool {
    let algorithm = key.common.key_algorithm;
    if algorithm.is_some_and(|algorithm| algorithm != KeyAlgorithm::from(jwt.algorithm)) {
        return false;
    }
    // The provider is named, because the library's global one panics if another crate enables a second.
    DecodingKey::from_jwk(key)
        .and_then(|key| (DEFAULT_PROVIDER.verifier_factory)(&jwt.algorithm, &key))
        .is_ok_and(|verifier| {
            verifier
                .verify(jwt.signed.as_bytes(), &jwt.signature)
                .is_ok()
        })
}
