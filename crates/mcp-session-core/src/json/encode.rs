//! Encodes a value as serde_json does, but with our own escaper for long strings.
//!
//! serde_json escapes a byte at a time, and lets nobody replace that step. It does let a formatter
//! write byte arrays, so a long string is handed to it as the bytes of its finished JSON.

use std::io::{self, Write};

use serde::ser::{self, Serialize, Serializer};

use super::JsonWriter;

/// A shorter string does not repay the allocation.
const LONG_BYTES: usize = 512;

pub(super) fn encode(
    out: &mut Vec<u8>,
    value: &(impl Serialize + ?Sized),
) -> serde_json::Result<()> {
    Quick(value).serialize(&mut serde_json::Serializer::with_formatter(
        out,
        BytesAreJson,
    ))
}

struct BytesAreJson;

impl serde_json::ser::Formatter for BytesAreJson {
    fn write_byte_array<W: Write + ?Sized>(&mut self, out: &mut W, json: &[u8]) -> io::Result<()> {
        out.write_all(json)
    }
}

/// Wraps a value, a serializer or a container, so that every string and every real byte array within
/// it passes through here.
struct Quick<T>(T);

impl<T: Serialize> Serialize for Quick<T> {
    #[inline]
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        self.0.serialize(Quick(serializer))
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
            self.0.$method($($argument,)* &Quick(value))
        }
    )*};
}

macro_rules! containers {
    ($($method:ident($($argument:ident: $kind:ty),*) -> $container:ident)*) => {$(
        type $container = Quick<S::$container>;

        fn $method(self, $($argument: $kind),*) -> Result<Self::$container, S::Error> {
            self.0.$method($($argument),*).map(Quick)
        }
    )*};
}

impl<S: Serializer> Serializer for Quick<S> {
    type Ok = S::Ok;
    type Error = S::Error;
    type SerializeStruct = Fields<S::SerializeStruct>;

    fn serialize_str(self, text: &str) -> Result<S::Ok, S::Error> {
        if text.len() < LONG_BYTES {
            return self.0.serialize_str(text);
        }
        self.0.serialize_bytes(Vec::new().string(text))
    }

    fn serialize_bytes(self, bytes: &[u8]) -> Result<S::Ok, S::Error> {
        self.0.collect_seq(bytes)
    }

    fn serialize_struct(self, name: Name, len: usize) -> Result<Self::SerializeStruct, S::Error> {
        Ok(Fields {
            inner: self.0.serialize_struct(name, len)?,
            is_raw: name.starts_with("$serde_json::"),
        })
    }

    scalars! {
        serialize_i8(n: i8) serialize_i16(n: i16) serialize_i32(n: i32) serialize_i64(n: i64)
        serialize_u8(n: u8) serialize_u16(n: u16) serialize_u32(n: u32) serialize_u64(n: u64)
        serialize_i128(n: i128) serialize_u128(n: u128) serialize_f32(n: f32) serialize_f64(n: f64)
        serialize_bool(value: bool) serialize_char(value: char) serialize_none() serialize_unit()
        serialize_unit_struct(name: Name)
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
        impl<C: ser::$container> ser::$container for Quick<C> {
            type Ok = C::Ok;
            type Error = C::Error;

            $($more)?

            fn $method<T>(&mut self, $($key: Name,)? value: &T) -> Result<(), C::Error>
            where
                T: Serialize + ?Sized,
            {
                self.0.$method($($key,)? &Quick(value))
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
    SerializeStructVariant::serialize_field(key) {}
    SerializeMap::serialize_value() {
        fn serialize_key<T: Serialize + ?Sized>(&mut self, key: &T) -> Result<(), C::Error> {
            self.0.serialize_key(key)
        }
    }
}

struct Fields<C> {
    inner: C,
    /// serde_json passes raw JSON to itself as a struct with one string, which must arrive as it is.
    is_raw: bool,
}

impl<C: ser::SerializeStruct> ser::SerializeStruct for Fields<C> {
    type Ok = C::Ok;
    type Error = C::Error;

    fn serialize_field<T>(&mut self, key: Name, value: &T) -> Result<(), C::Error>
    where
        T: Serialize + ?Sized,
    {
        if self.is_raw {
            return self.inner.serialize_field(key, value);
        }
        self.inner.serialize_field(key, &Quick(value))
    }

    fn end(self) -> Result<C::Ok, C::Error> {
        self.inner.end()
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
        let long = "a \"quote\"\n\0é".repeat(LONG_BYTES);
        check_in_every_shape(&long);
        check_in_every_shape(&BTreeMap::from([(&long, "a long key")]));
        check_in_every_shape(&to_raw_value(&long).unwrap());
        check_in_every_shape(&CString::new("\"bytes").unwrap());
        check_in_every_shape(&(u128::MAX, -1.5, 'c', (), "short"));
    }
}
