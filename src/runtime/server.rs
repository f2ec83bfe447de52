//! The main thread: starts the server, waits for a signal, and stops it.

use std::hash::{BuildHasher, RandomState};
use std::os::fd::AsRawFd;
use std::sync::Arc;
use std::{panic, process};

use nix::sys::signal::{SigSet, Signal};

use super::clock::Clock;
use super::host::System;
use super::snapshot::{Load, Save};
use super::threads::{Restart, ShardThreads};
use super::{monitor, notify, startup};
use crate::config::{Config, Failure};
use crate::observe::log_level;
use crate::shard::{SHARD_BYTES_MIN, Shared};
use crate::store::Pool;
use crate::sys::heap;

/// Serves until a signal or the `shutdown` command says to stop.
pub fn run(config: Config) -> Result<(), Failure> {
    start_logging(config.verbosity);
    if config.check_only {
        startup::check(&config)?;
        return Err(Failure::answer("the configuration is valid"));
    }
    let prepared = startup::prepare(&config)?;
    // Threads inherit the mask, so only the `wait` below ever sees these.
    let signals = SigSet::from_iter([Signal::SIGTERM, Signal::SIGINT, Signal::SIGUSR1, Signal::SIGHUP]);
    signals.thread_block().map_err(|error| Failure::system(format!("cannot block signals: {error}")))?;
    heap::keep_trimmed();

    let shards = prepared.cpus.len();
    let limit = config.memory_bytes.max(shards * SHARD_BYTES_MIN);
    if limit > config.memory_bytes {
        log::warn!("{shards} shards need {} KiB, so that is the memory limit", limit >> 10);
    }
    let pool = Pool::new(limit, shards, config.large_pages, RandomState::new().hash_one("seed"));
    let listeners =
        prepared.listeners.iter().map(|listener| (listener.socket.as_raw_fd(), listener.name.clone()));
    let system = Arc::new(System::new(listeners.collect(), prepared.secrets.certificates()));
    let shared = Shared::new(config, pool, prepared.secrets.logins(), Box::new(Arc::clone(&system)));

    let mut addresses: Vec<_> = prepared.listeners.iter().map(|listener| listener.name.clone()).collect();
    let datagram_addresses = prepared.datagram_sockets.iter().filter_map(|socket| socket.local_addr().ok());
    addresses.extend(datagram_addresses.map(|address| format!("udp:{address}")));
    let metrics_addresses = prepared.metrics_listeners.iter().filter_map(|socket| socket.local_addr().ok());
    addresses.extend(metrics_addresses.map(|address| format!("http://{address}/metrics")));

    let clock = Clock::start();
    let threads = ShardThreads::spawn(&shared, &system, &prepared.cpus, &prepared.listeners, clock)?;
    abort_on_panic();
    let metrics_ports = monitor::start(prepared.metrics_listeners, threads.context(), clock)?;
    let reloader = prepared.secrets.start_reloader()?;
    // The saved cache is taken only now, so that a start that fails leaves it for the next.
    let memory_file = prepared.memory_file.as_ref();
    let load = memory_file.map(|file| Load::begin(file, &shared)).transpose()?.flatten();
    let save = memory_file.map(|file| Save::new(file, shards));
    threads.start(prepared.listeners, prepared.datagram_sockets, Restart { load, save: save.clone() });
    if let Some(file) = memory_file {
        file.check_space(limit);
        file.set_serving(true);
    }
    log::info!(
        "shardcached {} listening on {} with {shards} shard{} ({}) on {}",
        env!("CARGO_PKG_VERSION"),
        addresses.join(", "),
        if shards == 1 { "" } else { "s" },
        if threads.are_pinned() { "pinned" } else { "not pinned" },
        system.io_driver(),
    );
    if shared.config.daemon {
        notify::main_pid(process::id());
    }
    notify::ready();
    prepared.ready.announce();

    while signals.wait() == Ok(Signal::SIGHUP) {
        reloader.request();
    }
    log::info!("stopping");
    notify::stopping();
    memory_file.inspect(|file| file.set_serving(false));
    metrics_ports.release();
    threads.stop();
    save.map_or(Ok(()), Save::finish)
}

fn start_logging(verbosity: u8) {
    // Only our own lines: what libraries log at high verbosity may include secrets.
    env_logger::Builder::new()
        .filter_module(env!("CARGO_CRATE_NAME"), log::LevelFilter::Trace)
        .format_target(false)
        .init();
    log::set_max_level(log_level(verbosity));
}

/// A server that went on without one shard would leave every request for its keys hanging.
fn abort_on_panic() {
    let report = panic::take_hook();
    panic::set_hook(Box::new(move |panic| {
        report(panic);
        log::error!("a thread has panicked, so the server stops");
        process::abort();
    }));
}
