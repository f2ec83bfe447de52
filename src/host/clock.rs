//! The time that shards are given.

use std::time::{Duration, Instant, SystemTime};

use crate::base::operation::Now;
use crate::sys::test_clock::TestClock;

/// Starts at the Unix time and runs monotonically from there. Copies agree with each other.
#[derive(Clone, Copy)]
pub struct Clock {
    started: Instant,
    started_unix: Duration,
    /// How far the wall clock has moved away from this one, as of the second `compared_at`.
    wall_lead_seconds: i32,
    compared_at: u32,
}

pub fn wall_time() -> Duration {
    let time = SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default();
    TestClock::of_process().map_or(time, |test| {
        test.held_second().map_or(time + test.lead(), |it| Duration::from_secs(it.into()))
    })
}

/// `Instant::now`, for the times that a test may skip.
#[inline]
pub fn instant() -> Instant {
    TestClock::of_process().map_or_else(Instant::now, |test| Instant::now() + test.lead())
}

impl Clock {
    pub fn start() -> Self {
        Self { started: instant(), started_unix: wall_time(), wall_lead_seconds: 0, compared_at: 0 }
    }

    /// Goes on from another process's `reading`, which was current at `then`.
    pub fn continuing(reading: Duration, then: Instant) -> Self {
        Self { started_unix: reading + then.elapsed(), ..Self::start() }
    }

    pub fn reading(&self) -> Duration {
        self.started_unix + (instant() - self.started)
    }

    #[inline]
    pub fn now(&mut self) -> Now {
        let now = self.read(instant() - self.started, wall_time);
        let held = TestClock::of_process().and_then(TestClock::held_second);
        held.map_or(now, |seconds| Now { seconds, unix: seconds, ..now })
    }

    #[inline]
    fn read(&mut self, elapsed: Duration, wall_time: impl FnOnce() -> Duration) -> Now {
        let time = self.started_unix + elapsed;
        let seconds = time.as_secs() as u32;
        if seconds != self.compared_at {
            self.compared_at = seconds;
            self.wall_lead_seconds = (wall_time().as_secs_f64() - time.as_secs_f64()).round() as i32;
        }
        let micros = elapsed.as_secs() * 1_000_000 + u64::from(elapsed.subsec_micros());
        Now { micros, seconds, unix: seconds.saturating_add_signed(self.wall_lead_seconds) }
    }

    pub fn micros_to_next_second(&self, now: Now) -> u64 {
        1_000_001 - (now.micros + u64::from(self.started_unix.subsec_micros())) % 1_000_000
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::base::operation::Ttl;

    #[test]
    fn a_step_of_the_wall_clock_moves_dates_but_not_relative_times() {
        let mut clock = Clock::start();
        let start = clock.started_unix;
        let before = clock.read(Duration::ZERO, || start);
        let after = clock.read(Duration::from_secs(10), || start + Duration::from_secs(3610));
        assert_eq!(Ttl(60).expiry(before) - after.seconds, 50);
        assert_eq!(after.unix - before.unix, 3610);
        assert_eq!(Ttl(after.unix + 5).expiry(after) - after.seconds, 5);
    }
}
