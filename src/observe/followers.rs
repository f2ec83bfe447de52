//! The servers that fill themselves from this one, and the deleted prefixes that each has yet to hear of.
//!
//! The locks are held for a few instructions, and only by `replicate`, `delete_prefix` and `stats`.

use std::mem;
use std::sync::{Arc, Mutex, MutexGuard, Weak};

const FOLLOWERS_MAX: usize = 4;
const PREFIXES_MAX: usize = 1024;
/// One that has asked for nothing this long makes way for a new one.
const SILENCE_SECONDS_MAX: u32 = 60;

fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().expect("a panic aborts the process")
}

pub struct Follower(Mutex<State>);

struct State {
    /// `None` once some have been left out.
    prefixes: Option<Vec<Arc<[u8]>>>,
    heard_at: u32,
    /// The partitions keep their journals for as long as this exists.
    lease: Option<Arc<()>>,
}

impl Follower {
    pub fn lease(&self) -> Weak<()> {
        lock(&self.0).lease.as_ref().map_or_else(Weak::new, Arc::downgrade)
    }

    /// `None` if it must start over.
    pub fn take_prefixes(&self, second: u32) -> Option<Vec<Arc<[u8]>>> {
        let mut state = lock(&self.0);
        state.heard_at = second;
        state.prefixes.as_mut().map(mem::take)
    }
}

#[derive(Default)]
pub struct Followers(Mutex<Vec<Weak<Follower>>>);

impl Followers {
    pub fn count(&self) -> usize {
        lock(&self.0).iter().filter(|follower| follower.strong_count() > 0).count()
    }

    /// `None` if there are too many.
    pub fn open(&self, second: u32) -> Option<Arc<Follower>> {
        let mut all = lock(&self.0);
        all.retain(|follower| {
            follower.upgrade().is_some_and(|follower| {
                let mut state = lock(&follower.0);
                let is_silent = state.heard_at + SILENCE_SECONDS_MAX < second;
                if is_silent {
                    (state.prefixes, state.lease) = (None, None);
                }
                !is_silent
            })
        });
        let follower = Arc::new(Follower(Mutex::new(State {
            prefixes: Some(Vec::new()),
            heard_at: second,
            lease: Some(Arc::default()),
        })));
        (all.len() < FOLLOWERS_MAX).then(|| all.push(Arc::downgrade(&follower))).map(|()| follower)
    }

    /// Call it once no partition has a key with that prefix from before the command.
    pub fn note_deleted(&self, prefix: &Arc<[u8]>) {
        for follower in lock(&self.0).iter().filter_map(Weak::upgrade) {
            let prefixes = &mut lock(&follower.0).prefixes;
            prefixes.take_if(|prefixes| prefixes.len() == PREFIXES_MAX);
            prefixes.iter_mut().for_each(|prefixes| prefixes.push(Arc::clone(prefix)));
        }
    }
}
