//! The life of the flash files: opened, started, and sealed for the next server.
//!
//! A *seal* is a random number in each file's label. Whoever has the items has the seal too, and starting
//! wipes it, so stubs are only ever used with the files exactly as they were left.

use std::hash::{BuildHasher, RandomState};
use std::io;
use std::ops::Range;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::sync::Arc;
use std::thread;
use std::time::{Duration, Instant};

use nix::sys::signal::{SigSet, Signal};

use super::device::{self, FlashFileHandle, unusable};
use super::label::Label;
use crate::config::{Config, Failure, FlashFile};
use crate::host::clock::Clock;
use crate::store::flash::{Flash, HUNG_MICROS, Layout};
use crate::sys::file_reads::reads_without_waiting;

/// A writer looks for an extent to reclaim this often even if nobody wakes it.
const IDLE_PAUSE: Duration = Duration::from_secs(1);
/// The same while another file has a write under way, which may turn out to hang.
const BUSY_PAUSE: Duration = Duration::from_micros(HUNG_MICROS / 4);
/// How long the last writes may take, if the next server waits for them or none needs them.
const SHORT_TIMEOUT: Duration = Duration::from_secs(1);
const SAVE_TIMEOUT: Duration = Duration::from_secs(20);

/// What carries the stubs from one server to the next.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum SealRecipient {
    /// It outlives a power cut, so the labels must too.
    SavedCache,
    /// It shares the locks, and clients are waiting for it.
    Successor,
}

pub struct FlashFiles {
    devices: Vec<FlashFileHandle>,
    flash: Arc<Flash>,
}

impl FlashFiles {
    /// Locks the files. `None` without `ext_path`. See [`FlashFileHandle::open`] for `inherit`.
    ///
    /// Call it before any thread starts.
    pub fn open(
        config: &Config,
        mut inherit: impl FnMut(&str) -> Option<OwnedFd>,
    ) -> Result<Option<Arc<Self>>, Failure> {
        if config.flash_files.is_empty() {
            return Ok(None);
        }
        // Passing `ulimit -f` is then an error of the write, not the end of the process.
        _ = SigSet::from(Signal::SIGXFSZ).thread_block();
        config.flash_files.iter().try_for_each(device::check)?;
        let open = |wanted: &FlashFile| {
            let locked =
                FlashFileHandle::open(wanted, &mut inherit).and_then(|device| device.lock().map(|()| device));
            locked.map_err(|error| unusable(&wanted.path, &error))
        };
        let devices = config.flash_files.iter().map(open).collect::<Result<Vec<_>, _>>()?;
        let sizes: Vec<_> = config.flash_files.iter().map(|file| file.bytes).collect();
        // Stubs are good only for extents of the same size, whatever -I now is.
        let resumes = config.memory_file.is_some() || config.handover.is_some();
        let earlier = resumes.then(|| earlier_layout(&devices, &sizes)).flatten();
        let layout = (earlier.or_else(|| Layout::plan(&sizes, config.item_bytes_max)))
            .ok_or_else(|| Failure::invalid("-o ext_path takes at most 256 TiB in all"))?;
        if layout.extent_bytes() + 4096 < config.item_bytes_max {
            log::warn!(
                "values over {} KiB do not fit an extent of the flash files, and will be evicted from RAM",
                layout.extent_bytes() >> 10
            );
        }
        let flash = Arc::new(Flash::new(layout, config.flash_settings, config.evictions));
        Ok(Some(Arc::new(Self { devices, flash })))
    }

    pub fn flash(&self) -> &Arc<Flash> {
        &self.flash
    }

    pub(crate) fn device(&self, number: usize) -> &FlashFileHandle {
        &self.devices[number]
    }

    fn each(&self, work: impl Fn(usize, &FlashFileHandle) -> io::Result<()>) -> Result<(), Failure> {
        let mut devices = self.devices.iter().enumerate();
        devices.try_for_each(|(number, device)| {
            work(number, device).map_err(|error| unusable(&device.wanted.path, &error))
        })
    }

    /// Whether the shards' rings can read them all without ever waiting.
    pub fn suit_rings(&self) -> bool {
        self.devices.iter().all(|device| reads_without_waiting(device.file().as_fd()))
    }

    /// For a successor, by name.
    pub fn descriptors(&self) -> impl Iterator<Item = (String, BorrowedFd<'_>)> {
        self.devices.iter().map(|device| (device.name.clone(), device.file().as_fd()))
    }

    /// Gives the files their sizes. No other server may be using them any more.
    pub fn prepare(&self) -> Result<(), Failure> {
        self.each(|_, device| device.prepare())
    }

    /// Starts to use the files. If they have this `seal`, their values stay until `Flash::end_inheritance`.
    ///
    /// `wake_shards` is called when the shards have an extent to reclaim.
    pub fn start(
        self: &Arc<Self>,
        (seal, recipient): (Option<u64>, SealRecipient),
        clock: Clock,
        wake_shards: impl Fn() + Clone + Send + 'static,
    ) -> Result<(), Failure> {
        if recipient == SealRecipient::Successor {
            self.prepare()?;
        }
        let labels = seal.and_then(|seal| self.sealed_labels(seal));
        if seal.is_some() && labels.is_none() {
            log::warn!(
                "the flash files are not as the last server left them, so the items on flash are lost"
            );
        }
        if labels.is_none() && recipient == SealRecipient::SavedCache {
            self.erase_unused(&vec![0; self.flash.layout().extents()]);
        }
        self.write_labels(0, &vec![0; self.flash.layout().extents()], recipient)?;
        let (mut sequences, mut renumbering) = (vec![0; self.flash.layout().extents()], Vec::new());
        for (label, extents) in labels.into_iter().flatten() {
            for (sequence, extent) in label.sequences.into_iter().zip(extents) {
                sequences[extent as usize] = sequence;
                renumbering.push(extent);
            }
        }
        self.flash.begin(&sequences, renumbering);
        let spawn = |number| {
            let (files, wake_shards) = (Arc::clone(self), wake_shards.clone());
            let builder = thread::Builder::new().name(format!("flash-write-{number}"));
            builder
                .spawn(move || files.write_forever(number, clock, wake_shards))
                .map(|handle| handle.thread().clone())
        };
        let writers = (0..self.devices.len()).map(spawn).collect::<io::Result<_>>();
        self.flash.devices.set_writers(
            writers.map_err(|error| Failure::system(format!("cannot start a thread: {error}")))?,
        );
        Ok(())
    }

    /// The labels of the server that left this seal, in its order, each with the extents that its file has now.
    ///
    /// `None` unless all of that server's files are here, and their extents lie where they did.
    fn sealed_labels(&self, seal: u64) -> Option<Vec<(Label, Range<u32>)>> {
        let layout = self.flash.layout();
        let read = |(number, device): (usize, &FlashFileHandle)| {
            let (label, extents) = (device.read_label()?, layout.devices()[number].clone());
            let is_ours = (label.seal, label.slot_bytes, label.blocks)
                == (seal, layout.slot_bytes(), layout.label_blocks(number));
            (is_ours && label.sequences.len() <= extents.len()).then_some((label, extents))
        };
        let mut labels: Vec<_> = self.devices.iter().enumerate().filter_map(read).collect();
        labels.sort_by_key(|(label, _)| label.device);
        labels.iter().map(|(label, _)| label.device).eq(0..labels.first()?.0.devices).then_some(labels)
    }

    fn write_forever(&self, number: usize, mut clock: Clock, wake_shards: impl Fn()) -> ! {
        let (device, mut has_failed) = (&self.devices[number], false);
        loop {
            if self.flash.plan(clock.now().micros) {
                wake_shards();
            }
            let Some((batch, offset)) = self.flash.next_write(number) else {
                thread::park_timeout(if self.flash.devices.has_queued_writes() {
                    BUSY_PAUSE
                } else {
                    IDLE_PAUSE
                });
                continue;
            };
            let (written, path) = (device.write(batch.bytes(), offset), &device.wanted.path);
            match &written {
                Err(error) if !has_failed => {
                    log::error!("cannot write to {path:?}, so it is left alone for now: {error}")
                }
                Ok(()) if has_failed => log::warn!("{path:?} takes writes again"),
                _ => {}
            }
            has_failed = written.is_err();
            self.flash.finish_write(batch, has_failed, clock.now().micros);
        }
    }

    /// Writes what is buffered, and leaves the files to whoever knows the seal that is returned. No shard may
    /// add to them any more, and the items must not be taken apart before this.
    ///
    /// If that fails, it is a seal that no file has.
    pub fn seal(&self, recipient: SealRecipient) -> u64 {
        self.try_seal(recipient).unwrap_or_else(|failure| {
            log::error!("the items on flash are lost: {}", failure.message);
            u64::MAX
        })
    }

    /// For a stop after which no server will have the items. No shard may add to the files any more.
    pub fn discard(&self) {
        match self.close(SHORT_TIMEOUT) {
            Ok(()) => self.erase_unused(&vec![0; self.flash.layout().extents()]),
            Err(failure) => log::warn!("old values stay on flash: {}", failure.message),
        }
    }

    fn close(&self, timeout: Duration) -> Result<(), Failure> {
        self.flash.close();
        let deadline = Instant::now() + timeout;
        while self.flash.devices.has_queued_writes() {
            if Instant::now() > deadline {
                return Err(Failure::system("the flash files do not take their last writes"));
            }
            thread::sleep(Duration::from_micros(200));
        }
        Ok(())
    }

    /// Erases all of each extent but for its first `used_bytes`.
    fn erase_unused(&self, used_bytes: &[usize]) {
        let layout = self.flash.layout();
        for (device, extents) in self.devices.iter().zip(layout.devices()) {
            let mut unused: Vec<Range<u64>> = Vec::new();
            for extent in extents.clone() {
                let (_, offset) = layout.place(layout.address(extent, 0));
                let range =
                    offset + used_bytes[extent as usize] as u64..offset + layout.extent_bytes() as u64;
                match unused.last_mut() {
                    Some(last) if last.end == range.start => last.end = range.end,
                    _ => unused.push(range),
                }
            }
            // A file's size need not be a multiple of a slot, and an earlier server may have used the rest.
            unused.last_mut().into_iter().for_each(|last| last.end = device.wanted.bytes);
            unused.retain(|range| !range.is_empty());
            if let Err(error) = unused.into_iter().try_for_each(|range| device.erase(range)) {
                log::warn!("old values stay in {:?}, which cannot be erased: {error}", device.wanted.path);
            }
        }
    }

    fn try_seal(&self, recipient: SealRecipient) -> Result<u64, Failure> {
        self.close(if recipient == SealRecipient::SavedCache { SAVE_TIMEOUT } else { SHORT_TIMEOUT })?;
        // Clients are waiting for a successor, which erases them when it stops.
        if recipient == SealRecipient::SavedCache {
            self.erase_unused(&self.flash.used_bytes());
        }
        let seal = RandomState::new().hash_one("seal").max(1);
        self.write_labels(seal, &self.flash.sequences(), recipient)?;
        if recipient == SealRecipient::SavedCache {
            self.each(|_, device| device.release())?;
        }
        Ok(seal)
    }

    fn write_labels(&self, seal: u64, sequences: &[u64], recipient: SealRecipient) -> Result<(), Failure> {
        let layout = self.flash.layout();
        self.each(|number, device| {
            let extents = &layout.devices()[number];
            device.write_label(&Label {
                device: number as u32,
                devices: self.devices.len() as u32,
                file_bytes: device.wanted.bytes,
                slot_bytes: layout.slot_bytes(),
                seal,
                blocks: layout.label_blocks(number),
                sequences: sequences[extents.start as usize..extents.end as usize].to_vec(),
            })?;
            if recipient == SealRecipient::SavedCache { device.sync() } else { Ok(()) }
        })
    }
}

/// One that leaves the extents of an earlier server where they are. `None` if no file has any, or one has shrunk.
fn earlier_layout(devices: &[FlashFileHandle], sizes: &[u64]) -> Option<Layout> {
    let labels: Vec<_> =
        devices.iter().enumerate().filter_map(|(number, it)| Some((number, it.read_label()?))).collect();
    let slot_bytes = labels.first()?.1.slot_bytes;
    let mut layout = Layout::new(sizes, slot_bytes)?;
    for (number, label) in labels.into_iter().filter(|(_, label)| label.slot_bytes == slot_bytes) {
        if label.file_bytes > sizes[number] || !label.has_room_for(layout.devices()[number].len()) {
            return None;
        }
        layout.shorten_label(number, label.blocks);
    }
    Some(layout)
}
