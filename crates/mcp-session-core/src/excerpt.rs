//! Quoting what a peer sent.

use std::fmt;

/// A peer's text, fit for an error message or a log: quoted, escaped and cut short.
#[derive(Clone, Copy, Debug)]
pub struct Excerpt<'a>(pub &'a str);

impl fmt::Display for Excerpt<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let (shown, more) = match self.0.char_indices().nth(80) {
            Some((end, _)) => (&self.0[..end], "…"),
            None => (self.0, ""),
        };
        write!(f, "'{}{more}'", shown.escape_debug())
    }
}
