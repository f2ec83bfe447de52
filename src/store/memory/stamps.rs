//! How a partition revokes the copies it has lent without sending a message.
//!
//! A copy carries the value that its key's stamp had when it was lent, and is good while the stamp
//! keeps that value. Whoever changes a lent item bumps the stamp first.
//!
//! Accesses are sequentially consistent: a client may learn of a change over the network, which the
//! memory model does not see, and its next read on any shard must find the stamp bumped.

use crate::sync::atomic::{AtomicU64, Ordering::SeqCst};

/// Keys that share a stamp revoke each other's copies, which costs only a new loan.
pub const STAMPS_PER_SHARD: usize = 1024;

pub struct Stamps(Box<[AtomicU64]>);

impl Stamps {
    pub fn new(count: usize) -> Self {
        assert!(count.is_power_of_two(), "stamps are found by masking");
        Self((0..count).map(|_| AtomicU64::new(0)).collect())
    }

    #[inline]
    fn stamp(&self, hash: u64) -> &AtomicU64 {
        &self.0[hash as usize & (self.0.len() - 1)]
    }

    #[inline]
    pub fn read(&self, hash: u64) -> u64 {
        self.stamp(hash).load(SeqCst)
    }

    pub fn revoke(&self, hash: u64) {
        self.stamp(hash).fetch_add(1, SeqCst);
    }
}
