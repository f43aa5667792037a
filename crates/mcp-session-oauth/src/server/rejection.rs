//! Why a request's token does not do.

use crate::Scopes;

/// Why a request's token does not do. The messages quote nothing from the token, and go to the client.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
#[allow(missing_docs, reason = "each message is the variant's description")]
pub enum Rejection {
    #[error("the request has no bearer token")]
    NoToken,
    #[error("the token is not a signed JWT")]
    NotJwt,
    #[error("the token's type says that it is not an access token")]
    NotAccessToken,
    #[error("the token is not signed with a public-key algorithm that this server supports")]
    Algorithm,
    #[error("the token is signed with a key that the issuer does not publish")]
    UnknownKey,
    #[error("the token's signature is wrong")]
    Signature,
    #[error("the token is from another issuer")]
    Issuer,
    #[error("the token is for another audience; ask for it with this server as the resource")]
    Audience,
    #[error("the token has expired")]
    Expired,
    #[error("the token is not valid yet")]
    NotYetValid,
    #[error("the token has no valid {0} claim")]
    MissingClaim(&'static str),
    #[error("the token is bound to a key, and this server takes only bearer tokens")]
    SenderConstrained,
    #[error("the token is unknown or has been revoked")]
    Inactive,
    #[error("the request needs the scope {0}")]
    InsufficientScope(Scopes),
    /// This is the server's trouble, so the client is not told to log in again.
    #[error("tokens cannot be checked, because the authorization server is unavailable")]
    Unavailable,
}
