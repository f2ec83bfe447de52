//! The options of `-o`. Each is honoured, noted as having no effect, or refused where ignoring it
//! would leave the operator believing in a protection or a capacity that is not there.

use std::path::PathBuf;
use std::time::Duration;

use super::failure::Failure;
use super::flash;
use super::settings::{Config, Tls};
use super::values::{INT_MAX, number};

pub const NO_SLABS: &str = "items are packed in segments, not slabs";

/// Why each group has no effect, and its options. A trailing `=` marks those that need a value.
const WITHOUT_EFFECT: &[(&str, &str)] = &[
    (
        NO_SLABS,
        "slab_reassign no_slab_reassign slab_automove no_slab_automove slab_automove_ratio= \
         slab_automove_window= slab_automove_freeratio= slab_sizes= slab_chunk_max= no_chunked_items",
    ),
    ("the index sizes and seeds itself", "hashpower= no_hashexpand hash_algorithm="),
    (
        "each shard keeps its own LRU, without background threads",
        "lru_crawler no_lru_crawler lru_crawler_sleep= lru_crawler_tocrawl= lru_maintainer no_lru_maintainer \
         hot_lru_pct= warm_lru_pct= hot_max_factor= warm_max_factor= temporary_ttl= tail_repair_time=",
    ),
    ("each shard bounds its own buffers", "read_buf_mem_limit= resp_obj_mem_limit ssl_wbuf_size="),
    ("it has none in memcached either", "modern inline_ascii_resp no_inline_ascii_resp"),
    ("the server installs no system call filter", "no_drop_privileges relaxed_privileges"),
    ("TLS sessions are resumed from tickets, with or without it", "ssl_session_cache"),
    ("the stats always suit memcached_exporter", "exporter_stats"),
    ("TLS runs in the process", "ssl_kernel_tls"),
    (
        "the flash tier sizes its own extents, buffers and queues",
        "ext_page_size= ext_wbuf_size= ext_io_depth=",
    ),
    (
        "flash is reclaimed when it runs short, keeping what is in use",
        "ext_low_ttl= ext_compact_under= ext_drop_under= ext_max_sleep= ext_drop_unread",
    ),
];

const REFUSED: &[(&str, &str)] = &[
    ("there is no built-in proxy", "proxy_config proxy_arg proxy_uring proxy_memprofile"),
    ("the server installs no system call filter; use systemd's or the container's", "drop_privileges"),
    ("sockets are not marked, so firewall rules would not match them", "sock_cookie_id"),
    ("the cipher suites are fixed: ECDHE with AES-GCM or ChaCha20-Poly1305", "ssl_ciphers"),
];

/// The `ssl_*` options, which count only with `-Z`.
#[derive(Default, PartialEq)]
struct TlsOptions {
    chain_cert: Option<PathBuf>,
    key: Option<PathBuf>,
    ca_cert: Option<PathBuf>,
    verify_mode: u8,
    tls13_only: bool,
}

pub fn apply(lists: &[String], tls_enabled: bool, config: &mut Config) -> Result<(), Failure> {
    let mut tls = TlsOptions::default();
    for option in lists.iter().flat_map(|list| list.split(',')).map(str::trim) {
        let (name, value) = option.split_once('=').unwrap_or((option, ""));
        if !option.is_empty() {
            apply_one(name, value, config, &mut tls)?;
        }
    }
    let Config { flash_settings, flash_readers, .. } = Config::default();
    if config.flash_files.is_empty()
        && (config.flash_settings, config.flash_readers) != (flash_settings, flash_readers)
    {
        config.notes.push("the ext_* options have no effect without ext_path".into());
    }
    if tls_enabled {
        let TlsOptions { chain_cert, key, ca_cert, verify_mode, tls13_only } = tls;
        let chain_cert = chain_cert.ok_or_else(|| Failure::usage("-Z needs -o ssl_chain_cert=FILE"))?;
        let key = key.unwrap_or_else(|| chain_cert.clone());
        config.tls = Some(Tls { chain_cert, key, ca_cert, verify_mode, tls13_only });
    } else if tls != TlsOptions::default() {
        config
            .notes
            .push("the ssl_* options have no effect without -Z: connections are not encrypted".into());
    }
    Ok(())
}

fn apply_one(name: &str, value: &str, config: &mut Config, tls: &mut TlsOptions) -> Result<(), Failure> {
    let flag = format!("-o {name}");
    let required = || match value {
        "" => Err(Failure::invalid(format!("{flag} needs a value: {name}=..."))),
        value => Ok(value),
    };
    match name {
        "maxconns_fast" => config.refuse_when_full = true,
        "no_maxconns_fast" | "no_modern" => config.refuse_when_full = false,
        "track_sizes" => config.track_sizes = true,
        "watcher_logbuf_size" => config.watcher_buffer_bytes = log_buffer_bytes(&flag, required()?)?,
        "worker_logbuf_size" => config.worker_buffer_bytes = log_buffer_bytes(&flag, required()?)?,
        "idle_timeout" => {
            let seconds = number(&flag, required()?, 0..=INT_MAX)?;
            config.idle_timeout = (seconds > 0).then(|| Duration::from_secs(seconds.into()));
        }
        "ssl_chain_cert" => tls.chain_cert = Some(required()?.into()),
        "ssl_key" => tls.key = Some(required()?.into()),
        "ssl_ca_cert" => tls.ca_cert = Some(required()?.into()),
        "ssl_verify_mode" => tls.verify_mode = number(&flag, required()?, 0..=3)?,
        "ssl_min_version" => tls.tls13_only = tls13_only(required()?, &mut config.notes)?,
        // memcached takes OpenSSL's number for the format, and its help shows the name.
        "ssl_keyformat" if matches!(required()?, "1" | "PEM" | "pem" | "2" | "DER" | "der") => {}
        "ssl_keyformat" => return Err(Failure::invalid(format!("{flag} takes 1 for PEM or 2 for DER"))),
        _ if flash::OPTIONS.contains(&name) => flash::apply(name, required()?, config)?,
        _ => {
            if let Some((why, _)) = find(REFUSED, name) {
                return Err(Failure::invalid(format!("{flag} is not supported: {why}")));
            }
            let (why, needs_value) = find(WITHOUT_EFFECT, name)
                .ok_or_else(|| Failure::invalid(format!("unknown -o option {name:?}; see --help")))?;
            if needs_value {
                required()?;
            }
            let note = format!("{flag} has no effect: {why}");
            if !config.notes.contains(&note) {
                config.notes.push(note);
            }
        }
    }
    Ok(())
}

/// The option is in KiB. Less than two would not hold the longest line.
fn log_buffer_bytes(flag: &str, value: &str) -> Result<usize, Failure> {
    number(flag, value, 0..=(4 << 20) - 1).map(|kibibytes: usize| kibibytes.max(2) << 10)
}

/// The reason listed for `name`, and whether the option needs a value.
fn find(table: &[(&'static str, &str)], name: &str) -> Option<(&'static str, bool)> {
    table.iter().find_map(|(why, options)| {
        let option = options.split_whitespace().find(|option| option.trim_end_matches('=') == name)?;
        Some((*why, option.ends_with('=')))
    })
}

fn tls13_only(version: &str, notes: &mut Vec<String>) -> Result<bool, Failure> {
    match version {
        "0" | "1" | "tlsv1.0" | "tlsv1.1" => {
            notes.push(format!("-o ssl_min_version={version} has no effect: the oldest version is TLS 1.2"));
            Ok(false)
        }
        "2" | "tlsv1.2" => Ok(false),
        "3" | "tlsv1.3" => Ok(true),
        _ => Err(Failure::invalid(format!(
            "-o ssl_min_version takes 2 (tlsv1.2) or 3 (tlsv1.3), not {version:?}"
        ))),
    }
}
