//! A clock that a test moves, and that the servers it starts read, through a small shared file.
//!
//! Only a debug build looks for that file. A release build has none of this.

use std::fs::File;
use std::path::Path;
use std::sync::LazyLock;
use std::sync::atomic::Ordering::SeqCst;
use std::time::Duration;
use std::{env, io};

use super::mapping::AtomicWords;

/// The environment variable that names the file.
pub const VARIABLE: &str = "SHARDCACHED_TEST_CLOCK";

const LEAD_MICROS: usize = 0;
/// A Unix time, or zero while the seconds run.
const HELD_SECOND: usize = 1;
const HAS_READER: usize = 2;
const WORDS: usize = 3;

pub struct TestClock(AtomicWords);

impl TestClock {
    /// An empty file is a clock that shows the real time.
    pub fn open(path: &Path) -> io::Result<Self> {
        AtomicWords::in_file(&File::options().read(true).write(true).open(path)?, WORDS).map(Self)
    }

    /// The one that this process was started with.
    #[inline(always)]
    pub fn of_process() -> Option<&'static Self> {
        static CLOCK: LazyLock<Option<TestClock>> = LazyLock::new(|| {
            let clock = TestClock::open(env::var_os(VARIABLE)?.as_ref()).expect("the test clock's file");
            clock.0[HAS_READER].store(1, SeqCst);
            Some(clock)
        });
        if cfg!(debug_assertions) { CLOCK.as_ref() } else { None }
    }

    pub fn has_reader(&self) -> bool {
        self.0[HAS_READER].load(SeqCst) != 0
    }

    /// How far it is ahead of the real clocks.
    pub fn lead(&self) -> Duration {
        Duration::from_micros(self.0[LEAD_MICROS].load(SeqCst))
    }

    pub fn advance(&self, time: Duration) {
        self.0[LEAD_MICROS].fetch_add(time.as_micros() as u64, SeqCst);
    }

    /// From now on only `advance` changes the second. Timers, which count microseconds, still run.
    pub fn hold_at(&self, unix_second: u32) {
        self.0[HELD_SECOND].store(unix_second.into(), SeqCst);
    }

    pub fn held_second(&self) -> Option<u32> {
        let second = self.0[HELD_SECOND].load(SeqCst);
        (second != 0).then(|| (second + self.lead().as_secs()) as u32)
    }
}
