//! The stats of a handover and of a peer fill.

use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use super::server::ServerFacts;
use super::values::{Stats, Value};

pub fn warming(stats: &mut Stats, server: &ServerFacts) {
    let warming = server.warming;
    stats.add("taking_over", u8::from(warming.is_taking_over.load(Relaxed)));
    stats.add("followers", server.followers);
    if server.config.warm_from.is_none() {
        return;
    }
    stats.add("warm_state", warming.fill_state().name());
    stats.add("warm_active", u8::from(warming.fill_state().is_active()));
    stats.add("warm_hidden", u8::from(warming.copies.are_hidden(server.now.micros)));
    stats.add("warm_source_items", warming.source_items.load(Relaxed));
    stats.add("warm_items", warming.fill_items.load(Relaxed));
    stats.add("warm_bytes", warming.fill_bytes.load(Relaxed));
    stats.add("warm_changes", warming.fill_changes.load(Relaxed));
    stats.add("warm_restarts", warming.fill_restarts.load(Relaxed));
    if let Some(micros) = warming.lag_micros(server.now.micros) {
        stats.add("warm_lag", Value::Time(Duration::from_micros(micros)));
    }
}
