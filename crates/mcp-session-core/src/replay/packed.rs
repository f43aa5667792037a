//! A smaller form for messages that are kept only in case of a resume.
//!
//! The messages of a burst differ little from one to the next. So each is kept as the lengths of the start and
//! the end that it shares with the one before, and the bytes in between.
//!
//! ```text
//! message                         start  end  between
//! {"progress":19,"total":100}         0    0  {"progress":19,"total":100}
//! {"progress":20,"total":100}        12   13  20
//! {"progress":21,"total":100}        13   13  1
//! ```
//!
//! A general compressor would be many times slower on messages that have nothing in common.

/// A shared length is stored in one byte.
const MAX_SHARED: usize = u8::MAX as usize;

/// Messages in the smaller form.
pub(super) struct Packed {
    /// For each message: the two lengths, the bytes in between, and a line feed.
    entries: Box<[u8]>,
    unpacked_len: usize,
}

impl Packed {
    /// Packs messages that each end in a line feed. `None` if that would save nothing.
    pub(super) fn new(lines: &[u8]) -> Option<Self> {
        let mut entries = Vec::with_capacity(lines.len());
        let mut previous: &[u8] = &[];
        let mut line_start = 0;
        for line_feed in memchr::memchr_iter(b'\n', lines) {
            let message = &lines[line_start..line_feed];
            let start = shared_start(previous, message).min(MAX_SHARED);
            let longest_end = MAX_SHARED.min(message.len() - start);
            let end = shared_end(previous, message).min(longest_end);
            entries.extend_from_slice(&[start as u8, end as u8]);
            entries.extend_from_slice(&message[start..message.len() - end]);
            entries.push(b'\n');
            previous = message;
            line_start = line_feed + 1;
        }
        (entries.len() < lines.len()).then(|| Self {
            entries: entries.as_slice().into(),
            unpacked_len: lines.len(),
        })
    }

    pub(super) fn unpacked_len(&self) -> usize {
        self.unpacked_len
    }

    /// The messages as they were given.
    pub(super) fn unpack(&self) -> Vec<u8> {
        let mut lines = Vec::with_capacity(self.unpacked_len);
        let mut previous = 0..0;
        let mut entries = &*self.entries;
        while let [start, end, rest @ ..] = entries
            && let Some(line_feed) = memchr::memchr(b'\n', rest)
        {
            let line_start = lines.len();
            lines.extend_from_within(previous.start..previous.start + usize::from(*start));
            lines.extend_from_slice(&rest[..line_feed]);
            lines.extend_from_within(previous.end - usize::from(*end)..previous.end);
            previous = line_start..lines.len();
            lines.push(b'\n');
            entries = &rest[line_feed + 1..];
        }
        lines
    }
}

/// How many bytes at their starts are the same. It compares eight at a time, and may stop up to seven short.
fn shared_start(a: &[u8], b: &[u8]) -> usize {
    let mut len = 0;
    for (a, b) in a.as_chunks().0.iter().zip(b.as_chunks().0) {
        let difference = u64::from_le_bytes(*a) ^ u64::from_le_bytes(*b);
        if difference != 0 {
            return len + difference.trailing_zeros() as usize / 8;
        }
        len += 8;
    }
    len
}

/// Like [`shared_start`], at their ends.
fn shared_end(a: &[u8], b: &[u8]) -> usize {
    let mut len = 0;
    let a_backwards = a.as_rchunks().1.iter().rev();
    let b_backwards = b.as_rchunks().1.iter().rev();
    for (a, b) in a_backwards.zip(b_backwards) {
        let difference = u64::from_le_bytes(*a) ^ u64::from_le_bytes(*b);
        if difference != 0 {
            return len + difference.leading_zeros() as usize / 8;
        }
        len += 8;
    }
    len
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    #[test]
    fn a_burst_of_progress_takes_a_twentieth_of_its_memory() {
        let start =
            r#"{"jsonrpc":"2.0","method":"notifications/progress","params":{"progressToken":7"#;
        let line = |step| format!("{start},\"progress\":{step},\"total\":1000}}}}\n");
        let lines: String = (1..=1000).map(line).collect();
        let packed = Packed::new(lines.as_bytes()).unwrap();
        assert!(packed.entries.len() < lines.len() / 20);
        assert_eq!(packed.unpack(), lines.as_bytes());
    }

    #[test]
    fn a_message_keeps_only_what_differs_from_the_one_before() {
        let lines = [19, 20, 21].map(|step| format!("{{\"progress\":{step},\"total\":100}}\n"));
        let packed = Packed::new(lines.concat().as_bytes()).unwrap();
        let expected: [&[u8]; 6] = [
            &[0, 0],
            lines[0].as_bytes(),
            &[12, 13],
            b"20\n",
            &[13, 13],
            b"1\n",
        ];
        assert_eq!(*packed.entries, expected.concat());
    }

    #[test]
    fn messages_with_nothing_in_common_are_left_as_they_are() {
        assert!(Packed::new(b"the first message\nand then another\n").is_none());
    }

    proptest! {
        /// The lengths pass through 10, which is also a line feed, and through the most that can be shared.
        #[test]
        fn unpacking_gives_the_same_bytes(
            parts in prop::collection::vec((0..300usize, "[ab]{0,12}", 0..300usize), 0..20),
        ) {
            let mut lines = ("a".repeat(100) + "\n").repeat(2);
            for (start, between, end) in parts {
                lines.extend([&"a".repeat(start), &between, &"b".repeat(end), "\n"]);
            }
            let packed = Packed::new(lines.as_bytes()).unwrap();
            prop_assert_eq!(packed.unpacked_len(), lines.len());
            prop_assert_eq!(packed.unpack(), lines.as_bytes());
        }
    }
}
