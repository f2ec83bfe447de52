//! The values that one stay has copied out of a partition, and what has become of them outside.

use std::ops::Range;
use std::sync::Arc;

use super::codec::Dictionary;
use super::dictionaries::{Treatment, Treatments};
use super::kinds::KINDS_PER_TENANT;
use crate::base::tenant::Tenant;
use crate::store::log::Address;

/// A stay copies out no more values once it has this many, or this many bytes of them.
const VALUES_MAX: usize = 24;
const BYTES_MAX: usize = 16 << 10;

pub(super) struct Candidate {
    pub address: Address,
    pub hash: u64,
    pub kind: usize,
    pub plain: Range<usize>,
    /// `None` unless it has been compressed and has shrunk.
    pub content: Option<Range<usize>>,
}

/// What to put back in the place of a value, if that is still `plain`.
pub struct Replacement<'a> {
    pub address: Address,
    pub hash: u64,
    pub plain: &'a [u8],
    /// `None` if it does not compress.
    pub compressed: Option<(&'a Arc<Dictionary>, &'a [u8])>,
}

#[derive(Default)]
pub struct Batch {
    pub(super) treatments: Treatments,
    pub(super) candidates: Vec<Candidate>,
    pub(super) plain: Vec<u8>,
    pub(super) contents: Vec<u8>,
    pub(super) scanned_bytes: usize,
}

impl Batch {
    /// That of the flushes in which its dictionaries were learnt.
    pub fn generation(&self) -> u32 {
        self.treatments.generation
    }

    /// It rises whenever values that were passed over may now compress.
    pub fn readied(&self) -> u64 {
        self.treatments.readied
    }

    /// The kinds that a tenant's values may be of, unless the tenant has been flushed in between. Without tenants
    /// they are all.
    #[inline]
    pub fn kinds(&self, tenant: Option<(Tenant, u32)>) -> Option<Range<usize>> {
        let Some((tenant, generation)) = tenant else { return Some(0..self.treatments.each.len()) };
        let first = tenant.index() * KINDS_PER_TENANT;
        (self.treatments.tenant_generations.get(tenant.index()) == Some(&generation))
            .then_some(first..first + KINDS_PER_TENANT)
    }

    pub fn has_dictionaries(&self) -> bool {
        self.treatments.each.iter().any(|treatment| matches!(treatment, Treatment::Compress(..)))
    }

    #[inline]
    pub fn wants(&self, kind: usize) -> bool {
        !matches!(self.treatments.each[kind], Treatment::Skip)
    }

    pub fn is_empty(&self) -> bool {
        self.candidates.is_empty()
    }

    pub fn is_full(&self) -> bool {
        self.candidates.len() >= VALUES_MAX || self.plain.len() >= BYTES_MAX
    }

    pub fn note_scanned(&mut self, bytes: usize) {
        self.scanned_bytes += bytes;
    }

    pub fn push<'a>(
        &mut self,
        (address, hash): (Address, u64),
        kind: usize,
        value: impl Iterator<Item = &'a [u8]>,
    ) {
        let start = self.plain.len();
        value.for_each(|part| self.plain.extend_from_slice(part));
        self.candidates.push(Candidate {
            address,
            hash,
            kind,
            plain: start..self.plain.len(),
            content: None,
        });
    }

    /// One for each value that has been tried.
    pub fn replacements(&self) -> impl Iterator<Item = Replacement<'_>> {
        self.candidates.iter().filter_map(|Candidate { address, hash, kind, plain, content }| {
            let Treatment::Compress(encoder, _) = &self.treatments.each[*kind] else { return None };
            let compressed = content.clone().map(|content| (encoder.dictionary(), &self.contents[content]));
            Some(Replacement {
                address: *address,
                hash: *hash,
                plain: &self.plain[plain.clone()],
                compressed,
            })
        })
    }

    pub(super) fn clear(&mut self) {
        self.candidates.clear();
        self.plain.clear();
        self.contents.clear();
    }
}
