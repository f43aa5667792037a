//! Remembers which arguments each tool wants mirrored into headers (`x-mcp-header`).

use std::collections::BTreeMap;

use crate::Json;
use crate::client::message::items;
use crate::client::{Event, Reply, Request};
use crate::json::JsonWriter;
use crate::mirror::{InvalidAnnotation, ParamHeaders};

/// Of the schemas whose annotations are remembered.
const MAX_SCHEMA_BYTES: usize = 16 << 20;

#[derive(Debug, Default)]
pub(super) struct ToolHeaders {
    annotated: BTreeMap<String, ParamHeaders>,
    schema_bytes: usize,
}

impl ToolHeaders {
    pub(super) fn for_request<'a>(&'a self, request: &'a Request) -> Vec<(&'a str, String)> {
        if request.is_tool_call()
            && let Some(headers) = request.name().and_then(|name| self.annotated.get(name))
            && let Some(arguments) = request.param("arguments")
        {
            return headers.headers(arguments).collect();
        }
        Vec::new()
    }

    /// Reads a page of `tools/list`. It returns the page without the tools whose annotations are invalid, and
    /// an event for each of those.
    pub(super) fn learn(&mut self, page: &Reply) -> (Reply, Vec<Event>) {
        let mut valid = Vec::new();
        let mut rejections = Vec::new();
        for tool in page.json().get("tools").map(items).unwrap_or_default() {
            let name = tool.get("name").and_then(Json::string).unwrap_or_default();
            match self.learn_tool(&name, tool) {
                Ok(()) => valid.push(tool.text()),
                Err(reason) => rejections.push(Event::ToolRejected {
                    name: name.into(),
                    reason,
                }),
            }
        }
        if rejections.is_empty() {
            return (page.clone(), rejections);
        }
        let page = Reply::rewrite(page.json(), |key, value, out| {
            match key {
                "tools" => out.text("[").text(&valid.join(",")).text("]"),
                _ => out.text(value.text()),
            };
        });
        (page, rejections)
    }

    fn learn_tool(&mut self, name: &str, tool: Json<'_>) -> Result<(), InvalidAnnotation> {
        self.annotated.remove(name);
        if !tool.text().contains("x-mcp-header") {
            return Ok(());
        }
        let schema = tool
            .get("inputSchema")
            .and_then(|schema| schema.parse().ok());
        let headers = ParamHeaders::from_schema(&schema.unwrap_or_default())?;
        self.schema_bytes += tool.text().len();
        if self.schema_bytes > MAX_SCHEMA_BYTES {
            // What is forgotten is fetched again when a call needs it.
            self.annotated.clear();
            self.schema_bytes = tool.text().len();
        }
        self.annotated.insert(name.into(), headers);
        Ok(())
    }
}
