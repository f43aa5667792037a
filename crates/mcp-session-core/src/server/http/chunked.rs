//! Strict decoding of the chunked transfer coding (RFC 9112, section 7.1).

use crate::Time;
use crate::server::{Gate, Reason, Refusal, Upload};

/// Outside the data it reads a byte at a time, so that trickled input is never read twice.
#[derive(Debug, Default)]
pub(super) struct Chunked {
    at: At,
    /// The bytes of the current chunk that are still to come.
    size: usize,
    /// Bytes of size lines and trailers since the last data. They carry no body, so they need a
    /// bound of their own.
    overhead: usize,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
enum At {
    #[default]
    SizeStart,
    Size,
    SizeSpace,
    Extension,
    SizeLf,
    Data,
    DataCr,
    DataLf,
    TrailerStart,
    Trailer,
    TrailerLf,
    EndLf,
    Done,
}

impl Chunked {
    pub(super) fn is_done(&self) -> bool {
        self.at == At::Done
    }

    /// Decodes from the front of `input` into `upload`, and gives the number of bytes that it used.
    pub(super) fn decode(
        &mut self,
        now: Time,
        gate: &Gate,
        input: &[u8],
        upload: &mut Upload,
    ) -> Result<usize, Refusal> {
        let mut used = 0;
        while used < input.len() && !self.is_done() {
            let rest = &input[used..];
            if self.at == At::Data {
                let data = &rest[..self.size.min(rest.len())];
                upload.push(now, gate, data)?;
                used += data.len();
                self.size -= data.len();
                self.overhead = 0;
                if self.size == 0 {
                    self.at = At::DataCr;
                }
                continue;
            }
            used += 1;
            self.overhead += 1;
            self.at = match self.after(rest[0]) {
                Some(next) if self.overhead <= gate.config().limits.head_bytes => next,
                _ => return Err(Reason::Framing.because("the chunked body is malformed")),
            };
            upload.expect(gate, self.size)?;
        }
        Ok(used)
    }

    /// The state that follows `byte`, or `None` if it is not allowed here.
    fn after(&mut self, byte: u8) -> Option<At> {
        let is_text = byte == b'\t' || !byte.is_ascii_control();
        Some(match (self.at, byte) {
            (At::SizeStart | At::Size, _) if byte.is_ascii_hexdigit() => {
                let digit = char::from(byte).to_digit(16)? as usize;
                self.size = self.size.saturating_mul(16).saturating_add(digit);
                At::Size
            }
            (At::Size | At::SizeSpace, b' ' | b'\t') => At::SizeSpace,
            (At::Size | At::SizeSpace, b';') => At::Extension,
            (At::Size | At::SizeSpace | At::Extension, b'\r') => At::SizeLf,
            (At::Extension, _) if is_text => At::Extension,
            (At::SizeLf, b'\n') if self.size == 0 => At::TrailerStart,
            (At::SizeLf, b'\n') => At::Data,
            (At::DataCr, b'\r') => At::DataLf,
            (At::DataLf, b'\n') => At::SizeStart,
            (At::TrailerStart, b'\r') => At::EndLf,
            (At::Trailer, b'\r') => At::TrailerLf,
            (At::TrailerStart | At::Trailer, _) if is_text => At::Trailer,
            (At::TrailerLf, b'\n') => At::TrailerStart,
            (At::EndLf, b'\n') => At::Done,
            _ => return None,
        })
    }
}
