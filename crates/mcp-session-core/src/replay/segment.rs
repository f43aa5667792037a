//! Consecutive messages of a log, which are kept and trimmed together.

use std::borrow::Cow;
use std::fmt;

use super::packed::Packed;
use crate::Time;

/// Fewer messages than this have too little in common to repay packing.
const MIN_COUNT_TO_PACK: u64 = 4;

/// `count` messages from position `first` on, each ending in a line feed.
#[derive(Clone, Copy)]
pub(crate) struct Run<'a> {
    pub(crate) first: u64,
    pub(crate) count: u64,
    pub(crate) lines: &'a [u8],
}

/// Consecutive messages of one lane, in one allocation.
pub struct Segment {
    first: u64,
    count: u64,
    started: Time,
    form: Form,
}

enum Form {
    Plain(Vec<u8>),
    Packed(Packed),
}

impl Segment {
    /// A segment that has room for `capacity` bytes before it must grow.
    pub(super) fn new(now: Time, run: Run<'_>, capacity: usize) -> Self {
        let mut lines = Vec::with_capacity(capacity);
        lines.extend_from_slice(run.lines);
        Self {
            first: run.first,
            count: run.count,
            started: now,
            form: Form::Plain(lines),
        }
    }

    /// The position of its first message.
    pub fn first(&self) -> u64 {
        self.first
    }

    /// The position of its last message.
    pub fn last(&self) -> u64 {
        self.first + self.count - 1
    }

    /// How many messages it has.
    pub fn count(&self) -> u64 {
        self.count
    }

    /// When its first message was appended.
    pub fn started(&self) -> Time {
        self.started
    }

    /// The length of [`Self::lines`].
    #[inline]
    pub fn bytes(&self) -> usize {
        match &self.form {
            Form::Plain(lines) => lines.len(),
            Form::Packed(packed) => packed.unpacked_len(),
        }
    }

    /// Its messages, each ending in a line feed.
    pub fn lines(&self) -> Cow<'_, [u8]> {
        match &self.form {
            Form::Plain(lines) => lines.into(),
            Form::Packed(packed) => packed.unpack().into(),
        }
    }

    /// Where the message after `position` starts in [`Self::lines`]. The segment must hold them both.
    pub(super) fn offset_after(&self, position: u64) -> usize {
        // Most resumes are near the end, so the search goes backwards.
        let later_messages = self.last() - position;
        let line_feed = memchr::memchr_iter(b'\n', &self.lines()).nth_back(later_messages as usize);
        line_feed.map_or(0, |at| at + 1)
    }

    /// Adds the messages that follow its last.
    #[inline]
    pub(super) fn extend(&mut self, run: Run<'_>) {
        self.unpack().extend_from_slice(run.lines);
        self.count += run.count;
    }

    /// Takes away the messages after `position`, which must be one of its own and not the last.
    pub(super) fn split_after(&mut self, position: u64) -> Self {
        let offset = self.offset_after(position);
        let rest = Self {
            first: position + 1,
            count: self.last() - position,
            started: self.started,
            form: Form::Plain(self.unpack().split_off(offset)),
        };
        self.count -= rest.count;
        rest
    }

    /// Gives back spare capacity by a copy. Shrinking in place would leave a long-lived block in the middle of
    /// the space that the next segment could have grown into, and the heap would creep up.
    pub(super) fn shrink(&mut self) {
        if let Form::Plain(lines) = &mut self.form
            && lines.capacity() > lines.len() + lines.len() / 16
        {
            *lines = lines.clone();
        }
    }

    /// Keeps its messages in less memory, if it can.
    pub(super) fn pack(&mut self) {
        if let Form::Plain(lines) = &self.form
            && self.count >= MIN_COUNT_TO_PACK
            && let Some(packed) = Packed::new(lines)
        {
            self.form = Form::Packed(packed);
        }
    }

    /// Undoes [`Self::pack`], and gives the lines.
    #[inline]
    pub(super) fn unpack(&mut self) -> &mut Vec<u8> {
        if let Form::Packed(packed) = &self.form {
            self.form = Form::Plain(packed.unpack());
        }
        match &mut self.form {
            Form::Plain(lines) => lines,
            Form::Packed(_) => unreachable!("it has just been unpacked"),
        }
    }

    #[cfg(test)]
    pub(super) fn is_packed(&self) -> bool {
        matches!(self.form, Form::Packed(_))
    }
}

impl fmt::Debug for Segment {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Segment({}..={})", self.first, self.last())
    }
}
