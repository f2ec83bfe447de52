//! Tells from their writes whether the clients have left the source for this server.
//!
//! A source that they have left lacks their writes, so it gets a *mark*: a key that turns later fills away.

use crate::transfer::link::SECOND_MICROS;

/// A source that is still being changed this long after the last write here is the one in use. So is this
/// server, once it has been written for this long while the source was not.
const STRAY_MICROS: u64 = 60 * SECOND_MICROS;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Mark {
    #[default]
    Absent,
    /// The writes here may be strays, so it expires unless it is renewed.
    Brief,
    Lasting,
}

#[derive(Default)]
pub struct Service {
    /// When a client last wrote here, and when one first did since the source's last change.
    written_at: Option<u64>,
    written_since: Option<u64>,
    /// When the last change came from the source.
    changed_at: u64,
    /// The source has gone since then.
    pub was_gone: bool,
    /// The source follows this server too, and so has its writes.
    pub is_mutual: bool,
    /// What it has last left on the source, and when.
    pub marked: (Mark, u64),
}

impl Service {
    pub fn note_write(&mut self, now_micros: u64) {
        self.written_at = Some(now_micros);
        self.written_since.get_or_insert(now_micros);
    }

    pub fn note_change(&mut self, now_micros: u64) {
        (self.changed_at, self.was_gone, self.written_since) = (now_micros, false, None);
    }

    /// Whether this server is the one in use, so that nothing may hide or drop its items for the source's sake.
    pub fn has_taken_over(&self) -> bool {
        (self.was_gone || self.is_mutual) && self.written_since.is_some()
    }

    /// Whether clients have written here of late.
    pub fn is_written(&self) -> bool {
        self.written_at.is_some_and(|at| self.changed_at < at + STRAY_MICROS)
    }

    /// Whether the source has been changed of late.
    pub fn is_source_in_use(&self, now_micros: u64) -> bool {
        self.changed_at > 0 && now_micros < self.changed_at + STRAY_MICROS
    }

    /// The mark to leave on the source, unless that has it fresh. `is_certain` that the clients have moved.
    pub fn due_mark(&self, is_certain: bool, now_micros: u64) -> Option<Mark> {
        let has_moved = self.written_since.is_some_and(|since| self.written_at > Some(since + STRAY_MICROS));
        let wanted = match self.is_mutual {
            false if is_certain || has_moved => Mark::Lasting,
            false if self.is_written() => Mark::Brief,
            _ => Mark::Absent,
        };
        let (mark, at) = self.marked;
        (wanted != mark || mark != Mark::Absent && now_micros > at + STRAY_MICROS).then_some(wanted)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_mark_lasts_only_once_clients_have_stayed_here() {
        // The seconds of the writes here, that of the source's last change, and the mark that follows.
        let cases = [
            (&[][..], 5, Mark::Absent),
            (&[10], 5, Mark::Brief),
            (&[10], 30, Mark::Brief),
            (&[10], 80, Mark::Absent),
            (&[10, 50, 90], 60, Mark::Brief),
            (&[10, 50, 90], 5, Mark::Lasting),
        ];
        for (writes, change, mark) in cases {
            let mut service = Service::default();
            for second in 0..1000 {
                let now = second * SECOND_MICROS;
                writes.contains(&second).then(|| service.note_write(now));
                (second == change).then(|| service.note_change(now));
                service.marked = service.due_mark(false, now).map_or(service.marked, |mark| (mark, now));
            }
            assert_eq!(service.marked.0, mark, "{writes:?}, {change}");
        }
    }
}
