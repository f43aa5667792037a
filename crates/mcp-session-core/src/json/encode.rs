//! Serialises as serde_json does, but escapes long strings many bytes at a time.
//!
//! serde_json still decides everything. It is handed an empty string in place of a long one, and what it
//! writes for that is then replaced.

use std::cell::RefCell;
use std::io;

use serde::ser::{Serialize, SerializeMap, SerializeSeq, SerializeStruct, Serializer};

use super::JsonWriter;

const LONG: usize = 256;

pub(super) fn encode(
    out: &mut Vec<u8>,
    value: &(impl Serialize + ?Sized),
) -> serde_json::Result<()> {
    let out = RefCell::new(out);
    serde_json::to_writer(Out(&out), &Quick(value, Out(&out)))
}

/// The output, which serde_json and this module write to in turn.
#[derive(Clone, Copy)]
struct Out<'a, 'b>(&'a RefCell<&'b mut Vec<u8>>);

impl io::Write for Out<'_, '_> {
    #[inline]
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        self.0.borrow_mut().write(bytes)
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

/// Wraps a value, a serialiser, or the serialiser of a container's items.
struct Quick<'a, 'b, T>(T, Out<'a, 'b>);

impl<T: Serialize> Serialize for Quick<'_, '_, T> {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        self.0.serialize(Quick(serializer, self.1))
    }
}

macro_rules! forward {
    ($($method:ident($($argument:ident: $kind:ty),*) -> $output:ident;)*) => {$(
        fn $method(self, $($argument: $kind),*) -> Result<S::$output, S::Error> {
            self.0.$method($($argument),*)
        }
    )*};
}

type Name = &'static str;

impl<'a, 'b, S: Serializer> Serializer for Quick<'a, 'b, S> {
    type Ok = S::Ok;
    type Error = S::Error;
    type SerializeSeq = Quick<'a, 'b, S::SerializeSeq>;
    type SerializeMap = Quick<'a, 'b, S::SerializeMap>;
    type SerializeStruct = Quick<'a, 'b, S::SerializeStruct>;
    type SerializeTuple = S::SerializeTuple;
    type SerializeTupleStruct = S::SerializeTupleStruct;
    type SerializeTupleVariant = S::SerializeTupleVariant;
    type SerializeStructVariant = S::SerializeStructVariant;

    fn serialize_str(self, text: &str) -> Result<S::Ok, S::Error> {
        if text.len() < LONG {
            return self.0.serialize_str(text);
        }
        let start = self.1.0.borrow().len();
        let done = self.0.serialize_str("")?;
        let mut out = self.1.0.borrow_mut();
        // A `RawValue` passes its text as a string too, and gets no quotes.
        let is_raw = out.len() == start;
        out.truncate(start);
        out.reserve(text.len() + text.len() / 8);
        _ = if is_raw {
            out.text(text)
        } else {
            out.string(text)
        };
        Ok(done)
    }

    fn serialize_some<T: Serialize + ?Sized>(self, value: &T) -> Result<S::Ok, S::Error> {
        self.0.serialize_some(&Quick(value, self.1))
    }

    fn serialize_newtype_struct<T: Serialize + ?Sized>(
        self,
        name: Name,
        value: &T,
    ) -> Result<S::Ok, S::Error> {
        self.0.serialize_newtype_struct(name, &Quick(value, self.1))
    }

    fn serialize_newtype_variant<T: Serialize + ?Sized>(
        self,
        name: Name,
        index: u32,
        variant: Name,
        value: &T,
    ) -> Result<S::Ok, S::Error> {
        self.0
            .serialize_newtype_variant(name, index, variant, &Quick(value, self.1))
    }

    fn serialize_seq(self, len: Option<usize>) -> Result<Self::SerializeSeq, S::Error> {
        Ok(Quick(self.0.serialize_seq(len)?, self.1))
    }

    fn serialize_map(self, len: Option<usize>) -> Result<Self::SerializeMap, S::Error> {
        Ok(Quick(self.0.serialize_map(len)?, self.1))
    }

    fn serialize_struct(self, name: Name, len: usize) -> Result<Self::SerializeStruct, S::Error> {
        Ok(Quick(self.0.serialize_struct(name, len)?, self.1))
    }

    forward! {
        serialize_bool(value: bool) -> Ok;
        serialize_i8(value: i8) -> Ok;
        serialize_i16(value: i16) -> Ok;
        serialize_i32(value: i32) -> Ok;
        serialize_i64(value: i64) -> Ok;
        serialize_i128(value: i128) -> Ok;
        serialize_u8(value: u8) -> Ok;
        serialize_u16(value: u16) -> Ok;
        serialize_u32(value: u32) -> Ok;
        serialize_u64(value: u64) -> Ok;
        serialize_u128(value: u128) -> Ok;
        serialize_f32(value: f32) -> Ok;
        serialize_f64(value: f64) -> Ok;
        serialize_char(value: char) -> Ok;
        serialize_bytes(value: &[u8]) -> Ok;
        serialize_none() -> Ok;
        serialize_unit() -> Ok;
        serialize_unit_struct(name: Name) -> Ok;
        serialize_unit_variant(name: Name, index: u32, variant: Name) -> Ok;
        serialize_tuple(len: usize) -> SerializeTuple;
        serialize_tuple_struct(name: Name, len: usize) -> SerializeTupleStruct;
        serialize_tuple_variant(name: Name, index: u32, variant: Name, len: usize) -> SerializeTupleVariant;
        serialize_struct_variant(name: Name, index: u32, variant: Name, len: usize) -> SerializeStructVariant;
    }
}

impl<S: SerializeSeq> SerializeSeq for Quick<'_, '_, S> {
    type Ok = S::Ok;
    type Error = S::Error;

    fn serialize_element<T: Serialize + ?Sized>(&mut self, value: &T) -> Result<(), S::Error> {
        self.0.serialize_element(&Quick(value, self.1))
    }

    fn end(self) -> Result<S::Ok, S::Error> {
        self.0.end()
    }
}

impl<S: SerializeMap> SerializeMap for Quick<'_, '_, S> {
    type Ok = S::Ok;
    type Error = S::Error;

    fn serialize_key<T: Serialize + ?Sized>(&mut self, key: &T) -> Result<(), S::Error> {
        self.0.serialize_key(key)
    }

    fn serialize_value<T: Serialize + ?Sized>(&mut self, value: &T) -> Result<(), S::Error> {
        self.0.serialize_value(&Quick(value, self.1))
    }

    fn end(self) -> Result<S::Ok, S::Error> {
        self.0.end()
    }
}

impl<S: SerializeStruct> SerializeStruct for Quick<'_, '_, S> {
    type Ok = S::Ok;
    type Error = S::Error;

    fn serialize_field<T: Serialize + ?Sized>(
        &mut self,
        key: Name,
        value: &T,
    ) -> Result<(), S::Error> {
        self.0.serialize_field(key, &Quick(value, self.1))
    }

    fn end(self) -> Result<S::Ok, S::Error> {
        self.0.end()
    }
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeMap;

    use serde_json::value::{RawValue, to_raw_value};
    use serde_json::{Value, json};

    use super::*;

    #[derive(serde::Serialize)]
    enum Shape {
        Newtype(Option<String>),
        Tuple(String, u128),
        Struct { text: String },
    }

    #[derive(serde::Serialize)]
    struct Everything {
        shapes: Vec<Shape>,
        raw: Box<RawValue>,
        keyed: BTreeMap<u8, String>,
        value: Value,
    }

    #[test]
    fn the_bytes_are_serde_jsons_wherever_a_long_string_stands() {
        for repeats in [0, 1, 30, 3000] {
            let text = || "a\"\\/\n\u{1}\u{7f}é世🚀".repeat(repeats);
            let value = json!({ text(): [text(), 1.5, null, {"a": text()}] });
            let everything = Everything {
                shapes: vec![
                    Shape::Newtype(Some(text())),
                    Shape::Tuple(text(), 7),
                    Shape::Struct { text: text() },
                ],
                raw: to_raw_value(&value).unwrap(),
                keyed: [(1, text())].into(),
                value,
            };
            let mut out = Vec::new();
            encode(&mut out, &everything).unwrap();
            assert!(out == serde_json::to_vec(&everything).unwrap(), "{repeats}");
        }
    }
}
