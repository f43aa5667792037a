//! `${NAME}` in arguments and configuration files, which no shell has expanded.

use std::path::{MAIN_SEPARATOR_STR, Path, PathBuf};

use serde_json::Value;

use super::Error;

/// Replaces each `${NAME}`, `${env:NAME}` and `${NAME:-default}` in `text` from the environment. A variable that is
/// not set and has no default is an error.
pub fn expand_variables(text: &str) -> Result<String, Error> {
    expand(text, from_environment).map_err(Error::Invalid)
}

/// Replaces each `${...}` in `text` with what `lookup` gives for the part in braces. Values are not expanded again.
pub(super) fn expand(
    text: &str,
    mut lookup: impl FnMut(&str) -> Result<String, String>,
) -> Result<String, String> {
    let mut expanded = String::new();
    let mut rest = text;
    while let Some((before, after)) = rest.split_once("${")
        && let Some((reference, after)) = after.split_once('}')
    {
        expanded.push_str(before);
        expanded.push_str(&lookup(reference)?);
        rest = after;
    }
    Ok(expanded + rest)
}

/// The name of the environment variable in `NAME`, `env:NAME` or `NAME:-default`.
pub(super) fn name_in(reference: &str) -> &str {
    let reference = reference.strip_prefix("env:").unwrap_or(reference);
    reference.split(":-").next().unwrap_or_default()
}

fn from_environment(reference: &str) -> Result<String, String> {
    let name = name_in(reference);
    match (std::env::var(name), reference.split_once(":-")) {
        (Ok(value), Some((_, default))) if value.is_empty() => Ok(default.to_owned()),
        (Ok(value), _) => Ok(value),
        (Err(_), Some((_, default))) => Ok(default.to_owned()),
        (Err(_), None) => Err(format!("the environment variable {name} is not set")),
    }
}

/// What the variables in one file can refer to.
pub(super) struct Variables {
    workspace: PathBuf,
    /// Whether the file is a workspace's own, whose servers run in that workspace.
    is_in_workspace: bool,
    /// VS Code's `inputs`.
    inputs: Vec<Value>,
}

impl Variables {
    /// `file` is an absolute path.
    pub(super) fn new(file: &Path, inputs: Vec<Value>) -> Self {
        let mut workspace = file.to_owned();
        workspace.pop();
        let is_in_workspace = workspace.ends_with(".vscode") || workspace.ends_with(".cursor");
        if is_in_workspace {
            workspace.pop();
        }
        Self {
            workspace,
            is_in_workspace,
            inputs,
        }
    }

    /// Where a program runs if its entry has no `cwd`.
    pub(super) fn default_directory(&self) -> Option<PathBuf> {
        self.is_in_workspace.then(|| self.workspace.clone())
    }

    pub(super) fn expand(&self, text: &str) -> Result<String, String> {
        expand(text, |reference| self.get(reference))
    }

    /// Like [`Self::expand`], where `~` is the user's home too.
    pub(super) fn path(&self, text: &str) -> Result<PathBuf, String> {
        let path = PathBuf::from(self.expand(text)?);
        match path.strip_prefix("~") {
            Ok(rest) => Ok(home()?.join(rest)),
            Err(_) => Ok(path),
        }
    }

    /// Like [`Self::path`], where a relative one starts from the workspace.
    pub(super) fn path_in_workspace(&self, text: &str) -> Result<PathBuf, String> {
        Ok(self.workspace.join(self.path(text)?))
    }

    pub(super) fn get(&self, reference: &str) -> Result<String, String> {
        if let Some(id) = reference.strip_prefix("input:") {
            return self.input(id);
        }
        let path = match reference {
            "userHome" => home()?,
            "workspaceFolder" | "workspaceRoot" => self.workspace.clone(),
            "workspaceFolderBasename" => self.workspace.file_name().unwrap_or_default().into(),
            "pathSeparator" | "/" => MAIN_SEPARATOR_STR.into(),
            _ => return from_environment(reference),
        };
        Ok(path.to_string_lossy().into_owned())
    }

    /// VS Code asks its user for these. A server may have no terminal, so they come from the environment.
    fn input(&self, id: &str) -> Result<String, String> {
        let suffix = id
            .to_uppercase()
            .replace(|character: char| !character.is_ascii_alphanumeric(), "_");
        let variable = format!("MCP_SESSION_INPUT_{suffix}");
        let declared = self.inputs.iter().find(|input| input["id"] == id);
        let default = declared.and_then(|input| input["default"].as_str());
        let value = std::env::var(&variable).ok().or(default.map(String::from));
        value.ok_or_else(|| format!("set {variable} to the value of ${{input:{id}}}"))
    }
}

fn home() -> Result<PathBuf, String> {
    std::env::home_dir().ok_or_else(|| "the user has no home folder".into())
}
