//! The ways into one partition, and what can be done without entering.

use std::collections::VecDeque;
use std::hint;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use crossbeam_utils::CachePadded;

use super::stay::{Contended, Held, Stay};
use crate::store::{HotTable, IndexHint, Store};
use crate::sys::inbox::{Envelope, Inbox};
use crate::sys::latch::Latch;
use crate::sys::preemption;

/// `M` is what its channel carries.
pub struct Partition<M: Send> {
    contended: CachePadded<Contended<M>>,
    index_hint: Arc<IndexHint>,
    hot_table: Option<Arc<HotTable>>,
}

impl<M: Send> Partition<M> {
    pub fn new(mut store: Store, shares_hot_items: bool) -> Self {
        Self {
            index_hint: store.index_hint(),
            hot_table: shares_hot_items.then(|| store.share_hot_items()),
            contended: CachePadded::new(Contended {
                requests: AtomicU64::new(0),
                latch: Latch::new(Held { store, backlog: VecDeque::new() }),
                channel: Inbox::default(),
            }),
        }
    }

    #[inline(always)]
    pub fn latch(&self) -> &Latch<Held<M>> {
        &self.contended.latch
    }

    /// The requests that have run inside it. Reads from its table of hot items are not among them.
    pub fn requests(&self) -> u64 {
        self.contended.requests.load(Relaxed)
    }

    #[inline(always)]
    pub fn hot_table(&self) -> Option<&HotTable> {
        self.hot_table.as_deref()
    }

    /// Whether its hot table probably has the key.
    #[inline(always)]
    pub fn may_publish(&self, hash: u64) -> bool {
        self.hot_table().is_some_and(|table| table.locate(hash).is_some())
    }

    /// Starts loading the key's place in the index.
    #[inline(always)]
    pub fn prefetch_index(&self, hash: u64) {
        self.index_hint.prefetch(hash);
    }

    /// Fails if it is held, or reserved for its owner.
    #[inline(always)]
    pub fn try_enter(&self) -> Option<Stay<'_, M>> {
        self.latch().try_enter().map(|guard| Stay::new(&self.contended, guard))
    }

    /// Fails only if it is held. With `reserves`, a failure keeps all other threads out until the next try.
    pub fn try_enter_first(&self, reserves: bool) -> Option<Stay<'_, M>> {
        self.latch().try_enter_first(reserves).map(|guard| Stay::new(&self.contended, guard))
    }

    /// Tries for `spins`, and up to `periods` times as long while requests go on running inside.
    #[cold]
    pub fn spin(&self, spins: u32, periods: u32) -> Option<Stay<'_, M>> {
        for _ in 0..periods {
            let requests = self.requests();
            for _ in 0..spins {
                hint::spin_loop();
                if let Some(stay) = self.latch().looks_free().then(|| self.try_enter()).flatten() {
                    return Some(stay);
                }
            }
            if self.requests() == requests {
                break;
            }
        }
        None
    }

    /// The sender must then try to enter, in case the holder has left.
    pub fn post(&self, mail: Envelope<M>) {
        _ = self.contended.channel.post(mail);
        preemption::point();
        self.latch().announce_mail();
        preemption::point();
    }
}
