//! Short-lived copies of the hot items of other partitions, so that reads of one key do not all meet
//! at one latch.
//!
//! A copy answers reads while its stamp and the generation of flushes are unchanged, for the rest of
//! the second in which it was lent. Borrowing it again each second tells the partition that the item
//! is in use.

use std::sync::Arc;

use crate::base::operation::{Item, Key};
use crate::store::{Pool, Store};

/// Key and value. Larger items cost far more to send than to look up.
const COPY_BYTES_MAX: usize = 1024;
const ALL_COPIES_BYTES_MAX: usize = 384 << 10;
const SLOTS: usize = 2048;

/// A slot's heat rises with each read of its key and falls with each read of another.
const HEAT_TO_BORROW: u8 = 4;
const HEAT_AFTER_ASKING: u8 = 2;
const HEAT_MAX: u8 = 8;

/// An item apart from its bytes, and how long a copy of it is good.
#[derive(Clone, Copy, Default)]
pub struct Loan {
    hash: u64,
    stamp: u64,
    cas: u64,
    flags: u32,
    expiry: u32,
    size: u32,
    second: u32,
    generation: u32,
    key_len: u8,
}

impl Loan {
    /// Returns the loan and the item's value, if it is small and in no special state.
    pub fn take<'a>(store: &'a mut Store, key: Key) -> Option<(Self, &'a [u8])> {
        let (second, generation) = (store.now().seconds, store.generation());
        let (item, stamp) = store.lend(key, COPY_BYTES_MAX - key.bytes.len())?;
        let (Item { cas, flags, expiry, size, .. }, key_len) = (item, key.bytes.len() as u8);
        Some((
            Self { hash: key.hash, stamp, cas, flags, expiry, size, second, generation, key_len },
            item.inline,
        ))
    }
}

/// Small, so that reads of cold keys touch nothing else.
#[derive(Clone, Copy, Default)]
struct Gauge {
    tag: u16,
    heat: u8,
    has_copy: bool,
}

#[derive(Clone, Default)]
struct Replica {
    loan: Loan,
    key_and_value: Vec<u8>,
}

pub enum Lookup<'a> {
    Hit(Item<'a>),
    Miss { wants_loan: bool },
}

pub struct Copies {
    pool: Arc<Pool>,
    gauges: Box<[Gauge; SLOTS]>,
    /// Empty until the first loan.
    replicas: Vec<Replica>,
    held_bytes: usize,
}

#[inline(always)]
fn locate(hash: u64) -> (usize, u16) {
    (hash as usize % SLOTS, (hash >> 16) as u16)
}

impl Copies {
    pub fn new(pool: &Arc<Pool>) -> Self {
        let gauges = Box::new([Gauge::default(); SLOTS]);
        Self { pool: Arc::clone(pool), gauges, replicas: Vec::new(), held_bytes: 0 }
    }

    /// Notes a read that is going to run, and says whether `look_up` is worth calling when its turn comes.
    #[inline(always)]
    pub fn note_read(&mut self, hash: u64) -> bool {
        let (slot, tag) = locate(hash);
        let gauge = &mut self.gauges[slot];
        if gauge.tag != tag {
            *gauge = if gauge.heat > 1 {
                Gauge { heat: gauge.heat - 1, ..*gauge }
            } else {
                Gauge { tag, heat: 1, has_copy: false }
            };
            return false;
        }
        gauge.heat = HEAT_MAX.min(gauge.heat + 1);
        gauge.has_copy || gauge.heat >= HEAT_TO_BORROW
    }

    /// A hit is the moment at which the read takes effect.
    pub fn look_up(&mut self, key: Key, partition: usize, second: u32) -> Lookup<'_> {
        let (slot, tag) = locate(key.hash);
        let gauge = &mut self.gauges[slot];
        if gauge.tag == tag && gauge.has_copy {
            let Replica { loan, key_and_value } = &self.replicas[slot];
            let (lent_key, inline) = key_and_value.split_at(loan.key_len.into());
            if loan.second == second
                && loan.stamp == self.pool.stamps(partition).read(key.hash)
                && loan.generation == self.pool.flushes.read(second).generation()
                && lent_key == key.bytes
            {
                let (Loan { cas, flags, expiry, size, .. }, value_len) = (*loan, inline.len() as u32);
                let item = Item { inline, value_len, flags, cas, expiry, size, ..Item::default() };
                return Lookup::Hit(Item { last_access: second, fetched: true, ..item });
            }
            gauge.has_copy = false;
        }
        let wants_loan = gauge.tag == tag && gauge.heat >= HEAT_TO_BORROW;
        if wants_loan {
            gauge.heat = HEAT_AFTER_ASKING;
        }
        Lookup::Miss { wants_loan }
    }

    pub fn install(&mut self, loan: &Loan, key: &[u8], value: &[u8]) {
        let (slot, tag) = locate(loan.hash);
        if self.gauges[slot].tag != tag {
            return;
        }
        self.replicas.resize_with(SLOTS, Replica::default);
        let (replica, len) = (&mut self.replicas[slot], key.len() + value.len());
        if self.held_bytes + len.saturating_sub(replica.key_and_value.capacity()) <= ALL_COPIES_BYTES_MAX {
            self.held_bytes -= replica.key_and_value.capacity();
            replica.key_and_value.clear();
            replica.key_and_value.reserve_exact(len);
            replica.key_and_value.extend_from_slice(key);
            replica.key_and_value.extend_from_slice(value);
            self.held_bytes += replica.key_and_value.capacity();
            replica.loan = *loan;
            self.gauges[slot].has_copy = true;
        }
    }

    /// Frees the copies that were not borrowed again lately.
    pub fn drop_cold(&mut self, second: u32) {
        if self.held_bytes == 0 {
            return;
        }
        for (replica, gauge) in self.replicas.iter_mut().zip(self.gauges.iter_mut()) {
            if replica.loan.second + 2 < second {
                self.held_bytes -= std::mem::take(&mut replica.key_and_value).capacity();
                gauge.has_copy = false;
            }
        }
    }
}
