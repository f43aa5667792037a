//! A short cut for the commonest schemas, which only name each property's type and say which are required.
//!
//! The validator builds an index of a value before it looks at it, and for a few short arguments that is most
//! of its work. The short cut can only accept. Whatever it does not accept goes to the validator.

use mcp_session_core::Json;
use serde_json::Value;

use super::{OBJECT_KEYWORDS, has_only};

/// A longer value that the short cut does not accept would pay noticeably for being read twice.
const MAX_BYTES: usize = 1024;

pub(super) struct FlatSchema {
    properties: Vec<Property>,
    /// One bit for each of `properties`.
    required: u64,
}

struct Property {
    name: String,
    has_type: fn(Json<'_>) -> bool,
}

impl FlatSchema {
    /// `None` if `schema` asks for anything more.
    pub(super) fn of(schema: &Value) -> Option<Self> {
        let listed = schema["properties"].as_object()?;
        let is_flat = schema["type"] == "object" && has_only(schema, &OBJECT_KEYWORDS);
        if !is_flat || listed.len() > u64::BITS as usize {
            return None;
        }
        let mut flat = Self {
            properties: Vec::new(),
            required: 0,
        };
        for (name, property) in listed {
            flat.properties.push(Property {
                name: name.clone(),
                has_type: type_check(property)?,
            });
        }
        for name in schema["required"].as_array().into_iter().flatten() {
            flat.required |= 1 << flat.position(name.as_str()?)?;
        }
        Some(flat)
    }

    pub(super) fn accepts(&self, value: Json<'_>) -> bool {
        if !value.is_object() || value.text().len() > MAX_BYTES {
            return false;
        }
        let mut all_fit = true;
        let mut missing = self.required;
        value.for_each_member(|key, member| match self.position(key) {
            Some(index) => {
                all_fit &= (self.properties[index].has_type)(member);
                missing &= !(1 << index);
            }
            None => all_fit = false,
        });
        all_fit && missing == 0
    }

    fn position(&self, name: &str) -> Option<usize> {
        self.properties.iter().position(|it| it.name == name)
    }
}

/// The check for a property whose schema names one simple type, and asserts nothing else.
fn type_check(property: &Value) -> Option<fn(Json<'_>) -> bool> {
    if !has_only(property, &[]) {
        return None;
    }
    Some(match property["type"].as_str()? {
        "string" => |value| value.is_string(),
        "boolean" => |value| matches!(value.text(), "true" | "false"),
        "integer" => |value| value.text().parse::<i64>().is_ok(),
        "number" => |value| value.text().parse().is_ok_and(f64::is_finite),
        _ => return None,
    })
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::super::Schema;
    use super::*;

    #[test]
    fn it_accepts_nothing_that_the_validator_refuses() {
        let values = [
            r#""x""#,
            r#""7""#,
            r#""\ud83d""#,
            "7",
            "-0",
            "7.0",
            "7.5",
            "1e999",
            "true",
            "null",
            "[]",
            "{}",
        ];
        let mut objects = vec!["{}".to_owned(), "[]".to_owned()];
        for first in values {
            objects.push(format!(r#"{{"a":{first}}}"#));
            for (second, key) in values
                .into_iter()
                .flat_map(|value| ["a", "b", "c"].map(|key| (value, key)))
            {
                objects.push(format!(r#"{{"\u0061":{first}, "{key}":{second}}}"#));
            }
        }
        for type_name in ["string", "boolean", "integer", "number"] {
            for required in [json!([]), json!(["a"]), json!(["a", "b"])] {
                let properties = json!({ "a": { "type": type_name }, "b": { "type": "string" } });
                let schema = json!({
                    "type": "object", "properties": properties, "required": required, "additionalProperties": false,
                });
                let flat = FlatSchema::of(&schema).unwrap();
                let validator = Schema::compile(&schema).unwrap();
                let objects = objects.iter().map(|object| Json::new(object).unwrap());
                let accepted = Vec::from_iter(objects.filter(|&object| flat.accepts(object)));
                assert!(!accepted.is_empty(), "{schema}");
                for object in accepted {
                    assert_eq!(
                        validator.check_whole(object),
                        Ok(()),
                        "{object} under {schema}"
                    );
                }
            }
        }
    }

    #[test]
    fn a_schema_that_asks_for_more_has_no_short_cut() {
        let text = json!({ "type": "string" });
        for (keyword, value) in [
            ("type", json!("array")),
            ("required", json!(["unlisted"])),
            ("minProperties", json!(2)),
            (
                "properties",
                json!({ "a": { "type": "string", "maxLength": 3 } }),
            ),
            ("properties", json!({ "a": { "$ref": "#/$defs/text" } })),
            ("properties", json!({ "a": false })),
            (
                "properties",
                Value::from_iter((0..65).map(|n| (n.to_string(), text.clone()))),
            ),
        ] {
            let mut schema = json!({ "type": "object", "properties": { "a": text } });
            assert!(FlatSchema::of(&schema).is_some());
            schema[keyword] = value;
            assert!(FlatSchema::of(&schema).is_none(), "{schema}");
        }
    }
}
