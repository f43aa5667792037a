//! The checks on either side of a tool's code.

use std::sync::Arc;

use mcp_session_core::mirror::{InvalidAnnotation, ParamHeaders};
use mcp_session_core::server::{Call, Reply};
use mcp_session_core::{Json, RpcError};
use serde::de::{self, DeserializeOwned, Visitor};
use serde_json::json;

use crate::Tool;
#[cfg(feature = "validation")]
use crate::schema::Schema;

/// How much of each end of a long explanation is kept. A decoding error quotes the value in its middle.
const KEPT_CHARACTERS: usize = 500;

/// Why a [`Tool`] cannot be served.
#[derive(Clone, Debug, thiserror::Error)]
#[error("tool `{tool}`: {fault}")]
pub struct InvalidTool {
    tool: String,
    fault: Fault,
}

#[derive(Clone, Debug, thiserror::Error)]
enum Fault {
    #[error("`inputSchema` must describe an object, since a tool's arguments are one")]
    NotAnObject,
    #[error(transparent)]
    Annotation(#[from] InvalidAnnotation),
    #[error("`{0}` cannot be used: {1}")]
    Schema(&'static str, String),
}

/// A [`Tool`] whose schemas are compiled. Cloning it is cheap.
#[derive(Clone, Debug)]
pub struct CompiledTool(Arc<Compiled>);

#[derive(Debug)]
struct Compiled {
    tool: Tool,
    headers: ParamHeaders,
    /// `None` if it allows every object.
    input: Option<Schema>,
    output: Option<Schema>,
}

impl CompiledTool {
    /// Compiles the tool's schemas. A `$ref` to another document is an error, and is never fetched.
    pub fn new(tool: Tool) -> Result<Self, InvalidTool> {
        let name = tool.name().to_owned();
        Self::compile(tool).map_err(|fault| InvalidTool { tool: name, fault })
    }

    fn compile(tool: Tool) -> Result<Self, Fault> {
        let Some(input) = tool
            .get("inputSchema")
            .filter(|schema| schema["type"] == "object")
        else {
            return Err(Fault::NotAnObject);
        };
        let compile = |field| match tool.get(field).map(Schema::compile) {
            Some(Ok(schema)) => Ok(Some(schema)),
            Some(Err(cause)) => Err(Fault::Schema(field, cause)),
            None => Ok(None),
        };
        let allows_every_object = *input == json!({ "type": "object" });
        Ok(Self(Arc::new(Compiled {
            headers: ParamHeaders::from_schema(input)?,
            input: if allows_every_object {
                None
            } else {
                compile("inputSchema")?
            },
            output: compile("outputSchema")?,
            tool,
        })))
    }

    /// What `tools/list` says of it.
    pub fn tool(&self) -> &Tool {
        &self.0.tool
    }

    /// Checks what the protocol demands of a call to this tool.
    pub(crate) fn check_request(&self, call: &Call) -> Result<(), RpcError> {
        call.check_param_headers(&self.0.headers)?;
        if !call.arguments().is_object() {
            return Err(RpcError::invalid_params("`arguments` must be an object"));
        }
        Ok(())
    }

    /// Checks a call's arguments against the input schema, and decodes them. The error is a tool error
    /// that lets the model correct them.
    pub fn arguments<Args: DeserializeOwned>(&self, call: &Call) -> Result<Args, Reply> {
        let arguments = call.arguments();
        let invalid = |cause: String| tool_error("invalid arguments", &cause);
        if let Some(schema) = &self.0.input {
            schema.check(arguments).map_err(invalid)?;
        }
        decode(arguments).map_err(invalid)
    }

    /// Waits for the tool, and turns a result that breaks its output schema into a tool error.
    pub fn check_output<F>(&self, running: F) -> impl Future<Output = F::Output> + use<F>
    where
        F: Future<Output = Result<Reply, RpcError>>,
    {
        let schema = self.0.output.clone();
        async move {
            let reply = running.await?;
            let Some(schema) = schema else {
                return Ok(reply);
            };
            if reply.is_error() || reply.asks_for_input() {
                return Ok(reply);
            }
            let checked = match reply.structured_content() {
                Some(content) => schema.check(content),
                None => Err("it has no `structuredContent`".into()),
            };
            Ok(match checked {
                Ok(()) => reply,
                Err(cause) => tool_error(
                    "the tool ran, but its result breaks its `outputSchema`",
                    &cause,
                ),
            })
        }
    }
}

/// Decodes an object of arguments. A unit struct or `()` takes any.
pub(crate) fn decode<Args: DeserializeOwned>(arguments: Json<'_>) -> Result<Args, String> {
    match arguments.parse() {
        Ok(decoded) => Ok(decoded),
        Err(error) => Args::deserialize(NoArguments).map_err(|_| error.to_string()),
    }
}

/// Gives a unit struct or `()`, which JSON would write as `null`, and fails for any other type.
struct NoArguments;

impl<'de> de::Deserializer<'de> for NoArguments {
    type Error = de::value::Error;

    fn deserialize_any<V: Visitor<'de>>(self, _: V) -> Result<V::Value, Self::Error> {
        Err(de::Error::custom("the tool takes arguments"))
    }

    fn deserialize_unit<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value, Self::Error> {
        visitor.visit_unit()
    }

    fn deserialize_unit_struct<V: Visitor<'de>>(
        self,
        _: &'static str,
        visitor: V,
    ) -> Result<V::Value, Self::Error> {
        visitor.visit_unit()
    }

    serde::forward_to_deserialize_any! {
        bool i8 i16 i32 i64 u8 u16 u32 u64 f32 f64 char str string bytes byte_buf option
        newtype_struct seq tuple tuple_struct map struct enum identifier ignored_any
    }
}

/// `cause` can quote the client's text, so a long one loses its middle.
fn tool_error(summary: &str, cause: &str) -> Reply {
    let head = cause.char_indices().nth(KEPT_CHARACTERS);
    let tail = cause.char_indices().nth_back(KEPT_CHARACTERS);
    Reply::tool_error(match (head, tail) {
        (Some((head, _)), Some((tail, _))) if head < tail => {
            format!("{summary}: {}…{}", &cause[..head], &cause[tail..])
        }
        _ => format!("{summary}: {cause}"),
    })
}

/// Without the validator, every schema allows every value.
#[cfg(not(feature = "validation"))]
#[derive(Clone, Debug)]
struct Schema;

#[cfg(not(feature = "validation"))]
impl Schema {
    fn compile(_: &serde_json::Value) -> Result<Self, String> {
        Ok(Self)
    }

    fn check(&self, _: Json<'_>) -> Result<(), String> {
        Ok(())
    }
}
