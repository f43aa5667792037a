//! JSON Schema validation, with explanations that a model can act on.

mod flat;

use std::sync::Arc;

use jsonschema::error::ValidationErrorKind;
use jsonschema::json::{JsonText, JsonTextNode};
use jsonschema::{ValidationError, Validator};
use mcp_session_core::Json;
use serde_json::Value;

use self::flat::FlatSchema;

/// The validator can list all errors or only the first. A longer value could hold millions.
const MAX_BYTES_FOR_ALL_ERRORS: usize = 16 * 1024;
const MAX_ERRORS: usize = 8;
const LONG_BYTES: usize = 4096;

/// The keywords that assert nothing about a value, or only its type.
const BLIND_KEYWORDS: [&str; 7] = [
    "$schema",
    "default",
    "description",
    "examples",
    "title",
    "type",
    "x-mcp-header",
];
/// The keywords of an object that apply no schema to a property but its own.
const OBJECT_KEYWORDS: [&str; 5] = [
    "$defs",
    "additionalProperties",
    "definitions",
    "properties",
    "required",
];

/// A compiled schema. Cloning it is cheap.
#[derive(Clone)]
pub(crate) struct Schema {
    validator: Arc<Validator<JsonText>>,
    flat: Option<Arc<FlatSchema>>,
    /// The properties for which any string is as good as any other.
    free_text: Arc<[String]>,
}

impl Schema {
    #[cfg(not(target_arch = "wasm32"))]
    pub(crate) fn compile(schema: &Value) -> Result<Self, String> {
        Self::build(schema)
    }

    /// A Worker makes its router anew for each request, so it remembers the schemas that it has compiled.
    #[cfg(target_arch = "wasm32")]
    pub(crate) fn compile(schema: &Value) -> Result<Self, String> {
        use std::cell::RefCell;
        use std::collections::HashMap;

        const MAX_REMEMBERED: usize = 1024;
        thread_local!(static COMPILED: RefCell<HashMap<Value, Schema>> = RefCell::default());

        COMPILED.with_borrow_mut(|known| {
            if let Some(compiled) = known.get(schema) {
                return Ok(compiled.clone());
            }
            let compiled = Self::build(schema)?;
            if known.len() == MAX_REMEMBERED {
                known.clear();
            }
            known.insert(schema.clone(), compiled.clone());
            Ok(compiled)
        })
    }

    fn build(schema: &Value) -> Result<Self, String> {
        // `offline` holds even if another crate turns on the validator's features for fetching.
        match jsonschema::options_for::<JsonText>()
            .offline()
            .build(schema)
        {
            Ok(validator) => Ok(Self {
                validator: Arc::new(validator),
                flat: FlatSchema::of(schema).map(Arc::new),
                free_text: free_text_properties(schema).into(),
            }),
            Err(error) => Err(at_field(&error, &error)),
        }
    }

    /// The error names each field and the rule that it breaks.
    pub(crate) fn check(&self, value: Json<'_>) -> Result<(), String> {
        if self.flat.as_ref().is_some_and(|flat| flat.accepts(value)) {
            return Ok(());
        }
        if value.text().len() > LONG_BYTES
            && let Some(shortened) = self.without_free_text(value)
            && let Ok(shortened) = Json::new(&shortened)
        {
            return self.check_whole(shortened);
        }
        self.check_whole(value)
    }

    /// The object with an empty string in place of each free text, or `None` if that is not much shorter.
    /// A long value is mostly such text, and the validator would add a quarter to the call's cost by reading it.
    fn without_free_text(&self, object: Json<'_>) -> Option<String> {
        if self.free_text.is_empty() || !object.is_object() {
            return None;
        }
        let mut shortened = String::from("{");
        object.for_each_member(|key, value| {
            if shortened.len() > LONG_BYTES {
                return;
            }
            let is_free = value.is_string() && self.free_text.iter().any(|name| name == key);
            let separator = if shortened.len() > 1 { "," } else { "" };
            let value = if is_free { r#""""# } else { value.text() };
            shortened.extend([separator, &Value::from(key).to_string(), ":", value]);
        });
        (shortened.len() <= LONG_BYTES).then(|| shortened + "}")
    }

    fn check_whole(&self, value: Json<'_>) -> Result<(), String> {
        let len = value.text().len();
        if let Ok(document) = JsonText::parse(value.text().as_bytes()) {
            return self.check_node(document.root(), len);
        }
        // The validator refuses half of a surrogate pair, which the tool would be given as U+FFFD.
        let normalised = value.normalised();
        let document = JsonText::parse(normalised.as_bytes()).map_err(|error| error.to_string())?;
        self.check_node(document.root(), len)
    }

    fn check_node(&self, node: JsonTextNode<'_>, len: usize) -> Result<(), String> {
        if self.validator.is_valid(node) {
            return Ok(());
        }
        if len > MAX_BYTES_FOR_ALL_ERRORS {
            return self
                .validator
                .validate(node)
                .map_err(|error| explain(&error));
        }
        let errors = self.validator.iter_errors(node).take(MAX_ERRORS);
        Err(Vec::from_iter(errors.map(|error| explain(&error))).join("; "))
    }
}

/// The properties whose contents no keyword of `schema` can read.
fn free_text_properties(schema: &Value) -> Vec<String> {
    let mut names = Vec::new();
    if has_only(schema, &OBJECT_KEYWORDS) {
        for (name, property) in schema["properties"].as_object().into_iter().flatten() {
            if has_only(property, &[]) {
                names.push(name.clone());
            }
        }
    }
    names
}

/// Whether every keyword of `schema` is blind, or is one of `others`.
fn has_only(schema: &Value, others: &[&str]) -> bool {
    let is_allowed = |keyword: &str| BLIND_KEYWORDS.contains(&keyword) || others.contains(&keyword);
    let keywords = schema.as_object();
    keywords.is_some_and(|keywords| keywords.keys().all(|keyword| is_allowed(keyword)))
}

/// The value itself is left out, because it may be large or secret.
fn explain(error: &ValidationError<'_>) -> String {
    let (ValidationErrorKind::AnyOf { context } | ValidationErrorKind::OneOfNotValid { context }) =
        error.kind()
    else {
        let rule = format!(
            "{} ({})",
            error.masked_with("the value"),
            error.kind().keyword()
        );
        return at_field(error, &rule);
    };
    let first_errors = context.iter().filter_map(|errors| errors.first());
    let alternatives = Vec::from_iter(first_errors.take(MAX_ERRORS).map(explain));
    let rule = format!(
        "no alternative of {} fits [{}]",
        error.kind().keyword(),
        alternatives.join(" | ")
    );
    at_field(error, &rule)
}

fn at_field(error: &ValidationError<'_>, rule: &dyn std::fmt::Display) -> String {
    match error.instance_path().as_str().strip_prefix('/') {
        Some(field) => format!("`{field}`: {rule}"),
        None => rule.to_string(),
    }
}

impl std::fmt::Debug for Schema {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("Schema").finish_non_exhaustive()
    }
}
