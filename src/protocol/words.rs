//! The words and numbers of a command line. Only spaces separate words.

use crate::operation::Ttl;

/// Words are short, so this beats a call to `memchr`.
#[inline(always)]
pub fn word_len(bytes: &[u8]) -> usize {
    const ONES: u64 = u64::MAX / 0xff;
    let (chunks, rest) = bytes.as_chunks::<8>();
    for (index, chunk) in chunks.iter().enumerate() {
        let zero_if_space = u64::from_le_bytes(*chunk) ^ (ONES * u64::from(b' '));
        let spaces = zero_if_space.wrapping_sub(ONES) & !zero_if_space & (ONES << 7);
        if spaces != 0 {
            return index * 8 + spaces.trailing_zeros() as usize / 8;
        }
    }
    chunks.len() * 8 + rest.iter().position(|&byte| byte == b' ').unwrap_or(rest.len())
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
