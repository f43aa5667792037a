//! What a token provider may give.

use std::error::Error;

use mcp_session_core::client::{Token, TokenError};

/// The outcome of a token provider: a token, or none, or with `Result` the reason that there is none.
pub trait TokenOutcome {
    /// With `Ok(None)`, requests go on with the token that they had.
    fn into_token(self) -> Result<Option<Token>, TokenError>;
}

impl TokenOutcome for Option<String> {
    fn into_token(self) -> Result<Option<Token>, TokenError> {
        Ok(self.map(Token::new))
    }
}

impl<E: Into<Box<dyn Error + Send + Sync>>> TokenOutcome for Result<String, E> {
    fn into_token(self) -> Result<Option<Token>, TokenError> {
        self.map(Some).into_token()
    }
}

impl<E: Into<Box<dyn Error + Send + Sync>>> TokenOutcome for Result<Option<String>, E> {
    fn into_token(self) -> Result<Option<Token>, TokenError> {
        self.map(|token| token.map(Token::new)).into_token()
    }
}

impl<E: Into<Box<dyn Error + Send + Sync>>> TokenOutcome for Result<Option<Token>, E> {
    fn into_token(self) -> Result<Option<Token>, TokenError> {
        self.map_err(TokenError::new)
    }
}
