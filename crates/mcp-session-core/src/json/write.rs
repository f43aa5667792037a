//! Appends JSON to a buffer, always on one line: a line break would end an SSE field or a stdio message.

use serde::Serialize;

use super::Json;

pub(crate) trait JsonWriter {
    /// Appends text of our own, as it is.
    fn text(&mut self, text: &str) -> &mut Self;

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
        let (first, mut rest) = split_piece(contents);
        json_escape_simd::escape_into(first, self);
        while !rest.is_empty() {
            // Each piece comes quoted. Its opening quote lands on the last byte so far, which is put back.
            let last = self.len() - 2;
            let covered = self[last];
            self.truncate(last);
            let piece;
            (piece, rest) = split_piece(rest);
            json_escape_simd::escape_into(piece, self);
            self[last] = covered;
        }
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
        if json.text().starts_with(['{', '[']) {
            unfold(&mut self[start..]);
        }
        self
    }

    fn value(&mut self, value: &(impl Serialize + ?Sized)) -> serde_json::Result<&mut Self> {
        let start = self.len();
        super::encode::encode(self, value)?;
        // A `RawValue` inside `value` keeps the layout that it arrived in.
        unfold(&mut self[start..]);
        Ok(self)
    }
}

/// The escaper reserves six times its input, so a long string goes through it in pieces.
fn split_piece(text: &str) -> (&str, &str) {
    let end = (0..=text.len().min(4096)).rfind(|&end| text.is_char_boundary(end));
    text.split_at(end.unwrap_or(0))
}

/// In valid JSON a line break can only be white space between tokens.
fn unfold(mut json: &mut [u8]) {
    while let Some(at) = memchr::memchr2(b'\n', b'\r', json) {
        json[at] = b' ';
        json = &mut json[at + 1..];
    }
}
