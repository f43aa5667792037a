//! Who holds how much of each limit that the whole server shares.
//!
//! When such a limit is reached, the cost falls on whoever holds the most of it. That takes two steps: find
//! the heaviest [`Holder`], and then its heaviest *account*, which is one session, request or connection.
//!
//! Amounts change with every message, and limits are seldom reached. So a change only notes that the account
//! has changed, and the ranking is brought up to date when somebody asks for it.

use std::collections::{BTreeMap, BTreeSet};
use std::fmt;
use std::net::IpAddr;
use std::sync::Arc;

use slotmap::{SecondaryMap, SlotMap};

use super::event::lowest_key;

/// Whom a share of a limit counts against.
#[derive(Clone, PartialEq, Eq, PartialOrd, Ord)]
#[non_exhaustive]
pub enum Holder {
    /// An authenticated user or service.
    Principal(Arc<str>),
    /// An anonymous client at this address.
    Address(IpAddr),
    /// An anonymous client with no address, as on stdio or in a session that was restored.
    Unknown,
}

impl Holder {
    /// The principal if there is one, and otherwise the address.
    pub fn new(principal: Option<&Arc<str>>, address: Option<IpAddr>) -> Self {
        match (principal, address) {
            (Some(principal), _) => Self::Principal(principal.clone()),
            (None, Some(address)) => Self::Address(address.to_canonical()),
            (None, None) => Self::Unknown,
        }
    }
}

/// Some servers use a token as the principal, so only its beginning is shown.
impl fmt::Display for Holder {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        const SHOWN_CHARS: usize = 12;
        match self {
            Self::Principal(name) => match name.char_indices().nth(SHOWN_CHARS) {
                Some((end, _)) => write!(f, "principal '{}…'", name[..end].escape_debug()),
                None => write!(f, "principal '{}'", name.escape_debug()),
            },
            Self::Address(address) => write!(f, "address {address}"),
            Self::Unknown => f.write_str("an anonymous client"),
        }
    }
}

impl fmt::Debug for Holder {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(self, f)
    }
}

/// One of the [`Limits`](super::Limits) that all clients share.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, serde::Serialize)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum SharedLimit {
    /// `sessions`
    Sessions,
    /// `total_session_state_bytes`
    SessionState,
    /// `calls`
    Calls,
    /// `buffered_bytes`
    Buffered,
    /// `replay_bytes`
    Replay,
    /// `connections`
    Connections,
}

const LIMIT_COUNT: usize = SharedLimit::ALL.len();

impl SharedLimit {
    /// Every shared limit.
    pub const ALL: [Self; 6] = [
        Self::Sessions,
        Self::SessionState,
        Self::Calls,
        Self::Buffered,
        Self::Replay,
        Self::Connections,
    ];

    /// The name of its field in [`Limits`](super::Limits).
    pub fn name(self) -> &'static str {
        match self {
            Self::Sessions => "sessions",
            Self::SessionState => "total_session_state_bytes",
            Self::Calls => "calls",
            Self::Buffered => "buffered_bytes",
            Self::Replay => "replay_bytes",
            Self::Connections => "connections",
        }
    }
}

slotmap::new_key_type! {
    /// One account in a [`Shares`].
    pub struct AccountId;
}

/// An amount of one limit that counts against an account, until it is given to [`Shares::release`].
#[derive(Debug)]
#[must_use]
pub struct Charge {
    account: AccountId,
    limit: SharedLimit,
    amount: usize,
}

impl Charge {
    /// The account that it counts against.
    pub fn account(&self) -> AccountId {
        self.account
    }

    /// How much it is.
    pub fn amount(&self) -> usize {
        self.amount
    }
}

#[derive(Debug)]
struct Account<Owner> {
    holder: Holder,
    owner: Owner,
    amounts: [usize; LIMIT_COUNT],
    /// The account lasts until the last of its charges is released.
    charges: u32,
    /// For each limit, whether the account is in [`Ranking::changed`].
    is_changed: [bool; LIMIT_COUNT],
    /// Whether any ranking has counted it. Most accounts close before that.
    is_ranked: bool,
}

/// The accounts of all who hold something. `Owner` names what an account stands for, such as a session.
#[derive(Debug)]
pub struct Shares<Owner> {
    accounts: SlotMap<AccountId, Account<Owner>>,
    totals: [usize; LIMIT_COUNT],
    rankings: [Ranking; LIMIT_COUNT],
}

impl<Owner> Default for Shares<Owner> {
    fn default() -> Self {
        Self {
            accounts: SlotMap::default(),
            totals: [0; LIMIT_COUNT],
            rankings: Default::default(),
        }
    }
}

impl<Owner> Shares<Owner> {
    /// Opens an account, and gives its first charge, which is zero.
    pub fn open(&mut self, holder: Holder, owner: Owner, limit: SharedLimit) -> Charge {
        let account = self.accounts.insert(Account {
            holder,
            owner,
            amounts: [0; LIMIT_COUNT],
            charges: 1,
            is_changed: [false; LIMIT_COUNT],
            is_ranked: false,
        });
        Charge {
            account,
            limit,
            amount: 0,
        }
    }

    /// Gives a further charge, which is zero, against an account that is open.
    pub fn charge(&mut self, account: AccountId, limit: SharedLimit) -> Charge {
        if let Some(account) = self.accounts.get_mut(account) {
            account.charges += 1;
        }
        Charge {
            account,
            limit,
            amount: 0,
        }
    }

    /// Changes the amount of a charge.
    #[inline]
    pub fn set(&mut self, charge: &mut Charge, amount: usize) {
        if amount == charge.amount {
            return;
        }
        let Some(account) = self.accounts.get_mut(charge.account) else {
            return;
        };
        let limit = charge.limit as usize;
        account.amounts[limit] = account.amounts[limit] - charge.amount + amount;
        self.totals[limit] = self.totals[limit] - charge.amount + amount;
        charge.amount = amount;
        if !account.is_changed[limit] {
            account.is_changed[limit] = true;
            self.note_change(charge.account, charge.limit);
        }
    }

    /// Ends a charge, and its account if that has no other.
    pub fn release(&mut self, mut charge: Charge) {
        self.set(&mut charge, 0);
        let Some(account) = self.accounts.get_mut(charge.account) else {
            return;
        };
        account.charges -= 1;
        if account.charges > 0 {
            return;
        }
        if account.is_ranked {
            for ranking in &mut self.rankings {
                ranking.set(charge.account, &account.holder, 0);
            }
        }
        self.accounts.remove(charge.account);
    }

    /// How much of `limit` all accounts hold together.
    #[inline]
    pub fn total(&self, limit: SharedLimit) -> usize {
        self.totals[limit as usize]
    }

    /// Whose an account is.
    pub fn holder(&self, account: AccountId) -> Option<&Holder> {
        Some(&self.accounts.get(account)?.holder)
    }

    /// What an account stands for.
    pub fn owner(&self, account: AccountId) -> Option<&Owner> {
        Some(&self.accounts.get(account)?.owner)
    }

    /// How much of `limit` one account holds.
    pub fn held_in(&self, account: AccountId, limit: SharedLimit) -> usize {
        let account = self.accounts.get(account);
        account.map_or(0, |account| account.amounts[limit as usize])
    }

    /// How much of `limit` all the accounts of `holder` hold together.
    pub fn held_by(&mut self, holder: &Holder, limit: SharedLimit) -> usize {
        let ranking = self.ranking(limit);
        ranking.holder_amounts.get(holder).copied().unwrap_or(0)
    }

    /// Who holds the most of `limit`.
    pub fn heaviest_holder(&mut self, limit: SharedLimit) -> Option<Holder> {
        let (_, holder) = self.ranking(limit).holders.last()?;
        Some(holder.clone())
    }

    /// The account of `holder` that holds the most of `limit`, and how much that is.
    pub fn heaviest_account(
        &mut self,
        holder: &Holder,
        limit: SharedLimit,
    ) -> Option<(AccountId, usize)> {
        let lightest = (holder.clone(), 0, lowest_key());
        let beyond_heaviest = (holder.clone(), usize::MAX, lowest_key());
        let accounts = &self.ranking(limit).accounts;
        let &(_, amount, account) = accounts.range(lightest..beyond_heaviest).next_back()?;
        Some((account, amount))
    }

    /// Leaves an account out of [`Self::heaviest_account`] until its amount changes, because nothing more
    /// can be taken from it for now. It still counts against its holder.
    pub fn pass_over(&mut self, id: AccountId, limit: SharedLimit) {
        let Some(holder) = self.holder(id).cloned() else {
            return;
        };
        let amount = self.held_in(id, limit);
        self.ranking(limit).accounts.remove(&(holder, amount, id));
    }

    fn note_change(&mut self, id: AccountId, limit: SharedLimit) {
        let changed = &mut self.rankings[limit as usize].changed;
        // If nobody asks for the ranking, the list would fill with accounts that have closed.
        if changed.len() > 2 * self.accounts.len() + 64 {
            changed.retain(|&id| self.accounts.contains_key(id));
        }
        changed.push(id);
    }

    /// The ranking for `limit`, brought up to date.
    fn ranking(&mut self, limit: SharedLimit) -> &mut Ranking {
        let limit = limit as usize;
        let ranking = &mut self.rankings[limit];
        while let Some(id) = ranking.changed.pop() {
            if let Some(account) = self.accounts.get_mut(id) {
                account.is_changed[limit] = false;
                account.is_ranked = true;
                ranking.set(id, &account.holder, account.amounts[limit]);
            }
        }
        ranking
    }
}

/// Holders and accounts in order of how much they hold of one limit. Those that hold none are left out.
#[derive(Debug, Default)]
struct Ranking {
    /// The accounts whose amounts below are out of date.
    changed: Vec<AccountId>,
    account_amounts: SecondaryMap<AccountId, usize>,
    accounts: BTreeSet<(Holder, usize, AccountId)>,
    holder_amounts: BTreeMap<Holder, usize>,
    holders: BTreeSet<(usize, Holder)>,
}

impl Ranking {
    #[inline]
    fn set(&mut self, id: AccountId, holder: &Holder, amount: usize) {
        let old = self.account_amounts.remove(id).unwrap_or(0);
        if old > 0 || amount > 0 {
            self.reorder(id, holder, old, amount);
        }
    }

    fn reorder(&mut self, id: AccountId, holder: &Holder, old: usize, new: usize) {
        self.accounts.remove(&(holder.clone(), old, id));
        if new > 0 {
            self.account_amounts.insert(id, new);
            self.accounts.insert((holder.clone(), new, id));
        }

        let old_total = self.holder_amounts.remove(holder).unwrap_or(0);
        let new_total = old_total - old + new;
        self.holders.remove(&(old_total, holder.clone()));
        if new_total > 0 {
            self.holder_amounts.insert(holder.clone(), new_total);
            self.holders.insert((new_total, holder.clone()));
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const LIMIT: SharedLimit = SharedLimit::Buffered;

    fn principal(name: &str) -> Holder {
        Holder::Principal(name.into())
    }

    fn hold(shares: &mut Shares<()>, name: &str, amount: usize) -> Charge {
        let mut charge = shares.open(principal(name), (), LIMIT);
        shares.set(&mut charge, amount);
        charge
    }

    #[test]
    fn the_heaviest_holder_is_found_by_the_sum_of_its_accounts() {
        let mut shares = Shares::default();
        let _one_large = hold(&mut shares, "ann", 50);
        let _smaller = hold(&mut shares, "bob", 20);
        let larger = hold(&mut shares, "bob", 40);

        assert_eq!(shares.heaviest_holder(LIMIT), Some(principal("bob")));
        let heaviest = shares.heaviest_account(&principal("bob"), LIMIT);
        assert_eq!(heaviest, Some((larger.account(), 40)));

        shares.release(larger);
        assert_eq!(shares.heaviest_holder(LIMIT), Some(principal("ann")));
        assert_eq!(shares.held_by(&principal("bob"), LIMIT), 20);
        assert_eq!(shares.total(LIMIT), 70);
    }

    #[test]
    fn an_account_that_is_passed_over_comes_back_when_it_changes() {
        let mut shares = Shares::default();
        let mut charge = hold(&mut shares, "ann", 50);

        shares.pass_over(charge.account(), LIMIT);
        assert_eq!(shares.heaviest_account(&principal("ann"), LIMIT), None);
        assert_eq!(shares.held_by(&principal("ann"), LIMIT), 50);

        shares.set(&mut charge, 60);
        let heaviest = shares.heaviest_account(&principal("ann"), LIMIT);
        assert_eq!(heaviest, Some((charge.account(), 60)));
    }

    #[test]
    fn closed_accounts_leave_nothing_behind() {
        let mut shares = Shares::default();
        for _ in 0..10_000 {
            let charge = hold(&mut shares, "ann", 1);
            shares.release(charge);
        }
        assert!(shares.accounts.is_empty());
        assert!(shares.rankings[LIMIT as usize].changed.len() < 100);
    }

    #[test]
    fn a_long_principal_is_cut_short_and_stays_on_one_line() {
        let shown = principal("sk\n-0123456789abcdef0123456789").to_string();
        assert_eq!(shown, r"principal 'sk\n-01234567…'");
    }
}
