//! How busy each shard is, and which connection a busy one gives to which other.
//!
//! A move must narrow the gap between its two shards by a good part. So moves end once the load is about
//! even, and two shards never pass a connection to and fro.

use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::sync::atomic::{AtomicU32, AtomicU64};

use super::context::ConnectionId;
use crate::base::topology::Topology;

/// Below this a shard's clients hardly ever wait for each other.
const BUSY_PER_MILLE: u32 = 300;
const OVER_MEAN_PERCENT: u64 = 110;
/// The most of the gap that a connection may weigh. With all of it, the two shards would only change places.
const SHARE_OF_GAP_PERCENT_MAX: u64 = 80;
/// What each step away from the connection's packets counts against a shard.
const DISTANCE_PER_MILLE: u32 = 30;

/// Thousandths of a thread's last second.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct ThreadLoad {
    pub running: u32,
    /// For a CPU that another thread had.
    pub waiting: u32,
}

impl ThreadLoad {
    fn awake(self) -> u32 {
        self.running + self.waiting
    }

    pub fn is_busy(self) -> bool {
        self.awake() >= BUSY_PER_MILLE
    }
}

pub struct LoadBalance {
    /// By shard, running and waiting. They are side by side because each is written once a second.
    loads: Box<[[AtomicU32; 2]]>,
    departures: AtomicU64,
    arrivals: AtomicU64,
}

impl LoadBalance {
    pub fn new(shards: usize) -> Self {
        let (departures, arrivals) = Default::default();
        Self { loads: (0..shards).map(|_| Default::default()).collect(), departures, arrivals }
    }

    pub fn publish(&self, shard: usize, load: ThreadLoad) {
        self.loads[shard][0].store(load.running, Relaxed);
        self.loads[shard][1].store(load.waiting, Relaxed);
    }

    fn load(&self, shard: usize) -> ThreadLoad {
        let [running, waiting] = self.loads[shard].each_ref().map(|it| it.load(Relaxed));
        ThreadLoad { running, waiting }
    }

    /// A connection of `source` and the shard to take it, if a move is worthwhile. `work` has what each
    /// connection has lately cost in any unit, and whether it can move.
    pub fn choose(
        &self,
        source: usize,
        work: &[(ConnectionId, u64, bool)],
        topology: &Topology,
    ) -> Option<(ConnectionId, usize)> {
        let (own, shards) = (self.load(source), 0..self.loads.len());
        let mean =
            shards.clone().map(|it| u64::from(self.load(it).running)).sum::<u64>() / shards.len() as u64;
        if !own.is_busy() || u64::from(own.running) * 100 <= mean * OVER_MEAN_PERCENT {
            return None;
        }
        let cpu = topology.shard_cpus.get(source).copied().unwrap_or(usize::MAX);
        let has_room =
            |&it: &usize| u64::from(self.load(it).running) < mean && self.load(it).awake() < own.awake();
        let cost =
            |&it: &usize| self.load(it).awake() + topology.distance(it, cpu) as u32 * DISTANCE_PER_MILLE;
        let target = shards.filter(has_room).min_by_key(cost)?;

        // In millionths of a second, since a connection among thousands has less than a thousandth.
        let gap = u64::from(own.running.saturating_sub(self.load(target).running)) * 1000;
        let total = work.iter().map(|&(_, work, _)| work).sum::<u64>();
        let share = |work| (u128::from(own.running) * 1000 * u128::from(work) / u128::from(total)) as u64;
        let shares =
            work.iter().filter(|&&(_, work, can_move)| work > 0 && can_move).map(|it| (it.0, share(it.1)));
        let fitting = shares.filter(|&(_, share)| share * 100 <= gap * SHARE_OF_GAP_PERCENT_MAX);
        let (id, share) = fitting.min_by_key(|&(_, share)| share.abs_diff(gap / 2))?;
        // Other shards are choosing at the same moment, and must not all take this one.
        self.loads[target][0].fetch_add(share.div_ceil(1000) as u32, Relaxed);
        Some((id, target))
    }

    pub(super) fn note_departure(&self) {
        self.departures.fetch_add(1, SeqCst);
    }

    pub(super) fn note_arrival(&self) {
        self.arrivals.fetch_add(1, SeqCst);
    }

    pub(super) fn arrivals(&self) -> u64 {
        self.arrivals.load(SeqCst)
    }

    /// Whether any connection has been between two shards since there were so many `arrivals`.
    pub(super) fn has_moved_since(&self, arrivals: u64) -> bool {
        self.departures.load(SeqCst) != arrivals
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::base::topology::CpuGroups;

    #[test]
    fn a_connection_moves_only_if_that_narrows_a_wide_gap() {
        type Case = (&'static str, &'static [(u32, u32)], &'static [u64], Option<(usize, usize)>);
        let cases: [Case; 9] = [
            ("half of the gap", &[(900, 0), (100, 0)], &[10, 50, 40, 0], Some((2, 1))),
            ("light", &[(250, 0), (0, 0)], &[1, 1], None),
            ("kept from its CPU", &[(250, 500), (0, 0)], &[1, 1], Some((0, 1))),
            ("even", &[(900, 0), (800, 0)], &[1; 64], None),
            ("one busy connection", &[(900, 0), (0, 0)], &[1, 0, 0], None),
            ("three against two", &[(900, 0), (600, 0)], &[1, 1, 1], None),
            ("the other has no CPU to spare", &[(900, 0), (400, 600)], &[1; 8], None),
            ("the nearer of two", &[(900, 0), (120, 0), (100, 0)], &[1, 1], Some((0, 1))),
            ("the far one is much less busy", &[(900, 0), (300, 0), (100, 0)], &[1, 1], Some((0, 2))),
        ];
        let cpus = [0, 0, 2].map(|first| CpuGroups { cache: first, node: first }).into();
        let topology = Topology { cpus, shard_cpus: vec![0, 1, 2] };
        for (name, loads, work, expected) in cases {
            let balance = LoadBalance::new(loads.len());
            for (shard, &(running, waiting)) in loads.iter().enumerate() {
                balance.publish(shard, ThreadLoad { running, waiting });
            }
            let work: Vec<_> = work.iter().enumerate().map(|(id, &work)| (id, work, true)).collect();
            assert_eq!(balance.choose(0, &work, &topology), expected, "{name}");
        }
    }
}
