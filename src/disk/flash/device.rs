//! One flash file: its lock, its room on the disk, and I/O that bypasses the page cache.

use std::fs::{self, File, Permissions};
use std::io;
use std::ops::Range;
use std::os::fd::{AsRawFd, OwnedFd, RawFd};
use std::os::unix::fs::{FileExt, MetadataExt, OpenOptionsExt, PermissionsExt};
use std::path::Path;
use std::thread;
use std::time::{Duration, Instant};

use nix::errno::Errno;
use nix::fcntl::{FallocateFlags, FcntlArg, OFlag, PosixFadviseAdvice, fallocate, fcntl, posix_fadvise};
use nix::sys::statvfs::statvfs;
use nix::unistd::{AccessFlags, access};

use super::label::Label;
use crate::config::{Failure, FlashFile};
use crate::store::flash::BLOCK_BYTES;
use crate::sys::mapping::Mapping;

/// How long a server that is stopping may keep the lock.
const LOCK_TIMEOUT: Duration = Duration::from_secs(2);
const LOCK_PAUSE: Duration = Duration::from_millis(2);

pub struct FlashFileHandle {
    pub wanted: FlashFile,
    /// The same for every path that leads to the file.
    pub name: String,
    file: File,
    is_direct: bool,
}

pub fn unusable(path: &Path, error: &io::Error) -> Failure {
    Failure::system(format!("cannot use {path:?} as a flash file (ext_path): {error}"))
}

/// Finds what would stop the start, without making or changing the file.
pub fn check(FlashFile { path, bytes }: &FlashFile) -> Result<(), Failure> {
    let check = || {
        let (existing, directory) = (fs::metadata(path).ok(), path.with_file_name("."));
        if existing.as_ref().is_some_and(|found| !found.is_file()) {
            return Err(io::Error::other("it is not a regular file"));
        }
        let place = if existing.is_some() { path } else { &directory };
        access(place, AccessFlags::R_OK | AccessFlags::W_OK)?;
        let system = statvfs(place)?;
        let room = system.blocks_available() * system.fragment_size()
            + existing.map_or(0, |found| found.blocks() * 512);
        // A file system without a size limit has no blocks at all.
        if system.blocks() > 0 && room < *bytes {
            let (wanted, room) = (bytes >> 20, room >> 20);
            return Err(io::Error::other(format!(
                "it is to have {wanted} MiB, and there is room for {room} MiB"
            )));
        }
        Ok(())
    };
    check().map_err(|error| unusable(path, &error))
}

impl FlashFileHandle {
    /// Creates the file if need be, but changes nothing in it: another server may be using it.
    ///
    /// `inherit` is given its `name`, and returns the descriptor of a predecessor that has it, and so has its lock.
    pub fn open(wanted: &FlashFile, inherit: impl FnOnce(&str) -> Option<OwnedFd>) -> io::Result<Self> {
        let file = File::options()
            .read(true)
            .write(true)
            .create(true)
            .truncate(false)
            .mode(0o600)
            .open(&wanted.path)?;
        let found = file.metadata()?;
        let name = format!("flash:{}:{}", found.dev(), found.ino());
        let file = inherit(&name).map_or(file, File::from);
        let is_direct = fcntl(&file, FcntlArg::F_SETFL(OFlag::O_DIRECT)).is_ok();
        if !is_direct {
            log::warn!(
                "{:?} is on a file system without direct I/O, so it passes through the page cache",
                wanted.path
            );
            _ = posix_fadvise(&file, 0, 0, PosixFadviseAdvice::POSIX_FADV_RANDOM);
        }
        Ok(Self { wanted: wanted.clone(), name, file, is_direct })
    }

    /// Takes both kinds of lock, since neither excludes the other. memcached uses that of `fcntl`.
    pub fn lock(&self) -> io::Result<()> {
        let deadline = Instant::now() + LOCK_TIMEOUT;
        let try_lock = || {
            self.file.try_lock()?;
            self.set_record_lock(libc::F_WRLCK)
        };
        loop {
            match try_lock() {
                Err(error) if error.kind() != io::ErrorKind::WouldBlock => return Err(error),
                Err(_) if Instant::now() > deadline => {
                    return Err(io::Error::other("another server is using it"));
                }
                Err(_) => thread::sleep(LOCK_PAUSE),
                Ok(()) => return Ok(()),
            }
        }
    }

    /// The lock belongs to the open file, so a successor shares it.
    fn set_record_lock(&self, kind: libc::c_int) -> io::Result<()> {
        let lock =
            libc::flock { l_type: kind as _, l_whence: libc::SEEK_SET as _, l_start: 0, l_len: 0, l_pid: 0 };
        Ok(fcntl(&self.file, FcntlArg::F_OFD_SETLK(&lock)).map(drop)?)
    }

    /// Makes the file private and of its full size.
    pub fn prepare(&self) -> io::Result<()> {
        let (found, bytes) = (self.file.metadata()?, self.wanted.bytes);
        if found.mode() & 0o777 != 0o600
            && let Err(error) = self.file.set_permissions(Permissions::from_mode(0o600))
        {
            log::warn!("cannot keep {:?} from other users: {error}", self.wanted.path);
        }
        if found.len() != bytes || found.blocks() * 512 < bytes {
            self.file.set_len(bytes)?;
            match fallocate(&self.file, FallocateFlags::empty(), 0, bytes as i64) {
                Ok(()) | Err(Errno::EOPNOTSUPP) => {}
                Err(error) => {
                    // A full disk would harm others.
                    _ = self.file.set_len(found.len().min(bytes));
                    return Err(error.into());
                }
            }
        }
        self.drop_cached_pages();
        Ok(())
    }

    pub fn release(&self) -> io::Result<()> {
        self.set_record_lock(libc::F_UNLCK)?;
        self.file.unlock()
    }

    /// Makes a range read as zeros, without writing them. The file keeps its room if the disk still has it.
    pub fn erase(&self, range: Range<u64>) -> io::Result<()> {
        let (offset, len) = (range.start as i64, (range.end - range.start) as i64);
        let punch = FallocateFlags::FALLOC_FL_PUNCH_HOLE | FallocateFlags::FALLOC_FL_KEEP_SIZE;
        fallocate(&self.file, punch, offset, len)?;
        _ = fallocate(&self.file, FallocateFlags::FALLOC_FL_KEEP_SIZE, offset, len);
        Ok(())
    }

    fn drop_cached_pages(&self) {
        _ = posix_fadvise(&self.file, 0, 0, PosixFadviseAdvice::POSIX_FADV_DONTNEED);
    }

    /// `bytes` and `offset` must be aligned to a block.
    pub fn write(&self, bytes: &[u8], offset: u64) -> io::Result<()> {
        self.file.write_all_at(bytes, offset)?;
        if !self.is_direct {
            self.sync()?;
            self.drop_cached_pages();
        }
        Ok(())
    }

    pub fn sync(&self) -> io::Result<()> {
        self.file.sync_data()
    }

    pub fn file(&self) -> &File {
        &self.file
    }

    pub fn descriptor(&self) -> RawFd {
        self.file.as_raw_fd()
    }

    /// `None` unless the file has an intact one.
    pub fn read_label(&self) -> Option<Label> {
        let read = |len: usize| {
            let mut memory = Mapping::try_new(len.next_multiple_of(BLOCK_BYTES))?;
            self.file.read_exact_at(memory.bytes_mut(), 0).ok().map(|()| memory)
        };
        let len =
            Label::len_of(read(BLOCK_BYTES)?.bytes()).filter(|&len| len as u64 <= self.wanted.bytes / 256)?;
        Label::decode(read(len)?.bytes())
    }

    pub fn write_label(&self, label: &Label) -> io::Result<()> {
        let bytes = label.encode();
        let mut memory = Mapping::new(bytes.len().next_multiple_of(BLOCK_BYTES));
        memory.bytes_mut()[..bytes.len()].copy_from_slice(&bytes);
        self.write(memory.bytes(), 0)
    }
}
