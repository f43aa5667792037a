//! Puts a server's questions to the person at the terminal.

use std::sync::{Arc, Mutex, PoisonError};

use dialoguer::{Confirm, Input, MultiSelect, Select};
use indicatif::ProgressBar;
use mcp_session_tokio::Map;
use mcp_session_tokio::client::{Options, RpcError, ServerRequest, Value, json};

use crate::terminal::printable;

/// Declares elicitation, and answers it. `bar` is hidden while a question is on the screen.
pub(crate) fn ask_on_terminal(options: Options, bar: ProgressBar) -> Options {
    // The lock keeps two questions from sharing the screen.
    let screen = Arc::new(Mutex::new(bar));
    let capabilities = json!({"elicitation": {"form": {}, "url": {}}});
    options.on_request(capabilities, async move |request: ServerRequest| {
        if request.method() != "elicitation/create" {
            return Err(RpcError::method_not_found(request.method()));
        }
        let question: Value = request.params().parse().map_err(RpcError::invalid_params)?;
        let asking = tokio::task::spawn_blocking(move || {
            let bar = screen.lock().unwrap_or_else(PoisonError::into_inner);
            bar.suspend(|| ask(&question))
        });
        let answer = asking.await.map_err(RpcError::internal)?;
        Ok(answer.unwrap_or_else(|_| json!({"action": "cancel"})))
    })
}

fn ask(question: &Value) -> dialoguer::Result<Value> {
    eprintln!("The server asks: {}", shown(&question["message"]));
    let is_form = question["mode"] != "url";
    let prompt = if is_form {
        "Answer it?".to_owned()
    } else {
        format!("Will you open {} ?", shown(&question["url"]))
    };
    match Confirm::new()
        .with_prompt(prompt)
        .default(true)
        .interact_opt()?
    {
        None => Ok(json!({"action": "cancel"})),
        Some(false) => Ok(json!({"action": "decline"})),
        Some(true) if is_form => {
            Ok(json!({"action": "accept", "content": fill_in(&question["requestedSchema"])?}))
        }
        Some(true) => Ok(json!({"action": "accept"})),
    }
}

fn fill_in(form: &Value) -> dialoguer::Result<Map<String, Value>> {
    let required = form["required"].as_array().map_or(&[][..], Vec::as_slice);
    let mut content = Map::new();
    for (name, field) in form["properties"].as_object().into_iter().flatten() {
        let mut prompt = printable(field["title"].as_str().unwrap_or(name));
        if field["description"].is_string() {
            prompt += &format!(" ({})", shown(&field["description"]));
        }
        let is_required = required.iter().any(|listed| listed == name);
        if let Some(value) = ask_field(&prompt, field, is_required)? {
            content.insert(name.clone(), value);
        }
    }
    Ok(content)
}

fn ask_field(prompt: &str, field: &Value, is_required: bool) -> dialoguer::Result<Option<Value>> {
    let default = &field["default"];
    if field["type"] == "boolean" {
        let confirm = Confirm::new().with_prompt(prompt).default(default == true);
        return Ok(Some(confirm.interact()?.into()));
    }
    if field["type"] == "array" {
        let (values, labels) = choices(&field["items"]);
        let picked = MultiSelect::new()
            .with_prompt(prompt)
            .items(labels)
            .interact()?;
        return Ok(Some(
            picked
                .into_iter()
                .map(|index| values[index].clone())
                .collect(),
        ));
    }
    let (values, labels) = choices(field);
    if !values.is_empty() {
        let first = values
            .iter()
            .position(|value| value == default)
            .unwrap_or(0);
        let picked = Select::new()
            .with_prompt(prompt)
            .items(labels)
            .default(first)
            .interact()?;
        return Ok(Some(values[picked].clone()));
    }

    let mut input = Input::<String>::new()
        .with_prompt(prompt)
        .allow_empty(!is_required);
    if !default.is_null() {
        input = input.default(shown(default));
    }
    let typed = input
        .validate_with(|typed: &String| read(typed, field).map(drop))
        .interact_text()?;
    Ok(read(&typed, field).unwrap_or_default())
}

/// The value that the user typed, if any.
fn read(typed: &str, field: &Value) -> Result<Option<Value>, &'static str> {
    let value = match field["type"].as_str() {
        _ if typed.is_empty() => return Ok(None),
        Some("integer") => json!(
            typed
                .trim()
                .parse::<i64>()
                .map_err(|_| "type a whole number")?
        ),
        Some("number") => Value::Number(typed.trim().parse().map_err(|_| "type a number")?),
        _ => json!(typed),
    };
    Ok(Some(value))
}

/// The values that a field allows, and their labels.
fn choices(field: &Value) -> (Vec<Value>, Vec<String>) {
    if let Some(values) = field["enum"].as_array() {
        return (values.clone(), values.iter().map(shown).collect());
    }
    let titled = field["oneOf"].as_array().or(field["anyOf"].as_array());
    titled
        .into_iter()
        .flatten()
        .map(|choice| (choice["const"].clone(), shown(&choice["title"])))
        .unzip()
}

fn shown(value: &Value) -> String {
    match value {
        Value::String(text) => printable(text),
        other => other.to_string(),
    }
}
