//! `stats settings`. What tunes something that does not exist here is left out.

use std::path::PathBuf;

use super::flash;
use super::server::ServerFacts;
use super::values::{Stats, Value};
use crate::base::operation::ROUND_REQUESTS_MAX;
use crate::config::Protocol;

/// Monitors split a stat at its spaces.
fn word(text: &str) -> String {
    text.escape_debug().to_string().replace(' ', "%20")
}

fn path(path: Option<&PathBuf>) -> String {
    path.map_or("NULL".to_owned(), |path| word(&path.to_string_lossy()))
}

/// As the flags spell it.
fn port(port: Option<u16>) -> Value {
    if port == Some(0) { "-1".into() } else { port.unwrap_or(0).into() }
}

pub fn settings(server: &ServerFacts) -> Stats {
    let (config, mut stats) = (server.config, Stats::default());
    let hosts: Vec<_> = config.listen.iter().filter_map(|listen| listen.host.as_deref()).collect();
    stats.add("maxbytes", server.limit_bytes);
    stats.add("maxconns", config.connections_max);
    stats.add("tcpport", port(config.tcp_port));
    stats.add("udpport", port(config.udp_port));
    stats.add("inter", if hosts.is_empty() { "NULL".to_owned() } else { word(&hosts.join(",")) });
    stats.add("verbosity", server.verbosity);
    stats.add("evictions", if config.evictions { "on" } else { "off" });
    stats.add("domain_socket", path(config.unix_socket.as_ref()));
    stats.add("umask", format!("{:o}", config.unix_mask));
    stats.add("num_threads", server.shards);
    stats.add("num_napi_ids", config.napi_ids);
    stats.add("stat_key_prefix", config.delimiter().escape_ascii().to_string());
    stats.add("reqs_per_event", config.requests_per_round.unwrap_or(ROUND_REQUESTS_MAX as u32));
    stats.add("tcp_backlog", config.backlog);
    let protocol = match config.protocol {
        Protocol::Auto => "auto-negotiate",
        Protocol::Text => "ascii",
        Protocol::Binary => "binary",
    };
    stats.add("binding_protocol", protocol);
    stats.add("item_size_max", config.item_bytes_max);
    stats.add("idle_timeout", config.idle_timeout.map_or(0, |timeout| timeout.as_secs()));
    stats.add("watcher_logbuf_size", config.watcher_buffer_bytes);
    stats.add("worker_logbuf_size", config.worker_buffer_bytes);
    stats.add("memory_file", path(config.memory_file.as_ref()));
    stats.add("client_flags_size", size_of::<u32>());
    let switches = [
        ("shutdown_command", config.shutdown_enabled),
        ("detail_enabled", server.records_detail),
        ("cas_enabled", config.cas),
        ("auth_enabled_sasl", config.sasl),
        ("auth_enabled_ascii", config.auth_file.is_some()),
        ("maxconns_fast", config.refuse_when_full),
        ("flush_enabled", config.flush_enabled),
        ("dump_enabled", config.dump_enabled),
        ("track_sizes", config.track_sizes),
        ("lru_crawler", true),
        ("lru_segmented", true),
        ("ssl_enabled", config.tls.is_some()),
        ("compression", config.compression),
        ("hot_copies", config.hot_copies),
        ("always_forward", config.always_forward),
    ];
    switches.iter().for_each(|&(name, is_on)| stats.add(name, if is_on { "yes" } else { "no" }));
    if let Some(tls) = &config.tls {
        stats.add("ssl_chain_cert", path(Some(&tls.chain_cert)));
        stats.add("ssl_key", path(Some(&tls.key)));
        stats.add("ssl_ca_cert", path(tls.ca_cert.as_ref()));
        stats.add("ssl_verify_mode", tls.verify_mode);
        stats.add("ssl_min_version", if tls.tls13_only { "tlsv1.3" } else { "tlsv1.2" });
    }
    server.flash.as_ref().inspect(|status| flash::settings(&mut stats, status));
    stats.add("io_driver", server.process.io_driver);
    stats.add("spin_us", config.spin.as_micros() as u64);
    stats
}
