//! What passes from one server to the next beside the items, by a file and by a handover alike.

use std::ops::DerefMut;

use super::formats::handover::Frozen;
use super::formats::{item, tenants};
use super::intake::Rule;
use super::key_map::KeyMap;
use super::warming::Warming;
use crate::base::operation::{NEVER, Now};
use crate::config::Config;
use crate::store::{PARTITION_BYTES_MIN, Pool, Store};

/// New dictionaries may do a little worse than the old. But with more shards or beside flash the values may not be
/// compressed at all, and would take several times the limit.
const COMPRESSED_OVERDRAFT_PART: usize = 16;

/// Call it once no client is served any more.
pub fn freeze(
    stores: &mut [impl DerefMut<Target = Store>],
    (config, warming): (&Config, &Warming),
    flash_seal: Option<u64>,
    now: Now,
) -> Frozen {
    let following = warming.pass_on(stores[0].pool(), now);
    stores.iter_mut().for_each(|store| store.set_time(now));
    Frozen {
        items: stores.iter().map(|store| store.items() as u64).sum(),
        last_cas: stores.iter_mut().map(|store| store.transfer().last_cas()).max().unwrap_or(0),
        flush_at: stores[0].transfer().pending_flush().unwrap_or(NEVER),
        limit_bytes: stores[0].pool().budget.limit(),
        held_bytes: stores[0].pool().budget.used(),
        saved_bytes: stores.iter().map(|store| store.reports().holdings(false).saved_bytes).sum(),
        flash_seal,
        flag_bytes: config.memory_bytes,
        following,
        tenants: tenants::table(stores[0].pool(), now.seconds),
    }
}

/// Goes on with the earlier server's CAS values, and with its limit if its `-m` was the same, since
/// `cache_memlimit` may have set that. Returns the rule for its items.
pub fn inherit(stores: &mut [impl DerefMut<Target = Store>], config: &Config, frozen: &Frozen) -> Rule {
    stores.iter_mut().for_each(|store| store.transfer().raise_cas(frozen.last_cas));
    let budget = &stores[0].pool().budget;
    if frozen.flag_bytes == config.memory_bytes && frozen.limit_bytes != frozen.flag_bytes {
        budget.set_limit(frozen.limit_bytes.max(stores.len() * PARTITION_BYTES_MIN));
    }
    // Items pack a little differently each time, and under `-M` a full cache must keep them all.
    let would_fit = frozen.limit_bytes <= budget.limit() && (config.compression || frozen.saved_bytes == 0);
    let overdraft_bytes = match frozen.saved_bytes {
        _ if config.evictions || !would_fit => 0,
        0 => usize::MAX,
        _ => budget.limit() / COMPRESSED_OVERDRAFT_PART,
    };
    Rule::Move { overdraft_bytes }
}

/// Goes on with its delayed flushes. This server's clock is `lead` ahead of the one in which they are given.
pub fn inherit_flushes(pool: &Pool, frozen: &Frozen, lead: i64, second: u32) {
    let server = Some(frozen.flush_at).filter(|&at| at != NEVER);
    for (tenant, at) in KeyMap::new(&frozen.tenants, pool).flushes(&frozen.tenants, server) {
        pool.flush(tenant, item::shift(at, lead), second);
    }
}

/// Says which of its tenants this server lacks.
pub fn log_lost_tenants(frozen: &Frozen, keys: &KeyMap) {
    for entry in frozen.tenants.iter().filter(|entry| keys.ours(entry.number).is_none()) {
        log::warn!("leaving out the items of {:?}, which is no tenant here", entry.name);
    }
}
