//! Signing client assertions.

use base64::Engine;
use base64::engine::general_purpose::URL_SAFE_NO_PAD;
use jsonwebtoken::crypto::rust_crypto::DEFAULT_PROVIDER;
use jsonwebtoken::{Algorithm, AlgorithmFamily, EncodingKey};
use serde_json::{Value, json};

use super::Signer;
use crate::Error;

/// A private key in memory. It is never saved.
#[derive(Clone)]
pub struct PrivateKey {
    key: EncodingKey,
    algorithm: Algorithm,
    id: Option<String>,
}

impl PrivateKey {
    /// Reads a key in PKCS #8, for an `algorithm` such as `ES256`, `RS256` or `EdDSA`.
    pub fn from_pem(pem: &str, algorithm: &str) -> Result<Self, Error> {
        let algorithm: Algorithm = algorithm.parse().map_err(unusable_key)?;
        let key = match algorithm.family() {
            AlgorithmFamily::Rsa => EncodingKey::from_rsa_pem(pem.as_bytes()),
            AlgorithmFamily::Ec => EncodingKey::from_ec_pem(pem.as_bytes()),
            AlgorithmFamily::Ed => EncodingKey::from_ed_pem(pem.as_bytes()),
            AlgorithmFamily::Hmac => return Err(unusable_key("HMAC has no private key")),
        };
        Ok(Self {
            key: key.map_err(unusable_key)?,
            algorithm,
            id: None,
        })
    }

    /// Names the key, for an authorization server that knows several of this client's.
    #[must_use]
    pub fn id(mut self, id: impl Into<String>) -> Self {
        self.id = Some(id.into());
        self
    }
}

impl Signer for PrivateKey {
    fn sign(&self, claims: &Value) -> Result<String, Error> {
        let mut header = json!({"typ": "JWT", "alg": self.algorithm});
        if let Some(id) = &self.id {
            header["kid"] = json!(id);
        }
        let encode = |part: &Value| URL_SAFE_NO_PAD.encode(part.to_string());
        let message = format!("{}.{}", encode(&header), encode(claims));
        // The provider is named, because the library's global one panics if another crate enables a second.
        let signer = (DEFAULT_PROVIDER.signer_factory)(&self.algorithm, &self.key);
        let signature = signer.map_err(unusable_key)?.try_sign(message.as_bytes());
        let signature = URL_SAFE_NO_PAD.encode(signature.map_err(unusable_key)?);
        Ok(format!("{message}.{signature}"))
    }
}

fn unusable_key(fault: impl std::fmt::Display) -> Error {
    Error::Invalid(format!(
        "the private key or its algorithm is unusable: {fault}"
    ))
}

impl std::fmt::Debug for PrivateKey {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "PrivateKey({:?})", self.algorithm)
    }
}
