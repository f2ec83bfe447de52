//! Keys and values made from a number, so that any reply can be checked without keeping a copy.

use std::sync::LazyLock;

pub const KEY_BYTES: usize = 16;
pub const VALUE_BYTES_MAX: usize = 1_000_000;
const NOISE_OFFSETS: usize = 4093;

static NOISE: LazyLock<Vec<u8>> = LazyLock::new(|| {
    let mut noise = vec![0; VALUE_BYTES_MAX + NOISE_OFFSETS];
    fastrand::Rng::with_seed(1).fill(&mut noise);
    noise
});

pub fn key(mut id: u64) -> [u8; KEY_BYTES] {
    let mut key = *b"key:000000000000";
    for digit in key[4..].iter_mut().rev() {
        *digit += (id % 10) as u8;
        id /= 10;
    }
    key
}

/// Appends `size` bytes: `id` itself, then noise that depends on it. No two values have anything in common
/// that a dictionary could learn.
pub fn push_value(out: &mut Vec<u8>, id: u64, size: usize) {
    let head = size.min(8);
    out.extend_from_slice(&id.to_le_bytes()[..head]);
    out.extend_from_slice(&NOISE[id as usize % NOISE_OFFSETS..][..size - head]);
    let (start, mask) = (out.len() - (size - head), fastrand::Rng::with_seed(id).u64(..));
    for word in out[start..].as_chunks_mut().0 {
        *word = (u64::from_le_bytes(*word) ^ mask).to_le_bytes();
    }
}

pub fn push_all(out: &mut Vec<u8>, parts: &[&[u8]]) {
    parts.iter().for_each(|part| out.extend_from_slice(part));
}
