//! The values that have left their partitions and are not on disk yet.
//!
//! They gather in a buffer, which becomes a *batch* when the next does not fit. No value spans two
//! batches, so a read finds it either whole in a buffer or whole on disk.

use std::collections::VecDeque;
use std::sync::Arc;

use super::layout::BLOCK_BYTES;
use crate::sys::mapping::Mapping;

/// Bytes for one write.
pub struct WriteBatch {
    pub(super) address: u64,
    memory: Mapping,
    len: usize,
}

impl WriteBatch {
    /// Whole blocks, at an aligned address.
    pub fn bytes(&self) -> &[u8] {
        &self.memory.bytes()[..self.len.next_multiple_of(BLOCK_BYTES)]
    }

    pub(super) fn capacity(&self) -> usize {
        self.memory.bytes().len()
    }

    fn find(&self, address: u64) -> Option<&[u8]> {
        let offset = address.checked_sub(self.address).filter(|&offset| offset < self.len as u64)?;
        Some(&self.memory.bytes()[offset as usize..self.len])
    }
}

pub struct Buffers {
    buffer_bytes: usize,
    filling: Option<WriteBatch>,
    /// By device, oldest first. The first is being written.
    queued: Vec<VecDeque<Arc<WriteBatch>>>,
    spare: Vec<Mapping>,
}

impl Buffers {
    pub fn new(devices: usize, buffer_bytes: usize) -> Self {
        Self { buffer_bytes, filling: None, queued: vec![VecDeque::new(); devices], spare: Vec::new() }
    }

    pub fn fits(&self, len: usize) -> bool {
        self.filling.as_ref().is_some_and(|batch| batch.len + len <= batch.capacity())
    }

    /// Starts a batch whose first value has `len` bytes. False if the system refuses the memory.
    pub fn begin(&mut self, address: u64, len: usize) -> bool {
        // A batch for one large value takes their place.
        self.spare.retain(|_| len <= self.buffer_bytes);
        let spare = self.spare.pop();
        let memory =
            spare.or_else(|| Mapping::try_new(len.next_multiple_of(BLOCK_BYTES).max(self.buffer_bytes)));
        self.filling = memory.map(|memory| WriteBatch { address, memory, len: 0 });
        self.filling.is_some()
    }

    /// The value must fit.
    pub fn push<'a>(&mut self, value: impl Iterator<Item = &'a [u8]>) {
        let batch = self.filling.as_mut().expect("a batch has begun");
        for part in value {
            batch.memory.bytes_mut()[batch.len..][..part.len()].copy_from_slice(part);
            batch.len += part.len();
        }
    }

    /// Queues the batch that is being filled, if there is one.
    pub fn end(&mut self, device: usize) -> Option<&WriteBatch> {
        let mut batch = self.filling.take()?;
        batch.memory.bytes_mut()[batch.len..batch.len.next_multiple_of(BLOCK_BYTES)].fill(0);
        self.queued[device].push_back(Arc::new(batch));
        self.queued[device].back().map(|batch| &**batch)
    }

    pub fn first(&self, device: usize) -> Option<Arc<WriteBatch>> {
        self.queued[device].front().cloned()
    }

    /// Takes the `first` off its queue. Returns its memory if that is not kept, to be freed outside the lock.
    pub fn remove_first(&mut self, device: usize) -> Option<Mapping> {
        let batch = self.queued[device].pop_front().and_then(Arc::into_inner)?;
        if batch.capacity() != self.buffer_bytes {
            return Some(batch.memory);
        }
        self.spare.push(batch.memory);
        None
    }

    /// From `address` to the end of its batch.
    pub fn find(&self, device: usize, address: u64) -> Option<&[u8]> {
        let queued = self.queued[device].iter().map(|batch| &**batch);
        self.filling.iter().chain(queued).find_map(|batch| batch.find(address))
    }
}
