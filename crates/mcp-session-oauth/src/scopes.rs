//! Sets of scopes.

use std::collections::BTreeSet;
use std::fmt;

use serde::{Deserialize, Serialize};

/// A set of scopes. It is written and parsed as OAuth has it, with spaces between them.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(from = "Vec<String>")]
pub struct Scopes(BTreeSet<String>);

impl Scopes {
    /// Splits `text` at white space.
    pub fn parse(text: &str) -> Self {
        Self::from_iter([text])
    }

    /// Whether there are none.
    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    /// Whether `scope` is among these.
    pub fn contains(&self, scope: &str) -> bool {
        self.0.contains(scope)
    }

    /// Whether all of `other` are among these.
    pub fn covers(&self, other: &Self) -> bool {
        self.0.is_superset(&other.0)
    }

    /// Adds all of `other`.
    pub fn add(&mut self, other: &Self) {
        self.0.extend(other.0.iter().cloned());
    }

    /// The scopes, in alphabetical order.
    pub fn iter(&self) -> impl Iterator<Item = &str> {
        self.0.iter().map(String::as_str)
    }
}

/// Each item is split at white space.
impl<T: AsRef<str>> FromIterator<T> for Scopes {
    fn from_iter<I: IntoIterator<Item = T>>(items: I) -> Self {
        let mut scopes = BTreeSet::new();
        for item in items {
            scopes.extend(item.as_ref().split_whitespace().map(escape));
        }
        Self(scopes)
    }
}

/// Percent-encodes what RFC 6749 does not allow in a scope, so that a set is safe in a header or a log.
/// If such a scope were left out, a server that requires it would admit everyone.
fn escape(scope: &str) -> String {
    let mut escaped = String::new();
    for byte in scope.bytes() {
        if byte.is_ascii_graphic() && byte != b'"' && byte != b'\\' {
            escaped.push(byte.into());
        } else {
            escaped += &format!("%{byte:02X}");
        }
    }
    escaped
}

impl From<Vec<String>> for Scopes {
    fn from(scopes: Vec<String>) -> Self {
        Self::from_iter(scopes)
    }
}

impl fmt::Display for Scopes {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.iter().collect::<Vec<_>>().join(" "))
    }
}
