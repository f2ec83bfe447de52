//! Makes each group of `stats` from the shards' reports.

use std::collections::BTreeMap;
use std::time::Duration;

use super::flash;
use super::mrc::mrc;
use super::prefixes::prefixes;
use super::server::ServerFacts;
use super::settings::settings;
use super::values::{Stats, Value};
use super::warming::warming;
use crate::base::classes::{CLASSES, class_bytes_max};
use crate::base::counters::Event;
use crate::base::holdings::Queue;
use crate::observe::escape::escape;
use crate::observe::latency::RequestKind;
use crate::observe::report::Report;
use crate::protocol::{Group, VERSION};

const HOT_KEYS_SHOWN: usize = 20;

pub fn view(group: Group, report: &Report, server: &ServerFacts) -> Stats {
    let mut stats = Stats::default();
    match group {
        Group::General => general(&mut stats, report, server),
        Group::Settings => stats = settings(server),
        Group::Items => stats = items(report, true),
        Group::Slabs => {
            slabs(&mut stats, report, true);
            stats.add("total_malloced", server.used_bytes);
        }
        Group::Sizes if !server.config.track_sizes => stats.add("sizes_status", "disabled"),
        Group::Sizes => sizes(&mut stats, report),
        Group::Connections => {
            listeners(&mut stats, server);
            connections(&mut stats, report, server);
        }
        Group::Detail => stats.add("detailed", report.detail.dump()),
        Group::Prefixes { .. } => stats = prefixes(&report.usage),
        Group::Clients => clients(&mut stats, report, server),
        Group::Latency => latency(&mut stats, report),
        Group::Shards => shards(&mut stats, report),
        Group::Mrc => stats = mrc(&server.curve),
        Group::HotKeys => hot_keys(&mut stats, report),
        Group::Extents | Group::Tenants => {}
    }
    match (group, &server.flash) {
        (Group::General, Some(status)) => flash::general(&mut stats, report, status),
        (Group::Extents, Some(status)) => flash::extents(&mut stats, status),
        (Group::Mrc, Some(_)) => flash::hit_ratio(&mut stats, report),
        _ => {}
    }
    stats
}

/// Each is the sum of its events.
const COUNTED: &[(&str, &[Event])] = &[
    ("total_connections", &[Event::Opened]),
    ("rejected_connections", &[Event::Rejected]),
    ("listen_disabled_num", &[Event::ListenDisabled]),
    ("conn_yields", &[Event::Yielded]),
    ("migrated_connections", &[Event::Migrated]),
    ("round_robin_fallback", &[Event::RoundRobinFallback]),
    ("unexpected_napi_ids", &[Event::UnexpectedNapiId]),
    ("idle_kicks", &[Event::IdleKicked]),
    ("cmd_get", &[Event::GetHit, Event::GetMiss]),
    ("cmd_set", &[Event::Set]),
    ("cmd_flush", &[Event::Flush]),
    ("cmd_touch", &[Event::TouchHit, Event::TouchMiss]),
    ("cmd_meta", &[Event::Inspect]),
    ("get_hits", &[Event::GetHit]),
    ("get_misses", &[Event::GetMiss]),
    ("get_expired", &[Event::GetExpired]),
    ("delete_misses", &[Event::DeleteMiss]),
    ("delete_hits", &[Event::DeleteHit]),
    ("incr_misses", &[Event::IncrMiss]),
    ("incr_hits", &[Event::IncrHit]),
    ("decr_misses", &[Event::DecrMiss]),
    ("decr_hits", &[Event::DecrHit]),
    ("cas_misses", &[Event::CasMiss]),
    ("cas_hits", &[Event::CasHit]),
    ("cas_badval", &[Event::CasBadValue]),
    ("touch_hits", &[Event::TouchHit]),
    ("touch_misses", &[Event::TouchMiss]),
    ("store_too_large", &[Event::TooLarge]),
    ("store_no_memory", &[Event::NoMemory]),
    ("auth_cmds", &[Event::Login]),
    ("auth_errors", &[Event::LoginFailed]),
    ("ssl_handshake_errors", &[Event::HandshakeFailed]),
    ("log_watcher_sent", &[Event::WatchLineSent]),
    ("log_watcher_skipped", &[Event::WatchLineSkipped]),
    ("bytes_read", &[Event::BytesRead]),
    ("bytes_written", &[Event::BytesWritten]),
    ("total_items", &[Event::ItemStored]),
    ("evictions", &[Event::Evicted]),
    ("evicted_unfetched", &[Event::EvictedUnfetched]),
    ("reclaimed", &[Event::Expired]),
    ("expired_unfetched", &[Event::ExpiredUnfetched]),
    ("direct_reclaims", &[Event::DirectReclaim]),
    ("lru_crawler_starts", &[Event::SweepStarted]),
    ("crawler_items_checked", &[Event::SweepChecked]),
    ("crawler_reclaimed", &[Event::SweepReclaimed]),
    ("moves_to_warm", &[Event::Promoted]),
    ("moves_within_lru", &[Event::Requeued]),
    ("moves_to_cold", &[Event::Demoted]),
    ("probation_ghost_hits", &[Event::ProbationGhostHit]),
    ("second_chance_ghost_hits", &[Event::SecondChanceGhostHit]),
    ("protected_ghost_hits", &[Event::ProtectedGhostHit]),
    ("compacted_items", &[Event::Compacted]),
    ("compressions", &[Event::Compressed]),
    ("expansions", &[Event::Expanded]),
    ("compressions_undone", &[Event::Restored]),
    ("stalled_drops", &[Event::StalledDrop]),
    ("requests", &[Event::Request]),
    ("forwarded_requests", &[Event::Forwarded]),
    ("visits", &[Event::Visit]),
    ("partitions_found_taken", &[Event::PartitionTaken]),
    ("delete_prefix_items", &[Event::PrefixDeleted]),
    ("hot_copy_hits", &[Event::HotRead]),
    ("batches_sent", &[Event::BatchSent]),
    ("wakeups_sent", &[Event::WakeSent]),
];

pub fn identity(stats: &mut Stats, server: &ServerFacts) {
    stats.add("pid", server.process.pid);
    stats.add("uptime", server.now.micros / 1_000_000);
    stats.add("time", server.now.unix);
    stats.add("version", VERSION);
    stats.add("shardcached_version", env!("CARGO_PKG_VERSION"));
    stats.add("pointer_size", usize::BITS);
}

fn general(stats: &mut Stats, report: &Report, server: &ServerFacts) {
    let (process, holdings) = (&server.process, &report.holdings);
    identity(stats, server);
    stats.add("rusage_user", Value::Time(process.user_time));
    stats.add("rusage_system", Value::Time(process.system_time));
    stats.add("threads", server.shards);
    stats.add("max_connections", server.config.connections_max);
    stats.add("curr_connections", server.connections);
    stats.add("connection_structures", server.connections as usize + process.listeners.len());
    stats.add("accepting_conns", u8::from(server.is_accepting));
    stats.add("log_watchers", server.watchers);
    stats.add("limit_maxbytes", server.limit_bytes);
    stats.add("bytes", holdings.bytes());
    stats.add("curr_items", holdings.items());
    for (name, events) in COUNTED {
        stats.add(*name, events.iter().map(|&event| report.counters.total(event)).sum::<u64>());
    }
    for (name, queue) in Queue::NAMES.iter().zip(holdings.queues) {
        stats.add(format!("{name}_bytes"), queue.bytes);
        stats.add(format!("{name}_age"), queue.age_seconds);
    }
    stats.add("hash_bytes", holdings.index_bytes);
    stats.add("index_bytes", holdings.index_bytes);
    stats.add("memory_used_bytes", server.used_bytes);
    stats.add("segment_bytes", holdings.segment_bytes);
    stats.add("garbage_bytes", holdings.garbage_bytes);
    stats.add("compressed_items", holdings.compressed_items);
    stats.add("compression_saved_bytes", holdings.saved_bytes);
    stats.add("compression_overhead_bytes", server.compression_bytes);
    for (name, event) in
        [("compression_time", Event::CompressionNanos), ("expansion_time", Event::ExpansionNanos)]
    {
        stats.add(name, Value::Time(Duration::from_nanos(report.counters.total(event))));
    }
    stats.add("training_time", Value::Time(server.training_time));
    stats.add("transit_bytes", server.transit_bytes);
    stats.add("buffered_bytes", report.buffered_bytes);
    stats.add("registered_bytes", process.registered_bytes);
    stats.add("warm_start", u8::from(server.restored_items > 0));
    stats.add("restored_items", server.restored_items);
    stats.add("reload_failed", u8::from(process.has_reload_failed));
    warming(stats, server);
    process.resident_bytes.inspect(|&bytes| stats.add("resident_bytes", bytes));
    process.certificate_expiry.inspect(|&time| stats.add("ssl_cert_expiry", time));
}

fn sizes(stats: &mut Stats, report: &Report) {
    for (size, &count) in report.holdings.sizes.iter().filter(|(_, count)| **count > 0) {
        stats.add(size.to_string(), count);
    }
}

/// Events and ages are known by class only for the whole server.
pub fn items(report: &Report, is_whole: bool) -> Stats {
    let mut stats = Stats::with_prefix("items:");
    let events = [
        ("evicted", Event::Evicted),
        ("evicted_nonzero", Event::EvictedWithExpiry),
        ("evicted_unfetched", Event::EvictedUnfetched),
        ("outofmemory", Event::NoMemory),
        ("reclaimed", Event::Expired),
        ("expired_unfetched", Event::ExpiredUnfetched),
    ];
    for class in (1..CLASSES).filter(|&class| report.holdings.census[class].items > 0) {
        let census = report.holdings.census[class];
        let row = stats.add_row(class);
        row.add("number", census.items);
        if is_whole {
            row.add("age", report.holdings.retention_seconds());
        }
        row.add("mem_requested", census.plain_bytes());
        if is_whole {
            row.add("evicted_time", census.evicted_idle_seconds);
            events.iter().for_each(|&(name, event)| row.add(name, report.counters.in_class(event, class)));
        }
    }
    stats
}

pub fn slabs(stats: &mut Stats, report: &Report, is_whole: bool) {
    const PAGE_BYTES: u64 = 1 << 20;
    let events = [
        ("get_hits", Event::GetHit),
        ("cmd_set", Event::Set),
        ("delete_hits", Event::DeleteHit),
        ("incr_hits", Event::IncrHit),
        ("decr_hits", Event::DecrHit),
        ("cas_hits", Event::CasHit),
        ("cas_badval", Event::CasBadValue),
        ("touch_hits", Event::TouchHit),
    ];
    let events = if is_whole { &events[..] } else { &[] };
    // Monitors add up the classes' counters, so a class must not vanish with its last item.
    let has_counted = |class| events.iter().any(|&(_, event)| report.counters.in_class(event, class) > 0);
    let classes: Vec<_> =
        (1..CLASSES).filter(|&class| report.holdings.census[class].items > 0 || has_counted(class)).collect();
    for &class in &classes {
        let census = report.holdings.census[class];
        let row = stats.add_row(class);
        row.add("chunk_size", class_bytes_max(class));
        row.add("chunks_per_page", (PAGE_BYTES / class_bytes_max(class)).max(1));
        row.add("total_pages", census.plain_bytes().div_ceil(PAGE_BYTES));
        row.add("total_chunks", census.items);
        row.add("used_chunks", census.items);
        // Items are packed, so no room is ever set aside for a class.
        row.add("free_chunks", 0_u64);
        row.add("free_chunks_end", 0_u64);
        events.iter().for_each(|&(name, event)| row.add(name, report.counters.in_class(event, class)));
    }
    stats.add("active_slabs", classes.len());
}

fn listeners(stats: &mut Stats, server: &ServerFacts) {
    for (descriptor, name) in &server.process.listeners {
        let row = stats.add_row(*descriptor as usize);
        row.add("addr", name.escape_debug().to_string());
        row.add("state", "conn_listening");
    }
}

pub fn connections(stats: &mut Stats, report: &Report, server: &ServerFacts) {
    let listeners = &server.process.listeners;
    let mut connections: Vec<_> = report.connections.iter().collect();
    connections.sort_unstable_by_key(|connection| connection.descriptor);
    for connection in connections {
        let row = stats.add_row(connection.descriptor as usize);
        let listener = listeners[connection.listener].1.escape_debug().to_string();
        let peer =
            connection.peer.map(|peer| format!("{}:{peer}", if peer.is_ipv6() { "tcp6" } else { "tcp" }));
        row.add("addr", peer.unwrap_or_else(|| listener.clone()));
        row.add("listen_addr", listener);
        connection.user.as_deref().inspect(|&user| row.add("user", user));
        connection.tenant.and_then(|it| server.tenant_name(it)).inspect(|&name| row.add("tenant", name));
        row.add("state", connection.state);
        row.add("secs_since_last_cmd", connection.idle_seconds);
    }
}

fn latency(stats: &mut Stats, report: &Report) {
    let percentiles = [("p50", 500), ("p90", 900), ("p99", 990), ("p999", 999), ("max", 1000)];
    for (kind, name) in RequestKind::NAMES.iter().chain(&["client_wait"]).enumerate() {
        stats.add(format!("{name}_count"), report.latency.buckets(kind).sum::<u64>());
        for (percentile, thousandths) in percentiles {
            stats.add(format!("{name}_{percentile}_us"), report.latency.percentile_micros(kind, thousandths));
        }
    }
}

fn clients(stats: &mut Stats, report: &Report, server: &ServerFacts) {
    for (rank, client) in (1..).zip(report.clients.rows()) {
        let row = stats.add_row(rank);
        let peer = &client.peer;
        if client.closed_connections == 0 {
            row.add("cfd", peer.descriptor as usize);
            row.add("addr", peer.origin().to_string());
        } else {
            row.add("closed_connections", client.closed_connections);
            row.add(
                "addr",
                peer.address.map_or(peer.origin().to_string(), |address| address.ip().to_string()),
            );
        }
        peer.user().inspect(|&user| row.add("user", user));
        peer.known_tenant().and_then(|it| server.tenant_name(it)).inspect(|&name| row.add("tenant", name));
        row.add("age", client.age_seconds);
        row.add("requests", client.requests);
        row.add("rate", Value::PerSecond(client.rate));
        row.add("bytes_in", client.bytes_in);
        row.add("bytes_out", client.bytes_out);
        row.add("unsent_bytes", client.unsent_bytes);
    }
}

fn shards(stats: &mut Stats, report: &Report) {
    for shard in &report.shards {
        let row = stats.add_row(shard.number);
        row.add("connections", shard.connections);
        row.add("items", shard.items);
        row.add("bytes", shard.bytes);
        row.add("requests", shard.activity.requests);
        row.add("forwarded", shard.activity.forwarded);
        row.add("visits", shard.activity.visits);
        row.add("hot_copy_hits", shard.activity.hot_reads);
        row.add("operations", shard.activity.operations);
        row.add("partition_requests", shard.activity.partition_requests);
    }
}

fn hot_keys(stats: &mut Stats, report: &Report) {
    let mut rates = BTreeMap::<&[u8], f64>::new();
    report.hot_keys.iter().for_each(|(key, rate)| *rates.entry(key).or_default() += rate);
    let mut ranking: Vec<_> = rates.into_iter().collect();
    ranking.sort_by(|(_, first), (_, second)| second.total_cmp(first));
    for (rank, (key, rate)) in (1..=HOT_KEYS_SHOWN).zip(ranking) {
        let row = stats.add_row(rank);
        row.add("key", escape(key).to_string());
        row.add("rate", Value::PerSecond(rate));
    }
}
