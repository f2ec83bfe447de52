//! The hash of keys, which also picks their shard.

use std::hash::Hasher;

use foldhash::SharedSeed;
use foldhash::quality::FoldHasher;

/// A key is hashed once, and each user takes its own bits:
///
/// ```text
///  63     57 56          36 35          12 11       0
/// | tag     | shard        | index table  | bucket   |
/// ```
#[derive(Clone)]
pub struct KeyHasher {
    start: u64,
    /// With foldhash's public constants, a client could zero a factor and so cancel `start`.
    constants: SharedSeed,
    shards: u64,
}

impl KeyHasher {
    /// `seed` must be secret, or a client could aim its keys at one shard and one table.
    pub fn new(seed: u64, shards: usize) -> Self {
        let mut random = fastrand::Rng::with_seed(seed);
        Self { start: random.u64(..), constants: SharedSeed::from_u64(random.u64(..)), shards: shards as u64 }
    }

    #[inline]
    pub fn hash(&self, key: &[u8]) -> u64 {
        let mut hasher = FoldHasher::with_seed(self.start, &self.constants);
        hasher.write(key);
        hasher.finish()
    }

    #[inline]
    pub fn shard(&self, hash: u64) -> usize {
        ((((hash >> 36) & 0x1f_ffff) * self.shards) >> 21) as usize
    }
}
