//! Takes a shard's reads to the flash files and back: through its ring, or through the reader threads.

use std::any::Any;
use std::sync::{Arc, mpsc};

use crate::disk::flash::{Finished, FlashFiles, Readers};
use crate::shard::Shard;
use crate::sys::ring::Ring;

pub struct FlashIo {
    shard: usize,
    files: Arc<FlashFiles>,
    /// `None` if the rings do the reading.
    readers: Option<Arc<Readers>>,
    back: (mpsc::Sender<Finished>, mpsc::Receiver<Finished>),
}

impl FlashIo {
    pub fn new(shard: usize, files: &Arc<FlashFiles>, readers: Option<&Arc<Readers>>) -> Self {
        Self { shard, files: Arc::clone(files), readers: readers.cloned(), back: mpsc::channel() }
    }

    /// With a ring they start in its next `exchange`.
    pub fn submit(&mut self, shard: &mut Shard, mut ring: Option<&mut Ring>) {
        while let Some(job) = shard.pop_flash_job() {
            let (device, offset) = job.place();
            match &self.readers {
                Some(readers) => readers.submit(job, self.shard, &self.back.0),
                None => ring.as_mut().expect("epoll has readers").read(
                    self.files.device(device).descriptor(),
                    offset,
                    job,
                ),
            }
        }
    }

    pub fn collect(&mut self, shard: &mut Shard, ring: Option<&mut Ring>) {
        let Some(ring) = ring.filter(|_| self.readers.is_none()) else {
            return self
                .back
                .1
                .try_iter()
                .for_each(|(job, delivered)| shard.return_flash_job(job, delivered));
        };
        while let Some((target, delivered)) = ring.pop_read() {
            let job = (target as Box<dyn Any>).downcast().expect("only jobs are read into");
            shard.return_flash_job(job, delivered);
        }
    }
}
