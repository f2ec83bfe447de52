//! Turns another process's stored keys into this one's. A tenant has the same name in both, and another number.
//!
//! A process without tenants counts as having `default` alone, with keys that have no tag.

use std::collections::HashMap;

use super::formats::tenants::TenantEntry;
use crate::base::operation::KEY_BYTES_MAX;
use crate::base::tenant::{self, StoredKeyBuffer, TAG_BYTES, Tenant};
use crate::store::Pool;

#[derive(Clone)]
pub struct KeyMap {
    they_have_tags: bool,
    we_have_tags: bool,
    /// By their number, and by ours. `None` is a tenant that the other lacks.
    ours: Vec<Option<Tenant>>,
    theirs: Vec<Option<Tenant>>,
}

fn set(map: &mut Vec<Option<Tenant>>, from: Tenant, to: Tenant) {
    map.resize(map.len().max(from.index() + 1), None);
    map[from.index()] = Some(to);
}

impl KeyMap {
    /// `table` is theirs, and empty if they have no tenants.
    pub fn new(table: &[TenantEntry], pool: &Pool) -> Self {
        let names = pool.tenants().map(|tenants| tenants.names()).unwrap_or_default();
        let numbers: HashMap<&str, Tenant> = names.iter().map(|(number, name)| (&**name, *number)).collect();
        let (mut ours, mut theirs) = (vec![Some(Tenant::DEFAULT)], vec![Some(Tenant::DEFAULT)]);
        for entry in table {
            if let Some(&own) = numbers.get(&*entry.name) {
                set(&mut ours, entry.number, own);
                set(&mut theirs, own, entry.number);
            }
        }
        Self { they_have_tags: !table.is_empty(), we_have_tags: pool.tenants().is_some(), ours, theirs }
    }

    pub fn they_have_tenants(&self) -> bool {
        self.they_have_tags
    }

    pub fn ours(&self, theirs: Tenant) -> Option<Tenant> {
        *self.ours.get(theirs.index())?
    }

    pub fn theirs(&self, ours: Tenant) -> Option<Tenant> {
        *self.theirs.get(ours.index())?
    }

    /// Our tenants that they have too.
    pub fn common(&self) -> impl Iterator<Item = Tenant> {
        self.ours.iter().flatten().copied()
    }

    /// Whether they could have stored it.
    #[inline]
    pub fn is_key(&self, their_key: &[u8]) -> bool {
        (1..=KEY_BYTES_MAX).contains(&their_key.len().wrapping_sub(self.their_tag_len()))
    }

    pub fn is_prefix(&self, their_prefix: &[u8]) -> bool {
        their_prefix.len() == self.their_tag_len() || self.is_key(their_prefix)
    }

    #[inline]
    fn their_tag_len(&self) -> usize {
        if self.they_have_tags { TAG_BYTES } else { 0 }
    }

    /// Their tenant of a key or a prefix of theirs, and what clients know of that.
    #[inline]
    pub fn split<'a>(&self, their_key: &'a [u8]) -> (Tenant, &'a [u8]) {
        if self.they_have_tags { Tenant::split(their_key) } else { (Tenant::DEFAULT, their_key) }
    }

    /// Our form of a key or a prefix of theirs.
    #[inline]
    pub fn inward<'a>(&self, their_key: &'a [u8], buffer: &'a mut StoredKeyBuffer) -> Option<&'a [u8]> {
        let (tenant, key) = self.split(their_key);
        Some(tenant::stored_key(Some(self.ours(tenant)?).filter(|_| self.we_have_tags), key, buffer))
    }

    pub fn outward<'a>(&self, our_key: &'a [u8], buffer: &'a mut StoredKeyBuffer) -> Option<&'a [u8]> {
        let (tenant, key) =
            if self.we_have_tags { Tenant::split(our_key) } else { (Tenant::DEFAULT, our_key) };
        Some(tenant::stored_key(Some(self.theirs(tenant)?).filter(|_| self.they_have_tags), key, buffer))
    }

    /// Their delayed flushes, each with what it empties here. `server` is that of a process without tenants.
    pub fn flushes(&self, table: &[TenantEntry], server: Option<u32>) -> Vec<(Option<Tenant>, u32)> {
        let of_tenants = table.iter().filter_map(|entry| self.ours(entry.number).zip(entry.flush_at));
        let all = of_tenants.chain(server.map(|at| (Tenant::DEFAULT, at)));
        all.map(|(tenant, at)| (Some(tenant).filter(|_| self.we_have_tags), at)).collect()
    }
}
