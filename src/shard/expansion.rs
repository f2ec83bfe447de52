//! A request that has found a compressed value. The value is copied out under the latch, and expanded once
//! the partition has been left.

use std::sync::Arc;

use crate::base::counters::{Counters, Event};
use crate::base::operation::{Item, Key, Now, Outcome, PAGE_BYTES};
use crate::protocol::Options;
use crate::protocol::reply::{self, Rendered, ReplyBuffer};
use crate::store::{Body, CompressedValue, Expander, NoRoom, Pool, Store};

/// A shard's expander and its buffers are freed after this long without use.
const IDLE_SECONDS: u32 = 10;

#[derive(Default)]
pub struct Expansion {
    /// For a read, which has run: its item as it was then, and when that was. A change has yet to run.
    reply: Option<(Options, Item<'static>, Now)>,
    key: Vec<u8>,
    hash: u64,
    value: CompressedValue,
    is_read_often: bool,
}

/// The whole pages of an expanded value, which belong at the `body_at` of its reply.
pub enum ExpandedPages<'a> {
    ToCopy(&'a [u8]),
    Shared(Arc<Body>),
}

impl Expansion {
    /// The partition must not have been left since the request found the value.
    pub fn copy_out(&mut self, store: &mut Store, key: Key) {
        key.bytes.clone_into(&mut self.key);
        self.hash = key.hash;
        let is_use = self.reply.is_some_and(|(options, ..)| options.op.is_use());
        self.is_read_often = store.forms().copy_compressed(key, is_use, &mut self.value);
    }

    pub fn value_mut(&mut self) -> &mut CompressedValue {
        &mut self.value
    }

    pub fn is_read(&self) -> bool {
        self.reply.is_some()
    }

    /// Whether the item should be given its plain form back, or be removed since it has none.
    pub fn is_worth_restoring(&self) -> bool {
        self.is_read_often || self.value.plain().is_none()
    }

    pub fn restore(&self, store: &mut Store, counters: &mut Counters) -> Result<(), NoRoom> {
        store.forms().restore_compressed(
            counters,
            Key { bytes: &self.key, hash: self.hash },
            &self.value,
            self.is_read(),
        )
    }

    /// Renders the reply of a read. Unless the caller `may_copy` a large value, that gets pages of its own.
    pub fn render(
        &self,
        room: &mut ReplyBuffer,
        may_copy: bool,
        pool: &Arc<Pool>,
    ) -> (Rendered, ExpandedPages<'_>) {
        let (options, item, now) = self.reply.as_ref().expect("it is a read");
        let parts = self.value.plain().and_then(|plain| {
            let (pages, inline) = plain.split_at(plain.len() / PAGE_BYTES * PAGE_BYTES);
            match may_copy || pages.is_empty() {
                true => Some((ExpandedPages::ToCopy(pages), inline)),
                false => Some((ExpandedPages::Shared(Body::split(pool, pages)?.0?.into_orphan()), inline)),
            }
        });
        let outcome =
            parts.as_ref().map_or(Outcome::Missing, |&(_, inline)| Outcome::Found(Item { inline, ..*item }));
        let rendered = reply::render(room, pool.client_key(&self.key), options, &outcome, *now);
        (rendered, parts.map_or(ExpandedPages::ToCopy(&[]), |(pages, _)| pages))
    }
}

/// What a thread keeps from one expansion to the next, so that a read allocates nothing.
#[derive(Default)]
pub struct Expansions {
    spare: Option<Box<Expansion>>,
    expander: Option<Expander>,
    used_at: u32,
}

impl Expansions {
    /// `reply` is `None` for a request that changes the value. [`Expansion::copy_out`] must follow.
    #[inline(never)]
    pub fn start(&mut self, reply: Option<(Options, Item<'static>, Now)>) -> Box<Expansion> {
        let mut expansion = self.spare.take().unwrap_or_default();
        expansion.reply = reply;
        expansion
    }

    /// The thread must be in no partition.
    pub fn expand(
        &mut self,
        value: &mut CompressedValue,
        (pool, now): (&Arc<Pool>, Now),
        counters: &mut Counters,
    ) {
        self.used_at = now.seconds;
        let time = self.expander.get_or_insert_with(|| Expander::new(pool)).expand(value);
        counters.count(Event::Expanded);
        counters.add(Event::ExpansionNanos, time.as_nanos() as usize);
    }

    pub fn end(&mut self, mut expansion: Box<Expansion>) {
        expansion.value.clear();
        self.spare = Some(expansion);
    }

    /// Call it once a second.
    pub fn age(&mut self, second: u32) {
        if second >= self.used_at + IDLE_SECONDS {
            *self = Self::default();
        }
    }
}
