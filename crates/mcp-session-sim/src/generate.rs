//! Turns any bytes into a schedule. Each operation takes four, so a small change to the bytes is a small
//! change to the schedule.

use mcp_session_core::Version;

use crate::{Cursor, Ending, Kind, Op, Pace, Restart, Schedule, Setup, Shape, StoreStep};

fn choose<T: Copy, const N: usize>(byte: u8, choices: [T; N]) -> T {
    choices[usize::from(byte) % N]
}

/// A SplitMix64 generator. The same seed always gives the same numbers.
pub(crate) struct Random(u64);

impl Random {
    pub(crate) fn new(seed: u64) -> Self {
        Self(seed)
    }

    fn next(&mut self) -> u64 {
        self.0 = self.0.wrapping_add(0x9e37_79b9_7f4a_7c15);
        let mixed = (self.0 ^ self.0 >> 30).wrapping_mul(0xbf58_476d_1ce4_e5b9);
        let mixed = (mixed ^ mixed >> 27).wrapping_mul(0x94d0_49bb_1331_11eb);
        mixed ^ mixed >> 31
    }

    pub(crate) fn below(&mut self, bound: usize) -> usize {
        (self.next() % bound.max(1) as u64) as usize
    }

    pub(crate) fn pick<'a, T>(&mut self, items: &'a [T]) -> Option<&'a T> {
        items.get(self.below(items.len()))
    }

    pub(crate) fn take<T>(&mut self, items: &mut Vec<T>) -> Option<T> {
        let index = self.below(items.len());
        (!items.is_empty()).then(|| items.swap_remove(index))
    }
}

impl Schedule {
    /// Decodes a fuzzer's input as a schedule.
    pub fn from_bytes(bytes: &[u8]) -> Self {
        let (setup, ops) = bytes.split_first_chunk().unwrap_or((&[0; 12], &[]));
        let ops = ops.as_chunks().0.iter().map(|&op| Op::from_bytes(op));
        Self {
            setup: Setup::from_bytes(*setup),
            ops: ops.collect(),
        }
    }

    /// A random schedule. Each leaves some kinds of operation out, so that the others occur more often.
    pub fn from_seed(seed: u64) -> Self {
        let mut random = Random::new(seed);
        let mut next = || random.next();
        let setup = Setup::from_bytes(std::array::from_fn(|_| next() as u8));
        let (len, peers) = (10 + next() % 70, 1 + next() % 3);
        let mut op = || Op::from_bytes((next() as u32).to_le_bytes());
        let is_essential =
            |op: &Op| matches!(op, Op::Call { .. } | Op::Emit { .. } | Op::Resume { .. });
        let left_out: Vec<_> = (0..16)
            .map(|_| op())
            .filter(|op| !is_essential(op))
            .map(|op| std::mem::discriminant(&op))
            .collect();
        let mut ops = std::iter::repeat_with(op);
        let mut chosen: Vec<_> = ops
            .by_ref()
            .filter(|op| matches!(op, Op::Open { .. }))
            .take(peers as usize)
            .collect();
        chosen.extend(
            ops.filter(|op| !left_out.contains(&std::mem::discriminant(op)))
                .take(len as usize),
        );
        Self { setup, ops: chosen }
    }
}

impl Setup {
    /// About one setup in four has the default limits.
    pub fn from_bytes(bytes: [u8; 12]) -> Self {
        let squeezed = !bytes[0].is_multiple_of(4);
        let limit = |index: usize, [tiny, small]: [usize; 2]| {
            if squeezed {
                choose(bytes[index], [None, None, Some(tiny), Some(small)])
            } else {
                None
            }
        };
        let rare_limit = |index: usize, sizes: [usize; 2]| {
            if bytes[index] >= 128 {
                limit(index, sizes)
            } else {
                None
            }
        };
        Self {
            store: bytes[1] % 2 == 1,
            stream_window: limit(2, [1, 700]),
            queue_bytes: limit(3, [200, 8000]),
            session_replay_bytes: limit(4, [200, 8000]),
            replay_bytes: limit(5, [300, 9000]),
            buffered_bytes: rare_limit(6, [3000, 20_000]),
            json_reply_bytes: limit(7, [0, 200]),
            sessions: rare_limit(8, [1, 2]),
            max_connection_seconds: choose(bytes[9], [None, None, None, Some(1)]),
            socket_bytes: choose(bytes[10], [None, None, Some(400), Some(2000)]),
            split: choose(
                bytes[11],
                [None, None, None, None, None, None, None, Some(37)],
            ),
        }
    }
}

impl Op {
    /// The first byte chooses the kind of operation, and the others fill it in.
    pub fn from_bytes([kind, a, b, c]: [u8; 4]) -> Self {
        // Most operations pick the newest target, so that they build on each other.
        let which = if a < 128 { 0 } else { a % 8 };
        let (peer, handler, session, link) = (which, which, which, which);
        let pace = choose(
            c,
            [
                Pace::Free,
                Pace::Free,
                Pace::Free,
                Pace::SlowReader,
                Pace::SlowReader,
            ],
        );
        let pace = if c >= 244 { Pace::SlowWriter } else { pace };
        let count = choose(b, [1, 1, 2, 3, 7]);
        // The largest size is more than the server hands over in one poll.
        let size = if (b, c) >= (255, 192) {
            270_000
        } else {
            choose(c, [0, 0, 0, 30, 300, 3000])
        };
        match kind {
            0..6 => Self::Open {
                kind: Kind::from_byte(b),
                principal: c % 3,
            },
            6..40 => Self::Call {
                peer,
                shape: Shape::from_byte(b),
                pace,
            },
            40..50 => Self::Listen { peer, pace },
            50..52 => Self::RestartClient { peer },
            52..80 => {
                let (latest, stale) = (Cursor::Latest, Cursor::Stale(b / 32 + 1));
                let odd = choose(b / 8, [Cursor::Foreign, Cursor::Malformed, Cursor::Absent]);
                let cursor = choose(
                    b,
                    [latest, latest, latest, latest, stale, stale, stale, odd],
                );
                Self::Resume {
                    stream: which,
                    cursor,
                    pace,
                }
            }
            80..88 => Self::Answer {
                peer,
                refuse: b % 4 == 0,
            },
            88..93 => Self::Cancel { call: which },
            93 => Self::Delete { peer },
            94..96 => Self::Impersonate {
                peer,
                attempt: b % 4,
            },
            96..126 => Self::Emit {
                handler,
                count,
                size,
            },
            126..131 => Self::Ask { handler },
            131..150 => {
                let (result, input) = (Ending::Result { size }, Ending::Input { requests: c % 3 });
                Self::Finish {
                    handler,
                    ending: choose(b, [result, result, result, Ending::Error, input]),
                }
            }
            150..153 => Self::CloseConnection { handler },
            153..173 => Self::Notify {
                session,
                count,
                size,
            },
            173..175 => Self::AskSession { session },
            175..179 => Self::Announce { peer },
            179 => Self::EndSession { session },
            180..188 => Self::SetPace { link, pace },
            188..202 => Self::Deliver {
                link,
                bytes: u32::from(b) * choose(c, [1, 3, 3, 9, 9, 1200]) + 1,
            },
            202..214 => Self::Cut { link },
            214..219 => Self::HalfOpen { link },
            219..235 => {
                let long = choose(
                    c,
                    [
                        16_000, 16_000, 61_000, 200_000, 301_000, 601_000, 90_000_000,
                    ],
                );
                Self::Advance {
                    millis: choose(b, [1, 60, 60, 300, 1100, 1100, 1100, long]),
                }
            }
            235..246 => {
                use StoreStep::{Commit, Fail, Outage, Recover, Write};
                Self::Store(choose(
                    b,
                    [Fail, Fail, Write, Commit, Commit, Outage, Recover],
                ))
            }
            246..248 => Self::Abandon { session },
            248..250 => Self::Release { session },
            250 => Self::Drain,
            251.. => Self::Restart(choose(
                b,
                [Restart::Crash, Restart::Snapshot, Restart::Graceful],
            )),
        }
    }
}

impl Kind {
    fn from_byte(byte: u8) -> Self {
        let [_, primed, unprimed, batching, _] = Version::ALL.map(Self::Streamable);
        let alone = choose(byte / 8, [Self::Sessionless, Self::Stateless]);
        let [stateless, _, _, old, _] = Version::ALL.map(|version| Self::Real(Some(version)));
        match byte {
            0..176 => choose(
                byte,
                [
                    primed,
                    primed,
                    primed,
                    unprimed,
                    batching,
                    Self::HttpSse,
                    Self::HttpSse,
                    alone,
                ],
            ),
            176.. => choose(
                byte,
                [
                    Self::Real(None),
                    Self::Real(None),
                    stateless,
                    old,
                    Self::RealHttpSse,
                ],
            ),
        }
    }
}

impl Shape {
    fn from_byte(byte: u8) -> Self {
        let rare = choose(
            byte / 8,
            [
                Self::JsonOnly,
                Self::SelfCancelling {
                    before: byte >= 128,
                },
            ],
        );
        let plain = Self::Plain;
        choose(
            byte,
            [
                plain,
                plain,
                plain,
                Self::SseOnly,
                Self::SameId,
                Self::Batch,
                Self::Subscribe,
                rare,
            ],
        )
    }
}
