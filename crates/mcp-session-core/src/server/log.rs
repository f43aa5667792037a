//! One stream's messages: its send queue, its replay buffer and the source of its journal.
//!
//! Messages are numbered from 1, and `written <= committed <= appended`. A number with no message
//! behind it, because it was trimmed or never stored, is a gap.

use std::collections::VecDeque;
use std::time::Duration;

use serde::{Deserialize, Serialize};

use crate::Time;

/// A segment is trimmed whole, so its messages should be of about one age.
const SEGMENT_SPAN: Duration = Duration::from_secs(1);
/// What a segment costs beyond its text.
const SEGMENT_OVERHEAD: usize = 64;

/// Each lane is trimmed from its front, and notifications before anything pinned.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub(super) enum Lane {
    Notifications,
    /// Responses and server requests: someone hangs if they are lost.
    Pinned,
}

impl Lane {
    pub(super) const BOTH: [Self; 2] = [Self::Notifications, Self::Pinned];
}

/// Consecutive messages in one allocation, each ending in a line feed.
pub(super) struct Segment {
    pub(super) first: u64,
    pub(super) count: u64,
    pub(super) born: Time,
    pub(super) lines: Vec<u8>,
}

impl Segment {
    pub(super) fn last(&self) -> u64 {
        self.first + self.count - 1
    }

    /// A copy, since shrinking in place would leave a long-lived block in the middle of the space that the
    /// next segment could have grown into, and the heap would creep up for as long as such blocks are kept.
    fn shrink(&mut self) {
        if self.lines.capacity() > self.lines.len() + self.lines.len() / 16 {
            self.lines = self.lines.clone();
        }
    }
}

/// A message, or part of a large one, on its way out.
pub(super) struct Piece<'a> {
    pub(super) position: u64,
    pub(super) starts_message: bool,
    /// Ends in a line feed exactly when it ends the message.
    pub(super) bytes: &'a [u8],
}

#[derive(Default)]
pub(super) struct Log {
    lanes: [VecDeque<Segment>; 2],
    bytes: [usize; 2],
    unwritten: [usize; 2],
    appended: u64,
    committed: u64,
    written: u64,
    /// A resume moves `written` back. This is where it had come to.
    furthest: u64,
    /// The reader is `offset` bytes into the segment that starts at this position.
    reading: u64,
    offset: usize,
}

impl Log {
    pub(super) fn appended(&self) -> u64 {
        self.appended
    }

    pub(super) fn committed(&self) -> u64 {
        self.committed
    }

    pub(super) fn written(&self) -> u64 {
        self.written
    }

    pub(super) fn is_drained(&self) -> bool {
        self.written == self.appended
    }

    pub(super) fn unwritten_bytes(&self) -> usize {
        self.unwritten[0] + self.unwritten[1]
    }

    pub(super) fn unwritten_in(&self, lane: Lane) -> usize {
        self.unwritten[lane as usize]
    }

    pub(super) fn written_bytes(&self, lane: Lane) -> usize {
        self.bytes[lane as usize] - self.unwritten[lane as usize]
    }

    pub(super) fn overhead_bytes(&self) -> usize {
        (self.lanes[0].len() + self.lanes[1].len()) * SEGMENT_OVERHEAD
    }

    pub(super) fn front(&self, lane: Lane) -> Option<&Segment> {
        self.lanes[lane as usize].front()
    }

    /// The oldest segment of `lane`, if all of it has been written.
    pub(super) fn trimmable(&self, lane: Lane) -> Option<&Segment> {
        self.front(lane)
            .filter(|segment| segment.last() <= self.written)
    }

    /// Every segment, in order of position.
    pub(super) fn segments(&self) -> Vec<(Lane, &Segment)> {
        let of = |lane: Lane| {
            self.lanes[lane as usize]
                .iter()
                .map(move |segment| (lane, segment))
        };
        let mut all: Vec<_> = Lane::BOTH.into_iter().flat_map(of).collect();
        all.sort_by_key(|(_, segment)| segment.first);
        all
    }

    /// Adds `count` messages from position `first` on. Any positions that this skips are a gap.
    pub(super) fn append(
        &mut self,
        now: Time,
        lane: Lane,
        first: u64,
        count: u64,
        lines: &[u8],
        segment_bytes: usize,
    ) {
        self.appended = first + count - 1;
        if count == 0 {
            return;
        }
        self.bytes[lane as usize] += lines.len();
        self.unwritten[lane as usize] += lines.len();
        let segments = &mut self.lanes[lane as usize];
        let mut capacity = lines.len();
        if let Some(back) = segments.back_mut() {
            if back.last() + 1 == first && now <= back.born + SEGMENT_SPAN {
                if back.lines.len() + lines.len() <= segment_bytes {
                    if back.last() <= self.written {
                        (self.reading, self.offset) = (back.first, back.lines.len());
                    }
                    back.lines.extend_from_slice(lines);
                    back.count += count;
                    return;
                }
                // The stream is busy enough to fill segments, so the next need not grow by steps.
                capacity = capacity.max(back.lines.len().min(segment_bytes));
            }
            back.shrink();
        }
        let mut segment = Segment {
            first,
            count,
            born: now,
            lines: Vec::with_capacity(capacity),
        };
        segment.lines.extend_from_slice(lines);
        segments.reserve_exact(usize::from(segments.capacity() == 0));
        segments.push_back(segment);
    }

    /// Gives back spare capacity, when no more is expected soon.
    pub(super) fn shrink(&mut self) {
        self.lanes
            .iter_mut()
            .filter_map(VecDeque::back_mut)
            .for_each(Segment::shrink);
    }

    pub(super) fn commit(&mut self, through: u64) {
        self.committed = through.clamp(self.committed, self.appended);
    }

    /// Drops the segments of `lane` that end at or before `through`.
    pub(super) fn trim(&mut self, lane: Lane, through: u64) {
        while self
            .front(lane)
            .is_some_and(|segment| segment.last() <= through)
        {
            let Some(segment) = self.lanes[lane as usize].pop_front() else {
                return;
            };
            self.bytes[lane as usize] -= segment.lines.len();
            self.unwritten[lane as usize] -= segment.lines.len() - self.read_of(&segment);
        }
        let segments = &mut self.lanes[lane as usize];
        if segments.capacity() > 16.max(segments.len() * 4) {
            segments.shrink_to(segments.len() * 2);
        }
    }

    /// Makes a segment of `lane` end at `position`, if one spans it and the reader has not come to that.
    pub(super) fn split_after(&mut self, lane: Lane, position: u64) {
        let segments = &mut self.lanes[lane as usize];
        let index = segments.partition_point(|segment| segment.last() <= position);
        let spans = |segment: &&mut Segment| (self.written + 1..=position).contains(&segment.first);
        let Some(segment) = segments.get_mut(index).filter(spans) else {
            return;
        };
        let kept = position + 1 - segment.first;
        let end = memchr::memchr_iter(b'\n', &segment.lines)
            .nth(kept as usize - 1)
            .map_or(0, |end| end + 1);
        let count = std::mem::replace(&mut segment.count, kept) - kept;
        let rest = Segment {
            first: position + 1,
            count,
            born: segment.born,
            lines: segment.lines.split_off(end),
        };
        segments.insert(index + 1, rest);
    }

    /// The last message that any connection was given whole.
    pub(super) fn furthest(&self) -> u64 {
        self.furthest.max(self.written)
    }

    /// Puts the reader just after `position`.
    pub(super) fn seek(&mut self, position: u64) {
        self.furthest = self.furthest();
        (self.written, self.reading, self.offset) = (position.min(self.appended), 0, 0);
        if let Some((_, segment)) = self
            .next_segment()
            .filter(|(_, segment)| segment.first <= self.written)
        {
            // Most resumes are near the end, so the search starts from whichever end is nearer.
            let (before, after) = (self.written - segment.first, segment.last() - self.written);
            let mut ends = memchr::memchr_iter(b'\n', &segment.lines);
            let last_read = if before < after {
                ends.nth(before as usize)
            } else {
                ends.nth_back(after as usize)
            };
            (self.reading, self.offset) = (segment.first, last_read.map_or(0, |end| end + 1));
        }
        self.unwritten = Lane::BOTH.map(|lane| {
            self.ahead(lane)
                .map(|segment| segment.lines.len() - self.read_of(segment))
                .sum()
        });
    }

    /// Puts the reader after everything that any connection was given whole.
    pub(super) fn seek_furthest(&mut self) {
        if self.furthest > self.written || self.is_inside_message() {
            self.seek(self.furthest());
        }
    }

    /// How many of the messages ahead of the reader are gone.
    pub(super) fn missing(&self) -> u64 {
        let ahead = Lane::BOTH.into_iter().flat_map(|lane| self.ahead(lane));
        let present: u64 = ahead
            .map(|segment| segment.count.min(segment.last() - self.written))
            .sum();
        self.appended - self.written - present
    }

    /// Whether any message that follows `position` is still here.
    pub(super) fn holds_any_after(&self, position: u64) -> bool {
        self.lanes
            .iter()
            .filter_map(VecDeque::back)
            .any(|segment| segment.last() > position)
    }

    /// Moves the reader over the gap just ahead of it, and says how wide that was.
    pub(super) fn skip_gap(&mut self) -> u64 {
        let end = self
            .next_segment()
            .map_or(self.appended, |(_, segment)| segment.first - 1)
            .min(self.committed);
        let width = end.saturating_sub(self.written);
        self.written += width;
        width
    }

    pub(super) fn is_inside_message(&self) -> bool {
        self.next_segment().is_some_and(|(_, segment)| {
            segment.lines[..self.read_of(segment)]
                .last()
                .is_some_and(|&last| last != b'\n')
        })
    }

    /// Reads the committed messages of one segment. Only one that is longer than `piece_bytes` is split.
    pub(super) fn read(&mut self, piece_bytes: usize, mut emit: impl FnMut(Piece<'_>)) -> bool {
        let Some((lane, segment)) = self
            .next_segment()
            .filter(|(_, segment)| segment.first <= self.written + 1)
        else {
            return false;
        };
        let start = self.read_of(segment);
        let lines = &segment.lines[..segment.lines.len().min(start + piece_bytes)];
        let (mut at, mut written) = (start, self.written);
        while at < lines.len() && written < self.committed {
            let line_feed = memchr::memchr(b'\n', &lines[at..]);
            let end = line_feed.map_or(lines.len(), |len| at + len + 1);
            emit(Piece {
                position: written + 1,
                starts_message: at == 0 || lines[at - 1] == b'\n',
                bytes: &lines[at..end],
            });
            written += u64::from(line_feed.is_some());
            at = end;
        }
        (self.reading, self.offset, self.written) = (segment.first, at, written);
        self.unwritten[lane as usize] -= at - start;
        at > start
    }

    /// How many of the segment's bytes are behind the reader.
    fn read_of(&self, segment: &Segment) -> usize {
        match segment.first {
            _ if segment.last() <= self.written => segment.lines.len(),
            first if first == self.reading => self.offset,
            _ => 0,
        }
    }

    fn ahead(&self, lane: Lane) -> impl Iterator<Item = &Segment> {
        let segments = &self.lanes[lane as usize];
        segments.range(segments.partition_point(|segment| segment.last() <= self.written)..)
    }

    fn next_segment(&self) -> Option<(Lane, &Segment)> {
        let next = Lane::BOTH
            .into_iter()
            .filter_map(|lane| Some((lane, self.ahead(lane).next()?)));
        next.min_by_key(|(_, segment)| segment.first)
    }
}
