//! The hash of keys, which also picks their partition.

use std::hash::Hasher;

use foldhash::SharedSeed;
use foldhash::quality::FoldHasher;

/// A key is hashed once, and each user takes its own bits:
///
/// ```text
///  63     57 56          36 35          12 11       0
/// | tag     | partition        | index table  | bucket   |
/// ```
#[derive(Clone)]
pub struct KeyHasher {
    start: u64,
    /// With foldhash's public constants, a client could zero a factor and so cancel `start`.
    constants: SharedSeed,
    partitions: u64,
}

impl KeyHasher {
    /// `seed` must be secret, or a client could aim its keys at one partition and one table.
    pub fn new(seed: u64, partitions: usize) -> Self {
        let mut random = fastrand::Rng::with_seed(seed);
        Self {
            start: random.u64(..),
            constants: SharedSeed::from_u64(random.u64(..)),
            partitions: partitions as u64,
        }
    }

    #[inline]
    pub fn hash(&self, key: &[u8]) -> u64 {
        let mut hasher = FoldHasher::with_seed(self.start, &self.constants);
        hasher.write(key);
        hasher.finish()
    }

    #[inline]
    pub fn partition(&self, hash: u64) -> usize {
        ((((hash >> 36) & 0x1f_ffff) * self.partitions) >> 21) as usize
    }
}
