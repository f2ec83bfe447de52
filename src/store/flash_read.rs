//! One value on its way back from flash. Its extent is pinned for as long as this exists.
//!
//! The disk fills whole pages, from the block in which the value starts. They are those of a [`Body`],
//! so a large value goes on to the socket without being copied.

use std::ops::Range;
use std::sync::Arc;

use super::flash::{BLOCK_BYTES, Locator, Pinned};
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
    source: Arc<Pinned>,
    pages: Option<Body>,
    filled_bytes: usize,
    outcome: Option<Result<(), ReadFailure>>,
}

impl Read {
    pub fn new(source: Arc<Pinned>) -> Self {
        Self { source, pages: None, filled_bytes: 0, outcome: None }
    }

    pub fn key(&self) -> Key<'_> {
        self.source.key()
    }

    pub fn locator(&self) -> Locator {
        self.source.locator()
    }

    /// Where the value starts in the first page.
    fn skipped_bytes(&self) -> usize {
        self.locator().address as usize % BLOCK_BYTES
    }

    /// The memory that it takes once it has started.
    pub fn page_bytes(&self) -> usize {
        (self.skipped_bytes() + self.locator().len as usize).next_multiple_of(PAGE_BYTES)
    }

    /// Takes the pages, and the value too if that has not reached the disk. False if it must be called again.
    pub fn start(&mut self, pool: &Arc<Pool>) -> bool {
        let (skipped, page_bytes, locator) = (self.skipped_bytes(), self.page_bytes(), self.locator());
        let pages = self.pages.get_or_insert_with(|| Body::new(pool, page_bytes));
        if pages.is_empty() && !pages.grow(page_bytes / PAGE_BYTES) {
            self.outcome = Some(Err(ReadFailure::NoMemory));
            return true;
        }
        let found = self.source.flash().find_buffered(locator, |value| _ = pages.fill(skipped, value));
        self.outcome = (found == Some(true)).then_some(Ok(()));
        found.is_some()
    }

    /// `None` while the disk has more to deliver.
    pub fn outcome(&self) -> Option<Result<(), ReadFailure>> {
        self.outcome
    }

    pub fn extent(&self) -> u32 {
        self.source.extent()
    }

    pub fn device(&self) -> usize {
        self.source.flash().layout().device_of(self.extent())
    }

    /// The device, and the offset in its file, from which `unfilled` is to be read.
    pub fn place(&self) -> (usize, u64) {
        self.source
            .flash()
            .layout()
            .place(self.locator().address - self.skipped_bytes() as u64 + self.filled_bytes as u64)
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
            let is_intact = self.source.is_intact(self.value());
            self.outcome = Some(if is_intact { Ok(()) } else { Err(ReadFailure::Damaged) });
        }
    }

    /// The value in parts, once the read has succeeded.
    pub fn value(&self) -> impl Iterator<Item = &[u8]> {
        let mut left = self.locator().len as usize;
        self.pages.iter().flat_map(|pages| pages.chunks(self.skipped_bytes())).map(move |chunk| {
            let part = &chunk[..chunk.len().min(left)];
            left -= part.len();
            part
        })
    }

    /// Splits a range of the value as a reply wants it: pages from an offset on, and a rest that is shorter
    /// than a page.
    pub fn into_parts(
        mut self,
        range: Range<usize>,
        rest: &mut [u8; PAGE_BYTES],
    ) -> (Option<(Arc<Body>, usize)>, &[u8]) {
        let (start, end) = (self.skipped_bytes() + range.start, self.skipped_bytes() + range.end);
        let rest_start = if range.len() < PAGE_BYTES { start } else { end / PAGE_BYTES * PAGE_BYTES };
        let (mut pages, rest) = (self.pages.take().expect("it has started"), &mut rest[..end - rest_start]);
        copy_out(&pages, rest_start, rest);
        let pages = (rest_start > start).then(|| {
            pages.truncate(rest_start / PAGE_BYTES);
            (pages.into_flash_orphan(self.source), start)
        });
        (pages, rest)
    }

    /// Splits the value as an item has it: whole pages, and the rest. It takes no further memory.
    pub(in crate::store) fn take_value<'a>(
        &mut self,
        rest: &'a mut [u8; PAGE_BYTES],
    ) -> (Option<Body>, &'a [u8]) {
        let (skipped, len) = (self.skipped_bytes(), self.locator().len as usize);
        let (mut body, rest) = (self.pages.take().expect("it has started"), &mut rest[..len % PAGE_BYTES]);
        copy_out(&body, skipped + len - rest.len(), rest);
        if skipped > 0 {
            body.pages_mut(0).reduce(|page, next| {
                page.copy_within(skipped.., 0);
                page[PAGE_BYTES - skipped..].copy_from_slice(&next[..skipped]);
                next
            });
        }
        body.truncate(len / PAGE_BYTES);
        (Some(body).filter(|body| !body.is_empty()), rest)
    }
}

fn copy_out(pages: &Body, offset: usize, mut target: &mut [u8]) {
    for chunk in pages.chunks(offset) {
        let part = target.split_off_mut(..chunk.len().min(target.len())).expect("a length that fits");
        part.copy_from_slice(&chunk[..part.len()]);
    }
}
