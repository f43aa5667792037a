//! The changes that a message needs on its way through. All other members keep their text.

use serde_json::json;

use super::JsonText;
use crate::client::{Error, Reply, ServerInfo};
use crate::json::JsonWriter;
use crate::jsonrpc::meta;
use crate::{Json, RpcError, Version};

/// `object` with each of `changes` set, or removed where it is `None`.
pub(super) fn edit(object: Json<'_>, changes: &[(&str, Option<Json<'_>>)]) -> JsonText {
    let mut out = Vec::with_capacity(object.text().len() + 64);
    out.push(b'{');
    for (key, value) in changes {
        if let Some(value) = value {
            out.string(key).text(":").json(*value).text(",");
        }
    }
    object.for_each_member(|key, value| {
        if changes.iter().all(|(changed, _)| *changed != key) {
            out.string(key).text(":").json(value).text(",");
        }
    });
    out.pop_if(|last| *last == b',');
    out.push(b'}');
    JsonText::trusted(String::from_utf8(out).expect("only text was written"))
}

/// `object` with one member of its `_meta` set or removed.
pub(super) fn edit_meta(object: Json<'_>, key: &str, value: Option<Json<'_>>) -> JsonText {
    let meta = edit(
        object.get("_meta").unwrap_or(Json::EMPTY_OBJECT),
        &[(key, value)],
    );
    let is_empty = meta.json() == Json::EMPTY_OBJECT;
    edit(object, &[("_meta", (!is_empty).then_some(meta.json()))])
}

/// The result of `initialize`, whichever era the server speaks.
pub(super) fn initialize_result(server: &ServerInfo, offered: Version) -> JsonText {
    if server.version().has_handshake() {
        return server.result().into();
    }
    // The handshake requires a name, which 2026-07-28 only recommends.
    let unnamed = Json::trusted(r#"{"name":"unnamed","version":""}"#);
    let rest = without_stateless_members(server.result());
    edit(
        rest.json(),
        &[
            (
                "protocolVersion",
                Some(JsonText::of(&offered.as_str()).json()),
            ),
            ("capabilities", Some(server.capabilities())),
            (
                "serverInfo",
                Some(server.implementation().unwrap_or(unnamed)),
            ),
            ("supportedVersions", None),
        ],
    )
}

/// A result without what 2026-07-28 adds to it. Some older clients reject members that they do not know.
pub(super) fn without_stateless_members(result: Json<'_>) -> JsonText {
    let rest = edit(
        result,
        &[("resultType", None), ("ttlMs", None), ("cacheScope", None)],
    );
    edit_meta(rest.json(), meta::SERVER_INFO, None)
}

/// The result of `server/discover`, from a server that has a handshake.
pub(super) fn discover_result(server: &ServerInfo) -> JsonText {
    // The tasks of 2025-11-25 are not those of the later extension.
    let capabilities = edit(server.capabilities(), &[("tasks", None)]);
    let result = edit(
        server.result(),
        &[
            ("capabilities", Some(capabilities.json())),
            ("protocolVersion", None),
            ("serverInfo", None),
        ],
    );
    with_server_info(with_every_version(result.json()).json(), server)
}

/// Through the relay, a server speaks every revision.
pub(super) fn with_every_version(discovered: Json<'_>) -> JsonText {
    let versions = JsonText::of(&Version::ALL.map(Version::as_str));
    edit(discovered, &[("supportedVersions", Some(versions.json()))])
}

/// A 2026-07-28 result names its server. Without this, the relay's own name would be filled in.
pub(super) fn with_server_info(result: Json<'_>, server: &ServerInfo) -> JsonText {
    let named = result
        .get("_meta")
        .and_then(|meta| meta.get(meta::SERVER_INFO));
    match (named, server.implementation()) {
        (None, Some(info)) => edit_meta(result, meta::SERVER_INFO, Some(info)),
        _ => result.into(),
    }
}

/// The server's result, or the error object for the client.
pub(super) fn outcome(finished: &Result<Reply, Error>) -> Result<Json<'_>, JsonText> {
    match finished {
        Ok(reply) => match reply.rpc_error() {
            Some(error) => Err(error.into()),
            None => Ok(reply.json()),
        },
        Err(error) => Err(JsonText::of(&error_for_client(error))),
    }
}

/// What a client is told of a back end's failure: the server's own error if it gave one, and otherwise the cause,
/// with `mayHaveRun` in its data.
pub fn error_for_client(error: &Error) -> RpcError {
    let refusal = match error {
        Error::Handshake(attempts) => attempts
            .iter()
            .find(|attempt| attempt.step == "initialize")
            .and_then(|attempt| attempt.error.rpc()),
        Error::Rpc(refusal) => Some(refusal),
        _ => None,
    };
    match refusal {
        Some(refusal) => refusal.clone(),
        None => RpcError::internal(error).with_data(json!({ "mayHaveRun": error.may_have_run() })),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_edit_leaves_other_members_as_they_were_written() {
        let object =
            Json::trusted(r#"{"a": 1, "big": 123456789012345678901234567890, "b": [1.0], "a": 2}"#);
        let edited = edit(object, &[("a", Some(Json::trusted("3"))), ("b", None)]);
        assert_eq!(
            edited.json().text(),
            r#"{"a":3,"big":123456789012345678901234567890}"#
        );
    }

    #[test]
    fn meta_goes_with_its_last_member() {
        let object = Json::trusted(r#"{"_meta":{"k":1},"a":2}"#);
        assert_eq!(edit_meta(object, "k", None).json().text(), r#"{"a":2}"#);
    }
}
