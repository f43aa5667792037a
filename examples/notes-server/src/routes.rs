//! What the server offers: two tools, each user's notes as resources, and a prompt.

use mcp_session_tokio::{
    Call, Change, Content, Prompt, Reply, Resource, Router, RpcError, Tool, json,
};
use schemars::JsonSchema;
use serde::Deserialize;

use crate::notebook::{Note, Notebook};

#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
struct Draft {
    /// A note that has this title already is replaced.
    #[schemars(length(min = 1, max = 100))]
    title: String,
    #[schemars(length(max = 10_000))]
    text: String,
}

#[derive(Deserialize)]
struct Chosen {
    uri: String,
}

pub fn router(notebook: &'static Notebook) -> Router {
    let write_tool = Tool::of::<Draft>("write", "Writes a note")
        .returning::<Note>()
        .with("annotations", json!({ "idempotentHint": true }));
    let chart_tool = Tool::of::<()>("chart", "Draws the length of each note")
        .with("annotations", json!({ "readOnlyHint": true }));
    let notes = Resource::template("notes://{number}", "A note");
    let summary = Prompt::new("summary", "Summarises a note").argument("uri", "The note");

    Router::new()
        .tool(write_tool, |call, draft| write(notebook, call, draft))
        .tool(chart_tool, |call, ()| chart(notebook, call))
        .resource(notes, |call, ()| read(notebook, call))
        .method("resources/list", |call| list(notebook, call))
        .method("resources/subscribe", |call| may_watch(notebook, call))
        .prompt(summary, |call, chosen| summarise(notebook, call, chosen))
}

async fn write(notebook: &Notebook, call: Call, draft: Draft) -> Result<Reply, RpcError> {
    let written = notebook.write(user(&call), draft.title, draft.text);
    let note = written.map_err(RpcError::internal)?;
    for change in [Change::Resources, Change::Resource(note.uri.clone())] {
        call.server().announce_to(&change, user(&call));
    }
    Reply::structured(&note)
}

async fn chart(notebook: &Notebook, call: Call) -> Result<Reply, RpcError> {
    let mut svg = String::from(r#"<svg xmlns="http://www.w3.org/2000/svg">"#);
    for (row, note) in notebook.all(user(&call)).iter().enumerate() {
        let (y, width) = (row * 10, note.text.len());
        svg += &format!(r#"<rect y="{y}" width="{width}" height="8"/>"#);
    }
    Ok(Reply::image(svg + "</svg>", "image/svg+xml"))
}

async fn list(notebook: &Notebook, call: Call) -> Result<Reply, RpcError> {
    let notes = notebook.all(user(&call));
    let resources = notes.iter().map(|it| Resource::new(&it.uri, &it.title));
    Reply::page(&call, resources, 20)
}

async fn read(notebook: &Notebook, call: Call) -> Result<Reply, RpcError> {
    let note = own_note(notebook, &call, &call.name().unwrap_or_default())?;
    Ok(Reply::resource_text(&note.uri, "text/plain", note.text))
}

/// This one check covers every revision's way to subscribe.
async fn may_watch(notebook: &Notebook, call: Call) -> Result<Reply, RpcError> {
    own_note(notebook, &call, &call.name().unwrap_or_default())?;
    Ok(Reply::empty())
}

async fn summarise(notebook: &Notebook, call: Call, chosen: Chosen) -> Result<Reply, RpcError> {
    let note = own_note(notebook, &call, &chosen.uri)?;
    Ok(Reply::prompt([
        Content::text("Summarise this note in one sentence."),
        Content::resource_text(&note.uri, "text/plain", note.text),
    ]))
}

/// Another user's note looks like one that does not exist.
fn own_note(notebook: &Notebook, call: &Call, uri: &str) -> Result<Note, RpcError> {
    let note = notebook.find(user(call), uri);
    note.ok_or_else(|| RpcError::resource_not_found(uri))
}

fn user(call: &Call) -> &str {
    call.principal().expect("OAuth names every caller")
}
