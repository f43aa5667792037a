//! What the log's public methods do not show: the parts that only the server uses, and spare memory.

use proptest::prelude::*;

use super::*;

const LANE: Lane = Lane::Notifications;

/// A committed log of `count` messages, each of which is its own position.
fn numbered(segment_bytes: usize, count: u64) -> Log {
    let mut log = Log::new(segment_bytes);
    for position in 1..=count {
        log.append(Time::EPOCH, LANE, &position.to_string())
            .unwrap();
    }
    log.commit(count);
    log
}

fn ends_of_segments(log: &Log) -> Vec<u64> {
    let segments = &log.lanes[LANE as usize].list;
    segments.iter().map(Segment::last).collect()
}

proptest! {
    #[test]
    fn a_split_ends_a_segment_there_unless_the_reader_has_come_to_it(
        segment_bytes in 0..20usize,
        written in 0..12u64,
        position in 0..14u64,
    ) {
        let mut log = numbered(segment_bytes, 12);
        log.seek(written);
        let mut expected = ends_of_segments(&log);
        let can_split = log.segments().iter().any(|(_, segment)| {
            written < segment.first() && (segment.first()..segment.last()).contains(&position)
        });
        if can_split {
            expected.push(position);
            expected.sort_unstable();
        }

        log.split_after(LANE, position);

        prop_assert_eq!(ends_of_segments(&log), expected);
        for (_, segment) in log.segments() {
            let positions = segment.first()..=segment.last();
            let lines: String = positions.map(|position| format!("{position}\n")).collect();
            prop_assert_eq!(segment.lines(), lines.as_bytes());
        }
    }

    #[test]
    fn a_log_that_has_ended_keeps_little_spare_memory(segment_bytes in 0..400usize, count in 0..300u64) {
        let mut log = numbered(segment_bytes, count);
        log.close();
        for segment in &mut log.lanes[LANE as usize].list {
            let lines = segment.unpack();
            let spare = lines.capacity() - lines.len();
            prop_assert!(spare <= lines.len() / 16);
        }
    }

    #[test]
    fn trimming_gives_back_the_room_for_segments(count in 1..300u64, kept in 0..100u64) {
        let mut log = numbered(0, count);
        log.trim(LANE, count.saturating_sub(kept));
        let list = &log.lanes[LANE as usize].list;
        prop_assert!(list.capacity() <= 16.max(list.len() * 4));
    }
}

#[test]
fn only_segments_that_are_written_and_cannot_grow_are_packed() {
    let mut log = Log::new(1000);
    for position in 1..=30 {
        log.append(Time::EPOCH, LANE, &format!("{position:099}"))
            .unwrap();
    }
    log.commit(30);
    let pack = |log: &mut Log| {
        log.pack_written();
        Vec::from_iter(log.segments().iter().map(|(_, it)| it.is_packed()))
    };
    log.seek(15);
    assert_eq!(pack(&mut log), [true, false, false]);
    log.seek(30);
    assert_eq!(pack(&mut log), [true, true, false]);
    log.close();
    assert_eq!(pack(&mut log), [true, true, true]);

    // What a resume has needed stays ready for the next.
    log.seek(15);
    while log.read(usize::MAX, |_| {}) {}
    assert_eq!(pack(&mut log), [true, false, false]);
}

#[test]
fn a_short_stream_has_room_for_only_one_segment() {
    assert_eq!(numbered(100, 3).lanes[LANE as usize].list.capacity(), 1);
}

#[test]
fn earlier_epochs_are_listed_oldest_first_for_a_snapshot() {
    let mut log = numbered(100, 3);
    log.end_epoch(4, 2);
    log.end_epoch(5, 3);
    assert_eq!(log.earlier_epochs(), [(4, 2), (5, 3)]);
}

#[test]
fn debug_output_has_positions_and_no_message() {
    let log = numbered(100, 3);
    assert_eq!(format!("{:?}", log.oldest(LANE).unwrap()), "Segment(1..=3)");
}
