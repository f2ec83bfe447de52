//! The stats of the flash tier, under extstore's names. What extstore calls a page is an extent.

use super::values::{Stats, Value};
use crate::base::counters::Event;
use crate::base::flash::{FlashStatus, Setting};
use crate::observe::report::Report;

const COUNTED: &[(&str, Event)] = &[
    ("get_extstore", Event::FlashWanted),
    ("get_aborted_extstore", Event::FlashAbandoned),
    ("get_oom_extstore", Event::FlashNoMemory),
    ("recache_from_extstore", Event::FlashRecached),
    ("miss_from_extstore", Event::FlashMiss),
    ("badcrc_from_extstore", Event::FlashDamaged),
    ("extstore_compact_lost", Event::FlashRewriteLost),
    ("extstore_compact_rescues", Event::FlashRewritten),
    ("extstore_compact_skipped", Event::FlashRewriteSkipped),
    ("extstore_objects_evicted", Event::FlashEvicted),
    ("extstore_objects_read", Event::FlashRead),
    ("extstore_bytes_evicted", Event::FlashBytesEvicted),
    ("extstore_bytes_written", Event::FlashBytesWritten),
    ("extstore_bytes_read", Event::FlashBytesRead),
    ("flash_read_errors", Event::FlashUnreadable),
    ("flash_throttled_rounds", Event::FlashThrottled),
];

pub fn general(stats: &mut Stats, report: &Report, status: &FlashStatus) {
    let (total, extents) = (|event| report.counters.total(event), || status.extents.iter());
    COUNTED.iter().for_each(|&(name, event)| stats.add(name, total(event)));
    stats.add("extstore_objects_written", total(Event::FlashWritten) + total(Event::FlashRewritten));
    stats.add("extstore_objects_used", report.holdings.flash_items);
    stats.add("extstore_page_allocs", status.extents_opened);
    stats.add("extstore_page_evictions", status.extents_evicted);
    stats.add("extstore_page_reclaims", status.extents_freed);
    stats.add("extstore_pages_free", extents().filter(|extent| extent.sequence == 0).count());
    stats.add("extstore_pages_used", extents().filter(|extent| extent.sequence != 0).count());
    stats.add("extstore_bytes_used", extents().map(|extent| extent.live_bytes).sum::<u64>());
    let garbage = extents().map(|extent| extent.garbage_bytes());
    stats.add("extstore_bytes_fragmented", garbage.sum::<u64>());
    stats.add("extstore_limit_maxbytes", status.extent_bytes * status.extents.len() as u64);
    stats.add("extstore_io_queue", status.queued_batches);
    stats.add("flash_device_bytes_written", status.device_bytes_written);
    stats.add("flash_write_errors", status.write_errors);
    stats.add("flash_failed_devices", status.failed_devices);
    stats.add("cold_bytes", report.holdings.cold_bytes);
}

pub fn settings(stats: &mut Stats, status: &FlashStatus) {
    let setting = |setting: Setting| status.settings.0[setting as usize];
    stats.add("ext_item_size", setting(Setting::ItemSize));
    stats.add("ext_item_age", setting(Setting::ItemAge));
    stats.add("ext_recache_rate", setting(Setting::RecacheRate));
    stats.add("ext_max_frag", format!("{:.2}", f64::from(setting(Setting::LivePercentMax)) / 100.0));
    stats.add("ext_page_size", status.extent_bytes);
    stats.add("ext_wbuf_size", status.buffer_bytes);
}

/// `stats extstore`
pub fn extents(stats: &mut Stats, status: &FlashStatus) {
    for (number, extent) in status.extents.iter().enumerate() {
        let row = stats.add_row(number);
        row.add("version", extent.sequence);
        row.add("bytes", extent.live_bytes);
    }
}

/// For `stats mrc`, whose curve counts a read from flash as a miss of RAM.
pub fn hit_ratio(stats: &mut Stats, report: &Report) {
    let total = |event| report.counters.total(event);
    let reads: u64 =
        [Event::GetHit, Event::GetMiss, Event::TouchHit, Event::TouchMiss].map(total).iter().sum();
    let hits = total(Event::FlashWanted) - total(Event::FlashMiss);
    stats.add("flash_hit_ratio", Value::Ratio(hits as f64 / reads.max(1) as f64));
}
