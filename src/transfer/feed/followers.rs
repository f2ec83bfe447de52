//! The servers that follow this one: what each has been sent, and the deleted prefixes that it has not.
//!
//! A follower's place outlives its connection, so that it can resume. The lock is held briefly, and only
//! by `replicate`, `delete_prefix` and `stats`.

use std::mem;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::sync::{Arc, Mutex, MutexGuard, Weak};

use bytes::Bytes;

use crate::base::following::{Opening, Start};
use crate::base::operation::Now;
use crate::base::prefix_set::PrefixSet;
use crate::base::tenant::Tenant;
use crate::store::{Lease, Pool};
use crate::transfer::formats::feed::{self, FeedStatus, Greeting, Origin};
use crate::transfer::formats::{frame, tenants};
use crate::transfer::warming::Warming;

const FOLLOWERS_MAX: usize = 4;
const PREFIXES_MAX: usize = 1024;
/// One that has asked for nothing this long makes way for a new one.
const SILENCE_SECONDS_MAX: u32 = 60;
const UNKNOWN: &str = "RESET the source knows no such follower";
const TOO_FAR_BEHIND: &str = "RESET the follower has fallen too far behind";

/// A connection's claim to a follower's place.
pub struct Subscription {
    /// The reply that grants it.
    pub acceptance: String,
    pub(super) lease: Lease,
    pub(super) opening: Opening,
}

/// One `replicate next`.
pub struct FeedRequest {
    pub(super) subscription: Arc<Subscription>,
    /// For all partitions together.
    pub(super) scan_bytes: usize,
    asked: Now,
    /// No client could change anything any more when it came.
    is_closing: bool,
    /// How far this server was then behind its own source, unless that is the follower.
    own_lag_micros: u64,
}

/// One partition's part of the answer to a follower.
#[derive(Default)]
pub struct FeedSlice {
    pub(super) frames: Vec<u8>,
    pub(super) items: u64,
    /// When the oldest change was made that has not been sent, or `MAX`. `None` if some have gone unlisted.
    pub(super) oldest_micros: Option<u64>,
    pub(super) is_copying: bool,
}

/// The removals that no journal lists.
#[derive(Clone, Default)]
struct Backlog {
    /// That of the flushes.
    generation: u32,
    /// The same by tenant. One that came later began at zero.
    tenant_generations: Vec<u32>,
    /// `None` once some have been left out.
    prefixes: Option<Vec<Arc<[u8]>>>,
}

impl Backlog {
    fn new(pool: &Pool, second: u32) -> Self {
        let (generation, tenant_generations) =
            (pool.flushes.read(second).generation(), pool.tenant_generations(second));
        Self { generation, tenant_generations, prefixes: Some(Vec::new()) }
    }

    /// The generation that a flush of a tenant, or with `None` of the server, would end.
    fn generation_of(&mut self, tenant: Option<Tenant>) -> &mut u32 {
        let Some(tenant) = tenant else { return &mut self.generation };
        self.tenant_generations.resize(self.tenant_generations.len().max(tenant.index() + 1), 0);
        &mut self.tenant_generations[tenant.index()]
    }

    /// The tags of the tenants that have been flushed since the last call. To a follower they are deleted prefixes.
    fn take_flushed(&mut self, pool: &Pool, second: u32) -> Vec<Arc<[u8]>> {
        let generations = (0..).map(Tenant).zip(pool.tenant_generations(second));
        let flushed =
            generations.filter(|&(tenant, now)| mem::replace(self.generation_of(Some(tenant)), now) != now);
        flushed.map(|(tenant, _)| tenant.tag().into()).collect()
    }
}

#[derive(Default)]
struct Subscriber {
    ticket: u64,
    /// Its id, or zero. The partitions keep its journals for as long as this exists.
    server: Arc<AtomicU64>,
    subscription: Weak<Subscription>,
    backlog: Backlog,
    heard_at: u32,
    replies: u64,
    last_reply: Vec<Bytes>,
    /// The last reply did not arrive.
    must_repeat: bool,
    is_being_answered: bool,
    /// It has kept its copies from an earlier server at this address.
    has_rejoined: bool,
    /// The last reply had all that there will ever be.
    has_been_sent_all: bool,
    /// It has asked again since, and so has stored that.
    has_all: bool,
}

impl Subscriber {
    fn server(&self) -> u64 {
        self.server.load(Relaxed)
    }

    fn is_connected(&self) -> bool {
        self.subscription.strong_count() > 0
    }
}

#[derive(Default)]
struct FeedState {
    id: u64,
    origin: Origin,
    /// Since the start of this server.
    backlog: Option<Backlog>,
    all: Vec<Subscriber>,
    last_ticket: u64,
    is_closing: bool,
    has_tenants: bool,
}

impl FeedState {
    fn find(&mut self, subscription: &Arc<Subscription>) -> Option<&mut Subscriber> {
        self.all.iter_mut().find(|follower| follower.subscription.as_ptr() == Arc::as_ptr(subscription))
    }

    fn resume(&mut self, ticket: u64, replies: u64) -> Result<&mut Subscriber, &'static str> {
        let follower = self.all.iter_mut().find(|it| it.ticket == ticket).ok_or(UNKNOWN)?;
        if follower.is_being_answered {
            return Err("BUSY its last request is still being answered");
        }
        let missed = follower.replies.checked_sub(replies).filter(|&missed| missed <= 1);
        follower.must_repeat = missed.ok_or(TOO_FAR_BEHIND)? == 1;
        Ok(follower)
    }

    fn add(&mut self, server: u64, backlog: Backlog, second: u32) -> Result<&mut Subscriber, &'static str> {
        // One without an id cannot come back.
        self.all.retain(|it| if it.server() == 0 { it.is_connected() } else { it.server() != server });
        if self.all.len() == FOLLOWERS_MAX {
            let is_away = |it: &Subscriber| !it.is_connected() || it.heard_at + SILENCE_SECONDS_MAX < second;
            self.all.remove(self.all.iter().position(is_away).ok_or("SERVER_ERROR too many followers")?);
        }
        self.last_ticket += 1;
        Ok(self.all.push_mut(Subscriber { ticket: self.last_ticket, backlog, ..Subscriber::default() }))
    }

    /// Each with the id of its follower.
    fn backlogs(&mut self) -> impl Iterator<Item = (Option<u64>, &mut Backlog)> {
        let own = self.all.iter_mut().map(|follower| (Some(follower.server()), &mut follower.backlog));
        own.chain(self.backlog.iter_mut().map(|backlog| (None, backlog)))
    }
}

#[derive(Default)]
pub struct Followers(Mutex<FeedState>);

impl Followers {
    fn lock(&self) -> MutexGuard<'_, FeedState> {
        self.0.lock().expect("a panic aborts the process")
    }

    /// Call it before any client is served. `id` is random, and above 1.
    pub fn begin(&self, id: u64, origin: Origin, pool: &Pool, second: u32) {
        let has_tenants = pool.tenants().is_some();
        *self.lock() = FeedState {
            id,
            origin,
            has_tenants,
            backlog: Some(Backlog::new(pool, second)),
            ..FeedState::default()
        };
    }

    pub fn id(&self) -> u64 {
        self.lock().id
    }

    pub fn count(&self) -> usize {
        self.lock().all.iter().filter(|follower| follower.is_connected()).count()
    }

    pub fn includes(&self, server: u64) -> bool {
        server != 0 && self.lock().all.iter().any(|follower| follower.server() == server)
    }

    /// Whether `server` has dropped its own items for a copy of this one.
    pub fn has_copied(&self, server: u64) -> bool {
        self.lock().all.iter().any(|follower| follower.server() == server && !follower.has_rejoined)
    }

    /// The reply to `replicate start` for version 2.
    pub fn greet(&self, pool: &Pool, second: u32) -> String {
        let FeedState { id, origin, .. } = *self.lock();
        Greeting { id, second, origin, has_tenants: pool.tenants().is_some() }.encode()
    }

    /// `source` is the id of this server's own. An `Err` is the reply that refuses.
    pub fn subscribe(
        &self,
        opening: Opening,
        source: u64,
        pool: &Pool,
        second: u32,
    ) -> Result<Arc<Subscription>, &'static str> {
        if opening.server == 0 && pool.tenants().is_some() {
            return Err("CLIENT_ERROR a server with tenants needs a follower of version 2");
        }
        let state = &mut *self.lock();
        // It may have begun a copy since its greeting.
        let first =
            state.backlog.clone().filter(|_| state.origin != Origin::Other || opening.server == source);
        let follower = match opening.from {
            Start::Now => state.add(opening.server, Backlog::new(pool, second), second),
            Start::Launch => state.add(opening.server, first.ok_or(TOO_FAR_BEHIND)?, second),
            Start::Place { ticket, replies } => state.resume(ticket, replies),
        }?;
        follower.has_rejoined |= opening.from == Start::Launch;
        // A successor of the follower has another id.
        follower.server.store(opening.server, Relaxed);
        let acceptance = match opening.server {
            0 => "OK 1\r\n".into(),
            _ => format!("OK {} {}\r\n", follower.ticket, follower.replies),
        };
        let subscription =
            Arc::new(Subscription { acceptance, lease: Arc::downgrade(&follower.server), opening });
        (follower.subscription, follower.heard_at) = (Arc::downgrade(&subscription), second);
        Ok(subscription)
    }

    /// Every partition must give a slice for the request, and `answer` must follow. An `Err` is the reply.
    pub fn request(
        &self,
        subscription: Option<&Arc<Subscription>>,
        scan_bytes: usize,
        warming: &Warming,
        asked: Now,
    ) -> Result<Arc<FeedRequest>, Vec<Bytes>> {
        let state = &mut *self.lock();
        let is_closing = state.is_closing;
        let (subscription, follower) =
            subscription.and_then(|it| Some((it, state.find(it)?))).ok_or_else(|| line(UNKNOWN))?;
        follower.heard_at = asked.seconds;
        if mem::take(&mut follower.must_repeat) {
            return Err(follower.last_reply.clone());
        }
        let is_own_source = follower.server() == warming.source().max(1);
        // Its keys would be missed by `mg`. A follower of version 1 takes no such answer, and its own source
        // may be waiting for this server in turn.
        if warming.copies.are_hidden(asked.micros) && follower.server() != 0 && !is_own_source {
            return Err(line("BUSY it is behind its own source"));
        }
        (follower.has_all, follower.is_being_answered) = (follower.has_been_sent_all, true);
        let own_lag_micros = if is_own_source { 0 } else { warming.spent_micros(asked.micros) };
        Ok(Arc::new(FeedRequest {
            subscription: Arc::clone(subscription),
            scan_bytes,
            asked,
            is_closing,
            own_lag_micros,
        }))
    }

    pub fn answer(&self, request: &FeedRequest, mut slices: Vec<FeedSlice>, pool: &Pool) -> Vec<Bytes> {
        let (state, FeedRequest { subscription, asked, is_closing, .. }) = (&mut *self.lock(), request);
        let Some(follower) = state.find(subscription) else { return line(UNKNOWN) };
        follower.is_being_answered = false;
        let flushes = pool.flushes.read(asked.seconds);
        if flushes.generation() != follower.backlog.generation {
            return line(feed::FLUSHED);
        }
        let flushed = follower.backlog.take_flushed(pool, asked.seconds);
        let oldest = slices.iter().map(|slice| slice.oldest_micros).min().flatten();
        let (Some(oldest), Some(prefixes)) = (oldest, &mut follower.backlog.prefixes) else {
            follower.backlog.prefixes = None;
            return line(TOO_FAR_BEHIND);
        };
        let status = FeedStatus {
            second: asked.seconds,
            items: slices.iter().map(|slice| slice.items).sum(),
            lag_micros: if oldest == u64::MAX { 0 } else { asked.micros.saturating_sub(oldest).max(1) },
            is_copying: slices.iter().any(|slice| slice.is_copying),
            is_last: *is_closing && oldest == u64::MAX,
            own_lag_micros: request.own_lag_micros,
            flush_at: flushes.pending(),
            tenants: tenants::table(pool, asked.seconds),
        };
        let (mut start, mut deleted) = (Vec::new(), PrefixSet::default());
        frame::put(&mut start, feed::STATUS, &status.encode());
        for prefix in mem::take(prefixes).into_iter().chain(flushed) {
            frame::put(&mut start, feed::DELETED_PREFIX, &prefix);
            deleted.add(prefix);
        }
        if deleted.count() > 0 {
            // A slice may have been made before such a deletion or after it.
            slices.iter_mut().for_each(|slice| slice.frames = feed::by_key_under(&deleted, &slice.frames));
        }
        let len = start.len() + slices.iter().map(|slice| slice.frames.len()).sum::<usize>();
        let mut reply = vec![[format!("FEED {len}\r\n").as_bytes(), &start].concat().into()];
        reply.extend(slices.into_iter().map(|slice| Bytes::from(slice.frames)).chain(["\r\n".into()]));
        (follower.replies, follower.last_reply) = (follower.replies + 1, reply.clone());
        follower.has_been_sent_all = status.is_last && !status.is_copying;
        reply
    }

    /// Call it once no partition has a key with that prefix from before its deletion, and before that is
    /// answered. The `source` of the deletion, if it is a follower too, is not told.
    pub fn note_deleted(&self, prefix: &Arc<[u8]>, source: u64) {
        let state = &mut *self.lock();
        let has_tenants = state.has_tenants;
        for (_, Backlog { prefixes, .. }) in
            state.backlogs().filter(|(id, _)| source == 0 || *id != Some(source))
        {
            prefixes.iter_mut().for_each(|prefixes| prefixes.push(Arc::clone(prefix)));
            match prefixes.as_mut().filter(|prefixes| prefixes.len() > PREFIXES_MAX) {
                Some(prefixes) if has_tenants => merge_longest_list(prefixes),
                Some(_) => *prefixes = None,
                None => {}
            }
        }
    }

    /// Runs `flush`, which empties a tenant or this server on behalf of `source`. If that follows this server, it
    /// keeps its items.
    pub fn spare(&self, source: u64, tenant: Option<Tenant>, flush: impl FnOnce()) {
        let mut state = self.lock();
        flush();
        for (_, backlog) in state.backlogs().filter(|(id, _)| id.is_none_or(|id| id == source.max(1))) {
            let generation = backlog.generation_of(tenant);
            *generation = generation.wrapping_add(1);
        }
    }

    /// Call it as a copy from `source` begins. What that has deleted is in no journal, so the followers that
    /// have brought copies along must start over.
    pub fn note_source(&self, source: u64) {
        let mut state = self.lock();
        state.origin = Origin::Other;
        for follower in state.all.iter_mut().filter(|it| it.has_rejoined && it.server() != source) {
            follower.backlog.prefixes = None;
        }
    }

    /// Makes a follower drop all its items and start over, if it has brought them along or if it `must`.
    /// False unless it is made to.
    pub fn send_back(&self, server: u64, must: bool) -> bool {
        let mut state = self.lock();
        let follower = state.all.iter_mut().find(|it| it.server() == server && (must || it.has_rejoined));
        follower.map(|follower| follower.backlog.prefixes = None).is_some()
    }

    /// Says that no client can change anything any more.
    pub fn close(&self) {
        self.lock().is_closing = true;
    }

    pub fn have_all(&self) -> bool {
        self.lock().all.iter().all(|follower| follower.has_all || !follower.is_connected())
    }
}

/// Puts its tag alone in the place of the prefixes of the tenant that has most. A follower then drops that tenant's
/// copies, where starting over would cost every tenant its own.
fn merge_longest_list(prefixes: &mut Vec<Arc<[u8]>>) {
    prefixes.sort_unstable();
    let lists = prefixes.chunk_by(|a, b| Tenant::split(a).0 == Tenant::split(b).0);
    if let Some(tag) = lists.max_by_key(|list| list.len()).map(|list| Tenant::split(&list[0]).0.tag()) {
        prefixes.retain(|prefix| !prefix.starts_with(&tag));
        prefixes.push(tag.into());
    }
}

fn line(text: &str) -> Vec<Bytes> {
    vec![format!("{text}\r\n").into()]
}
