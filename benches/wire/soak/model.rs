//! What a cache may answer: it may forget, but never invent, revive or go back.

use std::collections::HashMap;
use std::hash::{DefaultHasher, Hasher};
use std::sync::atomic::{AtomicU32, Ordering::SeqCst};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail, ensure};

use super::wire::{Command, Outcome};
use crate::items::push_value;

/// Servers count time in whole seconds, and read their clock only now and then.
const EXPIRY_SLACK: Duration = Duration::from_secs(2);

/// A value that no other key, and no other version of this key, has. Those of three keys in four compress.
pub fn versioned_value(id: u64, version: u32, size: usize) -> Vec<u8> {
    let mut value = Vec::with_capacity(size);
    push_value(&mut value, id << 32 | u64::from(version), size);
    if !id.is_multiple_of(4) {
        const FIELD: &[u8] = br#"","status":"active","visibility":"public","token":""#;
        for part in value.chunks_mut(FIELD.len() + 8).filter_map(|part| part.get_mut(8..)) {
            part.copy_from_slice(&FIELD[..part.len()]);
        }
    }
    value
}

/// The keys that only one client uses, so that their last state is known exactly.
pub struct PrivateKeys {
    evicts: bool,
    entries: HashMap<u64, Entry>,
}

struct Entry {
    content: Content,
    flags: u32,
    gone_by: Option<Instant>,
}

enum Content {
    /// A running hash, which an append can continue.
    Bytes(DefaultHasher),
    Counter(u64),
}

fn hash_of(bytes: &[u8]) -> DefaultHasher {
    let mut hasher = DefaultHasher::new();
    hasher.write(bytes);
    hasher
}

fn gone_by(ttl: u32) -> Option<Instant> {
    (ttl > 0).then(|| Instant::now() + Duration::from_secs(ttl.into()) + EXPIRY_SLACK)
}

impl PrivateKeys {
    pub fn new(evicts: bool) -> Self {
        Self { evicts, entries: HashMap::new() }
    }

    /// Follows one command, and fails if its outcome is not allowed.
    pub fn apply(
        &mut self,
        id: u64,
        is_counter: bool,
        command: &Command,
        outcome: &Outcome,
        sent: Instant,
    ) -> Result<()> {
        match (command, outcome) {
            (Command::Set { .. } | Command::Append { .. }, Outcome::OutOfMemory) => {}
            // As in memcached, an append that finds no room is answered like one that finds no item.
            (Command::Append { .. }, Outcome::Absent) | (Command::Increment { .. }, Outcome::OutOfMemory)
                if !self.evicts => {}
            (Command::Set { value, flags, ttl }, Outcome::Done) => {
                let content = if is_counter {
                    Content::Counter(str::from_utf8(value)?.parse()?)
                } else {
                    Content::Bytes(hash_of(value))
                };
                self.entries.insert(id, Entry { content, flags: *flags, gone_by: gone_by(*ttl) });
            }
            (Command::Set { .. }, _) => bail!("a set was not stored"),
            (_, Outcome::Absent) => drop(self.entries.remove(&id)),
            _ => {
                let entry = self.entries.get_mut(&id).context("a key that was gone is back")?;
                ensure!(entry.gone_by.is_none_or(|time| sent < time), "an expired key was found");
                entry.apply(command, outcome)?;
                if let Command::Delete = command {
                    self.entries.remove(&id);
                }
            }
        }
        Ok(())
    }
}

impl Entry {
    fn apply(&mut self, command: &Command, outcome: &Outcome) -> Result<()> {
        match (command, outcome, &mut self.content) {
            (Command::Get, Outcome::Value { value, flags }, content) => {
                ensure!(*flags == self.flags, "got version {flags}, not {}", self.flags);
                let intact = match content {
                    Content::Bytes(hash) => hash.finish() == hash_of(value).finish(),
                    Content::Counter(count) => *value == count.to_string().as_bytes(),
                };
                ensure!(intact, "version {flags} has wrong bytes");
            }
            (Command::Append { value }, Outcome::Done, Content::Bytes(hash)) => hash.write(value),
            (Command::Increment { by }, Outcome::Number(number), Content::Counter(count)) => {
                let expected = *count + by;
                *count = *number;
                ensure!(*number == expected, "the counter is {number}, not {expected}");
            }
            (Command::Touch { ttl }, Outcome::Done, _) => self.gone_by = gone_by(*ttl),
            (Command::Delete, Outcome::Done, _) => {}
            _ => bail!("the reply belongs to another kind of command"),
        }
        Ok(())
    }
}

/// A key that one client writes and all read. Its flags are its version, which only grows.
#[derive(Default)]
pub struct HotKey {
    oldest_allowed: AtomicU32,
}

impl HotKey {
    pub fn value(id: u64, version: u32) -> Vec<u8> {
        // Now and then large enough to be sent by reference.
        let size_max = if version.is_multiple_of(16) { 40_000 } else { 300 };
        versioned_value(id, version, fastrand::Rng::with_seed(version.into()).usize(8..size_max))
    }

    /// To be read before a request leaves, and passed to `apply`.
    pub fn oldest_allowed(&self) -> u32 {
        self.oldest_allowed.load(SeqCst)
    }

    /// `issued` is the writer's latest version at the time it made the command.
    pub fn apply(
        &self,
        id: u64,
        command: &Command,
        outcome: &Outcome,
        oldest_allowed: u32,
        issued: u32,
    ) -> Result<()> {
        let oldest_from_now = match (command, outcome) {
            (Command::Get, Outcome::Value { value, flags: version }) => {
                ensure!(*value == Self::value(id, *version), "version {version} has wrong bytes");
                ensure!(*version >= oldest_allowed, "got version {version} after {oldest_allowed}");
                *version
            }
            (Command::Set { flags: version, .. }, Outcome::Done) => *version,
            (Command::Delete, Outcome::Done | Outcome::Absent) => issued + 1,
            (Command::Get, Outcome::Absent) | (Command::Set { .. }, Outcome::OutOfMemory) => 0,
            _ => bail!("the reply belongs to another kind of command"),
        };
        self.oldest_allowed.fetch_max(oldest_from_now, SeqCst);
        Ok(())
    }
}
