//! The changes to a session that outlive a process, and their stored form.
//!
//! A journal or snapshot is a run of frames: a format byte, the length and CRC-32 of the payload as
//! little-endian `u32`s, then records in postcard. Variants are stored by position, so new ones go last.

use serde::{Deserialize, Serialize, Serializer};

use crate::replay::Lane;
use crate::{Dialect, Json, LogLevel, Version};

const FORMAT: u8 = 1;
/// Far beyond any real count, and far enough from overflow that sums need no checks.
const MAX_COUNTER: u64 = 1 << 56;

#[derive(Clone, Copy, Serialize, Deserialize)]
pub(crate) enum Record<'a> {
    Opened {
        dialect: Dialect,
        version: Version,
        tag: u32,
        principal: Option<&'a str>,
    },
    /// `client_info` is empty if the client gave none.
    Initialized {
        version: Version,
        capabilities: &'a str,
        client_info: &'a str,
    },
    /// The client has been heard from since `initialize`.
    Confirmed,
    LogLevel(LogLevel),
    Subscribed(&'a str),
    Unsubscribed(&'a str),
    Value(#[serde(serialize_with = "bytes")] &'a [u8]),
    Epoch(u32),
    /// Numbers below this have been used, even if their streams are gone.
    NextStream(u64),
    StreamOpened(u64, StreamKind),
    Stream(u64, StreamRecord<'a>),
    StreamDropped(u64),
    /// A call in flight on a pipe, with its filter if it is a subscription. Only snapshots hold these.
    PipeCall {
        id: &'a str,
        filter: Option<&'a str>,
    },
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) enum StreamKind {
    /// Answers one POST.
    Call,
    /// Answers a GET, and takes messages from the queue.
    Listen,
    /// Carries everything in an HTTP+SSE session.
    Shared,
    /// Holds the messages that belong to no call until a listener takes them.
    Queue,
}

#[derive(Clone, Copy, Serialize, Deserialize)]
pub(crate) enum StreamRecord<'a> {
    /// The request with this ID is owed a response here.
    Awaiting(&'a str),
    /// That request has had its response, or has been cancelled.
    Answered(&'a str),
    Appended {
        lane: Lane,
        first: u64,
        count: u64,
        #[serde(serialize_with = "bytes")]
        lines: &'a [u8],
    },
    Trimmed {
        lane: Lane,
        through: u64,
    },
    /// The queue's messages up to here have moved to a listener, as has any gap among them.
    Moved {
        through: u64,
    },
    /// Nothing more will be appended.
    Closed,
    /// Cursors from this epoch are good up to `through`.
    EarlierEpoch {
        epoch: u32,
        through: u64,
    },
}

fn bytes<S: Serializer>(bytes: &&[u8], serializer: S) -> Result<S::Ok, S::Error> {
    serializer.serialize_bytes(bytes)
}

/// Why a stored session could not be restored. No other session is touched.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
#[allow(missing_docs, reason = "each message is the description")]
pub enum RestoreError {
    #[error(
        "the stored session has format {0}, and this release reads format {FORMAT}: upgrade it"
    )]
    Format(u8),
    #[error("the stored session is cut short")]
    Truncated,
    #[error("the stored session is corrupt")]
    Corrupt,
    #[error("a session with this ID is live already")]
    Live,
    #[error("the session table is full")]
    Full,
}

/// A frame that is being written.
pub(crate) struct Frame(Vec<u8>);

impl Default for Frame {
    fn default() -> Self {
        Self(vec![0; Self::HEADER_LEN])
    }
}

impl Frame {
    pub(crate) const HEADER_LEN: usize = 9;

    pub(crate) fn push(&mut self, record: Record<'_>) {
        self.0 = postcard::to_extend(&record, std::mem::take(&mut self.0))
            .expect("a record always serialises");
    }

    pub(crate) fn payload_len(&self) -> usize {
        self.0.len() - Self::HEADER_LEN
    }

    pub(crate) fn finish(mut self) -> Vec<u8> {
        let (header, payload) = self.0.split_at_mut(Self::HEADER_LEN);
        header[0] = FORMAT;
        header[1..5].copy_from_slice(&(payload.len() as u32).to_le_bytes());
        header[5..].copy_from_slice(&crc32fast::hash(payload).to_le_bytes());
        self.0
    }
}

/// Calls `apply` with each record, after the checks that need no state.
pub(crate) fn decode<'a>(
    mut frames: &'a [u8],
    mut apply: impl FnMut(Record<'a>) -> Result<(), RestoreError>,
) -> Result<(), RestoreError> {
    while let Some(&format) = frames.first() {
        if format != FORMAT {
            return Err(RestoreError::Format(format));
        }
        let (&[_, a, b, c, d, ref crc @ ..], rest) = frames
            .split_first_chunk::<{ Frame::HEADER_LEN }>()
            .ok_or(RestoreError::Truncated)?;
        let (mut payload, later_frames) = rest
            .split_at_checked(u32::from_le_bytes([a, b, c, d]) as usize)
            .ok_or(RestoreError::Truncated)?;
        frames = later_frames;
        if crc32fast::hash(payload) != u32::from_le_bytes(*crc) {
            return Err(RestoreError::Corrupt);
        }
        while !payload.is_empty() {
            let (record, rest): (Record<'_>, _) =
                postcard::take_from_bytes(payload).map_err(|_| RestoreError::Corrupt)?;
            if !record.is_well_formed() {
                return Err(RestoreError::Corrupt);
            }
            apply(record)?;
            payload = rest;
        }
    }
    Ok(())
}

impl Record<'_> {
    fn is_well_formed(&self) -> bool {
        let json = |text| Json::new(text).ok().filter(|json| json.text() == text);
        match *self {
            Self::Opened {
                dialect, version, ..
            } => {
                (dialect.rules(version).resumable || dialect == Dialect::Pipe)
                    && version.has_handshake()
            }
            Self::Initialized {
                version,
                capabilities,
                client_info,
            } => {
                let described = client_info.is_empty() || json(client_info).is_some();
                version.has_handshake()
                    && json(capabilities).is_some_and(Json::is_object)
                    && described
            }
            Self::NextStream(number) | Self::StreamOpened(number, _) => number < MAX_COUNTER,
            Self::Stream(_, StreamRecord::Awaiting(id)) | Self::PipeCall { id, .. } => {
                json(id).is_some_and(|id| id.is_string() || id.is_number())
            }
            Self::Stream(
                _,
                StreamRecord::Appended {
                    first,
                    count,
                    lines,
                    ..
                },
            ) => {
                let whole_lines =
                    lines.last().is_none_or(|&last| last == b'\n') && !lines.contains(&b'\r');
                (1..MAX_COUNTER).contains(&first)
                    && whole_lines
                    && memchr::memchr_iter(b'\n', lines).count() as u64 == count
            }
            _ => true,
        }
    }
}
