//! Seeded operations, with every option that the store knows.

use fastrand::Rng;
use shardcached::base::operation::{Count, Delete, Fetch, Lifetime, Mode, Op, Refusal, Refused, Ttl, Write};

use crate::model::{Entry, Value};

pub struct Choices {
    random: Rng,
    /// Values are cut from this.
    letters: Vec<u8>,
}

impl Choices {
    pub fn new(mut random: Rng, value_len_max: usize) -> Self {
        Self { letters: (0..2 * value_len_max).map(|_| random.u8(b'a'..=b'z')).collect(), random }
    }

    pub fn one_in(&mut self, rate: u32) -> bool {
        self.random.u32(..rate) == 0
    }

    fn maybe<T>(&mut self, rate: u32, make: impl FnOnce(&mut Self) -> T) -> Option<T> {
        self.one_in(rate).then(|| make(self))
    }

    pub fn key(&mut self, keys: usize) -> usize {
        let is_hot = self.one_in(4);
        self.random.usize(..if is_hot { 20 } else { keys })
    }

    pub fn micros(&mut self) -> u64 {
        self.random.u64(..20_000)
    }

    fn ttl(&mut self) -> Ttl {
        [Ttl(1), Ttl(2), Ttl(9), Ttl::PAST].get(self.random.usize(..20)).copied().unwrap_or_default()
    }

    fn cas(&mut self) -> u64 {
        self.random.u64(2..1 << 20)
    }

    fn flags(&mut self) -> u32 {
        self.maybe(3, |choices| choices.random.u32(..)).unwrap_or(0)
    }

    fn lifetime(&mut self) -> Lifetime {
        Lifetime { touch: self.maybe(4, Self::ttl), create: self.maybe(3, Self::ttl), touch_is_later: false }
    }

    fn value(&mut self, old: Option<&Entry>) -> Value {
        let len_max = self.letters.len() / 2;
        let len = match (self.random.u32(..8), old) {
            (0, _) => {
                return Value((self.random.u64(..) >> self.random.u32(..64)).to_string().as_bytes().into());
            }
            // About the old length, where overwriting in place has its edges.
            (1 | 2, Some(old)) => {
                (old.value.0.len() + 2).saturating_sub(self.random.usize(..10)).min(len_max)
            }
            (3..6, _) => self.random.usize(..=len_max / 10),
            _ => self.random.usize(..=len_max),
        };
        Value(self.letters[self.random.usize(..len_max)..][..len].into())
    }

    pub fn operation(&mut self, old: Option<&Entry>, is_draining: bool) -> (Op, Value) {
        let (old_cas, new_cas) = (old.map_or(2, |old| old.cas), self.maybe(16, Self::cas));
        let compare = self.maybe(6, |choices| (old_cas + 1 - choices.random.u64(..3)).max(1));
        let op = match self.random.u32(..32) {
            4.. if is_draining => Op::Delete(Delete::default()),
            0..4 => Op::Get,
            4 => Op::Touch(self.ttl()),
            5..8 => Op::Fetch(Fetch {
                never_wins: false,
                lifetime: self.lifetime(),
                recache: self.maybe(3, Self::ttl),
                recache_after_touch: false,
                leave_no_trace: self.one_in(4),
                new_cas,
            }),
            8 | 9 => Op::Delete(Delete {
                compare,
                invalidate: self.one_in(3),
                empty: self.maybe(4, Self::flags),
                ttl: self.maybe(4, Self::ttl),
                new_cas,
            }),
            10..13 => Op::Count(Count {
                down: self.random.bool(),
                delta: self.random.u64(..) >> self.random.u32(..64),
                initial: self.random.u64(..1000),
                lifetime: self.lifetime(),
                ..Count::default()
            }),
            13 => Op::Refuse(Refused { why: Refusal::TooLarge, removes: self.one_in(4), value_len: 1 << 20 }),
            choice => {
                let modes = [Mode::Add, Mode::Replace, Mode::Append, Mode::Append, Mode::Prepend];
                let mode = modes.get(choice as usize - 14).copied().unwrap_or(Mode::Set);
                let (flags, ttl, accept_stale, create) =
                    (self.flags(), self.ttl(), self.one_in(3), self.one_in(3));
                let write =
                    Write { mode, flags, ttl, compare, accept_stale, create, new_cas, ..Write::default() };
                return (Op::Write(write), self.value(old));
            }
        };
        (op, Value::default())
    }
}
