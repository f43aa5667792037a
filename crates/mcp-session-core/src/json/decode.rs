//! Decodes valid JSON into the application's types.
//!
//! Large messages are mostly strings in objects and lists, so [`Decoder`] reads those itself. It hands every
//! other kind of value to serde_json, which also has the last word whenever [`Decoder`] fails.

use std::borrow::Cow;

use serde::de::value::BorrowedStrDeserializer;
use serde::de::{
    self, Deserialize, DeserializeSeed, Deserializer, IntoDeserializer, MapAccess, SeqAccess,
    Visitor,
};
use serde_json::{Error, Result};

use super::Json;
use super::scan::{Fault, Scanner};

/// How deep serde_json decodes.
const MAX_DEPTH: usize = 127;

/// See [`Json::parse`].
pub(super) fn decode<'a, T: Deserialize<'a>>(json: Json<'a>) -> Result<T> {
    if let Ok(value) = T::deserialize(Decoder(&mut Scanner::new(json.text(), MAX_DEPTH))) {
        return Ok(value);
    }
    let mut as_written = serde_json::Deserializer::from_str(json.text());
    let error = match serde_path_to_error::deserialize(&mut as_written) {
        Ok(value) => return Ok(value),
        Err(error) => error,
    };
    let Cow::Owned(text) = json.normalised() else {
        return Err(name_field(error));
    };
    // Nothing can borrow from a reader, so `text` need not live as long as the value.
    let mut normalised = serde_json::Deserializer::from_reader(text.as_bytes());
    serde_path_to_error::deserialize(&mut normalised).map_err(name_field)
}

/// Puts the field in place of the line and column, which mean nothing to whoever sent the message.
fn name_field(error: serde_path_to_error::Error<Error>) -> Error {
    let (path, cause) = (error.path(), error.inner());
    let message = cause.to_string();
    let position = format!(" at line {} column {}", cause.line(), cause.column());
    let message = message.strip_suffix(&position).unwrap_or(&message);
    if path.iter().len() == 0 {
        return de::Error::custom(message);
    }
    de::Error::custom(format_args!("`{path}`: {message}"))
}

impl From<Fault> for Error {
    fn from(fault: Fault) -> Self {
        de::Error::custom(format_args!("{fault:?}"))
    }
}

struct Decoder<'s, 'a>(&'s mut Scanner<'a>);

impl<'a> Decoder<'_, 'a> {
    fn serde_json(self) -> Result<serde_json::Deserializer<serde_json::de::StrRead<'a>>> {
        Ok(serde_json::Deserializer::from_str(self.0.value()?.text()))
    }

    fn items<T>(
        self,
        opener: u8,
        visit: impl FnOnce(&mut Items<'_, 'a>) -> Result<T>,
    ) -> Result<T> {
        self.0.enter(opener)?;
        let mut items = Items {
            scanner: self.0,
            opener,
            first: true,
            ended: false,
        };
        let value = visit(&mut items)?;
        if items.has_next()? {
            Err(Fault::Syntax.into())
        } else {
            Ok(value)
        }
    }
}

macro_rules! hand_over {
    ($($method:ident($($argument:ident: $kind:ty),*))*) => {$(
        fn $method<V: Visitor<'a>>(self, $($argument: $kind,)* visitor: V) -> Result<V::Value> {
            self.serde_json()?.$method($($argument,)* visitor)
        }
    )*};
}

impl<'a> Deserializer<'a> for Decoder<'_, 'a> {
    type Error = Error;

    fn deserialize_any<V: Visitor<'a>>(self, visitor: V) -> Result<V::Value> {
        match self.0.peek() {
            Some(b'"') => self.deserialize_str(visitor),
            Some(b'{') => self.deserialize_map(visitor),
            Some(b'[') => self.deserialize_seq(visitor),
            _ => self.serde_json()?.deserialize_any(visitor),
        }
    }

    fn deserialize_str<V: Visitor<'a>>(self, visitor: V) -> Result<V::Value> {
        match self.0.decode_string()? {
            Cow::Borrowed(text) => visitor.visit_borrowed_str(text),
            Cow::Owned(text) => visitor.visit_string(text),
        }
    }

    fn deserialize_string<V: Visitor<'a>>(self, visitor: V) -> Result<V::Value> {
        self.deserialize_str(visitor)
    }

    fn deserialize_option<V: Visitor<'a>>(self, visitor: V) -> Result<V::Value> {
        if self.0.peek() == Some(b'n') {
            self.serde_json()?.deserialize_option(visitor)
        } else {
            visitor.visit_some(self)
        }
    }

    fn deserialize_seq<V: Visitor<'a>>(self, visitor: V) -> Result<V::Value> {
        self.items(b'[', |items| visitor.visit_seq(items))
    }

    fn deserialize_struct<V: Visitor<'a>>(
        self,
        _: &'static str,
        _: &'static [&'static str],
        visitor: V,
    ) -> Result<V::Value> {
        self.deserialize_map(visitor)
    }

    fn deserialize_map<V: Visitor<'a>>(self, visitor: V) -> Result<V::Value> {
        self.items(b'{', |items| visitor.visit_map(items))
    }

    fn deserialize_ignored_any<V: Visitor<'a>>(self, visitor: V) -> Result<V::Value> {
        self.0.value()?;
        visitor.visit_unit()
    }

    hand_over! {
        deserialize_bool() deserialize_char() deserialize_f32() deserialize_f64()
        deserialize_i8() deserialize_i16() deserialize_i32() deserialize_i64() deserialize_i128()
        deserialize_u8() deserialize_u16() deserialize_u32() deserialize_u64() deserialize_u128()
        deserialize_bytes() deserialize_byte_buf() deserialize_unit() deserialize_identifier()
        deserialize_unit_struct(name: &'static str) deserialize_newtype_struct(name: &'static str)
        deserialize_tuple(len: usize) deserialize_tuple_struct(name: &'static str, len: usize)
        deserialize_enum(name: &'static str, variants: &'static [&'static str])
    }
}

struct Items<'s, 'a> {
    scanner: &'s mut Scanner<'a>,
    opener: u8,
    first: bool,
    ended: bool,
}

impl Items<'_, '_> {
    fn has_next(&mut self) -> Result<bool> {
        self.ended = self.ended || !self.scanner.has_item(self.opener, &mut self.first)?;
        Ok(!self.ended)
    }
}

impl<'a> SeqAccess<'a> for Items<'_, 'a> {
    type Error = Error;

    fn next_element_seed<S: DeserializeSeed<'a>>(&mut self, seed: S) -> Result<Option<S::Value>> {
        if !self.has_next()? {
            return Ok(None);
        }
        seed.deserialize(Decoder(self.scanner)).map(Some)
    }
}

impl<'a> MapAccess<'a> for Items<'_, 'a> {
    type Error = Error;

    fn next_key_seed<S: DeserializeSeed<'a>>(&mut self, seed: S) -> Result<Option<S::Value>> {
        if !self.has_next()? {
            return Ok(None);
        }
        let key = match self.scanner.key()? {
            Cow::Borrowed(key) => seed.deserialize(BorrowedStrDeserializer::new(key)),
            Cow::Owned(key) => seed.deserialize(key.into_deserializer()),
        };
        key.map(Some)
    }

    fn next_value_seed<S: DeserializeSeed<'a>>(&mut self, seed: S) -> Result<S::Value> {
        seed.deserialize(Decoder(self.scanner))
    }
}
