//! `serve --config`, with files as hosts write them.

use std::io::BufRead;

use serde_json::{Value, json};
use testkit::rpc;

use crate::bridge::Bridge;
use crate::child;
use crate::support::{Remote, stderr};

#[test]
fn each_entry_is_served_under_its_name() {
    let remote = Remote::demo();
    let workspace = tempfile::tempdir().unwrap();
    let root = workspace.path().canonicalize().unwrap();
    std::fs::create_dir_all(root.join(".vscode")).unwrap();
    std::fs::create_dir_all(root.join("data")).unwrap();
    std::fs::write(root.join(".env"), "# keys\nFROM_FILE=\"a b\"\nPORT=1\n").unwrap();
    let mut words = child::command("old");
    words.extend(["${workspaceFolder}${/}x", "Key: ${PORT}", "${1}"].map(String::from));
    let text = r#"{
        // A comment, and a URL that is not one.
        "inputs": [{"id": "api-key", "type": "promptString"}],
        "servers": {
            "my files": {
                "type": "stdio", "command": COMMAND, "args": ARGS, "cwd": "${workspaceFolder}/data", "envFile": ".env",
                "env": {"PORT": 80, "KEY": "${input:api-key}", "MODE": "${UNSET:-safe}", "DROPPED": null,},
            },
            /* another */ "remote": {"type": "http", "url": "URL_", "headers": {"X-Key": "${env:REMOTE_KEY}"}},
            "off": {"disabled": true},
        },
    }"#;
    let text = text
        .replace("COMMAND", &json!(words[0]).to_string())
        .replace("ARGS", &json!(words[1..]).to_string());
    let file = root.join(".vscode/mcp.json");
    std::fs::write(
        &file,
        format!("\u{feff}{}", text.replace("URL_", &remote.url)),
    )
    .unwrap();

    let mut command = Bridge::command(&["--config", file.to_str().unwrap()]);
    command.envs([
        ("MCP_SESSION_INPUT_API_KEY", "typed"),
        ("REMOTE_KEY", "hush"),
        ("DROPPED", "x"),
    ]);
    let mut bridge = Bridge::start(command.env_remove("PORT"));
    let mut line = String::new();
    bridge.output.read_line(&mut line).unwrap();
    assert_eq!(
        line,
        format!("serving http://{}/my%20files/mcp\n", bridge.site.0)
    );

    let files = bridge.anonymous().at("/my%20files/mcp").opened();
    let seen = files.call("inspect");
    assert_eq!(seen["cwd"], json!(root.join("data")));
    assert!(seen["args"].as_array().unwrap().ends_with(&[
        json!(root.join("x")),
        json!("Key: ${PORT}"),
        json!("${1}")
    ]));
    let variables = ["FROM_FILE", "PORT", "KEY", "MODE", "DROPPED", "REMOTE_KEY"]
        .map(|name| &seen["env"][name]);
    assert_eq!(
        json!(variables),
        json!(["a b", "80", "typed", "safe", null, null])
    );

    let result = bridge.anonymous().at("/remote/mcp").call("request_info");
    let info: Value = result["content"][0]["text"]
        .as_str()
        .unwrap()
        .parse()
        .unwrap();
    assert_eq!(info["headers"]["x-key"], "hush");
    assert_eq!(bridge.anonymous().at("/off/mcp").initialize().status, 404);
    assert!(files.at("/remote/mcp").send(&rpc::ping(1)).last()["error"].is_object());
}

#[test]
fn a_file_in_utf16_with_a_whole_command_line_is_served() {
    let line = format!("'{}' 'costs ${{5'", child::command("old").join("' '"));
    let text = json!({"mcpServers": {"only": {"command": line}}});
    let units = format!("\u{feff}{text}");
    let bytes: Vec<u8> = units.encode_utf16().flat_map(u16::to_le_bytes).collect();
    let file = tempfile::NamedTempFile::new().unwrap();
    std::fs::write(&file, bytes).unwrap();

    let bridge = Bridge::start(&mut Bridge::command(&[
        "--config",
        file.path().to_str().unwrap(),
    ]));
    for path in ["/only/mcp", "/mcp"] {
        let seen = bridge.anonymous().at(path).call("inspect");
        assert_eq!(
            seen["args"].as_array().unwrap().last().unwrap(),
            "costs ${5"
        );
    }
}

#[test]
fn a_mistake_is_reported_with_the_entrys_name() {
    for (entry, cause) in [
        (r#"{"args": []}"#, "needs a `command` or a `url`"),
        (r#"{"command": "a", "url": "http://localhost"}"#, "both"),
        (
            r#"{"command": "a", "args": "b"}"#,
            "`args`: expected a sequence",
        ),
        (
            r#"{"command": "a", "env": "KEY=hush"}"#,
            "`env`: expected a map",
        ),
        (
            r#"{"command": "a", "env": {"K": "${env:NOT_SET}"}}"#,
            "NOT_SET is not set",
        ),
        (
            r#"{"command": "a", "env": {"K": "${input:key}"}}"#,
            "MCP_SESSION_INPUT_KEY",
        ),
        (r#"{"command": "a", "cwd": "nowhere"}"#, "is not a folder"),
        (r#"{"url": "localhost/mcp"}"#, "`url`"),
        ("7", "must be an object"),
    ] {
        let file = tempfile::NamedTempFile::new().unwrap();
        std::fs::write(
            &file,
            format!(r#"{{"mcpServers": {{"weather": {entry}}}}}"#),
        )
        .unwrap();
        let output = Bridge::command(&["--config", file.path().to_str().unwrap()])
            .output()
            .unwrap();
        let message = stderr(&output);
        assert!(
            message.contains(r#"the server "weather""#) && message.contains(cause),
            "{message}"
        );
        assert!(!message.contains("hush"), "{message}");
    }
}
