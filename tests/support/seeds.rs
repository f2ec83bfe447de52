//! Spreads a simulation's seeds over the cores.

use std::ops::Range;
use std::sync::Mutex;
use std::thread;

/// The results are in no particular order.
pub fn run_each<T: Send>(seeds: Range<u64>, run: impl Fn(u64) -> T + Sync) -> Vec<T> {
    let seeds = Mutex::new(seeds);
    let next_seed = || seeds.lock().unwrap().next();
    let run_some = || std::iter::from_fn(next_seed).map(&run).collect::<Vec<_>>();
    thread::scope(|scope| {
        let cores = thread::available_parallelism().map_or(1, usize::from);
        let threads: Vec<_> = (0..cores).map(|_| scope.spawn(run_some)).collect();
        threads.into_iter().flat_map(|thread| thread.join().expect("a seed failed")).collect()
    })
}
