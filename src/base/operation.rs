//! The small set of operations that every protocol lowers to, and what comes of them.
//!
//! `protocol` makes an [`Op`] and renders an [`Outcome`]; `store` turns one into the other.

pub const KEY_BYTES_MAX: usize = 250;
pub const ROUND_REQUESTS_MAX: usize = 256;

/// A value is whole pages, which travel by reference, and an inline rest shorter than this.
pub const PAGE_BYTES: usize = 4096;

/// The expiry of an item without one.
pub const NEVER: u32 = u32::MAX;

/// The time, as read once a turn.
#[derive(Clone, Copy, Debug, Default)]
pub struct Now {
    /// Monotonic, since the server started.
    pub micros: u64,
    /// Monotonic. Expiries are in this clock, so a step of the wall clock does not move them.
    pub seconds: u32,
    /// The wall clock, which gives absolute expiry times their meaning.
    pub unix: u32,
}

impl Now {
    /// Threads read the clock at different moments. Where they meet, the later reading holds.
    #[inline(always)]
    pub fn later(self, other: Self) -> Self {
        if (other.seconds, other.micros) > (self.seconds, self.micros) { other } else { self }
    }
}

#[derive(Clone, Copy)]
pub struct Key<'a> {
    pub bytes: &'a [u8],
    pub hash: u64,
}

/// An expiry as clients send it: zero for none, seconds up to 30 days, a Unix time above that.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Ttl(pub u32);

impl Ttl {
    const RELATIVE_MAX: u32 = 30 * 24 * 60 * 60;
    /// What a negative time means: a date in 1970.
    pub const PAST: Self = Self(Self::RELATIVE_MAX + 1);

    /// The first second in which the item is gone.
    #[inline]
    pub fn expiry(self, now: Now) -> u32 {
        let remaining = match self.0 {
            0 => return NEVER,
            relative @ ..=Self::RELATIVE_MAX => relative,
            date if date <= now.unix => return 0,
            date => date - now.unix,
        };
        now.seconds.saturating_add(remaining).min(NEVER - 1)
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Op {
    /// A read that knows nothing of staleness.
    Get,
    /// The same, setting the expiry.
    Touch(Ttl),
    Fetch(Fetch),
    Write(Write),
    Delete(Delete),
    Count(Count),
    /// A look that leaves no trace.
    Inspect,
    Refuse(Refused),
}

/// A write that was turned away.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Refused {
    pub why: Refusal,
    /// The value that it meant to replace must go.
    pub removes: bool,
    pub value_len: u32,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Refusal {
    TooLarge,
    NoMemory,
}

/// A read that takes part in herd protection.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Fetch {
    pub lifetime: Lifetime,
    /// Win if the item expires before this.
    pub recache: Option<Ttl>,
    pub recache_after_touch: bool,
    pub leave_no_trace: bool,
    /// For a reader who may not refill a stale item.
    pub never_wins: bool,
    /// The CAS of an item that this creates.
    pub new_cas: Option<u64>,
}

/// What a request does to an item's expiry, and whether it creates a missing item.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Lifetime {
    pub touch: Option<Ttl>,
    pub create: Option<Ttl>,
    /// For a new item, the later of the two in the request wins.
    pub touch_is_later: bool,
}

impl Lifetime {
    /// The expiry of the item to create, if one is to be created.
    pub fn on_miss(self) -> Option<Ttl> {
        self.create.map(|create| self.touch.filter(|_| self.touch_is_later).unwrap_or(create))
    }
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Write {
    pub mode: Mode,
    pub flags: u32,
    pub ttl: Ttl,
    pub compare: Option<u64>,
    /// With an older `compare`, store the value as stale rather than refuse it.
    pub accept_stale: bool,
    /// An append or prepend creates a missing item.
    pub create: bool,
    /// A refusal removes the old value, as it does anyway for a `set` that compares nothing.
    pub removes_if_refused: bool,
    pub new_cas: Option<u64>,
}

impl Write {
    #[inline(always)]
    pub fn is_unconditional_set(&self) -> bool {
        let Self { flags, ttl, removes_if_refused, .. } = *self;
        *self == Self { flags, ttl, removes_if_refused, ..Self::default() }
    }

    pub fn refused(&self, why: Refusal, value_len: usize) -> Refused {
        let removes = self.removes_if_refused || self.mode == Mode::Set && self.compare.is_none();
        Refused { why, removes, value_len: value_len as u32 }
    }
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Mode {
    #[default]
    Set,
    Add,
    Replace,
    Append,
    Prepend,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Delete {
    pub compare: Option<u64>,
    /// Keep the item, marked as stale.
    pub invalidate: bool,
    /// Keep the item, with an empty value and these client flags.
    pub empty: Option<u32>,
    pub ttl: Option<Ttl>,
    pub new_cas: Option<u64>,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Count {
    pub down: bool,
    pub delta: u64,
    pub initial: u64,
    pub lifetime: Lifetime,
    /// Zero is no check.
    pub compare: u64,
    /// Zero is a generated one.
    pub new_cas: u64,
}

impl Op {
    /// Whether it is one of those that count as a hit or a miss.
    #[inline]
    pub fn is_read(&self) -> bool {
        matches!(self, Self::Get | Self::Touch(_) | Self::Fetch(_))
    }

    /// Whether it is a read that counts toward keeping its item.
    pub fn is_use(&self) -> bool {
        self.is_read() && !matches!(self, Self::Fetch(Fetch { leave_no_trace: true, .. }))
    }

    /// Whether it makes the new value out of the old one.
    #[inline]
    pub fn changes_value(&self) -> bool {
        matches!(self, Self::Count(_) | Self::Write(Write { mode: Mode::Append | Mode::Prepend, .. }))
    }

    /// Whether it may change the value, the expiry or the existence of an item.
    #[inline(always)]
    pub fn may_change(&self) -> bool {
        match self {
            Self::Get | Self::Inspect => false,
            Self::Fetch(fetch) => fetch.lifetime.touch.is_some() || fetch.lifetime.create.is_some(),
            _ => true,
        }
    }

    /// Whether it may make an item, or make one larger.
    #[inline]
    pub fn may_store(&self) -> bool {
        self.may_change() && !matches!(self, Self::Touch(_) | Self::Delete(_) | Self::Refuse(_))
    }

    /// A read that changes nothing a client can see, so that the hot table may answer it.
    #[inline]
    pub fn is_read_only(&self) -> bool {
        match self {
            Self::Get => true,
            Self::Fetch(fetch) => {
                fetch.lifetime.touch.is_none()
                    && fetch.lifetime.create.is_none()
                    && fetch.recache.is_none()
                    && !fetch.leave_no_trace
            }
            _ => false,
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Outcome<'a> {
    Found(Item<'a>),
    Missing,
    Stored {
        cas: u64,
        value_len: u32,
    },
    NotStored,
    /// The CAS did not match.
    Exists,
    Deleted,
    Counted {
        number: u64,
        cas: u64,
        expiry: u32,
        created: bool,
    },
    NotANumber,
    Refused(Refusal),
}

impl Outcome<'_> {
    /// For the outcome of a write, which shows no value.
    pub fn without_value(self) -> Outcome<'static> {
        match self {
            Self::Found(item) => Outcome::Found(item.without_value()),
            Self::Missing => Outcome::Missing,
            Self::Stored { cas, value_len } => Outcome::Stored { cas, value_len },
            Self::NotStored => Outcome::NotStored,
            Self::Exists => Outcome::Exists,
            Self::Deleted => Outcome::Deleted,
            Self::Counted { number, cas, expiry, created } => {
                Outcome::Counted { number, cas, expiry, created }
            }
            Self::NotANumber => Outcome::NotANumber,
            Self::Refused(why) => Outcome::Refused(why),
        }
    }
}

/// An item as it was before the operation touched it.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Item<'a> {
    /// The end of the value: all of it, unless it is longer than a page.
    pub inline: &'a [u8],
    pub value_len: u32,
    pub flags: u32,
    pub cas: u64,
    pub expiry: u32,
    pub last_access: u32,
    /// Header, key and value. Compression makes no difference to it.
    pub size: u32,
    pub fetched: bool,
    pub stale: bool,
    /// An earlier reader won the right to refill it.
    pub claimed: bool,
    /// This reader did.
    pub won: bool,
    pub created: bool,
    pub form: ValueForm,
}

/// How a value is kept. Unless it is plain, an item's `inline` is not its bytes but the way to them.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum ValueForm {
    #[default]
    Plain,
    OnFlash,
    Compressed,
}

impl Item<'_> {
    /// The facts alone, which borrow nothing.
    pub fn without_value(self) -> Item<'static> {
        Item { inline: &[], ..self }
    }

    #[inline(always)]
    pub fn is_plain(&self) -> bool {
        self.form == ValueForm::Plain
    }

    pub fn is_on_flash(&self) -> bool {
        self.form == ValueForm::OnFlash
    }

    /// What `size` is while the value is in RAM.
    pub fn whole_size(&self) -> u32 {
        /// A stub says where its value is, and a large item which pages are its own.
        const LOCATOR_BYTES: u32 = 14;
        const BODY_SLOT_BYTES: u32 = 4;
        let slot = if self.value_len as usize >= PAGE_BYTES { BODY_SLOT_BYTES } else { 0 };
        if self.is_on_flash() { self.size - LOCATOR_BYTES + slot + self.value_len } else { self.size }
    }
}

/// The largest item, counted as memcached counts it so that exactly the same values fit.
#[derive(Clone, Copy, Debug)]
pub struct SizeLimit(usize);

impl SizeLimit {
    pub fn new(item_bytes_max: usize, cas: bool) -> Self {
        Self(item_bytes_max - if cas { 59 } else { 51 })
    }

    /// The same for keys that have `len` bytes before them.
    pub fn with_tag(self, len: usize) -> Self {
        Self(self.0 + len)
    }

    #[inline]
    pub fn admits(self, key_len: usize, flags: u32, value_len: usize) -> bool {
        key_len + if flags == 0 { 0 } else { 4 } + value_len <= self.0
    }
}
