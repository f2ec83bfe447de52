//! The hash of keys, which also picks their partition.

use std::hash::Hasher;

use foldhash::SharedSeed;
use foldhash::quality::FoldHasher;

use crate::base::tenant::Tenant;

/// A key is hashed once, and each user takes its own bits:
///
/// ```text
///  63     57 56          36 35          12 11       0
/// | tag     | partition        | index table  | bucket   |
/// ```
#[derive(Clone)]
pub struct KeyHasher {
    start: u64,
    /// From one tenant's start to the next.
    step: u64,
    /// With foldhash's public constants, a client could zero a factor and so cancel `start`.
    constants: SharedSeed,
    partitions: u64,
    has_tenants: bool,
}

/// Where the hashes of one tenant's keys start.
#[derive(Clone, Copy)]
pub struct TenantSeed(u64);

impl KeyHasher {
    /// `seed` must be secret, or a client could aim its keys at one partition and one table.
    pub fn new(seed: u64, partitions: usize, has_tenants: bool) -> Self {
        let mut random = fastrand::Rng::with_seed(seed);
        Self {
            start: random.u64(..),
            constants: SharedSeed::from_u64(random.u64(..)),
            step: random.u64(..) | 1,
            partitions: partitions as u64,
            has_tenants,
        }
    }

    /// That of a stored key.
    #[inline]
    pub fn hash(&self, key: &[u8]) -> u64 {
        let (tenant, key) = if self.has_tenants { Tenant::split(key) } else { (Tenant::DEFAULT, key) };
        self.hash_from(self.seed(tenant), key)
    }

    #[inline(always)]
    pub fn seed(&self, tenant: Tenant) -> TenantSeed {
        TenantSeed(self.start ^ u64::from(tenant.0).wrapping_mul(self.step))
    }

    /// The same for a key as a client has sent it, which need not be copied behind its tag for that.
    #[inline]
    pub fn hash_from(&self, seed: TenantSeed, key: &[u8]) -> u64 {
        let mut hasher = FoldHasher::with_seed(seed.0, &self.constants);
        hasher.write(key);
        hasher.finish()
    }

    #[inline]
    pub fn partition(&self, hash: u64) -> usize {
        ((((hash >> 36) & 0x1f_ffff) * self.partitions) >> 21) as usize
    }
}
