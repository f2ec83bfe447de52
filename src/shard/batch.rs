//! Requests on their way to the shard that owns their keys, and its replies on the way back.
//!
//! The owner renders the replies, so the origin only has to copy them out in order.

use std::collections::VecDeque;
use std::ops::Range;
use std::sync::Arc;

use super::Shard;
use super::copies::{COPY_BYTES_MAX, Loan};
use crate::base::counters::Counters;
use crate::base::operation::{Key, Now, Op};
use crate::observe::prefixes::Prefixes;
use crate::protocol::reply::{self, REPLY_BYTES_MAX, Room};
use crate::protocol::{Dialect, Form, Plain, Request};
use crate::store::{Body, Store};

/// Requests whose trips to memory overlap. With many more, the processor drops prefetches.
const GROUP_REQUESTS: usize = 12;

#[derive(Clone, Copy)]
struct Forwarded {
    hash: u64,
    /// `None` for a request that is not plain, and so has an entry in `details`.
    form: Option<Form>,
    /// Its opaque and its inline value.
    extra_len: u16,
    key_len: u8,
    wants_loan: bool,
}
const _: () = assert!(size_of::<Forwarded>() == 24);

struct Details {
    op: Op,
    dialect: Dialect,
    opaque_len: u8,
    has_body: bool,
}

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
    pub sent_at: Now,
    requests: Vec<Forwarded>,
    details: Vec<Details>,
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
    #[inline(always)]
    pub fn push_plain(&mut self, plain: &Plain, hash: u64, wants_loan: bool) -> u32 {
        self.bytes.extend_from_slice(plain.key);
        if !plain.extra.is_empty() {
            self.bytes.extend_from_slice(plain.extra);
        }
        let (key_len, extra_len) = (plain.key.len() as u8, plain.extra.len() as u16);
        self.requests.push(Forwarded { hash, form: Some(plain.form), extra_len, key_len, wants_loan });
        self.requests.len() as u32 - 1
    }

    /// The same for any request.
    pub fn push(&mut self, request: &Request, hash: u64, body: Option<Body>, wants_loan: bool) -> u32 {
        let &Request { op, dialect, key, value, opaque } = request;
        [key, opaque, value].into_iter().for_each(|part| self.bytes.extend_from_slice(part));
        self.details.push(Details { op, dialect, opaque_len: opaque.len() as u8, has_body: body.is_some() });
        self.bodies.extend(body);
        let (key_len, extra_len) = (key.len() as u8, (opaque.len() + value.len()) as u16);
        self.requests.push(Forwarded { hash, form: None, extra_len, key_len, wants_loan });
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
        self.details.clear();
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
    for first in (0..count).step_by(GROUP_REQUESTS) {
        let group = first..count.min(first + GROUP_REQUESTS);
        // Tight loops, so that the misses of a whole group are in flight at once.
        for hash in group.clone().filter_map(&hash_of) {
            shard.store.prefetch_index(hash);
        }
        for hash in group.clone().filter_map(&hash_of) {
            shard.store.prefetch_item(hash);
        }
        for number in group {
            run(shard, number);
        }
    }
}

/// The length of a reply, and its large value with the place where that belongs.
type Executed<'a> = (usize, Option<(usize, &'a Arc<Body>)>);

impl Shard {
    /// Applies a request whose key this shard owns, and renders its reply.
    #[inline(never)]
    pub(super) fn execute<'a>(
        store: &'a mut Store,
        counters: &'a mut Counters,
        prefixes: &mut Prefixes,
        request: &Request,
        hash: u64,
        body: Option<Body>,
        room: &mut Room,
    ) -> Executed<'a> {
        let now = store.now();
        let (outcome, body) =
            store.apply(counters, &request.op, Key { bytes: request.key, hash }, request.value, body);
        if prefixes.is_on {
            prefixes.record(request.key, &request.op, &outcome);
        }
        let rendered = reply::render(room, request, &outcome, now);
        (rendered.len, rendered.body_at.zip(body))
    }

    #[inline(always)]
    pub(super) fn execute_plain<'a>(
        store: &'a mut Store,
        counters: &'a mut Counters,
        prefixes: &mut Prefixes,
        plain: Plain,
        hash: u64,
        room: &mut Room,
    ) -> Executed<'a> {
        if prefixes.is_on {
            return Self::execute(
                store,
                counters,
                prefixes,
                &plain.expand(|request| *request),
                hash,
                None,
                room,
            );
        }
        let (now, key) = (store.now(), Key { bytes: plain.key, hash });
        plain.expand(
            #[inline(always)]
            move |request| {
                let (outcome, body) = store.apply(counters, &request.op, key, request.value, None);
                let rendered = reply::render(room, request, &outcome, now);
                (rendered.len, rendered.body_at.zip(body))
            },
        )
    }

    pub(super) fn execute_batch(&mut self, batch: &mut Batch) {
        // Replies gather in memory that is in this core's cache, and leave in a few long copies.
        let mut staging = std::mem::take(&mut self.staging);
        let (mut staged, mut bytes_at, mut details) = (0, 0, batch.details.iter());
        let hash_of = |number: usize| Some(batch.requests[number].hash);
        in_stages(
            self,
            batch.requests.len(),
            hash_of,
            #[inline(always)]
            |shard, number| {
                let forwarded = batch.requests[number];
                let (key, rest) = batch.bytes[bytes_at..].split_at(forwarded.key_len.into());
                let (extra, key_at) = (&rest[..forwarded.extra_len.into()], bytes_at);
                bytes_at += key.len() + extra.len();

                if staged + REPLY_BYTES_MAX > staging.len() {
                    batch.reply_bytes.extend_from_slice(&staging[..std::mem::take(&mut staged)]);
                }
                let room = staging[staged..].first_chunk_mut().expect("staging holds several replies");
                let Self { store, counters, prefixes, .. } = shard;
                let (len, body) = if let Some(form) = forwarded.form {
                    Self::execute_plain(
                        store,
                        counters,
                        prefixes,
                        Plain { form, key, extra },
                        forwarded.hash,
                        room,
                    )
                } else {
                    let &Details { op, dialect, opaque_len, has_body } =
                        details.next().expect("one for each");
                    let (opaque, value) = extra.split_at(opaque_len.into());
                    let body = if has_body { batch.bodies.pop_front() } else { None };
                    Self::execute(
                        store,
                        counters,
                        prefixes,
                        &Request { op, dialect, key, value, opaque },
                        forwarded.hash,
                        body,
                        room,
                    )
                };
                staged += len;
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
            },
        );
        batch.reply_bytes.extend_from_slice(&staging[..staged]);
        self.staging = staging;
    }
}
