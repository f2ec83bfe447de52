//! Sorts values into kinds, each of which gets a dictionary of its own.
//!
//! Kinds that share a number share a dictionary, which is then learnt from their mix. That costs only some
//! of the gain, so the numbers are few and no client can make more of them. Tenants share no number, since a
//! dictionary holds pieces of values, and what it saves tells of them.

pub const KINDS_MAX: usize = u64::BITS as usize;
pub const KINDS_PER_TENANT: usize = 8;

/// A longer first word of a key is taken for an id.
const WORD_BYTES_MAX: usize = 16;

/// Goes by the client flags, the first word of the key, and the size and the `start` of the value.
#[inline]
pub fn kind_of(key: &[u8], flags: u32, (start, len): (&[u8], usize), kinds: usize) -> usize {
    let letters = key.iter().take(WORD_BYTES_MAX).take_while(|byte| byte.is_ascii_alphabetic()).count();
    let word = if key.get(letters).is_some_and(u8::is_ascii_punctuation) { &key[..letters] } else { &[] };
    let format = match start.first_chunk::<16>().filter(|start| start.is_ascii()) {
        Some([b'{' | b'[', ..]) => 0,
        Some([b'<', ..]) => 1,
        Some(_) => 2,
        None => 3,
    };
    let size = usize::from(len >= 512) + usize::from(len >= 4096);
    let source = word.iter().fold(flags, |sum, &byte| sum.wrapping_mul(31).wrapping_add(byte.into()));
    // The formats and sizes of one source get different numbers, as far as there are that many.
    ((source.wrapping_mul(0x9e37_79b9) >> 16) as usize + 4 * size + format) % kinds
}
