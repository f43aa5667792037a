//! The `x-mcp-header` annotations of the server's tools. The relay is the one that sees a client's headers, so it
//! is the one that must check them.

use std::collections::BTreeMap;

use serde::Deserialize;
use serde_json::Value;

use crate::Json;
use crate::mirror::ParamHeaders;

/// The most tools whose annotations are kept for one back end.
const MAX_TOOLS: usize = 4096;

#[derive(Debug, Default)]
pub(super) struct Annotations(BTreeMap<String, ParamHeaders>);

#[derive(Deserialize)]
struct Page {
    tools: Vec<Tool>,
}

#[derive(Deserialize)]
struct Tool {
    name: String,
    #[serde(rename = "inputSchema", default)]
    schema: Value,
}

impl Annotations {
    pub(super) fn get(&self, tool: &str) -> Option<&ParamHeaders> {
        self.0.get(tool)
    }

    /// Reads a result of `tools/list` on its way to a client.
    pub(super) fn learn(&mut self, result: Json<'_>) {
        // Few servers have any, and a list can be long.
        if self.0.is_empty() && !result.text().contains("x-mcp-header") {
            return;
        }
        let Ok(Page { tools }) = result.parse() else {
            return;
        };
        for tool in tools {
            self.0.remove(&tool.name);
            let headers = ParamHeaders::from_schema(&tool.schema).unwrap_or_default();
            if headers != ParamHeaders::default() && self.0.len() < MAX_TOOLS {
                self.0.insert(tool.name, headers);
            }
        }
    }
}
