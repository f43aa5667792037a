//! The router's resources, templates and prompts.

use mcp_session_driver::{Call, Content, Prompt, Reply, Resource, Router, RpcError};
use serde::Deserialize;
use serde_json::{Value, json};
use testkit::{Request, Site, rpc};

use crate::host::{Host, Running, builder};

fn serve(router: Router) -> Running {
    Host::tokio().serve(builder(|_| {}, router).build())
}

fn ask(site: &Site, method: &str, params: Value) -> Value {
    site.fetch(Request::post(&rpc::request(1, method, params)))
        .last()
}

fn text(call: &Call, text: &str) -> Result<Reply, RpcError> {
    let uri = call.name().unwrap();
    Ok(Reply::resource_text(&uri, "text/plain", text))
}

#[derive(Deserialize)]
struct Page {
    title: String,
}

fn book() -> Router {
    let pages = Resource::template("book://{title}", "Pages").with("mimeType", "text/plain");
    let index = Resource::new("book://index", "Index");
    Router::new()
        .resource(pages, async |call, Page { title }| text(&call, &title))
        .resource(index, async |call, ()| text(&call, "the index"))
}

#[test]
fn resources_and_templates_are_declared_listed_and_read() {
    let site = serve(book());
    assert_eq!(
        site.server.config().capabilities["resources"]["listChanged"],
        true
    );
    assert_eq!(
        ask(&site, "resources/list", json!({}))["result"],
        json!({ "resources": [{ "uri": "book://index", "name": "Index" }] })
    );
    assert_eq!(
        ask(&site, "resources/templates/list", json!({}))["result"]["resourceTemplates"],
        json!([{ "uriTemplate": "book://{title}", "name": "Pages", "mimeType": "text/plain" }])
    );
    let read = |uri| ask(&site, "resources/read", json!({ "uri": uri }));
    for (uri, text) in [("book://index", "the index"), ("book://a%20b", "a b")] {
        assert_eq!(read(uri)["result"]["contents"][0]["text"], text);
    }
    assert_eq!(read("book://a/b")["error"]["code"], -32002);
}

#[test]
fn a_method_replaces_the_list_of_resources_and_reads_only_unknown_ones() {
    let site = serve(
        book()
            .method("resources/list", async |call: Call| {
                Reply::page(&call, [Resource::new("book://1", "One")], 10)
            })
            .method("resources/read", async |call| text(&call, "another")),
    );
    assert_eq!(
        ask(&site, "resources/list", json!({}))["result"]["resources"],
        json!([{ "uri": "book://1", "name": "One" }])
    );
    for (uri, text) in [("book://1", "1"), ("film://1", "another")] {
        let read = ask(&site, "resources/read", json!({ "uri": uri }));
        assert_eq!(read["result"]["contents"][0]["text"], text);
    }
}

#[test]
fn a_prompt_is_listed_and_runs_only_with_its_required_arguments() {
    let poem = Prompt::new("poem", "Asks for a poem")
        .argument("subject", "What about")
        .optional_argument("tone", "How");
    let site = serve(Router::new().prompt(poem, async |_, arguments: Value| {
        Ok(Reply::prompt([Content::text(arguments.to_string())]))
    }));
    assert!(site.server.config().capabilities.contains_key("prompts"));
    assert_eq!(
        ask(&site, "prompts/list", json!({}))["result"]["prompts"][0]["arguments"],
        json!([
            { "name": "subject", "description": "What about", "required": true },
            { "name": "tone", "description": "How" },
        ])
    );
    let get = |name, arguments| {
        let params = json!({ "name": name, "arguments": arguments });
        ask(&site, "prompts/get", params)
    };
    assert_eq!(
        get("poem", json!({ "subject": "rain" }))["result"]["messages"][0]["content"]["text"],
        r#"{"subject":"rain"}"#
    );
    for (name, cause) in [("poem", "`subject` is required"), ("ode", "unknown prompt")] {
        let error = &get(name, json!({ "tone": "sad" }))["error"];
        assert_eq!(error["code"], -32602);
        let message = error["message"].as_str().unwrap();
        assert!(message.contains(cause), "{error}");
    }
}
