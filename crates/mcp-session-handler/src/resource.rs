//! The description of a resource, or of a template for many.

use mcp_session_core::server::Call;
use mcp_session_core::{Json, RpcError};
use serde::Serialize;
use serde::de::DeserializeOwned;
use serde_json::{Map, Value, json};

use crate::compiled_tool::decode;
use crate::uri_template::UriTemplate;

/// What `resources/list` says of a resource, or `resources/templates/list` of a template. It serialises as
/// an item of that list.
///
/// ```
/// use mcp_session_handler::Resource;
///
/// let index = Resource::new("book://index", "Index").with("mimeType", "text/plain");
/// let pages = Resource::template("book://pages/{number}", "A page");
/// ```
#[derive(Clone, Debug, Serialize)]
#[serde(transparent)]
#[must_use]
pub struct Resource {
    fields: Value,
    #[serde(skip)]
    template: Option<UriTemplate>,
}

impl Resource {
    /// The one resource at `uri`.
    pub fn new(uri: &str, name: &str) -> Self {
        Self {
            fields: json!({ "uri": uri, "name": name }),
            template: None,
        }
    }

    /// The resources whose URIs fit `template`, as in RFC 6570. `{name}` stands for text with no `/`, `?` or
    /// `#`, and `{+name}` for any text. A variable ends where the text that follows it is first found, and
    /// the last one takes all that it can.
    ///
    /// Values are percent-decoded. A URI does not fit if a value is empty, or has `..` as a part of a path.
    ///
    /// # Panics
    ///
    /// If the template has any other kind of expression, or two with nothing between them.
    pub fn template(template: &str, name: &str) -> Self {
        let parsed = UriTemplate::parse(template)
            .unwrap_or_else(|cause| panic!("the template `{template}` cannot be used: {cause}"));
        Self {
            fields: json!({ "uriTemplate": template, "name": name }),
            template: Some(parsed),
        }
    }

    /// Sets another field, such as `description` or `mimeType`.
    pub fn with(mut self, field: &str, value: impl Into<Value>) -> Self {
        self.fields[field] = value.into();
        self
    }

    /// Decodes the variables in the URI of a `resources/read`, as an object of strings.
    pub fn variables<Variables: DeserializeOwned>(
        &self,
        call: &Call,
    ) -> Result<Variables, RpcError> {
        let uri = call.name().unwrap_or_default();
        let Some(variables) = self.variables_in(&uri) else {
            return Err(RpcError::resource_not_found(&uri));
        };
        let text = Value::from(variables).to_string();
        let object = Json::new(&text).map_err(RpcError::internal)?;
        decode(object).map_err(RpcError::invalid_params)
    }

    pub(crate) fn is_template(&self) -> bool {
        self.template.is_some()
    }

    /// `None` if `uri` is not this resource's, or does not fit this template.
    pub(crate) fn variables_in(&self, uri: &str) -> Option<Map<String, Value>> {
        match &self.template {
            Some(template) => template.variables_in(uri),
            None => (self.fields["uri"] == uri).then(Map::new),
        }
    }
}
