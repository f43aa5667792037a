//! Decodes valid JSON as serde_json does, but takes the strings in objects and lists through our faster
//! path. Every other kind of value is handed to serde_json.

use std::borrow::Cow;

use serde::de::value::BorrowedStrDeserializer;
use serde::de::{
    self, DeserializeSeed, Deserializer, IntoDeserializer, MapAccess, SeqAccess, Visitor,
};
use serde_json::{Error, Result};

use super::scan::{Fault, Scanner};

impl From<Fault> for Error {
    fn from(fault: Fault) -> Self {
        de::Error::custom(format_args!("{fault:?}"))
    }
}

pub(super) struct Decoder<'s, 'a>(pub(super) &'s mut Scanner<'a>);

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
        self.has_next()?
            .then(|| seed.deserialize(Decoder(self.scanner)))
            .transpose()
    }
}

impl<'a> MapAccess<'a> for Items<'_, 'a> {
    type Error = Error;

    fn next_key_seed<S: DeserializeSeed<'a>>(&mut self, seed: S) -> Result<Option<S::Value>> {
        self.has_next()?
            .then(|| match self.scanner.key()?.ok_or(Fault::Syntax)? {
                Cow::Borrowed(key) => seed.deserialize(BorrowedStrDeserializer::new(key)),
                Cow::Owned(key) => seed.deserialize(key.into_deserializer()),
            })
            .transpose()
    }

    fn next_value_seed<S: DeserializeSeed<'a>>(&mut self, seed: S) -> Result<S::Value> {
        seed.deserialize(Decoder(self.scanner))
    }
}
