//! The one task that talks to the store. It does one thing at a time, so a session is never claimed while
//! its release is on the way, and all that is recorded during one commit goes into the next.

use std::collections::HashMap;
use std::future::poll_fn;
use std::io;
use std::sync::{Arc, Weak};
use std::task::{Context, Poll};
use std::time::Duration;

use mcp_session_core::Time;
use mcp_session_core::server::{BatchId, RestoreError, SessionId};

use super::{Inquiries, Inquiry, Place, until};
use crate::clock;
use crate::server::lifecycle::Phase;
use crate::server::{Server, Shared, lock};
use crate::store::{Claim, Edit, Key, Verdict, Write};

/// The pause before a store that has failed is tried again.
const RETRY: Duration = Duration::from_millis(100);

#[derive(Default)]
struct Keeper {
    owned: HashMap<SessionId, Owned>,
    /// The writes of the next commit. They stay until the store has answered for them.
    commit: Commit,
    inquiries: Inquiries,
    renew_at: Time,
    lease_until: Time,
    /// Sessions may have been taken, so none is served until the store has vouched for each.
    in_doubt: bool,
}

#[derive(Clone, Copy)]
struct Owned {
    key: Key,
    token: u64,
    sequence: u64,
}

#[derive(Default)]
struct Commit {
    sessions: Vec<SessionId>,
    writes: Vec<Write>,
    /// `writes`, once they have been offered.
    offered: Option<Arc<[Write]>>,
    batches: Vec<(usize, BatchId)>,
}

pub(super) async fn run(shared: Weak<Shared>) {
    let (mut keeper, upgrade) = (Keeper::default(), || shared.upgrade().map(Server));
    while let Some(server) = upgrade() {
        let (stored, is_leaving) = (server.stored(), lock(&server.stored().desk).is_leaving);
        let round = keeper.round(&server).await;
        let was_down = std::mem::replace(&mut lock(&stored.desk).is_down, round.is_err());
        if let Err(error) = &round {
            if !was_down {
                tracing::error!(%error, "the session store is down: requests that need a session get 503");
            }
            keeper.suspend(&server);
        } else if was_down {
            tracing::info!("the session store is back");
        }
        if is_leaving && round.is_ok() {
            if keeper.owned.is_empty() && keeper.commit.writes.is_empty() {
                return lock(&stored.desk).has_left = true;
            }
            // A claim may have been on its way when the server closed.
            server.each_shard(|shard| shard.endpoint.close(clock::now()));
        }
        let pause = server.sleep(if round.is_ok() {
            keeper.renew_at - clock::now()
        } else {
            RETRY
        });
        drop(server);
        if round.is_err() {
            pause.await;
        } else if keeper.commit.writes.is_empty() {
            let has_work =
                |cx: &Context<'_>| upgrade().is_none_or(|server| has_work(&server, cx, is_leaving));
            until(
                pause,
                poll_fn(|cx| {
                    if has_work(cx) {
                        Poll::Ready(())
                    } else {
                        Poll::Pending
                    }
                }),
            )
            .await;
        }
    }
}

/// If there is none, the task is woken when there is.
fn has_work(server: &Server, cx: &Context<'_>, was_leaving: bool) -> bool {
    let mut desk = lock(&server.stored().desk);
    desk.keeper = Some(cx.waker().clone());
    let is_asked = !desk.inquiries.is_empty() || desk.is_leaving != was_leaving;
    drop(desk);
    is_asked
        || (0..server.0.shards.len()).any(|index| {
            server.with_shard(index, |shard| {
                let has_writes = shard.endpoint.has_journal_writes();
                shard
                    .stored
                    .iter_mut()
                    .for_each(|stored| stored.keeper = (!has_writes).then(|| cx.waker().clone()));
                has_writes
            })
        })
}

impl Keeper {
    async fn round(&mut self, server: &Server) -> io::Result<()> {
        // Before the batches, which then hold the release of any session that an inquirer found missing.
        self.inquiries = std::mem::take(&mut lock(&server.stored().desk).inquiries);
        if self.in_doubt || clock::now() >= self.renew_at {
            self.renew(server).await?;
        }
        self.flush(server).await?;
        self.gather(server);
        self.flush(server).await?;
        if self.in_doubt {
            for session in self.owned.keys().copied().collect::<Vec<_>>() {
                self.write(session, Edit::Keep, None, false);
            }
            self.flush(server).await?;
            self.in_doubt = false;
            self.vouch(server);
        }
        self.claim(server).await
    }

    async fn renew(&mut self, server: &Server) -> io::Result<()> {
        let (stored, asked) = (server.stored(), clock::now());
        let renewal = stored.store.renew().await?;
        self.in_doubt |= renewal.lapsed || clock::now() >= self.lease_until;
        lock(&stored.desk).term = Some(renewal.term);
        (self.renew_at, self.lease_until) = (asked + stored.beat(), asked + renewal.term);
        self.vouch(server);
        Ok(())
    }

    /// Tells the shards for how long their sessions are surely theirs.
    fn vouch(&self, server: &Server) {
        let until = if self.in_doubt {
            Time::EPOCH
        } else {
            self.lease_until
        };
        server.each_shard(|shard| {
            shard
                .stored
                .iter_mut()
                .for_each(|stored| stored.owned_until = until)
        });
    }

    fn suspend(&mut self, server: &Server) {
        self.in_doubt = true;
        self.vouch(server);
        server.each_shard(|shard| shard.endpoint.handle_outage(clock::now()));
        let late = std::mem::take(&mut lock(&server.stored().desk).inquiries);
        for inquiries in [std::mem::take(&mut self.inquiries), late] {
            answer(inquiries, |_| Place::Unreachable);
        }
    }

    fn gather(&mut self, server: &Server) {
        for index in 0..server.0.shards.len() {
            let Some(batch) =
                server.with_shard(index, |shard| shard.endpoint.poll_journal(clock::now()))
            else {
                continue;
            };
            self.commit.batches.push((index, batch.id));
            for write in batch.writes {
                self.write(
                    write.session,
                    write.edit,
                    Some(write.keep_for),
                    write.release,
                );
            }
        }
    }

    fn write(&mut self, session: SessionId, edit: Edit, keep_for: Option<Duration>, release: bool) {
        let opened = || Owned {
            key: Key(session.digest()),
            token: 0,
            sequence: 0,
        };
        let owned = self.owned.entry(session).or_insert_with(opened);
        owned.sequence += 1;
        let Owned {
            key,
            token,
            sequence,
        } = *owned;
        self.commit.sessions.push(session);
        self.commit.writes.push(Write {
            key,
            token,
            sequence,
            edit,
            keep_for,
            release,
        });
    }

    async fn flush(&mut self, server: &Server) -> io::Result<()> {
        let Commit {
            writes,
            offered,
            sessions,
            ..
        } = &mut self.commit;
        if sessions.is_empty() {
            return Ok(());
        }
        let writes = offered
            .get_or_insert_with(|| std::mem::take(writes).into())
            .clone();
        let verdicts = one_each(
            server.stored().store.commit(writes.clone()).await?,
            writes.len(),
        )?;
        let Commit {
            sessions, batches, ..
        } = std::mem::take(&mut self.commit);
        for ((session, write), verdict) in sessions.into_iter().zip(&*writes).zip(verdicts) {
            if write.release || verdict == Verdict::Fenced {
                self.owned.remove(&session);
            }
            if verdict == Verdict::Fenced {
                tracing::warn!(
                    ?session,
                    "the store says that a session is no longer this node's"
                );
                server.with_shard(server.shard_of(session), |shard| {
                    shard.endpoint.abandon(clock::now(), session)
                });
            }
        }
        for (index, batch) in batches {
            server.with_shard(index, |shard| shard.endpoint.handle_commit(batch));
        }
        Ok(())
    }

    async fn claim(&mut self, server: &Server) -> io::Result<()> {
        let missing = self
            .inquiries
            .keys()
            .flatten()
            .filter(|session| !self.owned.contains_key(session));
        let missing: Vec<_> = missing.copied().collect();
        let mut places = HashMap::new();
        if server.0.lifecycle.phase() != Phase::Serving {
            places.extend(
                missing
                    .into_iter()
                    .map(|session| (session, Place::Unreachable)),
            );
        } else if !missing.is_empty() {
            let keys: Vec<_> = missing
                .iter()
                .map(|session| Key(session.digest()))
                .collect();
            let claims = one_each(server.stored().store.claim(keys.clone()).await?, keys.len())?;
            for ((session, key), claim) in missing.into_iter().zip(keys).zip(claims) {
                let place = match claim {
                    Claim::Absent => Place::Absent,
                    Claim::HeldBy(node) => Place::Elsewhere(node),
                    Claim::Granted {
                        token,
                        sequence,
                        bytes,
                    } => {
                        self.owned.insert(
                            session,
                            Owned {
                                key,
                                token,
                                sequence,
                            },
                        );
                        self.restore(server, session, &bytes)
                    }
                };
                places.insert(session, place);
            }
        }
        let place = |session: Option<_>| {
            session
                .and_then(|session| places.remove(&session))
                .unwrap_or(Place::Here)
        };
        answer(std::mem::take(&mut self.inquiries), place);
        Ok(())
    }

    fn restore(&mut self, server: &Server, session: SessionId, bytes: &[u8]) -> Place {
        let restored = server.with_room(server.shard_of(session), |shard| {
            match shard.endpoint.restore(clock::now(), session, bytes) {
                Err(full @ RestoreError::Full) => Err(full.into()),
                Ok(()) => {
                    // Nothing says what was announced, or deployed, while it was only stored.
                    shard.endpoint.announce_everything_to(clock::now(), session);
                    Ok(Ok(()))
                }
                restored => Ok(restored),
            }
        });
        match restored.unwrap_or(Err(RestoreError::Full)) {
            Ok(()) | Err(RestoreError::Live) => Place::Here,
            Err(error) => {
                tracing::error!(?session, %error, "cannot restore a session");
                // Another release, or a node with room, may manage it.
                self.write(session, Edit::Keep, None, true);
                Place::Unreadable(error)
            }
        }
    }
}

fn one_each<T>(answers: Vec<T>, asked: usize) -> io::Result<Vec<T>> {
    let given = answers.len();
    (given == asked).then_some(answers).ok_or_else(|| {
        io::Error::other(format!(
            "the store gave {given} answers for {asked} sessions"
        ))
    })
}

fn answer(inquiries: Inquiries, mut place: impl FnMut(Option<SessionId>) -> Place) {
    for (session, inquiries) in inquiries {
        let place = place(session);
        for inquiry in inquiries {
            let waiting = std::mem::replace(&mut *lock(&inquiry), Inquiry::Answered(place));
            if let Inquiry::Waiting(waker) = waiting {
                waker.wake();
            }
        }
    }
}
