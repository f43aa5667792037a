//! A prompt's description.

use mcp_session_core::RpcError;
use mcp_session_core::server::Call;
use serde::Serialize;
use serde::de::DeserializeOwned;
use serde_json::{Value, json};

use crate::compiled_tool::decode;

/// What `prompts/list` says of a prompt. It serialises as an item of that list.
///
/// ```
/// use mcp_session_handler::Prompt;
///
/// let prompt = Prompt::new("review", "Reviews a file")
///     .argument("path", "The file")
///     .optional_argument("tone", "Such as `kind`");
/// ```
#[derive(Clone, Debug, Serialize)]
#[serde(transparent)]
#[must_use]
pub struct Prompt(Value);

impl Prompt {
    /// A prompt with no arguments yet.
    pub fn new(name: &str, description: &str) -> Self {
        Self(json!({ "name": name, "description": description }))
    }

    /// Adds an argument that the client must give. Every argument is a string.
    pub fn argument(self, name: &str, description: &str) -> Self {
        self.add_argument(json!({ "name": name, "description": description, "required": true }))
    }

    /// Adds an argument that the client may leave out.
    pub fn optional_argument(self, name: &str, description: &str) -> Self {
        self.add_argument(json!({ "name": name, "description": description }))
    }

    /// Sets another field, such as `title`.
    pub fn with(mut self, field: &str, value: impl Into<Value>) -> Self {
        self.0[field] = value.into();
        self
    }

    /// The name by which clients get it.
    pub fn name(&self) -> &str {
        self.0["name"].as_str().unwrap_or_default()
    }

    /// Checks that a `prompts/get` has each required argument, and decodes the arguments.
    pub fn arguments<Args: DeserializeOwned>(&self, call: &Call) -> Result<Args, RpcError> {
        let given = call.arguments();
        for argument in self.declared_arguments() {
            let name = argument["name"].as_str().unwrap_or_default();
            let is_given = given.get(name).is_some_and(|value| value.is_string());
            if argument["required"] == true && !is_given {
                let cause = format!("the argument `{name}` is required, and must be a string");
                return Err(RpcError::invalid_params(cause));
            }
        }
        decode(given).map_err(RpcError::invalid_params)
    }

    fn declared_arguments(&self) -> &[Value] {
        self.0["arguments"].as_array().map_or(&[], Vec::as_slice)
    }

    fn add_argument(self, argument: Value) -> Self {
        let mut arguments = self.declared_arguments().to_vec();
        arguments.push(argument);
        self.with("arguments", arguments)
    }
}
