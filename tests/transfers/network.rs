//! What the machines of a transfer are given in place of sockets, a clock and threads.

use std::collections::VecDeque;
use std::io::{self, ErrorKind, Read};
use std::os::fd::OwnedFd;
use std::sync::mpsc::Receiver;
use std::sync::{Arc, Mutex, MutexGuard};
use std::task::Poll;

use shardcached::base::operation::Now;
use shardcached::shard::{Message, Shared};
use shardcached::transfer::intake::{Delivery, Receipt};
use shardcached::transfer::link::{Link, Local, Remote, Storage, WAIT_MICROS, Workers};

#[derive(Default)]
pub struct Cell<T>(Arc<Mutex<T>>);

impl<T> Clone for Cell<T> {
    fn clone(&self) -> Self {
        Self(Arc::clone(&self.0))
    }
}

impl<T> Cell<T> {
    pub fn get(&self) -> MutexGuard<'_, T> {
        self.0.try_lock().expect("there is one thread")
    }
}

/// One direction of a connection.
#[derive(Default)]
pub struct Pipe {
    pub bytes: VecDeque<u8>,
    /// How many of them the schedule has let through.
    pub arrived: usize,
    pub is_closed: bool,
}

impl Pipe {
    pub fn let_through(&mut self, len: usize) {
        self.arrived = self.arrived.saturating_add(len).min(self.bytes.len());
    }

    pub fn take_arrived(&mut self) -> Vec<u8> {
        self.bytes.drain(..std::mem::take(&mut self.arrived)).collect()
    }

    /// What is on its way is lost.
    pub fn cut(&mut self) {
        self.bytes.truncate(self.arrived);
        self.is_closed = true;
    }
}

/// A connection, as one of its ends sees it.
#[derive(Clone, Default)]
pub struct Wire {
    pub outgoing: Cell<Pipe>,
    pub incoming: Cell<Pipe>,
}

impl Wire {
    pub fn other_end(&self) -> Self {
        Self { outgoing: self.incoming.clone(), incoming: self.outgoing.clone() }
    }

    pub fn link(&self, clock: &Cell<Now>) -> Link {
        Link::new(End { wire: self.clone(), clock: clock.clone(), waits_since: None })
    }
}

struct End {
    wire: Wire,
    clock: Cell<Now>,
    waits_since: Option<u64>,
}

impl Remote for End {
    fn send(&mut self, bytes: &[u8], _: &[OwnedFd]) -> io::Result<()> {
        let mut pipe = self.wire.outgoing.get();
        if pipe.is_closed {
            return Err(ErrorKind::BrokenPipe.into());
        }
        pipe.bytes.extend(bytes);
        Ok(())
    }

    fn receive(&mut self, buffer: &mut [u8], waits: bool) -> Poll<io::Result<usize>> {
        let (mut pipe, now) = (self.wire.incoming.get(), self.clock.get().micros);
        if pipe.arrived > 0 || pipe.is_closed && pipe.bytes.is_empty() {
            let len = buffer.len().min(pipe.arrived);
            (pipe.arrived, self.waits_since) = (pipe.arrived - len, None);
            return Poll::Ready(pipe.bytes.read_exact(&mut buffer[..len]).map(|()| len));
        }
        // A sender that only looks for requests stands still here until its socket has room again.
        let outgoing = self.wire.outgoing.get();
        let is_pending = match waits {
            true => now < *self.waits_since.get_or_insert(now) + WAIT_MICROS,
            false => outgoing.bytes.len() > 8 << 10 && !outgoing.is_closed,
        };
        if is_pending {
            return Poll::Pending;
        }
        self.waits_since = None;
        Poll::Ready(Err(ErrorKind::WouldBlock.into()))
    }
}

impl Drop for End {
    fn drop(&mut self) {
        self.wire.outgoing.get().is_closed = true;
    }
}

pub struct Shards {
    pub shared: Arc<Shared>,
    pub clock: Cell<Now>,
    pub to_wake: Cell<Vec<usize>>,
    /// A planted fault: it confirms some batches without storing them.
    pub drops_batches: bool,
}

impl Local for Shards {
    fn now(&mut self) -> Now {
        *self.clock.get()
    }

    fn sleep_until(&mut self, micros: u64) -> Poll<()> {
        if self.now().micros < micros { Poll::Pending } else { Poll::Ready(()) }
    }

    fn deliver(&mut self, shard: usize, mut delivery: Delivery) {
        if let Delivery::Batch(batch) = &mut delivery
            && self.drops_batches
            && batch.entries.len() > 20
        {
            batch.entries.clear();
        }
        if self.shared.post(shard, Message::Delivery(delivery)) {
            self.to_wake.get().push(shard);
        }
    }

    fn receipt(&mut self, receipts: &Receiver<Receipt>) -> Poll<Receipt> {
        receipts.try_recv().map_or(Poll::Pending, Poll::Ready)
    }
}

pub type File = Cell<Vec<u8>>;

impl Storage for File {
    fn read(&self, buffer: &mut [u8], offset: u64) -> io::Result<()> {
        (&self.get()[offset as usize..]).read_exact(buffer)
    }

    fn write(&self, bytes: &[u8], offset: u64) -> io::Result<()> {
        let (mut file, end) = (self.get(), offset as usize + bytes.len());
        let len = file.len().max(end);
        file.resize(len, 0);
        file[offset as usize..end].copy_from_slice(bytes);
        Ok(())
    }

    fn free(&self, offset: u64, len: usize) {
        self.get()[offset as usize..][..len].fill(0);
    }
}

/// Saves or loads on this thread, with the clock standing still.
pub struct OneWorker(pub Now);

impl Workers for OneWorker {
    fn now(&self) -> Now {
        self.0
    }

    fn pause(&self) {}

    fn run_all(&self, count: usize, job: &(dyn Fn(usize) + Sync)) {
        (0..count).for_each(job);
    }

    fn advance(&self, _: u64, _: u64) {}
}
