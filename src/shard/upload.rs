//! Collects a large value into pages as it arrives.

use std::mem;

use super::{ConnectionId, Shard};
use crate::base::operation::{Op, PAGE_BYTES, Refusal};
use crate::protocol::{Answer, Dialect, Request};
use crate::store::Body;

/// Pages are taken a few at a time, so that an announced length alone evicts nothing.
const PAGES_PER_STEP: usize = 16;

pub struct Upload {
    op: Op,
    dialect: Dialect,
    key_len: usize,
    opaque_len: usize,
    /// The key, the opaque, and then what has arrived of the inline value and the terminator.
    bytes: Vec<u8>,
    /// `None` once the write has been refused.
    body: Option<Body>,
    pub value_len: usize,
    received: usize,
}

pub enum Progress {
    Hungry,
    Waiting,
    Ended(Box<Upload>),
}

impl Upload {
    pub fn unread_len(&self) -> usize {
        self.value_len + self.dialect.terminator().len() - self.received
    }

    /// Takes from the front of `input`. Returns the body and a number of pages, if it needs them
    /// to take more.
    fn absorb(&mut self, input: &mut &[u8]) -> Option<(&mut Body, usize)> {
        let data = &input[..input.len().min(self.unread_len())];
        let body = self.body.as_mut()?;
        let mut rest = body.fill(self.received, data);
        let pages_missing = self.value_len / PAGE_BYTES - body.len() / PAGE_BYTES;
        if pages_missing == 0 {
            self.bytes.extend_from_slice(mem::take(&mut rest));
        }
        let taken = data.len() - rest.len();
        (self.received, *input) = (self.received + taken, &input[taken..]);
        (!rest.is_empty()).then_some((body, pages_missing.min(PAGES_PER_STEP)))
    }

    /// Frees the memory at once. The client is told when its connection next runs.
    pub fn refuse(&mut self) {
        if let Op::Write(write) = self.op {
            (self.op, self.body) = (Op::Refuse(write.refused(Refusal::NoMemory, self.value_len)), None);
        }
    }

    pub fn is_refused(&self) -> bool {
        self.body.is_none()
    }

    pub fn finish(&mut self) -> Result<(Request<'_>, Option<Body>), (Answer, Dialect)> {
        let (key, rest) = self.bytes.split_at(self.key_len);
        let (opaque, rest) = rest.split_at(self.opaque_len);
        let value = match self.body {
            Some(_) => rest.strip_suffix(self.dialect.terminator()).ok_or(self.dialect.bad_terminator())?,
            None => &[],
        };
        Ok((Request { op: self.op, dialect: self.dialect, key, value, opaque }, self.body.take()))
    }
}

impl Shard {
    pub(super) fn start_upload(&mut self, id: ConnectionId, request: &Request, value_len: usize) {
        let mut bytes =
            Vec::with_capacity(request.key.len() + request.opaque.len() + value_len % PAGE_BYTES + 2);
        bytes.extend_from_slice(request.key);
        bytes.extend_from_slice(request.opaque);
        let connection = &mut self.connections[id];
        connection.admission = None;
        connection.upload = Some(Box::new(Upload {
            op: request.op,
            dialect: request.dialect,
            key_len: request.key.len(),
            opaque_len: request.opaque.len(),
            bytes,
            body: Some(Body::new(&self.shared.pool, value_len.min(1 << 20))),
            value_len,
            received: 0,
        }));
        self.try_admit(id);
    }

    /// Takes what it can from the front of `input`.
    pub(super) fn continue_upload(&mut self, id: ConnectionId, input: &mut &[u8]) -> Progress {
        let connection = &mut self.connections[id];
        let upload = connection.upload.as_mut().expect("an upload is under way");
        if !upload.is_refused() && connection.admission.is_none() {
            return Progress::Waiting;
        }
        connection.last_progress = self.now.micros;
        while let Some((body, pages)) = upload.absorb(input) {
            if body.try_grow(pages) {
                continue;
            }
            // Waiting helps only if some shard is going to free memory.
            let is_short = !self.shared.pool.budget.has_room(0);
            if is_short && self.shared.pool.budget.can_any_free_memory() {
                self.patrol.note_short_of_memory(id);
                return Progress::Waiting;
            } else if is_short && !self.shared.config.evictions || !body.grow(pages) {
                upload.refuse();
            }
        }
        if !upload.is_refused() && upload.unread_len() > 0 {
            return Progress::Hungry;
        }
        connection.admission = None;
        Progress::Ended(connection.upload.take().expect("checked above"))
    }
}
