//! A value on flash that can be read for as long as this exists, whatever becomes of its item.

use std::sync::Arc;

use super::locator::Locator;
use super::references::PIN;
use super::tier::Flash;
use crate::base::operation::Key;

pub struct Pinned {
    flash: Arc<Flash>,
    key: Box<[u8]>,
    /// The checksum leaves a tenant's tag out, since that differs from one process to the next.
    tag_len: usize,
    hash: u64,
    locator: Locator,
}

impl Pinned {
    /// The caller must hold the value's live bytes, as it does in a partition that has its stub.
    pub(in crate::store) fn new(
        flash: &Arc<Flash>,
        (key, tag_len): (Key, usize),
        locator: Locator,
    ) -> Arc<Self> {
        flash.extents.hold(flash.layout().extent_of(locator.address), PIN);
        Arc::new(Self { flash: Arc::clone(flash), key: key.bytes.into(), tag_len, hash: key.hash, locator })
    }

    pub fn flash(&self) -> &Flash {
        &self.flash
    }

    pub fn key(&self) -> Key<'_> {
        Key { bytes: &self.key, hash: self.hash }
    }

    pub fn is_intact<'a>(&self, value: impl Iterator<Item = &'a [u8]>) -> bool {
        Locator::checksum(&self.key[self.tag_len..], value) == self.locator.checksum
    }

    pub fn locator(&self) -> Locator {
        self.locator
    }

    pub fn extent(&self) -> u32 {
        self.flash.layout().extent_of(self.locator.address)
    }

    /// Whether flash is short of extents, and only pins keep this one from being free.
    pub fn holds_up_writes(&self) -> bool {
        self.flash.is_awaited(self.extent())
    }
}

impl Drop for Pinned {
    fn drop(&mut self) {
        self.flash.release(self.extent(), PIN);
    }
}
