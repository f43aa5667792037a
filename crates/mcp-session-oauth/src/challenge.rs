//! The `WWW-Authenticate` header of a 401 or a 403.

use http_auth::ChallengeParser;

use crate::Scopes;

/// This bounds the work that a header full of commas can cause.
const MAX_RESTARTS: usize = 32;

/// What a server says in its `Bearer` challenge (RFC 6750, section 3).
#[derive(Clone, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Challenge {
    /// Where its protected resource metadata is (RFC 9728, section 5.1).
    pub resource_metadata: Option<String>,
    /// The scopes that the request needs.
    pub scopes: Scopes,
    /// Why the token was refused, such as `invalid_token`.
    pub error: Option<String>,
    /// The same, for a person.
    pub description: Option<String>,
}

impl Challenge {
    /// Reads the `Bearer` challenge among those of `header`. If there is none that can be read, the
    /// result is empty, and discovery goes by the well-known URLs.
    pub fn parse(header: &str) -> Self {
        // The parser stops at a challenge that it cannot read, such as `Negotiate abc==`. So it is started
        // again after each comma.
        let commas = header.match_indices(',').take(MAX_RESTARTS);
        let rests = commas.map(|(at, _)| &header[at + 1..]);
        let bearer = std::iter::once(header)
            .chain(rests)
            .flat_map(|text| ChallengeParser::new(text.trim()).map_while(Result::ok))
            .find(|challenge| challenge.scheme.eq_ignore_ascii_case("bearer"));
        let Some(bearer) = bearer else {
            return Self::default();
        };
        let parameter = |wanted: &str| {
            let mut parameters = bearer.params.iter();
            let (_, value) = parameters.find(|(name, _)| name.eq_ignore_ascii_case(wanted))?;
            Some(value.to_unescaped())
        };
        Self {
            resource_metadata: parameter("resource_metadata"),
            scopes: Scopes::parse(&parameter("scope").unwrap_or_default()),
            error: parameter("error"),
            description: parameter("error_description"),
        }
    }

    /// Reads the challenge of a response, which may have several `WWW-Authenticate` lines.
    pub fn of(headers: &http::HeaderMap) -> Self {
        let lines = headers.get_all(http::header::WWW_AUTHENTICATE).iter();
        let mut challenges = lines.filter_map(|line| line.to_str().ok()).map(Self::parse);
        challenges
            .find(|challenge| *challenge != Self::default())
            .unwrap_or_default()
    }

    /// Whether the token is valid, but does not allow the request.
    pub fn is_insufficient_scope(&self) -> bool {
        self.error.as_deref() == Some("insufficient_scope")
    }
}
