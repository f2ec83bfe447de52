//! Runs one request and renders its reply. Every route to a partition ends here.

use std::hint;
use std::sync::Arc;

use super::steps::StepExtras;
use crate::base::counters::Event;
use crate::base::operation::{Item, Key, Now, Outcome, ValueForm};
use crate::base::tenant::Tenant;
use crate::observe::observer::KeyChange;
use crate::observe::peer::Peer;
use crate::observe::watch::lines::ObservedRequest;
use crate::protocol::reply::{self, Rendered, ReplyBuffer};
use crate::protocol::{Options, Request};
use crate::shard::context::{ConnectionId, Context};
use crate::shard::expansion::{Expansion, Expansions};
use crate::shard::replies::Deferred;
use crate::store::{Applied, Body, Obstacle, Read, Store};

pub enum Executed<'a> {
    /// The length of its reply, and its large value with the place where that belongs.
    Answered(usize, Option<(usize, &'a Arc<Body>)>),
    /// It has run, but its reply needs a value that is not plain.
    Deferred(Box<Deferred>),
    /// It cannot run until this read has brought its item's value back.
    Blocked(Box<Read>),
    /// Its value must be expanded: for its reply if it is a read, and otherwise before it can run.
    Compressed(Box<Expansion>),
}

#[inline(always)]
fn render<'a>(
    room: &mut ReplyBuffer,
    key: &[u8],
    options: &Options,
    (outcome, body): Applied<'a>,
    (now, expansions): (Now, &mut Expansions),
) -> Executed<'a> {
    let rendered = reply::render(room, key, options, &outcome, now);
    match outcome {
        Outcome::Found(item) if !item.is_plain() && rendered.body_at.is_some() => {
            hint::cold_path();
            let item = item.without_value();
            match item.form {
                ValueForm::Compressed => Executed::Compressed(expansions.start(Some((*options, item, now)))),
                _ => Executed::Deferred(Deferred::new(*options, key, item, now)),
            }
        }
        _ => Executed::Answered(rendered.len, rendered.body_at.zip(body)),
    }
}

/// Whose request it is.
#[derive(Clone, Copy)]
pub enum RequestOrigin<'a> {
    /// A connection of the running thread.
    Own(ConnectionId),
    /// A parked round, which any thread may run.
    Parked(&'a Peer),
}

impl<'a> RequestOrigin<'a> {
    fn peer(self, peers: &'a [Peer]) -> &'a Peer {
        match self {
            Self::Own(connection) => &peers[connection],
            Self::Parked(peer) => peer,
        }
    }
}

/// `key` is the request's as the store has it, and `tenant` is `None` on a server without any.
#[inline(always)]
pub fn in_store<'a>(
    store: &'a mut Store,
    cx: &'a mut Context,
    (request, extras): (Request, Option<&mut StepExtras>),
    (Key { bytes, hash }, origin, tenant): (Key, RequestOrigin, Option<Tenant>),
    room: &mut ReplyBuffer,
) -> Executed<'a> {
    // Made anew for each call. One that lay in memory would be copied whole, which waits for all earlier stores.
    let key = move || Key { bytes, hash };
    // Before the request is expanded, since a call after that would keep its options from being constants.
    let may_store = match &extras {
        Some(StepExtras::Options(options, _)) => options.op.may_store(),
        _ => !request.form.is_read(),
    };
    if let Some(tenant) = tenant {
        store.prepare_for(tenant, &mut cx.counters, may_store, key());
    }
    match extras {
        None if !cx.observer.is_due(request.form.is_read()) => request.expand(
            #[inline(always)]
            move |options, value| {
                let now = store.now();
                let applied = store.apply(&mut cx.counters, &options.op, key(), value, None);
                if let Some(tenant) = tenant {
                    cx.tenant_counters.record((tenant, key()), &options.op, &applied.0, now);
                }
                render(room, request.key, options, applied, (now, &mut cx.expansions))
            },
        ),
        None => request
            .expand(|options, value| observed(store, cx, (options, origin), key(), (value, None), room)),
        Some(StepExtras::Options(options, body)) => match tenant {
            None => with_options::<false>(store, cx, (options, origin), key(), (request.data, body), room),
            Some(_) => with_options::<true>(store, cx, (options, origin), key(), (request.data, body), room),
        },
        Some(StepExtras::Answer(..)) => unreachable!("an answer has no partition"),
    }
}

#[inline(never)]
fn with_options<'a, const HAS_TENANTS: bool>(
    store: &'a mut Store,
    cx: &'a mut Context,
    (options, origin): (&Options, RequestOrigin),
    key: Key,
    (value, body): (&[u8], &mut Option<Body>),
    room: &mut ReplyBuffer,
) -> Executed<'a> {
    if options.op.changes_value()
        && let Some(obstacle) = store.forms().prepare_change(key)
    {
        return match obstacle {
            Obstacle::Read(read) => Executed::Blocked(Box::new(read)),
            Obstacle::Compressed => Executed::Compressed(cx.expansions.start(None)),
        };
    }
    in_any_form(store, cx, (options, origin), (key, HAS_TENANTS), (value, body), room)
}

/// Runs a change that has found no room for its item's plain value, and so fails as it would with that.
#[cold]
pub fn without_room<'a>(
    store: &'a mut Store,
    cx: &'a mut Context,
    (options, value, body): (&Options, &[u8], &mut Option<Body>),
    (key, origin, tenant): (Key, RequestOrigin, Option<Tenant>),
    room: &mut ReplyBuffer,
) -> Executed<'a> {
    tenant.inspect(|&tenant| store.prepare_for(tenant, &mut cx.counters, true, key));
    in_any_form(store, cx, (options, origin), (key, tenant.is_some()), (value, body), room)
}

#[inline(always)]
fn in_any_form<'a>(
    store: &'a mut Store,
    cx: &'a mut Context,
    (options, origin): (&Options, RequestOrigin),
    (key, has_tenants): (Key, bool),
    (value, body): (&[u8], &mut Option<Body>),
    room: &mut ReplyBuffer,
) -> Executed<'a> {
    let body = body.take();
    if cx.observer.is_due(options.op.is_read()) {
        return observed(store, cx, (options, origin), key, (value, body), room);
    }
    let (now, client_key) = (store.now(), store.pool().client_key(key.bytes));
    let applied = store.apply(&mut cx.counters, &options.op, key, value, body);
    if has_tenants {
        cx.tenant_counters.record((Tenant::split(key.bytes).0, key), &options.op, &applied.0, now);
    }
    render(room, client_key, options, applied, (now, &mut cx.expansions))
}

/// The same for a request that somebody listens for.
#[cold]
#[inline(never)]
fn observed<'a>(
    store: &'a mut Store,
    cx: &'a mut Context,
    (options, origin): (&Options, RequestOrigin),
    key: Key,
    (value, body): (&[u8], Option<Body>),
    room: &mut ReplyBuffer,
) -> Executed<'a> {
    let (Context { observer, counters, tenant_counters, peers, expansions, .. }, now) = (cx, store.now());
    let client_key = store.pool().client_key(key.bytes);
    observer.take_removals(counters, now);
    let (peer, has_tenants) = (origin.peer(peers), store.pool().tenants().is_some());
    let interest = observer.expect(peer.tenant, client_key, &options.op);
    let mut count = |outcome: &Outcome| {
        has_tenants.then(|| tenant_counters.record((peer.tenant, key), &options.op, outcome, now))
    };
    let mut change = KeyChange {
        before: if interest.needs_before() { store.peek(key) } else { None },
        after: None,
        offered_len: value.len() + body.as_ref().map_or(0, Body::len),
    };
    if interest.needs_after() {
        let outcome = store.apply(counters, &options.op, key, value, body).0.without_value();
        change.after = store.peek(key);
        count(&outcome);
        observer.record(
            interest,
            &ObservedRequest { key: client_key, options, outcome: &outcome, peer, now },
            &change,
        );
        return render(room, client_key, options, (outcome, None), (now, expansions));
    }
    let (outcome, body) = store.apply(counters, &options.op, key, value, body);
    count(&outcome);
    observer.record(
        interest,
        &ObservedRequest { key: client_key, options, outcome: &outcome, peer, now },
        &change,
    );
    render(room, client_key, options, (outcome, body), (now, expansions))
}

/// Answers a read with an item from a hot table.
#[inline(always)]
pub fn from_hot_table(
    item: Item,
    cx: &mut Context,
    (key, options): (&[u8], &Options),
    origin: RequestOrigin,
    room: &mut ReplyBuffer,
) -> Rendered {
    cx.counters.count(Event::HotRead);
    cx.counters.count_item(Event::GetHit, item.size);
    if cx.observer.is_due(true) {
        observe_hot_read(item, cx, key, options, origin);
    }
    reply::render(room, key, options, &Outcome::Found(item), cx.now)
}

#[cold]
#[inline(never)]
fn observe_hot_read(item: Item, cx: &mut Context, key: &[u8], options: &Options, origin: RequestOrigin) {
    let access = ObservedRequest {
        key,
        options,
        outcome: &Outcome::Found(item),
        peer: origin.peer(&cx.peers),
        now: cx.now,
    };
    let interest = cx.observer.expect(access.peer.tenant, key, &options.op);
    cx.observer.record(
        interest,
        &access,
        &KeyChange { before: Some(item.without_value()), ..KeyChange::default() },
    );
}

pub fn answer(extras: Option<&mut StepExtras>, room: &mut ReplyBuffer) -> usize {
    let Some(StepExtras::Answer(answer, dialect)) = extras else {
        unreachable!("a step with no partition is an answer")
    };
    reply::answer(room, answer, dialect).len
}
