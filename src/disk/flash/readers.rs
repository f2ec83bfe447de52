//! Threads that read the flash files where no ring can. Each file has its own, so one that hangs delays no other.

use std::io::{self, IoSliceMut};
use std::sync::{Arc, Mutex, mpsc};
use std::thread;

use nix::sys::uio::preadv;

use super::tier::FlashFiles;
use crate::shard::Job;
use crate::sys::ring::{CHUNKS_MAX, ReadTarget};

/// A job, and how many bytes the disk has delivered.
pub type Finished = (Box<Job>, Option<usize>);

struct QueuedRead {
    job: Box<Job>,
    shard: usize,
    back: mpsc::Sender<Finished>,
}

/// By device.
pub struct Readers(Vec<mpsc::Sender<QueuedRead>>);

impl Readers {
    /// `wake` is given the shard that a job has been sent back to.
    pub fn start(
        files: &Arc<FlashFiles>,
        threads: usize,
        wake: impl Fn(usize) + Clone + Send + 'static,
    ) -> io::Result<Self> {
        let devices = files.flash().layout().devices().iter();
        devices.map(|_| Self::start_for_device(files, threads, &wake)).collect::<io::Result<_>>().map(Self)
    }

    fn start_for_device(
        files: &Arc<FlashFiles>,
        threads: usize,
        wake: &(impl Fn(usize) + Clone + Send + 'static),
    ) -> io::Result<mpsc::Sender<QueuedRead>> {
        let (sender, receiver) = mpsc::channel();
        let receiver = Arc::new(Mutex::new(receiver));
        for _ in 0..threads {
            let (files, receiver, wake) = (Arc::clone(files), Arc::clone(&receiver), wake.clone());
            let next = move || receiver.lock().expect("a panic aborts the process").recv();
            thread::Builder::new().name("flash-read".into()).spawn(move || {
                while let Ok(QueuedRead { mut job, shard, back }) = next() {
                    let delivered = files.read(job.place(), &mut *job);
                    _ = back.send((job, delivered));
                    wake(shard);
                }
            })?;
        }
        Ok(sender)
    }

    pub fn submit(&self, job: Box<Job>, shard: usize, back: &mpsc::Sender<Finished>) {
        let (device, _) = job.place();
        self.0[device]
            .send(QueuedRead { job, shard, back: back.clone() })
            .expect("the readers outlive the shards");
    }
}

impl FlashFiles {
    /// Waits for the disk. Returns how many bytes it has delivered.
    pub fn read(&self, (device, offset): (usize, u64), target: &mut dyn ReadTarget) -> Option<usize> {
        let mut parts: Vec<_> = target.parts().take(CHUNKS_MAX).map(IoSliceMut::new).collect();
        preadv(self.device(device).file(), &mut parts, offset as i64).ok()
    }
}
