//! JSON Schema validation, with explanations that a model can act on.

use std::sync::Arc;

use jsonschema::error::ValidationErrorKind;
use jsonschema::json::{JsonText, JsonTextNode};
use jsonschema::{ValidationError, Validator};
use mcp_session_core::Json;
use serde_json::Value;

/// The validator can list all errors or only the first. A longer value could hold millions.
const MAX_BYTES_FOR_ALL_ERRORS: usize = 16 * 1024;
const MAX_ERRORS: usize = 8;

/// A compiled schema. Cloning it is cheap.
#[derive(Clone)]
pub(crate) struct Schema(Arc<Validator<JsonText>>);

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
            Ok(validator) => Ok(Self(Arc::new(validator))),
            Err(error) => Err(at_field(&error, &error)),
        }
    }

    /// The error names each field and the rule that it breaks.
    pub(crate) fn check(&self, value: Json<'_>) -> Result<(), String> {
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
        if self.0.is_valid(node) {
            return Ok(());
        }
        if len > MAX_BYTES_FOR_ALL_ERRORS {
            return self.0.validate(node).map_err(|error| explain(&error));
        }
        let errors = self.0.iter_errors(node).take(MAX_ERRORS);
        Err(Vec::from_iter(errors.map(|error| explain(&error))).join("; "))
    }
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
