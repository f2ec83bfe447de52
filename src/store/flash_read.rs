//! One value on its way back from flash. Its extent is pinned for as long as this exists.
//!
//! The disk fills whole pages, from the block in which the value starts. They are those of a [`Body`],
//! so a large value goes on to the socket without being copied.

use std::sync::Arc;

use super::flash::{BLOCK_BYTES, Flash, Locator, PIN};
use crate::base::operation::{Key, PAGE_BYTES};
use crate::store::memory::body::Body;
use crate::store::memory::pool::Pool;

const _: () = assert!(PAGE_BYTES == BLOCK_BYTES, "a page takes a block");

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ReadFailure {
    /// The disk reported an error.
    Unreadable,
    /// The bytes do not match their checksum.
    Damaged,
    /// The system refused the memory.
    NoMemory,
}

pub struct Read {
    flash: Arc<Flash>,
    key: Box<[u8]>,
    hash: u64,
    locator: Locator,
    pages: Option<Body>,
    filled_bytes: usize,
    outcome: Option<Result<(), ReadFailure>>,
}

impl Read {
    /// The stub with this locator must be in a partition that the caller holds.
    pub(in crate::store) fn new(flash: &Arc<Flash>, key: Key, locator: Locator) -> Self {
        flash.hold(flash.layout().extent_of(locator.address), PIN);
        let (flash, hash) = (Arc::clone(flash), key.hash);
        Self { flash, key: key.bytes.into(), hash, locator, pages: None, filled_bytes: 0, outcome: None }
    }

    pub fn key(&self) -> Key<'_> {
        Key { bytes: &self.key, hash: self.hash }
    }

    pub fn locator(&self) -> Locator {
        self.locator
    }

    /// Where the value starts in the first page.
    fn skipped_bytes(&self) -> usize {
        self.locator.address as usize % BLOCK_BYTES
    }

    /// The memory that it takes once it has started.
    pub fn page_bytes(&self) -> usize {
        (self.skipped_bytes() + self.locator.len as usize).next_multiple_of(PAGE_BYTES)
    }

    /// Takes the pages, and the value too if that has not reached the disk. False if it must be called again.
    pub fn start(&mut self, pool: &Arc<Pool>) -> bool {
        let (skipped, page_bytes) = (self.skipped_bytes(), self.page_bytes());
        let pages = self.pages.get_or_insert_with(|| Body::new(pool, page_bytes));
        if pages.is_empty() && !pages.grow(page_bytes / PAGE_BYTES) {
            self.outcome = Some(Err(ReadFailure::NoMemory));
            return true;
        }
        let found = self.flash.find_buffered(self.locator, |value| _ = pages.fill(skipped, value));
        self.outcome = (found == Some(true)).then_some(Ok(()));
        found.is_some()
    }

    /// `None` while the disk has more to deliver.
    pub fn outcome(&self) -> Option<Result<(), ReadFailure>> {
        self.outcome
    }

    fn extent(&self) -> u32 {
        self.flash.layout().extent_of(self.locator.address)
    }

    pub fn device(&self) -> usize {
        self.flash.layout().device_of(self.extent())
    }

    /// Whether flash is short of extents, and only reads keep this one from being free.
    pub fn holds_up_writes(&self) -> bool {
        self.flash.is_awaited(self.extent())
    }

    /// The device, and the offset in its file, from which `unfilled` is to be read.
    pub fn place(&self) -> (usize, u64) {
        self.flash
            .layout()
            .place(self.locator.address - self.skipped_bytes() as u64 + self.filled_bytes as u64)
    }

    pub fn unfilled(&mut self) -> impl Iterator<Item = &mut [u8]> {
        let filled_pages = self.filled_bytes / PAGE_BYTES;
        self.pages.iter_mut().flat_map(move |pages| pages.pages_mut(filled_pages))
    }

    /// Learns how much the disk has delivered, or `None` for an error.
    pub fn advance(&mut self, delivered: Option<usize>) {
        match delivered {
            Some(len @ PAGE_BYTES..) => self.filled_bytes += len / PAGE_BYTES * PAGE_BYTES,
            _ => self.outcome = Some(Err(ReadFailure::Unreadable)),
        }
        if self.filled_bytes >= self.page_bytes() {
            let is_intact = Locator::checksum(&self.key, self.value()) == self.locator.checksum;
            self.outcome = Some(if is_intact { Ok(()) } else { Err(ReadFailure::Damaged) });
        }
    }

    /// The value in parts, once the read has succeeded.
    pub fn value(&self) -> impl Iterator<Item = &[u8]> {
        let mut left = self.locator.len as usize;
        self.pages.iter().flat_map(|pages| pages.chunks(self.skipped_bytes())).map(move |chunk| {
            let part = &chunk[..chunk.len().min(left)];
            left -= part.len();
            part
        })
    }

    /// Splits the value as a reply wants it: pages from an offset on, and a rest that is shorter than a page.
    pub fn into_parts(mut self, rest: &mut [u8; PAGE_BYTES]) -> (Option<(Arc<Body>, usize)>, &[u8]) {
        let (start, len) = (self.skipped_bytes(), self.locator.len as usize);
        let rest_start = if len < PAGE_BYTES { start } else { (start + len) / PAGE_BYTES * PAGE_BYTES };
        let (mut pages, rest) =
            (self.pages.take().expect("it has started"), &mut rest[..start + len - rest_start]);
        let mut unwritten = &mut *rest;
        for chunk in pages.chunks(rest_start) {
            let part =
                unwritten.split_off_mut(..chunk.len().min(unwritten.len())).expect("a length that fits");
            part.copy_from_slice(&chunk[..part.len()]);
        }
        let pages = (rest_start > start).then(|| {
            pages.truncate(rest_start / PAGE_BYTES);
            (pages.into_flash_orphan(), start)
        });
        (pages, rest)
    }
}

impl Drop for Read {
    fn drop(&mut self) {
        self.flash.release(self.extent(), PIN);
    }
}
