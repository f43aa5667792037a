//! Strict decoding of the chunked transfer coding (RFC 9112, section 7.1).

use crate::server::{Limits, Reason, Refusal};

/// A byte at a time outside the data, so that trickled input is never read twice.
#[derive(Debug, Default)]
pub(super) struct Chunked {
    pub(super) body: Vec<u8>,
    at: At,
    size: usize,
    /// Bytes of size lines and trailers since the last data, which carry no body and so need their own bound.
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

    /// Decodes from the front of `input`, and says how many bytes it used. `check_len` is given the length
    /// that the body is known to reach.
    pub(super) fn decode(
        &mut self,
        input: &[u8],
        limits: &Limits,
        check_len: impl Fn(usize) -> Result<(), Refusal>,
    ) -> Result<usize, Refusal> {
        let mut rest = input;
        while let Some((&byte, after)) = rest.split_first().filter(|_| !self.is_done()) {
            if self.at == At::Data {
                let data;
                (data, rest) = rest.split_at(self.size.min(rest.len()));
                self.body.extend_from_slice(data);
                self.size -= data.len();
                self.overhead = 0;
                self.at = if self.size == 0 { At::DataCr } else { At::Data };
                continue;
            }
            rest = after;
            self.overhead += 1;
            self.at = self
                .after(byte)
                .filter(|_| self.overhead <= limits.head_bytes)
                .ok_or_else(|| Reason::Framing.because("the chunked body is malformed"))?;
            check_len(self.body.len().saturating_add(self.size))?;
        }
        Ok(input.len() - rest.len())
    }

    fn after(&mut self, byte: u8) -> Option<At> {
        let is_text = byte == b'\t' || !byte.is_ascii_control();
        Some(match (self.at, byte) {
            (At::SizeStart | At::Size, _) if byte.is_ascii_hexdigit() => {
                self.size = self
                    .size
                    .saturating_mul(16)
                    .saturating_add(char::from(byte).to_digit(16)? as usize);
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
