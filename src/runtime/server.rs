//! The main thread: starts the server, waits for a signal, and stops it.

use std::hash::{BuildHasher, RandomState};
use std::net::Shutdown;
use std::os::fd::AsRawFd;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Barrier};
use std::{io, panic, process};

use nix::sys::signal::{SigSet, Signal};

use super::added_listeners::AddedListeners;
use super::handover::{self, HandoverEvent, HandoverListener, ItemReceiver, Program};
use super::peer_fill::Source;
use super::ready_thread::ReadyThread;
use super::startup::{PidFile, Predecessor, Prepared};
use super::threads::{Restart, ShardThreads};
use super::{importer, monitor, startup};
use crate::config::{Config, Failure};
use crate::disk::flash::SealRecipient;
use crate::disk::saved::{self, MemoryFile, SavedCache};
use crate::host::clock::Clock;
use crate::host::notify;
use crate::host::secrets::Reloader;
use crate::host::system::System;
use crate::observe::log_level;
use crate::shard::Shared;
use crate::store::PARTITION_BYTES_MIN;
use crate::store::Pool;
use crate::sys::{heap, program};
use crate::transfer::formats::feed::Origin;
use crate::transfer::formats::handover::Following;
use crate::transfer::link::block_on;

const SIGNALS: [Signal; 6] =
    [Signal::SIGTERM, Signal::SIGINT, Signal::SIGUSR1, Signal::SIGHUP, Signal::SIGUSR2, Signal::SIGCHLD];

/// Serves until a signal or the `shutdown` command says to stop, or a successor takes over.
pub fn run(config: Config) -> Result<(), Failure> {
    start_logging(config.verbosity);
    if config.check_only {
        startup::check(&config)?;
        config.warm_from.as_ref().map(Source::load).transpose()?;
        return Err(Failure::answer("the configuration is valid"));
    }
    let program = Program::find();
    let source = config.warm_from.as_ref().map(Source::load).transpose()?;
    let prepared = startup::prepare(&config)?;
    // Threads inherit the mask, so only the main thread's wait ever sees these.
    let signals = SigSet::from_iter(SIGNALS);
    signals.thread_block().map_err(|error| Failure::system(format!("cannot block signals: {error}")))?;
    Server::start(config, prepared, source, &signals)?.serve(&signals, program)
}

struct Server {
    threads: ShardThreads,
    clock: Clock,
    reloader: Reloader,
    metrics_ports: monitor::Ports,
    cpus: Vec<Option<usize>>,
    memory_file: Option<MemoryFile>,
    handover: Option<HandoverListener>,
    item_receiver: Option<ItemReceiver>,
    /// Held until the server has stopped.
    _pid_file: PidFile,
}

impl Server {
    fn start(
        config: Config,
        mut prepared: Prepared,
        source: Option<Source>,
        signals: &SigSet,
    ) -> Result<Self, Failure> {
        heap::keep_trimmed();
        let (shards, addresses) = (prepared.cpus.len(), addresses(&prepared));
        let (shared, system) = share(config, &prepared)?;
        let clock = prepared.predecessor.as_ref().map_or_else(Clock::start, Predecessor::clock);
        let handover = listen_for_successors(&mut prepared, signals, clock)
            .map_err(|error| Failure::system(format!("--handover: {error}")))?;
        let Prepared {
            cpus, listeners, datagram_sockets, memory_file, flash, status_files, predecessor, ..
        } = prepared;
        // Before anybody can be answered, unless the file is still the predecessor's.
        let pid_file = predecessor.is_none().then(|| status_files.write());

        let threads = ShardThreads::spawn(&shared, &system, &cpus, &listeners, clock)?;
        abort_on_panic();
        if let Some((file, tenancy)) = prepared.secrets.tenants.as_mut().zip(shared.tenancy.as_ref()) {
            file.put_in_service(
                tenancy,
                prepared.tenant_sockets,
                Box::new(AddedListeners::new(threads.context())),
            );
        }
        if let Some(dictionaries) = &shared.dictionaries {
            let own = Arc::clone(dictionaries);
            let trainer =
                std::thread::Builder::new().name("trainer".into()).spawn(move || own.train_forever());
            let trainer =
                trainer.map_err(|error| Failure::system(format!("cannot start a thread: {error}")))?;
            dictionaries.set_trainer(trainer.thread().clone());
        }
        shared.warming.is_loading.store(memory_file.is_some() && predecessor.is_none(), Relaxed);
        let metrics_ports = monitor::start(prepared.metrics_listeners, threads.context(), clock)?;
        let reloader = prepared.secrets.start_reloader()?;
        if let Some(files) = &flash {
            threads.context().read_flash_from(files)?;
            predecessor.as_ref().map_or_else(|| files.prepare(), |_| Ok(()))?;
        }
        let fill = source.is_some().then(|| ReadyThread::spawn("peer-fill")).transpose();
        let fill = fill.map_err(|error| Failure::system(format!("--warm-from: no thread: {error}")))?;

        // The saved cache or the predecessor's is taken only now, so that a start that fails leaves it.
        let (mut item_receiver, mut takeover) = (None, None);
        let restored = if let Some(predecessor) = predecessor {
            let begun = ItemReceiver::begin(predecessor, &listeners, threads.context(), clock);
            (item_receiver, takeover) =
                begun.map_err(|error| Failure::system(format!("cannot take over: {error}")))?.unzip();
            if let Some(Err(error)) = memory_file.as_ref().map(MemoryFile::discard_saved) {
                log::error!("cannot remove the cache that an earlier server saved under -e: {error}");
            }
            item_receiver.as_ref().map(|receiver| (Origin::Other, receiver.following))
        } else {
            let saved =
                memory_file.as_ref().map(|file| SavedCache::take(file, &shared)).transpose()?.flatten();
            let seal = saved.as_ref().and_then(|saved| saved.header.cache.flash_seal);
            threads.context().start_flash((seal, SealRecipient::SavedCache), clock)?;
            saved.and_then(|saved| Some((Origin::Saved, saved.load(&shared, (&cpus, clock))?)))
        };
        let follower = shared.begin_transfers(
            RandomState::new().hash_one("id").max(2),
            restored.unwrap_or((Origin::Empty, Following::Nobody)),
            source.as_ref().and_then(|source| source.login.clone()),
            importer::sink(threads.context(), clock),
        );
        // Reading the flags and a saved cache leaves much behind.
        heap::trim();
        program::release_code();
        let all_stopped = memory_file.is_some().then(|| Arc::new(Barrier::new(shards)));
        threads.start(listeners, datagram_sockets, Restart { all_stopped, takeover: takeover.clone() });
        if let Some(((fill, source), follower)) = fill.zip(source).zip(follower) {
            fill.start(move || block_on(follower.run(|| source.connect())));
        }
        shared.warming.is_loading.store(false, Relaxed);
        flash.filter(|_| item_receiver.is_none()).inspect(|files| files.flash().end_inheritance());
        let pid_file = pid_file.unwrap_or_else(|| status_files.write());
        drop(takeover);
        if let Some(file) = &memory_file {
            file.check_space(shared.pool.budget.limit());
            file.set_serving(true);
        }
        log::info!(
            "shardcached {} listening on {addresses} with {shards} shard{} ({}) on {}",
            env!("CARGO_PKG_VERSION"),
            if shards == 1 { "" } else { "s" },
            if threads.are_pinned() { "pinned" } else { "not pinned" },
            system.io_driver(),
        );
        notify::main_pid(process::id());
        notify::ready();
        prepared.ready.announce();
        Ok(Self {
            threads,
            clock,
            reloader,
            metrics_ports,
            cpus,
            memory_file,
            handover,
            item_receiver,
            _pid_file: pid_file,
        })
    }

    fn serve(mut self, signals: &SigSet, mut program: Program) -> Result<(), Failure> {
        loop {
            let is_taking_over =
                || self.item_receiver.as_ref().is_some_and(|item_receiver| !item_receiver.is_over());
            let event = match &mut self.handover {
                Some(listener) => listener.wait(self.threads.context(), is_taking_over),
                None => HandoverEvent::Signal(signals.wait().unwrap_or(Signal::SIGTERM)),
            };
            match event {
                HandoverEvent::Signal(Signal::SIGHUP) => self.reloader.request(),
                HandoverEvent::Signal(Signal::SIGUSR2) if self.handover.is_some() => program.start(),
                HandoverEvent::Signal(Signal::SIGUSR2) => log::warn!("ignoring SIGUSR2: it needs --handover"),
                HandoverEvent::Signal(Signal::SIGCHLD) => program.reap(),
                HandoverEvent::Signal(_) => return self.stop(),
                HandoverEvent::Successor(successor) => {
                    self.handover = None;
                    return handover::give(successor, self.threads.context(), self.clock);
                }
            }
        }
    }

    fn stop(self) -> Result<(), Failure> {
        log::info!("stopping");
        notify::stopping();
        drop(self.handover);
        self.memory_file.as_ref().inspect(|file| file.set_serving(false));
        if let Some(item_receiver) = self.item_receiver {
            item_receiver.finish(self.memory_file.is_some());
        }
        self.metrics_ports.release();
        let context = Arc::clone(self.threads.context());
        self.threads.stop();
        // As the others have been, so that a successor can bind while the cache is being saved.
        context
            .added_listeners()
            .iter()
            .for_each(|(_, listener)| _ = listener.socket.shutdown(Shutdown::Both));
        let flash = context.flash().map(|(files, _)| &**files);
        flash.filter(|_| self.memory_file.is_none()).inspect(|files| files.discard());
        let save = |file| saved::save(file, flash, context.shared(), (&self.cpus, self.clock));
        self.memory_file.as_ref().map_or(Ok(()), save)
    }
}

fn share(config: Config, prepared: &Prepared) -> Result<(Arc<Shared>, Arc<System>), Failure> {
    let shards = prepared.cpus.len();
    let limit = config.memory_bytes.max(shards * PARTITION_BYTES_MIN);
    if limit > config.memory_bytes {
        log::warn!("{shards} shards need {} KiB, so that is the memory limit", limit >> 10);
    }
    let seed = RandomState::new().hash_one("seed");
    let pool = Pool::with_tenants(limit, shards, config.large_pages, seed, config.tenants_file.is_some());
    pool.check_system_limits().map_err(Failure::system)?;
    let flash = prepared.flash.as_ref();
    flash.inspect(|files| pool.set_flash(Arc::clone(files.flash())));
    let listeners =
        prepared.listeners.iter().map(|listener| (listener.socket.as_raw_fd(), listener.name.clone()));
    let secrets = prepared.secrets.in_service();
    let system = Arc::new(System::new(listeners.collect(), Arc::clone(secrets)));
    Ok((Shared::new(config, pool, secrets.accounts.clone(), Box::new(Arc::clone(&system))), system))
}

fn addresses(prepared: &Prepared) -> String {
    let mut addresses: Vec<_> = prepared.listeners.iter().map(|listener| listener.name.clone()).collect();
    let datagram_addresses = prepared.datagram_sockets.iter().filter_map(|socket| socket.local_addr().ok());
    addresses.extend(datagram_addresses.map(|address| format!("udp:{address}")));
    let metrics_addresses = prepared.metrics_listeners.iter().filter_map(|socket| socket.local_addr().ok());
    addresses.extend(metrics_addresses.map(|address| format!("http://{address}/metrics")));
    addresses.join(", ")
}

fn listen_for_successors(
    prepared: &mut Prepared,
    signals: &SigSet,
    clock: Clock,
) -> io::Result<Option<HandoverListener>> {
    let offered = prepared.handover_socket.is_some().then(|| prepared.duplicate_descriptors()).transpose()?;
    let listen = |(socket, offered)| HandoverListener::new(socket, offered, signals, clock);
    prepared.handover_socket.take().zip(offered).map(listen).transpose()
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
