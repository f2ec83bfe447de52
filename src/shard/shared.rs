//! What all shards of a server share.

use std::sync::atomic::{AtomicBool, AtomicU8, AtomicU32, Ordering::Relaxed};
use std::sync::{Arc, OnceLock};

use crossbeam_utils::CachePadded;

use super::balance::LoadBalance;
use super::context::{Context, Notice};
use super::message::Message;
use super::route::{RoundBatch, RoutedPartitions};
use super::tenancy::Tenancy;
use crate::access::{Accounts, TenantState};
use crate::base::counters::Event;
use crate::base::operation::{Now, SizeLimit};
use crate::base::tenant::Tenant;
use crate::base::topology::Topology;
use crate::config::Config;
use crate::observe::audit::Audit;
use crate::observe::stats::{Process, ServerFacts, TenantFacts};
use crate::observe::watch::Watchers;
use crate::partition::Stay;
use crate::store::{Dictionaries, Pool, Rules};
use crate::sys::inbox::{Envelope, Inbox};
use crate::transfer::feed::Followers;
use crate::transfer::follow::Follower;
use crate::transfer::formats::feed::Origin;
use crate::transfer::formats::handover::Following;
use crate::transfer::sink::Sink;
use crate::transfer::warming::Warming;

/// What a shard asks of the system, for rare commands only.
pub trait Host: Send + Sync {
    fn describe(&self) -> Process;
    fn refresh_certificates(&self) -> Result<(), String>;
    fn shut_down(&self);
}

/// For shards that run without a system around them, as in a simulation.
impl Host for Process {
    fn describe(&self) -> Process {
        self.clone()
    }

    fn refresh_certificates(&self) -> Result<(), String> {
        Err("TLS not enabled".into())
    }

    fn shut_down(&self) {}
}

pub struct Shared {
    pub config: Config,
    pub pool: Arc<Pool>,
    pub partitions: Arc<RoutedPartitions>,
    /// `None` if compression is off.
    pub dictionaries: Option<Arc<Dictionaries>>,
    /// `None` if nobody need log in.
    pub accounts: Option<Arc<Accounts>>,
    /// `None` without tenants.
    pub tenancy: Option<Arc<Tenancy>>,
    pub host: Box<dyn Host>,
    /// With tenants, each has its own.
    records_detail: AtomicBool,
    pub watchers: Arc<Watchers>,
    pub audit: Audit,
    pub warming: Arc<Warming>,
    pub followers: Arc<Followers>,
    pub verbosity: AtomicU8,
    pub is_accepting: AtomicBool,
    pub(super) balance: LoadBalance,
    topology: OnceLock<Topology>,
    /// Stream connections by the shard that got them first, side by side because only accepting reads them all.
    /// Migration leaves these alone, or a shard that has given all but one away would get every new one.
    placed: Box<[AtomicU32]>,
    inboxes: Box<[CachePadded<Inbox<Message>>]>,
}

fn rules(config: &Config) -> Rules {
    let Config { item_bytes_max, cas, evictions, track_sizes, .. } = *config;
    Rules { size_limit: SizeLimit::new(item_bytes_max, cas), evictions, cas, track_sizes }
}

fn wake(shard: usize, cx: &mut Context) {
    cx.counters.count(Event::WakeSent);
    cx.notices.push(Notice::Wake(shard));
}

impl Shared {
    pub fn new(
        config: Config,
        pool: Arc<Pool>,
        accounts: Option<Arc<Accounts>>,
        host: Box<dyn Host>,
    ) -> Arc<Self> {
        let shards = pool.budget.partitions();
        let dictionaries = config.compression.then(|| Dictionaries::new(&pool));
        Arc::new(Self {
            partitions: Arc::new(RoutedPartitions::new(
                &pool,
                rules(&config),
                config.hot_copies,
                dictionaries.as_ref(),
            )),
            records_detail: AtomicBool::new(config.prefix_delimiter.is_some()),
            tenancy: Tenancy::new(&pool, &config),
            watchers: Arc::default(),
            audit: Audit::default(),
            warming: Arc::default(),
            followers: Arc::default(),
            verbosity: AtomicU8::new(config.verbosity),
            is_accepting: AtomicBool::new(true),
            balance: LoadBalance::new(shards),
            topology: OnceLock::new(),
            placed: (0..shards).map(|_| AtomicU32::new(0)).collect(),
            inboxes: (0..shards).map(|_| CachePadded::default()).collect(),
            config,
            pool,
            dictionaries,
            accounts,
            host,
        })
    }

    pub fn shards(&self) -> usize {
        self.inboxes.len()
    }

    /// Call it before the shards start.
    pub fn set_topology(&self, topology: Topology) {
        self.topology.set(topology).expect("no shard has started");
    }

    pub fn topology(&self) -> &Topology {
        self.topology.get_or_init(Topology::default)
    }

    /// The partitions, while no shard runs.
    pub fn idle_stores(&self) -> Vec<Stay<'_, RoundBatch>> {
        let enter = |partition| self.partitions.get(partition).try_enter_first(false).expect("no shard runs");
        (0..self.shards()).map(enter).collect()
    }

    /// Call it before the shards start, so that no write of a client goes unnoted. `id` is random, and above 1.
    ///
    /// Returns the machine that follows `--warm-from`, for the caller to drive.
    pub fn begin_transfers(
        &self,
        id: u64,
        restored: (Origin, Following),
        login: Option<Vec<u8>>,
        mut sink: Sink<'static>,
    ) -> Option<Follower> {
        let second = sink.now().seconds;
        let source = self.config.warm_from.as_ref();
        let follower = source.and_then(|source| {
            Follower::begin(source, login, restored, sink, (&self.warming, &self.followers))
        });
        self.followers.begin(id, restored.0, &self.pool, second);
        for mut store in self.idle_stores() {
            store.transfer().list_first_changes();
            store.transfer().track_copies(follower.as_ref().map(|_| Arc::clone(&self.warming.copies)));
        }
        follower
    }

    pub fn inbox(&self, shard: usize) -> &Inbox<Message> {
        &self.inboxes[shard]
    }

    /// For senders that are not shards. True if the shard must be woken.
    #[must_use]
    pub fn post(&self, shard: usize, message: Message) -> bool {
        self.inbox(shard).post(Envelope::new(message))
    }

    /// The same for a shard, whose driver does the waking.
    pub(super) fn send(&self, shard: usize, message: Message, cx: &mut Context) {
        if self.post(shard, message) {
            wake(shard, cx);
        }
    }

    /// Makes sure that each shard in `cx.to_nudge` starts another turn.
    pub(super) fn send_nudges(&self, cx: &mut Context) {
        while let Some(shard) = cx.to_nudge.pop() {
            if self.inbox(shard).nudge() {
                wake(shard, cx);
            }
        }
    }

    pub fn connections(&self) -> u32 {
        self.placed().sum()
    }

    /// By shard, the connections that it has been given.
    pub fn placed(&self) -> impl Iterator<Item = u32> {
        self.placed.iter().map(|count| count.load(Relaxed))
    }

    /// Counts a new connection against `shard`, or else the one that has the fewest, and names that shard.
    pub fn place_connection(&self, shard: Option<usize>) -> usize {
        let fewest =
            || self.placed().enumerate().min_by_key(|&(_, count)| count).map_or(0, |(shard, _)| shard);
        let shard = shard.unwrap_or_else(fewest);
        self.placed[shard].fetch_add(1, Relaxed);
        shard
    }

    pub fn connection_closed(&self, shard: usize) {
        self.placed[shard].fetch_sub(1, Relaxed);
    }

    /// `None` without tenants, or if it has been removed.
    pub fn tenant(&self, tenant: Tenant) -> Option<Arc<TenantState>> {
        self.tenancy.as_ref()?.directory().tenants.get(&tenant).cloned()
    }

    pub fn records_detail(&self, tenant: Tenant) -> bool {
        self.tenant(tenant).as_ref().map_or(&self.records_detail, |it| &it.records_detail).load(Relaxed)
    }

    pub fn switch_detail(&self, tenant: Tenant, is_on: bool) {
        match self.tenant(tenant) {
            Some(tenant) => tenant.records_detail.store(is_on, Relaxed),
            None if self.tenancy.is_none() => self.records_detail.store(is_on, Relaxed),
            None => {}
        }
    }

    /// All that the stats need beside the shards' reports, for a client of this tenant.
    pub fn describe(&self, tenant: Tenant, now: Now) -> ServerFacts<'_> {
        let tenants = self.tenancy.as_ref().zip(self.pool.tenants());
        ServerFacts {
            tenants: tenants.map(|(it, registry)| TenantFacts {
                directory: it.directory(),
                registry,
                pool: &self.pool,
            }),
            config: &self.config,
            process: self.host.describe(),
            now,
            shards: self.shards(),
            connections: self.connections(),
            is_accepting: self.is_accepting.load(Relaxed),
            watchers: self.watchers.count(),
            restored_items: self.warming.restored_items.load(Relaxed),
            warming: &self.warming,
            followers: self.followers.count(),
            records_detail: self.records_detail(tenant),
            verbosity: self.verbosity.load(Relaxed),
            limit_bytes: self.pool.budget.limit(),
            used_bytes: self.pool.budget.used(),
            transit_bytes: self.pool.transit.all_bytes() + self.pool.long_lines.bytes(),
            compression_bytes: self.pool.compression_bytes(),
            training_time: self.dictionaries.as_ref().map(|it| it.training_time()).unwrap_or_default(),
            curve: self.pool.curve(),
            flash: self.pool.flash().map(|flash| flash.status(now.micros)),
        }
    }
}
