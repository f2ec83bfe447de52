//! `stats detail`: reads, hits, writes and deletes by the part of the key before a delimiter.

use std::collections::{BTreeMap, BTreeSet};

use super::escape::escape;
use crate::base::operation::{Op, Outcome};
use crate::base::tenant::Tenant;

/// Prefixes beyond these go uncounted, so that clients cannot grow the table without bound.
const PREFIXES_PER_SHARD_MAX: usize = 4096;
/// A tenant may have so many whatever the others have.
const PREFIXES_PER_TENANT_MIN: usize = 32;

/// One tenant's.
#[derive(Clone, Default)]
pub struct Detail(BTreeMap<Box<[u8]>, [u64; 4]>);

impl Detail {
    pub fn merge(&mut self, other: Self) {
        for (prefix, counted) in other.0 {
            add(self.0.entry(prefix).or_default(), counted);
        }
    }

    pub fn dump(&self) -> String {
        let line = |(prefix, [get, hit, set, del]): (&[u8], [u64; 4])| {
            format!("PREFIX {} get {get} hit {hit} set {set} del {del}\r\n", escape(prefix))
        };
        self.0.iter().map(|(prefix, counts)| line((prefix, *counts))).chain(["END\r\n".to_owned()]).collect()
    }
}

/// One shard's, for all tenants.
pub struct DetailRecorder {
    delimiter: u8,
    is_on: bool,
    /// The tenants for which it is the other way round.
    exceptions: BTreeSet<Tenant>,
    details: BTreeMap<Tenant, Detail>,
    prefixes: usize,
}

impl DetailRecorder {
    pub fn new(delimiter: u8, is_on: bool) -> Self {
        Self { delimiter, is_on, exceptions: BTreeSet::new(), details: BTreeMap::new(), prefixes: 0 }
    }

    /// `None` on a server without tenants.
    pub fn switch(&mut self, tenant: Option<Tenant>, is_on: bool) {
        match tenant {
            None => self.is_on = is_on,
            Some(tenant) if is_on == self.is_on => _ = self.exceptions.remove(&tenant),
            Some(tenant) => _ = self.exceptions.insert(tenant),
        }
    }

    pub fn is_on_for_any(&self) -> bool {
        self.is_on || !self.exceptions.is_empty()
    }

    #[cold]
    pub fn record(&mut self, tenant: Tenant, key: &[u8], op: &Op, outcome: &Outcome) {
        let counted = match op {
            _ if self.is_on == self.exceptions.contains(&tenant) => return,
            Op::Get | Op::Touch(_) | Op::Fetch(_) => [1, matches!(outcome, Outcome::Found(_)).into(), 0, 0],
            Op::Write(_) | Op::Refuse { .. } => [0, 0, 1, 0],
            Op::Delete(_) => [0, 0, 0, 1],
            Op::Count(_) | Op::Inspect => return,
        };
        let Some(prefix) = memchr::memchr(self.delimiter, key).map(|end| &key[..end]) else { return };
        let Detail(own) = self.details.entry(tenant).or_default();
        if let Some(counts) = own.get_mut(prefix) {
            add(counts, counted);
        } else if self.prefixes < PREFIXES_PER_SHARD_MAX || own.len() < PREFIXES_PER_TENANT_MIN {
            own.insert(prefix.into(), counted);
            self.prefixes += 1;
        }
    }

    pub fn of(&self, tenant: Tenant) -> Detail {
        self.details.get(&tenant).cloned().unwrap_or_default()
    }

    pub fn clear(&mut self, tenant: Tenant) {
        self.prefixes -= self.details.remove(&tenant).map_or(0, |detail| detail.0.len());
    }

    pub fn forget(&mut self, tenant: Tenant) {
        self.clear(tenant);
        self.exceptions.remove(&tenant);
    }
}

fn add(sums: &mut [u64; 4], counted: [u64; 4]) {
    sums.iter_mut().zip(counted).for_each(|(sum, count)| *sum += count);
}
