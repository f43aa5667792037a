//! Remembers which arguments each tool wants mirrored into headers (`x-mcp-header`).

use std::collections::BTreeMap;

use super::Protocol;
use super::calls::Role;
use super::opening::Phase;
use crate::Json;
use crate::client::message::{Part, items};
use crate::client::request::{close_object, member};
use crate::client::{CallId, Event, Reply, Request};
use crate::json::JsonWriter;
use crate::mirror::ParamHeaders;

const MAX_PAGES: u32 = 100;
/// Of the schemas whose annotations are remembered.
const MAX_SCHEMA_BYTES: usize = 16 << 20;

#[derive(Debug, Default)]
pub(super) struct Tools {
    annotated: BTreeMap<String, ParamHeaders>,
    schema_bytes: usize,
    /// Calls that were refused for their headers, and wait for fresh schemas.
    refused: Vec<CallId>,
}

impl Tools {
    pub(super) fn headers<'a>(
        &'a self,
        request: &'a Request,
    ) -> impl Iterator<Item = (&'a str, String)> {
        let name = request
            .name
            .as_ref()
            .filter(|_| request.method == "tools/call");
        let headers =
            name.and_then(|name| Some(self.annotated.get(name)?.headers(request.arguments()?)));
        headers.into_iter().flatten()
    }

    fn learn(
        &mut self,
        name: &str,
        tool: Json<'_>,
    ) -> Result<(), crate::mirror::InvalidAnnotation> {
        self.annotated.remove(name);
        if !tool.text().contains("x-mcp-header") {
            return Ok(());
        }
        let schema = tool
            .get("inputSchema")
            .and_then(|schema| schema.parse().ok())
            .unwrap_or_default();
        let headers = ParamHeaders::from_schema(&schema)?;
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

impl Protocol {
    /// Reads a page of `tools/list`, and returns it without the tools whose annotations are invalid.
    pub(super) fn learn_tools(&mut self, page: Reply) -> Reply {
        let mut tools = page.json().get("tools").map(items).unwrap_or_default();
        let listed = tools.len();
        tools.retain(|tool| {
            let name = tool.get("name").and_then(Json::string).unwrap_or_default();
            let learnt = self.tools.learn(&name, *tool);
            learnt
                .map_err(|reason| {
                    self.emit(Event::ToolRejected {
                        name: name.into(),
                        reason,
                    })
                })
                .is_ok()
        });
        if tools.len() == listed {
            return page;
        }
        let kept = format!(
            "[{}]",
            tools
                .iter()
                .map(|tool| tool.text())
                .collect::<Vec<_>>()
                .join(",")
        );
        let mut result = Vec::new();
        result.text("{");
        page.json().for_each_member(|key, value| {
            member(
                &mut result,
                key,
                if key == "tools" {
                    Json::trusted(&kept)
                } else {
                    value
                },
            );
        });
        close_object(&mut result);
        Reply(Part::copy_of(Json::trusted(&String::from_utf8_lossy(
            &result,
        ))))
    }

    pub(super) fn refetch_schemas(&mut self, refused: CallId) {
        self.tools.refused.push(refused);
        if self.tools.refused.len() == 1 {
            self.start(Request::new("tools/list", ()), Role::Schemas(0));
        }
    }

    pub(super) fn schemas_arrived(&mut self, earlier_pages: u32, page: Option<Reply>) {
        let cursor = page
            .as_ref()
            .and_then(|page| page.json().get("nextCursor")?.string());
        match cursor {
            Some(cursor) if earlier_pages < MAX_PAGES && !matches!(self.phase, Phase::Closed) => {
                let request = Request::new("tools/list", serde_json::json!({ "cursor": cursor }));
                self.start(request, Role::Schemas(earlier_pages + 1));
            }
            _ => std::mem::take(&mut self.tools.refused)
                .into_iter()
                .for_each(|id| self.enqueue(id)),
        }
    }
}
