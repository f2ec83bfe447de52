//! Makes up the pipelines that a client sends.

use std::collections::VecDeque;
use std::sync::LazyLock;

use fastrand::Rng;
use shardcached::base::operation::PAGE_BYTES;

use crate::ledger::{Ledger, Open, RECENT_KEYS, Subject};
use crate::model::{Action, Digest, Mode, PAST};
use crate::requests::{BINARY_FLUSH, BINARY_NOOP, BINARY_QUIT, Form, Requests};
use crate::scenario::{Dice, PREFIXES, Scenario};

/// The checker's work can double with each change to a key that overlaps the others.
const OPEN_CHANGES_MAX: u32 = 5;
const GET: Action = Action::Read { is_meta: false, touch: None, create: None };

/// Values are cut from this. It has no digits, and does have what ends lines and replies.
static TAPE: LazyLock<Vec<u8>> = LazyLock::new(|| {
    let mut random = Rng::with_seed(0);
    let mut piece = || match random.u8(..) {
        b'0'..=b'2' => b"\r\nEND\r\n".to_vec(),
        b'3'..=b'9' => b"\r\n".to_vec(),
        byte => vec![byte],
    };
    (0..1 << 20).flat_map(|_| piece()).collect()
});

/// The same for values that compress: phrases from the start of the other, and bytes of their own between.
static PHRASE_TAPE: LazyLock<Vec<u8>> = LazyLock::new(|| {
    let mut random = Rng::with_seed(1);
    let mut piece =
        || [&TAPE[40 * random.usize(..40)..][..40], &TAPE[random.usize(..1 << 20)..][..12]].concat();
    (0..21_000).flat_map(|_| piece()).collect()
});

#[derive(Clone, Copy, PartialEq, Eq)]
enum Protocol {
    Classic,
    Meta,
    Binary,
}

pub struct Composer<'a> {
    pub scenario: &'a Scenario,
    pub random: &'a mut Rng,
    pub ledger: &'a mut Ledger,
    /// Which of the scenario's clients it is. A new connection takes over the seat of one that has closed.
    pub seat: u32,
    pub is_binary: bool,
    pub requests: &'a mut Requests,
    /// How much of the stream came before `requests`.
    pub offset: usize,
    pub open: &'a mut VecDeque<Open>,
}

impl Composer<'_> {
    /// It always ends with a request that is answered.
    pub fn pipeline(&mut self) {
        let wanted = self.open.len() + self.random.up_to(self.scenario.pipeline_max);
        while self.open.len() < wanted {
            if self.random.one_in(self.scenario.wipe_rate) && self.ledger.open_wipes < 2 {
                self.wipe();
            } else if self.random.one_in(2_000) && !self.is_binary {
                self.requests.put("stats\r\n");
                self.expect_keyless(Form::Stats);
            } else {
                self.keyed();
            }
        }
        if self.open.back().is_some_and(|last| last.form.may_be_silent()) {
            let form = if self.is_binary {
                self.requests.keyless_binary(BINARY_NOOP, &[])
            } else {
                self.text_ping()
            };
            self.expect_keyless(form);
        }
    }

    pub fn quit(&mut self) {
        let form = if self.is_binary {
            self.requests.keyless_binary(BINARY_QUIT, &[])
        } else {
            self.requests.put("quit\r\n");
            Form::Nothing
        };
        self.expect_keyless(form);
    }

    /// A classic retrieval. Its keys must differ, or a value could belong to either mention.
    pub fn retrieve(&mut self, keys: &[u32], touch: Option<u32>) {
        let plural = self.random.among(["", "s"]);
        match touch {
            Some(ttl) => self.requests.put("gat").put(plural).number(" ", ttl),
            None => self.requests.put("get").put(plural),
        };
        for &key in keys {
            self.requests.put(" ").put(&self.ledger.keys[key as usize].name);
        }
        self.requests.put("\r\n");
        for &key in keys {
            self.expect(Subject::Key(key), Action::Read { is_meta: false, touch, create: None }, Form::Value);
        }
        self.expect_keyless(Form::End);
    }

    fn expect(&mut self, subject: Subject, action: Action, form: Form) {
        self.open.push_back(self.ledger.open(subject, action, form, self.offset + self.requests.bytes.len()));
    }

    fn expect_keyless(&mut self, form: Form) {
        self.expect(Subject::Nothing, Action::Wipe, form);
    }

    fn text_ping(&mut self) -> Form {
        let (request, reply) =
            self.random.among([("mn", "MN"), ("version", "VERSION 1.6.45"), ("bogus", "ERROR")]);
        self.requests.put(request).put("\r\n");
        Form::Exactly(reply)
    }

    fn wipe(&mut self) {
        let may_flush = self.ledger.second >= self.ledger.next_flush_second;
        let delay = if self.ledger.open_wipes == 0 { self.random.among([0, 0, 1, 2, 3]) } else { 0 };
        let subject = if may_flush && (self.is_binary || self.random.bool()) {
            if delay > 0 {
                self.ledger.next_flush_second = u32::MAX;
            }
            Subject::Everything { delay }
        } else {
            Subject::Prefix(self.random.among(PREFIXES))
        };
        match (subject, self.is_binary) {
            (Subject::Prefix(_), true) => return,
            (Subject::Prefix(prefix), false) => self.requests.put("delete_prefix ").put([prefix]),
            (_, false) => self.requests.number("flush_all ", delay),
            (_, true) => {
                let form = self.requests.keyless_binary(BINARY_FLUSH, &delay.to_be_bytes());
                return self.expect(subject, Action::Wipe, form);
            }
        };
        let (ending, form) =
            self.random.among([("\r\n", Form::Exactly("OK")), (" noreply\r\n", Form::Nothing)]);
        self.requests.put(ending);
        self.expect(subject, Action::Wipe, form);
    }

    fn pick_key(&mut self) -> u32 {
        let is_hot = self.random.u32(..100) < self.scenario.hot_percent;
        let recent = self.ledger.recently_written.get(self.random.usize(..2 * RECENT_KEYS));
        match recent {
            Some(&key) if !is_hot => key,
            _ => self.random.u32(..if is_hot { self.scenario.hot_keys } else { self.scenario.keys }),
        }
    }

    fn pick_ttl(&mut self) -> u32 {
        if self.random.one_in(self.scenario.expiry_rate) {
            self.random.among([1, 1, 2, 3, 1_000, PAST])
        } else {
            0
        }
    }

    fn pick_value(&mut self, key: u32, mode: Mode) -> &'static [u8] {
        let Scenario { small_value_bytes_max, large_value_rate, hot_keys, .. } = *self.scenario;
        let len_max = self.scenario.value_len_max(&self.ledger.keys[key as usize].name);
        let len = if self.random.one_in(large_value_rate) {
            match self.random.u32(..32) {
                0 => len_max + 1 - self.random.usize(..7),
                1..8 => PAGE_BYTES * self.random.usize(1..4) + self.random.usize(..5) - 2,
                _ => PAGE_BYTES + self.random.up_to(len_max - PAGE_BYTES),
            }
        } else if key < hot_keys || matches!(mode, Mode::Append | Mode::Prepend) {
            self.random.up_to(small_value_bytes_max) - 1
        } else {
            self.random.usize(..=small_value_bytes_max)
        };
        let tape =
            if self.scenario.values_compress && !self.random.one_in(16) { &*PHRASE_TAPE } else { &*TAPE };
        &tape[self.random.usize(..tape.len() - len)..][..len]
    }

    fn multi_get(&mut self, first: u32) {
        let (mut keys, count) =
            (vec![first], if self.random.one_in(1_000) { 900 } else { self.random.up_to(12) });
        // Long keys, so that the line outgrows the limit of all other commands.
        let name_len_min = if count == 900 && self.random.bool() { 100 } else { 0 };
        for _ in 1..count * if name_len_min > 0 { 3 } else { 1 } {
            let key = self.pick_key();
            if self.ledger.keys[key as usize].name.len() >= name_len_min && !keys.contains(&key) {
                keys.push(key);
            }
        }
        self.retrieve(&keys, None);
    }

    fn keyed(&mut self) {
        let mut key = self.pick_key();
        let protocol = if self.is_binary {
            Protocol::Binary
        } else {
            self.random.among([Protocol::Classic, Protocol::Meta])
        };
        let Scenario { hot_keys, hot_change_percent, change_percent, evictions, .. } = *self.scenario;
        let changes =
            self.random.u32(..100) < if key < hot_keys { hot_change_percent } else { change_percent };
        if changes && self.scenario.is_ordered {
            // Each key is written from one seat only.
            let seats = self.scenario.connections as u32;
            key = self.seat + seats * self.random.u32(..self.scenario.keys / seats);
        }
        let changes = changes && self.ledger.keys[key as usize].open_changes < OPEN_CHANGES_MAX;
        let mut digits = itoa::Buffer::new();
        let (action, value) = match protocol {
            _ if changes && self.scenario.is_ordered => self.new_value(),
            _ if changes => self.pick_change(key, protocol, &mut digits),
            Protocol::Classic => return self.multi_get(key),
            Protocol::Meta => (Action::Read { is_meta: true, touch: None, create: None }, &[][..]),
            Protocol::Binary => (GET, &[][..]),
        };

        let (name, is_quiet) = (&self.ledger.keys[key as usize].name, self.random.one_in(4));
        let form = match (protocol, action) {
            (Protocol::Classic, Action::Read { touch, .. }) if self.random.bool() => {
                return self.retrieve(&[key], touch);
            }
            (Protocol::Classic, _) => self.requests.classic(name, &action, value, is_quiet),
            (Protocol::Meta, _) => {
                let may_fail = match action {
                    Action::Write { mode: Mode::Append | Mode::Prepend, .. }
                        if self.scenario.disk.devices > 0 =>
                    {
                        true
                    }
                    Action::Write { .. } => !evictions || value.len() >= PAGE_BYTES,
                    _ => matches!(action, Action::Count { .. }),
                };
                self.requests.meta(name, &action, value, is_quiet && !may_fail, self.random)
            }
            (Protocol::Binary, _) => self.requests.binary(name, &action, value, is_quiet, self.random),
        };
        self.expect(Subject::Key(key), action, form);
    }

    /// A `set` of a value that has not been written before.
    fn new_value(&mut self) -> (Action, &'static [u8]) {
        let len = if self.random.one_in(self.scenario.large_value_rate) { 2 * PAGE_BYTES } else { 24 };
        let bytes = &TAPE[8 * self.ledger.issued as usize..][..len];
        let value = Digest::of(bytes);
        (
            Action::Write {
                mode: Mode::Set,
                value,
                number: None,
                flags: 0,
                ttl: 0,
                compare: None,
                removes: true,
            },
            bytes,
        )
    }

    fn pick_change<'v>(
        &mut self,
        key: u32,
        protocol: Protocol,
        digits: &'v mut itoa::Buffer,
    ) -> (Action, &'v [u8]) {
        let (is_counter, seen) =
            (self.ledger.keys[key as usize].is_counter, self.ledger.keys[key as usize].last_cas_seen);
        let (is_meta, is_classic) = (protocol == Protocol::Meta, protocol == Protocol::Classic);
        let number = self.random.u64(..) >> self.random.u32(..64);
        let count = Action::Count {
            down: self.random.bool(),
            delta: self.random.among([1, number]),
            initial: Some(number).filter(|_| !is_classic && self.random.bool()),
        };
        let (mode, compare) = match self.random.u32(..32) {
            0 | 1 => {
                return (Action::Delete { compare: seen.filter(|_| !is_classic && self.random.bool()) }, &[]);
            }
            2 | 3 => return (Action::Read { is_meta, touch: Some(self.pick_ttl()), create: None }, &[]),
            4 if is_meta => {
                return (Action::Read { is_meta, touch: None, create: Some(self.pick_ttl()) }, &[]);
            }
            5 if is_meta => return (Action::Invalidate, &[]),
            6..20 if is_counter => return (count, &[]),
            6 if is_classic => return (count, &[]),
            7 | 8 => (Mode::Append, None),
            9 => (Mode::Prepend, None),
            20 | 21 => (Mode::Add, None),
            22 => (Mode::Replace, None),
            23..26 => (Mode::Set, seen),
            _ => (Mode::Set, None),
        };
        let bytes = if is_counter { digits.format(number).as_bytes() } else { self.pick_value(key, mode) };
        let is_join = matches!(mode, Mode::Append | Mode::Prepend);
        let flags = if is_join || self.random.bool() { 0 } else { self.random.u32(..) };
        let (value, number, ttl) = (Digest::of(bytes), is_counter.then_some(number), self.pick_ttl());
        let removes =
            if is_meta { mode != Mode::Add } else { mode == Mode::Set && (!is_classic || compare.is_none()) };
        (Action::Write { mode, value, number, flags, ttl, compare, removes }, bytes)
    }
}
