//! The operations that make up a schedule. A number such as `peer` or `link` counts back from the newest
//! that exists, and wraps round. If none exists, the operation does nothing.

#![allow(missing_docs, reason = "the names are the description")]

use std::fmt;
use std::str::FromStr;

use mcp_session_core::Version;
use mcp_session_core::server::Config;
use serde::{Deserialize, Serialize};
use serde_json::json;

/// One run. As text it is a line of JSON for the setup and one for each operation; `#` starts a comment.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Schedule {
    pub setup: Setup,
    pub ops: Vec<Op>,
}

/// The settings of the server and the network. `None` means the default.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Setup {
    pub store: bool,
    pub stream_window: Option<usize>,
    pub queue_bytes: Option<usize>,
    pub session_replay_bytes: Option<usize>,
    pub replay_bytes: Option<usize>,
    pub buffered_bytes: Option<usize>,
    pub json_reply_bytes: Option<usize>,
    /// Caps sessions at this, and calls and listeners in proportion.
    pub sessions: Option<usize>,
    pub max_connection_seconds: Option<u64>,
    /// How many bytes a connection holds between the server's write and the client's read.
    pub socket_bytes: Option<usize>,
    /// Every read and write is cut into pieces of this size.
    pub split: Option<usize>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Op {
    // Clients. Principal 0 is anonymous.
    Open {
        kind: Kind,
        principal: u8,
    },
    Call {
        peer: u8,
        shape: Shape,
        pace: Pace,
    },
    Listen {
        peer: u8,
        pace: Pace,
    },
    Resume {
        stream: u8,
        cursor: Cursor,
        pace: Pace,
    },
    Answer {
        peer: u8,
        refuse: bool,
    },
    Cancel {
        call: u8,
    },
    Delete {
        peer: u8,
    },
    /// A real client is saved, and restored in another process.
    RestartClient {
        peer: u8,
    },
    /// Another principal presents the peer's session ID or cursor.
    Impersonate {
        peer: u8,
        attempt: u8,
    },

    // The application.
    Emit {
        handler: u8,
        count: u8,
        size: u32,
    },
    Ask {
        handler: u8,
    },
    Finish {
        handler: u8,
        ending: Ending,
    },
    CloseConnection {
        handler: u8,
    },
    /// Notifications that belong to no call.
    Notify {
        session: u8,
        count: u8,
        size: u32,
    },
    AskSession {
        session: u8,
    },
    Announce {
        peer: u8,
    },
    EndSession {
        session: u8,
    },

    // The network and the clock.
    SetPace {
        link: u8,
        pace: Pace,
    },
    Deliver {
        link: u8,
        bytes: u32,
    },
    Cut {
        link: u8,
    },
    /// The client sees the connection break, and the server does not.
    HalfOpen {
        link: u8,
    },
    Advance {
        millis: u32,
    },

    // The process and its store.
    Store(StoreStep),
    /// The store refuses a session's writes, and the server takes it up again from what was stored.
    Abandon {
        session: u8,
    },
    /// The server lets go of a session, and takes it up again from its stored form.
    Release {
        session: u8,
    },
    Drain,
    Restart(Restart),
}

/// A scripted peer in each dialect, or the product's client.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Kind {
    HttpSse,
    Streamable(Version),
    Sessionless,
    Stateless,
    /// The product's client, fixed to this revision. With `None`, it negotiates one.
    Real(Option<Version>),
    RealHttpSse,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Shape {
    Plain,
    JsonOnly,
    SseOnly,
    /// The call uses the same request ID as every other call of this shape.
    SameId,
    Batch,
    /// A batch that cancels one of its own calls, before or after making it.
    SelfCancelling {
        before: bool,
    },
    /// The call subscribes to the resource that has the peer's number.
    Subscribe,
}

/// Which bytes wait for [`Op::Deliver`].
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Pace {
    Free,
    SlowReader,
    SlowWriter,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Cursor {
    Latest,
    /// This many events before the latest.
    Stale(u8),
    /// The cursor comes from another session.
    Foreign,
    Malformed,
    Absent,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Ending {
    Result {
        size: u32,
    },
    Error,
    /// Ask for this many inputs, and be called again.
    Input {
        requests: u8,
    },
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum StoreStep {
    /// Writes fail from now on.
    Fail,
    /// The oldest waiting batch becomes durable, and the acknowledgement is lost.
    Write,
    /// The oldest waiting batch is committed.
    Commit,
    /// The server is told that the store is down.
    Outage,
    Recover,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Restart {
    /// Only what the store has survives.
    Crash,
    /// Every session goes through a snapshot.
    Snapshot,
    /// The server closes, and its last output and records get out.
    Graceful,
}

impl Setup {
    pub(crate) fn config(&self) -> Config {
        let mut config = Config::new("sim", "1");
        config
            .capabilities
            .insert("resources".into(), json!({ "subscribe": true }));
        config.max_connection_age = self
            .max_connection_seconds
            .map(std::time::Duration::from_secs);
        let limits = &mut config.limits;
        for (limit, value) in [
            (&mut limits.stream_window, self.stream_window),
            (&mut limits.queue_bytes, self.queue_bytes),
            (&mut limits.session_replay_bytes, self.session_replay_bytes),
            (&mut limits.replay_bytes, self.replay_bytes),
            (&mut limits.buffered_bytes, self.buffered_bytes),
            (&mut limits.json_reply_bytes, self.json_reply_bytes),
            (&mut limits.sessions, self.sessions),
            (
                &mut limits.calls,
                self.sessions.map(|sessions| sessions * 3),
            ),
            (
                &mut limits.calls_per_session,
                self.sessions.map(|sessions| sessions + 2),
            ),
            (&mut limits.listeners_per_session, self.sessions),
        ] {
            *limit = value.unwrap_or(*limit);
        }
        config
    }
}

impl fmt::Display for Schedule {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let mut setup = json!(self.setup);
        if let Some(fields) = setup.as_object_mut() {
            fields.retain(|_, value| !value.is_null());
        }
        writeln!(f, "{setup}")?;
        for op in &self.ops {
            writeln!(f, "{}", json!(op))?;
        }
        Ok(())
    }
}

impl FromStr for Schedule {
    type Err = serde_json::Error;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        let mut lines = text
            .lines()
            .map(str::trim)
            .filter(|line| !line.is_empty() && !line.starts_with('#'));
        let setup = serde_json::from_str(lines.next().unwrap_or_default())?;
        Ok(Self {
            setup,
            ops: lines.map(serde_json::from_str).collect::<Result<_, _>>()?,
        })
    }
}

/// Picks the item that is `number` places before the last, wrapping round.
pub(crate) fn pick<I: DoubleEndedIterator + Clone>(items: I, number: u8) -> Option<I::Item> {
    let index = usize::from(number).checked_rem(items.clone().count())?;
    items.rev().nth(index)
}
