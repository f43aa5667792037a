//! `${NAME}` in arguments and configuration files, which no shell has expanded.

use anyhow::{Context, Result};

/// Replaces each `${...}` in `text` with what `lookup` gives for the part in braces. Values are not expanded again.
pub(crate) fn expand(text: &str, mut lookup: impl FnMut(&str) -> Result<String>) -> Result<String> {
    let mut expanded = String::new();
    let mut rest = text;
    while let Some((before, after)) = rest.split_once("${") {
        let (reference, after) = after.split_once('}').context("a `${` has no `}`")?;
        expanded.push_str(before);
        expanded.push_str(&lookup(reference)?);
        rest = after;
    }
    Ok(expanded + rest)
}

/// The value of `NAME`, `env:NAME` or `NAME:-DEFAULT` in the environment.
pub(crate) fn from_environment(reference: &str) -> Result<String> {
    let (name, default) = parse(reference);
    match (std::env::var(name), default) {
        (Ok(value), Some(default)) if value.is_empty() => Ok(default.to_owned()),
        (Ok(value), _) => Ok(value),
        (Err(_), Some(default)) => Ok(default.to_owned()),
        (Err(_), None) => anyhow::bail!("the environment variable {name} is not set"),
    }
}

/// The name in a reference, and its default.
pub(crate) fn parse(reference: &str) -> (&str, Option<&str>) {
    let reference = reference.strip_prefix("env:").unwrap_or(reference);
    match reference.split_once(":-") {
        Some((name, default)) => (name, Some(default)),
        None => (reference, None),
    }
}
