//! The keys, and all that the clients have asked and been told about them.

use fastrand::Rng;

use crate::history::Checker;
use crate::model::{Action, Mode, Moment, Operation, Reply, Rules};
use crate::order;
use crate::requests::Form;
use crate::scenario::{Dice, PREFIXES, Scenario};

pub const RECENT_KEYS: usize = 256;

#[derive(Clone, Copy, Debug)]
pub enum Subject {
    Key(u32),
    Prefix(u8),
    Everything { delay: u32 },
    Nothing,
}

/// A request that waits for its reply.
#[derive(Clone, Copy, Debug)]
pub struct Open {
    pub subject: Subject,
    /// `Wipe` for every subject but a key.
    pub action: Action,
    pub form: Form,
    pub called: Moment,
    /// Where it ends in its connection's stream.
    pub end: usize,
}

pub struct Key {
    pub name: Vec<u8>,
    /// It is given only numbers, and never appended to.
    pub is_counter: bool,
    pub open_changes: u32,
    pub last_cas_seen: Option<u64>,
    has_unheard_winner: bool,
    history: Vec<Operation>,
}

/// What the clients know of a server's counter: they were told of `least`, and `unknown` may add.
#[derive(Clone, Copy, Debug, Default)]
pub struct Tally {
    pub least: u64,
    pub unknown: u64,
}

#[derive(Default)]
pub struct Ledger {
    pub keys: Vec<Key>,
    /// Half of the cold requests go to these, so that most find an item.
    pub recently_written: Vec<u32>,
    pub second: u32,
    sequence: u64,
    wipes: Vec<(Option<u8>, Operation)>,
    /// A flush cancels one that is pending, so the clients take turns.
    pub next_flush_second: u32,
    pub open_wipes: u32,
    pub issued: u64,
    pub requests: Tally,
    pub hits: Tally,
    pub misses: Tally,
    pub unasked_closes: u64,
    /// All operations on keys, if the scenario is ordered.
    journal: Option<Vec<(u32, Operation)>>,
}

impl Ledger {
    pub fn new(scenario: &Scenario, random: &mut Rng) -> Self {
        let key = |number: u32| {
            let mut name = format!("{}{number}", char::from(random.among(PREFIXES))).into_bytes();
            let len = if random.one_in(10) { random.among([30, 180, 250]) } else { name.len() };
            name.resize(len, b'_');
            Key {
                name,
                is_counter: random.one_in(5),
                open_changes: 0,
                last_cas_seen: None,
                has_unheard_winner: false,
                history: Vec::new(),
            }
        };
        Self {
            keys: (0..scenario.keys).map(key).collect(),
            recently_written: vec![0; RECENT_KEYS],
            journal: scenario.is_ordered.then(Vec::new),
            ..Self::default()
        }
    }

    pub fn now(&mut self) -> Moment {
        self.sequence += 1;
        Moment::new(self.second, self.sequence)
    }

    pub fn open(&mut self, subject: Subject, action: Action, form: Form, end: usize) -> Open {
        match subject {
            Subject::Key(key) => {
                self.keys[key as usize].open_changes += u32::from(!action.is_read_only());
                self.issued += 1;
                if let Action::Write { mode: Mode::Set, .. } = action {
                    self.recently_written[self.issued as usize % RECENT_KEYS] = key;
                }
            }
            Subject::Prefix(_) | Subject::Everything { .. } => self.open_wipes += 1,
            Subject::Nothing => {}
        }
        Open { subject, action, form, called: self.now(), end }
    }

    pub fn close(&mut self, connection: u32, open: &Open, reply: Reply) {
        let Open { subject, action, form, called, .. } = *open;
        let operation = Operation { connection, called, returned: self.now(), action, reply };
        if form != Form::End {
            *(if reply == Reply::InDoubt { &mut self.requests.unknown } else { &mut self.requests.least }) +=
                1;
        }
        match subject {
            Subject::Key(key) => self.note(key, operation),
            Subject::Prefix(prefix) => self.note_wipe(Some(prefix), operation),
            Subject::Everything { delay: 0 } => self.note_wipe(None, operation),
            Subject::Everything { delay } => {
                // It falls at the start of the last second of the delay, apart from any connection.
                let put_off = |at: Moment| at.max(Moment::new(at.second() + delay - 1, 0));
                let (called, returned) = (put_off(called), put_off(operation.returned));
                self.next_flush_second = returned.second();
                self.note_wipe(None, Operation { connection: u32::MAX, called, returned, ..operation });
            }
            Subject::Nothing => {}
        }
    }

    /// For a `delete_prefix` that may still be running after its connection has closed.
    pub fn close_detached(&mut self, connection: u32, open: &Open) {
        self.close(connection, open, Reply::Unheard);
        self.wipes.last_mut().expect("it was just noted").1.returned = Moment::new(1 << 20, 0);
    }

    fn note(&mut self, key: u32, operation: Operation) {
        if let Some(journal) = &mut self.journal {
            journal.push((key, operation));
        }
        let key = &mut self.keys[key as usize];
        key.open_changes -= u32::from(!operation.action.is_read_only());
        if let Reply::Yes(sight) = operation.reply {
            key.last_cas_seen = sight.cas.or(key.last_cas_seen);
        }
        match (operation.action, operation.reply) {
            (Action::Read { touch: None, .. }, Reply::Yes(_)) => self.hits.least += 1,
            (Action::Read { touch: None, .. } | Action::Read { is_meta: true, .. }, Reply::Missing) => {
                self.misses.least += 1;
            }
            (Action::Read { is_meta, touch, .. }, Reply::Unheard | Reply::InDoubt)
                if is_meta || touch.is_none() =>
            {
                self.hits.unknown += 1;
                self.misses.unknown += 1;
                // It showed nothing, and at most won a stale item.
                if operation.action.is_read_only() {
                    key.has_unheard_winner |= is_meta;
                    return;
                }
            }
            _ => {}
        }
        key.history.push(operation);
    }

    fn note_wipe(&mut self, prefix: Option<u8>, operation: Operation) {
        let reply = if operation.reply == Reply::InDoubt { Reply::InDoubt } else { Reply::Unheard };
        self.open_wipes -= 1;
        self.wipes.push((prefix, Operation { reply, ..operation }));
    }

    pub fn has_history(&self, key: u32) -> bool {
        !self.keys[key as usize].history.is_empty()
    }

    /// A read whose value the disk did not deliver has run as a hit, and was answered as a miss.
    pub fn doubt_misses(&mut self) {
        let is_miss = |it: &Operation| matches!((it.action, it.reply), (Action::Read { .. }, Reply::Missing));
        self.journal.iter_mut().for_each(|journal| journal.retain(|(_, operation)| !is_miss(operation)));
        for key in &mut self.keys {
            key.has_unheard_winner |= key.history.iter().any(is_miss);
            key.history.retain(|operation| !(is_miss(operation) && operation.action.is_read_only()));
            key.history
                .iter_mut()
                .filter(|operation| is_miss(operation))
                .for_each(|it| it.reply = Reply::Unheard);
        }
    }

    pub fn assert_linearizable(&mut self, scenario: &Scenario, may_evict: bool, may_refuse: bool) {
        if let Some(Err(cycle)) = self.journal.as_deref().map(order::check) {
            panic!("no one order holds for all keys, since each of these must come before the next:{cycle}");
        }
        let mut checker = Checker::default();
        for key in self.keys.iter_mut().filter(|key| !key.history.is_empty()) {
            let wipes =
                self.wipes.iter().filter(|(prefix, _)| prefix.is_none_or(|first| first == key.name[0]));
            key.history.extend(wipes.map(|&(_, wipe)| wipe));
            let rules = Rules {
                may_evict,
                may_refuse,
                has_unheard_winner: key.has_unheard_winner,
                value_len_max: scenario.value_len_max(&key.name) as u32,
            };
            if let Err(account) = checker.check(&mut key.history, &rules) {
                panic!("key {} is not linearizable under {rules:?}: {account}", key.name.escape_ascii());
            }
        }
    }
}
