//! The page that Prometheus scrapes.
//!
//! It is made from the groups of `stats`, so the two cannot disagree. `memcached_*` are the names and
//! labels that prometheus/memcached_exporter gives to those stats, and `shardcached_*` are our own.

use std::collections::BTreeMap;

use prometheus::TextEncoder;
use prometheus::proto::MetricType::{COUNTER, GAUGE, HISTOGRAM};
use prometheus::proto::{Bucket, Counter, Gauge, Histogram, LabelPair, Metric, MetricFamily};

use super::latency::{BUCKETS, CLIENT_WAIT, Latency, RequestKind, bucket_end_micros};
use super::peer::Viewer;
use super::report::Report;
use super::stats::{self, Row, ServerFacts};
use crate::base::holdings::Queue;
use crate::protocol::{Group, VERSION};

pub const CONTENT_TYPE: &str = prometheus::TEXT_FORMAT;

/// A stat, the name of its metric, and its help.
type MetricTable = &'static [(&'static str, &'static str, &'static str)];

#[rustfmt::skip]
const GENERAL: MetricTable = &[
    ("uptime", "memcached_uptime_seconds", "Time since the start."),
    ("time", "memcached_time_seconds", "The server's Unix time."),
    ("rusage_user", "memcached_process_user_cpu_seconds_total", "CPU time in user space."),
    ("rusage_system", "memcached_process_system_cpu_seconds_total", "CPU time in the kernel."),
    ("bytes_read", "memcached_read_bytes_total", "Bytes received from clients."),
    ("bytes_written", "memcached_written_bytes_total", "Bytes sent to clients."),
    ("max_connections", "memcached_max_connections", "The limit of -c."),
    ("curr_connections", "memcached_current_connections", "Open connections."),
    ("accepting_conns", "memcached_accepting_connections", "0 while new connections are left waiting."),
    ("total_connections", "memcached_connections_total", "Connections opened."),
    ("rejected_connections", "memcached_connections_rejected_total", "Connections refused beyond -c."),
    ("conn_yields", "memcached_connections_yielded_total", "Times a busy connection gave way to others."),
    ("listen_disabled_num", "memcached_connections_listener_disabled_total", "Times accepting was paused."),
    ("limit_maxbytes", "memcached_limit_bytes", "The limit of -m."),
    ("memory_used_bytes", "memcached_malloced_bytes", "Memory charged to -m."),
    ("bytes", "memcached_current_bytes", "Size of the items held."),
    ("curr_items", "memcached_current_items", "Items held."),
    ("total_items", "memcached_items_total", "Items stored."),
    ("evictions", "memcached_items_evicted_total", "Live items dropped to make room."),
    ("reclaimed", "memcached_items_reclaimed_total", "Expired items removed."),
    ("store_too_large", "memcached_item_too_large_total", "Writes refused for exceeding -I."),
    ("store_no_memory", "memcached_item_no_memory_total", "Writes refused for lack of memory."),
    ("direct_reclaims", "memcached_direct_reclaims_total", "Times a write had to make its own room."),
    ("lru_crawler_starts", "memcached_lru_crawler_starts_total", "Sweeps for expired items."),
    ("crawler_items_checked", "memcached_lru_crawler_items_checked_total", "Items that sweeps looked at."),
    ("crawler_reclaimed", "memcached_lru_crawler_reclaimed_total", "Items that sweeps removed."),
    ("moves_to_cold", "memcached_lru_crawler_moves_to_cold_total", "Protected items demoted."),
    ("moves_to_warm", "memcached_lru_crawler_moves_to_warm_total", "Items promoted for having been used."),
    ("moves_within_lru", "memcached_lru_crawler_moves_within_lru_total", "Protected items kept another lap."),
    ("index_bytes", "shardcached_index_bytes", "Memory of the hash tables."),
    ("segment_bytes", "shardcached_segment_bytes", "Memory of the segments that hold items."),
    ("garbage_bytes", "shardcached_garbage_bytes", "Room in segments that removed items left."),
    ("transit_bytes", "shardcached_transit_bytes", "Large values being received or sent."),
    ("buffered_bytes", "shardcached_buffered_bytes", "Input and replies kept for slow connections."),
    ("registered_bytes", "shardcached_registered_bytes", "Reply buffers registered with io_uring."),
    ("compacted_items", "shardcached_items_compacted_total", "Items moved out of segments of garbage."),
    ("compressed_items", "shardcached_compressed_items", "Items whose values are compressed."),
    ("compression_saved_bytes", "shardcached_compression_saved_bytes", "What they would take more if plain."),
    ("compression_overhead_bytes", "shardcached_compression_overhead_bytes", "Dictionaries and contexts."),
    ("compressions", "shardcached_compressions_total", "Values compressed."),
    ("expansions", "shardcached_expansions_total", "Compressed values expanded for a request."),
    ("compressions_undone", "shardcached_compressions_undone_total", "Values made plain again."),
    ("compression_time", "shardcached_compression_seconds_total", "Time spent compressing values."),
    ("expansion_time", "shardcached_expansion_seconds_total", "Time spent expanding values."),
    ("training_time", "shardcached_training_seconds_total", "Time spent learning dictionaries."),
    ("stalled_drops", "shardcached_connections_stalled_total", "Transfers dropped for being too slow."),
    ("migrated_connections", "shardcached_connections_migrated_total", "Moves to a less busy shard."),
    ("round_robin_fallback", "memcached_round_robin_fallback_total", "Connections without a queue, under -N."),
    ("unexpected_napi_ids", "memcached_unexpected_napi_ids_total", "Times -N met more queues than shards."),
    ("idle_kicks", "shardcached_connections_idle_total", "Connections closed by idle_timeout."),
    ("auth_errors", "shardcached_login_failures_total", "Logins refused."),
    ("ssl_handshake_errors", "shardcached_tls_handshake_failures_total", "TLS handshakes that failed."),
    ("reload_failed", "shardcached_reload_failed", "1 while an edited file cannot be reloaded."),
    ("warm_start", "shardcached_warm_start", "1 if the start took items from a saved cache or a predecessor."),
    ("restored_items", "shardcached_restored_items", "Items that the last start loaded."),
    ("taking_over", "shardcached_taking_over", "1 while the items of a predecessor are arriving."),
    ("followers", "shardcached_followers", "Servers that fill themselves from this one."),
    ("log_watchers", "shardcached_watchers", "Connections that are in watch."),
    ("log_watcher_skipped", "shardcached_watch_lines_skipped_total", "Lines that slow watchers lost."),
    ("batches_sent", "shardcached_batches_total", "Batches of requests sent between shards."),
    ("partitions_found_taken", "shardcached_partitions_found_taken_total", "Rounds that had to wait."),
    ("delete_prefix_items", "shardcached_delete_prefix_items_total", "Items that delete_prefix removed."),
    ("wakeups_sent", "shardcached_wakeups_total", "Times one shard had to wake another."),
];

/// Those that not every server has.
#[rustfmt::skip]
const OPTIONAL: MetricTable = &[
    ("resident_bytes", "shardcached_resident_memory_bytes", "Memory of the process that is in RAM."),
    ("ssl_cert_expiry", "shardcached_tls_certificate_expiry_timestamp_seconds", "When the chain expires."),
    ("extstore_compact_lost", "memcached_extstore_compact_lost_total", "Values lost while being rewritten."),
    ("extstore_compact_rescues", "memcached_extstore_compact_rescued_total", "Values rewritten to keep them."),
    ("extstore_compact_skipped", "memcached_extstore_compact_skipped_total", "Rewrites no longer needed."),
    ("extstore_page_allocs", "memcached_extstore_pages_allocated_total", "Extents opened."),
    ("extstore_page_evictions", "memcached_extstore_pages_evicted_total", "Extents emptied by evicting."),
    ("extstore_page_reclaims", "memcached_extstore_pages_reclaimed_total", "Extents freed."),
    ("extstore_pages_free", "memcached_extstore_pages_free", "Free extents."),
    ("extstore_pages_used", "memcached_extstore_pages_used", "Extents in use."),
    ("extstore_objects_evicted", "memcached_extstore_objects_evicted_total", "Items evicted from full flash."),
    ("extstore_objects_read", "memcached_extstore_objects_read_total", "Values read from disk."),
    ("extstore_objects_written", "memcached_extstore_objects_written_total", "Values written to flash."),
    ("extstore_objects_used", "memcached_extstore_objects_used", "Items whose values are on flash."),
    ("extstore_bytes_evicted", "memcached_extstore_bytes_evicted_total", "Values evicted from full flash."),
    ("extstore_bytes_written", "memcached_extstore_bytes_written_total", "Values written to flash."),
    ("extstore_bytes_read", "memcached_extstore_bytes_read_total", "Blocks read from disk."),
    ("extstore_bytes_used", "memcached_extstore_bytes_used", "Size of the values on flash."),
    ("extstore_bytes_fragmented", "memcached_extstore_bytes_fragmented", "Garbage in extents."),
    ("extstore_limit_maxbytes", "memcached_extstore_bytes_limit", "Size of all extents."),
    ("extstore_io_queue", "memcached_extstore_io_queue_depth", "Write buffers that wait for the disk."),
    ("get_extstore", "shardcached_flash_replies_total", "Replies that needed a value from flash."),
    ("miss_from_extstore", "shardcached_flash_misses_total", "Those of them that became misses."),
    ("badcrc_from_extstore", "shardcached_flash_damaged_total", "Values that failed their checksum."),
    ("flash_read_errors", "shardcached_flash_read_errors_total", "Reads that the disk failed."),
    ("flash_write_errors", "shardcached_flash_write_errors_total", "Writes that the disk failed."),
    ("flash_failed_devices", "shardcached_flash_failed_devices", "Files left alone after a failed write."),
    ("flash_device_bytes_written", "shardcached_flash_device_written_bytes_total", "Writes, with padding."),
    ("flash_throttled_rounds", "shardcached_flash_throttled_total", "Times a writer waited for the disk."),
    ("warm_active", "shardcached_peer_fill_active", "1 while it copies from a peer or follows one."),
    ("warm_hidden", "shardcached_peer_fill_hidden", "1 while it is too far behind to serve its copies."),
    ("warm_source_items", "shardcached_peer_fill_source_items", "Items that the peer holds."),
    ("warm_items", "shardcached_peer_fill_items_total", "Items stored from the peer."),
    ("warm_bytes", "shardcached_peer_fill_bytes_total", "Size of the items received from the peer."),
    ("warm_changes", "shardcached_peer_fill_changes_total", "Writes and deletes followed."),
    ("warm_restarts", "shardcached_peer_fill_restarts_total", "Times the copies were dropped."),
    ("warm_lag", "shardcached_peer_fill_lag_seconds", "Age of the oldest change that may be missing."),
];

#[rustfmt::skip]
const ITEMS: MetricTable = &[
    ("number", "memcached_slab_current_items", "Items held in a size class."),
    ("age", "memcached_slab_items_age_seconds", "How long an unused item stays, in any class."),
    ("mem_requested", "memcached_slab_mem_requested_bytes", "Size of the items held."),
    ("evicted", "memcached_slab_items_evicted_total", "Live items dropped to make room."),
    ("evicted_nonzero", "memcached_slab_items_evicted_nonzero_total", "Evicted items that had an expiry."),
    ("evicted_time", "memcached_slab_items_evicted_time_seconds", "Idle time of the item evicted last."),
    ("evicted_unfetched", "memcached_slab_items_evicted_unfetched_total", "Items evicted unread."),
    ("expired_unfetched", "memcached_slab_items_expired_unfetched_total", "Items that expired unread."),
    ("outofmemory", "memcached_slab_items_outofmemory_total", "Writes refused for lack of memory."),
    ("reclaimed", "memcached_slab_items_reclaimed_total", "Expired items removed."),
];

#[rustfmt::skip]
const SLABS: MetricTable = &[
    ("chunk_size", "memcached_slab_chunk_size_bytes", "The largest item size of a class."),
    ("chunks_per_page", "memcached_slab_chunks_per_page", "Items of that size in a MiB."),
    ("total_pages", "memcached_slab_current_pages", "Size of the items held, in whole MiB."),
    ("total_chunks", "memcached_slab_current_chunks", "Items held."),
    ("used_chunks", "memcached_slab_chunks_used", "Items held."),
    ("free_chunks", "memcached_slab_chunks_free", "Always 0: no room is set aside for a class."),
    ("free_chunks_end", "memcached_slab_chunks_free_end", "Always 0: no room is set aside for a class."),
];

#[rustfmt::skip]
const SHARDS: MetricTable = &[
    ("connections", "shardcached_shard_connections", "Connections that a shard serves."),
    ("items", "shardcached_shard_items", "Items that a shard owns."),
    ("bytes", "shardcached_shard_bytes", "Size of the items that a shard owns."),
    ("requests", "shardcached_shard_requests_total", "Requests from a shard's own connections."),
    ("forwarded", "shardcached_shard_forwarded_requests_total", "Requests for another shard's partition."),
    ("visits", "shardcached_shard_visits_total", "Forwarded requests that the shard ran there itself."),
    ("hot_copy_hits", "shardcached_shard_hot_copy_hits_total", "Reads answered from a hot table."),
    ("operations", "shardcached_shard_operations_total", "Operations that a shard ran, for any client."),
    ("partition_requests", "shardcached_shard_partition_requests_total", "Requests that ran inside a shard's partition."),
];

#[rustfmt::skip]
const TENANTS: MetricTable = &[
    ("requests", "shardcached_tenant_requests_total", "Requests of a tenant. Each key of a get counts as one."),
    ("refusals", "shardcached_tenant_refusals_total", "Commands refused for lack of rights."),
    ("bytes_read", "shardcached_tenant_read_bytes_total", "Bytes received from its clients."),
    ("bytes_written", "shardcached_tenant_written_bytes_total", "Bytes sent to its clients."),
    ("curr_connections", "shardcached_tenant_current_connections", "Its open connections."),
    ("total_connections", "shardcached_tenant_connections_total", "Its connections, also those that have closed."),
    ("rejected_connections", "shardcached_tenant_connections_rejected_total", "Those beyond max_connections."),
    ("max_connections", "shardcached_tenant_max_connections", "Its max_connections, or else -c."),
    ("bytes", "shardcached_tenant_bytes", "Size of its items."),
    ("curr_items", "shardcached_tenant_items", "Its items."),
    ("reserved_bytes", "shardcached_tenant_reserved_bytes", "Its reserved_mb."),
    ("limit_maxbytes", "shardcached_tenant_limit_bytes", "Its max_mb, or else the memory limit."),
    ("evictions", "shardcached_tenant_evictions_total", "Its live items dropped to make room."),
    ("reclaimed", "shardcached_tenant_expired_total", "Its expired items removed."),
    ("store_no_memory", "shardcached_tenant_no_memory_total", "Its writes refused for lack of memory."),
];

#[rustfmt::skip]
const TENANTS_WITH_FLASH: MetricTable = &[
    ("extstore_bytes_used", "shardcached_tenant_flash_bytes", "Size of its values on flash."),
    ("extstore_objects_evicted", "shardcached_tenant_flash_evictions_total", "Its items evicted from flash."),
];

/// Each stat's name starts with that of a queue.
#[rustfmt::skip]
const QUEUES: MetricTable = &[
    ("bytes", "shardcached_queue_bytes", "Size of the items in an eviction queue."),
    ("age", "shardcached_queue_age_seconds", "How long the oldest item has stood in the queue."),
    ("ghost_hits", "shardcached_queue_ghost_hits_total", "Misses on keys that the queue evicted lately."),
];

/// Counters end in `_total`, but for these, whose type is the exporter's choice.
const OTHER_COUNTERS: &[&str] = &[
    "memcached_uptime_seconds",
    "memcached_slab_items_evicted_time_seconds",
    "memcached_slab_mem_requested_bytes",
];

/// A stat, and its `command` and `status`.
const COMMANDS: &[(&str, &str, &str)] = &[
    ("get_hits", "get", "hit"),
    ("get_misses", "get", "miss"),
    ("cmd_set", "set", "hit"),
    ("delete_hits", "delete", "hit"),
    ("delete_misses", "delete", "miss"),
    ("incr_hits", "incr", "hit"),
    ("incr_misses", "incr", "miss"),
    ("decr_hits", "decr", "hit"),
    ("decr_misses", "decr", "miss"),
    ("cas_hits", "cas", "hit"),
    ("cas_misses", "cas", "miss"),
    ("cas_badval", "cas", "badval"),
    ("touch_hits", "touch", "hit"),
    ("touch_misses", "touch", "miss"),
    ("cmd_flush", "flush", "hit"),
];

type Labels<'a> = &'a [(&'a str, &'a str)];

pub fn render(report: &Report, server: &ServerFacts) -> String {
    let view = |group| stats::view_for(Viewer::OPERATOR, group, report, server);
    let mut page = MetricsPage::default();
    page.add("memcached_up", "1 whenever every shard answers.", &[], 1.0);
    page.add("memcached_version", "The memcached protocol level.", &[("version", VERSION)], 1.0);
    let build = [("version", env!("CARGO_PKG_VERSION")), ("io_driver", server.process.io_driver)];
    page.add("shardcached_info", "The release, and the I/O driver in use.", &build, 1.0);

    let general = view(Group::General);
    let general = general.overall();
    page.add_table(GENERAL, general, &[]);
    for &(stat, name, help) in OPTIONAL {
        general.number(stat).inspect(|&value| page.add(name, help, &[], value));
    }
    page.add_commands("memcached_commands_total", general, &[]);
    for queue in Queue::ALL.map(|queue| Queue::NAMES[queue as usize]) {
        for &(stat, name, help) in QUEUES {
            page.add(name, help, &[("queue", queue)], number(general, &format!("{queue}_{stat}")));
        }
    }
    let share = number(general, "forwarded_requests") / number(general, "requests").max(1.0);
    page.add("shardcached_forwarded_ratio", "Share of requests for another shard's partition.", &[], share);

    for (group, table, label) in
        [(Group::Items, ITEMS, "slab"), (Group::Slabs, SLABS, "slab"), (Group::Shards, SHARDS, "shard")]
    {
        for (number, row) in view(group).rows() {
            page.add_table(table, row, &[(label, number)]);
            page.add_commands("memcached_slab_commands_total", row, &[(label, number)]);
        }
    }
    for (mib, row) in view(Group::Mrc).rows() {
        let help = "The share of recent reads that would have missed with this -m.";
        page.add("shardcached_mrc_miss_ratio", help, &[("limit_mib", mib)], number(row, "miss_ratio"));
    }
    page.add_latency(&report.latency);
    page.add_tenants(report, server);
    let families: Vec<_> = page.0.into_values().collect();
    TextEncoder.encode_to_string(&families).expect("every family has a name and a metric")
}

fn number(row: &Row, stat: &str) -> f64 {
    row.number(stat).expect("the tables name only numeric stats of their group")
}

#[derive(Default)]
struct MetricsPage(BTreeMap<&'static str, MetricFamily>);

impl MetricsPage {
    fn add_table(&mut self, table: MetricTable, row: &Row, labels: Labels) {
        table.iter().for_each(|&(stat, name, help)| self.add(name, help, labels, number(row, stat)));
    }

    /// Adds those of the commands that `row` counts.
    fn add_commands(&mut self, name: &'static str, row: &Row, labels: Labels) {
        let compared: f64 =
            ["cas_hits", "cas_misses", "cas_badval"].iter().filter_map(|&stat| row.number(stat)).sum();
        for &(stat, command, status) in COMMANDS {
            let Some(count) = row.number(stat) else { continue };
            // `cmd_set` includes cas, which has its own label here.
            let count = if command == "set" { count - compared } else { count };
            let labels = [labels, &[("command", command), ("status", status)]].concat();
            self.add(name, "Commands by their outcome. Each key of a get counts as one.", &labels, count);
        }
    }

    fn add_tenants(&mut self, report: &Report, server: &ServerFacts) {
        let Some(tenants) = &server.tenants else { return };
        for (name, row) in stats::view_for(Viewer::OPERATOR, Group::Tenants, report, server).rows() {
            self.add_table(TENANTS, row, &[("tenant", name)]);
            server.flash.as_ref().inspect(|_| self.add_table(TENANTS_WITH_FLASH, row, &[("tenant", name)]));
            self.add_commands("shardcached_tenant_commands_total", row, &[("tenant", name)]);
        }
        for (&tenant, figures) in &report.tenants {
            let Some(name) = server.tenant_name(tenant) else { continue };
            let latency = figures.counts.latency.spread();
            // Hundreds of tenants would fill the page with the buckets of commands that they never send.
            let kinds = RequestKind::NAMES.iter().enumerate();
            for (kind, label) in kinds.filter(|&(kind, _)| latency.buckets(kind).any(|count| count > 0)) {
                self.add_histogram(
                    "shardcached_tenant_command_duration_seconds",
                    "Time from reading a tenant's command until its reply is offered to the socket.",
                    &[("tenant", name), ("kind", label)],
                    histogram(&latency, kind),
                );
            }
            for (mebibytes, miss_ratio) in stats::curve_points(&tenants.pool.tenant_curve(tenant)) {
                self.add(
                    "shardcached_tenant_mrc_miss_ratio",
                    "The share of a tenant's recent reads that would have missed with this much memory.",
                    &[("tenant", name), ("limit_mib", &mebibytes.to_string())],
                    miss_ratio,
                );
            }
        }
    }

    fn add_latency(&mut self, latency: &Latency) {
        for (kind, name) in RequestKind::NAMES.iter().enumerate() {
            let help = "Time from reading a command until its reply is offered to the socket.";
            self.add_histogram(
                "shardcached_command_duration_seconds",
                help,
                &[("kind", name)],
                histogram(latency, kind),
            );
        }
        let help = "Time for which a full socket held replies up.";
        self.add_histogram("shardcached_client_wait_seconds", help, &[], histogram(latency, CLIENT_WAIT));
    }

    fn add_histogram(&mut self, name: &'static str, help: &str, labels: Labels, histogram: Histogram) {
        let (family, mut metric) = (self.family(name, help), labelled(labels));
        metric.set_histogram(histogram);
        family.set_field_type(HISTOGRAM);
        family.mut_metric().push(metric);
    }

    fn add(&mut self, name: &'static str, help: &str, labels: Labels, value: f64) {
        let (family, mut metric) = (self.family(name, help), labelled(labels));
        if name.ends_with("_total") || OTHER_COUNTERS.contains(&name) {
            let mut counter = Counter::default();
            counter.set_value(value);
            metric.set_counter(counter);
            family.set_field_type(COUNTER);
        } else {
            let mut gauge = Gauge::default();
            gauge.set_value(value);
            metric.set_gauge(gauge);
            family.set_field_type(GAUGE);
        }
        family.mut_metric().push(metric);
    }

    fn family(&mut self, name: &'static str, help: &str) -> &mut MetricFamily {
        self.0.entry(name).or_insert_with(|| {
            let mut family = MetricFamily::default();
            family.set_name(name.to_owned());
            family.set_help(help.to_owned());
            family
        })
    }
}

/// One bucket to each doubling, of the four that the shards keep.
fn histogram(latency: &Latency, kind: usize) -> Histogram {
    let (mut count, mut buckets) = (0, Vec::new());
    for (index, commands) in latency.buckets(kind).enumerate() {
        count += commands;
        let end_micros = bucket_end_micros(index);
        if end_micros.is_power_of_two() && end_micros >= 4 && index < BUCKETS - 1 {
            let mut bucket = Bucket::default();
            bucket.set_upper_bound(end_micros as f64 / 1e6);
            bucket.set_cumulative_count(count);
            buckets.push(bucket);
        }
    }
    let mut histogram = Histogram::default();
    histogram.set_bucket(buckets);
    histogram.set_sample_count(count);
    histogram.set_sample_sum(latency.total_micros[kind] as f64 / 1e6);
    histogram
}

fn labelled(labels: Labels) -> Metric {
    let pair = |&(name, value): &(&str, &str)| {
        let mut pair = LabelPair::default();
        pair.set_name(name.to_owned());
        pair.set_value(value.to_owned());
        pair
    };
    Metric::from_label(labels.iter().map(pair).collect())
}
