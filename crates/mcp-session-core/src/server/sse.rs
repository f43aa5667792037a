//! Writes server-sent events. Every value is ours or is JSON on one line, so none can break out.

use std::time::Duration;

use super::log::Piece;
use crate::json::JsonWriter;

/// No blank line follows it: after one, some decoders dispatch an empty event.
pub(super) fn comment(out: &mut Vec<u8>) {
    out.text(": keep-alive\n");
}

pub(super) fn retry(out: &mut Vec<u8>, delay: Duration) {
    out.text("retry: ").integer(delay.as_millis()).text("\n\n");
}

/// `stream` is an event ID up to its position; empty where events have no IDs.
#[inline(always)]
fn id<'o>(out: &'o mut Vec<u8>, stream: &str, position: u64) -> &'o mut Vec<u8> {
    if stream.is_empty() {
        out
    } else {
        out.text("id: ").text(stream).integer(position).text("\n")
    }
}

/// An event with no data, which gives the client a cursor.
pub(super) fn priming(out: &mut Vec<u8>, stream: &str, position: u64) {
    id(out, stream, position).text("data:\n\n");
}

pub(super) fn endpoint(out: &mut Vec<u8>, stream: &str, position: u64, url: &str) {
    let url = url.replace(['\r', '\n'], "");
    // Some HTTP+SSE clients look for exactly these two lines together.
    id(out, stream, position)
        .text("event: endpoint\ndata: ")
        .text(&url)
        .text("\n\n");
}

#[inline]
pub(super) fn message(out: &mut Vec<u8>, stream: &str, piece: Piece<'_>) {
    if piece.starts_message {
        id(out, stream, piece.position).text("event: message\ndata: ");
    }
    out.extend_from_slice(piece.bytes);
    if piece.bytes.ends_with(b"\n") {
        out.push(b'\n');
    }
}
