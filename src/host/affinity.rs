//! Lets a pinned shard leave its CPU while another program keeps it waiting there.
//!
//! On a host of its own a shard gains from staying put. Beside a busy application it would wait for that
//! CPU while others are idle, where the scheduler could have moved it.

use nix::sched::{CpuSet, sched_setaffinity};
use nix::unistd::Pid;

use crate::shard::ThreadLoad;

/// Less than this comes of the kernel's own threads, and of waking up.
const WAITING_PER_MILLE_MIN: u32 = 5;
const RUNNING_TO_WAITING_MAX: u32 = 5;
/// How long it stays unpinned. That doubles for as long as it finds its CPU shared each time.
const UNPINNED_SECONDS_MIN: u32 = 60;
const UNPINNED_SECONDS_MAX: u32 = 3600;

pub struct Affinity {
    own: usize,
    all: Vec<usize>,
    is_pinned: bool,
    /// The first load is that of the start, when the server's own threads compete.
    has_started: bool,
    /// Since that changed.
    seconds: u32,
    unpinned_seconds: u32,
}

impl Affinity {
    /// For a thread that is pinned to `own`, and may use `all`.
    pub fn new(own: usize, all: Vec<usize>) -> Self {
        Self { own, all, is_pinned: true, has_started: false, seconds: 0, unpinned_seconds: 0 }
    }

    /// Call it on that thread, once a second.
    pub fn follow(&mut self, load: ThreadLoad) {
        if std::mem::replace(&mut self.has_started, true) && self.decide(load) {
            let (cpus, mut set) = (if self.is_pinned { &[self.own] } else { &self.all[..] }, CpuSet::new());
            let outcome = cpus.iter().try_for_each(|&cpu| set.set(cpu));
            match outcome.and_then(|()| sched_setaffinity(Pid::from_raw(0), &set)) {
                Ok(()) if self.is_pinned => log::debug!("a shard returns to CPU {}", self.own),
                Ok(()) => log::debug!("a shard leaves CPU {}, which it has to share", self.own),
                Err(error) => log::debug!("cannot change the CPUs of a shard: {error}"),
            }
        }
    }

    /// Returns whether `is_pinned` has changed.
    fn decide(&mut self, ThreadLoad { running, waiting }: ThreadLoad) -> bool {
        self.seconds += 1;
        if !self.is_pinned && self.seconds >= self.unpinned_seconds {
            (self.is_pinned, self.seconds) = (true, 0);
        } else if self.is_pinned && waiting >= WAITING_PER_MILLE_MIN.max(running / RUNNING_TO_WAITING_MAX) {
            let doubled = if self.seconds < UNPINNED_SECONDS_MIN { 2 * self.unpinned_seconds } else { 0 };
            self.unpinned_seconds = doubled.clamp(UNPINNED_SECONDS_MIN, UNPINNED_SECONDS_MAX);
            (self.is_pinned, self.seconds) = (false, 0);
        }
        self.seconds == 0
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_shard_is_unpinned_only_on_a_shared_cpu_and_tries_again_ever_less_often() {
        let cases = [
            ("idle", 1, 1, vec![]),
            ("busy and alone", 950, 20, vec![]),
            ("light and shared", 60, 15, vec![0, 60, 61, 181, 182, 422, 423]),
        ];
        for (name, running, waiting, expected) in cases {
            let mut affinity = Affinity::new(0, vec![0, 1]);
            let changes = (0..500).filter(|_| affinity.decide(ThreadLoad { running, waiting }));
            assert_eq!(changes.collect::<Vec<_>>(), expected, "{name}");
        }
    }
}
