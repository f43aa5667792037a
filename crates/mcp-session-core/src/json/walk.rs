//! One validating pass over an object, which reports its members as text and enters the chosen ones.

use serde::de::{DeserializeSeed, Deserializer, MapAccess, Visitor};
use serde_json::value::RawValue;

use super::{Json, Span};

/// Receives the members of an object and of the objects that it chooses to enter.
pub(crate) trait Members<'a> {
    /// Names the object that a member belongs to.
    type Scope: Copy;

    /// The scope for the members of the object under `key`, if those are wanted too.
    fn enter(&self, scope: Self::Scope, key: &str) -> Option<Self::Scope>;

    fn member(&mut self, scope: Self::Scope, key: &str, value: Json<'a>);
}

/// Fails unless `text` is one valid JSON object.
pub(crate) fn walk<'a, M: Members<'a>>(
    text: &'a str,
    scope: M::Scope,
    members: &mut M,
) -> serde_json::Result<()> {
    let mut parser = serde_json::Deserializer::from_str(text);
    Object { text, start: 0, scope, members }.deserialize(&mut parser)?;
    parser.end()
}

/// serde_json gives either an object's text or its members. Taking both would scan a large payload
/// twice, so the text of an entered object is worked out from where its members lie.
struct Object<'a, 'm, M: Members<'a>> {
    text: &'a str,
    start: usize,
    scope: M::Scope,
    members: &'m mut M,
}

impl<'a, M: Members<'a>> DeserializeSeed<'a> for Object<'a, '_, M> {
    /// The offset just past the closing brace.
    type Value = usize;

    fn deserialize<D: Deserializer<'a>>(self, parser: D) -> Result<usize, D::Error> {
        parser.deserialize_map(self)
    }
}

impl<'a, M: Members<'a>> Visitor<'a> for Object<'a, '_, M> {
    type Value = usize;

    fn expecting(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str("an object")
    }

    fn visit_map<A: MapAccess<'a>>(self, mut map: A) -> Result<usize, A::Error> {
        let Self { text, start, scope, members } = self;
        let end_of = |part: Json<'a>| Span::within(text.as_bytes(), part.text().as_bytes()).range().end;
        let mut end = start + 1;
        while let Some(key) = map.next_key::<&RawValue>()?.map(Json::from) {
            let name = key.string().unwrap_or_default();
            let entered = members.enter(scope, &name).and_then(|scope| {
                let value = text[end_of(key)..].trim_ascii_start().strip_prefix(':')?.trim_ascii_start();
                value.starts_with('{').then_some((scope, text.len() - value.len()))
            });
            let value = match entered {
                Some((scope, start)) => {
                    let end = map.next_value_seed(Object { text, start, scope, members: &mut *members })?;
                    Json::trusted(&text[start..end])
                }
                None => map.next_value::<&RawValue>()?.into(),
            };
            end = end_of(value);
            members.member(scope, &name, value);
        }
        let rest = text.as_bytes().get(end..).unwrap_or_default();
        Ok(end + rest.iter().take_while(|&&byte| byte != b'}').count() + 1)
    }
}

/// Whether arrays and objects in `text` nest more than `limit` deep. A raw value checks no depth, and
/// whoever decodes it later may recurse.
pub(crate) fn nests_deeper_than(text: &str, limit: usize) -> bool {
    let bytes = text.as_bytes();
    if memchr::memchr2_iter(b'{', b'[', bytes).nth(limit).is_none() {
        return false;
    }
    let (mut depth, mut at) = (0_usize, 0);
    while let Some(&byte) = bytes.get(at) {
        at += 1;
        match byte {
            b'{' | b'[' if depth == limit => return true,
            b'{' | b'[' => depth += 1,
            b'}' | b']' => depth = depth.saturating_sub(1),
            b'"' => at += string_len(&bytes[at..]),
            _ => {}
        }
    }
    false
}

/// How many bytes of `rest` belong to the string that began just before it.
fn string_len(rest: &[u8]) -> usize {
    let escaped =
        |quote: usize| rest[..quote].iter().rev().take_while(|&&byte| byte == b'\\').count() % 2 == 1;
    memchr::memchr_iter(b'"', rest).find(|&quote| !escaped(quote)).map_or(rest.len(), |quote| quote + 1)
}
