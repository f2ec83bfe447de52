//! The life of one shard's thread: get ready, wait for the start, serve.

use std::io;
use std::sync::{Arc, Barrier, mpsc};
use std::thread::{self, JoinHandle};

use core_affinity::CoreId;

use super::executor::Executor;
use crate::host::clock::Clock;
use crate::net::{Assignment, Driver, Waker, Worker};
use crate::runtime::handover::Takeover;
use crate::shard::{Shard, Shared};

/// What the shards do before and after serving, under `-e` and `--handover`.
#[derive(Clone, Default)]
pub struct Restart {
    /// They meet there after serving, if the cache is to be saved.
    pub all_stopped: Option<Arc<Barrier>>,
    pub takeover: Option<Takeover>,
}

/// If it is dropped before `start`, the thread ends quietly.
pub struct ShardThread {
    handle: JoinHandle<()>,
    is_pinned: bool,
    start: mpsc::Sender<(Assignment, Restart)>,
}

impl ShardThread {
    /// Returns once the thread has its driver.
    pub fn spawn(
        number: usize,
        cpu: Option<usize>,
        uses_ring: bool,
        shared: Arc<Shared>,
        mut clock: Clock,
    ) -> io::Result<(Self, Waker)> {
        let (report, reported) = mpsc::channel();
        let (start, started) = mpsc::channel();
        let handle = thread::Builder::new().name(format!("shard-{number}")).spawn(move || {
            // First, so that all the thread's memory comes from its own NUMA node.
            let is_pinned = cpu.is_some_and(|id| core_affinity::set_for_current(CoreId { id }));
            let (driver, waker, executor) = match prepare(uses_ring) {
                Ok(prepared) => prepared,
                Err(cause) => return drop(report.send(Err(cause))),
            };
            _ = report.send(Ok((waker, is_pinned)));
            let Ok((assignment, Restart { all_stopped, takeover })) = started.recv() else { return };
            let serve = || {
                let mut shard = Shard::new(number, &shared, clock.now());
                if let Some(takeover) = takeover {
                    shard.take_over(takeover);
                }
                let shard = Worker::new(number, shard, driver, clock, assignment).serve();
                if let Some((all_stopped, mut shard)) = all_stopped.zip(shard) {
                    all_stopped.wait();
                    shard.finish_removals();
                }
            };
            match executor {
                Some(executor) => executor.run(serve),
                None => serve(),
            }
        })?;
        let (waker, is_pinned) = reported.recv().map_err(|_| io::Error::other("its thread panicked"))??;
        Ok((Self { handle, is_pinned, start }, waker))
    }

    pub fn is_pinned(&self) -> bool {
        self.is_pinned
    }

    pub fn start(&self, assignment: Assignment, restart: Restart) {
        self.start.send((assignment, restart)).expect("a shard waits for its start");
    }

    pub fn join(self) {
        self.handle.join().expect("a panic aborts the process");
    }
}

fn prepare(uses_ring: bool) -> io::Result<(Driver, Waker, Option<Executor>)> {
    let (driver, waker) = Driver::new(uses_ring)?;
    Ok((driver, waker, uses_ring.then(Executor::new).transpose()?))
}
