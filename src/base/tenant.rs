//! Tenants, each of which has keys of its own.
//!
//! A server with tenants stores every key behind its tenant's *tag*. Such a *stored key* is what partitions,
//! journals and transfers see, so nothing there can confuse two tenants. Without tenants there is no tag.

use super::keys;
use super::operation::KEY_BYTES_MAX;

/// `default` is among them.
pub const TENANTS_MAX: usize = 1024;
pub const TAG_BYTES: usize = 2;
pub const STORED_KEY_BYTES_MAX: usize = TAG_BYTES + KEY_BYTES_MAX;

pub type StoredKeyBuffer = [u8; STORED_KEY_BYTES_MAX];

/// A tenant's number. It means something in this process only; between processes a tenant goes by its name.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Tenant(pub u16);

impl Tenant {
    pub const DEFAULT: Self = Self(0);
    pub const DEFAULT_NAME: &str = "default";

    #[inline(always)]
    pub fn index(self) -> usize {
        self.0.into()
    }

    #[inline(always)]
    pub fn tag(self) -> [u8; TAG_BYTES] {
        self.0.to_le_bytes()
    }

    /// A stored key's tenant, and the key as that tenant's clients know it.
    #[inline(always)]
    pub fn split(stored_key: &[u8]) -> (Self, &[u8]) {
        let (tag, key) = stored_key.split_first_chunk().expect("a stored key has a tag");
        (Self(u16::from_le_bytes(*tag)), key)
    }

    #[inline(always)]
    pub fn stored_key<'a>(self, key: &[u8], buffer: &'a mut StoredKeyBuffer) -> &'a [u8] {
        buffer[..TAG_BYTES].copy_from_slice(&self.tag());
        keys::copy(&mut buffer[TAG_BYTES..], key);
        &buffer[..TAG_BYTES + key.len()]
    }
}

/// The key as the store has it, on a server with tenants or without.
#[inline(always)]
pub fn stored_key<'a>(tenant: Option<Tenant>, key: &'a [u8], buffer: &'a mut StoredKeyBuffer) -> &'a [u8] {
    tenant.map_or(key, |tenant| tenant.stored_key(key, buffer))
}

/// The other way round. `None` for another tenant's key.
pub fn own_key(tenant: Option<Tenant>, stored_key: &[u8]) -> Option<&[u8]> {
    tenant.map_or(Some(stored_key), |tenant| stored_key.strip_prefix(&tenant.tag()))
}

/// What a tenant may count on, and may take, of the memory.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Quota {
    pub reserved_bytes: usize,
    pub max_bytes: Option<usize>,
}
