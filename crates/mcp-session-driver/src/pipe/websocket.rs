//! WebSocket framing, by tungstenite over memory.

use std::io::{self, ErrorKind, Read, Write};

use mcp_session_core::pipe::Incoming;
use tungstenite::protocol::frame::coding::CloseCode;
use tungstenite::protocol::{CloseFrame, Role, WebSocketConfig, WebSocketContext};
use tungstenite::{Bytes, Error, Message};

use super::Framing;

/// The subprotocol that MCP clients ask for.
pub(crate) const SUBPROTOCOL: &str = "mcp";
/// Every open WebSocket holds this much.
const READ_BYTES: usize = 4096;

/// One message to a text frame.
pub(crate) struct Frames {
    context: WebSocketContext,
    input: io::Cursor<Vec<u8>>,
    input_ended: bool,
    /// What has been received towards messages that are not whole yet.
    pending: usize,
    message: Bytes,
}

/// The stream that tungstenite sees.
struct Memory<'a>(&'a mut dyn Read, &'a mut Vec<u8>);

impl Read for Memory<'_> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        Some(self.0.read(buffer)?)
            .filter(|&len| len > 0)
            .ok_or(ErrorKind::WouldBlock.into())
    }
}

impl Write for Memory<'_> {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        self.1.write(bytes)
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

impl Frames {
    /// `input` is what followed the handshake.
    pub(crate) fn new(role: Role, message_bytes: usize, input: Vec<u8>) -> Self {
        let config = WebSocketConfig::default()
            .read_buffer_size(READ_BYTES)
            .write_buffer_size(0)
            .max_frame_size(Some(message_bytes))
            .max_message_size(Some(message_bytes));
        Self {
            context: WebSocketContext::new(role, Some(config)),
            pending: input.len(),
            input: io::Cursor::new(input),
            input_ended: false,
            message: Bytes::new(),
        }
    }

    fn write(&mut self, out: &mut Vec<u8>, message: Message) {
        // Memory takes every write, so this fails only after a close, when nothing may be sent.
        let _ = self
            .context
            .write(&mut Memory(&mut io::empty(), out), message);
    }

    fn close_with(&mut self, out: &mut Vec<u8>, code: CloseCode, reason: &'static str) {
        self.write(
            out,
            Message::Close(Some(CloseFrame {
                code,
                reason: reason.into(),
            })),
        );
    }
}

impl Framing for Frames {
    const HALF_CLOSES: bool = false;

    fn receive(&mut self, bytes: &[u8]) {
        self.input.get_mut().extend_from_slice(bytes);
        self.input_ended = bytes.is_empty();
        self.pending += bytes.len();
    }

    fn pop(&mut self, out: &mut Vec<u8>) -> io::Result<Option<Incoming<'_>>> {
        self.message = Bytes::new();
        let error = loop {
            match self.context.read(&mut Memory(&mut self.input, out)) {
                Ok(message @ (Message::Text(_) | Message::Binary(_))) => {
                    self.message = message.into_data();
                    self.pending = self.input.get_ref().len() - self.input.position() as usize;
                    return Ok(Some(Incoming::Message(&self.message)));
                }
                Ok(Message::Close(frame)) => {
                    // This sends the reply.
                    let _ = self.context.flush(&mut Memory(&mut io::empty(), out));
                    let why = frame
                        .map_or_else(String::new, |frame| format!(": {:?}", frame.to_string()));
                    return Err(io::Error::new(
                        ErrorKind::UnexpectedEof,
                        format!("the WebSocket closed{why}"),
                    ));
                }
                // A masked control frame has six bytes besides its payload.
                Ok(control) => self.pending = self.pending.saturating_sub(control.len() + 6),
                Err(Error::Io(_)) if self.input_ended => {
                    return Err(ErrorKind::UnexpectedEof.into());
                }
                Err(Error::Io(_)) => {
                    self.input = io::Cursor::default();
                    return Ok(None);
                }
                Err(error) => break error,
            }
        };
        match error {
            Error::Capacity(_) => {
                self.close_with(out, CloseCode::Size, "larger than `message_bytes`")
            }
            Error::Utf8(_) => self.close_with(out, CloseCode::Invalid, "a text frame is not UTF-8"),
            _ => self.close_with(out, CloseCode::Protocol, "a frame breaks RFC 6455"),
        }
        Err(io::Error::new(ErrorKind::InvalidData, error))
    }

    fn frame(&mut self, out: &mut Vec<u8>, start: usize) {
        let mut lines = Bytes::from(out.split_off(start));
        while let Some(len) = memchr::memchr(b'\n', &lines) {
            let text = lines
                .split_to(len + 1)
                .slice(..len)
                .try_into()
                .expect("JSON text is UTF-8");
            self.write(out, Message::Text(text));
        }
    }

    fn keep_alive(&mut self, out: &mut Vec<u8>) {
        self.write(out, Message::Ping(Bytes::new()));
    }

    fn close(&mut self, out: &mut Vec<u8>) {
        self.close_with(out, CloseCode::Normal, "");
    }

    fn buffered(&self) -> usize {
        self.pending
    }
}
