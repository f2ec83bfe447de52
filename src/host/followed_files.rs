//! Notices when files have changed, and when whoever writes them has finished.
//!
//! It looks up each path anew every time, so a file may be rewritten, renamed into place, or reached through
//! a link that is swapped, as Kubernetes does.

use std::fs;
use std::io::ErrorKind;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::time::Duration;

pub const CHECK_INTERVAL: Duration = Duration::from_millis(250);
/// `slow-command > file` leaves the file empty for a while.
const CHECKS_WHILE_EMPTY: u32 = 20;
/// A failure may have a cause that the file does not show.
const CHECKS_BEFORE_RETRY: u32 = 240;

#[derive(Clone, Copy, PartialEq, Eq)]
enum Stamp {
    File {
        device: u64,
        inode: u64,
        len: u64,
        changed: (i64, i64),
    },
    /// Such as a pipe, which can be read only once.
    Special,
    Unreachable(ErrorKind),
}

impl Stamp {
    fn of(path: &Path) -> Self {
        match fs::metadata(path) {
            Ok(it) if it.is_file() => Self::File {
                device: it.dev(),
                inode: it.ino(),
                len: it.len(),
                changed: (it.ctime(), it.ctime_nsec()),
            },
            Ok(it) if it.is_dir() => Self::Unreachable(ErrorKind::IsADirectory),
            Ok(_) => Self::Special,
            Err(error) => Self::Unreachable(error.kind()),
        }
    }
}

/// Files that are read together.
pub struct FollowedFiles {
    paths: Vec<PathBuf>,
    when_read: Vec<Stamp>,
    when_checked: Vec<Stamp>,
    /// One that was special from the start, as with `-Y <(command)`.
    read_once: Option<PathBuf>,
    /// Since the last change or read.
    quiet_checks: u32,
}

impl FollowedFiles {
    /// Call it before they are first read.
    pub fn new(paths: Vec<PathBuf>) -> Self {
        let stamps: Vec<_> = paths.iter().map(|path| Stamp::of(path)).collect();
        let read_once =
            stamps.iter().position(|stamp| *stamp == Stamp::Special).map(|index| paths[index].clone());
        Self { paths, read_once, when_read: stamps.clone(), when_checked: stamps, quiet_checks: 0 }
    }

    pub fn first_path(&self) -> &Path {
        &self.paths[0]
    }

    fn stamps(&self) -> Vec<Stamp> {
        self.paths.iter().map(|path| Stamp::of(path)).collect()
    }

    /// Call it after the change of user. A file that only root can reach has not changed for that.
    pub fn note_lost_access(&mut self) {
        const DENIED: Stamp = Stamp::Unreachable(ErrorKind::PermissionDenied);
        for (path, stamp) in self.paths.iter().zip(&mut self.when_read) {
            if Stamp::of(path) == DENIED {
                log::warn!("changes to {path:?} will need a restart: the server's user cannot reach it");
                *stamp = DENIED;
            }
        }
    }

    /// Call it once in each `CHECK_INTERVAL`. True if they should be read again.
    pub fn check(&mut self, has_failed: bool) -> bool {
        let stamps = self.stamps();
        self.quiet_checks = if stamps == self.when_checked { self.quiet_checks.saturating_add(1) } else { 0 };
        self.when_checked = stamps;
        let is_empty = self.when_checked.iter().any(|stamp| matches!(stamp, Stamp::File { len: 0, .. }));
        match self.when_checked == self.when_read {
            true => has_failed && self.quiet_checks >= CHECKS_BEFORE_RETRY,
            false => self.quiet_checks >= if is_empty { CHECKS_WHILE_EMPTY } else { 1 },
        }
    }

    /// Call it to have them read as they are now, without waiting for their writer.
    pub fn take_as_finished(&mut self) {
        self.when_checked = self.stamps();
    }

    /// `None` if there is nothing to read, or if they have changed since the last look, so that `read` may
    /// have seen half of one.
    pub fn read<T>(&mut self, read: impl FnOnce() -> Result<T, String>) -> Option<Result<T, String>> {
        if let Some(path) = &self.read_once {
            log::warn!("not reloading {:?}: {path:?} is no regular file", self.first_path());
            self.when_read.clone_from(&self.when_checked);
            return None;
        }
        let outcome = match self.when_checked.iter().position(|stamp| *stamp == Stamp::Special) {
            Some(index) => Err(format!("{:?} is no regular file", self.paths[index])),
            None => read(),
        };
        (self.stamps() == self.when_checked).then(|| {
            (self.when_read, self.quiet_checks) = (self.when_checked.clone(), 0);
            outcome
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_file_is_read_only_once_its_writer_has_paused() {
        let file = tempfile::NamedTempFile::new().unwrap();
        let write = |content: &str| fs::write(&file, content).unwrap();
        write("old");
        let mut files = FollowedFiles::new(vec![file.path().into()]);
        assert!(!files.check(false));
        write("");
        assert!((0..CHECKS_WHILE_EMPTY).all(|_| !files.check(false)) && files.check(false));
        write("half");
        assert!(!files.check(false) && files.check(false));
        let racing = || {
            write("half and more");
            Ok(())
        };
        assert_eq!(files.read(racing), None);
        assert!(!files.check(false) && files.check(false));
        assert_eq!(files.read(|| Ok(())), Some(Ok(())));
        assert!((1..CHECKS_BEFORE_RETRY).all(|_| !files.check(true)) && files.check(true));
        assert!(!files.check(false));
    }
}
