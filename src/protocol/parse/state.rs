//! Where a connection is in its input, between one command and the next.

use super::words;
use crate::base::operation::{KEY_BYTES_MAX, Ttl};

/// The longest line but one of keys. memcached takes more only if it happens to arrive in one read.
pub const LINE_BYTES_MAX: usize = 2 << 10;

#[derive(Clone, Copy)]
pub enum ParserState {
    /// The start of a command, of which `searched` bytes are known to hold no line end.
    Command {
        searched: usize,
    },
    /// Within a line of keys, all of which is in the input.
    Keys(Keys),
    Skip(usize),
    /// Up to the next line end.
    SkipLine,
}

impl ParserState {
    pub const START: Self = Self::Command { searched: 0 };

    pub fn skipping(bytes: usize) -> Self {
        if bytes == 0 { Self::START } else { Self::Skip(bytes) }
    }
}

#[derive(Clone, Copy)]
pub struct Keys {
    pub touch: Option<Ttl>,
    pub with_cas: bool,
    /// Up to the end of the last key, and from there to the start of the next command.
    keys_len: u32,
    ending_len: u32,
}

impl Keys {
    /// `keys` starts with the first, and the next command is `line_len` bytes from there.
    #[inline(always)]
    pub fn new(touch: Option<Ttl>, with_cas: bool, mut keys: &[u8], line_len: usize) -> Option<Self> {
        while let [rest @ .., b' '] = keys {
            keys = rest;
        }
        let (keys_len, ending_len) = (keys.len() as u32, (line_len - keys.len()) as u32);
        (!keys.is_empty() && !has_long_key(keys)).then_some(Self { touch, with_cas, keys_len, ending_len })
    }

    /// The key at the start of `input`, whether it is the last, and the bytes that it took.
    #[inline(always)]
    pub fn take<'a>(self, state: &mut ParserState, input: &'a [u8]) -> (&'a [u8], bool, usize) {
        let end = self.keys_len as usize;
        let (key, rest) = input[..end].split_at(words::word_len(&input[..end]));
        let rest = words::skip_spaces(rest);
        if rest.is_empty() {
            *state = ParserState::START;
            return (key, true, end + self.ending_len as usize);
        }
        *state = ParserState::Keys(Keys { keys_len: rest.len() as u32, ..self });
        (key, false, end - rest.len())
    }
}

#[inline(always)]
fn has_long_key(mut keys: &[u8]) -> bool {
    while keys.len() > KEY_BYTES_MAX {
        let Some(space) = memchr::memrchr(b' ', &keys[..=KEY_BYTES_MAX]) else { return true };
        keys = &keys[space + 1..];
    }
    false
}
