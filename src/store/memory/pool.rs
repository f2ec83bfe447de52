//! All that the partitions' stores have in common.

use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::sync::{Arc, Mutex, Once, OnceLock};

use crossbeam_utils::CachePadded;

use super::backlog::CompressionBacklog;
use super::body_heap::BodyHeap;
use super::budget::Budget;
use super::flushes::{FlushState, Flushes};
use super::hasher::KeyHasher;
use super::page::Page;
use super::pages::PageBank;
use super::tenants::Tenants;
use super::transit::Transit;
use crate::base::curve::Curve;
use crate::base::operation::PAGE_BYTES;
use crate::base::tenant::{TAG_BYTES, Tenant};
use crate::store::flash::Flash;
use crate::store::mrc::Estimator;
use crate::store::policy::Balance;
use crate::sys::mapping::{address_bytes_left, system_page_bytes, writable_bytes_left};
use crate::sys::region::REGION_BYTES;

pub(super) const PAGE_COST_BYTES: usize = PAGE_BYTES + size_of::<Page>();

/// Transfers may hold one part in this many of the limit.
const TRANSIT_SHARE: usize = 4;
/// The shards count one part in this many of that on their own, and each no more than so many bytes.
const OWN_TRANSIT_SHARE: usize = 16;
const OWN_TRANSIT_BYTES_MAX: usize = 4 << 20;

/// For the batches that a transfer has on their way, and for learning a dictionary from them.
const TRANSFER_ROOM_BYTES: usize = 1536 << 10;

/// The tenants' miss-ratio curves may take one part in this many of the limit.
const CURVES_PART: usize = 32;

/// What items leave of a limit on writable memory, for the heap and for growth that cannot wait.
const HEADROOM_BYTES: usize = 8 << 20;
const HEADROOM_BYTES_PER_SHARD: usize = 1 << 20;
/// The same of a limit on address space: a flush gives a partition new arenas before the old have gone.
const SPARE_REGIONS_PER_SHARD: usize = 4;
/// For its segments, its index and its ghosts.
const FIRST_REGIONS_PER_SHARD: usize = 3;
/// A shard's thread, stack and buffers.
const SHARD_START_BYTES: usize = 8 << 20;

pub struct Pool {
    pub budget: Budget,
    /// Uploads and orphaned values, which are also charged to the budget.
    pub transit: Transit,
    /// Long lines of keys, which lie on the heap.
    pub long_lines: Transit,
    pub flushes: Arc<CachePadded<Flushes>>,
    tenants: Option<Tenants>,
    pub backlog: CompressionBacklog,
    /// Its own blocks, and its allowances.
    compression_bytes: [AtomicUsize; 2],
    /// Only ever tried: a partition that finds it taken brings its evidence the next time.
    pub(in crate::store) balance: CachePadded<Mutex<Balance>>,
    pub(in crate::store) estimator: CachePadded<Estimator>,
    /// By tenant. The lock is held for a look, or to add one.
    tenant_estimators: Mutex<Vec<Option<Arc<Estimator>>>>,
    pages: PageBank,
    body_heap: CachePadded<BodyHeap>,
    pub(in crate::store) large_pages: bool,
    pub(in crate::store) segment_bytes: usize,
    flash: OnceLock<Arc<Flash>>,
    hasher: KeyHasher,
    shortage_warning: Once,
}

/// A partition keeps up to ten segments open or spare, which must stay a small part of its memory.
fn segment_bytes(partition_bytes: usize) -> usize {
    (partition_bytes / 128).next_power_of_two().clamp(8 << 10, 64 << 10)
}

impl Pool {
    /// `seed` is that of the hash.
    pub fn new(limit: usize, shards: usize, large_pages: bool, seed: u64) -> Arc<Self> {
        Self::with_tenants(limit, shards, large_pages, seed, false)
    }

    pub fn with_tenants(
        limit: usize,
        shards: usize,
        large_pages: bool,
        seed: u64,
        has_tenants: bool,
    ) -> Arc<Self> {
        let flushes = Arc::default();
        Arc::new(Self {
            budget: Budget::new(limit, shards),
            transit: Transit::new(shards),
            long_lines: Transit::default(),
            tenants: has_tenants.then(|| Tenants::new(&flushes)),
            flushes,
            backlog: CompressionBacklog::new(shards),
            compression_bytes: Default::default(),
            balance: CachePadded::default(),
            estimator: CachePadded::new(Estimator::new(limit, shards)),
            tenant_estimators: Mutex::default(),
            pages: PageBank::new(system_page_bytes()),
            body_heap: CachePadded::default(),
            large_pages,
            segment_bytes: segment_bytes(limit / shards),
            flash: OnceLock::new(),
            hasher: KeyHasher::new(seed, shards, has_tenants),
            shortage_warning: Once::new(),
        })
    }

    /// Call it before any store is made.
    pub fn set_flash(&self, flash: Arc<Flash>) {
        self.tenants().inspect(|_| flash.share_among_tenants());
        assert!(self.flash.set(flash).is_ok(), "a pool has one flash tier");
    }

    #[inline]
    pub fn flash(&self) -> Option<&Arc<Flash>> {
        self.flash.get()
    }

    /// With them, every key that the store is given or shows is a stored key.
    #[inline]
    pub fn tenants(&self) -> Option<&Tenants> {
        self.tenants.as_ref()
    }

    /// The flushes of a tenant, or with `None` those of the whole server.
    pub fn flushes_of(&self, tenant: Option<Tenant>, second: u32) -> FlushState {
        self.tenants()
            .zip(tenant)
            .map_or_else(|| self.flushes.read(second), |(all, it)| all.flushes(it, second))
    }

    /// Drops its items in the second `at`, and forgets any flush of the same items that was pending.
    pub fn flush(&self, tenant: Option<Tenant>, at: u32, second: u32) {
        match self.tenants().zip(tenant) {
            Some((tenants, tenant)) => tenants.flush(tenant, at, second),
            None => self.flushes.request(at, second),
        }
    }

    /// Drops its items at once. A delayed flush stays due.
    pub fn empty(&self, tenant: Option<Tenant>, second: u32) {
        let pending = self.flushes_of(tenant, second).pending();
        self.flush(tenant, 0, second);
        pending.inspect(|&at| self.flush(tenant, at, second));
    }

    /// By tenant, the generation of its flushes.
    pub fn tenant_generations(&self, second: u32) -> Vec<u32> {
        let of = |tenants: &Tenants| {
            tenants.numbers().map(|it| tenants.flushes(it, second).generation()).collect()
        };
        self.tenants().map(of).unwrap_or_default()
    }

    /// What a stored key has before the key that clients know.
    #[inline]
    pub fn tag_len(&self) -> usize {
        if self.tenants.is_some() { TAG_BYTES } else { 0 }
    }

    #[inline]
    pub fn client_key<'a>(&self, stored_key: &'a [u8]) -> &'a [u8] {
        &stored_key[self.tag_len()..]
    }

    #[inline]
    pub fn hasher(&self) -> KeyHasher {
        self.hasher.clone()
    }

    pub fn transit_share(&self) -> usize {
        self.budget.limit() / TRANSIT_SHARE
    }

    /// What a shard may have in transit before it counts where all shards see it.
    pub fn own_transit_bytes_max(&self) -> usize {
        OWN_TRANSIT_BYTES_MAX.min(self.transit_share() / OWN_TRANSIT_SHARE / self.budget.partitions())
    }

    /// The most that a full cache keeps empty: the reserve, and segments that are open or spare.
    pub fn slack_bytes(&self) -> usize {
        self.budget.reserve() + self.budget.partitions() * 10 * self.segment_bytes
    }

    /// Whether `bytes` more can be stored without any eviction, if values can move to flash for them.
    pub fn has_free_room(&self, bytes: usize) -> bool {
        self.flash().is_some_and(|flash| !flash.is_full())
            || self.budget.has_room(bytes + self.budget.partitions() * 2 * self.segment_bytes)
            || self.budget.has_waste()
    }

    /// Whether a transfer can go on without waiting for compression.
    pub fn has_room_for_transfers(&self) -> bool {
        self.budget.has_room(TRANSFER_ROOM_BYTES + self.budget.partitions() * 2 * self.segment_bytes)
    }

    /// All that is charged for compression.
    pub fn compression_bytes(&self) -> usize {
        self.compression_bytes.iter().map(|bytes| bytes.load(Relaxed)).sum()
    }

    /// What dictionaries, their samples and the contexts take. The rest are *allowances*, for its code and for replies.
    pub(in crate::store) fn compression_block_bytes(&self) -> usize {
        self.compression_bytes[0].load(Relaxed)
    }

    /// One of those has changed its size.
    pub(in crate::store) fn charge_compression(&self, is_allowance: bool, old_bytes: usize, bytes: usize) {
        self.compression_bytes[usize::from(is_allowance)].fetch_add(bytes.wrapping_sub(old_bytes), Relaxed);
        if bytes > old_bytes { self.charge(bytes - old_bytes) } else { self.budget.refund(old_bytes - bytes) }
    }

    /// About how many bytes of items a full cache would hold with another `limit`, at `item_bytes` each.
    pub(in crate::store) fn capacity(&self, limit: usize, item_bytes: usize) -> usize {
        /// A place in the index, and a ghost.
        const ITEM_OVERHEAD_BYTES: f64 = 13.0;
        let (shards, item_bytes) = (self.budget.partitions(), item_bytes as f64);
        let segment_bytes = segment_bytes(limit / shards);
        // Spare and open segments, and the part of the index that even an empty partition has.
        let slack = self.budget.reserve_of(limit) + shards * (4 * segment_bytes + (16 << 10));
        // Half a record is lost at the end of each segment.
        let inline = item_bytes.min(PAGE_BYTES as f64);
        let cost = item_bytes + ITEM_OVERHEAD_BYTES + inline * inline / (2 * segment_bytes) as f64;
        (limit.saturating_sub(slack) as f64 * item_bytes / cost) as usize
    }

    /// Lets the miss-ratio curve take in the samples that partitions have left for it.
    #[inline]
    pub fn update_curve(&self) {
        self.estimator.update(self.budget.limit(), |limit, item_bytes| self.capacity(limit, item_bytes));
    }

    pub fn curve(&self) -> Curve {
        self.estimator.curve(self.budget.limit())
    }

    /// Around what the tenant holds, as if it had that memory to itself.
    pub fn tenant_curve(&self, tenant: Tenant) -> Curve {
        let limit = self.tenants().map_or(0, |tenants| tenants.curve_limit(tenant));
        let unknown = Curve { limits: Curve::limits_around(limit), miss_ratios: None, samples: 0 };
        self.tenant_estimator(tenant, false).map_or(unknown, |estimator| estimator.curve(limit))
    }

    /// It `may_add` one for a tenant that has items, if there is room. That of a removed tenant is freed.
    pub(in crate::store) fn tenant_estimator(&self, tenant: Tenant, may_add: bool) -> Option<Arc<Estimator>> {
        let (tenants, bytes) = (self.tenants()?, Estimator::bytes(0));
        let mut all = self.tenant_estimators.lock().expect("a panic aborts the process");
        if tenants.quota(tenant).max_bytes == Some(0) {
            all.get_mut(tenant.index())?.take().inspect(|_| self.budget.refund(bytes));
        } else if may_add
            && all.get(tenant.index()).is_none_or(Option::is_none)
            && tenants.held(tenant).items > 0
            && all.iter().flatten().count() * bytes < self.budget.limit() / CURVES_PART
        {
            let len = all.len().max(tenant.index() + 1);
            all.resize(len, None);
            all[tenant.index()] = Some(Arc::new(Estimator::new(0, 1)));
            self.charge(bytes);
        }
        all.get(tenant.index())?.clone()
    }

    /// Pages that no value uses and that the system has not been given back yet.
    pub fn idle_bytes(&self) -> usize {
        self.pages.idle_bytes()
    }

    /// Gives a bundle of unused pages back to the system, if more than `kept_bytes` are resident.
    pub fn release_idle(&self, kept_bytes: usize) -> bool {
        self.idle_bytes() + self.pages.stranded_bytes() > kept_bytes
            && self.pages.release(usize::MAX, &self.budget)
    }

    /// Call it before the shards start. The error says which limit is too low for them, and by how much.
    pub fn check_system_limits(&self) -> Result<(), String> {
        let shards = self.budget.partitions();
        let writable = self.headroom_bytes() + shards * SHARD_START_BYTES;
        let address = writable + shards * (FIRST_REGIONS_PER_SHARD + SPARE_REGIONS_PER_SHARD) * REGION_BYTES;
        for (flag, needed, left) in
            [('d', writable, writable_bytes_left()), ('v', address, address_bytes_left())]
        {
            if left < needed {
                let mib = (needed - left).div_ceil(1 << 20);
                return Err(format!("-t {shards} needs {mib} MiB more than `ulimit -{flag}` allows"));
            }
        }
        Ok(())
    }

    /// Whether there may be idle pages that recent values have not needed.
    pub(in crate::store) fn has_surplus(&self, second: u32) -> bool {
        self.idle_bytes() > self.budget.reserve() && self.pages.has_surplus(second)
    }

    /// Gives a few of them back.
    pub(in crate::store) fn release_surplus(&self, second: u32) {
        self.pages.release_surplus(second, &self.budget);
    }

    /// Whether the system would still give the headroom after `bytes` more.
    pub(super) fn has_headroom(&self, bytes: usize) -> bool {
        writable_bytes_left() >= bytes + self.headroom_bytes()
    }

    pub(super) fn has_address_space(&self, bytes: usize) -> bool {
        address_bytes_left() >= bytes + self.budget.partitions() * SPARE_REGIONS_PER_SHARD * REGION_BYTES
    }

    fn headroom_bytes(&self) -> usize {
        HEADROOM_BYTES + self.budget.partitions() * HEADROOM_BYTES_PER_SHARD
    }

    pub(super) fn warn_of_shortage(&self) {
        self.shortage_warning.call_once(|| {
            ::log::warn!(
                "the system refuses more memory with {} MiB in the cache, which will stay below -m: \
                 lower -m, or look at `ulimit -d`, `ulimit -v` and vm.overcommit_memory",
                self.budget.used() >> 20
            );
        });
    }

    /// The system runs short. The limit comes down to what is in use, so that evicting supplies the rest.
    pub(super) fn stop_growing(&self) {
        self.warn_of_shortage();
        let in_use = self.budget.used().max(self.headroom_bytes());
        self.budget.set_limit(in_use.min(self.budget.limit()));
    }

    /// Charges and appends `count` pages, whether or not the budget has room. False if the system refuses.
    pub(super) fn take_pages(&self, count: usize, into: &mut Vec<Page>) -> bool {
        self.budget.charge(count * PAGE_COST_BYTES);
        self.take_charged_pages(count, into)
    }

    /// The same, unless it would pass the limit.
    pub(super) fn try_take_pages(&self, count: usize, into: &mut Vec<Page>) -> bool {
        self.budget.try_charge(count * PAGE_COST_BYTES) && self.take_charged_pages(count, into)
    }

    /// Charges what so many bodies take besides their pages.
    pub(super) fn add_bodies(&self, bodies: usize) {
        self.body_heap.add(bodies, &self.budget);
    }

    /// Refunds the pages, and so many `bodies` with them.
    pub(super) fn give_back_pages(&self, pages: Vec<Page>, bodies: usize) {
        let cost = pages.len() * PAGE_COST_BYTES;
        self.pages.give_back(pages);
        self.budget.refund(cost);
        self.body_heap.remove(bodies, &self.budget);
    }

    fn take_charged_pages(&self, count: usize, into: &mut Vec<Page>) -> bool {
        let len = into.len();
        loop {
            self.pages.take(len + count - into.len(), into, &self.budget);
            if into.len() == len + count {
                return true;
            }
            let bytes = self.pages.next_mapping_bytes();
            if self.has_headroom(bytes) && self.has_address_space(bytes) && self.pages.map(bytes) {
                continue;
            }
            self.stop_growing();
            // Half of the headroom stays for the heap.
            if writable_bytes_left() < self.headroom_bytes() / 2 || !self.pages.map(0) {
                self.pages.give_back(into.split_off(len));
                self.budget.refund(count * PAGE_COST_BYTES);
                return false;
            }
        }
    }

    /// Charges memory that is not made of pages. Idle pages count as free, so some may have to go.
    pub(super) fn charge(&self, bytes: usize) {
        self.budget.charge(bytes);
        let mut excess =
            (self.budget.used() + self.idle_bytes()).saturating_sub(self.budget.limit()).min(bytes);
        while excess > 0 && self.pages.release(excess, &self.budget) {
            excess = excess.saturating_sub(512 << 10);
        }
    }
}
