//! `stats tenants`, and the other groups as a client sees them who may see only its own tenant.

use std::sync::atomic::Ordering::Relaxed;

use super::groups;
use super::mrc::{mrc, points};
use super::server::{ServerFacts, TenantFacts};
use super::settings::settings;
use super::values::{Row, Stats, Value};
use crate::access::TenantState;
use crate::base::tenant::Tenant;
use crate::observe::latency::RequestKind;
use crate::observe::report::{Report, TenantFigures};
use crate::observe::tenant_counts::TenantEvent::{self, *};
use crate::protocol::Group;

/// Each is the sum of its events.
const COUNTED: &[(&str, &[TenantEvent])] = &[
    ("total_connections", &[Opened]),
    ("rejected_connections", &[Rejected]),
    ("requests", &[Request]),
    ("refusals", &[Denied]),
    ("cmd_get", &[GetHit, GetMiss]),
    ("cmd_set", &[Set]),
    ("cmd_flush", &[Flush]),
    ("cmd_touch", &[TouchHit, TouchMiss]),
    ("cmd_meta", &[Inspect]),
    ("get_hits", &[GetHit]),
    ("get_misses", &[GetMiss]),
    ("delete_misses", &[DeleteMiss]),
    ("delete_hits", &[DeleteHit]),
    ("incr_misses", &[IncrMiss]),
    ("incr_hits", &[IncrHit]),
    ("decr_misses", &[DecrMiss]),
    ("decr_hits", &[DecrHit]),
    ("cas_misses", &[CasMiss]),
    ("cas_hits", &[CasHit]),
    ("cas_badval", &[CasBadValue]),
    ("touch_hits", &[TouchHit]),
    ("touch_misses", &[TouchMiss]),
    ("store_too_large", &[TooLarge]),
    ("store_no_memory", &[NoMemory]),
    ("bytes_read", &[BytesRead]),
    ("bytes_written", &[BytesWritten]),
    ("total_items", &[ItemStored]),
    ("evictions", &[Evicted]),
    ("evicted_unfetched", &[EvictedUnfetched]),
    ("reclaimed", &[Expired]),
    ("expired_unfetched", &[ExpiredUnfetched]),
    ("delete_prefix_items", &[PrefixDeleted]),
];

/// The settings that show how the server is reached or where its files are.
const HIDDEN_SETTINGS: [&str; 7] =
    ["inter", "domain_socket", "umask", "memory_file", "ssl_chain_cert", "ssl_key", "ssl_ca_cert"];

fn connections_max(tenant: &TenantState, server: &ServerFacts) -> u32 {
    tenant.connections_max().unwrap_or(u32::MAX).min(server.config.connections_max)
}

fn limit_bytes(tenant: &TenantState, tenants: &TenantFacts, server: &ServerFacts) -> usize {
    tenants.registry.quota(tenant.number).max_bytes.unwrap_or(usize::MAX).min(server.limit_bytes)
}

fn figures(
    row: &mut Row,
    tenant: &TenantState,
    report: &Report,
    (tenants, server): (&TenantFacts, &ServerFacts),
) {
    let nothing = TenantFigures::default();
    let TenantFigures { counts, items, bytes } = report.tenants.get(&tenant.number).unwrap_or(&nothing);
    row.add("max_connections", connections_max(tenant, server));
    row.add("curr_connections", tenant.connections());
    row.add("log_watchers", tenant.watchers.load(Relaxed));
    row.add("limit_maxbytes", limit_bytes(tenant, tenants, server));
    row.add("reserved_bytes", tenants.registry.quota(tenant.number).reserved_bytes);
    row.add("bytes", *bytes);
    row.add("curr_items", *items);
    for (name, events) in COUNTED {
        row.add(*name, events.iter().map(|&event| counts.get(event)).sum::<u64>());
    }
    if server.flash.is_some() {
        row.add("extstore_bytes_used", tenants.registry.flash_bytes(tenant.number));
        row.add("extstore_objects_evicted", counts.get(FlashEvicted));
    }
}

/// A row for each tenant that the report covers.
pub fn table(report: &Report, server: &ServerFacts) -> Stats {
    let mut stats = Stats::default();
    let Some(tenants) = &server.tenants else { return stats };
    for (number, TenantFigures { counts, .. }) in &report.tenants {
        let Some(tenant) = tenants.directory.tenants.get(number) else { continue };
        let (row, latency) = (stats.add_row(&tenant.name), counts.latency.spread());
        figures(row, tenant, report, (tenants, server));
        for kind in [RequestKind::Get, RequestKind::Set].map(|kind| kind as usize) {
            for (percentile, thousandths) in [("p50", 500), ("p99", 990)] {
                let name = format!("{}_{percentile}_us", RequestKind::NAMES[kind]);
                row.add(name, latency.percentile_micros(kind, thousandths));
            }
        }
        for (mebibytes, miss_ratio) in points(&tenants.pool.tenant_curve(*number)) {
            row.add(format!("miss_ratio_{mebibytes}"), Value::Ratio(miss_ratio));
        }
    }
    stats
}

/// The report must be of that tenant alone.
pub fn view(group: Group, tenant: Tenant, report: &Report, server: &ServerFacts) -> Stats {
    let mut stats = Stats::default();
    let Some(tenants) = &server.tenants else { return stats };
    let Some(tenant) = tenants.directory.tenants.get(&tenant) else { return stats };
    match group {
        Group::General => {
            groups::identity(&mut stats, server);
            stats.add("threads", server.shards);
            stats.add("accepting_conns", u8::from(server.is_accepting));
            stats.add("tenant", &*tenant.name);
            figures(stats.overall_mut(), tenant, report, (tenants, server));
            stats.add("compressed_items", report.holdings.compressed_items);
            stats.add("compression_saved_bytes", report.holdings.saved_bytes);
        }
        Group::Settings => {
            stats = settings(server);
            let row = stats.overall_mut();
            row.retain(|name| !HIDDEN_SETTINGS.contains(&name) && !name.starts_with("ext_"));
            row.replace("maxbytes", limit_bytes(tenant, tenants, server));
            row.replace("maxconns", connections_max(tenant, server));
        }
        Group::Items => stats = groups::items(report, false),
        Group::Slabs => {
            groups::slabs(&mut stats, report, false);
            stats.add("total_malloced", report.holdings.bytes());
        }
        Group::Connections => groups::connections(&mut stats, report, server),
        Group::Mrc => stats = mrc(&tenants.pool.tenant_curve(tenant.number)),
        Group::Sizes
        | Group::Clients
        | Group::Detail
        | Group::Prefixes { .. }
        | Group::Latency
        | Group::HotKeys => stats = groups::view(group, report, server),
        Group::Shards | Group::Extents | Group::Tenants => {}
    }
    stats
}
