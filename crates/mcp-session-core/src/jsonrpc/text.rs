//! The text of a message that a server has taken.

use std::ops::Deref;
use std::sync::Arc;

/// A shorter text costs the allocator next to nothing.
const LONG_BYTES: usize = 64 << 10;

/// How a host lends memory for the text of long messages.
///
/// An allocator may hand a large block back to the kernel as soon as it is free. Mapping it again for the
/// next message costs as much as all the rest of a call.
#[derive(Clone, Copy, Debug)]
pub struct TextMemory {
    /// Gives an empty string, to be filled with so many bytes.
    pub lend: fn(usize) -> String,
    /// Takes the string back, once nothing refers to its message.
    pub take_back: fn(String),
}

/// The text of a message, which all its parts share. Cloning it is cheap.
#[derive(Clone)]
pub struct Text(Arc<Contents>);

struct Contents {
    text: String,
    lender: Option<TextMemory>,
}

impl Text {
    #[inline]
    pub(crate) fn copy_of(text: &str, memory: Option<TextMemory>) -> Self {
        let lender = memory.filter(|_| text.len() >= LONG_BYTES);
        let mut copy = match lender {
            Some(lender) => (lender.lend)(text.len()),
            None => String::with_capacity(text.len()),
        };
        copy.push_str(text);
        Self(Arc::new(Contents { text: copy, lender }))
    }
}

impl From<String> for Text {
    fn from(text: String) -> Self {
        Self(Arc::new(Contents { text, lender: None }))
    }
}

impl Deref for Text {
    type Target = str;

    #[inline]
    fn deref(&self) -> &str {
        &self.0.text
    }
}

impl Drop for Contents {
    fn drop(&mut self) {
        if let Some(lender) = self.lender {
            (lender.take_back)(std::mem::take(&mut self.text));
        }
    }
}

/// A message can hold secrets, so its text is left out.
impl std::fmt::Debug for Text {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("Text").finish_non_exhaustive()
    }
}
