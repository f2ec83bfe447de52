//! What the workers of a server have in common, beside what their shards do.

use std::os::fd::AsRawFd;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicBool, AtomicU8, AtomicUsize};
use std::sync::{Arc, Condvar, Mutex, OnceLock};
use std::thread;
use std::time::{Duration, Instant};

use super::acceptor::Acceptor;
use super::driver::Waker;
use super::listener::Listener;
use crate::base::prefix_set::PrefixSet;
use crate::config::{Failure, Protocol, Security};
use crate::disk::flash::{FlashFiles, Readers, SealRecipient};
use crate::host::clock::Clock;
use crate::host::system::System;
use crate::shard::{Message, Shared};
use crate::transfer::handover::DetachedSocket;

/// How long a handover waits for long replies to end, and for TLS clients to be between requests.
const PREPARE_TIMEOUT: Duration = Duration::from_secs(2);
const NO_PANIC: &str = "a panic aborts the process";

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Phase {
    Serving,
    /// Still serving, but closing the connections that cannot go to a successor.
    PreparingToFreeze,
    Freezing,
    Stopping,
}

const PHASES: [Phase; 4] = [Phase::Serving, Phase::PreparingToFreeze, Phase::Freezing, Phase::Stopping];

/// What the workers that have frozen leave behind.
#[derive(Default)]
struct FrozenWorkers {
    workers: usize,
    detached: Vec<DetachedSocket>,
    deleted: PrefixSet,
}

pub struct WorkerGroup {
    shared: Arc<Shared>,
    system: Arc<System>,
    /// By shard.
    wakers: Vec<Waker>,
    listener_settings: Vec<(Protocol, Security)>,
    /// Those that reloads have added. Their numbers follow those of the others.
    added_listeners: Mutex<Vec<Arc<Listener>>>,
    /// With the threads that read them, if rings cannot.
    flash: OnceLock<(Arc<FlashFiles>, Option<Arc<Readers>>)>,
    phase: AtomicU8,
    /// The acceptor on its way to a shard, and one more than that shard's number, or 0.
    acceptor: (Mutex<Option<Acceptor>>, AtomicUsize),
    /// By shard, whether all its connections could move.
    can_freeze: Box<[AtomicBool]>,
    /// The workers that are preparing to freeze.
    preparing: AtomicUsize,
    /// Each worker counts once for each step of stopping or freezing that it has done.
    steps_done: AtomicUsize,
    frozen: (Mutex<FrozenWorkers>, Condvar),
}

impl WorkerGroup {
    pub fn new(shared: Arc<Shared>, system: Arc<System>, wakers: Vec<Waker>, listeners: &[Listener]) -> Self {
        let listener_settings =
            listeners.iter().map(|listener| (listener.protocol, listener.security)).collect();
        let can_freeze = wakers.iter().map(|_| AtomicBool::new(false)).collect();
        let (flash, phase, acceptor, steps_done, frozen) = Default::default();
        Self {
            shared,
            system,
            wakers,
            listener_settings,
            added_listeners: Mutex::default(),
            flash,
            phase,
            acceptor,
            preparing: AtomicUsize::new(0),
            can_freeze,
            steps_done,
            frozen,
        }
    }

    /// Call it before the workers start.
    pub fn read_flash_from(self: &Arc<Self>, files: &Arc<FlashFiles>) -> Result<(), Failure> {
        let group = Arc::clone(self);
        let start = || {
            Readers::start(files, self.shared.config.flash_readers, move |shard| group.wakers[shard].wake())
        };
        let readers = (self.wakers[0].ring().is_none() || !files.suit_rings()).then(start).transpose();
        let readers = readers.map_err(|error| Failure::system(format!("cannot start a thread: {error}")))?;
        self.flash.get_or_init(|| (Arc::clone(files), readers.map(Arc::new)));
        Ok(())
    }

    /// See [`FlashFiles::start`]. It does nothing without a flash tier.
    pub fn start_flash(
        self: &Arc<Self>,
        inherited: (Option<u64>, SealRecipient),
        clock: Clock,
    ) -> Result<(), Failure> {
        let group = Arc::clone(self);
        let wake_shards = move || group.wakers.iter().for_each(Waker::wake);
        self.flash().map_or(Ok(()), |(files, _)| files.start(inherited, clock, wake_shards))
    }

    pub fn flash(&self) -> Option<&(Arc<FlashFiles>, Option<Arc<Readers>>)> {
        self.flash.get()
    }

    pub fn shared(&self) -> &Shared {
        &self.shared
    }

    pub(super) fn system(&self) -> &System {
        &self.system
    }

    pub fn wakers(&self) -> &[Waker] {
        &self.wakers
    }

    /// For threads that are not shards.
    pub fn post(&self, shard: usize, message: Message) {
        if self.shared.post(shard, message) {
            self.wakers[shard].wake();
        }
    }

    pub(super) fn listener_settings(&self, listener: usize) -> (Protocol, Security) {
        self.listener_settings.get(listener).copied().unwrap_or_else(|| {
            let added =
                &self.added_listeners.lock().expect(NO_PANIC)[listener - self.listener_settings.len()];
            (added.protocol, added.security)
        })
    }

    pub fn add_listener(&self, listener: Listener) {
        self.system.add_listener(listener.socket.as_raw_fd(), listener.name.clone());
        self.added_listeners.lock().expect(NO_PANIC).push(Arc::new(listener));
        (0..self.wakers.len()).for_each(|shard| self.post(shard, Message::Listen));
    }

    /// Each with its number.
    pub fn added_listeners(&self) -> Vec<(usize, Arc<Listener>)> {
        (self.listener_settings.len()..).zip(self.added_listeners.lock().expect(NO_PANIC).clone()).collect()
    }

    pub(super) fn pass_acceptor(&self, acceptor: Acceptor, shard: usize) {
        *self.acceptor.0.lock().expect(NO_PANIC) = Some(acceptor);
        self.acceptor.1.store(shard + 1, Release);
        self.wakers[shard].wake();
    }

    #[inline]
    pub(super) fn has_acceptor_for(&self, shard: usize) -> bool {
        self.acceptor.1.load(Acquire) == shard + 1
    }

    /// Only shards that are stopping can meet at this lock.
    pub(super) fn take_acceptor(&self) -> Option<Acceptor> {
        self.acceptor.1.store(0, Relaxed);
        self.acceptor.0.lock().expect(NO_PANIC).take()
    }

    #[inline]
    pub fn phase(&self) -> Phase {
        PHASES[usize::from(self.phase.load(Relaxed)) % PHASES.len()]
    }

    pub(super) fn enter(&self, phase: Phase) {
        self.phase.store(phase as u8, Relaxed);
        self.wakers.iter().for_each(Waker::wake);
    }

    /// Tells every worker to finish the requests that it has received, and to return.
    pub fn stop(&self) {
        self.enter(Phase::Stopping);
    }

    pub fn is_stopping(&self) -> bool {
        matches!(self.phase(), Phase::Freezing | Phase::Stopping)
    }

    /// `freeze` or `go_on_serving` must follow.
    pub fn prepare_to_freeze(&self) {
        let deadline = Instant::now() + PREPARE_TIMEOUT;
        self.enter(Phase::PreparingToFreeze);
        while !self.can_all_freeze() && Instant::now() < deadline {
            thread::sleep(Duration::from_micros(200));
        }
    }

    pub(super) fn can_all_freeze(&self) -> bool {
        self.can_freeze.iter().all(|can| can.load(Relaxed))
    }

    pub fn go_on_serving(&self) {
        self.enter(Phase::Serving);
    }

    /// Returns once no worker will run another request, with their connections, and with the prefixes
    /// whose deletion they have confirmed and not finished.
    pub fn freeze(&self) -> (Vec<DetachedSocket>, PrefixSet) {
        self.enter(Phase::Freezing);
        let (frozen, changed) = &self.frozen;
        let frozen = changed.wait_while(frozen.lock().expect(NO_PANIC), |it| it.workers < self.wakers.len());
        let FrozenWorkers { detached, deleted, .. } = std::mem::take(&mut *frozen.expect(NO_PANIC));
        (detached, deleted)
    }

    pub(super) fn begin_preparing(&self) {
        if self.preparing.fetch_add(1, Release) + 1 == self.wakers.len() {
            self.wakers.iter().for_each(Waker::wake);
        }
    }

    pub(super) fn are_all_preparing(&self) -> bool {
        self.preparing.load(Acquire) == self.wakers.len()
    }

    pub(super) fn end_preparing(&self, shard: usize) {
        self.preparing.fetch_sub(1, Relaxed);
        self.set_can_freeze(shard, false);
    }

    pub(super) fn set_can_freeze(&self, shard: usize, can: bool) {
        self.can_freeze[shard].store(can, Relaxed);
    }

    pub(super) fn note_frozen(&self, detached: Vec<DetachedSocket>, deleted: Vec<Arc<[u8]>>) {
        let mut frozen = self.frozen.0.lock().expect(NO_PANIC);
        frozen.workers += 1;
        frozen.detached.extend(detached);
        deleted.into_iter().for_each(|prefix| frozen.deleted.add(prefix));
        self.frozen.1.notify_one();
    }

    pub(super) fn note_step_done(&self) {
        // Release, so that whoever sees the step done also finds the messages that were sent in it.
        if (self.steps_done.fetch_add(1, Release) + 1).is_multiple_of(self.wakers.len()) {
            self.wakers.iter().for_each(Waker::wake);
        }
    }

    pub(super) fn have_all_done(&self, steps: usize) -> bool {
        self.steps_done.load(Acquire) >= steps * self.wakers.len()
    }
}
