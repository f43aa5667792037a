//! Who pays when a shared limit is reached: whoever holds the most of it.
//!
//! That is the heaviest [`Holder`], and of its accounts the heaviest. A request from anybody lighter gets in at
//! that holder's cost, and the heaviest holder's own requests are refused. Nobody has a quota, so a server with one
//! user lets that user have everything.
//!
//! Each function takes all the shards of a server, since one holder's sessions are spread over them.

use super::Endpoint;
use super::room::Need;
use crate::server::context::AccountOwner;
use crate::server::event::SessionKey;
use crate::server::session::{IdleSummary, State};
use crate::server::{AccountId, Holder, SharedLimit};

type Shards<'a, 'b> = &'a mut [&'b mut Endpoint];

/// Less than this part of the session table is too little to make a holder heavy.
const TRIVIAL_DIVISOR: usize = 8192;
/// More than this part of it is too much to let a holder push out the idle sessions of others.
const DOMINANT_DIVISOR: usize = 16;

/// A holder, and how much it holds in all shards.
struct Holding {
    holder: Holder,
    amount: usize,
}

/// An account in one shard, and how much it holds.
#[derive(Clone, Copy)]
struct AccountInShard {
    shard: usize,
    id: AccountId,
    amount: usize,
}

/// A session in one shard.
#[derive(Clone, Copy)]
struct SessionInShard {
    shard: usize,
    key: SessionKey,
}

/// Tries to make room for a request to `shards[asking]`. Returns whether that has helped.
pub(super) fn make_room(shards: Shards, asking: usize, need: &Need) -> bool {
    let heaviest = heaviest_holder(shards, need.limit).unwrap_or_else(|| Holding {
        holder: need.holder.clone(),
        amount: 0,
    });
    shards[0].report_limit(need.limit, &heaviest.holder);
    match need.limit {
        SharedLimit::Sessions | SharedLimit::SessionState => {
            let Some(session) = session_to_evict(shards, asking, need, &heaviest) else {
                return false;
            };
            shards[session.shard].evict(session.key);
            true
        }
        _ => use_margin(shards, asking, need, &heaviest),
    }
}

/// Takes room back from the heaviest holders until the shards are within their ceilings.
pub(super) fn enforce_limits(shards: Shards) {
    for limit in [
        SharedLimit::SessionState,
        SharedLimit::Buffered,
        SharedLimit::Replay,
    ] {
        let Some(ceiling) = shards.first().map(|shard| shard.room.ceilings().of(limit)) else {
            return;
        };
        let mut excess = total(shards, limit).saturating_sub(ceiling);
        while excess > 0
            && let Some(heaviest) = heaviest_holder(shards, limit)
        {
            shards[0].report_limit(limit, &heaviest.holder);
            let Some(taken) = take_once(shards, &heaviest.holder, limit, excess) else {
                break;
            };
            excess = excess.saturating_sub(taken);
        }
    }
    for shard in shards {
        shard.follow_up();
    }
}

/// Lets a lighter client's request into the margin above a limit on calls or bytes.
///
/// Nobody loses anything while the first half of the margin lasts. After that, each such request takes as much from
/// the heavier holder. It does not wait for that room to come free, since a cancelled handler may be slow to stop.
fn use_margin(shards: Shards, asking: usize, need: &Need, heaviest: &Holding) -> bool {
    let limit = need.limit;
    let asked = &shards[asking];
    let used = asked.cx.budget.total(limit) + asked.room.elsewhere().of(limit);
    let outside_shards = used.saturating_sub(total(shards, limit));
    let limits = shards[asking].cx.limits();
    let max = match limit {
        SharedLimit::Calls => limits.calls.saturating_sub(outside_shards),
        _ => limits.of(limit),
    };
    let margin = limits.margin(limit, max);
    // The heavier holder's output can fill the margin to the last byte, and the calls that it loses keep their
    // requests for a moment. So one message may cross the ceiling, and `enforce_limits` takes that back.
    let crossing = match limit {
        SharedLimit::Buffered => limits.message_bytes,
        _ => 0,
    };
    let most = max.saturating_add(margin).saturating_add(crossing);

    let payer = payer_for(shards, asking, need, heaviest);
    // If connections hold the most, their host takes that back by the same rule.
    let is_in_connections = limit == SharedLimit::Buffered && outside_shards > heaviest.amount;
    if payer.is_none() && !is_in_connections {
        return false;
    }
    if let Some(payer) = payer
        && total(shards, limit) + need.amount > max.saturating_add(margin / 2)
    {
        let mut wanted = need.amount;
        while wanted > 0
            && let Some(taken) = take_once(shards, &payer, limit, wanted)
        {
            wanted = wanted.saturating_sub(taken);
        }
    }

    let fits = total(shards, limit) + need.amount <= most;
    if fits {
        shards[asking].room.allow(limit);
    }
    fits
}

/// The holder that must pay for `need`, if the request is not itself from the heaviest.
fn payer_for(shards: Shards, asking: usize, need: &Need, heaviest: &Holding) -> Option<Holder> {
    let would_hold = held_by(shards, &need.holder, need.limit) + need.amount;
    if heaviest.amount > would_hold {
        return Some(heaviest.holder.clone());
    }
    // Anonymous clients at one address may be different people, and only their sessions tell them apart.
    if let Holder::Principal(_) = need.holder {
        return None;
    }
    let budget = &shards[asking].cx.budget;
    let own = need.account.map_or(0, |id| budget.held_in(id, need.limit));
    let other = heaviest_account(shards, &need.holder, need.limit)?;
    (other.amount > 2 * (own + need.amount)).then(|| need.holder.clone())
}

/// Takes from the holder's heaviest account that has anything to give. Returns how much, if there was one.
fn take_once(shards: Shards, holder: &Holder, limit: SharedLimit, wanted: usize) -> Option<usize> {
    loop {
        let account = heaviest_account(shards, holder, limit)?;
        let shard = &mut *shards[account.shard];
        match shard.take_from(account.id, limit, wanted) {
            0 => shard.cx.budget.pass_over(account.id, limit),
            taken => return Some(taken),
        }
    }
}

/// The session that makes room for a new one.
fn session_to_evict(
    shards: Shards,
    asking: usize,
    need: &Need,
    heaviest: &Holding,
) -> Option<SessionInShard> {
    let max = shards[asking].cx.limits().of(need.limit);
    let is_heavy = heaviest.amount > (max / TRIVIAL_DIVISOR).max(1);
    let is_dominant = is_heavy && heaviest.amount > max / DOMINANT_DIVISOR;

    if is_heavy && let Some(session) = idle_session_of(shards, &heaviest.holder, need.limit) {
        return Some(session);
    }
    if !is_dominant && let Some(session) = least_missed(shards, None) {
        return Some(session);
    }
    // All that the heaviest holder has is in use.
    if let Some(payer) = payer_for(shards, asking, need, heaviest) {
        let account = heaviest_account(shards, &payer, need.limit)?;
        return session_of(shards, account);
    }
    if need.holder == heaviest.holder {
        return None;
    }
    least_missed(shards, Some(&need.holder))
}

/// The idle session that a holder gives up. When the limit is on bytes, a small one is spared for a far larger one.
fn idle_session_of(shards: Shards, holder: &Holder, limit: SharedLimit) -> Option<SessionInShard> {
    let idle = least_missed(shards, Some(holder))?;
    if limit != SharedLimit::SessionState {
        return Some(idle);
    }
    let idle_bytes = shards[idle.shard].sessions[idle.key].state_bytes();
    let trivial_bytes = shards[idle.shard].cx.limits().of(limit) / TRIVIAL_DIVISOR;
    let largest = heaviest_account(shards, holder, limit)?;
    if largest.amount <= (2 * idle_bytes).max(trivial_bytes) {
        return Some(idle);
    }
    let largest = session_of(shards, largest)?;
    let is_idle = shards[largest.shard].sessions[largest.key].state() != State::Busy;
    is_idle.then_some(largest)
}

/// The idle session that would be missed least, of one holder or of all.
fn least_missed(shards: Shards, holder: Option<&Holder>) -> Option<SessionInShard> {
    let mut summary = IdleSummary::new();
    for (shard, endpoint) in shards.iter_mut().enumerate() {
        let name = |key| SessionInShard { shard, key };
        let budget = &endpoint.cx.budget;
        endpoint
            .sessions
            .summarize_idle(budget, holder, &mut summary, name);
    }
    summary.least_missed(shards.first()?.cx.now)
}

fn session_of(shards: Shards, account: AccountInShard) -> Option<SessionInShard> {
    let shard = account.shard;
    match *shards[shard].cx.budget.owner(account.id)? {
        AccountOwner::Session(key) => Some(SessionInShard { shard, key }),
        AccountOwner::Call(_) | AccountOwner::Stream(_) | AccountOwner::Exchange(_) => None,
    }
}

/// Each shard names its heaviest holder, and of those the one that holds the most in all shards is picked.
fn heaviest_holder(shards: Shards, limit: SharedLimit) -> Option<Holding> {
    let mut heaviest: Option<Holding> = None;
    for index in 0..shards.len() {
        let Some(holder) = shards[index].cx.budget.heaviest_holder(limit) else {
            continue;
        };
        if heaviest
            .as_ref()
            .is_some_and(|other| other.holder == holder)
        {
            continue;
        }
        let amount = held_by(shards, &holder, limit);
        if heaviest.as_ref().is_none_or(|other| amount > other.amount) {
            heaviest = Some(Holding { holder, amount });
        }
    }
    heaviest
}

fn heaviest_account(shards: Shards, holder: &Holder, limit: SharedLimit) -> Option<AccountInShard> {
    let each_shard = shards
        .iter_mut()
        .enumerate()
        .filter_map(|(shard, endpoint)| {
            let (id, amount) = endpoint.cx.budget.heaviest_account(holder, limit)?;
            Some(AccountInShard { shard, id, amount })
        });
    each_shard.max_by_key(|account| account.amount)
}

fn held_by(shards: Shards, holder: &Holder, limit: SharedLimit) -> usize {
    let budgets = shards.iter_mut().map(|shard| &mut shard.cx.budget);
    budgets.map(|budget| budget.held_by(holder, limit)).sum()
}

fn total(shards: Shards, limit: SharedLimit) -> usize {
    shards
        .iter()
        .map(|shard| shard.cx.budget.total(limit))
        .sum()
}
