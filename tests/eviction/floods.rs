//! Values that nobody reads do not push out small items that were read.

use std::ops::Range;

use fastrand::Rng;

use crate::cache::{Cache, MIB, Stores};
use crate::retention::{LIMIT, OTHER_IDS, count_hits, favour_protected, late_misses, set_all};

const SESSION_IDS: u64 = 1 << 50;
const FLOOD_IDS: u64 = 1 << 51;
const MB: usize = 1_000_000;

/// Sessions are stored and read, and then a batch job writes.
#[derive(Clone, Copy, Debug)]
struct Case {
    shards: usize,
    before: Before,
    sessions: u64,
    session_bytes: usize,
    reads: Reads,
    value_bytes: usize,
    flood_bytes: usize,
    job: Job,
}

#[derive(Clone, Copy, Debug)]
enum Before {
    Empty,
    FullOfUnread,
    ShortProbation,
    LongProbation,
}

#[derive(Clone, Copy, Debug)]
enum Reads {
    Later(usize),
    AtOnce(usize),
    ThenRewritten,
    /// A miss, and once they have been stored a hit.
    Through,
}

#[derive(Clone, Copy, Debug)]
enum Job {
    Writes,
    LooksFirst,
    WritesTwice,
    /// Over keys that hold this many bytes.
    GoesRound(usize),
    /// With so many other requests for each of its own.
    AmidTraffic(usize),
}

const USUAL: Case = Case {
    shards: 2,
    before: Before::Empty,
    sessions: 50_000,
    session_bytes: 200,
    reads: Reads::Later(2),
    value_bytes: 50_000,
    flood_bytes: 300 * MB,
    job: Job::Writes,
};

impl Case {
    fn ids(&self) -> Range<u64> {
        SESSION_IDS..SESSION_IDS + self.sessions
    }

    fn store_sessions(&self) -> Stores {
        let mut stores = Stores::new(LIMIT, self.shards, 8);
        match self.before {
            Before::Empty => {}
            Before::FullOfUnread => set_all(&mut stores, 0..10_000, 10_000),
            Before::ShortProbation => favour_protected(&mut stores, 20_000),
            Before::LongProbation => _ = late_misses(&mut stores, 20_000, 50 * MIB..51 * MIB, true),
        }
        for id in self.ids() {
            if let Reads::Through = self.reads {
                assert!(!stores.get(id));
            }
            stores.set(id, self.session_bytes);
            if let Reads::AtOnce(times) = self.reads {
                (0..times).for_each(|_| assert!(stores.get(id)));
            }
        }
        stores.wait(2_000_000);
        match self.reads {
            Reads::AtOnce(_) => {}
            Reads::Later(times) => (0..times).for_each(|_| _ = count_hits(&mut stores, self.ids())),
            Reads::Through => _ = count_hits(&mut stores, self.ids()),
            Reads::ThenRewritten => {
                count_hits(&mut stores, self.ids());
                set_all(&mut stores, self.ids(), self.session_bytes + 8);
            }
        }
        stores
    }

    fn flood(&self, stores: &mut Stores) {
        let mut rng = Rng::with_seed(1);
        for number in 0..self.flood_bytes / self.value_bytes {
            let mut id = FLOOD_IDS + number as u64;
            match self.job {
                Job::Writes => {}
                Job::LooksFirst => assert!(!stores.get(id)),
                Job::WritesTwice => stores.set(id - 20, self.value_bytes),
                Job::GoesRound(bytes) => id = FLOOD_IDS + (number % (bytes / self.value_bytes)) as u64,
                Job::AmidTraffic(requests) => {
                    for other in (0..requests).map(|_| OTHER_IDS + 1e5_f64.powf(rng.f64()) as u64) {
                        if !stores.get(other) {
                            stores.set(other, 200);
                        }
                    }
                }
            }
            stores.set(id, self.value_bytes);
        }
    }

    fn share_kept(&self) -> f64 {
        let mut stores = self.store_sessions();
        self.flood(&mut stores);
        count_hits(&mut stores, self.ids()) as f64 / self.sessions as f64
    }
}

fn assert_kept(cases: impl IntoIterator<Item = Case>) {
    let shares = cases.into_iter().map(|case| (case.share_kept(), case));
    let losses: Vec<_> = shares.filter(|kept| kept.0 < 0.9).collect();
    assert!(losses.is_empty(), "{losses:.3?}");
}

#[test]
fn sessions_outlast_a_flood_however_they_were_read() {
    let reads = [Reads::Later(1), Reads::Later(2), Reads::AtOnce(1), Reads::AtOnce(2), Reads::ThenRewritten];
    assert_kept([1, 2, 16].into_iter().flat_map(|shards| reads.map(|reads| Case { shards, reads, ..USUAL })));
}

#[test]
fn sessions_outlast_a_flood_whatever_the_cache_held() {
    let pasts = [Before::FullOfUnread, Before::ShortProbation, Before::LongProbation];
    let reads = [Reads::Later(1), Reads::AtOnce(2)];
    let case = |before, reads| Case { before, reads, sessions: 5_000, ..USUAL };
    assert_kept(pasts.into_iter().flat_map(|before| reads.map(|reads| case(before, reads))));
}

#[test]
fn sessions_outlast_floods_of_any_size() {
    assert_kept([
        Case { value_bytes: 200, ..USUAL },
        Case { value_bytes: 2_000, shards: 16, reads: Reads::AtOnce(1), ..USUAL },
        Case { value_bytes: 1_000_000, ..USUAL },
        Case { value_bytes: 1_000_000, shards: 16, reads: Reads::Later(1), ..USUAL },
        Case { value_bytes: 1_000_000, shards: 64, reads: Reads::AtOnce(1), ..USUAL },
        Case { value_bytes: 500_000, job: Job::AmidTraffic(200), ..USUAL },
        Case { flood_bytes: 70 * MB, reads: Reads::AtOnce(1), ..USUAL },
        Case { flood_bytes: 5_000 * MB, ..USUAL },
        Case { sessions: 200_000, reads: Reads::Through, ..USUAL },
        Case { sessions: 4_000, session_bytes: 5_000, ..USUAL },
    ]);
}

#[test]
fn sessions_outlast_any_kind_of_job() {
    let jobs = [
        Job::LooksFirst,
        Job::WritesTwice,
        Job::GoesRound(60 * MB),
        Job::GoesRound(100 * MB),
        Job::AmidTraffic(10),
        Job::AmidTraffic(200),
    ];
    let reads = [Reads::Later(2), Reads::AtOnce(1)];
    assert_kept(jobs.into_iter().flat_map(|job| reads.map(|reads| Case { job, reads, ..USUAL })));
}

#[test]
fn abandoned_sessions_leave_once_new_values_are_read() {
    let mut stores = USUAL.store_sessions();
    USUAL.flood(&mut stores);
    for id in 0..(4 * LIMIT / USUAL.value_bytes) as u64 {
        stores.set(id, USUAL.value_bytes);
        assert!(stores.get(id));
    }
    assert_eq!(count_hits(&mut stores, USUAL.ids()), 0);
}

#[test]
fn huge_values_that_are_read_are_no_flood() {
    let mut stores = Case { shards: 16, sessions: 200_000, ..USUAL }.store_sessions();
    let misses = late_misses(&mut stores, 1_000_000, 20 * MIB..20 * MIB + 1, false);
    assert!(misses <= 0.03, "{misses}");
}

#[test]
fn an_endless_flood_wears_abandoned_items_down() {
    let mut stores = Stores::new(2 * MIB, 1, 9);
    set_all(&mut stores, 0..500, 1_000);
    assert_eq!(count_hits(&mut stores, 0..500), 500);
    set_all(&mut stores, FLOOD_IDS..FLOOD_IDS + 600_000, 1_000);
    let kept = count_hits(&mut stores, 0..500);
    assert!(kept < 50, "{kept}");
}
