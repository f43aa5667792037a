//! Appends JSON to a buffer, always on one line, since a line break would end an SSE field or a stdio
//! message.

use serde::Serialize;

use super::Json;
use super::encode::encode;
use super::escape::escape;
use super::line_breaks::keep_on_one_line;

pub(crate) trait JsonWriter {
    /// Appends text of our own, as it is.
    fn text(&mut self, text: &str) -> &mut Self;

    /// Appends `contents` as a JSON string.
    fn string(&mut self, contents: &str) -> &mut Self;

    fn integer(&mut self, number: impl itoa::Integer) -> &mut Self;

    fn json(&mut self, json: Json<'_>) -> &mut Self;

    fn value(&mut self, value: &(impl Serialize + ?Sized)) -> serde_json::Result<&mut Self>;
}

impl JsonWriter for Vec<u8> {
    #[inline]
    fn text(&mut self, text: &str) -> &mut Self {
        self.extend_from_slice(text.as_bytes());
        self
    }

    #[inline]
    fn string(&mut self, contents: &str) -> &mut Self {
        self.push(b'"');
        escape(contents, self);
        self.push(b'"');
        self
    }

    #[inline]
    fn integer(&mut self, number: impl itoa::Integer) -> &mut Self {
        self.text(itoa::Buffer::new().format(number))
    }

    #[inline]
    fn json(&mut self, json: Json<'_>) -> &mut Self {
        let start = self.len();
        self.text(json.text());
        if !json.is_number() {
            keep_on_one_line(self, start);
        }
        self
    }

    fn value(&mut self, value: &(impl Serialize + ?Sized)) -> serde_json::Result<&mut Self> {
        let start = self.len();
        encode(self, value)?;
        keep_on_one_line(self, start);
        Ok(self)
    }
}

/// A value of ours as text that [`JsonWriter::text`] may append.
pub(crate) fn one_line(value: &serde_json::Value) -> String {
    let mut out = Vec::new();
    out.value(value).expect("a `Value` always serialises");
    String::from_utf8(out).expect("only text was written")
}

#[cfg(test)]
mod tests {
    use serde_json::value::RawValue;

    use super::*;

    #[test]
    fn a_string_means_the_same_and_holds_no_line_break_wherever_its_blocks_end() {
        for padding in 0..200 {
            let text = "x".repeat(padding) + "\u{2028}\"\\\n\u{85}é〨🚀\u{2029}";
            let expected = serde_json::to_string(&text)
                .unwrap()
                .replace('\u{85}', r"\u0085")
                .replace('\u{2028}', r"\u2028")
                .replace('\u{2029}', r"\u2029");
            assert_eq!(*Vec::new().string(&text), expected.as_bytes());
            assert_eq!(*Vec::new().value(&text).unwrap(), expected.as_bytes());
        }
    }

    #[test]
    fn raw_json_changes_only_where_it_would_break_the_line() {
        for (raw, expected) in [
            ("{\"a\u{2028}\":\r\n[1.0]}", r#"{"a\u2028":  [1.0]}"#),
            ("\"\\\\\u{85}\\ud83d\"", r#""\\\u0085\ud83d""#),
        ] {
            let raw = RawValue::from_string(raw.into()).unwrap();
            assert_eq!(*Vec::new().json((&*raw).into()), expected.as_bytes());
            assert_eq!(*Vec::new().value(&raw).unwrap(), expected.as_bytes());
        }
    }
}
