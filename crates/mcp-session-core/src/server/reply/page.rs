//! Answers a request for a list one page at a time.
//!
//! A cursor holds how many items the client has had, and a checksum of the last one. If items before that
//! one are added or removed, the checksum no longer fits, so the client cannot miss an item in silence.

use serde::Serialize;

use super::{Reply, serialise, to_text};
use crate::RpcError;
use crate::json::JsonWriter;
use crate::server::Message;

impl Reply {
    /// The page of `items` that `request` asks for, with at most `page_size` of them. `request` is
    /// `tools/list`, `prompts/list`, `resources/list` or `resources/templates/list`.
    ///
    /// `items` is the whole list, in a stable order. A cursor that this did not issue is refused, and so is
    /// one whose place in the list has moved.
    ///
    /// ```
    /// use mcp_session_core::server::{Call, Reply};
    /// use mcp_session_core::{RpcError, json};
    ///
    /// fn list_resources(call: &Call, names: &[String]) -> Result<Reply, RpcError> {
    ///     let resources = names.iter().map(|name| json!({ "uri": format!("notes://{name}"), "name": name }));
    ///     Reply::page(call, resources, 50)
    /// }
    /// ```
    pub fn page(
        request: &Message,
        items: impl IntoIterator<Item = impl Serialize>,
        page_size: usize,
    ) -> Result<Self, RpcError> {
        let key = match request.method() {
            "tools/list" => "tools",
            "prompts/list" => "prompts",
            "resources/list" => "resources",
            "resources/templates/list" => "resourceTemplates",
            _ => return Err(RpcError::internal("only a request for a list has pages")),
        };
        let mut items = items.into_iter();
        let skipped = match request.cursor()? {
            Some(cursor) => skip_to(&cursor, &mut items)?,
            None => 0,
        };
        let page = items.by_ref().take(page_size.max(1));
        let page = page
            .map(|item| serialise(&item))
            .collect::<Result<Vec<_>, _>>()?;

        let mut json = Vec::new();
        json.text("{")
            .string(key)
            .text(":[")
            .text(&page.join(","))
            .text("]");
        if let Some(last) = page.last()
            && items.next().is_some()
        {
            json.text(r#","nextCursor":"#)
                .string(&cursor_after(skipped + page.len(), last));
        }
        Ok(Self::object(to_text(json.text("}"))))
    }
}

fn cursor_after(count: usize, last_item: &str) -> String {
    format!("{count}-{:08x}", crc32fast::hash(last_item.as_bytes()))
}

/// Passes over the items that the client has had, and returns how many they are.
fn skip_to(
    cursor: &str,
    items: &mut impl Iterator<Item = impl Serialize>,
) -> Result<usize, RpcError> {
    if let Some((count, _)) = cursor.split_once('-')
        && let Ok(count @ 1..) = count.parse::<usize>()
        && let Some(last) = items.nth(count - 1)
        && cursor_after(count, &serialise(&last)?) == cursor
    {
        return Ok(count);
    }
    Err(RpcError::invalid_params(
        "the cursor is unknown, or the list has changed: start again from the first page",
    ))
}
