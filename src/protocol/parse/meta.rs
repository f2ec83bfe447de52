//! The meta commands and their flags.

use super::data::StorageCommand;
use super::state::ParserState;
use super::words::{self, BAD_FORMAT, Words, number};
use crate::base::operation::{
    Count, Delete, Fetch, KEY_BYTES_MAX, Lifetime, Mode, Op, SizeLimit, Ttl, Write,
};
use crate::protocol::command::{Command, Parsed};
use crate::protocol::dialect::{Dialect, ECHO_NUMBERS, Wants, decode_key};
use crate::protocol::request::{OPAQUE_BYTES_MAX, Options};

const BAD_TOKEN: &str = "CLIENT_ERROR bad token in command line format";
const BAD_OPAQUE: &str = "CLIENT_ERROR opaque token too long";

#[derive(Default)]
struct MetaFlags<'a> {
    key: &'a [u8],
    decoded_key_len: usize,
    wants: Wants,
    opaque: &'a [u8],
    lifetime: Lifetime,
    recache: Option<Ttl>,
    recache_after_touch: bool,
    client_flags: u32,
    compare: Option<u64>,
    new_cas: Option<u64>,
    delta: Option<u64>,
    initial: u64,
    mode: Option<u8>,
    leave_no_trace: bool,
    invalidate: bool,
    empty: bool,
}

/// Notes `complaint` if a token did not parse. As in memcached, the last complaint is the one sent.
#[inline(always)]
fn checked<T>(token: Option<T>, error: &mut Option<&'static str>, complaint: &'static str) -> Option<T> {
    if token.is_none() {
        *error = Some(complaint);
    }
    token
}

impl<'a> MetaFlags<'a> {
    #[inline(always)]
    fn parse(key: Option<&'a [u8]>, words: Words<'a>) -> Result<Self, &'static str> {
        let key = key.filter(|key| key.len() <= KEY_BYTES_MAX).ok_or(BAD_FORMAT)?;
        let mut flags = Self { key, decoded_key_len: key.len(), ..Self::default() };
        let (mut seen, mut echo_shift, mut error) = (0u64, 0, None);
        for word in words {
            let (letter, token) = (word[0], &word[1..]);
            let bit = match letter {
                b'A'..=b'z' => 1 << (letter - b'A'),
                127.. => return Err("CLIENT_ERROR duplicate flag"),
                _ => return Err("CLIENT_ERROR invalid flag"),
            };
            if seen & bit != 0 {
                return Err("CLIENT_ERROR duplicate flag");
            }
            seen |= bit;
            if let echo @ 1.. = ECHO_NUMBERS[usize::from(letter & 0x7f)] {
                flags.wants.echoes |= u64::from(echo) << echo_shift;
                echo_shift += 4;
            }
            match letter {
                b'v' => flags.wants.value = true,
                b'k' | b'c' | b'f' | b'h' | b'l' | b's' | b't' | b'P' | b'L' => {}
                b'q' => flags.wants.quiet = true,
                b'O' => flags.opaque = token,
                b'T' => {
                    flags.lifetime.touch = checked(words::ttl(token), &mut error, BAD_TOKEN);
                    flags.lifetime.touch_is_later = true;
                }
                b'N' => {
                    flags.lifetime.create = checked(words::ttl(token), &mut error, BAD_TOKEN);
                    flags.lifetime.touch_is_later = false;
                }
                b'R' => {
                    flags.recache = checked(words::ttl(token), &mut error, BAD_TOKEN);
                    flags.recache_after_touch = flags.lifetime.touch.is_some();
                }
                b'F' => {
                    let complaint = error.unwrap_or(BAD_FORMAT);
                    flags.client_flags = checked(number(token), &mut error, complaint).unwrap_or(0);
                }
                b'C' => flags.compare = checked(number(token), &mut error, BAD_TOKEN),
                b'E' => flags.new_cas = checked(number(token), &mut error, BAD_TOKEN),
                b'D' => {
                    flags.delta =
                        checked(number(token), &mut error, "CLIENT_ERROR invalid numeric delta value")
                }
                b'J' => {
                    let complaint = "CLIENT_ERROR invalid numeric initial value";
                    flags.initial = checked(number(token), &mut error, complaint).unwrap_or(0);
                }
                b'M' => flags.mode = Some(token.first().copied().unwrap_or(b' ')),
                b'u' => flags.leave_no_trace = true,
                b'I' => flags.invalidate = true,
                b'x' => flags.empty = true,
                b'b' => {
                    flags.wants.base64 = true;
                    let len = decoded_len(key);
                    flags.decoded_key_len =
                        checked(len, &mut error, "CLIENT_ERROR error decoding key").unwrap_or(0);
                }
                _ => return Err("CLIENT_ERROR invalid flag"),
            }
        }
        error.map_or(Ok(flags), Err)
    }

    #[inline(always)]
    fn request(&self, op: Op) -> Command<'a> {
        if self.opaque.len() > OPAQUE_BYTES_MAX {
            return Command::say(BAD_OPAQUE);
        }
        let dialect = Dialect::Meta(self.wants);
        Command::keyed(self.key, Options::new(op, dialect).with_opaque(self.opaque))
    }

    #[inline(always)]
    fn write(&self) -> Result<Write, &'static str> {
        let mode = match self.mode {
            None | Some(b'S') => Mode::Set,
            Some(b'E') => Mode::Add,
            Some(b'R') => Mode::Replace,
            Some(b'A') => Mode::Append,
            Some(b'P') => Mode::Prepend,
            Some(_) => return Err("CLIENT_ERROR invalid mode for ms M token"),
        };
        if self.opaque.len() > OPAQUE_BYTES_MAX {
            return Err(BAD_OPAQUE);
        }
        let create = self.lifetime.create.filter(|_| matches!(mode, Mode::Append | Mode::Prepend));
        Ok(Write {
            mode,
            flags: self.client_flags,
            ttl: create.or(self.lifetime.touch).unwrap_or_default(),
            compare: self.compare,
            accept_stale: self.invalidate,
            create: create.is_some(),
            removes_if_refused: mode != Mode::Add,
            new_cas: self.new_cas,
        })
    }
}

#[inline(never)]
fn decoded_len(key: &[u8]) -> Option<usize> {
    decode_key(key, &mut [0; KEY_BYTES_MAX]).map(<[u8]>::len)
}

#[inline(always)]
pub fn get(mut words: Words) -> Command {
    match MetaFlags::parse(words.next(), words) {
        Ok(mut flags) => {
            flags.wants.known_cas = flags.compare.unwrap_or(0);
            let MetaFlags { lifetime, recache, recache_after_touch, leave_no_trace, new_cas, .. } = flags;
            flags.request(Op::Fetch(Fetch {
                lifetime,
                recache,
                recache_after_touch,
                leave_no_trace,
                never_wins: false,
                new_cas,
            }))
        }
        Err(line) => Command::say(line),
    }
}

pub fn delete(mut words: Words) -> Command {
    MetaFlags::parse(words.next(), words).map_or_else(Command::say, |flags| {
        let MetaFlags { compare, invalidate, new_cas, .. } = flags;
        let (empty, ttl) = (flags.empty.then_some(flags.client_flags), flags.lifetime.touch);
        flags.request(Op::Delete(Delete { compare, invalidate, empty, ttl, new_cas }))
    })
}

pub fn arithmetic(mut words: Words) -> Command {
    let Some(key) = words.next() else { return Command::say(BAD_FORMAT) };
    let Ok(flags) = MetaFlags::parse(Some(key), words) else {
        return Command::say("CLIENT_ERROR invalid or duplicate flag");
    };
    let down = match flags.mode {
        None | Some(b'I' | b'+') => false,
        Some(b'D' | b'-') => true,
        Some(_) => return Command::say("CLIENT_ERROR invalid mode for ma M token"),
    };
    flags.request(Op::Count(Count {
        down,
        delta: flags.delta.unwrap_or(1),
        initial: flags.initial,
        lifetime: flags.lifetime,
        compare: flags.compare.unwrap_or(0),
        new_cas: flags.new_cas.unwrap_or(0),
    }))
}

pub fn debug(mut words: Words) -> Command {
    let key = words.next();
    let only_b = words.next().filter(|flag| flag == b"b").unwrap_or_default();
    MetaFlags::parse(key, Words(only_b)).map_or(Command::say(BAD_FORMAT), |flags| flags.request(Op::Inspect))
}

#[inline(always)]
pub fn set<'a>(
    state: &mut ParserState,
    limit: SizeLimit,
    mut words: Words<'a>,
    input: &'a [u8],
    taken: usize,
) -> Parsed<'a> {
    let (key, Some(len)) = (words.next(), words.next().and_then(words::data_len)) else {
        return Some((Command::say(BAD_FORMAT), taken));
    };
    let error = match MetaFlags::parse(key, words) {
        Ok(flags) => match flags.write() {
            Ok(write) => {
                let dialect = Dialect::Meta(Wants { offered_len: len as u32, ..flags.wants });
                let options = Options::new(Op::Write(write), dialect).with_opaque(flags.opaque);
                let storage = StorageCommand {
                    key: flags.key,
                    key_len: flags.decoded_key_len,
                    options,
                    value_len: len,
                };
                return storage.with_data(state, limit, input, taken);
            }
            Err(line) => line,
        },
        Err(line) => line,
    };
    *state = ParserState::skipping(len + 2);
    Some((Command::say(error), taken))
}
