//! A tool's description.

use std::borrow::Cow;

#[cfg(feature = "tasks")]
use mcp_session_core::tasks::TaskPolicy;
use serde::Serialize;
use serde_json::{Value, json};

/// What `tools/list` says of a tool. It serialises as an item of that list.
///
/// ```
/// use mcp_session_handler::Tool;
/// use serde_json::json;
///
/// let tool = Tool::new("wipe", "Wipes the disk", json!({}))
///     .with("annotations", json!({ "destructiveHint": true }));
/// assert_eq!(json!(tool)["inputSchema"]["type"], "object");
/// ```
#[derive(Clone, Debug, Serialize)]
#[serde(transparent)]
#[must_use]
pub struct Tool {
    fields: Value,
    #[cfg(feature = "tasks")]
    #[serde(skip)]
    pub(crate) task_policy: TaskPolicy,
}

impl Tool {
    /// A tool whose arguments follow the JSON Schema `input_schema`. Arguments are always an object, so
    /// a schema that names no `type` is given that one, and `{}` describes a tool that needs none.
    pub fn new(name: &str, description: &str, input_schema: Value) -> Self {
        let tool = Self {
            fields: json!({ "name": name, "description": description }),
            #[cfg(feature = "tasks")]
            task_policy: TaskPolicy::default(),
        };
        tool.with("inputSchema", input_schema)
    }

    /// A tool whose schema is derived from the type of its arguments. A unit struct or `()` describes a
    /// tool that needs none.
    #[cfg(feature = "schemars")]
    pub fn of<Args: schemars::JsonSchema>(name: &str, description: &str) -> Self {
        let schema = schemars::schema_for!(Args).to_value();
        if schema["type"] == "null" {
            return Self::new(name, description, json!({}));
        }
        Self::new(name, description, schema)
    }

    /// Derives the tool's `outputSchema` from the type that it gives to `Reply::structured`.
    #[cfg(feature = "schemars")]
    pub fn returning<Output: schemars::JsonSchema>(self) -> Self {
        let settings = schemars::generate::SchemaSettings::default().for_serialize();
        let schema = settings.into_generator().into_root_schema_for::<Output>();
        self.with("outputSchema", schema)
    }

    /// Sets another field, such as `title`, `annotations` or `outputSchema`.
    pub fn with(mut self, field: &str, value: impl Into<Value>) -> Self {
        self.fields[field] = value.into();
        if field == "inputSchema" {
            narrow_to_object(&mut self.fields[field]);
        }
        self
    }

    /// Says when its calls become tasks, on a server that has them.
    #[cfg(feature = "tasks")]
    pub fn task_policy(self, task_policy: TaskPolicy) -> Self {
        Self {
            task_policy,
            ..self
        }
    }

    /// The name by which clients call it.
    pub fn name(&self) -> &str {
        self.fields["name"].as_str().unwrap_or_default()
    }

    /// One of its fields, such as `annotations`.
    pub fn get(&self, field: &str) -> Option<&Value> {
        self.fields.get(field)
    }

    /// The tool as a client may see it. In the revisions that have a handshake, a client refuses the whole
    /// list if an output schema describes anything but an object.
    pub(crate) fn as_listed(&self, has_handshake: bool) -> Cow<'_, Value> {
        let mut listed = Cow::Borrowed(&self.fields);
        if has_handshake
            && self
                .get("outputSchema")
                .is_some_and(|schema| schema["type"] != "object")
            && let Value::Object(fields) = listed.to_mut()
        {
            fields.remove("outputSchema");
        }
        listed
    }
}

/// Clients refuse the whole list unless each input schema has `"type": "object"`. A schema that no object
/// can match is left as it is, and is refused when its tool is added.
fn narrow_to_object(schema: &mut Value) {
    if *schema == json!({}) {
        // Some model providers refuse an object schema that has no `properties`.
        *schema = json!({ "type": "object", "properties": {} });
    } else if schema.is_object() && allows_objects(schema) {
        schema["type"] = "object".into();
    }
}

/// Whether the keywords that restrict a value's type leave room for an object.
fn allows_objects(schema: &Value) -> bool {
    let Value::Object(keywords) = schema else {
        return *schema == true;
    };
    keywords
        .iter()
        .all(|(keyword, value)| match (keyword.as_str(), value) {
            ("type", Value::Array(types)) => types.iter().any(|name| name == "object"),
            ("type", name) => name == "object",
            ("const", constant) => constant.is_object(),
            ("enum", Value::Array(values)) => values.iter().any(Value::is_object),
            ("anyOf" | "oneOf", Value::Array(schemas)) => schemas.iter().any(allows_objects),
            ("allOf", Value::Array(schemas)) => schemas.iter().all(allows_objects),
            _ => true,
        })
}
