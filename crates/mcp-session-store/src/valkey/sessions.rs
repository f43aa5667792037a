//! The store's operations, as commands.
//!
//! No script touches two keys, since in a cluster they would be on different primaries. So a take-over has
//! three steps: read the session's stamp, revoke its owner's lease, and take the session if its stamp is the
//! same. An owner that comes back learns of the revocation when it renews. It then writes to each of its
//! sessions before it serves it, so either that write is fenced or the stamp has changed.

use std::collections::{BTreeSet, HashMap};
use std::io;
use std::time::{Duration, Instant, SystemTime};

use mcp_session_driver::StateKey;
use mcp_session_driver::store::{
    Claim, Edit, Findings, Key, NodeId, Renewal, Upkeep, Verdict, Write,
};
use redis::{FromRedisValue, Value};

use super::command::{Command, Script};
use super::names::{Names, key_name, node_name};
use super::servers::Servers;
use crate::parts::{self, Part, Progress, Uploads};

/// The server refuses an expiry that would overflow its clock.
const LONGEST_EXPIRY: Duration = Duration::from_secs(100 * 365 * 24 * 3600);

pub(super) struct Sessions {
    servers: Servers,
    names: Names,
    term: Duration,
    state_key: StateKey,
    /// When the lease ends by the server's clock. `None` unless the last renewal was answered.
    lease_end: Option<u64>,
    /// How often the lease had been revoked at the last renewal.
    revocations: u64,
    /// After trouble of its own, a node takes nothing over until then: the others may have had the same.
    patient_until: Instant,
    /// A reading of the server's clock in Unix milliseconds, and when it was taken.
    clock: (u64, Instant),
    uploads: Uploads,
    downloads: HashMap<Key, Download>,
}

/// What has been read of a session so far.
#[derive(Default)]
struct Download {
    stamp: String,
    next_piece: u64,
    bytes: Vec<u8>,
}

/// The reply of `claim.lua`.
type Claimed = (String, String, u64, u64, u64, u64, Vec<Vec<u8>>);

fn millis(span: Duration) -> u64 {
    span.min(LONGEST_EXPIRY).as_millis() as u64
}

impl Sessions {
    pub(super) fn new(servers: Servers, names: Names, term: Duration, state_key: StateKey) -> Self {
        let time = SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default();
        Self {
            servers,
            names,
            term,
            state_key,
            lease_end: None,
            revocations: 0,
            patient_until: Instant::now(),
            clock: (time.as_millis() as u64, Instant::now()),
            uploads: Uploads::default(),
            downloads: HashMap::new(),
        }
    }

    pub(super) fn renew(&mut self) -> io::Result<Renewal> {
        let expected_end = self.lease_end.take();
        let replies: Vec<Value> = self.run(&[
            self.lease_script(Script::Renew, self.names.node),
            // If the server has lost the key, nodes that start later need it back.
            Command::new(&["SETNX"], &self.names.state_key()).arg(&self.state_key.0[..]),
        ])?;
        let (now, earlier_end, end, revocations): (u64, u64, u64, u64) =
            FromRedisValue::from_redis_value_ref(&replies[0])
                .map_err(|error| self.servers.blame(error))?;
        self.clock = (now, Instant::now());
        if now >= earlier_end && expected_end.is_some() {
            self.be_patient();
        }
        if expected_end.is_some_and(|expected| expected != earlier_end) {
            // After an error, the node checks each of its sessions.
            self.be_patient();
            self.revocations = 0;
            return Err(self.servers.blame("it has lost data"));
        }
        self.lease_end = Some(end);
        Ok(Renewal {
            term: self.term,
            lapsed: revocations > std::mem::replace(&mut self.revocations, revocations),
        })
    }

    pub(super) fn end_lease(&mut self) -> io::Result<()> {
        let node = node_name(self.names.node);
        let fields = [format!("{node} revoked"), node];
        self.lease_end = None;
        self.run::<()>(&[Command::new(&["HDEL"], &self.names.leases()).arg(&fields)])?;
        Ok(())
    }

    pub(super) fn claim(&mut self, keys: &[Key]) -> io::Result<Vec<Claim>> {
        let mut earlier = std::mem::take(&mut self.downloads);
        let mut downloads: Vec<Download> = keys
            .iter()
            .map(|key| earlier.remove(key).unwrap_or_default())
            .collect();
        let mut claims = vec![Claim::Absent; keys.len()];
        let all = Vec::from_iter(0..keys.len());
        self.claim_some(keys, &all, &mut downloads, &mut claims)?;

        let revoked = self.revoke_lapsed(&claims)?;
        let mut free = all;
        free.retain(|&at| matches!(claims[at], Claim::HeldBy(owner) if revoked.contains(&owner)));
        self.claim_some(keys, &free, &mut downloads, &mut claims)?;

        for ((&key, download), claim) in keys.iter().zip(downloads).zip(&claims) {
            if *claim == Claim::Partial {
                self.downloads.insert(key, download);
            }
        }
        Ok(claims)
    }

    /// Runs the script for the sessions at these places in the other arguments.
    fn claim_some(
        &mut self,
        keys: &[Key],
        places: &[usize],
        downloads: &mut [Download],
        claims: &mut [Claim],
    ) -> io::Result<()> {
        let command = |&at: &usize| {
            Command::script(Script::Claim, &self.names.session(keys[at]))
                .arg(node_name(self.names.node))
                .arg(&downloads[at].stamp)
                .arg(downloads[at].next_piece)
                .arg(parts::claim_bytes(keys.len()))
        };
        let commands: Vec<_> = places.iter().map(command).collect();
        for (&at, reply) in places.iter().zip(self.run::<Claimed>(&commands)?) {
            claims[at] = downloads[at].add(self.names.node, reply);
        }
        Ok(())
    }

    /// Returns the owners in `claims` whose leases had lapsed, and are now revoked.
    fn revoke_lapsed(&mut self, claims: &[Claim]) -> io::Result<BTreeSet<NodeId>> {
        let mut owners = BTreeSet::new();
        if Instant::now() < self.patient_until {
            return Ok(owners);
        }
        for claim in claims {
            if let Claim::HeldBy(owner) = claim {
                owners.insert(*owner);
            }
        }
        let revoke = |&owner: &NodeId| self.lease_script(Script::Revoke, owner);
        let commands: Vec<_> = owners.iter().map(revoke).collect();
        let mut revoked = self.run::<bool>(&commands)?.into_iter();
        owners.retain(|_| revoked.next() == Some(true));
        Ok(owners)
    }

    pub(super) fn commit(&mut self, writes: &[Write]) -> io::Result<Vec<Verdict>> {
        let parts = self.uploads.plan(writes);
        let mut commands: Vec<_> = parts.iter().map(|part| self.write(part)).collect();
        let leave_events: Vec<_> = parts.iter().map(Part::leaves_events).collect();
        let with_events = parts.iter().zip(&leave_events);
        let with_events = with_events.filter(|(_, leaves)| **leaves == Some(true));
        commands.extend(self.note_events(&[], with_events.map(|(part, _)| part.write.key)));

        let replies = self.run::<i64>(&commands)?;
        let progress = |&reply: &i64| match usize::try_from(reply) {
            Ok(staged) => Progress::Staged(staged),
            Err(_) if reply == -2 => Progress::Stored,
            Err(_) => Progress::Fenced,
        };
        let outcomes: Vec<_> = replies[..parts.len()].iter().map(progress).collect();

        let mut without_events = Vec::new();
        for ((part, leaves), outcome) in parts.iter().zip(leave_events).zip(&outcomes) {
            if leaves == Some(false) && *outcome == Progress::Stored {
                without_events.push(part.write.key);
            }
        }
        self.forget_events(&without_events)?;
        Ok(self.uploads.finish(writes.len(), &parts, &outcomes))
    }

    fn write(&self, part: &Part<'_>) -> Command {
        let write = part.write;
        let edit = match write.edit {
            Edit::Replace(_) => "replace",
            Edit::Append(_) => "append",
            Edit::Keep => "keep",
            Edit::Delete => "delete",
        };
        let keep_for = write.keep_for.map(|span| millis(span).to_string());
        Command::script(Script::Commit, &self.names.session(write.key))
            .arg(node_name(self.names.node))
            .arg((write.token, write.sequence, edit, part.bytes))
            .arg(keep_for.unwrap_or_default())
            .arg((write.release, part.offset, part.is_last))
    }

    pub(super) fn upkeep(&mut self, upkeep: &Upkeep) -> io::Result<Findings> {
        let mut findings = Findings::default();
        let mut commands = self.for_each_session("TOUCH", &upkeep.in_use);
        commands.extend(self.note_events(&["XX"], upkeep.in_use.iter().copied()));
        for (&key, touched) in upkeep.in_use.iter().zip(self.run::<u64>(&commands)?) {
            if touched == 0 {
                findings.missing.push(key);
            }
        }

        let keep_for = millis(upkeep.keep_events_for);
        let cutoff = self.server_time().saturating_sub(keep_for);
        let stale = Command::script(Script::Stale, &self.names.events());
        let names: Vec<Vec<String>> = self.run(&[stale.arg((cutoff, cutoff + keep_for / 8))])?;
        let parse = |name: &String| u128::from_str_radix(name, 16).ok().map(Key);
        let stale: Vec<_> = names.iter().flatten().filter_map(parse).collect();
        let commands = self.for_each_session("EXISTS", &stale);
        let mut gone = Vec::new();
        for (key, exists) in stale.into_iter().zip(self.run::<bool>(&commands)?) {
            if exists {
                findings.stale.push(key);
            } else {
                gone.push(key);
            }
        }
        self.forget_events(&gone)?;
        Ok(findings)
    }

    fn for_each_session(&self, command: &str, keys: &[Key]) -> Vec<Command> {
        let command = |&key: &Key| Command::new(&[command], &self.names.session(key));
        keys.iter().map(command).collect()
    }

    /// The command that sets these sessions' times in the set of those with events, if there are any.
    fn note_events(&self, flags: &[&str], keys: impl Iterator<Item = Key>) -> Option<Command> {
        let now = self.server_time();
        let members: Vec<_> = keys.map(|key| (now, key_name(key))).collect();
        if members.is_empty() {
            return None;
        }
        let command = Command::new(&["ZADD"], &self.names.events());
        Some(command.arg(flags).arg(members))
    }

    fn forget_events(&mut self, keys: &[Key]) -> io::Result<()> {
        if !keys.is_empty() {
            let members: Vec<_> = keys.iter().copied().map(key_name).collect();
            self.run::<()>(&[Command::new(&["ZREM"], &self.names.events()).arg(members)])?;
        }
        Ok(())
    }

    fn lease_script(&self, script: Script, node: NodeId) -> Command {
        Command::script(script, &self.names.leases()).arg((node_name(node), millis(self.term)))
    }

    fn server_time(&self) -> u64 {
        let (time, read_at) = self.clock;
        time + millis(read_at.elapsed())
    }

    fn run<T: FromRedisValue>(&mut self, commands: &[Command]) -> io::Result<Vec<T>> {
        let replies = self.servers.run(commands);
        if replies.is_err() {
            self.be_patient();
        }
        replies
    }

    fn be_patient(&mut self) {
        self.patient_until = Instant::now() + self.term.min(LONGEST_EXPIRY);
    }
}

impl Download {
    fn add(&mut self, this_node: NodeId, reply: Claimed) -> Claim {
        let (owner, stamp, token, sequence, first_piece, next_piece, pieces) = reply;
        if stamp != self.stamp || first_piece != self.next_piece {
            self.bytes.clear();
        }
        self.stamp = stamp;
        self.next_piece = next_piece;
        for piece in pieces {
            self.bytes.extend(piece);
        }
        match u64::from_str_radix(&owner, 16).map(NodeId) {
            Err(_) => Claim::Absent,
            Ok(owner) if owner != this_node => Claim::HeldBy(owner),
            Ok(_) if next_piece != 0 => Claim::Partial,
            Ok(_) => Claim::Granted {
                token,
                sequence,
                bytes: std::mem::take(&mut self.bytes),
            },
        }
    }
}
