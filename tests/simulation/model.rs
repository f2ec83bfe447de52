//! What one key of a cache that may forget does, written without the store's code.

const SECOND_SHIFT: u32 = 40;
const NEVER: u32 = u32::MAX;
/// The smallest TTL that is a date, and so one in 1970.
pub const PAST: u32 = 30 * 24 * 60 * 60 + 1;

/// Orders all that clients see, and tells in which second it happened.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Moment(u64);

impl Moment {
    pub fn new(second: u32, sequence: u64) -> Self {
        Self(u64::from(second) << SECOND_SHIFT | sequence)
    }

    pub fn second(self) -> u32 {
        (self.0 >> SECOND_SHIFT) as u32
    }

    pub fn sequence(self) -> u64 {
        self.0 % (1 << SECOND_SHIFT)
    }
}

/// Stands for the bytes of a value.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub struct Digest {
    pub len: u32,
    crc: u32,
}

impl Digest {
    pub fn of(bytes: &[u8]) -> Self {
        Self { len: bytes.len() as u32, crc: crc32fast::hash(bytes) }
    }

    fn of_number(number: u64, width: u32) -> Self {
        let (mut digits, mut padded) = (itoa::Buffer::new(), [b' '; 20]);
        let digits = digits.format(number).as_bytes();
        padded[..digits.len()].copy_from_slice(digits);
        Self::of(&padded[..digits.len().max(width as usize)])
    }

    fn followed_by(self, other: Self) -> Self {
        let resume = |digest: Self| crc32fast::Hasher::new_with_initial_len(digest.crc, digest.len.into());
        let mut hasher = resume(self);
        hasher.combine(&resume(other));
        Self { len: self.len + other.len, crc: hasher.finalize() }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Mode {
    Set,
    Add,
    Replace,
    Append,
    Prepend,
}

#[derive(Clone, Copy, Debug)]
pub enum Action {
    /// A meta read takes part in herd protection; only it can `create`.
    Read {
        is_meta: bool,
        touch: Option<u32>,
        create: Option<u32>,
    },
    Write {
        mode: Mode,
        value: Digest,
        number: Option<u64>,
        flags: u32,
        ttl: u32,
        compare: Option<u64>,
        /// If it is refused, the old value goes.
        removes: bool,
    },
    Delete {
        compare: Option<u64>,
    },
    Invalidate,
    Count {
        down: bool,
        delta: u64,
        initial: Option<u64>,
    },
    /// This key's part of a `flush_all` or `delete_prefix`.
    Wipe,
}

/// What a reply says of an item. Each protocol leaves something out.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Sight {
    pub value: Option<Digest>,
    pub flags: Option<u32>,
    pub cas: Option<u64>,
    /// Negative for an item that never expires.
    pub ttl: Option<i32>,
    pub number: Option<u64>,
    pub is_stale: bool,
    pub is_claimed: bool,
    pub has_won: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Reply {
    /// A hit, or a change that was made.
    Yes(Sight),
    Missing,
    Exists,
    NotStored,
    NotANumber,
    TooLarge,
    NoMemory,
    /// It ran, and was not answered.
    Unheard,
    /// The connection ended, so it may not have run at all.
    InDoubt,
}

/// A request on one key, which took effect at some moment from `called` to `returned`.
#[derive(Clone, Copy, Debug)]
pub struct Operation {
    pub connection: u32,
    pub called: Moment,
    pub returned: Moment,
    pub action: Action,
    pub reply: Reply,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub struct Item {
    value: Digest,
    number: Option<u64>,
    flags: u32,
    /// Until a reply shows the CAS, this is a value that it must be above.
    cas: u64,
    is_cas_known: bool,
    /// The earliest and the latest that its expiry can be.
    expiry: (u32, u32),
    is_stale: bool,
    is_claimed: bool,
}

pub type State = Option<Item>;

#[derive(Clone, Copy, Debug)]
pub struct Rules {
    /// Each is false unless the server's counters admit to it.
    pub may_evict: bool,
    pub may_refuse: bool,
    /// A meta read lost its reply, so a stale item may be claimed with no winner in sight.
    pub has_unheard_winner: bool,
    /// The longest value that this key can have, with no client flags.
    pub value_len_max: u32,
}

/// The ways in which an operation can go.
#[derive(Clone, Copy, Debug)]
pub enum Course {
    Run,
    VanishAndRun,
    Refuse,
    VanishAndRefuse,
    /// An append or prepend finds no memory for the whole value.
    FailToJoin,
    Skip,
}

impl Course {
    pub const ALL: [Self; 6] =
        [Self::Run, Self::VanishAndRun, Self::Refuse, Self::VanishAndRefuse, Self::FailToJoin, Self::Skip];
}

impl Action {
    fn is_join(&self) -> bool {
        matches!(self, Self::Write { mode: Mode::Append | Mode::Prepend, .. })
    }

    pub fn is_read_only(&self) -> bool {
        matches!(self, Self::Read { touch: None, create: None, .. })
    }
}

impl Operation {
    /// For tests of the checkers: a connection, a call, a return, and what happened. Ten ticks make a second.
    pub fn parse(row: &str) -> Self {
        let words: Vec<_> = row.split([' ', '=']).collect();
        let [connection, called, returned] = [0, 1, 2].map(|at| words[at].parse::<u32>().unwrap());
        let [called, returned] = [called, returned].map(|tick| Moment::new(tick / 10, tick.into()));
        let value = Digest::of(words[words.len() - 1].as_bytes());
        let read = Action::Read { is_meta: false, touch: None, create: None };
        let write = |ttl| Action::Write {
            mode: Mode::Set,
            value,
            number: None,
            flags: 0,
            ttl,
            compare: None,
            removes: true,
        };
        let (action, reply) = match words[3] {
            "set" => (write(0), Reply::Yes(Sight::default())),
            "ttl" => (write(2), Reply::Yes(Sight::default())),
            "get" => (read, Reply::Yes(Sight { value: Some(value), ..Sight::default() })),
            _ => (read, Reply::Missing),
        };
        Self { connection, called, returned, action, reply }
    }

    /// Whether its reply shows that it changed nothing, wherever it belongs in the order.
    pub fn only_looked(&self) -> bool {
        match self.reply {
            Reply::Yes(sight) => matches!(self.action, Action::Read { touch: None, .. }) && !sight.has_won,
            Reply::Missing | Reply::Exists | Reply::NotStored | Reply::NotANumber => true,
            Reply::TooLarge | Reply::NoMemory | Reply::Unheard | Reply::InDoubt => false,
        }
    }

    /// The state after it, or `None` if it cannot have gone that way and got its reply.
    pub fn follow(&self, course: Course, state: &State, rules: &Rules) -> Option<State> {
        let can_vanish =
            || state.is_some_and(|item| rules.may_evict || item.expiry.0 <= self.returned.second());
        let has_expired = state.is_some_and(|item| item.expiry.1 <= self.called.second());
        match course {
            Course::Run if !has_expired => self.run(*state, rules),
            Course::VanishAndRun if can_vanish() => self.run(None, rules),
            Course::Refuse if rules.may_refuse => self.refuse(*state),
            Course::VanishAndRefuse if rules.may_refuse && can_vanish() => self.refuse(None),
            Course::FailToJoin if rules.may_refuse && self.action.is_join() => {
                self.answers(Reply::NotStored, *state)
            }
            Course::Skip if self.reply == Reply::InDoubt => Some(*state),
            _ => None,
        }
    }

    fn answers(&self, reply: Reply, state: State) -> Option<State> {
        (self.reply == reply || matches!(self.reply, Reply::Unheard | Reply::InDoubt)).then_some(state)
    }

    fn refuse(&self, state: State) -> Option<State> {
        match self.action {
            Action::Write { removes, .. } => self.answers(Reply::NoMemory, state.filter(|_| !removes)),
            Action::Count { .. } => self.answers(Reply::NoMemory, state),
            Action::Read { create: Some(_), .. } if state.is_none() => self.answers(Reply::Missing, None),
            _ => None,
        }
    }

    fn expiry(&self, ttl: u32) -> (u32, u32) {
        match ttl {
            0 => (NEVER, NEVER),
            PAST => (0, 0),
            _ => (self.called.second() + ttl, self.returned.second() + ttl),
        }
    }

    /// Checks a positive reply against `item`, and learns its CAS.
    fn shows(&self, mut item: Item) -> Option<Item> {
        let sight = match &self.reply {
            Reply::Yes(sight) => sight,
            reply => return matches!(reply, Reply::Unheard | Reply::InDoubt).then_some(item),
        };
        let fits_expiry = |ttl: i32| match u32::try_from(ttl) {
            Ok(ttl) => {
                item.expiry.0 <= self.returned.second() + ttl && self.called.second() + ttl <= item.expiry.1
            }
            Err(_) => item.expiry.0 == NEVER,
        };
        let agrees = sight.value.is_none_or(|value| value == item.value)
            && sight.flags.is_none_or(|flags| flags == item.flags)
            && sight.number.is_none_or(|number| Some(number) == item.number)
            && sight.ttl.is_none_or(fits_expiry)
            && sight.cas.is_none_or(|cas| if item.is_cas_known { cas == item.cas } else { cas > item.cas });
        if let Some(cas) = sight.cas {
            (item.cas, item.is_cas_known) = (cas, true);
        }
        agrees.then_some(item)
    }

    fn has_marks(&self, is_stale: bool, is_claimed: bool, has_won: bool) -> bool {
        let Reply::Yes(sight) = &self.reply else { return true };
        (sight.is_stale, sight.is_claimed, sight.has_won) == (is_stale, is_claimed, has_won)
    }

    fn run(&self, state: State, rules: &Rules) -> Option<State> {
        let fresh = Item { cas: state.map_or(0, |old| old.cas), expiry: (NEVER, NEVER), ..Item::default() };
        let stores = |item: Item| self.shows(Item { is_cas_known: false, ..item }).map(Some);
        let fits = |value: Digest, flags| value.len + if flags == 0 { 0 } else { 4 } <= rules.value_len_max;
        // A client compares with a CAS that it was shown, so an item whose CAS nobody saw differs.
        let differs =
            |item: Item, cas: Option<u64>| cas.is_some_and(|cas| !item.is_cas_known || cas != item.cas);

        match (self.action, state) {
            (Action::Wipe, _) => Some(None),
            (Action::Read { create: Some(ttl), .. }, None) if self.has_marks(false, false, true) => {
                stores(Item { expiry: self.expiry(ttl), is_claimed: true, ..fresh })
            }
            (Action::Read { create: Some(_), .. }, None) => None,
            (Action::Read { is_meta, touch, .. }, Some(mut old)) => {
                let looks_claimed = matches!(self.reply, Reply::Yes(sight) if sight.is_claimed);
                old.is_claimed |= rules.has_unheard_winner && old.is_stale && looks_claimed;
                let wins = is_meta && old.is_stale && !old.is_claimed;
                let item = self
                    .shows(old)
                    .filter(|_| !is_meta || self.has_marks(old.is_stale, old.is_claimed, wins))?;
                let expiry = touch.map_or(old.expiry, |ttl| self.expiry(ttl));
                Some(Some(Item { expiry, is_claimed: old.is_claimed || wins, ..item }))
            }
            (Action::Write { value, flags, removes, .. }, _) if !fits(value, flags) => {
                self.answers(Reply::TooLarge, state.filter(|_| !removes))
            }
            (Action::Write { mode, value, number, flags, ttl, compare, .. }, _) => match (mode, state) {
                (Mode::Set, None) if compare.is_some() => self.answers(Reply::Missing, None),
                (Mode::Set, Some(old)) if differs(old, compare) => self.answers(Reply::Exists, state),
                (Mode::Set, _) | (Mode::Add, None) | (Mode::Replace, Some(_)) => {
                    stores(Item { value, number, flags, expiry: self.expiry(ttl), ..fresh })
                }
                (Mode::Append | Mode::Prepend, Some(old)) => {
                    let (first, second) =
                        if mode == Mode::Append { (old.value, value) } else { (value, old.value) };
                    match first.followed_by(second) {
                        value if fits(value, old.flags) => {
                            stores(Item { value, flags: old.flags, expiry: old.expiry, ..fresh })
                        }
                        _ => self.answers(Reply::NotStored, state),
                    }
                }
                _ => self.answers(Reply::NotStored, state),
            },
            (Action::Delete { compare }, Some(old)) if differs(old, compare) => {
                self.answers(Reply::Exists, state)
            }
            (Action::Delete { .. }, Some(old)) => self.shows(old).map(|_| None),
            (Action::Invalidate, Some(old)) => stores(Item { is_stale: true, is_claimed: false, ..old }),
            (Action::Count { initial: Some(number), .. }, None) => {
                stores(Item { value: Digest::of_number(number, 0), number: Some(number), ..fresh })
            }
            (Action::Count { down, delta, .. }, Some(old)) => {
                let Some(number) = old.number else { return self.answers(Reply::NotANumber, state) };
                let number = if down { number.saturating_sub(delta) } else { number.wrapping_add(delta) };
                stores(Item { value: Digest::of_number(number, old.value.len), number: Some(number), ..old })
            }
            (_, None) => self.answers(Reply::Missing, None),
        }
    }
}
