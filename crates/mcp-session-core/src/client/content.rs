//! The parts of a result, for an application that wants more than its text.

use base64::Engine;
use base64::engine::general_purpose::STANDARD_NO_PAD;

use super::Reply;
use super::message::items;
use crate::Json;

/// One item of a tool's result, of a resource's contents or of a prompt.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub enum Content<'a> {
    /// Text.
    Text(String),
    /// An image.
    Image {
        /// The file, decoded.
        bytes: Vec<u8>,
        /// Such as `image/png`.
        mime_type: String,
    },
    /// A sound.
    Audio {
        /// The file, decoded.
        bytes: Vec<u8>,
        /// Such as `audio/wav`.
        mime_type: String,
    },
    /// A link to a resource, which `resources/read` may give.
    Link {
        /// The resource.
        uri: String,
    },
    /// A resource that is text.
    TextResource {
        /// The resource.
        uri: String,
        /// Its type, if the server says.
        mime_type: Option<String>,
        /// Its text.
        text: String,
    },
    /// A resource that is bytes.
    BlobResource {
        /// The resource.
        uri: String,
        /// Its type, if the server says.
        mime_type: Option<String>,
        /// Its bytes, decoded.
        bytes: Vec<u8>,
    },
    /// An item of an unknown type, or one that is malformed, as the server wrote it.
    Other(Json<'a>),
}

impl Reply {
    /// Each item of a result of `tools/call`, `resources/read` or `prompts/get`, in order.
    pub fn contents(&self) -> Vec<Content<'_>> {
        let mut contents = Vec::new();
        self.json().for_each_member(|key, list| {
            let read: fn(Json<'_>) -> Option<Content<'static>> = match key {
                "content" => read_block,
                "contents" => read_resource,
                "messages" => |message| read_block(message.get("content")?),
                _ => return,
            };
            for item in items(list) {
                contents.push(read(item).unwrap_or(Content::Other(item)));
            }
        });
        contents
    }

    /// A tool's `structuredContent`.
    pub fn structured_content(&self) -> Option<Json<'_>> {
        self.json().get("structuredContent")
    }

    /// The tools, prompts, resources or templates of a list.
    pub fn items(&self) -> Vec<Json<'_>> {
        let keys = ["tools", "prompts", "resources", "resourceTemplates"];
        let list = keys.into_iter().find_map(|key| self.json().get(key));
        list.map(items).unwrap_or_default()
    }
}

fn read_block(block: Json<'_>) -> Option<Content<'static>> {
    Some(match string(block, "type")?.as_str() {
        "text" => Content::Text(string(block, "text")?),
        "image" => Content::Image {
            bytes: bytes(block, "data")?,
            mime_type: string(block, "mimeType")?,
        },
        "audio" => Content::Audio {
            bytes: bytes(block, "data")?,
            mime_type: string(block, "mimeType")?,
        },
        "resource_link" => Content::Link {
            uri: string(block, "uri")?,
        },
        "resource" => read_resource(block.get("resource")?)?,
        _ => return None,
    })
}

fn read_resource(resource: Json<'_>) -> Option<Content<'static>> {
    let uri = string(resource, "uri")?;
    let mime_type = string(resource, "mimeType");
    Some(match string(resource, "text") {
        Some(text) => Content::TextResource {
            uri,
            mime_type,
            text,
        },
        None => Content::BlobResource {
            uri,
            mime_type,
            bytes: bytes(resource, "blob")?,
        },
    })
}

fn string(object: Json<'_>, key: &str) -> Option<String> {
    Some(object.get(key)?.string()?.into_owned())
}

/// Decodes base64. Some encoders break it into lines, and some leave out the padding.
fn bytes(object: Json<'_>, key: &str) -> Option<Vec<u8>> {
    let mut text = string(object, key)?.into_bytes();
    text.retain(|byte| !byte.is_ascii_whitespace());
    while text.pop_if(|last| *last == b'=').is_some() {}
    STANDARD_NO_PAD.decode(text).ok()
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn each_kind_of_content_is_read_and_none_is_dropped() {
        let reply = Reply::of_value(&json!({ "content": [
            { "type": "text", "text": "a" },
            { "type": "image", "mimeType": "image/png", "data": "AQID\nBA==\n" },
            { "type": "audio", "mimeType": "audio/wav", "data": "AQ" },
            { "type": "resource_link", "uri": "a://1", "name": "one" },
            { "type": "resource", "resource": { "uri": "a://2", "text": null, "blob": "Ag==" } },
            { "type": "image", "mimeType": "image/png", "data": "not base64!" },
            { "type": "video" },
        ] }));
        let written = items(reply.json().get("content").unwrap());
        let expected = [
            Content::Text("a".into()),
            Content::Image {
                bytes: vec![1, 2, 3, 4],
                mime_type: "image/png".into(),
            },
            Content::Audio {
                bytes: vec![1],
                mime_type: "audio/wav".into(),
            },
            Content::Link {
                uri: "a://1".into(),
            },
            Content::BlobResource {
                uri: "a://2".into(),
                mime_type: None,
                bytes: vec![2],
            },
            Content::Other(written[5]),
            Content::Other(written[6]),
        ];
        assert_eq!(reply.contents(), expected);
    }

    #[test]
    fn resources_prompts_and_lists_have_their_items() {
        let resource = json!({ "uri": "a://1", "mimeType": "text/plain", "text": "a" });
        let expected = [Content::TextResource {
            uri: "a://1".into(),
            mime_type: Some("text/plain".into()),
            text: "a".into(),
        }];
        let read = Reply::of_value(&json!({ "contents": [resource] }));
        assert_eq!(read.contents(), expected);
        let content = json!({ "type": "resource", "resource": resource });
        let prompt = json!({ "messages": [{ "role": "user", "content": content }] });
        assert_eq!(Reply::of_value(&prompt).contents(), expected);

        let list = Reply::of_value(&json!({ "resourceTemplates": [1, 2] }));
        assert_eq!(
            Vec::from_iter(list.items().into_iter().map(Json::text)),
            ["1", "2"]
        );
    }
}
