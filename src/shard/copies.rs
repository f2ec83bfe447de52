//! Short-lived copies of the hot items that other shards own.
//!
//! A copy answers plain reads while its stamp is unchanged, for the rest of the second in which it
//! was lent. Borrowing it again each second is what tells the owner that the item is in use.

use crate::base::operation::Item;
use crate::store::Pool;

/// Key and value. Larger items cost far more to send than to forward.
pub const COPY_BYTES_MAX: usize = 1024;
const ALL_COPIES_BYTES_MAX: usize = 384 << 10;
const SLOTS: usize = 2048;

/// A slot's heat rises with each read of its key and falls with each read of another.
const HEAT_TO_BORROW: u8 = 4;
const HEAT_AFTER_ASKING: u8 = 2;
const HEAT_MAX: u8 = 8;

#[derive(Clone, Copy, Default)]
pub struct Loan {
    hash: u64,
    stamp: u64,
    cas: u64,
    flags: u32,
    expiry: u32,
    size: u32,
    second: u32,
    key_len: u8,
}

impl Loan {
    pub fn new(hash: u64, key_len: usize, item: &Item, stamp: u64, second: u32) -> Self {
        let Item { cas, flags, expiry, size, .. } = *item;
        Self { hash, stamp, cas, flags, expiry, size, second, key_len: key_len as u8 }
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

#[derive(Clone, Copy)]
pub enum Lookup {
    Hit(u16),
    Miss { wants_loan: bool },
}

pub struct Copies {
    gauges: Box<[Gauge; SLOTS]>,
    /// Empty until the first loan.
    replicas: Vec<Replica>,
    held_bytes: usize,
}

fn locate(hash: u64) -> (usize, u16) {
    (hash as usize % SLOTS, (hash >> 16) as u16)
}

impl Copies {
    pub fn new() -> Self {
        Self { gauges: Box::new([Gauge::default(); SLOTS]), replicas: Vec::new(), held_bytes: 0 }
    }

    /// A hit is the moment at which the read takes effect. Its slot stays as it is until `install`.
    #[inline]
    pub fn look_up(&mut self, key: &[u8], hash: u64, owner: usize, pool: &Pool, second: u32) -> Lookup {
        let (slot, tag) = locate(hash);
        let gauge = &mut self.gauges[slot];
        if gauge.tag != tag {
            *gauge = if gauge.heat > 1 {
                Gauge { heat: gauge.heat - 1, ..*gauge }
            } else {
                Gauge { tag, heat: 1, has_copy: false }
            };
            return Lookup::Miss { wants_loan: false };
        }
        gauge.heat = HEAT_MAX.min(gauge.heat + 1);
        if gauge.has_copy {
            let Replica { loan, key_and_value } = &self.replicas[slot];
            if loan.second == second
                && loan.stamp == pool.stamps(owner).read(hash)
                && key_and_value[..loan.key_len.into()] == *key
            {
                return Lookup::Hit(slot as u16);
            }
            gauge.has_copy = false;
        }
        let wants_loan = gauge.heat >= HEAT_TO_BORROW;
        if wants_loan {
            gauge.heat = HEAT_AFTER_ASKING;
        }
        Lookup::Miss { wants_loan }
    }

    #[inline]
    pub fn item(&self, slot: u16) -> Item<'_> {
        let Replica { loan, key_and_value } = &self.replicas[usize::from(slot)];
        let inline = &key_and_value[loan.key_len.into()..];
        let Loan { cas, flags, expiry, size, second, .. } = *loan;
        let value_len = inline.len() as u32;
        Item {
            inline,
            value_len,
            flags,
            cas,
            expiry,
            last_access: second,
            size,
            fetched: true,
            ..Item::default()
        }
    }

    pub fn install(&mut self, loan: &Loan, key_and_value: &[u8]) {
        let (slot, tag) = locate(loan.hash);
        if self.gauges[slot].tag != tag {
            return;
        }
        self.replicas.resize_with(SLOTS, Replica::default);
        let replica = &mut self.replicas[slot];
        let growth = key_and_value.len().saturating_sub(replica.key_and_value.capacity());
        if self.held_bytes + growth <= ALL_COPIES_BYTES_MAX {
            self.held_bytes -= replica.key_and_value.capacity();
            replica.key_and_value.clear();
            replica.key_and_value.reserve_exact(key_and_value.len());
            replica.key_and_value.extend_from_slice(key_and_value);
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
