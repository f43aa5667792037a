//! What a flow is asked for, and what passes between it and its host.

use url::Url;

use super::{Authorization, Saved, Token};
use crate::{Challenge, Error, Fetch, Fetched, Network, Secret, Time};

/// Why the client turns to OAuth.
#[derive(Clone, Debug)]
pub enum Need {
    /// It is about to send a request, and has no token or one that is due for a refresh. This never leads
    /// to a login, since the server may not want one.
    Current,
    /// The server answered 401, or 403 for `insufficient_scope`.
    Refused {
        /// The token that the request carried.
        token: Option<Secret>,
        /// What the server said.
        challenge: Challenge,
        /// Whether the same request had been refused before, and was sent again with this token.
        is_repeat: bool,
    },
    /// The user wants to log in, whatever is saved.
    Login,
    /// The user wants the tokens revoked and forgotten.
    Logout,
}

/// What one flow is for.
#[derive(Clone, Debug)]
pub struct Goal {
    /// The MCP server's URL.
    pub server: Url,
    /// Where that server is, which limits where its metadata may lead.
    pub network: Network,
    /// What the client needs.
    pub need: Need,
    /// When the need arose, before any wait for the lock. A login that has ended since then counts as
    /// this client's own, whether it succeeded or failed.
    pub asked_at: Time,
}

/// What the host must do next.
#[derive(Debug)]
pub enum Step {
    /// Store this before taking the next step. A rotated refresh token exists nowhere else.
    Save(Box<Saved>),
    /// Make this request, and give [`Input::Response`].
    Fetch(Fetch),
    /// Get ready for the browser's return, and give [`Input::RedirectUri`].
    Listen {
        /// The redirect URI that was used before, which the authorization server may insist on.
        previous: Option<String>,
    },
    /// Send the user to the authorization server, and give [`Input::Callback`].
    Authorize(Authorization),
    /// The flow is over. With no token, the client goes on as it was.
    Done(Result<Option<Token>, Error>),
}

/// The outcome of a [`Step`].
pub enum Input {
    /// For [`Step::Fetch`].
    Response(Fetched),
    /// For [`Step::Listen`]: where the authorization server should send the browser.
    RedirectUri(Result<String, Error>),
    /// For [`Step::Authorize`]: the URL to which the browser was sent, or just its path and query.
    Callback(Result<String, Error>),
}

/// Responses and callbacks hold secrets, so only the kind is shown.
impl std::fmt::Debug for Input {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str(match self {
            Self::Response(_) => "Response(..)",
            Self::RedirectUri(_) => "RedirectUri(..)",
            Self::Callback(_) => "Callback(..)",
        })
    }
}

/// An input that does not answer the flow's last step. The flow is unchanged.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
#[error("the flow is not waiting for this input")]
pub struct UnexpectedInput;
