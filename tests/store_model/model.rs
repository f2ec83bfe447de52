//! The rules of the cache for one key, on plain values.

use std::fmt;
use std::rc::Rc;

use shardcached::base::operation::{Count, Delete, Fetch, Mode, NEVER, Now, Op, SizeLimit, Write};

#[derive(Clone, Default, PartialEq, Eq)]
pub struct Value(pub Rc<[u8]>);

impl fmt::Debug for Value {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        write!(out, "{} bytes {:?}", self.0.len(), self.0[..self.0.len().min(24)].escape_ascii().to_string())
    }
}

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Entry {
    pub value: Value,
    pub flags: u32,
    pub cas: u64,
    pub expiry: u32,
    pub is_stale: bool,
    pub is_claimed: bool,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Answer {
    Found { entry: Entry, has_won: bool },
    Missing,
    Stored { cas: u64, value_len: usize },
    NotStored,
    Exists,
    Deleted,
    Counted { number: u64, cas: u64 },
    NotANumber,
    Refused,
}

/// An answer, and what the key holds afterwards.
pub type Effect = (Answer, Option<Entry>);

pub struct Call<'a> {
    pub op: Op,
    pub key_len: usize,
    pub value: &'a Value,
    pub now: Now,
    pub size_limit: SizeLimit,
    /// What an item gets unless the operation chooses its CAS.
    pub next_cas: u64,
}

impl Call<'_> {
    pub fn effect(&self, old: Option<Entry>) -> Effect {
        let found = |entry: &Entry| Answer::Found { entry: entry.clone(), has_won: false };
        match (self.op, old) {
            (Op::Get | Op::Inspect, Some(old)) => (found(&old), Some(old)),
            (Op::Touch(ttl), Some(old)) => (found(&old), Some(Entry { expiry: ttl.expiry(self.now), ..old })),
            (Op::Fetch(fetch), old) => self.fetch(fetch, old),
            (Op::Write(write), old) => self.write(write, old),
            (Op::Delete(delete), Some(old)) => self.delete(delete, old),
            (Op::Count(count), old) => self.count(count, old),
            (Op::Refuse(refused), old) => (Answer::Refused, old.filter(|_| !refused.removes)),
            (_, None) => (Answer::Missing, None),
        }
    }

    /// What it may do instead when there is no memory. A plain `set` leaves no old value behind.
    pub fn refusal(&self, old: Option<Entry>) -> Option<Effect> {
        match self.op {
            Op::Write(Write { mode: Mode::Set, compare: None, .. }) => Some((Answer::Refused, None)),
            Op::Write(Write { mode: Mode::Append | Mode::Prepend, .. }) if old.is_some() => {
                Some((Answer::NotStored, old))
            }
            Op::Write(_) | Op::Count(_) | Op::Delete(Delete { empty: Some(_), .. }) => {
                Some((Answer::Refused, old))
            }
            Op::Fetch(_) if old.is_none() => Some((Answer::Missing, None)),
            _ => None,
        }
    }

    fn fresh(&self, chosen_cas: Option<u64>) -> Entry {
        Entry { cas: chosen_cas.unwrap_or(self.next_cas), expiry: NEVER, ..Entry::default() }
    }

    fn fetch(&self, fetch: Fetch, old: Option<Entry>) -> Effect {
        let Some(old) = old else {
            let Some(ttl) = fetch.lifetime.create else { return (Answer::Missing, None) };
            let entry = self.fresh(fetch.new_cas);
            let placeholder = Entry { expiry: ttl.expiry(self.now), is_claimed: true, ..entry.clone() };
            return (Answer::Found { entry, has_won: true }, Some(placeholder));
        };
        let is_due = fetch.recache.is_some_and(|ttl| ttl.0 != 0 && old.expiry < ttl.expiry(self.now));
        let has_won = !old.is_claimed && (old.is_stale || is_due);
        let expiry = fetch.lifetime.touch.map_or(old.expiry, |ttl| ttl.expiry(self.now));
        let new = Entry { expiry, is_claimed: old.is_claimed || has_won, ..old.clone() };
        (Answer::Found { entry: old, has_won }, Some(new))
    }

    fn write(&self, write: Write, old: Option<Entry>) -> Effect {
        let (value, expiry) = (self.value.clone(), write.ttl.expiry(self.now));
        let new = Entry { value, flags: write.flags, expiry, ..self.fresh(write.new_cas) };
        let stored = |new: Entry| (Answer::Stored { cas: new.cas, value_len: new.value.0.len() }, Some(new));
        match (write.mode, old, write.compare) {
            (Mode::Set | Mode::Replace, None, Some(_)) => (Answer::Missing, None),
            (Mode::Set | Mode::Replace, Some(old), Some(cas)) if write.accept_stale && cas < old.cas => {
                stored(Entry { expiry: old.expiry, is_stale: true, is_claimed: old.is_claimed, ..new })
            }
            (Mode::Add, old @ Some(_), _) => (Answer::NotStored, old),
            (_, Some(old), Some(cas)) if cas != old.cas => (Answer::Exists, Some(old)),
            (Mode::Set | Mode::Add, ..) | (Mode::Replace, Some(_), _) => stored(new),
            (Mode::Append | Mode::Prepend, None, _) if write.create => stored(new),
            (_, None, _) => (Answer::NotStored, None),
            (mode, Some(old), _) => {
                let (held, added) = (&*old.value.0, &*new.value.0);
                let joined = if mode == Mode::Append { [held, added] } else { [added, held] }.concat();
                if !self.size_limit.admits(self.key_len, old.flags, joined.len()) {
                    return (Answer::NotStored, Some(old));
                }
                stored(Entry { value: Value(joined.into()), flags: old.flags, expiry: old.expiry, ..new })
            }
        }
    }

    fn delete(&self, delete: Delete, old: Entry) -> Effect {
        if delete.compare.is_some_and(|cas| cas != old.cas) {
            return (Answer::Exists, Some(old));
        }
        let (expiry, is_stale) = (delete.ttl.map(|ttl| ttl.expiry(self.now)), delete.invalidate);
        let cas = delete.new_cas.unwrap_or(if is_stale { self.next_cas } else { old.cas });
        let left = match delete.empty {
            Some(flags) => {
                Some(Entry { flags, cas, expiry: expiry.unwrap_or(NEVER), is_stale, ..Entry::default() })
            }
            None => is_stale.then(|| Entry {
                cas,
                expiry: expiry.unwrap_or(old.expiry),
                is_stale,
                is_claimed: false,
                ..old
            }),
        };
        (Answer::Deleted, left)
    }

    fn count(&self, count: Count, old: Option<Entry>) -> Effect {
        let counted = |number: u64, base: Entry| {
            let value = Value(format!("{number:<0$}", base.value.0.len().min(20)).as_bytes().into());
            (
                Answer::Counted { number, cas: self.next_cas },
                Some(Entry { value, cas: self.next_cas, ..base }),
            )
        };
        let Some(old) = old else {
            let Some(ttl) = count.lifetime.create else { return (Answer::Missing, None) };
            return counted(count.initial, Entry { expiry: ttl.expiry(self.now), ..Entry::default() });
        };
        let text = str::from_utf8(&old.value.0).ok().filter(|text| text.len() < 4096);
        let Some(number) = text.and_then(|text| text.split_whitespace().next()?.parse::<u64>().ok()) else {
            return (Answer::NotANumber, Some(old));
        };
        let number =
            if count.down { number.saturating_sub(count.delta) } else { number.wrapping_add(count.delta) };
        let expiry = count.lifetime.touch.map_or(old.expiry, |ttl| ttl.expiry(self.now));
        counted(number, Entry { expiry, ..old })
    }
}
