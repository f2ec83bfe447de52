//! `-d`: goes to the background, and tells the caller's shell whether the start succeeded.
//!
//! The working directory is kept, so that relative paths still resolve when certificates are
//! refreshed or the cache is saved.
#![allow(unsafe_code)]

use std::fs::{self, File};
use std::io::{self, PipeReader, PipeWriter, Read, Write};
use std::process;

use nix::sched::{CloneFlags, unshare};
use nix::sys::wait::{WaitStatus, waitpid};
use nix::unistd::{ForkResult, Pid, dup2_stderr, dup2_stdin, dup2_stdout, fork, setsid};

use crate::config::Failure;

pub struct Ready {
    parent: Option<PipeWriter>,
    /// `/dev/null`, unless the standard streams stay open.
    null: Option<File>,
}

impl Ready {
    pub(super) fn foreground() -> Self {
        Self { parent: None, null: None }
    }

    /// Says that the server is serving. Until then, errors still reach the terminal.
    pub fn announce(&self) {
        if let Some(null) = &self.null
            && let Err(error) = dup2_stdin(null).and(dup2_stdout(null)).and(dup2_stderr(null))
        {
            log::warn!("cannot close the standard streams: {error}");
        }
        if let Some(mut parent) = self.parent.as_ref() {
            // A parent that was killed meanwhile needs no answer.
            let _ = parent.write_all(&[0]);
        }
    }
}

/// Returns in the child only. It fails if the process has started a thread.
pub fn detach(keep_streams: bool) -> Result<Ready, Failure> {
    let detach = || -> io::Result<Ready> {
        let null = if keep_streams { None } else { open_null() };
        let (reader, writer) = io::pipe()?;
        if !is_only_thread() {
            return Err(io::Error::other("it may have several threads"));
        }
        // SAFETY: this is the only thread, and it starts none, so the child inherits no lock that another holds.
        if let ForkResult::Parent { child } = unsafe { fork() }? {
            drop(writer);
            process::exit(outcome(reader, child));
        }
        setsid()?;
        Ok(Ready { parent: Some(writer), null })
    };
    detach().map_err(|error| Failure::invalid(format!("-d cannot go to the background: {error}")))
}

/// A chroot may have no `/proc`. That `unshare` does nothing, and fails exactly if there are other threads.
fn is_only_thread() -> bool {
    fs::read_dir("/proc/self/task")
        .map_or_else(|_| unshare(CloneFlags::CLONE_VM).is_ok(), |it| it.count() == 1)
}

/// A chroot may have none. The streams then stay as they are, as memcached's do.
fn open_null() -> Option<File> {
    let null = File::options().read(true).write(true).open("/dev/null");
    null.inspect_err(|error| log::warn!("-d leaves the standard streams open: /dev/null: {error}")).ok()
}

/// The parent's exit code.
fn outcome(mut announcement: PipeReader, child: Pid) -> i32 {
    if announcement.read_exact(&mut [0]).is_ok() {
        return 0;
    }
    match waitpid(child, None) {
        Ok(WaitStatus::Exited(_, code)) if code != 0 => code,
        status => {
            log::error!("the server ended before it was ready: {status:?}");
            1
        }
    }
}
