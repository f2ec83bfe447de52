//! The names that a saved cache goes by, and the lock that gives them to one server at a time.
//!
//! ```text
//! FILE.saving -> FILE -> FILE.loading -> removed, or FILE.damaged
//! ```
//!
//! Only a complete cache that no server has served from is ever called `FILE`.

use std::fs::{self, File, OpenOptions, TryLockError};
use std::io::{self, ErrorKind};
use std::os::unix::fs::{FileExt, MetadataExt, OpenOptionsExt};
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};
use std::{iter, thread};

use nix::fcntl::{FallocateFlags, fallocate};
use nix::sys::signal::{SigSet, Signal};
use nix::sys::statvfs::fstatvfs;

use crate::config::Failure;
use crate::transfer::formats::saved::Damage;
use crate::transfer::link::Storage;

/// How long a server that has just been signalled may take to say that it is stopping.
const SERVING_TIMEOUT: Duration = Duration::from_secs(2);
const LOCK_PAUSE: Duration = Duration::from_millis(10);

pub struct MemoryFile {
    pub(super) path: PathBuf,
    pub(super) saving: PathBuf,
    pub(super) loading: PathBuf,
    directory: File,
    /// One byte long while its holder serves, and otherwise empty. A length needs no disk space.
    lock: File,
    /// With a predecessor. A `FILE` can then only be what that has just saved, in place of a handover.
    is_shared: bool,
}

impl MemoryFile {
    /// Waits for a predecessor to finish saving, and checks that a save could be written.
    ///
    /// Call it before any thread starts, as the user that will save. `shared_lock` is that of a server
    /// which this one is to take over from: if it is for the same file, both hold it meanwhile.
    pub fn claim(path: &Path, shared_lock: Option<File>) -> Result<Self, Failure> {
        let claim = || -> io::Result<Self> {
            // Passing `ulimit -f` is then an error of the write, not the end of the process.
            SigSet::from(Signal::SIGXFSZ).thread_block()?;
            let names_directory = path.file_name().is_none() || path.to_string_lossy().ends_with('/');
            if names_directory || fs::symlink_metadata(path).is_ok_and(|found| !found.is_file()) {
                return Err(io::Error::other("it is not a regular file"));
            }
            let mut file = Self {
                path: path.to_owned(),
                saving: path.with_added_extension("saving"),
                loading: path.with_added_extension("loading"),
                directory: File::open(path.with_file_name("."))?,
                lock: private().create(true).open(path.with_added_extension("lock"))?,
                is_shared: false,
            };
            let identity = |lock: &File| lock.metadata().ok().map(|found| (found.dev(), found.ino()));
            if let Some(lock) = shared_lock.filter(|lock| identity(lock) == identity(&file.lock)) {
                // Its holder has checked the rest, and may yet be told to save.
                (file.lock, file.is_shared) = (lock, true);
                return Ok(file);
            }
            file.take_lock()?;
            file.remove_leftovers()?;
            file.create_draft()?;
            fs::remove_file(&file.saving)?;
            file.directory.sync_all()?;
            Ok(file)
        };
        claim().map_err(|error| unusable(path, &error))
    }

    fn take_lock(&self) -> io::Result<()> {
        let (mut deadline, mut has_logged) = (Instant::now() + SERVING_TIMEOUT, false);
        loop {
            match self.lock.try_lock() {
                Ok(()) => return self.lock.set_len(0),
                Err(TryLockError::Error(error)) => return Err(error),
                Err(TryLockError::WouldBlock) => {}
            }
            if self.lock.metadata()?.len() == 0 {
                deadline = Instant::now() + SERVING_TIMEOUT;
                if !has_logged {
                    log::info!("waiting for another server to finish with {:?}", self.path);
                    has_logged = true;
                }
            } else if Instant::now() > deadline {
                return Err(io::Error::other("another server is using it"));
            }
            thread::sleep(LOCK_PAUSE);
        }
    }

    fn remove_leftovers(&self) -> io::Result<()> {
        for leftover in [&self.saving, &self.loading] {
            match fs::remove_file(leftover) {
                Ok(()) => log::warn!("removed {leftover:?}, which an interrupted server left behind"),
                Err(error) if error.kind() == ErrorKind::NotFound => {}
                Err(error) => return Err(error),
            }
        }
        Ok(())
    }

    pub fn lock(&self) -> &File {
        &self.lock
    }

    /// For a server that gets its items elsewhere: no later start may find older ones.
    pub fn discard_saved(&self) -> io::Result<()> {
        if self.is_shared {
            return Ok(());
        }
        match fs::remove_file(&self.path) {
            Err(error) if error.kind() == ErrorKind::NotFound => Ok(()),
            removed => removed.and_then(|()| self.directory.sync_all()),
        }
    }

    /// Only warns: the cache may never fill, and space may be freed before it is saved.
    ///
    /// Call it after the load, when it is known whether the old file has given its room back.
    pub fn check_space(&self, memory_bytes: usize) {
        let Ok(system) = fstatvfs(&self.directory) else { return };
        let room_bytes = system.blocks_available() * system.fragment_size();
        // A file system without a size limit has no blocks at all.
        if system.blocks() > 0 && room_bytes < memory_bytes as u64 {
            log::warn!(
                "{:?} has room for {} MiB, too little to save a cache that fills -m {}",
                self.path,
                room_bytes >> 20,
                memory_bytes >> 20
            );
        }
    }

    /// Tells a successor whether to give up, or to wait for the lock.
    pub fn set_serving(&self, is_serving: bool) {
        if let Err(error) = self.lock.set_len(is_serving.into()) {
            log::warn!("cannot update the lock of {:?}: {error}", self.path);
        }
    }

    pub(super) fn create_draft(&self) -> io::Result<SavedFile> {
        Ok(SavedFile { file: private().create_new(true).open(&self.saving)?, frees_blocks: false })
    }

    pub(super) fn open_saved(&self) -> io::Result<Option<File>> {
        match private().read(true).open(&self.path) {
            Err(error) if error.kind() == ErrorKind::NotFound => Ok(None),
            opened => opened.map(Some),
        }
    }

    /// Renames in a way that a power cut does not undo.
    pub(super) fn rename(&self, from: &Path, to: &Path) -> io::Result<()> {
        fs::rename(from, to)?;
        self.directory.sync_all()
    }

    /// Moves `from` to the first of `FILE.damaged`, `FILE.damaged.1` and so on that is free.
    pub(super) fn set_aside(&self, from: &Path, damage: &Damage) -> io::Result<()> {
        self.set_aside_after("starting empty", from, damage)
    }

    /// The same, with what has come of the damage.
    pub(super) fn set_aside_after(&self, outcome: &str, from: &Path, damage: &Damage) -> io::Result<()> {
        let first = self.path.with_added_extension("damaged");
        let numbered = (1_u64..).map(|number| first.with_added_extension(number.to_string()));
        let mut names = iter::once(first.clone()).chain(numbered);
        let free = names.find(|name| fs::symlink_metadata(name).is_err()).expect("endless names");
        log::warn!("{outcome}, and setting {:?} aside as {free:?}: {damage}", self.path);
        self.rename(from, &free)
    }
}

pub(super) struct SavedFile {
    pub file: File,
    pub frees_blocks: bool,
}

impl Storage for SavedFile {
    fn read(&self, buffer: &mut [u8], offset: u64) -> io::Result<()> {
        self.file.read_exact_at(buffer, offset)
    }

    fn write(&self, bytes: &[u8], offset: u64) -> io::Result<()> {
        self.file.write_all_at(bytes, offset)
    }

    /// On tmpfs the file is memory too. Where holes are not supported, it goes at the end.
    fn free(&self, offset: u64, len: usize) {
        if self.frees_blocks {
            let hole = FallocateFlags::FALLOC_FL_PUNCH_HOLE | FallocateFlags::FALLOC_FL_KEEP_SIZE;
            _ = fallocate(&self.file, hole, offset.cast_signed(), len as i64);
        }
    }
}

fn private() -> OpenOptions {
    let mut options = File::options();
    options.write(true).mode(0o600).custom_flags(libc::O_NOFOLLOW);
    options
}

pub(super) fn unusable(path: &Path, error: &io::Error) -> Failure {
    Failure::system(format!("cannot use {path:?} as the memory file (-e): {error}"))
}
