//! Keeps a busy, pinned shard from preempting the clients that share its CPU.
//!
//! A shard that preempts a client at its every send runs one request at a time, and pays for two
//! context switches and a hop each time. Under `SCHED_BATCH` it waits until the client sleeps, and
//! finds a full batch. But beside a program that never sleeps it would wait out a time slice for each
//! request, so it watches its own wait for the CPU. On a CPU of its own the policy changes nothing.

#![allow(unsafe_code)]

use std::fs::File;
use std::os::unix::fs::FileExt;

const REVIEW_MICROS: u64 = 20_000;
/// With inputs further apart than this, batches would not form anyway.
const INPUT_GAP_MICROS_MAX: u64 = 250;
/// A mean wait above this is a time slice, not a client's burst.
const WAIT_NANOS_MAX: u64 = 2_000_000;
/// The pause after such waits doubles each time that they are still there.
const PAUSE_MICROS_MIN: u64 = 50_000;
const PAUSE_MICROS_MAX: u64 = 10_000_000;

/// The scheduler's totals for a thread.
#[derive(Clone, Copy, Default)]
struct Waits {
    nanos: u64,
    count: u64,
}

#[derive(Default)]
struct Policy {
    is_courteous: bool,
    reviewed_at: u64,
    inputs: u64,
    waits: Waits,
    pause_micros: u64,
    paused_until: u64,
}

impl Policy {
    fn review(&mut self, now: u64, waits: Waits) {
        let (nanos, count) = (waits.nanos - self.waits.nanos, waits.count - self.waits.count);
        let elapsed = now - self.reviewed_at;
        let has_mostly_waited = nanos / 1_000 > elapsed / 2;
        let is_busy = self.inputs * INPUT_GAP_MICROS_MAX >= elapsed;
        if self.is_courteous && has_mostly_waited && (!is_busy || nanos > count * WAIT_NANOS_MAX) {
            self.pause_micros = (2 * self.pause_micros).clamp(PAUSE_MICROS_MIN, PAUSE_MICROS_MAX);
            self.paused_until = now + self.pause_micros;
        } else if self.is_courteous {
            self.pause_micros = 0;
        }
        self.is_courteous = is_busy && now >= self.paused_until;
        (self.reviewed_at, self.inputs, self.waits) = (now, 0, waits);
    }
}

pub struct Courtesy {
    schedstat: File,
    policy: Policy,
}

impl Courtesy {
    /// For the calling thread. `None` if the operator has chosen a policy, or waits cannot be seen.
    pub fn new() -> Option<Self> {
        // SAFETY: it takes no pointer.
        let is_default = unsafe { libc::sched_getscheduler(0) } == libc::SCHED_OTHER;
        let schedstat = File::open("/proc/thread-self/schedstat").ok().filter(|_| is_default)?;
        Some(Self { schedstat, policy: Policy::default() })
    }

    #[inline]
    pub fn note_turn(&mut self, now: u64, inputs: usize) {
        self.policy.inputs += inputs as u64;
        if now >= self.policy.reviewed_at + REVIEW_MICROS {
            self.review(now);
        }
    }

    #[cold]
    fn review(&mut self, now: u64) {
        let was_courteous = self.policy.is_courteous;
        match self.read_waits() {
            Some(waits) => self.policy.review(now, waits),
            None => self.policy = Policy { reviewed_at: now, ..Policy::default() },
        }
        if self.policy.is_courteous != was_courteous {
            let policy = if was_courteous { libc::SCHED_OTHER } else { libc::SCHED_BATCH };
            // SAFETY: the parameter outlives the call, and all zeros is the one value that these
            // policies take. A sandbox may refuse, which costs only speed.
            unsafe { libc::sched_setscheduler(0, policy, &std::mem::zeroed()) };
        }
    }

    /// The file holds the time on the CPU, the time spent waiting for it, and the number of waits.
    /// A kernel that does not count says zero.
    fn read_waits(&self) -> Option<Waits> {
        let mut line = [0; 64];
        let len = self.schedstat.read_at(&mut line, 0).ok()?;
        let mut numbers = str::from_utf8(&line[..len]).ok()?.split_whitespace().skip(1).flat_map(str::parse);
        Some(Waits { nanos: numbers.next()?, count: numbers.next().filter(|&count| count > 0)? })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Whether the shard is courteous after a period with so many inputs, and ten waits of this length.
    fn after(policy: &mut Policy, micros: u64, inputs: u64, wait_micros: u64) -> bool {
        policy.inputs = inputs;
        let waits =
            Waits { nanos: policy.waits.nanos + 10_000 * wait_micros, count: policy.waits.count + 10 };
        policy.review(policy.reviewed_at + micros, waits);
        policy.is_courteous
    }

    #[test]
    fn only_a_busy_shard_is_courteous() {
        let policy = &mut Policy::default();
        assert!(!after(policy, REVIEW_MICROS, 10, 0));
        assert!(after(policy, REVIEW_MICROS, 1_000, 300));
        assert!(!after(policy, 1_000_000, 1_000, 3_000));
        assert!(after(policy, REVIEW_MICROS, 1_000, 300));
    }

    #[test]
    fn long_waits_end_the_courtesy_for_longer_each_time() {
        let policy = &mut Policy::default();
        assert!(after(policy, REVIEW_MICROS, 1_000, 0));
        for pauses in [&[50_000, 100_000, 200_000][..], &[50_000]] {
            for &pause in pauses {
                assert!(!after(policy, REVIEW_MICROS, 1_000, 3_000));
                assert!(!after(policy, pause - 1, 1_000_000, 0));
                assert!(after(policy, 1, 1, 0));
            }
            assert!(after(policy, REVIEW_MICROS, 1_000, 300));
        }
    }

    #[test]
    fn shorter_waits_do_so_if_they_choke_the_traffic() {
        let policy = &mut Policy::default();
        assert!(after(policy, REVIEW_MICROS, 1_000, 0));
        assert!(after(policy, REVIEW_MICROS, 1_000, 1_500));
        assert!(!after(policy, REVIEW_MICROS, 10, 1_500));
        assert!(!after(policy, REVIEW_MICROS, 1_000, 0));
    }

    #[test]
    fn the_thread_takes_the_policy_and_gives_it_up() {
        let Some(mut courtesy) = Courtesy::new().filter(|courtesy| courtesy.read_waits().is_some()) else {
            return println!("note: skipped, since this host shows no waits or has set a policy");
        };
        courtesy.note_turn(REVIEW_MICROS, 1_000);
        assert!(Courtesy::new().is_none(), "the policy is still the default");
        courtesy.note_turn(2 * REVIEW_MICROS, 0);
        assert!(Courtesy::new().is_some(), "the policy has stayed");
    }
}
