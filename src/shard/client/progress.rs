//! Whether a client keeps a transfer moving. It matters only while others need what the transfer holds.

/// The rate that keeps a transfer safe.
const BYTES_PER_SECOND_MIN: u64 = 128 << 10;
/// How far ahead of that rate a client can get, and so how long it may stand still. Several TCP
/// retransmissions fit in it.
const CREDIT_MICROS: u64 = 1_000_000;
/// The same while many wait, when a second for each would keep the last one waiting for minutes.
const OVERLOADED_CREDIT_MICROS: u64 = 150_000;

#[derive(Default)]
pub struct Progress {
    /// When it falls behind, unless more bytes move.
    due_at: u64,
    moved_at: u64,
}

impl Progress {
    #[inline]
    pub fn restart(&mut self, now_micros: u64) {
        (self.due_at, self.moved_at) = (now_micros + CREDIT_MICROS, now_micros);
    }

    #[inline]
    pub fn advance(&mut self, bytes: usize, now_micros: u64) {
        if bytes > 0 {
            self.moved_at = now_micros;
        }
        let earned = bytes as u64 * 1_000_000 / BYTES_PER_SECOND_MIN;
        self.due_at = (self.due_at.max(now_micros) + earned).min(now_micros + CREDIT_MICROS);
    }

    pub fn idle_micros(&self, now_micros: u64) -> u64 {
        now_micros.saturating_sub(self.moved_at)
    }

    pub fn is_behind(&self, now_micros: u64, is_overloaded: bool) -> bool {
        self.due_at <= now_micros + if is_overloaded { CREDIT_MICROS - OVERLOADED_CREDIT_MICROS } else { 0 }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_rate_below_the_minimum_falls_behind() {
        for (bytes_per_second, falls_behind) in
            [(2, true), (100 << 10, true), (130 << 10, false), (5 << 20, false)]
        {
            let mut progress = Progress::default();
            progress.restart(0);
            let is_behind = (1..100).map(|half_second| half_second * 500_000).any(|now| {
                let is_behind = progress.is_behind(now, false);
                progress.advance(bytes_per_second / 2, now);
                is_behind
            });
            assert_eq!(is_behind, falls_behind, "at {bytes_per_second} bytes a second");
        }
    }
}
