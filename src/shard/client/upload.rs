//! Collects a large value into pages as it arrives.

use std::io::IoSliceMut;
use std::mem;
use std::sync::Arc;

use super::charge::{Charge, Payer, TransferKind, TransferQuota};
use crate::base::operation::{Op, PAGE_BYTES, Refusal};
use crate::protocol::{Answer, Dialect, Options, Request};
use crate::store::Body;
use crate::transfer::handover::DetachedBytes;

/// Less than this is cheaper to copy than to read with a system call of its own.
const FILL_BYTES_MIN: usize = 16 << 10;
const FILL_PAGES_MAX: usize = 128;

/// A body grows by whole runs of pages, once its client has sent as much as one.
fn step_bytes(arrived: usize) -> usize {
    if arrived < Body::RUN_BYTES { PAGE_BYTES } else { Body::RUN_BYTES }
}

/// Splits a value that has arrived whole into its body and its inline part, and returns the input after it too.
/// `None` leaves it to an [`Upload`], which can wait and refuse.
#[inline]
pub fn take_whole<'a>(
    input: &'a [u8],
    value_len: usize,
    dialect: Dialect,
    quota: &TransferQuota,
) -> Option<(Body, &'a [u8], &'a [u8])> {
    let (value, rest) = input.split_at_checked(value_len)?;
    let rest = rest.strip_prefix(dialect.terminator())?;
    let mut body = Body::from_cache(quota.pages(), value_len);
    let inline = body.try_grow(value_len / PAGE_BYTES).then(|| body.fill(0, value))?;
    Some((body, inline, rest))
}

pub struct Upload {
    options: Options,
    command_len: usize,
    key_len: usize,
    /// The command, the key, and then what has arrived of the inline value and the terminator.
    bytes: Vec<u8>,
    /// `None` once the write has been refused.
    body: Option<Body>,
    value_len: usize,
    received: usize,
}

impl Upload {
    pub fn new(
        command: &[u8],
        key: &[u8],
        options: Options,
        value_len: usize,
        payer: Payer,
    ) -> (Self, Charge) {
        let mut bytes = Vec::with_capacity(command.len() + key.len() + value_len % PAGE_BYTES + 2);
        bytes.extend_from_slice(command);
        bytes.extend_from_slice(key);
        let body = Some(Body::from_cache(payer.quota.pages(), value_len.min(1 << 20)));
        let upload = Self {
            options,
            command_len: command.len(),
            key_len: key.len(),
            bytes,
            body,
            value_len,
            received: 0,
        };
        (upload, Charge::new(payer, TransferKind::Upload))
    }

    pub fn value_len(&self) -> usize {
        self.value_len
    }

    pub fn unread_len(&self) -> usize {
        self.value_len + self.options.dialect.terminator().len() - self.received
    }

    /// How much more it has memory for.
    pub fn room(&self) -> usize {
        self.body.as_ref().map_or(0, |body| match body.len() + PAGE_BYTES > self.value_len {
            true => self.unread_len(),
            false => body.len().saturating_sub(self.received),
        })
    }

    /// Takes what it can from the front of `input`. True if the upload has ended, whole or refused.
    pub fn absorb(&mut self, input: &mut &[u8], charge: &mut Charge) -> bool {
        let data = &input[..input.len().min(self.unread_len())];
        let is_last = data.len() == self.unread_len();
        let Some(body) = &mut self.body else { return true };
        let wanted_len = (self.received + data.len()).next_multiple_of(PAGE_BYTES);
        let body_len = self.value_len / PAGE_BYTES * PAGE_BYTES;
        let wanted_len = wanted_len.min(body_len);
        if let pages @ 1.. = wanted_len.saturating_sub(body.len()) / PAGE_BYTES {
            // The last piece cannot stall, so it needs no room among the transfers.
            if !is_last && !charge.try_grow_to(wanted_len) {
                return false;
            }
            if !body.try_grow(pages) {
                let quota = charge.quota();
                if quota.is_freeing_memory() {
                    charge.wait_for_memory();
                    return false;
                } else if !quota.evictions() && !quota.pool().budget.has_room(0) || !body.grow(pages) {
                    self.refuse();
                    return true;
                }
            }
        }
        self.bytes.extend_from_slice(body.fill(self.received, data));
        (self.received, *input) = (self.received + data.len(), &input[data.len()..]);
        if !is_last {
            let held = charge.try_grow_ahead(self.received, body_len);
            let step = if held == body_len { PAGE_BYTES } else { step_bytes(self.received) };
            if let pages @ 1.. = held.saturating_sub(body.len()) / step * step / PAGE_BYTES {
                _ = body.try_grow(pages);
            }
        }
        is_last
    }

    /// Where `fill` stops: at the end of the whole pages, and before the upload's last byte.
    fn fill_end(&self) -> usize {
        (self.value_len / PAGE_BYTES * PAGE_BYTES).min(self.received + self.unread_len() - 1)
    }

    pub fn is_worth_filling(&self) -> bool {
        self.body.is_some() && self.fill_end() >= self.received + FILL_BYTES_MIN
    }

    /// Offers `read` the pages for bytes that have `arrived`, as far as memory for them is free, and then `after`.
    /// Returns how much it put into each. Waiting and refusing are left to `absorb`.
    pub fn fill(
        &mut self,
        (arrived, after): (usize, &mut [u8]),
        charge: &mut Charge,
        read: impl FnOnce(&mut [IoSliceMut]) -> usize,
    ) -> (usize, usize) {
        let end_max = self.fill_end().min((self.received / PAGE_BYTES + FILL_PAGES_MAX) * PAGE_BYTES);
        let end = end_max.min(self.received + arrived);
        let body = self.body.as_mut().expect("it is worth filling");
        let more = end.saturating_sub(body.len()).next_multiple_of(step_bytes(end));
        let held = charge.grow_if_free((body.len() + more).min(self.value_len / PAGE_BYTES * PAGE_BYTES));
        if let pages @ 1.. = held.saturating_sub(body.len()) / PAGE_BYTES {
            _ = body.try_grow(pages);
        }
        let paged = self.received..end.min(body.len()).max(self.received);
        let mut parts: [_; FILL_PAGES_MAX + 1] = std::array::from_fn(|_| IoSliceMut::new(&mut []));
        let chunks = body.slices_mut(paged.clone()).chain([after]);
        let count = parts.iter_mut().zip(chunks).map(|(part, chunk)| *part = IoSliceMut::new(chunk)).count();
        let len = read(&mut parts[..count]);
        self.received += len.min(paged.len());
        (len.min(paged.len()), len.saturating_sub(paged.len()))
    }

    /// Frees the memory at once. The client is told when its connection next runs.
    pub fn refuse(&mut self) {
        if let Op::Write(write) = self.options.op {
            (self.options.op, self.body) =
                (Op::Refuse(write.refused(Refusal::NoMemory, self.value_len)), None);
        }
    }

    /// The input that it has taken so far, unless it has been refused.
    pub fn into_input(self) -> Option<[DetachedBytes; 3]> {
        let (body, bytes) = (self.body?, bytes::Bytes::from(self.bytes));
        let (command, inline) =
            (bytes.slice(..self.command_len), bytes.slice(self.command_len + self.key_len..));
        let paged = 0..self.received - inline.len();
        Some([
            DetachedBytes::Bytes(command),
            DetachedBytes::Pages(Arc::new(body), paged),
            DetachedBytes::Bytes(inline),
        ])
    }

    pub fn finish(&mut self) -> Result<(Request<'_>, &Options, Option<Body>), (Answer, Dialect)> {
        let ((key, rest), dialect) =
            (self.bytes[self.command_len..].split_at(self.key_len), self.options.dialect);
        let value = match self.body {
            Some(_) => rest.strip_suffix(dialect.terminator()).ok_or(Answer::bad_terminator(dialect))?,
            None => &[],
        };
        Ok((Request::other(key, value), &self.options, mem::take(&mut self.body)))
    }
}
