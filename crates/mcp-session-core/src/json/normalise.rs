//! Rewrites the two kinds of valid JSON that serde_json refuses and real peers send.
//!
//! JavaScript writes half of a surrogate pair for a string that was cut inside an emoji. Programs that
//! keep every number as a float write `3.0` for an integer.

use std::borrow::Cow;

use super::{Json, strings};

/// The digits of `u128::MAX`, beyond which no integer type would take the number.
const MAX_DIGITS: usize = 39;

/// See [`Json::normalised`].
pub(super) fn normalise(json: Json<'_>) -> Cow<'_, str> {
    let text = json.text();
    let mut changed = String::new();
    let mut copied = 0;
    let mut at = 0;
    while let Some(&byte) = text.as_bytes().get(at) {
        let (len, replacement) = match byte {
            b'"' => string(&text[at..]),
            b'-' | b'0'..=b'9' => number(&text[at..]),
            _ => (1, None),
        };
        if let Some(replacement) = replacement {
            changed.push_str(&text[copied..at]);
            changed.push_str(&replacement);
            copied = at + len;
        }
        at += len;
    }
    if copied == 0 {
        return Cow::Borrowed(text);
    }
    Cow::Owned(changed + &text[copied..])
}

/// The length of the string that starts `text`, and its replacement if it needs one.
fn string(text: &str) -> (usize, Option<String>) {
    let contents_len = strings::find_end(&text.as_bytes()[1..]).expect("the JSON is valid");
    let string = &text[..contents_len + 2];
    if !string.contains(r"\u") || serde_json::from_str::<String>(string).is_ok() {
        return (string.len(), None);
    }
    let decoded = Json::trusted(string).string();
    (string.len(), serde_json::to_string(&decoded).ok())
}

/// The length of the number that starts `text`, and its replacement if it needs one.
fn number(text: &str) -> (usize, Option<String>) {
    let is_past_end = |next| !matches!(next, '0'..='9' | '-' | '+' | '.' | 'e' | 'E');
    let number = &text[..text.find(is_past_end).unwrap_or(text.len())];
    if !number.contains(['.', 'e', 'E']) {
        return (number.len(), None);
    }
    (number.len(), as_integer(number))
}

/// Writes a whole number as an integer. It moves digits, since a float would round a large one.
fn as_integer(number: &str) -> Option<String> {
    let (sign, unsigned) = number.split_at(usize::from(number.starts_with('-')));
    let (mantissa, exponent) = unsigned.split_once(['e', 'E']).unwrap_or((unsigned, "0"));
    let (whole, fraction) = mantissa.split_once('.').unwrap_or((mantissa, ""));
    let digits = [whole, fraction].concat();
    let significant = digits.trim_matches('0');
    if significant.is_empty() {
        return Some("0".into());
    }
    let trailing_zeros = digits.len() - digits.trim_end_matches('0').len();
    let exponent = i64::from(exponent.parse::<i32>().ok()?);
    let zeros = usize::try_from(exponent + trailing_zeros as i64 - fraction.len() as i64).ok()?;
    if significant.len().saturating_add(zeros) > MAX_DIGITS {
        return None;
    }
    Some([sign, significant, &"0".repeat(zeros)].concat())
}
