//! Runs each connection's requests one after the other, by visiting their partitions.
//!
//! Requests are first staged, and the memory that they will need is loaded for many at once. Then each
//! runs in its turn, from the receive buffer, and its reply goes straight into the output. A round
//! that finds a partition taken is parked with the rest of its requests, and the next round goes on.

use std::collections::VecDeque;
use std::sync::Arc;
use std::sync::mpsc::Sender;

use super::awaited::Awaited;
use super::execute::{self, Executed, RequestOrigin};
use super::hot_reads::HotReads;
use super::parked::{Parked, Runner};
use super::prefetch::{PREFETCH_GROUP, Prefetcher};
use super::round::{Round, RoutedPartitions, VALUE_BYTES_MAX};
use super::steps::{Heat, StepExtras, Steps, Target};
use super::visitor::{Attempt, Visitor, VisitorState};
use crate::base::counters::Event;
use crate::base::operation::{KEY_BYTES_MAX, Key, ROUND_REQUESTS_MAX};
use crate::base::tenant::{self, STORED_KEY_BYTES_MAX, Tenant};
use crate::config::Config;
use crate::protocol::reply::REPLY_BYTES_MAX;
use crate::protocol::{Answer, Dialect, Options, Request, decode_key};
use crate::shard::context::{ConnectionId, Context};
use crate::shard::output::{self, Output};
use crate::shard::piece::Piece;
use crate::store::Read;
use crate::store::{Body, KeyHasher, Pool, Store, TenantSeed};
use crate::sys::preemption;
use crate::transfer::handover::Wanted;

/// Enough requests to hide the latency of memory, and few enough to stay in the first-level cache.
const STAGED_MAX: usize = 64;
/// How often in a row a shard goes back to a partition for the mail that it left there.
const REVISITS_MAX: usize = 16;
const _: () = assert!((STAGED_MAX + ROUND_REQUESTS_MAX + 1) * REPLY_BYTES_MAX <= output::OVERRUN_BYTES);

struct StagedRound<'a> {
    connection: ConnectionId,
    input: &'a [u8],
    /// Where its steps end.
    end: usize,
    /// The length that each reply is expected to have.
    reply_len: u16,
}

/// The rounds whose requests the router has staged. It borrows their input.
#[derive(Default)]
pub struct Staged<'a>(Vec<StagedRound<'a>>);

impl Staged<'_> {
    /// Keeps the memory of an empty list, and forgets what it borrowed from.
    #[inline]
    pub fn recycle<'b>(self) -> Staged<'b> {
        Staged(self.0.into_iter().map(|_| unreachable!("staged rounds have run")).collect())
    }
}

pub struct Router {
    shard: usize,
    partitions: Arc<RoutedPartitions>,
    hasher: KeyHasher,
    /// That of the round that is being staged, and the seed of its hashes. `None` without tenants.
    tenant: Option<Tenant>,
    seed: TenantSeed,
    always_forwards: bool,
    steps: Steps,
    prefetcher: Prefetcher,
    hot_reads: HotReads,
    parked: Parked,
    visits: VisitorState,
    /// Of the shard's own partition, as last reported.
    partition_requests: u64,
    /// While the items of a predecessor are arriving.
    awaited: Option<Box<Awaited>>,
}

impl Router {
    pub fn new(shard: usize, partitions: &Arc<RoutedPartitions>, pool: &Arc<Pool>, config: &Config) -> Self {
        Self {
            shard,
            partitions: Arc::clone(partitions),
            hasher: pool.hasher(),
            tenant: pool.tenants().map(|_| Tenant::DEFAULT),
            seed: pool.hasher().seed(Tenant::DEFAULT),
            always_forwards: config.always_forward,
            steps: Steps::default(),
            prefetcher: Prefetcher::default(),
            hot_reads: HotReads::new(),
            parked: Parked::new(
                shard,
                pool.budget.partitions(),
                config.always_forward,
                VALUE_BYTES_MAX.min(pool.transit_share() / 16),
            ),
            visits: VisitorState::new(partitions.count()),
            partition_requests: 0,
            awaited: None,
        }
    }

    /// Call it before staging a connection's requests.
    #[inline(always)]
    pub fn begin_round(&mut self, connection: ConnectionId, cx: &Context) {
        if let Some(tenant) = &mut self.tenant {
            *tenant = cx.peers[connection].tenant;
            self.seed = self.hasher.seed(*tenant);
        }
    }

    #[inline(always)]
    fn target(&mut self, key: &[u8], is_read: bool, cx: &mut Context) -> Target {
        let hash = self.hasher.hash_from(self.seed, key);
        let number = self.hasher.partition(hash);
        cx.hot_keys.see(&self.tenant, key, hash);
        let partition = self.partitions.get(number);
        let heat =
            partition.hot_table().map_or(Heat::Other, |table| self.hot_reads.classify(table, hash, is_read));
        if !heat.is_hot() {
            partition.prefetch_index(hash);
        }
        Target { hash, partition: number as u16, heat }
    }

    /// Stages a request that lies in `input` and needs no options.
    #[inline(always)]
    pub fn stage(&mut self, input: &[u8], request: Request, cx: &mut Context) {
        let target = self.target(request.key, request.form.is_read(), cx);
        self.steps.push(input, request, target);
    }

    /// Stages any other. Without an `input` that it lies in, its bytes are copied.
    pub fn stage_with_options(
        &mut self,
        input: Option<&[u8]>,
        request: Request,
        (options, body): (&Options, Option<Body>),
        cx: &mut Context,
    ) {
        let (mut decoded, mut request): (_, Request) = (None, request);
        let is_encoded = options.dialect.has_encoded_key();
        if is_encoded {
            let decoded = decoded.insert([0; KEY_BYTES_MAX]);
            request.key = decode_key(request.key, decoded).expect("the parser checked the key");
        }
        let target = self.target(request.key, options.op.is_read_only(), cx);
        if body.is_some() {
            self.prefetcher.note_body();
        }
        self.steps.push_extras(StepExtras::Options(*options, body));
        match input.filter(|_| !is_encoded) {
            Some(input) => self.steps.push(input, request, target),
            None => self.steps.push_owned(request, target),
        }
    }

    pub fn stage_answer(&mut self, answer: Answer, dialect: Dialect) {
        self.steps.push_answer(answer, dialect);
    }

    /// Makes a round of what has been staged since the last. True if it is time to `run`.
    #[inline]
    pub fn end_round<'a>(
        &self,
        staged: &mut Staged<'a>,
        connection: ConnectionId,
        input: &'a [u8],
        reply_len: u16,
    ) -> bool {
        staged.0.push(StagedRound { connection, input, end: self.steps.len(), reply_len });
        self.steps.len() >= STAGED_MAX
    }

    /// Runs the staged rounds. Each ends with its replies sealed in the output, or is parked.
    #[inline]
    pub fn run(&mut self, staged: &mut Staged, output: &mut Output, cx: &mut Context) {
        match self.tenant {
            None => self.run_rounds::<false>(staged, output, cx),
            Some(_) => self.run_rounds::<true>(staged, output, cx),
        }
    }

    /// Compiled twice, so that a server without tenants spends nothing on them.
    #[inline(never)]
    fn run_rounds<const HAS_TENANTS: bool>(
        &mut self,
        staged: &mut Staged,
        output: &mut Output,
        cx: &mut Context,
    ) {
        let Self { shard, partitions, steps, prefetcher, hot_reads, parked, visits, awaited, .. } = self;
        let mut visitor = Visitor::new(partitions, visits);
        let has_company = staged.0.len() > 1 || !parked.is_empty();
        let (mut next, mut prefetched, mut forwarded) = (0, 0, 0);
        let key_buffer = &mut [0; STORED_KEY_BYTES_MAX];
        for round in staged.0.drain(..) {
            let tenant = HAS_TENANTS.then(|| cx.peers[round.connection].tenant);
            if let Some(awaited) = awaited
                && awaited.wants_any((steps, next..round.end), (round.input, tenant), &mut visitor, cx)
            {
                let rest = set_aside((&round, tenant), steps, next, parked, output, cx);
                parked.count(&rest);
                awaited.hold(rest);
                next = round.end;
                continue;
            }
            let (first, mut value_room) = (next, parked.value_bytes_max());
            let has_ended = loop {
                if next == round.end {
                    break true;
                }
                if next >= prefetched {
                    prefetched = steps.len().min(next + PREFETCH_GROUP);
                    // A request and its reply have one value between them.
                    let item_len = || usize::from(round.reply_len) + round.input.len() / (round.end - first);
                    prefetcher.load((steps, next..prefetched), item_len, parked, &mut visitor, cx);
                }
                preemption::point();
                let target = steps.target(next);
                let (partition, (request, extras)) = (target.partition.into(), steps.get(next, round.input));
                let key =
                    Key { bytes: tenant::stored_key(tenant, request.key, key_buffer), hash: target.hash };
                let origin = RequestOrigin::Own(round.connection);
                if target.is_answer() {
                    let len = execute::answer(extras, output.room());
                    output.commit(len, None);
                    next += 1;
                    continue;
                } else if target.heat.is_hot_read() && partitions.get(partition).may_publish(key.hash) {
                    // A stay does not notice a flush, so it must not go on after a read that may have.
                    visitor.leave(cx);
                    let has_room = output.has_room_for_pages();
                    let (request, room) = ((request, extras.as_deref()), (output.room(), has_room));
                    if let Some((rendered, pages)) =
                        hot_reads.answer((partitions, partition, key), request, (origin, cx), room)
                    {
                        output.commit_copied(rendered, pages);
                        cx.tenant_counters.record_hot_read(tenant);
                        next += 1;
                        continue;
                    }
                }
                if value_room == 0 {
                    break false;
                }
                if !visitor.is_in(partition) {
                    if parked.must_wait(partition, &visitor, has_company) {
                        break false;
                    } else if !visitor.enter(partition, parked.attempt_for(partition), cx) {
                        cx.counters.count(Event::PartitionTaken);
                        break false;
                    }
                    visitor.synchronize(cx);
                }
                let executed = execute::in_store(
                    visitor.store(),
                    cx,
                    (request, extras),
                    (key, origin, tenant),
                    output.room(),
                );
                match executed {
                    Executed::Answered(len, None) => output.commit(len, None),
                    Executed::Answered(len, Some((at, body))) => {
                        value_room = value_room.saturating_sub(body.len());
                        output.commit(len, Some((at, body)));
                        prefetcher.note_body();
                    }
                    Executed::Deferred(deferred) => {
                        value_room = value_room.saturating_sub(deferred.value_len());
                        output.defer(deferred.pin(visitor.store(), key));
                    }
                    Executed::Compressed(mut expansion) if expansion.is_read() => {
                        expansion.copy_out(visitor.store(), key);
                        visitor.store().count_requests(1);
                        if !request.form.is_read() {
                            visitor.note_write(cx);
                        }
                        visitor.finish_read(partition, expansion, cx, |expansion, pool| {
                            if !output.commit_expanded(expansion, pool) {
                                value_room = 0;
                            }
                        });
                        (forwarded, next) = (forwarded + usize::from(partition != *shard), next + 1);
                        continue;
                    }
                    // The parked round will find the same, and take it from there.
                    Executed::Blocked(_) | Executed::Compressed(_) => break false,
                }
                visitor.store().count_requests(1);
                forwarded += usize::from(partition != *shard);
                if target.heat == Heat::Nominee {
                    visitor.store().nominate(key);
                }
                if !request.form.is_read() {
                    visitor.note_write(cx);
                }
                next += 1;
            };
            if has_ended {
                output.seal(round.connection);
            } else {
                visitor.leave(cx);
                let rest = set_aside((&round, tenant), steps, next, parked, output, cx);
                parked.park(rest);
                next = round.end;
            }
        }
        cx.counters.add(Event::Forwarded, forwarded);
        cx.counters.add(Event::Visit, forwarded);
        visitor.leave(cx);
        steps.clear();
        if let Some(awaited) = awaited {
            awaited.ask();
        }
    }

    /// From now on a round runs only once `predecessor` has been asked for its keys that are not here.
    pub fn await_items(&mut self, predecessor: Sender<Wanted>) {
        self.awaited = Some(Box::new(Awaited::new(self.shard, predecessor)));
    }

    /// Lets the oldest rounds that wait for items run. With `None`, no more items will come.
    pub fn release_awaited(&mut self, rounds: Option<usize>, cx: &mut Context) {
        let Some(awaited) = &mut self.awaited else { return };
        let released = awaited.release(rounds.unwrap_or(usize::MAX));
        self.awaited.take_if(|_| rounds.is_none());
        self.with_runner(cx, |parked, runner| {
            released.into_iter().for_each(|round| parked.move_on(round, runner))
        });
    }

    fn with_runner(&mut self, cx: &mut Context, work: impl FnOnce(&mut Parked, &mut Runner)) {
        let Self { partitions, visits, hot_reads, parked, .. } = self;
        cx.with_room(|cx, room| {
            work(parked, &mut Runner { visitor: Visitor::new(partitions, visits), hot_reads, cx, room })
        });
    }

    /// Moves the parked rounds on, and runs the batches that other shards have left for this thread.
    #[inline]
    pub fn run_parked(&mut self, output: &mut Output, cx: &mut Context) {
        if self.always_forwards && self.partitions.get(self.shard).latch().has_mail() {
            self.visits.to_revisit.push(self.shard);
        }
        self.revisit(cx);
        if !self.parked.is_empty() {
            self.with_runner(cx, Parked::sweep);
            self.parked.write_complete(output);
        }
    }

    /// Goes back to the partitions that had mail when this thread left them.
    #[inline]
    pub fn revisit(&mut self, cx: &mut Context) {
        if !self.visits.to_revisit.is_empty() {
            self.revisit_all(cx);
        }
    }

    fn revisit_all(&mut self, cx: &mut Context) {
        for _ in 0..REVISITS_MAX {
            self.visits.to_revisit.sort_unstable();
            self.visits.to_revisit.dedup();
            let count = self.visits.to_revisit.len();
            for index in 0..count {
                self.visit(self.visits.to_revisit[index], Attempt::Once, cx, |_, _| {});
            }
            self.visits.to_revisit.drain(..count);
        }
    }

    /// The requests that have run inside the shard's own partition since the last call.
    pub fn take_partition_requests(&mut self) -> u64 {
        let requests = self.partitions.get(self.shard).requests();
        requests - std::mem::replace(&mut self.partition_requests, requests)
    }

    /// Runs `work` in a partition, unless that is taken.
    #[inline]
    pub fn visit<T>(
        &mut self,
        partition: usize,
        attempt: Attempt,
        cx: &mut Context,
        work: impl FnOnce(&mut Store, &mut Context) -> T,
    ) -> Option<T> {
        Visitor::new(&self.partitions, &mut self.visits)
            .run(partition, attempt, cx, |stay, cx| work(stay, cx))
    }

    /// A round whose next request changes a value that is not plain, and the read for that value.
    pub fn pop_blocked(&mut self) -> Option<(Box<Round>, Read)> {
        let mut round = self.parked.pop_blocked()?;
        let read = *round.read.take().expect("it is blocked by its read");
        Some((round, read))
    }

    /// Takes such a round back. Without its read, the request is refused.
    pub fn unblock(&mut self, mut round: Box<Round>, read: Option<Read>) {
        match read {
            Some(read) => round.read = Some(Box::new(read)),
            None => round.refuse_next(),
        }
        self.parked.park(round);
    }

    /// A connection whose round has just paused. `resume` it when its socket has taken the replies so far.
    #[inline]
    pub fn pop_paused(&mut self) -> Option<ConnectionId> {
        self.parked.pop_paused()
    }

    pub fn paused(&self) -> Vec<ConnectionId> {
        self.parked.paused()
    }

    /// See [`Parked::resume`].
    pub fn resume(&mut self, id: ConnectionId, backlog: Option<VecDeque<Piece>>) -> bool {
        self.parked.resume(id, backlog)
    }

    pub fn forget(&mut self, id: ConnectionId) {
        self.parked.forget(id);
    }

    /// Whether new rounds must wait for parked ones to end.
    #[inline]
    pub fn is_full(&self) -> bool {
        self.parked.is_full()
    }

    pub fn is_idle(&self) -> bool {
        self.parked.is_empty() && self.visits.to_revisit.is_empty()
    }

    #[inline]
    pub fn has_work(&self) -> bool {
        self.parked.has_work() || !self.visits.to_revisit.is_empty()
    }

    pub fn sleep_micros_max(&self) -> u64 {
        self.parked.sleep_micros_max()
    }

    /// Call it once a second.
    pub fn shrink(&mut self) {
        self.parked.shrink();
    }
}

/// Makes what is left of a round, from `next` on, independent of its input.
#[cold]
fn set_aside(
    (staged, tenant): (&StagedRound, Option<Tenant>),
    steps: &mut Steps,
    next: usize,
    parked: &mut Parked,
    output: &mut Output,
    cx: &Context,
) -> Box<Round> {
    let mut round = parked.new_round();
    output.take_unsealed(&mut round.replies);
    (next..staged.end).for_each(|index| steps.move_to(index, staged.input, &mut round.steps));
    (round.connection, round.tenant) = (staged.connection, tenant);
    round.peer.clone_from(&cx.peers[staged.connection]);
    round.weight =
        round.steps.owned_bytes() + round.replies.len() + round.steps.len() * usize::from(staged.reply_len);
    round
}
