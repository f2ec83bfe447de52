//! Requests on their way to the shard that owns their keys, and its replies on the way back.
//!
//! The owner renders the replies, so the origin only has to copy them out in order.

use std::collections::VecDeque;
use std::ops::Range;
use std::sync::Arc;

use super::Shard;
use super::copies::{COPY_BYTES_MAX, Loan};
use crate::observe::prefixes::Prefixes;
use crate::operation::Op;
use crate::protocol::reply::{self, REPLY_BYTES_MAX, Rendered, Room};
use crate::protocol::{Dialect, Request};
use crate::store::{Body, Key, Store};

/// How many requests apart the three stages of a lookup run: enough to cover a trip to memory.
const STAGE_DISTANCE: usize = 8;

#[derive(Clone, Copy)]
enum Form {
    /// A plain `get`, which is common enough to spare it an entry in `forms`.
    Get {
        with_cas: bool,
        is_last: bool,
    },
    Listed {
        has_body: bool,
    },
}

#[derive(Clone, Copy)]
struct Forwarded {
    hash: u64,
    value_len: u16,
    key_len: u8,
    opaque_len: u8,
    form: Form,
    wants_loan: bool,
}
const _: () = assert!(size_of::<Forwarded>() == 16);

#[derive(Clone, Copy)]
struct Reply {
    end: u32,
    /// An index into `references`, or past its end.
    reference: u32,
}

#[derive(Default)]
pub struct Batch {
    pub origin: usize,
    /// The origin's name for it.
    pub slot: u32,
    requests: Vec<Forwarded>,
    forms: Vec<(Op, Dialect)>,
    /// Each request's key, opaque and inline value.
    bytes: Vec<u8>,
    bodies: VecDeque<Body>,

    replies: Vec<Reply>,
    reply_bytes: Vec<u8>,
    /// A large value, and where in its reply it belongs.
    references: Vec<(usize, Arc<Body>)>,
    pub loans: Vec<(Loan, Range<usize>)>,
}

impl Batch {
    /// Returns the number of the request's reply.
    #[inline]
    pub fn push(&mut self, request: &Request, hash: u64, body: Option<Body>, wants_loan: bool) -> u32 {
        self.bytes.extend_from_slice(request.key);
        let form =
            if let (Op::Get, &Dialect::Retrieval { with_cas, is_last }) = (&request.op, &request.dialect) {
                Form::Get { with_cas, is_last }
            } else {
                self.forms.push((request.op, request.dialect));
                self.bytes.extend_from_slice(request.opaque);
                self.bytes.extend_from_slice(request.value);
                Form::Listed { has_body: body.map(|body| self.bodies.push_back(body)).is_some() }
            };
        let (key_len, opaque_len) = (request.key.len() as u8, request.opaque.len() as u8);
        let value_len = request.value.len() as u16;
        self.requests.push(Forwarded { hash, value_len, key_len, opaque_len, form, wants_loan });
        self.requests.len() as u32 - 1
    }

    /// Adds a reply that needed no other shard, and returns its number.
    pub fn push_reply(&mut self, reply: &[u8]) -> u32 {
        self.reply_bytes.extend_from_slice(reply);
        self.replies.push(Reply { end: self.reply_bytes.len() as u32, reference: u32::MAX });
        self.replies.len() as u32 - 1
    }

    #[inline]
    pub fn reply(&self, number: u32) -> (&[u8], Option<&(usize, Arc<Body>)>) {
        let start = number.checked_sub(1).map_or(0, |previous| self.replies[previous as usize].end);
        let Reply { end, reference } = self.replies[number as usize];
        (&self.reply_bytes[start as usize..end as usize], self.references.get(reference as usize))
    }

    /// The key and value of a loan.
    pub fn lent(&self, range: Range<usize>) -> &[u8] {
        &self.bytes[range]
    }

    pub fn clear(&mut self) {
        self.requests.clear();
        self.forms.clear();
        self.bytes.clear();
        self.replies.clear();
        self.reply_bytes.clear();
        self.references.clear();
        self.loans.clear();
    }
}

/// Calls `run` for each of `count` requests, a little after prefetching what it will need.
#[inline(always)]
pub fn in_stages(
    shard: &mut Shard,
    count: usize,
    hash_of: impl Fn(usize) -> Option<u64>,
    mut run: impl FnMut(&mut Shard, usize),
) {
    let hint = |store: &Store, number: usize, prefetch: fn(&Store, u64)| {
        if number < count
            && let Some(hash) = hash_of(number)
        {
            prefetch(store, hash);
        }
    };
    (0..count.min(2 * STAGE_DISTANCE)).for_each(|number| hint(&shard.store, number, Store::prefetch_index));
    (0..count.min(STAGE_DISTANCE)).for_each(|number| hint(&shard.store, number, Store::prefetch_item));
    for number in 0..count {
        hint(&shard.store, number + 2 * STAGE_DISTANCE, Store::prefetch_index);
        hint(&shard.store, number + STAGE_DISTANCE, Store::prefetch_item);
        run(shard, number);
    }
}

impl Shard {
    /// Applies a request whose key this shard owns, and renders its reply.
    #[inline(always)]
    pub(super) fn execute<'a>(
        store: &'a mut Store,
        prefixes: Option<&mut Prefixes>,
        request: &Request,
        hash: u64,
        body: Option<Body>,
        room: &mut Room,
    ) -> (Rendered, Option<(usize, &'a Arc<Body>)>) {
        let now = store.now();
        let (outcome, body) = store.apply(&request.op, Key { bytes: request.key, hash }, request.value, body);
        if let Some(prefixes) = prefixes {
            prefixes.record(request.key, &request.op, &outcome);
        }
        let rendered = reply::render(room, request, &outcome, now);
        (rendered, rendered.body_at.zip(body))
    }

    pub(super) fn execute_batch(&mut self, batch: &mut Batch) {
        // Replies gather in memory that is in this core's cache, and leave in a few long copies.
        let mut staging = std::mem::take(&mut self.staging);
        let (mut staged, mut bytes_at, mut forms) = (0, 0, batch.forms.iter());
        let hash_of = |number: usize| Some(batch.requests[number].hash);
        in_stages(self, batch.requests.len(), hash_of, |shard, number| {
            let forwarded = batch.requests[number];
            let (op, dialect, body) = match forwarded.form {
                Form::Get { with_cas, is_last } => (Op::Get, Dialect::Retrieval { with_cas, is_last }, None),
                Form::Listed { has_body } => {
                    let &(op, dialect) = forms.next().expect("a form for each listed request");
                    (op, dialect, if has_body { batch.bodies.pop_front() } else { None })
                }
            };
            let (key, rest) = batch.bytes[bytes_at..].split_at(forwarded.key_len.into());
            let (opaque, rest) = rest.split_at(forwarded.opaque_len.into());
            let request = Request { op, dialect, key, value: &rest[..forwarded.value_len.into()], opaque };
            let key_at = bytes_at;
            bytes_at += key.len() + opaque.len() + request.value.len();

            if staged + REPLY_BYTES_MAX > staging.len() {
                batch.reply_bytes.extend_from_slice(&staging[..std::mem::take(&mut staged)]);
            }
            let room = staging[staged..].first_chunk_mut().expect("staging holds several replies");
            let prefixes = shard.prefixes.active();
            let (rendered, body) =
                Self::execute(&mut shard.store, prefixes, &request, forwarded.hash, body, room);
            staged += rendered.len;
            let reference = body.map_or(u32::MAX, |(at, body)| {
                batch.references.push((at, Arc::clone(body)));
                batch.references.len() as u32 - 1
            });
            batch.replies.push(Reply { end: (batch.reply_bytes.len() + staged) as u32, reference });

            let (key, key_len) = (Key { bytes: key, hash: forwarded.hash }, key.len());
            if forwarded.wants_loan
                && let Some((item, stamp)) = shard.store.lend(key, COPY_BYTES_MAX - key_len)
            {
                let start = batch.bytes.len();
                batch.bytes.extend_from_within(key_at..key_at + key_len);
                batch.bytes.extend_from_slice(item.inline);
                let loan = Loan::new(forwarded.hash, key_len, &item, stamp, shard.now.seconds);
                batch.loans.push((loan, start..batch.bytes.len()));
            }
        });
        batch.reply_bytes.extend_from_slice(&staging[..staged]);
        self.staging = staging;
    }
}
