//! Tells from their writes whether the clients have left the source for this server.
//!
//! A source that they have left lacks their writes, so it gets a *mark*: a key that turns later fills away.

use crate::transfer::link::SECOND_MICROS;

/// A source that is still being changed this long after the last write here is the one in use.
const STRAY_MICROS: u64 = 60 * SECOND_MICROS;

#[derive(Default)]
pub struct Service {
    /// When a client last wrote here.
    written_at: Option<u64>,
    /// When the last change came from the source.
    changed_at: u64,
    /// The source has gone since then.
    was_gone: bool,
    /// The source follows this server too, and so has its writes.
    pub is_mutual: bool,
    /// When it last left or renewed the mark.
    pub marked_at: Option<u64>,
    /// Until then the source may yet turn out to follow this server.
    pub unmarked_until: u64,
    /// Clients have written on a predecessor, and the keys are not known here.
    pub has_unknown_writes: bool,
}

impl Service {
    pub fn note_write(&mut self, now_micros: u64) {
        self.written_at = Some(now_micros);
    }

    pub fn note_change(&mut self, now_micros: u64) {
        (self.changed_at, self.was_gone) = (now_micros, false);
    }

    pub fn note_gone(&mut self) {
        self.was_gone = true;
    }

    /// Whether this server is the one in use, so that nothing may hide or drop its items for the source's sake.
    pub fn has_taken_over(&self) -> bool {
        (self.was_gone || self.is_mutual) && self.written_at.is_some_and(|at| at > self.changed_at)
    }

    /// Whether clients have written here of late.
    pub fn is_written(&self) -> bool {
        self.written_at.is_some_and(|at| self.changed_at < at + STRAY_MICROS)
    }

    /// Whether the source has been changed of late.
    pub fn is_source_in_use(&self, now_micros: u64) -> bool {
        self.changed_at > 0 && now_micros < self.changed_at + STRAY_MICROS
    }

    /// Whether the mark is to be left or renewed, or else taken back. `None` if neither is due.
    pub fn due_mark(&self, now_micros: u64) -> Option<bool> {
        match !self.is_mutual && self.is_written() && now_micros >= self.unmarked_until {
            true => self.marked_at.is_none_or(|at| now_micros > at + STRAY_MICROS).then_some(true),
            false => self.marked_at.map(|_| false),
        }
    }
}
