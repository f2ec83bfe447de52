//! The successor's threads: while its shards serve, one receives and another asks for keys.

use std::io::{self, Write};
use std::net::Shutdown;
use std::os::unix::net::UnixStream;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, mpsc};
use std::thread::JoinHandle;
use std::time::{Duration, Instant};

use crate::config::Security;
use crate::disk::flash::SealRecipient;
use crate::host::clock::Clock;
use crate::net::{Listener, WorkerGroup};
use crate::runtime::importer;
use crate::runtime::ready_thread::ReadyThread;
use crate::runtime::startup::Predecessor;
use crate::shard::{AcceptedSocket, Message};
use crate::transfer::formats::frame;
use crate::transfer::formats::handover::{END, Following};
use crate::transfer::handover::{InheritedState, Taker, Wanted};
use crate::transfer::key_map::KeyMap;
use crate::transfer::link::block_on;

const WRITE_TIMEOUT: Duration = Duration::from_secs(5);

/// Each shard needs one before it serves. The predecessor does not exit while one of these exists.
pub type Takeover = mpsc::Sender<Wanted>;

pub struct ItemReceiver {
    context: Arc<WorkerGroup>,
    receiving: JoinHandle<()>,
    pub following: Following,
}

impl ItemReceiver {
    /// Returns once the predecessor has stopped serving. `None` if it has died instead.
    pub fn begin(
        mut predecessor: Predecessor,
        listeners: &[Listener],
        context: &Arc<WorkerGroup>,
        clock: Clock,
    ) -> io::Result<Option<(Self, Takeover)>> {
        // The threads come first, since nothing may fail once the predecessor has frozen.
        let (receiving, asking) = (ReadyThread::spawn("handover")?, ReadyThread::spawn("handover-keys")?);
        predecessor.socket.set_write_timeout(Some(WRITE_TIMEOUT))?;
        let (asker_socket, shared) = (predecessor.socket.try_clone()?, context.shared());

        let frozen = predecessor.take(&shared.config)?;
        let seal = frozen.as_ref().and_then(|frozen| frozen.flash_seal);
        if let Err(failure) = context.start_flash((seal, SealRecipient::Successor), clock) {
            log::error!("going on without the flash tier: {}", failure.message);
            shared.pool.flash().inspect(|flash| flash.close());
        }
        let Some(frozen) = frozen else {
            log::warn!("starting empty: the predecessor has died");
            return Ok(None);
        };
        let (Predecessor { offer, socket, link, .. }, total) = (predecessor, frozen.items);
        let release = offer.release.escape_debug();
        log::info!("taking {total} items over from shardcached {release}, process {}", offer.pid);
        let sink = importer::sink(context, clock);
        let taker =
            Taker::begin(link, &frozen, shared.idle_stores(), sink, (&shared.config, &shared.warming));
        let plain = |name: &String| {
            listeners.iter().position(|own| own.security == Security::Plain && own.identity() == *name)
        };
        let (listeners, own) = (offer.descriptors.iter().map(plain).collect::<Vec<_>>(), Arc::clone(context));
        let (takeover, wants) = mpsc::channel();
        let keys = taker.keys();
        let asking = asking.start(move || ask(asker_socket, &wants, &keys));
        let receiving = receiving.start(move || {
            receive_all(taker, &socket, &listeners, total, &own);
            asking.join().expect("a panic aborts the process");
        });
        Ok(Some((Self { context: Arc::clone(context), receiving, following: frozen.following }, takeover)))
    }

    pub fn is_over(&self) -> bool {
        self.receiving.is_finished()
    }

    /// Call it while the shards still serve. Unless it `keeps_items`, the rest is not waited for.
    pub fn finish(self, keeps_items: bool) {
        if !keeps_items {
            self.context.shared().warming.is_taking_over.store(false, Relaxed);
        }
        self.receiving.join().expect("a panic aborts the process");
    }
}

/// `listeners` has, for each descriptor of the offer, the listener here that can serve its connections.
fn receive_all(
    taker: Taker,
    socket: &UnixStream,
    listeners: &[Option<usize>],
    total: u64,
    context: &WorkerGroup,
) {
    let (shared, started, mut connections) = (context.shared(), Instant::now(), 0);
    let adopt = |socket, inherited: InheritedState| {
        // Otherwise its listener is gone or now needs TLS, so the connection closes.
        if let Some(&Some(listener)) = listeners.get(inherited.session.listener) {
            let arrival = AcceptedSocket {
                socket,
                listener,
                peer: inherited.session.peer,
                inherited: Some(Box::new(inherited)),
            };
            context.post(shared.place_connection(None), Message::Adopt(arrival));
            connections += 1;
        }
    };
    // A predecessor that gets no last message knows that the handover broke off.
    let outcome = block_on(taker.run(adopt, || _ = socket.shutdown(Shutdown::Both)));
    let stored = shared.warming.restored_items.load(Relaxed);
    let summary = format!("{connections} connections and {stored} of {total} items");
    match outcome {
        Ok(()) => log::info!("took over {summary} in {:.2} s", started.elapsed().as_secs_f64()),
        Err(error) => log::warn!("took over only {summary} from the predecessor: {error}"),
    }
    // A predecessor that is still sending then fails to, and looks for the last message.
    _ = socket.shutdown(Shutdown::Read);
}

/// Returns once every shard has stopped waiting for items.
fn ask(mut socket: UnixStream, wants: &mpsc::Receiver<Wanted>, keys: &KeyMap) {
    let mut is_broken = false;
    while let Ok(first) = wants.recv() {
        let mut frames = Vec::new();
        [first].into_iter().chain(wants.try_iter()).for_each(|wanted| wanted.put(&mut frames, keys));
        // The receiver learns of a failure too, and then releases the rounds.
        is_broken = is_broken || socket.write_all(&frames).is_err();
    }
    if !is_broken {
        _ = socket.write_all(&frame::head(END, 0));
    }
}
