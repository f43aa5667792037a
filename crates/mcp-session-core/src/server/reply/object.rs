//! A result that is already serialised, and the members that each revision adds to it or leaves out.

use super::to_text;
use crate::json::{Json, JsonWriter, Span};
use crate::jsonrpc::meta;

/// The methods whose results carry caching hints in 2026-07-28.
const CACHEABLE: [&str; 6] = [
    "server/discover",
    "tools/list",
    "prompts/list",
    "resources/list",
    "resources/templates/list",
    "resources/read",
];

/// A JSON object on one line, and what one pass over its members found.
#[derive(Debug, Default)]
pub(super) struct Object {
    json: String,
    is_error: bool,
    has_ttl: bool,
    has_cache_scope: bool,
    result_type: Option<Span>,
    structured_content: Option<Span>,
    meta: Option<Span>,
    /// Where a last member begins that only 2026-07-28 allows.
    stateless_member_at: Option<usize>,
}

impl Object {
    pub(super) fn new(json: String) -> Self {
        let mut found = Self::default();
        Json::trusted(&json).for_each_member(|key, value| {
            let span = Some(Span::within(json.as_bytes(), value.text().as_bytes()));
            match key {
                "isError" => found.is_error = value.text() == "true",
                "ttlMs" => found.has_ttl = true,
                "cacheScope" => found.has_cache_scope = true,
                "resultType" => found.result_type = span,
                "structuredContent" => found.structured_content = span,
                "_meta" => found.meta = span,
                _ => {}
            }
        });
        Self { json, ..found }
    }

    /// A tool's result that holds the JSON value `data`, both as text and as `structuredContent`.
    pub(super) fn structured(data: &str) -> Self {
        let mut json = Vec::new();
        json.text(r#"{"content":[{"type":"text","text":"#)
            .string(data)
            .text("}]");
        let member_at = json.len();
        json.text(r#","structuredContent":"#).text(data).text("}");
        let mut object = Self::new(to_text(&json));
        if !data.starts_with('{') {
            object.stateless_member_at = Some(member_at);
        }
        object
    }

    #[cfg(feature = "tasks")]
    pub(super) fn json(&self) -> Json<'_> {
        Json::trusted(&self.json)
    }

    pub(super) fn len(&self) -> usize {
        self.json.len()
    }

    pub(super) fn is_error(&self) -> bool {
        self.is_error
    }

    pub(super) fn asks_for_input(&self) -> bool {
        let result_type = self.member(self.result_type).and_then(Json::string);
        result_type.as_deref() == Some("input_required")
    }

    pub(super) fn structured_content(&self) -> Option<Json<'_>> {
        self.member(self.structured_content)
    }

    /// Writes the result for a revision that has a handshake.
    pub(super) fn write(&self, out: &mut Vec<u8>) {
        match self.stateless_member_at {
            Some(end) => out.text(&self.json[..end]).text("}"),
            None => out.text(&self.json),
        };
    }

    /// Writes the result for 2026-07-28, with the members that it lacks. `server_info` is the member of
    /// `_meta` that names the server.
    pub(super) fn write_stateless(&self, method: &str, server_info: &str, out: &mut Vec<u8>) {
        let unclosed = self.json[..self.json.len() - 1].trim_ascii_end();
        match self.meta {
            Some(meta) if self.meta_lacks_server_info() => {
                let (before, members) = unclosed.split_at(meta.range().start + 1);
                out.text(before).text(server_info);
                if !members.trim_ascii_start().starts_with('}') {
                    out.text(",");
                }
                out.text(members);
            }
            _ => _ = out.text(unclosed),
        }
        if self.result_type.is_none() {
            add_member(out, r#""resultType":"complete""#);
        }
        if CACHEABLE.contains(&method) {
            if !self.has_ttl {
                add_member(out, r#""ttlMs":0"#);
            }
            if !self.has_cache_scope {
                add_member(out, r#""cacheScope":"private""#);
            }
        }
        if self.meta.is_none() {
            add_member(out, r#""_meta":{"#);
            out.text(server_info).text("}");
        }
        out.text("}");
    }

    fn meta_lacks_server_info(&self) -> bool {
        self.member(self.meta)
            .is_some_and(|meta| meta.is_object() && meta.get(meta::SERVER_INFO).is_none())
    }

    fn member(&self, span: Option<Span>) -> Option<Json<'_>> {
        Some(Json::trusted(&self.json[span?.range()]))
    }
}

/// Appends to an object that is not closed yet.
fn add_member(out: &mut Vec<u8>, member: &str) {
    if !out.ends_with(b"{") {
        out.text(",");
    }
    out.text(member);
}
