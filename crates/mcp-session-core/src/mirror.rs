//! The headers in which 2026-07-28 repeats parts of the body, for proxies that route on them.

use std::borrow::Cow;

use base64::Engine;
use base64::engine::general_purpose::STANDARD;
use serde_json::Value;

use crate::header::copied_values;
use crate::json::{Json, safe_integer};
use crate::jsonrpc::{Field, RpcError};
use crate::{Excerpt, is_token};

const BASE64_OPEN: &str = "=?base64?";
const BASE64_CLOSE: &str = "?=";
const ANNOTATION: &str = "x-mcp-header";

/// The parameter that `Mcp-Name` repeats, for the methods that have one.
pub(crate) fn name_source(method: &str) -> Option<Field> {
    match method {
        "tools/call" | "prompts/get" => Some(Field::Name),
        "resources/read" => Some(Field::Uri),
        _ => None,
    }
}

/// The same for the methods of the Tasks extension, whose parameter is not among the envelope's fields.
pub(crate) fn task_name_source(method: &str) -> Option<&'static str> {
    matches!(method, "tasks/get" | "tasks/update" | "tasks/cancel").then_some("taskId")
}

fn base64_contents(header: &str) -> Option<&str> {
    header.strip_prefix(BASE64_OPEN)?.strip_suffix(BASE64_CLOSE)
}

fn is_plain(text: &str) -> bool {
    // With no early exit, this is done many bytes at a time.
    text.bytes().fold(true, |plain, byte| {
        plain & matches!(byte, b' '..=b'~' | b'\t')
    })
}

/// The header value that stands for `text`.
pub fn encode(text: &str) -> Cow<'_, str> {
    if is_plain(text) && text.trim_ascii() == text && base64_contents(text).is_none() {
        return Cow::Borrowed(text);
    }
    Cow::Owned(format!(
        "{BASE64_OPEN}{}{BASE64_CLOSE}",
        STANDARD.encode(text)
    ))
}

/// The text that a header value stands for, unless it has invalid characters or broken Base64.
pub fn decode(header: &str) -> Option<Cow<'_, str>> {
    match base64_contents(header) {
        Some(contents) => String::from_utf8(STANDARD.decode(contents).ok()?)
            .ok()
            .map(Cow::Owned),
        None => is_plain(header).then_some(Cow::Borrowed(header)),
    }
}

/// Checks that each of the `values` of the header `name` stands for `body`. If it `is_required`, the
/// header may be absent only where `body` is.
pub(crate) fn check<'a>(
    name: &str,
    values: impl Iterator<Item = &'a str>,
    body: Option<Json<'_>>,
    is_required: bool,
) -> Result<(), RpcError> {
    let mismatch = |fault: &str| {
        let message = format!("the {name} header {fault}");
        RpcError::new(RpcError::HEADER_MISMATCH, message)
    };
    let mut is_present = false;
    for header in values {
        // Clients send an empty header where they have no value.
        if header.is_empty() && !is_required {
            continue;
        }
        is_present = true;
        let Some(body) = body else {
            return Err(mismatch("is set, but the body has no such value"));
        };
        let agrees = |header| decode(header).is_some_and(|text| stands_for(&text, body));
        if !agrees(header) && !copied_values(header).any(agrees) {
            return Err(mismatch(&disagreement(header, body)));
        }
    }
    if is_required && !is_present && body.is_some() {
        return Err(mismatch("is missing"));
    }
    Ok(())
}

fn disagreement(header: &str, body: Json<'_>) -> String {
    let Some(text) = decode(header) else {
        return "has invalid characters or broken Base64".into();
    };
    let value = body.string().unwrap_or(body.text().into());
    format!(
        "is {}, but the body has {}",
        Excerpt(&text),
        Excerpt(&value)
    )
}

fn stands_for(header: &str, body: Json<'_>) -> bool {
    match body.string() {
        Some(text) => text == header,
        None => {
            header == body.text()
                || safe_integer(header).is_some_and(|n| safe_integer(body.text()) == Some(n))
        }
    }
}

/// The arguments of one tool that its schema marks with `x-mcp-header`.
///
/// ```
/// use mcp_session_core::{Json, mirror::ParamHeaders};
///
/// let schema = serde_json::json!({"properties": {"region": {"type": "string", "x-mcp-header": "Region"}}});
/// let mirrored = ParamHeaders::from_schema(&schema)?;
/// let headers: Vec<_> = mirrored.headers(Json::new(r#"{"region": "eu"}"#)?).collect();
/// assert_eq!(headers, [("Mcp-Param-Region", "eu".to_owned())]);
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct ParamHeaders(Vec<Param>);

#[derive(Clone, Debug, PartialEq, Eq)]
struct Param {
    header: String,
    path: Vec<String>,
}

/// Why a schema's `x-mcp-header` annotations make its tool invalid.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
#[allow(missing_docs, reason = "each message is the description")]
pub enum InvalidAnnotation {
    #[error("x-mcp-header {} is not a valid header name", Excerpt(.0))]
    Name(String),
    #[error("x-mcp-header {} is used twice", Excerpt(.0))]
    Repeated(String),
    #[error("x-mcp-header {} is on a property that is not a string, an integer or a boolean", Excerpt(.0))]
    Type(String),
    #[error("x-mcp-header {} is not reached from the root through `properties` alone", Excerpt(.0))]
    Unreachable(String),
}

impl ParamHeaders {
    /// Finds the annotations in a tool's `inputSchema`.
    pub fn from_schema(schema: &Value) -> Result<Self, InvalidAnnotation> {
        let mut found = Self::default();
        found.collect(schema, Some(&[]))?;
        Ok(found)
    }

    /// `path` is `None` below any keyword but `properties`.
    fn collect(&mut self, schema: &Value, path: Option<&[&str]>) -> Result<(), InvalidAnnotation> {
        let keywords = match schema {
            Value::Object(keywords) => keywords,
            Value::Array(schemas) => {
                return schemas
                    .iter()
                    .try_for_each(|schema| self.collect(schema, None));
            }
            _ => return Ok(()),
        };
        for (keyword, value) in keywords {
            let named = value.as_object().into_iter().flatten();
            match keyword.as_str() {
                ANNOTATION => self.add(value, &schema["type"], path)?,
                "properties" => {
                    for (name, property) in named {
                        self.collect(
                            property,
                            path.map(|path| [path, &[name]].concat()).as_deref(),
                        )?;
                    }
                }
                "$defs" | "definitions" | "patternProperties" | "dependentSchemas" => {
                    named
                        .into_iter()
                        .try_for_each(|(_, schema)| self.collect(schema, None))?;
                }
                // These hold data, in which the annotation's name means nothing.
                "const" | "default" | "enum" | "examples" => {}
                _ => self.collect(value, None)?,
            }
        }
        Ok(())
    }

    fn add(
        &mut self,
        name: &Value,
        kind: &Value,
        path: Option<&[&str]>,
    ) -> Result<(), InvalidAnnotation> {
        let Some(name) = name.as_str().filter(|name| is_token(name)) else {
            return Err(InvalidAnnotation::Name(name.to_string()));
        };
        let Some(path) = path.filter(|path| !path.is_empty()) else {
            return Err(InvalidAnnotation::Unreachable(name.into()));
        };
        let kinds = kind
            .as_array()
            .map_or(std::slice::from_ref(kind), Vec::as_slice);
        let mut kinds = kinds.iter().filter(|kind| *kind != "null").peekable();
        if kinds.peek().is_none()
            || !kinds.all(|kind| matches!(kind.as_str(), Some("string" | "integer" | "boolean")))
        {
            return Err(InvalidAnnotation::Type(name.into()));
        }
        let header = format!("Mcp-Param-{name}");
        if self
            .0
            .iter()
            .any(|param| param.header.eq_ignore_ascii_case(&header))
        {
            return Err(InvalidAnnotation::Repeated(name.into()));
        }
        self.0.push(Param {
            header,
            path: path.iter().map(|&step| step.into()).collect(),
        });
        Ok(())
    }

    /// Each annotated header's name, with its argument if that is present and not `null`.
    pub(crate) fn arguments<'a>(
        &self,
        arguments: Json<'a>,
    ) -> impl Iterator<Item = (&str, Option<Json<'a>>)> {
        self.0.iter().map(move |param| {
            let value = param
                .path
                .iter()
                .try_fold(arguments, |value, step| value.get(step));
            (
                param.header.as_str(),
                value.filter(|value| !value.is_null()),
            )
        })
    }

    /// The headers that a client sends with `arguments`.
    pub fn headers(&self, arguments: Json<'_>) -> impl Iterator<Item = (&str, String)> {
        self.arguments(arguments).filter_map(|(header, value)| {
            let value = value?;
            let integer = || safe_integer(value.text()).map(|number| number.to_string().into());
            let text = value
                .string()
                .or_else(integer)
                .unwrap_or(value.text().into());
            Some((header, encode(&text).into_owned()))
        })
    }
}
