//! What one shard tells of itself and its partition.

use crate::base::holdings::Holdings;
use crate::observe::report::{Activity, Report, ShardRow};
use crate::protocol::Group;
use crate::shard::client::Clients;
use crate::shard::context::Context;

/// What `group` is made from. Every report has the counters, the latencies and the holdings.
pub fn report(shard: usize, group: Group, holdings: Holdings, clients: &Clients, cx: &Context) -> Report {
    let counters = cx.counters.clone();
    let row = ShardRow {
        number: shard,
        connections: clients.count(),
        items: holdings.items() as usize,
        bytes: holdings.bytes(),
        activity: Activity::of(&counters),
    };
    let mut report = Report {
        shards: vec![row],
        counters,
        holdings,
        latency: cx.latency.clone(),
        before_reset: cx.before_reset.clone(),
        buffered_bytes: clients.buffered_bytes(),
        ..Report::default()
    };
    match group {
        Group::Detail => report.detail = cx.observer.detail().clone(),
        Group::HotKeys => report.hot_keys = cx.hot_keys.rates(cx.now.micros),
        Group::Clients => report.clients.add(clients.client_rows(cx)),
        Group::Connections => report.connections = clients.rows(cx).collect(),
        _ => {}
    }
    report
}
