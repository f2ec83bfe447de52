//! One part of a listing of keys, from one partition. The lines are rendered outside the latch.

use crate::base::operation::Item;
use crate::observe::dump::Listing;
use crate::shard::context::Context;
use crate::shard::route::OwnPartition;
use crate::store::{Verdict, Walk};

pub struct Dump {
    listing: Listing,
    walk: Walk,
    lines: Vec<u8>,
    /// The items of the last slice, each with the end of its key in `keys`.
    items: Vec<(usize, Item<'static>)>,
    keys: Vec<u8>,
}

impl Dump {
    pub fn new(listing: Listing) -> Self {
        let (walk, lines) = (Walk::at(listing.cursor), listing.opening().to_vec());
        Self { listing, walk, lines, items: Vec::new(), keys: Vec::new() }
    }

    /// Goes on to the end of a table, or until it has enough lines. `None` if the partition is taken.
    pub fn run(&mut self, partition: &mut OwnPartition, cx: &mut Context) -> Option<()> {
        let Self { listing, walk, lines, items, keys } = self;
        loop {
            partition.visit(cx, |store, _| {
                store.walk(walk, |key, item| {
                    if let Some(key) = listing.own_key(key) {
                        keys.extend_from_slice(key);
                        items.push((keys.len(), item.without_value()));
                    }
                    Verdict::Keep
                })
            })?;
            let (mut start, mut wants_more) = (0, true);
            for (end, item) in items.drain(..) {
                wants_more &=
                    listing.add(lines, &keys[std::mem::replace(&mut start, end)..end], &item, cx.now);
            }
            keys.clear();
            if !wants_more || walk.is_between_tables() {
                return Some(());
            }
            partition.let_others_in(cx);
        }
    }

    pub fn finish(mut self) -> (Listing, Vec<u8>) {
        self.listing.advance(self.walk.cursor());
        (self.listing, self.lines)
    }
}
