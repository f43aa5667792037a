//! `list`, `call` and `completions`.

use mcp_session_tokio::{Call, Config, Json, Reply, RpcError, Server, Value, json};

use crate::child::BIG;
use crate::support::{Remote, program, stderr, stdout};

#[test]
fn list_shows_every_page() {
    let mut config = Config::new("paged", "2.0");
    config.capabilities.insert("tools".into(), json!({}));
    let remote = Remote::start(Server::new(
        config,
        async |call: Call| -> Result<Reply, RpcError> {
            let schema =
                json!({"type": "object", "properties": {"a": {}, "b": {}}, "required": ["a"]});
            match call.params().get("cursor").map(Json::text) {
                None => Reply::json(
                    &json!({"tools": [{"name": "first", "inputSchema": schema}], "nextCursor": "2"}),
                ),
                Some(_) => Reply::json(
                    &json!({"tools": [{"name": "second", "description": "Last\nmore"}]}),
                ),
            }
        },
    ));
    let output = program(&["list", &remote.url]).output().unwrap();
    assert_eq!(
        stdout(&output),
        "paged 2.0\nRevision 2025-11-25 over Streamable HTTP, in a session\n\nTools (2)\n  first(a, b?)\n  second\n      Last\n"
    );
}

#[test]
fn json_output_keeps_large_numbers_and_stays_on_one_line() {
    let mut config = Config::new("exact", "1.0");
    config.capabilities.insert("tools".into(), json!({}));
    let handler = async |call: Call| -> Result<Reply, RpcError> {
        if call.method() == "tools/list" {
            let list = format!(r#"{{"tools":[{{"name":"a","inputSchema":{{"maximum":{BIG}}}}}]}}"#);
            return Reply::raw(Json::new(&list).unwrap());
        }
        let error = format!(r#"{{"code":-1,"message":"no","data":{BIG}}}"#);
        Reply::raw_error(Json::new(&error).unwrap())
    };
    let remote = Remote::start(Server::new(config, handler));
    let listed = stdout(&program(&["list", "--json", &remote.url]).output().unwrap());
    let called = program(&["call", "--json", "a", "{}", &remote.url]).output();
    let called = called.unwrap();
    assert_eq!(called.status.code(), Some(1));
    let called = stdout(&called);
    let is_exact = [&listed, &called].map(|text| text.contains(BIG) && text.lines().count() == 1);
    assert_eq!(is_exact, [true, true], "{listed}{called}");

    let listed: Value = listed.parse().unwrap();
    assert_eq!(listed["server"]["name"], "exact");
    assert_eq!(listed["prompts"], json!([]));
    let error = &called.parse::<Value>().unwrap()["error"];
    assert_eq!(error["code"], -1);
    assert_eq!(error["message"], "no (-1)");
    assert_eq!(error["may_have_run"], true);
}

#[test]
fn call_prints_lines_of_json_or_plain_text() {
    let remote = Remote::demo();
    let output = program(&["call", "--json", "count", r#"{"n": 2}"#, &remote.url])
        .output()
        .unwrap();
    let lines: Vec<Value> = stdout(&output)
        .lines()
        .map(|line| line.parse().unwrap())
        .collect();
    assert_eq!(lines[..2], [json!({"progress": 1}), json!({"progress": 2})]);
    assert_eq!(lines[2]["result"]["content"][0]["text"], "counted 2");

    let output = program(&["call", "count", r#"{"n": 2}"#, &remote.url])
        .output()
        .unwrap();
    assert_eq!(stdout(&output), "counted 2\n");
    assert!(output.status.success());
}

#[test]
fn a_failed_call_says_whether_it_may_have_run() {
    let output = program(&["call", "--json", "echo", "{}", "--", "no-such-program"])
        .output()
        .unwrap();
    let line: Value = stdout(&output).parse().unwrap();
    assert_eq!(line["error"]["may_have_run"], false);
    assert_eq!(output.status.code(), Some(1));
}

#[test]
fn a_header_takes_variables_from_the_environment() {
    let remote = Remote::demo();
    let arguments = [
        "call",
        "--header",
        "X-Key: a ${KEY}",
        "request_info",
        "{}",
        &remote.url,
    ];
    let output = program(&arguments).env("KEY", "b").output().unwrap();
    assert_eq!(
        stdout(&output).parse::<Value>().unwrap()["headers"]["x-key"],
        "a b"
    );

    let output = program(&arguments).env_remove("KEY").output().unwrap();
    assert!(
        stderr(&output).contains("KEY is not set"),
        "{}",
        stderr(&output)
    );
}

#[test]
fn completions_name_the_commands() {
    let output = program(&["completions", "bash"]).output().unwrap();
    assert!(stdout(&output).contains("--header"));
}
