//! Reads one server's entry. Each error says what the mistake is, and in which member.

use std::collections::BTreeMap;
use std::ffi::{OsStr, OsString};
use std::fmt::Display;
use std::path::{Path, PathBuf};

use mcp_session_core::client::Origin;
use serde::Deserialize;
use serde_json::Value;

use super::variables::{self, Variables};
use super::{Address, Program, env_file, member, read_text};

type Environment = BTreeMap<OsString, Option<OsString>>;

/// A value where text is meant. People write ports and flags without quotes.
#[derive(Deserialize)]
#[serde(untagged, expecting = "expected a string")]
enum Scalar {
    Text(String),
    Number(serde_json::Number),
    Flag(bool),
}

impl Scalar {
    fn into_text(self) -> String {
        match self {
            Self::Text(text) => text,
            Self::Number(number) => number.to_string(),
            Self::Flag(flag) => flag.to_string(),
        }
    }
}

/// The environment variables that a URL or its headers use are added to `secret_variables`.
pub(super) fn read(
    server: &Value,
    variables: &Variables,
    secret_variables: &mut Vec<String>,
) -> Result<Address, String> {
    if !server.is_object() {
        return Err("it must be an object".into());
    }
    let mut url: Option<String> = None;
    for key in ["url", "serverUrl", "httpUrl"] {
        url = url.or(member(server, key)?);
    }
    match (member::<String>(server, "command")?, url) {
        (Some(command), None) => read_program(&command, server, variables).map(Address::Program),
        (None, Some(url)) => read_url(&url, server, variables, secret_variables),
        (Some(_), Some(_)) => Err("it has both `command` and `url`".into()),
        (None, None) => Err("it needs a `command` or a `url`".into()),
    }
}

fn read_url(
    url: &str,
    server: &Value,
    variables: &Variables,
    secret_variables: &mut Vec<String>,
) -> Result<Address, String> {
    let mut expand = |text: &str| {
        variables::expand(text, |reference| {
            secret_variables.push(variables::name_in(reference).to_owned());
            variables.get(reference)
        })
    };
    let mut headers = Vec::new();
    let written: Option<BTreeMap<String, Scalar>> = member(server, "headers")?;
    for (name, value) in written.unwrap_or_default() {
        let value = expand(&value.into_text()).map_err(in_member(&name))?;
        headers.push((name, value));
    }
    let url = expand(url).map_err(in_member("url"))?;
    if Origin::of(&url).is_err() {
        return Err(
            "`url` must be a URL that starts with http://, https://, ws:// or wss://".into(),
        );
    }
    Ok(Address::Url { url, headers })
}

fn read_program(command: &str, server: &Value, variables: &Variables) -> Result<Program, String> {
    let environment = read_environment(server, variables)?;
    let directory = read_directory(server, variables)?;
    let mut arguments = read_arguments(server, variables, &environment)?;
    let mut name = variables.path(command).map_err(in_member("command"))?;
    if arguments.is_empty() && is_command_line(&name) {
        // On Windows a backslash separates folders, and escapes nothing.
        let mut line = name.to_string_lossy().into_owned();
        if cfg!(windows) {
            line = line.replace('\\', r"\\");
        }
        let words = shell_words::split(&line).map_err(in_member("command"))?;
        let mut words = words.into_iter();
        name = words.next().unwrap_or_default().into();
        arguments.extend(words.map(OsString::from));
    }
    if name.as_os_str().is_empty() {
        return Err("`command` is empty".into());
    }
    // Systems differ in whether a relative path starts from the child's folder or from ours.
    if let Some(directory) = &directory
        && name.components().count() > 1
    {
        name = directory.join(name);
    }
    Ok(Program {
        name: name.into(),
        arguments,
        environment,
        directory,
    })
}

/// Cursor takes a whole command line as `command`. A program's own path may have spaces too.
fn is_command_line(command: &Path) -> bool {
    let is_program = command.is_file() || command.with_extension("exe").is_file();
    command.to_string_lossy().contains(' ') && !is_program
}

fn read_arguments(
    server: &Value,
    variables: &Variables,
    environment: &Environment,
) -> Result<Vec<OsString>, String> {
    let value_of = |reference: &str| {
        // The program expands these itself, from the variables that the entry gives it or in a shell script.
        let is_for_program =
            environment.contains_key(OsStr::new(reference)) || is_shell_syntax(reference);
        match variables.get(reference) {
            Err(_) if is_for_program => Ok(format!("${{{reference}}}")),
            value => value,
        }
    };
    let mut arguments = Vec::new();
    let written: Option<Vec<Scalar>> = member(server, "args")?;
    for argument in written.unwrap_or_default() {
        let argument = variables::expand(&argument.into_text(), value_of);
        arguments.push(argument.map_err(in_member("args"))?.into());
    }
    Ok(arguments)
}

/// Whether this is what only a shell can mean by `${...}`, such as `${1}` or `${file%.txt}`.
fn is_shell_syntax(reference: &str) -> bool {
    reference.starts_with(|first: char| !first.is_alphabetic() && first != '_')
        || reference.contains(['%', '#', '[', '?', '/'])
}

fn read_directory(server: &Value, variables: &Variables) -> Result<Option<PathBuf>, String> {
    let Some(written) = member::<String>(server, "cwd")? else {
        return Ok(variables.default_directory());
    };
    let directory = variables
        .path_in_workspace(&written)
        .map_err(in_member("cwd"))?;
    if !directory.is_dir() {
        return Err(format!("`cwd`: {} is not a folder", directory.display()));
    }
    Ok(Some(directory))
}

/// The variables of `envFile`, and over them those of `env`.
fn read_environment(server: &Value, variables: &Variables) -> Result<Environment, String> {
    let mut environment = match member::<String>(server, "envFile")? {
        Some(file) => read_env_file(&file, variables).map_err(in_member("envFile"))?,
        None => Environment::new(),
    };
    let written: Option<BTreeMap<String, Option<Scalar>>> = member(server, "env")?;
    for (name, value) in written.unwrap_or_default() {
        let value = value.map(|value| variables.expand(&value.into_text()));
        let value = value.transpose().map_err(in_member(&name))?;
        environment.insert(name.into(), value.map(OsString::from));
    }
    Ok(environment)
}

fn read_env_file(written: &str, variables: &Variables) -> Result<Environment, String> {
    let path = variables.path_in_workspace(written)?;
    let text = read_text(&path).map_err(|error| format!("{}: {error}", path.display()))?;
    // The error does not quote the line, which may be a secret.
    let written = env_file::parse(&text).map_err(|line| {
        format!(
            "line {line} of {} is not NAME=VALUE, or leaves a quote open",
            path.display()
        )
    })?;
    let mut environment = Environment::new();
    for (name, value) in written {
        environment.insert(name.into(), Some(value.into()));
    }
    Ok(environment)
}

/// Says in which member a mistake is.
fn in_member<E: Display>(key: &str) -> impl FnOnce(E) -> String {
    move |mistake| format!("`{key}`: {mistake}")
}
