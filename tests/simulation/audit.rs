//! Once every client has left, accounts for each counter, buffer and byte of memory.

use std::collections::BTreeMap;
use std::sync::Arc;

use shardcached::base::counters::Event;
use shardcached::protocol::Group;
use shardcached::store::{Permit, Verdict, Walk};

use crate::cluster::{Cluster, SECOND_MICROS};
use crate::ledger::Ledger;

/// How often each thing happened that a run is meant to provoke.
pub type Totals = BTreeMap<String, u64>;

pub fn counters(cluster: &mut Cluster, ledger: &Ledger) -> Totals {
    use Event::*;
    for (event, tally) in [(Request, ledger.requests), (GetHit, ledger.hits), (GetMiss, ledger.misses)] {
        let counted = cluster.total(event);
        // A value that the disk did not deliver is counted as a hit, and seen as a miss.
        let lost = if matches!(event, Request) { 0 } else { cluster.total(FlashMiss) };
        let is_right = (tally.least..=tally.least + tally.unknown + 2 * lost).contains(&(counted + lost));
        assert!(is_right, "{event:?} is counted {counted} times, but the clients know of {tally:?}");
    }
    assert_eq!(cluster.total(BytesWritten), cluster.bytes_written, "bytes written");
    assert_eq!(cluster.total(Opened), cluster.connections_opened(), "connections opened");
    assert!(ledger.unasked_closes <= cluster.total(StalledDrop), "a connection was closed for no reason");

    let events = [
        GetHit,
        GetMiss,
        Forwarded,
        Visit,
        PartitionTaken,
        BatchSent,
        HotRead,
        CasHit,
        CasBadValue,
        Evicted,
        Expired,
        Compacted,
        Compressed,
        Expanded,
        Restored,
        Promoted,
        Flush,
        TooLarge,
        NoMemory,
        StalledDrop,
        Migrated,
        FlashRead,
        FlashMiss,
        FlashDamaged,
        FlashUnreadable,
        FlashRecached,
        FlashEvicted,
        FlashRewritten,
        FlashRewriteSkipped,
        FlashThrottled,
    ];
    let mut totals: Totals =
        events.iter().map(|&event| (format!("{event:?}"), cluster.total(event))).collect();
    let seen_outside = [
        ("operations", ledger.issued),
        ("requests in doubt", ledger.requests.unknown),
        ("connections", cluster.connections_opened()),
        ("turns", cluster.turns),
        ("short writes", cluster.short_writes),
        ("bytes written", cluster.bytes_written),
    ];
    totals.extend(seen_outside.map(|(name, count)| (name.to_owned(), count)));
    totals
}

/// Lets housekeeping finish, which may take one shard asking another.
fn rest(cluster: &mut Cluster, mut finish_disk: impl FnMut(&mut Cluster) -> bool) {
    for _ in 0..100_000 {
        if (0..cluster.shards()).filter(|&shard| cluster.turn(shard)).count() == 0 && !finish_disk(cluster) {
            let Some(micros) = cluster.micros_to_alarm() else { return };
            cluster.advance(micros);
        }
    }
    panic!("the shards never come to rest");
}

pub fn memory(mut cluster: Cluster, finish_disk: impl FnMut(&mut Cluster) -> bool) {
    // Beyond the short expiries and any delayed flush.
    cluster.advance(5 * SECOND_MICROS);
    rest(&mut cluster, finish_disk);
    let pool = Arc::clone(&cluster.shared.pool);
    for transit in [&pool.transit, &pool.long_lines] {
        assert_eq!(
            (transit.all_bytes(), transit.flash_bytes(), transit.waiting()),
            (0, 0, 0),
            "bytes in transit, and transfers that wait"
        );
        assert!(
            transit.try_take_permit(Permit::Any) && transit.try_take_permit(Permit::Known),
            "a permit is lost"
        );
    }
    assert!(!pool.budget.has_waste() || pool.budget.has_room(0), "memory is short, and waste is left");
    if cluster.shared.config.evictions {
        assert!(pool.budget.used() <= pool.budget.limit(), "{} bytes are in use", pool.budget.used());
    }

    let mut arena_bytes = 0;
    for number in 0..cluster.shards() {
        let shard = cluster.shard(number);
        let report = shard.report(Group::Connections);
        assert!(shard.is_drained(), "shard {number} holds a round or a batch");
        assert_eq!((report.shards[0].connections, report.buffered_bytes), (0, 0), "connections and buffers");

        let (mut walk, mut found) = (Walk::at(0), (0, 0));
        let (items, left) = shard.with_store(|store| {
            store.reports().check_invariants();
            while walk.cursor().is_some() {
                store.walk(&mut walk, |_, item| {
                    found = (found.0 + 1, found.1 + u64::from(item.size));
                    Verdict::Remove
                });
            }
            (store.items(), store.reports().holdings(false))
        });
        assert_eq!(
            (report.holdings.items(), report.holdings.bytes() + report.holdings.saved_bytes),
            found,
            "items and bytes of shard {number}"
        );
        assert_eq!((items, left.bytes(), left.garbage_bytes), (0, 0, 0), "left in shard {number}");
        arena_bytes += left.index_bytes + left.segment_bytes;
    }
    if let Some(flash) = pool.flash() {
        let used: Vec<_> = flash.status(0).extents.into_iter().filter(|extent| extent.sequence > 0).collect();
        let open_max = flash.layout().devices().len();
        assert!(
            used.len() <= open_max && used.iter().all(|open| open.live_bytes == 0),
            "extents in use: {used:?}"
        );
    }
    while pool.release_idle(0) {}
    let charged_bytes = pool.budget.used() - pool.compression_bytes();
    assert_eq!(charged_bytes as u64, arena_bytes, "with no items, only arenas and compression are charged");
    drop(cluster);
    assert_eq!((pool.budget.used(), Arc::strong_count(&pool)), (0, 1), "memory outlives the shards");
}
