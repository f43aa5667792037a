//! JSON that stays text until someone asks for a part of it.

mod block;
mod decode;
mod encode;
mod escape;
mod line_breaks;
mod normalise;
mod scan;
mod strings;
mod unescape;
mod write;

use std::borrow::Cow;
use std::fmt;

use serde::{Deserialize, Serialize};
use serde_json::value::RawValue;

pub(crate) use scan::{Fault, Scanner};
pub(crate) use write::{JsonWriter, one_line};

/// One valid JSON value, borrowed from the message that holds it.
///
/// ```
/// use mcp_session_core::Json;
///
/// let params = Json::new(r#"{"uri": "file:///a", "size": 3}"#)?;
/// assert_eq!(params.get("uri").and_then(Json::string).as_deref(), Some("file:///a"));
/// assert_eq!(params.get("size").map(Json::text), Some("3"));
/// # Ok::<(), serde_json::Error>(())
/// ```
#[derive(Clone, Copy, PartialEq, Eq)]
pub struct Json<'a>(&'a str);

impl<'a> Json<'a> {
    /// `{}`
    pub const EMPTY_OBJECT: Json<'static> = Json("{}");

    /// Checks that `text` is one JSON value.
    pub fn new(text: &'a str) -> serde_json::Result<Self> {
        serde_json::from_str::<&RawValue>(text).map(Self::from)
    }

    /// For text that is known to be one value with no space around it.
    pub(crate) const fn trusted(text: &'a str) -> Self {
        Self(text)
    }

    /// The value as it was written.
    pub fn text(self) -> &'a str {
        self.0
    }

    /// Decodes the value as serde_json does, and also takes what [`Self::normalised`] mends. An error
    /// names the field that caused it.
    ///
    /// ```
    /// use std::collections::BTreeMap;
    ///
    /// use mcp_session_core::Json;
    ///
    /// let sizes: BTreeMap<String, u32> = Json::new(r#"{"cut \ud83d": 3.0}"#)?.parse()?;
    /// assert_eq!(sizes["cut \u{fffd}"], 3);
    ///
    /// let error = Json::new(r#"{"size": -1}"#)?.parse::<BTreeMap<String, u32>>().unwrap_err();
    /// assert_eq!(error.to_string(), "`size`: invalid value: integer `-1`, expected u32");
    /// # Ok::<(), serde_json::Error>(())
    /// ```
    pub fn parse<T: Deserialize<'a>>(self) -> serde_json::Result<T> {
        decode::decode(self)
    }

    /// The text with U+FFFD for each half of a surrogate pair that stands alone, and with each whole
    /// number written as an integer. It is for a decoder other than [`Self::parse`].
    pub fn normalised(self) -> Cow<'a, str> {
        normalise::normalise(self)
    }

    /// The value's contents, if it is a string. Half of a surrogate pair becomes U+FFFD.
    #[inline]
    pub fn string(self) -> Option<Cow<'a, str>> {
        let rest = self.0.strip_prefix('"')?;
        // Names, IDs and versions are too short to gain from the block scan.
        if rest.len() < 32 && !rest.bytes().any(|byte| byte == b'\\') {
            return rest.strip_suffix('"').map(Cow::Borrowed);
        }
        strings::decode(rest).map(|(text, _)| text)
    }

    /// The member called `key`, if the value is an object that has one. Of several, the last counts.
    pub fn get(self, key: &str) -> Option<Self> {
        let mut found = None;
        self.for_each_member(|name, value| {
            if name == key {
                found = Some(value);
            }
        });
        found
    }

    /// Calls `visit` with each member, if the value is an object.
    pub fn for_each_member(self, mut visit: impl FnMut(&str, Json<'a>)) {
        // Valid JSON fails the scan only by not being an object, and then it has no members.
        let _ = Scanner::over(self)
            .object(|scanner, key| scanner.value().map(|value| visit(key, value)));
    }

    /// Whether the value is an object.
    pub fn is_object(self) -> bool {
        self.0.starts_with('{')
    }

    /// Whether the value is a string.
    pub fn is_string(self) -> bool {
        self.0.starts_with('"')
    }

    /// Whether the value is a number.
    pub fn is_number(self) -> bool {
        matches!(self.0.as_bytes().first(), Some(b'-' | b'0'..=b'9'))
    }

    /// Whether the value is `null`.
    pub fn is_null(self) -> bool {
        self.0 == "null"
    }

    /// Whether this is how some encoder says "no object": `null`, or the `[]` that PHP and Lua write for
    /// an empty map.
    pub(crate) fn is_nothing(self) -> bool {
        self.is_null()
            || self
                .0
                .strip_prefix('[')
                .is_some_and(|rest| rest.trim_ascii_start() == "]")
    }

    /// Whether two request IDs or progress tokens are the same, however their strings were escaped.
    pub(crate) fn same_id(self, other: Json<'_>) -> bool {
        if self.0 == other.0 {
            return true;
        }
        let Some(text) = self.string() else {
            return false;
        };
        // Different halves of surrogate pairs all decode to U+FFFD.
        !text.contains(char::REPLACEMENT_CHARACTER) && other.string() == Some(text)
    }
}

impl<'a> From<&'a RawValue> for Json<'a> {
    fn from(raw: &'a RawValue) -> Self {
        Self(raw.get())
    }
}

impl Serialize for Json<'_> {
    fn serialize<S: serde::Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serde_json::from_str::<&RawValue>(self.0)
            .map_err(serde::ser::Error::custom)?
            .serialize(serializer)
    }
}

impl fmt::Display for Json<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(self.0)
    }
}

impl fmt::Debug for Json<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(self.0)
    }
}

/// The integer that `42` or `42.0` is, within the range where a float tells neighbours apart.
pub(crate) fn safe_integer(text: &str) -> Option<i64> {
    let number: f64 = serde_json::from_str(text).ok()?;
    (number.fract() == 0.0 && number.abs() < 2_f64.powi(53)).then_some(number as i64)
}

/// Where a part of a text lies, so that the text's owner can keep it without borrowing from itself.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) struct Span {
    start: u32,
    end: u32,
}

impl Span {
    /// The longest text that spans can describe.
    pub(crate) const MAX_TEXT: u64 = u32::MAX as u64;

    /// `part` must be a slice of `whole`.
    pub(crate) fn within(whole: &[u8], part: &[u8]) -> Self {
        let start = part.as_ptr().addr() - whole.as_ptr().addr();
        Self::between(start, start + part.len())
    }

    pub(crate) fn between(start: usize, end: usize) -> Self {
        Self {
            start: start as u32,
            end: end as u32,
        }
    }

    pub(crate) fn range(self) -> std::ops::Range<usize> {
        self.start as usize..self.end as usize
    }

    pub(crate) fn is_empty(self) -> bool {
        self.start == self.end
    }
}
