//! A cache that evicts, laid out as a large one is but quick to fill.

use shardcached::base::counters::Event;
use shardcached::config::Config;

use crate::cluster::SECOND_MICROS;
use crate::load::{Load, Sizes};

/// With this much, segments, reserves and the rate of sampling are those of a production server.
pub const SHARD_BYTES: usize = 32 << 20;
pub const CONNECTIONS_PER_SHARD: usize = 8;
/// About what a turn for those connections takes.
const SWEEP_MICROS: u64 = 40;
/// A partition has at least this much in spare segments and tables.
const UNUSED_BYTES: usize = 128 << 10;

/// Room in a partition for some hundreds of items, and for several segments of them.
pub fn least_room(sizes: Sizes) -> usize {
    (512 * sizes.value).clamp(640 << 10, 4 << 20)
}

/// Items get `room` bytes for each shard. The rest of the limit is charged to the budget, and never used.
///
/// Also returns how many keys it has stored, which is somewhat more than fit. The lowest are among the newest.
pub fn fill(shards: usize, sizes: Sizes, room: usize) -> (Load, usize) {
    // Its values are all alike, and would shrink to nothing.
    let config = Config { memory_bytes: shards * SHARD_BYTES, compression: false, ..Config::default() };
    let mut load = Load::empty(shards, config, sizes);
    let budget = &load.cluster.shared.pool.budget;
    budget.charge((budget.limit() - budget.reserve()).saturating_sub(shards * room));
    (load.may_miss, load.sweep_micros) = (true, SWEEP_MICROS);

    let item_bytes = sizes.key + sizes.value + 20;
    let (mut stored, at_once) =
        (shards * (room - UNUSED_BYTES) / item_bytes, shards * (64 << 10) / item_bytes);
    for first in (0..stored).step_by(at_once).rev() {
        load.store((first..stored.min(first + at_once)).rev());
    }
    while load.cluster.total(Event::Evicted) < at_once as u64 {
        load.store(stored..stored + at_once);
        stored += at_once;
    }
    // As in a large cache, the partitions' oldest items are then of about one age.
    load.cluster.advance(60 * SECOND_MICROS);
    load.connect(shards * CONNECTIONS_PER_SHARD);
    (load, stored)
}
