//! Validates JSON in one pass and builds nothing.
//!
//! serde_json's raw values check no depth, and give an object's text or its members but not both, so a
//! large payload would be read once for each level of the envelope.

use std::borrow::Cow;

use smallvec::SmallVec;

use super::{Json, strings};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Fault {
    Syntax,
    TooDeep,
}

#[derive(Clone)]
pub(crate) struct Scanner<'a> {
    text: &'a str,
    at: usize,
    depth_left: usize,
    /// Whether the text has been validated before, so that strings need only be passed over.
    is_valid: bool,
}

impl<'a> Scanner<'a> {
    pub(crate) fn new(text: &'a str, max_depth: usize) -> Self {
        Self {
            text,
            at: 0,
            depth_left: max_depth,
            is_valid: false,
        }
    }

    /// Starts at the byte `at`, so that the caller can leave out a byte order mark.
    pub(crate) fn starting_at(self, at: usize) -> Self {
        Self { at, ..self }
    }

    /// A scanner that finds the parts of a value.
    pub(crate) fn over(json: Json<'a>) -> Self {
        Self {
            is_valid: true,
            ..Self::new(json.text(), usize::MAX)
        }
    }

    /// The first byte of the next token.
    #[inline]
    pub(crate) fn peek(&mut self) -> Option<u8> {
        match *self.text.as_bytes().get(self.at)? {
            byte if byte > b' ' => Some(byte),
            _ => self.peek_past_white_space(),
        }
    }

    fn peek_past_white_space(&mut self) -> Option<u8> {
        loop {
            match *self.text.as_bytes().get(self.at)? {
                b' ' | b'\t' | b'\n' | b'\r' => self.at += 1,
                byte => return Some(byte),
            }
        }
    }

    /// How far into the text it has come.
    pub(crate) fn position(&self) -> usize {
        self.at
    }

    /// Checks that nothing but white space is left.
    pub(crate) fn end(&mut self) -> Result<(), Fault> {
        self.peek().map_or(Ok(()), |_| Err(Fault::Syntax))
    }

    /// Passes over an object. `member` gets each key, and must pass over its value.
    #[inline]
    pub(crate) fn object(
        &mut self,
        mut member: impl FnMut(&mut Self, &str) -> Result<(), Fault>,
    ) -> Result<(), Fault> {
        self.container(b'{', |scanner| {
            let key = scanner.key()?;
            member(scanner, &key)
        })
    }

    /// Passes over the array or object that `opener` begins. `item` must pass over each item.
    #[inline]
    pub(crate) fn container(
        &mut self,
        opener: u8,
        mut item: impl FnMut(&mut Self) -> Result<(), Fault>,
    ) -> Result<(), Fault> {
        self.enter(opener)?;
        let mut first = true;
        while self.has_item(opener, &mut first)? {
            item(self)?;
        }
        Ok(())
    }

    /// Passes over any value, and gives it.
    #[inline]
    pub(crate) fn value(&mut self) -> Result<Json<'a>, Fault> {
        // Peeking passes over white space, which is not part of the value.
        self.peek();
        let start = self.at;
        self.skip_value()?;
        Ok(Json::trusted(&self.text[start..self.at]))
    }

    /// Passes over any value.
    #[inline(always)]
    pub(crate) fn skip_value(&mut self) -> Result<(), Fault> {
        match self.peek().ok_or(Fault::Syntax)? {
            opener @ (b'{' | b'[') => self.nested(opener),
            first => self.scalar(first),
        }
    }

    /// Passes over an array or object. It does not recurse, so that no setting for the depth can overflow the stack.
    fn nested(&mut self, mut opener: u8) -> Result<(), Fault> {
        let mut outer_openers = SmallVec::<[u8; 16]>::new();
        let mut first = true;
        self.enter(opener)?;
        loop {
            if !self.has_item(opener, &mut first)? {
                match outer_openers.pop() {
                    Some(outer) => opener = outer,
                    None => return Ok(()),
                }
                continue;
            }
            if opener == b'{' {
                self.string()?;
                self.expect(b':')?;
            }
            match self.peek().ok_or(Fault::Syntax)? {
                inner @ (b'{' | b'[') => {
                    self.enter(inner)?;
                    outer_openers.push(opener);
                    opener = inner;
                    first = true;
                }
                other => self.scalar(other)?,
            }
        }
    }

    /// Passes over `opener`.
    #[inline]
    pub(super) fn enter(&mut self, opener: u8) -> Result<(), Fault> {
        self.expect(opener)?;
        self.depth_left = self.depth_left.checked_sub(1).ok_or(Fault::TooDeep)?;
        Ok(())
    }

    /// Moves to the container's next item, or else past its end.
    #[inline(always)]
    pub(super) fn has_item(&mut self, opener: u8, first: &mut bool) -> Result<bool, Fault> {
        let first = std::mem::take(first);
        let closer = if opener == b'{' { b'}' } else { b']' };
        match self.peek() {
            Some(b',') if !first => self.at += 1,
            Some(next) if next == closer => {
                self.at += 1;
                self.depth_left += 1;
                return Ok(false);
            }
            _ if first => {}
            _ => return Err(Fault::Syntax),
        }
        Ok(true)
    }

    /// Passes over a key and its colon.
    #[inline(always)]
    pub(super) fn key(&mut self) -> Result<Cow<'a, str>, Fault> {
        let (start, is_plain) = self.string()?;
        let key = if is_plain {
            Cow::Borrowed(&self.text[start..self.at - 1])
        } else {
            let (key, _) = strings::decode(&self.text[start..self.at]).ok_or(Fault::Syntax)?;
            key
        };
        self.expect(b':')?;
        Ok(key)
    }

    /// Decodes the next value, which must be a string that has been validated.
    pub(crate) fn decode_string(&mut self) -> Result<Cow<'a, str>, Fault> {
        self.expect(b'"')?;
        let (text, end) = strings::decode(&self.text[self.at..]).ok_or(Fault::Syntax)?;
        self.at += end + 1;
        Ok(text)
    }

    /// Passes over a string. Returns where its contents start, and whether they are free of escapes.
    #[inline(always)]
    fn string(&mut self) -> Result<(usize, bool), Fault> {
        self.expect(b'"')?;
        let (start, contents) = (self.at, &self.text.as_bytes()[self.at..]);
        let plain = strings::plain_len(contents);
        let is_plain = contents.get(plain) == Some(&b'"');
        self.at += plain + 1;
        if !is_plain {
            let rest = &contents[plain..];
            let end = if self.is_valid {
                strings::find_end(rest)
            } else {
                strings::validate(rest)
            };
            self.at += end.ok_or(Fault::Syntax)?;
        }
        Ok((start, is_plain))
    }

    #[inline(always)]
    fn scalar(&mut self, first: u8) -> Result<(), Fault> {
        let rest = &self.text.as_bytes()[self.at..];
        let after = match first {
            b'"' => return self.string().map(|_| ()),
            b't' => rest.strip_prefix(b"true"),
            b'f' => rest.strip_prefix(b"false"),
            b'n' => rest.strip_prefix(b"null"),
            _ => after_number(rest),
        };
        self.at = self.text.len() - after.ok_or(Fault::Syntax)?.len();
        Ok(())
    }

    #[inline(always)]
    fn expect(&mut self, token: u8) -> Result<(), Fault> {
        let is_next = self.text.as_bytes().get(self.at) == Some(&token);
        if !is_next && self.peek_past_white_space() != Some(token) {
            return Err(Fault::Syntax);
        }
        self.at += 1;
        Ok(())
    }
}

#[inline]
fn after_number(text: &[u8]) -> Option<&[u8]> {
    fn after_digits(text: &[u8]) -> Option<&[u8]> {
        let count = text.iter().take_while(|byte| byte.is_ascii_digit()).count();
        (count > 0).then(|| &text[count..])
    }
    let unsigned = text.strip_prefix(b"-").unwrap_or(text);
    let mut rest = unsigned
        .strip_prefix(b"0")
        .or_else(|| after_digits(unsigned))?;
    if let [b'.', fraction @ ..] = rest {
        rest = after_digits(fraction)?;
    }
    match rest {
        [b'e' | b'E', b'+' | b'-', exponent @ ..] | [b'e' | b'E', exponent @ ..] => {
            after_digits(exponent)
        }
        _ => Some(rest),
    }
}
