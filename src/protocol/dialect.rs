//! How a request wants to be answered.

use base64::Engine;
use base64::engine::{GeneralPurpose, GeneralPurposeConfig};

use crate::base::operation::KEY_BYTES_MAX;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Dialect {
    /// One key of a `get`, `gets`, `gat` or `gats`.
    Retrieval {
        with_cas: bool,
        is_last: bool,
    },
    Text {
        noreply: bool,
    },
    Meta(Wants),
    Binary {
        opcode: u8,
        opaque: u32,
    },
}

impl Dialect {
    pub const TEXT: Self = Self::Text { noreply: false };

    pub fn is_binary(&self) -> bool {
        matches!(self, Self::Binary { .. })
    }

    /// Whether the key is still in base64, and must go through [`decode_key`].
    #[inline]
    pub fn has_encoded_key(&self) -> bool {
        matches!(self, Self::Meta(wants) if wants.base64)
    }

    /// Whether the reply tells if the item was read before, or when.
    #[inline]
    pub fn shows_use(&self) -> bool {
        let Self::Meta(Wants { echoes, .. }) = *self else { return false };
        let shown = std::iter::successors(Some(echoes), |rest| Some(rest >> 4)).take_while(|&rest| rest != 0);
        shown.map(|rest| ECHOES[rest as usize & 15]).any(|flag| matches!(flag, b'h' | b'l'))
    }

    /// What follows a value.
    pub fn terminator(&self) -> &'static [u8] {
        if self.is_binary() { b"" } else { b"\r\n" }
    }
}

/// The flags that shape a reply, numbered from one. `T` and `N` change what a later `t` shows.
pub const ECHOES: [u8; 11] = *b" kOcfhlstTN";

pub const ECHO_NUMBERS: [u8; 128] = {
    let (mut numbers, mut number) = ([0; 128], 1);
    while number < ECHOES.len() {
        numbers[ECHOES[number] as usize] = number as u8;
        number += 1;
    }
    numbers
};

/// What a meta command wants in its reply.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Wants {
    /// Indexes into `ECHOES`, four bits each, in request order from the low end.
    pub echoes: u64,
    /// Leave the value out if the item has this CAS. Zero is none.
    pub known_cas: u64,
    /// What `s` reports for a write that fails.
    pub offered_len: u32,
    pub value: bool,
    pub quiet: bool,
    pub base64: bool,
}

pub const BASE64: GeneralPurpose = GeneralPurpose::new(
    &base64::alphabet::STANDARD,
    GeneralPurposeConfig::new().with_decode_allow_trailing_bits(true),
);

pub fn decode_key<'a>(encoded: &[u8], buffer: &'a mut [u8; KEY_BYTES_MAX]) -> Option<&'a [u8]> {
    BASE64.decode_slice(encoded, buffer).ok().map(|len| &buffer[..len])
}
