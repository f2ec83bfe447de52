//! The time that a test gives its servers, so that it need not wait for any.

use std::fs::Permissions;
use std::os::unix::fs::PermissionsExt;
use std::process::Command;
use std::thread;
use std::time::{Duration, UNIX_EPOCH};

use shardcached::sys::test_clock::{TestClock, VARIABLE};
use tempfile::NamedTempFile;

/// Runs like the real clock, and can be moved ahead. Any number of servers can share one.
pub struct Clock {
    file: NamedTempFile,
    shared: TestClock,
}

impl Clock {
    pub fn new() -> Self {
        let file = NamedTempFile::new().expect("a file for the clock");
        // The server may become another user.
        file.as_file().set_permissions(Permissions::from_mode(0o666)).expect("a file of ours");
        Self { shared: TestClock::open(file.path()).expect("a shared clock"), file }
    }

    /// One whose seconds pass only by `advance`, so that no item ages because the host is busy.
    pub fn held() -> Self {
        let clock = Self::new();
        clock.shared.hold_at(clock.unix_time());
        clock
    }

    pub fn give_to<'a>(&self, command: &'a mut Command) -> &'a mut Command {
        command.env(VARIABLE, self.file.path())
    }

    /// A shard sees the new time at its next turn. A release build has only the real time, so there this waits.
    pub fn advance(&self, time: Duration) {
        if self.shared.has_reader() { self.shared.advance(time) } else { thread::sleep(time) }
    }

    pub fn unix_time(&self) -> u32 {
        let running = || (UNIX_EPOCH.elapsed().expect("a date") + self.shared.lead()).as_secs() as u32;
        self.shared.held_second().filter(|_| self.shared.has_reader()).unwrap_or_else(running)
    }
}
