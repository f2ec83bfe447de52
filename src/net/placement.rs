//! Chooses the shard for a new connection: near its packets, and among those that have the fewest.

use std::collections::BTreeSet;

use crate::base::counters::{Counters, Event};
use crate::base::topology::{Distance, Topology};

/// For the sake of its packets, a shard may get one connection more than the least, and this part more again.
const IMBALANCE_DIVISOR: u32 = 8;

#[derive(Default)]
pub struct Placement {
    /// The CPUs on which connections have arrived. They show how many queues the card has.
    arrival_cpus: BTreeSet<usize>,
    /// Under `-N`, the card's queues so far.
    napi_ids: Vec<u32>,
    round_robin: usize,
}

impl Placement {
    /// `counts` has each shard's connections. Among equals the shard that is `accepting` comes first, since it
    /// need not be woken.
    pub fn by_cpu(
        &mut self,
        cpu: Option<usize>,
        accepting: usize,
        counts: &[u32],
        topology: &Topology,
    ) -> usize {
        self.arrival_cpus.extend(cpu);
        // With few queues, the shards on their CPUs would get all connections on top of all interrupts.
        let follows_cpu = 2 * self.arrival_cpus.len() > counts.len() && cpu.is_some();
        let fewest = counts.iter().copied().min().unwrap_or(0);
        let most = fewest + if follows_cpu { fewest.min(1) + fewest / IMBALANCE_DIVISOR } else { 0 };
        let distance = |shard| match cpu.map_or(Distance::Remote, |cpu| topology.distance(shard, cpu)) {
            Distance::SameCpu if !follows_cpu => Distance::SameCache,
            distance => distance,
        };
        let shards = (accepting..counts.len()).chain(0..accepting).filter(|&shard| counts[shard] <= most);
        shards.min_by_key(|&shard| (distance(shard), counts[shard])).expect("one has the fewest")
    }

    /// `-N`, as in memcached: each new queue gets the next shard, and one too many starts that over. With more
    /// queues than shards, which memcached refuses, they share.
    pub fn by_napi_id(
        &mut self,
        id: Option<u32>,
        (queues, shards): (usize, usize),
        counters: &mut Counters,
    ) -> usize {
        let Some(id) = id else {
            counters.count(Event::RoundRobinFallback);
            self.round_robin += 1;
            return (self.round_robin - 1) % shards;
        };
        let queue = self.napi_ids.iter().position(|&known| known == id).unwrap_or_else(|| {
            if self.napi_ids.len() == queues.max(shards) {
                counters.count(Event::UnexpectedNapiId);
                self.napi_ids.clear();
            }
            self.napi_ids.push(id);
            self.napi_ids.len() - 1
        });
        queue % shards
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::base::topology::CpuGroups;

    /// Two nodes, each with two caches of four CPUs. The even CPUs have the eight shards.
    fn topology() -> Topology {
        let cpus = (0..16).map(|cpu| CpuGroups { cache: cpu / 4 * 4, node: cpu / 8 * 8 }).collect();
        Topology { cpus, shard_cpus: (0..16).step_by(2).collect() }
    }

    #[test]
    fn a_connection_goes_as_near_to_its_packets_as_the_bound_allows() {
        let cases = [
            ("its CPU", 16, Some(10), [16, 16, 16, 16, 16, 19, 16, 16], 5),
            ("its cache", 16, Some(10), [16, 16, 16, 16, 19, 20, 16, 16], 4),
            ("its node", 16, Some(10), [16, 16, 16, 16, 20, 20, 19, 18], 7),
            ("the fewest", 16, Some(10), [17, 17, 17, 16, 20, 20, 20, 20], 3),
            ("a CPU without a shard", 16, Some(13), [4, 4, 4, 4, 4, 4, 5, 4], 7),
            ("no shard stays empty", 16, Some(0), [1, 1, 1, 1, 1, 1, 0, 1], 6),
            ("few queues allow no imbalance", 2, Some(10), [16, 16, 16, 16, 17, 17, 17, 16], 7),
            ("without packets, the accepting shard", 16, None, [3; 8], 1),
            ("an unknown CPU", 16, Some(99), [3, 3, 2, 3, 3, 3, 3, 3], 2),
        ];
        for (name, queues, cpu, counts, expected) in cases {
            let mut placement = Placement { arrival_cpus: (0..queues).collect(), ..Placement::default() };
            assert_eq!(placement.by_cpu(cpu, 1, &counts, &topology()), expected, "{name}");
        }
    }

    #[test]
    fn most_connections_of_a_card_with_a_queue_for_each_shard_stay_on_their_cpu() {
        let (topology, mut random) = (topology(), fastrand::Rng::with_seed(0));
        let (mut placement, mut counts, mut local) = (Placement::default(), [0; 8], 0);
        for _ in 0..1000 {
            let queue = random.usize(..8);
            let shard = placement.by_cpu(Some(2 * queue), 0, &counts, &topology);
            counts[shard] += 1;
            local += usize::from(shard == queue);
        }
        assert!(local > 800 && counts.iter().all(|&count| count < 125 * 115 / 100), "{local}, {counts:?}");
    }

    #[test]
    fn each_napi_id_keeps_its_shard_until_there_are_too_many() {
        let (mut placement, mut counters) = (Placement::default(), Counters::default());
        let ids = [Some(70), Some(30), Some(70), None, None, None, Some(30), Some(50), Some(70)];
        assert_eq!(
            ids.map(|id| placement.by_napi_id(id, (2, 2), &mut counters)),
            [0, 1, 0, 0, 1, 0, 1, 0, 1]
        );
        assert_eq!([Event::RoundRobinFallback, Event::UnexpectedNapiId].map(|it| counters.total(it)), [3, 1]);
    }

    #[test]
    fn more_queues_than_shards_keep_their_shards_too() {
        let (mut placement, mut counters) = (Placement::default(), Counters::default());
        let shards = [70, 30, 50, 30, 50, 70].map(|id| placement.by_napi_id(Some(id), (3, 2), &mut counters));
        assert_eq!((shards, counters.total(Event::UnexpectedNapiId)), ([0, 1, 0, 1, 0, 0], 0));
    }
}
