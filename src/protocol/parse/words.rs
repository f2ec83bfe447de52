//! The words and numbers of a command line. Only spaces separate words.

use wide::u8x16;

use crate::base::operation::Ttl;

pub const BAD_FORMAT: &str = "CLIENT_ERROR bad command line format";
pub const BAD_TTL: &str = "CLIENT_ERROR invalid exptime argument";

/// Where the first byte lies that is at most `bound` after an exclusive or with `flip`. Words are
/// short, so this beats a call to `memchr`.
#[inline(always)]
fn len_before(bytes: &[u8], flip: u8, bound: u8) -> usize {
    let ends = |chunk: &[u8; 16]| {
        let flipped = u8x16::from_array(*chunk) ^ u8x16::splat(flip);
        flipped.min(u8x16::splat(bound)).simd_eq(flipped).to_bitmask()
    };
    let mut at = 0;
    while let Some(chunk) = bytes[at..].first_chunk() {
        match ends(chunk) {
            0 => at += chunk.len(),
            found => return at + found.trailing_zeros() as usize,
        }
    }
    match bytes.last_chunk() {
        // It overlaps bytes that have been looked at.
        Some(chunk) => bytes.len() - chunk.len() + (ends(chunk) | 1 << chunk.len()).trailing_zeros() as usize,
        None => bytes.iter().take_while(|&&byte| byte ^ flip > bound).count(),
    }
}

/// Up to the first space.
#[inline(always)]
pub fn word_len(bytes: &[u8]) -> usize {
    len_before(bytes, b' ', 0)
}

/// Up to the first space or control character.
#[inline(always)]
pub fn token_len(bytes: &[u8]) -> usize {
    len_before(bytes, 0, b' ')
}

#[inline(always)]
pub fn skip_spaces(mut bytes: &[u8]) -> &[u8] {
    while let [b' ', rest @ ..] = bytes {
        bytes = rest;
    }
    bytes
}

#[derive(Clone)]
pub struct Words<'a>(pub &'a [u8]);

impl<'a> Iterator for Words<'a> {
    type Item = &'a [u8];

    #[inline(always)]
    fn next(&mut self) -> Option<&'a [u8]> {
        let bytes = skip_spaces(self.0);
        let word;
        (word, self.0) = bytes.split_at(word_len(bytes));
        (!word.is_empty()).then_some(word)
    }
}

impl Words<'_> {
    #[inline]
    pub fn end_in_noreply(self) -> bool {
        !self.0.is_empty() && self.last() == Some(b"noreply")
    }
}

#[inline(always)]
pub fn number<T: TryFrom<u64>>(word: &[u8]) -> Option<T> {
    let push_digit = |number: u64, &byte: &u8| match byte.wrapping_sub(b'0') {
        digit @ 0..=9 => number.checked_mul(10)?.checked_add(u64::from(digit)),
        _ => None,
    };
    word.first()?;
    word.iter().try_fold(0, push_digit)?.try_into().ok()
}

/// The number that the first ten digits or fewer make, and what follows them.
#[inline(always)]
pub fn leading_number(bytes: &[u8]) -> Option<(u32, &[u8])> {
    let (mut number, mut len) = (0, 0);
    while let (Some(digit @ b'0'..=b'9'), ..10) = (bytes.get(len), len) {
        (number, len) = (number * 10 + u64::from(digit - b'0'), len + 1);
    }
    (len > 0).then_some((number.try_into().ok()?, &bytes[len..]))
}

#[inline(always)]
pub fn ttl(word: &[u8]) -> Option<Ttl> {
    match word {
        [b'-', digits @ ..] => number::<u64>(digits).map(|ago| if ago == 0 { Ttl(0) } else { Ttl::PAST }),
        digits => number(digits).map(Ttl),
    }
}

/// The length of a data block, within the bounds that memcached sets before it looks at `-I`.
#[inline(always)]
pub fn data_len(word: &[u8]) -> Option<usize> {
    number(word).filter(|&len| len <= i32::MAX as usize - 2)
}

/// The flags of a classic storage command. memcached keeps the low 32 bits of what `strtoul` accepts.
/// A refusal here would leave a value that memcached replaces.
#[inline(always)]
pub fn storage_flags(word: &[u8]) -> Option<u32> {
    number(word).or_else(|| u64::try_from(c_number(word)?).ok().map(|flags| flags as u32))
}

/// The same for its expiry time.
#[inline(always)]
pub fn storage_ttl(word: &[u8]) -> Option<Ttl> {
    ttl(word).or_else(|| {
        let seconds = i64::try_from(c_number(word)?).ok()?;
        Some(u32::try_from(seconds as i32).map_or(Ttl::PAST, Ttl))
    })
}

/// As the C library reads it: with white space before it, a sign, and anything after white space.
#[cold]
fn c_number(word: &[u8]) -> Option<i128> {
    let is_space = |byte: &u8| matches!(byte, b'\t'..=b'\r');
    let start = word.iter().position(|byte| !is_space(byte))?;
    let digits = word[start..].split(|byte| is_space(byte) || *byte == 0).next()?;
    str::from_utf8(digits).ok()?.parse().ok()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_word_ends_at_the_same_byte_whatever_its_length_and_whatever_follows() {
        for (len, following) in (0..70).flat_map(|len| (0..20).map(move |following| (len, following))) {
            let word = Vec::from_iter((0..len).map(|at| [b'!', b'k', 0x7f, 0x80, 0xa0, 0xff][at % 6]));
            assert_eq!((token_len(&word), word_len(&word)), (len, len));
            for end in [0, b'\r', 0x1f, b' '] {
                let line = [&word[..], &[end], &b" ".repeat(following)].concat();
                assert_eq!((token_len(&line), word_len(&line)), (len, len + usize::from(end != b' ')));
            }
        }
    }
}
