//! A scaled-down cache of sampled keys. It has no values, and evicts by the real policy.

use crate::base::holdings::Queue;
use crate::base::operation::NEVER;
use crate::store::policy::{Balance, Ghost, Policy, Position, QueueState, Use};

/// The clock of arrivals. It wraps around after eight turnovers, which no item lasts in a queue.
const TICKS_PER_TURNOVER: u64 = 256;
const TICK_MASK: u16 = 0x7ff;
/// The real partitions also judge a batch of items between two looks at the balance.
const CONSULTS_PER_TURNOVER: u64 = 32;

const NONE: u16 = u16::MAX;

/// ```text
///  15     14  13   12  11 10           0
/// | queue+1 | read | mark | arrival tick |   held
/// | 0       |            ghost, or zero  |   not held
/// ```
#[derive(Clone, Copy, Default)]
struct NodeState(u16);

impl NodeState {
    fn held(queue: Queue, was_read: bool, mark: Use, tick: u16) -> Self {
        Self((queue as u16 + 1) << 14 | u16::from(was_read) << 13 | (mark as u16) << 11 | tick & TICK_MASK)
    }

    fn queue(self) -> Option<Queue> {
        usize::from(self.0 >> 14).checked_sub(1).map(|queue| Queue::ALL[queue])
    }

    fn was_read(self) -> bool {
        self.0 >> 13 & 1 == 1
    }

    fn mark(self) -> Use {
        Use::from_bits(u32::from(self.0 >> 11))
    }

    fn ghost(self) -> Option<Ghost> {
        Ghost::from_bits(self.0).filter(|_| self.queue().is_none())
    }
}

#[derive(Clone, Copy, Default)]
struct Node {
    state: NodeState,
    older: u16,
    newer: u16,
}

#[derive(Clone, Copy)]
struct List {
    oldest: u16,
    newest: u16,
    bytes: u64,
}

/// Keys are known by their slots. The caller keeps their sizes, which all miniatures share.
pub struct Miniature {
    nodes: Box<[Node]>,
    /// Each miniature has its own, since each stores an item when it has missed it.
    expiries: Box<[u32]>,
    lists: [List; 3],
    capacity: u64,
    /// In turnovers.
    clock: f64,
    unweighed_bytes: u64,
    policy: Policy,
    balance: Balance,
}

impl Miniature {
    pub fn new(slots: usize) -> Self {
        assert!(slots <= usize::from(NONE));
        Self {
            nodes: vec![Node::default(); slots].into(),
            expiries: vec![NEVER; slots].into(),
            lists: [List { oldest: NONE, newest: NONE, bytes: 0 }; 3],
            capacity: 1,
            clock: 0.0,
            unweighed_bytes: 0,
            policy: Policy::default(),
            balance: Balance::default(),
        }
    }

    /// Takes effect with the next item that is added.
    pub fn set_capacity(&mut self, bytes: u64) {
        self.capacity = bytes.max(1);
    }

    pub fn holds(&self, slot: usize) -> bool {
        self.nodes[slot].state.queue().is_some()
    }

    fn tick(&self) -> u16 {
        (self.clock * TICKS_PER_TURNOVER as f64) as u64 as u16
    }

    fn age(&self, slot: u16) -> Option<u64> {
        let ticks = self.tick().wrapping_sub(self.nodes.get(usize::from(slot))?.state.0) & TICK_MASK;
        Some(u64::from(ticks) * self.capacity / TICKS_PER_TURNOVER)
    }

    fn queue_age(&self, queue: Queue) -> Option<u64> {
        self.age(self.lists[queue as usize].oldest)
    }

    /// Marks a key as used, if it is held. A write leaves a value that has not been read.
    pub fn note_use(&mut self, slot: usize, is_read: bool, is_burst: bool) {
        let state = self.nodes[slot].state;
        let Some(queue) = state.queue() else { return };
        let mut mark = state.mark();
        if mark != Use::Late {
            let age = |slot| self.age(slot).unwrap_or(0);
            let (age, queue_age) = (age(slot as u16), age(self.lists[queue as usize].oldest));
            mark = self.policy.note_use(mark, is_burst, || Position { queue, age, queue_age });
        }
        self.nodes[slot].state = NodeState::held(queue, is_read, mark, state.0);
    }

    /// Reads a key, or lets the policy learn from its ghost. True if it is held.
    pub fn look_up(&mut self, slot: usize, size: u32, is_burst: bool) -> bool {
        let state = self.nodes[slot].state;
        if let Some(queue) = state.queue() {
            if queue == Queue::Probation && !state.was_read() && state.mark() == Use::Never {
                self.policy.note_first_read(size);
            }
            self.note_use(slot, true, is_burst);
            return true;
        }
        self.policy.note_miss();
        if let Some(mut ghost) = state.ghost() {
            self.policy.note_ghost_hit(&mut ghost);
            self.nodes[slot].state = NodeState(ghost.bits());
        }
        false
    }

    pub fn set_expiry(&mut self, slot: usize, expiry: u32) {
        self.expiries[slot] = expiry;
    }

    /// Call it before the size of a key changes.
    pub fn resize(&mut self, slot: usize, old: u32, new: u32) {
        if let Some(queue) = self.nodes[slot].state.queue() {
            let bytes = &mut self.lists[queue as usize].bytes;
            *bytes = *bytes - u64::from(old) + u64::from(new);
        }
    }

    /// Adds a key that is not held.
    pub fn add(&mut self, slot: usize, expiry: u32, sizes: &[u32]) {
        let ages = Queue::ALL.map(|queue| self.queue_age(queue));
        let queue =
            self.policy.admit(self.nodes[slot].state.ghost(), sizes[slot], |queue| ages[queue as usize]);
        self.expiries[slot] = expiry;
        self.push(slot, queue, false, sizes[slot]);
        // As in a partition, what takes the place of deleted items ages nothing.
        if self.is_overfull() {
            self.clock += f64::from(sizes[slot]) / self.capacity as f64;
        }
        while self.is_overfull() {
            self.judge_oldest(sizes);
        }
    }

    fn is_overfull(&self) -> bool {
        self.lists.iter().map(|list| list.bytes).sum::<u64>() > self.capacity
    }

    fn judge_oldest(&mut self, sizes: &[u32]) {
        self.policy.set_capacity(self.capacity);
        if self.unweighed_bytes * CONSULTS_PER_TURNOVER >= self.capacity {
            self.unweighed_bytes = 0;
            self.policy.consult(&mut self.balance, 1);
        }
        let state = |queue: Queue| {
            let bytes = self.lists[queue as usize].bytes;
            Some(QueueState { bytes, age: self.queue_age(queue)?, is_recent: false })
        };
        let queue = self.policy.next_queue(state).expect("it holds too much");
        let slot = usize::from(self.lists[queue as usize].oldest);
        let state = self.nodes[slot].state;
        let terms = self.policy.terms(queue, self.lists[queue as usize].bytes);
        self.remove(slot, sizes[slot]);
        match terms.destination(state.mark(), state.was_read(), sizes[slot]) {
            Some(to) => self.push(slot, to, state.was_read(), sizes[slot]),
            None => {
                self.unweighed_bytes += u64::from(sizes[slot]);
                self.nodes[slot].state = NodeState(self.policy.note_eviction(queue, sizes[slot]).bits());
            }
        }
    }

    /// Leaves no ghost.
    pub fn remove(&mut self, slot: usize, size: u32) {
        let Node { state, older, newer } = std::mem::take(&mut self.nodes[slot]);
        if let Some(queue) = state.queue() {
            self.lists[queue as usize].bytes -= u64::from(size);
            self.join(queue, older, newer);
        }
    }

    pub fn remove_expired(&mut self, now: u32, sizes: &[u32]) {
        for (slot, &size) in sizes.iter().enumerate() {
            if self.expiries[slot] <= now {
                self.remove(slot, size);
                self.expiries[slot] = NEVER;
            }
        }
    }

    fn push(&mut self, slot: usize, queue: Queue, was_read: bool, size: u32) {
        self.nodes[slot].state = NodeState::held(queue, was_read, Use::Never, self.tick());
        self.lists[queue as usize].bytes += u64::from(size);
        self.join(queue, self.lists[queue as usize].newest, slot as u16);
        self.join(queue, slot as u16, NONE);
    }

    fn join(&mut self, queue: Queue, older: u16, newer: u16) {
        let list = &mut self.lists[queue as usize];
        *self.nodes.get_mut(usize::from(older)).map_or(&mut list.oldest, |node| &mut node.newer) = newer;
        *self.nodes.get_mut(usize::from(newer)).map_or(&mut list.newest, |node| &mut node.older) = older;
    }
}
