//! One stream's messages: its send queue, its replay buffer and the source of its journal.

use std::collections::VecDeque;
use std::time::Duration;

use serde::{Deserialize, Serialize};

use super::{Run, Segment};
use crate::Time;

/// A segment is trimmed whole, so its messages should be of about one age.
const SEGMENT_SPAN: Duration = Duration::from_secs(1);
/// What a segment costs beyond its text.
const SEGMENT_OVERHEAD: usize = 64;
/// Cursors from this many earlier epochs stay valid.
const EPOCHS_KEPT: usize = 256;

/// How much a message matters. Each lane is trimmed from its front, apart from the other.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub enum Lane {
    /// Messages that nobody waits for. Trim these first.
    Notifications,
    /// Responses and server requests. Somebody hangs if one is lost.
    Pinned,
}

impl Lane {
    /// Both lanes, in the order in which to trim them.
    pub const BOTH: [Self; 2] = [Self::Notifications, Self::Pinned];
}

/// A message, or part of a large one, on its way out.
#[derive(Clone, Copy, Debug)]
pub struct Piece<'a> {
    /// The message's position.
    pub position: u64,
    /// Whether this is the message's first piece.
    pub starts_message: bool,
    /// The text. It ends in a line feed exactly when it ends the message.
    pub bytes: &'a [u8],
}

/// A message holds a line break, which would end its event early.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
#[error("a message must be one line: encode its line breaks, as JSON does")]
pub struct NotOneLine;

/// The segments of one lane.
#[derive(Debug, Default)]
struct Segments {
    list: VecDeque<Segment>,
    bytes: usize,
    unwritten_bytes: usize,
}

impl Segments {
    /// The index of the first segment that goes beyond `position`.
    fn index_after(&self, position: u64) -> usize {
        self.list
            .partition_point(|segment| segment.last() <= position)
    }
}

/// Where a log's one reader stands.
#[derive(Clone, Copy, Debug, Default)]
struct Reader {
    /// The last message that it has been given whole.
    written: u64,
    /// It is `offset` bytes into the segment whose first position this is.
    segment: u64,
    offset: usize,
}

impl Reader {
    /// How many of a segment's bytes are behind it.
    fn bytes_read(&self, segment: &Segment) -> usize {
        if segment.last() <= self.written {
            segment.bytes()
        } else if segment.first() == self.segment {
            self.offset
        } else {
            0
        }
    }
}

/// The messages of one stream, numbered from 1, and the place of the one connection that reads them.
///
/// Three positions describe it, and `written <= committed <= appended`. A host with a store commits a message
/// once the store has it, and only what is committed goes out. A position with no message behind it, because
/// that was trimmed or never stored, is a gap.
#[derive(Debug)]
pub struct Log {
    lanes: [Segments; 2],
    segment_bytes: usize,
    appended: u64,
    committed: u64,
    reader: Reader,
    /// A resume moves the reader back. This is how far it had come.
    furthest: u64,
    /// [`Self::pack_written`] has dealt with the segments up to here.
    packed_through: u64,
    is_closed: bool,
    /// Each earlier epoch, with the last position that it stored.
    earlier_epochs: Vec<(u32, u64)>,
}

/// What the log holds, and where its reader is.
impl Log {
    /// An empty log. It is trimmed a segment at a time, so `segment_bytes` should be a small part of the room
    /// that it may take.
    pub fn new(segment_bytes: usize) -> Self {
        Self {
            lanes: Default::default(),
            segment_bytes,
            appended: 0,
            committed: 0,
            reader: Reader::default(),
            furthest: 0,
            packed_through: 0,
            is_closed: false,
            earlier_epochs: Vec::new(),
        }
    }

    /// The position of the last message.
    pub fn appended(&self) -> u64 {
        self.appended
    }

    /// The position of the last message that may go out.
    pub fn committed(&self) -> u64 {
        self.committed
    }

    /// The position of the last message that the reader has been given whole.
    pub fn written(&self) -> u64 {
        self.reader.written
    }

    /// The position of the last message that any connection was given whole.
    pub fn furthest(&self) -> u64 {
        self.furthest.max(self.written())
    }

    /// Whether the reader has been given everything.
    pub fn is_drained(&self) -> bool {
        self.written() == self.appended
    }

    /// Whether the stream has ended.
    pub fn is_closed(&self) -> bool {
        self.is_closed
    }

    /// Whether the reader has been given only part of a large message.
    pub fn is_inside_message(&self) -> bool {
        let Some((_, segment)) = self.next_segment() else {
            return false;
        };
        let read = self.reader.bytes_read(segment);
        read > 0 && segment.lines()[read - 1] != b'\n'
    }

    /// The bytes that are ahead of the reader.
    pub fn unwritten_bytes(&self) -> usize {
        self.lanes[0].unwritten_bytes + self.lanes[1].unwritten_bytes
    }

    /// The bytes of `lane` that are behind the reader, and are kept only for replay.
    pub fn written_bytes(&self, lane: Lane) -> usize {
        let segments = &self.lanes[lane as usize];
        segments.bytes - segments.unwritten_bytes
    }

    /// About how much memory the log takes beyond its text.
    pub fn overhead_bytes(&self) -> usize {
        (self.lanes[0].list.len() + self.lanes[1].list.len()) * SEGMENT_OVERHEAD
    }

    /// The oldest segment of `lane`.
    pub fn oldest(&self, lane: Lane) -> Option<&Segment> {
        self.lanes[lane as usize].list.front()
    }

    /// The oldest segment of `lane`, if all of it has been written. It is the next to [`trim`](Self::trim).
    pub fn oldest_written(&self, lane: Lane) -> Option<&Segment> {
        self.oldest(lane)
            .filter(|segment| segment.last() <= self.written())
    }

    /// Every segment, in order of position.
    pub fn segments(&self) -> Vec<(Lane, &Segment)> {
        let mut all = Vec::new();
        for lane in Lane::BOTH {
            let segments = self.lanes[lane as usize].list.iter();
            all.extend(segments.map(|segment| (lane, segment)));
        }
        all.sort_unstable_by_key(|(_, segment)| segment.first());
        all
    }

    /// How many of the messages ahead of the reader are gone.
    pub fn missing(&self) -> u64 {
        let mut present = 0;
        for lane in Lane::BOTH {
            for segment in self.ahead(lane) {
                present += segment.count().min(segment.last() - self.written());
            }
        }
        self.appended - self.written() - present
    }

    /// Whether any message that follows `position` is still here.
    pub fn holds_any_after(&self, position: u64) -> bool {
        let mut newest = self.lanes.iter().filter_map(|lane| lane.list.back());
        newest.any(|segment| segment.last() > position)
    }

    /// The last position of an earlier epoch, if cursors from that epoch are still valid.
    pub fn end_of_epoch(&self, epoch: u32) -> Option<u64> {
        let found = self.earlier_epochs.iter().rfind(|entry| entry.0 == epoch);
        found.map(|&(_, end)| end)
    }

    pub(crate) fn earlier_epochs(&self) -> &[(u32, u64)] {
        &self.earlier_epochs
    }

    /// The segments of `lane` that the reader has not finished.
    fn ahead(&self, lane: Lane) -> impl Iterator<Item = &Segment> {
        let segments = &self.lanes[lane as usize];
        segments.list.range(segments.index_after(self.written())..)
    }

    /// The first segment of either lane that the reader has not finished.
    fn next_segment(&self) -> Option<(Lane, &Segment)> {
        Lane::BOTH
            .into_iter()
            .filter_map(|lane| Some((lane, self.ahead(lane).next()?)))
            .min_by_key(|(_, segment)| segment.first())
    }
}

/// Adding and dropping messages.
impl Log {
    /// Appends a message, and gives its position. It goes out once it is [committed](Self::commit).
    pub fn append(&mut self, now: Time, lane: Lane, message: &str) -> Result<u64, NotOneLine> {
        if message.contains(['\r', '\n']) {
            return Err(NotOneLine);
        }
        let line = [message.as_bytes(), b"\n"].concat();
        let run = Run {
            first: self.appended + 1,
            count: 1,
            lines: &line,
        };
        self.append_run(now, lane, run);
        Ok(self.appended)
    }

    /// Appends messages that are framed already. Any positions that this skips are a gap.
    pub(crate) fn append_run(&mut self, now: Time, lane: Lane, run: Run<'_>) {
        self.appended = run.first + run.count - 1;
        if run.count == 0 {
            return;
        }
        let segments = &mut self.lanes[lane as usize];
        segments.bytes += run.lines.len();
        segments.unwritten_bytes += run.lines.len();

        let mut capacity = run.lines.len();
        if let Some(newest) = segments.list.back_mut() {
            let continues =
                newest.last() + 1 == run.first && now <= newest.started() + SEGMENT_SPAN;
            if continues && newest.bytes() + run.lines.len() <= self.segment_bytes {
                // A reader that had finished this segment is in the middle of it from now on.
                if newest.last() <= self.reader.written {
                    self.reader.segment = newest.first();
                    self.reader.offset = newest.bytes();
                }
                return newest.extend(run);
            }
            if continues {
                // The stream is busy enough to fill segments, so the next need not grow by steps.
                capacity = capacity.max(newest.bytes().min(self.segment_bytes));
            }
            newest.shrink();
        }

        // Most streams never have a second segment.
        if segments.list.capacity() == 0 {
            segments.list.reserve_exact(1);
        }
        segments.list.push_back(Segment::new(now, run, capacity));
    }

    /// Lets the messages up to `through` go out. A host with no store commits each as it appends it.
    pub fn commit(&mut self, through: u64) {
        self.committed = through.clamp(self.committed, self.appended);
    }

    /// Says that the stream has ended, so that nothing more will be appended.
    pub fn close(&mut self) {
        self.is_closed = true;
        self.shrink();
    }

    /// Says that `epoch` has ended, and that its cursors are valid up to the position `through`.
    pub fn end_epoch(&mut self, epoch: u32, through: u64) {
        if self.earlier_epochs.len() == EPOCHS_KEPT {
            self.earlier_epochs.remove(0);
        }
        self.earlier_epochs
            .push((epoch, through.min(self.appended)));
    }

    /// Drops the segments of `lane` that end at or before `through`.
    pub fn trim(&mut self, lane: Lane, through: u64) {
        let segments = &mut self.lanes[lane as usize];
        while let Some(oldest) = segments.list.front()
            && oldest.last() <= through
        {
            segments.bytes -= oldest.bytes();
            segments.unwritten_bytes -= oldest.bytes() - self.reader.bytes_read(oldest);
            segments.list.pop_front();
        }
        let list = &mut segments.list;
        if list.capacity() > 16.max(list.len() * 4) {
            list.shrink_to(list.len() * 2);
        }
    }

    /// Gives back spare capacity, for when no more messages are expected soon.
    pub fn shrink(&mut self) {
        for lane in &mut self.lanes {
            if let Some(newest) = lane.list.back_mut() {
                newest.shrink();
            }
        }
    }

    /// Keeps the notifications that have been written in less memory, until a resume needs them. Nothing else
    /// about the log changes.
    ///
    /// That saves time too: the memory that it frees is used again, and fresh memory costs page faults.
    pub fn pack_written(&mut self) {
        let segments = &mut self.lanes[Lane::Notifications as usize];
        let start = segments.index_after(self.packed_through);
        for segment in segments.list.range_mut(start..) {
            let may_grow = segment.last() == self.appended && !self.is_closed;
            if may_grow || segment.last() > self.reader.written {
                break;
            }
            segment.pack();
            self.packed_through = segment.last();
        }
    }

    /// Makes a segment of `lane` end at `position`, if one spans it and the reader has not come to that segment.
    pub(crate) fn split_after(&mut self, lane: Lane, position: u64) {
        let segments = &mut self.lanes[lane as usize];
        let index = segments.index_after(position);
        if let Some(segment) = segments.list.get_mut(index)
            && (self.reader.written + 1..=position).contains(&segment.first())
        {
            let rest = segment.split_after(position);
            segments.list.insert(index + 1, rest);
        }
    }
}

/// Reading.
impl Log {
    /// Gives `emit` the committed messages of the next segment, up to `max_bytes` of them. Returns false if it
    /// gave nothing, because the reader is at the end or at a [gap](Self::skip_gap).
    pub fn read(&mut self, max_bytes: usize, mut emit: impl FnMut(Piece<'_>)) -> bool {
        self.unpack_next();
        let Some((lane, segment)) = self.next_segment() else {
            return false;
        };
        if segment.first() > self.written() + 1 {
            return false;
        }
        let start = self.reader.bytes_read(segment);
        let end = segment.bytes().min(start.saturating_add(max_bytes));
        let lines = &segment.lines()[..end];

        let mut reader = Reader {
            written: self.written(),
            segment: segment.first(),
            offset: start,
        };
        while reader.offset < end && reader.written < self.committed {
            let (before, rest) = lines.split_at(reader.offset);
            let line_feed = memchr::memchr(b'\n', rest);
            let bytes = line_feed.map_or(rest, |at| &rest[..=at]);
            emit(Piece {
                position: reader.written + 1,
                starts_message: before.last().is_none_or(|&last| last == b'\n'),
                bytes,
            });
            reader.offset += bytes.len();
            if line_feed.is_some() {
                reader.written += 1;
            }
        }
        self.reader = reader;
        self.lanes[lane as usize].unwritten_bytes -= reader.offset - start;
        reader.offset > start
    }

    /// Moves the reader over the gap just ahead of it, and gives the number of messages that it lacks.
    pub fn skip_gap(&mut self) -> u64 {
        let gap_end = match self.next_segment() {
            Some((_, segment)) => segment.first() - 1,
            None => self.appended,
        };
        let missed = gap_end.min(self.committed).saturating_sub(self.written());
        self.reader.written += missed;
        missed
    }

    /// Puts the reader just after `position`, for a client with that cursor.
    pub fn seek(&mut self, position: u64) {
        self.furthest = self.furthest();
        let written = position.min(self.appended);
        self.reader = Reader {
            written,
            ..Reader::default()
        };
        self.unpack_next();
        if let Some((_, segment)) = self.next_segment()
            && segment.first() <= written
        {
            self.reader = Reader {
                written,
                segment: segment.first(),
                offset: segment.offset_after(written),
            };
        }
        for lane in Lane::BOTH {
            let unread = |segment: &Segment| segment.bytes() - self.reader.bytes_read(segment);
            let unwritten_bytes = self.ahead(lane).map(unread).sum();
            self.lanes[lane as usize].unwritten_bytes = unwritten_bytes;
        }
    }

    /// Puts the reader after everything that any connection was given whole, for a client with no cursor.
    pub fn seek_furthest(&mut self) {
        if self.furthest > self.written() || self.is_inside_message() {
            self.seek(self.furthest());
        }
    }

    /// Unpacks the next notifications for good, since the reader may come back to them many times.
    fn unpack_next(&mut self) {
        let segments = &mut self.lanes[Lane::Notifications as usize];
        let next = segments.index_after(self.reader.written);
        if let Some(segment) = segments.list.get_mut(next) {
            segment.unpack();
        }
    }
}

#[cfg(test)]
mod tests;
