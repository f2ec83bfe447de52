//! Runs one request and renders its reply. Every route to a partition ends here.

use std::sync::Arc;

use super::steps::Side;
use crate::base::counters::Event;
use crate::base::operation::{Item, Key, Outcome};
use crate::protocol::reply::{self, Room};
use crate::protocol::{Options, Request};
use crate::shard::context::Context;
use crate::store::{Body, Store};

/// The length of a reply, and its large value with the place where that belongs.
pub type Reply<'a> = (usize, Option<(usize, &'a Arc<Body>)>);

#[inline(always)]
pub fn in_store<'a>(
    store: &'a mut Store,
    cx: &'a mut Context,
    (request, side): (Request, Option<&mut Side>),
    hash: u64,
    room: &mut Room,
) -> Reply<'a> {
    let key = Key { bytes: request.key, hash };
    match side {
        None if !cx.prefixes.is_on => request.expand(
            #[inline(always)]
            move |options, value| {
                let now = store.now();
                let (outcome, body) = store.apply(&mut cx.counters, &options.op, key, value, None);
                let rendered = reply::render(room, key.bytes, options, &outcome, now);
                (rendered.len, rendered.body_at.zip(body))
            },
        ),
        None => request.expand(|options, value| with_options(store, cx, options, key, value, None, room)),
        Some(Side::Options(options, body)) => {
            with_options(store, cx, options, key, request.data, body.take(), room)
        }
        Some(Side::Answer(..)) => unreachable!("an answer has no partition"),
    }
}

#[inline(never)]
fn with_options<'a>(
    store: &'a mut Store,
    cx: &'a mut Context,
    options: &Options,
    key: Key,
    value: &[u8],
    body: Option<Body>,
    room: &mut Room,
) -> Reply<'a> {
    let now = store.now();
    let (outcome, body) = store.apply(&mut cx.counters, &options.op, key, value, body);
    if cx.prefixes.is_on {
        cx.prefixes.record(key.bytes, &options.op, &outcome);
    }
    let rendered = reply::render(room, key.bytes, options, &outcome, now);
    (rendered.len, rendered.body_at.zip(body))
}

/// Answers a read with a hot copy's item, and returns the length of the reply.
#[inline(never)]
pub fn from_copy(
    item: Item,
    cx: &mut Context,
    request: Request,
    side: Option<&mut Side>,
    room: &mut Room,
) -> usize {
    let options = match side {
        Some(Side::Options(options, _)) => *options,
        _ => request.expand(|options, _| *options),
    };
    cx.counters.count(Event::CopyHit);
    cx.counters.count_item(Event::GetHit, item.size);
    if cx.prefixes.is_on {
        cx.prefixes.record(request.key, &options.op, &Outcome::Found(item));
    }
    reply::render(room, request.key, &options, &Outcome::Found(item), cx.now).len
}

pub fn answer(side: Option<&mut Side>, room: &mut Room) -> usize {
    let Some(Side::Answer(answer, dialect)) = side else {
        unreachable!("a step with no partition is an answer")
    };
    reply::answer(room, answer, dialect).len
}
