//! Which back end serves a request, and which one makes room for another.

use std::cmp::Reverse;
use std::collections::BTreeMap;
use std::time::Duration;

use super::translator::Activity;
use super::{ClientRequest, Translator, Upstream};
use crate::Time;
use crate::client::ServerInfo;
use crate::mirror::ParamHeaders;
use crate::server::{Holder, SessionId};

/// Names a back end. Later ones are greater.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct BackendId(u64);

/// Whose requests a back end serves. Requests of different requesters never share one.
#[derive(Clone, PartialEq, Eq, PartialOrd, Ord)]
pub struct Requester {
    /// The authenticated user.
    pub principal: Option<String>,
    /// Which of that user's requests.
    pub scope: Scope,
}

/// A set of requests that may share state on the server.
#[derive(Clone, PartialEq, Eq, PartialOrd, Ord)]
pub enum Scope {
    /// Those of one session.
    Session(SessionId),
    /// Those of 2026-07-28 on one pipe.
    Pipe(SessionId),
    /// Those over HTTP that have no session.
    Shared {
        /// Whether they are of 2026-07-28.
        is_stateless: bool,
        /// The values of the headers that are passed on to the server.
        headers: Vec<Option<String>>,
    },
}

/// Where a request is to go.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Placement {
    /// To this back end's translator.
    Ready(BackendId),
    /// This back end is opening. Place the request again when that has succeeded.
    Opening(BackendId),
    /// Open a back end, and then call [`Pool::opened`] or [`Pool::remove`].
    Open {
        /// Its name.
        id: BackendId,
        /// The back end whose place it takes. End that one first, and remove it.
        replaces: Option<BackendId>,
    },
    /// There is no room, and the back ends that could serve it are busy. Place it again when a call has ended.
    Busy,
    /// There is no room, and nothing to wait for.
    Full,
}

/// The back ends of one server.
pub struct Pool<H, U> {
    capacity: usize,
    idle_timeout: Duration,
    backends: BTreeMap<BackendId, Backend<H, U>>,
    /// The back ends that can be given requests, oldest first.
    by_requester: BTreeMap<Requester, Vec<BackendId>>,
    /// How many back ends are ending, and have promised their place to another.
    replaced: usize,
    last_id: u64,
}

struct Backend<H, U> {
    requester: Requester,
    holder: Holder,
    /// The client that the server was told of.
    identity: [String; 2],
    last_used: Time,
    standing: Standing,
    /// Absent while it opens.
    translator: Option<Translator<H, U>>,
}

#[derive(Clone, Copy, PartialEq)]
enum Standing {
    Serving,
    /// It gets no more requests, but counts against the capacity until its process is gone.
    Ending,
    /// The same, and another back end waits for its place.
    Replaced,
}

impl<H: Clone + PartialEq, U: Upstream> Pool<H, U> {
    /// At most `capacity` back ends exist at once, and one that nobody uses for `idle_timeout` ends.
    pub fn new(capacity: usize, idle_timeout: Duration) -> Self {
        Self {
            capacity,
            idle_timeout,
            backends: BTreeMap::new(),
            by_requester: BTreeMap::new(),
            replaced: 0,
            last_id: 0,
        }
    }

    /// The back ends that serve `requester`, oldest first.
    pub fn backends_of(&self, requester: &Requester) -> &[BackendId] {
        self.by_requester.get(requester).map_or(&[], Vec::as_slice)
    }

    /// Whether a new back end would have to replace another.
    pub fn is_full(&self) -> bool {
        self.backends.len() - self.replaced >= self.capacity
    }

    /// A back end's translator, once it has opened.
    pub fn translator(&mut self, id: BackendId) -> Option<&mut Translator<H, U>> {
        self.backends.get_mut(&id)?.translator.as_mut()
    }

    /// The back end that can take `request` now, if there is one. It prefers the oldest, so that a client that
    /// calls one thing after another keeps meeting the same process, and the others fall idle.
    pub fn find(&self, requester: &Requester, request: &ClientRequest<'_>) -> Option<BackendId> {
        let ids = self.backends_of(requester).iter().copied();
        let open = ids.filter_map(|id| Some((id, self.backends[&id].translator.as_ref()?)));
        if let Some(state) = request.request_state().or(request.task_id())
            && let Some((id, _)) = open
                .clone()
                .find(|(_, translator)| translator.issued(state))
        {
            return Some(id);
        }
        let mut suitable = open.filter(|(id, _)| self.backends[id].suits(request));
        suitable
            .find(|(_, translator)| translator.accepts(request))
            .map(|(id, _)| id)
    }

    /// The server as `requester` meets it, if one of its back ends is open.
    pub fn server(&self, requester: &Requester) -> Option<&ServerInfo> {
        let mut ids = self.backends_of(requester).iter();
        ids.find_map(|id| {
            self.backends[id]
                .translator
                .as_ref()
                .map(Translator::server)
        })
    }

    /// The `Mcp-Param-*` headers that a call of `tool` must have, as far as `requester` has listed the tools.
    pub fn param_headers(&self, requester: &Requester, tool: &str) -> Option<&ParamHeaders> {
        let mut ids = self.backends_of(requester).iter();
        ids.find_map(|id| self.backends[id].translator.as_ref()?.param_headers(tool))
    }

    /// Chooses a back end for `request`, or makes room for one.
    pub fn place(
        &mut self,
        now: Time,
        requester: &Requester,
        holder: &Holder,
        request: &ClientRequest<'_>,
    ) -> Placement {
        if let Some(id) = self.find(requester, request) {
            return Placement::Ready(id);
        }
        let backends = self
            .backends_of(requester)
            .iter()
            .map(|id| (*id, &self.backends[id]));
        let suitable: Vec<_> = backends
            .filter(|(_, backend)| backend.suits(request))
            .collect();
        if let Some((id, _)) = suitable
            .iter()
            .find(|(_, backend)| backend.translator.is_none())
        {
            return Placement::Opening(*id);
        }
        let can_wait = suitable
            .iter()
            .any(|(_, backend)| backend.activity() == Activity::Running);
        let mut replaces = None;
        if self.is_full() {
            match self.least_missed(holder, can_wait) {
                Some(id) => replaces = Some(id),
                None if can_wait => return Placement::Busy,
                None => return Placement::Full,
            }
        }
        if let Some(replaced) = replaces {
            self.set_standing(replaced, Standing::Replaced);
        }
        self.last_id += 1;
        let id = BackendId(self.last_id);
        let backend = Backend {
            requester: requester.clone(),
            holder: holder.clone(),
            identity: request.identity().map(String::from),
            last_used: now,
            standing: Standing::Serving,
            translator: None,
        };
        self.backends.insert(id, backend);
        self.by_requester
            .entry(requester.clone())
            .or_default()
            .push(id);
        Placement::Open { id, replaces }
    }

    /// Says that a back end has shaken hands.
    pub fn opened(&mut self, id: BackendId, translator: Translator<H, U>) {
        if let Some(backend) = self.backends.get_mut(&id) {
            backend.translator = Some(translator);
        }
    }

    /// Says that a client has sent a back end something, or has been given a response from it.
    pub fn touch(&mut self, now: Time, id: BackendId) {
        if let Some(backend) = self.backends.get_mut(&id) {
            backend.last_used = now;
        }
    }

    /// When to call [`Self::check_idle`] for a back end.
    pub fn idle_deadline(&self, id: BackendId) -> Time {
        match self.backends.get(&id) {
            Some(backend) if backend.is_spent() => Time::EPOCH,
            Some(backend) => backend.last_used + self.idle_timeout,
            None => Time::NEVER,
        }
    }

    /// Ends a back end if it has been idle for too long. One that is in use gets its whole time again.
    pub fn check_idle(&mut self, now: Time, id: BackendId) {
        if now < self.idle_deadline(id) {
            return;
        }
        match self.backends.get(&id).map(Backend::activity) {
            // Nobody has asked about such a task in all that time.
            Some(Activity::Spent | Activity::Idle | Activity::HasTask) => self.end(id),
            _ => self.touch(now, id),
        }
    }

    /// Gives a back end no more requests. The host closes it, and then calls [`Self::remove`].
    pub fn end(&mut self, id: BackendId) {
        if self.is_serving(id) {
            self.set_standing(id, Standing::Ending);
        }
    }

    /// Whether a back end is still wanted.
    pub fn is_serving(&self, id: BackendId) -> bool {
        self.backends
            .get(&id)
            .is_some_and(|backend| backend.standing == Standing::Serving)
    }

    /// Forgets a back end whose process is gone, or never started. It gives back the translator.
    pub fn remove(&mut self, id: BackendId) -> Option<Translator<H, U>> {
        self.end(id);
        let backend = self.backends.remove(&id)?;
        self.replaced -= usize::from(backend.standing == Standing::Replaced);
        backend.translator
    }

    fn set_standing(&mut self, id: BackendId, standing: Standing) {
        let Some(backend) = self.backends.get_mut(&id) else {
            return;
        };
        backend.standing = standing;
        self.replaced += usize::from(standing == Standing::Replaced);
        if let Some(ids) = self.by_requester.get_mut(&backend.requester) {
            ids.retain(|other| *other != id);
            if ids.is_empty() {
                self.by_requester.remove(&backend.requester);
            }
        }
    }

    /// The back end to end for the sake of `newcomer`: one that is ending anyway, or else the least active one of
    /// whoever holds the most. Nobody loses a back end to someone who holds more, and one that is in use goes only
    /// to someone who will still hold no more afterwards.
    fn least_missed(&self, newcomer: &Holder, can_wait: bool) -> Option<BackendId> {
        let mut held = BTreeMap::<&Holder, usize>::new();
        for backend in self
            .backends
            .values()
            .filter(|backend| backend.standing == Standing::Serving)
        {
            *held.entry(&backend.holder).or_default() += 1;
        }
        let own = held.get(newcomer).copied().unwrap_or(0);
        let rank = |backend: &Backend<H, U>| {
            let theirs = held.get(&backend.holder).copied().unwrap_or(0);
            let activity = backend.activity();
            let is_lost_anyway =
                backend.standing == Standing::Ending || activity == Activity::Spent;
            let may_go = match activity {
                _ if backend.standing == Standing::Replaced => false,
                _ if is_lost_anyway || theirs > own + 1 => true,
                Activity::Idle => theirs >= own,
                Activity::Parked => theirs >= own && !can_wait,
                _ => false,
            };
            may_go.then_some((
                !is_lost_anyway,
                Reverse(theirs),
                activity,
                backend.last_used,
            ))
        };
        let ranked = self
            .backends
            .iter()
            .filter_map(|(id, backend)| Some((rank(backend)?, *id)));
        ranked.min().map(|(_, id)| id)
    }
}

impl<H: Clone + PartialEq, U: Upstream> Backend<H, U> {
    /// An older server believes what it was told in its handshake, so it serves only clients that say the same.
    fn suits(&self, request: &ClientRequest<'_>) -> bool {
        !request.is_stateless()
            || self
                .translator
                .as_ref()
                .is_none_or(Translator::server_is_stateless)
            || self.identity == request.identity()
    }

    fn activity(&self) -> Activity {
        self.translator
            .as_ref()
            .map_or(Activity::Running, Translator::activity)
    }

    fn is_spent(&self) -> bool {
        self.activity() == Activity::Spent
    }
}

impl<H, U> std::fmt::Debug for Pool<H, U> {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("Pool")
            .field("len", &self.backends.len())
            .finish_non_exhaustive()
    }
}

/// Principals and headers can be credentials, so these show nothing.
macro_rules! opaque_debug {
    ($($name:ident)*) => {$(
        impl std::fmt::Debug for $name {
            fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
                f.debug_struct(stringify!($name)).finish_non_exhaustive()
            }
        }
    )*};
}
opaque_debug!(Requester Scope);
