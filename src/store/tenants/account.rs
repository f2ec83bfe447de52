//! What one tenant holds in one partition, and how that stands to its quota.

use super::hand::Hand;
use super::segments::Watermark;
use crate::base::holdings::{Holdings, Queue, RemovalCounts};
use crate::base::operation::ValueForm;
use crate::base::tenant::Tenant;
use crate::store::item_counts::ItemCounts;
use crate::store::memory::pool::Pool;
use crate::store::memory::tenants::{HeldTotals, Tenants};

/// Its place in the index also counts against a quota, or reservations of tiny items could outgrow the memory.
pub const ITEM_OVERHEAD_BYTES: usize = 12;
/// A partition tells the others of a tenant's bytes in steps. All steps together are one part in this many of
/// the tenant's quota, and one is at most so large.
const STEPS_PART: usize = 128;
const STEP_BYTES_MAX: usize = 16 << 10;
/// Reservations together hold for this many eighths of the usable memory. The rest is for garbage and ghosts.
const RESERVED_EIGHTHS_MAX: usize = 7;

/// An item, as far as the books go.
#[derive(Clone, Copy)]
pub struct LedgerEntry {
    pub tenant: Tenant,
    pub size: u32,
    pub plain_size: u32,
    pub form: ValueForm,
    pub flash_len: u32,
}

/// The items that have not been flushed.
#[derive(Default)]
struct Held {
    items: usize,
    bytes: usize,
    flash_items: usize,
    flash_bytes: usize,
    stub_bytes: usize,
    compressed_items: usize,
    counts: ItemCounts,
}

#[derive(Default)]
pub struct Account {
    tenant: Tenant,
    held: Held,
    /// What it has added to the tenant's totals: never more bytes than it holds.
    told: HeldTotals,
    step_bytes: usize,
    reserved_bytes: usize,
    max_bytes: usize,
    /// The most that all partitions together may not have told.
    untold_bytes_max: usize,
    partitions: usize,
    /// That of the tenant's flushes, the log's end at the last one, and how many items below that are left.
    pub(super) generation: u32,
    pub(super) watermark: Watermark,
    pub(super) flushed_items: usize,
    pub removed: RemovalCounts,
    /// In the queue of reserved items, if the tenant may have any there.
    pub reserved_hand: Option<Hand>,
    /// For keeping to the maximum.
    pub hand: Hand,
    /// After that has found nothing to remove: until when it rests, unless the account grows past these bytes.
    rest: (u32, usize),
}

impl Account {
    pub(super) fn new(tenant: Tenant, pool: &Pool, track_sizes: bool, second: u32) -> Self {
        let held = Held { counts: ItemCounts::new(track_sizes), ..Held::default() };
        let generation = registry(pool).flushes(tenant, second).generation();
        let mut account = Self { tenant, held, generation, ..Self::default() };
        account.follow_quota(pool);
        account
    }

    pub(super) fn follow_quota(&mut self, pool: &Pool) {
        let (quota, all_reserved) = (registry(pool).quota(self.tenant), registry(pool).reserved_bytes());
        let usable = reservable_bytes(pool);
        self.reserved_bytes =
            (quota.reserved_bytes as f64 * (usable as f64 / all_reserved as f64).min(1.0)) as usize;
        (self.max_bytes, self.partitions) = (quota.max_bytes.unwrap_or(usize::MAX), pool.budget.partitions());
        let least = if self.reserved_bytes > 0 { self.reserved_bytes } else { self.max_bytes };
        self.step_bytes = STEP_BYTES_MAX.min(least / self.partitions / STEPS_PART);
        self.untold_bytes_max = 2 * self.step_bytes * self.partitions;
        self.tell(registry(pool));
    }

    fn charged_bytes(&self) -> usize {
        self.held.bytes + self.held.items * ITEM_OVERHEAD_BYTES
    }

    /// `change` is 1 or -1.
    #[inline]
    pub(super) fn count(&mut self, entry: LedgerEntry, change: isize, pool: &Pool) {
        let add = |sum: &mut usize, amount: u32| *sum = sum.wrapping_add_signed(change * amount as isize);
        let held = &mut self.held;
        held.counts.count(entry.plain_size, entry.size, change as i64);
        add(&mut held.items, 1);
        add(&mut held.bytes, entry.size);
        if entry.form == ValueForm::Compressed {
            add(&mut held.compressed_items, 1);
        } else if entry.form == ValueForm::OnFlash {
            add(&mut held.flash_items, 1);
            add(&mut held.stub_bytes, entry.size);
            add(&mut held.flash_bytes, entry.flash_len);
            registry(pool).add_flash_bytes(self.tenant, change * entry.flash_len as isize);
        }
        if self.charged_bytes().wrapping_sub(self.told.bytes) > 2 * self.step_bytes {
            self.tell(registry(pool));
        }
    }

    #[cold]
    fn tell(&mut self, tenants: &Tenants) {
        let bytes = self.charged_bytes().saturating_sub(self.step_bytes);
        // The items of those bytes, so that the mean size is right.
        let items =
            (self.held.items as f64 * bytes as f64 / self.charged_bytes().max(1) as f64).ceil() as usize;
        let told = HeldTotals { bytes, items, saved_bytes: self.held.counts.saved_bytes() as usize };
        if told != self.told {
            tenants.replace_held(self.tenant, std::mem::replace(&mut self.told, told), told);
        }
    }

    /// Takes all items off the books, and says how many they were.
    pub(super) fn write_off(&mut self, tenants: &Tenants) -> usize {
        let counts = self.held.counts.emptied();
        let held = std::mem::replace(&mut self.held, Held { counts, ..Held::default() });
        tenants.add_flash_bytes(self.tenant, -(held.flash_bytes as isize));
        self.tell(tenants);
        self.reserved_hand = None;
        held.items
    }

    /// Whether an item must stay that eviction has chosen. While older ones are kept so, those go first.
    pub fn spares(&self, tenants: &Tenants) -> bool {
        self.reserved_hand.is_some() || self.is_within_reservation(tenants)
    }

    pub fn is_within_reservation(&self, tenants: &Tenants) -> bool {
        self.reserved_bytes > 0 && tenants.bytes(self.tenant) <= self.reserved_bytes
    }

    /// Keys spread evenly, so a partition that has much less than the others is not the one to give.
    fn has_its_part(&self, tenants: &Tenants) -> bool {
        let bytes = tenants.bytes(self.tenant);
        self.held.items > 0 && self.charged_bytes() * self.partitions >= bytes - bytes / 8
    }

    /// Whether some of the items that its reservation has kept are beyond that now.
    pub fn has_surplus(&self, tenants: &Tenants) -> bool {
        let is_far_above = || tenants.bytes(self.tenant) > self.reserved_bytes + self.reserved_bytes / 8;
        self.reserved_hand.is_some()
            && !self.is_within_reservation(tenants)
            && (self.has_its_part(tenants) || is_far_above())
    }

    #[inline(always)]
    pub fn has_max(&self) -> bool {
        self.max_bytes != usize::MAX
    }

    /// By how much the tenant may be past its maximum, with `more_bytes` and all that has not been told.
    #[inline]
    pub fn excess(&self, more_bytes: usize, tenants: &Tenants) -> usize {
        (tenants.bytes(self.tenant) + self.untold_bytes_max + more_bytes).saturating_sub(self.max_bytes)
    }

    /// Whether this partition should remove some of its items for the maximum's sake.
    #[inline]
    pub fn must_shrink(&self, tenants: &Tenants) -> bool {
        self.excess(0, tenants) > 0
            && (self.has_its_part(tenants) || self.held.items > 0 && self.is_far_over(tenants))
    }

    pub fn rest_until(&mut self, second: u32) {
        self.rest = (second, self.held.bytes + self.max_bytes / 64 / self.partitions);
    }

    pub fn is_resting(&self, second: u32) -> bool {
        second < self.rest.0 && self.held.bytes <= self.rest.1
    }

    /// Whether writes have outrun that.
    pub fn is_far_over(&self, tenants: &Tenants) -> bool {
        self.excess(0, tenants) > self.max_bytes / 32
    }

    pub fn is_mostly_stubs(&self) -> bool {
        2 * self.held.stub_bytes > self.held.bytes
    }

    pub fn generation(&self) -> u32 {
        self.generation
    }

    pub fn bytes(&self) -> usize {
        self.held.bytes
    }

    pub fn items(&self) -> usize {
        self.held.items
    }

    pub fn keep_reserved(&mut self) {
        self.reserved_hand.get_or_insert_with(|| Hand::new(Queue::Reserved));
    }

    pub fn holdings(&self, with_sizes: bool) -> Holdings {
        Holdings {
            flash_items: self.held.flash_items as u64,
            compressed_items: self.held.compressed_items as u64,
            removed: self.removed,
            ..self.held.counts.holdings(with_sizes)
        }
    }
}

/// What items can be sure to fit in, as quotas count them.
pub fn reservable_bytes(pool: &Pool) -> usize {
    pool.budget.limit().saturating_sub(pool.slack_bytes()) / 8 * RESERVED_EIGHTHS_MAX
}

#[inline(always)]
pub(super) fn registry(pool: &Pool) -> &Tenants {
    pool.tenants().expect("only a server with tenants keeps accounts")
}
