//! The table by which another process knows the tags of this one's keys. `docs/formats.md` specifies it.

use super::frame::{self, Field, message};
use crate::base::tenant::{TENANTS_MAX, Tenant};
use crate::store::Pool;

message!(TenantEntry {
    1 number: Tenant,
    2 name: String,
    /// When a delayed `flush_all` of its own is due.
    3 flush_at: Option<u32>,
});

/// Empty without tenants.
pub fn table(pool: &Pool, second: u32) -> Vec<TenantEntry> {
    let Some(tenants) = pool.tenants() else { return Vec::new() };
    let entry = |(number, name): (Tenant, std::sync::Arc<str>)| TenantEntry {
        number,
        name: name.to_string(),
        flush_at: tenants.flushes(number, second).pending(),
    };
    tenants.names().into_iter().map(entry).collect()
}

impl Field for Tenant {
    fn put(&self, bytes: &mut Vec<u8>, tag: u8) {
        self.index().put(bytes, tag);
    }

    fn get(fields: &[u8], tag: u8) -> Option<Self> {
        usize::get(fields, tag).filter(|&number| number < TENANTS_MAX).map(|number| Self(number as u16))
    }
}

impl Field for Vec<TenantEntry> {
    fn put(&self, bytes: &mut Vec<u8>, tag: u8) {
        self.iter().for_each(|entry| frame::put(bytes, tag, &entry.encode()));
    }

    fn get(fields: &[u8], tag: u8) -> Option<Self> {
        frame::all(fields).filter(|it| it.0 == tag).map(|it| TenantEntry::decode(it.1).ok()).collect()
    }
}
