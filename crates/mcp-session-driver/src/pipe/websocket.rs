//! WebSocket framing, by tungstenite over memory.
//!
//! tungstenite reserves the length that a frame declares, and never shrinks its buffers. So it is
//! given a frame only once that is whole, and its state is dropped between messages.

use std::io::{self, Cursor, ErrorKind, Read, Write};

use mcp_session_core::pipe::Incoming;
use tungstenite::error::{CapacityError, ProtocolError};
use tungstenite::protocol::frame::FrameHeader;
use tungstenite::protocol::frame::coding::{CloseCode, OpCode};
use tungstenite::protocol::{CloseFrame, Role, WebSocketConfig, WebSocketContext};
use tungstenite::{Bytes, Error, Message};

use super::{Farewell, Framing};
use crate::server::buffers;

/// The subprotocol that MCP clients ask for.
#[cfg(feature = "client")]
pub(crate) const SUBPROTOCOL: &str = mcp_session_core::server::Upgrade::SUBPROTOCOL;
/// The most that a control frame may carry (RFC 6455, section 5.5).
const MAX_CONTROL_BYTES: usize = 125;
/// How much of a frame tungstenite takes at a time.
const READ_BYTES: usize = 4096;

/// One message to a text frame.
pub(crate) struct Frames {
    role: Role,
    message_bytes: usize,
    input: Vec<u8>,
    /// So many bytes of `input` have gone to the reader.
    consumed: usize,
    input_ended: bool,
    /// It exists only while a message is in fragments, or more frames are at hand.
    reader: Option<Box<WebSocketContext>>,
    /// The bytes that the reader holds of a message in fragments.
    fragments: Option<usize>,
    message: Bytes,
    /// Nothing may be sent after a Close frame.
    has_sent_close: bool,
}

/// The stream that tungstenite sees.
struct Memory<'a> {
    input: &'a [u8],
    output: &'a mut Vec<u8>,
}

impl Read for Memory<'_> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        if self.input.is_empty() {
            return Err(ErrorKind::WouldBlock.into());
        }
        self.input.read(buffer)
    }
}

impl Write for Memory<'_> {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        self.output.write(bytes)
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

impl Frames {
    /// `input` is what followed the handshake.
    pub(crate) fn new(role: Role, message_bytes: usize, input: Vec<u8>) -> Self {
        Self {
            role,
            message_bytes,
            input,
            consumed: 0,
            input_ended: false,
            reader: None,
            fragments: None,
            message: Bytes::new(),
            has_sent_close: false,
        }
    }

    /// The length of the next frame with its header, if all of it has arrived.
    fn whole_frame(&mut self) -> Result<Option<usize>, Error> {
        let unread = &self.input[self.consumed..];
        let mut cursor = Cursor::new(unread);
        let Some((header, declared)) = FrameHeader::parse(&mut cursor)? else {
            return Ok(None);
        };
        let size = usize::try_from(declared).unwrap_or(usize::MAX);
        let is_data = matches!(header.opcode, OpCode::Data(_));
        let held = self.fragments.unwrap_or(0);
        if is_data && size > self.message_bytes.saturating_sub(held) {
            let max_size = self.message_bytes;
            return Err(CapacityError::MessageTooLong { size, max_size }.into());
        }
        if !is_data && size > MAX_CONTROL_BYTES {
            return Err(ProtocolError::ControlFrameTooBig.into());
        }
        let len = size.saturating_add(cursor.position() as usize);
        if unread.len() < len {
            return Ok(None);
        }
        if is_data {
            self.fragments = (!header.is_final).then_some(held + size);
        }
        Ok(Some(len))
    }

    /// The next message or control frame. Replies to control frames go to `out`.
    fn read(&mut self, out: &mut Vec<u8>) -> Result<Option<Message>, Error> {
        while let Some(len) = self.whole_frame()? {
            let config = WebSocketConfig::default()
                .read_buffer_size(READ_BYTES)
                .max_frame_size(None)
                .max_message_size(None);
            let reader = self
                .reader
                .get_or_insert_with(|| Box::new(WebSocketContext::new(self.role, Some(config))));
            let mut unsent = Vec::new();
            let mut memory = Memory {
                input: &self.input[self.consumed..][..len],
                output: if self.has_sent_close {
                    &mut unsent
                } else {
                    out
                },
            };
            self.consumed += len;
            match reader.read(&mut memory) {
                // The frame was a fragment.
                Err(Error::Io(_)) => {}
                Err(error) => return Err(error),
                Ok(message) => {
                    if message.is_ping() || message.is_close() {
                        // This sends the reply. After a Close, it also reports the end as an error.
                        let _ = reader.flush(&mut memory);
                    }
                    if len > READ_BYTES && self.fragments.is_none() {
                        self.reader = None;
                    }
                    return Ok(Some(message));
                }
            }
        }
        Ok(None)
    }

    /// Frees what is not needed until more input comes.
    fn release_memory(&mut self) {
        if self.fragments.is_none() {
            self.reader = None;
        }
        self.input.drain(..self.consumed);
        self.consumed = 0;
        buffers::release(&mut self.input);
    }

    fn drop_input(&mut self) {
        self.consumed = self.input.len();
        self.fragments = None;
        self.release_memory();
    }

    fn write(&self, out: &mut Vec<u8>, messages: impl IntoIterator<Item = Message>) {
        if self.has_sent_close {
            return;
        }
        let config = WebSocketConfig::default()
            .read_buffer_size(0)
            .write_buffer_size(0);
        let mut writer = WebSocketContext::new(self.role, Some(config));
        let mut memory = Memory {
            input: &[],
            output: out,
        };
        for message in messages {
            // Memory takes every write.
            let _ = writer.write(&mut memory, message);
        }
    }

    fn close_with(&mut self, out: &mut Vec<u8>, code: CloseCode, reason: &'static str) {
        let reason = reason.into();
        self.write(out, [Message::Close(Some(CloseFrame { code, reason }))]);
        self.has_sent_close = true;
    }

    /// Tells the peer what was wrong with its input.
    fn fail(&mut self, out: &mut Vec<u8>, error: Error) -> io::Error {
        let (code, reason) = match error {
            Error::Capacity(_) => (CloseCode::Size, "larger than `message_bytes`"),
            Error::Utf8(_) => (CloseCode::Invalid, "a text frame is not UTF-8"),
            _ => (CloseCode::Protocol, "a frame breaks RFC 6455"),
        };
        self.close_with(out, code, reason);
        self.drop_input();
        io::Error::new(ErrorKind::InvalidData, error)
    }
}

impl Framing for Frames {
    const HALF_CLOSES: bool = false;

    fn receive(&mut self, bytes: &[u8]) {
        buffers::borrow_into(&mut self.input);
        self.input.extend_from_slice(bytes);
        self.input_ended = bytes.is_empty();
    }

    fn pop(&mut self, out: &mut Vec<u8>) -> io::Result<Option<Incoming<'_>>> {
        self.message = Bytes::new();
        loop {
            match self.read(out) {
                Ok(Some(message @ (Message::Text(_) | Message::Binary(_)))) => {
                    self.message = message.into_data();
                    return Ok(Some(Incoming::Message(&self.message)));
                }
                Ok(Some(Message::Close(frame))) => {
                    self.has_sent_close = true;
                    self.drop_input();
                    let cause = match frame {
                        Some(frame) => format!("the WebSocket closed: {:?}", frame.to_string()),
                        None => "the WebSocket closed".into(),
                    };
                    return Err(io::Error::new(ErrorKind::UnexpectedEof, cause));
                }
                Ok(Some(_ping_or_pong)) => {}
                Ok(None) if self.input_ended => return Err(ErrorKind::UnexpectedEof.into()),
                Ok(None) => {
                    self.release_memory();
                    return Ok(None);
                }
                Err(error) => return Err(self.fail(out, error)),
            }
        }
    }

    fn frame(&mut self, out: &mut Vec<u8>, start: usize) {
        if out.len() == start {
            return;
        }
        let mut lines = Bytes::from(out.split_off(start));
        let messages = std::iter::from_fn(|| {
            let len = memchr::memchr(b'\n', &lines)?;
            let line = lines.split_to(len + 1).slice(..len);
            Some(Message::Text(line.try_into().expect("JSON text is UTF-8")))
        });
        self.write(out, messages);
    }

    fn keep_alive(&mut self, out: &mut Vec<u8>) {
        self.write(out, [Message::Ping(Bytes::new())]);
    }

    fn close(&mut self, out: &mut Vec<u8>, farewell: Farewell) {
        match farewell {
            Farewell::Done => self.close_with(out, CloseCode::Normal, ""),
            Farewell::ShuttingDown => {
                self.close_with(out, CloseCode::Away, "the server is shutting down");
            }
            Farewell::Overloaded => {
                self.close_with(out, CloseCode::Again, "the server is overloaded");
                self.drop_input();
            }
        }
    }

    fn buffered(&self) -> usize {
        self.input.len() + self.fragments.unwrap_or(0) + self.message.len()
    }
}
