//! Runs one request and renders its reply. Every route to a partition ends here.

use std::sync::Arc;

use super::steps::Side;
use crate::base::counters::Event;
use crate::base::operation::{Item, Key, Outcome};
use crate::observe::observer::Change;
use crate::observe::peer::Peer;
use crate::observe::watch::lines::Access;
use crate::protocol::reply::{self, Room};
use crate::protocol::{Options, Request};
use crate::shard::context::{ConnectionId, Context};
use crate::store::{Body, Store};

/// The length of a reply, and its large value with the place where that belongs.
pub type Reply<'a> = (usize, Option<(usize, &'a Arc<Body>)>);

/// Whose request it is.
#[derive(Clone, Copy)]
pub enum Origin<'a> {
    /// A connection of the running thread.
    Own(ConnectionId),
    /// A parked round, which any thread may run.
    Parked(&'a Peer),
}

impl<'a> Origin<'a> {
    fn peer(self, peers: &'a [Peer]) -> &'a Peer {
        match self {
            Self::Own(connection) => &peers[connection],
            Self::Parked(peer) => peer,
        }
    }
}

#[inline(always)]
pub fn in_store<'a>(
    store: &'a mut Store,
    cx: &'a mut Context,
    (request, side): (Request, Option<&mut Side>),
    (hash, origin): (u64, Origin),
    room: &mut Room,
) -> Reply<'a> {
    let key = Key { bytes: request.key, hash };
    match side {
        None if !cx.observer.is_due(request.form.is_read()) => request.expand(
            #[inline(always)]
            move |options, value| {
                let now = store.now();
                let (outcome, body) = store.apply(&mut cx.counters, &options.op, key, value, None);
                let rendered = reply::render(room, key.bytes, options, &outcome, now);
                (rendered.len, rendered.body_at.zip(body))
            },
        ),
        None => {
            request.expand(|options, value| observed(store, cx, (options, origin), key, (value, None), room))
        }
        Some(Side::Options(options, body)) => {
            with_options(store, cx, (options, origin), key, (request.data, body.take()), room)
        }
        Some(Side::Answer(..)) => unreachable!("an answer has no partition"),
    }
}

#[inline(never)]
fn with_options<'a>(
    store: &'a mut Store,
    cx: &'a mut Context,
    (options, origin): (&Options, Origin),
    key: Key,
    (value, body): (&[u8], Option<Body>),
    room: &mut Room,
) -> Reply<'a> {
    if cx.observer.is_due(options.op.is_read()) {
        return observed(store, cx, (options, origin), key, (value, body), room);
    }
    let now = store.now();
    let (outcome, body) = store.apply(&mut cx.counters, &options.op, key, value, body);
    let rendered = reply::render(room, key.bytes, options, &outcome, now);
    (rendered.len, rendered.body_at.zip(body))
}

/// The same for a request that somebody listens for.
#[cold]
#[inline(never)]
fn observed<'a>(
    store: &'a mut Store,
    cx: &'a mut Context,
    (options, origin): (&Options, Origin),
    key: Key,
    (value, body): (&[u8], Option<Body>),
    room: &mut Room,
) -> Reply<'a> {
    let (Context { observer, counters, peers, .. }, now) = (cx, store.now());
    observer.take_removals(counters, now);
    let (interest, peer) = (observer.expect(key.bytes, &options.op), origin.peer(peers));
    let mut change = Change {
        before: if interest.needs_before() { store.peek(key) } else { None },
        after: None,
        offered_len: value.len() + body.as_ref().map_or(0, Body::len),
    };
    if interest.needs_after() {
        let outcome = store.apply(counters, &options.op, key, value, body).0.without_value();
        change.after = store.peek(key);
        observer.record(interest, &Access { key: key.bytes, options, outcome: &outcome, peer, now }, &change);
        return (reply::render(room, key.bytes, options, &outcome, now).len, None);
    }
    let (outcome, body) = store.apply(counters, &options.op, key, value, body);
    observer.record(interest, &Access { key: key.bytes, options, outcome: &outcome, peer, now }, &change);
    let rendered = reply::render(room, key.bytes, options, &outcome, now);
    (rendered.len, rendered.body_at.zip(body))
}

/// Answers a read with a hot copy's item, and returns the length of the reply.
#[inline(never)]
pub fn from_copy(
    item: Item,
    cx: &mut Context,
    (request, origin): (Request, Origin),
    side: Option<&mut Side>,
    room: &mut Room,
) -> usize {
    let options = match side {
        Some(Side::Options(options, _)) => *options,
        _ => request.expand(|options, _| *options),
    };
    cx.counters.count(Event::CopyHit);
    cx.counters.count_item(Event::GetHit, item.size);
    if cx.observer.is_due(true) {
        observe_copy(item, cx, request.key, &options, origin);
    }
    reply::render(room, request.key, &options, &Outcome::Found(item), cx.now).len
}

#[cold]
#[inline(never)]
fn observe_copy(item: Item, cx: &mut Context, key: &[u8], options: &Options, origin: Origin) {
    let access =
        Access { key, options, outcome: &Outcome::Found(item), peer: origin.peer(&cx.peers), now: cx.now };
    let interest = cx.observer.expect(key, &options.op);
    cx.observer.record(
        interest,
        &access,
        &Change { before: Some(item.without_value()), ..Change::default() },
    );
}

pub fn answer(side: Option<&mut Side>, room: &mut Room) -> usize {
    let Some(Side::Answer(answer, dialect)) = side else {
        unreachable!("a step with no partition is an answer")
    };
    reply::answer(room, answer, dialect).len
}
