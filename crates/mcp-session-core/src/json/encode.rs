//! Encodes a value as serde_json does, but with our own escaper for long strings.
//!
//! serde_json escapes a byte at a time, and lets nobody replace that step. So a long string is put aside,
//! and serde_json is given an empty one. When it asks its formatter to write that, the formatter writes the
//! long one in its place. The benchmark `json` shows what this saves.

use std::cell::Cell;
use std::io::{self, Write};

use serde::ser::{self, Serialize, Serializer};
use serde_json::ser::Formatter;

use super::escape::escape;

/// A shorter string does not repay the copy.
const LONG_BYTES: usize = 512;
/// A long string is escaped in pieces of this length, which stay in the processor's cache.
const PIECE_BYTES: usize = 16 << 10;

/// The string that the formatter is to write next; empty if there is none.
type Aside = Cell<String>;

pub(super) fn encode(
    out: &mut Vec<u8>,
    value: &(impl Serialize + ?Sized),
) -> serde_json::Result<()> {
    let aside = &Aside::default();
    let mut serializer = serde_json::Serializer::with_formatter(out, WriteAside(aside));
    Quick(value, aside).serialize(&mut serializer)
}

/// It has each method by which serde_json writes the text that it has been given.
struct WriteAside<'a>(&'a Aside);

impl Formatter for WriteAside<'_> {
    #[inline]
    fn end_string<W: Write + ?Sized>(&mut self, out: &mut W) -> io::Result<()> {
        let text = self.0.take();
        if !text.is_empty() {
            write_escaped(out, &text)?;
        }
        out.write_all(b"\"")
    }

    fn write_raw_fragment<W: Write + ?Sized>(&mut self, out: &mut W, raw: &str) -> io::Result<()> {
        out.write_all(raw.as_bytes())?;
        out.write_all(self.0.take().as_bytes())
    }

    fn write_number_str<W: Write + ?Sized>(&mut self, out: &mut W, number: &str) -> io::Result<()> {
        self.write_raw_fragment(out, number)
    }
}

fn write_escaped(out: &mut (impl Write + ?Sized), mut text: &str) -> io::Result<()> {
    let mut escaped = Vec::new();
    while !text.is_empty() {
        let mut end = text.len().min(PIECE_BYTES);
        while !text.is_char_boundary(end) {
            end -= 1;
        }
        escaped.clear();
        escape(&text[..end], &mut escaped);
        out.write_all(&escaped)?;
        text = &text[end..];
    }
    Ok(())
}

/// Wraps a value, a serializer or a container, so that every string within it passes through here.
struct Quick<'a, T>(T, &'a Aside);

impl<T: Serialize> Serialize for Quick<'_, T> {
    #[inline]
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        self.0.serialize(Quick(serializer, self.1))
    }
}

type Name = &'static str;

macro_rules! scalars {
    ($($method:ident($($argument:ident: $kind:ty),*))*) => {$(
        fn $method(self, $($argument: $kind),*) -> Result<S::Ok, S::Error> {
            self.0.$method($($argument),*)
        }
    )*};
}

macro_rules! wrappers {
    ($($method:ident($($argument:ident: $kind:ty),*))*) => {$(
        fn $method<T>(self, $($argument: $kind,)* value: &T) -> Result<S::Ok, S::Error>
        where
            T: Serialize + ?Sized,
        {
            self.0.$method($($argument,)* &Quick(value, self.1))
        }
    )*};
}

macro_rules! containers {
    ($($method:ident($($argument:ident: $kind:ty),*) -> $container:ident)*) => {$(
        type $container = Quick<'a, S::$container>;

        fn $method(self, $($argument: $kind),*) -> Result<Self::$container, S::Error> {
            Ok(Quick(self.0.$method($($argument),*)?, self.1))
        }
    )*};
}

impl<'a, S: Serializer> Serializer for Quick<'a, S> {
    type Ok = S::Ok;
    type Error = S::Error;

    fn serialize_str(self, text: &str) -> Result<S::Ok, S::Error> {
        if text.len() < LONG_BYTES {
            return self.0.serialize_str(text);
        }
        self.1.set(text.to_owned());
        self.0.serialize_str("")
    }

    scalars! {
        serialize_i8(n: i8) serialize_i16(n: i16) serialize_i32(n: i32) serialize_i64(n: i64)
        serialize_u8(n: u8) serialize_u16(n: u16) serialize_u32(n: u32) serialize_u64(n: u64)
        serialize_i128(n: i128) serialize_u128(n: u128) serialize_f32(n: f32) serialize_f64(n: f64)
        serialize_bool(value: bool) serialize_char(value: char) serialize_none() serialize_unit()
        serialize_bytes(bytes: &[u8]) serialize_unit_struct(name: Name)
        serialize_unit_variant(name: Name, index: u32, variant: Name)
    }

    wrappers! {
        serialize_some()
        serialize_newtype_struct(name: Name)
        serialize_newtype_variant(name: Name, index: u32, variant: Name)
    }

    containers! {
        serialize_seq(len: Option<usize>) -> SerializeSeq
        serialize_map(len: Option<usize>) -> SerializeMap
        serialize_struct(name: Name, len: usize) -> SerializeStruct
        serialize_tuple(len: usize) -> SerializeTuple
        serialize_tuple_struct(name: Name, len: usize) -> SerializeTupleStruct
        serialize_tuple_variant(name: Name, index: u32, variant: Name, len: usize)
            -> SerializeTupleVariant
        serialize_struct_variant(name: Name, index: u32, variant: Name, len: usize)
            -> SerializeStructVariant
    }
}

macro_rules! items {
    ($($container:ident::$method:ident($($key:ident)?) { $($more:item)? })*) => {$(
        impl<C: ser::$container> ser::$container for Quick<'_, C> {
            type Ok = C::Ok;
            type Error = C::Error;

            $($more)?

            fn $method<T>(&mut self, $($key: Name,)? value: &T) -> Result<(), C::Error>
            where
                T: Serialize + ?Sized,
            {
                self.0.$method($($key,)? &Quick(value, self.1))
            }

            fn end(self) -> Result<C::Ok, C::Error> {
                self.0.end()
            }
        }
    )*};
}

items! {
    SerializeSeq::serialize_element() {}
    SerializeTuple::serialize_element() {}
    SerializeTupleStruct::serialize_field() {}
    SerializeTupleVariant::serialize_field() {}
    SerializeStruct::serialize_field(key) {}
    SerializeStructVariant::serialize_field(key) {}
    SerializeMap::serialize_value() {
        fn serialize_key<T: Serialize + ?Sized>(&mut self, key: &T) -> Result<(), C::Error> {
            self.0.serialize_key(key)
        }
    }
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeMap;
    use std::ffi::CString;

    use serde_json::value::to_raw_value;

    use super::*;

    #[derive(serde::Serialize)]
    enum Shape<T> {
        Unit,
        Newtype(T),
        Tuple(T, T),
        Struct { field: T },
    }

    #[derive(serde::Serialize)]
    struct Pair<T>(T, Option<T>);

    #[derive(serde::Serialize)]
    struct Named<T> {
        field: T,
    }

    fn check_in_every_shape(leaf: &impl Serialize) {
        let value = (
            [Shape::Unit, Shape::Newtype(leaf), Shape::Tuple(leaf, leaf)],
            vec![Shape::Struct { field: leaf }],
            Pair(leaf, Some(leaf)),
            Named { field: leaf },
            BTreeMap::from([(7, leaf)]),
        );
        let mut encoded = Vec::new();
        encode(&mut encoded, &value).unwrap();
        assert_eq!(encoded, serde_json::to_vec(&value).unwrap());
    }

    #[test]
    fn the_text_is_that_of_serde_json() {
        let long = "a \"quote\"\n\0é".repeat(PIECE_BYTES / 5);
        check_in_every_shape(&long);
        check_in_every_shape(&BTreeMap::from([(&long, "a long key")]));
        check_in_every_shape(&to_raw_value(&long).unwrap());
        check_in_every_shape(&CString::new("\"bytes").unwrap());
        check_in_every_shape(&(u128::MAX, -1.5, 'c', (), "short"));
    }
}
