//! What one shard tells of itself and its partition, to a viewer who may see all of that or one tenant's part.

use std::collections::BTreeMap;

use crate::base::holdings::{Holdings, TenantTotals};
use crate::base::tenant::Tenant;
use crate::observe::peer::Viewer;
use crate::observe::report::{Activity, Report, ShardRow, TenantFigures};
use crate::observe::tenant_counts::TenantEvent;
use crate::protocol::Group;
use crate::shard::client::Clients;
use crate::shard::context::Context;
use crate::store::Store;

/// All that a report needs from inside the partition.
pub struct Inventory {
    holdings: Holdings,
    tenants: Vec<(Tenant, TenantTotals)>,
}

impl Inventory {
    pub fn take(store: &Store, group: Group, viewer: Viewer) -> Self {
        let (reports, with_sizes) = (store.reports(), group == Group::Sizes);
        let totals = |tenant| (tenant, reports.tenant_totals(tenant));
        if !viewer.sees_all {
            let holdings = reports.tenant_holdings(viewer.tenant, with_sizes);
            return Self { holdings, tenants: vec![totals(viewer.tenant)] };
        }
        let all = store.pool().tenants().filter(|_| group == Group::Tenants);
        let tenants = all.into_iter().flat_map(|all| all.numbers()).map(totals).collect();
        Self { holdings: reports.holdings(with_sizes), tenants }
    }
}

/// Since the start.
pub fn tenant_figures(tenant: Tenant, totals: TenantTotals, cx: &Context) -> TenantFigures {
    let TenantTotals { items, bytes, removed } = totals;
    let mut counts = cx.tenant_counters.get(tenant).cloned().unwrap_or_default();
    counts.add(TenantEvent::Evicted, removed.evicted);
    counts.add(TenantEvent::EvictedUnfetched, removed.evicted_unfetched);
    counts.add(TenantEvent::Expired, removed.expired);
    counts.add(TenantEvent::ExpiredUnfetched, removed.expired_unfetched);
    counts.add(TenantEvent::FlashEvicted, removed.flash_evicted);
    TenantFigures { counts, items, bytes }
}

/// What `group` is made from. Every report has the counters, the latencies and the holdings.
pub fn report(
    shard: usize,
    (group, viewer): (Group, Viewer),
    Inventory { holdings, tenants }: Inventory,
    clients: &Clients,
    cx: &Context,
) -> Report {
    let tenants = tenants.into_iter().map(|(tenant, totals)| (tenant, tenant_figures(tenant, totals, cx)));
    let mut report = Report { holdings, tenants: BTreeMap::from_iter(tenants), ..Report::default() };
    if viewer.sees_all {
        report.shards.push(ShardRow {
            number: shard,
            connections: clients.iter().len(),
            items: report.holdings.items() as usize,
            bytes: report.holdings.bytes(),
            activity: Activity::of(&cx.counters),
        });
        (report.counters, report.latency) = (cx.counters.clone(), cx.latency.clone());
        (report.before_reset, report.buffered_bytes) = (cx.before_reset.clone(), clients.buffered_bytes());
    } else if let Some(TenantFigures { counts, .. }) = report.tenants.get_mut(&viewer.tenant) {
        if let Some(earlier) = cx.tenant_counters.at_reset(viewer.tenant).filter(|_| group != Group::Tenants)
        {
            counts.subtract(earlier);
        }
        report.latency = counts.latency.spread();
    }
    let shown = clients.iter().map(|(id, it)| (&cx.peers[id], it)).filter(|(peer, _)| viewer.sees(peer));
    let (history, now_micros) = (clients.history(), cx.now.micros);
    match group {
        Group::Detail => report.detail = cx.observer.detail(viewer.tenant),
        Group::HotKeys => report.hot_keys = cx.hot_keys.rates(viewer.tenant, cx.now.micros),
        Group::Clients => {
            report.clients.add(shown.filter_map(|(peer, it)| history.open_row(peer, it, now_micros)));
            report.clients.add(history.closed_rows(now_micros).filter(|row| viewer.sees(&row.peer)));
        }
        Group::Connections => {
            report.connections = shown.filter_map(|(peer, it)| it.row(peer, now_micros)).collect()
        }
        _ => {}
    }
    report
}
