//! `mcp-session list`: what a server offers.

use std::collections::BTreeMap;
use std::process::ExitCode;

use anyhow::{Context, Result};
use mcp_session_tokio::client::{Client, Dialect, Json, Reply, RpcError, ServerInfo, Value, json};

use crate::signals::Stop;
use crate::target::{Access, Target};
use crate::terminal::{on_one_line, print, printable};

#[derive(clap::Args)]
#[command(after_help = "Examples:
  mcp-session list https://example.com/mcp
  mcp-session list -- uvx mcp-server-time")]
pub(crate) struct Arguments {
    /// Print one JSON object, with every schema
    #[arg(long)]
    json: bool,
    #[command(flatten)]
    target: Target,
    #[command(flatten)]
    access: Access,
}

/// One of the lists that a server can have.
struct List {
    heading: &'static str,
    capability: &'static str,
    method: &'static str,
    /// The member of the result that holds the items.
    member: &'static str,
    /// The member of an item by which a client asks for it.
    key: &'static str,
}

const LISTS: [List; 4] = [
    List {
        heading: "Tools",
        capability: "tools",
        method: "tools/list",
        member: "tools",
        key: "name",
    },
    List {
        heading: "Prompts",
        capability: "prompts",
        method: "prompts/list",
        member: "prompts",
        key: "name",
    },
    List {
        heading: "Resources",
        capability: "resources",
        method: "resources/list",
        member: "resources",
        key: "uri",
    },
    List {
        heading: "Resource templates",
        capability: "resources",
        method: "resources/templates/list",
        member: "resourceTemplates",
        key: "uriTemplate",
    },
];

pub(crate) async fn run(arguments: Arguments) -> Result<ExitCode> {
    let options = arguments.access.options(arguments.target.url.as_deref())?;
    let client = arguments.target.connect(options).await?;
    let mut stop = Stop::new()?;
    let listed = tokio::select! {
        listed = show(&client, arguments.json) => listed,
        () = stop.requested() => Err(anyhow::anyhow!("interrupted")),
    };
    client.close().await;
    listed.map(|()| ExitCode::SUCCESS)
}

async fn show(client: &Client, as_json: bool) -> Result<()> {
    let server = client.server();
    let mut listings = BTreeMap::new();
    for list in &LISTS {
        let listing = fetch(client, list).await.context(list.method)?;
        listings.insert(list.member, listing);
    }

    // The parts stay as the server wrote them, since a `Value` would round large numbers.
    let revision = json!(server.version().as_str()).to_string();
    let mut report = BTreeMap::from([
        ("server", server.implementation()),
        ("revision", Some(Json::new(&revision)?)),
        ("capabilities", Some(server.capabilities())),
        ("instructions", server.result().get("instructions")),
    ]);
    for (member, listing) in &listings {
        let items = listing.as_ref().and_then(|all| all.json().get(member));
        report.insert(member, Some(items.unwrap_or(Json::new("[]")?)));
    }
    let report = serde_json::to_string(&report)?;
    if as_json {
        print(on_one_line(&report));
    } else {
        print(printable(&describe(&server, &Json::new(&report)?.parse()?)));
    }
    Ok(())
}

/// Every page as one result, if the server has the list.
async fn fetch(client: &Client, list: &List) -> Result<Option<Reply>> {
    if client
        .server()
        .capabilities()
        .get(list.capability)
        .is_none()
    {
        return Ok(None);
    }
    let is_unknown = |error: &RpcError| error.code == RpcError::METHOD_NOT_FOUND;
    match client.list(list.method).await {
        // Many servers that have resources have no templates.
        Err(error) if error.rpc().is_some_and(is_unknown) => Ok(None),
        listing => Ok(Some(listing?)),
    }
}

fn describe(server: &ServerInfo, report: &Value) -> String {
    let name = report["server"]["name"]
        .as_str()
        .unwrap_or("A server with no name");
    let version = report["server"]["version"].as_str().unwrap_or_default();
    let transport = match server.dialect() {
        Dialect::HttpSse => "HTTP+SSE",
        Dialect::Streamable => "Streamable HTTP, in a session",
        Dialect::Pipe => "a pipe",
        _ => "Streamable HTTP, with no session",
    };
    let mut text = format!(
        "{name} {version}\nRevision {} over {transport}",
        server.version()
    );
    for list in &LISTS {
        let items = report[list.member]
            .as_array()
            .map_or(&[][..], Vec::as_slice);
        if !items.is_empty() {
            text += &format!("\n\n{} ({})", list.heading, items.len());
        }
        for item in items {
            let key = item[list.key].as_str().unwrap_or_default();
            text += &format!("\n  {key}{}", parameters(item));
            let description = item["description"].as_str().unwrap_or_default();
            if let Some(summary) = description.trim().lines().next() {
                text += &format!("\n      {summary}");
            }
        }
    }
    text
}

/// A tool's or prompt's parameters, such as `(path, limit?)`.
fn parameters(item: &Value) -> String {
    let written =
        |name: &str, is_required: bool| format!("{name}{}", if is_required { "" } else { "?" });
    let mut names = Vec::new();
    let schema = &item["inputSchema"];
    if let Some(properties) = schema["properties"].as_object() {
        let required = schema["required"].as_array().map_or(&[][..], Vec::as_slice);
        for name in properties.keys() {
            names.push(written(name, required.iter().any(|listed| listed == name)));
        }
    }
    for argument in item["arguments"].as_array().into_iter().flatten() {
        let name = argument["name"].as_str().unwrap_or_default();
        names.push(written(name, argument["required"] == true));
    }
    if names.is_empty() {
        return String::new();
    }
    format!("({})", names.join(", "))
}
